"""The plugin in a real napari viewer. OpenGL needs a display: run these under xvfb-run where there is none."""

import os
import sys
import threading
from importlib.resources import files

import numpy as np
import pytest
from scipy import ndimage
from sklearn.datasets import load_sample_image

import circlet

napari = pytest.importorskip("napari")
npe2 = pytest.importorskip("npe2")
pytest.importorskip("pytestqt")

pytestmark = pytest.mark.skipif(
    sys.platform == "linux" and (not os.environ.get("DISPLAY") or os.environ.get("QT_QPA_PLATFORM") == "offscreen"),
    reason="needs an X display for OpenGL; use xvfb-run",
)
TIMEOUT_MS = 120_000
PREVIEW_NAME = "circlet preview"


@pytest.fixture(scope="module", name="shared_viewer")
def create_viewer(qapp):
    """Return one viewer for all tests, since creating it takes seconds."""
    viewer = napari.Viewer()
    viewer.window.resize(1100, 700)
    if "circlet" not in npe2.PluginManager.instance():
        npe2.PluginManager.instance().register(npe2.PluginManifest.from_file(files("circlet.napari") / "napari.yaml"))
    yield viewer
    viewer.close()


@pytest.fixture(name="viewer")
def reset_viewer(shared_viewer):
    shared_viewer.screenshot(flash=False)  # makes the OpenGL context current, which removing a layer assumes
    shared_viewer.layers.clear()
    return shared_viewer


@pytest.fixture(name="widget")
def open_widget(viewer, qtbot):
    dock, widget = viewer.window.add_plugin_dock_widget("circlet", "Restore")
    yield widget
    widget.live_preview.value = False
    viewer.window.remove_dock_widget(dock)


@pytest.fixture(name="clean")
def load_clean_image():
    return load_sample_image("flower.jpg")[120:312:2, 230:422:2].mean(axis=-1).astype(np.float32)


def restore_layer(widget, viewer, qtbot):
    layer_count = len(viewer.layers)
    widget.run_button.native.click()
    qtbot.waitUntil(lambda: widget.run_button.enabled, timeout=TIMEOUT_MS)
    assert len(viewer.layers) == layer_count + 1, widget.status.value
    return viewer.layers[-1]


def test_denoise_matches_library_and_keeps_geometry(viewer, widget, qtbot, clean, rng):
    noisy = (clean + rng.normal(0, 15, (2, *clean.shape))).astype(np.float32)
    geometry = {"scale": (5, 0.2, 0.3), "translate": (1, 2, 3), "units": ("s", "um", "um"), "rotate": 20}
    source = viewer.add_image(noisy, name="cells", axis_labels=("t", "y", "x"), colormap="magma", **geometry)
    assert widget.axes.value == "TYX"
    restored = restore_layer(widget, viewer, qtbot)
    np.testing.assert_array_equal(restored.data, circlet.denoise(noisy, batch_axes=0))
    assert (restored.name, restored.colormap.name) == ("cells denoised", "magma")
    assert (restored.units, restored.axis_labels) == (source.units, source.axis_labels)
    np.testing.assert_allclose(restored.scale, source.scale)
    np.testing.assert_allclose(restored.data_to_world((1, 20, 30)), source.data_to_world((1, 20, 30)))


def test_deblur_reduces_error(viewer, widget, qtbot, clean):
    blurred = ndimage.gaussian_filter(clean, 1.5)
    viewer.add_image(blurred)
    widget.task.value = "deblur"
    widget.blur.value = "Gaussian"
    widget.preset.value = "fast"
    assert np.std(restore_layer(widget, viewer, qtbot).data - clean) < 0.85 * np.std(blurred - clean)


