"""Reading what TensorRT's verbose build log says of an engine: one line for each kernel, with every tensor's shape."""

import math
import re
from itertools import permutations
from typing import NamedTuple

from msgspec import Struct

KERNEL = re.compile(
    r"Name: (?P<name>.*?), LayerType: (?P<kind>\w+), Inputs: (?P<read>.*), Outputs: (?P<written>.*?), "
    r"TacticName: (?P<tactic>[^,]*)"
)
TENSOR = re.compile(r"Dimensions: \[([\d,]*)\], Strides: \[([\d,]*)\].*?Datatype: (\w+)")
NOT_KERNELS = ("signal", "wait", "shape_call", "NoOp")  # Such as the events between its streams.
TYPE_BYTES = {"Float": 4, "Half": 2, "BFloat16": 2, "Int8": 1, "UInt8": 1, "Bool": 1, "Int32": 4, "Int64": 8}


class KernelCost(NamedTuple):
    kind: str
    bytes_moved: int
    """Each input, constant and output once."""
    flops: int
    """Of matrix products and convolutions. The rest is bound by memory."""
    int8: bool = False


class EngineFacts(Struct):
    sha256: str
    fused_attention: int | None = None
    """All but the hash come from the log, which goes elsewhere if the host program gave TensorRT a logger first."""
    activation_bytes: int | None = None
    kernels: list[KernelCost] = []


class Tensor(NamedTuple):
    shape: tuple[int, ...]
    dtype: str
    nbytes: int


def read_build_log(lines: list[str], sha256: str) -> EngineFacts:
    text = "\n".join(lines)
    activations = re.findall(r"Total Activation Memory: (\d+)", text)
    fused = len(re.findall(r"TacticName: \S*mha", text)) if "TacticName" in text else None
    costs = [_cost(kernel) for kernel in KERNEL.finditer(text) if kernel["kind"] not in NOT_KERNELS]
    # Plain TensorRT describes its tensors in other words, and a part of a count would mislead.
    kernels = costs if all(cost.bytes_moved for cost in costs) else []
    return EngineFacts(sha256, fused, int(activations[-1]) if activations else None, kernels)


def _tensors(text: str) -> list[Tensor]:
    tensors = []
    for dimensions, strides, dtype in TENSOR.findall(text):
        shape, steps = (tuple(map(int, filter(None, numbers.split(",")))) for numbers in (dimensions, strides))
        stored = math.prod(length for length, step in zip(shape, steps, strict=False) if step)  # 0 is a broadcast.
        tensors.append(Tensor(shape, dtype, stored * TYPE_BYTES.get(dtype, 4)))
    return tensors


def _cost(kernel: re.Match[str]) -> KernelCost:
    read, written = _tensors(kernel["read"]), _tensors(kernel["written"])
    moved = sum(tensor.nbytes for tensor in read + written)
    if not read or not written or len(written[0].shape) < 2:
        return KernelCost("other", moved, 0)
    output = written[0].shape
    if "mha" in kernel["tactic"]:
        return KernelCost("attention", moved, _attention_flops(read, output))
    if kernel["kind"] == "correlation" or "Corr" in kernel["name"]:
        # (outputs, inputs, rows, columns), among a residual and a bias that have four axes too.
        weight = next(
            (tensor.shape for tensor in read[1:] if len(tensor.shape) == 4 and tensor.shape[0] == output[1]), (0, 0)
        )
        return KernelCost("convolution", moved, 2 * math.prod(output) * math.prod(weight[1:]))
    if kernel["kind"] in ("gemm", "runtime_fusion"):
        depth, dtype = _product_depth(read, output)
        return KernelCost("product", moved, 2 * math.prod(output) * depth, dtype == "Int8")
    return KernelCost("other", moved, 0)


def _product_depth(read: list[Tensor], output: tuple[int, ...]) -> tuple[int, str]:
    """The length of the axis that is summed, found among a residual, a bias and scales by the shapes that chain."""
    matrices = [tensor for tensor in read if len(tensor.shape) > 1]
    return max(
        (
            (left.shape[-1], left.dtype)
            for left, right in permutations(matrices, 2)
            if (left.shape[-2], left.shape[-1], right.shape[-1]) == (output[-2], right.shape[-2], output[-1])
            and left.dtype == right.dtype
        ),
        default=(0, ""),
    )


def _attention_flops(read: list[Tensor], output: tuple[int, ...]) -> int:
    """Two products. TensorRT fuses them only where queries, keys and values have one size, which is the output's."""
    features = output[-1]
    keys = max(math.prod(tensor.shape[-2:]) // features for tensor in read if tensor.shape[-1] == features)
    return 4 * math.prod(output) * keys
