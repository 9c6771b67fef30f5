"""Rounding a convolution's weights to int8 so that its sums change as little as possible."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from cugemm.graph import layers, numpy_functions
from cugemm.graph.layers import Grid, Network
from cugemm.plan import divide_up
from cugemm.quantize.grids import SMALLEST_SCALE

WEIGHT_PEAK = 127
# With fewer patches than these, a correction would fit their chance rather than the data.
_PATCHES_FOR_BIAS = 64
_PATCHES_PER_WEIGHT = 3
_LONGEST_BLOCK = 320  # longer ones cost more time than they gain
_SHORT_FILTER = 64
_STRETCHES = np.linspace(1, 1.05, 16, dtype=np.float32)
_DAMPING = 0.003  # the share of the mean variance that every input is assumed to have on its own


def _nearest(steps: np.ndarray) -> np.ndarray:
    return np.rint(steps).clip(-WEIGHT_PEAK, WEIGHT_PEAK)


def _covariance(inputs: np.ndarray) -> np.ndarray:
    """[blocks, k, k] of inputs [blocks, k, count], damped, and scaled to a mean variance of 1."""
    centred = np.subtract(inputs, inputs.mean(axis=2, keepdims=True), order="C")
    centred /= np.abs(centred).max(axis=(1, 2), keepdims=True).clip(1e-30)
    covariance, depth = (centred @ centred.mT).astype(float), inputs.shape[1]
    covariance /= (covariance.trace(axis1=1, axis2=2) / depth).clip(1e-30)[:, None, None]
    return covariance + _DAMPING * np.eye(depth)


def _compensated(steps: np.ndarray, patches: np.ndarray) -> np.ndarray:
    """Rounds [blocks, k, n] for the inputs [blocks, k, count], each block by itself."""
    covariance = _covariance(patches)
    variances = covariance.diagonal(axis1=1, axis2=2)
    order = np.argsort(-variances, axis=1, kind="stable")  # the inputs that matter most go first
    blocks, depth = np.arange(len(steps))[:, None], steps.shape[1]
    damped = covariance[blocks[..., None], order[:, :, None], order[:, None, :]]
    # With damped = U U^T for an upper triangular U, column j of U carries earlier errors to j.
    upper = np.linalg.cholesky(damped[:, ::-1, ::-1])[:, ::-1, ::-1]
    shares = (upper / upper.diagonal(axis1=1, axis2=2)[:, None]).mT.astype(np.float32, order="C")
    ordered = steps[blocks, order]
    errors, rounded = np.empty_like(ordered), np.empty_like(ordered)
    for done in range(depth):
        owed = (shares[:, done, None, :done] @ errors[:, :done])[:, 0]
        errors[:, done] = ordered[:, done] - _nearest(ordered[:, done] + owed)
    rounded[blocks, order] = np.rint(ordered - errors)
    return rounded


def round_weights(steps: np.ndarray, patches: np.ndarray) -> np.ndarray:
    """Weights [groups, n, k] in units of their scale to int8, for inputs [count, groups, k].

    As in GPTQ, each weight's error is made up by those not yet rounded whose inputs move with
    its own. A filter is cut into blocks short enough for the patches to describe.
    """
    groups, filters, depth = steps.shape
    longest = min(_LONGEST_BLOCK, len(patches) // _PATCHES_PER_WEIGHT)
    if min(longest, depth) < 2:
        return _nearest(steps).astype(np.int8)
    count = divide_up(depth, longest)
    length = divide_up(depth, count)

    def in_blocks(array: np.ndarray) -> np.ndarray:
        filled = np.zeros((groups, count * length, array.shape[2]), np.float32)
        filled[:, :depth] = array
        return filled.reshape(groups * count, length, -1)

    rounded = _compensated(in_blocks(steps.mT), in_blocks(patches.transpose(1, 2, 0)))
    return rounded.reshape(groups, -1, filters)[:, :depth].mT.astype(np.int8, order="C")


def weight_scale(layer: layers.Conv, source: Grid, per_tensor: bool = False) -> np.ndarray:
    """float32 [n]: the finest step that holds each filter."""
    scale = np.abs(layer.float_weights()).max(axis=(1, 2, 3)).astype(float) / WEIGHT_PEAK
    # We keep biases in float, but other runtimes round them to int32 sums, so they must fit one.
    # A filter that this coarsens is lost in its bias anyway.
    scale = np.maximum(scale, np.abs(layer.bias, dtype=float) / (source.scale * 2.0**30))
    if per_tensor:
        scale[:] = scale.max()
    return scale.clip(SMALLEST_SCALE, np.finfo(np.float32).max).astype(np.float32)


def with_int8_weights(layer: layers.Conv, scale: np.ndarray, patches: np.ndarray) -> layers.Conv:
    """`patches` [count, channels, taps] are a sample of the float layer's input, or none."""
    depth = layer.weights[0].size
    steps = (layer.float_weights() / scale[:, None, None, None]).reshape(layer.groups, -1, depth)
    weights = round_weights(steps, patches.reshape(len(patches), layer.groups, depth))
    return replace(layer, weights=weights.reshape(layer.weights.shape), weight_scale=scale)


