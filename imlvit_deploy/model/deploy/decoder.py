"""The deploy model's pyramid and head: deconvolutions as matrix products, and the head ahead of the resize."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from imlvit_deploy.model.config import LEVELS
from imlvit_deploy.model.deploy.layers import Dense, Norm, buffer, parameter
from imlvit_deploy.model.reference import head, pyramid


def channels_first(x: Tensor) -> Tensor:
    return x.permute(0, 3, 1, 2)  # (batch, channels, height, width)


def channels_last(x: Tensor) -> Tensor:
    return x.permute(0, 2, 3, 1)  # (batch, height, width, channels)


def deconvolution(source: Any, then: Tensor | None = None) -> Dense:
    """A 2x2 deconvolution, with the 1x1 convolution after it, as a product that gives four pixels for each one."""
    weight = source.weight.double().permute(2, 3, 1, 0)  # (2, 2, outputs, inputs)
    bias = source.bias.double()
    if then is not None:
        weight, bias = then.double().flatten(1) @ weight, then.double().flatten(1) @ bias
    return Dense(weight.flatten(0, 2), bias.repeat(4))


class Branch(nn.Module):
    """One pyramid level. Upsampled pixels stay beside their token until the 3x3 convolution needs them in place."""

    def __init__(self, source: nn.Sequential) -> None:
        super().__init__()
        layers: list[Any] = list(source)
        *start, lateral, output = layers
        doublings = [layer for layer in start if isinstance(layer, nn.ConvTranspose2d)]
        self.scale = 2 ** len(doublings)
        self.pooled = any(isinstance(layer, nn.MaxPool2d) for layer in start)
        if self.scale == 4:
            self.deconvolution, self.deconvolution_norm = deconvolution(start[0]), Norm(start[1])
        self.lateral = (
            deconvolution(doublings[-1], lateral.weight) if doublings else Dense(lateral.weight.flatten(1), None)
        )
        self.lateral_norm = Norm(lateral.norm)
        self.weight = parameter(output.weight)
        self.norm = Norm(output.norm)

    def forward(self, x: Tensor) -> Tensor:
        if self.pooled:
            x = channels_last(F.max_pool2d(channels_first(x), 2))
        _, height, width, features = x.shape
        channels = len(self.weight)
        x = x.reshape(-1, features)
        if self.scale == 4:
            x = F.gelu(self.deconvolution_norm(self.deconvolution(x).reshape(-1, features // 2)))
        x = self.lateral(x)
        if self.scale == 4:
            # (batch * height, width, first row, first column, second row, second column * channels)
            x = x.reshape(-1, width, 2, 2, 2, 2 * channels)
            x = x.permute(0, 2, 4, 1, 3, 5)  # Both rows ahead of the width and both columns.
        elif self.scale == 2:
            x = x.reshape(-1, width, 2, 2 * channels)  # (batch * height, width, row, column * channels)
            x = x.transpose(1, 2)
        x = x.reshape(-1, height * self.scale, width * self.scale, channels)
        x = self.lateral_norm(x).to(self.weight.dtype)  # After the shuffle, so that TensorRT makes one kernel of both.
        x = F.conv2d(channels_first(x), self.weight, padding=1)
        return self.norm(channels_last(x))


class Pyramid(nn.Module):
    def __init__(self, source: pyramid.Pyramid) -> None:
        super().__init__()
        self.simfp_2, self.simfp_3 = Branch(source.simfp_2), Branch(source.simfp_3)
        self.simfp_4, self.simfp_5 = Branch(source.simfp_4), Branch(source.simfp_5)

    def forward(self, x: Tensor) -> list[Tensor]:
        levels = [branch(x) for branch in self.children()]
        return [*levels, levels[-1][:, ::2, ::2]]


def resize(x: Tensor, height: int, width: int) -> Tensor:
    return F.interpolate(x, size=(height, width), mode="bilinear", align_corners=False)


def add_resized(maps: list[Tensor]) -> Tensor:
    """The sum of (batch, channels, height, width) maps at the size of the first."""
    return sum((resize(other, *maps[0].shape[2:]) for other in maps[1:]), maps[0])


class AffineHead(nn.Module):
    """With running statistics the head is affine and commutes with resizing: one vector for each level."""

    def __init__(self, source: Any) -> None:
        super().__init__()
        norm, fuse, predict = source.norm, source.linear_fuse, source.linear_predict.weight.double().flatten()
        gain = predict * norm.weight / (norm.running_var.double() + norm.eps).sqrt()
        self.vectors = buffer((gain @ fuse.weight.double().flatten(1)).reshape(LEVELS, -1))
        shift = fuse.bias.double() - norm.running_mean
        self.bias = buffer(gain @ shift + predict @ norm.bias.double() + source.linear_predict.bias)

    def forward(self, levels: list[Tensor]) -> Tensor:
        maps = [(level * self.vectors[index]).sum(-1)[:, None] for index, level in enumerate(levels)]
        return add_resized(maps) + self.bias


class NormedHead(nn.Module):
    """A LayerNorm is not affine, so only the fusing convolution moves ahead of the resize."""

    def __init__(self, source: Any) -> None:
        super().__init__()
        weights = source.linear_fuse.weight.flatten(1).chunk(LEVELS, dim=1)
        self.linear_fuse = nn.ModuleList(Dense(weight, None) for weight in weights)
        self.fuse_bias = buffer(source.linear_fuse.bias)
        self.norm = Norm(source.norm)
        self.vector = buffer(source.linear_predict.weight.flatten())
        self.bias = buffer(source.linear_predict.bias)

    def forward(self, levels: list[Tensor]) -> Tensor:
        maps = [
            channels_first(fuse(level).float().reshape(-1, *level.shape[1:]))
            for fuse, level in zip(self.linear_fuse, levels, strict=True)
        ]
        fused = self.norm(channels_last(add_resized(maps)) + self.fuse_bias)
        return (fused * self.vector).sum(-1)[:, None] + self.bias


def rewrite_head(source: head.Head) -> nn.Module:
    return NormedHead(source) if isinstance(source.norm, torch.nn.LayerNorm) else AffineHead(source)
