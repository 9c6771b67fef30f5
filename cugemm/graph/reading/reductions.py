"""Reductions, global pools and softmax."""

import math

from cugemm.graph import layers
from cugemm.graph.reading import evaluators
from cugemm.graph.reading.arithmetic import Term
from cugemm.graph.reading.assembly import Assembly, leading_ones
from cugemm.graph.reading.recovery import to_map
from cugemm.graph.reading.values import (
    CHANNELS,
    CHANNELS_FIRST,
    Array,
    Integers,
    Value,
)


def _reduced(x: Term, op: str, axes: Integers) -> Term:
    net, value = x.net, x.value
    for axis in sorted(map(value.axis, axes), reverse=True):
        skip = leading_ones([value], axis)
        value = net.apply(layers.Reduce, [value], skip, op, axis - skip)
    return Term(net, value)


def mean(x: Term, axes: Integers) -> Term:
    return _reduced(x, "Sum", axes) / math.prod(x.value.shape[axis] for axis in axes)


def _pooled(net: Assembly, x: Value, op: str, axes: Integers) -> Value | None:
    """A mean or a maximum over all the pixels of a feature map."""
    if op not in ("Mean", "Max"):
        return None
    if x.roles is None:
        is_flat_map = net.producers[x.name].makes_map and x.shape[:2] == (1, net.shapes[x.name][0])
        if not is_flat_map or list(axes) != list(range(2, x.ndim)):
            return None
        x = x.like(x.name, (*x.shape[:2], *[1] * len(axes)), (None, CHANNELS, *[None] * len(axes)))
    assert x.roles is not None
    long_axes = {axis for axis, side in enumerate(x.shape) if side > 1}
    pixel_axes = {axis for axis in long_axes if x.roles[axis] != CHANNELS}
    if long_axes.intersection(axes) != pixel_axes:
        return None
    if op == "Mean":
        return net.view(x, net.add(layers.AveragePool, [x.name], None))
    _, height, width = net.shapes[x.name]
    return net.view(x, net.add(layers.GlobalMaxPool, [x.name], layers.Window((height, width))))


def reduction(net: Assembly, x: Value, op: str, axes: Integers) -> Value:
    if pooled := _pooled(net, x, op, axes):
        return pooled
    term = Term(net, x)
    match op:
        case "Mean":
            return mean(term, axes).value
        case "Min":
            return (_reduced(term * -1, "Max", axes) * -1).value
        case "L1":
            return _reduced(term.apply("Abs"), "Sum", axes).value
        case "L2":
            return _reduced(term * term, "Sum", axes).apply("Sqrt").value
        case "SumSquare":
            return _reduced(term * term, "Sum", axes).value
    return _reduced(term, op, axes).value


def reduce(
    net: Assembly,
    x: Value,
    which: Array | None = None,
    *,
    axes: Integers | None = None,
    keepdims: int = 1,
    noop_with_empty_axes: int = 0,
) -> Value:
    given = evaluators.input_or_attribute(which, axes) or (
        () if noop_with_empty_axes else range(x.ndim)
    )
    over = sorted({x.axis(axis) for axis in given})
    y = reduction(net, x, net.node.op.removeprefix("Reduce"), over)
    kept = tuple(side for axis, side in enumerate(y.full_shape) if keepdims or axis not in over)
    return net.reshaped(y, kept)


def global_pool(net: Assembly, x: Value) -> Value:
    if x.ndim in CHANNELS_FIRST and x.shape[0] == 1 and x.role(1) != CHANNELS:
        x = to_map(net, x, CHANNELS_FIRST[x.ndim])
    op = "Max" if net.node.op == "GlobalMaxPool" else "Mean"
    return reduction(net, x, op, [x.axis(axis) for axis in range(2, x.ndim)])


def softmax(net: Assembly, x: Value, *, axis: int | None = None) -> Value:
    """Softmax and LogSoftmax. Before opset 13, they span every axis from `axis` on."""
    shape, is_flat = x.full_shape, net.opset < 13
    axis = x.axis((1 if is_flat else -1) if axis is None else axis)
    if is_flat and axis < x.ndim - 1:
        x = net.reshaped(x, (*shape[:axis], math.prod(shape[axis:])))
        x.check_not_batch(axis)
    if net.node.op == "LogSoftmax":
        shifted = Term(net, x) - _reduced(Term(net, x), "Max", [axis])
        y = (shifted - _reduced(shifted.apply("Exp"), "Sum", [axis]).apply("Log")).value
    else:
        skip = leading_ones([x], axis)
        y = net.apply(layers.Softmax, [x], skip, axis - skip)
    return net.reshaped(y, shape)
