"""Timing a convolution on several tiles."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from cugemm.errors import DeviceError
from cugemm.kernels.cuda import choice
from cugemm.kernels.cuda.conv_launches import FusedConv
from cugemm.kernels.cuda.launch import Launch
from cugemm.kernels.cuda.tiles import Shape, Tile
from cugemm.plan import (
    FLOAT32,
    UINT8,
    Activation,
    Buffer,
    Conv,
    Epilogue,
    View,
    largest_value,
    padded,
)
from cugemm.runtime.cuda.backend import CudaBackend
from cugemm.runtime.cuda.driver import Graph, Stream
from cugemm.runtime.cuda.network import Call, DeviceNetwork, captured, times_ms

LAUNCHES_PER_TIME = 8  # one launch is too short for a pair of events
_CLEAR_GAIN = 0.98  # a smaller one may be noise


@dataclass(frozen=True)
class Result:
    """The times of all layers of one shape."""

    names: tuple[str, ...]
    shape: Shape
    macs: int
    times_ms: dict[Tile, float]  # the cost model's choice comes first

    @property
    def default(self) -> Tile:
        return next(iter(self.times_ms))

    @property
    def winner(self) -> Tile:
        fastest = min(self.times_ms, key=self.times_ms.__getitem__)
        is_clear = self.times_ms[fastest] < _CLEAR_GAIN * self.times_ms[self.default]
        return fastest if is_clear else self.default


def gemm(m: int, n: int, k: int, *, is_float: bool) -> FusedConv:
    """[m, k] times random [n, k] transposed, as a 1x1 convolution. n and k are rounded up."""
    n, k = padded(n), padded(k)
    source, target = (Buffer(1, m, side, FLOAT32 if is_float else UINT8).view() for side in (k, n))
    weights = np.random.default_rng(0).integers(-127, 128, (n, 1, 1, k), np.int8)
    zeros, ones = np.zeros(n, np.int32), np.ones(n, FLOAT32)
    inverse_step = ones / np.float32(200 * k**0.5)  # spreads the sums over the bytes
    rule = Epilogue(zeros, ones, 0 * ones, Activation.NONE, None, inverse_step, zeros + 128)
    filters = weights.astype(FLOAT32) / 128 if is_float else weights
    step = Conv(f"{m}x{n}x{k}", source, target, filters, (1, 1), (1, 1), (0, 0), 0, rule)
    return FusedConv(step)


def random_map(view: View, batch: int) -> np.ndarray:
    """Values for the view's whole buffer. Zeros would draw less power, and so run faster."""
    random, shape = np.random.default_rng(0), (batch, *view.buffer.view().shape)
    if view.dtype == FLOAT32:
        return random.standard_normal(shape, np.float32)
    return random.integers(0, largest_value(view.dtype), shape, view.dtype, endpoint=True)


def repeated(call: Call, stream: Stream) -> Graph:
    def queue(on: Stream) -> None:
        for _ in range(LAUNCHES_PER_TIME):
            call(on)

    return captured(queue, stream)


def median_times_ms(
    backend: CudaBackend, stream: Stream, calls: Sequence[Call], repeats: int
) -> list[float]:
    """For calls of LAUNCHES_PER_TIME launches. They take turns, so a drifting clock is fair."""
    times = np.reshape(times_ms(backend.driver, stream, [*calls] * (1 + repeats)), (-1, len(calls)))
    return (np.median(times[1:], axis=0) / LAUNCHES_PER_TIME).tolist()


class Sweep:
    """Compiles the `tiles` most promising tiles for each distinct shape. Iterate to time them."""

    def __init__(
        self,
        backend: CudaBackend,
        convolutions: Sequence[FusedConv],
        batch: int,
        tiles: int,
        repeats: int,
    ) -> None:
        self._backend, self._batch, self._repeats = backend, batch, repeats
        self._layers: dict[Shape, list[FusedConv]] = {}
        for conv in convolutions:
            self._layers.setdefault(conv.shape(backend.planner.engine, batch), []).append(conv)
        self._trials = {
            shape: {
                layout.tile: convs[0].launch(layout)
                for layout in choice.ranked(shape, backend.planner.gpu)[:tiles]
            }
            for shape, convs in self._layers.items()
        }
        with backend.driver.active():
            self._stream = backend.driver.stream()
            launches = (launch for trials in self._trials.values() for launch in trials.values())
            backend.driver.load([launch.kernel for launch in launches])

    def __len__(self) -> int:
        return len(self._trials)

    def __iter__(self) -> Iterator[Result]:
        for shape, trials in self._trials.items():
            launches = list(trials.values())
            with self._backend.driver.active():
                times = self._times_ms(launches)
            names = tuple(conv.name for conv in self._layers[shape])
            macs = self._batch * launches[0].macs
            yield Result(names, shape, macs, dict(zip(trials, times, strict=True)))

    def _times_ms(self, launches: Sequence[Launch]) -> list[float]:
        network = DeviceNetwork(self._backend.driver, self._stream, launches, self._batch)
        views = [buffer.view() for buffer in network.arena.offsets_bytes]
        maps = {network.locate(view): random_map(view, self._batch) for view in views}
        results = set()
        for call in network.calls:
            for address, values in maps.items():
                network.write(address, values)
            call(self._stream)
            results.add(tuple(network.read(view).tobytes() for view in launches[0].writes))
        # Tiles add floats in different orders, but integers must agree.
        if len(results) > 1 and launches[0].reads[0].dtype != FLOAT32:
            raise DeviceError(
                f"The tiles of {launches[0].name} give different bytes on "
                f"{self._backend.gpu.name}. Run `cugemm selftest`, and report this."
            )
        graphs = [repeated(call, self._stream) for call in network.calls]
        calls = [graph.launch for graph in graphs]
        return median_times_ms(self._backend, self._stream, calls, self._repeats)
