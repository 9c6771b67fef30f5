"""Small plans with made-up numbers, built to reach the edges of a kernel."""

from dataclasses import dataclass
from typing import Literal

import numpy as np

from cugemm import plan
from cugemm.plan import (
    CHANNEL_ALIGNMENT,
    FLOAT32,
    THIN_CHANNELS,
    UINT8,
    UINT16,
    Activation,
    Buffer,
    Pair,
    Plan,
    Port,
    Step,
    View,
    padded,
)

Fill = Literal["random", "extremes", "ties"]
FILLS: tuple[Fill, ...] = ("random", "extremes", "ties")
DTYPES: tuple[np.dtype, ...] = (UINT8, UINT16, FLOAT32)
# How much larger than a uint8's the values of each type are.
_GAINS = {UINT8: 1, UINT16: 257, FLOAT32: 1}


@dataclass(frozen=True, eq=False)
class Case:
    name: str
    plan: Plan
    inputs: list[np.ndarray]


@dataclass(frozen=True)
class ConvShape:
    size: Pair  # of the source
    channels: int
    outputs: int
    kernel: Pair = (1, 1)
    stride: Pair = (1, 1)
    dilation: Pair = (1, 1)
    padding: Pair | None = None  # on both sides; by default half the kernel's reach

    def fit(self) -> tuple[Pair, Pair]:
        """The target's size, and the top and left padding."""
        reach = (np.array(self.kernel) - 1) * self.dilation + 1
        top, left = self.padding or (reach // 2).tolist()
        height, width = (np.add(self.size, (2 * top, 2 * left)) - reach) // self.stride + 1
        return (int(height), int(width)), (top, left)


@dataclass(frozen=True)
class Ending:
    """Which epilogue a step gets."""

    activation: Activation = Activation.NONE
    target: np.dtype = UINT8
    residual: np.dtype | None = None
    before_activation: bool = False


class CaseBuilder:
    """Collects steps. Every view has other channels on both sides, which must survive."""

    def __init__(self, seed: int = 0, fill: Fill = "random", batch: int = 1) -> None:
        self.random = np.random.default_rng(seed)
        self.batch = batch
        self.steps: list[Step] = []
        self._fill = fill
        self._inputs: dict[Port, np.ndarray] = {}
        self._outputs: list[Port] = []
        self._targets: list[Buffer] = []

    def finish(self, name: str) -> Case:
        """The case, with each written buffer as an output, whole."""
        for buffer in self._targets:
            port = self.output((buffer.channels, buffer.height, buffer.width))
            channels = np.arange(buffer.channels, dtype=np.int32)
            self.steps.append(plan.Emit(port.name, buffer.view(), port, channels))
        whole = Plan(tuple(self._inputs), tuple(self._outputs), tuple(self.steps))
        return Case(name, whole, list(self._inputs.values()))

    def input(self, values: np.ndarray) -> Port:
        """A port for `values` [batch, ...]."""
        port = Port(f"input{len(self._inputs)}", values.shape[1:])
        self._inputs[port] = values.astype(np.float32)
        return port

    def output(self, shape: tuple[int, ...]) -> Port:
        self._outputs.append(Port(f"output{len(self._outputs)}", shape))
        return self._outputs[-1]

    def source(
        self, size: Pair, channels: int, dtype: np.dtype = UINT8, *, whole_numbers: bool = False
    ) -> View:
        """A view that a new input fills."""
        margin = 0 if channels == THIN_CHANNELS else CHANNEL_ALIGNMENT
        buffer = Buffer(*size, channels + 2 * margin, dtype)
        self._ingest(buffer.view(), whole_numbers)
        return buffer.view(margin, channels)

    def rough_source(self, size: Pair, channels: int) -> View:
        """A source quantized from halves, huge values and NaN."""
        target = Buffer(*size, THIN_CHANNELS if channels <= 4 else padded(channels)).view()
        values = self.random.integers(-200, 1100, (self.batch, channels, *size)) / 4
        values.flat[:5] = [np.nan, np.inf, -np.inf, 3e38, -3e38]
        port = self.input(values)
        self.steps.append(plan.Ingest(port.name, port, target, inverse_step=2.0, zero_point=7))
        return target

    def target(
        self, size: Pair, channels: int, dtype: np.dtype = UINT8, bare: bool = False
    ) -> View:
        """Unless it is `bare`, it has filled channels on both sides."""
        margin = 0 if bare else CHANNEL_ALIGNMENT
        buffer = Buffer(*size, channels + 2 * margin, dtype)
        if margin:
            self._ingest(buffer.view(0, margin))
            self._ingest(buffer.view(margin + channels, margin))
        self._targets.append(buffer)
        return buffer.view(margin, channels)

    def conv(
        self,
        shape: ConvShape,
        activation: Activation = Activation.SILU,
        *,
        source: View | None = None,
        residual: bool = False,
        wide: bool = False,
    ) -> View:
        """`dense` on uint8. With `wide` the target is float32, which shows every sum."""
        source = source or self.source(shape.size, shape.channels)
        ending = Ending(activation, FLOAT32 if wide else UINT8, UINT8 if residual else None)
        return self.dense(shape, source, ending, bare=wide)

    def dense(self, shape: ConvShape, source: View, ending: Ending, bare: bool = False) -> View:
        """A float32 source must hold whole numbers, so that its sums are exact in any order."""
        size, padding = shape.fit()
        target = self.target(size, shape.outputs, ending.target, bare)
        weights = self._weights((shape.outputs, *shape.kernel, shape.channels))
        zero_point = self._zero_point(source)
        offset = -(zero_point & 255) * weights.sum(axis=(1, 2, 3), dtype=np.int32)
        spread = self._spread(source, weights[0].size)
        if source.dtype == FLOAT32:
            weights, spread = (weights >> 3).astype(np.float32), spread / 8
        epilogue = self._epilogue(target, offset, spread, ending)
        geometry = (shape.stride, shape.dilation, padding, zero_point)
        self.steps.append(plan.Conv("conv", source, target, weights, *geometry, epilogue))
        return target

    def depthwise(self, shape: ConvShape, source: View, ending: Ending) -> View:
        size, padding = shape.fit()
        target = self.target(size, source.channels, ending.target)
        weights = self._weights((source.channels, *shape.kernel)).transpose(1, 2, 0).copy()
        zero_point = self._zero_point(source)
        offset = -zero_point * weights.sum(axis=(0, 1), dtype=np.int32)
        if source.dtype == FLOAT32:
            weights = weights * np.float32(0.9)
        spread = self._spread(source, weights[..., 0].size)
        epilogue = self._epilogue(target, offset, spread, ending)
        geometry = (shape.stride, shape.dilation, padding, zero_point)
        self.steps.append(plan.Depthwise("depthwise", source, target, weights, *geometry, epilogue))
        return target

    def average_pool(self, shape: ConvShape, source: View, ending: Ending) -> View:
        size, padding = shape.fit()
        target = self.target(size, source.channels, ending.target)
        count, zero_point = shape.kernel[0] * shape.kernel[1], self._zero_point(source)
        factors = (self.random.uniform(1, 2, size) / count).astype(np.float32)
        spread = 60 * _GAINS[source.dtype]
        epilogue = self._epilogue(target, -zero_point * count, spread, ending)
        geometry = (shape.kernel, shape.stride, padding, zero_point, factors)
        self.steps.append(plan.AveragePool("average", source, target, *geometry, epilogue))
        return target

    def rescale(self, source: View, ending: Ending) -> View:
        target, epilogue = self._ending(source, source.shape[:2], ending)
        self.steps.append(plan.Rescale("rescale", source, target, epilogue))
        return target

    def multiply(self, source: View, other: View, ending: Ending) -> View:
        target, epilogue = self._ending(source, source.shape[:2], ending)
        scale = float(np.float32(0.013 / _GAINS[other.dtype]))
        factor = plan.Dequantized(other, scale, self._zero_point(other))
        self.steps.append(plan.Multiply("multiply", source, target, factor, epilogue))
        return target

    def resize(self, source: View, size: Pair, ending: Ending) -> View:
        target, epilogue = self._ending(source, size, ending)
        taps = []
        for before, after in zip(source.shape[:2], size, strict=True):
            places = np.clip((np.arange(after) + 0.5) * before / after - 0.5, 0, before - 1)
            indices = np.stack([np.floor(places), np.ceil(places)], axis=1).astype(np.int32)
            taps.append(plan.Taps(indices, (places % 1).astype(np.float32)))
        self.steps.append(plan.Resize("resize", source, target, taps[0], taps[1], epilogue))
        return target

    def max_pool(self, source: View, kernel: Pair, stride: Pair, padding: Pair) -> View:
        size, _ = ConvShape(source.shape[:2], 0, 0, kernel, stride, padding=padding).fit()
        target = self.target(size, source.channels, source.dtype)
        self.steps.append(plan.MaxPool("max pool", source, target, kernel, stride, padding))
        return target

    def upsample(self, source: View, factor: Pair) -> View:
        size = (source.height * factor[0], source.width * factor[1])
        target = self.target(size, source.channels, source.dtype)
        self.steps.append(plan.Upsample("upsample", source, target))
        return target

    def head(self, levels: list[View], classes: int, bins: int) -> None:
        """A YOLOv8 head on `levels`, as the case's only output."""
        port = self.output((4 + classes, sum(level.pixels for level in levels)))
        first = 0
        for index, level in enumerate(levels):
            boxes, scores = self._logits(level, 4 * bins), self._logits(level, classes)
            stride = 8.0 * 2**index
            self.steps.append(plan.Decode("decode", boxes, scores, port, first, bins, stride))
            first += level.pixels
        self._targets.clear()

    def anchor_head(self, levels: list[View], classes: int, count: int = 3) -> None:
        """A YOLOv5 head with `count` anchor sizes, as the case's only output."""
        port = self.output((count * sum(level.pixels for level in levels), 5 + classes))
        first = 0
        for index, level in enumerate(levels):
            logits = self._logits(level, count * (5 + classes))
            sizes = self.random.uniform(5, 300, (count, 2)).astype(np.float32)
            stride = 8.0 * 2**index
            self.steps.append(plan.DecodeAnchors("decode", logits, port, first, sizes, stride))
            first += count * level.pixels
        self._targets.clear()

    def _logits(self, level: View, count: int) -> View:
        shape = ConvShape(level.shape[:2], level.channels, padded(count))
        return self.conv(shape, Activation.NONE, source=level, wide=True)

    def _ingest(self, target: View, whole_numbers: bool = False) -> None:
        shape, gain = (self.batch, target.channels, *target.shape[:2]), _GAINS[target.dtype]
        values: np.ndarray = self.random.integers(0, 255 * gain + 1, shape)
        if self._fill == "extremes":
            values = np.where(values < 16 * gain, 0, 255 * gain)
        if target.dtype == FLOAT32:
            values = (values - 128) * (1 if whole_numbers else 0.917)
        port = self.input(values)
        self.steps.append(plan.Ingest(port.name, port, target))

    def _zero_point(self, source: View) -> int:
        if self._fill == "extremes" or source.dtype == FLOAT32:
            return 0
        return int(self.random.integers(100 * _GAINS[source.dtype], 156 * _GAINS[source.dtype]))

    def _spread(self, source: View, depth: int) -> float:
        """About how large sums of `depth` products are."""
        spread = 255 * 127 * depth / 8 if self._fill == "extremes" else 3000 * np.sqrt(depth)
        return spread * _GAINS[source.dtype]

    def _weights(self, shape: tuple[int, ...]) -> np.ndarray:
        if self._fill == "ties":
            return self.random.integers(-1, 2, shape, np.int8)
        if self._fill == "random":
            return self.random.normal(0, 40, shape).clip(-127, 127).astype(np.int8)
        weights = self.random.choice(np.array([-128, -127, 127], np.int8), shape)
        weights[0::4], weights[1::4] = 127, -128
        return weights

    def _ending(self, source: View, size: Pair, ending: Ending) -> tuple[View, plan.Epilogue]:
        """For a step whose sums are as large as its source's values."""
        target = self.target(size, source.channels, ending.target)
        spread = 60 * _GAINS[source.dtype]
        return target, self._epilogue(target, -self._zero_point(source), spread, ending)

    def _epilogue(
        self, target: View, offset: np.ndarray | int, spread: float, ending: Ending
    ) -> plan.Epilogue:
        count, uniform, gain = target.channels, self.random.uniform, _GAINS[target.dtype]
        scale, bias = uniform(1, 4, count) / spread, uniform(-2, 2, count)
        inverse_step = uniform(8, 40, count) * gain
        if self._fill == "ties":  # every odd sum lands halfway between two steps
            scale, bias, inverse_step = np.full(count, 0.5), np.zeros(count), np.ones(count)
        elif self._fill == "extremes":
            inverse_step[-1] = 1e12  # steps far beyond int32
        residual = None
        if ending.residual is not None:
            added = self.source(target.shape[:2], count, ending.residual)
            step = float(np.float32(0.03 / _GAINS[added.dtype]))
            zero_point = {UINT8: 77, UINT16: 19_999, FLOAT32: 0}[added.dtype]
            residual = plan.Residual(added, step, zero_point, ending.before_activation)
        is_leaky = ending.activation == Activation.LEAKY
        return plan.Epilogue(
            sum_offset=np.full(count, offset, np.int32),
            scale=scale.astype(np.float32),
            bias=bias.astype(np.float32),
            activation=ending.activation,
            residual=residual,
            inverse_step=inverse_step.astype(np.float32),
            zero_point=self.random.integers(0, 140 * gain, count, np.int32),
            limits=(-0.75, 1.5),
            slope=uniform(-0.5, 1.5, count).astype(np.float32) if is_leaky else None,
        )
