"""A checkpoint as export needs it: the model, how it is fed, and where it came from."""

import os
from dataclasses import dataclass, replace
from pathlib import Path

import safetensors.torch

from imlvit_deploy.errors import InputError
from imlvit_deploy.model.config import Feed
from imlvit_deploy.model.reference.feeding import Choices, Feeding
from imlvit_deploy.model.reference.finding import find_weights
from imlvit_deploy.model.reference.model import ImlVit
from imlvit_deploy.model.reference.reading import read_content
from imlvit_deploy.model.reference.state import model_from, with_canvas
from imlvit_deploy.model.reference.training import NOTES, Record, read_record
from imlvit_deploy.system.files import sha256

__all__ = ["NOTES", "Checkpoint", "Choices", "checkpoint_from", "load_checkpoint", "load_reference_bytes", "model_from"]

NO_CHOICES = Choices()


@dataclass(frozen=True)
class Checkpoint:
    model: ImlVit
    name: str
    stretched_to: int | None = None
    """The side that images are stretched to, which is the canvas. None where they are padded."""
    standin: bool = False
    source: str | None = None
    """The file's name, without its folder."""
    source_sha256: str | None = None
    longest_side: int | None = None
    """What a photo's longer side is shrunk to before it is padded, if that is less than the canvas."""
    remarks: tuple[str, ...] = ()
    """What the user should be told: what was assumed, and which weights were taken."""
    questions: tuple[str, ...] = ()
    """What the user must still say before the model can be fed."""
    bicubic: bool = False
    """Whether stretching uses that filter."""

    def feed(self) -> Feed:
        if self.questions:
            problem = f"Can't tell how {self.source} was fed in training, and a wrong guess would give wrong masks."
            raise InputError(" ".join([problem, *self.questions]))
        if not self.stretched_to:
            return "pad"
        return "stretch-bicubic" if self.bicubic else "stretch"


def load_checkpoint(path: Path, choices: Choices = NO_CHOICES) -> Checkpoint:
    try:
        before = _file_state(path)
        content, source_sha256 = read_content(path), sha256(path)
        try:
            weights, remarks = find_weights(content, choices.weights)
            model = model_from(weights.tensors)
        except InputError as error:
            raise InputError(f"{path} {error}") from None
        record = read_record(content, weights)
        if _file_state(path) != before:
            raise InputError(f"{path} changed while it was being read. Is a training run still writing it?")
    except OSError as error:
        raise InputError(f"Can't read the checkpoint {path}: {error.strerror}.") from None
    source = Path(os.fsencode(path.name).decode(errors="replace"))  # A manifest holds only valid text.
    checkpoint = checkpoint_from(model, source.stem, record, choices)
    return replace(checkpoint, source=source.name, source_sha256=source_sha256, remarks=(*remarks, *checkpoint.remarks))


def checkpoint_from(model: ImlVit, name: str, record: Record, choices: Choices) -> Checkpoint:
    feeding = Feeding(record, choices, model.config.canvas)
    return Checkpoint(
        with_canvas(model, feeding.canvas),
        name,
        stretched_to=None if feeding.feed in ("pad", None) else feeding.canvas,
        bicubic=feeding.feed == "stretch-bicubic",
        standin=record.standin,
        longest_side=feeding.longest_side,
        remarks=tuple(feeding.remarks),
        questions=tuple(feeding.questions),
    )


def load_reference_bytes(content: bytes) -> ImlVit:
    """The model in a bundle's reference.safetensors, from bytes that the caller has read and checked."""
    try:
        return model_from(safetensors.torch.load(content))
    except safetensors.SafetensorError as error:
        raise InputError(f"The reference weights are truncated or damaged ({error}).") from None
    except InputError as error:
        raise InputError(f"The reference {error}") from None


def _file_state(path: Path) -> tuple[int, int, int]:
    status = path.stat()
    return status.st_ino, status.st_size, status.st_mtime_ns
