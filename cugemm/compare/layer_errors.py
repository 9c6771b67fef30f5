"""Each layer's quantization error: what it adds itself, and what has built up by then."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np

from cugemm.graph import layers
from cugemm.graph.layers import Grid, Layer, Network
from cugemm.graph.model import Model
from cugemm.graph.numpy_functions import FUNCTIONS, activate, finish, rounded
from cugemm.graph.walker import function_for, walk
from cugemm.plan import Activation
from cugemm.runtime.lowering import step_name

HISTOGRAM_BINS = 64
HISTOGRAM_MARGIN = 0.25  # of the grid's range, on either side
_MOST_HISTOGRAM_VALUES = 2**14  # of one sample
_ADDED_SUFFIX = re.compile(r"_(Deq|Q)uantizeLinear_(In|Out)put$")  # by ONNX Runtime's quantizer
_CARRYING_GAINS = (layers.AveragePool, layers.Multiply, layers.MaxPool, layers.PixelMove)


@dataclass(eq=False)
class LayerError:
    """Sums over the samples. Errors are RMS, as shares of the float layer's RMS."""

    name: str
    tensor: str
    kind: str
    grid: Grid | None
    precision: str  # int8, int16 or float: how its result is stored
    values: int = 0
    clipped_values: int = 0
    signal: float = 0.0
    squares: dict[str, float] = field(default_factory=dict)
    histogram: np.ndarray = field(default_factory=lambda: np.zeros(HISTOGRAM_BINS, np.int64))

    def _relative(self, key: str) -> float | None:
        if key not in self.squares:
            return None
        if not self.signal:
            return float(self.squares[key] > 0)
        return (self.squares[key] / self.signal) ** 0.5

    @property
    def own(self) -> float:
        """Given the float model's input: from its weights, and rounding and clipping its result."""
        return self._relative("own") or 0.0

    @property
    def weights(self) -> float:
        """The same before its result is rounded."""
        return self._relative("weights") or 0.0

    @property
    def accumulated(self) -> float | None:
        """In the running integer model; None if that never stores the layer."""
        return self._relative("accumulated")

    @property
    def clipped(self) -> float:
        """The share of its values that lie beyond its grid."""
        return self.clipped_values / self.values

    @property
    def limits(self) -> tuple[float, float]:
        assert self.grid
        scale, zero_point = self.grid.scale, self.grid.zero_point
        return (-zero_point * scale, (self.grid.top - zero_point) * scale)

    def add_error(self, key: str, error: np.ndarray, gain: np.ndarray) -> None:
        self.squares[key] = self.squares.get(key, 0.0) + _sum_of_squares(error, gain)

    def add_values(self, values: np.ndarray) -> None:
        self.values += values.size
        if self.grid is None:
            return
        (low, high), half_step = self.limits, self.grid.scale / 2
        values = values.ravel()
        is_clipped = (values < low - half_step) | (values > high + half_step)
        self.clipped_values += int(np.count_nonzero(is_clipped))
        # Values that fit are thinned, and weighted to match. Clipped ones are too rare for that.
        stride = values.size // _MOST_HISTOGRAM_VALUES | 1
        fitting = values[::stride][~is_clipped[::stride]]
        for part, weight in ((fitting, stride), (values[is_clipped], 1)):
            places = ((part - low) / (high - low) + HISTOGRAM_MARGIN) / (1 + 2 * HISTOGRAM_MARGIN)
            bins = np.fmin(np.fmax(places * HISTOGRAM_BINS, 0), HISTOGRAM_BINS - 1)  # NaN too
            self.histogram += weight * np.bincount(bins.astype(np.intp), minlength=HISTOGRAM_BINS)


def _sum_of_squares(values: np.ndarray, gain: np.ndarray | float = 1.0) -> float:
    """Of a map over its channels' gains."""
    rows = values.reshape(len(values), -1)
    return float((np.vecdot(rows, rows) / np.square(gain, dtype=float).ravel()).sum())


def _kind(layer: Layer) -> str:
    is_depthwise = isinstance(layer, layers.Conv) and layer.is_depthwise
    return "Depthwise" if is_depthwise else type(layer).__name__


def _gains(network: Network, shapes: Mapping[str, layers.Shape]) -> dict[str, np.ndarray]:
    """[channels, 1, 1] for each map: by how much the network stores it larger than its value."""
    gains: dict[str, np.ndarray] = {}
    for layer in network.layers:
        if not layer.makes_map:
            continue
        gain = np.ones((shapes[layer.output][0], 1, 1), np.float32)
        given = [gains.get(name, np.float32(1)) for name in layer.inputs]
        if isinstance(layer, layers.Concat | layers.Slice | layers.Shuffle):
            gain = function_for(layer, FUNCTIONS)(layer, *given)
        elif isinstance(layer, _CARRYING_GAINS):
            for each in given:
                gain = gain * each
        elif isinstance(layer, layers.Arithmetic) and layer.has_residual:
            gain = gain * given[1]
        if isinstance(layer, layers.Computed) and layer.gain is not None:
            gain = gain * layer.gain[:, None, None]
        elif isinstance(layer, layers.Input) and layer.scale is not None:
            gain = gain * layer.scale[:, None, None]
        gains[layer.output] = gain
    return gains


