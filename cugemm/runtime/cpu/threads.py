"""The threads that join a caller for one inference, and sleep soon after."""

import ctypes
import math
import os
import statistics
import sys
import threading
import weakref
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path
from queue import SimpleQueue
from typing import Any

Work = Callable[[int, int, int, int], None]
Load = Callable[[Iterable[str]], dict[str, int]]

_CGROUP = Path("/sys/fs/cgroup")
_QUOTA_FILES = (("cpu.max",), ("cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"))

_ROUND_CALLS = 5
_LONGEST_SHORT_JOB_S = 0.003
# In rounds. A trial alone may take many times as long, so those stay under 1% of the calls.
_FIRST_TRIAL, _TRIAL_PERIODS = 4, {True: 256, False: 8}

if sys.platform == "linux":
    _current_core = ctypes.PyDLL(None).sched_getcpu


def usable_cores(cgroup: Path = _CGROUP) -> int:
    """The cores that this process's affinity and its container's quota allow."""
    cores = (
        len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    )
    for names in _QUOTA_FILES:
        with suppress(OSError, ValueError):  # no such file, or a quota of "max"
            quota, period = map(int, " ".join((cgroup / n).read_text() for n in names).split())
            if quota > 0:
                cores = min(cores, math.ceil(quota / period))
    return cores


def _serve(work: Work, lane: int, inbox: SimpleQueue[Any]) -> None:
    while order := inbox.get():
        work(order[0], lane, order[1], order[2])
        del order


def _dismiss(inboxes: list[SimpleQueue[Any]]) -> None:
    while inboxes:
        inboxes.pop().put(None)


class Pace:
    """Whether helpers make a short job faster, judged from its recent calls.

    They do not while their cores are slow to wake, share no cache, or are busy with other programs.
    All of that changes as a program runs.
    """

    def __init__(self) -> None:
        self.wants_help = True
        self._medians_s = {True: 0.0, False: math.inf}  # with help, and without
        self._times_s: list[float] = []
        self._rounds = 0

    def note(self, time_s: float) -> None:
        self._times_s.append(time_s)
        if len(self._times_s) < _ROUND_CALLS:
            return
        self._medians_s[self.wants_help] = statistics.median(self._times_s)
        self._times_s, self._rounds = [], self._rounds + 1
        if min(self._medians_s.values()) > _LONGEST_SHORT_JOB_S:
            self.wants_help = True
            return
        helps = self._medians_s[True] < self._medians_s[False]
        is_trial = self._rounds % _TRIAL_PERIODS[helps] == _FIRST_TRIAL
        self.wants_help = helps != is_trial


class Crew:
    """The caller is lane 0. Helpers start when first needed, and again after a fork."""

    def __init__(self, work: Work, load: Load, size: int) -> None:
        """`work` is the entry point, and `load` gives the addresses of kernels that it can call."""
        self.size, self.load = size, load
        self._work = work
        self._inboxes: list[SimpleQueue[Any]] = []
        self._helpers: list[threading.Thread] = []
        self._process = 0
        self._avoided_core: int | None = None
        weakref.finalize(self, _dismiss, self._inboxes)

    def run(self, job: int, lanes: int, epoch: int, samples: int, memory: object) -> None:
        """Returns when the job is done. A late helper may still read `memory`, so it holds on."""
        if lanes == 1:
            self._work(job, 0, epoch, samples)
            return
        try:
            if self._process != os.getpid():
                self._start()
            self._avoid_callers_core()
            for inbox in self._inboxes[: lanes - 1]:
                inbox.put((job, epoch, samples, memory))
        finally:
            # Even on Ctrl-C: a helper that has started must not outlive the caller's arrays.
            self._work(job, 0, epoch, samples)

    def close(self) -> None:
        _dismiss(self._inboxes)
        for helper in self._helpers:
            if helper is not threading.current_thread():
                helper.join()
        self._helpers, self._process = [], 0

    def _avoid_callers_core(self) -> None:
        """Linux often wakes a thread on its waker's core, and leaves it there for milliseconds."""
        if sys.platform == "linux" and (core := _current_core()) != self._avoided_core:
            self._avoided_core, allowed = core, os.sched_getaffinity(0)
            for helper in self._helpers:
                with suppress(OSError):  # some sandboxes forbid it; that only costs speed
                    os.sched_setaffinity(helper.native_id or 0, allowed - {core} or allowed)

    def _start(self) -> None:
        _dismiss(self._inboxes)
        self._inboxes[:] = [SimpleQueue() for _ in range(self.size - 1)]
        self._helpers = []
        for lane, inbox in enumerate(self._inboxes, start=1):
            arguments = (self._work, lane, inbox)
            helper = threading.Thread(target=_serve, args=arguments, name="cugemm", daemon=True)
            try:
                helper.start()
            except RuntimeError as error:
                # Ctrl-C at the wrong moment makes `start` release one of its locks twice.
                if isinstance(error.__context__, KeyboardInterrupt):
                    raise error.__context__ from None
                raise
            self._helpers.append(helper)
        self._process, self._avoided_core = os.getpid(), None
