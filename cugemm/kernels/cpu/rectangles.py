"""Convolutions with few taps: a rectangle of target pixels, 16 or 32 channels at a time.

Its inputs are first staged with their padding, so that no run is at an edge. A tap is one
instruction for each pixel. In a shallow dense convolution it takes four bytes of a pixel's depth.
In a depthwise one each lane holds a channel's values from as many rows as fit in four bytes.
"""

from itertools import product
from typing import Any

from llvmlite import ir
from numba import float32, int16, int32, int64, types, uint8
from numba.extending import intrinsic

from cugemm.kernels.cpu.dot import DOTS
from cugemm.kernels.cpu.emitting import INT32, broadcast, concatenate, pointer, primitive, split
from cugemm.kernels.cpu.memory import copy, fill, load, prefetch, record_at, store
from cugemm.kernels.cpu.parameters import STAGE_OFFSET
from cugemm.kernels.cpu.runs import INTEGER_RUN, RUN_PIXELS, finish_run
from cugemm.kernels.cpu.shortcuts import in_step
from cugemm.kernels.cpu.target import ISA, inlined, kernel
from cugemm.kernels.cpu.task import INTEGERS, TASK, part_of, prepare_finish
from cugemm.kernels.cpu.vector import Vector, convert, join, picker, reinterpret, splat

_OFFSETS = types.UniTuple(int64, RUN_PIXELS)
_REGISTER = ir.VectorType(INT32, ISA.lanes)

_GROUP = ISA.run_channels
_BYTES, _WORDS, _LANES = (Vector(element, _GROUP) for element in (uint8, int16, int32))

