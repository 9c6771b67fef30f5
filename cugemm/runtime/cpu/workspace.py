"""The memory that one inference works in, and the jobs that run in it."""

import ctypes
import os
import sys
import threading
import time
from collections.abc import Sequence

import numpy as np

from cugemm.kernels.cpu.parameters import CACHE_LINE_BYTES, JOB, PICTURE, STAGE_OFFSET
from cugemm.plan import Plan, round_up
from cugemm.runtime.arena import lay_out
from cugemm.runtime.cpu.allocation import aligned_empty
from cugemm.runtime.cpu.encoded import Encoded
from cugemm.runtime.cpu.placement import Placement, Ports, allocate
from cugemm.runtime.cpu.threads import Crew, Pace

_PAGE_BYTES = 4096

if sys.platform == "win32":
    _YIELD = ctypes.windll.kernel32.SwitchToThread
else:
    _YIELD = ctypes.CDLL(None).sched_yield


def address_of(function: object) -> int:
    return ctypes.cast(function, ctypes.c_void_p).value or 0  # type: ignore[arg-type]


class Job:
    """A list of step records with the counters through which threads share them out."""

    def __init__(self, steps: np.ndarray, scratch: np.ndarray, crew: Crew) -> None:
        self.picture = np.zeros((), PICTURE)
        self._crew, self._lanes = crew, len(scratch)
        counters = aligned_empty(len(steps) * (self._lanes + 1) * CACHE_LINE_BYTES)
        counters[:] = 0
        self.record = np.zeros((), JOB)
        for name, value in {
            "steps": steps.ctypes.data,
            "step_count": len(steps),
            "counters": counters.ctypes.data,
            "lanes": self._lanes,
            "scratch": scratch.ctypes.data,
            "scratch_bytes": scratch.shape[1],
            "picture": self.picture.ctypes.data,
            "pause": address_of(_YIELD),
        }.items():
            self.record[name] = value
        self._address = self.record.ctypes.data
        self._epoch, self._pace = self.record["epoch"].item, Pace()
        self._memory = (self.record, steps, counters, scratch)

    def run(self, samples: int = 1) -> None:
        if self._lanes == 1:
            self._crew.run(self._address, 1, self._epoch(), samples, self._memory)
            return
        start_s, lanes = time.perf_counter(), self._lanes if self._pace.wants_help else 1
        self._crew.run(self._address, lanes, self._epoch(), samples, self._memory)
        self._pace.note((time.perf_counter() - start_s) / samples)


class Workspace:
    """Hold `lock` from setting the ports until a job has run."""

    def __init__(
        self, plan: Plan, steps: Sequence[Encoded], crew: Crew, *, keep_layers: bool = False
    ) -> None:
        self.lock = threading.Lock()
        self.process = os.getpid()
        self._crew, self.ports = crew, Ports(plan)
        touched = [step.touched for step in steps]
        arena = lay_out(touched, precedes=lambda i, j: i < j and not keep_layers)
        self.placement = Placement(allocate(arena, steps), self.ports)
        self.from_tensors = self.job(steps)
        self.from_picture: Job | None = None

    def job(self, steps: Sequence[Encoded]) -> Job:
        """Of steps that touch the same buffers at the same times as the first job's."""
        kernels = self._crew.load(name for step in steps for name in step.kernel_names)
        scratch = scratch_for(max(step.staging_bytes for step in steps), steps[0].lanes)
        return Job(self.placement.records(steps, kernels), scratch, self._crew)


def scratch_for(staging_bytes: int, lanes: int) -> np.ndarray:
    return aligned_empty((lanes, round_up(STAGE_OFFSET + staging_bytes + 1, _PAGE_BYTES)))
