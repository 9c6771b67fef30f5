"""Matrix products. With constant weights they are convolutions."""

import math
from dataclasses import replace

import numpy as np

from cugemm.graph import layers
from cugemm.graph.layers import Window
from cugemm.graph.nodes import MixesSamplesError
from cugemm.graph.reading import recovery
from cugemm.graph.reading.arithmetic import binary, for_one_sample, with_rank
from cugemm.graph.reading.assembly import Assembly, leading_ones
from cugemm.graph.reading.values import (
    CHANNELS,
    CHANNELS_LAST,
    COLUMNS,
    Array,
    IntegerWeights,
    Operand,
    Value,
    full_shape,
)
from cugemm.plan import Activation

_POINT = Window((1, 1))


def floats(weights: Array | IntegerWeights) -> Array:
    if isinstance(weights, IntegerWeights):
        return weights.floats()
    if weights.dtype.kind != "f":
        raise ValueError(f"its weights are {weights.dtype}")
    return weights.astype(np.float32, copy=False)


def filters_and_scale(weights: Array | IntegerWeights, axis: int) -> tuple[Array, Array | None]:
    """Integers and one scale for each index along `axis` if they have that, or else floats."""
    if isinstance(weights, IntegerWeights) and weights.scale.size == weights.scale.shape[axis]:
        count = weights.values.shape[axis]
        return weights.values, np.full(count, weights.scale.reshape(-1), np.float32)
    return floats(weights), None


def add_conv(
    net: Assembly,
    source: str,
    window: Window,
    filters: Array,
    scale: Array | None,
    bias: Array | None,
    groups: int = 1,
) -> str:
    zeros = np.zeros(len(filters), np.float32)
    bias = zeros if bias is None else floats(bias)
    if bias.shape != zeros.shape or not filters.size or groups < 1 or len(filters) % groups:
        raise ValueError("its bias or its groups do not match its weights")

    def conv(weights: Array, scale: Array | None, bias: Array, part: str = "") -> str:
        fields = (bias, Activation.NONE, window, np.ascontiguousarray(weights), scale, groups)
        return net.add(layers.Conv, [source], *fields, part=part)

    if scale is None or filters.dtype == np.int8:
        return conv(filters, scale, bias)
    # Weights with a zero point can need nine bits. Two convolutions of eight give their sum.
    odd = conv((filters & 1).astype(np.int8), scale, zeros, "odd")
    return net.rescale(odd, conv((filters >> 1).astype(np.int8), scale * 2, bias))


def is_softmax(net: Assembly, x: Value) -> bool:
    return isinstance(recovery.origin(net, x.name, (layers.Round,)), layers.Softmax)


def expectation(net: Assembly, x: Value, values: Array, bias: Array | None) -> Value:
    """The mean of `values` under probabilities along axis 1, as YOLOv8 takes it, kept in float."""
    batch, bins, *size = x.full_shape
    rows = replace(net.reshaped(x, (batch, bins, math.prod(size))), free_axis=2)
    y = net.reshaped(_of_tensors(net, values[None], rows), (batch, 1, *size))
    return y if bias is None else binary(net, "Add", y, bias.reshape(()))


def _of_tensors(net: Assembly, left: Operand, right: Operand) -> Value:
    # As in NumPy, a vector's side of the product has no axis.
    rows = full_shape(left)[-2:-1]
    columns = full_shape(right)[-1:] if right.ndim > 1 else ()
    if right.ndim == 1:
        column = (*full_shape(right), 1)
        right = net.reshaped(right, column) if isinstance(right, Value) else right.reshape(column)
    rank = max(left.ndim, right.ndim)
    left, right = with_rank(net, left, rank), with_rank(net, right, rank)
    values = [x for x in (left, right) if isinstance(x, Value)]
    if values[0].batch > 1 and max(x.batch_axis for x in values) >= rank - 2:
        # Only the rows of a left factor are independent of one another.
        if isinstance(right, Value) or values[0].batch_axis == rank - 1:
            raise MixesSamplesError
        operands = [left, right]
    else:
        operands = for_one_sample([left, right])
    y = net.apply(layers.MatMul, operands, leading_ones(operands) if rank > 2 else 0)
    return net.reshaped(y, (*y.full_shape[:-2], *rows, *columns))


