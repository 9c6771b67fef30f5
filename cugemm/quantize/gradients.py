"""Backpropagation through a float network, in NumPy, for one sample.

Each rule takes a layer, the gradient of its result, that result and its operands, and gives the
gradient of each operand.
"""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from cugemm.graph import layers
from cugemm.graph.layers import Layer, Network, Shape, Window
from cugemm.graph.numpy_functions import FUNCTIONS, activate, sigmoid, softmax
from cugemm.graph.walker import function_for, walk
from cugemm.plan import Activation, divide_up

Array = np.ndarray
Gradients = Sequence[Array]

_BAND_PIXELS = 1024  # a convolution goes back through bands of rows, to stay in the cache


def _per_channel(values: Array) -> Array:
    return values[:, None, None]


def _slope(layer: layers.Arithmetic, x: Array) -> Array | None:
    """The activation's derivative at `x`."""
    match layer.activation:
        case Activation.RELU:
            return x > 0
        case Activation.SILU:
            share = sigmoid(x)
            return share * (1 + x * (1 - share))
        case Activation.HARD_SWISH:
            return np.where(np.abs(x) < 3, x / 3 + np.float32(0.5), x > 0)
        case Activation.CLIP:
            return (x > layer.limits[0]) & (x < layer.limits[1])
        case Activation.LEAKY:
            assert layer.slope is not None
            return np.where(x > 0, np.float32(1), _per_channel(layer.slope))
        case Activation.SIGMOID:
            return sigmoid(x) * sigmoid(-x)
    return None


def _summed_to(gradient: Array, shape: Shape) -> Array:
    """Undoes broadcasting."""
    return gradient.sum(tuple(np.flatnonzero(np.array(shape) == 1)), keepdims=True)


def _untaken(gradient: Array, indices: Array, axis: int, length: int) -> Array:
    """Undoes `take`. A negative index took nothing."""
    order = np.flatnonzero(indices >= 0)
    order = order[np.argsort(indices[order], kind="stable")]
    sources, starts = np.unique(indices[order], return_index=True)
    moved = np.moveaxis(gradient, axis, 0)
    result = np.zeros((length, *moved.shape[1:]), np.float32)
    if len(order):
        result[sources] = np.add.reduceat(moved[order], starts)
    return np.moveaxis(result, 0, axis)


def _canvas(window: Window, shape: Shape, fill: float = 0) -> tuple[Array, Array]:
    """A new map, and a writable view [channels, kernel, kernel, height, width] of its windows."""
    channels, height, width = shape
    (rows, columns), (top, left) = window.fit((height, width))
    (down, across), reaches = window.stride, (window.reach(0), window.reach(1))
    size = np.maximum(
        (top + height, left + width), np.add(((rows - 1) * down, (columns - 1) * across), reaches)
    )
    padded = np.full((channels, *size), fill, np.float32)
    covered = sliding_window_view(padded, reaches, axis=(1, 2), writeable=True)
    covered = covered[:, : rows * down : down, : columns * across : across]
    covered = covered[..., :: window.dilation[0], :: window.dilation[1]]
    return padded[:, top : top + height, left : left + width], covered.transpose(0, 3, 4, 1, 2)


