"""The steps that pick stored values and compute nothing. Source and target share a type."""

from dataclasses import dataclass

import numpy as np

from cugemm.plan.codes import CHANNEL_ALIGNMENT
from cugemm.plan.memory import (
    UINT8,
    Pair,
    View,
    check_same_channels,
    check_table,
    check_zero_point,
    require,
)


@dataclass(frozen=True, eq=False)
class _Move:
    name: str
    source: View
    target: View

    def __post_init__(self) -> None:
        source, target = self.source, self.target
        same = source.dtype == target.dtype and not (source.is_thin or target.is_thin)
        require(same, self.name, "its input and output differ in type")
        require(not source.overlaps(target), self.name, "it writes channels that it reads")

    @property
    def reads(self) -> tuple[View, ...]:
        return (self.source,)


@dataclass(frozen=True, eq=False)
class MaxPool(_Move):
    """The largest value in each window. Padding is ignored; no window lies wholly inside it."""

    kernel: Pair
    stride: Pair
    padding: Pair  # top, left

    def __post_init__(self) -> None:
        super().__post_init__()
        check_same_channels(self.name, self.source, self.target)
        for axis in (0, 1):
            last_start = (self.target.shape[axis] - 1) * self.stride[axis] - self.padding[axis]
            require(
                self.stride[axis] > 0
                and 0 <= self.padding[axis] < self.kernel[axis]
                and last_start < self.source.shape[axis],
                self.name,
                "a window lies outside the input",
            )


@dataclass(frozen=True, eq=False)
class Upsample(_Move):
    """Repeats each pixel a whole number of times along each axis."""

    def __post_init__(self) -> None:
        super().__post_init__()
        check_same_channels(self.name, self.source, self.target)
        remainders = (
            self.target.height % self.source.height,
            self.target.width % self.source.width,
        )
        require(remainders == (0, 0), self.name, "its factor is not a whole number")

    @property
    def factor(self) -> Pair:
        return (self.target.height // self.source.height, self.target.width // self.source.width)


@dataclass(frozen=True, eq=False)
class MovePixels(_Move):
    """A strided slice, pad, crop, nearest resize or depth-to-space.

    Target pixel (y, x) is source pixel (rows[y, 0], columns[x, 0]), from its channel
    rows[y, 1] + columns[x, 1] on. Where either index is -1, every channel is `fill`.
    """

    rows: np.ndarray  # int32 [target height, 2]
    columns: np.ndarray  # int32 [target width, 2]
    fill: float = 0  # a stored value

    def __post_init__(self) -> None:
        super().__post_init__()
        end = self.target.channels
        for axis, table in enumerate((self.rows, self.columns)):
            check_table(self.name, table, (self.target.shape[axis], 2), np.int32)
            indices, offsets = table.T
            end += int(offsets.max())
            require(
                -1 <= indices.min() <= indices.max() < self.source.shape[axis]
                and offsets.min() >= 0
                and not (offsets % CHANNEL_ALIGNMENT).any()
                and end <= self.source.channels,
                self.name,
                "it reads outside its input",
            )
        if self.target.dtype.kind == "u":
            check_zero_point(self.name, int(self.fill), self.target.dtype)


@dataclass(frozen=True, eq=False)
class MoveChannels(_Move):
    """A shuffle or gather within each pixel."""

    channels: np.ndarray  # int32: the source's channel for each of the target's

    def __post_init__(self) -> None:
        super().__post_init__()
        check_table(self.name, self.channels, (self.target.channels,), np.int32)
        require(
            self.source.shape[:2] == self.target.shape[:2]
            and 0 <= self.channels.min() <= self.channels.max() < self.source.channels,
            self.name,
            "it reads outside its input",
        )


@dataclass(frozen=True, eq=False)
class Lookup(_Move):
    """Any function from uint8 to uint8."""

    table: np.ndarray  # uint8 [256]

    def __post_init__(self) -> None:
        super().__post_init__()
        check_table(self.name, self.table, (256,), np.uint8)
        fits = self.source.shape == self.target.shape and self.source.dtype == UINT8
        require(fits, self.name, "its input and output are not uint8 of one shape")
