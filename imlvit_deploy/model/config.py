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
LOGIT_STRIDE = 4  # Pixels to each of the head's logits, along one side.
EPS = 1e-6
MEAN = (0.485, 0.456, 0.406)
STD = (0.229, 0.224, 0.225)
THRESHOLD = 0.5

HeadNorm = Literal["BN", "IN", "LN"]
Feed = Literal["pad", "stretch", "stretch-bicubic"]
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
        whole, window = Size(self.canvas, self.canvas), WINDOW * PATCH
        # A cropped pyramid lines up with the whole one only if the coarsest level divides the canvas.
        if self.grid % 4 or self.canvas < 2 * window:
            return [whole]
        small, three_quarters = self.canvas * 3 // 8, self.canvas * 3 // 4
        sizes = [Size(small, small), Size(three_quarters, self.canvas), Size(self.canvas, three_quarters), whole]
        short, long = (int(self.canvas * share) // window * window for share in (21 / 32, 7 / 8))
        if short > small and short < long:
            sizes.insert(1, Size(short, long))
        return sizes

    def tokens_reached(self, pixels: int) -> int:
        """Tokens along one side of the attention windows that an image of this extent reaches into."""
        return min(self.grid, -(-pixels // (WINDOW * PATCH)) * WINDOW)

    def tokens_needed(self, pixels: int) -> int:
        """Tokens along one side of the encoder's output that the probabilities within this extent depend on.

        The last pixel interpolates towards the next logit, which interpolates towards the next cell of each level,
        whose 3x3 convolution reaches one further. The two coarsest levels reach furthest.
        """
        logit = math.floor((pixels - 0.5) / 4 - 0.5) + 1
        fourth, fifth = (math.floor((logit + 0.5) / scale - 0.5) + 1 for scale in (8, 16))
        pooled = max(fourth, 2 * fifth) + 2
        return min(self.grid, 4 * math.ceil(pooled / 2))
