"""Tracing the deploy model into templates, from which every graph of a bundle is written.

A template covers the front, the middle or the back of the model. It is in fp16, takes its weights as inputs, and has
placeholder nodes in its attention layers. Tracing is the slow part of an export; setting a template's precision,
batch size and attention form takes next to no time.
"""

import copy
import logging
import warnings
from ast import literal_eval
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import onnx_ir as ir
import onnxscript.optimizer
import torch
from onnx_ir.passes.common import LiftConstantsToInitializersPass
from torch import Tensor, nn

from imlvit_deploy.bundle.manifest import INPUT, LOGITS, OUTPUT
from imlvit_deploy.model.config import Size
from imlvit_deploy.model.deploy.attention import Core, Grid, StaticWindows
from imlvit_deploy.model.deploy.model import DeployModel

OPSET = 20
TRACED_BATCH = 2  # With one image, the optimiser would remove what only a batch needs.
PLACEHOLDERS = "imlvit"
ENTER, WINDOWS, LEAVE = "EnterAttention", "AttendWindows", "LeaveAttention"
"""ENTER and LEAVE pass their input on, and mark what our kernel replaces. WINDOWS, between them, is given a form."""


class Template(NamedTuple):
    name: str
    graph: ir.Graph
    any_size: bool


_templates: dict[Any, Template] = {}


def templates(model: DeployModel, size: Size) -> list[Template]:
    """The three parts for one size. They depend on the model's layers and not on its weights."""
    config = model.encoder_net.config
    image = torch.zeros(TRACED_BATCH, *size, 3, dtype=torch.uint8)
    tokens = torch.empty(TRACED_BATCH * config.grid**2, config.width)
    qkv = torch.empty(len(tokens), 3 * config.width, dtype=torch.float16)
    parts: list[tuple[str, Callable[..., Any], dict[str, Tensor], list[str]]] = [
        (f"front-{size}", DeployModel.front, {INPUT: image}, ["tokens"]),
        ("middle", DeployModel.middle, {"tokens": tokens}, ["residual", "qkv"]),
        (
            f"back-{size}",
            partial(DeployModel.back, size=size),
            {"residual": tokens, "qkv": qkv},
            [OUTPUT, LOGITS],
        ),
    ]
    layers = (config, *model.state_dict())
    for name, method, inputs, outputs in parts:
        if (layers, name) not in _templates:
            _templates[layers, name] = Template(name, _trace(model, method, inputs, outputs), name == "middle")
    return [_templates[layers, name] for name, *_ in parts]


def _placeholder(name: str, *inputs: Tensor, **attributes: Any) -> Tensor:
    like = inputs[0]
    return torch.onnx.ops.symbolic(
        f"{PLACEHOLDERS}::{name}", inputs, attributes, dtype=like.dtype, shape=like.shape, version=1
    )


def _attend(qkv: Tensor, core: Core, keys: Grid, queries: Grid) -> Tensor:
    qkv = _placeholder(ENTER, qkv, keys=list(keys), queries=list(queries))
    windows = StaticWindows(lambda *inputs: _placeholder(WINDOWS, *inputs))
    return _placeholder(LEAVE, windows(qkv, core, keys, queries))


def _hollow(model: DeployModel, method: Callable[..., Any]) -> nn.Module:
    """A copy whose `forward` is this method. Empty tensors stand in for the weights: their pages are never touched."""
    memo: dict[int, Tensor] = {id(tensor): torch.empty_like(tensor) for tensor in model.buffers()}
    for weight in model.parameters():
        memo[id(weight)] = nn.Parameter(torch.empty_like(weight, dtype=torch.float16), requires_grad=False)
    hollow = copy.deepcopy(model, memo)
    hollow.attend = _attend
    hollow.__class__ = type("Part", (DeployModel,), {"forward": lambda self, *inputs: method(self, *inputs)})
    return hollow


def _trace(model: DeployModel, method: Callable[..., Any], inputs: dict[str, Tensor], outputs: list[str]) -> ir.Graph:
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)  # It warns that torchvision is not installed.
    with warnings.catch_warnings(action="ignore", category=FutureWarning):
        program = torch.onnx.export(
            _hollow(model, method),
            tuple(inputs.values()),
            input_names=list(inputs),
            output_names=outputs,
            opset_version=OPSET,
            dynamo=True,
            optimize=False,
            verbose=False,
        )
    assert program is not None
    graph = program.model.graph
    weights = model.state_dict()
    for name in [name for name in graph.initializers if name in weights]:
        weight = graph.initializers.pop(name)
        weight.const_value = None
        if weight.uses():
            graph.inputs.append(weight)
    onnxscript.optimizer.fold_constants(program.model, input_size_limit=64, output_size_limit=64)
    onnxscript.optimizer.remove_unused_nodes(program.model)
    LiftConstantsToInitializersPass(lift_all_constants=True, size_limit=0)(program.model)
    _name_after_layers(graph)
    return graph


def _name_after_layers(graph: ir.Graph) -> None:
    """Give each node the name of its innermost layer. One that the optimiser made belongs with the one before it."""
    layer = "model"
    for node in graph:
        if scopes := literal_eval(node.metadata_props.get("pkg.torch.onnx.name_scopes", "[]")):
            layer = (scopes[-2] if len(scopes) > 1 else "") or "model"
        node.name = layer
