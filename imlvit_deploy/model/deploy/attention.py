"""The deploy model's attention, and the seam behind which each runtime gets its own form of it."""

from collections.abc import Callable
from typing import Protocol

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from imlvit_deploy.model.config import HEADS
from imlvit_deploy.model.deploy.layers import parameter

Core = Callable[[Tensor, Tensor, Tensor, Tensor, Tensor], Tensor]
"""Attention over whole windows: (q, k, v, row terms, column terms), each (windows, heads, tokens, features)."""


class Positions(nn.Module):
    """The relative-position tables of a window, or of the whole grid, with `side` tokens along each edge."""

    def __init__(self, rel_pos_h: Tensor, rel_pos_w: Tensor) -> None:
        super().__init__()
        self.side = (len(rel_pos_h) + 1) // 2
        place = torch.arange(self.side)
        offset = place[:, None] - place[None, :] + self.side - 1
        self.rows = parameter(rel_pos_h[offset].transpose(1, 2))  # (query row, features, key row)
        self.columns = parameter(rel_pos_w[offset].transpose(1, 2))
        # Both tables by offset, each padded to 2 * side rows, for a kernel that does its own indexing.
        self.offsets = parameter(torch.cat([F.pad(table, (0, 0, 0, 1)) for table in (rel_pos_h, rel_pos_w)]))


class Attend(Protocol):
    def __call__(self, q: Tensor, k: Tensor, v: Tensor, positions: Positions) -> Tensor:
        """Attend within squares of `positions.side` tokens. Each tensor is (batch, height, width, channels).

        Keys and values are zero beyond their grid. Where there is one square, the queries may cover only its top left.
        """


def sdpa(q: Tensor, k: Tensor, v: Tensor, rows: Tensor, columns: Tensor) -> Tensor:
    return F.scaled_dot_product_attention(q, k, v, (rows[..., :, None] + columns[..., None, :]).flatten(-2))


class StaticWindows:
    """Cuts the grid into windows with constant shapes, computes the position terms and leaves the rest to a core."""

    def __init__(self, core: Core = sdpa) -> None:
        self.core = core

    def __call__(self, q: Tensor, k: Tensor, v: Tensor, positions: Positions) -> Tensor:
        _, height, width, channels = q.shape
        side, features = positions.side, channels // HEADS
        down, across = -(-k.shape[1] // side), -(-k.shape[2] // side)
        tall, wide = (height, width) if down * across == 1 else (side, side)

        def split(x: Tensor, tall: int, wide: int) -> Tensor:
            x = pad_grid(x, down * tall, across * wide).reshape(-1, tall, across, wide, HEADS, features)
            return x.permute(0, 2, 4, 1, 3, 5).reshape(-1, HEADS, tall * wide, features)

        q, k, v = split(q, tall, wide), split(k, side, side), split(v, side, side)
        square = q.reshape(-1, tall, wide, features)
        rows = square @ positions.rows[:tall]
        columns = (square.transpose(1, 2) @ positions.columns[:wide]).transpose(1, 2)
        shape = (-1, HEADS, tall * wide, side)
        mixed = self.core(q, k, v, rows.reshape(shape), columns.reshape(shape))
        mixed = mixed.reshape(-1, across, HEADS, tall, wide, features).permute(0, 3, 1, 4, 2, 5)
        return crop_grid(mixed.reshape(-1, down * tall, across * wide, channels), height, width)


def pad_grid(x: Tensor, height: int, width: int) -> Tensor:
    return x if x.shape[1:3] == (height, width) else F.pad(x, (0, 0, 0, width - x.shape[2], 0, height - x.shape[1]))


def crop_grid(x: Tensor, height: int, width: int) -> Tensor:
    return x if x.shape[1:3] == (height, width) else x[:, :height, :width]
