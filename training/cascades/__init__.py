"""The recipe of the bundled cascades for known noise, in images and in volumes."""
