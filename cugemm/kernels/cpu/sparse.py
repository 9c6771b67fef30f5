"""A convolution that multiplies only the inputs that are not zero, as most are after a late ReLU.

Each input picks a cache line of weights: [kernel row, kernel column, channel, line]. A group of
four such lines is interleaved in registers, for one dot product.

The stage lists the inputs that are not zero, pixel after pixel, each padded to whole groups. An
entry is the offset of its line as if the kernel began at column 0. So the list for one row of a
window is a single run, wherever the window is. In a dilated window each tap is a run.
"""

from typing import Any

import numpy as np
from llvmlite import ir
from numba import int32, types, uint8
from numba.extending import intrinsic

from cugemm.kernels.cpu.dot import DOTS
from cugemm.kernels.cpu.emitting import (
    INT32,
    broadcast,
    concatenate,
    pointer,
    prefetch_line,
    primitive,
    shuffle,
    split,
)
from cugemm.kernels.cpu.memory import load, record_at, store
from cugemm.kernels.cpu.parameters import (
    LINE_CHANNELS,
    PIXELS_OFFSET,
    SAMPLED_PIXELS,
    STAGE_OFFSET,
    SUMS_OFFSET,
    SUMS_ROW_BYTES,
)
from cugemm.kernels.cpu.target import ISA, inlined, kernel
from cugemm.kernels.cpu.task import BYTES, INTEGERS, TASK, finish, number_pixels, part_of
from cugemm.kernels.cpu.vector import Vector, splat

_GROUP = 4
_SCATTERING_PRIME = 1_000_003
_MAY_SATURATE = ISA.may_saturate
_SAFE_VALUE = 128  # two products of this and an int8 fit int16
_TOTALS = Vector(int32, LINE_CHANNELS)
_EIGHT_BYTES, _EIGHT_OFFSETS = Vector(uint8, 8), Vector(int32, 8)
_REGISTER = ir.VectorType(INT32, ISA.lanes)


@intrinsic
def _nonzero_bits(_: Any, value: Any) -> Any:
    def emit(_: Any, builder: Any, lanes: Any) -> Any:
        flags = builder.icmp_unsigned("!=", lanes, lanes.type(None))
        return builder.zext(builder.bitcast(flags, ir.IntType(value.lanes)), ir.IntType(64))

    return primitive(types.int64, (value,), emit)


@intrinsic
def _count_bits(_: Any, bits: Any) -> Any:
    return primitive(types.int64, (types.int64,), lambda _, builder, value: builder.ctpop(value))


