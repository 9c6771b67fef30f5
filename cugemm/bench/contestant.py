"""One entry in a comparison: its process, and the figures that are taken from it."""

import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

import numpy as np

from cugemm.bench import machine
from cugemm.bench.entries import Entry, Rules
from cugemm.bench.process import Worker, WorkerError
from cugemm.bench.report import Row
from cugemm.bench.runtimes import Setup, Tensors
from cugemm.bench.store import size_bytes
from cugemm.bench.subject import Subject
from cugemm.runtime import nvml
from cugemm.tasks.agreement import agreement, answer
from cugemm.tasks.evaluation import DetectorScores, score_outputs
from cugemm.tasks.labelled import Labelled

TURN_S = 0.2


class Contestant:
    """After a failure the row says why, and the rest go on."""

    def __init__(self, entry: Entry, subject: Subject, rules: Rules) -> None:
        self.entry, self._subject, self._rules = entry, subject, rules
        self.row = Row(entry.name, entry.runtime, entry.precision, entry.device)
        self.path: Path | None = None
        self._worker: Worker | None = None
        self._times_s: list[float] = []
        self._spent_s = self._cpu_s = self._joules = 0.0

    @contextmanager
    def guarded(self) -> Iterator[None]:
        try:
            yield
        except WorkerError as error:
            self.row.error = str(error)
            self.close()

    def close(self) -> None:
        if self._worker:
            self._worker.close()

    def start(self, threads: int, batches: Sequence[Path]) -> None:
        entry, row, rules = self.entry, self.row, self._rules
        assert self.path
        parts = rules.batch if entry.is_split else 1
        setup = Setup(self.path, entry.device, threads, parts, entry.kernel)
        began = time.perf_counter()
        self._worker = Worker(rules.timeout_s)
        row.version = self._worker.ask("start", entry.runtime, setup, batches)
        row.cold_start_s = time.perf_counter() - began
        row.file_mb = size_bytes(self.path) / 1e6
        self._check_answers(len(batches))

    def take_turn(self, until_s: float) -> None:
        """One whose calls outlast a turn sits some out, so that all use about the same time."""
        if self._worker and (seconds := until_s - self._spent_s) > 0:
            joules, seconds = machine.energy_meter(), max(seconds, min(until_s, TURN_S) / 2)
            times_s, spent_s, cpu_s = self._worker.ask("turn", seconds, expected_s=seconds)
            self._joules += joules()
            self._times_s += times_s
            self._spent_s += spent_s
            self._cpu_s += cpu_s

    def finish(self) -> None:
        assert self._worker
        row, peak_bytes = self.row, self._worker.ask("peak_bytes")
        row.peak_memory_mb = peak_bytes and peak_bytes / 1e6
        row.runs, times_ms = len(self._times_s), 1000 * np.array(self._times_s)
        row.p50_ms, row.p95_ms, row.p99_ms = np.percentile(times_ms, (50, 95, 99)).tolist()
        row.samples_per_s = 1000 * self._rules.batch / float(times_ms.mean())
        row.cores_used = self._cpu_s / self._spent_s
        watts = self._gpu_watts() if row.device == "cuda" else self._joules / self._spent_s
        row.energy_mj = 1000 * watts / row.samples_per_s if watts else None

    def _gpu_watts(self) -> float | None:
        """In a stretch of its own, since NVML's readings lag by more than a turn."""
        worker = self._worker
        assert worker
        with suppress(nvml.UnavailableError):
            usage = nvml.usage_under(lambda: worker.ask("turn", min(TURN_S, self._rules.seconds)))
            if usage.energy_per_call_mj:
                return usage.energy_per_call_mj * usage.calls / usage.seconds / 1000
        return None

    def _samples_outputs(self, parts: Sequence[Tensors]) -> list[list[np.ndarray]]:
        if not (found := self._subject.unstacked(parts, self._rules.batch)):
            raise WorkerError("Its outputs do not have the model's shapes.")
        return found

    def _check_answers(self, batches: int) -> None:
        """These runs also warm it up: some runtimes plan their memory on the second."""
        assert self._worker
        model, expected = self._subject.model, self._subject.expected
        replies = (self._worker.ask("timed_outputs", index) for index in range(batches))
        outputs = [each for x in replies for each in self._samples_outputs(x)][: len(expected)]
        with np.errstate(all="ignore"):
            found = agreement(model, expected, [answer(model, each) for each in outputs])
        is_finite = all(np.isfinite(x).all() for each in outputs for x in each)
        self.row.agreement = found.share if is_finite else 0
        self.row.answers_differ = found.is_broken or not is_finite

    def score(self, labelled: Labelled) -> None:
        """cugemm does all but the network, so every entry has the same pre- and post-processing."""
        worker, samples, batch = self._worker, labelled.samples, self._rules.batch
        assert worker

        def outputs() -> Iterator[list[np.ndarray]]:
            for first in range(0, samples.count, batch):
                some = [samples.read(at) for at in range(samples.count)[first : first + batch]]
                inputs = [*self._subject.stacked(some, batch).values()]
                yield from self._samples_outputs(worker.ask("outputs", inputs))[: len(some)]

        scores = score_outputs(self._subject.model, labelled, outputs())
        if isinstance(scores, DetectorScores):
            self.row.accuracy = {"map50": scores.overall.ap50, "map": scores.overall.ap}
        else:
            found = scores.confusion
            self.row.accuracy = {"top1": found.top1, "macro_f1": found.macro_f1}
