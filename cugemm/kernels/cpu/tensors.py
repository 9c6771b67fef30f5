"""The float32 steps on strided tensors: twins of kernels/reference_tensors.py."""

from typing import Any

import numba
import numpy as np
from numba import float32, int32, int64, uint8

from cugemm.kernels.cpu import parameters
from cugemm.kernels.cpu.arithmetic import exp, exp_negative, log, round_steps, sigmoid
from cugemm.kernels.cpu.isa import TILE_ROWS
from cugemm.kernels.cpu.memory import copy, load, load_first, record_at, store, store_first
from cugemm.kernels.cpu.parameters import (
    IN_REGISTERS,
    QUANTIZE,
    STAGE_OFFSET,
    SUMS_OFFSET,
    SUMS_PLANE_BYTES,
    SUMS_ROW_BYTES,
)
from cugemm.kernels.cpu.runs import FLOAT_RUN, INTEGER_RUN, RUN_PIXELS
from cugemm.kernels.cpu.target import ISA, inlined, kernel
from cugemm.kernels.cpu.task import BYTES, FLOATS, INTEGERS, memory_address, part_of
from cugemm.kernels.cpu.tile import multiplier
from cugemm.kernels.cpu.transpose import transpose
from cugemm.kernels.cpu.vector import (
    convert,
    fma,
    if_greater,
    lane_numbers,
    largest,
    maximum,
    minimum,
    reinterpret,
    round_even,
    splat,
    square_root,
    total,
)
from cugemm.plan.codes import Operation

_TENSOR, _TENSOR_BYTES = numba.from_dtype(parameters.TENSOR), parameters.TENSOR.itemsize
_INSTRUCTION = numba.from_dtype(parameters.INSTRUCTION)
_INSTRUCTION_BYTES = parameters.INSTRUCTION.itemsize
_TILE_BYTES = 4 * parameters.TILE_ELEMENTS
_MINUS_INFINITY = np.float32(-np.inf)
_COLUMNS = ISA.matmul_columns
_multiply = multiplier("fma", _COLUMNS, scattered=True)


@inlined
def _tensor(step: Any, index: int) -> Any:
    return record_at(_TENSOR, step.tensors + index * _TENSOR_BYTES)


@inlined
def _row_address(step: Any, index: int, row: int, scratch: int) -> int:
    """Of tensor `index`. Rows are counted over all axes but the last."""
    tensor = _tensor(step, index)
    address = memory_address(step, index, scratch) + tensor.offset
    for axis in range(step.axes - 2, 0, -1):
        row, place = divmod(row, load(int64, step.shape + 8 * axis))
        address += place * load(int64, tensor.strides + 8 * axis)
    return address + row * load(int64, tensor.strides)


@inlined
def _size(step: Any, from_end: int) -> int:
    return load(int64, step.shape + 8 * (step.axes - from_end))


@inlined
def _stride(step: Any, index: int, from_end: int) -> int:
    return load(int64, _tensor(step, index).strides + 8 * (step.axes - from_end))


@kernel
def _read_rows(
    at: int, size: int, rows: int, apart: int, count: int, stride: int, values: int, pitch: int
) -> None:
    """`rows` that are `apart`, of `count` elements each, as floats in rows of `pitch` bytes."""
    for _ in range(rows):
        if stride == 0:
            value = load(float32, at) if size == 4 else float32(load(uint8, at))
            for k in range(0, count, 16):
                store(values + 4 * k, splat(FLOATS, value))
        elif stride == size == 4:
            for k in range(0, count, 16):
                store(values + 4 * k, load_first(FLOATS, at + 4 * k, count - k))
        elif stride == size:  # bytes are in the arena, which may be overread
            for k in range(0, count, 16):
                store(values + 4 * k, convert(load(BYTES, at + k), float32))
        else:
            for k in range(count):
                place = at + k * stride
                store(
                    values + 4 * k,
                    load(float32, place) if size == 4 else float32(load(uint8, place)),
                )
        at, values = at + apart, values + pitch


