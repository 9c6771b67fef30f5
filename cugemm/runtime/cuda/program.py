"""A plan on a GPU."""

import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import cache, cached_property, partial
from math import ceil
from typing import Any

import numpy as np

from cugemm.errors import InputError, PlanError
from cugemm.kernels.cuda.launch import Launch
from cugemm.plan import FLOAT32, Plan, Port
from cugemm.runtime.cuda import probe
from cugemm.runtime.cuda.driver import Driver, Graph, Memory
from cugemm.runtime.cuda.network import Call, DeviceNetwork, times_ms
from cugemm.runtime.cuda.pictures import PicturePath
from cugemm.runtime.cuda.planner import Planner
from cugemm.runtime.program import Detect, Pictures, Profile, Program, Timing

_LARGEST_BATCH = 32  # of one launch
_ADDRESSABLE_BYTES = 2**31  # kernels use 32-bit offsets within a map
_QUEUEING_MS = 0.02  # a generous guess at what Python needs for one launch and its event


class CudaProgram(Program):
    """Calls take turns. Batches run in powers of two, each with its own tiles and graph."""

    def __init__(self, plan: Plan, driver: Driver, planner: Planner) -> None:
        self._plan, self._driver, self._planner = plan, driver, planner
        self._lock = threading.Lock()
        self._networks: dict[int, tuple[DeviceNetwork, Graph]] = {}
        ports_bytes = [port.size_bytes for port in plan.inputs + plan.outputs]
        if max(ports_bytes) >= _ADDRESSABLE_BYTES:
            raise PlanError("An input or output exceeds 2 GiB. Use a smaller input size.")
        with driver.active():
            self._stream = driver.stream()
            buffers = self._network(1)[0].arena.offsets_bytes
        largest_bytes = max(*ports_bytes, *(buffer.size_bytes for buffer in buffers))
        self._largest_batch = min(_LARGEST_BATCH, (_ADDRESSABLE_BYTES - 1) // largest_bytes)

    @property
    def launches(self) -> int:
        """Kernel launches in the graph of one sample."""
        return len(self._networks[1][0].launches)

    @contextmanager
    def _turn(self) -> Iterator[None]:
        probe.check_process()  # before the lock, which a fork may have copied while held
        with self._lock, self._driver.active():
            try:
                yield
            except BaseException:
                # Queued copies must not outlive their host arrays, even after Ctrl-C.
                with suppress(RuntimeError):
                    self._stream.synchronize()
                raise

    def _network(self, batch: int) -> tuple[DeviceNetwork, Graph]:
        if batch not in self._networks:
            launches = self._planner.launches(self._plan, batch)
            network = DeviceNetwork(self._driver, self._stream, launches, batch)
            self._networks[batch] = (network, network.capture(network.calls))
        return self._networks[batch]

    def _parts(self, batch: int) -> Iterator[tuple[int, int]]:
        """The first sample and the size of each part of a batch."""
        first = 0
        while first < batch:
            most = min(batch - first, self._largest_batch)
            size = 2 ** (most.bit_length() - 1)  # the largest power of two within that
            yield first, size
            first += size

    def _sources(self, inputs: Sequence[Any]) -> list[np.ndarray | Memory]:
        """The inputs where a copy can read them. Keep these until the stream has finished."""
        borrow = partial(self._driver.borrow, dtype=FLOAT32, stream=self._stream)
        return [each if isinstance(each, np.ndarray) else borrow(each) for each in inputs]

    def _upload(
        self, network: DeviceNetwork, sources: Sequence[np.ndarray | Memory], first: int, size: int
    ) -> None:
        for port, source in zip(self._plan.inputs, sources, strict=True):
            if port not in network.ports:  # No output depends on it.
                continue
            address = source.ctypes.data if isinstance(source, np.ndarray) else source.ptr
            address += first * port.size_bytes
            self._driver.copy(network.locate(port), address, size * port.size_bytes, self._stream)

    def _download(
        self, network: DeviceNetwork, outputs: Sequence[np.ndarray], first: int, size: int
    ) -> None:
        for port, output in zip(self._plan.outputs, outputs, strict=True):
            address = output[first:].ctypes.data
            self._driver.copy(address, network.locate(port), size * port.size_bytes, self._stream)

    def _new_outputs(self, batch: int) -> list[np.ndarray]:
        return [np.empty((batch, *port.shape), np.float32) for port in self._plan.outputs]

    def run(self, inputs: Sequence[Any]) -> list[np.ndarray]:
        """Inputs may also be DLPack arrays on the GPU."""
        batch = inputs[0].shape[0]
        outputs = self._new_outputs(batch)
        with self._turn():
            sources = self._sources(inputs)
            for first, size in self._parts(batch):
                network, graph = self._network(size)
                self._upload(network, sources, first, size)
                graph.launch(self._stream)
                self._download(network, outputs, first, size)
            self._stream.synchronize()
        return outputs

    @cached_property
    def _pictures(self) -> PicturePath:
        # Without `self`, so that no cycle keeps the GPU's memory after the program is dropped.
        driver, stream, plan, planner = self._driver, self._stream, self._plan, self._planner
        single = self._network(1)[0]

        @cache
        def network_for(batch: int) -> DeviceNetwork:
            if batch == 1:
                return single
            # Tiles of its own would take longer to compile than most folders take to run.
            return DeviceNetwork(driver, stream, planner.launches(plan, batch, tiles_of=1), batch)

        return PicturePath(driver, stream, plan, network_for, self._largest_batch)

    def run_pictures(self, pictures: Sequence[Any], request: Pictures) -> list[np.ndarray]:
        """Pictures may also be DLPack arrays on the GPU."""
        if self._plan.picture_ingest is None:
            if not all(isinstance(picture, np.ndarray) for picture in pictures):
                raise InputError("This model's pictures are fitted on the host. Copy them there.")
            return super().run_pictures(pictures, request)
        with self._turn():
            return self._pictures.outputs(pictures, request)

    def detect(self, pictures: Sequence[Any], request: Detect) -> list[np.ndarray]:
        if not self._plan.is_detector:
            return super().detect(pictures, request)
        with self._turn():
            return self._pictures.anchors(pictures, request)

    def trace(self, inputs: Sequence[Any]) -> dict[str, np.ndarray]:
        launches = self._planner.launches(self._plan, 1, keeps_layers=True)
        with self._turn():
            network = DeviceNetwork(self._driver, self._stream, launches, 1, keeps_layers=True)
            sources, graph = self._sources(inputs), network.capture(network.calls)
            self._upload(network, sources, 0, 1)
            graph.launch(self._stream)
            return {
                layer.name: network.read(layer.view)[0][..., layer.channels]
                for layer in self._plan.layers
            }

    def replay_ms(self, inputs: Sequence[Any], repeats: int) -> list[float]:
        """The GPU's time for each of `repeats` runs of the batch, with no copies."""
        totals = np.zeros(repeats)
        with self._turn():
            sources = self._sources(inputs)
            for first, size in self._parts(inputs[0].shape[0]):
                network, graph = self._network(size)
                self._upload(network, sources, first, size)
                totals += times_ms(self._driver, self._stream, [graph.launch] * (1 + repeats))[1:]
        return totals.tolist()

    def profile(self, inputs: Sequence[Any], repeats: int) -> Profile:
        graph_ms = float(np.median(self.replay_ms(inputs, repeats)))
        outputs = self._new_outputs(1)
        with self._turn():
            (network, graph), sources = self._network(1), self._sources(inputs)
            upload: list[Call] = [lambda _: self._upload(network, sources, 0, 1)]
            download: list[Call] = [lambda _: self._download(network, outputs, 0, 1)]
            # Whole graphs keep the GPU busy while Python queues the single launches. Otherwise
            # the events would time Python.
            lead = ceil(self.launches * _QUEUEING_MS / max(graph_ms, _QUEUEING_MS))
            calls = upload + [graph.launch] * lead + network.calls + download
            samples = [times_ms(self._driver, self._stream, calls) for _ in range(repeats)]
        medians = np.median(samples, axis=0).tolist()
        streams = network.schedule.stream_count
        return Profile(
            timings=(
                Timing("upload", _copy_label(self._plan.inputs), medians[0]),
                *_timings(network.launches, medians[1 + lead : -1]),
                Timing("download", _copy_label(self._plan.outputs), medians[-1]),
            ),
            peak_gmacs=self._driver.gpu.peak_gmacs(self._planner.engine),
            facts=(
                ("device", self._driver.gpu.name),
                ("launches", f"{self.launches}, as one graph on {streams} streams"),
                ("whole graph", f"{graph_ms:.3f} ms, without copies or events between layers"),
            ),
        )


def _copy_label(ports: Sequence[Port]) -> str:
    """Says what was copied, since `detect` moves far less than `run`."""
    return f"copy of {sum(port.size_bytes for port in ports) / 1e6:.2f} MB of float32"


def _timings(launches: Sequence[Launch], times: Sequence[float]) -> Iterator[Timing]:
    """One line for each launch, or for the launches that are parts of one layer."""
    layers: list[list[tuple[Launch, float]]] = []
    for launch, time_ms in zip(launches, times, strict=True):
        if launch.part in ("", "im2col"):  # a whole layer, or the first of its parts
            layers.append([])
        layers[-1].append((launch, time_ms))
    for parts in layers:
        main = max((launch for launch, _ in parts), key=lambda launch: launch.macs)
        parts_ms = tuple((launch.part, time_ms) for launch, time_ms in parts if launch.part)
        total_ms = sum(time_ms for _, time_ms in parts)
        yield Timing(main.name, main.kernel.name, total_ms, main.macs, parts_ms)
