"""The model file: an .npz of plain arrays, with a JSON header that describes how they form a model.

A model is a frozen dataclass listed in `kinds`. Its fields are arrays, numbers, strings, None, other such dataclasses,
or tuples of these. Its ``__post_init__`` validates them, so every model that is read is valid.
"""

import json
import math
import os
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from numpy.lib import format as npy

from circlet.serialization.kinds import SCHEMA_BY_KIND, find_schema
from circlet.utils.files import write_atomically
from circlet.utils.types import Array

VERSION = 1
MAX_BYTES = 1 << 30  # of all arrays, decompressed
MAX_HEADER_BYTES = 1 << 20
HEADER = "header"

PathLike = str | os.PathLike[str]


class _UnsupportedFileError(Exception):
    """The file is intact but unusable. The message is a predicate whose subject is the file name."""


def write_model(model: object, path: PathLike, settings: Mapping[str, object] | None = None) -> None:
    """Write a dataclass that has a schema, and an estimator's `settings`, atomically to `path`, adding no suffix."""
    arrays: dict[str, Array] = {}
    header = {
        "format": "circlet",
        "version": VERSION,
        "model": _encode_dataclass(model, "", arrays),
        "settings": {name: _encode(value, f"settings.{name}", arrays) for name, value in (settings or {}).items()},
    }
    arrays[HEADER] = np.frombuffer(json.dumps(header).encode(), np.uint8)
    if sum(array.nbytes + 128 for array in arrays.values()) > MAX_BYTES:
        raise ValueError(f"the model exceeds the model file limit of {MAX_BYTES >> 20} MB; use a smaller one")
    with write_atomically(path) as temporary_path, temporary_path.open("wb") as file:
        np.savez_compressed(file, **arrays)  # type: ignore[arg-type]


def read_model(path: PathLike) -> Any:
    """Return the dataclass in a model file."""
    return read_model_and_settings(path)[0]


def read_model_and_settings(path: PathLike) -> tuple[Any, dict[str, Any]]:
    """Return the dataclass and the settings in a model file. Any invalid content raises ValueError."""
    with Path(path).open("rb") as file:
        try:
            with zipfile.ZipFile(file) as archive:
                header = _read_header(archive)
                unread_members = set(archive.namelist())
                model = _decode_dataclass(header["model"], archive, unread_members)
                return model, {
                    name: _decode(value, archive, unread_members) for name, value in header["settings"].items()
                }
        except _UnsupportedFileError as error:
            raise ValueError(f"{os.fspath(path)} {error}") from None
        except Exception as error:  # zipfile, zlib, JSON, NumPy and the models each raise their own exception types
            cause = ascii(str(error))[1:-1][:200]
            raise ValueError(
                f"{os.fspath(path)} is damaged or is not a circlet model ({cause}); copy or learn the model again"
            ) from error


def _encode(value: object, name: str, arrays: dict[str, Array]) -> object:
    if isinstance(value, np.ndarray) and value.dtype.kind in "biufc":
        arrays[name] = value
        return {"array": name}
    if isinstance(value, tuple | list):
        return [_encode(item, f"{name}.{index}", arrays) for index, item in enumerate(value)]
    if isinstance(value, np.generic):
        value = value.item()
    if value is None or isinstance(value, int | float | str):
        return value
    return _encode_dataclass(value, f"{name}.", arrays)


def _encode_dataclass(model: object, prefix: str, arrays: dict[str, Array]) -> dict[str, object]:
    schema = find_schema(model)
    if schema is None:
        raise ValueError(f"a model file cannot hold a {type(model).__name__}; pass a fitted circlet model")
    fields = {key: _encode(getattr(model, name), prefix + key, arrays) for key, name in schema.list_fields().items()}
    return {"kind": schema.kind, "fields": fields}


def _read_header(archive: zipfile.ZipFile) -> dict[str, Any]:
    if sum(member.file_size for member in archive.infolist()) > MAX_BYTES:
        raise _UnsupportedFileError(
            f"declares a size that exceeds the model file limit of {MAX_BYTES >> 20} MB; is it the right file?"
        )
    if f"{HEADER}.npy" not in archive.namelist():
        raise _UnsupportedFileError(
            "is not a circlet model: it has no header; pass a file from circlet.save or circlet learn"
        )
    if archive.getinfo(f"{HEADER}.npy").file_size > MAX_HEADER_BYTES:
        raise ValueError("its header is too long")
    header: dict[str, Any] = json.loads(_read_array(archive, f"{HEADER}.npy").tobytes())
    if header["format"] != "circlet" or header["version"] < 1:
        raise ValueError("its header is that of another format")
    if header["version"] > VERSION:
        raise _make_version_error(f"format version {header['version']}")
    return header


def _read_array(archive: zipfile.ZipFile, name: str) -> Array:
    """Read an array. Its declared size is checked against the member's, and so the limit, before allocation."""
    member = archive.getinfo(name)
    if member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):  # others can expand without bound
        raise ValueError(f"{name} has an unsupported compression method")
    with archive.open(member) as file:
        if npy.read_magic(file) != (1, 0):
            raise ValueError(f"{name} has an unsupported .npy version")
        shape, _, dtype = npy.read_array_header_1_0(file)
        if dtype.kind not in "biufc":
            raise ValueError(f"{name} does not hold plain numbers")
        if file.tell() + math.prod(shape) * dtype.itemsize != member.file_size:
            raise ValueError(f"{name} does not have its declared size")
        file.seek(0)
        return np.asarray(npy.read_array(file, allow_pickle=False), dtype.newbyteorder("="), order="C")


def _decode(value: object, archive: zipfile.ZipFile, unread_members: set[str]) -> object:
    if isinstance(value, list):
        return tuple(_decode(item, archive, unread_members) for item in value)
    if not isinstance(value, dict):
        return value
    if "array" not in value:
        return _decode_dataclass(value, archive, unread_members)
    name = f"{value['array']}.npy"
    unread_members.remove(name)  # the size limit holds only if each member is read once
    return _read_array(archive, name)


def _decode_dataclass(entry: dict[str, Any], archive: zipfile.ZipFile, unread_members: set[str]) -> object:
    if entry["kind"] not in SCHEMA_BY_KIND:
        raise _make_version_error(f"a model of kind {entry['kind']!a:.60}")
    schema = SCHEMA_BY_KIND[entry["kind"]]
    attribute_by_key = schema.list_fields()
    if unknown := entry["fields"].keys() - attribute_by_key.keys():
        raise _make_version_error(f"a field {min(unknown)!a:.60}")
    values = {attribute_by_key[key]: _decode(value, archive, unread_members) for key, value in entry["fields"].items()}
    return schema.load_class()(**values)


def _make_version_error(feature: str) -> _UnsupportedFileError:
    return _UnsupportedFileError(f"was written by a newer circlet: it has {feature}; upgrade circlet")
