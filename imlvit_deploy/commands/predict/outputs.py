"""From one image's result to its files and its line. The single process and Ray's workers both run `process`."""

import errno
import hashlib
import io
from collections.abc import Iterable, Iterator
from itertools import tee
from pathlib import Path
from typing import Any, NamedTuple

import cv2
import numpy as np

from imlvit_deploy.commands.predict import STATE
from imlvit_deploy.errors import InputError
from imlvit_deploy.images.fit import shrunk
from imlvit_deploy.images.orientation import as_shown
from imlvit_deploy.images.overlay import encode, overlay
from imlvit_deploy.images.read import read_photo
from imlvit_deploy.runtime.runtime import Result, Runtime
from imlvit_deploy.system.files import digest, write_atomically
from imlvit_deploy.system.threads import ordered_map

SUFFIXES = {"mask": ".mask.png", "probability": ".probability.npy", "overlay": ".overlay.jpg"}
MAX_REGIONS = 100
THUMBNAIL_SIDE = 192

Record = dict[str, Any]


class Task(NamedTuple):
    path: str
    name: str
    """What the outputs are called, before their suffixes."""
    sha256: str | None
    settings: str
    """Stands for the bundle and the options."""
    kinds: list[str]

    def record(self, **fields: Any) -> Record:
        return {"path": self.path, "name": self.name, **fields, "sha256": self.sha256, "settings": self.settings}


def output_file(name: str, kind: str) -> str:
    return f"{STATE}/thumbnails/{digest(name)}.jpg" if kind == "thumbnail" else name + SUFFIXES[kind]


def written_here(output: Path, name: str) -> bool:
    """Whether files under this name are ours rather than the user's. The thumbnail is written first, as the claim."""
    return (output / output_file(name, "thumbnail")).exists()


def process(runtime: Runtime, tasks: Iterable[Task], output: Path) -> Iterator[Record]:
    ahead, behind = tee(tasks)
    results = runtime.predict_many((task.path for task in ahead), return_errors=True)
    return ordered_map(lambda pair: _finish(*pair, output), zip(behind, results, strict=True), runtime.workers)


def _finish(task: Task, result: Result | InputError, output: Path) -> Record:
    if isinstance(result, InputError):
        return task.record(error=str(result))
    outputs = {}
    try:
        for kind in ["thumbnail", *task.kinds]:
            file = output_file(task.name, kind)
            outputs[kind] = {"file": file, "sha256": _save(output / file, _content(kind, task, result))}
    except InputError as error:
        return task.record(error=str(error))
    except OSError as error:
        if error.errno in (errno.ENOSPC, errno.EDQUOT):  # The next image would fare no better.
            raise
        return task.record(error=f"Can't write {file}: {error.strerror or error}.")
    return task.record(**describe(result), outputs=outputs)


def _save(path: Path, content: bytes | memoryview) -> str:
    """Returns the file's SHA-256."""
    write_atomically(path, content)
    return hashlib.sha256(content).hexdigest()


def _content(kind: str, task: Task, result: Result) -> bytes | memoryview:
    if kind == "mask":
        return encode(result.mask.view(np.uint8) * np.uint8(255), ".png")
    if kind == "probability":
        buffer = io.BytesIO()
        np.save(buffer, result.probability)
        return buffer.getbuffer()
    if kind == "overlay":
        return encode(overlay(as_shown(*read_photo(task.path)), result.probability), ".jpg")
    assert result.preview is not None
    small = shrunk(result.preview, THUMBNAIL_SIDE, quick=True)
    # Averaged, so that a small region is dimmed rather than missed.
    heat = cv2.resize(result.probability, small.shape[1::-1], interpolation=cv2.INTER_AREA)
    return encode(overlay(small, heat), ".jpg", cv2.IMWRITE_JPEG_QUALITY, 70)


def describe(result: Result) -> Record:
    height, width = result.probability.shape
    statistics = cv2.connectedComponentsWithStats(result.mask.view(np.uint8), connectivity=8)[2][1:]
    largest = statistics[np.argsort(-statistics[:, cv2.CC_STAT_AREA], kind="stable")[:MAX_REGIONS]]
    return {
        "width": width,
        "height": height,
        "fit": result.fit,
        "orientation": result.orientation,
        "tampered_fraction": np.count_nonzero(result.mask) / result.mask.size,
        "max_probability": float(result.probability.max()),
        "region_count": len(statistics),
        "regions": [dict(zip(("x", "y", "width", "height", "pixels"), row, strict=True)) for row in largest.tolist()],
    }
