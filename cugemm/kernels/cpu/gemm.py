"""Any convolution as a matrix product, one block of pixels at a time.

A block's input patches are gathered into rows of `depth` bytes, unless the source's pixels
already are those rows.
"""

from typing import Any

from numba import int16, uint8

from cugemm.kernels.cpu.epilogue import finish, number_pixels
from cugemm.kernels.cpu.memory import BYTES, copy, fill
from cugemm.kernels.cpu.parameters import (
    PEAKS_OFFSET,
    PIXELS_OFFSET,
    STAGE_OFFSET,
    SUMS_OFFSET,
    SUMS_PLANE_BYTES,
    SUMS_ROW_BYTES,
)
from cugemm.kernels.cpu.target import ISA, inlined, kernel
from cugemm.kernels.cpu.tile import ROWS, multiplier
from cugemm.kernels.cpu.vector import convert, largest, load, maximum, splat, store

_WORDS = ISA.multiplies_words
_TILE_CHANNELS = ISA.tile_channels

if _WORDS:
    _multiply_words = multiplier("vpmaddwd", 16, unroll=2)
    _multiply_fused_1, _multiply_fused_2, _multiply_fused_4 = (
        multiplier("vpmaddubsw", 16, unroll=4, fused=fused) for fused in (1, 2, 4)
    )
else:
    _multiply_16, _multiply_32, _multiply_48 = (multiplier(ISA.dot, n) for n in (16, 32, 48))


@inlined
def _block_pixels(step: Any, block: int) -> tuple[int, int]:
    first = block * step.block_size
    return first, min(step.block_size, step.target_height * step.target_width - first)


@inlined
def _rows(step: Any, first: int, scratch: int) -> tuple[int, int]:
    """The address of the block's first row of bytes, and the stride."""
    if step.in_place:
        return step.source + first * step.source_stride, step.source_stride
    return scratch + STAGE_OFFSET, step.depth


@inlined
def _word_rows(step: Any, scratch: int) -> int:
    return scratch + STAGE_OFFSET + (0 if step.in_place else step.block_size * step.depth + 64)


@kernel
def _gather(step: Any, first: int, count: int, rows: int) -> None:
    """im2col. Copies may run on by 15 bytes, so they go in rising order."""
    channels, stride, pad_value = step.source_channels, step.source_stride, step.pad_value
    height, width, depth = step.source_height, step.source_width, step.depth
    kernel_height, kernel_width = step.kernel_height, step.kernel_width
    dilation_y, dilation_x, stride_x = step.dilation_y, step.dilation_x, step.stride_x
    source, pad_left, target_width = step.source, step.pad_left, step.target_width
    run_bytes, row_bytes = kernel_width * channels, width * stride
    taps_touch = stride == channels and dilation_x == 1
    y, x = divmod(first, target_width)
    while count > 0:
        top = y * step.stride_y - step.pad_top
        rows_inside = top >= 0 and top + (kernel_height - 1) * dilation_y < height
        end = min(target_width, x + count)
        for column in range(x, end):
            left = column * stride_x - pad_left
            corner = source + top * row_bytes + left * stride
            if taps_touch and rows_inside and left >= 0 and left + kernel_width <= width:
                for i in range(kernel_height):
                    copy(rows + i * run_bytes, corner + i * dilation_y * row_bytes, run_bytes)
            else:
                for i in range(kernel_height):
                    for j in range(kernel_width):
                        down, right = i * dilation_y, j * dilation_x
                        tap = rows + i * run_bytes + j * channels
                        if 0 <= top + down < height and 0 <= left + right < width:
                            copy(tap, corner + down * row_bytes + right * stride, channels)
                        else:
                            fill(tap, pad_value, channels)
            rows += depth
        count -= end - x
        y, x = y + 1, 0


@kernel
def _measure_and_widen(step: Any, rows: int, stride: int, count: int, scratch: int) -> None:
    """Note each tile's largest byte, and copy to int16 those that vpmaddubsw could saturate on."""
    depth, limit, words = step.depth, step.byte_limit, _word_rows(step, scratch)
    for tile in range(0, count, ROWS):
        start = rows + tile * stride
        peak = uint8(255)
        if limit >= 0:
            peaks = splat(BYTES, 0)
            for k in range(0, depth, 16):
                for row in range(ROWS):
                    peaks = maximum(peaks, load(BYTES, start + row * stride + k))
            peak = largest(peaks)
        store(scratch + PEAKS_OFFSET + tile, peak)
        if peak > limit:
            for row in range(ROWS):
                for k in range(0, depth, 16):
                    values = convert(load(BYTES, start + row * stride + k), int16)
                    store(words + 2 * ((tile + row) * depth + k), values)


@kernel
def stage(step: Any, block: int, scratch: int) -> None:
    first, count = _block_pixels(step, block)
    number_pixels(scratch, first, count)
    rows, stride = _rows(step, first, scratch)
    if not step.in_place:
        _gather(step, first, count, rows)
    if _WORDS:
        _measure_and_widen(step, rows, stride, count, scratch)


@kernel
def compute(step: Any, part: Any, block: int, scratch: int) -> None:
    first, count = _block_pixels(step, block)
    rows, stride = _rows(step, first, scratch)
    depth, weights, start = step.depth, part.weights, step.table + 4 * part.channel
    for tile in range(0, count, ROWS):
        source, sums = rows + tile * stride, scratch + SUMS_OFFSET + tile * SUMS_ROW_BYTES
        if _WORDS:
            # The smaller the activations, the more products fit in int16 before it must widen.
            peak = load(uint8, scratch + PEAKS_OFFSET + tile)
            if peak > step.byte_limit:
                words = _word_rows(step, scratch) + 2 * tile * depth
                _multiply_words(words, 2 * depth, 8, part.word_weights, depth >> 2, start, sums)
            elif peak <= part.limit_4:
                _multiply_fused_4(source, stride, 16, weights, depth >> 4, start, sums)
            elif peak <= part.limit_2:
                _multiply_fused_2(source, stride, 16, weights, depth >> 4, start, sums)
            else:
                _multiply_fused_1(source, stride, 16, weights, depth >> 4, start, sums)
        elif _TILE_CHANNELS == 16 or part.channels == 16:
            _multiply_16(source, stride, 4, weights, depth >> 2, start, sums)
        elif part.channels == 32:
            _multiply_32(source, stride, 4, weights, depth >> 2, start, sums)
        else:
            _multiply_48(source, stride, 4, weights, depth >> 2, start, sums)
    for plane in range(part.channels >> 4):
        sums = scratch + SUMS_OFFSET + plane * SUMS_PLANE_BYTES
        finish(step, sums, scratch + PIXELS_OFFSET, count, part.channel + 16 * plane)