def _over_whole_map(
    net: Assembly, x: Value, filters: Array, scale: Array | None, bias: Array | None
) -> str | None:
    """A flattened map is read where it lies, by filters of its own size."""
    if x.ndim > 1 and math.prod(x.shape[:-1]) > 1:
        return None
    if (found := recovery.moved_from(net, net.flat(x).name)) is None:
        return None
    source, places = found[0], found[1].reshape(-1)
    order = np.argsort(places)
    shape = net.shapes[source]
    if not np.array_equal(places[order], np.arange(math.prod(shape))):
        return None
    filters = filters if (np.diff(places) == 1).all() else filters[:, order]
    window = Window((shape[1], shape[2]))
    return add_conv(net, source, window, filters.reshape(-1, *shape), scale, bias)


def _dense(
    net: Assembly, x: Value, filters: Array, scale: Array | None, bias: Array | None
) -> Value:
    """The product of the last axis with each of `filters`, which are [n, k]."""
    if filters.shape[1] != x.shape[x.axis(-1)]:
        raise ValueError(f"it expects {filters.shape[1]} values and gets {x.shape[-1]}")
    shape = (*x.full_shape[:-1], len(filters))
    if name := _over_whole_map(net, x, filters, scale, bias):
        return net.view(x, name, (*[None] * (x.ndim - 1), CHANNELS))
    if x.role(-1) != CHANNELS:
        if x.ndim in CHANNELS_LAST and x.shape[0] == 1:
            x = recovery.to_map(net, x, CHANNELS_LAST[x.ndim])
        else:
            rows = net.reshaped(x, (math.prod(shape[:-1]), x.shape[-1]))
            x = recovery.to_map(net, rows, (COLUMNS, CHANNELS))
    name = add_conv(net, x.name, _POINT, filters[:, :, None, None], scale, bias)
    return net.reshaped(net.view(x, name), shape)


def matmul(net: Assembly, left: Operand, right: Operand | IntegerWeights) -> Value:
    if isinstance(right, Value):
        return _of_tensors(net, left, right)
    assert isinstance(left, Value)
    matrix, scale = filters_and_scale(right, -1)
    if matrix.ndim != 2 or (matrix.shape[1] == 1 and is_softmax(net, left)):
        return _of_tensors(net, left, floats(right))
    return _dense(net, left, matrix.T, scale, None)


def gemm(
    net: Assembly,
    a: Operand,
    b: Operand | IntegerWeights,
    c: Operand | None = None,
    *,
    alpha: float = 1.0,
    beta: float = 1.0,
    transA: int = 0,
    transB: int = 0,
) -> Value:
    def turned(x: Operand, is_wanted: int) -> Operand:
        if x.ndim != 2:
            raise ValueError("its factors are not matrices")
        if not is_wanted:
            return x
        return net.transposed(x, (1, 0)) if isinstance(x, Value) else x.T

    def times(x: Operand, factor: float) -> Operand:
        if not isinstance(x, Value):
            return x * np.float32(factor)
        return x if factor == 1 else binary(net, "Mul", x, np.array(factor, np.float32))

    a = turned(a, transA)
    if isinstance(a, Value) and not isinstance(b, Value):
        matrix, scale = filters_and_scale(b, 0 if transB else 1)
        filters = turned(matrix, not transB)
        assert not isinstance(filters, Value)
        y = times(_dense(net, a, filters, scale, None), alpha)
    else:
        right = turned(b if isinstance(b, Value) else floats(b), transB)
        y = times(_of_tensors(net, a, right), alpha)
    assert isinstance(y, Value)
    total = y if c is None else binary(net, "Add", y, times(c, beta))
    if total.full_shape != y.full_shape:
        raise ValueError("its bias is larger than its product")
    return total
