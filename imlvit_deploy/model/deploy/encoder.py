"""The deploy model's encoder, which computes only what an image of the given size can change or needs.

Between blocks the tokens are rows: (batch * height * width, channels). TensorRT then fuses every bias and every
addition to the residual stream into the product before it, even where the result leaves an engine.
"""

from typing import cast

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from imlvit_deploy.model.config import GLOBAL_BLOCKS, MEAN, PATCH, STD, ModelConfig, Size
from imlvit_deploy.model.deploy.attention import Attend, Core, Grid, StaticWindows, crop_grid, pad_grid
from imlvit_deploy.model.deploy.layers import Dense, Norm, buffer, parameter
from imlvit_deploy.model.reference import encoder as reference

FIRST_GLOBAL = GLOBAL_BLOCKS[0]
PIXEL_SCALE = 64  # A power of two that keeps the patch weights clear of fp16's subnormals.


class Attention(nn.Module):
    """Keys and values carry no bias, so a window's padding is plain zeros and never goes through a product.

    The key bias shifts all of a query's scores alike, which the softmax ignores. The value bias comes out of the
    weighted mean unchanged, so it moves into the projection's.
    """

    def __init__(self, source: reference.Attention) -> None:
        super().__init__()
        q_bias, _, v_bias = source.qkv.bias.chunk(3)
        self.qkv = Dense(source.qkv.weight, F.pad(q_bias, (0, 2 * len(q_bias))))
        self.core = Core(source.rel_pos_h, source.rel_pos_w)
        self.proj = Dense(source.proj.weight, source.proj.bias + source.proj.weight.double() @ v_bias.double())


class Mlp(nn.Module):
    def __init__(self, source: reference.Mlp) -> None:
        super().__init__()
        self.fc1 = Dense(source.fc1.weight, source.fc1.bias)
        self.fc2 = Dense(source.fc2.weight, source.fc2.bias)

    def forward(self, x: Tensor) -> Tensor:
        return self.fc2(F.gelu(self.fc1(x)))


class Block(nn.Module):
    def __init__(self, source: reference.Block) -> None:
        super().__init__()
        self.norm1, self.attn = Norm(source.norm1), Attention(source.attn)
        self.norm2, self.mlp = Norm(source.norm2), Mlp(source.mlp)

    def project(self, x: Tensor) -> Tensor:
        return self.attn.qkv(self.norm1(_apart(x)))

    def finish(self, x: Tensor, qkv: Tensor, grid: Grid, queries: Grid, attend: Attend) -> Tensor:
        """The block's output for the top left `queries` tokens."""
        change = self.attn.proj(self.attn.core(qkv, grid, queries, attend))
        if queries != grid:
            x = crop_grid(x.reshape(-1, *grid, x.shape[1]), *queries).reshape(-1, x.shape[1])
        x = x + change.float()
        return x + self.mlp(self.norm2(_apart(x))).float()

    def forward(self, x: Tensor, grid: Grid, attend: Attend) -> Tensor:
        return self.finish(x, self.project(x), grid, grid, attend)


def _apart(x: Tensor) -> Tensor:
    """With a new axis, which keeps TensorRT from moving the residual's addition out of a product and into a norm."""
    return x.reshape(1, -1, x.shape[1])


class PatchEmbed(nn.Module):
    """Normalising the pixels, the patch convolution and the absolute positions."""

    def __init__(self, source: reference.Encoder) -> None:
        super().__init__()
        patches = cast(nn.Conv2d, source.patch_embed["proj"])
        self.mean = buffer(255 * torch.tensor(MEAN).repeat(PATCH * PATCH))
        weight = patches.weight.permute(0, 2, 3, 1).double()  # (channels, patch row, patch column, RGB)
        weight = weight * PIXEL_SCALE / (255 * torch.tensor(STD).double())
        self.proj = Dense(weight.flatten(1), None)
        positions = source.positions().permute(0, 2, 3, 1)  # (1, grid, grid, channels)
        self.positions = parameter(positions + cast(Tensor, patches.bias))

    def forward(self, image: Tensor, grid: Grid) -> Tensor:
        height, width = grid
        pixels = pad_grid(image.float(), height * PATCH, width * PATCH)
        pixels = pixels.reshape(-1, PATCH, width, PATCH * 3)  # (batch * height, patch row, width, patch column * RGB)
        patches = pixels.transpose(1, 2).reshape(-1, PATCH * PATCH * 3)
        x = self.proj((patches - self.mean) * (1 / PIXEL_SCALE))
        x = x.reshape(-1, height, width, x.shape[1]) + crop_grid(self.positions, height, width)
        return x.float().reshape(-1, x.shape[3])


class Encoder(nn.Module):
    """In three parts, of which the middle one is the same for every image size."""

    def __init__(self, source: reference.Encoder, config: ModelConfig) -> None:
        super().__init__()
        self.config, self.whole = config, (config.grid, config.grid)
        self.patch_embed = PatchEmbed(source)
        self.blocks = nn.ModuleList(Block(cast(reference.Block, block)) for block in source.blocks)
        self.turn_back: nn.Module = nn.Identity()
        """See `rotation`."""
        # What the first blocks make of a black canvas, and so of every window that an image does not reach.
        black = torch.zeros(1, config.canvas, config.canvas, 3, dtype=torch.uint8)
        self.black_tokens = buffer(self.front(black, StaticWindows()).reshape(1, *self.whole, config.width))

    def front(self, image: Tensor, attend: Attend) -> Tensor:
        """The blocks before the first global one: (batch, height, width, 3) uint8 to the whole grid's tokens."""
        grid = height, width = self.config.tokens_reached(image.shape[1]), self.config.tokens_reached(image.shape[2])
        x = self.patch_embed(image, grid)
        for index in range(FIRST_GLOBAL):
            x = self.blocks[index](x, grid, attend)
        if grid == self.whole:
            return x
        x = x.reshape(-1, height, width, self.config.width)
        if width < self.config.grid:
            x = torch.cat([x, self.black_tokens[:, :height, width:].expand(len(x), -1, -1, -1)], dim=2)
        if height < self.config.grid:
            x = torch.cat([x, self.black_tokens[:, height:].expand(len(x), -1, -1, -1)], dim=1)
        return x.reshape(-1, self.config.width)

    def middle(self, x: Tensor, attend: Attend) -> tuple[Tensor, Tensor]:
        """The last block's input, and its queries, keys and values."""
        for index in range(FIRST_GLOBAL, len(self.blocks) - 1):
            x = self.blocks[index](x, self.whole, attend)
        return x, cast(Block, self.blocks[-1]).project(x)

    def back(self, x: Tensor, qkv: Tensor, size: Size, attend: Attend) -> Tensor:
        """The last block, on the (batch, height, width, channels) tokens that an image of this size depends on."""
        queries = self.config.tokens_needed(size.height), self.config.tokens_needed(size.width)
        x = cast(Block, self.blocks[-1]).finish(x, qkv, self.whole, queries, attend)
        return self.turn_back(x).reshape(-1, *queries, self.config.width)
