"""Small shift-invariant models of signals, and fast restoration of images, volumes and audio."""

import lazy_loader

__version__ = "0.1.0"

# The names in __init__.pyi load on first use, so that no program imports scikit-learn or Numba before it needs them.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
