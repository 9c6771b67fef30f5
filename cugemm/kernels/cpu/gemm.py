"""Any convolution as a matrix product, one block of pixels at a time.

Most register tiles read their patches straight from the source, through a table of offsets. Those
that touch the padding or span two rows are first gathered into rows of `depth` bytes.
"""

from typing import Any

import numba
from numba import int16, int32, uint8

from cugemm.kernels.cpu.epilogue import finish, number_pixels
from cugemm.kernels.cpu.isa import TILE_ROWS
from cugemm.kernels.cpu.memory import BYTES, copy, fill, load, record_at, store
from cugemm.kernels.cpu.parameters import (
    PIXELS_OFFSET,
    STAGE_OFFSET,
    SUMS_OFFSET,
    SUMS_PLANE_BYTES,
    SUMS_ROW_BYTES,
    TILE,
    TILES_OFFSET,
)
from cugemm.kernels.cpu.target import ISA, inlined, kernel, spliced
from cugemm.kernels.cpu.tile import for_any_width, multiplier
from cugemm.kernels.cpu.vector import Vector, convert, largest, maximum, splat

_MAY_SATURATE = ISA.may_saturate
_TILE, _TILE_BYTES = numba.from_dtype(TILE), TILE.itemsize
_STEP = Vector(uint8, 4)


@kernel
def _gather(step: Any, y: int, x: int, count: int, rows: int) -> None:
    """im2col. Copies may run on by 15 bytes, so they go in rising order."""
    channels, stride, pad_value = step.source_channels, step.source_stride, step.pad_value
    height, width = step.source_height, step.source_width
    kernel_height, kernel_width = step.kernel_height, step.kernel_width
    dilation_y, dilation_x = step.dilation_y, step.dilation_x
    run_bytes = kernel_width * channels
    taps_touch = stride == channels and dilation_x == 1
    for _ in range(count):
        top, left = y * step.stride_y - step.pad_top, x * step.stride_x - step.pad_left
        for i in range(kernel_height):
            row = top + i * dilation_y
            start = step.source + (row * width + left) * stride
            if not 0 <= row < height:
                fill(rows, pad_value, run_bytes)
            elif taps_touch and 0 <= left <= width - kernel_width:
                copy(rows, start, run_bytes)
            else:
                for j in range(kernel_width):
                    if 0 <= left + j * dilation_x < width:
                        copy(rows + j * channels, start + j * dilation_x * stride, channels)
                    else:
                        fill(rows + j * channels, pad_value, channels)
            rows += run_bytes
        x += 1
        if x == step.target_width:
            y, x = y + 1, 0


@inlined
def _peak(tile: Any, depth: int) -> int:
    corner, pixel_bytes, peaks = tile.corner, tile.pixel_bytes, splat(BYTES, 0)
    for place in range(tile.offsets, tile.offsets + depth, 16):
        at = corner + load(int32, place)
        for row in range(TILE_ROWS):
            peaks = maximum(peaks, load(BYTES, at + row * pixel_bytes))
    return largest(peaks)


@inlined
def _widen(kind: Any, run_bytes: int, tile: Any, depth: int, words: int) -> None:
    corner, pixel_bytes, offsets = tile.corner, tile.pixel_bytes, tile.offsets
    for k in range(0, depth, run_bytes):
        at = corner + load(int32, offsets + k)
        for row in range(TILE_ROWS):
            store(words + 2 * (row * depth + k), convert(load(kind, at + row * pixel_bytes), int16))


@inlined
def _widen_if_needed(step: Any, tile: Any, words: int) -> None:
    """Note the tile's largest byte, and move it to int16 if vpmaddubsw could saturate on that."""
    depth = step.depth
    if step.source_channels & 15:
        tile.peak = 255
        _widen(_STEP, 4, tile, depth, words)
    else:
        tile.peak = _peak(tile, depth)
        if tile.peak <= step.byte_limit:
            return
        _widen(BYTES, 16, tile, depth, words)
    tile.corner = words


