"""Normalizations. With constant statistics they are a scale and a bias, and else a formula."""

import math
from dataclasses import replace

import numpy as np

from cugemm.graph.reading import evaluators, moves, reductions
from cugemm.graph.reading.arithmetic import Term, binary, per_channel
from cugemm.graph.reading.assembly import Assembly
from cugemm.graph.reading.values import (
    Array,
    Integers,
    Value,
    require,
)


def _along_channels(x: Value, values: Array) -> Array:
    if values.shape != x.shape[1:2]:
        raise ValueError("its statistics do not match its channels")
    return values.reshape(-1, *[1] * (x.ndim - 2))


def _scaled(net: Assembly, x: Value, scale: Array, bias: Array) -> Value:
    scales, biases = per_channel(x, scale), per_channel(x, bias)
    if scales is None or biases is None:
        return binary(net, "Add", binary(net, "Mul", x, scale), bias)
    return net.view(x, net.rescale(x.name, scale=scales, bias=biases))


def batch_normalization(
    net: Assembly,
    x: Value,
    gain: Array,
    bias: Array,
    mean: Array,
    variance: Array,
    *,
    epsilon: float = 1e-5,
    momentum: float = 0.9,
    spatial: int = 1,
    training_mode: int = 0,
) -> Value:
    """`momentum` applies only to training. Without `spatial`, each element has its statistics."""
    if training_mode or any(net.node.outputs[1:]):
        raise evaluators.in_training_mode()
    if spatial or gain.ndim == 1:
        gain, bias, mean, variance = (_along_channels(x, y) for y in (gain, bias, mean, variance))
    scale = gain / np.sqrt(variance.astype(np.float64) + epsilon)
    return _scaled(net, x, scale, bias - mean * scale)


def image_scaler(
    net: Assembly, x: Value, *, scale: float = 1.0, bias: list[float] | None = None
) -> Value:
    """An experiment of opsets 7 to 9, which Core ML's converter wrote."""
    biases = np.zeros(()) if bias is None else _along_channels(x, np.array(bias))
    return _scaled(net, x, np.array(scale), biases)


def _standardized(x: Term, axes: Integers, epsilon: float) -> Term:
    centred = x - reductions.mean(x, axes)
    return centred / (reductions.mean(centred * centred, axes) + epsilon).apply("Sqrt")


def layer_normalization(
    net: Assembly,
    x: Value,
    gain: Array,
    bias: Array | None = None,
    *,
    axis: int = -1,
    epsilon: float = 1e-5,
    stash_type: int = 1,
) -> Value:
    """`stash_type` asks for float32 statistics or coarser ones."""
    require(not any(net.node.outputs[1:]), "with statistics as outputs")
    y = _standardized(Term(net, x), range(x.axis(axis), x.ndim), epsilon) * gain
    return (y if bias is None else y + bias).placed_like(x)


def group_normalization(
    net: Assembly,
    x: Value,
    gain: Array,
    bias: Array,
    *,
    num_groups: int,
    epsilon: float = 1e-5,
    stash_type: int = 1,
) -> Value:
    """Before opset 21, the gain and bias are given for each group."""
    batch, channels = x.full_shape[0], x.shape[x.axis(1)]
    if channels % num_groups:
        raise ValueError("its groups do not divide its channels")
    groups = net.reshaped(x, (batch, num_groups, math.prod(x.shape[1:]) // num_groups))
    y = _standardized(Term(net, replace(groups, free_axis=2)), [2], epsilon).value
    gain, bias = (_along_channels(x, z.repeat(channels // len(z))) for z in (gain, bias))
    return (Term(net, net.reshaped(y, x.full_shape)) * gain + bias).placed_like(x)


def instance_normalization(
    net: Assembly, x: Value, gain: Array, bias: Array, *, epsilon: float = 1e-5
) -> Value:
    y = _standardized(Term(net, x), range(2, x.ndim), epsilon)
    return (y * _along_channels(x, gain) + _along_channels(x, bias)).placed_like(x)


def local_response_normalization(
    net: Assembly,
    x: Value,
    *,
    size: int,
    alpha: float = 1e-4,
    beta: float = 0.75,
    bias: float = 1.0,
) -> Value:
    require(0 < size <= 32, "over many channels")
    term, channels = Term(net, x), x.shape[x.axis(1)]
    squares = moves.padded_with(net, (term * term).value, 1, ((size - 1) // 2, size // 2), 0)
    first, *others = (
        Term(net, moves.cut_along(net, squares, 1, slice(i, i + channels))) for i in range(size)
    )
    base = sum(others, first) * (alpha / size) + bias
    return (term * (base.apply("Log") * -beta).apply("Exp")).placed_like(x)


def lp_normalization(net: Assembly, x: Value, *, axis: int = -1, p: int = 2) -> Value:
    require(p in (1, 2), f"with p={p}")
    norm = Term(net, reductions.reduction(net, x, f"L{p}", [x.axis(axis)]))
    return (Term(net, x) / norm.apply("Max", 1e-30)).placed_like(x)  # zeros stay zeros
