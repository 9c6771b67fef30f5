"""QuantizeLinear and DequantizeLinear nodes, as grids and integer weights."""

from dataclasses import replace

import numpy as np

from cugemm.graph import layers
from cugemm.graph.layers import Grid
from cugemm.graph.nodes import RefusedError
from cugemm.graph.reading import evaluators, recovery
from cugemm.graph.reading.arithmetic import Term, binary
from cugemm.graph.reading.assembly import Assembly
from cugemm.graph.reading.values import Array, IntegerWeights, Stored, Value, require
from cugemm.plan import FLOAT32

_TYPES = (np.uint8, np.int8, np.uint16, np.int16)
_WHOLE_NUMBERS = Grid(1.0, 2**15, bits=16)


def _grid(scale: Array, zero_point: Array | None, dtype: np.dtype) -> Grid:
    if not 0 < scale.item() < np.inf:
        raise ValueError("its scale is not a positive number")
    zero = 0 if zero_point is None else zero_point.item()
    return Grid(scale.item(), zero - int(np.iinfo(dtype).min), bits=8 * dtype.itemsize)


def _rounded(net: Assembly, x: Value, grid: Grid) -> Value:
    """Rounding does not depend on the layout, so a map is rounded however it is viewed."""
    source = x.name

    def make() -> str:
        if net.producers[source].makes_map:
            name = net.rescale(source)
            net.grids[name] = grid
            return name
        if recovery.grid_of(net, source) == grid:
            return source
        return net.add(layers.Round, [source], grid)

    return replace(x, name=net.once((source, grid), make), stored=None)


def _whole_numbers(net: Assembly, steps: Term, zero_point: Array, dtype: np.dtype) -> Value:
    whole = Term(net, _rounded(net, steps.value, _WHOLE_NUMBERS))
    limits = np.iinfo(dtype)
    return replace((whole + zero_point).clip(limits.min, limits.max).value, dtype=dtype)


def integers(net: Assembly, x: Value) -> Value:
    """What a QuantizeLinear made, for a reader other than its DequantizeLinear."""
    if x.stored is None:
        return x
    grid, dtype = x.stored.grid, x.stored.dtype
    steps = Term(net, _rounded(net, x, grid)) / grid.scale
    # The division is within a rounding error of a whole number.
    whole = (steps + (grid.zero_point + np.iinfo(dtype).min + 0.5)).apply("Floor")
    return replace(whole.value, dtype=dtype)


def quantize(
    net: Assembly,
    x: Value,
    scale: Array,
    zero_point: Array | None = None,
    *,
    axis: int = 1,
    saturate: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
) -> Value:
    """`saturate` applies only to 8-bit floats."""
    dtype = evaluators.quantized_dtype(output_dtype) if zero_point is None else zero_point.dtype
    if dtype not in _TYPES:
        raise RefusedError("to a type other than an integer of 8 or 16 bits")
    require(not block_size, "in blocks")
    if scale.size == 1:
        return replace(x, stored=Stored(_grid(scale, zero_point, dtype), dtype))
    require(dtype.itemsize == 1, "with several scales for 16 bits")
    zeros = np.zeros(scale.shape) if zero_point is None else zero_point
    scale, zeros = (evaluators.spread_along(x.shape, x.axis(axis), 0, y) for y in (scale, zeros))
    return _whole_numbers(net, Term(net, x) / scale, zeros, dtype)


def dequantize(
    net: Assembly,
    x: Value,
    scale: Array,
    zero_point: Array | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
) -> Value:
    if x.stored and scale.size == 1 and _grid(scale, zero_point, x.stored.dtype) == x.stored.grid:
        return _rounded(net, x, x.stored.grid)
    x = integers(net, x)
    if x.dtype.kind not in "iu":
        raise ValueError("its input is not integers")
    zeros = np.zeros(scale.shape) if zero_point is None else zero_point
    scales, zeros = (evaluators.spread_along(x.shape, axis, block_size, y) for y in (scale, zeros))
    y = binary(net, "Sub", replace(x, dtype=FLOAT32), zeros.astype(np.float32))
    y = binary(net, "Mul", y, scales)
    is_on_grid = scale.size == 1 and x.dtype in _TYPES
    return _rounded(net, y, _grid(scale, zero_point, x.dtype)) if is_on_grid else y


def dequantize_constant(
    x: Array, scale: Array, zero_point: Array | None = None, *, axis: int = 1, block_size: int = 0
) -> Array | IntegerWeights:
    """Bytes stay integers for the kernels; anything else is folded."""
    if x.dtype not in (np.int8, np.uint8) or x.ndim < 2 or block_size:
        return evaluators.dequantize_linear(x, scale, zero_point, axis=axis, block_size=block_size)
    if x.dtype != np.int8 or (zero_point is not None and zero_point.any()):
        x = x.astype(np.int16)
        x -= 0 if zero_point is None else evaluators.spread_along(x.shape, axis, 0, zero_point)
        x = x.astype(np.int8) if x.min() >= -128 and x.max() <= 127 else x
    scale = evaluators.spread_along(x.shape, axis, 0, scale)
    return IntegerWeights(x, scale.reshape((1,) * (x.ndim - scale.ndim) + scale.shape))
