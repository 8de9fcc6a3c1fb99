"""Exact rewrites that suit the blocks' products to int8 with static scales.

A trained ViT has a few channels that are far larger than the rest, and one scale for a whole tensor then leaves the
others almost no levels. A rotation spreads each channel over all of them, and taking out the mean narrows the range
further. All but one subtraction and one last product fold into the weights. QuaRot describes the idea.
"""

import copy
from typing import cast

import torch
from torch import Tensor

from imlvit_deploy.model.config import HEADS
from imlvit_deploy.model.deploy.centring import add_to_bias, move_to_bias
from imlvit_deploy.model.deploy.encoder import Block
from imlvit_deploy.model.deploy.layers import Dense, Norm, buffer, parameter
from imlvit_deploy.model.deploy.model import DeployModel

INT8_PRODUCTS = ("attn.qkv", "attn.proj", "mlp.fc1")
"""Of each block. The input of `fc2` has heavy tails, so it stays in 16 bits."""


def rotated(model: DeployModel) -> DeployModel:
    """A copy whose residual stream is turned by one orthogonal matrix, and turned back before the pyramid."""
    model = copy.deepcopy(model)
    encoder = model.encoder_net
    turn = _rotation_that_keeps_the_mean(encoder.config.width)
    _turn_output(encoder.patch_embed.proj, turn)
    encoder.patch_embed.positions = parameter(encoder.patch_embed.positions.double() @ turn)
    encoder.black_tokens = buffer(encoder.black_tokens.double() @ turn)
    for block in cast(list[Block], encoder.blocks):
        _fold_norm(block.norm1, block.attn.qkv, turn)
        _turn_output(block.attn.proj, turn)
        _fold_norm(block.norm2, block.mlp.fc1, turn)
        _turn_output(block.mlp.fc2, turn)
    encoder.turn_back = Dense(turn, None)
    return model


def centre(block: Block, inputs: dict[str, Tensor]) -> dict[str, Tensor]:
    """Given a sample of (rows, channels) for each product of a rotated block, make those inputs as narrow as can be.

    Returns the samples as the products now see them.
    """
    centred = {}
    for name, norm in (("attn.qkv", block.norm1), ("mlp.fc1", block.norm2)):
        mean = inputs[name].mean(0)
        move_to_bias(norm, cast(Dense, block.get_submodule(name)), mean)
        centred[name] = inputs[name] - mean
    mixed = inputs["attn.proj"] @ _balance_values(block, inputs["attn.proj"]).float()
    block.attn.proj.centre = parameter(mixed.mean(0))
    add_to_bias(block.attn.proj, mixed.mean(0))
    return centred | {"attn.proj": mixed - mixed.mean(0)}


def _random_rotation(size: int) -> Tensor:
    return torch.linalg.qr(torch.randn(size, size, dtype=torch.float64, generator=torch.Generator().manual_seed(0))).Q


def _rotation_that_keeps_the_mean(size: int) -> Tensor:
    """It maps the vector of ones to itself, so that a LayerNorm without gain and bias commutes with it."""
    identity = torch.eye(size, dtype=torch.float64)
    normal = identity[0] - size**-0.5
    mirror = identity - 2 * normal.outer(normal) / normal.dot(normal)  # It swaps that vector with the first axis.
    return mirror @ torch.block_diag(identity[:1, :1], _random_rotation(size - 1)) @ mirror


def _turn_output(product: Dense, turn: Tensor) -> None:
    product.weight = parameter(turn.T @ product.weight.double())
    if product.bias is not None:
        product.bias = parameter(product.bias.double() @ turn)


def _fold_norm(norm: Norm, product: Dense, turn: Tensor) -> None:
    add_to_bias(product, norm.bias)
    product.weight = parameter((product.weight.double() * norm.weight) @ turn)
    norm.weight, norm.bias = buffer(torch.ones_like(norm.weight)), buffer(torch.zeros_like(norm.bias))


def _balance_values(block: Block, mixed: Tensor) -> Tensor:
    """Scale the channels of attention's output and turn them head by head, through the values. Returns that matrix."""
    qkv, proj = block.attn.qkv, block.attn.proj
    assert qkv.bias is not None
    width = mixed.shape[1]
    # Halfway between evening out the input's channels and evening out the weight's columns.
    spread = (mixed.std(0).double() + 1e-6) / (proj.weight.double().norm(dim=0) + 1e-6)
    scale = (spread / spread.median()).sqrt().clamp(1 / 16, 16)
    turn = torch.block_diag(*[_random_rotation(width // HEADS)] * HEADS)
    change = turn / scale[:, None]
    values = slice(2 * width, None)
    qkv.weight[values] = (change.T @ qkv.weight[values].double()).float()
    qkv.bias[values] = (qkv.bias[values].double() @ change).float()
    proj.weight = parameter((proj.weight.double() * scale) @ turn)
    return change
