"""Into the arena: a float tensor, or a picture."""

from typing import Any

import numpy as np
from numba import float32, int32, uint8

from cugemm.kernels.cpu.arithmetic import quantize
from cugemm.kernels.cpu.target import inlined, kernel
from cugemm.kernels.cpu.vector import Vector, gather, lane, load, maximum, splat, store
from cugemm.kernels.letterbox import PAD_PIXEL

_LANES = 16
_FLOATS = Vector(float32, _LANES)
_INTEGERS = Vector(int32, _LANES)
_MINUS_INFINITY = np.float32(-np.inf)


@kernel
def ingest(step: Any, block: int, tensor: int) -> None:
    """Four channels of 16 pixels at a time, packed into one word per pixel."""
    first, stride = block * step.block_size, step.target_stride
    end = min(first + step.block_size, step.target_height * step.target_width)
    channels, plane_bytes = step.port_channels, step.port_plane_bytes
    inverse_step, zero_point = step.scale, splat(_INTEGERS, step.zero_point)
    for group in range(0, step.target_channels, 4):
        target = step.target + group
        for pixel in range(first, end, _LANES):
            count = min(_LANES, end - pixel)
            words = splat(_INTEGERS, 0)
            for byte in range(4):
                steps = zero_point
                if group + byte < channels:
                    at = tensor + (group + byte) * plane_bytes + 4 * pixel
                    x = load(_FLOATS, at) if count == _LANES else gather(_FLOATS, at, 4, count)
                    steps = quantize(maximum(x, _MINUS_INFINITY), inverse_step, zero_point)
                words = words | (steps << 8 * byte)
            if stride == 4 and count == _LANES:
                store(target + 4 * pixel, words)
            else:
                for index in range(count):
                    store(target + (pixel + index) * stride, lane(words, index))


@inlined
def _blend(row: int, taps: int, channel: int) -> int:
    left = load(uint8, row + 3 * load(int32, taps) + channel)
    right = load(uint8, row + 3 * load(int32, taps + 4) + channel)
    return (left * load(int32, taps + 8) + right * load(int32, taps + 12)) >> 4


@inlined
def _stored(table: int, channel: int, pixel: int) -> int:
    return load(uint8, table + 256 * channel + pixel) << 8 * channel


@kernel
def letterbox(step: Any, picture: Any, y: int) -> None:
    """One target row: the twin of kernels/letterbox.py, then the pixel table."""
    stride, table, columns = step.target_stride, picture.table, picture.columns
    target = step.target + y * step.target_width * stride
    filler = step.zero_point * 0x01010101
    padding = filler & 0xFF000000
    for channel in range(3):
        padding |= _stored(table, channel, PAD_PIXEL)
    for k in range(0, step.target_channels, 4):
        for x in range(step.target_width):
            store(target + x * stride + k, int32(filler if k else padding))
    if not picture.top <= y < picture.top + picture.height:
        return

    taps = picture.rows + 16 * (y - picture.top)
    upper = picture.pixels + load(int32, taps) * picture.row_bytes
    lower = picture.pixels + load(int32, taps + 4) * picture.row_bytes
    upper_weight, lower_weight = load(int32, taps + 8), load(int32, taps + 12)
    target += picture.left * stride
    for x in range(picture.width):
        word = filler & 0xFF000000
        for channel in range(3):
            above = _blend(upper, columns + 16 * x, channel) * upper_weight >> 16
            below = _blend(lower, columns + 16 * x, channel) * lower_weight >> 16
            word |= _stored(table, channel, (above + below + 2) >> 2)
        store(target + x * stride, int32(word))
