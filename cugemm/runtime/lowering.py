"""From a model to a plan: every shape, padding, multiplier and zero-point correction is settled."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import pairwise

import numpy as np
from numpy.typing import ArrayLike

from cugemm import plan
from cugemm.errors import ModelError
from cugemm.graph import layers
from cugemm.graph.layers import Grid, Shape
from cugemm.graph.model import Model
from cugemm.plan import Activation, Buffer, Epilogue, Plan, Port, Residual, View, padded
from cugemm.runtime.lowering_layout import Layout, Run

_UNROUNDED = Grid(1.0, 0)
_PER_CHANNEL = ("sum_offset", "scale", "bias", "inverse_step", "zero_point")


def step_name(layer: layers.Layer) -> str:
    """PyTorch's "/model.2/m.0/cv1/conv/Conv" reads better as "model.2.m.0.cv1"."""
    parts = layer.name.removesuffix("/Conv").removesuffix("/conv").strip("/").split("/")
    # The child of a Sequential repeats its parent's name, as in "cv2.0/cv2.0.1".
    kept = [part for part, child in pairwise([*parts, ""]) if not child.startswith(f"{part}.")]
    return ".".join(kept) or layer.name


def _inverse_step(grid: Grid) -> float:
    return float(np.float32(1) / np.float32(grid.scale))


def _spread(values: ArrayLike, channels: np.ndarray, width: int) -> np.ndarray:
    """float32 [width]: `values` at `channels`, and zero for the filler."""
    spread = np.zeros(width, np.float32)
    spread[channels] = values
    # Epilogues take nothing below 2^-60. Even times a full int32 sum, that is below 2^-29.
    spread[np.abs(spread) < 2.0**-60] = 0
    return spread


def _epilogue(
    sum_offset: np.ndarray | int,
    scale: np.ndarray,
    bias: np.ndarray,
    target: Grid,
    activation: Activation = Activation.NONE,
    residual: Residual | None = None,
) -> Epilogue:
    return Epilogue(
        sum_offset=np.full(len(scale), sum_offset).astype(np.int32),
        scale=scale,
        bias=bias,
        activation=activation,
        residual=residual,
        inverse_step=np.full(len(scale), _inverse_step(target), np.float32),
        zero_point=np.full(len(scale), target.zero_point, np.int32),
    )


def _joined(steps: Sequence[plan.Conv]) -> plan.Conv:
    """One step for convolutions that differ only in their filters and write side by side."""
    first = steps[0]
    if len(steps) == 1:
        return first
    channels = sum(step.target.channels for step in steps)
    arrays = {
        field: np.concatenate([getattr(step.epilogue, field) for step in steps])
        for field in _PER_CHANNEL
    }
    return replace(
        first,
        name=" + ".join(step.name for step in steps),
        target=first.target.buffer.view(first.target.channel_offset, channels),
        weights=np.concatenate([step.weights for step in steps]),
        epilogue=replace(first.epilogue, **arrays),  # type: ignore[arg-type]
    )


def _touches(first: View, second: View) -> bool:
    end = first.channel_offset + first.channels
    return first.buffer is second.buffer and end == second.channel_offset


