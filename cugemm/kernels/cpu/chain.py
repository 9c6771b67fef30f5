"""Several steps on one block of pixels. What lies between them may stay in the scratch."""

from typing import Any

from cugemm.kernels.cpu import parameters
from cugemm.kernels.cpu.atomics import call_kernel
from cugemm.kernels.cpu.memory import copy, record_at
from cugemm.kernels.cpu.target import STEP_RECORD, inlined, kernel
from cugemm.kernels.cpu.task import TASK, part_of

_STEP_BYTES, _PART_BYTES = parameters.STEP.itemsize, parameters.PART.itemsize


@inlined
def _placed(address: int, stride: int, first: int, scratch: int) -> int:
    """A negative address is an offset into the scratch, where the block's first pixel lies."""
    return scratch - address - first * stride if address < 0 else address


@kernel
def run(step: Any, first: int, end: int, scratch: int) -> None:
    """A part is a run of the STEP records in `links`. Each is changed at `link_offset`."""
    task, link = record_at(TASK, scratch), record_at(STEP_RECORD, scratch + step.link_offset)
    own = part_of(scratch)
    for index in range(own.channel, own.channel + own.channels):
        copy(scratch + step.link_offset, step.links + index * _STEP_BYTES, _STEP_BYTES)
        link.source = _placed(link.source, link.source_stride, first, scratch)
        link.target = _placed(link.target, link.target_stride, first, scratch)
        link.other = _placed(link.other, link.other_stride, first, scratch)
        for part in range(link.parts):
            task.part, task.fresh = link.part_table + part * _PART_BYTES, part == 0
            call_kernel(link.kernel, (link, first, end, scratch))
