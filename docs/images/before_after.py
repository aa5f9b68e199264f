"""Draw the README's figure: python docs/images/before_after.py"""

from pathlib import Path

import numpy as np
from PIL import Image
from sklearn.datasets import load_sample_image

import circlet

photo = load_sample_image("china.jpg")[40:340, 80:480]
noisy = 6.0 * np.random.default_rng(0).poisson(photo / 6)
pair = np.hstack([noisy, np.full((300, 6, 3), 255), circlet.denoise(noisy, channel_axis=-1)])
Image.fromarray(pair.round().clip(0, 255).astype(np.uint8)).save(
    Path(__file__).with_suffix(".jpg"), quality=92, subsampling=0
)
