"""Applying gains to a float network, so that its results stay the same.

A channel is multiplied by a gain just before it is rounded, and its readers divide by that gain in
their own constants. This works through any activation, and costs the kernels nothing.
"""

from dataclasses import replace

import numpy as np

from cugemm.graph import layers
from cugemm.graph.layers import Layer, Network

Gains = dict[str, np.ndarray]
"""For some tensors, the factor by which each channel becomes larger."""


def _float32(values: np.ndarray) -> np.ndarray:
    return values.astype(np.float32)


def input_with(layer: layers.Input, gain: np.ndarray, shift: np.ndarray | float) -> layers.Input:
    scale, bias = (
        (1 if layer.scale is None else layer.scale),
        (0 if layer.bias is None else layer.bias),
    )
    return replace(layer, scale=_float32(scale * gain), bias=_float32((bias + shift) * gain))


def by_weight(layer: layers.Conv, values: np.ndarray) -> np.ndarray:
    """One value for each input channel, in a shape that broadcasts with the weights."""
    grouped = values.reshape(layer.groups, -1).repeat(len(layer.weights) // layer.groups, axis=0)
    return grouped[:, :, None, None]


def _with_gains(layer: Layer, gains: Gains) -> Layer:
    if gains.keys().isdisjoint((layer.output, *layer.inputs)):
        return layer
    if isinstance(layer, layers.Input):
        return input_with(layer, gains[layer.output], 0.0)
    if not isinstance(layer, layers.Computed):
        return layer
    source, one = gains.get(layer.inputs[0]), np.ones(1)
    carried = one if source is None else source  # the gain of the result before its own
    if isinstance(layer, layers.Arithmetic):
        carried = gains.get(layer.inputs[1], one) if layer.has_residual else one
        layer = replace(layer, bias=_float32(layer.bias * carried))
    if isinstance(layer, layers.Conv):
        factors = carried[:, None, None, None] / (1 if source is None else by_weight(layer, source))
        layer = replace(layer, weights=_float32(layer.weights * factors))
    elif isinstance(layer, layers.Rescale):
        factors = carried / (1 if source is None else source)
        layer = replace(layer, scale=_float32(layer.scale * factors))
    own = gains.get(layer.output, one) / carried * (1 if layer.gain is None else layer.gain)
    return replace(layer, gain=None if (own == 1).all() else _float32(own))


def with_gains(network: Network, gains: Gains) -> Network:
    """These multiply any gains that it has already."""
    return replace(network, layers=tuple(_with_gains(layer, gains) for layer in network.layers))
