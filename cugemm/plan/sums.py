"""The steps that form a sum for each value of a feature map, and end in an epilogue.

Source, residual and target each have any of the three types.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from cugemm.errors import PlanError
from cugemm.plan.epilogue import Dequantized, Epilogue
from cugemm.plan.memory import (
    FLOAT32,
    UINT16,
    Pair,
    View,
    check_same_channels,
    check_table,
    check_zero_point,
    largest_value,
    require,
)


def _check_window(step: "Conv | Depthwise | AveragePool", dilation: Pair) -> None:
    require(min(step.stride + dilation) > 0, step.name, "a stride or dilation is below 1")
    require(min(step.kernel) > 0, step.name, "its window is empty")
    require(min(step.padding) >= 0, step.name, "its padding is negative")
    check_zero_point(step.name, step.pad_value, step.source.dtype)
    step.epilogue.check(step.name, step.source, step.target)


def _check_sums(name: str, worst: int, way_out: str) -> None:
    if worst >= 2**31:
        raise PlanError(f"{name}: sums can reach {worst:,}, beyond int32. {way_out}")


def _weight_type(source: View) -> type:
    return np.float32 if source.dtype == FLOAT32 else np.int8


class _Sum:
    """Each subclass lists these among its own fields."""

    source: View
    epilogue: Epilogue

    @property
    def reads(self) -> tuple[View, ...]:
        return (self.source, *self.epilogue.reads)


@dataclass(frozen=True, eq=False)
class _Filtering(_Sum):
    """The target's size implies the far padding."""

    name: str
    source: View
    target: View
    weights: np.ndarray  # int8, or float32 like the source
    stride: Pair
    dilation: Pair
    padding: Pair  # top, left
    pad_value: int  # the source's zero point
    epilogue: Epilogue

    @property
    def macs(self) -> int:
        """Multiply-adds per sample, filler channels included."""
        return self.target.pixels * self.weights.size


@dataclass(frozen=True, eq=False)
class Conv(_Filtering):
    """A dense convolution, with weights [n, kernel_height, kernel_width, c].

    A uint16 source gives two sums: of its low bytes, to which `epilogue.sum_offset` belongs, and
    of its high bytes, with `high_sum_offset`.
    """

    def __post_init__(self) -> None:
        require(
            self.weights.ndim == 4
            and self.weights.shape[0] == self.target.channels
            and self.weights.shape[3] == self.source.channels
            and self.weights.dtype == _weight_type(self.source),
            self.name,
            f"weights {self.weights.shape} do not fit its channels",
        )
        _check_window(self, self.dilation)
        # Less its offset, a sum has one term of at most 255 * 128 per weight.
        if self.source.dtype != FLOAT32 and self.weights[0].size * 255 * 128 >= 2**31:
            worst = 255 * int(np.abs(self.weights.astype(np.int32)).sum(axis=(1, 2, 3)).max())
            _check_sums(self.name, worst, "Split the layer's input channels over two convolutions.")

    @cached_property
    def high_sum_offset(self) -> np.ndarray:
        """int32 [n]: removes the high byte of a uint16 source's zero point."""
        assert self.source.dtype == UINT16
        return -(self.pad_value >> 8) * self.weights.sum(axis=(1, 2, 3), dtype=np.int32)

    @property
    def kernel(self) -> Pair:
        return (self.weights.shape[1], self.weights.shape[2])

    @property
    def is_pointwise(self) -> bool:
        """Whether each target pixel comes from the source pixel in its place alone."""
        same_size = self.source.shape[:2] == self.target.shape[:2]
        return same_size and (self.kernel, self.stride, self.padding) == ((1, 1), (1, 1), (0, 0))