def test_inpaint_fills_labels_of_rgba_layer(viewer, widget, qtbot, clean):
    pixels = np.dstack([clean, clean, clean, np.full_like(clean, 200)]).astype(np.uint8)
    labels = np.zeros(clean.shape, np.uint8)
    labels[40:42] = 7
    viewer.add_image(np.where(labels[..., None] * [1, 1, 1, 0], np.uint8(255), pixels), rgb=True)
    widget.task.value = "inpaint"
    widget.preset.value = "fast"
    widget.run_button.native.click()
    assert "labels layer" in widget.status.value
    viewer.add_labels(labels)
    restored = restore_layer(widget, viewer, qtbot).data
    assert restored.dtype == np.uint8
    np.testing.assert_array_equal(restored[labels == 0], pixels[labels == 0])
    assert np.abs(restored[labels > 0] - pixels[labels > 0].astype(int)).mean() < 12


@pytest.mark.parametrize("multiscale", [False, True])
def test_preview_follows_camera_and_slice(viewer, widget, qtbot, rng, multiscale):
    noisy = (100 * np.arange(3)[:, None, None] + rng.normal(0, 10, (3, 700, 900))).astype(np.float32)
    source = viewer.add_image([noisy, noisy[:, ::2, ::2]] if multiscale else noisy, scale=(1, 0.5, 0.5))
    widget.sigma.value = "10"
    widget.live_preview.value = True
    for frame, center in [(2, (100, 120)), (1, (250, 350))]:
        viewer.dims.set_current_step(0, frame)
        viewer.scene.camera.zoom = 10
        viewer.scene.camera.center = center

        def check_preview(frame=frame, center=center):
            assert PREVIEW_NAME in viewer.layers
            np.testing.assert_allclose(viewer.layers[PREVIEW_NAME].extent.world.mean(axis=0), (frame, *center), atol=2)

        qtbot.waitUntil(check_preview, timeout=TIMEOUT_MS)
        preview = viewer.layers[PREVIEW_NAME]
        assert preview.data.shape[0] == 1
        assert preview.data.size < 200 * 200
        assert np.abs(preview.data - 100 * frame).mean() < 2
    assert viewer.layers.selection.active is source
    assert widget.image.choices == (source,)
    widget.live_preview.value = False
    assert list(viewer.layers) == [source]


def test_cancel_stops_worker_thread_and_adds_no_layer(viewer, widget, qtbot, rng, monkeypatch):
    from circlet.utils.progress import track_progress

    may_continue = threading.Event()
    has_ended = threading.Event()
    tile_threads = []

    def denoise_slowly(samples, **_):
        try:
            for index in track_progress(range(4), 4, "tiles"):
                tile_threads.append(threading.current_thread())
                if index == 1:
                    may_continue.wait(30)
        finally:
            has_ended.set()
        return samples

    monkeypatch.setattr(circlet, "denoise", denoise_slowly)
    viewer.add_image(rng.normal(size=(32, 32)))
    widget.run_button.native.click()
    qtbot.waitUntil(lambda: widget.progress_bar.native.value() == 25, timeout=TIMEOUT_MS)
    widget.cancel_button.native.click()
    assert widget.run_button.enabled
    may_continue.set()
    qtbot.waitUntil(has_ended.is_set, timeout=TIMEOUT_MS)
    qtbot.wait(50)
    assert len(tile_threads) == 2
    assert threading.main_thread() not in tile_threads
    assert len(viewer.layers) == 1


def test_invalid_settings_show_an_error(viewer, widget, qtbot, rng):
    viewer.add_image(rng.normal(size=(32, 32)))
    widget.axes.value = "ZYX"
    widget.run_button.native.click()
    assert "axes ZYX" in widget.status.value
    widget.axes.value = "YX"
    widget.sigma.value = "-1"
    widget.run_button.native.click()
    qtbot.waitUntil(lambda: widget.run_button.enabled, timeout=TIMEOUT_MS)
    assert widget.status.value.startswith("Error: sigma")
    assert len(viewer.layers) == 1


@pytest.mark.parametrize(
    ("shape", "labels", "expected"),
    [((8, 9, 9), None, "ZYX"), ((3, 9, 9), None, "TYX"), ((2, 8, 9, 9), None, "TZYX"), ((8, 2, 9, 9), "zcyx", "ZCYX")],
)
def test_axes_follow_shape_and_labels(viewer, widget, shape, labels, expected):
    viewer.add_image(np.zeros(shape), axis_labels=labels and tuple(labels))
    assert widget.axes.value == expected
