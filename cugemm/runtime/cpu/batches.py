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
_MOST_JOBS = 4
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


class Batches:
    """Runs as one step, whose blocks are groups of samples. The caller holds the ports' lock."""

    @in_huge_pages()
    def __init__(
        self, by_step: Mapping[Step, list[Encoded]], isa: InstructionSet, crew: Crew, ports: Ports
    ) -> None:
        self._crew, self._ports = crew, ports
        self._segments = list(_segments(by_step, isa))
        self._steps = [step for segment in self._segments for step in segment.records]
        self._within, self._between = _arenas(self._segments)
        fitting = _GROUP_BYTES // (self._between.size_bytes or _GROUP_BYTES)
        self._largest_group = min(max(fitting, 1), _LARGEST_GROUP)
        self._lanes: list[list[tuple[Placement, list[np.ndarray]]]] = []  # each sample's records
        self._jobs: dict[tuple[int, int, int], tuple[Job, object]] = {}

    def run(self, batch: int, lanes: int) -> int:
        """Returns how many samples it ran, if any, and leaves the ports at the next one."""
        rounds = divide_up(batch // lanes, self._largest_group)
        group = batch // lanes // rounds
        lane_bytes = self._within.size_bytes + self._between.size_bytes
        if lanes == group == 1 or lane_bytes > _MOST_LANE_BYTES:
            return 0
        samples = lanes * rounds * group
        if (samples, lanes, group) not in self._jobs:
            if len(self._jobs) == _MOST_JOBS:
                self._jobs.clear()
            self._jobs[samples, lanes, group] = self._job(samples, lanes, group)
        self._jobs[samples, lanes, group][0].run()
        self._ports.skip(samples)
        return samples

    @in_huge_pages()
    def _job(self, samples: int, lanes: int, group: int) -> tuple[Job, object]:
        """Also gives what its records point to."""
        stacked = [each.stackable for each in self._segments if each.stackable]
        names = [name for step in self._steps for name in step.kernel_names]
        kernels = self._crew.load(
            [*names, _RUN_ALONE, *(_STACK_KERNELS.values() if stacked else ())]
        )
        lists, tables = [], []
        for lane in range(lanes):
            by_segment = map(np.stack, zip(*self._samples(lane, group, kernels), strict=True))
            own = []
            for segment, records in zip(self._segments, by_segment, strict=True):
                if segment.stackable and group > 1:
                    tables.append(records[:, -1].copy())
                    own.append(_stacks(tables[-1], kernels))
                else:
                    own.append(records[:, : len(segment.steps)].ravel())
            lists.append(np.concatenate(own))

        staging = [*(step.staging_bytes for step in self._steps), *map(_stack_bytes, stacked)]
        scratch = scratch_for(max(staging), lanes)
        tasks = scratch[:, : TASK.itemsize].view(TASK)[:, 0]
        tasks["own_steps"] = [each.ctypes.data for each in lists]
        batch = Encoded("batch", lanes)
        batch.cut(_RUN_ALONE, samples, group, grain=group)
        batch.set(link_count=len(lists[0]))
        job = Job(Placement({}, self._ports).records([batch], kernels), scratch, self._crew)
        return job, (lists, tables)

    def _samples(self, lane: int, group: int, kernels: Mapping[str, int]) -> list[list[np.ndarray]]:
        """For each sample of one thread's group, each segment's records."""
        if lane == len(self._lanes):
            self._lanes.append([])
        placed = self._lanes[lane]
        while len(placed) < group:
            shared = placed[0][0].buffers if placed else allocate(self._within, self._steps)
            placement = Placement({**shared, **allocate(self._between, self._steps)}, self._ports)
            records = [placement.records(each.records, kernels) for each in self._segments]
            for each in records:
                each["sample"] = len(placed)
            placed.append((placement, records))
        return [records for _, records in placed[:group]]
