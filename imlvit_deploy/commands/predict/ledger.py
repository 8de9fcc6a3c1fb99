"""`results.jsonl`, which is also the job's memory. A line is added once an image's files are in place."""

import json
import os
from collections.abc import Iterator
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from imlvit_deploy.commands.predict.outputs import Record
from imlvit_deploy.errors import InputError
from imlvit_deploy.system.files import replacing

LINE_START = b'{"path": '


class Entry(NamedTuple):
    """What stays in memory of a line."""

    path: str
    offset: int
    suspicion: tuple[float, float] | None


class Ledger:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.entries: dict[str, Entry] = {}
        self.file = path.open("a+b")
        try:
            self._read()
        except BaseException:
            self.file.close()
            raise

    def _read(self) -> None:
        self.file.seek(0)
        offset = 0
        for number, line in enumerate(self.file, 1):
            try:
                if line.strip():
                    self._index(json.loads(line), offset)
            except (ValueError, KeyError, TypeError):
                if line.endswith(b"\n") or not LINE_START.startswith(line[: len(LINE_START)].rstrip(b"\0")):
                    raise InputError(
                        f"Line {number} of {self.path} is not this tool's. Move the file, or change --output."
                    ) from None
                self.file.truncate(offset)  # A kill cut the last line short.
                return
            offset += len(line)
        if offset and not line.endswith(b"\n"):
            self.file.write(b"\n")

    def _index(self, record: Record, offset: int) -> None:
        name = PurePosixPath(record["name"])
        if name.is_absolute() or ".." in name.parts or "settings" not in record:
            raise ValueError(name)
        suspicion = None if "error" in record else (record["tampered_fraction"], record["max_probability"])
        self.entries[record["name"]] = Entry(record["path"], offset, suspicion)

    def add(self, record: Record) -> None:
        offset = self.file.seek(0, os.SEEK_END)
        self.file.write(json.dumps(record).encode() + b"\n")
        self.file.flush()
        self._index(record, offset)

    def get(self, name: str) -> Record | None:
        if name not in self.entries:
            return None
        self.file.seek(self.entries[name].offset)
        return json.loads(self.file.readline())

    def records(self, names: list[str]) -> Iterator[Record]:
        return filter(None, map(self.get, names))

    def close(self) -> None:
        """Leave one line for each image, in the order of their names."""
        with replacing(self.path) as compact, self.file:
            for record in self.records(sorted(self.entries)):
                compact.write(json.dumps(record).encode() + b"\n")
