"""Writing one result's files, under temporary names."""

import secrets
from collections.abc import Iterable
from pathlib import Path

import numpy as np

from imlvit_deploy.commands.predict import STAGING
from imlvit_deploy.commands.predict.lines import Output
from imlvit_deploy.images.fit import shrunk
from imlvit_deploy.images.memory import enough_memory
from imlvit_deploy.images.overlay import encode, overlay
from imlvit_deploy.runtime.result import Result
from imlvit_deploy.system.environment import opencv
from imlvit_deploy.system.files import sha256

LARGE_VIEW_SIDE, LARGE_VIEW_QUALITY = 1600, 80
THUMBNAIL_SIDE, THUMBNAIL_QUALITY = 192, 70


def stage(result: Result, kinds: Iterable[str], output: Path) -> dict[str, Output]:
    """The report's pictures, and the user's `kinds` of file. A failure to write here would befall every image."""
    stem = f"{STAGING}/{secrets.token_hex(8)}"
    with enough_memory("write its outputs"):
        pictures = _report_pictures(result)
        files = {kind: f"{stem}.{kind}" for kind in [*pictures, *kinds]}
        for kind, file in files.items():
            with (output / file).open("wb") as target:
                if kind == "probability":
                    np.save(target, result.probability)
                elif kind == "mask":
                    target.write(encode(result.mask.view(np.uint8) * np.uint8(255), ".png"))
                elif kind == "overlay":
                    target.write(encode(result.overlay(), ".jpg"))
                else:
                    target.write(pictures[kind])
    return {kind: Output(file, sha256(output / file)) for kind, file in files.items()}


def _report_pictures(result: Result) -> dict[str, bytes]:
    cv2 = opencv()
    photo = np.ascontiguousarray(shrunk(result.photo(), LARGE_VIEW_SIDE, quick=True))
    # Averaged, so that a small region is dimmed rather than missed.
    probability = cv2.resize(result.probability, photo.shape[1::-1], interpolation=cv2.INTER_AREA)
    heat = overlay(photo, probability)
    thumbnail = shrunk(heat, THUMBNAIL_SIDE, quick=True)
    return {
        "thumbnail": encode(thumbnail, ".jpg", cv2.IMWRITE_JPEG_QUALITY, THUMBNAIL_QUALITY),
        "photo": encode(photo, ".jpg", cv2.IMWRITE_JPEG_QUALITY, LARGE_VIEW_QUALITY),
        "heat": encode(heat, ".jpg", cv2.IMWRITE_JPEG_QUALITY, LARGE_VIEW_QUALITY),
    }