@dataclass(frozen=True, eq=False)
class Depthwise(_Filtering):
    """Convolves each channel with its own filter, from weights [kernel_height, kernel_width, c].

    Integer sums are one int32, even on uint16.
    """

    def __post_init__(self) -> None:
        check_same_channels(self.name, self.source, self.target)
        shape = (*self.weights.shape[:2], self.source.channels)
        check_table(self.name, self.weights, shape, _weight_type(self.source))
        _check_window(self, self.dilation)
        if self.source.dtype != FLOAT32:
            total = int(np.abs(self.weights.astype(np.int32)).sum(axis=(0, 1)).max())
            worst = largest_value(self.source.dtype) * total
            _check_sums(self.name, worst, "Keep the layer in int8 or float.")

    @property
    def kernel(self) -> Pair:
        return (self.weights.shape[0], self.weights.shape[1])


@dataclass(frozen=True, eq=False)
class AveragePool(_Sum):
    """The sum of each window, times its pixel's factor. Padding holds `pad_value`."""

    name: str
    source: View
    target: View
    kernel: Pair
    stride: Pair
    padding: Pair  # top, left
    pad_value: int  # the source's zero point
    factors: np.ndarray  # float32 [target height, target width]
    epilogue: Epilogue

    def __post_init__(self) -> None:
        check_same_channels(self.name, self.source, self.target)
        check_table(self.name, self.factors, self.target.shape[:2], np.float32)
        _check_window(self, (1, 1))
        if self.source.dtype != FLOAT32:
            worst = largest_value(self.source.dtype) * self.kernel[0] * self.kernel[1]
            _check_sums(self.name, worst, "Pool rows and columns in turn.")

    @property
    def is_global(self) -> bool:
        whole = (self.kernel, self.padding) == (self.source.shape[:2], (0, 0))
        return whole and self.target.pixels == 1


@dataclass(frozen=True, eq=False)
class Rescale(_Sum):
    """The epilogue with the source's values as its sums: a lone add, activation or copy."""

    name: str
    source: View
    target: View
    epilogue: Epilogue

    def __post_init__(self) -> None:
        same = self.source.shape == self.target.shape and not self.source.is_thin
        require(same, self.name, "its input and output differ in shape")
        self.epilogue.check(self.name, self.source, self.target)


@dataclass(frozen=True, eq=False)
class Multiply:
    """The source times another map, which repeats along its height or width where that is 1."""

    name: str
    source: View
    target: View
    factor: Dequantized
    epilogue: Epilogue

    def __post_init__(self) -> None:
        other = self.factor.source
        require(
            self.source.shape == self.target.shape
            and other.channels == self.source.channels
            and other.height in (1, self.source.height)
            and other.width in (1, self.source.width)
            and not other.overlaps(self.target),
            self.name,
            f"it multiplies shapes {self.source.shape} and {other.shape}",
        )
        check_zero_point(self.name, self.factor.zero_point, other.dtype)
        self.epilogue.check(self.name, self.source, self.target)

    @property
    def reads(self) -> tuple[View, ...]:
        return (self.source, self.factor.source, *self.epilogue.reads)


@dataclass(frozen=True, eq=False)
class Taps:
    """For each target row or column, the two of the source that it lies between."""

    indices: np.ndarray  # int32 [size, 2]
    shares: np.ndarray  # float32 [size]: the weight of the second, 0 to 1


@dataclass(frozen=True, eq=False)
class Resize(_Sum):
    """Bilinear interpolation."""

    name: str
    source: View
    target: View
    rows: Taps
    columns: Taps
    epilogue: Epilogue

    def __post_init__(self) -> None:
        check_same_channels(self.name, self.source, self.target)
        for axis, taps in enumerate((self.rows, self.columns)):
            check_table(self.name, taps.indices, (self.target.shape[axis], 2), np.int32)
            check_table(self.name, taps.shares, (self.target.shape[axis],), np.float32)
            require(
                0 <= taps.indices.min() <= taps.indices.max() < self.source.shape[axis]
                and 0 <= taps.shares.min() <= taps.shares.max() <= 1,
                self.name,
                "it samples outside its input",
            )
        self.epilogue.check(self.name, self.source, self.target)
