"""Choosing grids, and rounding weights to int8."""

from dataclasses import replace

import numpy as np

from cugemm.graph import layers
from cugemm.graph.layers import Grid

WEIGHT_PEAK = 127
_SMALLEST_SCALE = 2.0**-40


def grid_for(low: float, high: float) -> Grid:
    """A grid that just spans the range and holds zero exactly, as padding needs."""
    low, high = min(low, 0.0), max(high, 0.0)
    # A tensor that is always zero is exact on any grid.
    scale = float(np.float32(max((high - low or 1.0) / 255, _SMALLEST_SCALE)))
    return Grid(scale, round(-low / scale))


def round_weights(steps: np.ndarray) -> np.ndarray:
    """Weights [n, c, kernel_height, kernel_width], in units of their scale, to int8."""
    return np.rint(steps).clip(-WEIGHT_PEAK, WEIGHT_PEAK).astype(np.int8)


def quantize_conv(layer: layers.Conv, source: Grid, per_tensor: bool) -> layers.Conv:
    floats = layer.float_weights()  # another tool may have stored them as int8 already
    scale = np.abs(floats).max(axis=(1, 2, 3)).astype(np.float64) / WEIGHT_PEAK
    # We keep biases in float, but other runtimes round them to int32 sums, so they must fit one.
    # A filter that this coarsens is lost in its bias anyway.
    scale = np.maximum(scale, np.abs(layer.bias, dtype=np.float64) / (source.scale * 2.0**30))
    if per_tensor:
        scale[:] = scale.max()
    scale = scale.clip(_SMALLEST_SCALE, np.finfo(np.float32).max).astype(np.float32)
    weights = round_weights(floats / scale[:, None, None, None])
    return replace(layer, weights=weights, weight_scale=scale)
