"""The windowed ViT. Tokens are laid out as (batch, height, width, channels)."""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from imlvit_deploy.model.config import DEPTH, EPS, GLOBAL_BLOCKS, HEADS, PATCH, WINDOW, ModelConfig

PRETRAINING_GRID = 14


class Encoder(nn.Module):
    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.pos_embed = nn.Parameter(torch.zeros(1, 1 + PRETRAINING_GRID**2, config.width))
        self.patch_embed = nn.ModuleDict({"proj": nn.Conv2d(3, config.width, PATCH, stride=PATCH)})
        self.blocks = nn.Sequential(*(Block(config, windowed=index not in GLOBAL_BLOCKS) for index in range(DEPTH)))
        self.grid = config.grid

    def positions(self) -> Tensor:
        """The position table without its class token, resized to the grid: (1, width, grid, grid)."""
        table = self.pos_embed[:, 1:].unflatten(1, (PRETRAINING_GRID, PRETRAINING_GRID))  # (1, 14, 14, width)
        table = table.permute(0, 3, 1, 2)  # (1, width, 14, 14)
        return F.interpolate(table, size=(self.grid, self.grid), mode="bicubic", align_corners=False)

    def forward(self, canvas: Tensor) -> Tensor:
        """(batch, 3, canvas, canvas) to (batch, width, grid, grid)."""
        tokens = (self.patch_embed["proj"](canvas) + self.positions()).permute(0, 2, 3, 1)  # (batch, grid, grid, width)
        return self.blocks(tokens).permute(0, 3, 1, 2)  # (batch, width, grid, grid)


class Block(nn.Module):
    def __init__(self, config: ModelConfig, windowed: bool) -> None:
        super().__init__()
        self.norm1 = nn.LayerNorm(config.width, eps=EPS)
        self.attn = Attention(config.width, side=WINDOW if windowed else config.grid)
        self.norm2 = nn.LayerNorm(config.width, eps=EPS)
        self.mlp = Mlp(config.width)
        self.windowed = windowed

    def forward(self, x: Tensor) -> Tensor:
        if self.windowed:
            x = x + join_windows(self.attn(split_windows(self.norm1(x))), grid=x.shape[1])
        else:
            x = x + self.attn(self.norm1(x))
        return x + self.mlp(self.norm2(x))


class Mlp(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.fc1 = nn.Linear(width, 4 * width)
        self.fc2 = nn.Linear(4 * width, width)

    def forward(self, x: Tensor) -> Tensor:
        return self.fc2(F.gelu(self.fc1(x)))


class Attention(nn.Module):
    """Attention over a square of tokens, with a learned term for the row offset and one for the column offset."""

    def __init__(self, width: int, side: int) -> None:
        super().__init__()
        self.rel_pos_h = nn.Parameter(torch.zeros(2 * side - 1, width // HEADS))
        self.rel_pos_w = nn.Parameter(torch.zeros(2 * side - 1, width // HEADS))
        self.qkv = nn.Linear(width, 3 * width)
        self.proj = nn.Linear(width, width)

    def forward(self, x: Tensor) -> Tensor:
        batch, side, _, width = x.shape
        qkv = self.qkv(x).reshape(batch, side * side, 3, HEADS, width // HEADS)
        q, k, v = qkv.permute(2, 0, 3, 1, 4)  # each (batch, heads, token, head size)
        place = torch.arange(side, device=x.device)
        offset = place[:, None] - place[None, :] + side - 1  # (query's place, key's place)
        queries = q.unflatten(2, (side, side))  # (batch, heads, y, x, head size)
        # Each term is (batch, heads, query, side): one score for each row of keys, or for each column.
        rows = torch.einsum("bhyxd,ykd->bhyxk", queries, self.rel_pos_h[offset]).flatten(2, 3)
        columns = torch.einsum("bhyxd,xkd->bhyxk", queries, self.rel_pos_w[offset]).flatten(2, 3)
        mixed = self.attend(q, k, v, rows[..., :, None], columns[..., None, :])  # (batch, heads, token, head size)
        mixed = mixed.transpose(1, 2)  # (batch, token, heads, head size)
        return self.proj(mixed.reshape(batch, side, side, width))

    def attend(self, q: Tensor, k: Tensor, v: Tensor, rows: Tensor, columns: Tensor) -> Tensor:
        scores = (q * q.shape[-1] ** -0.5) @ k.transpose(-2, -1)  # (batch, heads, query, key)
        scores = scores.unflatten(-1, (rows.shape[-2], -1))  # (batch, heads, query, key row, key column)
        scores += rows
        scores += columns
        return scores.flatten(-2).softmax(-1) @ v


def split_windows(x: Tensor) -> Tensor:
    """Zero-pad the grid to whole windows and make each window an item of the batch."""
    batch, grid, _, width = x.shape
    padding = -grid % WINDOW
    count = (grid + padding) // WINDOW
    x = F.pad(x, (0, 0, 0, padding, 0, padding))
    x = x.reshape(batch, count, WINDOW, count, WINDOW, width)
    x = x.transpose(2, 3)  # (batch, count, count, WINDOW, WINDOW, width)
    return x.reshape(batch * count * count, WINDOW, WINDOW, width)


def join_windows(windows: Tensor, grid: int) -> Tensor:
    """Undo `split_windows`, and crop its padding: (batch, grid, grid, width)."""
    count, width = math.ceil(grid / WINDOW), windows.shape[-1]
    x = windows.reshape(-1, count, count, WINDOW, WINDOW, width)
    x = x.transpose(2, 3)  # (batch, count, WINDOW, count, WINDOW, width)
    return x.reshape(-1, count * WINDOW, count * WINDOW, width)[:, :grid, :grid]
