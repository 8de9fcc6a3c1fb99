"""Tracing the deploy model once for each image size, into a template that every graph of that size is made from.

A template is in fp16, takes its weights as inputs, and has one placeholder node for each attention. Tracing is the
slow part of an export; setting a template's precision, batch size and attention form takes no time.
"""

import copy
import logging
import warnings
from ast import literal_eval

import onnx
import onnx_ir as ir
import onnxscript.optimizer
import torch
from onnx_ir.passes.common import LiftConstantsToInitializersPass
from torch import Tensor, nn

from imlvit_deploy.bundle.manifest import INPUT, OUTPUT
from imlvit_deploy.model.config import ModelConfig, Size
from imlvit_deploy.model.deploy.attention import StaticWindows
from imlvit_deploy.model.deploy.model import DeployModel

OPSET = 20
PLACEHOLDER = "imlvit"
_templates: dict[tuple[ModelConfig, Size], onnx.ModelProto] = {}


def _placeholder(q: Tensor, k: Tensor, v: Tensor, rows: Tensor, columns: Tensor) -> Tensor:
    inputs = (q, k, v, rows, columns)
    return torch.onnx.ops.symbolic(f"{PLACEHOLDER}::Attention", inputs, dtype=q.dtype, shape=q.shape, version=1)


def trace(model: DeployModel, size: Size) -> onnx.ModelProto:
    """The template, which depends on the model's configuration and not on its weights."""
    key = (model.encoder_net.config, size)
    if key not in _templates:
        _templates[key] = _trace(model, size)
    return _templates[key]


def _trace(model: DeployModel, size: Size) -> onnx.ModelProto:
    # Empty tensors stand in for the weights: their pages are never touched.
    tensors: list[Tensor] = [*model.buffers()]
    memo = {id(tensor): torch.empty_like(tensor) for tensor in tensors}
    memo |= {
        id(weight): nn.Parameter(torch.empty_like(weight, dtype=torch.float16), False) for weight in model.parameters()
    }
    hollow = copy.deepcopy(model, memo)
    hollow.attend = StaticWindows(_placeholder)
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)  # It warns that torchvision is not installed.
    with warnings.catch_warnings(action="ignore", category=FutureWarning):
        program = torch.onnx.export(
            hollow,
            (torch.zeros(1, *size, 3, dtype=torch.uint8),),
            input_names=[INPUT],
            output_names=[OUTPUT],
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
    _name_after_layers(graph)
    onnxscript.optimizer.fold_constants(program.model, input_size_limit=64, output_size_limit=64)
    onnxscript.optimizer.remove_unused_nodes(program.model)
    LiftConstantsToInitializersPass(lift_all_constants=True, size_limit=0)(program.model)
    return ir.to_proto(program.model)


def _name_after_layers(graph: ir.Graph) -> None:
    """Name each node after its layer, and drop the exporter's notes, which hold this machine's paths."""
    for index, node in enumerate(graph):
        scopes = literal_eval(node.metadata_props.get("pkg.torch.onnx.name_scopes", "[]"))
        node.name = f"{(scopes[-2] if len(scopes) > 1 else '') or 'model'}/{node.op_type}_{index}"
        node.metadata_props.clear()
    graph.metadata_props.clear()
    for value in ir.convenience.create_value_mapping(graph).values():
        value.metadata_props.clear()
