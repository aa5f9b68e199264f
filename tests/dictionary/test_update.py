import numpy as np
import pytest

from circlet import PhaseInvariantDictionary
from circlet.data.batches import add_statistics
from circlet.dictionary.fixed_point import to_fixed_point
from circlet.dictionary.update import compute_batch_statistics


def build_design_matrix(generators, patch_shape, codes):
    """Return the matrix whose column i holds the patches for generators with a single 1 at entry i, at fixed norms."""
    period = generators.shape[1 : 1 + len(patch_shape)]
    axes = tuple(range(len(period)))
    window = tuple(map(slice, patch_shape))

    def extract_windows(stack):
        return np.array([np.roll(g, s, axes)[window].ravel() for g in stack for s in np.ndindex(period)])

    scaled = codes / np.linalg.norm(extract_windows(generators), axis=1)
    return np.array(
        [(scaled @ extract_windows(unit.reshape(generators.shape))).ravel() for unit in np.eye(generators.size)]
    ).T


@pytest.mark.parametrize("is_complex", [False, True])
@pytest.mark.parametrize("update", ["joint", "sequential"])
@pytest.mark.parametrize(
    ("size", "patch_shape", "n_channels"),
    [((9,), (9,), 1), ((4, 3), (4, 3), 1), ((2, 3, 2), (2, 3, 2), 1), ((6, 2), (6,), 2), ((13,), (8,), 1),
     ((4, 5), (3, 3), 1), ((9, 2), (5,), 2)],
)  # fmt: skip
def test_update_matches_dense_least_squares(rng, size, patch_shape, n_channels, update, is_complex):
    def draw_normal(*shape):
        return rng.normal(size=shape) + 1j * rng.normal(size=shape) if is_complex else rng.normal(size=shape)

    options = {"n_nonzero": 3, "update": update, "n_channels": n_channels}
    dictionary = PhaseInvariantDictionary.from_generators(draw_normal(3, *size), patch_shape, **options)
    patches = draw_normal(300, dictionary.n_features_in_) + 0.5
    codes = dictionary.transform(patches).toarray()
    generators = dictionary.generators_.copy()
    target = (patches - codes[:, -1:] * dictionary.components_[-1]).ravel()
    design = build_design_matrix(generators, patch_shape, codes[:, :-1])
    expected = generators.ravel()
    for free in np.split(np.arange(expected.size), 1 if update == "joint" else 3):
        expected[free] += np.linalg.lstsq(design[:, free], target - design @ expected)[0]
    expected = expected.reshape(3, -1) / np.linalg.norm(expected.reshape(3, -1), axis=1, keepdims=True)
    np.testing.assert_allclose(dictionary.partial_fit(patches).generators_.reshape(3, -1), expected, atol=1e-5)


@pytest.mark.parametrize("period", [8, 13])
def test_statistics_add_over_patches(rng, period):
    model = PhaseInvariantDictionary.from_generators(rng.normal(size=(2, period)), 8, n_nonzero=3).model_
    patches = np.where(rng.random((100, 8)) < 0.05, np.nan, rng.normal(size=(100, 8)))
    parts = add_statistics(compute_batch_statistics(patches[:30], model), compute_batch_statistics(patches[30:], model))
    for actual, expected in zip(parts, compute_batch_statistics(patches, model), strict=True):
        assert np.max(abs(actual - expected)) < 1e-9


@pytest.mark.parametrize("bits", [2, 4, 8, 16, 32])
def test_fixed_point_rounds_to_nearest_over_full_range(rng, bits):
    generators = rng.normal(size=(3, 4, 5)).astype(np.float32)
    integers, scales = to_fixed_point(generators, bits)
    assert (np.abs(integers).max((1, 2)) == 2 ** (bits - 1) - 1).all()
    assert np.abs(integers - generators / scales[:, None, None]).max() <= 0.5 + 1e-6


@pytest.mark.parametrize("bits", [1, 33, 2.5])
def test_fixed_point_rejects_invalid_bits(bits):
    with pytest.raises(ValueError, match="bits"):
        to_fixed_point(np.ones((1, 4)), bits)


@pytest.mark.parametrize("period", [8, 13])
def test_statistics_gradient_matches_lasso_objective_derivative(rng, period):
    patches = rng.normal(size=(30, 8))

    def compute_statistics(generators):
        return compute_batch_statistics(
            patches, PhaseInvariantDictionary.from_generators(generators, 8, penalty=0.4).model_
        )

    generators = rng.normal(size=(2, period))
    generators /= np.linalg.norm(generators, axis=1, keepdims=True)
    step = 1e-6 * rng.normal(size=generators.shape)
    expected = (compute_statistics(generators - step).objective - compute_statistics(generators + step).objective) / 2
    assert np.vdot(compute_statistics(generators).gradient, step) == pytest.approx(expected, rel=1e-4)
