"""Zarr arrays and OME-Zarr images, read and written chunk by chunk through Dask."""

import copy
import shutil
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import dask.array
import numpy as np
import zarr
from dask.callbacks import Callback

from circlet.io.encoding import SampleEncoding
from circlet.io.image import ome
from circlet.io.npy import select_array_dtype
from circlet.io.output import open_output_directory
from circlet.io.signal_file import (
    SPATIAL_AXES,
    FileFormatError,
    FileMetadata,
    ReadOptions,
    SignalFile,
    WriteOptions,
    check_numeric,
    infer_axes,
    report_dropped,
    sort_axes,
)
from circlet.io.units import convert_to_micrometers
from circlet.utils.progress import track_progress
from circlet.utils.types import DaskArray, DType

Json = dict[str, Any]

_CONCURRENT_CHUNKS = 2  # each chunk uses every core, so more would only take memory
_STORE_MARKERS = ("zarr.json", ".zarray", ".zgroup")
_OME_XML_PATH = "OME/METADATA.ome.xml"  # where bioformats2raw stores the acquisition metadata
_LETTER_BY_DIMENSION = {
    **dict.fromkeys(("x", "lon", "longitude", "column", "col"), "X"),
    **dict.fromkeys(("y", "lat", "latitude", "row"), "Y"),
    **dict.fromkeys(("c", "channel", "band"), "C"),
    "z": "Z",
}
_OME_AXIS_TYPES = {"T": "time", "C": "channel"}


@dataclass(frozen=True)
class ZarrMetadata(FileMetadata):
    """An array of the store at `root`, and for OME-Zarr the group whose full resolution it is."""

    root: Path
    array: zarr.Array
    group: zarr.Group | None = None
    nodata: float | None = None

    def get_voxel_size(self) -> dict[str, float]:
        """Return the product of the OME-Zarr scale transformations, for the axes that have a unit of length."""
        if self.group is None:
            return {}
        multiscale = _get_multiscales(dict(self.group.attrs))[0]
        transformations = [
            *multiscale["datasets"][0].get("coordinateTransformations", ()),
            *multiscale.get("coordinateTransformations", ()),
        ]
        return convert_to_micrometers(
            {
                axis["name"].upper(): (
                    float(np.prod([item["scale"][index] for item in transformations if "scale" in item])),
                    axis.get("unit"),
                )
                for index, axis in enumerate(multiscale.get("axes", ()))
                if isinstance(axis, dict)
            }
        )

    def list_fields(self) -> list[str]:
        """Return the names of the kinds of attributes that are present."""
        is_present = {
            "voxel size": self.get_voxel_size(),
            "OME-Zarr metadata": self.group is not None,
            "Zarr attributes": set(self.array.attrs) - {"_ARRAY_DIMENSIONS"},
        }
        return [name for name, value in is_present.items() if value]


def read_signal(path: Path, options: ReadOptions) -> SignalFile:
    """Open an array, or the full resolution of each OME-Zarr image in a store, as Dask arrays."""
    root = path.resolve()
    node = zarr.open(root, mode="r")
    if isinstance(node, zarr.Array):
        return _open_array(ZarrMetadata(root, node), options)
    signals = [
        _open_array(ZarrMetadata(root, group[_get_multiscales(group.attrs)[0]["datasets"][0]["path"]], group), options)
        for group in _iter_image_groups(node)
    ]
    if not signals:
        names = ", ".join(sorted(node.array_keys())[:5]) or "none at the top level"
        raise FileFormatError(f"is a Zarr group without an OME-Zarr image; copy one of its arrays ({names}) to a .zarr")
    return replace(signals[0], extra_signals=tuple(signals[1:]))


def check_writable(signal: SignalFile, suffix: str, options: WriteOptions) -> None:
    """Accept any signal."""


def write_signal(path: Path, signal: SignalFile, options: WriteOptions) -> None:
    """Compute and store the chunks. A Zarr input keeps its hierarchy, type, chunks, codecs and attributes.

    Any other input becomes one array or, if the name ends in ``.ome.zarr``, an OME-Zarr 0.5 image.
    """
    if path.exists() and not any((path / marker).exists() for marker in _STORE_MARKERS):
        raise FileFormatError(f"{path} is not a Zarr store, so it is not replaced; choose another output")
    with open_output_directory(path) as directory:
        if isinstance(signal.metadata, ZarrMetadata):
            _rewrite_store(directory, signal, signal.metadata, options)
        else:
            _create_store(directory, signal, select_array_dtype(signal, options), path.name.endswith(".ome.zarr"))


def _get_multiscales(attributes: Json) -> list[Json]:
    """Return the multiscale descriptions of a group. OME-Zarr 0.5 nests them under "ome"."""
    return attributes.get("ome", attributes).get("multiscales", [])


