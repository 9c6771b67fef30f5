"""ONNX operators on NumPy arrays, for folding constants.

Positional parameters are a node's inputs. Keyword-only parameters are the attributes that are
understood; where a later opset turned an attribute into an input, it appears as both.
"""

import math
from collections.abc import Callable, Sequence

import numpy as np
from onnx import TensorProto, helper

from cugemm.graph.layers import MAX_TENSOR_ELEMENTS
from cugemm.graph.nodes import RefusedError, UnsupportedError
from cugemm.graph.reading.values import Array, Integers
from cugemm.plan import divide_up


def input_or_attribute(tensor: Array | None, attribute: Integers | None) -> tuple[int, ...] | None:
    """Whichever of the two the node has."""
    given = attribute if tensor is None else tensor.reshape(-1).tolist()
    return None if given is None else tuple(given)


def check_size(shape: Integers) -> None:
    if math.prod(shape) > MAX_TENSOR_ELEMENTS:
        raise RefusedError("with a result over the limit of 2 GiB for one tensor")


def in_training_mode() -> RefusedError:
    return RefusedError("in training mode")


def constant(
    *,
    value: Array | None = None,
    value_float: float | None = None,
    value_floats: Sequence[float] | None = None,
    value_int: int | None = None,
    value_ints: Integers | None = None,
) -> Array:
    if value is not None:
        return value
    if value_float is not None or value_floats is not None:
        return np.array(value_floats if value_float is None else value_float, np.float32)
    return np.array(value_ints if value_int is None else value_int, np.int64)


def constant_of_shape(shape: Array, *, value: Array | None = None) -> Array:
    fill = np.float32(0) if value is None else value.reshape(())
    return np.broadcast_to(fill, shape.tolist())


def shape(x: Array, *, start: int = 0, end: int | None = None) -> Array:
    return np.array(x.shape[start:end], np.int64)


def cast(x: Array, *, to: int, saturate: int = 1) -> Array:
    """`saturate` applies only to 8-bit floats."""
    if not TensorProto.FLOAT <= to <= TensorProto.UINT64 or to == TensorProto.STRING:
        raise UnsupportedError(f"to type {to}")
    result = x.astype(helper.tensor_dtype_to_np_dtype(to))
    return result.astype(np.float32) if result.dtype.kind == "f" else result


def cast_like(x: Array, like: Array, *, saturate: int = 1) -> Array:
    return x.astype(like.dtype)


