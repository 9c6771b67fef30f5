"""Many pictures at once: threads that each read, infer and write, with results kept in order."""

import logging
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from itertools import chain, islice
from queue import LifoQueue

from cugemm.graph.model import Model
from cugemm.runtime.backends import BLAS_KERNELS, is_cuda
from cugemm.runtime.cpu.threads import usable_cores
from cugemm.session import Session
from cugemm.tasks.batches import Done, Item, map_ahead

_PICTURES_PER_SESSION = 16  # Opening one costs about as much as this many inferences.
_MOST_WORKERS = 16  # Each holds its pictures, and a session holds the weights again.
_GPU_BATCH, _CPU_BATCH = 16, 4
_BATCHES_AHEAD = 4  # for each thread
_BATCHES_PER_SESSION = 16  # at least, so that all finish at about the same time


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
        # On a CPU, a short batch lets the decoder and the weights each stay in the caches a while.
        share = pictures // (_BATCHES_PER_SESSION * count)
        self.batch = _GPU_BATCH if on_gpu else max(1, min(_CPU_BATCH, share))
        # A lone session gets a second thread, to read or write meanwhile.
        self.size = min(cores, _MOST_WORKERS) + 1 if on_gpu else max(2, count)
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
        batch: int | None = None,
        ahead: int | None = None,
    ) -> Iterator[Done]:
        """`work` on batches of the items, with at most `ahead` batches under way or unclaimed.

        The default lets many wait behind a slow one, so it is for results that hold no pixels.
        """
        batch, ahead = batch or self.batch, ahead or _BATCHES_AHEAD * self.size
        items = iter(items)
        batches = iter(lambda: list(islice(items, batch)), [])
        return chain.from_iterable(map_ahead(self._threads, work, batches, ahead))

    def _is_new(self, record: logging.LogRecord) -> bool:
        """Every session states the same assumptions about the model."""
        is_new = record.getMessage() not in self._said
        self._said.add(record.getMessage())
        return is_new
