"""Any convolution as a matrix product, one block of pixels at a time.

Most register tiles read their patches straight from the source, through a table of offsets. Those
that touch the padding or span two rows are first gathered into rows of `depth` bytes.
"""

from functools import partial
from typing import Any

from numba import int16, int32, uint8

from cugemm.kernels.cpu.atomics import call_kernel
from cugemm.kernels.cpu.isa import TILE_ROWS
from cugemm.kernels.cpu.memory import copy, fill, load, prefetch, record_at, store
from cugemm.kernels.cpu.parameters import (
    PIXELS_OFFSET,
    STAGE_OFFSET,
    SUMS_OFFSET,
    SUMS_PLANE_BYTES,
    SUMS_ROW_BYTES,
    TILES_OFFSET,
)
from cugemm.kernels.cpu.target import ISA, inlined, kernel
from cugemm.kernels.cpu.task import (
    BYTES,
    TASK,
    TILE,
    TILE_BYTES,
    finish,
    number_pixels,
    part_of,
    prepare_finish,
)
from cugemm.kernels.cpu.tile import for_any_width, multiplier
from cugemm.kernels.cpu.vector import Vector, convert, largest, maximum, splat

_MAY_SATURATE = ISA.may_saturate
_STEP = Vector(uint8, 4)
_SOURCE_AHEAD_PIXELS = 4 * TILE_ROWS  # measured on Zen 5


@kernel
def gather(step: Any, y: int, x: int, count: int, rows: int) -> None:
    """im2col. Copies may run on by 15 bytes, so they go in rising order."""
    size, stride, pad_value = step.pixel_bytes, step.source_stride, step.pad_value
    height, width = step.source_height, step.source_width
    kernel_height, kernel_width = step.kernel_height, step.kernel_width
    dilation_y, dilation_x = step.dilation_y, step.dilation_x
    run_bytes = kernel_width * size
    taps_touch = stride == size and dilation_x == 1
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
                        copy(rows + j * size, start + j * dilation_x * stride, size)
                    else:
                        fill(rows + j * size, pad_value, size)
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
def widen_if_needed(step: Any, tile: Any, pixel: int, scratch: int) -> None:
    """Note the tile's largest byte, and move it to int16 if vpmaddubsw could saturate on that."""
    if not _MAY_SATURATE or step.source_size != 1:
        return
    depth = step.depth
    words = scratch + STAGE_OFFSET + (step.block_size + 2 * pixel) * depth + 64
    if step.pixel_bytes & 15:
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
        tile = record_at(TILE, record)
        top, left = y * stride_y - pad_top, x * stride_x - pad_left
        if pointwise or (0 <= top <= last_top and 0 <= left <= last_left):
            tile.corner = source + (top * source_width + left) * stride
            tile.pixel_bytes, tile.offsets = stride_x * stride, tap_offsets
        else:
            gather(step, y, x, min(TILE_ROWS, count - pixel), rows)
            tile.corner, tile.pixel_bytes, tile.offsets = rows, depth, step.row_offsets
            rows += TILE_ROWS * depth
        widen_if_needed(step, tile, pixel, scratch)
        record += TILE_BYTES
        x += TILE_ROWS
        while x >= width:
            y, x = y + 1, x - width


def _ahead(channels: int) -> int:
    """How many bytes of the next weights a turn asks for: about an eighth of what it reads."""
    return 64 * ((channels + 16) // 32)


def _plain_multiplier(dot: str, channels: int) -> Any:
    """Make `multiply(step, part, tile, ahead, start, sums)`."""
    by_step = multiplier(dot, channels, scattered=True)
    by_four = multiplier(dot, channels, unroll=4, scattered=True, ahead_bytes=_ahead(channels))

    @inlined
    def multiply(step: Any, part: Any, tile: Any, ahead: int, start: int, sums: int) -> None:
        source = (tile.corner, tile.pixel_bytes, tile.offsets, step.depth)
        if step.pixel_bytes & 15:
            by_step(*source, part.weights, 0, start, sums)
        else:
            by_four(*source, part.weights, ahead, start, sums)

    return multiply


def _saturating_multiplier(channels: int) -> Any:
    on_words = multiplier(ISA.word_dot, channels, unroll=2)
    fused_1, fused_2, fused_4 = (
        multiplier(ISA.byte_dot, channels, unroll=4, fused=fused, scattered=True)
        for fused in (1, 2, 4)
    )

    @inlined
    def multiply_by_peak(
        step: Any, part: Any, tile: Any, ahead: int, start: int, sums: int
    ) -> None:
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


@inlined
def _prefetch_ends(step: Any, pixels: int, channel: int) -> None:
    """Ask for the lines of a tile's target and residual, before the epilogue needs them."""
    target = step.target + channel * step.target_size
    residual = step.residual + channel * step.residual_size
    for row in range(TILE_ROWS):
        pixel = load(int32, pixels + 4 * row)
        prefetch(target + pixel * step.target_stride)
        if step.residual:
            prefetch(residual + pixel * step.residual_stride)


def _sums_maker(dot: str, channels: int) -> Any:
    saturates = _MAY_SATURATE and dot == ISA.byte_dot
    multiply = _saturating_multiplier(channels) if saturates else _plain_multiplier(dot, channels)

    ahead_bytes = _ahead(channels)

    @kernel
    def make_sums(step: Any, part: Any, count: int, streams: bool, scratch: int) -> None:
        """If it `streams`, the tiles ask for the source that follows in place of weights."""
        record, sums = scratch + TILES_OFFSET, scratch + SUMS_OFFSET
        start = step.table + 4 * part.channel
        # Weights were last read an inference ago. Unless asked for early, they stall a first tile.
        ahead, last_ahead = part.ahead, part.ahead + part.ahead_bytes
        for pixel in range(0, count, TILE_ROWS):
            tile = record_at(TILE, record)
            _prefetch_ends(step, scratch + PIXELS_OFFSET + 4 * pixel, part.channel)
            if streams:
                ahead = tile.corner + _SOURCE_AHEAD_PIXELS * tile.pixel_bytes
            multiply(step, part, tile, ahead, start, sums + pixel * SUMS_ROW_BYTES)
            ahead = min(ahead + (step.depth >> 4) * ahead_bytes, last_ahead)
            record += TILE_BYTES

    return make_sums


def _convolver(dot: str, widest: int) -> Any:
    make_sums = for_any_width(partial(_sums_maker, dot), widest)

    @kernel
    def convolve(step: Any, first: int, end: int, scratch: int) -> None:
        part, count = part_of(scratch), end - first
        fresh = record_at(TASK, scratch).fresh
        if fresh:
            call_kernel(step.stage, (step, first, count, scratch))
        prepare_finish(step, part.channel, part.channels)
        # Only the first block waits for its weights, and only the last is followed by others.
        streams = bool(step.pointwise and fresh) and first > 0 and end < step.total
        make_sums(part.channels, step, part, count, streams, scratch)
        for done in range(0, part.channels, step.finish_channels):
            sums = scratch + SUMS_OFFSET + (done >> 4) * SUMS_PLANE_BYTES
            finish(step, sums, scratch + PIXELS_OFFSET, count, part.channel + done)

    return convolve


on_bytes = _convolver(ISA.byte_dot, ISA.tile_channels)
on_words = _convolver(ISA.word_dot, ISA.tile_channels)
on_floats = _convolver("fma", ISA.matmul_columns)
