"""The walker's function table for NumPy: one sample at a time, in float32."""

from collections.abc import Callable, Mapping

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from cugemm.graph import layers
from cugemm.graph.fallback import fallback
from cugemm.graph.layers import Grid, Window
from cugemm.plan import Activation, divide_up

# A convolution works through bands of rows, so that its patches and sums stay in the cache.
# On Zen 5, half or twice these sizes changes YOLOv8n's time by under 2%.
_BAND_ELEMENTS = 2**18
_BAND_PIXELS = 1600


def sigmoid(x: np.ndarray) -> np.ndarray:
    with np.errstate(over="ignore"):
        return 1 / (1 + np.exp(-x))


def softmax(x: np.ndarray, axis: int) -> np.ndarray:
    weights = np.exp(x - x.max(axis, keepdims=True))
    return weights / weights.sum(axis, keepdims=True)


def erf(x: np.ndarray) -> np.ndarray:
    """Formula 7.1.26 of Abramowitz and Stegun, which errs by at most 1.5e-7."""
    t = 1 / (1 + 0.3275911 * np.abs(x, dtype=np.float64))
    tail = np.polyval([1.061405429, -1.453152027, 1.421413741, -0.284496736, 0.254829592, 0], t)
    return (np.sign(x) * (1 - tail * np.exp(-np.square(x, dtype=np.float64)))).astype(x.dtype)


def rounded(x: np.ndarray, grid: Grid) -> np.ndarray:
    """What a QuantizeLinear and a DequantizeLinear make of `x`."""
    scale = np.float32(grid.scale)
    return np.rint(x / scale).clip(-grid.zero_point, grid.top - grid.zero_point) * scale


def _activate_in_place(layer: layers.Arithmetic, x: np.ndarray) -> np.ndarray:
    match layer.activation:
        case Activation.RELU:
            np.maximum(x, 0, out=x)
        case Activation.SILU:
            divisor = np.negative(x)
            with np.errstate(over="ignore"):
                np.exp(divisor, out=divisor)
            divisor += 1
            x /= divisor
        case Activation.HARD_SWISH:
            gate = x * np.float32(1 / 6)
            gate += 0.5
            x *= gate.clip(0, 1, out=gate)
        case Activation.CLIP:
            x.clip(*layer.limits, out=x)
        case Activation.LEAKY:
            assert layer.slope is not None
            negative = np.minimum(x, 0) * layer.slope[:, None, None]
            np.add(np.maximum(x, 0, out=x), negative, out=x)
        case Activation.SIGMOID:
            x[...] = sigmoid(x)
    return x


def activate(layer: layers.Arithmetic, x: np.ndarray) -> np.ndarray:
    return _activate_in_place(layer, x.copy())


def _gained(layer: layers.Computed, x: np.ndarray) -> np.ndarray:
    return x if layer.gain is None else x * layer.gain[:, None, None]


def _epilogue(layer: layers.Arithmetic, x: np.ndarray, residual: np.ndarray | None) -> np.ndarray:
    """All that follows the linear part `x`, which is overwritten."""
    x += layer.bias[:, None, None]
    if residual is not None and layer.residual_first:
        x += residual
    _activate_in_place(layer, x)
    if residual is not None and not layer.residual_first:
        x += residual
    return _gained(layer, x)


def _padded(x: np.ndarray, window: Window, fill: float) -> np.ndarray:
    """Exactly the pixels that the windows cover."""
    size, (top, left) = window.fit(x.shape[1:])
    height, width = ((size[i] - 1) * window.stride[i] + window.reach(i) for i in (0, 1))
    inner = x[:, : max(0, height - top), : max(0, width - left)]
    if inner.shape[1:] == (height, width):
        return inner
    padded = np.full((len(x), height, width), fill, np.float32)
    padded[:, top : top + inner.shape[1], left : left + inner.shape[2]] = inner
    return padded


def patches(x: np.ndarray, window: Window) -> np.ndarray:
    """A view [channels, kernel_height, kernel_width, height, width] of what each window covers."""
    reaches = (window.reach(0), window.reach(1))
    covered = sliding_window_view(_padded(x, window, 0), reaches, axis=(1, 2))
    steps = (slice(None, None, step) for step in (1, *window.stride, *window.dilation))
    return covered[tuple(steps)].transpose(0, 3, 4, 1, 2)


