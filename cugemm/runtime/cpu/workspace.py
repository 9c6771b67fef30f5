"""The memory that one inference works in, and the job records that point into it."""

import ctypes
import os
import sys
import threading
from collections.abc import Sequence

import numpy as np

from cugemm.kernels.cpu.parameters import (
    CACHE_LINE_BYTES,
    JOB,
    OVERREAD_PIXELS,
    PICTURE,
    PORT,
    STAGE_OFFSET,
    STEP,
    Operation,
)
from cugemm.plan import FLOAT32, Conv, Decode, Emit, Ingest, Plan, Rescale, Step, View, writes
from cugemm.runtime.arena import lay_out
from cugemm.runtime.cpu.encoded import Encoded, aligned_empty
from cugemm.runtime.cpu.threads import Crew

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
        self._epoch = self.record["epoch"].item
        self._memory = (self.record, steps, counters, scratch)

    def run(self, samples: int = 1) -> None:
        self._crew.run(self._address, self._lanes, self._epoch(), samples, self._memory)


class Workspace:
    """Hold `lock` from setting the ports until the job has run."""

    def __init__(
        self, plan: Plan, encoded: Sequence[Encoded], crew: Crew, *, keep_layers: bool = False
    ) -> None:
        self.lock = threading.Lock()
        self.process = os.getpid()
        self._ports = (*plan.inputs, *plan.outputs)
        ports = np.zeros(len(self._ports), PORT)
        ports["sample_bytes"] = [4 * np.prod(port.shape) for port in self._ports]
        self.port_addresses = ports["address"]

        touched = [(*step.reads, *writes(step)) for step in plan.steps]
        self._arena = lay_out(touched, precedes=lambda i, j: i < j and not keep_layers)
        widest = max(_stride_bytes(view) for views in touched for view in views)
        self._memory = aligned_empty(self._arena.size_bytes + OVERREAD_PIXELS * widest)

        scratch_bytes = STAGE_OFFSET + max(step.staging_bytes for step in encoded)
        scratch = aligned_empty((encoded[0].lanes, (scratch_bytes | 4095) + 1))

        records = np.zeros(len(plan.steps), STEP)
        for record, step, numbers in zip(records, plan.steps, encoded, strict=True):
            for name, value in (numbers.fields | self._addresses(step)).items():
                record[name] = value
        self.from_tensors = Job(records, scratch, crew)

        records = records.copy()
        ingests = records["operation"] == Operation.INGEST
        records["operation"][ingests] = Operation.LETTERBOX
        records["total"][ingests] = records["target_height"][ingests]
        records["grain"][ingests] = 1
        self.from_picture = Job(records, scratch, crew)

    def values(self, view: View) -> np.ndarray:
        start = self._arena.offsets_bytes[view.buffer]
        whole = self._memory[start : start + view.buffer.size_bytes].view(view.dtype)
        pixels = whole.reshape(view.buffer.view().shape)
        return pixels[..., view.channel_offset : view.channel_offset + view.channels]

    def _addresses(self, step: Step) -> dict[str, float]:
        fields: dict[str, float] = {}
        views = dict(zip(("target",), writes(step), strict=False))
        second = "residual" if isinstance(step, Conv | Rescale) else "scores"
        views.update(zip(("source", second), step.reads, strict=False))
        for role, view in views.items():
            fields[role] = self._memory.ctypes.data + self._arena.offset_bytes(view)
            fields[f"{role}_stride"] = _stride_bytes(view)
            if role != second:
                fields[f"{role}_height"], fields[f"{role}_width"] = view.height, view.width
                fields[f"{role}_channels"] = view.channels
                fields[f"{role}_is_float"] = view.dtype == FLOAT32
        if isinstance(step, Ingest | Decode | Emit):
            index = self._ports.index(step.port)
            fields["port"] = self.port_addresses.ctypes.data + index * PORT.itemsize
        return fields


def _stride_bytes(view: View) -> int:
    return view.pixel_stride * view.dtype.itemsize
