"""The `export` command's options and printing."""

import shlex
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Option

from imlvit_deploy.bundle.manifest import MAX_BATCH
from imlvit_deploy.cli.console import notice, progress, say
from imlvit_deploy.errors import BackendError
from imlvit_deploy.model.config import Feed, Precision

if TYPE_CHECKING:
    pass
from imlvit_deploy.cli.build import show_engines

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
    from imlvit_deploy.system.environment import require

    require("export", "export")
    from imlvit_deploy.bundle.folder import DEFAULT_HOME, STANDIN_NOTICE, Bundle
    from imlvit_deploy.bundle.parity import Parity
    from imlvit_deploy.commands.build import build_here
    from imlvit_deploy.export import writer
    from imlvit_deploy.model.reference.sources import resolve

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
            show_engines(build_here(Bundle(output)))
        except BackendError as error:
            say(f"\nNo TensorRT engine was built. {error}")
            steps.insert(0, f"build {option}    # on the machine with the GPU, or here with --target sm89")
    if manifest.standin:
        say()
        notice(STANDIN_NOTICE)
        steps.append("export --checkpoint official    # the authors' trained weights")
    steps.append(f"predict photo.jpg {option} --output masks" + " --allow-standin" * manifest.standin)
    say("\nNext:\n" + "\n".join(f"  imlvit-deploy {step}" for step in steps))
