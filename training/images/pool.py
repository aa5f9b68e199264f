"""A pool of examples on the training device, which worker processes keep renewing."""

import mmap
import multiprocessing
import time
from typing import NamedTuple

import cv2
import numpy as np
import torch
from torch import Tensor

from circlet.cascade.context_model import BORDER, DESCRIPTOR_SIZE
from circlet.utils.types import Array
from training.images.examples import draw_example
from training.images.scenes import SIZE, Photos

FIELDS = (((6, SIZE, SIZE), np.float16), ((DESCRIPTOR_SIZE,), np.float32), ((3,), np.float32))
CHUNK_SIZE = 16  # examples that a worker hands over at once


class Batch(NamedTuple):
    """`clean` and `noise` have the shape (batch, 3, side, side); the rest is as in `Example`."""

    clean: Tensor
    noise: Tensor
    descriptors: Tensor
    labels: Tensor


def _allocate_shared(shape: tuple[int, ...], dtype: type) -> Array:
    return np.frombuffer(mmap.mmap(-1, int(np.prod(shape)) * np.dtype(dtype).itemsize), dtype).reshape(shape)


class ExampleProducer:
    """Forked workers that fill chunks of shared memory. Create it before CUDA is initialized."""

    def __init__(self, photos: Photos, worker_count: int, chunks_per_worker: int, seed: int) -> None:
        chunk_count = worker_count * chunks_per_worker
        self.arrays = [_allocate_shared((chunk_count, CHUNK_SIZE, *shape), dtype) for shape, dtype in FIELDS]
        self.is_ready = _allocate_shared((chunk_count,), bool)
        cv2.setNumThreads(0)
        context = multiprocessing.get_context("fork")
        for index, chunks in enumerate(np.split(np.arange(chunk_count), worker_count)):
            context.Process(target=self._produce, args=(photos, chunks, [seed, index]), daemon=True).start()

    def _produce(self, photos: Photos, chunks: Array, seed: list[int]) -> None:
        rng = np.random.default_rng(seed)
        while True:
            for chunk in chunks[~self.is_ready[chunks]]:
                for index in range(CHUNK_SIZE):
                    for array, values in zip(self.arrays, draw_example(photos, rng), strict=True):
                        array[chunk, index] = values
                self.is_ready[chunk] = True
            time.sleep(0.01)


class ExamplePool:
    """The latest `capacity` examples, from which batches are drawn with device operations only."""

    def __init__(self, producer: ExampleProducer, capacity: int, device: str) -> None:
        self.producer = producer
        self.capacity = capacity // CHUNK_SIZE * CHUNK_SIZE
        self.tensors = [
            torch.zeros(self.capacity, *array.shape[2:], dtype=torch.from_numpy(array).dtype, device=device)
            for array in producer.arrays
        ]
        self.total_count = 0
        self.filled_count = torch.zeros((), device=device)

    def collect_examples(self) -> None:
        """Replace the oldest examples by those that the workers have finished."""
        for chunk in np.flatnonzero(self.producer.is_ready):
            start = self.total_count % self.capacity
            for tensor, array in zip(self.tensors, self.producer.arrays, strict=True):
                tensor[start : start + CHUNK_SIZE].copy_(torch.from_numpy(array[chunk]))
            self.producer.is_ready[chunk] = False
            self.total_count += CHUNK_SIZE
        self.filled_count.fill_(min(self.total_count, self.capacity))

    def draw_batch(self, batch_size: int, side: int) -> Batch:
        """Draw random crops and flips, with the mirrored border that images have at inference."""
        planes, descriptors, labels = self.tensors
        device = planes.device
        uniform = torch.rand(5, batch_size, 1, device=device) * 0.99999
        indices = (uniform[0, :, 0] * self.filled_count).long()
        inner_side = side - 2 * BORDER
        grid = torch.arange(side, device=device) - BORDER
        grid = torch.minimum(torch.maximum(grid, -1 - grid), 2 * inner_side - 1 - grid)
        offsets = (uniform[1:3] * (SIZE - inner_side + 1)).long()
        rows, columns = offsets + torch.where(uniform[3:] < 0.5, grid, inner_side - 1 - grid)
        plane_indices = torch.arange(6, device=device)[:, None, None]
        crops = planes[indices[:, None, None, None], plane_indices, rows[:, None, :, None], columns[:, None, None]]
        clean, noise = crops.float().chunk(2, 1)
        return Batch(clean, noise, descriptors[indices], labels[indices])
