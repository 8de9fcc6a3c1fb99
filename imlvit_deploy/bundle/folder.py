"""Finding and opening a bundle. Nothing here needs torch."""

import json
import os
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple, get_args

import numpy as np

from imlvit_deploy.bundle.manifest import FORMAT, KIND, MANIFEST, PROBES, REFERENCE, WEIGHTS, Form, Graph, Manifest
from imlvit_deploy.errors import BundleError
from imlvit_deploy.model.config import Feed, Precision, Size
from imlvit_deploy.system.files import digest, sha256

DEFAULT_HOME = Path("engines")
STANDIN_NOTICE = "STAND-IN WEIGHTS: they are seeded random numbers and detect nothing."


class Probe(NamedTuple):
    image: np.ndarray
    probability: np.ndarray


def find_bundle(path: Path | None) -> Path:
    if path is not None:
        return path
    found = sorted(manifest.parent for manifest in DEFAULT_HOME.glob(f"[!.]*/{MANIFEST}"))
    if not found:
        raise BundleError(f"There is no bundle in {DEFAULT_HOME}/. Run `imlvit-deploy export`, or pass --bundle.")
    if len(found) > 1:
        raise BundleError(f"Choose a bundle with --bundle: {', '.join(map(str, found))}.")
    return found[0]


def read_manifest(folder: Path) -> Manifest:
    path = folder / MANIFEST
    if not path.exists():
        raise BundleError(
            f"{folder} is not a bundle: " + (f"it has no {MANIFEST}." if folder.is_dir() else "no such folder.")
        )
    try:
        data: Any = json.loads(path.read_bytes())
        if data.get("kind") != KIND:
            raise BundleError(f"{folder} is not a bundle: its {MANIFEST} belongs to something else.")
        if data["format"] != FORMAT:
            raise BundleError(
                f"{path} has format {data['format']}, and this version reads {FORMAT}. Upgrade imlvit-deploy."
            )
        manifest = Manifest.from_json(data)
        needed = {REFERENCE, WEIGHTS, PROBES, *(graph.file for graph in manifest.graphs)}
        if not manifest.graphs or not needed <= manifest.files.keys() or any(Path(n).name != n for n in manifest.files):
            raise ValueError("its list of files is wrong")
        if manifest.precision not in get_args(Precision) or manifest.feed not in get_args(Feed):
            raise ValueError("unknown precision or feed")
    except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
        raise BundleError(f"{path} is damaged or unreadable: {error!r}.") from None
    return manifest


class Bundle:
    """An opened bundle, all of whose files matched their hashes."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = Path(path).absolute()
        self.manifest = read_manifest(Path(path))
        self._checked: dict[str, tuple[int, ...]] = {}
        self.check()

    def check(self) -> None:
        """Hash each file that has changed since the last check. Graphs load late, perhaps after another export."""
        with ThreadPoolExecutor(2) as pool:
            list(pool.map(self._check, self.manifest.files))

    def _check(self, name: str) -> None:
        path = self.path / name
        try:
            status = path.stat()
            state = (status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns)
            if self._checked.get(name) != state and sha256(path) != self.manifest.files[name]:
                if name in self._checked:
                    raise BundleError(f"{path} has changed since the bundle was opened. Open it again.")
                raise BundleError(f"{path} is damaged: its SHA-256 is not the manifest's. Copy or export it again.")
        except OSError as error:
            raise BundleError(f"Can't read {path}: {error.strerror}. Copy or export the bundle again.") from None
        self._checked[name] = state

    @cached_property
    def identity(self) -> str:
        """The same for two bundles exactly when they compute the same thing."""
        return digest(self.manifest.files, self.manifest.feed)

    @cached_property
    def sizes(self) -> list[Size]:
        return sorted({graph.size for graph in self.manifest.graphs}, key=lambda size: size.height * size.width)

    def size_for(self, height: int, width: int) -> Size:
        return next(size for size in self.sizes if size.holds(height, width))

    def graph(self, size: Size, batch: int, precision: Precision, form: Form) -> Graph:
        for graph in self.manifest.graphs:
            if (graph.size, graph.batch, graph.precision, graph.form) == (size, batch, precision, form):
                return graph
        raise BundleError(f"{self.path / MANIFEST} lists no {precision} {form} graph of {size} at batch {batch}.")

    def graph_hash(self, graph: Graph) -> str:
        return digest([self.manifest.files[name] for name in (graph.file, REFERENCE, WEIGHTS)])

    def probes(self, size: Size) -> list[Probe]:
        """The probes that fit a graph of this size, largest first."""
        with np.load(self.path / PROBES) as arrays:
            probes = [Probe(arrays[f"image{n}"], arrays[f"probability{n}"]) for n in range(len(arrays) // 2)]
        return sorted((p for p in probes if size.holds(*p.probability.shape)), key=lambda probe: -probe.image.size)
