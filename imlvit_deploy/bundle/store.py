"""Where engines and parity records are kept: inside the bundle, or in the user's cache if that is read-only."""

import json
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path
from typing import Any

from filelock import FileLock

from imlvit_deploy.bundle.folder import Bundle
from imlvit_deploy.bundle.manifest import ENGINES
from imlvit_deploy.system.environment import cache_folder


def folders(bundle: Bundle) -> list[Path]:
    return [bundle.path / ENGINES, cache_folder() / ENGINES / bundle.identity]


@cache
def _scratch() -> tempfile.TemporaryDirectory:
    return tempfile.TemporaryDirectory(prefix="imlvit-deploy-")


def writable_folder(bundle: Bundle) -> Path:
    for folder in folders(bundle):
        with suppress(OSError):
            folder.mkdir(parents=True, exist_ok=True)
            tempfile.TemporaryFile(dir=folder).close()
            return folder
    return Path(_scratch().name)  # A container with nothing writable but /tmp builds and checks at every start.


def records(bundle: Bundle, name: str) -> Iterator[tuple[Path, dict[str, Any]]]:
    """Each readable JSON record whose name matches. A damaged one counts as absent, and is made again."""
    for folder in dict.fromkeys([writable_folder(bundle), *folders(bundle)]):
        for path in sorted(folder.glob(f"{name}.json")):
            with suppress(OSError, ValueError):
                if isinstance(record := json.loads(path.read_bytes()), dict):
                    yield path, record


@contextmanager
def exclusively(bundle: Bundle, name: str) -> Iterator[Path]:
    """The folder to write to, once no other process is working on this name."""
    folder = writable_folder(bundle)
    with FileLock(folder / f"{name}.lock"):
        yield folder
