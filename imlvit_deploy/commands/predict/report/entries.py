"""What the report shows of each line. A report gets passed around, so it names files from the input folder down."""

import base64
import os
from collections import Counter
from collections.abc import Collection, Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path, PurePath
from typing import Any
from urllib.parse import quote

from msgspec.structs import astuple

from imlvit_deploy.commands.predict.ledger import Ledger
from imlvit_deploy.commands.predict.lines import SUFFIXES, Line
from imlvit_deploy.commands.predict.request import Summary

THUMBNAIL_BYTES = 40_000_000
LARGE_VIEW_BYTES = 6_000_000
"""The page holds this much of each, from the highest score down. The rest are loaded from the output folder."""
OUTLINED_REGIONS = 25


@dataclass
class Entry:
    line: Line
    name: str
    """The input's path below its folder."""
    folder: str
    is_earlier: bool
    problem: str | None


@dataclass
class Card:
    entry: Entry
    has_other_settings: bool
    thumbnail: str
    large_view: dict[str, Any]
    """What page.js needs once the card is clicked."""


def split_path(line: Line) -> tuple[PurePath, str]:
    """The folder that was given, and the input's path below it, which has as many parts as the line's name."""
    parts = PurePath(line.path).parts
    depth = len(PurePath(line.name).parts)
    return PurePath(*parts[:-depth]), "/".join(parts[-depth:])


def short_labels(folders: Collection[PurePath]) -> dict[PurePath, str]:
    """Each folder's name, with just enough of those above it to tell it from the others."""
    labels: dict[PurePath, str] = {}
    depth = 0
    while len(labels) < len(folders):
        depth += 1
        endings = {folder: folder.parts[-depth:] for folder in folders}
        uses = Counter(endings.values())
        for folder, ending in endings.items():
            if uses[ending] == 1:
                labels.setdefault(folder, PurePath(*ending).as_posix())
    return labels


def link(relative: str) -> str:
    """The `./` and the quoting keep any name from being read as a scheme, a host or a fragment."""
    return "./" + quote(os.fsencode(relative))


class PictureBudget:
    """Gives a picture as a `data:` URL while there is room for it in the page, and as a link after that."""

    def __init__(self, output: Path, room: int) -> None:
        self.output, self.room = output, room

    def source(self, line: Line, kind: str) -> str:
        if kind not in line.outputs:
            return ""
        file = line.outputs[kind].file
        if self.room > 0:
            with suppress(OSError):
                encoded = base64.b64encode((self.output / file).read_bytes()).decode()
                self.room -= len(encoded)
                return f"data:image/jpeg;base64,{encoded}"
        return link(file)


class Entries:
    def __init__(self, output: Path, ledger: Ledger, summary: Summary) -> None:
        self._output, self._ledger, self._summary = output, ledger, summary
        lines = [ledger.briefs[name] for name in sorted(ledger.briefs)]
        self._labels = short_labels({split_path(line)[0] for line in lines})
        entries = [self._entry(line) for line in lines]
        self.results = sorted((entry for entry in entries if entry.line.is_result), key=_rank, reverse=True)
        self.failures = [entry for entry in entries if entry.problem and not entry.line.passed_over]
        self.passed_over = [entry for entry in entries if entry.line.passed_over]
        self.folders = sorted({entry.folder for entry in entries if not entry.is_earlier})
        self.earlier_folders = sorted({entry.folder for entry in entries if entry.is_earlier})
        self.has_several_folders = len(self._labels) > 1
        self.has_standin = summary.bundle.manifest.standin or any(line.standin for line in lines)

    def cards(self) -> Iterator[Card]:
        """One at a time, so that the pictures are never all in memory."""
        thumbnails = PictureBudget(self._output, THUMBNAIL_BYTES)
        large_views = PictureBudget(self._output, LARGE_VIEW_BYTES)
        settings = self._summary.request.settings(self._summary.bundle)
        for entry in self.results:
            line = self._ledger[entry.line.name]
            regions = sorted(line.regions or [], key=lambda region: -(region.mean_probability or 0))
            large_view = {
                "width": line.width,
                "height": line.height,
                "photo": large_views.source(line, "photo"),
                "heat": large_views.source(line, "heat"),
                "regionCount": line.region_count,
                "regions": [[_rounded(value) for value in astuple(region)] for region in regions[:OUTLINED_REGIONS]],
                "links": self._links(line),
            }
            yield Card(entry, line.settings != settings, thumbnails.source(line, "thumbnail"), large_view)

    def _entry(self, line: Line) -> Entry:
        folder, name = split_path(line)
        problem = line.error or line.last_error
        if problem:
            problem = problem.rpartition(f"{line.path}: ")[2].replace(line.path, name)
        return Entry(line, name, self._labels[folder], line.name not in self._summary.statuses, problem)

    def _links(self, line: Line) -> dict[str, str]:
        links = {}
        # At a displaced result's path there is another file, or none.
        if line.displaced_from is None and os.path.lexists(line.path):
            with suppress(ValueError):  # On Windows, no relative path leads to another drive.
                links["original"] = link(PurePath(os.path.relpath(line.path, self._output)).as_posix())
        return links | {kind: link(line.outputs[kind].file) for kind in SUFFIXES if kind in line.outputs}


def _rank(entry: Entry) -> tuple[float, float]:
    """A result without a score comes after those with one."""
    line = entry.line
    return -1 if line.score is None else line.score, line.tampered_fraction or 0


def _rounded(value: float | None) -> float | None:
    return value and round(value, 3)
