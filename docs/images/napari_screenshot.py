"""Make napari.jpg, on a photograph that scikit-learn bundles. Without a display, run it under xvfb-run."""

from pathlib import Path

import napari
import numpy as np
from PIL import Image
from qtpy.QtTest import QTest
from scipy import ndimage
from sklearn.datasets import load_sample_image

from circlet.napari.widget import PREVIEW_LAYER_NAME, RestoreWidget

clean = ndimage.zoom(load_sample_image("china.jpg").mean(axis=-1), 2)
noisy = clean + np.random.default_rng(0).normal(0, 30, clean.shape)
viewer = napari.Viewer()
viewer.window.resize(1400, 760)
viewer.add_image(noisy.astype(np.float32), name="temple", contrast_limits=(0, 255))
widget = RestoreWidget(viewer)
viewer.window.add_dock_widget(widget, name="Restore (circlet)")
viewer.scene.camera.zoom = 0.95
viewer.scene.camera.center = (400, 450)
widget.live_preview.value = True
while PREVIEW_LAYER_NAME not in viewer.layers and not widget.status.value:
    QTest.qWait(100)
QTest.qWait(500)
screenshot = viewer.screenshot(canvas_only=False, flash=False)
Image.fromarray(screenshot).convert("RGB").save(Path(__file__).with_name("napari.jpg"), quality=85)
viewer.close()
