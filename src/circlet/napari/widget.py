"""The dock widget: denoise, deblur or inpaint an image layer, with a live preview of the visible region."""

from collections.abc import Callable
from functools import partial

import napari
import numpy as np
from magicgui import widgets
from napari.layers import Image, Labels, Layer
from napari.qt.threading import FunctionWorker
from napari.utils.events import disconnect_events
from qtpy.QtCore import Qt, QTimer
from qtpy.QtWidgets import QOpenGLWidget

from circlet.io.signal_file import SignalFile
from circlet.napari.layers import build_layer_keywords, find_visible_region, get_full_resolution, infer_layer_axes
from circlet.napari.restoration import Restoration
from circlet.pipeline.backend import Backend
from circlet.pipeline.regions import get_full_region
from circlet.pipeline.tasks.base import Task
from circlet.pipeline.tasks.denoise import DenoiseTask
from circlet.pipeline.tasks.inpaint import InpaintTask
from circlet.pipeline.tasks.inverse import DeblurTask
from circlet.utils.types import Array

PREVIEW_LAYER_NAME = "circlet preview"
_PREVIEW_DELAY_MS = 200
_PROGRESS_INTERVAL_MS = 100
_RESULT_SUFFIX_BY_TASK = {"denoise": "denoised", "deblur": "deblurred", "inpaint": "inpainted"}


