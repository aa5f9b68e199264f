"""Every dictionary of the comparison on audio, at a common size: ``p * 64`` atoms and the constant one."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, cached_property
from typing import Any

import numpy as np

from benchmarks.common import read_music, sample_patches
from benchmarks.papers.baselines.motif import learn_motif
from benchmarks.papers.baselines.si_dl import learn_si_dl
from benchmarks.papers.study import Study
from circlet import KSVD, PhaseInvariantDictionary
from circlet.dictionary.model import DenseDictionary
from circlet.dsp.transforms import get_transform

PIECES = ("danzi", "brahms")
PATCH_LENGTH = 64
N_NONZERO = 8
CODER_OPTIONS = {"n_nonzero": N_NONZERO, "selection": "classic", "n_jobs": 1}
PAPER_OPTIONS = {"update": "sequential", "batch_size": None, **CODER_OPTIONS}

_read_cached_music = cache(read_music)


def get_pass_count(study: Study) -> int:
    """Return the passes of both K-SVD and the paper's method; the paper does not specify them."""
    return 10 if study.quick else 50


def build_dense_dictionary(atoms: np.ndarray) -> KSVD:
    """Return `atoms` of shape (n_atoms, *patch_shape) and the constant atom, with the common coder."""
    return KSVD.from_model(DenseDictionary(atoms[..., None].astype(np.float32))).set_params(**CODER_OPTIONS)


def build_dct_dictionary(patch_shape: tuple[int, ...]) -> KSVD:
    """Return the orthonormal DCT, whose first atom is the constant one."""
    return build_dense_dictionary(get_transform(patch_shape, "reflect").matrix[1:].reshape(-1, *patch_shape))


def build_circulant_dictionary(generators: np.ndarray) -> PhaseInvariantDictionary:
    return PhaseInvariantDictionary.from_generators(generators, **CODER_OPTIONS)


def build_sliding_dictionary(generators: np.ndarray) -> PhaseInvariantDictionary:
    """Return each generator at every offset at which it overlaps a patch, truncated at the patch's ends."""
    length = generators.shape[1]
    return PhaseInvariantDictionary.from_generators(
        np.pad(generators, ((0, 0), (0, length - 1))), length, **CODER_OPTIONS
    )


@dataclass(frozen=True)
class Trial:
    """One piece of music and one seed. Each method learns `n` generators from the first ten seconds."""

    study: Study
    piece: str
    seed: int
    n_patches: int = 10_000

    @cached_property
    def training_signal(self) -> np.ndarray:
        return _read_cached_music(self.study.data_directory, self.piece)[0]

    @cached_property
    def training_patches(self) -> np.ndarray:
        return sample_patches(self.training_signal, (PATCH_LENGTH,), self.n_patches, self.seed)

    @cached_property
    def test_patches(self) -> np.ndarray:
        test_signal = _read_cached_music(self.study.data_directory, self.piece)[1]
        return sample_patches(test_signal, (PATCH_LENGTH,), 4000 if self.study.quick else 20_000, self.seed)

    def fit_ksvd(self, n: int) -> KSVD:
        estimator = KSVD(n, max_iter=get_pass_count(self.study), random_state=self.seed, **CODER_OPTIONS)
        return estimator.set_params(n_nonzero=min(N_NONZERO, n + 1)).fit(self.training_patches)

    def learn_si_dl(self, n: int, n_passes: int = 20) -> np.ndarray:
        n_passes = min(n_passes, 4) if self.study.quick else n_passes
        return learn_si_dl(self.training_signal, n, PATCH_LENGTH, N_NONZERO / PATCH_LENGTH, n_passes, 64, self.seed)

    def learn_motif(self, n: int) -> np.ndarray:
        excerpts = sample_patches(self.training_signal, (2 * PATCH_LENGTH - 1,), 2000, self.seed)
        return learn_motif(excerpts, n, PATCH_LENGTH, 3 if self.study.quick else 10, self.seed)

    def fit_paper_method(self, n: int) -> PhaseInvariantDictionary:
        estimator = PhaseInvariantDictionary(
            n, max_iter=get_pass_count(self.study), random_state=self.seed, **PAPER_OPTIONS
        )
        return estimator.fit(self.training_patches)

    def fit_default(self, n: int, period: int | None = None) -> PhaseInvariantDictionary:
        estimator = PhaseInvariantDictionary(n, period=period, random_state=self.seed, n_jobs=1)
        return estimator.fit(self.training_patches).set_params(**CODER_OPTIONS)


@dataclass(frozen=True)
class Method:
    """`learn(trial, p)` stores ``p * n_parameters`` parameters. Slow methods stop at ``p = max_size``."""

    learn: Callable[[Trial, int], Any]
    n_parameters: int = PATCH_LENGTH
    max_size: int = 16


METHODS = {
    "K-SVD": Method(lambda trial, p: trial.fit_ksvd(p * PATCH_LENGTH), PATCH_LENGTH**2),
    "K-SVD, circularized": Method(lambda trial, p: trial.fit_ksvd(p).circularized().set_params(**CODER_OPTIONS)),
    "SI-DL": Method(
        lambda trial, p: build_dense_dictionary(trial.learn_si_dl(p * PATCH_LENGTH)), PATCH_LENGTH**2, max_size=5
    ),
    # Generators that learn to rely on shifts get worse as plain atoms, so the form above is not SI-DL's best.
    "SI-DL, one pass": Method(
        lambda trial, p: build_dense_dictionary(trial.learn_si_dl(p * PATCH_LENGTH, 1)), PATCH_LENGTH**2, max_size=8
    ),
    "SI-DL, circularized": Method(lambda trial, p: build_circulant_dictionary(trial.learn_si_dl(p))),
    "SI-DL, sliding": Method(lambda trial, p: build_sliding_dictionary(trial.learn_si_dl(p))),
    "MoTIF": Method(
        lambda trial, p: build_dense_dictionary(trial.learn_motif(p * PATCH_LENGTH)), PATCH_LENGTH**2, max_size=3
    ),
    "MoTIF, circularized": Method(lambda trial, p: build_circulant_dictionary(trial.learn_motif(p))),
    "MoTIF, sliding": Method(lambda trial, p: build_sliding_dictionary(trial.learn_motif(p))),
    "PI-DL": Method(Trial.fit_paper_method),
    "circlet": Method(Trial.fit_default),
    "circlet, period": Method(lambda trial, p: trial.fit_default(1, period=p * PATCH_LENGTH)),
}
