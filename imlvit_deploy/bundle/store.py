"""Where engines and records are kept: inside the bundle, or in the user's cache if that is read-only."""

import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path
from typing import TypeVar

import msgspec
from filelock import FileLock

from imlvit_deploy.bundle import format1
from imlvit_deploy.bundle.folder import Bundle
from imlvit_deploy.bundle.manifest import ENGINES
from imlvit_deploy.system.environment import cache_folder
from imlvit_deploy.system.files import PARTIAL, write_atomically

WRITTEN = ".written"
"""The name of every file that the store has put in its folder. Any other file there is the user's."""
SCRATCH_VARIABLE = "IMLVIT_DEPLOY_SCRATCH"
"""How a child process learns its parent's temporary folder."""

R = TypeVar("R")


@cache
def _scratch() -> tempfile.TemporaryDirectory:
    return tempfile.TemporaryDirectory(prefix="imlvit-deploy-")


class Store:
    def __init__(self, bundle: Bundle) -> None:
        lasting = [bundle.path / ENGINES, cache_folder() / ENGINES / bundle.identity]
        # A container with nothing writable but /tmp builds and checks at every start.
        self.writable = next(filter(_is_writable, lasting), None) or Path(
            os.environ.get(SCRATCH_VARIABLE) or _scratch().name
        )
        self.folders = list(dict.fromkeys([self.writable, *lasting]))

    def find(self, name: str) -> list[Path]:
        return [folder / name for folder in self.folders if _is_file(folder / name)]

    def records(self, name: str, kind: type[R]) -> Iterator[tuple[Path, R]]:
        """A damaged record counts as absent, and is made again."""
        for path in self.find(name):
            with suppress(OSError, msgspec.MsgspecError):
                yield path, msgspec.json.decode(path.read_bytes(), type=kind)

    def write(self, name: str, content: bytes | memoryview) -> Path:
        path = claim(self.writable, name)
        write_atomically(path, content)
        return path

    def write_record(self, name: str, record: object) -> None:
        self.write(name, msgspec.json.format(msgspec.json.encode(record)) + b"\n")

    def remove(self, name: str) -> None:
        (self.writable / name).unlink(missing_ok=True)

    @contextmanager
    def exclusively(self, name: str) -> Iterator[None]:
        """Wait until no other process is working on this name."""
        with FileLock(claim(self.writable, f"{name}.lock")):
            yield


def claim(folder: Path, name: str) -> Path:
    if name not in _claimed(folder):
        with (folder / WRITTEN).open("a") as names:
            names.write(f"{name}\n")
    return folder / name


def users_files(folder: Path) -> list[Path]:
    """What the store did not write in one of its folders."""
    ours = {WRITTEN, *_claimed(folder)}
    return [
        path
        for path in sorted(folder.glob("*"))
        if not (path.name in ours or path.name.endswith(PARTIAL) or format1.STORED_NAME.fullmatch(path.name))
    ]


def _claimed(folder: Path) -> list[str]:
    return (folder / WRITTEN).read_text().splitlines() if _is_file(folder / WRITTEN) else []


def _is_file(path: Path) -> bool:
    with suppress(OSError):  # A container's user may have no home that it can enter.
        return path.is_file()
    return False


def _is_writable(folder: Path) -> bool:
    with suppress(OSError):
        folder.mkdir(parents=True, exist_ok=True)
        (folder / WRITTEN).open("a").close()
        tempfile.TemporaryFile(dir=folder).close()
        return True
    return False
