"""`cpu-fp32`: the float network on NumPy's BLAS, with no rounding of activations."""

import math
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import numpy as np
from threadpoolctl import ThreadpoolController

from cugemm.graph import layers
from cugemm.graph.model import Model
from cugemm.graph.numpy_functions import FUNCTIONS, finish
from cugemm.graph.walker import walk
from cugemm.locks import ProcessLock
from cugemm.runtime.lowering import step_name
from cugemm.runtime.program import Profile, Program, Timing


class FloatProgram(Program):
    _turn = ProcessLock()

    def __init__(
        self, model: Model, shapes: Sequence[Sequence[int]], threads: int | None = None
    ) -> None:
        self._threads, self._pools = threads, ThreadpoolController() if threads else None
        model = model.at(shapes)
        self._shapes = model.shapes(shapes)
        self._input_names = [port.name for port in model.inputs]
        self._network = model.network.with_float_weights()

    @contextmanager
    def _on_own_threads(self) -> Iterator[None]:
        """BLAS's thread count is process-wide, so calls that set it take turns."""
        if self._pools is None:
            yield
            return
        with self._turn.here(), self._pools.limit(limits=self._threads, user_api="blas"):
            yield

    def _walk(
        self, inputs: Sequence[np.ndarray], sample: int
    ) -> Iterator[tuple[layers.Layer, np.ndarray]]:
        named = {name: x[sample] for name, x in zip(self._input_names, inputs, strict=True)}
        return walk(self._network, named, FUNCTIONS)

    def _outputs(self, inputs: Sequence[np.ndarray], sample: int) -> list[np.ndarray]:
        wanted = self._network.results
        kept = {
            layer.output: x for layer, x in self._walk(inputs, sample) if layer.output in wanted
        }
        return finish(self._network, kept)

    def run(self, inputs: Sequence[np.ndarray]) -> list[np.ndarray]:
        with self._on_own_threads():
            samples = [self._outputs(inputs, sample) for sample in range(len(inputs[0]))]
        return [np.stack(output) for output in zip(*samples, strict=True)]

    def trace(self, inputs: Sequence[np.ndarray]) -> dict[str, np.ndarray]:
        with self._on_own_threads():
            return {
                layer.name if isinstance(layer, layers.Input) else layer.output: x.transpose(
                    1, 2, 0
                ).copy()
                for layer, x in self._walk(inputs, 0)
                if layer.makes_map and not isinstance(layer, layers.Concat | layers.Slice)
            }

    def _macs(self, layer: layers.Layer) -> int:
        pixels = math.prod(self._shapes[layer.output][1:])
        return pixels * layer.weights.size if isinstance(layer, layers.Conv) else 0

    def profile(self, inputs: Sequence[np.ndarray], repeats: int) -> Profile:
        with self._on_own_threads():
            stamps = [
                [time.perf_counter(), *(time.perf_counter() for _ in self._walk(inputs, 0))]
                for _ in range(repeats)
            ]
        medians_ms = np.median(np.diff(stamps), axis=0) * 1000
        return Profile(
            tuple(
                Timing(step_name(layer), "numpy", time_ms, self._macs(layer))
                for layer, time_ms in zip(self._network.layers, medians_ms.tolist(), strict=True)
                if not isinstance(layer, layers.Input | layers.Slice | layers.Constant)
            )
        )
