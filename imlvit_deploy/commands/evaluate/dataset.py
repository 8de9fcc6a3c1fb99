"""Pairing a data set's images with their masks, by name, and reading the masks."""

import json
import re
import unicodedata
from collections import Counter, defaultdict
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath
from typing import NamedTuple

import numpy as np

from imlvit_deploy.commands.predict.discover import discover
from imlvit_deploy.errors import InputError
from imlvit_deploy.images.read import read_photo

MASK_ENDING = re.compile(r"[_.-](gt|mask|edgemask)$")
COVERAGE_MASK = re.compile(r"^(\d+)forged$")
FAINTEST_MARK = 32  # Above the noise that JPEG leaves in black.


class Sample(NamedTuple):
    name: str
    image: Path
    mask: Path | None
    """None for an authentic image."""


class Skipped(NamedTuple):
    image: str
    kind: str
    reason: str


@dataclass
class Dataset:
    samples: list[Sample] = field(default_factory=list)
    skipped: list[Skipped] = field(default_factory=list)
    unused_masks: list[str] = field(default_factory=list)


def read_dataset(path: Path) -> Dataset:
    if path.is_file():
        return _from_list(path)
    if not path.is_dir():
        raise InputError(f"There is no data set at {path}.")
    folders = {folder.name.casefold(): folder for folder in path.iterdir() if folder.is_dir()}
    if not {"tp", "gt"} <= folders.keys():
        raise InputError(f'{path} must hold Tp/ and Gt/, or be a JSON list of [image, mask or "Negative"].')
    files = {key: discover([folders[key]]).images if key in folders else {} for key in ("tp", "gt", "au")}
    dataset = _pair(files["tp"], files["gt"])
    dataset.samples += [Sample(f"Au/{name}", Path(image), None) for image, name in files["au"].items()]
    return dataset


def _pair(images: dict[str, str], masks: dict[str, str]) -> Dataset:
    """A mask in the same subfolder wins. One elsewhere pairs only with the sole image of its name."""

    def key(name: str) -> PurePosixPath:
        return PurePosixPath(unicodedata.normalize("NFC", name).casefold())

    by_stem: dict[str, list[str]] = defaultdict(list)
    for path, name in masks.items():
        stem = key(name).stem
        for candidate in {stem, COVERAGE_MASK.sub(r"\1t", MASK_ENDING.sub("", stem))}:
            by_stem[candidate].append(path)
    stems = Counter(key(name).stem for name in images.values())
    beside: dict[tuple[PurePosixPath, str], list[str]] = defaultdict(list)
    for stem, paths in by_stem.items():
        for path in paths:
            beside[key(masks[path]).parent, stem].append(path)

    claims = {}
    for path, name in images.items():
        own = key(name)
        found = beside.get((own.parent, own.name)) or beside.get((own.parent, own.stem))
        claims[path] = found or (by_stem.get(own.stem, []) if stems[own.stem] == 1 else [])
    claimed = Counter(mask for found in claims.values() for mask in found)
    dataset = Dataset(unused_masks=[name for path, name in masks.items() if path not in claimed])
    for path, found in claims.items():
        if not found:
            dataset.skipped.append(Skipped(images[path], "no mask", "no mask has its name"))
        elif len(found) > 1 or claimed[found[0]] > 1:
            which = " and ".join(masks[mask] for mask in found[:3])
            reason = f"{which} have its name" if len(found) > 1 else f"{which} has another image's name too"
            dataset.skipped.append(Skipped(images[path], "ambiguous", reason))
        else:
            dataset.samples.append(Sample(images[path], Path(path), Path(found[0])))
    return dataset


def _from_list(path: Path) -> Dataset:
    try:
        rows = json.loads(path.read_bytes())
    except ValueError as error:
        raise InputError(f"{path} is not valid JSON: {error}.") from None
    if not isinstance(rows, list):
        raise InputError(f'{path} must be a list of [image, mask or "Negative"].')
    for number, row in enumerate(rows, 1):
        if not (isinstance(row, list) and len(row) == 2 and all(isinstance(cell, str) and cell for cell in row)):
            raise InputError(f'Entry {number} of {path} must be [image, mask or "Negative"], not {str(row)[:80]}.')
    rows = [[cell.replace("\\", "/") for cell in row] for row in rows]
    # One base for the whole list: its own folder or, as the authors' loader has it, the working directory.
    base = max((path.parent, Path()), key=lambda folder: sum((folder / image).is_file() for image, _ in rows))
    dataset = Dataset()
    for image, mask in rows:
        if mask.strip().casefold() == "negative":
            dataset.samples.append(Sample(image, base / image, None))
        elif (base / mask).exists():
            dataset.samples.append(Sample(image, base / image, base / mask))
        else:
            dataset.skipped.append(Skipped(image, "no mask", f"{mask} does not exist"))
    return dataset


def read_truth(path: Path) -> np.ndarray:
    """Which stored pixels were tampered with."""
    pixels = read_photo(path).pixels
    red, green, blue = (pixels[..., channel].astype(np.int16) for channel in range(3))
    if np.mean((np.abs(red - green) > 100) & (blue < 100)) > 0.9:  # Columbia: red and green, green for tampered.
        return green > red
    brightest = pixels.max()
    if brightest == 1:  # Labels of 0 and 1.
        return red + green + blue > 0
    truth = red + green + blue > 3 * 127.5
    if not truth.any() and brightest >= FAINTEST_MARK:
        raise InputError(f"{path} has marks, but none is brighter than mid-grey. Save it as white on black.")
    return truth
