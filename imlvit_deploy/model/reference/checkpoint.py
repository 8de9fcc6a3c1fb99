"""Reading the checkpoints that users have, without running code from them."""

import argparse
import json
import pathlib
import pickle
import re
import zipfile
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.torch
import torch
from torch import Tensor

from imlvit_deploy.errors import InputError
from imlvit_deploy.model.config import GLOBAL_BLOCKS, HEADS, PATCH, Feed, ModelConfig
from imlvit_deploy.model.reference.model import ImlVit

WRAPPERS = re.compile(r"^(?:(?:module|_orig_mod|base_model|model)\.)+|(?<=\.)_orig_mod\.")
NOTES = "imlvit-deploy notes"  # A bundle's reference file can be exported again, and knows how it is fed.
MAX_CANVAS = 1536  # The reference stores the scores: 4 GB a block here, growing with the fourth power.

# Plain data that training scripts save beside the weights. Building any of it runs nothing from the file.
PLAIN_DATA: list[Any] = [
    argparse.Namespace,
    (pathlib.PurePosixPath, "pathlib.PosixPath"),
    (pathlib.PurePosixPath, "pathlib._local.PosixPath"),
    (pathlib.PureWindowsPath, "pathlib.WindowsPath"),
    (pathlib.PureWindowsPath, "pathlib._local.WindowsPath"),
    np.dtype,
    *(type(np.dtype(name)) for name in ("float32", "float64", "int32", "int64", "bool")),
    *((np.float64().__reduce__()[0], f"numpy.{core}.multiarray.scalar") for core in ("core", "_core")),
]


@dataclass(frozen=True)
class Checkpoint:
    model: ImlVit
    name: str
    stretched_to: int | None = None
    """The side that images were stretched to in training, where the file records that they were."""
    standin: bool = False
    source: str | None = None
    """The file's name, without its folder."""
    source_sha256: str | None = None

    def feed(self) -> Feed:
        canvas = self.model.config.canvas
        if self.stretched_to not in (None, canvas):
            raise InputError(
                f"{self.name} records training on images stretched to {self.stretched_to} pixels, but its tensors "
                f"are for a canvas of {canvas}. Choose with --feed stretch or --feed pad."
            )
        return "stretch" if self.stretched_to else "pad"


def load_checkpoint(path: Path) -> Checkpoint:
    content = _read(path)
    if not isinstance(content, Mapping):
        raise InputError(f"{path} holds a {type(content).__name__}, not a state dict.")
    state = next((content[key] for key in ("model", "state_dict") if isinstance(content.get(key), Mapping)), content)
    try:
        model = model_from({WRAPPERS.sub("", str(key)): value for key, value in state.items()})
    except InputError as error:
        raise InputError(f"{path} {error}") from None
    notes = content.get(NOTES, {})
    args = {"if_resizing": notes["feed"] == "stretch"} if "feed" in notes else content.get("args")
    return Checkpoint(model, path.stem, _stretched_to(args, model.config.canvas), notes.get("standin") == "true")


def load_reference_bytes(content: bytes) -> ImlVit:
    """The model in a bundle's reference.safetensors, from bytes that the caller has read and checked."""
    try:
        return model_from(safetensors.torch.load(content))
    except safetensors.SafetensorError as error:
        raise InputError(f"The reference weights are truncated or damaged ({error}).") from None
    except InputError as error:
        raise InputError(f"The reference {error}") from None


def model_from(state: Mapping[str, Any]) -> ImlVit:
    """The model that these tensors describe, in fp32 and in eval mode."""
    tensors = {key: value for key, value in state.items() if isinstance(value, Tensor)}
    with torch.device("meta"):
        model = ImlVit(_configuration(tensors))
    expected = model.state_dict()
    tensors |= {key: torch.tensor(0) for key in expected if key.endswith("num_batches_tracked")}
    _refuse("lacks tensors", expected.keys() - tensors.keys())
    _refuse("has tensors that IML-ViT does not", tensors.keys() - expected.keys())
    _refuse(
        "has tensors of the wrong shape",
        (
            f"{key} is {list(value.shape)}, not {list(expected[key].shape)}"
            for key, value in tensors.items()
            if value.shape != expected[key].shape
        ),
    )
    _refuse(
        "has tensors that are not floating point",
        (key for key, value in tensors.items() if value.is_floating_point() != expected[key].is_floating_point()),
    )
    # The copy frees the model from the file, which is mapped.
    tensors = {
        key: value.detach().to(expected[key].dtype, memory_format=torch.contiguous_format, copy=True)
        for key, value in tensors.items()
    }
    _refuse("has NaN or infinite values", (key for key, value in tensors.items() if not value.abs().max().isfinite()))
    model.load_state_dict(tensors, assign=True)
    return model.eval().requires_grad_(False)


