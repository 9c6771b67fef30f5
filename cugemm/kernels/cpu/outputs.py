"""Out of the arena: a decoded detection head, or a plain tensor."""

from typing import Any

import numpy as np
from numba import float32, int32, uint8

from cugemm.kernels.cpu.arithmetic import exp_negative, sigmoid
from cugemm.kernels.cpu.parameters import STAGE_OFFSET
from cugemm.kernels.cpu.target import inlined, kernel
from cugemm.kernels.cpu.vector import (
    Vector,
    convert,
    fma,
    gather,
    if_greater,
    lane,
    lane_numbers,
    largest,
    load,
    maximum,
    splat,
    store,
)

_LANES = 16
_FLOATS = Vector(float32, _LANES)
_INTEGERS = Vector(int32, _LANES)
_MINUS_INFINITY = np.float32(-np.inf)


@inlined
def _store_first(address: int, values: Any, count: int) -> None:
    if count == _LANES:
        store(address, values)
    else:
        for index in range(count):
            store(address + 4 * index, lane(values, index))


@inlined
def _transpose(source: int, stride: int, channels: int, target: int) -> None:
    """float32 [16 cells, channels] to [channels, 16 cells]."""
    for channel in range(channels):
        store(target + 64 * channel, gather(_FLOATS, source + 4 * channel, stride, _LANES))


@inlined
def _expected_bin(logits: int, bins: int) -> Any:
    top = load(_FLOATS, logits)
    for index in range(1, bins):
        top = maximum(top, load(_FLOATS, logits + 64 * index))
    total = moment = splat(_FLOATS, 0)
    for index in range(bins):
        weight = exp_negative(load(_FLOATS, logits + 64 * index) - top)
        total = total + weight
        moment = fma(weight, index, moment)
    return moment / total


@inlined
def _best_logit(scores: int, stride: int, classes: int, count: int) -> float:
    best = splat(_FLOATS, _MINUS_INFINITY)
    for first in range(0, classes, _LANES):
        top = load(_FLOATS, scores + 4 * first)
        for cell in range(1, count):
            top = maximum(top, load(_FLOATS, scores + cell * stride + 4 * first))
        best = if_greater(classes - first, lane_numbers(_FLOATS), maximum(best, top), best)
    return largest(best)


@kernel
def decode(step: Any, block: int, output: int, kept: int, floor: float, scratch: int) -> None:
    """Twin of reference.decode, with a cell in each lane.

    Given `kept`, a byte per anchor, it skips and marks the cells with no logit above `floor`.
    """
    width, bins, classes = step.source_width, step.bins, step.port_channels - 4
    plane_bytes, staged = step.port_plane_bytes, scratch + STAGE_OFFSET
    end = min((block + 1) * step.block_size, step.source_height * width)
    for cell in range(block * step.block_size, end, _LANES):
        count, anchor = min(_LANES, end - cell), step.first_anchor + cell
        scores, target = step.scores + cell * step.scores_stride, output + 4 * anchor
        if kept:
            wanted = _best_logit(scores, step.scores_stride, classes, count) > floor
            for index in range(count):
                store(kept + anchor + index, uint8(wanted))
            if not wanted:
                continue

        _transpose(step.source + cell * step.source_stride, step.source_stride, 4 * bins, staged)
        for axis in range(2):
            centre = convert(load(_INTEGERS, step.table + 4 * (axis * step.depth + cell)), float32)
            near = centre + 0.5 - _expected_bin(staged + 64 * axis * bins, bins)
            far = centre + 0.5 + _expected_bin(staged + 64 * (axis + 2) * bins, bins)
            _store_first(target + axis * plane_bytes, (near + far) * 0.5 * step.scale, count)
            _store_first(target + (axis + 2) * plane_bytes, (far - near) * step.scale, count)

        _transpose(scores, step.scores_stride, classes, staged)
        for index in range(classes):
            score = sigmoid(load(_FLOATS, staged + 64 * index))
            _store_first(target + (4 + index) * plane_bytes, score, count)


@kernel
def emit(step: Any, block: int, output: int) -> None:
    first, stride, is_float = block * step.block_size, step.source_stride, step.source_is_float
    end = min(first + step.block_size, step.source_height * step.source_width)
    zero_point, scale = float32(step.zero_point), step.scale
    for index in range(step.port_channels):
        source = step.source + load(int32, step.table + 4 * index) * (4 if is_float else 1)
        target = output + index * step.port_plane_bytes
        for pixel in range(first, end):
            at = source + pixel * stride
            value = load(float32, at) if is_float else float32(load(uint8, at))
            store(target + 4 * pixel, (value - zero_point) * scale)
