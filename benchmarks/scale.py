"""Peak memory on data that exceeds it, and speed on one and two Dask workers. Linux only."""

import pickle
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import dask.array as da
import numpy as np
import tifffile
from distributed import Client, LocalCluster
from PIL import Image

import circlet
from benchmarks.common import measure_process, measure_time, print_table, read_images
from circlet.data.batches import PatchMatrix
from circlet.data.sampling import draw_patches
from circlet.dictionary.update import compute_batch_statistics
from circlet.mixture.em import EMConfig, iter_em_steps
from circlet.mixture.likelihood import Likelihood

COMMAND = (sys.executable, "-m", "circlet")
MODEL_KINDS = ("dictionary", "mixture")
DICTIONARY_ROW_DIVISOR = 8  # a dictionary gets fewer rows than a mixture, since each takes longer
CHUNK_SIDE = 128


def run(data_directory: Path, quick: bool) -> None:
    """Print the tables of docs/benchmarks/scaling.md."""
    measure_learning_memory(data_directory, 20 if quick else 400)
    measure_batch_iteration(data_directory, 4 if quick else 16)
    measure_zarr_volume(data_directory, 0.02 if quick else 2.0)


@contextmanager
def start_cluster(worker_count: int) -> Iterator[Client]:
    """Start single-threaded worker processes that listen on the loopback interface only."""
    options = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0", "memory_limit": "4GB"}
    with LocalCluster(n_workers=worker_count, threads_per_worker=1, **options) as cluster, Client(cluster) as client:
        yield client


def get_worker_peak_megabytes(client: Client) -> float:
    """Return the largest peak resident memory of any worker."""
    statuses = client.run(lambda: Path("/proc/self/status").read_text()).values()
    return max(int(status.partition("VmHWM:")[2].split()[0]) for status in statuses) * 1024 / 1e6


def measure_learning_memory(data_directory: Path, file_count: int) -> None:
    """Run ``circlet learn`` on `file_count` images, and on ten times as many."""
    photos = read_images(data_directory, "bsd68")
    rng = np.random.default_rng(0)
    rows = []
    with tempfile.TemporaryDirectory() as work_directory:
        image_directory = Path(work_directory) / "images"
        image_directory.mkdir()
        for start, count in ((0, file_count), (file_count, 10 * file_count)):
            for index in range(start, count):
                crop = photos[index % len(photos)][rng.integers(100) :, rng.integers(100) :]
                Image.fromarray(crop.astype(np.uint8)).save(image_directory / f"{index}.png", compress_level=1)
            for kind in MODEL_KINDS:
                command = [*COMMAND, "learn", kind, image_directory, "-o", Path(work_directory) / f"{kind}{count}.npz"]
                rows.append([kind, count, *measure_process(command)])
    print_table("circlet learn on a directory of images of mixed sizes", ["model", "files", "s", "peak MB"], rows)


