"""A plan on the CPU kernels: one native call per inference."""

import ctypes
import os
import time
from collections.abc import Callable, Mapping, Sequence

import numpy as np

from cugemm.kernels.cpu.isa import InstructionSet
from cugemm.plan import Plan, Step, Traced, macs, writes
from cugemm.runtime.cpu.allocation import in_huge_pages
from cugemm.runtime.cpu.batches import Batches
from cugemm.runtime.cpu.chains import join_groups, join_heads
from cugemm.runtime.cpu.encoded import Encoded
from cugemm.runtime.cpu.gemm import link_weights
from cugemm.runtime.cpu.pictures import describe_picture
from cugemm.runtime.cpu.steps import encode, encode_letterbox
from cugemm.runtime.cpu.threads import Crew
from cugemm.runtime.cpu.workspace import Workspace, address_of
from cugemm.runtime.program import Detect, Pictures, Profile, Program, Timing, keep_confident

# Waking a helper takes about as long as this many multiply-adds (measured on Zen 3).
_MACS_PER_LANE = 4_000_000
_MACS_PER_VALUE = 16  # what storing one costs


def _in_order(records: Mapping[Step, list[Encoded]]) -> list[Encoded]:
    return [each for step in records.values() for each in step]


def _data_address(array: np.ndarray) -> int:
    """`array.ctypes` takes a microsecond, which is much of a tiny model's time."""
    if array.flags.writeable:
        return ctypes.addressof(ctypes.c_char.from_buffer(array.data))
    return array.ctypes.data


