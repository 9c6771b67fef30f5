"""The walker's function table for torch. Every tensor has a batch axis before the layer's own.

Maps are kept channels-last in memory. No function waits for the device or, after its first call,
copies to it, so that a training step can be captured as a CUDA graph.
"""

from collections.abc import Callable, Hashable, Mapping
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from cugemm.graph import layers
from cugemm.graph.layers import Layer, Order, Window
from cugemm.plan import Activation

_UPLOADED: WeakKeyDictionary[Layer, dict[Hashable, Tensor]] = WeakKeyDictionary()


def _constant(layer: Layer, key: Hashable, values: np.ndarray, beside: Tensor) -> Tensor:
    known = _UPLOADED.setdefault(layer, {})
    if (key, beside.device) not in known:
        known[key, beside.device] = torch.tensor(values.copy(), device=beside.device)
    return known[key, beside.device]


def _per_channel(layer: Layer, field: str, beside: Tensor) -> Tensor:
    return _constant(layer, field, getattr(layer, field), beside)[:, None, None]


def _size(x: Tensor) -> tuple[int, int]:
    """A map's, as numbers even under TorchScript's tracer."""
    return int(x.shape[2]), int(x.shape[3])


def network_input(layer: layers.Input, x: Tensor) -> Tensor:
    if layer.order == Order.TENSOR:
        return x
    shape = layer.shape(tuple(x.shape[1:]))
    x = (x.movedim(-1, 1) if layer.order == Order.CHANNELS_LAST else x).reshape(-1, *shape)
    if layer.scale is not None:
        x = x * _per_channel(layer, "scale", x) + _per_channel(layer, "bias", x)
    return x.contiguous(memory_format=torch.channels_last)


def _activate(layer: layers.Arithmetic, x: Tensor) -> Tensor:
    match layer.activation:
        case Activation.NONE:
            return x
        case Activation.RELU:
            return functional.relu(x)
        case Activation.SILU:
            return functional.silu(x)
        case Activation.HARD_SWISH:
            return functional.hardswish(x)
        case Activation.CLIP:
            return x.clamp(*layer.limits)
        case Activation.LEAKY:
            return torch.where(x < 0, x * _per_channel(layer, "slope", x).to(x.dtype), x)
        case Activation.SIGMOID:
            return x.sigmoid()
    raise AssertionError(f"Only a plan has {layer.activation!r}.")


def finish(layer: layers.Arithmetic, x: Tensor, residual: Tensor | None) -> Tensor:
    """The activation and the residual, given the linear part with its bias."""
    if residual is None:
        return _activate(layer, x)
    if layer.residual_first:
        return _activate(layer, x + residual)
    return _activate(layer, x) + residual


def gained(layer: Layer, x: Tensor) -> Tensor:
    has_gain = isinstance(layer, layers.Computed) and layer.gain is not None
    return x * _per_channel(layer, "gain", x) if has_gain else x


def _padding(x: Tensor, window: Window) -> tuple[int, int, int, int]:
    """Left, right, top and bottom, so that the windows cover exactly the padded map."""
    size, before = window.fit(x.shape[2:])
    covered = ((size[axis] - 1) * window.stride[axis] + window.reach(axis) for axis in (0, 1))
    down, across = (end - side for end, side in zip(covered, x.shape[2:], strict=True))
    return (before[1], across - before[1], before[0], down - before[0])


def padded(x: Tensor, window: Window, fill: float, most: int) -> tuple[Tensor, tuple[int, int]]:
    """The map and the padding left to do, as torch pads both sides alike without a copy."""
    left, right, top, bottom = pads = _padding(x, window)
    is_even = 0 <= top - bottom < window.stride[0] and 0 <= left - right < window.stride[1]
    if is_even and max(top, left) <= most:
        return x, (top, left)
    return functional.pad(x, pads, value=fill), (0, 0)


def convolve(layer: layers.Conv, x: Tensor, weights: Tensor, bias: Tensor | None) -> Tensor:
    window = layer.window
    x, pads = padded(x, window, 0, max(x.shape[2:]))
    return functional.conv2d(x, weights, bias, window.stride, pads, window.dilation, layer.groups)


def rescale(layer: layers.Rescale, x: Tensor, residual: Tensor | None = None) -> Tensor:
    if layer.is_affine:
        x = x * _per_channel(layer, "scale", x) + _per_channel(layer, "bias", x)
    return finish(layer, x, residual)