@kernel
def stage(step: Any, first: int, count: int, scratch: int) -> None:
    number_pixels(scratch, first, count)
    depth, stride, width = step.depth, step.source_stride, step.target_width
    rows, record = scratch + STAGE_OFFSET, scratch + TILES_OFFSET
    words = rows + step.block_size * depth + 64
    source, source_width, tap_offsets = step.source, step.source_width, step.tap_offsets
    stride_y, stride_x, pad_top, pad_left = (
        step.stride_y,
        step.stride_x,
        step.pad_top,
        step.pad_left,
    )
    pointwise, last_top, last_left = step.pointwise, step.last_top, step.last_left
    y, x = divmod(first, width)
    for pixel in range(0, count, TILE_ROWS):
        tile = record_at(_TILE, record)
        top, left = y * stride_y - pad_top, x * stride_x - pad_left
        if pointwise or (0 <= top <= last_top and 0 <= left <= last_left):
            tile.corner = source + (top * source_width + left) * stride
            tile.pixel_bytes, tile.offsets = stride_x * stride, tap_offsets
        else:
            _gather(step, y, x, min(TILE_ROWS, count - pixel), rows)
            tile.corner, tile.pixel_bytes, tile.offsets = rows, depth, step.row_offsets
            rows += TILE_ROWS * depth
        if _MAY_SATURATE:
            _widen_if_needed(step, tile, words + 2 * pixel * depth)
        record += _TILE_BYTES
        x += TILE_ROWS
        while x >= width:
            y, x = y + 1, x - width


def _exact_multiplier(channels: int) -> Any:
    """Make `multiply(step, part, tile, start, sums)`."""
    if not _MAY_SATURATE:
        by_step, by_four = (
            multiplier(ISA.byte_dot, channels, unroll=unroll, scattered=True) for unroll in (1, 4)
        )

        @inlined
        def multiply(step: Any, part: Any, tile: Any, start: int, sums: int) -> None:
            source = (tile.corner, tile.pixel_bytes, tile.offsets, step.depth)
            if step.source_channels & 15:
                by_step(*source, part.weights, 0, start, sums)
            else:
                by_four(*source, part.weights, 0, start, sums)

        return multiply

    on_words = multiplier(ISA.word_dot, channels, unroll=2)
    fused_1, fused_2, fused_4 = (
        multiplier(ISA.byte_dot, channels, unroll=4, fused=fused, scattered=True)
        for fused in (1, 2, 4)
    )

    @inlined
    def multiply_by_peak(step: Any, part: Any, tile: Any, start: int, sums: int) -> None:
        # The smaller the activations, the more products fit in int16 before it must widen.
        source = (tile.corner, tile.pixel_bytes, tile.offsets, step.depth)
        if tile.peak > step.byte_limit:
            word_bytes = 2 * step.depth
            on_words(tile.corner, word_bytes, 0, word_bytes, part.word_weights, 0, start, sums)
        elif tile.peak <= part.limit_4:
            fused_4(*source, part.weights, 0, start, sums)
        elif tile.peak <= part.limit_2:
            fused_2(*source, part.weights, 0, start, sums)
        else:
            fused_1(*source, part.weights, 0, start, sums)

    return multiply_by_peak


def _sums_maker(channels: int) -> Any:
    multiply = _exact_multiplier(channels)

    @kernel
    def make_sums(step: Any, part: Any, count: int, scratch: int) -> None:
        record, sums = scratch + TILES_OFFSET, scratch + SUMS_OFFSET
        start = step.table + 4 * part.channel
        for pixel in range(0, count, TILE_ROWS):
            multiply(step, part, record_at(_TILE, record), start, sums + pixel * SUMS_ROW_BYTES)
            record += _TILE_BYTES

    return make_sums


_make_sums = for_any_width(_sums_maker)


@spliced
def compute(step: Any, part: Any, count: int, scratch: int) -> None:
    _make_sums(part.channels, step, part, count, scratch)
    for plane in range(part.channels >> 4):
        sums = scratch + SUMS_OFFSET + plane * SUMS_PLANE_BYTES
        finish(step, sums, scratch + PIXELS_OFFSET, count, part.channel + 16 * plane)
