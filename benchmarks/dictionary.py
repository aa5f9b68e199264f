"""Dictionaries: coding and learning beside SPAMS and dictlearn, recovery, approximation quality and the tasks."""

import sys
import tempfile
import tracemalloc
from functools import partial
from pathlib import Path

import numpy as np
import spams
from scipy.signal import find_peaks
from threadpoolctl import threadpool_info

import circlet
from benchmarks import convolutional
from benchmarks.common import (
    add_noise,
    compute_psnr,
    compute_snr,
    measure_process,
    measure_time,
    print_table,
    read_images,
    read_music,
    sample_patches,
)
from circlet import KSVD, PhaseInvariantDictionary
from circlet.dictionary.model import DenseDictionary, normalize_atoms
from circlet.utils.parallel import resolve_thread_count

IMAGE_PATCH = (8, 8)


def sample_image_patches(data_directory: Path, name: str, count: int) -> np.ndarray:
    return sample_patches(read_images(data_directory, name), IMAGE_PATCH, count) / 255


def score_atoms(atoms: np.ndarray, X: np.ndarray, selection: str) -> float:
    """Return the 8-sparse SNR of any atoms, given as rows, under circlet's OMP."""
    return KSVD.from_model(DenseDictionary(np.ascontiguousarray(atoms)[..., None], selection=selection)).score(X)


def prepare_spams_coder(dictionary: PhaseInvariantDictionary, X: np.ndarray):
    """Return a call that codes `X` as `dictionary` would, with all conversions done in advance."""
    atoms = np.asfortranarray(dictionary.components_.T, X.dtype)
    columns = np.asfortranarray(np.nan_to_num(X).T)
    if dictionary.penalty:
        return partial(spams.lasso, columns, atoms, lambda1=dictionary.penalty, pos=dictionary.positive, numThreads=1)
    options = {"L": dictionary.model_.n_nonzero, "eps": dictionary.max_error or 0.0, "numThreads": 1}
    if np.isnan(X).any():
        return partial(spams.ompMask, columns, atoms, np.asfortranarray(~np.isnan(X).T), **options)
    return partial(spams.omp, columns, atoms, **options)


def measure_omp(name: str, dictionary: PhaseInvariantDictionary, X: np.ndarray, n_peer_rows: int) -> list:
    """Return a table row. SPAMS codes `n_peer_rows`; its time for all is extrapolated, with one Gram matrix."""
    repeats = 3 if len(X) > 1 else 200
    seconds, codes = measure_time(partial(dictionary.set_params(n_jobs=1).transform, X), repeats)
    subset = X[:n_peer_rows]
    peer_seconds, peer_codes = measure_time(prepare_spams_coder(dictionary, subset), repeats, warm_up=False)
    if len(subset) < len(X):
        setup_seconds = measure_time(prepare_spams_coder(dictionary, subset[:2]), 2, warm_up=False)[0]
        peer_seconds = setup_seconds + (peer_seconds - setup_seconds) * len(X) / len(subset)
    is_observed = ~np.isnan(subset)
    snr, peer_snr = (
        compute_snr(subset[is_observed], dictionary.inverse_transform(matrix)[is_observed])
        for matrix in (codes[:n_peer_rows], peer_codes.T)
    )
    return [
        name,
        len(X),
        1e6 * peer_seconds / len(X),
        1e6 * seconds / len(X),
        peer_seconds / seconds,
        f"{snr - peer_snr:+.3f}",
    ]


