import numba
import numpy as np
import pytest

from circlet.simd import vector
from circlet.simd.transpose import transpose_block


@numba.njit
def compute_softmax(x, out):
    values = vector.load(x, 0)
    exponentials = vector.exp(values - vector.reduce_max(values))
    vector.store(out, (0,), exponentials / vector.reduce_sum(exponentials))


@numba.njit
def compute_log(x, out):
    for offset in range(0, len(x), vector.count_lanes(x)):
        vector.store(out, offset, vector.log(vector.load(x, offset)))


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_vector_softmax_matches_numpy(rng, dtype):
    x = rng.uniform(-20, 20, vector.round_up_to_lanes(1, dtype)).astype(dtype)
    out = np.empty_like(x)
    compute_softmax(x, out)
    np.testing.assert_allclose(out, np.exp(x) / np.exp(x).sum(), rtol=100 * np.finfo(dtype).eps)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_vector_log_matches_numpy(rng, dtype):
    limits = np.finfo(dtype)
    x = np.r_[np.exp(rng.uniform(-80, 80, 509)), rng.uniform(0.5, 2, 512), 1, limits.tiny, limits.max].astype(dtype)
    out = np.empty_like(x)
    compute_log(x, out)
    np.testing.assert_allclose(out, np.log(x), rtol=4 * limits.eps)


@numba.njit
def transpose_and_compare(source, target):
    transpose_block(vector.get_pointer(source, 0), source.shape[1], vector.get_pointer(target, 0), target.shape[1])
    values = vector.load_wide(source, 0, 4)
    return vector.compare_greater(2 * values - 1, vector.splat(values, 0))


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_transpose_block_and_wide_comparison_match_numpy(rng, dtype):
    lanes = vector.round_up_to_lanes(1, dtype)
    source = rng.random((lanes, 7)).astype(dtype)
    target = np.zeros((lanes // 4, lanes), dtype)
    mask = transpose_and_compare(source, target)
    np.testing.assert_array_equal(target, source[:, : lanes // 4].T)
    assert [mask >> i & 1 for i in range(4 * lanes)] == list(source.ravel()[: 4 * lanes] > 0.5)
