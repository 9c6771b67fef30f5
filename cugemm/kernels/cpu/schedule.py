"""The entry point: every thread calls `work` once per inference, and they share out each step.

A step's items are cut into one run per lane, so that a core mostly rereads what it wrote. A
thread finishes its own run and then helps with the others, so none has to turn up.

Counters only ever rise. In pass `epoch` over the steps, a run of n items counts from epoch * n,
which lets a thread that arrives late, even passes late, claim nothing and leave.
"""

from typing import Any

import numba

from cugemm.kernels.cpu import atomics, parameters
from cugemm.kernels.cpu.memory import load, record_at, store
from cugemm.kernels.cpu.parameters import CACHE_LINE_BYTES
from cugemm.kernels.cpu.target import STEP_RECORD, inlined, kernel

_JOB, _TASK = numba.from_dtype(parameters.JOB), numba.from_dtype(parameters.TASK)
_STEP_BYTES, _PART_BYTES = parameters.STEP.itemsize, parameters.PART.itemsize
_BEGUN = _JOB.offset("begun")

# Tens of microseconds, longer than most items take. After that the thread we wait for has
# probably lost its core, and may need ours.
_SPINS_BEFORE_YIELDING = 100_000
_SPINS_BEFORE_SLEEPING = 200_000  # about as long as it takes to wake a thread


@inlined
def _run_item(step: Any, item: int, staged: int, scratch: int) -> int:
    """Returns the block whose inputs are now staged in the scratch."""
    task, (block, part) = record_at(_TASK, scratch), divmod(item, step.parts)
    task.part, task.fresh = step.part_table + part * _PART_BYTES, block != staged
    grains = (step.total + step.grain - 1) // step.grain
    first = grains * block // step.blocks * step.grain
    end = min(grains * (block + 1) // step.blocks * step.grain, step.total)
    if not step.gate or load(numba.uint8, step.gate) == step.gate_value:
        atomics.call_kernel(step.kernel, (step, first, end, scratch))
    return block


@inlined
def _claim(counter: int, ticket: int, lanes: int) -> bool:
    if lanes > 1:
        return atomics.replace(counter, ticket, ticket + 1)
    store(counter, ticket + 1)  # an atomic would wait for the last item's stores to drain
    return True


@inlined
def _run_step(job: Any, index: int, lane: int, epoch: int, scratch: int) -> None:
    step, lanes = record_at(STEP_RECORD, job.steps + index * _STEP_BYTES), job.lanes
    items = step.blocks * step.parts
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
                staged = _run_item(step, item, staged, scratch)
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
    scratch = job.scratch + lane * job.scratch_bytes
    task, begun = record_at(_TASK, scratch), job_address + _BEGUN
    if lane == 0:
        atomics.add(begun, samples)
    for sample in range(samples):
        task.sample, task.picture = sample, job.picture
        for index in range(job.step_count):
            _run_step(job, index, lane, first_epoch + sample, scratch)
            if lane == 0 and job.stamp:
                atomics.call_back(job.stamp)
    if lane == 0:  # counted here, where Ctrl-C cannot part it from the counters
        job.epoch = first_epoch + samples
        return
    # If the next call comes soon, its order and the GIL are then there for the taking.
    for _ in range(_SPINS_BEFORE_SLEEPING):
        if atomics.read(begun) > first_epoch + samples:
            break


@kernel
def run_alone(step: Any, first: int, end: int, scratch: int) -> None:
    """A step whose block is a group of samples, done by this thread's `link_count` own steps."""
    task = record_at(_TASK, scratch)
    for index in range(step.link_count):
        own, staged = record_at(STEP_RECORD, task.own_steps + index * _STEP_BYTES), -1
        task.sample = first + own.sample
        for item in range(own.blocks * own.parts):
            staged = _run_item(own, item, staged, scratch)
