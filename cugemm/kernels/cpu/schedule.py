"""The entry point: every thread calls `work` once per inference, and they share out each step.

A step's items are cut into one run per lane, so that a core mostly rereads what it wrote. A
thread finishes its own run and then helps with the others, so none has to turn up.

Counters only ever rise. In pass `epoch` over the steps, a run of n items counts from epoch * n,
which lets a thread that arrives late, even passes late, claim nothing and leave.
"""

from typing import Any

import numba

from cugemm.kernels.cpu import atomics, gemm, ingest, letterbox, maps, outputs, parameters
from cugemm.kernels.cpu.memory import record_at, store
from cugemm.kernels.cpu.parameters import CACHE_LINE_BYTES, Operation
from cugemm.kernels.cpu.target import ISA, inlined, kernel, spliced

_HAS_WINOGRAD = bool(ISA.word_dot)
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


@spliced
def _run_item(job: Any, step: Any, item: int, staged: int, sample: int, scratch: int) -> int:
    """Returns the block whose inputs are now staged in the scratch."""
    block, part_index = divmod(item, step.parts)
    part = record_at(_PART, step.part_table + part_index * _PART_BYTES)
    picture = record_at(_PICTURE, job.picture)
    grains = (step.total + step.grain - 1) // step.grain
    first = grains * block // step.blocks * step.grain
    end = min(grains * (block + 1) // step.blocks * step.grain, step.total)
    operation, count = step.operation, end - first
    if operation == Operation.GEMM:
        if block != staged:
            gemm.stage(step, first, count, scratch)
        gemm.compute(step, part, count, scratch)
    elif operation == Operation.WINOGRAD:
        if _HAS_WINOGRAD:
            if block != staged:
                winograd.stage(step, first, count, scratch)
            winograd.compute(step, part, count, scratch)
    elif operation == Operation.RESCALE:
        maps.rescale(step, first, count, scratch)
    elif operation == Operation.INGEST:
        ingest.ingest(step, first, end, _port_address(step, sample))
    elif operation == Operation.DECODE:
        outputs.decode(step, first, end, _port_address(step, sample), picture, scratch)
    elif operation == Operation.EMIT:
        outputs.emit(step, first, end, _port_address(step, sample))
    else:
        for row in range(first, end):
            if operation == Operation.MAX_POOL:
                maps.max_pool(step, row, scratch)
            elif operation == Operation.UPSAMPLE:
                maps.upsample(step, row)
            else:
                letterbox.letterbox(step, picture, row, scratch)
    return block


@inlined
def _claim(counter: int, ticket: int, lanes: int) -> bool:
    if lanes > 1:
        return atomics.replace(counter, ticket, ticket + 1)
    store(counter, ticket + 1)  # an atomic would wait for the last item's stores to drain
    return True


@spliced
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
            if _claim(claimed, ticket, lanes):
                item = first + ticket - epoch * size
                staged = _run_item(job, step, item, staged, sample, scratch)
                done += 1
    atomics.add(finished, done)
    spins = 0
    while atomics.read(finished) < (epoch + 1) * items:
        spins += 1
        if spins > _SPINS_BEFORE_YIELDING:
            atomics.call_back(job.pause)


@kernel
def work(job_address: int, lane: int, first_epoch: int, samples: int) -> None:
    job = record_at(_JOB, job_address)
    for sample in range(samples):
        for index in range(job.step_count):
            _run_step(job, index, lane, first_epoch + sample, sample)
            if lane == 0 and job.stamp:
                atomics.call_back(job.stamp)
    if lane == 0:  # counted here, where Ctrl-C cannot part it from the counters
        job.epoch = first_epoch + samples
