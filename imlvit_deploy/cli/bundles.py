"""The commands that make things: export, build and triton."""

import shlex
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Option

from imlvit_deploy.cli.console import notice, progress, say
from imlvit_deploy.cli.options import BundleOption, StandinOption
from imlvit_deploy.config import DEPTH, Feed, Precision
from imlvit_deploy.errors import BackendError
from imlvit_deploy.manifest import MAX_BATCH

if TYPE_CHECKING:
    from imlvit_deploy.build import Built

CHECKPOINT_HELP = "[default: checkpoints/iml-vit_checkpoint.pth if it is there, else standin]"
FEED_HELP = "How images reached the canvas in training. [default: what the checkpoint records, else pad]"


def export(
    checkpoint: Annotated[str | None, Option(metavar="FILE|official|standin", help=CHECKPOINT_HELP)] = None,
    precision: Annotated[Precision, Option(help="What a GPU computes in.")] = "fp16",
    output: Annotated[Path | None, Option(metavar="DIR", help="[default: engines/<checkpoint>-<precision>]")] = None,
    batch_size: Annotated[int, Option(min=1, max=MAX_BATCH, help="Images that a GPU takes at once.")] = 1,
    feed: Annotated[Feed | None, Option(help=FEED_HELP)] = None,
) -> None:
    """Write a bundle from a checkpoint, and check it against the reference."""
    from imlvit_deploy.environment import require

    require("export", "export")
    from imlvit_deploy.build import build_here
    from imlvit_deploy.bundle import DEFAULT_HOME, STANDIN_NOTICE, Bundle
    from imlvit_deploy.export import writer
    from imlvit_deploy.parity import Parity
    from imlvit_deploy.reference.sources import resolve

    with progress():
        source = resolve(checkpoint)
        if source.standin:
            say(f"No trained checkpoint. {STANDIN_NOTICE}", error=True)
        output = output or DEFAULT_HOME / f"{source.name}-{precision}"
        manifest = writer.export(source, output, precision, batch_size, feed)
        say(
            f"\nWrote {output}: {precision}, canvas {manifest.config.canvas}, feed {manifest.feed}, batch {batch_size}."
        )
        for name, figures in manifest.parity.items():
            say(f"  {name}: {Parity(**figures)}")
        option = f"--bundle {shlex.quote(str(output))}"
        steps = [f"verify {option}", f"bench {option}"]
        try:
            _report(build_here(Bundle(output)))
        except BackendError as error:
            say(f"\nNo TensorRT engine was built. {error}")
            steps.insert(0, f"build {option}    # on the machine with the GPU, or here with --target sm89")
    if manifest.standin:
        say()
        notice(STANDIN_NOTICE)
        steps.append("export --checkpoint official    # the authors' trained weights")
    steps.append(f"predict photo.jpg {option} --output masks" + " --allow-standin" * manifest.standin)
    say("\nNext:\n" + "\n".join(f"  imlvit-deploy {step}" for step in steps))


def build(
    bundle: BundleOption = None,
    target: Annotated[str | None, Option(metavar="smNN", help="Build for another GPU, with tensorrt-rtx.")] = None,
    device: Annotated[str, Option(help="cuda or cuda:N.")] = "cuda",
) -> None:
    """Build the TensorRT engines for this GPU. Needs no torch."""
    from imlvit_deploy.build import build_for, build_here
    from imlvit_deploy.bundle import Bundle, find_bundle

    with progress():
        opened = Bundle(find_bundle(bundle))
        try:
            _report(build_for(opened, target) if target else build_here(opened, device))
        except BackendError as error:
            if target:
                raise
            raise BackendError(
                f"{error} To build for another machine's GPU, pass --target, as in --target sm89."
            ) from None


def _report(engines: Iterable["Built"]) -> None:
    for graph, path, facts, parity in engines:
        say(path)
        line = f"  {graph.size}, batch {graph.batch}, {graph.form} attention"
        if facts.fused_attention is not None:
            line += f", {facts.fused_attention} of {DEPTH} attention layers fused"
        if facts.activation_bytes is not None:
            line += f", {facts.activation_bytes / 1e6:.0f} MB of activations"
        say(f"{line}\n  {parity or 'Not run here. The target checks it on the probes before its first use.'}")


def triton(
    output: Annotated[Path, Option(metavar="REPO", help="The model repository to add the model to.")],
    bundle: BundleOption = None,
    name: Annotated[str, Option(help="The model's name on the server.")] = "imlvit",
    onnx: Annotated[bool, Option("--onnx", help="Serve ONNX even if there is a TensorRT plan.")] = False,
    allow_standin: StandinOption = False,
) -> None:
    """Write a model repository for Triton Inference Server."""
    from imlvit_deploy.bundle import find_bundle
    from imlvit_deploy.runtime import open_bundle
    from imlvit_deploy.triton_server import write_repository

    plan = write_repository(open_bundle(find_bundle(bundle), allow_standin), output, name, onnx)
    serves = f"a plan that needs {plan.built_for}" if plan else "ONNX"
    say(f"Wrote {output / name}, with {serves}.\n\nNext:\n  tritonserver --model-repository {shlex.quote(str(output))}")
