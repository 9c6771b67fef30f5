"""Batches: each thread takes whole samples, in groups where that saves fetching the weights again.

Each convolution whose weights outweigh its maps is a segment, and so is each run of other steps.
A group's samples all go through one segment before the next, so only the maps that pass between
segments need a copy for each sample.
"""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import groupby

import numpy as np

from cugemm.kernels.cpu.isa import TILE_ROWS, InstructionSet
from cugemm.kernels.cpu.parameters import TASK
from cugemm.plan import Conv, Step, divide_up, round_up
from cugemm.runtime.arena import Arena, lay_out
from cugemm.runtime.cpu.allocation import in_huge_pages
from cugemm.runtime.cpu.chains import join_groups
from cugemm.runtime.cpu.convolutions import encode_for_stacking
from cugemm.runtime.cpu.encoded import Encoded
from cugemm.runtime.cpu.placement import Placement, Ports, allocate
from cugemm.runtime.cpu.threads import Crew
from cugemm.runtime.cpu.workspace import Job, scratch_for

_RUN_ALONE = "schedule.run_alone"
_STACK_KERNELS = {"stage": "stacks.stage", "finish": "stacks.finish_each"}
_MOST_LANE_BYTES = 16_000_000  # larger maps keep all threads busy without an arena for each
# Measured on Zen 5.
_LEAST_HEAVY_BYTES = 64_000
_GROUP_BYTES, _LARGEST_GROUP = 4_000_000, 16
_LARGEST_STACKED_MAP, _STACK_PIXELS = 16, 80


@dataclass(frozen=True)
class _Segment:
    steps: list[Encoded]
    stackable: Encoded | None  # the same as one matrix product, which several samples can share

    @property
    def records(self) -> list[Encoded]:
        return [*self.steps, self.stackable] if self.stackable else self.steps


def _is_heavy(step: Step, records: Sequence[Encoded]) -> bool:
    if not isinstance(step, Conv):
        return False
    views = (step.target, *step.reads)
    map_bytes = sum(view.pixels * view.channels * view.dtype.itemsize for view in views)
    weight_bytes = sum(each.weights.nbytes for each in records if each.weights is not None)
    return weight_bytes > max(map_bytes, _LEAST_HEAVY_BYTES)


def _segments(by_step: Mapping[Step, list[Encoded]], isa: InstructionSet) -> Iterator[_Segment]:
    for heavy, steps in groupby(by_step, lambda step: _is_heavy(step, by_step[step]) and step):
        records, stackable = [each for step in steps for each in by_step[step]], None
        if isinstance(heavy, Conv) and heavy.target.pixels <= _LARGEST_STACKED_MAP:
            stackable = encode_for_stacking(heavy, isa, records)
        yield _Segment(join_groups(records), stackable)


def _arenas(segments: Sequence[_Segment]) -> tuple[Arena, Arena]:
    """Of the buffers that stay within one segment, and of those that pass between them."""
    touched = [[step.touched for step in segment.records] for segment in segments]
    users = Counter(
        buffer for steps in touched for buffer in {view.buffer for step in steps for view in step}
    )
    flat = [step for steps in touched for step in steps]
    within = lay_out([view for view in step if users[view.buffer] == 1] for step in flat)
    return within, lay_out([view for view in step if users[view.buffer] > 1] for step in flat)


def _stack_bytes(step: Encoded) -> int:
    """What the largest stack of it stages, or somewhat more."""
    pixels = min(_STACK_PIXELS, round_up(_LARGEST_GROUP * step.views["target"].pixels, TILE_ROWS))
    return divide_up(step.staging_bytes * pixels, int(step.fields["block_size"]))


