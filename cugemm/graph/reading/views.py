"""Operators that keep every value, and change only a tensor's shape, order of axes or type."""

from dataclasses import replace

import numpy as np
from onnx import helper

from cugemm.graph import layers
from cugemm.graph.layers import Shape
from cugemm.graph.nodes import RefusedError
from cugemm.graph.onnx_file import FLOAT_TYPES
from cugemm.graph.reading import evaluators
from cugemm.graph.reading.assembly import Assembly
from cugemm.graph.reading.recovery import as_map_if_free, origin, to_map
from cugemm.graph.reading.values import (
    CHANNELS_FIRST,
    Array,
    Integers,
    Operand,
    Value,
    require,
)
from cugemm.plan import FLOAT32

TO_MAP_MARK = "/ToMap"


def identity(net: Assembly, x: Value) -> Value:
    """Our own files mark where a tensor becomes a feature map, which changes no value."""
    if TO_MAP_MARK in net.node.name and x.ndim == 4 and x.shape[0] == 1:
        return to_map(net, x, CHANNELS_FIRST[4], keeps_grid=False)
    return x


def dropout(
    net: Assembly,
    x: Value,
    share: Array | None = None,
    is_training: Array | None = None,
    *,
    ratio: float = 0.5,
    seed: int = 0,
) -> list[Operand]:
    """All but `x` apply only to training."""
    if is_training is not None and is_training.any():
        raise evaluators.in_training_mode()
    return [x, np.broadcast_to(True, x.full_shape)] if net.node.outputs[1:] else [x]


def cast(net: Assembly, x: Value, *, to: int, saturate: int = 1) -> Value:
    """Half and double precision are computed in float32. `saturate` is for 8-bit floats."""
    if to in FLOAT_TYPES:
        return replace(x, dtype=FLOAT32)
    source, dtype = origin(net, x.name), helper.tensor_dtype_to_np_dtype(to)
    held = source.result.dtype if isinstance(source, layers.Fallback) else x.dtype
    require(dtype.kind in "biu" and np.can_cast(held, dtype), "that changes values")
    return replace(x, dtype=dtype)


def cast_like(net: Assembly, x: Operand, like: Operand, *, saturate: int = 1) -> Operand:
    if not isinstance(x, Value):
        return x.astype(like.dtype)
    require(like.dtype.kind == "f", "to a type other than float")
    return replace(x, dtype=FLOAT32)


def with_shape(net: Assembly, x: Value, shape: Shape, free_axis: int | None = None) -> Value:
    y = net.reshaped(x, shape)
    return y if y.roles is not None else as_map_if_free(net, replace(y, free_axis=free_axis))


def reshape(net: Assembly, x: Value, target: Array, *, allowzero: int = 0) -> Value:
    sides = target.tolist()
    if x.batch > 1 and x.batch_axis == 0 and sides[:1] == [1]:
        raise RefusedError("that expects a batch of one")
    shape = evaluators.reshape(x.outline, target, allowzero=allowzero).shape
    # Where the open side takes in the batch, it would hide a change of size.
    return with_shape(net, x, shape, sides.index(-1) if -1 in sides[1:] else None)


def flatten(net: Assembly, x: Value, *, axis: int = 1) -> Value:
    return with_shape(net, x, evaluators.flatten(x.outline, axis=axis).shape)


def squeeze(
    net: Assembly, x: Value, which: Array | None = None, *, axes: Integers | None = None
) -> Value:
    return with_shape(net, x, evaluators.squeeze(x.outline, which, axes=axes).shape)


def unsqueeze(
    net: Assembly, x: Value, which: Array | None = None, *, axes: Integers | None = None
) -> Value:
    return with_shape(net, x, evaluators.unsqueeze(x.outline, which, axes=axes).shape)


def transpose(net: Assembly, x: Value, *, perm: Integers | None = None) -> Value:
    axes = list(range(x.ndim)[::-1] if perm is None else perm)
    if sorted(axes) != list(range(x.ndim)):
        raise ValueError(f"{axes} is no order of {x.ndim} axes")
    return as_map_if_free(net, net.transposed(x, axes))
