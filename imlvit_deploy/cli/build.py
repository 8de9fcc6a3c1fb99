"""The `build` command's options and printing."""

from collections.abc import Iterable
from typing import TYPE_CHECKING, Annotated

from typer import Option

from imlvit_deploy.cli.console import progress, say
from imlvit_deploy.cli.options import BundleOption
from imlvit_deploy.errors import BackendError
from imlvit_deploy.model.config import DEPTH

if TYPE_CHECKING:
    from imlvit_deploy.commands.build import Built


def build(
    bundle: BundleOption = None,
    target: Annotated[str | None, Option(metavar="smNN", help="Build for another GPU, with tensorrt-rtx.")] = None,
    device: Annotated[str, Option(help="cuda or cuda:N.")] = "cuda",
) -> None:
    """Build the TensorRT engines for this GPU. Needs no torch."""
    from imlvit_deploy.bundle.folder import Bundle, find_bundle
    from imlvit_deploy.commands.build import build_for, build_here

    with progress():
        opened = Bundle(find_bundle(bundle))
        try:
            show_engines(build_for(opened, target) if target else build_here(opened, device))
        except BackendError as error:
            if target:
                raise
            raise BackendError(
                f"{error} To build for another machine's GPU, pass --target, as in --target sm89."
            ) from None


def show_engines(engines: Iterable["Built"]) -> None:
    for graph, path, facts, parity in engines:
        say(path)
        line = f"  {graph.size}, batch {graph.batch}, {graph.form} attention"
        if facts.fused_attention is not None:
            line += f", {facts.fused_attention} of {DEPTH} attention layers fused"
        if facts.activation_bytes is not None:
            line += f", {facts.activation_bytes / 1e6:.0f} MB of activations"
        say(f"{line}\n  {parity or 'Not run here. The target checks it on the probes before its first use.'}")
