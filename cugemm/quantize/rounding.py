"""Rounding a convolution's weights to int8 so that its sums change as little as possible."""

from dataclasses import replace

import numpy as np

from cugemm.graph import layers
from cugemm.graph.layers import Grid
from cugemm.kernels.arithmetic import quantize
from cugemm.quantize.grids import SMALLEST_SCALE

WEIGHT_PEAK = 127
# With fewer patches than these, a correction would fit their chance rather than the data.
_PATCHES_FOR_BIAS = 64
_PATCHES_PER_WEIGHT = 2
_DAMPING = 0.01  # the share of the mean variance that every input is assumed to have on its own


def _nearest(steps: np.ndarray) -> np.ndarray:
    return np.rint(steps).clip(-WEIGHT_PEAK, WEIGHT_PEAK)


def round_weights(steps: np.ndarray, patches: np.ndarray) -> np.ndarray:
    """Weights [n, k] in units of their scale to int8, for inputs like `patches` [count, k].

    As in GPTQ, each weight's error is made up by those not yet rounded whose inputs move with
    its own.
    """
    depth = steps.shape[1]
    if len(patches) < _PATCHES_PER_WEIGHT * depth or (patches == patches[0]).all():
        return _nearest(steps).astype(np.int8)
    centred = patches - patches.mean(axis=0, dtype=np.float64)
    covariance = centred.T @ centred
    variances = covariance.diagonal()
    order = np.argsort(-variances, kind="stable")  # the inputs that matter most go first
    damped = covariance[np.ix_(order, order)] / variances.mean() + _DAMPING * np.eye(depth)
    # With damped = U U^T for an upper triangular U, column j of U carries earlier errors to j.
    upper = np.linalg.cholesky(damped[::-1, ::-1])[::-1, ::-1]
    shares = np.ascontiguousarray((upper / upper.diagonal()).T)
    rounded, errors = np.empty(steps.shape, np.int8), np.empty(steps.shape[::-1])
    for done, column in enumerate(order):
        rounded[:, column] = _nearest(steps[:, column] + shares[done, :done] @ errors[:done])
        errors[done] = steps[:, column] - rounded[:, column]
    return rounded


def _weight_scale(
    weights: np.ndarray, bias: np.ndarray, source: Grid, per_tensor: bool
) -> np.ndarray:
    scale = np.abs(weights).max(axis=1) / WEIGHT_PEAK
    # We keep biases in float, but other runtimes round them to int32 sums, so they must fit one.
    # A filter that this coarsens is lost in its bias anyway.
    scale = np.maximum(scale, np.abs(bias, dtype=np.float64) / (source.scale * 2.0**30))
    if per_tensor:
        scale[:] = scale.max()
    return scale.clip(SMALLEST_SCALE, np.finfo(np.float32).max).astype(np.float32)


def quantize_conv(
    layer: layers.Conv, source: Grid, patches: np.ndarray, per_tensor: bool
) -> layers.Conv:
    """`patches` [count, k] are a sample of the layer's float input, which `source` rounds."""
    # Another tool may have stored the weights as int8 already.
    exact = layer.float_weights().reshape(len(layer.weights), -1).astype(np.float64)
    scale = _weight_scale(exact, layer.bias, source, per_tensor)
    stored = quantize(patches, 1 / source.scale, source.zero_point)
    seen = (stored - np.float32(source.zero_point)) * np.float32(source.scale)
    weights = round_weights(exact / scale[:, None], seen)
    bias = layer.bias
    if len(patches) >= _PATCHES_FOR_BIAS:
        # Rounding shifts the mean sum: on a coarse grid, SiLU's whole negative side becomes 0.
        before, after = (values.mean(axis=0, dtype=np.float64) for values in (patches, seen))
        bias = (bias + exact @ before - scale * (weights @ after)).astype(np.float32)
    weights = weights.reshape(layer.weights.shape)
    return replace(layer, weights=weights, weight_scale=scale, bias=bias)
