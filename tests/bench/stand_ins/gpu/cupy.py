"""As much of CuPy as the TensorRT runner uses, on the host."""

import time
from types import SimpleNamespace

import numpy as np

MEMORY = {}
STREAMS = {}


class ndarray:
    def __init__(self, shape, dtype):
        self.dtype, self.data = np.dtype(dtype), SimpleNamespace(ptr=len(MEMORY))
        MEMORY[self.data.ptr] = self._values = np.zeros(shape, dtype)

    def set(self, values):
        assert (values.shape, values.dtype) == (self._values.shape, self.dtype)
        self._values[...] = values

    def get(self):
        return self._values.copy()


class Stream:
    def __init__(self):
        self.ptr, self._captured = len(STREAMS), None
        STREAMS[self.ptr] = self

    def enqueue(self, work):
        work() if self._captured is None else self._captured.append(work)

    def synchronize(self):
        assert self._captured is None

    def begin_capture(self):
        self._captured = []

    def end_capture(self):
        (work,), self._captured = self._captured, None
        return SimpleNamespace(launch=work)


class Event:
    def record(self):
        self.time_ms = 1000 * time.perf_counter()

    def synchronize(self):
        pass


zeros = ndarray
cuda = SimpleNamespace(
    Stream=Stream, Event=Event, get_elapsed_time=lambda start, end: end.time_ms - start.time_ms
)
