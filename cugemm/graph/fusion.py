"""Merging layers into those that one step computes: conv, normalization, activation, residual.

A rounded tensor is never merged away, so every QuantizeLinear in a file is honoured.
"""

from collections import Counter
from dataclasses import replace

import numpy as np

from cugemm.graph import layers
from cugemm.graph.layers import Arithmetic, Grid, Layer, Network, Rescale
from cugemm.graph.nodes import in_order
from cugemm.plan import Activation


def _followed_by(first: Arithmetic, scale: np.ndarray, bias: np.ndarray) -> Arithmetic:
    first = replace(first, bias=first.bias * scale + bias)
    if isinstance(first, Rescale):
        return replace(first, scale=first.scale * scale)
    assert isinstance(first, layers.Conv)
    if first.weight_scale is not None:
        return replace(first, weight_scale=first.weight_scale * scale)
    return replace(first, weights=first.weights * scale[:, None, None, None])


def _merged(first: Layer, second: Rescale) -> Layer | None:
    """`first` and then `second`, which does just one thing, if one step can do both."""
    others = tuple(name for name in second.inputs if name != first.output)
    if not (others or second.is_affine or second.activation):
        return replace(first, output=second.output)
    if not isinstance(first, Arithmetic) or first.has_residual:
        return None
    if others:
        return replace(first, inputs=first.inputs + others, output=second.output)
    if first.activation != Activation.NONE:
        return None
    if second.is_affine:
        first = _followed_by(first, second.scale, second.bias)
    return replace(first, activation=second.activation, output=second.output)


def _inherited_grid(layer: Layer, grids: dict[str, Grid]) -> Grid | None:
    """Layers that only move values keep them on their grid."""
    found = {grids.get(name) for name in layer.inputs}
    return found.pop() if len(found) == 1 and not isinstance(layer, Arithmetic) else None


def fuse(network: Network) -> Network:
    needed = in_order({layer.output: layer for layer in network.layers}, network.results)
    uses = Counter(name for layer in needed for name in layer.inputs) + Counter(network.results)
    grids = dict(network.grids)
    producers: dict[str, Layer] = {}
    for layer in needed:
        if isinstance(layer, Rescale):
            for name in reversed(layer.inputs):
                first = producers[name]
                if name in grids:
                    can_go = not isinstance(first, Arithmetic) and grids[name] == grids.get(
                        layer.output
                    )
                else:
                    # Pooling and the like cannot round what they move, but a Concat's copies can.
                    moves = isinstance(first, layers.MaxPool | layers.Upsample | layers.Slice)
                    can_go = not (moves and layer.output in grids)
                if can_go and uses[name] == 1:
                    with np.errstate(all="ignore"):
                        merged = _merged(first, layer)
                    if merged:
                        del producers[name]
                        layer = merged
                        break
        elif grid := _inherited_grid(layer, grids):
            grids[layer.output] = grid
        producers[layer.output] = layer
    return replace(
        network,
        layers=tuple(in_order(producers, network.results)),
        grids={name: grid for name, grid in grids.items() if name in producers},
    )
