"""Out of the arena: a decoded detection head, or a plain tensor."""

from typing import Any

import numpy as np
from numba import float32, int32, uint8

from cugemm.kernels.cpu.arithmetic import exp_negative, sigmoid
from cugemm.kernels.cpu.memory import load, prefetch, store, store_words
from cugemm.kernels.cpu.parameters import STAGE_OFFSET
from cugemm.kernels.cpu.target import inlined, kernel
from cugemm.kernels.cpu.vector import (
    Vector,
    convert,
    fma,
    if_greater,
    join,
    lane_numbers,
    largest,
    maximum,
    picker,
    splat,
)

_LANES = 16
_FLOATS = Vector(float32, _LANES)
_INTEGERS = Vector(int32, _LANES)
_MINUS_INFINITY = np.float32(-np.inf)
_FOUR = Vector(float32, 4)
_zip_low, _zip_high = (
    picker([lane + start for start in range(0, _LANES, 4) for lane in (i, 16 + i, i + 1, 17 + i)])
    for i in (0, 2)
)


@inlined
def _every_fourth_cell(at: int, stride: int) -> Any:
    low = join(load(_FOUR, at), load(_FOUR, at + 4 * stride))
    return join(low, join(load(_FOUR, at + 8 * stride), load(_FOUR, at + 12 * stride)))


@inlined
def _transpose(source: int, stride: int, channels: int, target: int) -> None:
    """float32 [16 cells, channels] to [channels, 16 cells], in 4x4 squares."""
    for channel in range(0, channels, 4):
        for line in range(4):  # an equal share of the next cells
            prefetch(source + _LANES * stride + 64 * (channel + line))
        at, row = source + 4 * channel, target + 64 * channel
        a, b = _every_fourth_cell(at, stride), _every_fourth_cell(at + stride, stride)
        c = _every_fourth_cell(at + 2 * stride, stride)
        d = _every_fourth_cell(at + 3 * stride, stride)
        even, odd = _zip_low(a, c), _zip_low(b, d)
        store(row, _zip_low(even, odd))
        store(row + 64, _zip_high(even, odd))
        even, odd = _zip_high(a, c), _zip_high(b, d)
        store(row + 128, _zip_low(even, odd))
        store(row + 192, _zip_high(even, odd))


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
def decode(step: Any, first: int, end: int, output: int, picture: Any, scratch: int) -> None:
    """Twin of reference.decode, with a cell in each lane.

    Given `picture.kept`, a byte per anchor, it skips the cells with no logit above the floor.
    """
    kept, floor, bins, classes = (
        picture.kept,
        picture.logit_floor,
        step.bins,
        step.port_channels - 4,
    )
    plane_bytes, staged = step.port_plane_bytes, scratch + STAGE_OFFSET
    for cell in range(first, end, _LANES):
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
            centre = convert(load(_INTEGERS, step.table + 4 * (axis * step.total + cell)), float32)
            near = centre + 0.5 - _expected_bin(staged + 64 * axis * bins, bins)
            far = centre + 0.5 + _expected_bin(staged + 64 * (axis + 2) * bins, bins)
            store_words(target + axis * plane_bytes, 4, (near + far) * 0.5 * step.scale, count)
            store_words(target + (axis + 2) * plane_bytes, 4, (far - near) * step.scale, count)

        _transpose(scores, step.scores_stride, classes, staged)
        for index in range(classes):
            score = sigmoid(load(_FLOATS, staged + 64 * index))
            store_words(target + (4 + index) * plane_bytes, 4, score, count)


@kernel
def emit(step: Any, first: int, end: int, output: int) -> None:
    stride, is_float = step.source_stride, step.source_is_float
    zero_point, scale = float32(step.zero_point), step.scale
    for index in range(step.port_channels):
        source = step.source + load(int32, step.table + 4 * index) * (4 if is_float else 1)
        target = output + index * step.port_plane_bytes
        for pixel in range(first, end):
            at = source + pixel * stride
            value = load(float32, at) if is_float else float32(load(uint8, at))
            store(target + 4 * pixel, (value - zero_point) * scale)
