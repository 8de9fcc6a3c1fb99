"""The `export` command's options and printing."""

import shlex
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Option

from imlvit_deploy.bundle.manifest import MAX_BATCH
from imlvit_deploy.bundle.precisions import Precision
from imlvit_deploy.cli.build import show_engines
from imlvit_deploy.cli.console import notice, progress, say
from imlvit_deploy.model.config import Feed

if TYPE_CHECKING:
    from imlvit_deploy.commands.export import Exported

CHECKPOINT_HELP = "[default: checkpoints/iml-vit_checkpoint.pth if it is there, else standin]"
FEED_HELP = "How images reached the canvas in training. [default: what the checkpoint records]"
CANVAS_HELP = "The side of the model's input in training. [default: what the checkpoint records, else its tensors']"
LONGEST_SIDE_HELP = "Shrink photos to this longer side before padding them. [default: the canvas]"
WEIGHTS_HELP = "Which model to take from a checkpoint that has several, as in model_ema."
CALIBRATION_HELP = "For int8: a folder of photos like those that it will see."


def export(
    checkpoint: Annotated[str | None, Option(metavar="FILE|official|standin", help=CHECKPOINT_HELP)] = None,
    precision: Annotated[Precision, Option(help="What a GPU computes in.")] = "fp16",
    output: Annotated[Path | None, Option(metavar="DIR", help="[default: engines/<checkpoint>-<precision>]")] = None,
    batch_size: Annotated[int, Option(min=1, max=MAX_BATCH, help="Images that a GPU takes at once.")] = 1,
    feed: Annotated[Feed | None, Option(help=FEED_HELP)] = None,
    canvas: Annotated[int | None, Option(metavar="N", help=CANVAS_HELP)] = None,
    longest_side: Annotated[int | None, Option(metavar="N", help=LONGEST_SIDE_HELP)] = None,
    weights: Annotated[str | None, Option(metavar="NAME", help=WEIGHTS_HELP)] = None,
    calibration: Annotated[Path | None, Option(metavar="IMAGES", exists=True, help=CALIBRATION_HELP)] = None,
) -> None:
    """Write a bundle from a checkpoint, and check it against the reference."""
    from imlvit_deploy.system.environment import require

    require("export", "export")
    from imlvit_deploy.bundle.folder import STANDIN_NOTICE
    from imlvit_deploy.commands.build import why_no_engines
    from imlvit_deploy.commands.export import build_engines, export_bundle
    from imlvit_deploy.model.reference.feeding import Choices

    with progress():
        exported = export_bundle(
            checkpoint, output, precision, batch_size, Choices(feed, canvas, longest_side, weights), calibration
        )
        _show_bundle(exported)
        if absence := why_no_engines():
            say(f"\nNo TensorRT engine was built. {absence}")
        else:
            show_engines(build_engines(exported.path))
    if exported.manifest.standin:
        say()
        notice(STANDIN_NOTICE)
    _show_next_steps(exported, needs_build=absence is not None)


def _show_bundle(exported: "Exported") -> None:
    from imlvit_deploy.bundle.parity import Parity
    from imlvit_deploy.commands.export import describe_feeding

    manifest = exported.manifest
    feeding = describe_feeding(manifest.config.canvas, manifest.feed, manifest.longest_side)
    say(f"\nWrote {exported.path}: {manifest.precision}, {feeding}, batch {manifest.batch}.")
    for name, figures in manifest.parity.items():
        say(f"  {name}: {Parity(**figures)}")
    if manifest.precision == "int8":
        say(f"\nToo sensitive for int8, and left in 16 bits: {', '.join(manifest.given_back) or 'no product'}.")
    for remark in exported.remarks:
        say(f"\n{remark}")


def _show_next_steps(exported: "Exported", needs_build: bool) -> None:
    option = f"--bundle {shlex.quote(str(exported.path))}"
    steps = [f"verify {option}", f"bench {option}"]
    if needs_build:
        steps.insert(0, f"build {option}    # on the machine with the GPU, or here with --target sm89")
    if exported.manifest.standin:
        steps.append("export --checkpoint official    # the authors' trained weights")
        option += " --allow-standin"
    steps.append(f"predict photo.jpg {option} --output masks")
    say("\nNext:\n" + "\n".join(f"  imlvit-deploy {step}" for step in steps))
