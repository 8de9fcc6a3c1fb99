"""The cost of a kernel, from real build logs of graphs whose cost is known."""

import pytest
import torch
from torch.nn import functional as F

from imlvit_deploy.backends.tensorrt_build import RTX, Builder
from imlvit_deploy.bundle.folder import Bundle
from imlvit_deploy.bundle.store import Store


class Layers(torch.nn.Module):
    """A convolution and a product that each have a bias and a residual, around masked attention."""

    def __init__(self):
        super().__init__()
        self.conv, self.linear = torch.nn.Conv2d(8, 64, 3, padding=1), torch.nn.Linear(64, 32)

    def forward(self, image, residual, q, k, v, mask, rows, skip):
        return self.conv(image) + residual, F.scaled_dot_product_attention(q, k, v, mask), self.linear(rows) + skip


def test_products_convolutions_and_fused_attention_are_counted(micro_copy, tmp_path):
    pytest.importorskip("tensorrt_rtx")
    shapes = [
        (1, 8, 16, 16),
        (1, 64, 16, 16),
        (1, 2, 96, 64),
        (1, 2, 128, 64),
        (1, 2, 128, 64),
        (1, 2, 96, 128),
        (200, 64),
        (200, 32),
    ]
    inputs = tuple(torch.zeros(shape).half() for shape in shapes)
    torch.onnx.export(
        Layers().half().eval(), inputs, tmp_path / "layers.onnx", opset_version=20, external_data=False, verbose=False
    )
    _, facts = Builder(RTX, "sm89").build(tmp_path / "layers.onnx", Store(Bundle(micro_copy)))
    counted = {kernel.kind: kernel for kernel in facts.kernels if kernel.flops}
    assert {kind: kernel.flops for kind, kernel in counted.items()} == {
        "convolution": 2 * 64 * 16 * 16 * 8 * 9,
        "attention": 4 * 2 * 96 * 128 * 64,
        "product": 2 * 200 * 64 * 32,
    }
    assert counted["attention"].bytes_moved == 2 * (2 * inputs[2].numel() + 2 * inputs[3].numel() + inputs[5].numel())
