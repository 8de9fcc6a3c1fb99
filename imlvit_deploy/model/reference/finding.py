"""Finding the model's tensors in a checkpoint, under whichever key and prefix its training loop chose."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from imlvit_deploy.errors import InputError
from imlvit_deploy.model.reference.reading import mappings_in
from imlvit_deploy.model.reference.state import first_few

ENCODER, HEAD = "encoder_net.", "predict_head."
TOP_LEVEL = "top-level"
USUAL_KEYS = ("model", "state_dict")
AVERAGED = re.compile(r"(?<![a-z])(ema|swa|avg|averag|shadow)", re.IGNORECASE)
INNER_WRAPPER = re.compile(r"(?<=\.)(_orig_mod|module)\.")  # torch.compile or DDP around one part of the model.


@dataclass(frozen=True)
class Weights:
    """One copy of the model in a checkpoint."""

    location: str
    """The keys that lead to its state dict, each with a dot after it."""
    prefix: str
    tensors: dict[str, Tensor]
    """Under the authors' names."""
    outside: list[str]
    """The other tensors of that state dict, such as a loss's, bar counters and other copies of the model."""

    @property
    def name(self) -> str:
        return (self.location + self.prefix).rstrip(".") or TOP_LEVEL


def find_weights(content: Any, name: str | None = None) -> tuple[Weights, list[str]]:
    """The copy of the model with this name, or the obvious one, and what the user should be told of the choice."""
    copies = [copy for location, mapping in mappings_in(content) for copy in _copies_in(location, mapping)]
    if not copies:
        raise InputError(_what_it_holds(content))
    copies = [copy for copy in copies if any(key.startswith(HEAD) for key in copy.tensors)] or copies
    taken = _obvious(copies) if name is None else _named(copies, name)
    remarks = []
    if others := [copy for copy in copies if copy is not taken]:
        remarks.append(f"Took the weights in {_listed([taken])}, not {_listed(others)}. --weights NAME takes others.")
    if taken.outside:
        remarks.append(f"Passed over tensors outside the model: {first_few(taken.outside)}.")
    return taken, remarks


def _copies_in(location: str, mapping: Mapping[Any, Any]) -> list[Weights]:
    state = {str(key): value for key, value in mapping.items() if isinstance(value, Tensor)}
    state = {key: value for key, value in state.items() if not _is_counter(key, value)}
    prefixes = list(dict.fromkeys(key.partition(ENCODER)[0] for key in state if ENCODER in key))
    if not prefixes:
        return []
    grouped: dict[str, dict[str, Tensor]] = {prefix: {} for prefix in prefixes}
    outside = []
    for key, value in state.items():
        owners = [prefix for prefix in prefixes if key.startswith(prefix)]
        if owners:
            prefix = max(owners, key=len)
            grouped[prefix][INNER_WRAPPER.sub("", key.removeprefix(prefix))] = value
        else:
            outside.append(key)
    return [Weights(location, prefix, tensors, outside) for prefix, tensors in grouped.items()]


def _is_counter(key: str, value: Tensor) -> bool:
    if key.endswith("num_batches_tracked"):  # It stays, as a sign of the head's kind of norm.
        return False
    from_thop = key.endswith(("total_ops", "total_params"))
    return from_thop or (value.numel() == 1 and not value.is_floating_point())


def _obvious(copies: list[Weights]) -> Weights:
    plain = [copy for copy in copies if not AVERAGED.search(copy.name)] or copies
    usual = [copy for copy in plain if copy.location.rstrip(".") in USUAL_KEYS] or plain
    first, *others = usual
    if not all(_equal(first.tensors, other.tensors) for other in others):
        raise InputError(f"holds several models: {_listed(copies)}. Choose one with --weights NAME.")
    return first


def _named(copies: list[Weights], name: str) -> Weights:
    for copy in copies:
        if copy.name == name:
            return copy
    raise InputError(f"has no weights named {name!r}. It has {_listed(copies)}.")


def _equal(first: dict[str, Tensor], second: dict[str, Tensor]) -> bool:
    return first.keys() == second.keys() and all(torch.equal(first[key], second[key]) for key in first)


def _listed(copies: list[Weights]) -> str:
    return ", ".join(repr(copy.name) + (" (averaged)" if AVERAGED.search(copy.name) else "") for copy in copies)


def _what_it_holds(content: Any) -> str:
    mappings = [mapping for _, mapping in mappings_in(content)]
    if not mappings:
        return f"holds a {type(content).__name__}, not a state dict."
    names = [str(key) for mapping in mappings for key, value in mapping.items() if isinstance(value, Tensor)]
    return f"is not an IML-ViT checkpoint: it has no encoder_net tensors (found {first_few(names) or 'no tensors'})."
