"""An export from start to end: probes, graphs, the parity gate, and the manifest."""

import logging
from contextlib import closing
from dataclasses import asdict, replace
from pathlib import Path

import numpy as np
import onnx

from imlvit_deploy.bundle.folder import Bundle
from imlvit_deploy.bundle.manifest import MANIFEST, MAX_BATCH, MODEL, PROBES, Form, Graph, Manifest
from imlvit_deploy.bundle.parity import Parity
from imlvit_deploy.errors import InputError, ParityError
from imlvit_deploy.export.graphs import instantiate
from imlvit_deploy.export.replacing import staged
from imlvit_deploy.export.rounding import Rounded
from imlvit_deploy.export.trace import trace
from imlvit_deploy.export.weights import WeightStore
from imlvit_deploy.images.synthetic import synthetic_photo
from imlvit_deploy.model.config import Feed, Precision, Size
from imlvit_deploy.model.deploy.model import DeployModel
from imlvit_deploy.model.reference.checkpoint import Checkpoint
from imlvit_deploy.model.reference.model import ImlVit
from imlvit_deploy.runtime.opening import open_backend
from imlvit_deploy.system.environment import versions
from imlvit_deploy.system.files import sha256, write_json

CPU_FORMS: tuple[Form, ...] = ("flash", "tiled")
GPU_FORMS: tuple[Form, ...] = ("hybrid", "folded", "masked", "flash")
log = logging.getLogger(__name__)


def export(
    checkpoint: Checkpoint,
    output: Path,
    precision: Precision = "fp16",
    batch: int = 1,
    feed: Feed | None = None,
    longest_side: int | None = None,
) -> Manifest:
    if not 1 <= batch <= MAX_BATCH:
        raise InputError(f"The batch size must be from 1 to {MAX_BATCH}, not {batch}.")
    feed = feed or checkpoint.feed()
    config = checkpoint.model.config
    sizes = config.graph_sizes()[-1 if feed == "stretch" else 0 :]
    with staged(output) as folder:
        _write_probes(folder, checkpoint.model, sizes)
        notes = {"feed": feed, "standin": str(checkpoint.standin).lower()}  # For callers that read only the graph.
        notes["longest_side"] = str(longest_side or config.canvas)
        graphs = _write_graphs(folder, checkpoint.model, sizes, precision, batch, notes)
        files = {path.name: sha256(path) for path in sorted(folder.iterdir())}
        name = f"{checkpoint.name}-{precision}"
        manifest = Manifest(
            name,
            checkpoint.standin,
            config,
            feed,
            precision,
            batch,
            graphs,
            files,
            versions(),
            {},
            longest_side,
            checkpoint.source,
            checkpoint.source_sha256,
        )
        write_json(folder / MANIFEST, manifest.to_json())
        manifest = replace(manifest, parity=_check(Bundle(folder)))
        write_json(folder / MANIFEST, manifest.to_json())
    return manifest


def _write_probes(folder: Path, model: ImlVit, sizes: list[Size]) -> None:
    """A probe of each graph's size. The partial graphs share one picture on black, and so one run of the reference."""
    arrays: dict[str, np.ndarray] = {}
    for seed, group in enumerate(filter(None, (sizes[:-1], sizes[-1:]))):
        log.info("Running the reference on the %s probe", group[0])
        image = np.zeros((*group[-1], 3), np.uint8)
        image[: group[0].height, : group[0].width] = synthetic_photo(*group[0], seed)
        probability = model.predict(image)
        if not np.isfinite(probability).all():
            raise InputError("This checkpoint gives NaN even in fp32: its weights or running statistics are broken.")
        for size in group:
            arrays[f"image{sizes.index(size)}"] = image[: size.height, : size.width]
            arrays[f"probability{sizes.index(size)}"] = probability[: size.height, : size.width]
    np.savez(folder / PROBES, allow_pickle=False, **arrays)


def _write_graphs(
    folder: Path, model: ImlVit, sizes: list[Size], precision: Precision, batch: int, notes: dict[str, str]
) -> list[Graph]:
    deploy = DeployModel(model)
    weights = WeightStore(folder, model, deploy, notes)
    kinds: list[tuple[int, Precision, Form]] = [(1, "fp32", form) for form in CPU_FORMS]
    kinds += [(count, precision, form) for count in (1, batch) for form in GPU_FORMS]
    graphs = []
    for size in sizes:
        log.info("Tracing the %s graph", size)
        template = trace(deploy, size)
        for count, dtype, form in dict.fromkeys(kinds):
            main = (size, count, form) == (sizes[-1], batch, GPU_FORMS[0])
            graph = Graph(*size, count, dtype, form, MODEL if main else f"{size}-b{count}-{dtype}-{form}.onnx")
            proto = instantiate(template, graph, weights)
            onnx.helper.set_model_props(proto, notes)
            (folder / graph.file).write_bytes(proto.SerializeToString())
            graphs.append(graph)
    onnx.checker.check_model(folder / MODEL, full_check=True)
    return graphs


def _check(bundle: Bundle) -> dict[str, dict[str, float]]:
    """The smallest and the whole graph as a GPU would round them, then every size as the CPU will run it."""
    ends = dict.fromkeys((bundle.sizes[0], bundle.sizes[-1]))
    figures = {f"{size} {bundle.manifest.precision}": asdict(_check_rounded(bundle, size)) for size in ends}
    with closing(open_backend(bundle, device="cpu")) as gate:
        for size in bundle.sizes:
            gate.session(size)
            figures[f"{size} {gate.backend.name}"] = gate.records[size, 1]["parity"]
    return figures


def _check_rounded(bundle: Bundle, size: Size) -> Parity:
    precision = bundle.manifest.precision
    log.info("Checking the %s graph with %s rounding", size, precision)
    graph = Rounded(bundle.path / bundle.graph(size, 1, precision, GPU_FORMS[0]).file)
    image, expected = bundle.probes(size)[0]
    actual = graph.run(image)
    if not np.isfinite(actual).all() and (layer := graph.first_overflow(image)):
        raise ParityError(f"Values in {layer} overflow {precision}. Export with --precision bf16 or fp32.")
    return Parity.between(actual, expected).enforce(precision, f"The {size} graph")
