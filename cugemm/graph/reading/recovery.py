"""From float tensors back to feature maps.

Exporters spell a channel shuffle, a pixel shuffle or attention in many ways. So the tensor layers
that came from one map are run on trial values, and replaced by a layer that gives the same.
"""

import math
from collections.abc import Iterable, Mapping, Sequence

import numpy as np

from cugemm.graph import layers
from cugemm.graph.layers import Grid, Layer, Shape
from cugemm.graph.nodes import in_order
from cugemm.graph.numpy_functions import FUNCTIONS, attention, depth_to_space
from cugemm.graph.reading.assembly import Assembly
from cugemm.graph.reading.values import (
    CHANNELS_FIRST,
    CHANNELS_LAST,
    Array,
    Roles,
    Value,
    require,
)
from cugemm.graph.trial import computed, random_values

_REARRANGING = (layers.Reshape, layers.Transpose, layers.Cut)
_MOVES = (*_REARRANGING, layers.Join)
_WIDEST_BLOCK = 8


def _from_one_map(net: Assembly, name: str) -> tuple[str, list[Layer]] | None:
    """The map that a tensor comes from, and the tensor layers in between."""
    between = in_order(net.tensor_layers, [name])
    read = {name, *(source for layer in between for source in layer.inputs)}
    sources = read - {layer.output for layer in between}
    if len(sources) != 1 or not net.producers[source := sources.pop()].makes_map:
        return None
    return source, between


def _only_move(between: Iterable[Layer]) -> bool:
    """Adding zeros counts, since that is how a tensor is expanded."""
    zeros: set[str] = set()
    for layer in between:
        if isinstance(layer, layers.Constant) and not layer.value.any():
            zeros.add(layer.output)
        elif isinstance(layer, layers.Elementwise):
            if layer.op != "Add" or [name in zeros for name in layer.inputs] != [False, True]:
                return False
        elif not isinstance(layer, _MOVES) or not zeros.isdisjoint(layer.inputs):
            return False
    return True


def _numbered(shape: Shape) -> Array:
    return np.arange(math.prod(shape), dtype=np.int32).reshape(shape)


def moved_from(net: Assembly, name: str) -> tuple[str, Array] | None:
    """If a tensor only holds values of one map: that map, and the place in it of each."""
    if (found := _from_one_map(net, name)) is None or not _only_move(found[1]):
        return None
    source, between = found
    functions = {**FUNCTIONS, layers.Constant: lambda layer: layer.value.astype(np.int32)}
    return source, computed(between, {source: _numbered(net.shapes[source])}, functions)[name]


def _block(shape: Shape, source_shape: Shape) -> tuple[int, int] | None:
    """How many of a map's pixels each pixel of its source would have become."""
    (down, rows_left), (across, columns_left) = map(divmod, shape[1:], source_shape[1:])
    fits = not (rows_left or columns_left) and max(down, across) <= _WIDEST_BLOCK
    # A signal that gains rows is more likely split into the heads of a transformer.
    return (down, across) if fits and (down == 1 or source_shape[1] > 1) else None


def _as_moves(net: Assembly, name: str, shape: Shape) -> str | None:
    """The tensor as a choice of one map's channels, each perhaps spread over a block of pixels."""
    if (found := moved_from(net, name)) is None:
        return None
    source, places = found[0], found[1].reshape(shape)
    if (block := _block(shape, net.shapes[source])) is None:
        return None
    numbered = _numbered(net.shapes[source])
    channels = places[:, : block[0], : block[1]].transpose(1, 2, 0).reshape(-1) // numbered[0].size
    spread = layers.DepthToSpace("", (), "", block)
    if not np.array_equal(depth_to_space(spread, numbered[channels]), places):
        return None
    if block == (1, 1):
        return net.pick_channels(source, channels)
    by_place = channels.reshape(-1, shape[0])
    if (by_place == by_place[0]).all():
        return net.add(layers.Upsample, [net.pick_channels(source, by_place[0])], block)
    return net.add(layers.DepthToSpace, [net.pick_channels(source, channels)], block)


