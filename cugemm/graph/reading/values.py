"""What stands for a file's tensors while it is read."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from cugemm.graph.layers import Grid, Shape
from cugemm.graph.nodes import MixesSamplesError, UnsupportedError
from cugemm.plan import FLOAT32

Array = np.ndarray
Integers = Sequence[int]
CHANNELS, ROWS, COLUMNS = range(3)
Roles = tuple[int | None, ...]
"""For each axis of a tensor, which axis of a feature map it is. None has a length of 1."""

CHANNELS_FIRST: dict[int, Roles] = {  # by rank
    2: (None, CHANNELS),
    3: (None, CHANNELS, COLUMNS),
    4: (None, CHANNELS, ROWS, COLUMNS),
}
CHANNELS_LAST: dict[int, Roles] = {
    2: (None, CHANNELS),
    3: (None, COLUMNS, CHANNELS),
    4: (None, ROWS, COLUMNS, CHANNELS),
}


def require(condition: object, problem: str) -> None:
    if not condition:
        raise UnsupportedError(problem)


@dataclass(frozen=True)
class Stored:
    """The integers that a QuantizeLinear makes."""

    grid: Grid
    dtype: np.dtype


@dataclass(frozen=True)
class Value:
    """One sample's share of a tensor, as a view of a layer's result.

    With `roles` it is a feature map whose axes may be in another order, so NHWC and 1-D tensors
    cost nothing. Without, it has the elements of the layer's result, in row-major order.
    """

    name: str  # of the layer's result
    shape: Shape  # for a batch of one
    roles: Roles | None = None
    batch: int = 1  # at which the file is being read
    batch_axis: int = 0  # the samples follow one another along it
    dtype: np.dtype = FLOAT32  # in the file; layers compute in float32
    free_axis: int | None = None  # what the last Reshape left open
    stored: Stored | None = None  # a rounding that waits for its DequantizeLinear

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def full_shape(self) -> Shape:
        """As the file's nodes see it."""
        scaled = enumerate(self.shape)
        return tuple(side * self.batch if i == self.batch_axis else side for i, side in scaled)

    @property
    def outline(self) -> Array:
        """An array of the full shape that takes no memory."""
        return np.broadcast_to(np.int8(0), self.full_shape)

    def like(self, name: str, shape: Shape, roles: Roles | None = None) -> "Value":
        return replace(self, name=name, shape=shape, roles=roles, free_axis=None)

    def axis(self, axis: int) -> int:
        """Counted from the front, for an operator that works along it."""
        axis = range(self.ndim)[axis]
        self.check_not_batch(axis)
        return axis

    def check_not_batch(self, *axes: int) -> None:
        if self.batch > 1 and self.batch_axis in axes:
            raise MixesSamplesError

    def role(self, axis: int) -> int | None:
        return None if self.roles is None else self.roles[axis]

    def fits(self, roles: Roles) -> bool:
        """Whether it is a feature map with these roles."""
        return self.roles is not None and all(
            side == 1 or own == wanted
            for side, own, wanted in zip(self.shape, self.roles, roles, strict=True)
        )


@dataclass(frozen=True, eq=False)
class IntegerWeights:
    """What a DequantizeLinear of 8-bit constants stands for."""

    values: Array  # less their zero point; int8 if they fit
    scale: Array  # of the same rank

    def floats(self) -> Array:
        return self.values * self.scale


Operand = Value | Array


def full_shape(x: Operand) -> Shape:
    return x.full_shape if isinstance(x, Value) else x.shape
