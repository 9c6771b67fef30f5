"""Giving buffers their memory, and making the step records that point into it."""

from collections.abc import Mapping, Sequence

import numpy as np

from cugemm.kernels.cpu.parameters import OVERREAD_BYTES, OVERREAD_PIXELS, PORT, STEP
from cugemm.plan import Buffer, Plan, Port, View
from cugemm.runtime.arena import Arena
from cugemm.runtime.cpu.allocation import aligned_empty
from cugemm.runtime.cpu.encoded import Encoded, in_memory


class Ports:
    """The PORT records of a plan's inputs and outputs."""

    def __init__(self, plan: Plan) -> None:
        self._ports = (*plan.inputs, *plan.outputs)
        self._records = np.array([(0, port.size_bytes) for port in self._ports], PORT)
        self.addresses = self._records["address"]

    def record_address(self, port: Port) -> int:
        return self._records[self._ports.index(port) :].ctypes.data

    def skip(self, samples: int) -> None:
        self.addresses += samples * self._records["sample_bytes"]


def allocate(arena: Arena, steps: Sequence[Encoded]) -> dict[Buffer, np.ndarray]:
    """Each buffer's bytes, with room after the last for what the steps may overread."""
    records = [each for step in steps for each in (step, *step.links)]
    strides = [_stride_bytes(view) for each in records for view in each.views.values()]
    overread_bytes = OVERREAD_PIXELS * max(strides, default=0) + OVERREAD_BYTES
    memory = aligned_empty(arena.size_bytes + overread_bytes)
    return {buffer: memory[at:][: buffer.size_bytes] for buffer, at in arena.offsets_bytes.items()}


class Placement:
    """Its records are valid for as long as it lives."""

    def __init__(self, buffers: Mapping[Buffer, np.ndarray], ports: Ports) -> None:
        self.buffers, self._ports = buffers, ports
        self._tables: list[np.ndarray] = []

    def values(self, view: View) -> np.ndarray:
        pixels = self.buffers[view.buffer].view(view.dtype).reshape(view.buffer.view().shape)
        return in_memory(pixels[..., view.channel_offset : view.channel_offset + view.channels])

    def records(
        self, steps: Sequence[Encoded], kernels: Mapping[str, int], chain: Encoded | None = None
    ) -> np.ndarray:
        """`kernels` has their addresses. A chain's links may use buffers in a thread's scratch."""
        records, local = np.zeros(len(steps), STEP), chain.scratch_offsets if chain else {}
        for record, step in zip(records, steps, strict=True):
            addresses = {field: kernels[name] for field, name in step.kernels.items()}
            for name, value in (self._places(step, local) | addresses | step.fields).items():
                record[name] = value
            if step.links:
                record["links"] = self._keep(self.records(step.links, kernels, step))
        return records

    def _keep(self, values: np.ndarray) -> int:
        """The address of an aligned copy."""
        self._tables.append(aligned_empty(values.shape, values.dtype))
        self._tables[-1][...] = values
        return self._tables[-1].ctypes.data

    def _address(self, view: View) -> int:
        return self.buffers[view.buffer].ctypes.data + view.channel_offset * view.dtype.itemsize

    def _places(self, step: Encoded, local: Mapping[Buffer, int]) -> dict[str, float]:
        fields: dict[str, float] = {}
        for role, view in step.views.items():
            if view.buffer in local:
                fields[role] = -local[view.buffer] - view.channel_offset * view.dtype.itemsize
            else:
                fields[role] = self._address(view)
            if role != "gate":
                fields[f"{role}_stride"] = _stride_bytes(view)
                fields[f"{role}_size"] = view.dtype.itemsize
            if role in ("source", "target"):
                fields[f"{role}_height"], fields[f"{role}_width"] = view.height, view.width
                fields[f"{role}_channels"] = view.channels
        if step.memories:
            ports = [self._port_record(each) for each in step.memories]
            fields["memories"] = self._keep(np.array(ports, np.int64))
        return fields

    def _port_record(self, memory: Port | Buffer | np.ndarray) -> int:
        if isinstance(memory, Port):
            return self._ports.record_address(memory)
        address = self._address(memory.view()) if isinstance(memory, Buffer) else memory.ctypes.data
        return self._keep(np.array((address, 0), PORT))


def _stride_bytes(view: View) -> int:
    return view.pixel_stride * view.dtype.itemsize
