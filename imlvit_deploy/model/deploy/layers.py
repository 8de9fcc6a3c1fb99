"""The deploy model's building blocks, all channels last.

One rule sets the precision: parameters take the bundle's, and buffers stay in fp32. So matrix products run in half
precision, while the residual stream, the norms and the logits do not.
"""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from imlvit_deploy.model.config import EPS

DTYPES = {"fp32": torch.float32, "fp16": torch.float16, "bf16": torch.bfloat16}


def parameter(value: Tensor) -> nn.Parameter:
    return nn.Parameter(value.detach().float().contiguous(), requires_grad=False)


def buffer(value: Tensor) -> Any:
    return nn.Buffer(value.detach().float().contiguous())


def set_precision(model: nn.Module, dtype: torch.dtype) -> None:
    for weight in model.parameters():
        weight.data = weight.data.to(dtype)


class Dense(nn.Module):
    def __init__(self, weight: Tensor, bias: Tensor | None) -> None:
        super().__init__()
        self.weight = parameter(weight)
        self.bias = None if bias is None else parameter(bias)

    def forward(self, x: Tensor) -> Tensor:
        # A two-dimensional product is an ONNX Gemm, which reads the weight as the checkpoint stores it.
        rows = x.to(self.weight.dtype).reshape(-1, x.shape[-1])
        return F.linear(rows, self.weight, self.bias).reshape(-1, *x.shape[1:-1], len(self.weight))


class Norm(nn.Module):
    def __init__(self, source: nn.LayerNorm) -> None:
        super().__init__()
        self.weight = buffer(source.weight)
        self.bias = buffer(source.bias)

    def forward(self, x: Tensor) -> Tensor:
        return F.layer_norm(x.float(), self.weight.shape, self.weight, self.bias, EPS)
