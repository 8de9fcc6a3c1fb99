"""Options that several commands share."""

from pathlib import Path
from typing import Annotated

from typer import Option

from imlvit_deploy.errors import InputError
from imlvit_deploy.model.config import Large

BundleOption = Annotated[
    Path | None, Option("--bundle", metavar="DIR", help="The bundle. May be left out when engines/ holds just one.")
]
BackendOption = Annotated[
    str, Option("--backend", help="auto, tensorrt, tensorrt-rtx, torch, onnxruntime or openvino.")
]
DeviceOption = Annotated[str, Option("--device", help="auto, cpu, cuda or cuda:N.")]
ThreadsOption = Annotated[int | None, Option("--threads", min=1, help="The most CPU threads to use.")]
LargeOption = Annotated[Large, Option("--large", help="What to do with an image larger than the canvas.")]
StandinOption = Annotated[bool, Option("--allow-standin", help="Run stand-in weights, which detect nothing.")]
JsonOption = Annotated[
    Path | None, Option("--json", metavar="FILE", dir_okay=False, help="Write the figures here too.")
]


def check_writable(path: Path | None, *inputs: Path) -> None:
    """Find out before the work, not after it, that its result would have nowhere to go."""
    import tempfile

    if path is not None:
        if any(path.resolve() == source.resolve() for source in inputs):
            raise InputError(f"Writing {path} would overwrite an input.")
        path.parent.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=path.parent).close()
