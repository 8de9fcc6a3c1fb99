"""Building a bundle's TensorRT engines ahead of their first use."""

from collections.abc import Iterator
from contextlib import closing
from pathlib import Path
from typing import NamedTuple, cast

from imlvit_deploy.backends.base import as_backend_error
from imlvit_deploy.backends.tensorrt import TensorRt
from imlvit_deploy.backends.tensorrt_build import RTX, Builder, EngineFacts
from imlvit_deploy.bundle.folder import Bundle
from imlvit_deploy.bundle.manifest import Graph
from imlvit_deploy.bundle.parity import Parity
from imlvit_deploy.errors import InputError
from imlvit_deploy.runtime.opening import open_backend
from imlvit_deploy.system.environment import require


class Built(NamedTuple):
    graph: Graph
    path: Path
    facts: EngineFacts
    parity: Parity | None
    """None until the engine has run, which it does on the probes before its first use."""


def build_here(bundle: Bundle, device: str = "cuda") -> Iterator[Built]:
    """Time the attention forms on this machine's GPU, and keep the fastest that passes parity."""
    with closing(open_backend(bundle, "tensorrt", device)) as gate:
        for size, batch in gate.shapes():
            gate.session(size, batch)
            record = gate.records[size, batch]
            graph = gate.graph(size, batch, record["form"])
            yield Built(graph, *cast(TensorRt, gate.backend).builder.engine(bundle, graph), Parity(**record["parity"]))


def build_for(bundle: Bundle, target: str) -> Iterator[Built]:
    """Build the standard form for another machine's GPU. Needs none here."""
    require(RTX, "--target")
    with as_backend_error(RTX):
        builder = Builder(RTX, target.lower().replace("_", ""))
        if builder.architecture not in builder.rtx_targets():
            raise InputError(
                f"{RTX} builds for {', '.join(builder.rtx_targets())}, not {target}. "
                "For another GPU, run `imlvit-deploy build` on it with the 'tensorrt' extra."
            )
        for graph in reversed(bundle.manifest.graphs):
            if graph.form == TensorRt.forms[0]:
                yield Built(graph, *builder.engine(bundle, graph), None)
