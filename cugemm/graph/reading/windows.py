"""Operators that slide a window over a feature map."""

from dataclasses import replace

from cugemm.graph import layers
from cugemm.graph.layers import Window
from cugemm.graph.nodes import RefusedError
from cugemm.graph.reading import products
from cugemm.graph.reading.assembly import Assembly
from cugemm.graph.reading.recovery import to_map
from cugemm.graph.reading.values import (
    CHANNELS,
    CHANNELS_FIRST,
    COLUMNS,
    ROWS,
    Array,
    Integers,
    IntegerWeights,
    Value,
    require,
)
from cugemm.plan import Activation, Pair

_AUTO_PADS = ("NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER")
_TURNED = {3: (None, CHANNELS, ROWS), 4: (None, CHANNELS, COLUMNS, ROWS)}
_LIMIT = 2**12


def as_planar_map(net: Assembly, x: Value) -> Value:
    """As a map with its channels first. Its other axes stay as they lie, even if swapped."""
    require(x.ndim in (3, 4), "that is not 1-D or 2-D")
    x.check_not_batch(*range(1, x.ndim))
    is_turned = not x.fits(CHANNELS_FIRST[x.ndim]) and x.fits(_TURNED[x.ndim])
    return to_map(net, x, (_TURNED if is_turned else CHANNELS_FIRST)[x.ndim])


def spatial_pair(x: Value, values: Integers | None, default: int) -> Pair:
    """What is given for each spatial axis of `x`, for the rows and the columns."""
    by_role = {} if values is None else dict(zip((x.roles or ())[2:], values, strict=True))
    return (by_role.get(ROWS, default), by_role.get(COLUMNS, default))


def planar_filters(x: Value, weights: Array) -> Array:
    """[n, c, rows, columns]"""
    if weights.ndim != x.ndim:
        raise ValueError("its weights and its input differ in rank")
    weights = weights if weights.ndim == 4 else weights[:, :, None]
    return weights.swapaxes(2, 3) if x.role(-1) == ROWS else weights


