"""The deploy model's building blocks, all channels last.

Only parameters can take a lower precision; buffers stay in fp32. So matrix products may run in half precision, while
the residual stream, the norms and the logits never do.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from imlvit_deploy.model.config import EPS


def parameter(value: Tensor) -> nn.Parameter:
    return nn.Parameter(value.detach().float().contiguous(), requires_grad=False)


def buffer(value: Tensor) -> Any:
    return nn.Buffer(value.detach().float().contiguous())


def set_precision(model: nn.Module, type_of: Callable[[str], str]) -> None:
    """`type_of` takes a layer's name and gives the name of the type that it computes in."""
    for name, weight in model.named_parameters():
        weight.data = weight.data.to(getattr(torch, type_of(name.rpartition(".")[0])))


class Dense(nn.Module):
    def __init__(self, weight: Tensor, bias: Tensor | None) -> None:
        super().__init__()
        self.weight = parameter(weight)
        self.bias = None if bias is None else parameter(bias)
        self.centre: nn.Parameter | None = None
        """What to take from the input first. See `rotation`."""

    def forward(self, x: Tensor) -> Tensor:
        """To (rows, outputs). Such a product is an ONNX Gemm, which reads the weight as the checkpoint stores it."""
        rows = x.to(self.weight.dtype).reshape(-1, x.shape[-1])
        return F.linear(rows if self.centre is None else rows - self.centre, self.weight, self.bias)


class Norm(nn.Module):
    def __init__(self, source: nn.LayerNorm) -> None:
        super().__init__()
        self.weight = buffer(source.weight)
        self.bias = buffer(source.bias)

    def forward(self, x: Tensor) -> Tensor:
        return F.layer_norm(x.float(), self.weight.shape, self.weight, self.bias, EPS)
