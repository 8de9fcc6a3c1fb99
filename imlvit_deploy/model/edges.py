"""The morphological edge band, which weights the training loss and bounds the edge F1."""

import cv2
import numpy as np

from imlvit_deploy.errors import InputError


def edge_band(truth: np.ndarray, width: int = 7) -> np.ndarray:
    """Where a cross of this width meets both tampered and untouched pixels of an unpadded (height, width) mask."""
    if width < 1 or width % 2 == 0:
        raise InputError(f"The edge band's width must be odd and positive, not {width}.")
    cross = cv2.getStructuringElement(cv2.MORPH_CROSS, (width, width))
    inside = (truth > 0).astype(np.uint8)
    return np.logical_and(cv2.dilate(inside, cross), cv2.dilate(1 - inside, cross))
