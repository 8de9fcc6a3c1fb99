"""Finding the images under the paths that a user gave."""

import os
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath

from imlvit_deploy.commands.predict import STATE
from imlvit_deploy.commands.predict.outputs import SUFFIXES, written_here
from imlvit_deploy.images.read import looks_like_image

NAMED_EXAMPLES = 3


@dataclass
class Found:
    images: dict[str, str] = field(default_factory=dict)
    """Each image's absolute path, and its name: its path below the folder that was given."""
    others: int = 0
    examples: list[str] = field(default_factory=list)


def discover(paths: Iterable[Path], output: Path | None = None) -> Found:
    """A named file is taken whatever it holds, and so is a folder that can't be listed: each then gets its error."""
    found = Found()
    output = output and output.resolve()
    for given in paths:
        if given.is_dir():
            _walk(given.resolve(), output, found)
        elif not _is_output(path := given.parent.resolve() / given.name):  # As `*.png --output .` would pass again.
            found.images.setdefault(str(path), given.name)
    return found


def _is_output(path: Path) -> bool:
    suffix = next(filter(path.name.endswith, SUFFIXES.values()), None)
    return suffix is not None and any(
        written_here(folder, path.relative_to(folder).as_posix().removesuffix(suffix)) for folder in path.parents
    )


def _walk(root: Path, output: Path | None, found: Found) -> None:
    def add(path: Path) -> None:
        found.images.setdefault(str(path), str(PurePosixPath(*path.relative_to(root).parts or [root.name])))

    seen = {root}
    for place, folders, files in os.walk(root, onerror=lambda error: add(Path(error.filename)), followlinks=True):
        entered = []
        for name in sorted(folders):
            link, real = Path(place, name), Path(place, name).resolve()
            # A link into the tree leads to files that are found under their own names.
            again = real in seen or (link.is_symlink() and (real.is_relative_to(root) or root.is_relative_to(real)))
            if not again and real != output and name != STATE:
                seen.add(real)
                entered.append(name)
        folders[:] = entered
        for name in sorted(files):
            path = Path(place, name)
            if _is_output(path):
                continue
            if looks_like_image(path):
                add(path)
            else:
                found.others += 1
                found.examples = [*found.examples, name][:NAMED_EXAMPLES]
