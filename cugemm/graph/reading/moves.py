"""Operators that cut, join, repeat or pad values, and compute none."""

import math
from collections.abc import Sequence
from dataclasses import replace
from itertools import pairwise

import numpy as np

from cugemm.graph import layers
from cugemm.graph.layers import Shape
from cugemm.graph.reading import evaluators, spellings
from cugemm.graph.reading.arithmetic import binary, for_one_sample
from cugemm.graph.reading.assembly import Assembly, leading_ones
from cugemm.graph.reading.recovery import as_map_if_free, to_map
from cugemm.graph.reading.values import (
    CHANNELS,
    CHANNELS_FIRST,
    CHANNELS_LAST,
    COLUMNS,
    ROWS,
    Array,
    Integers,
    Operand,
    Value,
    require,
)
from cugemm.graph.reading.views import with_shape

_WHOLE = slice(None)
_MOST_CUTS = 16


def _cut(net: Assembly, x: Value, index: Sequence[slice]) -> Value:
    longest = range(2**31 - 1)  # a cut that keeps all of this keeps all of any axis
    cuts = {x.axis(axis): cut for axis, cut in enumerate(index) if longest[cut] != longest}
    if not cuts:
        return x
    by_role = {x.role(axis): cut for axis, cut in cuts.items()}
    if None in by_role:
        skip = leading_ones([x], *cuts)
        index = [cuts.get(axis, _WHOLE) for axis in range(skip, x.ndim)]
        return as_map_if_free(net, net.apply(layers.Cut, [x], skip, tuple(index)))
    name = x.name
    if CHANNELS in by_role:
        name = net.pick_channels(name, np.arange(net.shapes[name][0])[by_role.pop(CHANNELS)])
    if by_role:
        rows, columns = (by_role.get(role, _WHOLE) for role in (ROWS, COLUMNS))
        earlier = net.producers[name]
        if isinstance(earlier, layers.Crop) and earlier.columns == rows == _WHOLE:
            name, rows = earlier.inputs[0], earlier.rows  # one Crop does both
        name = net.add(layers.Crop, [name], rows, columns)
    return net.view(x, name)


def cut_along(net: Assembly, x: Value, axis: int, cut: slice) -> Value:
    return _cut(net, x, [cut if other == axis else _WHOLE for other in range(x.ndim)])


def slice_(
    net: Assembly,
    x: Value,
    *bounds: Array | None,
    starts: Integers | None = None,
    ends: Integers | None = None,
    axes: Integers | None = None,
) -> Value:
    return _cut(net, x, evaluators.slices(x.ndim, *bounds, starts=starts, ends=ends, axes=axes))


def split(
    net: Assembly,
    x: Value,
    sizes: Array | None = None,
    *,
    axis: int = 0,
    split: Integers | None = None,
    num_outputs: int,
) -> list[Value]:
    axis = x.axis(axis)
    runs = pairwise(evaluators.split_edges(x.shape[axis], num_outputs, sizes, split))
    # Equal parts of the rows or columns would have to follow the size, so they are tensors.
    x = x if x.role(axis) == CHANNELS else replace(net.flat(x), free_axis=None)
    return [cut_along(net, x, axis, slice(*run)) for run in runs]


def _joined_maps(net: Assembly, parts: Sequence[Operand], axis: int) -> Value | None:
    maps = [x for x in parts if isinstance(x, Value) and x.roles is not None]
    if len(maps) < len(parts):
        return None
    roles = tuple(CHANNELS if i == axis else maps[0].role(i) for i in range(maps[0].ndim))
    if roles.count(CHANNELS) > 1 or not all(x.fits(roles) for x in maps):
        return None
    names = [x.name for x in maps]
    joined = spellings.rejoined(net, names) or net.add(layers.Concat, names)
    return net.view(maps[0], joined, roles)


