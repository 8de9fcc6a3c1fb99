"""Reading a bundle of format 1, in which each graph is one ONNX file with no logits, as a manifest of today's kind."""

import json
import re
from pathlib import Path

import msgspec
from msgspec import Struct

from imlvit_deploy.bundle.forms import FORMS
from imlvit_deploy.bundle.manifest import (
    INPUT,
    MODEL,
    OUTPUT,
    REFERENCE,
    WEIGHTS,
    FileName,
    Graph,
    Manifest,
    Port,
    Stage,
)
from imlvit_deploy.bundle.precisions import Precision
from imlvit_deploy.model.config import Feed, ModelConfig
from imlvit_deploy.system.files import digest

# Format 1 kept no list of what it wrote into engines/, but these names have a hash in them that only it would choose.
STORED_NAME = re.compile(
    r"passed-[a-z-]+-\d+x\d+-b\d+-[0-9a-f]{16}\.(json|lock)"
    r"|(model|\d+x\d+-b\d+-\w+-[a-z]+)-tensorrt(-rtx)?-sm\d+-[0-9a-f]{16}\.(engine|json|lock)"
    r"|timing-[0-9a-f]{16}\.cache"
)


class OldGraph(Struct):
    height: int
    width: int
    batch: int
    precision: Precision
    form: str
    file: FileName


class OldManifest(Struct):
    name: str
    standin: bool
    config: ModelConfig
    feed: Feed
    precision: Precision
    batch: int
    graphs: list[OldGraph]
    files: dict[FileName, str]
    versions: dict[str, str]
    parity: dict[str, dict[str, float]]


def migrate(content: bytes) -> Manifest:
    """Raises ValueError for a manifest that contradicts itself. This format has no checksum to tell of an edit."""
    old = msgspec.json.decode(content, type=OldManifest)
    if not {REFERENCE, WEIGHTS, *(graph.file for graph in old.graphs)} <= old.files.keys():
        raise ValueError("its list of files is incomplete")
    canvas = old.config.canvas
    for graph in old.graphs:
        named = f"{graph.width}x{graph.height}-b{graph.batch}-{graph.precision}-{graph.form}.onnx"
        facts = (graph.height, graph.width, graph.batch, graph.precision)
        if graph.file != named and (graph.file, *facts) != (MODEL, canvas, canvas, old.batch, old.precision):
            raise ValueError(f"what it says of {graph.file} does not agree with its canvas, batch and precision")
    graphs = [_graph(graph, old.files) for graph in old.graphs if graph.form in FORMS]
    standalone = next((graph for graph in graphs if graph.stages[0].file == MODEL), None)
    if standalone is None:
        raise ValueError(f"it does not list {MODEL}")
    fields = msgspec.structs.asdict(old)
    fields.update(format=1, graphs=graphs, standalone=standalone)
    return Manifest(**fields)


def _graph(old: OldGraph, files: dict[str, str]) -> Graph:
    shape = (old.batch, old.height, old.width)
    key = digest([files[name] for name in (old.file, REFERENCE, WEIGHTS)])
    ends = (Port(INPUT, "uint8", (*shape, 3)),), (Port(OUTPUT, "float32", shape),)
    stage = Stage(old.file, key, *ends, (REFERENCE, WEIGHTS))
    return Graph(old.height, old.width, old.batch, old.precision, old.form, old.precision, (stage,))


def agrees_with_reference(manifest: Manifest, folder: Path) -> bool:
    """Whether the feed and the stand-in flag are those in the header of the reference's file, which has a hash."""
    with (folder / REFERENCE).open("rb") as file:
        header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
    (notes,) = map(json.loads, header["__metadata__"].values())
    return (notes["feed"], notes["standin"] == "true") == (manifest.feed, manifest.standin)
