"""Out of the arena: a decoded detection head, or a plain tensor."""

from typing import Any

import numpy as np
from numba import float32, int32, uint8

from cugemm.kernels.cpu.arithmetic import exp_negative, sigmoid
from cugemm.kernels.cpu.memory import load, prefetch, store, store_first
from cugemm.kernels.cpu.parameters import STAGE_OFFSET
from cugemm.kernels.cpu.target import inlined, kernel
from cugemm.kernels.cpu.task import FLOATS, INTEGERS, load_floats, memory_address, picture_of
from cugemm.kernels.cpu.transpose import transpose
from cugemm.kernels.cpu.vector import (
    convert,
    fma,
    if_greater,
    lane_numbers,
    largest,
    maximum,
    splat,
)

_LANES = 16
_MINUS_INFINITY = np.float32(-np.inf)


@inlined
def _expected_bin(logits: int, bins: int) -> Any:
    top = load(FLOATS, logits)
    for index in range(1, bins):
        top = maximum(top, load(FLOATS, logits + 64 * index))
    total = moment = splat(FLOATS, 0)
    for index in range(bins):
        weight = exp_negative(load(FLOATS, logits + 64 * index) - top)
        total = total + weight
        moment = fma(weight, index, moment)
    return moment / total


@inlined
def _best_logit(scores: int, stride: int, classes: int, count: int) -> float:
    best = splat(FLOATS, _MINUS_INFINITY)
    for first in range(0, classes, _LANES):
        top = load(FLOATS, scores + 4 * first)
        for cell in range(1, count):
            top = maximum(top, load(FLOATS, scores + cell * stride + 4 * first))
        best = if_greater(classes - first, lane_numbers(FLOATS), maximum(best, top), best)
    return largest(best)


@kernel
def decode(step: Any, first: int, end: int, scratch: int) -> None:
    """Twin of reference.decode, with a cell in each lane.

    Given `picture.kept`, a byte per anchor, it skips the cells with no logit above the floor.
    """
    output, picture = memory_address(step, 0, scratch), picture_of(scratch)
    kept, floor = picture.kept, picture.logit_floor
    bins, classes = step.bins, step.port_channels - 4
    plane_bytes, staged = step.port_channel_bytes, scratch + STAGE_OFFSET
    for cell in range(first, end, _LANES):
        count, anchor = min(_LANES, end - cell), step.first_anchor + cell
        scores, target = step.other + cell * step.other_stride, output + 4 * anchor
        if kept:
            wanted = _best_logit(scores, step.other_stride, classes, count) > floor
            for index in range(count):
                store(kept + anchor + index, uint8(wanted))
            if not wanted:
                continue

        transpose(step.source + cell * step.source_stride, step.source_stride, 4 * bins, staged)
        for axis in range(2):
            centre = convert(load(INTEGERS, step.table + 4 * (axis * step.total + cell)), float32)
            near = centre + 0.5 - _expected_bin(staged + 64 * axis * bins, bins)
            far = centre + 0.5 + _expected_bin(staged + 64 * (axis + 2) * bins, bins)
            store_first(target + axis * plane_bytes, (near + far) * 0.5 * step.scale, count)
            store_first(target + (axis + 2) * plane_bytes, (far - near) * step.scale, count)

        transpose(scores, step.other_stride, classes, staged)
        for index in range(classes):
            score = sigmoid(load(FLOATS, staged + 64 * index))
            store_first(target + (4 + index) * plane_bytes, score, count)


@inlined
def _decode_row(step: Any, logits: int, corner: Any, sizes: Any, target: int) -> None:
    width, places = step.port_channels, lane_numbers(FLOATS)
    scores = sigmoid(load(FLOATS, logits))
    doubled = scores * 2
    box = if_greater(2, places, (doubled + corner) * step.scale, doubled * doubled * sizes)
    for k in range(_LANES, width, _LANES):
        start = min(k, width - _LANES)
        store(target + 4 * start, sigmoid(load(FLOATS, logits + 4 * start)))
    store_first(target, if_greater(4, places, box, scores), width)


@kernel
def decode_anchors(step: Any, first: int, end: int, scratch: int) -> None:
    """Twin of reference.decode_anchors. Given `picture.kept`, it skips unlikely objects."""
    output, picture = memory_address(step, 0, scratch), picture_of(scratch)
    kept, floor, row_bytes = picture.kept, picture.logit_floor, 4 * step.port_channels
    for size in range(step.bins):
        sizes = load(FLOATS, step.table + 64 * size)
        y, x = divmod(first, step.source_width)
        for cell in range(first, end):
            anchor = step.first_anchor + size * step.total + cell
            logits = step.source + cell * step.source_stride + size * row_bytes
            wanted = not kept or load(float32, logits + 16) > floor
            if kept:
                store(kept + anchor, uint8(wanted))
            if wanted:
                corner = if_greater(lane_numbers(FLOATS), 0, y, x) - 0.5
                _decode_row(step, logits, corner, sizes, output + anchor * row_bytes)
            x += 1
            if x == step.source_width:
                y, x = y + 1, 0


@kernel
def emit_planes(step: Any, first: int, end: int, scratch: int) -> None:
    output, stride, size = memory_address(step, 0, scratch), step.source_stride, step.source_size
    channels, planes = step.source_channels, scratch + STAGE_OFFSET
    floats = planes + 64 * channels
    for pixel in range(first, end, _LANES):
        source = step.source + pixel * stride
        if size < 4:
            for index in range(_LANES):
                for channel in range(0, channels, 16):
                    values = load_floats(source + index * stride + channel * size, size)
                    store(floats + 4 * (index * channels + channel), values)
        transpose(
            source if size == 4 else floats, stride if size == 4 else 4 * channels, channels, planes
        )
        for index in range(step.port_channels):
            values = load(FLOATS, planes + 64 * load(int32, step.table + 4 * index))
            target = output + index * step.port_channel_bytes + 4 * pixel
            prefetch(target + 256)
            store_first(target, (values - step.zero_point) * step.scale, end - pixel)


@kernel
def emit_pixels(step: Any, first: int, end: int, scratch: int) -> None:
    """For an output whose channels are last."""
    size, table, floats = step.source_size, step.table, scratch + STAGE_OFFSET
    for pixel in range(first, end):
        source = step.source + pixel * step.source_stride
        for channel in range(0, step.source_channels, 16):
            values = load_floats(source + channel * size, size)
            store(floats + 4 * channel, (values - step.zero_point) * step.scale)
        target = memory_address(step, 0, scratch) + pixel * step.port_pixel_bytes
        for index in range(step.port_channels):
            store(target + 4 * index, load(float32, floats + 4 * load(int32, table + 4 * index)))