def measure_batch_iteration(data_directory: Path, chunk_count: int) -> None:
    """Time one batch iteration of each learner on a cluster, and measure its messages."""
    X = draw_patches(read_images(data_directory, "train400"), (8, 8), 1 << 18, np.random.default_rng(0))[0]
    config = EMConfig(200, (8, 8), boundary="reflect", tol=0)
    dictionary = circlet.PhaseInvariantDictionary(12, patch_shape=(8, 8), random_state=0).fit(X).model_
    row_counts = (len(X), 64)  # tiny chunks measure the cost that does not depend on the row count
    seconds = {}
    for worker_count in (1, 2):
        with start_cluster(worker_count) as client:
            for row_count in row_counts:
                steps = iter_em_steps(
                    scatter_rows(client, X[:row_count], chunk_count), config, np.random.default_rng(0)
                )
                mixture = next(steps).model
                seconds["mixture", worker_count, row_count] = measure_time(partial(next, steps))[0]
                matrix = scatter_rows(client, X[: row_count // DICTIONARY_ROW_DIVISOR], chunk_count)
                sum_statistics = partial(matrix.sum_statistics, compute_batch_statistics, dictionary)
                seconds["dictionary", worker_count, row_count] = measure_time(sum_statistics, 2)[0]
    rows = []
    for kind in MODEL_KINDS:
        for worker_count in (1, 2):
            full, tiny = (seconds[kind, worker_count, row_count] for row_count in row_counts)
            rows.append([kind, worker_count, full, tiny, seconds[kind, 1, len(X)] / full])
    title = (
        f"One batch iteration over {chunk_count} chunks of {len(X):,} 8x8 patches "
        f"(dictionary: {len(X) // DICTIONARY_ROW_DIVISOR:,})"
    )
    print_table(title, ["model", "workers", "s", "s with tiny chunks", "speed-up"], rows)

    likelihood = Likelihood(mixture)
    messages = {
        "mixture": (likelihood, likelihood.compute_statistics(likelihood.encoder.encode(X, np.ones(len(X))))),
        "dictionary": (dictionary, compute_batch_statistics(X[:4096], dictionary)),
    }
    sizes = [[kind, *map(measure_kilobytes, pair)] for kind, pair in messages.items()]
    print_table("Sent in each iteration", ["model", "to each worker, kB", "from each chunk, kB"], sizes)


def scatter_rows(client: Client, chunk: np.ndarray, chunk_count: int) -> PatchMatrix:
    """Return copies of `chunk` that are distributed evenly over the workers."""
    futures = client.scatter([chunk] * chunk_count, hash=False)
    return PatchMatrix(da.concatenate([da.from_delayed(future, chunk.shape, chunk.dtype) for future in futures]))


def measure_kilobytes(message: object) -> float:
    """Return the pickled size of `message`."""
    return len(pickle.dumps(message, pickle.HIGHEST_PROTOCOL)) / 1e3


def measure_zarr_volume(data_directory: Path, gigabytes: float) -> None:
    """Run ``circlet denoise`` on a float32 volume of about this size, and on a quarter of it with 1 and 2 workers."""
    rows = []
    with tempfile.TemporaryDirectory() as work_directory:
        for size, worker_count in ((gigabytes / 4, 1), (gigabytes / 4, 2), (gigabytes, 2)):
            input_path = Path(work_directory) / f"{size}.zarr"
            output_path = Path(work_directory) / f"{size}-{worker_count}-clean.zarr"
            volume = build_volume(data_directory, size)
            if not input_path.exists():
                volume.to_zarr(input_path)
            with start_cluster(worker_count) as client:
                client.run(circlet.denoise, volume[:16, :32, :32].compute(), sigma=1.0)  # warm up imports and kernels
                command = [*COMMAND, "denoise", input_path, "-o", output_path, "--scheduler", client.scheduler.address]
                seconds, peak = measure_process(command)
                rows.append([volume.nbytes / 1e9, worker_count, seconds, peak, get_worker_peak_megabytes(client)])
    header = ["GB", "workers", "s", "command's peak MB", "workers' peak MB"]
    print_table("circlet denoise on a Zarr volume", header, rows)
    print(f"\nTwo workers are {rows[0][2] / rows[1][2]:.2f} times as fast as one.")


def build_volume(data_directory: Path, gigabytes: float) -> da.Array:
    """Return a microscope stack, mirrored to fill a chunk and repeated to about this size."""
    stack = tifffile.imread(data_directory / "volumes/cells3d_nuclei.tif").astype(np.float32)
    stack = stack[:CHUNK_SIDE, :CHUNK_SIDE, :CHUNK_SIDE]
    chunk = np.pad(stack, [(0, CHUNK_SIDE - n) for n in stack.shape], mode="symmetric")
    chunk_count = max(2, gigabytes * 1e9 / chunk.nbytes)
    side = int(chunk_count ** (1 / 3))
    return da.tile(da.from_array(chunk), (int(np.ceil(chunk_count / side**2)), side, side))
