"""Buffers and steps: all that a back end sees.

A plan describes one sample of one size; a back end repeats it over the batch. Kernels check no
bounds, so each step checks its own shapes when it is made, and relies on these rules:

- Feature maps are NHWC. Every view starts and ends on a multiple of CHANNEL_ALIGNMENT channels,
  and lowering gives the filler channels zero weights. The one exception is a buffer of exactly
  THIN_CHANNELS channels, which only `Ingest` writes and only `Conv` reads.
- In an INT8 plan every buffer is uint8, except the unclipped float32 output of a last layer.
  In a float plan, every buffer and weight is float32.
- A step never writes channels that it reads, and each channel of a buffer is written once.

docs/arithmetic.md defines what the steps compute.
"""

from dataclasses import dataclass
from enum import IntEnum

import numpy as np

from cugemm.errors import PlanError

CHANNEL_ALIGNMENT = 16
THIN_CHANNELS = 4
UINT8 = np.dtype(np.uint8)
FLOAT32 = np.dtype(np.float32)

Pair = tuple[int, int]
"""A (vertical, horizontal) pair."""


def divide_up(count: int, size: int) -> int:
    return -(-count // size)


def padded(channels: int) -> int:
    """With the filler channels that a view needs."""
    return divide_up(channels, CHANNEL_ALIGNMENT) * CHANNEL_ALIGNMENT


def _require(condition: object, name: str, problem: str) -> None:
    if not condition:
        raise PlanError(
            f"{name}: {problem}. Check the model with onnx.checker, or export it again."
        )


@dataclass(frozen=True, eq=False)
class Buffer:
    """One NHWC feature map in the arena. Compared by identity."""

    height: int
    width: int
    channels: int
    dtype: np.dtype = UINT8

    def __post_init__(self) -> None:
        shape = (self.height, self.width, self.channels)
        _require(min(shape) > 0, "a feature map", f"its shape {shape} is empty")
        _require(self.size_bytes < 2**31, "a feature map", f"its shape {shape} exceeds 2 GiB")

    @property
    def size_bytes(self) -> int:
        return self.height * self.width * self.channels * self.dtype.itemsize

    def view(self, channel_offset: int = 0, channels: int | None = None) -> "View":
        count = self.channels - channel_offset if channels is None else channels
        return View(self, channel_offset, count)


@dataclass(frozen=True)
class View:
    """A run of channels in every pixel of a buffer: how concat and split cost nothing."""

    buffer: Buffer
    channel_offset: int
    channels: int

    def __post_init__(self) -> None:
        start, end = self.channel_offset, self.channel_offset + self.channels
        edges = (start, end, self.buffer.channels)
        aligned = all(edge % CHANNEL_ALIGNMENT == 0 for edge in edges)
        _require(
            0 <= start < end <= self.buffer.channels
            and (aligned or edges == (0, THIN_CHANNELS, THIN_CHANNELS)),
            "a view",
            f"channels {start} to {end} of {self.buffer.channels} are misaligned or out of range",
        )

    @property
    def height(self) -> int:
        return self.buffer.height

    @property
    def width(self) -> int:
        return self.buffer.width

    @property
    def shape(self) -> tuple[int, int, int]:
        return (self.buffer.height, self.buffer.width, self.channels)

    @property
    def pixels(self) -> int:
        return self.buffer.height * self.buffer.width

    @property
    def dtype(self) -> np.dtype:
        return self.buffer.dtype

    @property
    def pixel_stride(self) -> int:
        """Elements from one pixel to the next."""
        return self.buffer.channels

    @property
    def is_thin(self) -> bool:
        return self.channels == THIN_CHANNELS

    def overlaps(self, other: "View") -> bool:
        return (
            self.buffer is other.buffer
            and self.channel_offset < other.channel_offset + other.channels
            and other.channel_offset < self.channel_offset + self.channels
        )


@dataclass(frozen=True)
class Port:
    """A float32 input or output of the ONNX file, in its own layout, without the batch axis."""

    name: str
    shape: tuple[int, ...]


class Activation(IntEnum):
    NONE = 0
    RELU = 1
    SILU = 2


@dataclass(frozen=True)
class Residual:
    """What the epilogue adds after the activation: (source - zero_point) * scale."""

    source: View
    scale: float = 1.0
    zero_point: int = 0


@dataclass(frozen=True, eq=False)
class Epilogue:
    """From sums to stored values. Arrays have one entry per target channel.

    A float32 target ignores `inverse_step` and `zero_point`. They are per channel so that merged
    sibling convolutions keep their own scales.
    """

    sum_offset: np.ndarray  # int32: removes the source's zero point from the sums
    scale: np.ndarray  # float32
    bias: np.ndarray  # float32
    activation: Activation
    residual: Residual | None
    inverse_step: np.ndarray  # float32: 1 / the target's scale
    zero_point: np.ndarray  # int32, 0 to 255

    @property
    def reads(self) -> tuple[View, ...]:
        return (self.residual.source,) if self.residual else ()

    def check(self, name: str, source: View, target: View) -> None:
        floats = (self.scale, self.bias, self.inverse_step)
        integers = (self.sum_offset, self.zero_point)
        _require(
            all(array.shape == (target.channels,) for array in floats + integers)
            and all(array.dtype == FLOAT32 for array in floats)
            and all(array.dtype == np.int32 for array in integers),
            name,
            "its scales do not match its channels",
        )
        # In this range no epilogue overflows, or meets the denormals that a GPU flushes.
        sizes = np.abs(np.concatenate(floats))
        _require(
            ((sizes == 0) | ((sizes >= 2.0**-60) & (sizes <= 2.0**60))).all(),
            name,
            "a scale or bias is not a number of size 2^-60 to 2^60",
        )
        _require(not (self.zero_point >> 8).any(), name, "a zero point is outside 0 to 255")
        _require(source.dtype != FLOAT32 or target.dtype == FLOAT32, name, "its types differ")
        for view in self.reads:
            _require(view.shape == target.shape, name, "its residual has another shape")
            _require(view.dtype == source.dtype, name, "its residual has another type")


@dataclass(frozen=True, eq=False)
class Ingest:
    """A CHW float32 input to an NHWC buffer, quantized if that is uint8.

    Filler channels get the zero point.
    """

    name: str
    port: Port
    target: View
    inverse_step: float = 1.0
    zero_point: int = 0

    def __post_init__(self) -> None:
        channels, *size = self.port.shape
        fits = size == [self.target.height, self.target.width] and channels <= self.target.channels
        _require(fits, self.name, "the input does not fit its buffer")

    @property
    def reads(self) -> tuple[View, ...]:
        return ()


@dataclass(frozen=True, eq=False)
class Conv:
    """A dense convolution and its epilogue. The target's size implies the far padding."""

    name: str
    source: View
    target: View
    weights: np.ndarray  # [n, kernel_height, kernel_width, c]: int8, or float32 in a float plan
    stride: Pair
    dilation: Pair
    padding: Pair  # top, left
    pad_value: int  # the source's zero point
    epilogue: Epilogue

    def __post_init__(self) -> None:
        ends = (self.target.channels, self.source.channels)
        _require(
            self.weights.ndim == 4
            and self.weights.size
            and self.weights.shape[::3] == ends
            and self.weights.dtype == (np.int8 if self.source.dtype == UINT8 else FLOAT32)
            and not self.target.is_thin,
            self.name,
            f"weights {self.weights.shape} do not fit its channels",
        )
        _require(min(self.stride + self.dilation) > 0, self.name, "a stride or dilation is below 1")
        _require(min(self.padding) >= 0, self.name, "its padding is negative")
        self.epilogue.check(self.name, self.source, self.target)
        # Less its offset, a sum has one term of at most 255 * 128 per weight.
        if self.source.dtype == UINT8 and self.weights[0].size * 255 * 128 >= 2**31:
            worst = 255 * int(np.abs(self.weights.astype(np.int32)).sum(axis=(1, 2, 3)).max())
            if worst >= 2**31:
                raise PlanError(
                    f"{self.name}: sums can reach {worst:,}, beyond int32. "
                    "Split the layer's input channels over two convolutions."
                )

    @property
    def kernel(self) -> Pair:
        return (self.weights.shape[1], self.weights.shape[2])

    @property
    def is_pointwise(self) -> bool:
        """Whether each target pixel comes from the source pixel in its place alone."""
        same_size = self.source.shape[:2] == self.target.shape[:2]
        return same_size and (self.kernel, self.stride, self.padding) == ((1, 1), (1, 1), (0, 0))

    @property
    def macs(self) -> int:
        """Multiply-adds per sample, filler channels included."""
        return self.target.pixels * self.weights.size

    @property
    def reads(self) -> tuple[View, ...]:
        return (self.source, *self.epilogue.reads)


@dataclass(frozen=True, eq=False)
class Rescale:
    """The epilogue with the source's values as its sums: a lone add, activation or copy."""

    name: str
    source: View
    target: View
    epilogue: Epilogue

    def __post_init__(self) -> None:
        same = self.source.shape == self.target.shape and not self.source.is_thin
        _require(same, self.name, "its input and output differ in shape")
        self.epilogue.check(self.name, self.source, self.target)

    @property
    def reads(self) -> tuple[View, ...]:
        return (self.source, *self.epilogue.reads)


def _check_same_channels(name: str, source: View, target: View) -> None:
    same = (source.channels, source.dtype) == (target.channels, target.dtype)
    _require(same and not source.is_thin, name, "its input and output differ in channels")


@dataclass(frozen=True, eq=False)
class MaxPool:
    """The largest value in each window. Padding is ignored; no window lies wholly inside it."""

    name: str
    source: View
    target: View
    kernel: Pair
    stride: Pair
    padding: Pair  # top, left

    def __post_init__(self) -> None:
        _check_same_channels(self.name, self.source, self.target)
        for axis in (0, 1):
            last_start = (self.target.shape[axis] - 1) * self.stride[axis] - self.padding[axis]
            _require(
                self.stride[axis] > 0
                and 0 <= self.padding[axis] < self.kernel[axis]
                and last_start < self.source.shape[axis],
                self.name,
                "a window lies outside the input",
            )

    @property
    def reads(self) -> tuple[View, ...]:
        return (self.source,)


@dataclass(frozen=True, eq=False)
class Upsample:
    """Repeats each pixel a whole number of times along each axis."""

    name: str
    source: View
    target: View

    def __post_init__(self) -> None:
        _check_same_channels(self.name, self.source, self.target)
        remainders = (
            self.target.height % self.source.height,
            self.target.width % self.source.width,
        )
        _require(remainders == (0, 0), self.name, "its factor is not a whole number")

    @property
    def factor(self) -> Pair:
        return (self.target.height // self.source.height, self.target.width // self.source.width)

    @property
    def reads(self) -> tuple[View, ...]:
        return (self.source,)


@dataclass(frozen=True, eq=False)
class Decode:
    """One level of a YOLOv8 head, to its columns of a [4 + classes, anchors] output.

    `boxes` holds 4 sides of `bins` logits each, and `scores` starts with the class logits.
    """

    name: str
    boxes: View
    scores: View
    port: Port
    first_anchor: int
    bins: int
    stride: float  # input pixels per cell

    def __post_init__(self) -> None:
        cells = self.boxes.pixels
        _require(
            self.boxes.dtype == self.scores.dtype == FLOAT32
            and self.boxes.shape[:2] == self.scores.shape[:2]
            and 0 < 4 * self.bins <= self.boxes.channels
            and 0 < self.classes <= self.scores.channels
            and 0 <= self.first_anchor <= self.port.shape[1] - cells,
            self.name,
            "the detection head does not fit its output",
        )

    @property
    def classes(self) -> int:
        return self.port.shape[0] - 4

    @property
    def reads(self) -> tuple[View, ...]:
        return (self.boxes, self.scores)


@dataclass(frozen=True, eq=False)
class Emit:
    """Chosen channels of an NHWC view to a CHW float32 output: (value - zero_point) * scale."""

    name: str
    source: View
    port: Port
    channels: np.ndarray  # int32: the view's channel for each of the output's
    scale: float = 1.0
    zero_point: int = 0

    def __post_init__(self) -> None:
        _require(
            self.port.shape == (len(self.channels), self.source.height, self.source.width)
            and 0 <= self.channels.min() <= self.channels.max() < self.source.channels,
            self.name,
            "the output does not fit its buffer",
        )

    @property
    def reads(self) -> tuple[View, ...]:
        return (self.source,)


BufferStep = Ingest | Conv | Rescale | MaxPool | Upsample
PortStep = Decode | Emit
Step = BufferStep | PortStep


def writes(step: Step) -> tuple[View, ...]:
    return (step.target,) if isinstance(step, BufferStep) else ()


@dataclass(frozen=True, eq=False)
class Layer:
    """Where to find one of the ONNX file's tensors, for dumps and comparisons."""

    name: str
    step: BufferStep
    channels: np.ndarray  # of the step's target, without the filler


@dataclass(frozen=True, eq=False)
class Plan:
    """Steps in an order in which they can run."""

    inputs: tuple[Port, ...]
    outputs: tuple[Port, ...]
    steps: tuple[Step, ...]
    layers: tuple[Layer, ...] = ()

    @property
    def is_detector(self) -> bool:
        """Whether one RGB input leads to one decoded output, as `Program.detect` needs."""
        ends = [step for step in self.steps if isinstance(step, PortStep)]
        return (
            len(self.inputs) == len(self.outputs) == 1
            and self.inputs[0].shape[0] == 3
            and all(isinstance(step, Decode) for step in ends)
        )