class RestoreWidget(widgets.Container):  # type: ignore[type-arg]
    """Controls for one restoration. Tasks run on worker threads, and their results become new layers."""

    def __init__(self, viewer: napari.viewer.Viewer) -> None:
        self._viewer = viewer
        self._full_run: Restoration | None = None
        self._preview_run: Restoration | None = None
        self._preview_layer: Image | None = None
        self._watched_mask: Labels | None = None
        self.image = widgets.ComboBox(label="Image", choices=lambda _: self._list_layers(Image))
        self.axes = widgets.LineEdit(label="Axes", tooltip="X, Y, Z: signal. C: channels. T: independent images.")
        self.task = widgets.ComboBox(label="Task", choices=list(_RESULT_SUFFIX_BY_TASK))
        self.strength = widgets.FloatSlider(label="Strength", value=1, min=0, max=2, step=0.05)
        self.blur = widgets.ComboBox(label="Blur", choices=["estimated", "Gaussian", "disk", "PSF layer"])
        self.blur_size = widgets.FloatSpinBox(
            label="Size", value=1.5, min=0.1, max=50, step=0.1, tooltip="Standard deviation or radius, in pixels."
        )
        self.psf = widgets.ComboBox(label="PSF", choices=lambda _: self._list_layers(Image))
        self.sigma = widgets.LineEdit(label="Noise sigma", tooltip="In the layer's units. If empty, it is estimated.")
        self.sigma.native.setPlaceholderText("estimated")
        self.mask = widgets.ComboBox(label="Mask", choices=lambda _: self._list_layers(Labels))
        self.preset = widgets.ComboBox(label="Preset", choices=["best", "fast"])
        self.live_preview = widgets.CheckBox(text="Live preview")
        self.run_button = widgets.PushButton(text="Restore layer")
        self.cancel_button = widgets.PushButton(text="Cancel", enabled=False)
        self.progress_bar = widgets.ProgressBar(label="", max=100, visible=False)
        self.status = widgets.Label(label="Status")
        self.status.native.setTextFormat(Qt.TextFormat.PlainText)
        self.status.native.setWordWrap(True)
        settings = [self.image, self.axes, self.task, self.strength, self.blur, self.blur_size, self.psf, self.sigma]
        settings += [self.mask, self.preset, self.live_preview]
        super().__init__(widgets=[*settings, self.run_button, self.cancel_button, self.progress_bar, self.status])
        self.native.layout().addStretch()

        self._preview_timer = self._create_timer(_PREVIEW_DELAY_MS, self._start_preview)
        self._preview_timer.setSingleShot(True)
        self._progress_timer = self._create_timer(_PROGRESS_INTERVAL_MS, self._show_progress)
        self.image.changed.connect(self._update_axes)
        for setting in settings:
            setting.changed.connect(self._apply_settings)
        self.run_button.clicked.connect(self.start_restoration)
        self.cancel_button.clicked.connect(self.cancel_restoration)
        dims_events = viewer.dims.events
        camera_events = viewer.scene.camera.events
        for event in (camera_events.center, camera_events.zoom, dims_events.point, dims_events.order):
            event.connect(self._schedule_preview)
        for event in (viewer.layers.events.inserted, viewer.layers.events.removed):
            event.connect(self.reset_choices)
        self.native.destroyed.connect(lambda: self._stop_all())
        self._update_axes()
        self._apply_settings()

    def start_restoration(self) -> None:
        """Restore the whole selected layer in the background, and add the result as a new layer."""
        restoration = self._build_restoration(is_preview=False)
        if restoration is None:
            return
        self.live_preview.value = False
        name = f"{self.image.value.name} {_RESULT_SUFFIX_BY_TASK[self.task.value]}"
        keywords = build_layer_keywords(self.image.value, restoration.region)
        self._set_full_run(restoration, "Restoring. The first run also compiles, which takes some seconds.")
        self._start_worker(restoration, lambda samples: self._viewer.add_image(samples, name=name, **keywords))

    def cancel_restoration(self) -> None:
        """Discard the running restoration. Its thread ends at the next tile."""
        if self._full_run is not None:
            self._full_run.cancel()
            self._set_full_run(None, "Cancelled.")

    def _create_timer(self, interval_ms: int, callback: Callable[[], None]) -> QTimer:
        timer = QTimer(self.native)
        timer.setInterval(interval_ms)
        timer.timeout.connect(callback)
        return timer

    def _list_layers(self, layer_type: type[Layer]) -> list[tuple[str, Layer]]:
        layers = [layer for layer in self._viewer.layers if isinstance(layer, layer_type)]
        return [(layer.name, layer) for layer in layers if layer is not self._preview_layer]

    def _update_axes(self) -> None:
        self.axes.value = "" if self.image.value is None else infer_layer_axes(self.image.value, self._viewer)

    def _apply_settings(self) -> None:
        task = self.task.value
        self.strength.visible = task == "denoise"
        self.sigma.visible = task != "inpaint"
        self.blur.visible = task == "deblur"
        self.blur_size.visible = task == "deblur" and self.blur.value in ("Gaussian", "disk")
        self.psf.visible = task == "deblur" and self.blur.value == "PSF layer"
        self.mask.visible = task == "inpaint"
        if self._watched_mask is not None:
            self._watched_mask.events.paint.disconnect(self._schedule_preview)
        self._watched_mask = self.mask.value if task == "inpaint" else None
        if self._watched_mask is not None:
            self._watched_mask.events.paint.connect(self._schedule_preview)
        if not self.live_preview.value or self.image.value is None:
            self._remove_preview()
        self._schedule_preview()

    def _build_task(self) -> Task:
        backend = Backend(preset=self.preset.value)
        if self.task.value == "inpaint":
            if self.mask.value is None:
                raise ValueError("add a labels layer, and paint the samples to fill")
            return InpaintTask(backend)
        try:
            sigma = float(self.sigma.value) if self.sigma.value.strip() else None
        except ValueError:
            raise ValueError(f"the noise sigma must be a number or empty, got {self.sigma.value!r}") from None
        if self.task.value == "denoise":
            return DenoiseTask(backend, sigma=sigma, strength=self.strength.value)
        blur = self.blur.value
        if blur == "PSF layer" and self.psf.value is self.image.value:
            raise ValueError("the PSF is the image itself; select a layer with the point spread function")
        return DeblurTask(
            backend,
            kernel=np.asarray(get_full_resolution(self.psf.value)) if blur == "PSF layer" else None,
            gaussian_sigma=self.blur_size.value if blur == "Gaussian" else None,
            disk_radius=self.blur_size.value if blur == "disk" else None,
            sigma=sigma,
        )

    def _build_restoration(self, is_preview: bool) -> Restoration | None:
        """Return the restoration that the controls describe; or show why there is none, and return None."""
        layer = self.image.value
        try:
            if layer is None:
                raise ValueError("open an image first")
            source = get_full_resolution(layer)
            axes = self.axes.value.strip().upper()
            region = get_full_region(SignalFile(source, axes, source.dtype))
            task = self._build_task()
        except ValueError as error:
            self._show_error(error)
            return None
        if is_preview:
            region = find_visible_region(layer, self._viewer, axes)
        mask = get_full_resolution(self.mask.value) if self.task.value == "inpaint" else None
        return Restoration(task, source, axes, region, mask, layer.rgb)

    def _start_worker(self, restoration: Restoration, show_samples: Callable[[Array], object]) -> None:
        def handle_result(samples: Array | None) -> None:
            if samples is not None and not restoration.is_cancelled():
                show_samples(samples)
                self._finish_run(restoration, ", ".join(restoration.result.messages) or "Done.")

        def handle_error(error: Exception) -> None:
            if not restoration.is_cancelled():
                self._finish_run(restoration, "")
                self._show_error(error)

        worker = FunctionWorker(restoration.run)
        worker.returned.connect(handle_result)
        worker.errored.connect(handle_error)
        worker.finished.connect(partial(self._release_preview, restoration))
        worker.start()

    def _finish_run(self, restoration: Restoration, status: str) -> None:
        self._set_full_run(None if restoration is self._full_run else self._full_run, status)

    def _set_full_run(self, restoration: Restoration | None, status: str) -> None:
        self._full_run = restoration
        self.status.value = status
        self.run_button.enabled = restoration is None
        self.cancel_button.enabled = restoration is not None
        self.progress_bar.visible = restoration is not None
        if restoration is None:
            self._progress_timer.stop()
        else:
            self._progress_timer.start()

    def _show_progress(self) -> None:
        progress = None if self._full_run is None else self._full_run.progress
        self.progress_bar.native.setRange(0, 0 if progress is None else 100)  # Qt animates an empty range
        self.progress_bar.native.setValue(round(100 * (progress or 0)))

    def _show_error(self, error: Exception) -> None:
        self.status.value = f"Error: {str(error).replace('--axes', 'Axes') or type(error).__name__}"

    def _schedule_preview(self) -> None:
        if self._preview_run is not None:
            self._preview_run.cancel()
        if self.live_preview.value:
            self._preview_timer.start()

    def _start_preview(self) -> None:
        if not self.live_preview.value:
            return
        if self._preview_run is not None:  # a cancelled run is still ending; do not queue threads behind it
            self._preview_timer.start()
            return
        self._preview_run = self._build_restoration(is_preview=True)
        if self._preview_run is not None:
            keywords = build_layer_keywords(self.image.value, self._preview_run.region)
            self._start_worker(self._preview_run, partial(self._show_preview, keywords))

    def _release_preview(self, restoration: Restoration) -> None:
        if restoration is self._preview_run:
            self._preview_run = None

    def _show_preview(self, keywords: dict[str, object], samples: Array) -> None:
        layer = self._preview_layer
        layout = (samples.ndim, keywords["rgb"])
        if layer is not None and layer in self._viewer.layers and (layer.data.ndim, layer.rgb) == layout:
            layer.data = samples
            for name in keywords.keys() - {"rgb"}:
                setattr(layer, name, keywords[name])
            return
        self._remove_preview()
        # The selected layer keeps the mouse, so that painting a mask is not interrupted.
        selection = list(self._viewer.layers.selection)
        self._preview_layer = Image(samples, name=PREVIEW_LAYER_NAME, **keywords)
        self._viewer.layers.insert(self._viewer.layers.index(self.image.value) + 1, self._preview_layer)
        self._viewer.layers.selection = selection

    def _remove_preview(self) -> None:
        layer = self._preview_layer
        self._preview_layer = None
        if layer in self._viewer.layers:
            # napari deletes a layer's OpenGL objects in whichever context is current. If that is the one of Qt's
            # compositor, the next draw can crash (seen with napari 0.10 on Mesa).
            main_window = self.native
            while main_window.parent() is not None:
                main_window = main_window.parent()
            for canvas in main_window.findChildren(QOpenGLWidget):
                canvas.makeCurrent()
            self._viewer.layers.remove(layer)

    def _stop_all(self) -> None:
        """Cancel all runs and disconnect from the viewer, after Qt has destroyed the controls."""
        for restoration in (self._full_run, self._preview_run):
            if restoration is not None:
                restoration.cancel()
        for group in (self._viewer.scene.camera.events, self._viewer.dims.events, self._viewer.layers.events):
            disconnect_events(group, self)
        if self._watched_mask is not None:
            disconnect_events(self._watched_mask.events, self)
