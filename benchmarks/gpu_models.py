"""Any quantized models on a GPU, within a time limit: their bytes, their times and their profiles.

    python -m benchmarks.gpu_models a.int8.onnx b.int8.onnx -o report.json

Each model has a process of its own, so a failure costs only that model. First all check the
fastest family, then they take turns to be timed, and then they check the other families.
"""

import json
import multiprocessing
import time
from collections.abc import Callable, Sequence
from functools import cache, partial
from multiprocessing.pool import Pool
from pathlib import Path
from typing import Any

import click
import numpy as np

from benchmarks.gpu_stages import (
    BATCHES,
    INT8_VARIANTS,
    backend_for,
    blotches,
    byte_check,
    unsuited,
)
from cugemm.files import atomic_write
from cugemm.graph.layers import AnchorHead
from cugemm.graph.model import load_model
from cugemm.runtime.cuda import CudaBackend, sweep
from cugemm.runtime.cuda.network import DeviceNetwork
from cugemm.runtime.cuda.program import CudaProgram
from cugemm.runtime.lowering import lower
from cugemm.runtime.program import Detect, Program, picture_tensor
from cugemm.runtime.reference import ReferenceProgram
from cugemm.timing import seconds_of

Record = dict[str, Any]

REPEATS = 30
PICTURES = 29  # three full batches, and one with empty places
_TIMING_LIMIT_S = 4  # for one model
_CONFIDENCE = 0.05


class Subject:
    """A model, two samples for it, and what the reference makes of the first."""

    def __init__(self, path: Path) -> None:
        model = load_model(path)
        self.plan = plan = lower(model, [port.shape for port in model.inputs_at(None)])
        random = np.random.default_rng(0)
        self.inputs = [random.random((2, *port.shape), np.float32) for port in plan.inputs]
        self.request: Detect | None = None
        if (ingest := plan.picture_ingest) and model.takes_pictures:
            size, table = ingest.target.shape[:2], model.pixel_values
            objectness = isinstance(model.head, AnchorHead)
            self.request = Detect(
                size, table, _CONFIDENCE, objectness, channels_last=ingest.channels_last
            )
            self.pictures = [blotches(0, size), blotches(1, (333, 500))]
            planes = np.concatenate([picture_tensor(each, size, table) for each in self.pictures])
            self.inputs = [planes.transpose(0, 2, 3, 1).copy() if ingest.channels_last else planes]
        reference = ReferenceProgram(plan)
        self.layers, self.outputs = reference.trace(self.batch(1)), reference.run(self.batch(1))
        self.programs: dict[str, tuple[CudaBackend, CudaProgram]] = {}

    def batch(self, size: int) -> list[np.ndarray]:
        return [each[np.arange(size) % 2] for each in self.inputs]

    def picture_call(self, program: Program, count: int) -> Callable[[], list[np.ndarray]]:
        assert self.request
        method = program.detect if self.plan.is_detector else program.run_pictures
        return partial(method, [self.pictures[index % 2] for index in range(count)], self.request)


_subject = cache(Subject)


def _compared(
    what: str, actual: Sequence[np.ndarray], expected: Sequence[np.ndarray]
) -> list[Record]:
    return [byte_check(what, *pair) for pair in zip(actual, expected, strict=True)]


def check(path: Path, variant: str, thorough: bool) -> Record:
    """Every layer and output. With `thorough`, also the largest batch and the picture path."""
    if reason := unsuited(variant):
        return {"skipped": reason}
    subject, backend = _subject(path), backend_for(variant)
    program = backend.compile(subject.plan)
    subject.programs[variant] = (backend, program)
    traced = program.trace(subject.batch(1))
    checks = [byte_check(name, traced[name], values) for name, values in subject.layers.items()]
    checks += _compared("output", program.run(subject.batch(1)), subject.outputs)
    if thorough:
        seconds = program.run([each[1:] for each in subject.inputs])
        pairs = [np.concatenate(pair) for pair in zip(subject.outputs, seconds, strict=True)]
        expected = [pair[np.arange(BATCHES[-1]) % 2] for pair in pairs]
        checks += _compared(
            f"batch {BATCHES[-1]}", program.run(subject.batch(BATCHES[-1])), expected
        )
    if thorough and subject.request:
        if subject.plan.is_detector:
            kept = Program.detect(program, subject.pictures, subject.request)
            expected = [kept[index % 2] for index in range(PICTURES)]
        else:
            expected = [pair[np.arange(PICTURES) % 2] for pair in pairs]
        checks += _compared("pictures", subject.picture_call(program, PICTURES)(), expected)
    return next((each for each in checks if "fault" in each), {"same_bytes": len(checks)})


