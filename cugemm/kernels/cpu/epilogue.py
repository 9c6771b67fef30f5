"""From a block's int32 sums, still in the first-level cache, to the target's pixels."""

from typing import Any

from numba import float32, int32, uint8

from cugemm.kernels.cpu.arithmetic import round_to_bytes, silu
from cugemm.kernels.cpu.memory import BYTES, gatherer, load, store
from cugemm.kernels.cpu.parameters import CHANNELS, PIXELS_OFFSET, SUMS_ROW_BYTES
from cugemm.kernels.cpu.shortcuts import in_step, positive_part
from cugemm.kernels.cpu.target import ISA, inlined, kernel
from cugemm.kernels.cpu.vector import (
    Vector,
    convert,
    fma,
    if_greater,
    lane_numbers,
    minimum,
    picker,
    runs_of_16,
    splat,
)
from cugemm.plan import Activation

INTEGERS = Vector(int32, 16)
_FLOATS = Vector(float32, 16)
_CHANNELS_BYTES = CHANNELS.itemsize
_SCALE, _BIAS, _INVERSE_STEP, _ZERO_POINT = range(0, _CHANNELS_BYTES, 64)

# As many pixels at once as there are registers for, to cover the arithmetic's latency.
_PIXELS = 8 if ISA.lanes == 16 else 2
_SUMS = Vector(int32, 16 * _PIXELS)
_STORED = Vector(uint8, 16 * _PIXELS)
_repeat = picker(list(range(16)) * _PIXELS)
_gather_pixels = gatherer(BYTES, _PIXELS)


@inlined
def _for_each_pixel(kind: Any, address: int) -> Any:
    value = load(kind, address)
    return _repeat(value, value)


@inlined
def number_pixels(scratch: int, first: int, count: int) -> None:
    """Note that the block's sums belong to `count` consecutive target pixels."""
    for start in range(0, count, 16):
        rows = lane_numbers(INTEGERS) + start
        store(scratch + PIXELS_OFFSET + 4 * start, if_greater(count, rows, rows + first, -1))


@kernel
def finish(step: Any, sums: int, pixels: int, count: int, channel: int) -> None:
    """Twin of reference.epilogue, for int32 [count, 16] sums that include their offset.

    `pixels` lists where each row goes, up to a multiple of 16. A negative entry drops its row.
    """
    numbers = step.channel_table + (channel >> 4) * _CHANNELS_BYTES
    scale = _for_each_pixel(_FLOATS, numbers + _SCALE)
    bias = _for_each_pixel(_FLOATS, numbers + _BIAS)
    inverse_step = _for_each_pixel(_FLOATS, numbers + _INVERSE_STEP)
    zero_point = _for_each_pixel(INTEGERS, numbers + _ZERO_POINT)
    activation, wide, may_pass_int32 = step.activation, step.target_is_float, step.may_pass_int32
    target, stride = step.target + channel * (4 if wide else 1), step.target_stride
    residual, residual_stride = step.residual, step.residual_stride
    residual_scale, residual_zero_point = step.residual_scale, step.residual_zero_point

    # Each turn also starts the next one's sums and stores the last one's bytes, to hide latency.
    upcoming = fma(convert(load(_SUMS, sums), float32), scale, bias)
    stored, pending = splat(_STORED, 0), 0
    for places in range(pixels, pixels + 4 * count, 4 * _PIXELS):
        x = upcoming
        if activation == Activation.SILU:
            x = silu(x)
        elif activation == Activation.RELU:
            x = positive_part(x)
        if pending:
            _scatter(target, stride, pending, runs_of_16(stored))
        if residual:
            added = convert(_gather_pixels(residual + channel, places, residual_stride), float32)
            x = fma(added - residual_zero_point, residual_scale, x)
        sums += _PIXELS * SUMS_ROW_BYTES
        upcoming = fma(in_step(convert(load(_SUMS, sums), float32)), scale, bias)
        if wide:
            _scatter(target, stride, places, runs_of_16(x))
        else:
            x = in_step(x * inverse_step)
            if may_pass_int32:
                x = in_step(minimum(x, 255))
            stored, pending = round_to_bytes(x, zero_point), places
    if pending:
        _scatter(target, stride, pending, runs_of_16(stored))


def _scatterer(count: int) -> Any:
    if not count:
        return inlined(lambda target, stride, places, rows: None)
    earlier, last = _scatterer(count - 1), count - 1

    @inlined
    def scatter(target: int, stride: int, places: int, rows: Any) -> None:
        earlier(target, stride, places, rows)
        pixel = load(int32, places + 4 * last)
        if pixel >= 0:
            store(target + pixel * stride, rows[last])

    return scatter


_scatter = _scatterer(_PIXELS)
