"""Layers put together, and the detection heads that can end them."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from fractions import Fraction
from typing import ClassVar

from cugemm.graph.layers import maps, moves
from cugemm.graph.layers.base import (
    MAX_LIVE_ELEMENTS,
    Grid,
    Layer,
    Shape,
    ShapeError,
    checked_shape,
)


@dataclass(frozen=True)
class Level:
    """The two logit maps of one resolution of a YOLOv8 head."""

    boxes: str
    scores: str
    stride: int  # input pixels per cell


@dataclass(frozen=True)
class Head:
    """YOLOv8's and YOLO11's. Decodes its levels, in order, into [4 + classes, anchors]."""

    output: str
    levels: tuple[Level, ...]
    bins: int
    classes: int
    objectness: ClassVar[bool] = False

    @property
    def inputs(self) -> tuple[str, ...]:
        return tuple(name for level in self.levels for name in (level.boxes, level.scores))

    def shape(self, shapes: Mapping[str, Shape]) -> Shape:
        anchors = sum(math.prod(shapes[level.scores][1:]) for level in self.levels)
        return (4 + self.classes, anchors)


@dataclass(frozen=True)
class AnchorLevel:
    """One resolution of a YOLOv5 head."""

    logits: str  # [anchors * (5 + classes), height, width], one anchor after another
    stride: int
    anchors: tuple[tuple[float, float], ...]  # width and height in input pixels


@dataclass(frozen=True)
class AnchorHead:
    """YOLOv5's. Decodes into [rows, 5 + classes], ordered by level, anchor, cell row and column.

    With s the sigmoid of the logits, a row is the centre (2 * s[:2] + cell - 0.5) * stride, the
    size (2 * s[2:4]) ** 2 * anchor, the objectness s[4], and the class scores s[5:].
    """

    output: str
    levels: tuple[AnchorLevel, ...]
    classes: int
    objectness: ClassVar[bool] = True

    @property
    def inputs(self) -> tuple[str, ...]:
        return tuple(level.logits for level in self.levels)

    def shape(self, shapes: Mapping[str, Shape]) -> Shape:
        values = sum(math.prod(shapes[name]) for name in self.inputs)
        return (values // (5 + self.classes), 5 + self.classes)


@dataclass(frozen=True, eq=False)
class Network:
    """Layers in an order in which they can run, ending in either a head or raw outputs."""

    layers: tuple[Layer, ...]
    outputs: Mapping[str, str]  # the tensor behind each raw output, in that output's shape
    head: Head | AnchorHead | None
    grids: Mapping[str, Grid]  # of each rounded map; all others are float32
    # Where another tool rounds inside a head, or a file has more outputs, tensor layers compute
    # the head as the first raw output. This says only how to read that.
    rounded_head: Head | AnchorHead | None = None

    @property
    def results(self) -> tuple[str, ...]:
        """The tensors that leave the layers."""
        return self.head.inputs if self.head else tuple(self.outputs.values())

    @property
    def producers(self) -> dict[str, Layer]:
        """The layer that makes each tensor."""
        return {layer.output: layer for layer in self.layers}

    def read_counts(self) -> Counter[str]:
        """How often layers read each tensor."""
        return Counter(name for layer in self.layers for name in layer.inputs)

    def with_float_weights(self) -> "Network":
        """With any int8 weights as the real numbers that they stand for."""
        dequantized = (
            replace(layer, weights=layer.float_weights(), weight_scale=None)
            if isinstance(layer, maps.Conv) and layer.weight_scale is not None
            else layer
            for layer in self.layers
        )
        return replace(self, layers=tuple(dequantized))


def shapes_of(network: Network, inputs: Mapping[str, Shape]) -> dict[str, Shape]:
    """The shape of every tensor, given that of one sample of each of the file's inputs."""
    shapes: dict[str, Shape] = {}
    for layer in network.layers:
        sources = [shapes[name] for name in layer.inputs]
        try:
            given = [inputs[layer.name]] if isinstance(layer, maps.Input) else sources
            shapes[layer.output] = checked_shape(layer, given)
        except ShapeError as error:
            raise ShapeError(f"at {layer.name!r}, {error}") from error
    return shapes


def check_memory(network: Network, shapes: Mapping[str, Shape]) -> None:
    """Memory is only claimed when it is touched, so a run past this would be killed midway."""
    unread, live = network.read_counts(), 0
    for layer in network.layers:
        if (live := live + math.prod(shapes[layer.output])) > MAX_LIVE_ELEMENTS:
            raise ShapeError(
                f"at {layer.name!r}, its tensors together are over the limit of 8 GiB as float32"
            )
        unread.subtract(layer.inputs)
        live -= sum(math.prod(shapes[name]) for name in {*layer.inputs} if not unread[name])


def _shrinkage(layer: Layer) -> tuple[float, float]:
    down: float = 1
    across: float = 1
    match layer:
        case maps.Conv() | maps.AveragePool() | moves.MaxPool() if layer.window:
            down, across = layer.window.stride
        case moves.Crop():
            down, across = (abs(cut.step or 1) for cut in (layer.rows, layer.columns))
        case moves.Upsample() | moves.DepthToSpace():
            down, across = (1 / side for side in layer.factor)
        case maps.Bilinear() | moves.Nearest() if layer.scaling.factors:
            down, across = (1 / side for side in layer.scaling.factors)
    return down, across


def strides(layers: Sequence[Layer]) -> dict[str, tuple[Fraction, Fraction]]:
    """Input pixels per cell of each map, down and across."""
    found: dict[str, tuple[Fraction, Fraction]] = {}
    for layer in layers:
        down, across = found[layer.inputs[0]] if layer.inputs else (Fraction(1), Fraction(1))
        if (shrinkage := _shrinkage(layer)) != (1, 1):
            factors = [Fraction(factor).limit_denominator(4096) for factor in shrinkage]
            down, across = down * factors[0], across * factors[1]
        found[layer.output] = (down, across)
    return found
