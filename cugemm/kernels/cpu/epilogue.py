"""From a block's int32 sums, still in the first-level cache, to the target's pixels."""

from typing import Any

from numba import float32, int32, uint8

from cugemm.kernels.cpu.arithmetic import quantize, relu, silu
from cugemm.kernels.cpu.memory import BYTES
from cugemm.kernels.cpu.parameters import CHANNELS, PIXELS_OFFSET, SUMS_ROW_BYTES
from cugemm.kernels.cpu.target import inlined, kernel
from cugemm.kernels.cpu.vector import Vector, convert, fma, halves, join, load, store
from cugemm.plan import Activation

INTEGERS = Vector(int32, 16)
_FLOATS = Vector(float32, 16)
_TWO_PIXELS = Vector(int32, 32)
_CHANNELS_BYTES = CHANNELS.itemsize
_SCALE, _BIAS, _INVERSE_STEP, _ZERO_POINT = range(0, _CHANNELS_BYTES, 64)


@inlined
def channel_numbers(step: Any, channel: int) -> int:
    return step.channel_table + (channel >> 4) * _CHANNELS_BYTES


@inlined
def _twice(kind: Any, address: int) -> Any:
    value = load(kind, address)
    return join(value, value)


@inlined
def number_pixels(scratch: int, first: int, count: int) -> None:
    """Note that the block's sums belong to `count` consecutive target pixels."""
    for index in range(count):
        store(scratch + PIXELS_OFFSET + 4 * index, int32(first + index))
    store(scratch + PIXELS_OFFSET + 4 * count, int32(-1))


@kernel
def finish(step: Any, sums: int, pixels: int, count: int, channel: int) -> None:
    """Twin of reference.epilogue, for int32 [count, 16] sums that include their offset.

    `pixels` lists where each row goes; rows with a negative entry, which may follow an odd
    count, are dropped.
    """
    numbers = channel_numbers(step, channel)
    scale, bias = _twice(_FLOATS, numbers + _SCALE), _twice(_FLOATS, numbers + _BIAS)
    inverse_step = _twice(_FLOATS, numbers + _INVERSE_STEP)
    zero_point = _twice(INTEGERS, numbers + _ZERO_POINT)
    activation, wide = step.activation, step.target_is_float
    target, stride = step.target + channel * (4 if wide else 1), step.target_stride
    residual, residual_stride = step.residual, step.residual_stride
    residual_scale, residual_zero_point = step.residual_scale, step.residual_zero_point

    for row in range(0, count, 2):
        first, second = load(int32, pixels + 4 * row), load(int32, pixels + 4 * row + 4)
        x = fma(convert(load(_TWO_PIXELS, sums + row * SUMS_ROW_BYTES), float32), scale, bias)
        if activation == Activation.SILU:
            x = silu(x)
        elif activation == Activation.RELU:
            x = relu(x)
        if residual:
            added = join(
                load(BYTES, residual + channel + max(first, 0) * residual_stride),
                load(BYTES, residual + channel + max(second, 0) * residual_stride),
            )
            x = fma(convert(added, float32) - residual_zero_point, residual_scale, x)
        if wide:
            _store_pair(target, stride, first, second, x)
        else:
            steps = convert(quantize(x, inverse_step, zero_point), uint8)
            _store_pair(target, stride, first, second, steps)


@inlined
def _store_pair(target: int, stride: int, first: int, second: int, values: Any) -> None:
    low, high = halves(values)
    if first >= 0:
        store(target + first * stride, low)
    if second >= 0:
        store(target + second * stride, high)
