"""The model's configuration, and the geometry that follows from it."""

import math
from dataclasses import dataclass
from typing import Literal, NamedTuple

PATCH = 16
WINDOW = 14
DEPTH = 12
HEADS = 12
GLOBAL_BLOCKS = (2, 5, 8, 11)
LEVELS = 5
EPS = 1e-6
MEAN = (0.485, 0.456, 0.406)
STD = (0.229, 0.224, 0.225)
THRESHOLD = 0.5

Precision = Literal["fp16", "bf16", "fp32"]
HeadNorm = Literal["BN", "IN", "LN"]
Feed = Literal["pad", "stretch"]
Large = Literal["shrink", "tile"]
Channels = Literal["rgb", "bgr"]


class Size(NamedTuple):
    height: int
    width: int

    def holds(self, height: int, width: int) -> bool:
        return height <= self.height and width <= self.width

    def __str__(self) -> str:
        return f"{self.width}x{self.height}"


@dataclass(frozen=True)
class ModelConfig:
    """The defaults are the released model's."""

    canvas: int = 1024
    width: int = 768
    channels: int = 256
    head_norm: HeadNorm = "BN"

    @property
    def grid(self) -> int:
        return self.canvas // PATCH

    def graph_sizes(self) -> list[Size]:
        """The sizes that a bundle has graphs for, smallest first. docs/performance.md has the reasons."""
        step = WINDOW * PATCH
        small = self.canvas * 3 // 8
        short, long = (int(self.canvas * share) // step * step for share in (21 / 32, 7 / 8))
        # A cropped pyramid lines up with the whole one only if the coarsest level divides the canvas.
        partial = [Size(small, small), Size(short, long)] if short and self.grid % 4 == 0 else []
        return [*partial, Size(self.canvas, self.canvas)]

    def touched(self, pixels: int) -> int:
        """Tokens along one side of the attention windows that an image of this extent reaches into."""
        return min(self.grid, -(-pixels // (WINDOW * PATCH)) * WINDOW)

    def kept(self, pixels: int) -> int:
        """Tokens along one side of the encoder's output that the probabilities within this extent depend on.

        The last pixel interpolates towards the next logit, which interpolates towards the next cell of each level,
        whose 3x3 convolution reaches one further. The two coarsest levels reach furthest.
        """
        logit = math.floor((pixels - 0.5) / 4 - 0.5) + 1
        fourth, fifth = (math.floor((logit + 0.5) / scale - 0.5) + 1 for scale in (8, 16))
        pooled = max(fourth, 2 * fifth) + 2
        return min(self.grid, 4 * math.ceil(pooled / 2))
