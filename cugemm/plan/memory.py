"""Where values live: buffers in the arena, views of them, and the file's own ports."""

import math
from dataclasses import dataclass

import numpy as np

from cugemm.errors import PlanError
from cugemm.plan.codes import CHANNEL_ALIGNMENT, THIN_CHANNELS

UINT8 = np.dtype(np.uint8)
UINT16 = np.dtype(np.uint16)
FLOAT32 = np.dtype(np.float32)

Pair = tuple[int, int]
"""A (vertical, horizontal) pair."""


def divide_up(count: int, size: int) -> int:
    return -(-count // size)


def round_up(count: int, multiple: int) -> int:
    return divide_up(count, multiple) * multiple


def padded(channels: int) -> int:
    """With the filler channels that a view needs."""
    return round_up(channels, CHANNEL_ALIGNMENT)


def require(condition: object, name: str, problem: str) -> None:
    if not condition:
        raise PlanError(
            f"{name}: {problem}. Check the model with onnx.checker, or export it again."
        )


@dataclass(frozen=True, eq=False)
class Buffer:
    """One NHWC feature map in the arena. Compared by identity.

    A float tensor of another rank is a buffer of one pixel. How the two bytes of a uint16 lie
    within a pixel is each back end's own choice.
    """

    height: int
    width: int
    channels: int
    dtype: np.dtype = UINT8

    def __post_init__(self) -> None:
        shape = (self.height, self.width, self.channels)
        require(min(shape) > 0, "a feature map", f"its shape {shape} is empty")
        require(self.size_bytes < 2**31, "a feature map", f"its shape {shape} exceeds 2 GiB")
        require(self.dtype in (UINT8, UINT16, FLOAT32), "a feature map", f"it is {self.dtype}")

    @property
    def size(self) -> int:
        return self.height * self.width * self.channels

    @property
    def size_bytes(self) -> int:
        return self.size * self.dtype.itemsize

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
        require(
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

    def part(self, run: slice) -> "View":
        return View(self.buffer, self.channel_offset + run.start, run.stop - run.start)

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

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def size_bytes(self) -> int:
        return self.size * FLOAT32.itemsize


def largest_value(dtype: np.dtype) -> int:
    """Of a uint8 or uint16."""
    return (1 << 8 * dtype.itemsize) - 1


def check_zero_point(name: str, zero_point: int | np.ndarray, dtype: np.dtype) -> None:
    """Float values have a zero point of 0."""
    top = 0 if dtype == FLOAT32 else largest_value(dtype)
    inside = np.all((zero_point >= 0) & (zero_point <= top))
    require(inside, name, f"a zero point is outside 0 to {top}")


def check_table(name: str, table: np.ndarray, shape: tuple[int, ...], dtype: type) -> None:
    fits = table.shape == shape and table.dtype == dtype and table.flags.c_contiguous
    require(fits, name, f"a table is {table.dtype} {table.shape}, not {np.dtype(dtype)} {shape}")


def check_same_channels(name: str, source: View, target: View) -> None:
    require(source.channels == target.channels, name, "its input and output differ in channels")
