"""Call a library task on a file's signal: in this process, on a PyTorch device, or on a Dask cluster."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import numpy as np

from circlet.dictionary.model import SparseModel
from circlet.io.signal_file import SignalFile
from circlet.priors.options import TaskOptions
from circlet.tiling.execute import iter_tiles
from circlet.tiling.plan import TilePlan
from circlet.utils.backend import is_dask_array
from circlet.utils.shell import import_extra
from circlet.utils.types import Array, ArraySource, Preset, ResolvedModel
from circlet.utils.validation import get_float_dtype

if TYPE_CHECKING:
    import torch
    from distributed import Client

CONNECT_TIMEOUT_SECONDS = 5


@dataclass(frozen=True)
class Backend:
    """The settings that all restoration tasks share.

    Attributes
    ----------
    model
        A result of `resolve_model`.
    device : torch.device, optional
        Where images and volumes are processed.
    uses_cluster : bool
        Whether arrays are submitted to the current Dask client.
    """

    model: ResolvedModel = None
    preset: Preset = "best"
    n_jobs: int | None = None
    random_state: int = 0
    device: "torch.device | None" = None
    uses_cluster: bool = False

    def get_keywords(self) -> dict[str, Any]:
        """Return the keyword arguments that every library task takes."""
        return {"model": self.model, "preset": self.preset, "n_jobs": self.n_jobs, "random_state": self.random_state}

    def build_task_options(self, signal: SignalFile) -> TaskOptions:
        """Return the shared settings, after checking that the model applies to `signal`."""
        lengths = [length for length, letter in zip(signal.samples.shape, signal.axes, strict=True) if letter in "XYZ"]
        n_channels = signal.samples.shape[signal.channel_axis] if "C" in signal.axes else 1
        try:
            return TaskOptions.for_signal((*lengths, n_channels), signal.sample_rate, **self.get_keywords())
        except ValueError as error:  # the library's hint names Python arguments
            cause, _, _ = str(error).partition(";")
            raise ValueError(f"{cause}; omit --model, or learn one from such files") from None

    def restrict_model(self, n_axes: int) -> "Backend":
        """Return the backend for one stream of a video: with the default model if `model` is for the other stream."""
        is_one_dimensional = getattr(self.model, "n_axes", len(getattr(self.model, "patch_shape", [0]))) == 1
        return self if self.model == "self" or is_one_dimensional == (n_axes == 1) else replace(self, model=None)

    def check_signal(self, signal: SignalFile) -> None:
        """Raise ValueError if the model, the device or the cluster cannot process `signal`."""
        self.build_task_options(signal)
        if self.device is not None and signal.n_axes == 1:
            raise ValueError("has one signal axis, but --device is for images and volumes; omit it")
        if self.device is not None and is_dask_array(signal.samples):
            raise ValueError("is a Zarr store, which is processed in tiles on the CPU; omit --device")
        if self.uses_cluster and signal.sample_rate:
            raise ValueError("is audio, which is streamed on this machine; omit --scheduler")

    def can_stream(self, signal: SignalFile) -> bool:
        """Return whether `signal` is audio that can be processed in blocks. Dictionaries need all samples."""
        self.check_signal(signal)
        return bool(signal.sample_rate) and not isinstance(self.model, SparseModel)

    def run_task(self, function: Callable[..., Any], signal: SignalFile, *args: object, **kwargs: object) -> Array:
        """Return ``function(samples, *args, **kwargs)`` with the shared keywords, as a NumPy or Dask array."""
        self.check_signal(signal)
        samples = load_samples(signal)
        keywords = get_axis_keywords(signal) | self.get_keywords() | kwargs
        if self.device is not None:
            import torch

            tensor = torch.from_numpy(np.ascontiguousarray(samples, get_float_dtype(samples.dtype)))
            return function(tensor.to(self.device), *args, **keywords).cpu().numpy()
        if self.uses_cluster:
            import dask.array

            samples = dask.array.asarray(samples)
        return function(samples, *args, **keywords)


def get_axis_keywords(signal: SignalFile) -> dict[str, Any]:
    """Return the keyword arguments that describe the axes of `signal` to a library task."""
    return {"channel_axis": signal.channel_axis, "batch_axes": signal.batch_axes, "sample_rate": signal.sample_rate}


def load_samples(signal: SignalFile) -> Array:
    """Return the samples as one NumPy or Dask array. Audio is decoded, subject to the size limit."""
    return signal.load_samples() if signal.sample_rate else signal.samples


def iter_output_blocks(plan: TilePlan, source: ArraySource, *auxiliaries: ArraySource) -> Iterator[Array]:
    """Yield the consecutive output blocks of a `plan` with one signal axis."""
    return (np.asarray(values) for _, values in iter_tiles(plan, source, *auxiliaries))


def connect_cluster(address: str) -> "Client":
    """Return a client of the Dask scheduler at `address`. It is the default client until it is closed."""
    distributed = import_extra("distributed", "dask", "--scheduler")
    import asyncio

    async def probe_scheduler() -> None:
        """Time out on an open port that is not Dask's, where `Client` would block indefinitely."""
        pending = distributed.comm.connect(address, **distributed.Security().get_connection_args("client"))
        (await asyncio.wait_for(pending, CONNECT_TIMEOUT_SECONDS)).abort()

    try:
        asyncio.run(probe_scheduler())
        return distributed.Client(address, timeout=CONNECT_TIMEOUT_SECONDS)
    except (OSError, ValueError):
        raise ValueError(f"no Dask scheduler responds at {address}; start one with: dask scheduler") from None


def find_device(name: str) -> "torch.device":
    """Return the PyTorch device `name`, after checking that a tensor can be allocated on it."""
    torch_module = import_extra("torch", "torch", "--device")
    try:
        return torch_module.zeros(1, device=name).device
    except Exception:  # the exception type depends on the device's back end
        raise ValueError(f"PyTorch finds no device {name!r}; omit --device to use the CPU") from None
