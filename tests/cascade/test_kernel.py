import numpy as np
import pytest

from circlet.cascade import kernel
from circlet.cascade.kernel import get_adapted_weights, run_passes
from circlet.cascade.model import CascadePass
from circlet.cascade.reference import COEFFICIENT_LIMIT, compute_patch_covariance, get_lattice, mirror_indices, run_pass
from circlet.serialization.pretrained import WEIGHTS_DIRECTORY, load_pretrained

LATTICES = [((6,), (2,), (1,)), ((4, 6), (2, 3), (1, 2)), ((5, 5), (1, 1), (0, 0)), ((2, 4, 4), (1, 2, 4), (0, 1, 3))]


def draw_pass(rng, lattice, n_inputs=1, n_filters=7, n_components=5):
    size = np.prod(lattice[0])
    shapes = [1, (n_filters, size), (n_components, n_inputs * n_filters), n_components, (n_components, n_filters)]
    shapes += [(n_filters, n_components), n_filters, (n_inputs, n_filters), (size, n_filters)]
    return CascadePass(*lattice, *(rng.normal(0, 0.4, shape).astype(np.float32) for shape in shapes))


@pytest.mark.parametrize("lattice", LATTICES)
@pytest.mark.parametrize("n_inputs", [1, 2])
@pytest.mark.parametrize("side", [1, 3, 29])
def test_kernel_matches_reference(rng, monkeypatch, lattice, n_inputs, side):
    monkeypatch.setattr(kernel, "TILE_SIZE_BY_AXIS_COUNT", dict.fromkeys((1, 2, 3), 500))
    shape = tuple(side + axis for axis in range(len(lattice[0])))
    noisy, guide = rng.normal(0, 3, (2, *shape)).astype(np.float32)
    spectrum = rng.uniform(0.5, 1.5, (8,) * len(shape))
    passes = [draw_pass(rng, lattice, n_inputs) for _ in range(3)]
    expected = noisy[..., None]
    for cascade_pass in passes:
        expected = run_pass(
            get_lattice(cascade_pass),
            get_adapted_weights(cascade_pass, spectrum),
            expected,
            noisy[..., None],
            guide[..., None],
        )
    np.testing.assert_allclose(run_passes(passes, noisy, spectrum, guide, 2), expected[..., 0], atol=1e-3)


def test_reference_matches_loop_over_patches(rng):
    cascade_pass = draw_pass(rng, LATTICES[1])
    noisy = rng.normal(0, 3, (9, 11))
    weights = get_adapted_weights(cascade_pass, None)
    noise = np.zeros((29, 31))
    for top in range(-5, 9, 2):
        for left in range(-8, 11, 3):
            patch = noisy[
                np.ix_(mirror_indices(np.arange(top, top + 4), 9), mirror_indices(np.arange(left, left + 6), 11))
            ]
            c = weights.filters @ patch.ravel()
            activations = np.maximum(0, weights.gate @ abs(c) + weights.gate_bias)
            variances = np.exp(weights.spectra @ activations + weights.slopes[0] * abs(c) + weights.bias)
            removed = weights.synthesis @ (c.clip(-COEFFICIENT_LIMIT, COEFFICIENT_LIMIT) / (1 + variances))
            noise[10 + top : 14 + top, 10 + left : 16 + left] += removed.reshape(4, 6) / 4
    result = run_pass(get_lattice(cascade_pass), weights, noisy[..., None], noisy[..., None])
    np.testing.assert_allclose(result[..., 0], noisy - noise[10:19, 10:21], atol=1e-4)


def test_adapted_filters_have_unit_noise_response(rng):
    spectrum = np.abs(np.fft.fft2(np.ones((2, 3)) / 6**0.5, (16, 16))) ** 2
    filters = get_adapted_weights(draw_pass(rng, LATTICES[1]), spectrum).filters
    responses = np.abs(np.fft.fft2(filters.reshape(-1, 4, 6), (16, 16))) ** 2
    np.testing.assert_allclose((responses * spectrum).mean(axis=(1, 2)), 1, rtol=1e-3)
    np.testing.assert_allclose(compute_patch_covariance(np.ones((4, 4)), (4, 6)), np.eye(24), atol=1e-12)


def test_pretrained_models_stay_small():
    sizes = {path.stem: path.stat().st_size for path in WEIGHTS_DIRECTORY.glob("*.npz")}
    assert {"picture", "picture-fast", "volume", "volume-fast"} <= sizes.keys()
    assert sizes.pop("picture-blind") < 4_000_000
    assert max(sizes.pop("picture-blind-fast"), sizes.pop("speech")) < 1_200_000
    assert max(sizes.values()) < 500_000


@pytest.mark.parametrize("name", ["picture", "volume"])
def test_region_matches_full_result(rng, name):
    passes = load_pretrained(name).passes
    for _ in range(6):
        shape = rng.integers(3, 150 if name == "picture" else 45, len(passes[0].stride))
        noisy = rng.normal(size=shape).cumsum(axis=0).astype(np.float32)
        region = tuple(slice(*np.sort(rng.choice(n + 1, 2, replace=False)).tolist()) for n in shape)
        expected = run_passes(passes, noisy, None, None, 2)[region]
        np.testing.assert_array_equal(run_passes(passes, noisy, None, None, 2, region)[region], expected)