class _Lowering:
    def __init__(self, model: Model, shapes: Mapping[str, Shape], float32: bool) -> None:
        self._network, self._shapes, self._float32 = model.network, shapes, float32
        self._grids = {} if float32 else model.network.grids
        self._layout = Layout(model.network, shapes, self._grids)
        self._siblings = self._find_siblings()
        self._steps: list[plan.Step] = []
        self._stored: dict[str, plan.Layer] = {}
        self._inputs: dict[str, Port] = {}
        self._input_names = [port.name for port in model.inputs]

    def _grid(self, name: str) -> Grid:
        return self._grids.get(name, _UNROUNDED)

    def _find_siblings(self) -> dict[layers.Conv, list[layers.Conv]]:
        """For each convolution, all those that share its step, in the order of their channels."""
        families: dict[object, list[layers.Conv]] = {}
        for layer in self._network.layers:
            if isinstance(layer, layers.Conv):
                key = (layer.inputs, layer.window, layer.activation, layer.output in self._grids)
                families.setdefault(layer if layer.has_residual else key, []).append(layer)
        for family in families.values():
            self._layout.place_side_by_side([layer.output for layer in family])
        siblings: dict[layers.Conv, list[layers.Conv]] = {}
        for family in families.values():
            views = {layer: self._layout.view(layer.output) for layer in family}
            for layer, view in sorted(views.items(), key=lambda item: item[1].channel_offset):
                before = [siblings[other] for other in family if _touches(views[other], view)]
                siblings[layer] = before[0] if before else []
                siblings[layer].append(layer)
        return siblings

    def _store(self, step: plan.BufferStep, *tensors: str) -> None:
        self._steps.append(step)
        for name in tensors:
            offset = self._layout.view(name).channel_offset - step.target.channel_offset
            self._stored[name] = plan.Layer(name, step, self._layout.channels(name) + offset)

    def _arithmetic(
        self, layer: layers.Arithmetic, sum_offset: np.ndarray | int, scale: np.ndarray | float
    ) -> Epilogue:
        channels = self._layout.channels(layer.output)
        width = self._layout.view(layer.output).channels
        residual = None
        if layer.has_residual:
            grid = self._grid(layer.inputs[1])
            residual = Residual(self._layout.view(layer.inputs[1]), grid.scale, grid.zero_point)
        scales = _spread(scale * np.float32(self._grid(layer.inputs[0]).scale), channels, width)
        biases = _spread(layer.bias, channels, width)
        target = self._grid(layer.output)
        return _epilogue(sum_offset, scales, biases, target, layer.activation, residual)

    def _conv(self, layer: layers.Conv, source: View, source_channels: np.ndarray) -> plan.Conv:
        target, window = self._layout.view(layer.output), layer.window
        zero_point = self._grid(layer.inputs[0]).zero_point
        filters = layer.float_weights() if self._float32 else layer.weights
        if filters.shape[:2] != (target.channels, source.channels):
            spread = np.zeros((target.channels, source.channels, *window.kernel), filters.dtype)
            spread[np.ix_(self._layout.channels(layer.output), source_channels)] = filters
            filters = spread
        if self._float32 or layer.weight_scale is None:
            epilogue = self._arithmetic(layer, 0, 1.0)
        else:
            totals = filters.reshape(len(filters), -1).sum(axis=1, dtype=np.int32)
            epilogue = self._arithmetic(layer, -zero_point * totals, layer.weight_scale)
        weights = np.empty((target.channels, *window.kernel, source.channels), filters.dtype)
        for row, column in np.ndindex(window.kernel):  # faster than one transposing copy
            weights[:, row, column] = filters[:, :, row, column]
        _, padding = window.fit(source.shape[:2])
        geometry = (window.stride, window.dilation, padding)
        return plan.Conv(step_name(layer), source, target, weights, *geometry, zero_point, epilogue)

    def _convs(self, siblings: Sequence[layers.Conv]) -> None:
        name = siblings[0].inputs[0]
        source, channels = self._layout.view(name), self._layout.channels(name)
        step = _joined([self._conv(layer, source, channels) for layer in siblings])
        self._store(step, *(layer.output for layer in siblings))

    def _ingest(self, layer: layers.Input) -> None:
        name, grid = layer.output, self._grid(layer.output)
        port = self._inputs[layer.name] = Port(layer.name, self._shapes[name])
        target, count = self._layout.view(name), port.shape[0]
        dense = np.arange(count, dtype=np.int32)
        has_gaps = not np.array_equal(self._layout.channels(name), dense)
        if has_gaps:
            target = Buffer(target.height, target.width, padded(count), target.dtype).view()
        step = plan.Ingest(layer.name, port, target, _inverse_step(grid), grid.zero_point)
        self._steps.append(step)
        self._stored[name] = plan.Layer(layer.name, step, dense)
        if has_gaps:  # it is split at odd widths; an identity convolution moves the pieces apart
            identity = layers.Conv(
                f"{layer.name}/spread",
                (name,),
                name,
                bias=np.zeros(count, np.float32),
                activation=Activation.NONE,
                window=layers.Window((1, 1)),
                weights=np.eye(count, dtype=np.int8)[:, :, None, None],
                weight_scale=np.ones(count, np.float32),
            )
            self._steps.append(self._conv(identity, target, dense))

    def _copy(self, concat: layers.Concat, source: Run, target: Run) -> None:
        views = (self._layout.view_of_run(source), self._layout.view_of_run(target))
        grid, width = self._grid(source.tensor), views[0].channels
        scale, bias = np.full(width, grid.scale, np.float32), np.zeros(width, np.float32)
        epilogue = _epilogue(-grid.zero_point, scale, bias, self._grid(concat.output))
        part = f"[{target.start}:{target.stop}]"
        step = plan.Rescale(step_name(concat) + part, *views, epilogue)
        channels = self._layout.channels(concat.output)[target.start : target.stop]
        self._steps.append(step)
        name = concat.output + part
        self._stored[name] = plan.Layer(name, step, channels - channels[0])

    def _add(self, layer: layers.Layer) -> None:
        name = step_name(layer)
        views = [self._layout.view(tensor) for tensor in (*layer.inputs[:1], layer.output)]
        match layer:
            case layers.Input():
                self._ingest(layer)
            case layers.Conv() if layer.output not in self._stored:
                self._convs(self._siblings[layer])
            case layers.Rescale():
                sum_offset = -self._grid(layer.inputs[0]).zero_point
                epilogue = self._arithmetic(layer, sum_offset, layer.scale)
                self._store(plan.Rescale(name, views[0], views[1], epilogue), layer.output)
            case layers.MaxPool(window=window):
                geometry = (window.kernel, window.stride, window.fit(views[0].shape[:2])[1])
                self._store(plan.MaxPool(name, views[0], views[1], *geometry), layer.output)
            case layers.Upsample():
                self._store(plan.Upsample(name, views[0], views[1]), layer.output)
            case layers.Concat():
                for source, target in self._layout.copies[layer.output]:
                    self._copy(layer, source, target)

    def _endings(self) -> list[tuple[set[str], plan.PortStep]]:
        """The steps that write the outputs, each with the tensors that it waits for."""
        endings: list[tuple[set[str], plan.PortStep]] = []
        for output, name in self._network.outputs.items():
            port, grid = Port(output, self._shapes[name]), self._grid(name)
            view, channels = self._layout.view(name), self._layout.channels(name)
            step = plan.Emit(output, view, port, channels, grid.scale, grid.zero_point)
            endings.append(({name}, step))
        if head := self._network.head:
            port, first_anchor = Port(head.output, head.shape(self._shapes)), 0
            for level in head.levels:
                boxes, scores = self._layout.view(level.boxes), self._layout.view(level.scores)
                name = f"decode stride {level.stride}"
                stride = float(level.stride)
                decode = plan.Decode(name, boxes, scores, port, first_anchor, head.bins, stride)
                endings.append(({level.boxes, level.scores}, decode))
                first_anchor += boxes.pixels
        return endings

    def plan(self) -> Plan:
        endings = self._endings()
        for layer in self._network.layers:
            self._add(layer)
            # Outputs are written at once, while their sources are in the cache.
            for awaited, step in endings:
                if layer.output in awaited:
                    awaited.remove(layer.output)
                    if not awaited:
                        self._steps.append(step)
        return Plan(
            inputs=tuple(self._inputs[name] for name in self._input_names),
            outputs=tuple(dict.fromkeys(step.port for _, step in endings)),
            steps=tuple(self._steps),
            layers=tuple(self._stored.values()),
        )


def lower(model: Model, shapes: Sequence[Sequence[int]], *, float32: bool = False) -> Plan:
    """The plan for one per-sample shape for each input.

    With `float32`, weights are dequantized and nothing is rounded.
    """
    if not (float32 or model.is_quantized):
        raise ModelError("INT8 kernels need a quantized model. Run `cugemm quantize` on it first.")
    # A multiplier that overflows is refused by its step's own check.
    with np.errstate(over="ignore"):
        return _Lowering(model, model.shapes(shapes), float32).plan()
