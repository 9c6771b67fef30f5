"""Weights and epilogue numbers, laid out as conv.cu reads them."""

import numpy as np

from cugemm.kernels.cuda.tiles import UNIT_BYTES, Layout
from cugemm.kernels.packing import pack
from cugemm.plan import Conv, Epilogue


def tap_rows(step: Conv) -> np.ndarray:
    """uint8 [n, taps, depth bytes]. A thin source's tap is a kernel row, filled to whole units."""
    rows = np.ascontiguousarray(step.weights).view(np.uint8)
    if rows.shape[3] % UNIT_BYTES == 0:
        return rows.reshape(len(rows), -1, rows.shape[3])
    rows = rows.reshape(*rows.shape[:2], -1)
    return np.pad(rows, [(0, 0), (0, 0), (0, -rows.shape[2] % UNIT_BYTES)])


def _warp_order(warp_channels: int, writes_bytes: bool) -> np.ndarray:
    """The channel that each of a warp's weight rows makes; the twin of `write_tile`."""
    order = np.empty(warp_channels, np.intp)
    first, lanes = 0, np.arange(4)
    while left := warp_channels // 4 - first:
        run = 8 if writes_bytes and left >= 8 else 4
        for j in range(first, first + run):
            order[8 * (j // 2) + 2 * lanes + j % 2] = 4 * first + run * lanes + j - first
        first += run
    return order


def _tiled(matrix: np.ndarray, channels: int, warps: int, writes_bytes: bool) -> np.ndarray:
    """uint8 [n, k] to [tile, unit, row, 16], with each warp's rows in its own order."""
    order = _warp_order(channels // warps, writes_bytes)
    rows = np.add.outer(np.arange(0, channels, len(order)), order).ravel()
    return pack(matrix, channels, UNIT_BYTES).take(rows, axis=2)


def weights(rows: np.ndarray, layout: Layout, writes_bytes: bool) -> np.ndarray:
    """`tap_rows` as one run for each slice of each block, in the order of their use."""
    tile = layout.tile
    if not tile.walks_taps:
        rows = rows.reshape(*rows.shape[:2], -1, tile.planes * UNIT_BYTES).transpose(0, 2, 1, 3)
    matrix = rows.reshape(len(rows), -1)
    return _tiled(matrix, tile.block.channels, tile.block.warps_n, writes_bytes)


def next_weights(step: Conv, layout: Layout, writes_bytes: bool) -> np.ndarray:
    """A 1x1 convolution's weights, as deep as the tile that is handed to it."""
    block, matrix = layout.tile.block, tap_rows(step)[:, 0]
    matrix = np.pad(matrix, [(0, 0), (0, block.channels - matrix.shape[1])])
    return _tiled(matrix, layout.next_channels, block.warps_n, writes_bytes)


def epilogue_table(rule: Epilogue, tile_channels: int) -> np.ndarray:
    """A `Quad` of epilogue.cuh for every four channels, with zeros to fill the last tile."""
    fields = (rule.sum_offset, rule.scale, rule.bias, rule.inverse_step, rule.zero_point)
    words = np.stack([field.view(np.uint32) for field in fields])
    words = np.pad(words, [(0, 0), (0, -words.shape[1] % tile_channels)])
    return np.ascontiguousarray(words.reshape(len(fields), -1, 4).transpose(1, 0, 2))
