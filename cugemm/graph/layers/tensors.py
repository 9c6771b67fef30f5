"""Layers on float32 tensors of any rank, for whatever is not a feature map.

Shapes and axes leave out the batch, and axes are never negative. These layers can read a feature
map as the tensor [channels, height, width] of its real values. Their results have no grid.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from cugemm.graph.layers.base import Grid, Layer, Shape, ShapeError

UNARY = ("Abs", "Erf", "Exp", "Floor", "Log", "Sigmoid", "Sqrt", "Tanh")
BINARY = ("Add", "Div", "Max", "Min", "Mul", "Sub")


def _broadcast(*shapes: Shape) -> Shape:
    try:
        return np.broadcast_shapes(*shapes)
    except ValueError as error:
        listed = " and ".join(str(list(shape)) for shape in shapes)
        raise ShapeError(f"it combines shapes {listed}") from error


@dataclass(frozen=True, eq=False)
class ToMap(Layer):
    """The only way back: a tensor [channels, height, width] becomes a map, which has a grid."""


@dataclass(frozen=True, eq=False)
class TensorLayer(Layer):
    @property
    def makes_map(self) -> bool:
        return False


@dataclass(frozen=True, eq=False)
class Constant(TensorLayer):
    """Has no inputs, and is the same for every sample."""

    value: np.ndarray  # float32

    def shape(self, *inputs: Shape) -> Shape:
        return self.value.shape


@dataclass(frozen=True, eq=False)
class Elementwise(TensorLayer):
    """Two inputs have the same rank, and broadcast as in NumPy."""

    op: str  # one of UNARY or BINARY, with ONNX's meaning

    def shape(self, *inputs: Shape) -> Shape:
        return _broadcast(*inputs)


@dataclass(frozen=True, eq=False)
class Round(TensorLayer):
    """Moves each value to the nearest on a grid: another tool's Q/DQ pair on a tensor."""

    grid: Grid


@dataclass(frozen=True, eq=False)
class Reshape(TensorLayer):
    target: Shape  # one side may be -1

    def shape(self, *inputs: Shape) -> Shape:
        count, known = math.prod(inputs[0]), abs(math.prod(self.target))
        shape = tuple(count // known if side == -1 else side for side in self.target)
        if math.prod(shape) != count:
            raise ShapeError(f"it cannot reshape {list(inputs[0])} to {list(self.target)}")
        return shape


@dataclass(frozen=True, eq=False)
class Transpose(TensorLayer):
    axes: tuple[int, ...]

    def shape(self, *inputs: Shape) -> Shape:
        return tuple(inputs[0][axis] for axis in self.axes)


@dataclass(frozen=True, eq=False)
class Cut(TensorLayer):
    index: tuple[slice, ...]  # one for each axis; steps can be negative

    def shape(self, *inputs: Shape) -> Shape:
        return tuple(len(range(side)[cut]) for side, cut in zip(inputs[0], self.index, strict=True))


@dataclass(frozen=True, eq=False)
class Join(TensorLayer):
    axis: int

    def shape(self, *inputs: Shape) -> Shape:
        others = {(shape[: self.axis], shape[self.axis + 1 :]) for shape in inputs}
        if len(others) > 1:
            raise ShapeError(f"it joins shapes {' and '.join(str(list(x)) for x in inputs)}")
        before, after = others.pop()
        return (*before, sum(shape[self.axis] for shape in inputs), *after)


@dataclass(frozen=True, eq=False)
class Reduce(TensorLayer):
    """Leaves its axis with a length of 1."""

    op: str  # "Sum" or "Max"
    axis: int

    def shape(self, *inputs: Shape) -> Shape:
        return (*inputs[0][: self.axis], 1, *inputs[0][self.axis + 1 :])


@dataclass(frozen=True, eq=False)
class Softmax(TensorLayer):
    axis: int


@dataclass(frozen=True, eq=False)
class MatMul(TensorLayer):
    """[..., m, k] times [..., k, n], of the same rank. The leading axes broadcast."""

    def shape(self, *inputs: Shape) -> Shape:
        left, right = inputs
        if left[-1] != right[-2]:
            raise ShapeError(f"it multiplies shapes {list(left)} and {list(right)}")
        return (*_broadcast(left[:-2], right[:-2]), left[-2], right[-1])


@dataclass(frozen=True)
class TensorType:
    """A tensor as the file's own node sees it, for a batch of one."""

    shape: Shape
    dtype: np.dtype  # its values travel as float32 all the same


@dataclass(frozen=True, eq=False)
class Fallback(TensorLayer):
    """One output of a rare operator, which `onnx.reference` computes on the host."""

    op: str
    opset: int
    attributes: Mapping[str, Any]
    operands: tuple[TensorType | np.ndarray | None, ...]  # each TensorType is the next of `inputs`
    position: int  # among the node's outputs
    output_count: int
    result: TensorType
    result_shape: Shape  # as a layer's

    def shape(self, *inputs: Shape) -> Shape:
        expected = [math.prod(x.shape) for x in self.operands if isinstance(x, TensorType)]
        if expected != [math.prod(shape) for shape in inputs]:
            raise ShapeError("it was exported for another size")
        return self.result_shape
