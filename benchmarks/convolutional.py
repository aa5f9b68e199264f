"""The convolutional dictionary: learning beside SPORCO and alphacsc, event detection, and growth with length."""

import time
import tracemalloc
from pathlib import Path

import numpy as np
from scipy.ndimage import gaussian_filter
from scipy.optimize import linear_sum_assignment
from scipy.signal import convolve
from threadpoolctl import threadpool_limits

from benchmarks.common import print_table, read_images
from circlet import ConvolutionalDictionary, PhaseInvariantDictionary
from circlet.dictionary.model import normalize_atoms


def measure_cpu_time(function, *arguments):
    """Return the CPU seconds of one call, and its result."""
    start = time.process_time()
    result = function(*arguments)
    return time.process_time() - start, result


def read_ecg(data_directory: Path) -> np.ndarray:
    return np.loadtxt(data_directory / "signals" / "ecg_mitdb100_360hz.csv", delimiter=",", skiprows=1)[:, 0]


def read_bearing(data_directory: Path, race: str) -> np.ndarray:
    return np.load(data_directory / "signals" / f"bearing_{race}_race_48828hz.npy")


def standardize(signal: np.ndarray) -> np.ndarray:
    return (signal.astype(float) - np.median(signal)) / signal.std()


def fit_circlet(signals, n_atoms, atom_shape, penalty, positive=False, seed=0) -> float:
    """Return the final objective, as the peers' functions do."""
    estimator = ConvolutionalDictionary(n_atoms, atom_shape, penalty, positive=positive, n_jobs=1, random_state=seed)
    return estimator.fit(signals).objective_history_.min()


def fit_sporco(signals, n_atoms, atom_shape, penalty) -> float:
    import sporco.fft
    from sporco.dictlrn.cbpdndl import ConvBPDNDictLearn

    sporco.fft.pyfftw_threads = 1
    stack = np.moveaxis(signals, 0, -1).astype(np.float32)
    atoms = np.random.default_rng(0).normal(size=(*atom_shape, n_atoms)).astype(np.float32)
    settings: dict = {"MaxMainIter": 200}
    if len(atom_shape) > 1:  # as in its example for images
        settings = {"MaxMainIter": 100, "CBPDN": {"rho": 50 * penalty + 0.5}, "CCMOD": {"rho": 10.0}}
    options = ConvBPDNDictLearn.Options(settings, dmethod="cns")
    solver = ConvBPDNDictLearn(atoms, stack, penalty, options, dmethod="cns", dimK=1, dimN=len(atom_shape))
    solver.solve()
    return (
        np.square(solver.reconstruct().squeeze() - stack.squeeze()).sum() / 2 + penalty * np.abs(solver.getcoef()).sum()
    )


def fit_alphacsc(signals, n_atoms, atom_shape, penalty, n_iterations=20) -> float:
    from alphacsc import BatchCDL

    options = {"lmbd_max": "fixed", "rank1": False, "D_init": "chunk", "random_state": 0, "verbose": 0}
    return BatchCDL(n_atoms, atom_shape[0], penalty, n_iterations, **options).fit(signals[:, None]).pobj_[-1]


def report_learning(data_directory: Path, quick: bool) -> None:
    length = 2000 if quick else 7200
    images = read_images(data_directory, "set12")
    crops = np.array([images[i][64:192, 64:192] for i in ((0,) if quick else (0, 1, 2, 4))], float) / 255
    cases = {
        "ECG": (standardize(read_ecg(data_directory))[None, :length], 8, (64,), 1.0),
        "Bearing, outer race": (standardize(read_bearing(data_directory, "outer"))[None, :length], 4, (64,), 1.5),
        "Bearing, inner race": (standardize(read_bearing(data_directory, "inner"))[None, :length], 4, (64,), 1.5),
        "Images": (crops - gaussian_filter(crops, (0, 3, 3)), 32, (8, 8), 0.1),
    }
    warm_up = (cases["ECG"][0][:, :600], 2, (16,), 1.0)
    fit_circlet(*warm_up)
    fit_alphacsc(*warm_up, n_iterations=2)
    rows = []
    for name, case in cases.items():
        zero_objective = np.square(case[0]).sum() / 2
        runs = [measure_cpu_time(fit_circlet, *case, False, seed) for seed in range(3)]
        methods = {"SPORCO": measure_cpu_time(fit_sporco, *case), "circlet, worst of 3 seeds": np.max(runs, 0)}
        if len(case[2]) == 1:
            methods["alphacsc (non-negative)"] = measure_cpu_time(fit_alphacsc, *case)
            methods["circlet, non-negative"] = measure_cpu_time(fit_circlet, *case, True)
        rows += [
            [name, method, float(objective / zero_objective), seconds]
            for method, (seconds, objective) in methods.items()
        ]
    print_table("Convolutional learning", ["data", "method", "objective", "CPU s"], rows)


