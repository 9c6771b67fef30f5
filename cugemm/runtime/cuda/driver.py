"""All that the back end asks of a GPU. Streams, events, graphs and functions are CuPy's own."""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import Any, Protocol

import numpy as np

from cugemm.kernels.cuda.gpu import Gpu
from cugemm.kernels.cuda.source import Kernel


class Memory(Protocol):
    """Bytes that stay allocated as long as this is referenced."""

    @property
    def ptr(self) -> int: ...


class Event(Protocol):
    def synchronize(self) -> None: ...


class Graph(Protocol):
    def launch(self, stream: "Stream") -> None: ...


class Stream(Protocol):
    def record(self) -> Event: ...

    def wait_event(self, event: Any) -> None: ...

    def synchronize(self) -> None: ...

    def begin_capture(self) -> None: ...

    def end_capture(self) -> Graph: ...


class Function(Protocol):
    def __call__(
        self,
        grid: tuple[int, ...],
        block: tuple[int, ...],
        args: tuple[np.ndarray, ...],
        shared_mem: int,
        stream: Any,
    ) -> None: ...


class Driver(Protocol):
    @property
    def gpu(self) -> Gpu: ...

    def active(self) -> AbstractContextManager[None]:
        """Surrounds all other calls: selects the GPU, and turns its failures into DeviceError."""

    def allocate(self, size_bytes: int) -> Memory: ...

    def pinned(self, size_bytes: int) -> np.ndarray:
        """uint8 host memory that the GPU can copy while the host goes on."""

    def borrow(self, array: Any, dtype: np.dtype, stream: Any) -> Memory:
        """A DLPack array on the GPU as contiguous float32 or uint8, ready for work on `stream`."""

    def copy(self, to: int, source: int, size_bytes: int, stream: Any) -> None:
        """Queue a copy between any two addresses, on the host or the device."""

    def load(self, kernels: Sequence[Kernel]) -> list[Function]: ...

    def stream(self) -> Stream: ...

    def elapsed_ms(self, start: Any, end: Any) -> float:
        """The time between two events that have both happened."""
