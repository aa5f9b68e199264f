import socket
from pathlib import Path

import numpy as np
import pytest

import circlet
from circlet.tiling import plan

da = pytest.importorskip("dask.array")
zarr = pytest.importorskip("zarr")
distributed = pytest.importorskip("distributed")


@pytest.fixture(name="volume")
def write_volume(clean_image, rng):
    noisy = (clean_image[None, :48, :40] * 10.0 + 100 * rng.normal(size=(12, 48, 40))).astype(np.uint16)
    np.save("in.npy", noisy)
    return noisy


@pytest.mark.parametrize("version", [2, 3])
def test_denoise_zarr_matches_in_memory_result(run_cli, volume, version):
    zarr.create_array("in.zarr", data=volume, chunks=(12, 24, 16), attributes={"unit": "um"}, zarr_format=version)
    run_cli("denoise in.npy -o out.npy --sigma 100")
    for force in ("", "--force"):
        run_cli(f"denoise in.zarr -o out.zarr --sigma 100 {force}")
    stored = zarr.open_array("out.zarr")
    assert (stored.chunks, stored.dtype, stored.metadata.zarr_format) == ((12, 24, 16), np.uint16, version)
    assert dict(stored.attrs) == {"unit": "um"}
    assert np.abs(stored[:].astype(int) - np.load("out.npy")).max() <= 1
    assert not list(Path().glob(".*"))


def test_upscale_ome_zarr_uses_axes_and_updates_scale(run_cli, volume):
    level = {"path": "0", "coordinateTransformations": [{"type": "scale", "scale": [5, 0.5, 0.5]}]}
    attributes = {
        "ome": {"version": "0.5", "multiscales": [{"axes": [{"name": n} for n in "tyx"], "datasets": [level]}]}
    }
    zarr.create_group("in.zarr", attributes=attributes).create_array("0", data=volume[:2])
    assert run_cli("upscale in.zarr -o out.zarr --json").fields["axes"] == "TYX"
    group = zarr.open_group("out.zarr")
    assert group["0"].shape == (2, 96, 80)
    (level,) = group.attrs["ome"]["multiscales"][0]["datasets"]
    assert level["coordinateTransformations"][0]["scale"] == [5, 0.25, 0.25]


def test_force_keeps_directory_that_is_not_zarr(run_cli, volume):
    Path("out.zarr").mkdir()
    Path("out.zarr/thesis.txt").touch()
    assert "not a Zarr store" in run_cli("denoise in.npy -o out.zarr --sigma 0 --force", status=1).stderr
    assert Path("out.zarr/thesis.txt").exists()


def test_unresponsive_scheduler_is_reported(run_cli, volume, monkeypatch):
    monkeypatch.setattr("circlet.pipeline.backend.CONNECT_TIMEOUT_SECONDS", 0.2)
    with socket.create_server(("127.0.0.1", 0)) as server:
        address = f"tcp://127.0.0.1:{server.getsockname()[1]}"
        assert address in run_cli(f"denoise in.npy -o out.npy --scheduler {address}", status=1).stderr


def test_cluster_matches_local_results(run_cli, volume):
    learn = "learn mixture in.npy --components 3 --patches 3000 --iterations 3 -o"
    run_cli("denoise in.npy -o local.npy")
    run_cli(f"{learn} local.npz")
    with distributed.LocalCluster(
        n_workers=1, processes=False, protocol="tcp", host="127.0.0.1", dashboard_address=None
    ) as cluster:
        run_cli(f"denoise in.npy -o remote.zarr --scheduler {cluster.scheduler_address}")
        run_cli(f"{learn} remote.npz --scheduler {cluster.scheduler_address}")
        assert cluster.scheduler.n_tasks
    assert np.abs(zarr.open_array("remote.zarr")[:].astype(int) - np.load("local.npy")).max() <= 1
    np.testing.assert_allclose(np.load("remote.npz")["values"], np.load("local.npz")["values"], rtol=1e-3)


@pytest.mark.parametrize("chunks", [(1, 50, 1, 32), (2, 7, 2, 200)])
def test_dask_tiles_read_store_directly_for_any_axis_order(rng, monkeypatch, chunks):
    noisy = rng.normal(size=(2, 330, 2, 310)).cumsum(axis=1).astype(np.float32)
    options = {"sigma": 1, "channel_axis": 0, "batch_axes": 2, "preset": "fast"}
    expected = circlet.denoise(noisy, **options)
    monkeypatch.setattr(
        plan,
        "choose_tile_shape",
        lambda shape, n, *args, original=plan.choose_tile_shape: original(shape, 1 if args else n),
    )
    stored = da.from_zarr(zarr.create_array("in.zarr", data=noisy, chunks=chunks))
    lazy = circlet.denoise(stored, **options)
    assert lazy.npartitions > 4
    assert stored.name not in lazy.dask.layers
    np.testing.assert_allclose(lazy.compute(), expected, atol=1e-4)


def test_denoise_zarr_keeps_missing_samples(run_cli, volume):
    samples = volume[0].astype(np.float32)
    samples[:20, :10] = np.nan
    zarr.create_array("in.zarr", data=samples, chunks=(16, 16))
    np.save("plane.npy", samples)
    assert "200 missing" in run_cli("denoise in.zarr -o out.zarr --sigma 100").stderr
    run_cli("denoise plane.npy -o out.npy --sigma 100")
    np.testing.assert_allclose(zarr.open_array("out.zarr")[:], np.load("out.npy"), atol=0.1)
