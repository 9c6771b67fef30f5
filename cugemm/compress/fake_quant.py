"""A quantized model as a torch module that rounds where the kernels do, with learned scales."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor, nn

from cugemm.compress.module import GraphModule
from cugemm.graph import layers
from cugemm.graph.layers import Grid
from cugemm.graph.model import Model
from cugemm.quantize.rounding import WEIGHT_PEAK, round_to_nearest

_SCALE_STEP = 20.0  # times the rate: a scale's logarithm moves about as fast as a weight's
_FARTHEST = 10.0  # that a scale's logarithm can sensibly move


def fake_quantize(x: Tensor, scale: Tensor, low: int, high: int) -> Tensor:
    """The gradient passes straight through the rounding, to `x` and to `scale`, as in LSQ."""
    steps = (x / scale).clamp(low, high)
    return (steps + (steps.round() - steps).detach()) * scale


class _Scale(nn.Module):
    """Learned as a factor on its first value, so that it stays positive and any size is alike."""

    first: Tensor

    def __init__(self, first: np.ndarray | float) -> None:
        super().__init__()
        self.register_buffer("first", torch.tensor(np.array(first, np.float32)), persistent=False)
        self.logarithm = nn.Parameter(torch.zeros_like(self.first))

    def forward(self) -> Tensor:
        return self.first * self.logarithm.exp()


class FakeQuantized(GraphModule):
    """Starts out computing what `quantized` does. Zero points, bits and float layers stay."""

    def __init__(self, quantized: Model, groups: Sequence[Sequence[str]]) -> None:
        """`groups` are the tensors that must go on sharing a grid."""
        network = quantized.network
        super().__init__(
            replace(quantized, network=replace(network.with_float_weights(), grids={}))
        )
        self._grids = network.grids
        self._grid_scales: dict[str, _Scale] = {}
        leaders = {name: group[0] for group in groups for name in group}
        shared: dict[tuple[str, Grid], _Scale] = {}
        for name, grid in network.grids.items():
            key = (leaders.get(name, name), grid)
            self._grid_scales[name] = shared.setdefault(key, _Scale(grid.scale))
        self._weight_scales = {
            layer.output: _Scale(scale[:1] if (scale == scale[0]).all() else scale)
            for layer in network.layers
            if isinstance(layer, layers.Conv) and (scale := layer.weight_scale) is not None
        }
        self.scales = nn.ModuleList([*shared.values(), *self._weight_scales.values()])
        self._already_rounded = {
            layer.output
            for layer in network.layers
            if isinstance(layer, layers.Move)
            and len({self._grid_scales.get(name) for name in (layer.output, *layer.inputs)}) == 1
        }

    def weights(self, layer: layers.Conv, values: Tensor) -> Tensor:
        if (scale := self._weight_scales.get(layer.output)) is None:
            return values
        return fake_quantize(values, scale().view(-1, 1, 1, 1), -WEIGHT_PEAK, WEIGHT_PEAK)

    def output(self, name: str, x: Tensor) -> Tensor:
        if (grid := self._grids.get(name)) is None or name in self._already_rounded:
            return x
        scale = self._grid_scales[name]()
        return fake_quantize(x, scale, -grid.zero_point, grid.top - grid.zero_point)

    @property
    def has_diverged(self) -> bool:
        """Whether there is no longer any integer model to be made of it."""
        are_near = all(bool((x.abs() < _FARTHEST).all()) for x in self.scales.parameters())
        return not (are_near and all(x.isfinite().all() for x in self.parameters()))

    def step_sizes(self) -> dict[str, Tensor | float]:
        scales = {f"scales.{index}.logarithm": _SCALE_STEP for index in range(len(self.scales))}
        return super().step_sizes() | scales

    @torch.no_grad()
    def to_model(self) -> Model:
        """The integer model with the present weights and scales."""
        model = super().to_model()
        grids = {
            name: replace(grid, scale=float(self._grid_scales[name]()))
            for name, grid in self._grids.items()
        }
        weight_scales = {
            layer.output: np.resize(scale().numpy(force=True), len(layer.weights))
            for layer in self.filters
            if (scale := self._weight_scales.get(layer.output))
        }
        network = round_to_nearest(replace(model.network, grids=grids), weight_scales)
        return replace(model, network=network)
