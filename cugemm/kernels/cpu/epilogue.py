"""From a block's sums, still in the first-level cache, to the target's pixels.

Each kernel is a twin of reference.epilogue, for [count, 16] sums that include their offset.
`pixels` lists where each row goes, up to a multiple of 16. A negative entry drops its row.
"""

from typing import Any

from numba import float32, int16, int32, uint8

from cugemm.kernels.cpu.arithmetic import (
    clip,
    hard_swish,
    round_to_bytes,
    round_to_words,
    sigmoid,
    silu,
)
from cugemm.kernels.cpu.atomics import call_kernel
from cugemm.kernels.cpu.memory import gatherer, load, scatter, store
from cugemm.kernels.cpu.parameters import CHANNELS, SUMS_ROW_BYTES
from cugemm.kernels.cpu.shortcuts import in_step
from cugemm.kernels.cpu.target import ISA, inlined, kernel
from cugemm.kernels.cpu.task import BYTES, FLOATS, INTEGERS, WORDS
from cugemm.kernels.cpu.vector import (
    Vector,
    convert,
    fma,
    if_greater,
    maximum,
    picker,
    splat,
)
from cugemm.plan.codes import Activation

CHANNELS_BYTES = CHANNELS.itemsize
SCALE, BIAS, INVERSE_STEP, ZERO_POINT, SLOPE = range(0, CHANNELS_BYTES, 64)

# As many pixels at once as there are registers for, to cover the arithmetic's latency.
_PIXELS = 8 if ISA.lanes == 16 else 2
_INTEGER_SUMS, _FLOAT_SUMS = Vector(int32, 16 * _PIXELS), Vector(float32, 16 * _PIXELS)
_repeat = picker(list(range(16)) * _PIXELS)
_gather_bytes, _gather_words, _gather_floats = (
    gatherer(kind, _PIXELS) for kind in (BYTES, WORDS, FLOATS)
)


@inlined
def _for_each_pixel(kind: Any, address: int) -> Any:
    value = load(kind, address)
    return _repeat(value, value)


@inlined
def _load_sums(sums: int, are_floats: int) -> Any:
    if are_floats:
        return load(_FLOAT_SUMS, sums)
    return in_step(convert(load(_INTEGER_SUMS, sums), float32))


@inlined
def _add_residual(step: Any, x: Any, places: int, channel: int) -> Any:
    size, stride = step.residual_size, step.residual_stride
    base = step.residual + channel * size
    if size == 1:
        added = convert(_gather_bytes(base, places, stride), float32)
    elif size == 2:
        added = convert(_gather_words(base, places, stride), float32)
    else:
        added = _gather_floats(base, places, stride)
    return fma(added - step.residual_zero_point, step.residual_scale, x)


@inlined
def activate(step: Any, activation: int, x: Any, numbers: int) -> Any:
    if activation == Activation.SILU:
        return silu(x)
    if activation == Activation.NONE:
        return x
    if activation == Activation.RELU:
        return maximum(x, 0)
    if activation == Activation.HARD_SWISH:
        return hard_swish(x)
    if activation == Activation.CLIP:
        return clip(x, step.low, step.high)
    if activation == Activation.LEAKY:
        return if_greater(x, 0, x, x * load(FLOATS, numbers + SLOPE))
    gate = sigmoid(x)
    return gate if activation == Activation.SIGMOID else x * gate


@inlined
def in_steps(x: Any, inverse_step: Any, needs_clamp: int) -> Any:
    steps = in_step(x * inverse_step)
    return in_step(clip(steps, -65535, 65535)) if needs_clamp else steps


def _finisher(size: int) -> Any:
    kind = Vector(int16 if size == 2 else uint8, 16 * _PIXELS)
    round_steps = round_to_words if size == 2 else round_to_bytes

    @kernel
    def finish(step: Any, sums: int, pixels: int, count: int, channel: int) -> None:
        numbers = step.channel_table + (channel >> 4) * CHANNELS_BYTES
        scale = _for_each_pixel(FLOATS, numbers + SCALE)
        bias = _for_each_pixel(FLOATS, numbers + BIAS)
        inverse_step = _for_each_pixel(FLOATS, numbers + INVERSE_STEP)
        zero_point = _for_each_pixel(INTEGERS, numbers + ZERO_POINT)
        activation, are_floats, needs_clamp = (
            step.activation,
            step.sums_are_floats,
            step.needs_clamp,
        )
        target, stride = step.target + channel * size, step.target_stride
        residual_first = step.residual_first
        residual_last = step.residual != 0 and not residual_first

        # Each turn also starts the next one's sums and stores the last one's, to hide latency.
        upcoming = fma(_load_sums(sums, are_floats), scale, bias)
        stored, pending = splat(kind, 0), 0
        for places in range(pixels, pixels + 4 * count, 4 * _PIXELS):
            x = upcoming
            if residual_first:
                x = _add_residual(step, x, places, channel)
            x = activate(step, activation, x, numbers)
            if pending:
                scatter(target, stride, pending, stored)
            if residual_last:
                x = _add_residual(step, x, places, channel)
            sums += _PIXELS * SUMS_ROW_BYTES
            upcoming = fma(_load_sums(sums, are_floats), scale, bias)
            if size == 4:
                scatter(target, stride, places, x)
            else:
                stored = round_steps(in_steps(x, inverse_step, needs_clamp), zero_point)
                pending = places
        if pending:
            scatter(target, stride, pending, stored)

    return finish


to_bytes, to_words, to_floats = map(_finisher, (1, 2, 4))


@kernel
def join_low_bytes(step: Any, sums: int, pixels: int, count: int, channel: int) -> None:
    """For the sums of a uint16 source's high bytes. `other` holds those of its low bytes."""
    low, stride = step.other + 4 * channel, step.other_stride
    for row in range(0, count, _PIXELS):
        at = sums + row * SUMS_ROW_BYTES
        high = convert(load(_INTEGER_SUMS, at), float32)
        store(at, fma(high, 256, _gather_floats(low, pixels + 4 * row, stride)))
    call_kernel(step.then_finish, (step, sums, pixels, count, channel))
