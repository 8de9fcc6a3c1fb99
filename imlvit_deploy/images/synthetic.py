"""Seeded pictures with a photo's mix of smooth areas, edges, noise and clipped highlights."""

import numpy as np
from PIL import Image


def synthetic_photo(height: int, width: int, seed: int) -> np.ndarray:
    random = np.random.RandomState(seed)

    def field(cell: int, resample: Image.Resampling) -> np.ndarray:
        coarse = random.randint(0, 256, (height // cell + 2, width // cell + 2, 3), np.uint8)
        return np.asarray(Image.fromarray(coarse).resize((width, height), resample), np.float32) - 128

    scene = 128 + 0.9 * field(200, Image.Resampling.BICUBIC) + 0.4 * field(70, Image.Resampling.NEAREST)
    scene += 0.15 * field(9, Image.Resampling.BICUBIC) + random.normal(0, 4, scene.shape)
    return scene.clip(0, 255).astype(np.uint8)
