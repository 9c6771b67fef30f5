"""What all layers are made of."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field

from cugemm.plan import Pair, divide_up

Shape = tuple[int, ...]
MAX_TENSOR_ELEMENTS = 2**29 - 1  # under 2 GiB as float32
MAX_LIVE_ELEMENTS = 2**31  # of the tensors that are needed at the same time: 8 GiB as float32


class ShapeError(ValueError):
    """A layer's inputs do not fit it. Whether the file or the size is at fault, callers know."""


@dataclass(frozen=True)
class Grid:
    """The values that an unsigned tensor can hold: (integer - zero_point) * scale.

    A signed grid is the unsigned one whose zero point is higher by half the range.
    """

    scale: float
    zero_point: int
    bits: int = field(default=8, kw_only=True)  # or 16

    @property
    def top(self) -> int:
        """The largest stored integer."""
        return 2**self.bits - 1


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
            count = divide_up(size, stride)
            total = max(0, (count - 1) * stride + self.reach(axis) - size)
            return count, (total + (self.auto_pad == "SAME_LOWER")) // 2
        room = size + before + self.pads[axis + 2] - self.reach(axis)
        if room < 0:
            raise ShapeError(f"its window of {self.reach(axis)} is wider than its input of {size}")
        if not self.ceil_mode:
            return room // stride + 1, before
        # Rounding up never adds a window that starts in the far padding.
        return min(divide_up(room, stride), (size + before - 1) // stride) + 1, before

    def fit(self, size: Sequence[int]) -> tuple[Pair, Pair]:
        """The output's size, and the top and left padding, for an input of `size`."""
        (height, top), (width, left) = self._fit(0, size[0]), self._fit(1, size[1])
        return (height, width), (top, left)


@dataclass(frozen=True, eq=False)
class Layer:
    name: str
    inputs: tuple[str, ...]
    output: str

    @property
    def makes_map(self) -> bool:
        """Whether its result is a feature map, which can have a grid, or a float tensor."""
        return True

    def shape(self, *inputs: Shape) -> Shape:
        return inputs[0]


def checked_shape(layer: Layer, inputs: Sequence[Shape]) -> Shape:
    shape = layer.shape(*inputs)
    if math.prod(shape) > MAX_TENSOR_ELEMENTS:
        raise ShapeError(f"its shape {list(shape)} is over the limit of 2 GiB for one tensor")
    if 0 in shape:
        raise ShapeError(f"its shape {list(shape)} is empty")
    return shape