def _read(path: Path) -> Any:
    try:
        with path.open("rb") as file:
            start = file.read(64)
    except OSError as error:
        raise InputError(f"Can't read the checkpoint {path}: {error.strerror}.") from None
    if not start:
        raise InputError(f"{path} is empty.")
    try:
        if start[8:9] == b"{":
            with safetensors.safe_open(path, "pt") as stored:
                return {
                    "model": safetensors.torch.load_file(path),
                    NOTES: json.loads((stored.metadata() or {}).get(NOTES, "{}")),
                }
        if start.startswith((b"PK", b"\x80")):
            with path.open("rb") as file, torch.serialization.safe_globals(PLAIN_DATA):
                # torch takes a name that ends in .safetensors at its word, and maps only named zip files.
                mapped = path.suffix != ".safetensors" and zipfile.is_zipfile(path)
                return torch.load(path if mapped else file, map_location="cpu", weights_only=True, mmap=mapped)
    except Exception as error:  # A damaged file can fail anywhere in a parser.
        if isinstance(error, pickle.UnpicklingError) and (found := re.search(r"GLOBAL (\S+)", str(error))):
            raise InputError(
                f"{path} holds a pickled {found[1]}, and loading that could run code. Where you trust the file, "
                "save its weights alone: torch.save(model.state_dict(), path)."
            ) from None
        raise InputError(
            f"{path} is truncated or damaged ({str(error).partition('. ')[0] or 'it ends early'})."
        ) from None
    raise InputError(f"{path} is not a PyTorch or safetensors checkpoint: it starts with {start[:24]!r}.")


def _configuration(tensors: Mapping[str, Tensor]) -> ModelConfig:
    if not any(key.startswith("encoder_net.") for key in tensors):
        raise InputError(f"is not an IML-ViT checkpoint: it has no encoder_net tensors (found {_some(tensors)}).")
    keys = (
        f"encoder_net.blocks.{GLOBAL_BLOCKS[0]}.attn.rel_pos_h",
        "encoder_net.patch_embed.proj.weight",
        "predict_head.linear_fuse.weight",
    )
    _refuse("lacks tensors", (key for key in keys if key not in tensors or tensors[key].ndim == 0))
    offsets, width, channels = (tensors[key].shape[0] for key in keys)
    canvas = (offsets + 1) // 2 * PATCH
    if width % HEADS or not width * channels or not 4 * PATCH <= canvas <= MAX_CANVAS:
        raise InputError(
            f"has canvas {canvas} and width {width}. The canvas must be from {4 * PATCH} to {MAX_CANVAS} pixels "
            f"and the width a multiple of {HEADS}."
        )
    # In eval mode an InstanceNorm with running statistics is a BatchNorm: same keys, same arithmetic.
    statistics = any(key.startswith(("predict_head.norm.running", "predict_head.norm.num_")) for key in tensors)
    return ModelConfig(canvas, width, channels, "BN" if statistics else "LN")


def _stretched_to(args: Any, canvas: int, depth: int = 4) -> int | None:
    fields = vars(args) if isinstance(args, argparse.Namespace) else args
    if not isinstance(fields, Mapping) or not depth:
        return None
    if "if_resizing" in fields:
        return (fields.get("image_size") or canvas) if fields["if_resizing"] else None
    return next(filter(None, (_stretched_to(value, canvas, depth - 1) for value in fields.values())), None)


def _refuse(problem: str, items: Iterable[str]) -> None:
    if found := sorted(items):
        raise InputError(f"{problem}: {_some(found)}.")


def _some(items: Iterable[str]) -> str:
    names = list(items)
    return ("; ".join(names[:3]) or "no tensors") + (f" and {len(names) - 3} more" if len(names) > 3 else "")