@kernel
def _write_rows(
    at: int, size: int, rows: int, apart: int, count: int, stride: int, values: int, pitch: int
) -> None:
    """The reverse. For a tensor of bytes the values are int32."""
    for _ in range(rows):
        if stride == size == 4:
            for k in range(0, count, 16):
                store_first(at + 4 * k, load(INTEGERS, values + 4 * k), count - k)
        elif stride == size:
            for k in range(0, count, 16):
                store_first(at + k, convert(load(INTEGERS, values + 4 * k), uint8), count - k)
        else:
            for k in range(count):
                if size == 4:
                    store(at + k * stride, load(int32, values + 4 * k))
                else:
                    store(at + k * stride, uint8(load(int32, values + 4 * k)))
        at, values = at + apart, values + pitch


@kernel
def _transfer(
    step: Any, index: int, row: int, rows: int, x: int, values: int, scratch: int
) -> None:
    """Read a tile of an operand into `values`, or write that of the result."""
    size, count = _tensor(step, index).size, min(step.block_width, _size(step, 1) - x)
    stride, apart = _stride(step, index, 1), _stride(step, index, 2)
    at, is_read = _row_address(step, index, row, scratch) + x * stride, index < step.operands
    if step.block_width == 16 and apart == size and stride != size and stride != 0:
        turned = scratch + SUMS_OFFSET
        if is_read:
            _read_rows(at, size, count, stride, rows, apart, turned, 64)
        transpose(turned if is_read else values, 64, 16, values if is_read else turned)
        if not is_read:
            _write_rows(at, size, count, stride, rows, apart, turned, 64)
    elif is_read:
        _read_rows(at, size, rows, apart, count, stride, values, 4 * step.block_width)
    else:
        _write_rows(at, size, rows, apart, count, stride, values, 4 * step.block_width)


@inlined
def _operand(place: int, values: int, constants: int, previous: Any) -> Any:
    if place >= 0:
        return load(FLOAT_RUN, values + place)
    return previous if place == IN_REGISTERS else splat(FLOAT_RUN, load(float32, constants - place))


@inlined
def _compute(each: Any, *sources: Any) -> Any:
    operation, a = each.operation, _operand(each.a, *sources)
    if operation == Operation.FMA:
        return fma(a, _operand(each.b, *sources), _operand(each.c, *sources))
    if operation == Operation.MULTIPLY:
        return a * _operand(each.b, *sources)
    if operation == Operation.ADD:
        return a + _operand(each.b, *sources)
    if operation == Operation.SUBTRACT:
        return a - _operand(each.b, *sources)
    if operation == Operation.DIVIDE:
        return a / _operand(each.b, *sources)
    if operation == Operation.MINIMUM:
        return minimum(a, _operand(each.b, *sources))
    if operation == Operation.MAXIMUM:
        return maximum(a, _operand(each.b, *sources))
    if operation == Operation.SELECT:
        return if_greater(a, 0, _operand(each.b, *sources), _operand(each.c, *sources))
    if operation == Operation.SQRT:
        return square_root(a)
    if operation == Operation.ROUND:
        return round_even(a)
    if operation == Operation.EXP:
        return exp(a)
    if operation == Operation.LOG:
        return log(a)
    if operation == QUANTIZE:
        zero_point = splat(INTEGER_RUN, int32(each.zero_point))
        return reinterpret(round_steps(maximum(a, _MINUS_INFINITY), zero_point, 255), float32)
    return sigmoid(a)


@kernel
def _run_formula(step: Any, tile: int, size_bytes: int) -> None:
    """An instruction does a run, so choosing it costs little. The result replaces operand 0."""
    first, constants = step.table, step.weights
    last = first + step.instructions * _INSTRUCTION_BYTES
    for values in range(tile, tile + size_bytes, 64 * RUN_PIXELS):
        value, at = splat(FLOAT_RUN, 0), first
        while at != last:
            each = record_at(_INSTRUCTION, at)
            value = _compute(each, values, constants, value)
            if each.result != IN_REGISTERS:
                store(values + each.result, value)
            at += _INSTRUCTION_BYTES


