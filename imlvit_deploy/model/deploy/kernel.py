"""Attention with relative positions in one Triton kernel, for the windows and the global blocks alike.

It reads and writes the token grid in place, so windows are never padded, cut out or joined. A tile of keys is a whole
number of key rows. The column terms are then the same for every tile and stay in registers, and the row term is one
number for each query and key row. Both are added inside the online softmax; the bias is never stored.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from imlvit_deploy.model.config import HEADS, WINDOW
from imlvit_deploy.model.deploy.attention import Positions

SMALLEST_PRODUCT = 16  # Tensor cores need this much along each axis.


@triton.jit
def kernel(
    queries: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    terms: tl.tensor,
    output: tl.tensor,
    QUERY_HEIGHT: tl.constexpr,
    QUERY_WIDTH: tl.constexpr,
    KEY_HEIGHT: tl.constexpr,
    KEY_WIDTH: tl.constexpr,
    SIDE: tl.constexpr,
    HEAD_COUNT: tl.constexpr,
    FEATURES: tl.constexpr,
    SCALE: tl.constexpr,
    LANES: tl.constexpr,
    QUERY_TILE: tl.constexpr,
    KEY_PITCH: tl.constexpr,
    KEY_ROWS: tl.constexpr,
) -> None:
    LOG2_E: tl.constexpr = 1.4426950408889634
    ACROSS: tl.constexpr = (KEY_WIDTH + SIDE - 1) // SIDE
    WINDOWS: tl.constexpr = ACROSS * ((KEY_HEIGHT + SIDE - 1) // SIDE)
    WIDE: tl.constexpr = QUERY_WIDTH if QUERY_WIDTH < SIDE else SIDE
    WHOLE_TILES: tl.constexpr = (
        (WINDOWS == 1) & (KEY_HEIGHT * KEY_WIDTH == KEY_PITCH * KEY_PITCH) & (SIDE == KEY_PITCH) & (FEATURES == LANES)
    )

    head = tl.program_id(1)
    image, window = (tl.program_id(2) // WINDOWS).to(tl.int64), tl.program_id(2) % WINDOWS
    top, left = window // ACROSS * SIDE, window % ACROSS * SIDE
    first_query = image * (QUERY_HEIGHT * QUERY_WIDTH * HEAD_COUNT) + head
    first_key = image * (KEY_HEIGHT * KEY_WIDTH * HEAD_COUNT) + head
    lane = tl.arange(0, LANES)[None, :]

    place = tl.program_id(0) * QUERY_TILE + tl.arange(0, QUERY_TILE)
    y, x = place // WIDE, place % WIDE
    real = (y < SIDE) & (top + y < QUERY_HEIGHT) & (left + x < QUERY_WIDTH)
    query = ((top + y) * QUERY_WIDTH + left + x) * HEAD_COUNT
    query_cells = query[:, None] * FEATURES + lane
    query_mask = real[:, None] & (lane < FEATURES)
    q = tl.load(queries + first_query * FEATURES + query_cells, query_mask, other=0.0)

    # A query has 4 * SIDE terms: one for each row offset, then from 2 * SIDE on one for each column offset.
    own_terms = terms + first_query * (4 * SIDE) + (query * (4 * SIDE) + SIDE - 1)
    slot = tl.arange(0, KEY_ROWS * KEY_PITCH)
    key_y, key_x = slot // KEY_PITCH, slot % KEY_PITCH
    in_window = key_x < SIDE
    column_cells = (own_terms + 2 * SIDE + x)[:, None] - key_x[None, :]
    columns = tl.load(column_cells, real[:, None] & in_window[None, :], other=0.0).to(tl.float32) * LOG2_E
    if SIDE < KEY_PITCH:
        columns = tl.where(in_window[None, :], columns, float("-inf"))

    keys += first_key * FEATURES
    values += first_key * FEATURES
    key_cells = (((top + key_y) * KEY_WIDTH + left + key_x) * (HEAD_COUNT * FEATURES))[:, None] + lane
    peak = tl.full([QUERY_TILE], float("-inf"), tl.float32)
    total = tl.zeros([QUERY_TILE], tl.float32)
    mixed = tl.zeros([QUERY_TILE, LANES], tl.float32)
    for row in range(0, SIDE, KEY_ROWS):
        row_term = tl.load(own_terms + y - row, real, other=0.0).to(tl.float32) * LOG2_E
        cells = key_cells + row * (KEY_WIDTH * HEAD_COUNT * FEATURES)
        if WHOLE_TILES:
            k, v = tl.load(keys + cells), tl.load(values + cells)
        else:  # A window's padding takes part, as zeros.
            on_grid = in_window & (top + row + key_y < KEY_HEIGHT) & (left + key_x < KEY_WIDTH)
            key_mask = on_grid[:, None] & (lane < FEATURES)
            k, v = tl.load(keys + cells, key_mask, other=0.0), tl.load(values + cells, key_mask, other=0.0)
        scores = tl.dot(q, tl.trans(k), input_precision="ieee") * (SCALE * LOG2_E) + columns
        if KEY_ROWS == 2:
            second = tl.load(own_terms + y - row - 1, real, other=0.0).to(tl.float32) * LOG2_E
            scores += tl.where(key_y[None, :] == 1, (second - row_term)[:, None], 0.0)
        # The row term is the same along the tile, so it moves the peak and never touches the scores.
        new_peak = tl.maximum(peak, tl.max(scores, 1) + row_term)
        weights = tl.exp2(scores - (new_peak - row_term)[:, None])
        fade = tl.exp2(peak - new_peak)
        total = total * fade + tl.sum(weights, 1)
        mixed = tl.dot(weights.to(v.dtype), v, mixed * fade[:, None], input_precision="ieee")
        peak = new_peak
    result = (mixed / total[:, None]).to(q.dtype)
    tl.store(output + first_query * FEATURES + query_cells, result, query_mask)


# Which is faster depends on the GPU's registers and cache, so each shape is timed once. The results are the same.
TILINGS = [triton.Config({"QUERY_TILE": 64}, num_warps=4), triton.Config({"QUERY_TILE": 128}, num_warps=8)]
tuned_kernel = triton.autotune(TILINGS, key=["QUERY_HEIGHT", "QUERY_WIDTH", "SIDE", "FEATURES"])(kernel)


def constants(q: Tensor, k: Tensor, side: int) -> dict[str, Any]:
    features = q.shape[3] // HEADS
    return {
        "QUERY_HEIGHT": q.shape[1],
        "QUERY_WIDTH": q.shape[2],
        "KEY_HEIGHT": k.shape[1],
        "KEY_WIDTH": k.shape[2],
        "SIDE": side,
        "HEAD_COUNT": HEADS,
        "FEATURES": features,
        "SCALE": features**-0.5,
        "LANES": max(SMALLEST_PRODUCT, triton.next_power_of_2(features)),
        "KEY_PITCH": max(SMALLEST_PRODUCT, triton.next_power_of_2(side)),
        "KEY_ROWS": 2 if side == WINDOW else 1,
    }


@torch.library.custom_op("imlvit_deploy::attention", mutates_args=())
def _attention(q: Tensor, k: Tensor, v: Tensor, terms: Tensor, side: int) -> Tensor:
    output = q.new_empty(q.shape)
    queries = min(side, q.shape[1]) * min(side, q.shape[2])
    windows = len(k) * triton.cdiv(k.shape[1], side) * triton.cdiv(k.shape[2], side)
    # fp32 is there for checking, not for speed, and its larger tiles would not fit in shared memory.
    launcher, tiling = (
        (tuned_kernel, {}) if q.is_cuda and q.element_size() == 2 else (kernel, {"QUERY_TILE": 64, "num_stages": 1})
    )
    launcher[lambda chosen: (triton.cdiv(queries, chosen["QUERY_TILE"]), HEADS, windows)](
        *(x.contiguous() for x in (q, k, v, terms)), output, **constants(q, k, side), **tiling, enable_fp_fusion=True
    )
    return output


@_attention.register_fake
def _(q: Tensor, k: Tensor, v: Tensor, terms: Tensor, side: int) -> Tensor:
    return q.new_empty(q.shape)


def attend(q: Tensor, k: Tensor, v: Tensor, positions: Positions) -> Tensor:
    terms = q.reshape(-1, q.shape[3] // HEADS) @ positions.offsets.T
    return _attention(q, k, v, terms, positions.side)
