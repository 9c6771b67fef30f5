"""The steps that pick stored values and compute nothing."""

from typing import Any

from numba import float32, from_dtype, int16, int32, uint8

from cugemm.kernels.cpu.memory import copy, fill, load, record_at, store
from cugemm.kernels.cpu.parameters import PIECE, STAGE_OFFSET
from cugemm.kernels.cpu.runs import RUN_PIXELS, load_run, store_run
from cugemm.kernels.cpu.shortcuts import shuffle_bytes
from cugemm.kernels.cpu.target import inlined, kernel
from cugemm.kernels.cpu.task import BYTES, WORDS
from cugemm.kernels.cpu.vector import Vector, convert, if_greater, maximum, splat

_BYTE_RUN = Vector(uint8, 16 * RUN_PIXELS)
_PIECE, _PIECE_BYTES = from_dtype(PIECE), PIECE.itemsize


@inlined
def _largest(kind: Any, source: int, stride: int, count: int) -> Any:
    best = load(kind, source)
    for index in range(1, count):
        best = maximum(best, load(kind, source + index * stride))
    return best


def _max_pooler(element: Any) -> Any:
    line, quarter = (Vector(element, bits // element.bitwidth) for bits in (512, 128))

    @inlined
    def largest_of(target: int, source: int, stride: int, count: int, size_bytes: int) -> None:
        whole = size_bytes & -64
        for k in range(0, whole, 64):
            store(target + k, _largest(line, source + k, stride, count))
        for k in range(whole, size_bytes, 16):
            store(target + k, _largest(quarter, source + k, stride, count))

    @kernel
    def max_pool(step: Any, first: int, end: int, scratch: int) -> None:
        """Target rows: down the window's rows first, then across."""
        size, stride, width = step.pixel_bytes, step.source_stride, step.source_width
        columns, target_stride = scratch + STAGE_OFFSET, step.target_stride
        stride_x, kernel_width = step.stride_x, step.kernel_width
        target = step.target + first * step.target_width * target_stride
        for y in range(first, end):
            top = y * step.stride_y - step.pad_top
            rows = min(top + step.kernel_height, step.source_height) - max(top, 0)
            source = step.source + max(top, 0) * width * stride
            pieces, piece_bytes = (1, width * size) if stride == size else (width, size)
            for x in range(pieces):
                at = source + x * stride
                largest_of(columns + x * size, at, width * stride, rows, piece_bytes)
            left = -step.pad_left
            for _ in range(step.target_width):
                count = min(left + kernel_width, width) - max(left, 0)
                largest_of(target, columns + max(left, 0) * size, size, count, size)
                left, target = left + stride_x, target + target_stride

    return max_pool


max_pool_bytes, max_pool_words, max_pool_floats = map(_max_pooler, (uint8, int16, float32))


@kernel
def move_pixels(step: Any, first: int, end: int, scratch: int) -> None:
    """Target rows. `rows` and `columns` are int32 offsets in bytes, or -1 for the filling."""
    size, stride, source, columns = step.pixel_bytes, step.target_stride, step.source, step.columns
    target = step.target + first * step.target_width * stride
    for y in range(first, end):
        row = load(int32, step.rows + 4 * y)
        for x in range(step.target_width):
            column = load(int32, columns + 4 * x)
            if row | column < 0:
                fill(target, step.pad_value, size)
            else:
                copy(target, source + row + column, size)
            target += stride


@kernel
def move_channels(step: Any, first: int, end: int, scratch: int) -> None:
    """Each 16 bytes of the target are put together from the next PIECE records of `table`."""
    source_stride, target_stride = step.source_stride, step.target_stride
    for pixel in range(first, end, RUN_PIXELS):
        source, target = step.source + pixel * source_stride, step.target + pixel * target_stride
        record, moved = step.table, splat(_BYTE_RUN, 0)
        for _ in range(step.depth):
            piece = record_at(_PIECE, record)
            run = load_run(BYTES, source + piece.offset, source_stride)
            moved = moved | shuffle_bytes(run, splat(_BYTE_RUN, load(BYTES, record)))
            if piece.is_last:
                store_run(target, target_stride, end - pixel, moved)
                target, moved = target + 16, splat(_BYTE_RUN, 0)
            record += _PIECE_BYTES


@inlined
def _look_up(table: int, run: Any) -> Any:
    """A byte's entry is the XOR of its column in the rows up to its own, within its half."""
    index, low, high = run & 127, splat(_BYTE_RUN, 0), splat(_BYTE_RUN, 0)
    for row in range(8):
        low = low ^ shuffle_bytes(splat(_BYTE_RUN, load(BYTES, table + 16 * row)), index)
        high = high ^ shuffle_bytes(splat(_BYTE_RUN, load(BYTES, table + 16 * row + 128)), index)
        index = index - 16
    return if_greater(run, 127, high, low)


@kernel
def lookup(step: Any, first: int, end: int, scratch: int) -> None:
    """`table` is two halves of eight rows, each row XORed with the one before it."""
    source_stride, target_stride = step.source_stride, step.target_stride
    for pixel in range(first, end, RUN_PIXELS):
        source, target = step.source + pixel * source_stride, step.target + pixel * target_stride
        for channel in range(0, step.target_channels, 16):
            run = _look_up(step.table, load_run(BYTES, source + channel, source_stride))
            store_run(target + channel, target_stride, end - pixel, run)


@kernel
def lookup_one_by_one(step: Any, first: int, end: int, scratch: int) -> None:
    """For a build that may have no instruction to shuffle bytes."""
    table = step.table
    for pixel in range(first, end):
        source = step.source + pixel * step.source_stride
        target = step.target + pixel * step.target_stride
        for channel in range(step.target_channels):
            store(target + channel, load(uint8, table + load(uint8, source + channel)))


@kernel
def split_words(step: Any, first: int, end: int, scratch: int) -> None:
    """A uint16 map's low bytes to the target, and its high bytes to `other`."""
    source, low, high = step.source, step.target, step.other
    channels, stride = step.target_channels, step.source_stride
    for pixel in range(first, end):
        for channel in range(0, channels, 16):
            words, at = load(WORDS, source + pixel * stride + 2 * channel), pixel * channels
            store(low + at + channel, convert(words, uint8))
            store(high + at + channel, convert((words >> 8) + 128, uint8))