@kernel
def elementwise(step: Any, first: int, end: int, scratch: int) -> None:
    """Tiles of the last two axes. They are at most 16 high, so those 16 wide can be turned."""
    values, height = scratch + STAGE_OFFSET, _size(step, 2)
    down = (height + step.block_height - 1) // step.block_height
    for tile in range(first, end):
        band, column = divmod(tile, step.blocks_across)
        y, x = band % down * step.block_height, column * step.block_width
        row, rows = band // down * height + y, min(step.block_height, height - y)
        for index in range(step.operands):
            _transfer(step, index, row, rows, x, values + index * _TILE_BYTES, scratch)
        _run_formula(step, values, 4 * rows * step.block_width)
        _transfer(step, step.operands, row, rows, x, values, scratch)


@inlined
def _or_else(values: Any, count: int, filler: Any) -> Any:
    """The first `count` lanes."""
    return values if count >= 16 else if_greater(count, lane_numbers(FLOATS), values, filler)


@inlined
def _row_maximum(row: int, width: int) -> float:
    best = splat(FLOATS, _MINUS_INFINITY)
    for k in range(0, width, 16):
        best = maximum(best, _or_else(load(FLOATS, row + 4 * k), width - k, best))
    return largest(best)


@kernel
def reduce(step: Any, first: int, end: int, scratch: int) -> None:
    width, zeros = _size(step, 1), splat(FLOATS, 0)
    for row in range(first, end):
        source, target = _row_address(step, 0, row, scratch), _row_address(step, 1, row, scratch)
        if step.activation == Operation.MAXIMUM:
            store(target, _row_maximum(source, width) + float32(0))
            continue
        sums = zeros
        for k in range(0, width, 16):
            sums = sums + _or_else(load(FLOATS, source + 4 * k), width - k, zeros)
        store(target, total(sums))


@kernel
def softmax(step: Any, first: int, end: int, scratch: int) -> None:
    width, zeros, weights = _size(step, 1), splat(FLOATS, 0), scratch + STAGE_OFFSET
    for row in range(first, end):
        source, target = _row_address(step, 0, row, scratch), _row_address(step, 1, row, scratch)
        top, sums = _row_maximum(source, width), zeros
        for k in range(0, width, 16):
            weight = _or_else(exp_negative(load(FLOATS, source + 4 * k) - top), width - k, zeros)
            store(weights + 4 * k, weight)
            sums = sums + weight
        share = float32(1) / total(sums)
        for k in range(0, width, 16):
            store_first(target + 4 * k, load(FLOATS, weights + 4 * k) * share, width - k)


@kernel
def matmul(step: Any, first: int, end: int, scratch: int) -> None:
    """Rows of the result, counted over all groups, for the columns of one part."""
    part, packed, sums = part_of(scratch), scratch + STAGE_OFFSET, scratch + SUMS_OFFSET
    height, depth, zeros = _size(step, 2), step.depth, step.table
    left_stride, result_stride = _stride(step, 0, 2), _stride(step, 2, 2)
    while first < end:
        group_start = first - first % height
        stop = min(end, group_start + height)
        right, stride = _row_address(step, 1, group_start, scratch), _stride(step, 1, 2)
        for k in range(depth):
            copy(packed + 4 * _COLUMNS * k, right + k * stride + 4 * part.channel, 4 * _COLUMNS)
        left = _row_address(step, 0, first, scratch)
        result = _row_address(step, 2, first, scratch) + 4 * part.channel
        while first < stop:
            # The last few rows go one at a time, since there is nothing to read beyond them.
            rows, apart = (TILE_ROWS, left_stride) if stop - first >= TILE_ROWS else (1, 0)
            _multiply(left, apart, step.tap_offsets, 4 * depth, packed, 0, zeros, sums)
            for row in range(rows):
                for n in range(0, part.channels, 16):
                    values = load(FLOATS, sums + row * SUMS_ROW_BYTES + (n >> 4) * SUMS_PLANE_BYTES)
                    store_first(result + 4 * n, values, part.channels - n)
                result += result_stride
            first, left = first + rows, left + rows * left_stride
