"""An exact rewrite that takes the usual value out of each norm's output and puts it into the next product's bias.

In a trained ViT most of a norm's output is the same for every token. Rounding is relative to the whole value, so it
would otherwise bury the part that differs. This about halves the error of bf16 products, and costs nothing to run.
"""

from contextlib import ExitStack

import torch
from torch import Tensor
from torch.nn import functional as F

from imlvit_deploy.model.config import GLOBAL_BLOCKS
from imlvit_deploy.model.deploy.encoder import Attention, Block
from imlvit_deploy.model.deploy.layers import Dense, Norm, buffer, parameter
from imlvit_deploy.model.deploy.model import DeployModel


@torch.no_grad()
def centre_norms(model: DeployModel, image: Tensor) -> None:
    """The usual values are the means over the tokens of this (batch, height, width, 3) image, on its black canvas."""
    blocks = [module for module in model.modules() if isinstance(module, Block)]
    pairs = [pair for block in blocks for pair in ((block.norm1, block.attn.qkv), (block.norm2, block.mlp.fc1))]
    means: dict[object, Tensor] = {}

    def note_mean(norm: object, _: object, output: Tensor) -> None:
        means[norm] = output.flatten(0, -2).mean(0)

    with ExitStack() as hooks:
        for norm, _ in pairs:
            hooks.enter_context(norm.register_forward_hook(note_mean))
        model(image)
    for norm, product in pairs:
        move_to_bias(norm, product, means[norm])
    for index in GLOBAL_BLOCKS:
        _drop_key_and_value_bias(blocks[index].attn)


def _drop_key_and_value_bias(attention: Attention) -> None:
    """They now hold the usual key and value. A global block has no padding, so it can do without both, as before."""
    assert attention.qkv.bias is not None
    q_bias, _, v_bias = attention.qkv.bias.chunk(3)
    add_to_bias(attention.proj, v_bias)
    attention.qkv.bias = parameter(F.pad(q_bias, (0, 2 * len(q_bias))))


def move_to_bias(norm: Norm, product: Dense, shift: Tensor) -> None:
    norm.bias = buffer(norm.bias - shift)
    add_to_bias(product, shift)


def add_to_bias(product: Dense, shift: Tensor) -> None:
    """Make up for this much having been taken from the product's input."""
    assert product.bias is not None
    product.bias = parameter(product.bias + product.weight.double() @ shift.double())
