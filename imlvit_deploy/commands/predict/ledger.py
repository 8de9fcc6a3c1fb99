"""`results.jsonl`, which is also the job's memory. During a run, a later line of a name supersedes an earlier one."""

import json
import math
import os
from collections import defaultdict
from contextlib import suppress
from pathlib import Path
from typing import Any, BinaryIO

import msgspec
from msgspec.structs import replace

from imlvit_deploy.commands.predict.lines import Line, from_json, to_json
from imlvit_deploy.errors import InputError
from imlvit_deploy.system.files import replacing

LINE_START = b'{"path": '
RENAMED_FROM = "renamed_from"
"""A field that ends the line of another name, in the same write. It is gone once the ledger is closed."""


def recorded_files(path: Path) -> set[str]:
    """The outputs that the ledger at `path` lists, as far as it can be read."""
    files: set[str] = set()
    with suppress(OSError), path.open("rb") as lines:
        for text in lines:
            with suppress(ValueError):
                files.update(output.file for output in from_json(text, Line).outputs.values())
    return files


def _fields(text: bytes) -> dict[str, Any]:
    """Version 0.1 wrote a model's NaN as a result, which is neither true nor JSON. Here it becomes a failure."""
    fields = json.loads(text)
    if math.isfinite(dict(fields).get("max_probability", 0)):
        return fields
    still_true = {key: fields[key] for key in ("path", "name", "outputs", "sha256", "settings")}
    return still_true | {"error": f"Can't analyse {fields['path']}: the model's output was not a number."}


class Ledger:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.briefs: dict[str, Line] = {}
        """Each name's line without its regions and outputs, which stay on disk."""
        self._offsets: dict[str, int] = {}
        self._names_by_path: dict[str, set[str]] = defaultdict(set)
        self._displaced: dict[tuple[object, ...], str] = {}
        self._pages: dict[str | None, int] = {}
        with path.open("a+b") as file:
            self._read(file)

    def get(self, name: str) -> Line | None:
        return self[name] if name in self.briefs else None

    def __getitem__(self, name: str) -> Line:
        return msgspec.convert(self._fields_of(name), Line)

    def of_path(self, path: str) -> list[Line]:
        """The briefs of whatever was last seen at this path."""
        briefs = [self.briefs[name] for name in sorted(self._names_by_path.get(path, ()))]
        return [brief for brief in briefs if brief.displaced_from is None]

    def pages_of(self, sha256: str) -> int | None:
        """How many pages the file with this hash has, if it is known to have several."""
        return self._pages.get(sha256)

    def displaced_twin(self, line: Line) -> Line | None:
        """A displaced line about the same bytes as `line`, which once had its name or its path."""
        for place in (line.name, line.path):
            if name := self._displaced.get((place, line.content)):
                return self[name]
        return None

    def add(self, line: Line, renamed_from: str | None = None) -> None:
        fields = msgspec.to_builtins(line) | ({RENAMED_FROM: renamed_from} if renamed_from else {})
        offset = self.path.stat().st_size
        try:
            with self.path.open("ab") as file:
                file.write(to_json(fields).encode() + b"\n")
        except OSError:
            os.truncate(self.path, offset)  # A full disk must not leave half a line.
            raise
        self._index(fields, offset)

    def forget(self, name: str) -> None:
        brief = self.briefs.pop(name, None)
        if brief is None:
            return
        del self._offsets[name]
        self._names_by_path[brief.path].discard(name)
        for place in (brief.displaced_from, brief.path):
            if self._displaced.get((place, brief.content)) == name:
                del self._displaced[place, brief.content]

    def close(self) -> None:
        """Leave one line for each name. Displaced ones go first, so that a path's last line is its current one."""
        names = sorted(self.briefs, key=lambda name: (self.briefs[name].displaced_from is None, name))
        with replacing(self.path) as compact:
            for name in names:
                fields = self._fields_of(name)
                fields.pop(RENAMED_FROM, None)
                compact.write(json.dumps(fields).encode() + b"\n")

    def _fields_of(self, name: str) -> dict[str, Any]:
        with self.path.open("rb") as file:
            file.seek(self._offsets[name])
            return _fields(file.readline())

    def _read(self, file: BinaryIO) -> None:
        file.seek(0)
        offset = 0
        for number, text in enumerate(file, 1):
            try:
                if text.strip():
                    self._index(_fields(text), offset)
            except (ValueError, KeyError, TypeError):
                if text.endswith(b"\n") or not LINE_START.startswith(text[: len(LINE_START)].rstrip(b"\0")):
                    raise InputError(
                        f"Line {number} of {self.path} is not this tool's. Move the file, or change --output."
                    ) from None
                file.truncate(offset)  # A crash cut the last line short.
                return
            offset += len(text)
        if offset and not text.endswith(b"\n"):
            file.write(b"\n")

    def _index(self, fields: dict[str, Any], offset: int) -> None:
        line = msgspec.convert(fields, Line)
        self.forget(fields.get(RENAMED_FROM, line.name))
        self.forget(line.name)
        self.briefs[line.name] = replace(line, regions=None, outputs={})
        self._offsets[line.name] = offset
        self._names_by_path[line.path].add(line.name)
        if line.pages:
            self._pages[line.sha256] = line.pages
        if line.displaced_from:
            for place in (line.displaced_from, line.path):
                self._displaced[place, line.content] = line.name
