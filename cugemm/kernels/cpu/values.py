"""The steps with an epilogue but no weights. Each makes float sums for 16 channels at a time."""

from typing import Any

from numba import float32, int32

from cugemm.kernels.cpu.memory import load, store
from cugemm.kernels.cpu.parameters import STAGE_OFFSET
from cugemm.kernels.cpu.runs import FLOAT_RUN, RUN_PIXELS, finish_run, stored_run
from cugemm.kernels.cpu.shortcuts import in_step
from cugemm.kernels.cpu.target import inlined, kernel
from cugemm.kernels.cpu.task import (
    FLOATS,
    INTEGERS,
    load_floats,
    load_integers,
    part_of,
    prepare_finish,
)
from cugemm.kernels.cpu.vector import convert, fma, splat


def _by_runs(make_sums: Any) -> Any:
    """A kernel from `make_sums(step, pixel, count, channel, staged)`, which gives a run."""

    @kernel
    def run(step: Any, first: int, end: int, scratch: int) -> None:
        part = part_of(scratch)
        for channel in range(part.channel, part.channel + part.channels, 16):
            prepare_finish(step, channel, 32)
            for pixel in range(first, end, RUN_PIXELS):
                sums = make_sums(step, pixel, end - pixel, channel, scratch + STAGE_OFFSET)
                finish_run(step, sums, pixel, end - pixel, channel)

    return run


@inlined
def _offset(step: Any, channel: int) -> Any:
    return convert(load(INTEGERS, step.table + 4 * channel), float32)


@inlined
def _centred(step: Any, pixel: int, count: int, channel: int, staged: int) -> Any:
    size, stride = step.source_size, step.source_stride
    stored = stored_run(step.source + pixel * stride + channel * size, stride, size)
    return stored + _offset(step, channel)


rescale = _by_runs(_centred)


@inlined
def _factor(step: Any, address: int) -> Any:
    return (load_floats(address, step.other_size) - step.other_zero_point) * step.scale


@_by_runs
@inlined
def multiply(step: Any, pixel: int, count: int, channel: int, staged: int) -> Any:
    """`columns` has the factor's pixel for each of the source's, unless it has only one."""
    values = _centred(step, pixel, count, channel, staged)
    other = step.other + channel * step.other_size
    if not step.columns:
        return values * _factor(step, other)
    for index in range(RUN_PIXELS):
        place = load(int32, step.columns + 4 * (pixel + index))
        store(staged + 64 * index, _factor(step, other + place * step.other_stride))
    return values * load(FLOAT_RUN, staged)


@inlined
def _row_sum(source: int, stride: int, size: int, count: int) -> Any:
    """Of integers, two at a time, which halves the chain of additions."""
    sums = load_integers(source, size) if count & 1 else splat(INTEGERS, 0)
    for index in range(count & 1, count, 2):
        at = source + index * stride
        sums = sums + in_step(load_integers(at, size) + load_integers(at + stride, size))
    return sums


@inlined
def _window_sum(step: Any, source: int, top: int, left: int, offset: Any) -> Any:
    size, stride, width = step.source_size, step.source_stride, step.source_width
    rows = max(0, min(top + step.kernel_height, step.source_height) - max(top, 0))
    columns = max(0, min(left + step.kernel_width, width) - max(left, 0))
    outside = step.kernel_height * step.kernel_width - rows * columns
    integers, floats = offset + outside * step.pad_value, splat(FLOATS, 0)
    source += (max(top, 0) * width + max(left, 0)) * stride
    for _ in range(rows):
        if size == 4:
            for column in range(columns):
                floats = floats + load(FLOATS, source + column * stride)
        else:
            integers = integers + _row_sum(source, stride, size, columns)
        source += width * stride
    return floats if size == 4 else convert(integers, float32)


@_by_runs
@inlined
def average_pool(step: Any, pixel: int, count: int, channel: int, staged: int) -> Any:
    source = step.source + channel * step.source_size
    offset = load(INTEGERS, step.table + 4 * channel)
    y, x = divmod(pixel, step.target_width)
    store(staged, splat(FLOAT_RUN, 0))  # stale integers would be denormals, which are slow on Intel
    for index in range(min(count, RUN_PIXELS)):
        top, left = y * step.stride_y - step.pad_top, x * step.stride_x - step.pad_left
        factor = load(float32, step.weights + 4 * (pixel + index))
        store(staged + 64 * index, _window_sum(step, source, top, left, offset) * factor)
        x += 1
        if x == step.target_width:
            y, x = y + 1, 0
    return load(FLOAT_RUN, staged)


@kernel
def _stretch(step: Any, row: int, channel: int, staged: int) -> None:
    """One source row at the target's width."""
    size, offset, columns = step.source_size, _offset(step, channel), step.columns
    source = step.source + row + channel * size
    for x in range(step.target_width):
        taps = columns + 12 * x
        left = load_floats(source + load(int32, taps), size) + offset
        right = load_floats(source + load(int32, taps + 4), size) + offset
        store(staged + 64 * x, fma(right - left, load(float32, taps + 8), left))


@kernel
def resize(step: Any, first: int, end: int, scratch: int) -> None:
    """Target rows, which share the stretched source rows that they lie between.

    Each entry of `rows` and `columns` is two int32 offsets in bytes, and a float32 share.
    """
    part, width = part_of(scratch), step.target_width
    upper, lower = scratch + STAGE_OFFSET, scratch + STAGE_OFFSET + 64 * width
    for channel in range(part.channel, part.channel + part.channels, 16):
        above = below = -1
        for y in range(first, end):
            taps = step.rows + 12 * y
            if load(int32, taps) == below:
                upper, lower, above, below = lower, upper, below, above
            if load(int32, taps) != above:
                above = load(int32, taps)
                _stretch(step, above, channel, upper)
            if load(int32, taps + 4) != below:
                below = load(int32, taps + 4)
                _stretch(step, below, channel, lower)
            for x in range(0, width, RUN_PIXELS):
                top, bottom = load(FLOAT_RUN, upper + 64 * x), load(FLOAT_RUN, lower + 64 * x)
                sums = fma(bottom - top, load(float32, taps + 8), top)
                finish_run(step, sums, y * width + x, width - x, channel)
