import tracemalloc
from dataclasses import replace

import numpy as np
import pytest
from scipy.optimize import nnls
from sklearn.linear_model import orthogonal_mp

from circlet.dictionary.coder import Coder
from circlet.dictionary.model import DenseDictionary, Dictionary
from circlet.dictionary.operator import build_linear_operator

# (generators, period, patch, channels): each layout of the Gram table, and each algorithm for the first correlations
SHAPES = [
    (3, (16,), (16,), 1),
    (2, (13,), (13,), 2),
    (12, (8, 8), (8, 8), 1),
    (5, (8, 8), (8, 8), 1),
    (3, (5, 7), (5, 7), 3),
    (8, (4, 2, 4), (4, 2, 4), 2),
    (2, (3, 4, 5), (3, 4, 5), 1),
    (9, (5, 3, 6), (5, 3, 6), 1),
    (2, (41,), (16,), 2),
    (2, (7, 9), (4, 5), 1),
    (2, (401,), (401,), 2),
    (1, (21, 24), (20, 20), 1),
]


def build_model(rng, n_generators, period, patch_shape, n_channels, **options):
    return Dictionary(rng.normal(size=(n_generators, *period, n_channels)), patch_shape, **{"n_nonzero": 5} | options)


def build_atom_matrix(model):
    """Build the atoms from their definition."""
    axes = tuple(range(len(model.period)))
    window = tuple(map(slice, model.patch_shape))
    atoms = [np.roll(g, s, axes)[window].ravel() for g in model.generators for s in np.ndindex(model.period)]
    atoms = np.array(atoms + [np.ones(model.n_features)] * model.constant_atom)
    return atoms / np.linalg.norm(atoms, axis=1, keepdims=True)


def encode_dense(model, patches, **options):
    return Coder(model, patches.dtype).encode(patches, **options).to_csr(model.n_atoms).toarray()


def solve_greedy_least_squares(atoms, patch, n_nonzero):
    """Apply the order-recursive rule by its definition: add the atom that leaves the smallest error."""
    support = []
    code = np.zeros(len(atoms), patch.dtype)
    for _ in range(n_nonzero):
        basis = np.linalg.qr(atoms[support].T)[0]
        outside = atoms - atoms @ basis.conj() @ basis.T
        outside[support] = np.nan
        support.append(np.nanargmax(np.abs(outside.conj() @ patch) ** 2 / (np.abs(outside) ** 2).sum(1)))
    code[support] = np.linalg.lstsq(atoms[support].T, patch)[0]
    return code


@pytest.mark.parametrize("constant_atom", [True, False])
@pytest.mark.parametrize("shape", SHAPES)
def test_omp_classic_matches_scikit_learn(rng, shape, constant_atom):
    model = build_model(rng, *shape, selection="classic", constant_atom=constant_atom)
    patches = rng.normal(size=(150, model.n_features)) + 0.3
    expected = orthogonal_mp(build_atom_matrix(model).T, patches.T, n_nonzero_coefs=5, precompute=True).T
    np.testing.assert_allclose(encode_dense(model, patches), expected, atol=1e-9)
    float32_codes = encode_dense(model, patches.astype(np.float32))
    assert np.isclose(float32_codes, expected, atol=1e-3).all(1).mean() > 0.98


@pytest.mark.parametrize("shape", SHAPES)
def test_omp_recursive_matches_greedy_least_squares(rng, shape):
    model = build_model(rng, *shape)
    patches = rng.normal(size=(5, model.n_features)) + 0.3
    atoms = build_atom_matrix(model)
    expected = [solve_greedy_least_squares(atoms, patch, 5) for patch in patches]
    np.testing.assert_allclose(encode_dense(model, patches), expected, atol=1e-9)


