"""Small plans with made-up numbers, built to reach the edges of a kernel."""

from dataclasses import dataclass
from typing import Literal

import numpy as np

from cugemm.plan import (
    CHANNEL_ALIGNMENT,
    FLOAT32,
    THIN_CHANNELS,
    UINT8,
    Activation,
    Buffer,
    Conv,
    Decode,
    Emit,
    Epilogue,
    Ingest,
    MaxPool,
    Pair,
    Plan,
    Port,
    Rescale,
    Residual,
    Step,
    Upsample,
    View,
    padded,
)

Fill = Literal["random", "extremes", "ties"]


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


class CaseBuilder:
    """Collects steps. Every view has other channels on both sides, which must survive."""

    def __init__(self, seed: int = 0, fill: Fill = "random", batch: int = 1) -> None:
        self._random = np.random.default_rng(seed)
        self._fill = fill
        self._batch = batch
        self._steps: list[Step] = []
        self._inputs: dict[Port, np.ndarray] = {}
        self._outputs: list[Port] = []
        self._targets: list[Buffer] = []

    def finish(self, name: str) -> Case:
        """The case, with each written buffer as an output, whole."""
        for buffer in self._targets:
            shape = (buffer.channels, buffer.height, buffer.width)
            port = self._output(shape)
            channels = np.arange(buffer.channels, dtype=np.int32)
            self._steps.append(Emit(port.name, buffer.view(), port, channels))
        plan = Plan(tuple(self._inputs), tuple(self._outputs), tuple(self._steps))
        return Case(name, plan, list(self._inputs.values()))

    def source(self, size: Pair, channels: int) -> View:
        margin = 0 if channels == THIN_CHANNELS else CHANNEL_ALIGNMENT
        buffer = Buffer(*size, channels + 2 * margin)
        self._ingest(buffer.view())
        return buffer.view(margin, channels)

    def rough_source(self, size: Pair, channels: int) -> View:
        """A source quantized from halves, huge values and NaN."""
        target = Buffer(*size, THIN_CHANNELS if channels <= 4 else padded(channels)).view()
        values = self._random.integers(-200, 1100, (self._batch, channels, *size)) / 4
        values.flat[:5] = [np.nan, np.inf, -np.inf, 3e38, -3e38]
        port = Port(f"input{len(self._inputs)}", (channels, *size))
        self._inputs[port] = values.astype(np.float32)
        self._steps.append(Ingest(port.name, port, target, inverse_step=2.0, zero_point=7))
        return target

    def conv(
        self,
        shape: ConvShape,
        activation: Activation = Activation.SILU,
        *,
        source: View | None = None,
        residual: bool = False,
        wide: bool = False,
    ) -> View:
        source = source or self.source(shape.size, shape.channels)
        reach = (np.array(shape.kernel) - 1) * shape.dilation + 1
        top, left = shape.padding or (reach // 2).tolist()
        height, width = (np.add(shape.size, (2 * top, 2 * left)) - reach) // shape.stride + 1
        target = self._target((int(height), int(width)), shape.outputs, wide)
        weights = self._weights((shape.outputs, *shape.kernel, shape.channels))
        zero_point = 0 if self._fill == "extremes" else int(self._random.integers(100, 156))
        offset = -zero_point * weights.sum(axis=(1, 2, 3), dtype=np.int32)
        depth = weights[0].size
        spread = 255 * 127 * depth / 8 if self._fill == "extremes" else 3000 * np.sqrt(depth)
        epilogue = self._epilogue(target, offset, spread, activation, residual)
        geometry = (shape.stride, shape.dilation, (top, left))
        self._steps.append(Conv("conv", source, target, weights, *geometry, zero_point, epilogue))
        return target

    def rescale(self, source: View, activation: Activation, *, residual: bool) -> View:
        target = self._target(source.shape[:2], source.channels)
        offset = np.full(source.channels, -100, np.int32)
        epilogue = self._epilogue(target, offset, 60, activation, residual)
        self._steps.append(Rescale("rescale", source, target, epilogue))
        return target

    def max_pool(self, source: View, kernel: Pair, stride: Pair, padding: Pair) -> View:
        height, width = (
            (source.shape[axis] + 2 * padding[axis] - kernel[axis]) // stride[axis] + 1
            for axis in (0, 1)
        )
        target = self._target((height, width), source.channels)
        self._steps.append(MaxPool("max pool", source, target, kernel, stride, padding))
        return target

    def upsample(self, source: View, factor: Pair) -> View:
        size = (source.height * factor[0], source.width * factor[1])
        target = self._target(size, source.channels)
        self._steps.append(Upsample("upsample", source, target))
        return target

    def head(self, levels: list[View], classes: int, bins: int) -> None:
        """A detection head on `levels`, as the case's only output."""
        port = self._output((4 + classes, sum(level.pixels for level in levels)))
        first = 0
        for index, level in enumerate(levels):
            boxes, scores = (
                self.conv(
                    ConvShape(level.shape[:2], level.channels, padded(count)),
                    Activation.NONE,
                    source=level,
                    wide=True,
                )
                for count in (4 * bins, classes)
            )
            self._steps.append(Decode("decode", boxes, scores, port, first, bins, 8.0 * 2**index))
            first += level.pixels
        self._targets.clear()

    def _output(self, shape: tuple[int, ...]) -> Port:
        self._outputs.append(Port(f"output{len(self._outputs)}", shape))
        return self._outputs[-1]

    def _ingest(self, target: View) -> None:
        port = Port(f"input{len(self._inputs)}", (target.channels, target.height, target.width))
        values = self._random.integers(0, 256, (self._batch, *port.shape))
        if self._fill == "extremes":
            values = np.where(values < 16, 0, 255)
        self._inputs[port] = values.astype(np.float32)
        self._steps.append(Ingest(port.name, port, target))

    def _target(self, size: Pair, channels: int, wide: bool = False) -> View:
        margin = 0 if wide else CHANNEL_ALIGNMENT
        buffer = Buffer(*size, channels + 2 * margin, FLOAT32 if wide else UINT8)
        if margin:
            self._ingest(buffer.view(0, margin))
            self._ingest(buffer.view(margin + channels, margin))
        self._targets.append(buffer)
        return buffer.view(margin, channels)

    def _weights(self, shape: tuple[int, ...]) -> np.ndarray:
        if self._fill == "ties":
            return self._random.integers(-1, 2, shape, np.int8)
        if self._fill == "random":
            return self._random.normal(0, 40, shape).clip(-127, 127).astype(np.int8)
        weights = self._random.choice(np.array([-128, -127, 127], np.int8), shape)
        weights[0::4], weights[1::4] = 127, -128
        return weights

    def _epilogue(
        self, target: View, offset: np.ndarray, spread: float, activation: Activation, add: bool
    ) -> Epilogue:
        count, uniform = target.channels, self._random.uniform
        scale, bias = uniform(1, 4, count) / spread, uniform(-2, 2, count)
        inverse_step = uniform(8, 40, count)
        if self._fill == "ties":  # every odd sum lands halfway between two steps
            scale, bias, inverse_step = np.full(count, 0.5), np.zeros(count), np.ones(count)
        elif self._fill == "extremes":
            inverse_step[-1] = 1e12  # steps far beyond int32
        residual = None
        if add:
            residual = Residual(self.source(target.shape[:2], count), float(np.float32(0.03)), 77)
        return Epilogue(
            sum_offset=offset.astype(np.int32),
            scale=scale.astype(np.float32),
            bias=bias.astype(np.float32),
            activation=activation,
            residual=residual,
            inverse_step=inverse_step.astype(np.float32),
            zero_point=self._random.integers(0, 140, count, np.int32),
        )
