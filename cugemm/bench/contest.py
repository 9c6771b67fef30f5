"""One comparison: every entry starts in a fresh process, and then they take turns."""

import time
from collections.abc import Collection, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from cugemm.bench import machine
from cugemm.bench.entries import OURS, PEERS, Entry, chosen_peers, own_entry, peer_entries
from cugemm.bench.process import Worker, WorkerError
from cugemm.bench.report import Report, Row
from cugemm.bench.runtimes import Setup, Tensors
from cugemm.bench.store import Store, size_bytes
from cugemm.bench.subject import Subject
from cugemm.errors import InputError
from cugemm.graph.model import load_model
from cugemm.runtime import nvml
from cugemm.runtime.cpu.threads import usable_cores
from cugemm.session import Session
from cugemm.tasks.agreement import agreement, answer
from cugemm.tasks.evaluation import DetectorScores, score_outputs
from cugemm.tasks.labelled import Labelled

_TURN_S = 0.2
_FEWEST_ROUNDS = 4
_FEWEST_CORES_USED = 0.8  # by a runtime that has the machine to itself
_MOST_BATCH_VALUES = 2**28  # 1 GiB as float32, in each process


@dataclass(frozen=True)
class Rules:
    kernels: Sequence[str] = ("auto",)
    peers: Collection[str] | None = None  # by default, all that are installed
    threads: int | None = None  # by default, every usable core
    batch: int = 1
    seconds: float = 2  # of timing, for each entry
    timeout_s: float = 300  # for any one step of an entry
    left_out: Collection[str] = ()  # names of rows


class _Contestant:
    """An entry's process and its row. After a failure the row says why, and the rest go on."""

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
            joules, seconds = machine.energy_meter(), max(seconds, min(until_s, _TURN_S) / 2)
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
            usage = nvml.usage_under(lambda: worker.ask("turn", min(_TURN_S, self._rules.seconds)))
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


def _own_entries(store: Store, rules: Rules) -> list[Entry]:
    """Running each here finds what `auto` comes to, and fills the cache of compiled kernels."""
    subject, entries = store.subject, []
    for kernel in rules.kernels:
        path = store.file_for(own_entry(kernel), rules.batch, rules.timeout_s)
        assert path
        with Session(load_model(path), kernel, rules.threads) as session:
            session.run(subject.stacked(subject.timed_samples, rules.batch))
        entries.append(own_entry(session.kernel))
    return list(dict.fromkeys(entries))


def _prepared(store: Store, rules: Rules) -> list[_Contestant]:
    subject, peers = store.subject, chosen_peers(rules.peers)
    most = _MOST_BATCH_VALUES // sum(port.size for port in subject.model.inputs)
    if rules.batch > max(most, 1):
        raise InputError(f"A batch of {rules.batch} is over 1 GiB. Give at most {max(most, 1)}.")
    ours = _own_entries(store, rules)
    devices = {entry.device for entry in ours}
    has_int8 = any(entry.precision == "INT8" for entry in ours)
    contestants = []
    for entry in (*ours, *peer_entries(peers, devices, rules.batch, has_int8)):
        if replace(entry, is_split=False).name in rules.left_out:
            continue
        each = _Contestant(entry, subject, rules)
        with each.guarded():
            each.path = store.file_for(entry, 1 if entry.is_split else rules.batch, rules.timeout_s)
        if each.path or each.row.error:
            contestants.append(each)
    return contestants


def _notes(subject: Subject, rules: Rules, rows: Sequence[Row]) -> Iterator[str]:
    if any(row.device == "cpu" and (row.cores_used or 1) < _FEWEST_CORES_USED for row in rows):
        yield "The machine was busy, so these times cannot be trusted. Repeat this when it is idle."
    if not subject.samples.files:
        yield (
            "Speed only: with no --calib, the inputs and any calibration are synthetic. Real data "
            "can change cugemm's time, since it decides which layers get 16 bits."
        )
    if not subject.model.files:
        yield (
            "The peers' float model was recovered from this INT8 file, and may have more steps "
            "than the original. For the fairest figures, give FLOAT.onnx --int8 INT8.onnx."
        )
    if subject.is_scored_on_its_calibration:
        yield "The samples that are scored also calibrate, which flatters INT8. Give other --calib."
    if rules.threads and rules.threads > usable_cores():
        yield f"Only {usable_cores()} cores are usable, so every runtime got that many threads."
    if rules.peers is None and all(row.runtime == OURS for row in rows):
        yield "No peer is installed. Run `pip install onnxruntime openvino nncf`."
    for name in sorted(set(rules.peers or ()) - {row.runtime for row in rows}):
        yield f"{PEERS[name]} is not timed on the device that these kernels use."


def prepare(store: Store, rules: Rules) -> list[str]:
    """Only make the files that `compare` needs. Gives a line for each failure."""
    return [each.row.remark for each in _prepared(store, rules) if each.row.error]


def compare(store: Store, rules: Rules) -> Report:
    subject, threads = store.subject, min(rules.threads or usable_cores(), usable_cores())
    contestants = _prepared(store, rules)
    batches = store.batch_files(subject.timed_samples, rules.batch)
    rounds = max(_FEWEST_ROUNDS, round(rules.seconds / _TURN_S))

    def running() -> Iterator[_Contestant]:
        return (each for each in contestants if not each.row.error)

    store.tell("Timing")
    with ExitStack() as processes:
        for each in running():
            processes.callback(each.close)
            with each.guarded():
                each.start(threads, batches)
        for finished in range(1, 1 + rounds):
            for each in running():
                with each.guarded():
                    each.take_turn(rules.seconds * finished / rounds)
        for each in running():
            with each.guarded():
                each.finish()
                if subject.labelled:
                    store.tell(f"Scoring {each.row.name}")
                    each.score(subject.labelled)
    rows = [each.row for each in contestants]
    inputs = {port.name: port.shape for port in subject.model.inputs}
    notes = list(_notes(subject, rules, rows))
    return Report(inputs, rules.batch, threads, machine.processor(), notes, rows)
