"""The entry point: every thread calls `work` once per inference, and they share out each step.

A step's items are cut into one run per lane, so that a core mostly rereads what it wrote. A
thread finishes its own run and then helps with the others, so none has to turn up.

Counters only ever rise. In pass `epoch` over the steps, a run of n items counts from epoch * n,
which lets a thread that arrives late, even passes late, claim nothing and leave.
"""

from typing import Any

import numba

from cugemm.kernels.cpu import atomics, gemm, inputs, maps, outputs, parameters
from cugemm.kernels.cpu.parameters import CACHE_LINE_BYTES, Operation
from cugemm.kernels.cpu.target import ISA, inlined, kernel
from cugemm.kernels.cpu.vector import record_at

_HAS_WINOGRAD = ISA.multiplies_words
if _HAS_WINOGRAD:
    from cugemm.kernels.cpu import winograd

_JOB, _STEP, _PART, _PORT, _PICTURE = (
    numba.from_dtype(getattr(parameters, name))
    for name in ("JOB", "STEP", "PART", "PORT", "PICTURE")
)
_STEP_BYTES, _PART_BYTES = parameters.STEP.itemsize, parameters.PART.itemsize

# Tens of microseconds, longer than most items take. After that the thread we wait for has
# probably lost its core, and may need ours.
_SPINS_BEFORE_YIELDING = 100_000


@inlined
def _port_address(step: Any, sample: int) -> int:
    port = record_at(_PORT, step.port)
    return port.address + sample * port.sample_bytes


@kernel
def _run_item(job: Any, step: Any, item: int, staged: int, sample: int, scratch: int) -> int:
    """Returns the block whose inputs are now staged in the scratch."""
    block, part_index = divmod(item, step.parts)
    part = record_at(_PART, step.part_table + part_index * _PART_BYTES)
    picture = record_at(_PICTURE, job.picture)
    operation = step.operation
    if operation == Operation.GEMM:
        if block != staged:
            gemm.stage(step, block, scratch)
        gemm.compute(step, part, block, scratch)
    elif operation == Operation.WINOGRAD:
        if _HAS_WINOGRAD:
            if block != staged:
                winograd.stage(step, block, scratch)
            winograd.compute(step, part, block, scratch)
    elif operation == Operation.RESCALE:
        maps.rescale(step, block, scratch)
    elif operation == Operation.MAX_POOL:
        maps.max_pool(step, block, scratch)
    elif operation == Operation.UPSAMPLE:
        maps.upsample(step, block)
    elif operation == Operation.INGEST:
        inputs.ingest(step, block, _port_address(step, sample))
    elif operation == Operation.LETTERBOX:
        inputs.letterbox(step, picture, block)
    elif operation == Operation.DECODE:
        output = _port_address(step, sample)
        outputs.decode(step, block, output, picture.kept, picture.logit_floor, scratch)
    else:
        outputs.emit(step, block, _port_address(step, sample))
    return block


@inlined
def _run_step(job: Any, index: int, lane: int, epoch: int, sample: int) -> None:
    step, lanes = record_at(_STEP, job.steps + index * _STEP_BYTES), job.lanes
    items, scratch = step.blocks * step.parts, job.scratch + lane * job.scratch_bytes
    finished = job.counters + index * (lanes + 1) * CACHE_LINE_BYTES
    staged, done = -1, 0
    for turn in range(lanes):
        owner = (lane + turn) % lanes
        first = items * owner // lanes
        size = items * (owner + 1) // lanes - first
        claimed = finished + (owner + 1) * CACHE_LINE_BYTES
        while True:
            ticket = atomics.read(claimed)
            if ticket >= (epoch + 1) * size:
                break
            if atomics.replace(claimed, ticket, ticket + 1):
                item = first + ticket - epoch * size
                staged = _run_item(job, step, item, staged, sample, scratch)
                done += 1
    atomics.add(finished, done)
    spins = 0
    while atomics.read(finished) < (epoch + 1) * items:
        spins += 1
        if spins > _SPINS_BEFORE_YIELDING:
            atomics.call_back(job.pause)


def work(job_address: int, lane: int, first_epoch: int, samples: int) -> None:
    job = record_at(_JOB, job_address)
    for sample in range(samples):
        for index in range(job.step_count):
            _run_step(job, index, lane, first_epoch + sample, sample)
            if lane == 0 and job.stamp:
                atomics.call_back(job.stamp)
