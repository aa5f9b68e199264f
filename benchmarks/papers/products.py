"""Section 3.2 of the dictionary paper: products with the dictionary by FFT, against its dense matrix."""

from functools import partial

import numpy as np
from matplotlib.figure import Figure

from benchmarks.common import measure_time, print_table
from benchmarks.papers.study import Study, format_mean_and_range
from circlet import PhaseInvariantDictionary

N_GENERATORS = 5
BATCH_SIZES = (1, 64)


def run(study: Study) -> None:
    lengths = 2 ** np.arange(4, 11 if study.quick else 13)
    times = np.array([[time_products(length, seed) for seed in study.seeds] for length in lengths])
    rows = []
    for length, length_times in zip(lengths, times, strict=True):
        rows.append([length])
        for dense, fft in length_times.transpose(1, 2, 0):
            rows[-1] += [float(dense.mean()), float(fft.mean()), format_mean_and_range(dense / fft, 2)]
    header = [
        f"{batch_size} per batch: {name}" for batch_size in BATCH_SIZES for name in ("dense, µs", "FFT, µs", "ratio")
    ]
    print_table(f"D x and Dᵀ y for each vector, {N_GENERATORS} generators, float32", ["samples", *header], rows)
    study.save_figure(plot_times(lengths, times.mean(axis=1)), "products")


def time_products(length: int, seed: int) -> list[list[float]]:
    """Return, per batch size, the microseconds of both products for one vector: dense, then by FFT."""
    rng = np.random.default_rng(seed)
    dictionary = PhaseInvariantDictionary.from_generators(rng.standard_normal((N_GENERATORS, length), np.float32))
    matrix = dictionary.components_.T
    operator = dictionary.as_operator()
    times = []
    for batch_size in BATCH_SIZES:
        codes = rng.standard_normal((batch_size, matrix.shape[1]), np.float32).T.squeeze()
        repeats = int(np.clip(2**18 // (length * batch_size), 2, 200)) if length < 1024 else 3
        functions = (
            partial(_apply_forward_and_adjoint, dictionary_operator, dictionary_operator.T, codes)
            for dictionary_operator in (matrix, operator)
        )
        times.append([1e6 * measure_time(function, repeats)[0] / batch_size for function in functions])
    return times


def _apply_forward_and_adjoint(forward, adjoint, codes: np.ndarray) -> np.ndarray:
    return adjoint @ (forward @ codes)


def plot_times(lengths: np.ndarray, times: np.ndarray) -> Figure:
    figure = Figure((5.5, 3.6), layout="constrained")
    axes = figure.subplots()
    for batch_size, line, (dense, fft) in zip(BATCH_SIZES, ("o-", "s--"), times.transpose(1, 2, 0), strict=True):
        axes.loglog(lengths, dense, "C0" + line, label=f"dense, {batch_size} per batch", markersize=4)
        axes.loglog(lengths, fft, "C3" + line, label=f"FFT, {batch_size} per batch", markersize=4)
    axes.set_xticks(lengths, map(str, lengths))
    axes.minorticks_off()
    axes.set(xlabel="samples in a patch", ylabel="µs for each vector")
    axes.grid(alpha=0.3)
    axes.legend(frameon=False)
    return figure
