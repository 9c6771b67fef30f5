"""A plan in the making: its steps so far, and what every kind of layer needs to add to them."""

from collections.abc import Mapping
from dataclasses import replace
from itertools import pairwise

import numpy as np
from numpy.typing import ArrayLike

from cugemm import plan
from cugemm.graph import layers
from cugemm.graph.layers import Grid, Network, Shape
from cugemm.plan import FLOAT32, Activation, Buffer, Epilogue, Residual, View
from cugemm.plan.epilogue import SMALLEST_SCALE
from cugemm.runtime.lowering.layout import Layout

UNROUNDED = Grid(1.0, 0)
SILU_ERROR = 0.002


def step_name(layer: layers.Layer) -> str:
    """PyTorch's "/model.2/m.0/cv1/conv/Conv" reads better as "model.2.m.0.cv1"."""
    parts = layer.name.removesuffix("/Conv").removesuffix("/conv").strip("/").split("/")
    # The child of a Sequential repeats its parent's name, as in "cv2.0/cv2.0.1".
    kept = [part for part, child in pairwise([*parts, ""]) if not child.startswith(f"{part}.")]
    return ".".join(kept) or layer.name


def inverse_step(grid: Grid) -> float:
    return float(np.float32(1) / np.float32(grid.scale))


def plain_epilogue(width: int, sum_offset: ArrayLike, scale: float, target: Grid) -> Epilogue:
    """One that only changes the grid."""
    return Epilogue(
        sum_offset=np.full(width, sum_offset).astype(np.int32),
        scale=np.full(width, scale, np.float32),
        bias=np.zeros(width, np.float32),
        activation=Activation.NONE,
        residual=None,
        inverse_step=np.full(width, inverse_step(target), np.float32),
        zero_point=np.full(width, target.zero_point, np.int32),
    )


def float_like(view: View) -> View:
    return Buffer(*view.shape, FLOAT32).view()


class Draft:
    def __init__(self, network: Network, shapes: Mapping[str, Shape]) -> None:
        self.network, self.shapes = network, shapes
        self.layout = Layout(network, shapes)
        self.steps: list[plan.Step] = []
        self.stored: dict[str, plan.Traced] = {}
        self._floats: dict[str, View] = {}

    def grid(self, name: str) -> Grid:
        return self.network.grids.get(name, UNROUNDED)

    def record(self, name: str) -> None:
        """For traces: the steps so far have completed this tensor."""
        view, channels = self.layout.view(name), self.layout.channels(name)
        self.stored[name] = plan.Traced(name, view, channels)

    def convert(self, name: str, source: View, grid: Grid, target: View, target_grid: Grid) -> None:
        epilogue = plain_epilogue(source.channels, -grid.zero_point, grid.scale, target_grid)
        self.steps.append(plan.Rescale(name, source, target, epilogue))

    def as_float(self, name: str, reader: str) -> View:
        """A map's real values, with its channels in the same places."""
        view = self.layout.view(name)
        if view.dtype != FLOAT32 and name not in self._floats:
            self._floats[name] = float_like(view)
            self.convert(f"{reader} input", view, self.grid(name), self._floats[name], UNROUNDED)
        return self._floats.get(name, view)

    def spread(self, values: ArrayLike, name: str) -> np.ndarray:
        """float32: a value for each channel of a tensor, as its view holds them."""
        spread = np.zeros(self.layout.view(name).channels, np.float32)
        spread[self.layout.channels(name)] = values
        # Even times a full int32 sum, what is lost here is below 2^-29.
        spread[np.abs(spread) < SMALLEST_SCALE] = 0
        return spread

    def activation(self, layer: layers.Arithmetic) -> Activation:
        """The fast SiLU only where it errs by less than a step."""
        grid, gain = self.network.grids.get(layer.output), layer.gain
        step = grid.scale / (1 if gain is None else gain.max()) if grid else 0
        is_too_fine = layer.activation == Activation.SILU and step < SILU_ERROR
        return Activation.EXACT_SILU if is_too_fine else layer.activation

    def epilogue(self, layer: layers.Layer, sum_offset: ArrayLike, scale: ArrayLike) -> Epilogue:
        """The layer's own, for sums that `scale` turns into real values."""
        name, grid = layer.output, self.grid(layer.output)
        rule = plain_epilogue(self.layout.view(name).channels, sum_offset, 0, grid)
        rule = replace(rule, scale=self.spread(scale, name))
        if isinstance(layer, layers.Computed) and layer.gain is not None:
            rule = replace(
                rule, inverse_step=self.spread(layer.gain / np.float32(grid.scale), name)
            )
        if not isinstance(layer, layers.Arithmetic):
            return rule
        residual = None
        if layer.has_residual:
            view, added = self.layout.view(layer.inputs[1]), self.grid(layer.inputs[1])
            first = layer.residual_first and layer.activation != Activation.NONE
            residual = Residual(view, added.scale, added.zero_point, first)
        slope = layer.slope if layer.activation == Activation.LEAKY else None
        return replace(
            rule,
            bias=self.spread(layer.bias, name),
            activation=self.activation(layer),
            residual=residual,
            limits=layer.limits,
            slope=None if slope is None else self.spread(slope, name),
        )
