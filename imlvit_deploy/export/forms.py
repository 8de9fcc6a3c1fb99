"""The forms of attention that runtimes fuse. Each replaces a placeholder node with the same function."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from imlvit_deploy.bundle.manifest import Form
from imlvit_deploy.model.config import HEADS, WINDOW

MICROSOFT = "com.microsoft"
TILE_HEADS = 2
TILE_SCORES = 2**23


@dataclass
class Site:
    """One attention layer being written out. Its inputs are (windows, heads, tokens, features)."""

    placeholder: onnx.NodeProto
    queries: int
    side: int
    features: int
    dtype: np.dtype
    nodes: list[onnx.NodeProto] = field(default_factory=list)

    def op(self, op_type: str, *inputs: str, domain: str = "", **attributes: Any) -> str:
        name = f"{self.placeholder.name}_{op_type}_{len(self.nodes)}"
        self.nodes.append(helper.make_node(op_type, inputs, [name], name, domain=domain, **attributes))
        return name

    def integers(self, *values: int) -> str:
        return self.op("Constant", value=numpy_helper.from_array(np.array(values, np.int64)))

    def floats(self, values: Any) -> str:
        return self.op("Constant", value=numpy_helper.from_array(np.asarray(values).astype(self.dtype)))

    def reshape(self, x: str, *shape: int) -> str:
        return self.op("Reshape", x, self.integers(*shape))

    def widen(self, x: str, extra: int) -> str:
        return self.op("Pad", x, self.integers(*[0] * 7, extra)) if extra else x

    def scaled(self, q: str) -> str:
        return self.op("Mul", q, self.floats(self.features**-0.5))

    def scores(self, q: str, k: str) -> str:
        return self.op("MatMul", q, self.op("Transpose", k, perm=[0, 1, 3, 2]))

    def mix(self, scores: str, v: str) -> str:
        return self.op("MatMul", self.op("Softmax", scores, axis=-1), v)

    def split(self, x: str, axis: int, sizes: list[int]) -> list[str]:
        name = self.op("Split", x, self.integers(*sizes), axis=axis)
        self.nodes[-1].output.extend(f"{name}_{index}" for index in range(1, len(sizes)))
        return list(self.nodes[-1].output)

    def bias(self, rows: str, columns: str, *, heads: int, queries: int) -> str:
        """Each query's row term plus its column term, for every key."""
        start = (-1, heads, queries)
        grid = self.op("Add", self.reshape(rows, *start, self.side, 1), self.reshape(columns, *start, 1, self.side))
        return self.reshape(grid, *start, self.side**2)

    def fold(self, q: str, k: str, rows: str, columns: str) -> tuple[str, str, int]:
        """Queries extended by their terms and keys by their one-hot row and column, to a multiple of 8 features."""
        spare = -(self.features + 2 * self.side) % 8
        extra = 2 * self.side + spare
        eye = np.eye(self.side)
        # Two small tables that broadcast over the grid make the codes: the whole table would dwarf the graph.
        row_codes = np.pad(eye, ((0, 0), (self.features, self.side + spare)))[:, None]
        column_codes = np.pad(eye, ((0, 0), (self.features + self.side, spare)))
        codes = self.reshape(self.op("Add", self.floats(row_codes), self.floats(column_codes)), self.side**2, -1)
        q = self.op("Concat", self.scaled(q), rows, self.widen(columns, spare), axis=3)
        return q, self.op("Add", self.widen(k, extra), codes), extra


def masked(site: Site, q: str, k: str, v: str, rows: str, columns: str) -> str:
    """The bias as a 4-D mask: fuses wherever masked attention does, at the cost of memory traffic."""
    bias = site.bias(rows, columns, heads=HEADS, queries=site.queries)
    return site.mix(site.op("Add", site.scores(site.scaled(q), k), bias), v)


def folded(site: Site, q: str, k: str, v: str, rows: str, columns: str) -> str:
    """The bias inside the dot product. TensorRT fuses it only if the values are as wide as the keys."""
    q, k, extra = site.fold(q, k, rows, columns)
    mixed = site.mix(site.scores(q, k), site.widen(v, extra))
    return site.op("Slice", mixed, site.integers(0), site.integers(site.features), site.integers(3))


def hybrid(site: Site, *inputs: str) -> str:
    return (masked if site.side <= WINDOW else folded)(site, *inputs)


def flash(site: Site, q: str, k: str, v: str, rows: str, columns: str) -> str:
    """Folded, for ONNX Runtime's own operator, which never stores the scores and takes narrow values."""
    q, k, _ = site.fold(q, k, rows, columns)
    q, k, v = (site.reshape(site.op("Transpose", x, perm=[0, 2, 1, 3]), 0, 0, -1) for x in (q, k, v))
    mixed = site.op("MultiHeadAttention", q, k, v, domain=MICROSOFT, num_heads=HEADS, scale=1.0)
    return site.op("Transpose", site.reshape(mixed, 0, 0, HEADS, -1), perm=[0, 2, 1, 3])


def tiled(site: Site, q: str, k: str, v: str, rows: str, columns: str) -> str:
    """Masked, a few heads and queries at a time. OpenVINO fuses all but the mask, which then stays in the cache."""
    if site.side <= WINDOW:
        return masked(site, q, k, v, rows, columns)
    heads = [TILE_HEADS] * (HEADS // TILE_HEADS)
    step = TILE_SCORES // (TILE_HEADS * site.side**2)
    queries = [min(step, site.queries - start) for start in range(0, site.queries, step)]
    groups = []
    inputs = (site.scaled(q), rows, columns, site.op("Transpose", k, perm=[0, 1, 3, 2]), v)
    for *per_query, keys, values in zip(*(site.split(x, 1, heads) for x in inputs), strict=True):
        tiles = []
        for count, part, *terms in zip(queries, *(site.split(x, 2, queries) for x in per_query), strict=True):
            scores = site.op("Add", site.op("MatMul", part, keys), site.bias(*terms, heads=TILE_HEADS, queries=count))
            tiles.append(site.mix(scores, values))
        groups.append(site.op("Concat", *tiles, axis=2))
    return site.op("Concat", *groups, axis=1)


FORMS: dict[Form, Callable[..., str]] = {
    "hybrid": hybrid,
    "folded": folded,
    "masked": masked,
    "flash": flash,
    "tiled": tiled,
}