def with_best_scale(layer: layers.Conv, scale: np.ndarray, patches: np.ndarray) -> layers.Conv:
    """A short filter has few weights to make up for errors, but some scales suit it by chance."""
    groups, depth = layer.groups, layer.weights[0].size
    if depth > _SHORT_FILTER or len(patches) < _PATCHES_PER_WEIGHT * depth:
        return with_int8_weights(layer, scale, patches)
    scales = scale[:, None] * _STRETCHES
    many = replace(layer, weights=layer.weights.repeat(len(_STRETCHES), axis=0))
    tried = with_int8_weights(many, scales.ravel(), patches)
    errors = (tried.float_weights() - many.weights).reshape(groups, -1, depth).astype(float)
    inputs = patches.reshape(len(patches), groups, depth).transpose(1, 2, 0)
    harm = np.vecdot(errors @ _covariance(inputs), errors).reshape(scales.shape)
    best = np.arange(len(scale)) * len(_STRETCHES) + harm.argmin(axis=1)
    return replace(layer, weights=tried.weights[best], weight_scale=scales.ravel()[best])


def with_corrected_bias(
    rounded: layers.Conv, exact: layers.Conv, source: Grid, patches: np.ndarray
) -> layers.Conv:
    """Rounding shifts the mean sum: on a coarse grid, SiLU's whole negative side becomes 0."""
    if len(patches) < _PATCHES_FOR_BIAS:
        return rounded

    def mean_sums(layer: layers.Conv, inputs: np.ndarray) -> np.ndarray:
        means = inputs.mean(axis=0, dtype=float).reshape(layer.groups, -1, 1)
        return (layer.float_weights().reshape(layer.groups, -1, means.shape[1]) @ means).ravel()

    # What clipping takes from a few peaks must not be given back to all other values.
    ends = (np.array([-0.5, source.top + 0.5]) - source.zero_point) * source.scale
    kept = patches.clip(*ends.astype(np.float32))
    stored = numpy_functions.rounded(patches, source)
    if exact.is_depthwise:
        # It keeps few patches, whose chance would become a bias. All its taps see the same map.
        stored = kept + (stored - kept).mean(axis=(0, 2), keepdims=True)
    shift = mean_sums(exact, kept) - mean_sums(rounded, stored)
    return replace(rounded, bias=(exact.bias + shift).astype(np.float32))


def round_to_nearest(network: Network, weight_scales: Mapping[str, np.ndarray]) -> Network:
    """A network of float weights and grids, as trained with fake quantization, made integer.

    `weight_scales` has an entry, by its output, for each convolution that is not to stay float.
    """

    def rounded(layer: layers.Layer) -> layers.Layer:
        if not isinstance(layer, layers.Conv) or layer.output not in weight_scales:
            return layer
        return with_int8_weights(layer, weight_scales[layer.output], np.empty(0, np.float32))

    return replace(network, layers=tuple(map(rounded, network.layers)))
