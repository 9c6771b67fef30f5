"""The records of the steps on strided tensors."""

import math
from collections.abc import Sequence
from dataclasses import replace
from itertools import product

import numpy as np

from cugemm.kernels.cpu.isa import TILE_ROWS, InstructionSet
from cugemm.kernels.cpu.parameters import IN_REGISTERS, INSTRUCTION, QUANTIZE, TENSOR, TILE_ELEMENTS
from cugemm.plan import (
    UINT8,
    Elementwise,
    MatMul,
    Operation,
    Reduce,
    Softmax,
    Strided,
    divide_up,
    round_up,
)
from cugemm.runtime.cpu.encoded import Encoded

_TILE_BYTES = 4 * TILE_ELEMENTS
_BLOCK_TILES = 16
_BLOCK_ELEMENTS = 4096
_MATMUL_BLOCK_ROWS = 200
_SHORT_ROW = 8  # finding such a row takes longer than reading across it
_FEWEST_TURNED = 4  # fewer rows are read faster one value at a time


def _encode_tensors(encoded: Encoded, shape: Sequence[int], tensors: Sequence[Strided]) -> None:
    records = encoded.allocate((len(tensors),), TENSOR)
    for index, tensor in enumerate(tensors):
        size, memory = tensor.dtype.itemsize, tensor.memory
        strides = encoded.keep(size * np.array(tensor.strides, np.int64))
        records[index] = (size * tensor.offset, size, strides)
        if isinstance(memory, np.ndarray):
            encoded.keep(memory)
            memory = encoded.arrays[-1]
        encoded.memories.append(memory)
    encoded.set(axes=len(shape), shape=encoded.keep(np.array(shape, np.int64)))
    encoded.set(tensors=records.ctypes.data)


def _tile_axes(shape: Sequence[int], tensors: Sequence[Strided]) -> tuple[int, int, bool]:
    """The axes down and across a tile, and whether a tensor lies transposed in it."""
    by_size = sorted(range(len(shape)), key=lambda axis: -shape[axis])
    across = len(shape) - 1 if shape[-1] >= _SHORT_ROW else by_size[0]
    others = [axis for axis in by_size if axis != across]
    for axis, tensor in product(others, tensors):
        is_turned = tensor.strides[axis] == 1 and tensor.strides[across] > 1
        if is_turned and shape[axis] >= _FEWEST_TURNED:
            return axis, across, True
    return others[0], across, False


def encode_elementwise(encoded: Encoded, step: Elementwise) -> None:
    shape = (1, *step.shape)  # the kernel wants rows
    tensors = [replace(x, strides=(0, *x.strides)) for x in (*step.operands, step.result)]
    down, across, is_turned = _tile_axes(shape, tensors)
    order = [*(axis for axis in range(len(shape)) if axis not in (down, across)), down, across]
    tensors = [replace(x, strides=tuple(x.strides[axis] for axis in order)) for x in tensors]
    *outer, height, width = (shape[axis] for axis in order)
    _encode_tensors(encoded, (*outer, height, width), tensors)
    columns = divide_up(width, 16 if is_turned else TILE_ELEMENTS)
    tile_width = round_up(divide_up(width, columns), 16)
    tile_height = min(TILE_ELEMENTS // tile_width, 16)
    tiles = math.prod(outer) * divide_up(height, tile_height) * columns
    encoded.cut("tensors.elementwise", tiles, _BLOCK_TILES)
    encoded.set(block_height=tile_height, block_width=tile_width, blocks_across=columns)
    formula, constants = _formula(step)
    encoded.set(operands=len(step.operands), instructions=len(formula), table=encoded.keep(formula))
    encoded.set(weights=encoded.keep(constants))
    encoded.staging_bytes = _TILE_BYTES * (len(step.operands) + len(formula))


def _formula(step: Elementwise) -> tuple[np.ndarray, np.ndarray]:
    """INSTRUCTION records, with those that dequantize and quantize, and their constants."""
    lines: list[tuple[int, ...]] = []
    constants, stored = [0.0], set[int]()

    def constant(value: float) -> int:
        constants.append(value)
        return -4 * (len(constants) - 1)

    def add(operation: int, *arguments: int, zero_point: int = 0) -> int:
        result = _TILE_BYTES * (len(step.operands) + len(lines))
        previous = lines[-1][1] if lines else None
        places = [IN_REGISTERS if place == previous else place for place in arguments]
        stored.update(places)
        lines.append((operation, result, *(*places, 0, 0)[:3], zero_point))
        return result

    values = []
    for index, operand in enumerate(step.operands):
        value = _TILE_BYTES * index
        if operand.dtype == UINT8:
            value = add(Operation.SUBTRACT, value, constant(operand.zero_point))
            value = add(Operation.MULTIPLY, value, constant(operand.scale))
        values.append(value)
    values += map(constant, step.scalars)
    for each in step.instructions:
        values.append(add(each.operation, *(values[number] for number in each.arguments)))
    value = values[-1]
    if step.result.dtype == UINT8:
        value = add(Operation.MULTIPLY, value, constant(step.result.inverse_step))
        value = add(QUANTIZE, value, zero_point=step.result.zero_point)
    if value != (lines[-1][1] if lines else 0):  # a fill, or a copy of another operand
        add(Operation.MAXIMUM, value, value)
    records = np.array(lines, INSTRUCTION)
    records["result"][~np.isin(records["result"], list(stored))] = IN_REGISTERS
    records["result"][-1:] = 0
    return records, np.array(constants, np.float32)


def encode_rows(encoded: Encoded, step: Reduce | Softmax) -> None:
    kernel = "tensors.softmax" if isinstance(step, Softmax) else "tensors.reduce"
    _encode_tensors(encoded, step.shape, [step.operand, step.result])
    encoded.cut(kernel, math.prod(step.shape[:-1]), _BLOCK_ELEMENTS // step.shape[-1])
    if isinstance(step, Reduce):
        encoded.set(activation=step.operation)
    else:
        encoded.staging_bytes = 4 * step.shape[-1] + 64


def encode_matmul(encoded: Encoded, step: MatMul, isa: InstructionSet) -> None:
    groups, height, width = step.shape
    _encode_tensors(encoded, step.shape, [step.left, step.right, step.result])
    encoded.cut("tensors.matmul", groups * height, _MATMUL_BLOCK_ROWS, TILE_ROWS)
    encoded.cut_channels(width, isa.matmul_columns)
    offsets = (4 * step.left.strides[2] * np.arange(step.depth)).astype(np.int32)
    encoded.set(depth=step.depth, tap_offsets=encoded.keep(offsets))
    encoded.set(table=encoded.keep(np.zeros(isa.matmul_columns, np.float32)))
    encoded.staging_bytes = 4 * isa.matmul_columns * step.depth
