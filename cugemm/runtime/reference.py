"""The `reference` back end: the specification, step by step."""

import time
from collections.abc import Callable, Sequence

import numpy as np

from cugemm import plan as steps
from cugemm.kernels import reference, reference_tensors
from cugemm.plan import Buffer, Plan, Port, Step, Strided, View
from cugemm.runtime.program import Profile, Program, Timing

FUNCTIONS: dict[type, Callable[..., np.ndarray]] = {
    steps.Ingest: reference.ingest,
    steps.Conv: reference.conv,
    steps.Depthwise: reference.depthwise,
    steps.AveragePool: reference.average_pool,
    steps.Rescale: reference.rescale,
    steps.Multiply: reference.multiply,
    steps.Resize: reference.resize,
    steps.MaxPool: reference.max_pool,
    steps.Upsample: reference.upsample,
    steps.MovePixels: reference.move_pixels,
    steps.MoveChannels: reference.move_channels,
    steps.Lookup: reference.lookup,
    steps.Decode: reference.decode,
    steps.DecodeAnchors: reference.decode_anchors,
    steps.Emit: reference.emit,
    steps.Elementwise: reference_tensors.elementwise,
    steps.Reduce: reference_tensors.reduce,
    steps.Softmax: reference_tensors.softmax,
    steps.MatMul: reference_tensors.matmul,
}


class _Sample:
    """One sample's memory. It has no arena, so that a fault in buffer reuse differs from it."""

    def __init__(self, plan: Plan, inputs: Sequence[np.ndarray], index: int) -> None:
        self._inputs = {
            port: np.ascontiguousarray(tensor[index])
            for port, tensor in zip(plan.inputs, inputs, strict=True)
        }
        self.outputs = {port: np.empty(port.shape, np.float32) for port in plan.outputs}
        self._buffers: dict[Buffer, np.ndarray] = {}

    def values(self, view: View) -> np.ndarray:
        if view.buffer not in self._buffers:
            self._buffers[view.buffer] = np.zeros(view.buffer.view().shape, view.dtype)
        return self._buffers[view.buffer][..., view.channel_offset :][..., : view.channels]

    def _memory(self, tensor: Strided, ports: dict[Port, np.ndarray]) -> np.ndarray:
        if isinstance(tensor.memory, Buffer):
            return self.values(tensor.memory.view())
        return ports[tensor.memory] if isinstance(tensor.memory, Port) else tensor.memory

    def run(self, step: Step) -> None:
        if isinstance(step, steps.TensorStep):
            operands = [
                reference_tensors.load(tensor, shape, self._memory(tensor, self._inputs))
                for tensor, shape in step.loads
            ]
        elif isinstance(step, steps.Ingest):
            operands = [self._inputs[step.port]]
        else:
            operands = [self.values(view) for view in step.reads]
        result = FUNCTIONS[type(step)](step, *operands)
        if isinstance(step, steps.TensorStep):
            reference_tensors.store(step.result, result, self._memory(step.result, self.outputs))
        elif isinstance(step, steps.Decode):
            self.outputs[step.port][:, step.first_anchor :][:, : result.shape[1]] = result
        elif isinstance(step, steps.DecodeAnchors):
            self.outputs[step.port][step.first_anchor :][: len(result)] = result
        elif isinstance(step, steps.Emit):
            self.outputs[step.port][...] = result
        else:
            self.values(step.target)[...] = result


class ReferenceProgram(Program):
    def __init__(self, plan: Plan) -> None:
        self._plan = plan

    def run(self, inputs: Sequence[np.ndarray]) -> list[np.ndarray]:
        samples = [self._sample(inputs, index).outputs for index in range(len(inputs[0]))]
        return [np.stack([outputs[port] for outputs in samples]) for port in self._plan.outputs]

    def trace(self, inputs: Sequence[np.ndarray]) -> dict[str, np.ndarray]:
        sample = self._sample(inputs, 0)
        return {
            layer.name: sample.values(layer.view)[..., layer.channels]
            for layer in self._plan.layers
        }

    def profile(self, inputs: Sequence[np.ndarray], repeats: int) -> Profile:
        stamps = []
        for _ in range(repeats):
            sample = _Sample(self._plan, inputs, 0)
            stamps.append([time.perf_counter()])
            for step in self._plan.steps:
                sample.run(step)
                stamps[-1].append(time.perf_counter())
        medians_ms = np.median(np.diff(stamps), axis=0) * 1000
        return Profile(
            tuple(
                Timing(step.name, "reference", time_ms, steps.macs(step))
                for step, time_ms in zip(self._plan.steps, medians_ms.tolist(), strict=True)
            )
        )

    def _sample(self, inputs: Sequence[np.ndarray], index: int) -> _Sample:
        sample = _Sample(self._plan, inputs, index)
        for step in self._plan.steps:
            sample.run(step)
        return sample


class ReferenceBackend:
    name = "reference"

    def compile(self, plan: Plan) -> Program:
        return ReferenceProgram(plan)

    def close(self) -> None:
        """Nothing is held."""