@pytest.mark.parametrize("selection", ["classic", "recursive"])
@pytest.mark.parametrize("shape", SHAPES)
def test_omp_masked_matches_omp_on_observed_samples(rng, shape, selection):
    model = build_model(rng, *shape, selection=selection)
    patches = rng.normal(size=(6, model.n_features))
    atoms = build_atom_matrix(model)
    patches[[0, 2, 3]] += np.where(rng.random((3, model.n_features)) < 0.3, np.nan, 0)
    for patch, code in zip(patches, encode_dense(model, patches), strict=True):
        is_observed = ~np.isnan(patch)
        norms = np.linalg.norm(atoms[:, is_observed], axis=1)
        unit_atoms = atoms[:, is_observed] / norms[:, None]
        if selection == "classic":
            expected = orthogonal_mp(unit_atoms.T, patch[is_observed], n_nonzero_coefs=5)
        else:
            expected = solve_greedy_least_squares(unit_atoms, patch[is_observed], 5)
        np.testing.assert_allclose(code, expected / norms, atol=1e-9)


def test_omp_masked_skips_unobserved_atoms():
    model = Dictionary(np.array([[1, 1e-4, 0, 0]])[..., None], (4,), n_nonzero=1, constant_atom=False)
    codes = encode_dense(model, np.array([[np.nan, 2.0, np.nan, np.nan], [np.nan] * 4]))
    np.testing.assert_allclose(codes, [[0, 2, 0, 0], [0, 0, 0, 0]], atol=1e-6)


def test_omp_max_error_matches_scikit_learn(rng):
    model = build_model(rng, 4, (32,), (32,), 1, selection="classic", n_nonzero=32, max_error=6.0)
    patches = rng.normal(size=(50, 32))
    patches[0] *= 0.1
    codes = encode_dense(model, patches)
    assert not codes[0].any()
    np.testing.assert_allclose(
        codes[1:], orthogonal_mp(build_atom_matrix(model).T, patches[1:].T, tol=6.0).T, atol=1e-9
    )


@pytest.mark.parametrize("shape", SHAPES)
def test_decode_and_operator_match_atom_matrix(rng, shape):
    model = build_model(rng, *shape)
    atoms = build_atom_matrix(model)
    coder = Coder(model, np.float64)
    operator = build_linear_operator(model)
    patches = rng.normal(size=(3, model.n_features))
    dense = rng.normal(size=(model.n_atoms, 2))
    codes = coder.encode(patches)
    np.testing.assert_allclose(coder.table.get_atoms(), atoms, atol=1e-12)
    np.testing.assert_allclose(coder.decode(codes), codes.to_csr(model.n_atoms) @ atoms, atol=1e-12)
    np.testing.assert_allclose(operator @ dense, atoms.T @ dense, atol=1e-10)
    np.testing.assert_allclose(operator.T @ patches[0], atoms @ patches[0], atol=1e-10)


def test_omp_dense_model_matches_circulant_model(rng):
    model = build_model(rng, 3, (4, 6), (4, 6), 1)
    dense = DenseDictionary(build_atom_matrix(model)[:-1].reshape(-1, 4, 6, 1), n_nonzero=5)
    patches = rng.normal(size=(100, 24)) + 0.5
    np.testing.assert_allclose(encode_dense(dense, patches), encode_dense(model, patches), atol=1e-10)


def test_omp_is_independent_of_thread_count_and_batch(rng):
    model = build_model(rng, 2, (200,), (16,), 1)
    patches = rng.normal(size=(12_000, 16)).astype(np.float32)
    codes = encode_dense(model, patches)
    np.testing.assert_array_equal(encode_dense(model, patches, n_jobs=3), codes)
    np.testing.assert_array_equal(encode_dense(model, patches[7:10]), codes[7:10])  # too few rows for a Gram matrix


@pytest.mark.parametrize("selection", ["classic", "recursive"])
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_omp_stops_at_linearly_dependent_atoms(rng, dtype, selection):
    angles = 2 * np.pi * 3 * np.arange(32) / 32
    model = Dictionary(np.cos(angles)[None, :, None], (32,), selection=selection)
    patches = np.array([np.zeros(32), np.ones(32), np.sin(angles + 0.3), rng.normal(size=32)], dtype)
    codes = encode_dense(model, patches)
    assert np.count_nonzero(codes, axis=1).tolist() == [0, 1, 2, 3]
    np.testing.assert_allclose(codes[:3] @ build_atom_matrix(model), patches[:3], atol=1e-4)


