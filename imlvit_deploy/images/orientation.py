"""EXIF orientation: between the pixels as stored and the photo as a viewer shows it. Arrays are turned as views."""

import numpy as np

# Orientation: (transpose first, then the step down the rows, and along the columns).
TURNS = {
    1: (False, 1, 1),
    2: (False, 1, -1),
    3: (False, -1, -1),
    4: (False, -1, 1),
    5: (True, 1, 1),
    6: (True, 1, -1),
    7: (True, -1, -1),
    8: (True, -1, 1),
}


def as_shown(stored: np.ndarray, orientation: int) -> np.ndarray:
    transpose, down, along = TURNS[orientation]
    return (stored.swapaxes(0, 1) if transpose else stored)[::down, ::along]


def as_stored(shown: np.ndarray, orientation: int) -> np.ndarray:
    transpose, down, along = TURNS[orientation]
    flipped = shown[::down, ::along]
    return flipped.swapaxes(0, 1) if transpose else flipped


def shown_size(height: int, width: int, orientation: int) -> tuple[int, int]:
    transpose, _, _ = TURNS[orientation]
    return (width, height) if transpose else (height, width)
