"""Runs: 16 channels of a few consecutive pixels, which go from sums to the target in registers.

Where a sum takes few instructions, storing it for `epilogue` would cost as much as making it.
"""

from typing import Any

from numba import float32, int32, types
from numba.extending import intrinsic

from cugemm.kernels.cpu.arithmetic import round_to_bytes, round_to_words
from cugemm.kernels.cpu.emitting import concatenate, pointer, primitive, split
from cugemm.kernels.cpu.epilogue import (
    BIAS,
    CHANNELS_BYTES,
    INVERSE_STEP,
    SCALE,
    SLOPE,
    ZERO_POINT,
    activate,
    in_steps,
)
from cugemm.kernels.cpu.memory import load
from cugemm.kernels.cpu.shortcuts import in_step
from cugemm.kernels.cpu.target import ISA, inlined
from cugemm.kernels.cpu.task import BYTES, FLOATS, INTEGERS, WORDS
from cugemm.kernels.cpu.vector import Vector, convert, fma, splat

RUN_PIXELS = ISA.run_pixels
INTEGER_RUN, FLOAT_RUN = Vector(int32, 16 * RUN_PIXELS), Vector(float32, 16 * RUN_PIXELS)


@intrinsic
def load_run(_: Any, kind: Any, address: Any, stride: Any) -> Any:
    """A vector of `kind` for each pixel. It may read past the map's last one."""
    each = kind.instance_type

    def emit(context: Any, builder: Any, _: Any, at: Any, stride: Any) -> Any:
        parts = []
        for _ in range(RUN_PIXELS):
            parts.append(builder.load(pointer(builder, at, context.get_value_type(each)), align=1))
            at = builder.add(at, stride)
        return concatenate(builder, parts)

    run = Vector(each.element, each.lanes * RUN_PIXELS)
    return primitive(run, (kind, types.intp, types.intp), emit)


@intrinsic
def store_run(_: Any, address: Any, stride: Any, count: Any, run: Any) -> Any:
    """Its first `count` pixels, which is at least one."""

    def emit(_: Any, builder: Any, at: Any, stride: Any, count: Any, lanes: Any) -> None:
        done = builder.append_basic_block()
        for pixel, values in enumerate(split(builder, lanes, 16), start=1):
            builder.store(values, pointer(builder, at, values.type), align=1)
            at, more = builder.add(at, stride), builder.append_basic_block()
            branch = builder.cbranch(builder.icmp_signed(">", count, count.type(pixel)), more, done)
            branch.set_weights([99, 1])
            builder.position_at_end(more)
        builder.branch(done)
        builder.position_at_end(done)

    return primitive(types.void, (*[types.intp] * 3, run), emit)


@inlined
def stored_run(address: int, stride: int, size: int) -> Any:
    """Bytes, words or floats, as float32."""
    if size == 1:
        return convert(in_step(convert(load_run(BYTES, address, stride), int32)), float32)
    if size == 2:
        return convert(in_step(convert(load_run(WORDS, address, stride), int32)), float32)
    return load_run(FLOATS, address, stride)


@inlined
def _add_residual(step: Any, x: Any, pixel: int, channel: int) -> Any:
    size, stride = step.residual_size, step.residual_stride
    added = stored_run(step.residual + pixel * stride + channel * size, stride, size)
    return fma(added - step.residual_zero_point, step.residual_scale, x)


@inlined
def finish_run(step: Any, sums: Any, pixel: int, count: int, channel: int) -> None:
    """Twin of reference.epilogue, on float sums. Pixels from `count` on are dropped."""
    numbers = step.channel_table + (channel >> 4) * CHANNELS_BYTES
    x = fma(sums, load(FLOATS, numbers + SCALE), load(FLOATS, numbers + BIAS))
    if step.residual_first:
        x = _add_residual(step, x, pixel, channel)
    x = activate(step, step.activation, x, load(FLOATS, numbers + SLOPE))
    if step.residual and not step.residual_first:
        x = _add_residual(step, x, pixel, channel)
    size, stride = step.target_size, step.target_stride
    target = step.target + pixel * stride + channel * size
    if size == 4:
        store_run(target, stride, count, x)
        return
    steps = in_steps(x, load(FLOATS, numbers + INVERSE_STEP), step.needs_clamp)
    zero_point = splat(INTEGER_RUN, load(INTEGERS, numbers + ZERO_POINT))
    if size == 1:
        store_run(target, stride, count, round_to_bytes(steps, zero_point))
    else:
        store_run(target, stride, count, round_to_words(steps, zero_point))