def _stacks(samples: np.ndarray, kernels: Mapping[str, int]) -> np.ndarray:
    """STEP records that each do several of `samples`, which must outlive them."""
    pixels = int(samples["target_height"][0] * samples["target_width"][0])
    runs = np.array_split(samples, divide_up(len(samples), _STACK_PIXELS // pixels))
    stacks = np.concatenate([run[:1] for run in runs])
    stacks["links"] = [run.ctypes.data for run in runs]
    stacks["link_count"] = [len(run) for run in runs]
    stacks["total"] = stacks["link_count"] * pixels
    stacks["block_size"] = [round_up(total, TILE_ROWS) for total in stacks["total"]]
    stacks["blocks"], stacks["gate"] = 1, 0
    for field, name in _STACK_KERNELS.items():
        stacks[field] = kernels[name]
    return stacks


class _Lane:
    """One thread's memory, and the records that take a group of samples through it."""

    def __init__(
        self, segments: Sequence[_Segment], arenas: tuple[Arena, Arena], ports: Ports
    ) -> None:
        self._segments, self._ports = segments, ports
        self._steps = [step for segment in segments for step in segment.records]
        self._within, self._between = allocate(arenas[0], self._steps), arenas[1]
        self._samples: list[list[np.ndarray]] = []  # each one's records, by segment
        self._groups: dict[int, np.ndarray] = {}
        self._kept: list[object] = []  # what those point to

    def records(self, group: int, kernels: Mapping[str, int]) -> np.ndarray:
        if group not in self._groups:
            while len(self._samples) < group:
                self._add_sample(kernels)
            self._groups[group] = np.concatenate(list(self._in_order(group, kernels)))
        return self._groups[group]

    def _add_sample(self, kernels: Mapping[str, int]) -> None:
        placement = Placement(self._within | allocate(self._between, self._steps), self._ports)
        by_segment = [placement.records(segment.records, kernels) for segment in self._segments]
        for records in by_segment:
            records["sample"] = len(self._samples)
        self._kept.append(placement)
        self._samples.append(by_segment)

    def _in_order(self, group: int, kernels: Mapping[str, int]) -> Iterator[np.ndarray]:
        for segment, *samples in zip(self._segments, *self._samples[:group], strict=True):
            if segment.stackable and group > 1:
                links = np.concatenate([records[-1:] for records in samples])
                self._kept.append(links)
                yield _stacks(links, kernels)
            else:
                yield from (records[: len(segment.steps)] for records in samples)


class Batches:
    """Runs as one step, whose blocks are groups of samples. The caller holds the ports' lock."""

    @in_huge_pages()
    def __init__(
        self, by_step: Mapping[Step, list[Encoded]], isa: InstructionSet, crew: Crew, ports: Ports
    ) -> None:
        self._crew, self._ports = crew, ports
        self._segments = list(_segments(by_step, isa))
        self._arenas = _arenas(self._segments)
        fitting = _GROUP_BYTES // (self._arenas[1].size_bytes or _GROUP_BYTES)
        self._largest_group = min(max(fitting, 1), _LARGEST_GROUP)

        steps = [step for segment in self._segments for step in segment.records]
        stacked = [segment.stackable for segment in self._segments if segment.stackable]
        self._kernel_names = [_RUN_ALONE, *(name for step in steps for name in step.kernel_names)]
        self._kernel_names += _STACK_KERNELS.values() if stacked else ()
        staging = [*(step.staging_bytes for step in steps), *map(_stack_bytes, stacked)]
        self._scratch = scratch_for(max(staging), crew.size)
        self._lanes: list[_Lane] = []
        self._last_job: dict[tuple[int, int, int], Job] = {}

    def run(self, batch: int, lanes: int) -> int:
        """Returns how many samples it ran, if any, and leaves the ports at the next one."""
        rounds = divide_up(batch // lanes, self._largest_group)
        group = batch // lanes // rounds
        if lanes == group == 1 or sum(each.size_bytes for each in self._arenas) > _MOST_LANE_BYTES:
            return 0
        samples = lanes * rounds * group
        if (key := (samples, lanes, group)) not in self._last_job:
            self._last_job.clear()  # first, since the next job takes over the scratch
            self._last_job[key] = self._job(*key)
        self._last_job[key].run()
        self._ports.skip(samples)
        return samples

    @in_huge_pages()
    def _job(self, samples: int, lanes: int, group: int) -> Job:
        while len(self._lanes) < lanes:
            self._lanes.append(_Lane(self._segments, self._arenas, self._ports))
        kernels = self._crew.load(self._kernel_names)
        own = [lane.records(group, kernels) for lane in self._lanes[:lanes]]
        scratch = self._scratch[:lanes]
        tasks = scratch[:, : TASK.itemsize].view(TASK)[:, 0]
        tasks["own_steps"] = [records.ctypes.data for records in own]
        batch = Encoded("batch", lanes)
        batch.cut(_RUN_ALONE, samples, group, grain=group)
        batch.set(link_count=len(own[0]))
        return Job(Placement({}, self._ports).records([batch], kernels), scratch, self._crew)
