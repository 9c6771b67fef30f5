"""A plan on the CPU kernels: one native call per inference."""

import ctypes
import os
import time
from collections.abc import Sequence

import numpy as np

from cugemm.kernels.cpu.isa import InstructionSet
from cugemm.plan import Conv, Ingest, Plan
from cugemm.runtime.cpu.pictures import describe_picture
from cugemm.runtime.cpu.steps import encode
from cugemm.runtime.cpu.threads import Crew
from cugemm.runtime.cpu.workspace import Workspace, address_of
from cugemm.runtime.program import Detect, Profile, Program, Timing, keep_confident

# Waking a helper takes about as long as this many multiply-adds (measured on Zen 3).
_MACS_PER_LANE = 4_000_000


class CpuProgram(Program):
    def __init__(self, plan: Plan, isa: InstructionSet, crew: Crew) -> None:
        self._plan, self._crew = plan, crew
        macs = sum(step.macs for step in plan.steps if isinstance(step, Conv))
        lanes = min(crew.size, max(1, macs // _MACS_PER_LANE))
        self._encoded = [encode(step, isa, lanes) for step in plan.steps]
        self._shared = Workspace(plan, self._encoded, crew)
        self._detects = plan.is_detector
        self._ingest = next(step for step in plan.steps if isinstance(step, Ingest))

    def run(self, inputs: Sequence[np.ndarray]) -> list[np.ndarray]:
        return self._run(self._workspace(), inputs)

    def detect(self, pictures: Sequence[np.ndarray], request: Detect) -> list[np.ndarray]:
        if not self._detects:
            return super().detect(pictures, request)
        output = np.empty(self._plan.outputs[0].shape, np.float32)
        decoded = np.empty(output.shape[1], np.bool_)
        workspace, kept = self._workspace(), []
        for picture in pictures:
            fields, _kept_alive = describe_picture(picture, self._ingest, request, decoded)
            with workspace.lock:
                workspace.port_addresses[1] = output.ctypes.data
                workspace.from_picture.picture[()] = fields
                workspace.from_picture.run()
            kept.append(keep_confident(output.compress(decoded, axis=1), request.confidence))
        return kept

    def trace(self, inputs: Sequence[np.ndarray]) -> dict[str, np.ndarray]:
        workspace = Workspace(self._plan, self._encoded, self._crew, keep_layers=True)
        self._run(workspace, inputs)
        return {
            layer.name: workspace.values(layer.step.target)[..., layer.channels]
            for layer in self._plan.layers
        }

    def profile(self, inputs: Sequence[np.ndarray], repeats: int) -> Profile:
        workspace = Workspace(self._plan, self._encoded, self._crew)
        stamps: list[float] = []
        stamp = ctypes.CFUNCTYPE(None)(lambda: stamps.append(time.perf_counter()))
        workspace.from_tensors.record["stamp"] = address_of(stamp)
        for _ in range(repeats + 1):  # the first pass touches the arena's pages
            stamps.append(time.perf_counter())
            self._run(workspace, [tensor[:1] for tensor in inputs])
        medians_ms = np.median(np.diff(np.reshape(stamps, (repeats + 1, -1)))[1:], axis=0) * 1000
        lines = zip(self._plan.steps, self._encoded, medians_ms.tolist(), strict=True)
        timings = tuple(
            Timing(step.name, encoded.kernel, time_ms, step.macs if isinstance(step, Conv) else 0)
            for step, encoded, time_ms in lines
        )
        return Profile(timings, facts=(("threads", str(workspace.from_tensors.record["lanes"])),))

    def _workspace(self) -> Workspace:
        # A fork may have caught another thread holding the lock, halfway through the counters.
        if self._shared.process != os.getpid():
            self._shared = Workspace(self._plan, self._encoded, self._crew)
        return self._shared

    def _run(self, workspace: Workspace, inputs: Sequence[np.ndarray]) -> list[np.ndarray]:
        batch = len(inputs[0])
        outputs = [np.empty((batch, *port.shape), np.float32) for port in self._plan.outputs]
        with workspace.lock:
            for index, array in enumerate((*inputs, *outputs)):
                workspace.port_addresses[index] = array.ctypes.data
            workspace.from_tensors.run(batch)
        return outputs