@pytest.mark.parametrize("scale", [2.0**-100, 2.0**100])
def test_omp_float32_is_scale_equivariant(rng, scale):
    model = build_model(rng, 3, (16,), (16,), 1)
    patches = rng.normal(size=(20, 16)).astype(np.float32)
    np.testing.assert_allclose(encode_dense(model, patches * scale) / scale, encode_dense(model, patches), rtol=1e-5)


@pytest.mark.parametrize("selection", ["classic", "recursive"])
def test_omp_float32_is_accurate_on_coherent_atoms(rng, selection):
    tones = np.sin(rng.uniform(0, 0.6, (505, 6, 1)) * np.arange(64) + rng.uniform(0, 7, (505, 6, 1))).sum(1)
    tones += 0.01 * rng.normal(size=tones.shape)
    model = Dictionary(tones[:5, :, None], (64,), selection=selection)
    patches = tones[5:].astype(np.float32)
    patches[::2] += np.where(rng.random((250, 64)) < 0.4, np.nan, 0)
    errors = {n: Coder(replace(model, n_nonzero=n), np.float32).compute_errors(patches) for n in (8, 24, 64)}
    assert (errors[24] < errors[8]).all()
    assert (errors[64] < errors[8]).all()


def test_omp_float32_meets_max_error_under_large_offset(rng):
    model = build_model(rng, 4, (32,), (32,), 1, n_nonzero=32, max_error=4.0)
    errors = Coder(model, np.float32).compute_errors((3000 + rng.normal(size=(200, 32))).astype(np.float32))
    assert 2 < errors.min() <= errors.max() < 4.01


def test_omp_full_rank_code_reconstructs_patch(rng):
    model = replace(build_model(rng, 3, (4, 4), (4, 4), 1), n_nonzero=16)
    patches = rng.normal(size=(20, 16))
    np.testing.assert_allclose(Coder(model, np.float64).approximate(patches), patches, atol=1e-9)


def test_encode_working_memory_is_bounded(rng):
    coder = Coder(build_model(rng, 12, (4, 4), (4, 4), 1, n_nonzero=4), np.float32)

    def measure_working_memory(n_patches):
        patches = rng.standard_normal((n_patches, 16), np.float32)
        tracemalloc.start()
        codes = coder.encode(patches)
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return peak - sum(array.nbytes for array in codes)

    assert measure_working_memory(60_000) > 0.7 * measure_working_memory(400_000)


def test_encode_concatenates_unequal_batches_in_order(rng):
    model = build_model(rng, 12, (8, 8), (8, 8), 1, n_nonzero=20, max_error=30.0)
    patches = rng.standard_normal((3000, 64), np.float32) * np.linspace(0, 1, 3000, dtype=np.float32)[:, None]
    np.testing.assert_array_equal(encode_dense(model, patches, n_jobs=4), encode_dense(model, patches))


def draw_complex(rng, *shape):
    return rng.normal(size=shape) + 1j * rng.normal(size=shape)


def compute_duality_gap(atoms, patch, code, penalty, positive=False):
    """Return the lasso's duality gap on the observed samples, as a fraction of the objective."""
    is_observed = ~np.isnan(patch)
    residual = (patch - code @ atoms)[is_observed]
    correlations = atoms[:, is_observed].conj() @ residual
    dual_point = residual * penalty / max(penalty, (correlations if positive else np.abs(correlations)).max())
    primal = np.linalg.norm(residual) ** 2 / 2 + penalty * np.abs(code).sum()
    dual = np.vdot(dual_point, patch[is_observed]).real - np.linalg.norm(dual_point) ** 2 / 2
    return (primal - dual) / primal


def test_omp_long_codes_match_greedy_least_squares(rng):
    model = build_model(rng, 4, (6, 8), (6, 8), 1, n_nonzero=21)
    patches = rng.normal(size=(3, 48))
    expected = [solve_greedy_least_squares(build_atom_matrix(model), patch, 21) for patch in patches]
    np.testing.assert_allclose(encode_dense(model, patches), expected, atol=1e-9)
    np.testing.assert_allclose(encode_dense(model, patches.astype(np.float32)), expected, atol=1e-4)


