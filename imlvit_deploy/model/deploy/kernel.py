"""Attention with relative positions in one Triton kernel, for the windows and the global blocks alike.

It reads q, k and v where their product left them and writes the token grid, so windows are never padded, cut out or
joined. It computes its own position terms. A tile of keys is a whole number of key rows, so the column terms are the
same for every tile and stay in registers, and the row term is one number for each query and key row. Both are added
inside the online softmax; the bias is never stored.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from imlvit_deploy.model.attention_shape import AttentionShape
from imlvit_deploy.model.config import HEADS, WINDOW
from imlvit_deploy.model.deploy.attention import Core, Grid

SMALLEST_PRODUCT = 16  # Tensor cores need this much along each axis.


@triton.jit
def attention(
    qkv: tl.tensor,  # (batch, key height, key width, 3, heads, features)
    tables: tl.tensor,  # (2, 2 * SIDE - 1, features): by row offset, then by column offset
    scratch: tl.tensor,  # (programs, SIDE, QUERY_TILE)
    output: tl.tensor,  # (batch, query height, query width, heads, features)
    key_height: tl.tensor,
    key_width: tl.tensor,
    query_height: tl.tensor,
    query_width: tl.tensor,
    SIDE: tl.constexpr,
    HEAD_COUNT: tl.constexpr,
    FEATURES: tl.constexpr,
    SCALE: tl.constexpr,
    LANES: tl.constexpr,  # FEATURES, rounded up to a power of two
    QUERY_TILE: tl.constexpr,
    KEY_PITCH: tl.constexpr,  # SIDE, likewise
    KEY_ROWS: tl.constexpr,  # in a tile of keys
    WHOLE_TILES: tl.constexpr,  # whether every tile of keys lies wholly on the grid
) -> None:
    LOG2_E: tl.constexpr = 1.4426950408889634
    CHANNELS: tl.constexpr = HEAD_COUNT * FEATURES
    OFFSETS: tl.constexpr = 2 * SIDE - 1

    # This program's head, window and queries.
    across = tl.cdiv(key_width, SIDE)
    windows = across * tl.cdiv(key_height, SIDE)
    head, window = tl.program_id(1), tl.program_id(2) % windows
    image = (tl.program_id(2) // windows).to(tl.int64)
    top, left = window // across * SIDE, window % across * SIDE
    wide = tl.minimum(query_width - left, SIDE)
    tall = tl.minimum(query_height - top, SIDE)
    if tl.program_id(0) * QUERY_TILE >= tall * wide:  # A window at the grid's edge has fewer queries.
        return
    member = tl.arange(0, QUERY_TILE)
    place = tl.program_id(0) * QUERY_TILE + member
    real = place < tall * wide
    y, x = tl.where(real, place // wide, 0), place % wide
    lane = tl.arange(0, LANES)[None, :]
    query_mask = real[:, None] & (lane < FEATURES)
    qkv += image * key_height * key_width * (3 * CHANNELS) + head * FEATURES
    q = tl.load(qkv + (((top + y) * key_width + left + x) * (3 * CHANNELS))[:, None] + lane, query_mask, other=0.0)

    # Each query against each row offset. The loop needs one key row's terms at a time, and registers can't be indexed,
    # so they wait in this program's own scratch memory.
    offset = tl.arange(0, 2 * KEY_PITCH)
    table_cells = offset[:, None] * FEATURES + lane
    table_mask = (offset[:, None] < OFFSETS) & (lane < FEATURES)
    row_table = tl.load(tables + table_cells, table_mask, other=0.0)
    by_offset = tl.dot(q, tl.trans(row_table), input_precision="ieee")
    program = (tl.program_id(2).to(tl.int64) * HEAD_COUNT + head) * tl.num_programs(0) + tl.program_id(0)
    row_terms = scratch + program * (SIDE * QUERY_TILE) + member
    key_row = y[:, None] + (SIDE - 1) - offset[None, :]
    tl.store(row_terms[:, None] + key_row * QUERY_TILE, by_offset.to(q.dtype), (key_row >= 0) & (key_row < SIDE))

    # Each query against each column offset, picked out for the columns of a tile of keys.
    slot = tl.arange(0, KEY_ROWS * KEY_PITCH)
    key_y, key_x = slot // KEY_PITCH, slot % KEY_PITCH
    in_window = key_x < SIDE
    column_table = tl.load(tables + OFFSETS * FEATURES + table_cells, table_mask, other=0.0)
    by_offset = tl.dot(q, tl.trans(column_table), input_precision="ieee")
    columns = tl.gather(by_offset, tl.maximum(x[:, None] + (SIDE - 1) - key_x[None, :], 0), 1) * LOG2_E
    if SIDE < KEY_PITCH:
        columns = tl.where(in_window[None, :], columns, float("-inf"))
    tl.debug_barrier()  # The row terms are read by other threads than wrote them.

    key_cells = (((top + key_y) * key_width + left + key_x) * (3 * CHANNELS))[:, None] + lane
    peak = tl.full([QUERY_TILE], float("-inf"), tl.float32)
    total = tl.zeros([QUERY_TILE], tl.float32)
    mixed = tl.zeros([QUERY_TILE, LANES], tl.float32)
    for row in range(0, SIDE, KEY_ROWS):
        row_term = tl.load(row_terms + row * QUERY_TILE).to(tl.float32) * LOG2_E
        keys = qkv + CHANNELS + key_cells + row * key_width * (3 * CHANNELS)
        if WHOLE_TILES:
            k, v = tl.load(keys), tl.load(keys + CHANNELS)
        else:  # A window's padding takes part, as zeros.
            on_grid = in_window & (top + row + key_y < key_height) & (left + key_x < key_width)
            key_mask = on_grid[:, None] & (lane < FEATURES)
            k, v = tl.load(keys, key_mask, other=0.0), tl.load(keys + CHANNELS, key_mask, other=0.0)
        scores = tl.dot(q, tl.trans(k), input_precision="ieee") * (SCALE * LOG2_E) + columns
        if KEY_ROWS == 2:
            second = tl.load(row_terms + (row + 1) * QUERY_TILE).to(tl.float32) * LOG2_E
            scores += tl.where(key_y[None, :] == 1, (second - row_term)[:, None], 0.0)
        # The row term is the same along the tile, so it moves the peak and never touches the scores.
        new_peak = tl.maximum(peak, tl.max(scores, 1) + row_term)
        weights = tl.exp2(scores - (new_peak - row_term)[:, None])
        fade = tl.exp2(peak - new_peak)
        total = total * fade + tl.sum(weights, 1)
        mixed = tl.dot(weights.to(v.dtype), v, mixed * fade[:, None], input_precision="ieee")
        peak = new_peak

    output += image * query_height * query_width * CHANNELS + head * FEATURES
    output_cells = (((top + y) * query_width + left + x) * CHANNELS)[:, None] + lane
    tl.store(output + output_cells, (mixed / total[:, None]).to(q.dtype), query_mask)


def settings(side: int, features: int, element_bytes: int) -> tuple[dict[str, Any], dict[str, Any]]:
    """The kernel's constants and Triton's options. They depend on the model, and not on the image's size."""
    lanes, pitch = (max(SMALLEST_PRODUCT, triton.next_power_of_2(length)) for length in (features, side))
    # A larger tile reads the keys less often. fp32 is for checking, not for speed, and would not fit in shared memory.
    query_tile = 128 if 32 <= pitch <= 64 and element_bytes == 2 else 64
    constants = {
        "SIDE": side,
        "HEAD_COUNT": HEADS,
        "FEATURES": features,
        "SCALE": features**-0.5,
        "LANES": lanes,
        "QUERY_TILE": query_tile,
        "KEY_PITCH": pitch,
        "KEY_ROWS": 2 if side == WINDOW else 1,
        "WHOLE_TILES": side == pitch and features == lanes,  # A window is 14 wide, so this side is the grid's.
    }
    stages = 1 if element_bytes == 4 else 3 if pitch <= 64 else 2
    return constants, {"num_warps": query_tile // 16, "num_stages": stages, "enable_fp_fusion": True}


@torch.library.custom_op("imlvit_deploy::attention", mutates_args=())
def _launch(qkv: Tensor, tables: Tensor, height: int, width: int) -> Tensor:
    side, features = (tables.shape[1] + 1) // 2, tables.shape[2]
    shape = AttentionShape(len(qkv), (qkv.shape[1], qkv.shape[2]), (height, width), side, features)
    constants, options = settings(side, features, qkv.element_size())
    scratch = qkv.new_empty(shape.scratch_elements(constants["QUERY_TILE"]))
    output = _empty_output(qkv, tables, height, width)
    attention[shape.programs(constants["QUERY_TILE"])](
        qkv.contiguous(), tables.contiguous(), scratch, output, *shape.keys, *shape.queries, **constants, **options
    )
    return output


def _empty_output(qkv: Tensor, tables: Tensor, height: int, width: int) -> Tensor:
    return qkv.new_empty(qkv.shape[0], height, width, qkv.shape[3] // 3)


_launch.register_fake(_empty_output)


def attend(qkv: Tensor, core: Core, keys: Grid, queries: Grid) -> Tensor:
    return _launch(qkv.reshape(-1, *keys, qkv.shape[1]), core.tables, *queries).flatten(0, 2)
