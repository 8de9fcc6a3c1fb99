"""What a mask marks as tampered, however it was drawn and saved."""

import random
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from imlvit_deploy.commands.evaluate.data.dataset import Dataset, Polarity
from imlvit_deploy.errors import InputError
from imlvit_deploy.images.formats import TAG
from imlvit_deploy.images.orientation import as_stored
from imlvit_deploy.images.pixels import turn_by_decoder
from imlvit_deploy.images.read import opened

MID_GREY = 127.5
NEAR_BLACK, NEAR_WHITE = 32, 223  # Beyond the noise that JPEG leaves in either.
FEW_LABELS = 4
MASKS_TO_CHECK = 63


class Marks(NamedTuple):
    marked: np.ndarray
    """(height, width) bool: what is white, labelled, opaque or green."""
    has_polarity: bool = True
    """False where the colours themselves say which part is tampered."""


def read_truth(path: Path, polarity: Polarity = "white") -> np.ndarray:
    """(height, width) bool: which stored pixels were tampered with."""
    with opened(path) as image:
        turn = turn_by_decoder(image)
        marked, has_polarity = _marks(image)
    marked = np.ascontiguousarray(as_stored(marked, turn))
    return ~marked if has_polarity and polarity == "black" else marked


def looks_inverted(dataset: Dataset) -> bool:
    """Whether most masks, in a sample of them, call most of their image tampered. Real edits are rarely so large."""
    masks = [sample.mask for sample in dataset.samples if sample.mask]
    shares = []
    for mask in random.Random(0).sample(masks, min(len(masks), MASKS_TO_CHECK)):
        with suppress(InputError):  # It is listed when its image is scored.
            shares.append(float(read_truth(mask, dataset.polarity).mean()))
    marked = [share for share in shares if share > 0]
    return sum(share > 0.5 for share in marked) > len(marked) / 2


def _marks(image: Any) -> Marks:
    if image.mode.startswith("I") or image.mode == "F":
        return Marks(_marked_levels(_deep_levels(image)))
    lossy = image.format == "JPEG"
    if image.mode in ("1", "L") and not image.has_transparency_data:
        return Marks(_marked_levels(np.asarray(image.convert("L")), lossy))

    pixels = np.asarray(image.convert("RGBA"))
    colour, alpha = pixels[..., :3], pixels[..., 3]
    red, green, blue = (colour[..., channel].astype(np.int16) for channel in range(3))
    strongest = np.maximum(np.maximum(red, green), blue)

    if alpha.min() < MID_GREY and not _is_drawn_in_colour(colour, strongest):
        return Marks(_marked_levels(alpha))
    if np.mean((np.abs(red - green) > 100) & (blue < 100)) > 0.9 and _has_red_and_green(red, green):
        return Marks(green > red, has_polarity=False)  # Columbia's masks, where green is tampered.
    is_grey = np.array_equal(red, green) and np.array_equal(red, blue)
    if image.mode == "P" and not strongest.any() and np.ptp(indices := np.asarray(image)):
        return Marks(indices > 0)  # Label numbers, with no colours given to them.
    if image.mode == "P" and not is_grey and strongest.min() == 0:
        return Marks(strongest > 0)  # A colour for each label, on black.
    bright = red + green + blue > 3 * MID_GREY  # The authors' rule.
    if bright.any() and not is_grey:
        return Marks(bright)
    if not is_grey and strongest.min() >= NEAR_BLACK:
        raise InputError("it has colours but neither black nor white; save it as white on black")
    return Marks(_marked_levels(strongest, lossy))


def _has_red_and_green(red: np.ndarray, green: np.ndarray) -> bool:
    """Red alone may as well be a large region drawn on black."""
    return bool((green - red > 100).any() or np.mean(red > 100) > 0.99)


def _is_drawn_in_colour(colour: np.ndarray, strongest: np.ndarray) -> bool:
    """False where the colour is one flat tone, or the photo itself, so that only alpha can hold the region."""
    is_flat = (colour == colour[0, 0]).all()
    is_photo = np.mean((strongest > NEAR_BLACK) & (strongest < NEAR_WHITE)) > 0.5
    return not is_flat and not is_photo


def _deep_levels(image: Any) -> np.ndarray:
    """Samples of more than 8 bits on a scale where white is 255. Small numbers are labels, and stay as they are."""
    levels = np.asarray(image).astype(np.float32)
    if getattr(image, "tag_v2", {}).get(TAG.PhotometricInterpretation) == 0:  # A TIFF in which 0 is white.
        levels = 65535 - levels
    if not np.isfinite(levels).all() or levels.min() < 0:
        raise InputError("it has values that are negative or not numbers; save it as white on black")
    if levels.max() > 65535 / 2:
        return levels * (255 / 65535)
    if image.mode == "F" and levels.max() <= 1:
        return levels * 255
    return levels


def _marked_levels(levels: np.ndarray, lossy: bool = False) -> np.ndarray:
    """White on black, or else label numbers on 0."""
    bright, labelled = levels > MID_GREY, levels > 0
    if bright.any() and levels.max() <= 255:
        small = labelled & (levels < NEAR_BLACK)
        if not lossy and small.sum() > bright.sum() and levels.min() == 0 and len(np.unique(levels)) <= FEW_LABELS:
            raise InputError("it has both label numbers and white, and either may be the region; keep only one")
        return bright
    if levels.max() <= 1:
        return labelled
    if lossy or labelled.all() or not _in_flat_regions(levels, labelled):
        raise InputError("it has marks, but they are neither bright nor label numbers on 0; save it as white on black")
    return labelled


def _in_flat_regions(levels: np.ndarray, labelled: np.ndarray) -> bool:
    """Labels fill regions with one number each, which noise and soft edges do not."""
    if np.ptp(levels[labelled]) == 0:
        return True
    same_as_left = (levels[:, 1:] == levels[:, :-1]) & labelled[:, 1:]
    return bool(same_as_left.sum() > 0.75 * labelled.sum())
