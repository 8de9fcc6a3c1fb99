"""What a checkpoint records of how images reached the model in training."""

import argparse
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, get_args

from torch import Tensor

from imlvit_deploy.model.config import Feed, Size
from imlvit_deploy.model.reference.finding import Weights
from imlvit_deploy.model.reference.reading import METADATA, mappings_in

NOTES = "imlvit-deploy notes"  # A bundle's reference file can be exported again, and knows how it is fed.
AUTHORS_KEYS = {"model", "optimizer", "epoch", "scaler", "args"}
FORENSICHUB_PREFIX, FORENSICHUB_ARGUMENT = "base_model.", "if_predict_mask"
# IMDLBenCo's scripts say "if", and its data sets "is".
STRETCH_FLAGS, PAD_FLAGS = ("if_resizing", "is_resizing"), ("if_padding", "is_padding")
SIZE_KEYS = ("image_size", "img_size")


@dataclass(frozen=True)
class Record:
    feeds: frozenset[Feed] = frozenset()
    """Every feed that the file names. Two contradict each other."""
    sizes: frozenset[Size] = frozenset()
    """Every image size that it names."""
    size_beside_feed: bool = False
    """Beside a feed, a size is the model's input. Alone, it might be a crop's, or that of the pre-training."""
    longest_side: int | None = None
    standin: bool = False
    authors_layout: bool = False
    """Laid out as the authors' release is, or as their training script saves. Neither records a feed."""
    forensichub: bool = False
    """ForensicHub runs the model at another size than its tensors', and drops that size before saving."""


def read_record(content: Any, weights: Weights) -> Record:
    mappings = [mapping for _, mapping in mappings_in(content)]
    all_notes = [mapping[NOTES] for mapping in mappings if isinstance(mapping.get(NOTES), Mapping)]
    notes = all_notes[0] if all_notes else {}
    has_argument = any(FORENSICHUB_ARGUMENT in mapping for mapping in mappings)
    forensichub = has_argument or weights.prefix.endswith(FORENSICHUB_PREFIX)
    # The authors' script has none of these settings, not even switched off.
    has_flags = any(key in mapping for mapping in mappings for key in (*STRETCH_FLAGS, *PAD_FLAGS))
    return Record(
        feeds=frozenset(feed for mapping in mappings for feed in _feeds(mapping)),
        sizes=frozenset(size for mapping in mappings for size in _sizes(mapping)),
        size_beside_feed=any(_sizes(mapping) and _feeds(mapping) for mapping in mappings),
        longest_side=_whole_number(notes.get("longest_side")),
        standin=_flag(notes.get("standin")) is True,
        authors_layout=not forensichub and not has_flags and _is_authors_layout(content, weights),
        forensichub=forensichub,
    )


def _is_authors_layout(content: Any, weights: Weights) -> bool:
    if weights.prefix:
        return False
    if weights.location == "model.":
        saved = content.keys() if isinstance(content, Mapping) else None
        return saved == AUTHORS_KEYS and isinstance(content["args"], argparse.Namespace)
    return isinstance(content, Mapping) and content.keys() - {METADATA} == weights.tensors.keys()


def _feeds(settings: Mapping[Any, Any]) -> set[Feed]:
    stretched = {_flag(settings.get(key)) for key in STRETCH_FLAGS} - {None}
    padded = {_flag(settings.get(key)) for key in PAD_FLAGS} - {None}
    feeds: set[Feed] = set()
    if True in stretched:
        feeds.add("stretch")
    if True in padded or (False in stretched and not padded):
        feeds.add("pad")
    named: Any = settings.get("feed")
    if named in get_args(Feed):
        feeds.add(named)
    return feeds


def _sizes(settings: Mapping[Any, Any]) -> set[Size]:
    sizes = set()
    for value in map(settings.get, SIZE_KEYS):
        sides = value if isinstance(value, list | tuple) and len(value) == 2 else (value, value)
        height, width = map(_whole_number, sides)
        if height and width:
            sizes.add(Size(height, width))
    return sizes


def _as_text(value: Any) -> str:
    """A setting may be a number, a tensor of one number or, in safetensors' metadata, text."""
    if isinstance(value, Tensor) and value.numel() == 1:
        value = value.item()
    return str(value).lower().removesuffix(".0") if isinstance(value, int | float | str) else ""


def _flag(value: Any) -> bool | None:
    return {"true": True, "1": True, "false": False, "0": False}.get(_as_text(value))


def _whole_number(value: Any) -> int | None:
    text = _as_text(value)
    return int(text) if text.isdecimal() else None
