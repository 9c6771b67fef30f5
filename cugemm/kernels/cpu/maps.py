"""Steps with no multiplies between one feature map and the next."""

from typing import Any

from numba import int32

from cugemm.kernels.cpu.epilogue import INTEGERS, finish, number_pixels
from cugemm.kernels.cpu.memory import BYTES, copy, load, store
from cugemm.kernels.cpu.parameters import PIXELS_OFFSET, STAGE_OFFSET, SUMS_OFFSET, SUMS_ROW_BYTES
from cugemm.kernels.cpu.target import inlined, kernel
from cugemm.kernels.cpu.vector import convert, maximum


@kernel
def rescale(step: Any, first: int, count: int, scratch: int) -> None:
    stride, sums = step.source_stride, scratch + SUMS_OFFSET
    number_pixels(scratch, first, count)
    for channel in range(0, step.target_channels, 16):
        source, offset = step.source + channel, load(INTEGERS, step.table + 4 * channel)
        for row in range(count):
            values = convert(load(BYTES, source + (first + row) * stride), int32)
            store(sums + row * SUMS_ROW_BYTES, values + offset)
        finish(step, sums, scratch + PIXELS_OFFSET, count, channel)


@inlined
def _largest_of(target: int, source: int, stride: int, count: int, channels: int) -> None:
    copy(target, source, channels)
    for index in range(1, count):
        for k in range(0, channels, 16):
            other = load(BYTES, source + index * stride + k)
            store(target + k, maximum(load(BYTES, target + k), other))


@kernel
def max_pool(step: Any, y: int, scratch: int) -> None:
    """One target row: down the window's rows first, then across."""
    channels, stride, width = step.source_channels, step.source_stride, step.source_width
    top = y * step.stride_y - step.pad_top
    rows = min(top + step.kernel_height, step.source_height) - max(top, 0)
    source, columns = step.source + max(top, 0) * width * stride, scratch + STAGE_OFFSET
    for x in range(width):
        _largest_of(columns + x * channels, source + x * stride, width * stride, rows, channels)
    for x in range(step.target_width):
        left = x * step.stride_x - step.pad_left
        count = min(left + step.kernel_width, width) - max(left, 0)
        target = step.target + (y * step.target_width + x) * step.target_stride
        _largest_of(target, columns + max(left, 0) * channels, channels, count, channels)


@kernel
def upsample(step: Any, y: int) -> None:
    """One target row. The strides hold the factors."""
    channels, repeats, target_stride = step.source_channels, step.stride_x, step.target_stride
    source = step.source + y // step.stride_y * step.source_width * step.source_stride
    target = step.target + y * step.target_width * target_stride
    for _ in range(step.source_width):
        for _ in range(repeats):
            copy(target, source, channels)
            target += target_stride
        source += step.source_stride
