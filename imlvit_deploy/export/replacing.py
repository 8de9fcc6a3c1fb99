"""Putting a finished bundle in place, so that an earlier one is whole until the new one is."""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock, Timeout

from imlvit_deploy.bundle.folder import read_manifest
from imlvit_deploy.bundle.manifest import ENGINES, MANIFEST
from imlvit_deploy.bundle.store import users_files
from imlvit_deploy.errors import BundleError
from imlvit_deploy.system.files import exchange, flush

LITTER = {".DS_Store", "Thumbs.db", "desktop.ini"}


def check_replaceable(folder: Path) -> None:
    """Only nothing, an empty folder, or a bundle with none of the user's own files in it may be replaced."""
    if not folder.exists() or (folder.is_dir() and not any(folder.iterdir())):
        return
    try:
        ours = {MANIFEST, ENGINES, *read_manifest(folder).files, *LITTER}
    except BundleError as error:
        raise BundleError(f"Not overwriting {folder}. {error} Choose another --output, or remove it.") from None
    foreign = [path for path in folder.iterdir() if path.name not in ours]
    foreign += [path for path in users_files(folder / ENGINES) if path.name not in LITTER]
    if foreign:
        raise BundleError(f"Not overwriting {folder}: {foreign[0]} is not part of the bundle. Move it out first.")


@contextmanager
def replacing_folder(output: Path) -> Iterator[Path]:
    """An empty folder that becomes `output` if the block succeeds."""
    output = output.resolve()
    if output == Path.cwd().resolve() or output.is_mount():
        raise BundleError(f"A bundle replaces its folder, so it can't be {output}. Name a folder inside it.")
    staging, spare, lock = (output.with_name(f".{output.name}.{kind}") for kind in ("partial", "previous", "lock"))
    try:
        check_replaceable(output)
        output.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(lock, timeout=0):
            if spare.exists() and not output.exists():  # An export was killed between two renames.
                spare.rename(output)
            for leftover in (staging, spare):
                shutil.rmtree(leftover, ignore_errors=True)
            staging.mkdir()
            try:
                yield staging
                flush(staging)
                check_replaceable(output)
                if output.exists():
                    exchange(staging, output, spare)
                else:
                    staging.rename(output)
            finally:
                shutil.rmtree(staging, ignore_errors=True)
    except Timeout:
        raise BundleError(f"Another export is writing {output}.") from None
    except OSError as error:
        raise BundleError(f"Can't write {output}: {error.strerror or error}. What was there is unchanged.") from None
