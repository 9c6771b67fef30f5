"""ONNX operators on NumPy arrays, for folding constants and for trying out a file's head.

Positional parameters are a node's inputs. Keyword-only parameters are the attributes that are
understood; where a later opset turned an attribute into an input, it appears as both.
"""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from onnx import TensorProto, helper

from cugemm.graph import numpy_functions
from cugemm.graph.layers import MAX_TENSOR_ELEMENTS
from cugemm.graph.nodes import UnsupportedError

Array = np.ndarray
Integers = Sequence[int]


def _either(tensor: Array | None, attribute: Integers | None) -> tuple[int, ...] | None:
    given = attribute if tensor is None else tensor.reshape(-1).tolist()
    return None if given is None else tuple(given)


def check_size(shape: Integers) -> None:
    if math.prod(shape) > MAX_TENSOR_ELEMENTS:
        raise UnsupportedError("with a result over the limit of 2 GiB for one tensor")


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
    """`saturate` applies only to 8-bit floats, which are refused."""
    if not TensorProto.FLOAT <= to <= TensorProto.UINT64 or to == TensorProto.STRING:
        raise UnsupportedError(f"to type {to}")
    result = x.astype(helper.tensor_dtype_to_np_dtype(to))
    return result.astype(np.float32) if to == TensorProto.FLOAT16 else result


def divide(a: Array, b: Array) -> Array:
    if a.dtype.kind == "f":
        return a / b
    return np.sign(a) * np.sign(b) * (np.abs(a) // np.abs(b))  # towards zero


def arange(start: Array, limit: Array, delta: Array) -> Array:
    count = max(0, math.ceil((limit.item() - start.item()) / delta.item()))
    check_size([count])
    return start + np.arange(count, dtype=start.dtype) * delta


def expand(x: Array, shape: Array) -> Array:
    return np.broadcast_to(x, np.broadcast_shapes(x.shape, tuple(shape.tolist())))


def reshape(x: Array, shape: Array, *, allowzero: int = 0) -> Array:
    return x.reshape([n if n or allowzero else x.shape[i] for i, n in enumerate(shape.tolist())])


def flatten(x: Array, *, axis: int = 1) -> Array:
    return x.reshape(math.prod(x.shape[:axis]), -1)


def squeeze(x: Array, which: Array | None = None, *, axes: Integers | None = None) -> Array:
    return x.squeeze(_either(which, axes))


def unsqueeze(x: Array, which: Array | None = None, *, axes: Integers | None = None) -> Array:
    return np.expand_dims(x, _either(which, axes) or ())


def reduce_sum(
    x: Array,
    which: Array | None = None,
    *,
    axes: Integers | None = None,
    keepdims: int = 1,
    noop_with_empty_axes: int = 0,
) -> Array:
    over = _either(which, axes) or (() if noop_with_empty_axes else None)
    total = np.sum(x, over, x.dtype, keepdims=True)
    return total if keepdims else total.squeeze(over)


def slices(
    rank: int, starts: Array, ends: Array, axes: Array | None = None, steps: Array | None = None
) -> tuple[slice, ...]:
    """A Slice node's inputs as a Python index."""
    index = [slice(None)] * rank
    chosen = range(len(starts)) if axes is None else axes.tolist()
    strides = [1] * len(starts) if steps is None else steps.tolist()
    for axis, *bounds in zip(chosen, starts.tolist(), ends.tolist(), strides, strict=True):
        index[axis] = slice(*bounds)
    return tuple(index)


def split_edges(length: int, parts: int, sizes: Array | None, split: Integers | None) -> list[int]:
    """Where each part of a Split begins, and where the last ends."""
    lengths = _either(sizes, split)
    if not lengths:
        return [min(length, index * -(-length // parts)) for index in range(parts + 1)]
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


def softmax(x: Array, *, axis: int = -1) -> Array:
    return numpy_functions.softmax(x, axis)


def flat_softmax(x: Array, *, axis: int = 1) -> Array:
    """Before opset 13, Softmax spans every axis from `axis` on."""
    return softmax(flatten(x, axis=axis)).reshape(x.shape)


def pointwise_conv(x: Array, weights: Array, bias: Array | None = None, **window: Any) -> Array:
    """The 1x1 convolution with which YOLOv8 takes the mean over its bins."""
    plain = {"auto_pad": ("NOTSET", "VALID"), "group": (1,), "pads": ([0] * 4,)}
    if weights.shape[2:] != (1, 1) or any(
        value not in plain.get(name, ([1, 1],)) for name, value in window.items()
    ):
        raise UnsupportedError("with a window, outside the feature maps")
    result = weights[:, :, 0, 0] @ x.reshape(*x.shape[:2], -1)
    if bias is not None:
        result += bias[:, None]
    return result.reshape(len(x), -1, *x.shape[2:])


def _along(x: Array, axis: int, block_size: int, values: Array) -> Array:
    if block_size:
        raise UnsupportedError("in blocks")
    if values.size == 1:
        return values.reshape(())
    return values.reshape(-1, *[1] * (x.ndim - 1 - range(x.ndim)[axis]))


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
        zero_point = np.zeros(
            (), helper.tensor_dtype_to_np_dtype(output_dtype or TensorProto.UINT8)
        )
    limits = np.iinfo(zero_point.dtype)
    steps = np.rint(x / _along(x, axis, block_size, scale)) + _along(x, axis, 0, zero_point)
    return steps.clip(limits.min, limits.max).astype(zero_point.dtype)


def dequantize_linear(
    x: Array, scale: Array, zero_point: Array | None = None, *, axis: int = 1, block_size: int = 0
) -> Array:
    if x.dtype.kind not in "iu":
        raise UnsupportedError(f"from {x.dtype}")
    centred = x.astype(np.int64) - (0 if zero_point is None else _along(x, axis, 0, zero_point))
    return centred.astype(np.float32) * _along(x, axis, block_size, scale)