class CpuProgram(Program):
    @in_huge_pages()
    def __init__(self, plan: Plan, isa: InstructionSet, crew: Crew) -> None:
        self._plan, self._isa, self._crew = plan, isa, crew
        values = sum(view.pixels * view.channels for step in plan.steps for view in writes(step))
        self._work = sum(map(macs, plan.steps)) + _MACS_PER_VALUE * values
        lanes = self._lanes = self._lanes_for(1)
        self._ingest, self._detects = plan.picture_ingest, plan.is_detector
        # Traces and profiles need every layer on its own.
        self._by_step = {step: encode(step, isa, lanes) for step in plan.steps}
        link_weights(_in_order(self._by_step))
        self._joined = joined = join_heads(self._by_step)
        self._from_tensors = join_groups(_in_order(joined))
        if self._ingest:
            joined = joined | {self._ingest: [encode_letterbox(self._ingest, lanes)]}
        self._from_picture = join_groups(_in_order(joined))
        both = (*self._from_tensors, *self._from_picture)
        crew.load(name for each in both for name in each.kernel_names)  # in one build
        self._batches: Batches | None = None
        self._shared = Workspace(plan, self._from_tensors, crew)

    def run(self, inputs: Sequence[np.ndarray]) -> list[np.ndarray]:
        return self._run(self._workspace(), inputs)

    def run_pictures(self, pictures: Sequence[np.ndarray], request: Pictures) -> list[np.ndarray]:
        if not self._takes(request):
            return super().run_pictures(pictures, request)
        outputs = [
            np.empty((len(pictures), *port.shape), np.float32) for port in self._plan.outputs
        ]
        for index, picture in enumerate(pictures):
            self._run_picture(picture, request, [output[index] for output in outputs])
        return outputs

    def detect(self, pictures: Sequence[np.ndarray], request: Detect) -> list[np.ndarray]:
        if not (self._detects and self._takes(request)):
            return super().detect(pictures, request)
        output, axis = (
            np.empty(self._plan.outputs[0].shape, np.float32),
            int(not request.objectness),
        )
        decoded, kept = np.empty(output.shape[axis], np.bool_), []
        for picture in pictures:
            self._run_picture(picture, request, [output], decoded)
            anchors = output.compress(decoded, axis)
            kept.append(keep_confident(anchors, request.confidence, request.objectness))
        return kept

    def trace(self, inputs: Sequence[np.ndarray]) -> dict[str, np.ndarray]:
        return {name: values.copy() for name, values in self.tracer()(inputs).items()}

    def tracer(self) -> Callable[[Sequence[np.ndarray]], dict[str, np.ndarray]]:
        workspace = Workspace(self._plan, _in_order(self._by_step), self._crew, keep_layers=True)

        def stored(layer: Traced) -> np.ndarray:
            count = len(layer.channels)
            is_dense = np.array_equal(layer.channels, np.arange(count))
            values = workspace.placement.values(layer.view)
            return values[..., slice(count) if is_dense else layer.channels]

        def trace(inputs: Sequence[np.ndarray]) -> dict[str, np.ndarray]:
            self._run(workspace, inputs)
            return {layer.name: stored(layer) for layer in self._plan.layers}

        return trace

    def profile(self, inputs: Sequence[np.ndarray], repeats: int) -> Profile:
        workspace = Workspace(self._plan, _in_order(self._by_step), self._crew)
        stamps: list[float] = []
        stamp = ctypes.CFUNCTYPE(None)(lambda: stamps.append(time.perf_counter()))
        workspace.from_tensors.record["stamp"] = address_of(stamp)
        for _ in range(repeats + 1):  # the first pass touches the arena's pages
            stamps.append(time.perf_counter())
            self._run(workspace, [tensor[:1] for tensor in inputs])
        step_ends = np.cumsum([0, *map(len, self._by_step.values())])
        times_s = np.diff(np.reshape(stamps, (repeats + 1, -1))[1:, step_ends])
        lines = zip(self._by_step.items(), np.median(times_s, axis=0), strict=True)
        timings = tuple(
            Timing(step.name, records[-1].label, 1000 * float(time_s), macs(step))
            for (step, records), time_s in lines
        )
        return Profile(timings, facts=(("threads", str(workspace.from_tensors.record["lanes"])),))

    def _takes(self, request: Pictures) -> bool:
        """Whether the letterbox can write straight into the first map."""
        ingest = self._ingest
        return ingest is not None and (request.input_size, request.channels_last) == (
            ingest.target.shape[:2],
            ingest.channels_last,
        )

    def _run_picture(
        self,
        picture: np.ndarray,
        request: Pictures,
        outputs: Sequence[np.ndarray],
        decoded: np.ndarray | None = None,
    ) -> None:
        assert self._ingest is not None
        workspace = self._workspace()
        fields, _kept_alive = describe_picture(picture, self._ingest, request, decoded)
        with workspace.lock:
            job = workspace.from_picture or workspace.job(self._from_picture)
            workspace.from_picture = job
            workspace.ports.addresses[1:] = [output.ctypes.data for output in outputs]
            job.picture[()] = fields
            job.run()

    def _workspace(self) -> Workspace:
        # A fork may have caught another thread holding the lock, halfway through the counters.
        if self._shared.process != os.getpid():
            self._batches = None
            self._shared = Workspace(self._plan, self._from_tensors, self._crew)
        return self._shared

    def _run(self, workspace: Workspace, inputs: Sequence[np.ndarray]) -> list[np.ndarray]:
        batch = len(inputs[0])
        outputs = [np.empty((batch, *port.shape), np.float32) for port in self._plan.outputs]
        with workspace.lock:
            for index, array in enumerate((*inputs, *outputs)):
                workspace.ports.addresses[index] = _data_address(array)
            if batch > 1 and workspace is self._shared:
                batch = self._run_apart(batch)
            if batch:
                workspace.from_tensors.run(batch)
        return outputs

    def _lanes_for(self, batch: int) -> int:
        return min(self._crew.size, max(1, batch * self._work // _MACS_PER_LANE))

    def _run_apart(self, batch: int) -> int:
        """Runs the samples that can keep the threads busy without sharing. Returns the rest."""
        while batch > 1 and (lanes := min(self._lanes_for(batch), batch)) >= self._lanes:
            if self._batches is None:
                self._batches = Batches(self._joined, self._isa, self._crew, self._shared.ports)
            if not (done := self._batches.run(batch, lanes)):
                break
            batch -= done
        return batch
