"""The napari plugin. napari reads `napari.yaml`, and imports `widget` only when the user opens it."""
