"""Pictures of a result."""

import numpy as np

from imlvit_deploy.images.bands import bands
from imlvit_deploy.images.fit import resized
from imlvit_deploy.system.environment import opencv

OPACITY = 0.65


def overlay(pixels: np.ndarray, probability: np.ndarray) -> np.ndarray:
    """A heat map: clear at 0, through yellow, to red at 1. The photo turns grey, so its reds are not taken for it."""
    cv2 = opencv()
    probability = resized(probability, *pixels.shape[:2])
    picture = np.empty(pixels.shape, np.uint8)
    for rows in bands(*probability.shape):
        heat = np.zeros_like(picture[rows])
        heat[..., 0], heat[..., 1] = 255, np.clip(510 * (1 - probability[rows]), 0, 255)
        weight = OPACITY * probability[rows]
        grey = cv2.cvtColor(cv2.cvtColor(pixels[rows], cv2.COLOR_RGB2GRAY), cv2.COLOR_GRAY2RGB)
        picture[rows] = cv2.blendLinear(grey, heat, 1 - weight, weight).reshape(heat.shape)
    return picture


def encode(picture: np.ndarray, suffix: str, *options: int) -> bytes:
    """A grey or RGB picture as the bytes of an image file."""
    cv2 = opencv()
    done, content = cv2.imencode(
        suffix, cv2.cvtColor(picture, cv2.COLOR_RGB2BGR) if picture.ndim == 3 else picture, options
    )
    if not done:
        raise OSError(f"can't encode a picture of shape {picture.shape} as {suffix}")
    return content.tobytes()


def side_by_side(panels: dict[str, np.ndarray]) -> np.ndarray:
    """RGB pictures of one size in a row, each under its title."""
    cv2 = opencv()
    columns = []
    for title, panel in panels.items():
        spare = max(0, 11 * len(title) - panel.shape[1])
        framed = np.pad(panel, ((28, 4), (4, 4 + spare), (0, 0)), constant_values=255)
        columns.append(cv2.putText(framed, title, (4, 19), cv2.FONT_HERSHEY_SIMPLEX, 0.5, (0, 0, 0), 1, cv2.LINE_AA))
    return np.hstack(columns)