def concat(net: Assembly, *parts: Operand, axis: int) -> Value:
    axis = next(x for x in parts if isinstance(x, Value)).axis(axis)
    kept = for_one_sample([x for x in parts if x.shape[axis]])
    if len({x.ndim for x in kept}) > 1:
        raise ValueError("its inputs differ in rank")
    skip = leading_ones(kept, axis)
    joined = _joined_maps(net, kept, axis)
    return joined or as_map_if_free(net, net.apply(layers.Join, kept, skip, axis - skip))


def gather(net: Assembly, x: Value, indices: Array, *, axis: int = 0) -> Value:
    axis, shape = x.axis(axis), x.full_shape
    given = indices.reshape(-1)
    chosen = np.arange(x.shape[axis])[given]
    steps = np.unique(np.diff(given)).tolist() or [1]
    if x.role(axis) == CHANNELS:
        y = net.view(x, net.pick_channels(x.name, chosen))
    elif len(steps) == 1 and steps[0] > 0 and (given[0] < 0) == (given[-1] < 0):
        y = cut_along(net, x, axis, slice(int(given[0]), int(given[-1]) + 1 or None, steps[0]))
    else:
        require(len(given) <= _MOST_CUTS, "of many uneven places")
        parts = [cut_along(net, x, axis, slice(at, at + 1 or None)) for at in given.tolist()]
        y = concat(net, *parts, axis=axis)
    return with_shape(net, y, (*shape[:axis], *indices.shape, *shape[axis + 1 :]))


def scatter(
    net: Assembly, x: Value, indices: Array, updates: Value, *, reduction: str = "none"
) -> Value:
    """How PyTorch writes `y[..., 2:4] = ...`, as old YOLO heads do."""
    require(reduction == "none", f"with reduction={reduction!r}")
    require(isinstance(x, Value) and isinstance(updates, Value), "with constant values")
    require(not isinstance(indices, Value) and indices.size, "whose places vary")
    shape, first = updates.full_shape, indices.reshape(-1, indices.shape[-1])[0]
    require(len(shape) == x.ndim and len(first) == indices.ndim - 1, "of scattered places")
    axes = [axis for axis in range(x.ndim) if shape[axis] != x.full_shape[axis]]
    block = np.moveaxis(np.indices(indices.shape[:-1], np.int32), 0, -1) + first
    require(len(axes) == 1 and np.array_equal(indices, block), "of scattered places")
    axis = x.axis(axes[0])
    start, stop = int(first[axis]), int(first[axis]) + shape[axis]
    require(0 <= start < stop <= x.shape[axis] and not np.delete(first, axis).any(), "out of range")
    before = [cut_along(net, x, axis, slice(start))] if start else []
    after = [cut_along(net, x, axis, slice(stop, None))] if stop < x.shape[axis] else []
    return concat(net, *before, updates, *after, axis=axis)