def _iter_image_groups(group: zarr.Group) -> Iterator[zarr.Group]:
    """Yield the OME-Zarr images at or below `group`: a single image, a bioformats2raw collection or a plate."""
    if _get_multiscales(group.attrs):
        yield group
        return
    for _, child in sorted(group.groups(), key=lambda item: (len(item[0]), item[0])):
        yield from _iter_image_groups(child)


def _open_array(metadata: ZarrMetadata, options: ReadOptions) -> SignalFile:
    array = metadata.array
    check_numeric(array.dtype)
    names = getattr(array.metadata, "dimension_names", None) or array.attrs.get("_ARRAY_DIMENSIONS") or ()
    if metadata.group is not None:
        axes = _get_multiscales(metadata.group.attrs)[0].get("axes", "tczyx")
        names = [_get_ome_axis_name(axis) for axis in axes]
    samples = dask.array.from_zarr(array)
    encoding = SampleEncoding(array.dtype, nodata=_find_nodata(array))
    if encoding.can_store_nodata():
        samples = samples.map_blocks(
            lambda chunk: encoding.decode(chunk).astype(encoding.float_dtype), dtype=encoding.float_dtype
        )
        metadata = replace(metadata, nodata=encoding.nodata)
    return SignalFile(samples, options.axes or _convert_dimension_names(names, array.shape), samples.dtype, metadata)


def _get_ome_axis_name(axis: Json | str) -> str:
    if isinstance(axis, str):
        return axis
    return "c" if axis.get("type") == "channel" else axis["name"]


def _find_nodata(array: zarr.Array) -> float | None:
    """Return the nodata value by the conventions of CF, GDAL and xarray, which uses format 2's fill value."""
    candidates = [array.attrs.get(name) for name in ("_FillValue", "missing_value", "nodata")]
    if "_ARRAY_DIMENSIONS" in array.attrs and array.dtype.kind in "iuf" and array.fill_value:
        candidates.append(array.fill_value.item())
    return next((value for value in candidates if isinstance(value, int | float)), None)


def _convert_dimension_names(names: Sequence[str], shape: tuple[int, ...]) -> str:
    """Return the axis letters for the dimension `names`, or inferred ones if they do not include x and y."""
    letters = [_LETTER_BY_DIMENSION.get(str(name).lower(), "T") for name in names]
    if not {"X", "Y"} <= set(letters):
        return infer_axes(shape)
    return "".join(
        "T" if (letter, length) == ("Z", 1) else letter for letter, length in zip(letters, shape, strict=True)
    )


def _create_store(directory: Path, signal: SignalFile, dtype: DType, is_ome: bool) -> None:
    samples = dask.array.asarray(signal.samples)
    axes = signal.axes
    field_names = signal.metadata.list_fields() if signal.metadata else []
    is_ome = is_ome and signal.n_axes > 1 and axes.count("T") < 2
    if is_ome:
        samples, axes = sort_axes(samples, axes, "TCZYX")
        zarr.create_group(directory, attributes=_build_ome_attributes(axes, signal.get_voxel_size()))
        field_names = [name for name in field_names if name != "voxel size"]
    report_dropped(".zarr", field_names)
    dimension_names = list(axes.lower()) if axes.count("T") < 2 else None
    target = zarr.create_array(
        directory, name="0" if is_ome else None, shape=samples.shape, dtype=dtype, dimension_names=dimension_names
    )
    _store_chunks(samples, target, SampleEncoding(dtype))


def _build_ome_attributes(axes: str, voxel_size: dict[str, float]) -> Json:
    descriptions = [
        {"name": letter.lower(), "type": _OME_AXIS_TYPES.get(letter, "space")}
        | ({"unit": "micrometer"} if letter in voxel_size else {})
        for letter in axes
    ]
    transformation = {"type": "scale", "scale": [voxel_size.get(letter, 1.0) for letter in axes]}
    dataset = {"path": "0", "coordinateTransformations": [transformation]}
    return {"ome": {"version": "0.5", "multiscales": [{"axes": descriptions, "datasets": [dataset]}]}}


def _rewrite_store(directory: Path, signal: SignalFile, metadata: ZarrMetadata, options: WriteOptions) -> None:
    """Copy the store of `metadata` to `directory`, with each signal's array replaced and its pyramid removed."""
    sources = [
        (part, part.metadata) for part in (signal, *signal.extra_signals) if isinstance(part.metadata, ZarrMetadata)
    ]
    if metadata.group is not None:
        excluded = {metadata.root / ".zmetadata"}
        for part, source in sources:
            excluded |= _list_replaced_paths(part, source)
        _copy_tree(metadata.root, directory, excluded)
        for part, source in sources:
            _update_group(directory, part, source)
    for part, source in sources:
        dtype = options.dtype or source.array.dtype
        samples = dask.array.asarray(part.samples)
        array_options = _get_array_options(source.array, dtype)
        target = zarr.create_array(
            directory, name=source.array.path or None, shape=samples.shape, dtype=dtype, **array_options
        )
        _store_chunks(samples, target, SampleEncoding(dtype, nodata=source.nodata))
    if metadata.group is None:
        return
    xml_path = directory / _OME_XML_PATH
    if xml_path.exists() and (signal.scale_factor != 1 or options.dtype):
        xml_path.write_bytes(ome.resize_companion(xml_path.read_bytes(), [part for part, _ in sources], options.dtype))
    if zarr.open_group(metadata.root, mode="r").metadata.consolidated_metadata:
        zarr.consolidate_metadata(directory)