def _launch_times(subject: Subject, backend: CudaBackend, batch: int) -> list[Record]:
    """Each launch alone, repeated back to back, so with its operands in the caches."""
    launches = backend.planner.launches(subject.plan, batch)
    with backend.driver.active():
        stream = backend.driver.stream()
        network = DeviceNetwork(backend.driver, stream, launches, batch, keeps_layers=True)
        for port, values in zip(subject.plan.inputs, subject.batch(batch), strict=True):
            if port in network.ports:
                network.write(network.locate(port), values)
        graphs = [sweep.repeated(call, stream) for call in network.calls]
        times = sweep.median_times_ms(backend, stream, [graph.launch for graph in graphs], 3)
    return [
        {
            "name": launch.name,
            "kernel": launch.kernel.name,
            "tile": str(launch.layout.tile) if launch.layout else "",
            "grid": launch.grid,
            "reads": [f"{view.dtype}{list(view.shape)}" for view in launch.reads],
            "writes": [f"{view.dtype}{list(view.shape)}" for view in launch.writes],
            "time_us": round(1000 * time_ms, 2),
        }
        for launch, time_ms in zip(launches, times, strict=True)
    ]


def _median_ms(call: Callable[[], object], repeats: int) -> float:
    call()
    return 1000 * float(np.median([seconds_of(call) for _ in range(repeats)]))


def measure(path: Path, variant: str) -> Record:
    """The network on the GPU's clock, and pictures to results on the host's."""
    subject = _subject(path)
    backend, program = subject.programs[variant]
    record: Record = {"gpu": backend.gpu.name, "launches": program.launches}
    for size in BATCHES:
        times = program.replay_ms(subject.batch(size), REPEATS)
        record[f"batch_{size}_ms"] = float(np.median(times))
    if subject.request:
        record["one_picture_ms"] = _median_ms(subject.picture_call(program, 1), REPEATS)
        many = _median_ms(subject.picture_call(program, PICTURES), 1 + REPEATS // 10)
        record["each_of_many_pictures_ms"] = many / PICTURES
    return record | {"profiles": {n: _launch_times(subject, backend, n) for n in BATCHES}}


class Report:
    """Prints each record as it comes, and keeps the file current."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self.records: dict[str, dict[str, Record]] = {}

    def add(self, model: Path, stage: str, result: Any, deadline: float) -> None:
        try:
            record = result.get(max(0, deadline - time.monotonic()))
        except multiprocessing.TimeoutError:
            record = {"skipped": "no time left"}
        except Exception as error:
            record = {"fault": f"{type(error).__name__}: {error}"}
        self.records.setdefault(model.name, {})[stage] = record
        brief = {key: value for key, value in record.items() if key != "profiles"}
        click.echo(f"{model.name}, {stage}: {json.dumps(brief)}")
        with atomic_write(self._path) as file:
            file.write(json.dumps(self.records).encode())


def run_all(workers: dict[Path, Pool], report: Report, seconds: float) -> None:
    deadline = time.monotonic() + seconds
    fastest, *others = INT8_VARIANTS

    def check_all(variant: str, until: float) -> None:
        started = {
            path: worker.apply_async(check, (path, variant, variant == fastest))
            for path, worker in workers.items()
        }
        for path, result in started.items():
            report.add(path, variant, result, until)

    check_all(fastest, deadline - seconds / 4)
    for path, worker in workers.items():
        if "same_bytes" not in report.records[path.name][fastest]:
            continue
        result = worker.apply_async(measure, (path, fastest))
        report.add(path, "times", result, min(deadline, time.monotonic() + _TIMING_LIMIT_S))
    for variant in others:
        check_all(variant, deadline)


@click.command(help=__doc__)
@click.argument("models", nargs=-1, required=True, type=click.Path(exists=True, path_type=Path))
@click.option("-o", "--output", type=Path, default="gpu-models.json", show_default=True)
@click.option("--seconds", type=float, default=58, show_default=True, help="The time limit.")
def main(models: tuple[Path, ...], output: Path, seconds: float) -> None:
    workers = {path: multiprocessing.get_context("spawn").Pool(1) for path in models}
    report = Report(output)
    try:
        run_all(workers, report, seconds)
    finally:
        for worker in workers.values():
            worker.terminate()
    if any("fault" in record for each in report.records.values() for record in each.values()):
        raise SystemExit(1)


if __name__ == "__main__":
    main()