def divide(a: Array, b: Array) -> Array:
    if a.dtype.kind == "f":
        return a / b
    return np.sign(a) * np.sign(b) * (np.abs(a) // np.abs(b))  # towards zero


def arange(start: Array, limit: Array, delta: Array) -> Array:
    count = max(0, math.ceil((limit.item() - start.item()) / delta.item()))
    check_size([count])
    return start + np.arange(count, dtype=start.dtype) * delta


def concat(*parts: Array, axis: int) -> Array:
    check_size([sum(part.size for part in parts)])
    return np.concatenate(parts, axis)


def gather(x: Array, indices: Array, *, axis: int = 0) -> Array:
    check_size([x.size // max(1, x.shape[axis]), indices.size])
    return x.take(indices, axis)


def expand(x: Array, shape: Array) -> Array:
    return np.broadcast_to(x, np.broadcast_shapes(x.shape, tuple(shape.tolist())))


def reshape(x: Array, shape: Array, *, allowzero: int = 0) -> Array:
    if (shape < -1).any():  # NumPy would take it for -1
        raise ValueError(f"{shape.tolist()} is no shape")
    return x.reshape([n if n or allowzero else x.shape[i] for i, n in enumerate(shape.tolist())])


def flatten(x: Array, *, axis: int = 1) -> Array:
    if abs(axis) > x.ndim:
        raise ValueError(f"its input has no axis {axis}")
    return x.reshape(math.prod(x.shape[:axis]), -1)


def squeeze(x: Array, which: Array | None = None, *, axes: Integers | None = None) -> Array:
    return x.squeeze(input_or_attribute(which, axes))


def unsqueeze(x: Array, which: Array | None = None, *, axes: Integers | None = None) -> Array:
    return np.expand_dims(x, input_or_attribute(which, axes) or ())


def reduction(function: Callable[..., Array]) -> Callable[..., Array]:
    def evaluate(
        x: Array,
        which: Array | None = None,
        *,
        axes: Integers | None = None,
        keepdims: int = 1,
        noop_with_empty_axes: int = 0,
    ) -> Array:
        over = input_or_attribute(which, axes) or (() if noop_with_empty_axes else None)
        return function(x, over, keepdims=bool(keepdims)).astype(x.dtype)

    return evaluate


def slices(
    rank: int,
    *bounds: Array | None,
    starts: Integers | None = None,
    ends: Integers | None = None,
    axes: Integers | None = None,
) -> tuple[slice, ...]:
    """A Slice node as a Python index. Before opset 10, its bounds are attributes."""
    given = (*bounds, None, None, None, None)
    first, last, chosen, steps = map(input_or_attribute, given, (starts, ends, axes, None))
    if first is None or last is None:
        raise ValueError("it has no bounds")
    if chosen and len({range(rank)[axis] for axis in chosen}) < len(chosen):
        raise ValueError("it cuts one axis twice")
    index = [slice(None)] * rank
    for axis, *cut in zip(
        chosen or range(len(first)), first, last, steps or [1] * len(first), strict=True
    ):
        index[axis] = slice(*cut)
    return tuple(index)


def slice_(
    x: Array,
    *bounds: Array | None,
    starts: Integers | None = None,
    ends: Integers | None = None,
    axes: Integers | None = None,
) -> Array:
    return x[slices(x.ndim, *bounds, starts=starts, ends=ends, axes=axes)]


def tile(x: Array, repeats: Array) -> Array:
    check_size([x.size, *repeats.tolist()])
    return np.tile(x, repeats.tolist())


def split_edges(length: int, parts: int, sizes: Array | None, split: Integers | None) -> list[int]:
    """Where each part of a Split begins, and where the last ends."""
    lengths = input_or_attribute(sizes, split)
    if not lengths:
        return [min(length, index * divide_up(length, parts)) for index in range(parts + 1)]
    if len(lengths) != parts or sum(lengths) != length or min(lengths) < 0:
        raise ValueError(f"it cannot split {length} into {list(lengths)}")
    return [0, *np.cumsum(lengths).tolist()]


def split(
    x: Array,
    sizes: Array | None = None,
    *,
    axis: int = 0,
    split: Integers | None = None,
    num_outputs: int,
) -> list[Array]:
    return np.split(x, split_edges(x.shape[axis], num_outputs, sizes, split)[1:-1], axis)


def spread_along(shape: Integers, axis: int, block_size: int, values: Array) -> Array:
    """Scales or zero points, so that they broadcast over a tensor of `shape`."""
    if block_size:
        return values.take(np.arange(shape[axis]) // block_size, axis)
    if values.size == 1:
        return values.reshape(())
    later_axes = len(shape[axis:]) - 1
    return values.reshape(shape[axis], *[1] * later_axes)


def quantized_dtype(output_dtype: int) -> np.dtype:
    """What a QuantizeLinear with no zero point makes."""
    return helper.tensor_dtype_to_np_dtype(output_dtype or TensorProto.UINT8)


def quantize_linear(
    x: Array,
    scale: Array,
    zero_point: Array | None = None,
    *,
    axis: int = 1,
    saturate: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
) -> Array:
    if zero_point is None:
        zero_point = np.zeros((), quantized_dtype(output_dtype))
    if zero_point.dtype.kind not in "iu":
        raise UnsupportedError(f"to {zero_point.dtype}")
    limits = np.iinfo(zero_point.dtype)
    scales, zeros = (spread_along(x.shape, axis, block_size, y) for y in (scale, zero_point))
    steps = np.rint(x / scales) + zeros
    return steps.clip(limits.min, limits.max).astype(zero_point.dtype)


def dequantize_linear(
    x: Array, scale: Array, zero_point: Array | None = None, *, axis: int = 1, block_size: int = 0
) -> Array:
    if x.dtype.kind not in "iu":
        raise UnsupportedError(f"from {x.dtype}")
    zeros = 0 if zero_point is None else spread_along(x.shape, axis, block_size, zero_point)
    centred = x.astype(np.int64) - zeros
    return centred.astype(np.float32) * spread_along(x.shape, axis, block_size, scale)
