"""The deploy model's encoder, which computes only what an image of the given size can change or needs."""

from typing import cast

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from imlvit_deploy.model.config import GLOBAL_BLOCKS, MEAN, PATCH, STD, ModelConfig
from imlvit_deploy.model.deploy.attention import Attend, Positions, StaticWindows, crop_grid, pad_grid
from imlvit_deploy.model.deploy.layers import Dense, Norm, buffer, parameter
from imlvit_deploy.model.reference import encoder as reference

FIRST_GLOBAL = GLOBAL_BLOCKS[0]


class Attention(nn.Module):
    """Keys and values carry no bias, so a window's padding is plain zeros and never goes through a product.

    The key bias shifts all of a query's scores alike, which the softmax ignores. The value bias comes out of the
    weighted mean unchanged, so it moves into the projection's.
    """

    def __init__(self, source: reference.Attention) -> None:
        super().__init__()
        q_weight, k_weight, v_weight = source.qkv.weight.chunk(3)
        q_bias, _, v_bias = source.qkv.bias.chunk(3)
        self.q, self.k, self.v = Dense(q_weight, q_bias), Dense(k_weight, None), Dense(v_weight, None)
        self.positions = Positions(source.rel_pos_h, source.rel_pos_w)
        self.proj = Dense(source.proj.weight, source.proj.bias + source.proj.weight.double() @ v_bias.double())

    def project(self, x: Tensor, height: int, width: int) -> list[Tensor]:
        x = x.to(self.q.weight.dtype)
        return [self.q(crop_grid(x, height, width)), self.k(x), self.v(x)]

    def forward(self, qkv: list[Tensor], attend: Attend) -> Tensor:
        q, k, v = qkv
        return self.proj(attend(q, k, v, self.positions))


class Mlp(nn.Module):
    def __init__(self, source: reference.Mlp) -> None:
        super().__init__()
        self.fc1 = Dense(source.fc1.weight, source.fc1.bias)
        self.fc2 = Dense(source.fc2.weight, source.fc2.bias)

    def forward(self, x: Tensor) -> Tensor:
        return self.fc2(F.gelu(self.fc1(x.reshape(-1, x.shape[-1])))).reshape(-1, *x.shape[1:])


class Block(nn.Module):
    def __init__(self, source: reference.Block) -> None:
        super().__init__()
        self.norm1, self.attn = Norm(source.norm1), Attention(source.attn)
        self.norm2, self.mlp = Norm(source.norm2), Mlp(source.mlp)

    def forward(self, x: Tensor, attend: Attend, keep: tuple[int, int], blank: "Blank | None" = None) -> Tensor:
        """The block's output for the top left `keep` tokens. `blank` supplies the tokens beyond `x`."""
        qkv = self.attn.project(self.norm1(x), *(x.shape[1:3] if blank else keep))
        if blank:
            x, *qkv = blank(x, *qkv)
        x = crop_grid(x, *keep) + self.attn(qkv, attend).float()
        return x + self.mlp(self.norm2(x)).float()


class Blank(nn.Module):
    """What a black canvas gives the first global block. So does every window that the image does not touch."""

    def __init__(self, x: Tensor, qkv: list[Tensor]) -> None:
        super().__init__()
        self.x = buffer(x)
        self.qkv = nn.ParameterList(map(parameter, qkv))
        self.place = buffer(torch.arange(x.shape[1]))

    def forward(self, *parts: Tensor) -> list[Tensor]:
        grid, (height, width) = len(self.place), parts[0].shape[1:3]
        inside = (self.place < height)[:, None, None] & (self.place < width)[:, None]
        wholes = [self.x, *self.qkv]
        return [pad_grid(part, grid, grid).where(inside, whole) for part, whole in zip(parts, wholes, strict=True)]


class Encoder(nn.Module):
    def __init__(self, source: reference.Encoder, config: ModelConfig) -> None:
        super().__init__()
        self.config = config
        patches = cast(nn.Conv2d, source.patch_embed["proj"])
        self.mean = buffer(255 * torch.tensor(MEAN).repeat(PATCH * PATCH))
        # The deviation divides the weights, less a power of two that keeps them clear of fp16's subnormals.
        weight = patches.weight.permute(0, 2, 3, 1).double() * 64 / (255 * torch.tensor(STD).double())
        self.patch_embed = Dense(weight.flatten(1), None)
        self.pos_embed = buffer(source.positions().permute(0, 2, 3, 1) + cast(Tensor, patches.bias))
        self.blocks = nn.ModuleList(Block(cast(reference.Block, block)) for block in source.blocks)
        x = self.early(torch.zeros(1, config.canvas, config.canvas, 3, dtype=torch.uint8), StaticWindows())
        first = cast(Block, self.blocks[FIRST_GLOBAL])
        self.blank = Blank(x, first.attn.project(first.norm1(x), config.grid, config.grid))

    def early(self, image: Tensor, attend: Attend) -> Tensor:
        """The blocks before the first global one, on the windows that the image touches."""
        height, width = (self.config.touched(pixels) for pixels in image.shape[1:3])
        pixels = pad_grid(image.float(), height * PATCH, width * PATCH).reshape(-1, PATCH, width, PATCH * 3)
        patches = pixels.transpose(1, 2).reshape(-1, height, width, PATCH * PATCH * 3)
        x = self.patch_embed((patches - self.mean) * (1 / 64)).float() + crop_grid(self.pos_embed, height, width)
        for index in range(FIRST_GLOBAL):
            x = self.blocks[index](x, attend, (height, width))
        return x

    def forward(self, image: Tensor, attend: Attend) -> Tensor:
        """(batch, height, width, 3) uint8 to the tokens that the image's probabilities depend on."""
        whole = (self.config.grid, self.config.grid)
        x = self.early(image, attend)
        x = self.blocks[FIRST_GLOBAL](x, attend, whole, None if x.shape[1:3] == whole else self.blank)
        for index in range(FIRST_GLOBAL + 1, len(self.blocks) - 1):
            x = self.blocks[index](x, attend, whole)
        return self.blocks[-1](x, attend, tuple(self.config.kept(pixels) for pixels in image.shape[1:3]))
