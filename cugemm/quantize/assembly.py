"""The integer network for any choice of precisions."""

from collections.abc import Mapping, Set
from dataclasses import replace

import numpy as np
from threadpoolctl import threadpool_limits

from cugemm.graph import layers
from cugemm.graph.layers import Grid, Layer, Network
from cugemm.quantize.analysis import Analysis
from cugemm.quantize.config import Precision
from cugemm.quantize.gains import Gains, with_gains
from cugemm.quantize.groups import Group
from cugemm.quantize.options import Options
from cugemm.quantize.rounding import (
    weight_scale,
    with_best_scale,
    with_corrected_bias,
    with_int8_weights,
)

_Form = tuple[str, tuple[bool, ...]]
"""A convolution's output, and whether each of its inputs has the gains for 16 bits."""


class Assembly:
    """Rounds each convolution once for all the choices that it is part of."""

    def __init__(
        self,
        analysis: Analysis,
        patches: Mapping[str, np.ndarray],
        asked: Mapping[str, Precision],
        options: Options,
    ) -> None:
        """`asked` has the precision that the user set for some layers, by their outputs."""
        self._analysis, self._patches, self._options = analysis, patches, options
        self._float_layers = {name for name, each in asked.items() if each == Precision.FLOAT}
        self._wide = Precision.FLOAT if options.symmetric else Precision.INT16
        self._weights: dict[tuple[_Form, bytes], layers.Conv] = {}
        self._convs: dict[tuple[_Form, Grid], layers.Conv] = {}
        self.pinned: dict[Group, Precision] = {}
        for group in (each.group for each in analysis.ranges):
            wishes = [
                asked[layer.output]
                for layer in analysis.network.layers
                if layer.output in asked and not set(_sources(layer)).isdisjoint(group.tensors)
            ]
            if wishes and all(layer.output in self._float_layers for layer in group.readers):
                self.pinned[group] = Precision.FLOAT
            elif wishes := [each for each in wishes if each != Precision.FLOAT]:
                self.pinned[group] = self._wide if Precision.INT16 in wishes else Precision.INT8

    def precision(self, group: Group, promoted: Set[Group]) -> Precision:
        return self.pinned.get(group, self._wide if group in promoted else Precision.INT8)

    def _gains(self, promoted: Set[Group]) -> Gains:
        gains = self._analysis.wide_gains
        groups = (each.group for each in self._analysis.ranges)
        wide = (x for x in groups if self.precision(x, promoted) == Precision.INT16)
        return {name: gains[name] for group in wide for name in group.tensors if name in gains}

    def unrounded(self, promoted: Set[Group]) -> Network:
        """With its grids, and with float weights."""
        grids: dict[str, Grid] = {}
        for each in self._analysis.ranges:
            if (bits := self.precision(each.group, promoted)) != Precision.FLOAT:
                grid = each.grid(int(bits), self._options.symmetric)
                grids.update(dict.fromkeys(each.group.tensors, grid))
        return replace(with_gains(self._analysis.network, self._gains(promoted)), grids=grids)

    def network(self, promoted: Set[Group]) -> Network:
        network, gains = self.unrounded(promoted), self._gains(promoted)
        # BLAS's sums depend on its number of threads, and the file must not.
        with threadpool_limits(1, "blas"):
            rounded = tuple(self._rounded(x, network.grids, gains) for x in network.layers)
        return replace(network, layers=rounded)

    def _rounded(self, layer: Layer, grids: Mapping[str, Grid], gains: Gains) -> Layer:
        if not isinstance(layer, layers.Conv) or layer.output in self._float_layers:
            return layer
        if (source := grids.get(layer.inputs[0])) is None:
            return layer
        form = (layer.output, tuple(name in gains for name in layer.inputs))
        if (form, source) not in self._convs:
            patches = self._patches.get(layer.output, np.empty((0, 1, 1), np.float32))
            if layer.inputs[0] in gains:
                patches = patches * gains[layer.inputs[0]].astype(np.float32)[:, None]
            scale = weight_scale(layer, source, self._options.per_tensor)
            if (key := (form, scale.tobytes())) not in self._weights:
                rounding = with_int8_weights if self._options.per_tensor else with_best_scale
                self._weights[key] = rounding(layer, scale, patches)
            corrected = with_corrected_bias(self._weights[key], layer, source, patches)
            self._convs[form, source] = corrected
        return replace(self._convs[form, source], gain=layer.gain)


def _sources(layer: Layer) -> tuple[str, ...]:
    """What a layer's precision is that of. A convolution's residual is some other layer's input."""
    return layer.inputs[:1] if isinstance(layer, layers.Conv) else layer.inputs
