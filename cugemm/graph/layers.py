"""A network in the few layers that cugemm computes, free of any batch or picture size.

Tensors are named as in the ONNX file, and shapes are (channels, height, width).
"""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from fractions import Fraction

import numpy as np

from cugemm.plan import Activation, Pair

Shape = tuple[int, ...]
MAX_TENSOR_ELEMENTS = 2**29 - 1  # under 2 GiB as float32


class ShapeError(ValueError):
    """A layer's inputs do not fit it. Whether the file or the size is at fault, callers know."""


@dataclass(frozen=True)
class Grid:
    """The values that a uint8 tensor can hold: (byte - zero_point) * scale."""

    scale: float
    zero_point: int


@dataclass(frozen=True)
class Window:
    """How a convolution or pool slides, with ONNX's meaning of each field."""

    kernel: Pair
    stride: Pair = (1, 1)
    dilation: Pair = (1, 1)
    pads: tuple[int, int, int, int] = (0, 0, 0, 0)  # top, left, bottom, right
    auto_pad: str = "NOTSET"
    ceil_mode: bool = False

    def reach(self, axis: int) -> int:
        return (self.kernel[axis] - 1) * self.dilation[axis] + 1

    def _fit(self, axis: int, size: int) -> tuple[int, int]:
        stride, before = self.stride[axis], self.pads[axis]
        if self.auto_pad != "NOTSET":
            count = -(-size // stride)
            total = max(0, (count - 1) * stride + self.reach(axis) - size)
            return count, (total + (self.auto_pad == "SAME_LOWER")) // 2
        room = size + before + self.pads[axis + 2] - self.reach(axis)
        if room < 0:
            raise ShapeError(f"its window of {self.reach(axis)} is wider than its input of {size}")
        if not self.ceil_mode:
            return room // stride + 1, before
        # Rounding up never adds a window that starts in the far padding.
        return min(-(-room // stride), (size + before - 1) // stride) + 1, before

    def fit(self, size: Sequence[int]) -> tuple[Pair, Pair]:
        """The output's size, and the top and left padding, for an input of `size`."""
        (height, top), (width, left) = self._fit(0, size[0]), self._fit(1, size[1])
        return (height, width), (top, left)


@dataclass(frozen=True, eq=False)
class Layer:
    name: str
    inputs: tuple[str, ...]
    output: str

    def shape(self, *inputs: Shape) -> Shape:
        return inputs[0]


@dataclass(frozen=True, eq=False)
class Input(Layer):
    """One of the file's inputs, whose name is the layer's."""


@dataclass(frozen=True, eq=False)
class Arithmetic(Layer):
    """activation(linear part + bias) + residual, where the residual is a second input."""

    bias: np.ndarray  # float32 [channels]
    activation: Activation

    @property
    def has_residual(self) -> bool:
        return len(self.inputs) == 2

    def shape(self, *inputs: Shape) -> Shape:
        if inputs[0] != inputs[-1]:
            raise ShapeError(f"it adds shapes {list(inputs[0])} and {list(inputs[1])}")
        return inputs[0]


@dataclass(frozen=True, eq=False)
class Rescale(Arithmetic):
    """A lone normalization, activation, add or change of grid."""

    scale: np.ndarray  # float32 [channels]

    @property
    def is_affine(self) -> bool:
        return bool(self.bias.any() or (self.scale != 1).any())


@dataclass(frozen=True, eq=False)
class Conv(Arithmetic):
    window: Window
    weights: np.ndarray  # [n, c, kernel_height, kernel_width]: float32, or int8 with a scale
    weight_scale: np.ndarray | None = None  # float32 [n]

    def float_weights(self) -> np.ndarray:
        if self.weight_scale is None:
            return self.weights
        return self.weights * self.weight_scale[:, None, None, None]

    def shape(self, *inputs: Shape) -> Shape:
        channels, *size = inputs[0]
        if channels != self.weights.shape[1]:
            raise ShapeError(f"it expects {self.weights.shape[1]} channels and gets {channels}")
        return super().shape((len(self.weights), *self.window.fit(size)[0]), *inputs[1:])


@dataclass(frozen=True, eq=False)
class MaxPool(Layer):
    window: Window

    def shape(self, *inputs: Shape) -> Shape:
        return (inputs[0][0], *self.window.fit(inputs[0][1:])[0])


@dataclass(frozen=True, eq=False)
class Upsample(Layer):
    factor: Pair

    def shape(self, *inputs: Shape) -> Shape:
        channels, height, width = inputs[0]
        return (channels, height * self.factor[0], width * self.factor[1])


@dataclass(frozen=True, eq=False)
class Concat(Layer):
    """Joins its inputs' channels."""

    def shape(self, *inputs: Shape) -> Shape:
        sizes = {shape[1:] for shape in inputs}
        if len(sizes) > 1:
            listed = " and ".join(f"{height}x{width}" for height, width in sorted(sizes))
            raise ShapeError(f"it joins maps of {listed}")
        return (sum(shape[0] for shape in inputs), *inputs[0][1:])


@dataclass(frozen=True, eq=False)
class Slice(Layer):
    """A run of its input's channels."""

    start: int
    stop: int

    def shape(self, *inputs: Shape) -> Shape:
        return (self.stop - self.start, *inputs[0][1:])


@dataclass(frozen=True)
class Level:
    """The two logit maps of one resolution of a YOLOv8 head."""

    boxes: str
    scores: str
    stride: int  # input pixels per cell


@dataclass(frozen=True)
class Head:
    """Decodes its levels, in order, into one output of [4 + classes, anchors]."""

    output: str
    levels: tuple[Level, ...]
    bins: int
    classes: int

    @property
    def inputs(self) -> tuple[str, ...]:
        return tuple(name for level in self.levels for name in (level.boxes, level.scores))

    def shape(self, shapes: Mapping[str, Shape]) -> Shape:
        anchors = sum(math.prod(shapes[level.scores][1:]) for level in self.levels)
        return (4 + self.classes, anchors)


@dataclass(frozen=True, eq=False)
class Network:
    """Layers in an order in which they can run, ending in either a head or raw outputs."""

    layers: tuple[Layer, ...]
    outputs: Mapping[str, str]  # the tensor behind each raw output
    head: Head | None
    grids: Mapping[str, Grid]  # of each rounded tensor; empty in a float network

    @property
    def results(self) -> tuple[str, ...]:
        """The tensors that leave the layers."""
        return self.head.inputs if self.head else tuple(self.outputs.values())

    def read_counts(self) -> Counter[str]:
        """How often layers read each tensor."""
        return Counter(name for layer in self.layers for name in layer.inputs)


def checked_shape(layer: Layer, inputs: Sequence[Shape]) -> Shape:
    shape = layer.shape(*inputs)
    if math.prod(shape) > MAX_TENSOR_ELEMENTS:
        raise ShapeError(f"its shape {list(shape)} is over the limit of 2 GiB for one tensor")
    return shape


def strides(layers: Sequence[Layer]) -> dict[str, tuple[Fraction, Fraction]]:
    """Input pixels per cell of each tensor, down and across."""
    found: dict[str, tuple[Fraction, Fraction]] = {}
    for layer in layers:
        down, across = found[layer.inputs[0]] if layer.inputs else (Fraction(1), Fraction(1))
        if isinstance(layer, Conv | MaxPool) and layer.window.stride != (1, 1):
            down, across = down * layer.window.stride[0], across * layer.window.stride[1]
        elif isinstance(layer, Upsample):
            down, across = down / layer.factor[0], across / layer.factor[1]
        found[layer.output] = (down, across)
    return found
