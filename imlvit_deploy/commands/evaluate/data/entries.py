"""From the entries of a list, whether it was text or JSON, to a data set."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple
from unicodedata import normalize

from imlvit_deploy.commands.evaluate.data.dataset import Dataset, Sample, Skipped
from imlvit_deploy.commands.evaluate.data.names import MaskNames
from imlvit_deploy.errors import InputError

NO_MASK = {"negative", "none", "null"}
"""What lists write in place of an authentic image's mask."""
LABELS = {
    **dict.fromkeys(("1", "1.0", "y", "yes", "true", "tampered", "fake"), True),
    **dict.fromkeys(("0", "0.0", "n", "no", "false", "authentic", "real"), False),
}


class Entry(NamedTuple):
    image: str
    mask: str
    label: str = ""


def locate(base: Path, listed: str) -> Path:
    """A path as a list has it, which may have been written on Windows, or with macOS's decomposed accents."""
    name = listed.replace("\\", "/")
    spellings = dict.fromkeys([name, normalize("NFC", name), normalize("NFD", name)])
    return next((base / spelling for spelling in spellings if _exists(base / spelling)), base / name)


def base_folder(list_path: Path, names: Sequence[str]) -> Path:
    """Where a list's relative paths start: the folder in which most are found, and its own if that is as good.

    The authors' loader starts from the working directory, and NIST's list is two folders below its set's root.
    """
    folders = [list_path.parent, Path(), *Path(os.path.abspath(list_path)).parents[1:3]]  # noqa: PTH100
    return max(folders, key=lambda folder: sum(_exists(locate(folder, name)) for name in names))


def add_entries(dataset: Dataset, entries: Sequence[Entry]) -> None:
    if _masks_come_first(entries):
        raise InputError(
            f"{dataset.path} names each mask before its image. Swap them, or head a text list's columns mask and image."
        )
    base = base_folder(dataset.path, [entry.image for entry in entries])
    for entry in entries:
        _add_entry(dataset, base, entry)


def _add_entry(dataset: Dataset, base: Path, entry: Entry) -> None:
    name, image = entry.image.replace("\\", "/"), locate(base, entry.image)
    tampered = LABELS.get(entry.label.casefold())
    said_to_have_none = entry.mask.strip().casefold() in NO_MASK
    mask = locate(base, entry.mask) if entry.mask and not said_to_have_none else None
    has_mask = mask is not None and _exists(mask)
    is_authentic = tampered is False or (tampered is None and said_to_have_none)

    if not has_mask and not is_authentic:
        dataset.skipped.append(Skipped(name, "no mask", _why_no_mask(entry, mask, tampered)))
    elif not _exists(image):
        dataset.skipped.append(Skipped(name, "unreadable", f"there is no file at {image}"))
    else:
        dataset.samples.append(Sample(name, image, mask if has_mask else None))
        return
    dataset.other_files += [file for file in (image, mask) if file and _exists(file)]


def _masks_come_first(entries: Sequence[Entry]) -> bool:
    suggests_a_mask = MaskNames().suggests_a_mask
    pairs = [entry for entry in entries if "." in entry.mask]
    return bool(pairs) and all(suggests_a_mask(image) and not suggests_a_mask(mask) for image, mask, _ in pairs)


def _why_no_mask(entry: Entry, mask: Path | None, tampered: bool | None) -> str:
    if mask:
        return f"{entry.mask} does not exist"
    if tampered:
        return "it is labelled as tampered, but the list names no mask"
    return "the list names no mask; write None there if the image is authentic"


def _exists(path: Path) -> bool:
    """Unlike `Path.exists`, this is False for text that can't be a path at all."""
    return os.path.exists(path)  # noqa: PTH110