def window_for(
    x: Value,
    kernel: Integers,
    strides: Integers | None,
    dilations: Integers | None,
    pads: Integers | None,
    auto_pad: str,
) -> Window:
    ends = pads or [0] * (2 * len(kernel))
    if auto_pad not in _AUTO_PADS or (auto_pad != "NOTSET" and any(ends)):
        raise RefusedError(f"with auto_pad={auto_pad!r}" + (" beside pads" if any(ends) else ""))
    window = Window(
        spatial_pair(x, kernel, 1),
        spatial_pair(x, strides, 1),
        spatial_pair(x, dilations, 1),
        (*spatial_pair(x, ends[: len(kernel)], 0), *spatial_pair(x, ends[len(kernel) :], 0)),
        "NOTSET" if auto_pad == "VALID" else auto_pad,
    )
    if min(window.kernel) < 1:
        raise RefusedError("with an empty window")
    if not all(0 < step < _LIMIT for step in (*window.stride, *window.dilation)):
        raise RefusedError(f"with a stride or dilation outside 1 to {_LIMIT - 1}")
    implied = [window.reach(axis) // 2 for axis in (0, 1) if window.auto_pad != "NOTSET"]
    if not all(0 <= pad < _LIMIT for pad in (*window.pads, *implied)):
        raise RefusedError(f"with padding outside 0 to {_LIMIT - 1}")
    return window


def _with_earlier_zeros(net: Assembly, name: str, window: Window) -> tuple[str, Window]:
    """Keras and TensorFlow pad in a node of its own."""
    earlier = net.producers[name]
    has_own_pads = window.auto_pad == "NOTSET"
    if isinstance(earlier, layers.Pad) and earlier.mode == "constant" and has_own_pads:
        top, left, bottom, right = (a + b for a, b in zip(earlier.pads, window.pads, strict=True))
        if max(top, left, bottom, right) < _LIMIT:
            return earlier.inputs[0], replace(window, pads=(top, left, bottom, right))
    return name, window


def check_kernel(kernel_shape: Integers | None, weights: Array) -> None:
    if kernel_shape is not None and tuple(kernel_shape) != weights.shape[2:]:
        raise ValueError("its kernel_shape does not match its weights")


def conv(
    net: Assembly,
    x: Value,
    weights: Array | IntegerWeights,
    bias: Array | None = None,
    *,
    auto_pad: str = "NOTSET",
    dilations: Integers | None = None,
    group: int = 1,
    kernel_shape: Integers | None = None,
    pads: Integers | None = None,
    strides: Integers | None = None,
) -> Value:
    values, scale = products.filters_and_scale(weights, 0)
    check_kernel(kernel_shape, values)
    is_plain = group == 1 and not any(pads or ()) and set(strides or ()) <= {1}
    if is_plain and values.size == values.shape[1] and products.is_softmax(net, x):
        return products.expectation(net, x, products.floats(weights).reshape(-1), bias)
    x = as_planar_map(net, x)
    window = window_for(x, values.shape[2:], strides, dilations, pads, auto_pad)
    source, window = _with_earlier_zeros(net, x.name, window)
    filters = planar_filters(x, values)
    return net.view(x, products.add_conv(net, source, window, filters, scale, bias, group))


def _is_inside(window: Window) -> bool:
    """Whether every window holds a pixel."""
    return all(pad < window.kernel[side % 2] for side, pad in enumerate(window.pads))


def _pool_window(window: Window, ceil_mode: int) -> Window:
    if not _is_inside(window):
        raise RefusedError("with padding as wide as its window")
    if window.auto_pad == "NOTSET":
        require(window.dilation == (1, 1), "with dilation")
        return replace(window, ceil_mode=bool(ceil_mode))
    # The padding would be negative, which runtimes clamp, apply or reject.
    if any(step > side for step, side in zip(window.stride, window.kernel, strict=True)):
        raise RefusedError("with SAME padding and a stride above its window")
    if window.dilation != (1, 1):
        raise RefusedError("with SAME padding and dilation")
    return window  # with SAME padding, rounding up changes nothing


def max_pool(
    net: Assembly,
    x: Value,
    *,
    kernel_shape: Integers,
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    dilations: Integers | None = None,
    pads: Integers | None = None,
    storage_order: int = 0,
    strides: Integers | None = None,
) -> Value:
    """`storage_order` applies only to the indices."""
    require(not any(net.node.outputs[1:]), "with indices")
    x = as_planar_map(net, x)
    window = _pool_window(
        window_for(x, kernel_shape, strides, dilations, pads, auto_pad), ceil_mode
    )
    source, wider = _with_earlier_zeros(net, x.name, window)
    earlier = net.producers[source]
    # After a ReLU no zero can win, so padding with zeros is like padding with nothing.
    is_relu = isinstance(earlier, layers.Rescale) and earlier.activation == Activation.RELU
    if not (is_relu and _is_inside(wider) and not ceil_mode):
        source, wider = x.name, window
    return net.view(x, net.add(layers.MaxPool, [source], wider))


def average_pool(
    net: Assembly,
    x: Value,
    *,
    kernel_shape: Integers,
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    count_include_pad: int = 0,
    dilations: Integers | None = None,
    pads: Integers | None = None,
    strides: Integers | None = None,
) -> Value:
    x = as_planar_map(net, x)
    window = _pool_window(
        window_for(x, kernel_shape, strides, dilations, pads, auto_pad), ceil_mode
    )
    source, wider = _with_earlier_zeros(net, x.name, window)
    counts_all = count_include_pad or not any(window.pads)
    if source != x.name and counts_all and _is_inside(wider) and not ceil_mode:
        return net.view(x, net.add(layers.AveragePool, [source], wider, True))
    return net.view(x, net.add(layers.AveragePool, [x.name], window, bool(count_include_pad)))