def max_pool(layer: layers.MaxPool, x: Tensor) -> Tensor:
    x, pads = padded(x, layer.window, -np.inf, min(layer.window.kernel) // 2)
    return functional.max_pool2d(x, layer.window.kernel, layer.window.stride, pads)


def average_pool(layer: layers.AveragePool, x: Tensor) -> Tensor:
    if (window := layer.window) is None:
        return x.mean((2, 3), keepdim=True)
    size, channels = _size(x), x.shape[1]
    x, ones = functional.pad(x, _padding(x, window)), x.new_ones(channels, 1, *window.kernel)
    sums = functional.conv2d(x, ones, None, window.stride, 0, window.dilation, channels)
    return sums / _constant(layer, size, np.outer(*layer.divisors(size)), x)


def bilinear(layer: layers.Bilinear, x: Tensor) -> Tensor:
    size = _size(x)
    for axis in (0, 1):
        first, second, share = (
            _constant(layer, (size, axis, index), tap, x)
            for index, tap in enumerate(layer.taps(size, axis))
        )
        near, far = x.index_select(2 + axis, first), x.index_select(2 + axis, second)
        x = near + (far - near) * (share if axis else share[:, None])
    return x


def attention(layer: layers.Attention, x: Tensor) -> Tensor:
    widths = [layer.key_channels, layer.key_channels, layer.value_channels]
    queries, keys, values = x.reshape(len(x), layer.heads, sum(widths), -1).split(widths, dim=2)
    shares = (queries.mT @ keys * layer.scale).softmax(dim=-1)
    result = (values @ shares.mT).reshape(len(x), -1, *x.shape[2:])
    return result.contiguous(memory_format=torch.channels_last)


def slice_channels(layer: layers.Slice, x: Tensor) -> Tensor:
    # Cut in this order of axes, the gradient comes back channels-last too.
    return x.permute(0, 2, 3, 1)[..., layer.start : layer.stop].permute(0, 3, 1, 2)


def upsample(layer: layers.Upsample, x: Tensor) -> Tensor:
    # Autocast would widen `interpolate`, and all that is joined to it, to float32.
    pixels = x.permute(0, 2, 3, 1)[:, :, None, :, None]
    blocks = pixels.expand(-1, -1, layer.factor[0], -1, layer.factor[1], -1)
    return blocks.flatten(3, 4).flatten(1, 2).permute(0, 3, 1, 2)


def move_pixels(layer: layers.PixelMove, x: Tensor) -> Tensor:
    size = _size(x)
    x = functional.pad(x, (1, 0, 1, 0))  # the zeros that the source -1 stands for
    for axis in (0, 1):
        sources = _constant(layer, (size, axis), layer.sources(size, axis) + 1, x)
        x = x.index_select(2 + axis, sources)
    return x


def depth_to_space(layer: layers.DepthToSpace, x: Tensor) -> Tensor:
    blocks = x.unflatten(1, (*layer.factor, -1)).permute(0, 3, 4, 1, 5, 2)
    return blocks.flatten(4, 5).flatten(2, 3)


def shuffle(layer: layers.Shuffle, x: Tensor) -> Tensor:
    return x.index_select(1, _constant(layer, "channels", layer.channels, x))


def constant(layer: layers.Constant, beside: Tensor) -> Tensor:
    return _constant(layer, "value", layer.value, beside).expand(len(beside), *layer.value.shape)


def cut(layer: layers.Cut, x: Tensor) -> Tensor:
    for axis, part in enumerate(layer.index, start=1):
        if (part.step or 1) > 0:
            x = x[(*[slice(None)] * axis, part)]
        else:
            kept = np.arange(x.shape[axis])[part]
            x = x.index_select(axis, _constant(layer, (axis, x.shape[axis]), kept, x))
    return x


def elementwise(layer: layers.Elementwise, *operands: Tensor) -> Tensor:
    name = {"Max": "maximum", "Min": "minimum"}.get(layer.op, layer.op.lower())
    return getattr(torch, name)(*operands)


def reduce(layer: layers.Reduce, x: Tensor) -> Tensor:
    return (x.sum if layer.op == "Sum" else x.amax)(layer.axis + 1, keepdim=True)


FUNCTIONS: Mapping[type[Layer], Callable[..., Tensor]] = {
    layers.Input: network_input,
    layers.Rescale: rescale,
    layers.MaxPool: max_pool,
    layers.AveragePool: average_pool,
    layers.Multiply: lambda _, x, gate: x * gate,
    layers.BroadcastAdd: lambda _, x, other: x + other,
    layers.Bilinear: bilinear,
    layers.Attention: attention,
    layers.Concat: lambda _, *parts: torch.cat(parts, dim=1),
    layers.Slice: slice_channels,
    layers.Shuffle: shuffle,
    layers.DepthToSpace: depth_to_space,
    layers.Upsample: upsample,
    layers.PixelMove: move_pixels,
    layers.ToMap: lambda _, x: x,
    layers.Elementwise: elementwise,
    layers.Reshape: lambda layer, x: x.reshape(len(x), *layer.target),
    layers.Transpose: lambda layer, x: x.permute(0, *(axis + 1 for axis in layer.axes)),
    layers.Cut: cut,
    layers.Join: lambda layer, *parts: torch.cat(parts, dim=layer.axis + 1),
    layers.Reduce: reduce,
    layers.Softmax: lambda layer, x: x.softmax(layer.axis + 1),
    layers.MatMul: lambda _, left, right: left @ right,
}
"""GraphModule adds Conv and Constant, which need more than their operands, and applies gains."""