def _repeated_pixels(net: Assembly, x: Value, target: Shape) -> Value | None:
    grown = {i: wanted // x.full_shape[i] for i, wanted in enumerate(target)}
    for roles in (table[x.ndim] for table in (CHANNELS_FIRST, CHANNELS_LAST) if x.ndim in table):
        if x.fits(roles) and all(roles[axis] or count == 1 for axis, count in grown.items()):
            factor = tuple(grown[roles.index(i)] if i in roles else 1 for i in (ROWS, COLUMNS))
            return net.view(x, net.add(layers.Upsample, [x.name], factor), roles)
    return None


def expand(net: Assembly, x: Value, shape: Array) -> Value:
    target = np.broadcast_shapes(x.full_shape, tuple(shape.tolist()))
    evaluators.check_size(target)
    x = net.reshaped(x, (1,) * (len(target) - x.ndim) + x.full_shape)
    if target == x.full_shape:
        return x
    if (y := _repeated_pixels(net, x, target)) is None:
        grown = np.floor_divide(target, x.full_shape)
        y = binary(net, "Add", net.flat(x), np.zeros(grown, np.float32))  # which broadcasts
    net.expanded[y] = x
    return y


def tile(net: Assembly, x: Value, repeats: Array) -> Value:
    counts = repeats.tolist()
    if len(counts) != x.ndim or min(counts) < 1:
        raise ValueError("its repeats do not match its input")
    x.check_not_batch(*(axis for axis, count in enumerate(counts) if count > 1))
    spaced = [n for side in x.full_shape for n in (1, side)]
    tiled = [n for side, count in zip(x.full_shape, counts, strict=True) for n in (count, side)]
    y = expand(net, net.reshaped(net.flat(x), tuple(spaced)), np.array(tiled))
    return with_shape(net, y, tuple(map(math.prod, zip(x.full_shape, counts, strict=True))))


def padded_with(net: Assembly, x: Value, axis: int, ends: tuple[int, int], fill: float) -> Value:
    shapes = [(*x.full_shape[:axis], count, *x.full_shape[axis + 1 :]) for count in ends]
    for shape in shapes:
        evaluators.check_size(shape)
    before, after = (np.full(shape, fill, np.float32) for shape in shapes)
    return concat(net, before, x, after, axis=axis)


def pad(
    net: Assembly,
    x: Value,
    amounts: Array | None = None,
    filler: Array | None = None,
    axes: Array | None = None,
    *,
    mode: str = "constant",
    pads: Integers | None = None,
    value: float = 0.0,
) -> Value:
    require(mode in ("constant", "reflect", "edge", "wrap"), f"with mode={mode!r}")
    fill = value if filler is None or not filler.size else filler.item()
    sides = np.reshape(evaluators.input_or_attribute(amounts, pads) or (), (2, -1)).T.tolist()
    chosen = zip(range(x.ndim) if axes is None else axes.tolist(), sides, strict=True)
    ends = {x.axis(axis): pair for axis, pair in chosen if any(pair)}
    for axis, (before, after) in list(ends.items()):  # what is negative is cut off
        x = cut_along(net, x, axis, slice(max(-before, 0), after if after < 0 else None))
        ends[axis] = (max(before, 0), max(after, 0))
    ends = {axis: pair for axis, pair in ends.items() if any(pair)}
    if not ends:
        return x
    is_spatial = all(x.role(axis) for axis in ends)
    if not is_spatial and x.ndim in (3, 4) and min(ends) >= 2 and x.shape[0] == 1:
        x, is_spatial = to_map(net, x, CHANNELS_FIRST[x.ndim]), True
    if is_spatial and (mode != "constant" or fill == 0):
        by_role = {x.role(axis): pair for axis, pair in ends.items()}
        (top, bottom), (left, right) = (by_role.get(role, (0, 0)) for role in (ROWS, COLUMNS))
        return net.view(x, net.add(layers.Pad, [x.name], (top, left, bottom, right), mode))
    require(mode == "constant", f"with mode={mode!r} on other axes than height and width")
    y = x
    for axis, pair in ends.items():
        y = padded_with(net, y, axis, pair, fill)
    return y


def _check_block(blocksize: int) -> None:
    if blocksize < 1:
        raise ValueError("its blocksize is not positive")


def depth_to_space(net: Assembly, x: Value, *, blocksize: int, mode: str = "DCR") -> Value:
    require(mode in ("DCR", "CRD"), f"with mode={mode!r}")
    _check_block(blocksize)
    x = to_map(net, x, CHANNELS_FIRST[4])
    channels = np.arange(x.shape[x.axis(1)])
    if mode == "CRD":
        channels = channels.reshape(-1, blocksize**2).T.reshape(-1)
    picked = net.pick_channels(x.name, channels)
    return net.view(x, net.add(layers.DepthToSpace, [picked], (blocksize, blocksize)))


def space_to_depth(net: Assembly, x: Value, *, blocksize: int) -> Value:
    _check_block(blocksize)
    x = to_map(net, x, CHANNELS_FIRST[4])
    if x.shape[2] % blocksize or x.shape[3] % blocksize:
        raise ValueError("its blocks do not divide its input")
    phases = [slice(start, None, blocksize) for start in range(blocksize)]
    parts = [net.add(layers.Crop, [x.name], rows, columns) for rows in phases for columns in phases]
    return net.view(x, net.add(layers.Concat, parts))