def _interleave(builder: Any, bits: int, first: Any, second: Any) -> list[Any]:
    """Their low halves and their high halves, within each 128 bits as x86 does it."""
    count, run = 32 * ISA.lanes // bits, 128 // bits
    a, b = (builder.bitcast(x, ir.VectorType(ir.IntType(bits), count)) for x in (first, second))
    halves = np.arange(2 * count).reshape(2, -1, 2, run // 2).transpose(2, 1, 3, 0).reshape(2, -1)
    return [builder.bitcast(shuffle(builder, a, b, half), _REGISTER) for half in halves.tolist()]


@intrinsic
def _add_group(_: Any, totals: Any, weights: Any, offsets: Any, values: Any, ahead: Any) -> Any:
    def emit(
        _: Any, builder: Any, totals: Any, base: Any, offsets: Any, at: Any, ahead: Any
    ) -> Any:
        prefetch_line(builder, ahead, 0, level=2)
        places = [builder.load(pointer(builder, offsets, INT32, 4 * i)) for i in range(_GROUP)]
        lines = [builder.add(base, builder.zext(place, base.type)) for place in places]
        values = broadcast(builder, builder.load(pointer(builder, at, INT32)), ISA.lanes)
        earlier, sums = iter(split(builder, totals, ISA.lanes)), []
        for start in range(0, 64, 4 * ISA.lanes):
            rows = [builder.load(pointer(builder, line, _REGISTER, start)) for line in lines]
            halves = (_interleave(builder, 8, *rows[:2]), _interleave(builder, 8, *rows[2:]))
            for pair in zip(*halves, strict=True):
                for column in _interleave(builder, 16, *pair):
                    sums += DOTS[ISA.byte_dot](builder, [next(earlier)], [(values, [column])])
        return concatenate(builder, sums)

    return primitive(_TOTALS, (_TOTALS, *[types.intp] * 4), emit)


@kernel
def choose(step: Any, first: int, end: int, scratch: int) -> None:
    """Write 1 to `other` if at most `byte_limit` of the sampled values are not zero, else 0."""
    count, pixels = 0, step.source_height * step.source_width
    for index in range(SAMPLED_PIXELS):
        source = step.source + index * _SCATTERING_PRIME % pixels * step.source_stride
        for channel in range(0, step.source_channels, 16):
            count += _count_bits(_nonzero_bits(load(BYTES, source + channel)))
    store(step.other, uint8(count <= step.byte_limit))


@kernel
def _list_inputs(step: Any, top: int, bottom: int, starts: int) -> None:
    """`columns` has, for each mask of 8 bits, 64 times the place of each bit that is set."""
    offsets, values = starts + step.offsets_offset, starts + step.values_offset
    source = step.source + top * step.source_width * step.source_stride
    channels, places, count = step.source_channels, step.columns, 0
    for _ in range(top, bottom):
        for x in range(step.source_width):
            first, corner = count, 64 * x * channels
            store(starts, int32(first))
            for channel in range(0, channels, 8):
                mask = _nonzero_bits(load(_EIGHT_BYTES, source + channel))
                found = load(_EIGHT_OFFSETS, places + 32 * mask) + (corner + 64 * channel)
                store(offsets + 4 * count, found)
                count += _count_bits(mask)
            row = source - x * channels
            for entry in range(first, count):
                value = load(uint8, row + (load(int32, offsets + 4 * entry) >> 6))
                if _MAY_SATURATE and value > _SAFE_VALUE:  # it takes a second entry
                    store(offsets + 4 * count, load(int32, offsets + 4 * entry))
                    store(values + count, uint8(value - _SAFE_VALUE))
                    value, count = uint8(_SAFE_VALUE), count + 1
                store(values + entry, value)
            store(offsets + 4 * count, splat(_EIGHT_OFFSETS, corner))
            store(values + count, int32(0))
            count = (count + _GROUP - 1) & -_GROUP
            source, starts = source + step.source_stride, starts + 4
    store(starts, int32(count))


@inlined
def _source_row(step: Any, y: int, kernel_row: int) -> int:
    return y * step.stride_y - step.pad_top + kernel_row * step.dilation_y


@kernel
def _add_run(
    step: Any, first: int, end: int, tap: int, weights: int, starts: int, totals: int
) -> None:
    """A run is `block_width` taps of one row. `totals` is int32 [pixels, a line's channels]."""
    kernel_row, kernel_column = divmod(tap, step.kernel_width)
    first_left = kernel_column * step.dilation_x - step.pad_left
    width, column_bytes = step.source_width, 64 * step.source_channels
    offsets, values = starts + step.offsets_offset, starts + step.values_offset
    ahead, last_ahead = weights + step.depth, weights + 2 * step.depth
    top = max(_source_row(step, first, 0), 0)
    for y in range(first, end):
        row = _source_row(step, y, kernel_row)
        if not 0 <= row < step.source_height:
            continue
        row_starts = starts + 4 * (row - top) * width
        for x in range(step.target_width):
            left = x * step.stride_x + first_left
            entry = load(int32, row_starts + 4 * min(max(left, 0), width))
            right = min(max(left + step.block_width, 0), width)
            stop = load(int32, row_starts + 4 * right)
            at = totals + 4 * LINE_CHANNELS * ((y - first) * step.target_width + x)
            sums, lines = load(_TOTALS, at), weights - left * column_bytes
            ahead = min(ahead, last_ahead)
            while entry < stop:
                sums = _add_group(sums, lines, offsets + 4 * entry, values + entry, ahead)
                entry, ahead = entry + _GROUP, ahead + 64
            store(at, sums)


@kernel
def convolve(step: Any, first: int, end: int, scratch: int) -> None:
    """A band of target rows, for the channels of one line."""
    part, pixels = part_of(scratch), (end - first) * step.target_width
    totals = scratch + STAGE_OFFSET
    starts = totals + 4 * LINE_CHANNELS * pixels
    if record_at(TASK, scratch).fresh:
        number_pixels(scratch, first * step.target_width, pixels)
        bottom = min(_source_row(step, end - 1, step.kernel_height - 1) + 1, step.source_height)
        _list_inputs(step, max(_source_row(step, first, 0), 0), bottom, starts)
    for pixel in range(pixels):
        store(totals + 4 * LINE_CHANNELS * pixel, load(_TOTALS, step.table + 4 * part.channel))
    for run in range(step.kernel_height * step.kernel_width // step.block_width):
        weights = part.weights + run * step.depth
        _add_run(step, first, end, run * step.block_width, weights, starts, totals)
    sums = scratch + SUMS_OFFSET
    for channel in range(0, part.channels, 16):
        for pixel in range(pixels):
            row = load(INTEGERS, totals + 4 * (LINE_CHANNELS * pixel + channel))
            store(sums + pixel * SUMS_ROW_BYTES, row)
        finish(step, sums, scratch + PIXELS_OFFSET, pixels, part.channel + channel)
