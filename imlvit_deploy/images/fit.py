"""Cutting or resizing an image into pieces that fit the canvas, and putting their probabilities together again."""

from dataclasses import dataclass
from itertools import product
from typing import Literal

import numpy as np
from PIL import Image

from imlvit_deploy.errors import InputError
from imlvit_deploy.images.arrays import check_choice
from imlvit_deploy.images.orientation import as_shown, as_stored, shown_size
from imlvit_deploy.images.pixels import to_array
from imlvit_deploy.model.config import Feed, Large
from imlvit_deploy.system.environment import opencv

Fit = Literal["pad", "shrink", "tile", "stretch"]


@dataclass(frozen=True)
class Fitting:
    """How a model was fed in training, and what is to happen to an image that is too large for it."""

    canvas: int
    feed: Feed = "pad"
    longest_side: int | None = None
    """For a model trained on shrunken, padded photos: the side that they were shrunk to."""
    large: Large = "shrink"

    def __post_init__(self) -> None:
        check_choice("large", self.large, Large)
        if self.large == "tile" and (self.feed != "pad" or self.longest_side):
            how = "stretched to its canvas" if self.feed != "pad" else f"shrunk to {self.longest_side} pixels"
            raise InputError(f"This model was trained on whole images {how}, so it can't run on tiles.")

    @property
    def side(self) -> int:
        """The longest side that goes to the model as it is."""
        return min(self.canvas, self.longest_side or self.canvas)

    def choose(self, height: int, width: int) -> Fit:
        if self.feed != "pad":
            return "pad" if height == width == self.canvas else "stretch"
        return "pad" if max(height, width) <= self.side else self.large


def resized(array: np.ndarray, height: int, width: int) -> np.ndarray:
    """Bilinear, as IMDLBenCo stretches its images."""
    if array.shape[:2] == (height, width):
        return array
    cv2 = opencv()
    return cv2.resize(array, (width, height), interpolation=cv2.INTER_LINEAR)


def _stretched(pixels: np.ndarray, fitting: Fitting) -> np.ndarray:
    side = fitting.canvas
    if fitting.feed == "stretch-bicubic":  # Pillow's, which averages as it shrinks, as ForensicHub's training sets do.
        return np.asarray(Image.fromarray(pixels).resize((side, side), Image.Resampling.BICUBIC))
    return resized(pixels, side, side)


def shrunk(pixels: np.ndarray, longest: int, quick: bool = False) -> np.ndarray:
    """The authors' protocol: Lanczos, until the longer side fits, truncating the shorter one. `quick` is for show."""
    height, width = pixels.shape[:2]
    if max(height, width) <= longest:
        return pixels
    if quick:
        cv2 = opencv()
        return cv2.resize(pixels, _shrunken_size(width, height, longest), interpolation=cv2.INTER_AREA)
    return _lanczos(Image.fromarray(pixels), longest)


def _lanczos(image: Image.Image, longest: int) -> np.ndarray:
    return np.asarray(image.resize(_shrunken_size(*image.size, longest), Image.Resampling.LANCZOS))


def _shrunken_size(width: int, height: int, longest: int) -> tuple[int, int]:
    longer = max(width, height)
    return max(1, width * longest // longer), max(1, height * longest // longer)


def _as_array(image: np.ndarray | Image.Image, longest: int | None) -> np.ndarray:
    """A Pillow image that has to be shrunk never becomes an array at its full size."""
    if isinstance(image, Image.Image):
        return _lanczos(image, longest) if longest else to_array(image)
    return shrunk(image, longest) if longest else image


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
    """One image on its way through the model. Give `put` each piece's probabilities, then ask for the `whole`.

    The image and its pieces lie as stored, and the probabilities that come out lie as shown.
    """

    def __init__(self, image: np.ndarray | Image.Image, fitting: Fitting, orientation: int = 1) -> None:
        height, width = image.size[::-1] if isinstance(image, Image.Image) else image.shape[:2]
        self.fit = fitting.choose(height, width)
        self.orientation = orientation
        self.shown_size = shown_size(height, width, orientation)
        self.probability = np.empty(0, np.float32)
        """At the resolution at which the model saw the image."""
        self.pixels = _as_array(image, fitting.side if self.fit == "shrink" else None)
        """The whole image in its own proportions, shrunk if the model sees it so."""
        if self.fit == "tile":
            self._tiles = list(product(spans(height, fitting.canvas), spans(width, fitting.canvas)))
            self.probability = np.zeros(self.shown_size, np.float32)
            self.pieces = [self.pixels[rows, columns] for (rows, _), (columns, _) in self._tiles]
        elif self.fit == "stretch":
            self.pieces = [_stretched(self.pixels, fitting)]
        else:
            self.pieces = [self.pixels]

    def put(self, index: int, probability: np.ndarray) -> None:
        if self.fit == "tile":
            (rows, down), (columns, along) = self._tiles[index]
            as_stored(self.probability, self.orientation)[rows, columns] += probability * down[:, None] * along
        else:
            self.probability = np.ascontiguousarray(as_shown(probability, self.orientation))

    def whole(self) -> np.ndarray:
        """(height, width) float32, at the image's own size."""
        probability = resized(self.probability, *self.shown_size)
        return probability if self.fit == "pad" else probability.clip(0, 1, out=probability)
