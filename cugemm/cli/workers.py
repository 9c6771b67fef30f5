"""Many pictures at once: threads that each read, infer and write, with results kept in order."""

import logging
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from itertools import islice
from queue import LifoQueue
from typing import TypeVar

from cugemm.graph.model import Model
from cugemm.runtime.backends import BLAS_KERNELS, is_cuda
from cugemm.runtime.cpu.threads import usable_cores
from cugemm.session import Session

Item = TypeVar("Item")
Done = TypeVar("Done")

_PICTURES_PER_SESSION = 16  # Opening one costs about as much as this many inferences.
_MOST_WORKERS = 16  # Each holds its pictures, and a session holds the weights again.
_GPU_BATCH = 16


class Workers:
    """Sessions of one model, and the threads that feed them.

    On a CPU the cores are split among sessions. One session's threads would meet after every
    layer, and all wait whenever a decoder took the core of one of them.
    """

    def __init__(
        self,
        model: Model,
        kernel: str,
        threads: int | None,
        imgsz: tuple[int, int] | None,
        pictures: int,
    ) -> None:
        """`pictures` is about how many will come, and 1 asks for the lowest latency."""
        cores, count = min(threads or usable_cores(), usable_cores()), 1
        if kernel not in BLAS_KERNELS:
            most = max(1, min(cores, _MOST_WORKERS, pictures // _PICTURES_PER_SESSION))
            count = max(range(1, most + 1), key=lambda each: (cores // each * each, each))
        threads = cores // count if count > 1 else threads
        self.session = Session(model, kernel, threads, imgsz)
        self._open_another = lambda: Session(model, self.session.kernel, threads, imgsz)
        self._sessions = [self.session]
        on_gpu = is_cuda(self.session.kernel)
        self.batch = _GPU_BATCH if on_gpu else 1
        # One more than the network can serve, to read or write meanwhile.
        self.size = min(cores, _MOST_WORKERS) + 1 if on_gpu else count + 1
        self._idle: LifoQueue[Session | None] = LifoQueue()  # None is one that is not yet open.
        for each in [*[None] * (0 if on_gpu else count - 1), self.session]:
            self._idle.put(each)
        self._threads = ThreadPoolExecutor(self.size, "cugemm-worker")
        self._said: set[str] = set()
        logging.getLogger(Session.__module__).addFilter(self._is_new)

    def close(self) -> None:
        """Work that has begun is finished, so that no file is left half written."""
        self._threads.shutdown(cancel_futures=True)
        logging.getLogger(Session.__module__).removeFilter(self._is_new)
        for session in self._sessions:
            session.close()

    @contextmanager
    def borrowed(self) -> Iterator[Session]:
        session = self._idle.get()
        try:
            if session is None:
                session = self._open_another()
                self._sessions.append(session)
            yield session
        finally:
            self._idle.put(session)

    def map(
        self,
        work: Callable[[list[Item]], list[Done]],
        items: Iterable[Item],
        batch: int,
        ahead: int,
    ) -> Iterator[Done]:
        """`work` on batches of the items, with at most `ahead` batches under way or unclaimed."""
        pending: deque[Future[list[Done]]] = deque()
        items = iter(items)
        while chunk := list(islice(items, batch)):
            pending.append(self._threads.submit(work, chunk))
            while pending and (len(pending) >= ahead or pending[0].done()):
                yield from pending.popleft().result()
        while pending:
            yield from pending.popleft().result()

    def _is_new(self, record: logging.LogRecord) -> bool:
        """Every session states the same assumptions about the model."""
        is_new = record.getMessage() not in self._said
        self._said.add(record.getMessage())
        return is_new