def _twins(network: Network, float_network: Network) -> dict[str, Layer]:
    """The float layer that computes each map, by the tensor's name, or else by the layer's."""

    def role(layer: Layer) -> tuple[object, ...]:
        return (layer.name, type(layer), len(layer.inputs), getattr(layer, "activation", None))

    by_tensor = float_network.producers
    by_role = {role(layer): layer for layer in float_network.layers}
    twins = {
        layer.output: by_tensor.get(_ADDED_SUFFIX.sub("", layer.output)) or by_role.get(role(layer))
        for layer in network.layers
        if layer.makes_map
    }
    return {name: twin for name, twin in twins.items() if twin}


def _is_left_to_grid(twin: layers.Arithmetic, layer: Layer) -> bool:
    """Other tools drop a ReLU or a clip, and let the grid's limits do its work."""
    is_limit = twin.activation in (Activation.RELU, Activation.CLIP)
    return is_limit and getattr(layer, "activation", None) in (None, Activation.NONE)


class LayerErrors:
    """Collects samples one at a time."""

    def __init__(self, float_model: Model, int8_model: Model) -> None:
        self._float, self._int8 = float_model.network, int8_model.network.with_float_weights()
        sizes = [port.shape for port in int8_model.inputs]
        shapes, float_shapes = int8_model.shapes(sizes), float_model.shapes(sizes)
        self._twins = {
            name: twin
            for name, twin in _twins(self._int8, self._float).items()
            if float_shapes[twin.output] == shapes[name]
        }
        gains, float_gains = _gains(self._int8, shapes), _gains(self._float, float_shapes)
        # An input's own normalization is no gain, and the layers after it know nothing of it.
        self._gains = {
            name: gains[name] / float_gains.get(twin.output, np.float32(1))
            for name, twin in self._twins.items()
        }
        self.rows = [
            self._row(layer)
            for layer in self._int8.layers
            if layer.output in self._twins and not isinstance(layer, layers.Move)
        ]

    def _row(self, layer: Layer) -> LayerError:
        grid = self._int8.grids.get(layer.output)
        precision = f"int{grid.bits}" if grid else "float"
        return LayerError(step_name(layer), layer.output, _kind(layer), grid, precision)

    def add(
        self, sample: Mapping[str, np.ndarray], trace: Mapping[str, np.ndarray]
    ) -> list[np.ndarray]:
        """Takes the integer model's trace of the sample, and returns the float model's outputs."""
        with np.errstate(all="ignore"):
            exact = {layer.output: x for layer, x in walk(self._float, sample, FUNCTIONS)}
            rows = {row.tensor: row for row in self.rows}

            def measured(layer: Layer, *operands: np.ndarray) -> np.ndarray:
                """Passes the float model's values on, so that no layer sees another's error."""
                result = function_for(layer, FUNCTIONS)(layer, *operands)
                if (row := rows.get(layer.output)) is None:
                    # A part of a float layer: its rounding counts towards the whole's error.
                    grid = self._int8.grids.get(layer.output)
                    is_part = not isinstance(layer, layers.Move)
                    return rounded(result, grid) if grid and is_part else result
                twin, gain = self._twins[layer.output], self._gains[layer.output]
                value = exact[twin.output]
                if isinstance(twin, layers.Arithmetic) and _is_left_to_grid(twin, layer):
                    result = activate(twin, result)
                is_input = isinstance(layer, layers.Input)
                wanted = result if is_input else value * gain
                row.signal += _sum_of_squares(value)
                row.add_values(result)
                row.add_error("weights", result - wanted, gain)
                stored = rounded(result, row.grid) if row.grid else result
                row.add_error("own", stored - wanted, gain)
                traced = trace.get(layer.name if is_input else layer.output)
                if traced is not None and traced.size == wanted.size:
                    row.add_error("accumulated", _real(traced, row.grid) - wanted, gain)
                return wanted

            for _ in walk(self._int8, sample, {Layer: measured}):
                pass
            return finish(self._float, exact)


def _real(stored: np.ndarray, grid: Grid | None) -> np.ndarray:
    """A traced [height, width, channels] as the real values [channels, height, width]."""
    values = stored.transpose(2, 0, 1).astype(np.float32, order="C")
    if grid is None or stored.dtype.kind == "f":
        return values
    return (values - np.float32(grid.zero_point)) * np.float32(grid.scale)