def _products(weights: np.ndarray, groups: int, covered: np.ndarray) -> np.ndarray:
    filters = weights.reshape(groups, len(weights) // groups, -1)
    sums = filters @ covered.reshape(groups, filters.shape[2], -1)
    return sums.reshape(len(weights), *covered.shape[3:])


def conv(layer: layers.Conv, x: np.ndarray, residual: np.ndarray | None = None) -> np.ndarray:
    weights, covered = layer.float_weights(), patches(x, layer.window)
    height, width = covered.shape[3:]
    widest = max(len(weights), weights[0].size * layer.groups)
    rows = divide_up(max(_BAND_PIXELS, _BAND_ELEMENTS // widest), width)
    if rows >= height:
        return _epilogue(layer, _products(weights, layer.groups, covered), residual)
    result = np.empty((len(weights), height, width), np.float32)
    for top in range(0, height, rows):
        band = np.s_[..., top : top + rows, :]
        sums = _products(weights, layer.groups, covered[band])
        result[band] = _epilogue(layer, sums, None if residual is None else residual[band])
    return result


def rescale(layer: layers.Rescale, x: np.ndarray, residual: np.ndarray | None = None) -> np.ndarray:
    return _epilogue(layer, x * layer.scale[:, None, None], residual)


def max_pool(layer: layers.MaxPool, x: np.ndarray) -> np.ndarray:
    window = layer.window
    x = _padded(x, window, -np.inf)
    for axis in (0, 1):  # down, then across: the largest of the largest
        span = x.shape[1] - window.kernel[axis] + 1
        taps = [x[:, tap : tap + span : window.stride[axis]] for tap in range(window.kernel[axis])]
        x = np.max(taps, axis=0).swapaxes(1, 2)
    return x


def average_pool(layer: layers.AveragePool, x: np.ndarray) -> np.ndarray:
    if layer.window is None:
        return _gained(layer, x.mean(axis=(1, 2), keepdims=True))
    divisors = np.outer(*layer.divisors(x.shape[1:])).astype(np.float32)
    return _gained(layer, patches(x, layer.window).sum(axis=(1, 2)) / divisors)


def bilinear(layer: layers.Bilinear, x: np.ndarray) -> np.ndarray:
    (upper, lower, down), (left, right, across) = (layer.taps(x.shape[1:], i) for i in (0, 1))
    x = x[:, :, left] * (1 - across) + x[:, :, right] * across
    return x[:, upper] * (1 - down[:, None]) + x[:, lower] * down[:, None]


def attention(layer: layers.Attention, x: np.ndarray) -> np.ndarray:
    heads = x.reshape(layer.heads, len(x) // layer.heads, -1)
    queries, keys, values = np.split(heads, [layer.key_channels, 2 * layer.key_channels], axis=1)
    shares = softmax(queries.mT @ keys * np.float32(layer.scale), axis=2)
    return (values @ shares.mT).reshape(-1, *x.shape[1:])


def depth_to_space(layer: layers.DepthToSpace, x: np.ndarray) -> np.ndarray:
    blocks = x.reshape(*layer.factor, -1, *x.shape[1:])
    return blocks.transpose(2, 3, 0, 4, 1).reshape(layer.shape(x.shape))


def move_pixels(layer: layers.PixelMove, x: np.ndarray) -> np.ndarray:
    rows, columns = (layer.sources(x.shape[1:], axis) for axis in (0, 1))
    x = x.take(columns, axis=2).take(rows, axis=1)
    x[:, rows < 0] = x[:, :, columns < 0] = 0
    return x


def upsample(layer: layers.Upsample, x: np.ndarray) -> np.ndarray:
    return x.repeat(layer.factor[1], axis=2).repeat(layer.factor[0], axis=1)


def network_input(layer: layers.Input, x: np.ndarray) -> np.ndarray:
    shape = layer.shape(x.shape)
    if layer.order == layers.Order.CHANNELS_LAST:
        x = np.ascontiguousarray(np.moveaxis(x, -1, 0))
    if layer.scale is None or layer.bias is None:
        return x.reshape(shape)
    return x.reshape(shape) * layer.scale[:, None, None] + layer.bias[:, None, None]


ELEMENTWISE: Mapping[str, Callable[..., np.ndarray]] = {
    "Abs": np.abs,
    "Add": np.add,
    "Div": np.divide,
    "Erf": erf,
    "Exp": np.exp,
    "Floor": np.floor,
    "Log": np.log,
    "Max": np.maximum,
    "Min": np.minimum,
    "Mul": np.multiply,
    "Sigmoid": sigmoid,
    "Sqrt": np.sqrt,
    "Sub": np.subtract,
    "Tanh": np.tanh,
}


def elementwise(layer: layers.Elementwise, *operands: np.ndarray) -> np.ndarray:
    with np.errstate(all="ignore"):
        return ELEMENTWISE[layer.op](*operands)


def reduce(layer: layers.Reduce, x: np.ndarray) -> np.ndarray:
    return (x.sum if layer.op == "Sum" else x.max)(axis=layer.axis, keepdims=True)


def cell_centres(height: int, width: int) -> np.ndarray:
    """[2, cells]: x, then y."""
    return np.indices((height, width), np.float32)[::-1].reshape(2, -1) + np.float32(0.5)


def decode(boxes: np.ndarray, scores: np.ndarray, stride: int) -> np.ndarray:
    """One level's logits to [4 + classes, cells]: centre, size in input pixels, then scores."""
    bins = len(boxes) // 4
    distances = np.arange(bins, dtype=np.float32) @ softmax(boxes.reshape(4, bins, -1), axis=1)
    centres = cell_centres(*boxes.shape[1:])
    near, far = centres - distances[:2], centres + distances[2:]
    classes = sigmoid(scores.reshape(len(scores), -1))
    return np.concatenate([(near + far) / 2 * stride, (far - near) * stride, classes])


def decode_anchors(logits: np.ndarray, level: layers.AnchorLevel) -> np.ndarray:
    """One level of a YOLOv5 head to [anchors * cells, 5 + classes]."""
    count, (height, width) = len(level.anchors), logits.shape[1:]
    rows = sigmoid(logits).reshape(count, -1, height * width).mT.copy()
    rows[..., :2] = (rows[..., :2] * 2 + (cell_centres(height, width).T - 1)) * level.stride
    rows[..., 2:4] = np.square(rows[..., 2:4] * 2) * np.array(level.anchors, np.float32)[:, None]
    return rows.reshape(count * height * width, -1)


def finish(network: layers.Network, values: Mapping[str, np.ndarray]) -> list[np.ndarray]:
    """The outputs for one sample, given the values of the network's `results`."""
    head = network.head
    if isinstance(head, layers.Head):
        levels = [decode(values[at.boxes], values[at.scores], at.stride) for at in head.levels]
        return [np.concatenate(levels, axis=1)]
    if isinstance(head, layers.AnchorHead):
        return [np.concatenate([decode_anchors(values[at.logits], at) for at in head.levels])]
    return [values[name] for name in network.results]


FUNCTIONS: Mapping[type[layers.Layer], Callable[..., np.ndarray]] = {
    layers.Input: network_input,
    layers.Conv: conv,
    layers.Rescale: rescale,
    layers.AveragePool: average_pool,
    layers.Multiply: lambda layer, x, gate: _gained(layer, x * gate),
    layers.BroadcastAdd: lambda layer, x, other: _gained(layer, x + other),
    layers.Bilinear: bilinear,
    layers.Attention: attention,
    layers.MaxPool: max_pool,
    layers.Concat: lambda layer, *parts: np.concatenate(parts),
    layers.Slice: lambda layer, x: x[layer.start : layer.stop],
    layers.Shuffle: lambda layer, x: x[layer.channels],
    layers.DepthToSpace: depth_to_space,
    layers.PixelMove: move_pixels,
    layers.Upsample: upsample,
    layers.ToMap: lambda layer, x: x,
    layers.Constant: lambda layer: layer.value,
    layers.Elementwise: elementwise,
    layers.Round: lambda layer, x: rounded(x, layer.grid),
    layers.Reshape: lambda layer, x: x.reshape(layer.target),
    layers.Transpose: lambda layer, x: x.transpose(layer.axes),
    layers.Cut: lambda layer, x: x[layer.index],
    layers.Join: lambda layer, *parts: np.concatenate(parts, layer.axis),
    layers.Reduce: reduce,
    layers.Softmax: lambda layer, x: softmax(x, layer.axis),
    layers.MatMul: lambda layer, left, right: left @ right,
    layers.Fallback: fallback,
}
