"""The `triton` command's options and printing."""

import shlex
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Option

from imlvit_deploy.cli.console import say
from imlvit_deploy.cli.options import BundleOption, StandinOption

if TYPE_CHECKING:
    pass


def triton(
    output: Annotated[Path, Option(metavar="REPO", help="The model repository to add the model to.")],
    bundle: BundleOption = None,
    name: Annotated[str, Option(help="The model's name on the server.")] = "imlvit",
    onnx: Annotated[bool, Option("--onnx", help="Serve ONNX even if there is a TensorRT plan.")] = False,
    allow_standin: StandinOption = False,
) -> None:
    """Write a model repository for Triton Inference Server."""
    from imlvit_deploy.bundle.folder import find_bundle
    from imlvit_deploy.commands.triton import write_repository
    from imlvit_deploy.runtime.options import open_bundle

    plan = write_repository(open_bundle(find_bundle(bundle), allow_standin), output, name, onnx)
    serves = f"a plan that needs {plan}" if plan else "ONNX"
    say(f"Wrote {output / name}, with {serves}.\n\nNext:\n  tritonserver --model-repository {shlex.quote(str(output))}")
