"""Self-test cases for the float steps on strided tensors."""

import math
from collections.abc import Iterator

import numpy as np

from cugemm import plan
from cugemm.plan import FLOAT32, Buffer, Elementwise, Instruction, Operation, Port, Strided
from cugemm.runtime.selftest.builder import Case, CaseBuilder

Shape = tuple[int, ...]

_TIES = (0.5, -0.5, 1.5, 2.5)
_EDGES = (0.0, -0.0, *_TIES, 1.0, 1e-39, -1e-30, 3e38, -3e38, 100, -100, np.inf, np.nan)


def _dense(memory: Buffer | Port | np.ndarray, shape: Shape, offset: int = 0) -> Strided:
    return Strided(memory, offset, tuple(math.prod(shape[i + 1 :]) for i in range(len(shape))))


def _scratch(shape: Shape) -> Strided:
    """It starts off any vector's boundary."""
    return _dense(Buffer(1, 1, plan.padded(math.prod(shape) + 3), FLOAT32), shape, 3)


def _given(builder: CaseBuilder, shape: Shape, spread: float = 3) -> Strided:
    port = builder.input(builder.random.normal(0, spread, (builder.batch, *shape)))
    tensor = _scratch(shape)
    builder.steps.append(Elementwise("input", shape, (_dense(port, shape),), tensor))
    return tensor


def _show(builder: CaseBuilder, tensor: Strided, shape: Shape) -> None:
    result = _dense(builder.output(shape), shape)
    builder.steps.append(Elementwise("output", shape, (tensor,), result))


def _operations_case() -> Case:
    builder, shape = CaseBuilder(), (3 * len(_EDGES) ** 2,)
    values = builder.random.normal(0, 8, (3, 1, *shape))
    values[:2, 0, : len(_EDGES) ** 2] = np.reshape(np.meshgrid(_EDGES, _EDGES), (2, -1))
    operands = tuple(_dense(builder.input(each), shape) for each in values)
    for operation in Operation:
        formula = (Instruction(operation, tuple(range(operation.arity))),)
        result = _dense(builder.output(shape), shape)
        used = operands[: operation.arity]
        builder.steps.append(Elementwise(operation.name, shape, used, result, (), formula))
    return builder.finish("every float operation")


def _formula_case() -> Case:
    builder, shape = CaseBuilder(batch=2), (3, 5, 37)
    constant = builder.random.normal(0, 1, 37).astype(np.float32)
    full, column = _given(builder, shape), _given(builder, (5,))
    operands = (
        full,
        Strided(constant, 36, (0, 0, -1)),
        Strided(column.memory, column.offset, (0, 1, 0)),
        Strided(builder.source((3, 5), 16).buffer, 9, (240, 48, 1), 0.25, 101),
    )
    formula = (
        Instruction(Operation.FMA, (0, 1, 4)),
        Instruction(Operation.SIGMOID, (6,)),
        Instruction(Operation.MULTIPLY, (7, 6)),
        Instruction(Operation.SUBTRACT, (8, 2)),
        Instruction(Operation.MAXIMUM, (3, 5)),
        Instruction(Operation.ADD, (9, 10)),
    )
    result = _dense(builder.output(shape), shape)
    builder.steps.append(Elementwise("formula", shape, operands, result, (0.75, -3.0), formula))
    return builder.finish("a formula with broadcasting")


def _copies_case() -> Case:
    builder = CaseBuilder(batch=3)
    source = builder.source((5, 7), 32).buffer
    planes = Strided(source, 16, (1, 64), 0.5, 3)
    _show(builder, planes, (19, 35))
    _show(builder, Strided(source, 17, (2, 448, 128, 1, 64, 8)), (3, 2, 3, 2, 2, 2))
    _show(builder, Strided(source, 77, (1,)), (1,))

    # Two steps share a view, and round halves to uint8.
    target = builder.target((5, 7), 32)
    pieces = [Strided(target.buffer, start, (64, 1), 0.5, 128) for start in (16, 35)]
    port = builder.input(builder.random.integers(-400, 400, (3, 19, 35)) / 4)
    builder.steps.append(Elementwise("to map", (35, 19), (Strided(port, 0, (1, 35)),), pieces[0]))
    builder.steps.append(Elementwise("fill", (35, 13), (), pieces[1], (2.5,)))

    # And two share an output.
    port = builder.output((35, 21))
    rows = Strided(source, 16, (64, 1))
    builder.steps.append(Elementwise("left", (35, 20), (rows,), Strided(port, 0, (21, 1))))
    column = Strided(source, 0, (64,))
    builder.steps.append(Elementwise("right", (35,), (column,), Strided(port, 20, (21,))))
    return builder.finish("strided copies")


def elementwise() -> Iterator[Case]:
    yield from (_operations_case(), _formula_case(), _copies_case())


def rows() -> Iterator[Case]:
    shapes = [(1, 1000), (37, 1), (3, 7, 2), (2, 5, 16), (9, 100), (2, 3, 2, 33)]
    for seed, shape in enumerate(shapes):
        builder = CaseBuilder(seed, batch=1 + seed % 2)
        operand = _given(builder, shape, spread=30 if seed % 2 else 2)
        for operation in (Operation.ADD, Operation.MAXIMUM):
            result = _scratch(shape[:-1])
            builder.steps.append(plan.Reduce("reduce", shape, operand, result, operation))
            _show(builder, result, shape[:-1])
        result = _scratch(shape)
        builder.steps.append(plan.Softmax("softmax", shape, operand, result))
        _show(builder, result, shape)
        yield builder.finish(f"sums, maxima and softmax of {shape}")


def matrix_products() -> Iterator[Case]:
    sizes = [(1, 1, 1, 1), (2, 25, 25, 32), (2, 37, 64, 25), (1, 3, 100, 70), (3, 66, 7, 5)]
    for seed, (groups, m, n, k) in enumerate(sizes):
        builder, shape = CaseBuilder(seed, batch=1 + seed % 2), (groups, m, n)
        left, right = _given(builder, (groups, m, k)), _given(builder, (groups, k, n))
        transposed = Strided(left.memory, left.offset, (m * k, 1, m))
        constant = Strided(builder.random.normal(0, 1, k * n).astype(np.float32), 0, (0, n, 1))
        for operands in ((left, right), (transposed, constant)):
            result = _scratch(shape)
            builder.steps.append(plan.MatMul("product", shape, k, *operands, result))
            _show(builder, result, shape)
        yield builder.finish(f"{groups} products of {m}x{k} and {k}x{n}")
