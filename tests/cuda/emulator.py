"""A driver that executes the CUDA source on the host, under the real launch code.

Queued work runs as late as CUDA allows: only when the host waits for it. So a missing wait shows
as wrong bytes, and the machine reports memory that two unordered operations both touch.
"""

import shutil
import threading
import weakref
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from itertools import count

import numpy as np
import pytest

from cugemm.kernels.cuda.gpu import H100, T4
from cugemm.runtime.cuda import backend
from tests.cuda import host_build

EMULATED_T4 = replace(T4, name="host emulation of sm_75 (no GPU: times are made up)")
EMULATED_H100 = replace(H100, name="host emulation of sm_90 (no GPU: times are made up)")
ACCESS_KINDS = ("shared loads", "shared stores", "global loads", "global stores")

_machine_lock = threading.RLock()
_operation_numbers = count(1)


class EmulationError(AssertionError):
    """The code did something that CUDA forbids or leaves undefined."""


@dataclass(eq=False)
class Operation:
    name: str
    run: object
    after: frozenset  # all unfinished operations that are ordered before it
    number: int = field(default_factory=lambda: next(_operation_numbers))


class Memory:
    def __init__(self, size_bytes):
        self.data = np.full(size_bytes, 0xA5, np.uint8)
        self._touches = np.zeros((size_bytes + 3) // 4 * 2, np.uint32)
        machine = host_build.machine()
        with _machine_lock:
            self.ptr = machine.add_allocation(
                self.data.ctypes.data, self._touches.ctypes.data, size_bytes
            )
        weakref.finalize(self, machine.remove_allocation, self.ptr)


class DeviceArray:
    """Stands for a CuPy array."""

    def __init__(self, driver, values):
        self.shape, self.memory = values.shape, driver.allocate(values.nbytes)
        self.dtype, values, stream = values.dtype, np.ascontiguousarray(values), driver.stream()
        driver.copy(self.memory.ptr, values.ctypes.data, values.nbytes, stream)
        stream.synchronize()

    def __dlpack_device__(self):
        return (2, 0)


@dataclass(eq=False)
class Event:
    driver: object
    after: frozenset = frozenset()
    clock_ms: float = 0
    capture: list | None = None

    def synchronize(self):
        assert self.capture is None, "waiting for a captured event"
        self.driver.finish(self.after)


@dataclass
class Graph:
    origin: object
    commands: list  # of (stream, verb, what)

    def launch(self, stream):
        streams, events = {self.origin: stream}, {}
        for captured, verb, what in self.commands:
            actual = streams.setdefault(captured, Stream(stream.driver))
            if verb == "record":
                events[what] = actual.record()
            elif verb == "wait":
                actual.wait_event(events[what])
            else:
                actual.queue(*what)


class Stream:
    def __init__(self, driver):
        self.driver, self._after, self._clock_ms, self._capture = driver, frozenset(), 0.0, None

    def queue(self, name, run, made_up_ms):
        if self._capture is not None:
            self._capture.append((self, "queue", (name, run, made_up_ms)))
            return
        operation = Operation(name, run, self._after & self.driver.unfinished)
        self.driver.unfinished.add(operation)
        self._after = operation.after | {operation}
        self._clock_ms += made_up_ms

    def record(self):
        event = Event(self.driver, self._after, self._clock_ms, self._capture)
        if self._capture is not None:
            self._capture.append((self, "record", event))
        return event

    def wait_event(self, event):
        assert self._capture is None or self._capture is event.capture, "waiting across a capture"
        if event.capture is not None:
            self._capture = event.capture
            self._capture.append((self, "wait", event))
        self._after |= event.after
        self._clock_ms = max(self._clock_ms, event.clock_ms)

    def synchronize(self):
        assert self._capture is None, "waiting for a stream that is being captured"
        self.driver.finish(self._after)

    def begin_capture(self):
        assert self._capture is None
        self._capture = []

    def end_capture(self):
        commands = self._capture
        awaited = {what for stream, verb, what in commands if (stream, verb) == (self, "wait")}
        for stream, (_, _, last) in {command[0]: command for command in commands}.items():
            stream._capture = None
            assert stream is self or last in awaited, "a side stream was not joined"
        self._capture = None
        return Graph(self, commands)


class EmulatedDriver:
    """With `backwards`, lanes, warps, blocks and independent launches run in reverse order."""

    def __init__(self, gpu=EMULATED_T4, *, backwards=False, counts=None):
        self.gpu, self.backwards = gpu, backwards
        self.counts = counts  # a list, to which each launch adds uint64 [taken or least, kind]
        self.unfinished = set()
        self.copied_bytes = []
        self._history = []

    @contextmanager
    def active(self):
        with _machine_lock:
            yield

    def allocate(self, size_bytes):
        return Memory(size_bytes)

    def pinned(self, size_bytes):
        return np.full(size_bytes, 0xA5, np.uint8)

    def borrow(self, array, dtype, stream):
        return array.memory

    def copy(self, to, source, size_bytes, stream):
        self.copied_bytes.append(size_bytes)
        stream.queue("copy", lambda: host_build.machine().copy_bytes(to, source, size_bytes), 0.01)

    def load(self, kernels):
        return list(map(self._function, kernels, host_build.entries(kernels)))

    def stream(self):
        return Stream(self)

    def elapsed_ms(self, start, end):
        assert not (start.after | end.after) & self.unfinished, "an event has not happened"
        return end.clock_ms - start.clock_ms

    def _function(self, kernel, entry):
        def function(grid, block, args, shared_mem, stream):
            assert block == (kernel.threads,) and min(grid) > 0 and max(grid[1:]) < 2**16
            assert shared_mem <= self.gpu.block_shared_bytes
            copies = [*(each.copy() for each in args), np.array(grid, np.uint32)]

            def run():
                totals = None
                if self.counts is not None:
                    self.counts.append(np.zeros((2, len(ACCESS_KINDS)), np.uint64))
                    totals = self.counts[-1].ctypes.data
                pointers = (each.ctypes.data for each in copies)
                return host_build.machine().run_kernel(
                    entry, *pointers, block[0], shared_mem, self.backwards, totals
                )

            stream.queue(kernel.name, run, 0.1 + 1e-4 * float(np.prod(grid)))

        return function

    def finish(self, operations):
        while waiting := operations & self.unfinished:
            ready = (each for each in waiting if self.unfinished.isdisjoint(each.after))
            self._execute((max if self.backwards else min)(ready, key=lambda each: each.number))
        if not self.unfinished:
            self._history.clear()

    def _execute(self, operation):
        # An operation that had finished before this one was queued is ordered before it too.
        beside = [
            other.number
            for other, queued_by_then in self._history
            if other not in operation.after and operation.number < queued_by_then
        ]
        now = next(_operation_numbers)
        oldest = min(beside, default=now)
        ordered = np.ones(now - oldest + 1, np.uint8)
        ordered[np.array(beside, int) - oldest] = 0
        table = ordered.tobytes()
        host_build.machine().begin_operation(operation.number, oldest, table)
        self.unfinished.remove(operation)
        self._history.append((operation, now))
        if problem := operation.run():
            self.unfinished.clear()
            raise EmulationError(f"{operation.name}: {problem.decode()}")


@pytest.fixture
def emulated_gpu(monkeypatch, tmp_path):
    """Makes every `cuda-*` kernel open on the emulated driver that this gives."""
    if not shutil.which("g++"):
        pytest.skip("needs g++")
    driver = EmulatedDriver()
    monkeypatch.setattr(backend, "open_driver", lambda: driver)
    monkeypatch.setattr("cugemm.runtime.cuda.winners.cache_folder", lambda: tmp_path / "cache")
    return driver
