"""QuantizeLinear and DequantizeLinear nodes, as grids and integer weights."""

from dataclasses import dataclass

import numpy as np
from onnx import TensorProto

from cugemm.graph import evaluators
from cugemm.graph.layers import Grid
from cugemm.graph.nodes import Node, UnsupportedError
from cugemm.graph.translators import IntegerWeights, Map

Array = np.ndarray


@dataclass(frozen=True)
class Bytes:
    """The result of a QuantizeLinear, which only a DequantizeLinear may read."""

    source: Map
    grid: Grid
    signed: bool


@dataclass(frozen=True)
class Rounded:
    """The result of a matching DequantizeLinear."""

    source: Map
    grid: Grid


def _grid(scale: Array, zero_point: Array | None, signed: bool, block_size: int) -> Grid:
    if scale.size != 1 or block_size:
        raise UnsupportedError("with more than one scale for a feature map")
    if not 0 < scale.item() < np.inf:
        raise ValueError("its scale is not a positive number")
    # A signed grid is the unsigned one whose zero point is 128 higher.
    return Grid(scale.item(), (0 if zero_point is None else zero_point.item()) + 128 * signed)


def quantize_map(
    node: Node,
    x: Map,
    scale: Array,
    zero_point: Array | None = None,
    *,
    axis: int = 1,
    saturate: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
) -> Bytes:
    """`axis` applies only to several scales and `saturate` to 8-bit floats; both are refused."""
    if output_dtype not in (0, TensorProto.UINT8, TensorProto.INT8) or (
        zero_point is not None and zero_point.dtype not in (np.uint8, np.int8)
    ):
        raise UnsupportedError("to a type other than uint8 or int8")
    signed = output_dtype == TensorProto.INT8 if zero_point is None else zero_point.dtype == np.int8
    return Bytes(x, _grid(scale, zero_point, signed, block_size), signed)


def dequantize_map(
    node: Node,
    x: Bytes,
    scale: Array,
    zero_point: Array | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
) -> Rounded:
    if not isinstance(x, Bytes) or _grid(scale, zero_point, x.signed, block_size) != x.grid:
        raise UnsupportedError("that does not undo a QuantizeLinear")
    return Rounded(x.source, x.grid)


def dequantize_constant(
    x: Array, scale: Array, zero_point: Array | None = None, *, axis: int = 1, block_size: int = 0
) -> Array | IntegerWeights:
    """Weights that the kernels can use as they are stay integers; anything else is folded."""
    symmetric = zero_point is None or not zero_point.any()
    per_filter = scale.size == 1 or (axis in (0, -4) and scale.shape == x.shape[:1])
    if x.dtype == np.int8 and x.ndim == 4 and symmetric and per_filter and not block_size:
        return IntegerWeights(x, np.full(len(x), scale.reshape(-1), np.float32))
    return evaluators.dequantize_linear(x, scale, zero_point, axis=axis, block_size=block_size)
