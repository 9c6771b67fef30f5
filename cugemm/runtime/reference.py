"""The `reference` back end: the specification, step by step."""

import time
from collections.abc import Callable, Iterator, Sequence

import numpy as np

from cugemm.kernels import reference
from cugemm.plan import (
    Buffer,
    BufferStep,
    Conv,
    Decode,
    Emit,
    Ingest,
    MaxPool,
    Plan,
    Rescale,
    Upsample,
    View,
)
from cugemm.runtime.program import Profile, Program, Timing

_FUNCTIONS: dict[type, Callable[..., np.ndarray]] = {
    Ingest: reference.ingest,
    Conv: reference.conv,
    Rescale: reference.rescale,
    MaxPool: reference.max_pool,
    Upsample: reference.upsample,
    Decode: reference.decode,
    Emit: reference.emit,
}


class ReferenceProgram(Program):
    def __init__(self, plan: Plan) -> None:
        self._plan = plan

    def run(self, inputs: Sequence[np.ndarray]) -> list[np.ndarray]:
        batch = len(inputs[0])
        outputs = {port: np.empty((batch, *port.shape), np.float32) for port in self._plan.outputs}
        for sample in range(batch):
            for step, values in zip(self._plan.steps, self._results(inputs, sample), strict=True):
                if isinstance(step, Decode):
                    anchors = slice(step.first_anchor, step.first_anchor + values.shape[1])
                    outputs[step.port][sample, :, anchors] = values
                elif isinstance(step, Emit):
                    outputs[step.port][sample] = values
        return list(outputs.values())

    def trace(self, inputs: Sequence[np.ndarray]) -> dict[str, np.ndarray]:
        results = dict(zip(self._plan.steps, self._results(inputs, 0), strict=True))
        return {layer.name: results[layer.step][..., layer.channels] for layer in self._plan.layers}

    def profile(self, inputs: Sequence[np.ndarray], repeats: int) -> Profile:
        stamps = [
            [time.perf_counter(), *(time.perf_counter() for _ in self._results(inputs, 0))]
            for _ in range(repeats)
        ]
        medians_ms = np.median(np.diff(stamps), axis=0) * 1000
        return Profile(
            tuple(
                Timing(step.name, "reference", time_ms, step.macs if isinstance(step, Conv) else 0)
                for step, time_ms in zip(self._plan.steps, medians_ms.tolist(), strict=True)
            )
        )

    def _results(self, inputs: Sequence[np.ndarray], sample: int) -> Iterator[np.ndarray]:
        # No arena here, so that a fault in buffer reuse shows as a difference from this.
        buffers: dict[Buffer, np.ndarray] = {}

        def values_of(view: View) -> np.ndarray:
            if view.buffer not in buffers:
                buffers[view.buffer] = np.zeros(view.buffer.view().shape, view.dtype)
            return buffers[view.buffer][..., view.channel_offset :][..., : view.channels]

        for step in self._plan.steps:
            operands = [values_of(view) for view in step.reads]
            if isinstance(step, Ingest):
                operands = [inputs[self._plan.inputs.index(step.port)][sample]]
            result = _FUNCTIONS[type(step)](step, *operands)
            if isinstance(step, BufferStep):
                values_of(step.target)[:] = result
            yield result


class ReferenceBackend:
    name = "reference"

    def compile(self, plan: Plan) -> Program:
        return ReferenceProgram(plan)

    def close(self) -> None:
        """Nothing is held."""