def _conv(layer: layers.Conv, gradient: Array, y: Array, x: Array) -> Gradients:
    filters = layer.weights.reshape(layer.groups, len(y) // layer.groups, -1)
    product = np.multiply if filters.shape[1] == 1 else np.matmul

    def by_tap(band: Array) -> Array:
        return product(filters.mT, band.reshape(*filters.shape[:2], -1))

    if layer.window == Window((1, 1)):
        return [by_tap(gradient).reshape(x.shape)]
    (result, covered), rows = _canvas(layer.window, x.shape), divide_up(_BAND_PIXELS, y.shape[2])
    for top in range(0, y.shape[1], rows):
        band = covered[..., top : top + rows, :]
        parts = by_tap(gradient[:, top : top + rows]).reshape(band.shape)
        for row, column in np.ndindex(layer.window.kernel):  # in turn, since they overlap
            band[:, row, column] += parts[:, row, column]
    return [result]


def _average_pool(layer: layers.AveragePool, gradient: Array, y: Array, x: Array) -> Gradients:
    shared = gradient / np.outer(*layer.divisors(x.shape[1:])).astype(np.float32).clip(1)
    if (window := layer.window) is None:
        return [np.broadcast_to(shared, x.shape)]
    result, covered = _canvas(window, x.shape)
    if all(window.reach(i) <= window.stride[i] or y.shape[1 + i] == 1 for i in (0, 1)):
        covered[...] = shared[:, None, None]  # windows that never overlap can be huge
    else:
        for row, column in np.ndindex(window.kernel):
            covered[:, row, column] += shared
    return [result]


def _max_pool(layer: layers.MaxPool, gradient: Array, y: Array, x: Array) -> Gradients:
    (result, covered), unclaimed = _canvas(layer.window, x.shape), gradient.copy()
    source, candidates = _canvas(layer.window, x.shape, -np.inf)
    source[...] = x
    for row, column in np.ndindex(layer.window.kernel):
        claimed = unclaimed * (candidates[:, row, column] == y)
        covered[:, row, column] += claimed
        unclaimed -= claimed
    return [result]


def _pixel_move(layer: layers.PixelMove, gradient: Array, y: Array, x: Array) -> Gradients:
    for axis in (1, 2):
        gradient = _untaken(gradient, layer.sources(x.shape[1:], axis - 1), axis, x.shape[axis])
    return [gradient]


def _bilinear(layer: layers.Bilinear, gradient: Array, y: Array, x: Array) -> Gradients:
    for axis in (1, 2):
        first, second, share = layer.taps(x.shape[1:], axis - 1)
        share = share[:, None] if axis == 1 else share
        both = np.concatenate([gradient * (1 - share), gradient * share], axis)
        gradient = _untaken(both, np.concatenate([first, second]), axis, x.shape[axis])
    return [gradient]


def _depth_to_space(layer: layers.DepthToSpace, gradient: Array, y: Array, x: Array) -> Gradients:
    blocks = gradient.reshape(len(y), x.shape[1], layer.factor[0], x.shape[2], layer.factor[1])
    return [blocks.transpose(2, 4, 0, 1, 3).reshape(x.shape)]


def _pasted(gradient: Array, index: slice | tuple[slice, ...], x: Array) -> Gradients:
    result = np.zeros(x.shape, np.float32)
    result[index] = gradient
    return [result]


def _parted(gradient: Array, parts: Sequence[Array], axis: int) -> Gradients:
    return np.split(gradient, np.cumsum([part.shape[axis] for part in parts])[:-1], axis)


def _through_softmax(gradient: Array, y: Array, axis: int) -> Array:
    return y * (gradient - (gradient * y).sum(axis, keepdims=True))


def _attention(layer: layers.Attention, gradient: Array, y: Array, x: Array) -> Gradients:
    edges = [layer.key_channels, 2 * layer.key_channels]
    queries, keys, values = np.split(x.reshape(layer.heads, -1, x[0].size), edges, axis=1)
    shares = softmax(layer.scale * queries.mT @ keys, axis=2)
    gradient = gradient.reshape(values.shape)
    logits = layer.scale * _through_softmax(gradient.mT @ values, shares, axis=2)
    parts = [keys @ logits.mT, queries @ logits, gradient @ shares]
    return [np.concatenate(parts, axis=1).reshape(x.shape)]


PARTIALS: Mapping[str, Callable[..., Sequence[Array | int]]] = {
    "Abs": lambda y, x: [np.sign(x)],
    "Erf": lambda y, x: [2 / math.sqrt(math.pi) * np.exp(-x * x)],
    "Exp": lambda y, x: [y],
    # Its steps pass small errors on rarely, but then in full.
    "Floor": lambda y, x: [1],
    "Log": lambda y, x: [1 / x],
    "Sigmoid": lambda y, x: [y * sigmoid(-x)],
    "Sqrt": lambda y, x: [0.5 / y],
    "Tanh": lambda y, x: [1 - y * y],
    "Add": lambda y, a, b: [1, 1],
    "Div": lambda y, a, b: [1 / b, -y / b],
    "Max": lambda y, a, b: [a >= b, a < b],
    "Min": lambda y, a, b: [a <= b, a > b],
    "Mul": lambda y, a, b: [b, a],
    "Sub": lambda y, a, b: [1, -1],
}


def _elementwise(op: str, gradient: Array, y: Array, *operands: Array) -> Gradients:
    products = (gradient * partial for partial in PARTIALS[op](y, *operands))
    # A pole, such as a square root's at 0, says nothing about steps of a finite size.
    finite = (np.where(np.isfinite(product), product, 0) for product in products)
    return [_summed_to(each, x.shape) for each, x in zip(finite, operands, strict=True)]


def _reduce(layer: layers.Reduce, gradient: Array, y: Array, x: Array) -> Gradients:
    return [np.broadcast_to(gradient, x.shape) if layer.op == "Sum" else gradient * (x == y)]


def _matmul(layer: layers.MatMul, gradient: Array, y: Array, a: Array, b: Array) -> Gradients:
    return [_summed_to(gradient @ b.mT, a.shape), _summed_to(a.mT @ gradient, b.shape)]


def _unknown(layer: layers.Fallback, gradient: Array, y: Array, *operands: Array) -> Gradients:
    """Without a derivative, assume that a relative error passes through at its size."""
    generator, energy = np.random.default_rng(0), np.linalg.norm(gradient) * y.std()
    return [
        generator.standard_normal(x.shape, np.float32) * energy / (x.std() * x.size**0.5 or 1)
        for x in operands
    ]


def _reshaped(layer: Layer, gradient: Array, y: Array, *operands: Array) -> Gradients:
    return [gradient.reshape(x.shape) for x in operands]


RULES: Mapping[type[Layer], Callable[..., Gradients]] = {
    layers.Input: _reshaped,
    layers.Conv: _conv,
    layers.Rescale: lambda layer, gradient, y, x: [gradient * _per_channel(layer.scale)],
    layers.AveragePool: _average_pool,
    layers.Multiply: lambda layer, *arrays: _elementwise("Mul", *arrays),
    layers.BroadcastAdd: lambda layer, *arrays: _elementwise("Add", *arrays),
    layers.Bilinear: _bilinear,
    layers.Attention: _attention,
    layers.MaxPool: _max_pool,
    layers.Concat: lambda layer, gradient, y, *parts: _parted(gradient, parts, 0),
    layers.Slice: lambda layer, gradient, y, x: _pasted(
        gradient, slice(layer.start, layer.stop), x
    ),
    layers.Shuffle: lambda layer, gradient, y, x: [_untaken(gradient, layer.channels, 0, len(x))],
    layers.DepthToSpace: _depth_to_space,
    layers.PixelMove: _pixel_move,
    layers.ToMap: _reshaped,
    layers.Constant: _reshaped,
    layers.Elementwise: lambda layer, *arrays: _elementwise(layer.op, *arrays),
    layers.Round: _reshaped,
    layers.Reshape: _reshaped,
    layers.Transpose: lambda layer, gradient, y, x: [gradient.transpose(np.argsort(layer.axes))],
    layers.Cut: lambda layer, gradient, y, x: _pasted(gradient, layer.index, x),
    layers.Join: lambda layer, gradient, y, *parts: _parted(gradient, parts, layer.axis),
    layers.Reduce: _reduce,
    layers.Softmax: lambda layer, gradient, y, x: [_through_softmax(gradient, y, layer.axis)],
    layers.MatMul: _matmul,
    layers.Fallback: _unknown,
}


class Tape:
    """One forward pass, with all that is needed to go back through it once."""

    def __init__(self, network: Network, sample: Mapping[str, Array]) -> None:
        self._network = network
        self._slopes: dict[str, Array | None] = {}
        functions = {**FUNCTIONS, layers.Conv: self._arithmetic, layers.Rescale: self._arithmetic}
        self.values = {layer.output: y for layer, y in walk(network, sample, functions)}

    def _arithmetic(self, layer: layers.Arithmetic, x: Array, *residual: Array) -> Array:
        plain = replace(layer, inputs=layer.inputs[:1], activation=Activation.NONE, gain=None)
        y = function_for(plain, FUNCTIONS)(plain, x)
        if residual and layer.residual_first:
            y = y + residual[0]
        self._slopes[layer.output] = _slope(layer, y)
        y = activate(layer, y)
        if residual and not layer.residual_first:
            y = y + residual[0]
        return y if layer.gain is None else y * _per_channel(layer.gain)

    def backward(self, seeds: Mapping[str, Array]) -> Iterator[tuple[Layer, Array, Array, Array]]:
        """From the last layer to the first: its result, that result's gradient, and its sums'."""
        gradients = dict(seeds)
        for layer in reversed(self._network.layers):
            y = self.values.pop(layer.output)
            if (outer := gradients.pop(layer.output, None)) is None:
                outer = np.zeros(y.shape, np.float32)
            inner, operands, residual = outer, [self.values[name] for name in layer.inputs], []
            if isinstance(layer, layers.Computed) and layer.gain is not None:
                inner = inner * _per_channel(layer.gain)
            if isinstance(layer, layers.Arithmetic):
                after = inner
                if (slope := self._slopes.pop(layer.output)) is not None:
                    inner = inner * slope
                if layer.has_residual:
                    operands, residual = operands[:1], [inner if layer.residual_first else after]
            yield layer, y, outer, inner
            found = [*function_for(layer, RULES)(layer, inner, y, *operands), *residual]
            for name, gradient in zip(layer.inputs, found, strict=True):
                gradients[name] = gradients[name] + gradient if name in gradients else gradient