def _attention_scale(between: Sequence[Layer], producers: Mapping[str, Layer]) -> float | None:
    """The product of the constant factors, if the layers do no other arithmetic."""
    scale = 1.0
    for layer in between:
        if isinstance(layer, layers.Elementwise):
            operands = [producers[name] for name in layer.inputs]
            values = [x.value for x in operands if isinstance(x, layers.Constant)]
            if layer.op not in ("Mul", "Div") or len(values) != 1 or not values[0].all():
                return None
            scale *= float(values[0].flat[0]) ** (1 if layer.op == "Mul" else -1)
    return scale


def _as_attention(net: Assembly, name: str, shape: Shape) -> str | None:
    if (found := _from_one_map(net, name)) is None:
        return None
    source, between = found
    scaling = (*_REARRANGING, layers.Elementwise, layers.Constant)
    core = [layer for layer in between if not isinstance(layer, scaling)]
    if [type(layer) for layer in core] != [layers.MatMul, layers.Softmax, layers.MatMul]:
        return None
    *leading, _, key_channels = net.shapes[core[0].inputs[0]]
    heads, scale = math.prod(leading), _attention_scale(between, net.producers)
    expected = (heads * 2 * key_channels + shape[0], *shape[1:])
    if scale is None or shape[0] % heads or net.shapes[source] != expected:
        return None
    fields = (heads, key_channels, shape[0] // heads, scale)
    trial = random_values(expected, 2, seed=0)
    ours = attention(layers.Attention("", (), "", *fields), trial)
    theirs = computed(between, {source: trial}, FUNCTIONS)[name].reshape(shape)
    if not np.allclose(ours, theirs, rtol=1e-4, atol=1e-4):
        return None
    return net.add(layers.Attention, [source], *fields)


def _in_map_order(net: Assembly, x: Value, roles: Roles) -> tuple[str, Shape]:
    """A tensor with the elements of `x` in a map's order, and that map's shape."""
    ranks = [-1 if role is None else role for role in roles]
    axes = sorted(range(x.ndim), key=ranks.__getitem__)
    return net.flat(net.transposed(x, axes)).name, _map_shape(x, roles)


def _map_shape(x: Value, roles: Roles) -> Shape:
    return tuple(x.shape[roles.index(role)] if role in roles else 1 for role in range(3))


def _recovered(net: Assembly, name: str, shape: Shape) -> str | None:
    return _as_moves(net, name, shape) or _as_attention(net, name, shape)


def as_map_if_free(net: Assembly, x: Value) -> Value:
    """A tensor as a feature map, if it has become one again at no cost."""
    if x.roles is not None or x.ndim not in (3, 4) or x.shape[0] != 1:
        return x
    if (found := _from_one_map(net, x.name)) is None or net.shapes[found[0]][1:] == (1, 1):
        return x
    for roles in (CHANNELS_FIRST[x.ndim], CHANNELS_LAST[x.ndim]):
        if _block(_map_shape(x, roles), net.shapes[found[0]]) and (
            name := _recovered(net, *_in_map_order(net, x, roles))
        ):
            return net.view(x, name, roles)
    return x


def origin(net: Assembly, name: str, kinds: tuple[type[Layer], ...] = ()) -> Layer:
    """The last layer that did more to a tensor than to rearrange it, or be one of `kinds`."""
    while isinstance(layer := net.producers[name], (*_REARRANGING, *kinds)):
        name = layer.inputs[0]
    return layer


def grid_of(net: Assembly, name: str) -> Grid | None:
    """The grid on which a tensor's values are known to lie."""
    layer = origin(net, name)
    return layer.grid if isinstance(layer, layers.Round) else net.grids.get(layer.output)


def to_map(net: Assembly, x: Value, roles: Roles, *, keeps_grid: bool = True) -> Value:
    """`x` as a feature map with these roles, on the grid that its values lie on, if any."""
    if x.fits(roles):
        return net.view(x, x.name, roles)
    is_whole = all(side == 1 or role is not None for side, role in zip(x.shape, roles, strict=True))
    require(is_whole, "on several maps for each sample")

    def make() -> str:
        name, shape = _in_map_order(net, x, roles)
        if recovered := _recovered(net, name, shape):
            return recovered
        made = net.add(layers.ToMap, [net.tensor(Value(name, shape), 0)], part="ToMap")
        if keeps_grid and (grid := grid_of(net, name)):
            net.grids[made] = grid
        return made

    return net.view(x, net.once((x.name, x.shape, x.roles, roles, keeps_grid), make), roles)