def compute_f1(events, positions: np.ndarray, indices: np.ndarray) -> float:
    """Return the F1 score of a one-to-one matching by atom and by position within one sample."""
    is_match = (np.abs(events.position[:, None] - positions) <= 1) & (events.generator[:, None] == indices)
    return float(2 * is_match[linear_sum_assignment(is_match, maximize=True)].sum() / sum(is_match.shape))


def report_events(quick: bool) -> None:
    t = np.arange(32) - 15
    rng = np.random.default_rng(0)
    atom_sets = {
        "Random, tapered": rng.normal(size=(3, 32)) * np.hanning(32),
        "Gabor": [np.exp(-(t**2) / 30) * np.cos(frequency * t + 0.3) for frequency in (0.6, 1.3, 2.1)],
        "Biphasic spikes": [
            np.exp(-(t**2) / a) - 0.5 * np.exp(-((t - b) ** 2) / 16) for a, b in ((4, 4), (9, -6), (12, 7))
        ],
    }
    size = (3, 5000 if quick else 20_000)
    rows = []
    for name, waveforms in atom_sets.items():
        atoms = normalize_atoms(np.array(waveforms))
        codes = (rng.random(size) < 1 / 150) * rng.uniform(1, 3, size) * rng.choice([-1, 1], size)
        clean = sum(convolve(code, atom, "same") for code, atom in zip(codes, atoms, strict=True))
        indices, centers = np.nonzero(codes)
        positions = centers + np.abs(atoms).argmax(1)[indices] - 15
        for sigma in (0.05, 0.1):
            signal = clean + sigma * rng.normal(size=clean.shape)
            dictionaries = (
                PhaseInvariantDictionary.from_generators(atoms, n_nonzero=4),
                ConvolutionalDictionary.from_atoms(atoms),
            )
            rows.append(
                [name, sigma, *(compute_f1(d.events(signal, threshold=0.5), positions, indices) for d in dictionaries)]
            )
    print_table("F1 of overlapping events", ["atoms", "sigma", "patch dictionary", "convolutional"], rows)


def report_growth(data_directory: Path, quick: bool) -> None:
    minute = standardize(read_ecg(data_directory)).astype(np.float32)
    rows = []
    for n_minutes in (1, 6) if quick else (1, 6, 60):
        signal = np.tile(minute, n_minutes) + 0.02 * np.random.default_rng(0).standard_normal(
            n_minutes * len(minute), np.float32
        )
        estimator = ConvolutionalDictionary(8, 64, 1.0, n_jobs=1, random_state=0)
        row: list = [n_minutes]
        for method in (estimator.fit, estimator.transform):
            tracemalloc.start()
            row += [measure_cpu_time(method, signal)[0], tracemalloc.get_traced_memory()[1] / 1e6]
            tracemalloc.stop()
        rows.append(row)
    print_table("Growth with the length of an ECG", ["minutes", "fit, CPU s", "MB", "transform, CPU s", "MB"], rows)
    seconds, events = measure_cpu_time(estimator.events, minute)
    print(f"\n`events` takes {seconds:.2f} s for one minute, with {len(events.position)} events.")


def run(data_directory: Path, quick: bool) -> None:
    with threadpool_limits(1):
        report_learning(data_directory, quick)
        report_events(quick)
        report_growth(data_directory, quick)
