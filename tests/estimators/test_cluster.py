import os

import numpy as np
import pytest

import circlet
from circlet.data import batches
from circlet.tiling import plan
from circlet.utils.progress import use_progress_reporter

da = pytest.importorskip("dask.array")
distributed = pytest.importorskip("distributed")
pytestmark = pytest.mark.xdist_group("cluster")

ROWS = np.random.default_rng(0).normal(size=(6000, 16)).cumsum(axis=1)
ESTIMATORS = {
    "mixture": (circlet.CirculantMixture(4, (4, 4), mean="free", max_iter=5, tol=0, random_state=0), "spectra_"),
    "dictionary": (
        circlet.PhaseInvariantDictionary(2, n_nonzero=3, batch_size=None, max_iter=5, random_state=0),
        "generators_",
    ),
    "mini-batches": (circlet.PhaseInvariantDictionary(2, n_nonzero=3, max_iter=5, random_state=0), "generators_"),
}


@pytest.fixture(scope="module")
def cluster():
    options = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0", "memory_limit": "2GB", "silence_logs": 50}
    with distributed.LocalCluster(n_workers=2, threads_per_worker=1, processes=True, **options) as cluster:
        yield cluster


@pytest.fixture
def client(cluster):
    with distributed.Client(cluster) as client:
        client.wait_for_workers(2)
        yield client


def fit_parameters(name, X):
    estimator, attribute = ESTIMATORS[name]
    return getattr(estimator.fit(X), attribute)


@pytest.mark.parametrize("name", ESTIMATORS)
def test_fit_on_cluster_matches_local(client, name):
    X = da.from_array(ROWS, chunks=((5000, 0, *[100] * 10), (9, 7)))
    np.testing.assert_allclose(fit_parameters(name, X), fit_parameters(name, ROWS), rtol=1e-8, atol=1e-10)


@pytest.mark.parametrize("name", ["mixture", "dictionary"])
def test_fit_survives_killed_worker(client, name):
    def kill_after_two_iterations(items, total, label):
        for index, item in enumerate(items):
            if index == 2:
                keys_by_worker = client.has_what()
                killed_worker = max(keys_by_worker, key=lambda address: len(keys_by_worker[address]))
                killed.append(client.run(os.getpid, workers=[killed_worker])[killed_worker])
                os.kill(killed[0], 9)
            yield item

    killed = []
    with use_progress_reporter(kill_after_two_iterations):
        result = fit_parameters(name, da.from_array(ROWS, chunks=(500, 16)))
    assert len(killed) == 1
    np.testing.assert_allclose(result, fit_parameters(name, ROWS), rtol=1e-8, atol=1e-10)


@pytest.mark.parametrize("killed", [False, True])
def test_denoise_volume_on_cluster_matches_local(client, rng, tmp_path, monkeypatch, killed):
    def read_chunk(chunk, block_id):
        if block_id == (1, 1, 0) and trigger.exists():
            trigger.unlink()
            os.kill(os.getpid(), 9)
        return chunk

    trigger = tmp_path / "kill"
    volume = rng.normal(size=(100, 40, 20)).cumsum(axis=0)
    expected = circlet.denoise(volume)
    monkeypatch.setattr(plan, "choose_tile_shape", lambda *_: (20, 20, 20))  # several tiles
    lazy = circlet.denoise(da.from_array(volume, chunks=20).map_blocks(read_chunk, meta=volume[:0, :0, :0]))
    assert lazy.npartitions > 1
    if killed:
        trigger.touch()
    np.testing.assert_allclose(lazy.compute(), expected, atol=1e-4)
    assert not trigger.exists()


def test_fit_signals_distributed_matches_local(client):
    mixture = circlet.CirculantMixture(3, (8,), max_iter=3, random_state=0)
    expected = mixture.fit_signals(ROWS[:200].ravel(), sample_rate=8000).spectra_
    mixture.fit_signals(ROWS[:200].ravel(), sample_rate=8000, distribute=True)
    np.testing.assert_allclose(mixture.spectra_, expected, rtol=1e-8)


@pytest.mark.parametrize("cache_bytes", [0, 1 << 30])
def test_fit_accepts_weights_nan_and_unknown_chunks_without_cache(rng, monkeypatch, cache_bytes):
    X = np.where(rng.random((900, 16)) < 0.02, np.nan, ROWS[:900])
    lazy = da.from_array(X, chunks=(200, 16))
    is_selected = rng.random(900) < 0.9
    weights = rng.random(is_selected.sum())
    mixture = circlet.CirculantMixture(3, max_iter=3, random_state=0)
    expected = mixture.fit(X[is_selected], sample_weight=weights, noise=0.1).spectra_
    monkeypatch.setattr(batches, "CACHE_BYTES", cache_bytes)
    for rows in (lazy[da.from_array(is_selected, chunks=200)], X[is_selected]):
        np.testing.assert_allclose(mixture.fit(rows, sample_weight=weights, noise=0.1).spectra_, expected, rtol=1e-8)


@pytest.mark.parametrize(
    ("X", "message"),
    [
        (np.ones((4, 2, 2)), "flattened"),
        (np.ones((0, 4)), "empty"),
        (np.full((4, 4), "a"), "real"),
        (np.r_[np.ones((9000, 2)), [[np.inf, 0]]], "infinity"),
    ],
)
def test_fit_error_names_invalid_dask_array(X, message):
    with pytest.raises(ValueError, match=message):
        circlet.CirculantMixture().fit(da.from_array(X))


def test_fit_complex_dask_array_matches_numpy():
    X = ROWS[:900] + 1j * ROWS[900:1800]
    mixture = circlet.CirculantMixture(3, max_iter=3, random_state=0)
    expected = mixture.fit(X).spectra_
    np.testing.assert_allclose(mixture.fit(da.from_array(X, chunks=(200, 16))).spectra_, expected, rtol=1e-8)
