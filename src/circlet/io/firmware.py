"""Export a dictionary's generators as fixed-point numbers, in a C header or a CSV file, with a test vector."""

import csv
import re
import textwrap
from dataclasses import replace
from pathlib import Path

import numpy as np

from circlet.dictionary.fixed_point import to_fixed_point
from circlet.dictionary.model import Dictionary
from circlet.estimators.dictionary import PhaseInvariantDictionary
from circlet.utils.files import write_atomically
from circlet.utils.metrics import compute_snr
from circlet.utils.types import Array

_TEST_BITS = 12
_LEGEND = """\
A phase-invariant dictionary, exported by circlet. All arrays are flat, in C order, with channels last.
Generator k is generators[k] * scales[k].
Atom k * n_shifts + s is generator k shifted towards higher indices, cut to the patch, and scaled to unit norm:
    atom[i] = generators[k][(i - s) mod period] / sqrt(sum of their squares), for i from 0 to patch_shape - 1.
With several axes this holds on each, and s counts the shifts in C order. Channels are not shifted.
If constant_atom is 1, one more atom follows, with all its samples equal. If mean_removed is 1, the generators were
learned on zero-mean patches.
Test vector: test_correlations[k][s] is exactly the sum over i of test_patch[i] * generators[k][(i - s) mod period].
Orthogonal matching pursuit ({selection} rule) codes test_patch as test_coefficients on the atoms test_atoms."""


def export_dictionary(model: Dictionary, path: Path, bits: int) -> float:
    """Write `model` to a .h or .csv file with `bits` bits per number; return the quantization SNR in dB."""
    integers, scales = to_fixed_point(model.generators, bits)
    rounded = (integers.T * scales).T
    sizes = {
        "bits": bits,
        "n_generators": len(integers),
        "n_axes": len(model.patch_shape),
        "n_channels": model.n_channels,
        "n_shifts": int(np.prod(model.period)),
        "n_nonzero": model.n_nonzero,
        "constant_atom": int(model.constant_atom),
        "mean_removed": int(model.origin.mean_removed),
    }
    arrays = {"patch_shape": np.array(model.patch_shape), "period": np.array(model.period), "scales": scales}
    arrays |= {"generators": integers.reshape(len(integers), -1), **_compute_test_vector(model, integers, rounded)}
    legend = _LEGEND.format(selection=model.selection).splitlines()
    with write_atomically(path) as temporary_path:
        if path.suffix.lower() == ".csv":
            _write_csv(temporary_path, legend, sizes, arrays)
        else:
            temporary_path.write_text(_format_header(path.stem, legend, sizes, arrays))
    return compute_snr(model.generators, rounded)


def _compute_test_vector(model: Dictionary, integers: Array, rounded: Array) -> dict[str, Array]:
    limit = 2 ** (_TEST_BITS - 1)
    patch = np.random.default_rng(0).integers(-limit, limit, (*model.patch_shape, model.n_channels))
    axes = tuple(range(1, patch.ndim))
    window = (slice(None), *map(slice, model.patch_shape))
    correlations = [
        np.tensordot(np.roll(integers, shift, axes)[window], patch, patch.ndim) for shift in np.ndindex(model.period)
    ]
    coder = PhaseInvariantDictionary.from_model(replace(model, generators=rounded.astype(np.float32), max_error=None))
    code = coder.transform(patch.reshape(1, -1).astype(np.float32))
    return {
        "test_patch": patch.ravel(),
        "test_correlations": np.transpose(correlations),
        "test_atoms": code.indices,  # type: ignore[union-attr]
        "test_coefficients": code.data,  # type: ignore[dict-item]
    }


def _write_csv(path: Path, legend: list[str], sizes: dict[str, int], arrays: dict[str, Array]) -> None:
    with path.open("w", newline="") as file:
        file.writelines(f"# {line}\n" for line in legend)
        writer = csv.writer(file, lineterminator="\n")
        writer.writerows(sizes.items())
        writer.writerows([name, *row] for name, array in arrays.items() for row in np.atleast_2d(array).tolist())


def _format_header(stem: str, legend: list[str], sizes: dict[str, int], arrays: dict[str, Array]) -> str:
    prefix = re.sub(r"^(?![a-z])", "circlet_", re.sub(r"[^a-z0-9]+", "_", stem.lower()).strip("_")).strip("_")
    lines = ["/*", *(f" * {line}" for line in legend), " */"]
    lines += [f"#ifndef {prefix.upper()}_H", f"#define {prefix.upper()}_H", "", "#include <stdint.h>", ""]
    lines += [f"#define {prefix.upper()}_{name.upper()} {value}" for name, value in sizes.items()]
    c_types = {"generators": f"int{max(8, 1 << (sizes['bits'] - 1).bit_length())}_t", "test_correlations": "int64_t"}
    for name, array in arrays.items():
        c_type = "float" if array.dtype.kind == "f" else c_types.get(name, "int32_t")
        lengths = "".join(f"[{length}]" for length in array.shape)
        lines += ["", f"static const {c_type} {prefix}_{name}{lengths} = {{"]
        for row in np.atleast_2d(array).tolist():
            text = ", ".join(f"{value:.8e}f" if c_type == "float" else str(value) for value in row)
            lines += [
                f"    {line}"
                for line in textwrap.wrap(f"{{{text}}}," if array.ndim > 1 else text, 110, break_on_hyphens=False)
            ]
        lines.append("};")
    return "\n".join([*lines, "", "#endif", ""])
