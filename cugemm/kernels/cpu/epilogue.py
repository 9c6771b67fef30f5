"""From a block's sums, still in the first-level cache, to the target's pixels.

Each kernel is a twin of reference.epilogue, for planes of [count, 16] sums with their offset.
`pixels` lists where each row goes, up to a multiple of 16. A negative entry drops its row.
"""

from itertools import product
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
from cugemm.kernels.cpu.memory import gatherer, load, loader, scatterer, store
from cugemm.kernels.cpu.parameters import CHANNELS, SUMS_PLANE_BYTES, SUMS_ROW_BYTES
from cugemm.kernels.cpu.shortcuts import in_step
from cugemm.kernels.cpu.target import ISA, inlined, kernel
from cugemm.kernels.cpu.task import FLOATS, INTEGERS
from cugemm.kernels.cpu.vector import Vector, convert, fma, if_greater, maximum, splat
from cugemm.plan.codes import Activation

CHANNELS_BYTES = CHANNELS.itemsize
SCALE, BIAS, INVERSE_STEP, ZERO_POINT, SLOPE = range(0, CHANNELS_BYTES, 64)

# As many rows of sums at once as there are registers for, to cover the arithmetic's latency.
_ROWS = 8 if ISA.lanes == 16 else 2
_INTEGER_ROWS, _gather_rows = Vector(int32, 16 * _ROWS), gatherer(FLOATS, _ROWS)


@inlined
def activate(step: Any, activation: int, x: Any, slope: Any) -> Any:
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
        return if_greater(x, 0, x, x * slope)
    gate = sigmoid(x)
    return gate if activation == Activation.SIGMOID else x * gate


@inlined
def in_steps(x: Any, inverse_step: Any, needs_clamp: int) -> Any:
    steps = in_step(x * inverse_step)
    return in_step(clip(steps, -65535, 65535)) if needs_clamp else steps


def _residual_adder(channels: int, pixels: int) -> Any:
    gather_bytes, gather_words, gather_floats = (
        gatherer(Vector(element, channels), pixels) for element in (uint8, int16, float32)
    )

    @inlined
    def add_residual(step: Any, x: Any, places: int, channel: int) -> Any:
        size, stride = step.residual_size, step.residual_stride
        base = step.residual + channel * size
        if size == 1:
            added = convert(gather_bytes(base, places, stride), float32)
        elif size == 2:
            added = convert(gather_words(base, places, stride), float32)
        else:
            added = gather_floats(base, places, stride)
        return fma(added - step.residual_zero_point, step.residual_scale, x)

    return add_residual


def _finisher(size: int, planes: int = 1) -> Any:
    kind = Vector(int16 if size == 2 else uint8, 16 * _ROWS)
    round_steps = round_to_words if size == 2 else round_to_bytes
    at_once = _ROWS // planes  # pixels
    rows = list(product(range(at_once), range(planes)))
    load_rows = loader([pixel * SUMS_ROW_BYTES + plane * SUMS_PLANE_BYTES for pixel, plane in rows])
    load_numbers = loader([plane * CHANNELS_BYTES for _, plane in rows])
    add_residual, scatter = _residual_adder(16 * planes, at_once), scatterer(at_once)

    @inlined
    def load_sums(sums: int, are_floats: int) -> Any:
        if are_floats:
            return load_rows(FLOATS, sums)
        return in_step(convert(load_rows(INTEGERS, sums), float32))

    @kernel
    def finish(step: Any, sums: int, pixels: int, count: int, channel: int) -> None:
        numbers = step.channel_table + (channel >> 4) * CHANNELS_BYTES
        scale = load_numbers(FLOATS, numbers + SCALE)
        bias = load_numbers(FLOATS, numbers + BIAS)
        inverse_step = load_numbers(FLOATS, numbers + INVERSE_STEP)
        zero_point = load_numbers(INTEGERS, numbers + ZERO_POINT)
        activation, are_floats, needs_clamp = (
            step.activation,
            step.sums_are_floats,
            step.needs_clamp,
        )
        target, stride = step.target + channel * size, step.target_stride
        residual_first = step.residual_first
        residual_last = step.residual != 0 and not residual_first

        # Each turn also starts the next one's sums and stores the last one's, to hide latency.
        upcoming = fma(load_sums(sums, are_floats), scale, bias)
        stored, pending = splat(kind, 0), 0
        for places in range(pixels, pixels + 4 * count, 4 * at_once):
            x = upcoming
            if residual_first:
                x = add_residual(step, x, places, channel)
            x = activate(step, activation, x, load_numbers(FLOATS, numbers + SLOPE))
            if pending:
                scatter(target, stride, pending, stored)
            if residual_last:
                x = add_residual(step, x, places, channel)
            sums += at_once * SUMS_ROW_BYTES
            upcoming = fma(load_sums(sums, are_floats), scale, bias)
            if size == 4:
                scatter(target, stride, places, x)
            else:
                stored = round_steps(in_steps(x, inverse_step, needs_clamp), zero_point)
                pending = places
        if pending:
            scatter(target, stride, pending, stored)

    return finish


to_bytes, to_words, to_floats = map(_finisher, (1, 2, 4))
to_bytes_by_32 = _finisher(1, planes=2)


@kernel
def join_low_bytes(step: Any, sums: int, pixels: int, count: int, channel: int) -> None:
    """For the sums of a uint16 source's high bytes. `other` holds those of its low bytes."""
    low, stride = step.other + 4 * channel, step.other_stride
    for row in range(0, count, _ROWS):
        at = sums + row * SUMS_ROW_BYTES
        high = convert(load(_INTEGER_ROWS, at), float32)
        store(at, fma(high, 256, _gather_rows(low, pixels + 4 * row, stride)))
    call_kernel(step.then_finish, (step, sums, pixels, count, channel))