def report_omp(data_directory: Path, quick: bool) -> None:
    n = 4000 if quick else 20_000
    train = read_images(data_directory, "train400")[::4]
    test = read_images(data_directory, "bsd68")
    train_audio, test_audio = read_music(data_directory, "brahms")
    volume = np.stack(train[:16]).cumsum(0)

    def fit_dictionary(n_generators, patch_shape, **options):
        X = sample_patches({1: train_audio, 2: train, 3: volume[:, :90]}[len(patch_shape)], patch_shape, 10_000)
        return PhaseInvariantDictionary(n_generators, patch_shape, max_iter=20, random_state=0, **options).fit(X)

    default = fit_dictionary(12, IMAGE_PATCH)
    bounded = PhaseInvariantDictionary.from_generators(default.generators_, n_nonzero=32, max_error=64 * 8.0**2)
    X = sample_patches(test, IMAGE_PATCH, 5 * n)
    audio = sample_patches(test_audio, (64,), n)
    masked = np.where(np.random.default_rng(0).random((n // 4, 64)) < 0.3, np.float32("nan"), X[: n // 4])
    cases = [
        ("12 of 8x8", default, X, n // 2),
        ("5 of 8x8", fit_dictionary(5, IMAGE_PATCH), X[:n], n // 4),
        ("5 of 64", fit_dictionary(5, (64,)), audio, n // 4),
        ("12 of 8x8, float64", default, X[:n].astype(float), n // 10),
        ("12 of 8x8, 30% missing", default, masked, n // 40),
        ("12 of 8x8, max_error", bounded, X[:n], n // 4),
        ("12 of 7x7", fit_dictionary(12, (7, 7)), sample_patches(test, (7, 7), n), n // 4),
        ("12 of 16x16", fit_dictionary(12, (16, 16)), sample_patches(test, (16, 16), n // 4), n // 20),
        ("12 of 4x4x4", fit_dictionary(12, (4, 4, 4)), sample_patches(volume[:, 90:], (4, 4, 4), n), n // 4),
        ("4 of period 256", fit_dictionary(4, (64,), period=256), audio, n // 4),
        ("12 of 8x8", default, X[:1], 1),
    ]
    header = ["generators", "patches", "SPAMS, µs", "circlet, µs", "ratio", "SNR difference, dB"]
    print_table("OMP, per patch on one thread", header, [measure_omp(*case) for case in cases])
    seconds = [
        measure_time(partial(default.set_params(n_jobs=n_jobs).transform, X), 2, warm_up=False)[0]
        for n_jobs in (1, None)
    ]
    print(f"\n{resolve_thread_count(None)} threads are {seconds[0] / seconds[1]:.2f} times as fast as one.")


def report_lasso(data_directory: Path) -> None:
    train = sample_image_patches(data_directory, "train400", 10_000)
    X = sample_image_patches(data_directory, "bsd68", 1000)
    dictionaries = {
        "12 of 8x8": PhaseInvariantDictionary(12, IMAGE_PATCH, max_iter=20, n_jobs=1, random_state=0).fit(train),
        "KSVD, 256 atoms": KSVD(256, IMAGE_PATCH, max_iter=3, n_jobs=1, random_state=0).fit(train),
    }
    rows = []
    for name, dictionary in dictionaries.items():
        for penalty, positive in ((0.1, False), (0.02, False), (0.02, True)):
            dictionary.set_params(penalty=penalty, positive=positive)
            seconds, codes = measure_time(partial(dictionary.transform, X), 2)
            peer_seconds, peer_codes = measure_time(prepare_spams_coder(dictionary, X), 2, warm_up=False)
            objective, peer_objective = (
                np.square(X - dictionary.inverse_transform(matrix), dtype=float).sum() / 2
                + penalty * np.abs(matrix.data).sum(dtype=float)
                for matrix in (codes, peer_codes.T)
            )
            timing = [1e3 * peer_seconds, 1e3 * seconds, peer_seconds / seconds]
            rows.append(
                [name, penalty, positive, codes.nnz / len(X), *timing, f"{objective / peer_objective - 1:+.0e}"]
            )
    header = [
        "dictionary",
        "penalty",
        "positive",
        "nonzeros",
        "SPAMS, ms",
        "circlet, ms",
        "ratio",
        "objective difference",
    ]
    print_table("Lasso, 1,000 patches on one thread", header, rows)


def report_memory(quick: bool) -> None:
    rng = np.random.default_rng(0)
    dictionary = PhaseInvariantDictionary.from_generators(rng.normal(size=(12, 8, 8)), n_jobs=1)
    batch_learner = PhaseInvariantDictionary(12, IMAGE_PATCH, batch_size=None, max_iter=1, n_jobs=1)
    rows = []
    for count in (10_000, 100_000) if quick else (10_000, 500_000):
        X = rng.standard_normal((count, 64), np.float32)
        row: list = [count]
        for method in (dictionary.transform, batch_learner.fit):
            method(X[:100])
            tracemalloc.start()
            result = method(X)
            result_bytes = sum(getattr(result, name, np.empty(0)).nbytes for name in ("data", "indices", "indptr"))
            row.append((tracemalloc.get_traced_memory()[1] - result_bytes) / 1e6)
            tracemalloc.stop()
        rows.append(row)
    print_table("Memory beyond the data and the result", ["patches", "transform, MB", "batch pass, MB"], rows)


def report_learning(data_directory: Path) -> None:
    train = sample_image_patches(data_directory, "train400", 40_000)
    test = sample_image_patches(data_directory, "bsd68", 40_000)
    options = {"K": 256, "mode": 2, "lambda1": 0.15, "iter": 80, "batchsize": 512, "verbose": False, "numThreads": 1}
    peer_seconds, atoms = measure_time(partial(spams.trainDL, np.asfortranarray(train.T), **options), warm_up=False)
    rows = [["spams.trainDL", 1e3 * peer_seconds, 1.0, score_atoms(atoms.T, test, "recursive")]]
    for seed, max_iter in ((0, None), (1, None), (2, None), (0, 30), (0, 10)):
        estimator = PhaseInvariantDictionary(12, IMAGE_PATCH, max_iter=max_iter, n_jobs=1, random_state=seed)
        seconds = measure_time(partial(estimator.fit, train))[0]
        rows.append([f"seed {seed}, max_iter={max_iter}", 1e3 * seconds, peer_seconds / seconds, estimator.score(test)])
    print_table("Learning from 40,000 patches on one thread", ["method", "ms", "ratio", "dB on bsd68"], rows)


def report_recovery(quick: bool) -> None:
    rows = []
    for n_shifts, snr in ((20, np.inf), (20, 20), (3, np.inf), (3, 20)):
        n_recovered = []
        for seed in range(10, 11 if quick else 14):
            rng = np.random.default_rng(seed)
            kernels = normalize_atoms(rng.normal(size=(45, 20)))
            atoms = np.array([np.roll(kernel, shift) for kernel in kernels for shift in rng.permutation(20)[:n_shifts]])
            supports = rng.random((2000, len(atoms))).argpartition(3)[:, :3]
            X = np.einsum("ns,nsm->nm", rng.normal(size=(2000, 3)), atoms[supports])
            X += rng.normal(size=X.shape) * X.std() * 10 ** (-snr / 20)
            learned = PhaseInvariantDictionary(45, n_nonzero=3, random_state=seed).fit(X.astype(np.float32))
            n_recovered.append((np.abs(kernels @ learned.components_.T).max(1) > 0.99).sum())
        rows.append([n_shifts, snr, float(100 * np.mean(n_recovered) / 45), f"{min(n_recovered)} of 45"])
    print_table("Recovery of 45 kernels", ["shifts in use", "SNR, dB", "recovered, %", "worst run"], rows)


def report_ksvd(data_directory: Path, quick: bool) -> None:
    from dictlearn import DictionaryLearning

    train = sample_image_patches(data_directory, "train400", 1000 if quick else 5000)
    test = sample_image_patches(data_directory, "bsd68", 20_000)
    rows = []
    for algorithm, update in (("ksvd", "exact"), ("aksvd", "approximate")):
        peer = DictionaryLearning(256, max_iter=10, fit_algorithm=algorithm, n_nonzero_coefs=8, random_state=0)
        peer_seconds = measure_time(partial(peer.fit, train), repeats=1, warm_up=False)[0]
        peer_snr = score_atoms(peer.components_, test, "classic")
        for n_passes in (3, 5, 7, 10, 15, 20, 40):
            estimator = KSVD(256, IMAGE_PATCH, update=update, max_iter=n_passes, n_jobs=1, random_state=0)
            seconds = measure_time(partial(estimator.fit, train), repeats=1, warm_up=n_passes == 3)[0]
            snr = estimator.set_params(selection="classic").score(test)
            if snr >= peer_snr:
                break
        rows.append([update, peer_seconds, peer_snr, n_passes, seconds, snr, peer_seconds / seconds])
    header = ["update", "dictlearn, s", "its dB", "passes", "circlet, s", "dB", "ratio"]
    print_table("K-SVD, 256 atoms, against ten passes of dictlearn", header, rows)


def report_approximation(data_directory: Path, quick: bool) -> None:
    splits = {"set12": [sample_image_patches(data_directory, name, 40_000) for name in ("train400", "set12")]}
    for name in ("danzi", "brahms"):
        splits[name] = [sample_patches(part, (64,), 40_000) for part in read_music(data_directory, name)]
    cases: list = [("set12", 12, IMAGE_PATCH, None)]
    cases += [(name, count, 64, period) for name in ("danzi", "brahms") for count, period in ((16, None), (4, 256))]
    rows = []
    for name, n_generators, patch_shape, period in cases:
        train, test = splits[name]
        scores = []
        for seed in range(1 if quick else 3):
            estimator = PhaseInvariantDictionary(n_generators, patch_shape, period=period, random_state=seed)
            scores.append(estimator.fit(train).set_params(selection="classic").score(test))
        rows.append([name, n_generators, period, estimator.generators_.size, min(scores), max(scores)])
    print_table("Held-out SNR, classic rule", ["data", "generators", "period", "parameters", "min dB", "max dB"], rows)


def report_tasks(data_directory: Path, quick: bool) -> None:
    dictionary = PhaseInvariantDictionary(12, IMAGE_PATCH, random_state=0).fit_signals(
        read_images(data_directory, "train400")
    )
    images = read_images(data_directory, "set12")[: 2 if quick else 12]
    masks = [np.random.default_rng(i).random(image.shape) < 0.3 for i, image in enumerate(images)]
    noisy = [add_noise(image, 25, i) for i, image in enumerate(images)]
    tasks = {
        "approximate": lambda i: circlet.approximate(images[i], dictionary, n_jobs=1),
        "denoise, sigma 25": lambda i: circlet.denoise(noisy[i], 25, model=dictionary, n_jobs=1),
        "inpaint, 30% missing": lambda i: circlet.inpaint(images[i], masks[i], model=dictionary, n_jobs=1),
    }
    rows = []
    for name, task in tasks.items():
        seconds, results = zip(
            *(measure_time(partial(task, i), 1, warm_up=not i) for i in range(len(images))), strict=True
        )
        rows.append([name, sum(seconds), float(np.mean(list(map(compute_psnr, images, results))))])
    print_table("Tasks on set12 with twelve generators", ["task", "s, one thread", "PSNR"], rows)


def report_events(data_directory: Path) -> None:
    def detect_events(signal):
        return PhaseInvariantDictionary(2, 128, 3, random_state=0).fit_signals(signal).events(signal)

    ecg = convolutional.read_ecg(data_directory)
    events = detect_events(ecg)
    peaks = find_peaks(ecg, height=0.3, distance=100)[0]
    beats = events.position[np.abs(events.amplitude) > np.abs(events.amplitude).max() / 2]
    n_correct = sum(np.abs(peaks - beat).min() <= 4 for beat in beats)
    rows = [["heartbeats", f"{len(peaks)} R peaks", f"{len(beats)}, {n_correct} within 4 samples of one"]]
    rates = np.arange(50, 200, 0.1)
    for race, nominal_rate in (("outer", 81.125), ("inner", 118.875)):
        events = detect_events(convolutional.read_bearing(data_directory, race))
        spectrum = np.abs(np.exp(2j * np.pi * np.outer(rates, events.position / 48828)) @ np.abs(events.amplitude))
        rows.append([f"{race} race", f"{nominal_rate} Hz nominal", f"{rates[spectrum.argmax()]:.1f} Hz"])
    print_table("Events", ["signal", "expected", "detected"], rows)


def report_compile_time() -> None:
    code = "import circlet, numpy; circlet.PhaseInvariantDictionary(max_iter=2).fit(numpy.eye(64, dtype='f4'))"
    with tempfile.TemporaryDirectory() as cache_directory:
        command = ["env", f"NUMBA_CACHE_DIR={cache_directory}", sys.executable, "-c", code]
        rows = [[name, measure_process(command)[0]] for name in ("first", "second")]
    print_table("A process that imports and fits", ["run", "s"], rows)


def run(data_directory: Path, quick: bool) -> None:
    # The OpenBLAS in SPAMS does not recognize recent processors, and its fallback kernels halve its speed.
    kernels = {pool["architecture"] for pool in threadpool_info() if pool["internal_api"] == "openblas"}
    print(f"\nOpenBLAS kernels: {', '.join(sorted(kernels))}. If one predates AVX2, set OPENBLAS_CORETYPE=Haswell.")
    report_omp(data_directory, quick)
    report_lasso(data_directory)
    report_memory(quick)
    report_learning(data_directory)
    report_recovery(quick)
    report_ksvd(data_directory, quick)
    report_approximation(data_directory, quick)
    report_tasks(data_directory, quick)
    report_events(data_directory)
    convolutional.run(data_directory, quick)
    if not quick:
        report_compile_time()
