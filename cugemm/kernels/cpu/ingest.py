"""A float tensor into the arena."""

from typing import Any

import numpy as np
from numba import float32, int32

from cugemm.kernels.cpu.arithmetic import round_steps
from cugemm.kernels.cpu.memory import load, load_first, prefetch, store_words
from cugemm.kernels.cpu.target import kernel
from cugemm.kernels.cpu.vector import Vector, maximum, splat

_LANES = 16
_WORDS = Vector(int32, _LANES)  # four channels of a pixel in each
_FLOATS = Vector(float32, _LANES)
_MINUS_INFINITY = np.float32(-np.inf)
_AHEAD_BYTES = 2048


@kernel
def ingest(step: Any, first: int, end: int, tensor: int) -> None:
    channels, plane_bytes, stride = step.port_channels, step.port_plane_bytes, step.target_stride
    inverse_step, zero_point = step.scale, splat(_WORDS, step.zero_point)
    for group in range(0, step.target_channels, 4):
        target = step.target + group
        for pixel in range(first, end, _LANES):
            count = min(_LANES, end - pixel)
            words = splat(_WORDS, 0)
            for byte in range(4):
                steps = zero_point
                if group + byte < channels:
                    at = tensor + (group + byte) * plane_bytes + 4 * pixel
                    prefetch(at + _AHEAD_BYTES)
                    x = load(_FLOATS, at) if count == _LANES else load_first(_FLOATS, at, count)
                    steps = round_steps(maximum(x * inverse_step, _MINUS_INFINITY), zero_point)
                words = words | (steps << 8 * byte)
            store_words(target + pixel * stride, stride, words, count)
