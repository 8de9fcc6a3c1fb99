"""Finding the images under the paths that a user gave.

`os.path` answers where `Path` would raise: for a loop of links, a name that is too long, or a missing permission.
"""
# ruff: noqa: PTH112

import os
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path

from imlvit_deploy.commands.predict import REPORT, RESULTS, STATE
from imlvit_deploy.commands.predict.ledger import recorded_files
from imlvit_deploy.commands.predict.lines import SUFFIXES
from imlvit_deploy.images.read import looks_like_image


@dataclass
class Found:
    images: dict[str, str] = field(default_factory=dict)
    """Each image's absolute path, and its name: its path below the folder that was given."""
    others: dict[str, str] = field(default_factory=dict)
    """Likewise, the files that are not images."""
    unlisted: dict[str, str] = field(default_factory=dict)
    """The folders that could not be listed, each with the cause. They are in `images` too, so as not to be missed."""
    listed: set[str] = field(default_factory=set)


def real(path: Path) -> Path:
    return Path(os.path.realpath(path))


def discover(paths: Iterable[Path], output: Path | None = None) -> Found:
    """A named file is taken whatever it holds, and then gets its error. What `predict` wrote is never taken."""
    search = _Search(output and real(output))
    for given in paths:
        if os.path.isdir(given):
            search.walk(real(given))
        else:
            search.take_named(real(given.parent) / given.name)
    found = search.found
    found.others = {path: name for path, name in found.others.items() if path not in found.images}
    return found


class _Search:
    def __init__(self, output: Path | None) -> None:
        self.output = output
        self.found = Found()
        self._outputs_in = cache(_outputs_in)

    def take_named(self, path: Path) -> None:
        if not self._is_output(path):  # As `*.png --output .` would pass them again.
            self.found.images.setdefault(str(path), "_" if path.name in ("", "..") else path.name)

    def walk(self, root: Path) -> None:
        """Depth first, in the order of the names. `os.walk` recurses, and fails below a thousand folders."""
        seen = {root}
        waiting = [(root, root, "")]  # A folder, where it really is, and the start of the names below it.
        while waiting:
            folder, real_folder, prefix = waiting.pop()
            below = []
            for entry in self._list(folder, prefix.rstrip("/") or root.name):
                path = folder / entry.name
                if not _is_folder(entry):
                    self._take_file(path, prefix + entry.name)
                    continue
                target = real(path) if entry.is_symlink() else real_folder / entry.name
                # A link into the tree leads to files that are found under their own names.
                leads_back = entry.is_symlink() and (target.is_relative_to(root) or root.is_relative_to(target))
                if not leads_back and target not in seen and target != self.output and entry.name != STATE:
                    seen.add(target)
                    below.append((path, target, f"{prefix}{entry.name}/"))
            waiting += reversed(below)

    def _list(self, folder: Path, name: str) -> list[os.DirEntry[str]]:
        try:
            entries = sorted(os.scandir(folder), key=lambda entry: entry.name)
        except OSError as error:
            self.found.images.setdefault(str(folder), name)
            self.found.unlisted[str(folder)] = error.strerror or str(error)
            return []
        self.found.listed.add(str(folder))
        return entries

    def _take_file(self, path: Path, name: str) -> None:
        if not self._is_output(path):
            files = self.found.images if looks_like_image(path) else self.found.others
            files.setdefault(str(path), name)

    def _is_output(self, path: Path) -> bool:
        if not path.name.endswith((RESULTS, REPORT, *SUFFIXES.values())):
            return False
        return any(str(path) in self._outputs_in(folder) for folder in path.parents)


def _is_folder(entry: os.DirEntry[str]) -> bool:
    return os.path.isdir(entry) if entry.is_symlink() else entry.is_dir()


def _outputs_in(folder: Path) -> set[str]:
    if not os.path.isdir(folder / STATE):
        return set()
    return {str(folder / file) for file in (RESULTS, REPORT, *recorded_files(folder / RESULTS))}
