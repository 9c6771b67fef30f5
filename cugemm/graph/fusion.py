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


def _does_nothing(layer: Rescale) -> bool:
    return not (layer.has_residual or layer.activation or layer.is_affine) and layer.gain is None


def _scaled(first: Layer, scale: np.ndarray, bias: np.ndarray) -> Layer | None:
    """`first * scale + bias` as one layer, if that can be."""
    if isinstance(first, layers.Input):
        if first.scale is not None and first.bias is not None:
            scale, bias = first.scale * scale, first.bias * scale + bias
        return replace(first, scale=scale, bias=bias)
    if not isinstance(first, Arithmetic) or first.has_residual or first.gain is not None:
        return None
    if first.activation == Activation.CLIP and scale[0] > 0 and not (np.ptp(scale) or bias.any()):
        # As in a spelled-out hard sigmoid.
        low, high = (float(np.float32(limit) * scale[0]) for limit in first.limits)
        if max(-low, high) > max(map(abs, first.limits)):
            return None
        first = replace(first, limits=(low, high))
    elif first.activation != Activation.NONE:
        return None
    first = replace(first, bias=first.bias * scale + bias)
    if (scale == 1).all():
        return first
    if isinstance(first, Rescale):
        return replace(first, scale=first.scale * scale)
    assert isinstance(first, layers.Conv)
    if first.weight_scale is not None:
        return replace(first, weight_scale=first.weight_scale * scale)
    return replace(first, weights=first.weights * scale[:, None, None, None])


def _activated(first: Layer, second: Rescale) -> Layer | None:
    if not isinstance(first, Arithmetic) or first.activation or first.gain is not None:
        return None
    return replace(
        first,
        activation=second.activation,
        limits=second.limits,
        slope=second.slope,
        residual_first=first.has_residual,
    )


def _added(first: Layer, residual: str) -> Layer | None:
    if not isinstance(first, Arithmetic) or first.has_residual or first.gain is not None:
        return None
    return replace(first, inputs=(*first.inputs, residual))


def _merged(first: Layer, second: Rescale, is_rounded: bool) -> Layer | None:
    """`first` and then `second`, which does just one thing, if one step can do both."""
    merged: Layer | None = first
    is_gain = is_rounded and not second.bias.any() and (second.scale > 0).all()
    if second.has_residual:
        merged = _added(first, next(name for name in second.inputs if name != first.output))
    elif second.activation:
        merged = _activated(first, second)
    elif second.is_affine and is_gain and isinstance(first, layers.Computed) and first.gain is None:
        merged = replace(first, gain=second.scale)
    elif second.is_affine:
        merged = _scaled(first, second.scale, second.bias)
    return merged and replace(merged, output=second.output)


def _before(move: Layer, layer: Rescale) -> Rescale | None:
    """The same arithmetic on what `move` reads, as the last step of a transposed convolution."""
    if layer.has_residual or not isinstance(move, layers.DepthToSpace | layers.Crop):
        return None
    repeats = move.factor[0] * move.factor[1] if isinstance(move, layers.DepthToSpace) else 1
    return replace(
        layer,
        inputs=move.inputs,
        output=move.inputs[0],
        scale=np.tile(layer.scale, repeats),
        bias=np.tile(layer.bias, repeats),
        slope=None if layer.slope is None else np.tile(layer.slope, repeats),
    )


class _Pass:
    """Goes through the layers once, and merges each Rescale into what makes one of its inputs."""

    def __init__(self, network: Network) -> None:
        self._network = network
        self._needed = in_order(network.producers, network.results)
        reads = Counter(name for layer in self._needed for name in layer.inputs)
        self._uses = reads + Counter(network.results)
        self._grids = dict(network.grids)
        self._producers: dict[str, Layer] = {}

    def _absorbed(self, name: str, layer: Rescale, grid: Grid | None) -> Layer | None:
        """The maker of `name`, changed to do `layer` too, whose result is on `grid`."""
        first, own_grid = self._producers[name], self._grids.get(name)
        if self._uses[name] > 1 or not first.makes_map:
            return None
        if own_grid:
            is_again = own_grid == grid and _does_nothing(layer)
            return replace(first, output=layer.output) if is_again else None
        if earlier := _before(first, layer):
            if (merged := self._absorbed(earlier.output, earlier, grid)) is None:
                return None
            self._producers[earlier.output] = merged
            if grid:
                self._grids[earlier.output] = grid
            return replace(first, output=layer.output)
        # Pooling and the like cannot round what they move, but a Concat's copies can.
        if grid and isinstance(first, layers.Move) and not isinstance(first, layers.Concat):
            return None
        return _merged(first, layer, grid is not None)

    def _fused(self, layer: Rescale) -> Layer:
        for name in layer.inputs:
            if merged := self._absorbed(name, layer, self._grids.get(layer.output)):
                del self._producers[name]
                return merged
        return layer

    def _is_spare(self, layer: Layer) -> bool:
        """Whether its readers can read its input instead."""
        return (
            isinstance(layer, Rescale)
            and _does_nothing(layer)
            and self._grids.get(layer.output) == self._grids.get(layer.inputs[0])
            and layer.output not in self._network.results
        )

    def run(self, only_roundings: bool) -> Network:
        same: dict[str, str] = {}  # the input of each spare layer, by its output
        for layer in self._needed:
            if not same.keys().isdisjoint(layer.inputs):
                layer = replace(layer, inputs=tuple(same.get(name, name) for name in layer.inputs))
            if isinstance(layer, Rescale):
                if not only_roundings or _does_nothing(layer):
                    layer = self._fused(layer)
                # Merged factors can cancel out, as 6 and 1/6 do in a spelled-out hard-swish.
                if isinstance(layer, Rescale) and _does_nothing(layer):
                    layer = self._fused(layer)
            elif isinstance(layer, layers.Move):  # values that are only moved stay on their grid
                found = {self._grids.get(name) for name in layer.inputs}
                if len(found) == 1 and (grid := found.pop()):
                    self._grids.setdefault(layer.output, grid)
            if self._is_spare(layer):
                same[layer.output] = layer.inputs[0]
                self._uses[layer.inputs[0]] += self._uses[layer.output]
            else:
                self._producers[layer.output] = layer
        return replace(
            self._network,
            layers=tuple(in_order(self._producers, self._network.results)),
            grids={name: grid for name, grid in self._grids.items() if name in self._producers},
        )


def fuse(network: Network) -> Network:
    """Layers come as the importer makes them: a Rescale scales, activates, adds or rounds."""
    with np.errstate(all="ignore"):
        # Roundings go first, since a factor just before one is a gain.
        if network.grids:
            network = _Pass(network).run(only_roundings=True)
        return _Pass(network).run(only_roundings=False)
