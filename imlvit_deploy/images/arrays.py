"""Checking the arrays that callers pass, in host memory."""

from typing import Any, get_args

import numpy as np

from imlvit_deploy.errors import InputError
from imlvit_deploy.model.config import Channels
from imlvit_deploy.system.environment import opencv

MAX_PIXELS = 250_000_000
MAX_SIDE = 65_535


def check_size(height: int, width: int) -> None:
    if height < 1 or width < 1:
        raise InputError(f"{width}x{height} has no pixels")
    if height * width > MAX_PIXELS or max(height, width) > MAX_SIDE:
        raise InputError(f"{width}x{height} is over the limit of {MAX_PIXELS:,} pixels, or {MAX_SIDE:,} on a side")


def check_choice(name: str, value: Any, choices: Any) -> None:
    if value not in get_args(choices):
        raise InputError(f"{name} must be one of {', '.join(map(repr, get_args(choices)))}, not {value!r}.")


def check_image(image: Any) -> None:
    if image.dtype != np.uint8:
        raise InputError(f"An image must be uint8 with values from 0 to 255, not {image.dtype}. Scale and convert it.")
    if len(image.shape) != 3 or image.shape[2] != 3:
        raise InputError(f"An image must have the shape (height, width, 3), not {image.shape}.")
    check_size(*image.shape[:2])


def host_image(source: Any, channels: Channels = "rgb") -> np.ndarray:
    """A checked (height, width, 3) uint8 RGB copy."""
    image = _on_host(source)
    # With up to four on the last axis, it could as well be three rows of grey, RGB or RGBA pixels.
    if image.ndim == 3 and image.shape[0] == 3 and image.shape[2] > 4:
        image = image.transpose(1, 2, 0)  # (3, height, width) to (height, width, 3)
    check_image(image)
    if channels == "bgr":
        cv2 = opencv()
        return cv2.cvtColor(image, cv2.COLOR_BGR2RGB)
    return image.copy()


def _on_host(source: Any) -> np.ndarray:
    if isinstance(source, np.ndarray):
        return np.asarray(source)
    try:
        return np.from_dlpack(source) if hasattr(source, "__dlpack__") else np.asarray(memoryview(source))
    except (TypeError, ValueError, BufferError, RuntimeError) as error:
        raise InputError(
            "An image must be a path, a file's bytes, a binary file, a PIL image or a uint8 array, "
            f"not {type(source).__name__} ({error})."
        ) from None
