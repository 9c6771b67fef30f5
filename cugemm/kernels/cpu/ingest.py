"""A float tensor into the arena."""

from typing import Any

from numba import float32, int32, int64

from cugemm.kernels.cpu.arithmetic import clip, round_to_bytes, round_to_words
from cugemm.kernels.cpu.memory import load, load_first, prefetch, store, store_lanes
from cugemm.kernels.cpu.parameters import LINED_UP_PIXELS, STAGE_OFFSET
from cugemm.kernels.cpu.target import inlined, kernel
from cugemm.kernels.cpu.task import FLOATS, memory_address
from cugemm.kernels.cpu.vector import Vector, fma, join, picker, reinterpret, splat

_PLANE_BYTES = 4 * LINED_UP_PIXELS
_TWO, _ZERO_POINTS = Vector(float32, 32), Vector(int32, 64)
_reds, _greens, _blues = (picker(range(first, 48, 3)) for first in range(3))
_by_pixel = picker([lane % 4 * 16 + lane // 4 for lane in range(64)])


@kernel
def _line_up(at: int, pixel_bytes: int, channels: int, count: int, planes: int) -> None:
    """From channels last to planes of LINED_UP_PIXELS."""
    whole = count & -16 if pixel_bytes == 12 and channels == 3 else 0
    for pixel in range(0, whole, 16):
        start, rest = load(_TWO, at + 12 * pixel), load(FLOATS, at + 12 * pixel + 128)
        store(planes + 4 * pixel, _reds(start, join(rest, rest)))
        store(planes + 4 * pixel + _PLANE_BYTES, _greens(start, join(rest, rest)))
        store(planes + 4 * pixel + 2 * _PLANE_BYTES, _blues(start, join(rest, rest)))
    for channel in range(channels):
        for pixel in range(whole, count):
            value = load(float32, at + pixel * pixel_bytes + 4 * channel)
            store(planes + channel * _PLANE_BYTES + 4 * pixel, value)


@inlined
def _values(index: int, given: int, at: int, apart: int, count: int, affine: int) -> Any:
    """16 pixels of one channel. Filler channels are zeros."""
    if index >= given:
        return splat(FLOATS, 0)
    at, affine = at + index * apart, affine + 8 * index
    prefetch(at + 2048)
    return fma(load_first(FLOATS, at, count), load(float32, affine), load(float32, affine + 4))


def _ingester(size: int) -> Any:
    """It has a pixel in each lane, and as many channels there as fit: four, or one float."""
    group_size = 1 if size == 4 else 4
    round_steps, lane = (round_to_words, int64) if size == 2 else (round_to_bytes, int32)

    @kernel
    def convert(step: Any, group: int, at: int, apart: int, first: int, end: int) -> None:
        given, affine = step.port_channels - group, step.table + 8 * group
        inverse_step, zero_point = step.scale, splat(_ZERO_POINTS, step.zero_point)
        target, stride = step.target + group * size, step.target_stride
        for pixel in range(first, end, 16):
            source, count = (given, at, apart, end - pixel, affine), min(16, end - pixel)
            # In a loop, one instruction would read all planes, and defeat the CPU's prefetcher.
            x = _values(0, *source)
            if size == 4:
                store_lanes(target + pixel * stride, stride, x, count)
            else:
                rest = join(_values(2, *source), _values(3, *source))
                steps = join(join(x, _values(1, *source)), rest) * inverse_step
                stored = round_steps(clip(steps, -65535, 65535), zero_point)
                lanes = reinterpret(_by_pixel(stored, stored), lane)
                store_lanes(target + pixel * stride, stride, lanes, count)
            at += 64

    @kernel
    def ingest(step: Any, first: int, end: int, scratch: int) -> None:
        tensor, planes = memory_address(step, 0, scratch), scratch + STAGE_OFFSET
        channel_bytes, pixel_bytes = step.port_channel_bytes, step.port_pixel_bytes
        for start in range(first, end, LINED_UP_PIXELS):
            stop = min(start + LINED_UP_PIXELS, end)
            for group in range(0, step.target_channels, group_size):
                at, apart = tensor + group * channel_bytes + start * pixel_bytes, channel_bytes
                if pixel_bytes != 4:
                    given = min(step.port_channels - group, group_size)
                    _line_up(at, pixel_bytes, given, stop - start, planes)
                    at, apart = planes, _PLANE_BYTES
                convert(step, group, at, apart, start, stop)

    return ingest


to_bytes, to_words, to_floats = map(_ingester, (1, 2, 4))