def _list_replaced_paths(signal: SignalFile, metadata: ZarrMetadata) -> set[Path]:
    """Return the directories of an image that are not copied, and report those that the output lacks."""
    assert metadata.group is not None
    group_directory = metadata.root / metadata.group.path
    multiscales = _get_multiscales(metadata.group.attrs)
    paths = {group_directory / level["path"] for multiscale in multiscales for level in multiscale["datasets"]}
    dropped = ["lower resolutions"] if len(paths) > 1 else []
    if signal.scale_factor != 1 and (group_directory / "labels").exists():
        paths.add(group_directory / "labels")
        dropped.append("labels")
    report_dropped(".zarr", dropped)
    return paths


def _copy_tree(source: Path, target: Path, excluded: set[Path]) -> None:
    """Copy a directory without the paths in `excluded`. `shutil.copytree` would keep read-only permissions."""
    target.mkdir(exist_ok=True)
    for path in set(source.iterdir()) - excluded:
        if path.is_dir():
            _copy_tree(path, target / path.name, excluded)
        else:
            shutil.copyfile(path, target / path.name)


def _update_group(directory: Path, signal: SignalFile, metadata: ZarrMetadata) -> None:
    """Make the attributes of the copied image group describe one resolution, that of `signal`."""
    assert metadata.group is not None
    attributes = copy.deepcopy(dict(metadata.group.attrs))
    multiscales = _get_multiscales(attributes)
    del multiscales[1:]
    del multiscales[0]["datasets"][1:]
    factors = np.array([signal.scale_factor if letter in SPATIAL_AXES else 1 for letter in signal.axes])
    shift = np.zeros(len(factors))
    for transformation in multiscales[0]["datasets"][0].get("coordinateTransformations", ()):
        if "scale" in transformation and signal.scale_factor != 1:
            shift = transformation["scale"] * (1 / factors - 1) / 2  # coordinates refer to pixel centers
            transformation["scale"] = (transformation["scale"] / factors).tolist()
        elif "translation" in transformation and signal.scale_factor != 1:
            transformation["translation"] = (transformation["translation"] + shift).tolist()
    zarr.open_group(directory, path=metadata.group.path, mode="r+", use_consolidated=False).attrs.put(attributes)


def _get_array_options(source: zarr.Array, dtype: DType) -> Json:
    """Return the keywords of `zarr.create_array` that reproduce the storage of `source`."""
    can_cast_fill_value = dtype == source.dtype or dtype.kind == "f"
    return {
        "chunks": source.chunks,
        "shards": source.shards,
        "compressors": source.compressors,
        "fill_value": source.fill_value if can_cast_fill_value else 0,
        "attributes": dict(source.attrs),
        "zarr_format": source.metadata.zarr_format,
        "dimension_names": getattr(source.metadata, "dimension_names", None),
        "chunk_key_encoding": getattr(source.metadata, "chunk_key_encoding", None)
        or {"name": "v2", "separator": source.metadata.dimension_separator},
    }


def _store_chunks(samples: DaskArray, target: zarr.Array, encoding: SampleEncoding) -> None:
    encoded = samples.map_blocks(
        encoding.encode, dtype=encoding.dtype, meta=np.empty((0,) * samples.ndim, encoding.dtype)
    )
    # Dask chunks that are multiples of the stored chunks can be written without a lock.
    units = target.shards or target.chunks
    sizes = [max(unit, size // unit * unit) for size, unit in zip(encoded.chunksize, units, strict=True)]
    _compute_graph(dask.array.store(encoded.rechunk(sizes), target, lock=False, compute=False))


def _compute_graph(graph: DaskArray) -> None:
    """Compute `graph` with progress, and leave no task running that could still write."""
    if dask.config.get("scheduler", None) == "dask.distributed":
        from distributed import as_completed, futures_of

        futures = futures_of(graph.persist())
        try:
            for future in track_progress(as_completed(futures), len(futures), "chunks"):
                future.result()
        finally:
            futures[0].client.cancel(futures)
        return
    progress: Iterator[int] = iter(())

    def start_progress(_: object, state: Json) -> None:
        nonlocal progress
        task_count = len(state["ready"]) + len(state["waiting"])
        progress = iter(track_progress(range(task_count), task_count, "chunks"))

    with (
        ThreadPoolExecutor(_CONCURRENT_CHUNKS) as pool,
        Callback(start_state=start_progress, posttask=lambda *_: next(progress, None)),
    ):
        graph.compute(scheduler="threads", pool=pool)
