"""The geometry of one launch of the attention kernel, for those who launch it with torch and those who have none."""

import math
from dataclasses import dataclass

from imlvit_deploy.model.config import HEADS


@dataclass(frozen=True)
class AttentionShape:
    """Attention within squares of `side` tokens, on a grid of `keys`, for the top left `queries` of that grid."""

    batch: int
    keys: tuple[int, int]
    queries: tuple[int, int]
    side: int
    features: int
    """The size of one head."""

    def programs(self, query_tile: int) -> tuple[int, int, int]:
        """The launch grid: tiles of queries in a window, heads, and windows."""
        height, width = (min(self.side, length) for length in self.queries)
        windows = math.prod(math.ceil(length / self.side) for length in self.keys)
        return math.ceil(height * width / query_tile), HEADS, self.batch * windows

    def scratch_elements(self, query_tile: int) -> int:
        """Each program parks its queries' row terms, one for each key row."""
        return math.prod(self.programs(query_tile)) * query_tile * self.side

    def flops(self) -> int:
        """Scores, the weighted mean, and each query against both position tables."""
        keys, offsets = self.side**2, 2 * (2 * self.side - 1)
        return 2 * self._query_heads() * self.features * (2 * keys + offsets)

    def elements_moved(self) -> int:
        """Queries in and results out, keys and values in, the row terms out and in again, and the tables."""
        key_heads = self.batch * math.prod(self.keys) * HEADS
        tables = 2 * (2 * self.side - 1) * self.features
        return 2 * self._query_heads() * (self.features + self.side) + 2 * key_heads * self.features + tables

    def _query_heads(self) -> int:
        return self.batch * math.prod(self.queries) * HEADS
