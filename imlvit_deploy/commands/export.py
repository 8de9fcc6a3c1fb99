"""The `export` command's work: a checkpoint to a bundle, and then to engines where this machine can build them."""

import logging
import shlex
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import safetensors.torch
import torch

from imlvit_deploy.bundle.folder import DEFAULT_HOME, STANDIN_NOTICE, Bundle, read_manifest
from imlvit_deploy.bundle.manifest import REFERENCE, Manifest
from imlvit_deploy.bundle.precisions import Precision
from imlvit_deploy.commands.build import Built, build_here
from imlvit_deploy.commands.predict.discover import discover
from imlvit_deploy.errors import BackendError, BundleError, ImlVitError, InputError
from imlvit_deploy.export import writer
from imlvit_deploy.model.config import Feed
from imlvit_deploy.model.reference.checkpoint import Checkpoint
from imlvit_deploy.model.reference.feeding import Choices
from imlvit_deploy.model.reference.sources import resolve

log = logging.getLogger(__name__)


class Exported(NamedTuple):
    path: Path
    manifest: Manifest
    remarks: tuple[str, ...]
    """What was assumed about the checkpoint, and which of its weights were taken."""


def export_bundle(
    source: str | None,
    output: Path | None,
    precision: Precision,
    batch: int,
    choices: Choices,
    calibration: Path | None = None,
) -> Exported:
    photos = list(map(Path, discover([calibration]).images)) if calibration else []
    if calibration and not photos:
        raise InputError(f"There are no images in {calibration} to calibrate on.")
    checkpoint = resolve(source, choices)
    feed = checkpoint.feed()
    if checkpoint.standin:
        log.info("No trained checkpoint. %s", STANDIN_NOTICE)
    if output is None:
        output = DEFAULT_HOME / f"{checkpoint.name}-{precision}"
        if other := _other_model_in(output, checkpoint):
            raise BundleError(
                f"Not replacing {output}, which holds {other}. Choose another folder with --output, "
                f"or replace it with --output {shlex.quote(str(output))}."
            )
    manifest = writer.export(checkpoint, output, precision, batch, feed, checkpoint.longest_side, photos)
    return Exported(output, manifest, checkpoint.remarks)


def describe_feeding(canvas: int, feed: Feed, longest_side: int | None) -> str:
    shrunk = f", longest side {longest_side}" if longest_side and longest_side < canvas else ""
    return f"canvas {canvas}, feed {feed}{shrunk}"


def _other_model_in(folder: Path, checkpoint: Checkpoint) -> str | None:
    """What a bundle in this folder holds, unless that is this checkpoint's model, fed the same way."""
    try:
        manifest = read_manifest(folder)
    except BundleError:
        return None  # The writer refuses a folder that holds anything but a bundle.
    if manifest.standin and checkpoint.standin:
        return None
    if manifest.target:
        return f"a package for {manifest.target}"
    same_file = manifest.source_sha256 is not None and manifest.source_sha256 == checkpoint.source_sha256
    old = describe_feeding(manifest.config.canvas, manifest.feed, manifest.longest_side)
    new = describe_feeding(checkpoint.model.config.canvas, checkpoint.feed(), checkpoint.longest_side)
    if same_file and old != new:
        return f"this checkpoint with {old}, where this export has {new}"
    try:
        Bundle(folder)
    except BundleError:
        return None if same_file else "a damaged bundle that may be another checkpoint's"
    # The tensors decide. An older bundle records no source, and one file can hold several models.
    if not _same_tensors(folder / REFERENCE, checkpoint):
        origin = f", from a {manifest.source} with SHA-256 {manifest.source_sha256}" if manifest.source else ""
        return "other weights from this checkpoint" if same_file else f"another checkpoint's bundle{origin}"
    return None if old == new else f"these weights with {old}, where this export has {new}"


def _same_tensors(reference: Path, checkpoint: Checkpoint) -> bool:
    stored, state = safetensors.torch.load_file(reference), checkpoint.model.state_dict()
    return stored.keys() == state.keys() and all(torch.equal(stored[key], state[key]) for key in state)


def build_engines(bundle: Path) -> Iterator[Built]:
    try:
        yield from build_here(Bundle(bundle))
    except (ImlVitError, OSError) as error:
        raise BackendError(
            f"The bundle {bundle} was written and passed its checks, but its TensorRT engines failed. {error} "
            f"To try them again: imlvit-deploy build --bundle {shlex.quote(str(bundle))}"
        ) from error