_first_run = picker(range(16))
_interleave = picker([row + lane for lane in range(_GROUP) for row in (0, _GROUP)])
_transpose_fours = picker([i % 4 * _GROUP // 4 + i // 4 for i in range(_GROUP)])
_transpose_within_fours = picker([i // 16 * 16 + i % 4 * 4 + i // 4 % 4 for i in range(4 * _GROUP)])


def _tap_adder(dot: str, *, dense: bool) -> Any:
    """Make `add_tap(totals, source, offsets, weights)`, with an offset for each pixel."""

    @intrinsic
    def add_tap(_: Any, totals: Any, source: Any, offsets: Any, weights: Any) -> Any:
        def emit(_: Any, builder: Any, totals: Any, source: Any, offsets: Any, table: Any) -> Any:
            def register(address: Any, column: int) -> Any:
                return builder.load(pointer(builder, address, _REGISTER, 4 * column), align=4)

            def repeated(address: Any) -> Any:
                lane = builder.load(pointer(builder, address, INT32), align=1)
                return broadcast(builder, lane, ISA.lanes)

            weights = {column: register(table, column) for column in range(0, 16, ISA.lanes)}
            sums = split(builder, totals, ISA.lanes)
            for index, (pixel, column) in enumerate(product(range(RUN_PIXELS), weights)):
                at = builder.add(source, builder.extract_value(offsets, pixel))
                values = repeated(at) if dense else register(at, column)
                (sums[index],) = DOTS[dot](builder, [sums[index]], [(values, [weights[column]])])
            return concatenate(builder, sums)

        return primitive(INTEGER_RUN, (INTEGER_RUN, types.intp, _OFFSETS, types.intp), emit)

    return add_tap


def _line_maker(dot: str, *, dense: bool) -> Any:
    add_tap, are_floats = _tap_adder(dot, dense=dense), dot == "fma"

    @kernel
    def make_line(
        step: Any, source: int, offsets: int, first: int, end: int, channel: int, channels: int
    ) -> None:
        """Consecutive target pixels. `offsets` says where in `source` each one's taps begin."""
        for pixel in range(first, end, RUN_PIXELS):
            low = splat(INTEGER_RUN, load(INTEGERS, step.table + 4 * channel))
            high, runs = splat(INTEGER_RUN, load(INTEGERS, step.table + 4 * channel + 64)), 1
            corners, tap = load(_OFFSETS, offsets), step.tap_offsets
            weights, last = step.weights + 4 * channel * step.depth, tap + 4 * step.depth
            if _GROUP > 16 and channels > 16:
                runs = 2
                while tap != last:
                    at = source + load(int32, tap)
                    low = add_tap(low, at, corners, weights)
                    high = add_tap(high, at if dense else at + 64, corners, weights + 64)
                    tap, weights = tap + 4, weights + 128
            while tap != last:
                low = add_tap(low, source + load(int32, tap), corners, weights)
                tap, weights = tap + 4, weights + 64
            own = channel
            while runs:
                sums = reinterpret(low, float32) if are_floats else convert(low, float32)
                finish_run(step, sums, pixel, end - pixel, own)
                low, own, runs = high, own + 16, runs - 1
            if step.pointwise:
                source += RUN_PIXELS * step.source_stride
            else:
                offsets += 8 * RUN_PIXELS

    return make_line


@inlined
def _prepare(step: Any, channel: int) -> None:
    """Fetch a group's numbers and weights, which were last read an inference ago."""
    prepare_finish(step, channel, _GROUP)
    weights = step.weights + 4 * channel * step.depth
    for at in range(weights, weights + 4 * _GROUP * step.depth, 64):
        prefetch(at)


@inlined
def _overlap(start: int, length: int, side: int) -> tuple[int, int]:
    """Which of `length` places from `start` lie within the source's side."""
    first = min(max(-start, 0), length)
    return first, max(min(side - start, length), first)


def _convolver(make_line: Any, stage_block: Any, stage_channels: Any) -> Any:
    @kernel
    def convolve(step: Any, first: int, end: int, scratch: int) -> None:
        """Block `first`. The blocks are counted row by row."""
        width, part, staged = step.target_width, part_of(scratch), scratch + STAGE_OFFSET
        y, x = divmod(first, step.blocks_across)
        y, x = y * step.block_height, x * step.block_width
        lines, length = min(step.block_height, step.target_height - y), step.block_width
        if length == width:
            lines, length = 1, lines * width
        elif x + length > width:
            length = width - x
        top, left = y * step.stride_y - step.pad_top, x * step.stride_x - step.pad_left
        _prepare(step, part.channel)
        if record_at(TASK, scratch).fresh:
            stage_block(step, top, left, staged)
        last = part.channel + part.channels
        for channel in range(part.channel, last, _GROUP):
            _prepare(step, channel + _GROUP)
            stage_channels(step, top, left, channel, staged)
            for line in range(lines):
                pixel = (y + line) * width + x
                offsets = step.row_offsets + 8 * line * step.block_width
                make_line(step, staged, offsets, pixel, pixel + length, channel, last - channel)

    return convolve


@inlined
def _copy_pixels(step: Any, top: int, left: int, staged: int) -> None:
    """Copies may run on by 15 bytes, so they go in rising order."""
    size, stride, width = step.pixel_bytes, step.source_stride, step.staged_width
    start, stop = _overlap(left, width, step.source_width)
    for y in range(top, top + step.staged_height):
        done = 0
        if 0 <= y < step.source_height:
            source, done = step.source + (y * step.source_width + left) * stride, stop
            fill(staged, step.pad_value, start * size)
            if stride == size:
                copy(staged + start * size, source + start * size, (stop - start) * size)
            else:
                for x in range(start, stop):
                    copy(staged + x * size, source + x * stride, size)
        fill(staged + done * size, step.pad_value, (width - done) * size)
        staged += width * size


@inlined
def _nothing(*_: Any) -> None:
    pass


def _dense(dot: str) -> tuple[Any, Any]:
    make_line = _line_maker(dot, dense=True)

    @kernel
    def in_place(step: Any, first: int, end: int, scratch: int) -> None:
        """Target pixels of a pointwise convolution, which has no padding."""
        part, source = part_of(scratch), step.source + first * step.source_stride
        _prepare(step, part.channel)
        last = part.channel + part.channels
        for channel in range(part.channel, last, _GROUP):
            _prepare(step, channel + _GROUP)
            make_line(step, source, step.row_offsets, first, end, channel, last - channel)

    return in_place, _convolver(make_line, _copy_pixels, _nothing)


@inlined
def _four_rows(size: int, a: int, b: int, c: int, d: int) -> Any:
    rows = join(join(load(_BYTES, a), load(_BYTES, b)), join(load(_BYTES, c), load(_BYTES, d)))
    fours = reinterpret(rows, int32)
    rows = reinterpret(in_step(_transpose_fours(fours, fours)), uint8)
    return reinterpret(_transpose_within_fours(rows, rows), int32)


@inlined
def _two_rows(size: int, a: int, b: int, _: int, __: int) -> Any:
    if size == 1:
        return reinterpret(convert(_interleave(load(_BYTES, a), load(_BYTES, b)), int16), int32)
    return reinterpret(_interleave(load(_WORDS, a), load(_WORDS, b)), int32)


@inlined
def _one_row(size: int, a: int, _: int, __: int, ___: int) -> Any:
    if size == 4:
        return load(_LANES, a)
    return convert(load(_BYTES, a), int32) if size == 1 else convert(load(_WORDS, a), int32)


@inlined
def _row(step: Any, y: int, corner: int) -> tuple[int, int]:
    """Its address and its stride, which for a row of padding is 0."""
    if not 0 <= y < step.source_height:
        return step.pad_pixel, 0
    return corner + y * step.source_width * step.source_stride, step.source_stride


@inlined
def _store_pixel(address: int, pixel_bytes: int, lanes: Any) -> None:
    if pixel_bytes == 64:
        store(address, _first_run(lanes, lanes))
    else:
        store(address, lanes)


def _depthwise(dot: str, lanes_of: Any) -> Any:
    @inlined
    def pad(step: Any, top: int, left: int, staged: int) -> None:
        """The columns beside the source, which are alike for all channels."""
        at, width, pixel_bytes = step.pad_pixel, step.staged_width, step.pixel_bytes
        padding = lanes_of(step.source_size, at, at, at, at)
        start, stop = _overlap(left, width, step.source_width)
        for _ in range(step.staged_height):
            for x in range(start):
                _store_pixel(staged + pixel_bytes * x, pixel_bytes, padding)
            for x in range(stop, width):
                _store_pixel(staged + pixel_bytes * x, pixel_bytes, padding)
            staged += pixel_bytes * width

    @kernel
    def stage(step: Any, top: int, left: int, channel: int, staged: int) -> None:
        size, down, pixel_bytes = step.source_size, step.dilation_y, step.pixel_bytes
        start, stop = _overlap(left, step.staged_width, step.source_width)
        corner = step.source + (left + start) * step.source_stride + channel * size
        for _ in range(step.staged_height):
            (a, a_step), (b, b_step) = _row(step, top, corner), _row(step, top + down, corner)
            c, c_step = _row(step, top + 2 * down, corner)
            d, d_step = _row(step, top + 3 * down, corner)
            at, last = staged + pixel_bytes * start, staged + pixel_bytes * stop
            while at != last:
                _store_pixel(at, pixel_bytes, lanes_of(size, a, b, c, d))
                a, b, c, d, at = a + a_step, b + b_step, c + c_step, d + d_step, at + pixel_bytes
            top, staged = top + step.row_step, staged + pixel_bytes * step.staged_width

    return _convolver(_line_maker(dot, dense=False), pad, stage)


pointwise_on_bytes, shallow_on_bytes = _dense(ISA.byte_dot)
pointwise_on_words, shallow_on_words = _dense(ISA.word_dot)
depthwise_in_fours = _depthwise(ISA.byte_dot, _four_rows)
depthwise_in_pairs = _depthwise(ISA.word_dot, _two_rows)
depthwise_on_integers = _depthwise("multiply", _one_row)
depthwise_on_floats = _depthwise("fma", _one_row)
