"""Layers that compute new values on feature maps. Each result can have a grid of its own."""

import math
from dataclasses import dataclass, field
from enum import Enum

import numpy as np

from cugemm.graph.layers.base import MAX_TENSOR_ELEMENTS, Layer, Shape, ShapeError, Window
from cugemm.graph.layers.scaling import Scaling
from cugemm.plan import Activation


class Order(Enum):
    """How one sample of a file's input is laid out."""

    CHANNELS_FIRST = "channels first"  # [c, h, w], [c, w] or [c]
    CHANNELS_LAST = "channels last"  # [h, w, c] or [w, c]
    TENSOR = "tensor"  # anything else: it stays a float tensor of that shape


@dataclass(frozen=True, eq=False)
class Input(Layer):
    """One of the file's inputs, whose name is the layer's. `shape` takes the file's own shape.

    With a `scale`, each channel becomes x * scale + bias before it is rounded.
    """

    order: Order = Order.CHANNELS_FIRST
    scale: np.ndarray | None = None  # float32 [channels]
    bias: np.ndarray | None = None  # float32 [channels], given whenever `scale` is

    @property
    def makes_map(self) -> bool:
        return self.order != Order.TENSOR

    def shape(self, *inputs: Shape) -> Shape:
        if self.order == Order.TENSOR:
            return inputs[0]
        given = inputs[0]
        channels, *size = (given[-1], *given[:-1]) if self.order == Order.CHANNELS_LAST else given
        height, width = (1, 1, *size)[-2:]
        return (channels, height, width)


@dataclass(frozen=True, eq=False)
class Computed(Layer):
    """Its result is multiplied by `gain` last of all, just before it is rounded.

    Only the quantizer sets a gain, to even out the ranges of channels that share a grid.
    """

    gain: np.ndarray | None = field(default=None, kw_only=True)  # float32 [channels], positive


@dataclass(frozen=True, eq=False)
class Arithmetic(Computed):
    """activation(linear part + bias) + residual, where the residual is a second input.

    With `residual_first`, it is activation(linear part + bias + residual).
    """

    bias: np.ndarray  # float32 [channels]
    activation: Activation
    residual_first: bool = field(default=False, kw_only=True)
    limits: tuple[float, float] = field(default=(0.0, 0.0), kw_only=True)  # of CLIP; finite
    slope: np.ndarray | None = field(default=None, kw_only=True)  # of LEAKY: float32 [channels]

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
    """Any convolution, and any product with a constant matrix.

    A Gemm's window is its whole input map. A transposed convolution is a wider one that a
    DepthToSpace follows. A layer without `weight_scale`, or whose input has no grid, runs in float.
    """

    window: Window
    weights: np.ndarray  # [n, c / groups, height, width]: float32, or int8 with a scale
    weight_scale: np.ndarray | None = None  # float32 [n]
    groups: int = 1

    @property
    def is_depthwise(self) -> bool:
        """Whether each channel has one filter of its own."""
        return self.groups > 1 and self.weights.shape[:2] == (self.groups, 1)

    def float_weights(self) -> np.ndarray:
        if self.weight_scale is None:
            return self.weights
        return self.weights * self.weight_scale[:, None, None, None]

    def shape(self, *inputs: Shape) -> Shape:
        channels, *size = inputs[0]
        if channels != (expected := self.weights.shape[1] * self.groups):
            raise ShapeError(f"it expects {expected} channels and gets {channels}")
        return super().shape((len(self.weights), *self.window.fit(size)[0]), *inputs[1:])


@dataclass(frozen=True, eq=False)
class AveragePool(Computed):
    window: Window | None  # None pools the whole map
    counts_padding: bool = False

    def window_for(self, size: Shape) -> Window:
        return self.window or Window((size[0], size[1]))

    def divisors(self, size: Shape) -> tuple[np.ndarray, np.ndarray]:
        """For each output row, and each column, how many taps count. Their product divides."""
        window = self.window_for(size)
        counts, padding = window.fit(size)

        def along(axis: int) -> np.ndarray:
            starts = np.arange(counts[axis]) * window.stride[axis] - padding[axis]
            taps = starts[:, None] + np.arange(window.kernel[axis]) * window.dilation[axis]
            if not self.counts_padding:
                return ((taps >= 0) & (taps < size[axis])).sum(axis=1)
            # What `ceil_mode` adds beyond the padding never counts.
            end = size[axis] + window.pads[axis + 2] if window.auto_pad == "NOTSET" else math.inf
            return (taps < end).sum(axis=1)

        return along(0), along(1)

    def shape(self, *inputs: Shape) -> Shape:
        channels, size = inputs[0][0], inputs[0][1:]
        return (channels, *self.window_for(size).fit(size)[0])


@dataclass(frozen=True, eq=False)
class Broadcast(Computed):
    """Combines two maps. The result has the first's shape; any axis of the second may be 1."""

    def shape(self, *inputs: Shape) -> Shape:
        if any(side not in (1, whole) for whole, side in zip(*inputs, strict=True)):
            raise ShapeError(f"it combines shapes {list(inputs[0])} and {list(inputs[1])}")
        return inputs[0]


@dataclass(frozen=True, eq=False)
class Multiply(Broadcast):
    """A gate, as in squeeze-excite."""


@dataclass(frozen=True, eq=False)
class BroadcastAdd(Broadcast):
    """Maps of one shape are added by a Rescale, or as a residual."""


@dataclass(frozen=True, eq=False)
class Bilinear(Layer):
    scaling: Scaling

    def taps(self, size: Shape, axis: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """For each output row (axis 0) or column: two source indices, and the second's share."""
        places = self.scaling.places(size, axis).clip(0, size[axis] - 1)
        first = np.floor(places).astype(np.int32)
        return first, np.minimum(first + 1, size[axis] - 1), (places - first).astype(np.float32)

    def shape(self, *inputs: Shape) -> Shape:
        return (inputs[0][0], *self.scaling.result(inputs[0][1:]))


@dataclass(frozen=True, eq=False)
class Attention(Layer):
    """Self-attention over pixels, as in YOLO11.

    For each head in turn, the input's channels are its queries, its keys and its values. With
    those as [channels, pixels], the head's output is values @ softmax(scale * queries.T @ keys).T,
    where the softmax runs over the keys.
    """

    heads: int
    key_channels: int  # of one head; its queries have as many
    value_channels: int
    scale: float

    def shape(self, *inputs: Shape) -> Shape:
        channels, height, width = inputs[0]
        if channels != (expected := self.heads * (2 * self.key_channels + self.value_channels)):
            raise ShapeError(f"it expects {expected} channels and gets {channels}")
        if self.heads * (height * width) ** 2 > MAX_TENSOR_ELEMENTS:
            raise ShapeError(f"attention over {height}x{width} pixels needs over 2 GiB")
        return (self.heads * self.value_channels, height, width)
