"""ConvTranspose: a convolution with filters for each pixel of a block, and a DepthToSpace."""

from typing import NamedTuple

import numpy as np

from cugemm.graph import layers
from cugemm.graph.layers import Window
from cugemm.graph.nodes import RefusedError
from cugemm.graph.reading import evaluators, products
from cugemm.graph.reading.assembly import Assembly
from cugemm.graph.reading.values import Array, Integers, IntegerWeights, Value
from cugemm.graph.reading.windows import (
    as_planar_map,
    check_kernel,
    planar_filters,
    spatial_pair,
    window_for,
)
from cugemm.plan import Pair, divide_up


class _Axis(NamedTuple):
    """Along one axis, a transposed convolution as a plain one for each phase of its stride."""

    phases: Array  # of each tap
    places: Array  # of each tap, in the plain window
    pads: Pair  # before and after
    kept: slice  # of the result


def _ends(window: Window, axis: int, size: int, output_padding: int, wanted: int) -> Pair:
    """How many places in the output starts, and how much longer it is than size * stride.

    `wanted` is the output's size, or 0.
    """
    whole = window.reach(axis) - window.stride[axis] + output_padding
    if not wanted and window.auto_pad == "NOTSET":
        return window.pads[axis], whole - window.pads[axis] - window.pads[axis + 2]
    if not wanted and whole < 0:
        raise RefusedError("with SAME padding and a stride above its window")
    extra = wanted - size * window.stride[axis] if wanted else 0
    total = max(0, whole - extra)
    return (total + (window.auto_pad != "SAME_UPPER")) // 2, extra


def _axis(window: Window, axis: int, size: int, output_padding: int, wanted: int) -> _Axis:
    start, extra = _ends(window, axis, size, output_padding, wanted)
    stride = window.stride[axis]
    # Cutting the odd places off afterwards keeps the plain window as narrow as it can be.
    whole, odd = divmod(start, stride)
    shifts, phases = np.divmod(np.arange(window.kernel[axis]) * window.dilation[axis], stride)
    offsets = whole - shifts
    first, last = min(int(offsets.min()), 0), int(offsets.max())
    after = max(0, last + divide_up(extra + odd, stride))
    surplus = (after - last) * stride - extra - odd
    return _Axis(phases, offsets - first, (-first, after), slice(odd or None, -surplus or None))


def _phase_filters(taps: Array, groups: int, stride: Pair, rows: _Axis, columns: _Axis) -> Array:
    """ONNX's [c, n / groups, height, width] as [groups, *stride, n / groups, c / groups, ...]."""
    taps = taps.reshape(groups, len(taps) // groups, *taps.shape[1:]).swapaxes(1, 2)
    kernel = (int(rows.places.max()) + 1, int(columns.places.max()) + 1)
    shape = (groups, *stride, *taps.shape[1:3], *kernel)
    evaluators.check_size(shape)
    filters = np.zeros(shape, taps.dtype)
    for i, j in np.ndindex(taps.shape[3:]):
        phase = filters[:, rows.phases[i], columns.phases[j]]
        phase[..., rows.places[i], columns.places[j]] = taps[..., i, j]
    return filters


def conv_transpose(
    net: Assembly,
    x: Value,
    weights: Array | IntegerWeights,
    bias: Array | None = None,
    *,
    auto_pad: str = "NOTSET",
    dilations: Integers | None = None,
    group: int = 1,
    kernel_shape: Integers | None = None,
    output_padding: Integers | None = None,
    output_shape: Integers | None = None,
    pads: Integers | None = None,
    strides: Integers | None = None,
) -> Value:
    values, scale = products.filters_and_scale(weights, 1)
    check_kernel(kernel_shape, values)
    x = as_planar_map(net, x)
    window = window_for(x, values.shape[2:], strides, dilations, pads, auto_pad)
    extras = spatial_pair(x, output_padding, 0)
    if not all(0 <= extras[i] < max(window.stride[i], window.dilation[i]) for i in (0, 1)):
        raise ValueError("its output_padding is not from 0 to below its stride or dilation")
    if bias is not None and bias.shape != (group * values.shape[1],):
        raise ValueError("its bias does not match its weights")
    size = net.shapes[x.name][1:]
    wanted = spatial_pair(x, output_shape and output_shape[2 - x.ndim :], 0)
    rows, columns = (_axis(window, i, size[i], extras[i], wanted[i]) for i in (0, 1))
    filters = _phase_filters(planar_filters(x, values), group, window.stride, rows, columns)
    (top, bottom), (left, right) = rows.pads, columns.pads
    phases, per_group = window.stride[0] * window.stride[1], values.shape[1]

    def for_each_phase(per_channel: Array) -> Array:
        shape = (group, phases, per_group)
        return np.broadcast_to(per_channel.reshape(-1, 1, per_group), shape).reshape(-1)

    name = products.add_conv(
        net,
        x.name,
        Window((filters.shape[-2], filters.shape[-1]), pads=(top, left, bottom, right)),
        filters.reshape(-1, *filters.shape[-3:]),
        None if scale is None else for_each_phase(scale),
        None if bias is None else for_each_phase(bias),
        group,
    )
    by_group = np.arange(group * phases * per_group).reshape(group, phases, per_group)
    name = net.pick_channels(name, by_group.swapaxes(0, 1).reshape(-1))
    if phases > 1:
        name = net.add(layers.DepthToSpace, [name], window.stride, part="DepthToSpace")
    if not rows.kept == columns.kept == slice(None):
        name = net.add(layers.Crop, [name], rows.kept, columns.kept, part="Crop")
    return net.view(x, name)
