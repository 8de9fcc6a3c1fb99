"""Cutting or resizing an image into pieces that fit the canvas, and putting their probabilities together again."""

from typing import Any, Literal

import numpy as np
from PIL import Image

from imlvit_deploy.model.config import Feed, Large
from imlvit_deploy.system.environment import opencv

Fit = Literal["pad", "shrink", "tile", "stretch"]


def choose_fit(height: int, width: int, canvas: int, feed: Feed, large: Large) -> Fit:
    if feed == "stretch":
        return "pad" if height == width == canvas else "stretch"
    return "pad" if max(height, width) <= canvas else large


def resized(array: np.ndarray, height: int, width: int) -> np.ndarray:
    """Bilinear, as IMDLBenCo stretches its images."""
    if array.shape[:2] == (height, width):
        return array
    cv2 = opencv()
    return cv2.resize(array, (width, height), interpolation=cv2.INTER_LINEAR)


def shrunk(pixels: np.ndarray, longest: int, quick: bool = False) -> np.ndarray:
    """The authors' protocol: Lanczos, until the longer side fits, truncating the shorter one. `quick` is for show."""
    height, width = pixels.shape[:2]
    if max(height, width) <= longest:
        return pixels
    size = (max(1, width * longest // max(height, width)), max(1, height * longest // max(height, width)))
    if quick:
        cv2 = opencv()
        return cv2.resize(pixels, size, interpolation=cv2.INTER_AREA)
    return np.asarray(Image.fromarray(pixels).resize(size, Image.Resampling.LANCZOS))


def spans(length: int, canvas: int) -> list[tuple[slice, np.ndarray]]:
    """Tiles along one axis that overlap by an eighth or more, with weights that fade to each edge and sum to one."""
    side = min(length, canvas)
    count = 1 + -(-(length - side) // (canvas - canvas // 8))
    # Starts on multiples of 16 keep a JPEG's blocks where the model saw them in training; the last ends at the edge.
    starts = [index * (length - side) // (count - 1) // 16 * 16 for index in range(count - 1)] + [length - side]
    fade = np.minimum(np.arange(1, side + 1), np.arange(side, 0, -1)).astype(np.float32)
    total = np.zeros(length, np.float32)
    for start in starts:
        total[start : start + side] += fade
    return [(slice(start, start + side), fade / total[start : start + side]) for start in starts]


class Fitted:
    """One image on its way through the model. Give `put` each piece's probabilities, then ask for the `whole`."""

    def __init__(self, pixels: Any, fit: Fit, canvas: int) -> None:
        self.fit = fit
        self.height, self.width = pixels.shape[:2]
        self._probability = np.empty(0, np.float32)
        if fit == "tile":
            self._tiles = [(down, along) for down in spans(self.height, canvas) for along in spans(self.width, canvas)]
            self._probability = np.zeros((self.height, self.width), np.float32)
            self.pieces = [pixels[rows, columns] for (rows, _), (columns, _) in self._tiles]
        elif fit == "stretch":
            self.pieces = [resized(pixels, canvas, canvas)]
        else:
            self.pieces = [shrunk(pixels, canvas)]

    def put(self, index: int, probability: np.ndarray) -> None:
        if self.fit == "tile":
            (rows, down), (columns, along) = self._tiles[index]
            self._probability[rows, columns] += probability * down[:, None] * along
        else:
            self._probability = probability

    def whole(self) -> np.ndarray:
        probability = resized(self._probability, self.height, self.width)
        return probability if self.fit == "pad" else probability.clip(0, 1, out=probability)