def test_omp_masked_ridge_matches_ridge_regression(rng):
    model = build_model(rng, 3, (4, 4), (4, 4), 1)
    patch = np.where(np.arange(16) % 3, rng.normal(size=16), np.nan)
    codes = Coder(model, np.float64, masked_ridge=0.1).encode(patch[None])
    atoms = build_atom_matrix(model)[codes.indices][:, ~np.isnan(patch)]
    expected = np.linalg.solve(atoms @ atoms.T + 0.1 * np.eye(5), atoms @ patch[~np.isnan(patch)])
    np.testing.assert_allclose(codes.values, expected)


@pytest.mark.parametrize("positive", [False, True])
@pytest.mark.parametrize("penalty", [0.003, 0.5])
@pytest.mark.parametrize("shape", SHAPES[:-2])
def test_lasso_closes_duality_gap(rng, shape, penalty, positive):
    model = build_model(rng, *shape, penalty=penalty, positive=positive)
    model = replace(model, n_nonzero=model.max_rank)
    patches = rng.normal(size=(8, model.n_features)) + 0.3
    patches[:2, ::3] = np.nan
    codes = encode_dense(model, patches)
    assert not positive or codes.min() == 0
    for patch, code in zip(patches, codes, strict=True):
        assert compute_duality_gap(build_atom_matrix(model), patch, code, penalty, positive) < 1e-7


def test_lasso_float32_reaches_float64_objective_on_coherent_atoms(rng):
    tones = np.sin(rng.uniform(0, 0.5, (42, 4, 1)) * np.arange(128) + rng.uniform(0, 7, (42, 4, 1))).sum(1)
    model = Dictionary(tones[:2, :, None], (32,), penalty=0.02, n_nonzero=32)
    patches = np.vstack([tones[2:, :32], np.zeros(32)])
    objectives = []
    for dtype in (np.float32, np.float64):
        codes = encode_dense(model, patches.astype(dtype))
        objectives.append(((patches - codes @ build_atom_matrix(model)) ** 2).sum(1) / 2 + 0.02 * np.abs(codes).sum(1))
    np.testing.assert_allclose(*objectives, rtol=1e-3)


def test_nonnegative_omp_matches_scipy_nnls(rng):
    model = DenseDictionary(rng.normal(size=(12, 20, 1)), n_nonzero=12, positive=True, constant_atom=False)
    atoms = Coder(model, np.float64).table.get_atoms()
    patches = rng.normal(size=(20, 20))
    np.testing.assert_allclose(encode_dense(model, patches), [nnls(atoms.T, patch)[0] for patch in patches], atol=1e-9)
    for patch, code in zip(patches, encode_dense(model, patches, n_nonzero=2), strict=True):
        assert np.count_nonzero(code) <= 2
        np.testing.assert_allclose(code[code > 0], nnls(atoms[code > 0].T, patch)[0])
    errors = ((patches - encode_dense(model, patches, max_error=1e3) @ atoms) ** 2).sum(1)
    np.testing.assert_allclose(errors, (patches**2).sum(1))


@pytest.mark.parametrize(("period", "patch_shape"), [((12,), (12,)), ((3, 4), (3, 4)), ((19,), (12,))])
def test_complex_coding_matches_dense_solutions(rng, period, patch_shape):
    model = Dictionary(draw_complex(rng, 3, *period, 1), patch_shape, n_nonzero=4)
    atoms = build_atom_matrix(model)
    patches = draw_complex(rng, 5, 12)
    patches[0, ::4] = np.nan
    codes = encode_dense(model, patches)
    for patch, code in zip(patches, codes, strict=True):
        is_observed = ~np.isnan(patch)
        np.testing.assert_allclose(
            code, solve_greedy_least_squares(atoms[:, is_observed], patch[is_observed], 4), atol=1e-9
        )
    np.testing.assert_allclose(Coder(model, np.complex128).approximate(patches), codes @ atoms, atol=1e-12)
    np.testing.assert_allclose(build_linear_operator(model) @ codes.T, (codes @ atoms).T, atol=1e-12)
    np.testing.assert_allclose(build_linear_operator(model).H @ patches[1], atoms.conj() @ patches[1], atol=1e-12)
    for patch, code in zip(patches, encode_dense(replace(model, penalty=0.5, n_nonzero=12), patches), strict=True):
        assert compute_duality_gap(atoms, patch, code, 0.5) < 2e-4
