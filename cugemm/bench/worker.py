"""A runtime's own process. It imports NumPy and that runtime, and answers pickled requests."""

import os
import pickle
import re
import time
from collections.abc import Sequence
from importlib import import_module
from itertools import cycle
from pathlib import Path
from types import ModuleType

import numpy as np

from cugemm.bench.runtimes import Call, Setup, Tensors, read_tensors
from cugemm.timing import seconds_of

# Caches are cold when a turn begins, and threads have yet to spread over the cores.
_WARM_UP_SHARE = 0.25


def _runtime(name: str) -> ModuleType:
    return import_module(f"cugemm.bench.runtimes.{name}")


class Server:
    """Its methods are the requests."""

    def convert(
        self, runtime: str, converter: str, source: Path, target: Path, calibration: Sequence[Path]
    ) -> None:
        getattr(_runtime(runtime), converter)(source, target, calibration)

    def start(self, runtime: str, setup: Setup, batches: Sequence[Path]) -> str:
        """Load the model and run it once. Gives the runtime's version."""
        self._runner, self._parts = _runtime(runtime).load(setup), setup.parts
        self._calls = [self._bound([*read_tensors(path).values()]) for path in batches]
        self._calls[0]()
        self._next_calls = cycle(self._calls)
        return self._runner.version

    def _bound(self, inputs: Tensors) -> Call:
        parts = zip(*(np.split(x, self._parts) for x in inputs), strict=True)
        return self._runner.bind(list(parts))

    def turn(self, seconds: float) -> tuple[list[float], float, float]:
        """The time of each call after the warm-up; of all calls together; and their CPU time."""
        times_s: list[float] = []
        spent_s, cpu_before_s = 0.0, time.process_time()
        while not times_s or spent_s < seconds:
            time_s = seconds_of(next(self._next_calls))
            if (spent_s := spent_s + time_s) > _WARM_UP_SHARE * seconds:
                times_s.append(time_s)
        return times_s, spent_s, time.process_time() - cpu_before_s

    def peak_bytes(self) -> int | None:
        """Not from getrusage, which would count the parent's memory from before the exec."""
        status = Path("/proc/self/status")
        found = re.search(r"VmHWM:\s*(\d+) kB", status.read_text()) if status.exists() else None
        return 1024 * int(found[1]) if found else None

    def timed_outputs(self, index: int) -> Sequence[Tensors]:
        return self._calls[index]()

    def outputs(self, inputs: Tensors) -> Sequence[Tensors]:
        self._last_call = self._bound(inputs)  # which may own the outputs' memory
        return self._last_call()


def serve() -> None:
    server, requests, replies = Server(), os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # What the runtime prints must not land among the replies.
    while requests.peek(1):
        method, arguments = pickle.load(requests)
        try:
            reply = (getattr(server, method)(*arguments), "")
        except (Exception, SystemExit) as error:
            reply = (None, f"{type(error).__name__}: {error}")
        pickle.dump(reply, replies, protocol=5)  # which copies no array
        replies.flush()
        del reply, arguments


if __name__ == "__main__":
    serve()
