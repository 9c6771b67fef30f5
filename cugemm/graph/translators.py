"""ONNX operators on feature maps, as layers.

Each function takes the node and then its inputs, which are feature maps or constants. Its
keyword-only parameters are the attributes that it understands; `screening` has already refused
the values that it does not.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any

import numpy as np

from cugemm.graph import evaluators, layers
from cugemm.graph.layers import Layer, Shape, Window
from cugemm.graph.nodes import Node, UnsupportedError
from cugemm.plan import Activation

Array = np.ndarray
Integers = Sequence[int]


@dataclass(frozen=True)
class Map:
    """A feature map while the file is read."""

    name: str
    shape: Shape  # batch, channels, height, width


@dataclass(frozen=True, eq=False)
class IntegerWeights:
    """What a DequantizeLinear of symmetric int8 weights stands for."""

    values: Array
    scale: Array  # [n]


Operand = Map | Array


def _require(condition: object, problem: str) -> None:
    if not condition:
        raise UnsupportedError(problem)


def _floats(values: Any) -> Array:
    _require(isinstance(values, np.ndarray), "with quantized constants")
    _require(values.dtype == np.float32, f"with {values.dtype} weights")
    return values


def _window(
    kernel: Integers, strides: Integers, dilations: Integers, pads: Integers, auto_pad: str
) -> Window:
    _require(len(kernel) == len(strides) == len(dilations) == len(pads) / 2 == 2, "that is not 2-D")
    _require(min(kernel) > 0, "with an empty window")
    return Window(
        (kernel[0], kernel[1]),
        (strides[0], strides[1]),
        (dilations[0], dilations[1]),
        (pads[0], pads[1], pads[2], pads[3]),
        "NOTSET" if auto_pad == "VALID" else auto_pad,
    )


def conv(
    node: Node,
    x: Map,
    weights: Array | IntegerWeights,
    bias: Array | None = None,
    *,
    auto_pad: str = "NOTSET",
    dilations: Integers = (1, 1),
    group: int = 1,
    kernel_shape: Integers | None = None,
    pads: Integers = (0, 0, 0, 0),
    strides: Integers = (1, 1),
) -> Layer:
    if isinstance(weights, IntegerWeights):
        values, scale = weights.values, weights.scale
    else:
        values, scale = _floats(weights), None
    window = _window(values.shape[2:], strides, dilations, pads, auto_pad)
    bias = np.zeros(len(values), np.float32) if bias is None else _floats(bias)
    if tuple(kernel_shape or window.kernel) != window.kernel or bias.shape != (len(values),):
        raise ValueError("its kernel_shape or bias does not match its weights")
    _require(values.size, "with no channels")
    ends = (node.name, (x.name,), node.outputs[0])
    return layers.Conv(*ends, bias, Activation.NONE, window, values, scale)


def max_pool(
    node: Node,
    x: Map,
    *,
    kernel_shape: Integers,
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    dilations: Integers = (1, 1),
    pads: Integers = (0, 0, 0, 0),
    storage_order: int = 0,
    strides: Integers = (1, 1),
) -> Layer:
    """`storage_order` applies only to the indices, which are refused."""
    window = _window(kernel_shape, strides, dilations, pads, auto_pad)
    _require(
        all(pad < window.kernel[side % 2] for side, pad in enumerate(pads)),
        "with padding as wide as its window",
    )
    window = replace(window, ceil_mode=bool(ceil_mode))
    return layers.MaxPool(node.name, (x.name,), node.outputs[0], window)


def rescale(
    node: Node,
    *maps: Map,
    scale: Array | float = 1,
    bias: Array | float = 0,
    activation: Activation = Activation.NONE,
) -> Layer:
    biases, scales = (np.full(maps[0].shape[1], value, np.float32) for value in (bias, scale))
    inputs = tuple(x.name for x in maps)
    return layers.Rescale(node.name, inputs, node.outputs[0], biases, activation, scales)


def relu(node: Node, x: Map) -> Layer:
    return rescale(node, x, activation=Activation.RELU)


def swish(node: Node, x: Map, *, alpha: float = 1.0) -> Layer:
    return rescale(node, x, activation=Activation.SILU)


def batch_normalization(
    node: Node,
    x: Map,
    gain: Array,
    bias: Array,
    mean: Array,
    variance: Array,
    *,
    epsilon: float = 1e-5,
    momentum: float = 0.9,
    training_mode: int = 0,
) -> Layer:
    """`momentum` applies only to training, which is refused."""
    if any(_floats(values).shape != x.shape[1:2] for values in (gain, bias, mean, variance)):
        raise ValueError("its statistics do not match its channels")
    scale = gain / np.sqrt(variance.astype(np.float64) + epsilon)
    return rescale(node, x, scale=scale, bias=bias - mean * scale)


def _map_and_channel_values(a: Operand, b: Operand) -> tuple[Map, Array]:
    x, values = (a, b) if isinstance(a, Map) else (b, a)
    assert isinstance(x, Map) and not isinstance(values, Map)
    shape = (1,) * (4 - _floats(values).ndim) + values.shape
    _require(shape in ((1, 1, 1, 1), (1, x.shape[1], 1, 1)), "with a constant not per channel")
    return x, values.reshape(-1)


def add(node: Node, a: Operand, b: Operand) -> Layer:
    if isinstance(a, Map) and isinstance(b, Map):
        _require(a.shape == b.shape, "of feature maps with different shapes")
        return rescale(node, a, b)
    x, values = _map_and_channel_values(a, b)
    return rescale(node, x, bias=values)


def subtract(node: Node, a: Operand, b: Operand) -> Layer:
    x, values = _map_and_channel_values(a, b)
    return rescale(node, x, bias=-values) if x is a else rescale(node, x, scale=-1, bias=values)


def multiply(node: Node, a: Operand, b: Operand) -> Layer:
    x, values = _map_and_channel_values(a, b)
    return rescale(node, x, scale=values)


def divide(node: Node, a: Operand, b: Operand) -> Layer:
    x, values = _map_and_channel_values(a, b)
    return rescale(node, x, scale=1 / values)


def identity(node: Node, x: Map) -> Map:
    return x


def cast(node: Node, x: Map, *, to: int, saturate: int = 1) -> Map:
    """Half-precision models are computed in float32 throughout."""
    return x


def concat(node: Node, *parts: Map, axis: int) -> Layer:
    return layers.Concat(node.name, tuple(part.name for part in parts), node.outputs[0])


def split(
    node: Node,
    x: Map,
    sizes: Array | None = None,
    *,
    axis: int = 0,
    split: Integers | None = None,
    num_outputs: int,
) -> list[Layer]:
    runs = list(pairwise(evaluators.split_edges(x.shape[1], num_outputs, sizes, split)))
    _require(all(start < stop for start, stop in runs), "with an empty part")
    return [
        layers.Slice(node.name, (x.name,), output, *run)
        for output, run in zip(node.outputs, runs, strict=True)
    ]


def slice_channels(node: Node, x: Map, *bounds: Array) -> Layer:
    index = evaluators.slices(4, *bounds)
    channels = range(x.shape[1])[index[1]]
    # Any bound on another axis would cut at some batch or size, if not at this one.
    others_whole = all(range(2**31 - 1)[index[axis]] == range(2**31 - 1) for axis in (0, 2, 3))
    _require(channels and channels.step == 1 and others_whole, "of anything but a run of channels")
    return layers.Slice(node.name, (x.name,), node.outputs[0], channels.start, channels.stop)


def resize(
    node: Node,
    x: Map,
    roi: Array | None = None,
    scales: Array | None = None,
    sizes: Array | None = None,
    *,
    axes: Integers = (0, 1, 2, 3),
    coordinate_transformation_mode: str = "half_pixel",
    keep_aspect_ratio_policy: str = "stretch",
    mode: str = "nearest",
    nearest_mode: str = "round_prefer_floor",
    antialias: int = 0,
    cubic_coeff_a: float = -0.75,
    exclude_outside: int = 0,
    extrapolation_value: float = 0.0,
) -> Layer:
    """`roi` and the last four attributes apply only to modes that are refused."""
    factors = np.ones(4)
    if sizes is not None and sizes.size:
        factors[list(axes)] = sizes / np.array(x.shape)[list(axes)]
    else:
        factors[list(axes)] = scales
    _require(
        (factors[:2] == 1).all() and (factors >= 1).all() and (factors % 1 == 0).all(),
        "by anything but a whole factor in height and width",
    )
    factor = (int(factors[2]), int(factors[3]))
    shifts = (coordinate_transformation_mode, nearest_mode) == ("asymmetric", "round_prefer_floor")
    _require(max(factor) <= 2 or not shifts, "with coordinates that do not simply repeat pixels")
    return layers.Upsample(node.name, (x.name,), node.outputs[0], factor)
