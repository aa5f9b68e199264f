"""Estimators whose defaults suit the kind of signal in a corpus."""

import math
from typing import Any

import circlet
from circlet.pipeline.corpus import Corpus

Parameters = dict[str, Any]

_FRAME_SECONDS = 0.064
_COMPONENTS_PER_SECOND = 13
_MIN_AUDIO_COMPONENTS = 8
_MAX_AUDIO_COMPONENTS = 512
_PATCHES_PER_PERIOD = 4  # for 1-D signals; for images a period of one patch is best
_MAX_PATCH_WITH_PERIOD = 256  # above this length, learning a longer period takes minutes
_DICTIONARY_DEFAULTS: dict[str, Parameters] = {
    "sound": {"n_generators": 4, "patch_shape": (64,)},
    "traces": {"n_generators": 4, "patch_shape": (64,)},
    "pictures": {"n_generators": 12, "patch_shape": (8, 8)},
    "volumes": {"n_generators": 12, "patch_shape": (4, 4, 4)},
}
_CONVOLUTIONAL_DEFAULTS_BY_AXIS_COUNT: dict[int, Parameters] = {
    1: {"n_atoms": 8, "atom_shape": (64,)},
    2: {"n_atoms": 32, "atom_shape": (8, 8)},
    3: {"n_atoms": 16, "atom_shape": (4, 4, 4)},
}
_MIXTURE_DEFAULTS: dict[str, Parameters] = {
    "sound": {"boundary": "periodic"},
    "traces": {"n_components": 32, "boundary": "reflect", "patch_shape": (32,)},
    "pictures": {"n_components": 200, "boundary": "reflect", "patch_shape": (8, 8)},
    "volumes": {"n_components": 64, "boundary": "reflect", "patch_shape": (4, 4, 4)},
}


def drop_unset(parameters: Parameters) -> Parameters:
    """Return `parameters` without those that are None."""
    return {name: value for name, value in parameters.items() if value is not None}


def build_dictionary(corpus: Corpus, **parameters: object) -> "circlet.PhaseInvariantDictionary":
    """Return an unfitted dictionary. `parameters` that are None take the default for `corpus`."""
    resolved = _DICTIONARY_DEFAULTS[corpus.kind] | drop_unset(parameters)
    if corpus.n_axes == 1 and resolved["patch_shape"][0] <= _MAX_PATCH_WITH_PERIOD:
        resolved.setdefault("period", (_PATCHES_PER_PERIOD * resolved["patch_shape"][0],))
    return circlet.PhaseInvariantDictionary(**resolved)


def build_convolutional_dictionary(corpus: Corpus, **parameters: object) -> "circlet.ConvolutionalDictionary":
    """Return an unfitted convolutional dictionary. `parameters` that are None take the default for `corpus`."""
    resolved = _CONVOLUTIONAL_DEFAULTS_BY_AXIS_COUNT[corpus.n_axes] | drop_unset(parameters)
    return circlet.ConvolutionalDictionary(**resolved, remove_baseline=True)


def build_mixture(corpus: Corpus, **parameters: object) -> "circlet.CirculantMixture":
    """Return an unfitted mixture. `parameters` that are None take the default for `corpus`."""
    defaults = dict(_MIXTURE_DEFAULTS[corpus.kind])
    if corpus.sample_rate:
        defaults["patch_shape"] = (2 ** round(math.log2(_FRAME_SECONDS * corpus.sample_rate)),)
        seconds = corpus.measure_duration(_MAX_AUDIO_COMPONENTS / _COMPONENTS_PER_SECOND)
        defaults["n_components"] = max(_MIN_AUDIO_COMPONENTS, round(_COMPONENTS_PER_SECOND * seconds))
    return circlet.CirculantMixture(**defaults | drop_unset(parameters))
