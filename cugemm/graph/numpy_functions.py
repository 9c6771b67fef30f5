"""The walker's function table for NumPy: float32 maps of [channels, height, width]."""

from collections.abc import Callable, Mapping

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from cugemm.graph import layers
from cugemm.graph.layers import Window
from cugemm.plan import Activation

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


def _activate_in_place(x: np.ndarray, activation: Activation) -> None:
    if activation == Activation.RELU:
        np.maximum(x, 0, out=x)
    elif activation == Activation.SILU:
        divisor = np.negative(x)
        with np.errstate(over="ignore"):
            np.exp(divisor, out=divisor)
        divisor += 1
        x /= divisor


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


def conv(layer: layers.Conv, x: np.ndarray, residual: np.ndarray | None = None) -> np.ndarray:
    weights = layer.float_weights().reshape(len(layer.weights), -1)
    covered = patches(x, layer.window)
    height, width = covered.shape[3:]
    result = np.empty((len(weights), height, width), np.float32)
    rows = -(-max(_BAND_PIXELS, _BAND_ELEMENTS // max(weights.shape)) // width)
    for top in range(0, height, rows):
        band = weights @ covered[..., top : top + rows, :].reshape(weights.shape[1], -1)
        band += layer.bias[:, None]
        _activate_in_place(band, layer.activation)
        result[:, top : top + rows] = band.reshape(len(weights), -1, width)
    if residual is not None:
        result += residual
    return result


def rescale(layer: layers.Rescale, x: np.ndarray, residual: np.ndarray | None = None) -> np.ndarray:
    result = x * layer.scale[:, None, None] + layer.bias[:, None, None]
    _activate_in_place(result, layer.activation)
    return result if residual is None else result + residual


def max_pool(layer: layers.MaxPool, x: np.ndarray) -> np.ndarray:
    window = layer.window
    x = _padded(x, window, -np.inf)
    for axis in (0, 1):  # down, then across: the largest of the largest
        span = x.shape[1] - window.kernel[axis] + 1
        taps = [x[:, tap : tap + span : window.stride[axis]] for tap in range(window.kernel[axis])]
        x = np.max(taps, axis=0).swapaxes(1, 2)
    return x


def upsample(layer: layers.Upsample, x: np.ndarray) -> np.ndarray:
    return x.repeat(layer.factor[1], axis=2).repeat(layer.factor[0], axis=1)


def network_input(layer: layers.Input, x: np.ndarray) -> np.ndarray:
    return x


def concat(layer: layers.Concat, *parts: np.ndarray) -> np.ndarray:
    return np.concatenate(parts)


def slice_channels(layer: layers.Slice, x: np.ndarray) -> np.ndarray:
    return x[layer.start : layer.stop]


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


FUNCTIONS: Mapping[type[layers.Layer], Callable[..., np.ndarray]] = {
    layers.Input: network_input,
    layers.Conv: conv,
    layers.Rescale: rescale,
    layers.MaxPool: max_pool,
    layers.Upsample: upsample,
    layers.Concat: concat,
    layers.Slice: slice_channels,
}
