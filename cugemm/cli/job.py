"""What `run` does with each picture, window or tensor."""

import time
import zipfile
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from cugemm.cli import measure
from cugemm.cli.outputs import Inputs, Targets, writing
from cugemm.cli.printing import Printer
from cugemm.cli.tensors import Tensors
from cugemm.cli.terminal import describe, notice
from cugemm.cli.workers import Workers
from cugemm.files import atomic_write
from cugemm.session import Session
from cugemm.tasks.classify import ClassFinder
from cugemm.tasks.detect import Detections
from cugemm.tasks.inputs import input_picture
from cugemm.tasks.predictors import Result, sample_batches
from cugemm.tasks.records import Record, result_record, yolo_text
from cugemm.tasks.samples import open_samples

_PROFILE_REPEATS = 10
_WHOLE_PATHS = {"detect": "picture_to_boxes", "classify": "picture_to_classes"}


class Outcome(NamedTuple):
    record: Record
    result: Result | None  # None for a model with raw outputs
    outputs: Tensors  # the network's, if they were needed


@dataclass
class Job:
    workers: Workers
    printer: Printer
    conf: float
    iou: float
    inputs: Inputs
    bench_runs: int | None
    profile: bool
    read_nvml: bool
    dump_folder: Path | None
    finished: int = 0
    failures: int = 0
    measured: bool = False

    @property
    def session(self) -> Session:
        return self.workers.session

    def fail(self, source: object, error: Exception) -> None:
        name = f"{source}: " if isinstance(error, MemoryError) else ""
        notice(f"Error: {name}{describe(error)}")
        self.failures += 1

    def report_arrays(self, path: Path, target: Path | None) -> None:
        """A result for each sample or window in a file; `target` gets all their outputs."""
        model, kept = self.session.model, []
        is_measuring = self.bench_runs or self.profile or self.dump_folder
        with open_samples(path, model) as samples:
            headings = (
                {"source": str(path), "index": index}
                | ({"start": samples.starts[index]} if samples.starts else {})
                for index in range(samples.count)
            )
            if model.task == "series" and not is_measuring:
                batches = (
                    self._report_windows(headings, x) for x in sample_batches(model, samples)
                )
            else:
                singles = ([x[port.name] for port in model.inputs] for x in samples.batches(1))
                batches = (self.report(next(headings), None, x, Targets()) for x in singles)
            for outputs in batches:
                kept += [[*map(np.atleast_1d, outputs)]] if target else []
        if target:
            self._save_tensors([np.concatenate(each) for each in zip(*kept, strict=True)], target)
            notice(f"Wrote {target}")

    def _report_windows(self, headings: Iterator[Record], windows: Tensors) -> Tensors:
        start, count = time.perf_counter(), len(windows[0])
        outputs = self.session.run(windows)
        results = ClassFinder.of(self.session.model).find_each(outputs[0].reshape(count, -1))
        time_s = (time.perf_counter() - start) / count
        for result in results:
            self.printer.print(self._outcome(next(headings), None, result, [], time_s).record)
        self.finished += count
        return outputs

    def report(
        self, heading: Record, picture: np.ndarray | None, tensors: Tensors | None, targets: Targets
    ) -> Tensors:
        """Run on the tensors if there are any, else on the picture; save, measure and print.

        Returns the network's outputs, if they were needed.
        """
        session = self.session
        if picture is None and tensors and session.model.predicts_on_pictures:
            picture = input_picture(session.model, tensors[0][0])
        start = time.perf_counter()
        found = self._infer(session, picture, tensors)
        outcome = self._outcome(heading, picture, *found, time.perf_counter() - start)
        # Printed even if a file cannot be written: the results are still good.
        try:
            self.save(outcome, targets)
            if not self.measured:
                self.measured = True
                outcome.record.update(self._measure(picture, tensors))
        finally:
            self.printer.print(outcome.record)
        self.finished += 1
        return outcome.outputs

    def examine(self, headings: Sequence[Record], pictures: Sequence[np.ndarray]) -> list[Outcome]:
        """Run on a batch of pictures, from any thread."""
        with self.workers.borrowed() as session:
            start = time.perf_counter()
            if session.task == "raw":
                found = [self._infer(session, picture, None) for picture in pictures]
            else:
                found = [(each, []) for each in session.predict(pictures, self.conf, self.iou)]
            time_s = (time.perf_counter() - start) / len(pictures)
        batch = zip(headings, pictures, found, strict=True)
        return [self._outcome(heading, picture, *each, time_s) for heading, picture, each in batch]

    def save(self, outcome: Outcome, targets: Targets) -> None:
        """Write the files, from any thread, and name them in the record."""
        record, result, outputs = outcome
        if targets.labels and isinstance(result, Detections):
            with writing(targets.labels), atomic_write(targets.labels) as file:
                file.write(yolo_text(result).encode())
            record["labels"] = str(targets.labels)
        if not targets.output:
            return
        if result is not None and result.source is not None:
            with writing(targets.output):
                result.save(targets.output)
        else:
            self._save_tensors(outputs, targets.output)
        record["output"] = str(targets.output)

    def _outcome(
        self,
        heading: Record,
        picture: np.ndarray | None,
        result: Result | None,
        outputs: Tensors,
        time_s: float,
    ) -> Outcome:
        record = dict(heading)
        if picture is not None:
            record |= {"width": picture.shape[1], "height": picture.shape[0]}
        record |= {"kernel": self.session.kernel, "time_ms": round(1000 * time_s, 3)}
        if record["source"] is not None and result is not None:
            record |= result_record(result)
        elif record["source"] is not None:
            record["outputs"] = dict(zip(self.session.output_names, outputs, strict=True))
        return Outcome(record, result, outputs)

    def _infer(
        self, session: Session, picture: np.ndarray | None, tensors: Tensors | None
    ) -> tuple[Result | None, Tensors]:
        if tensors is None:
            assert picture is not None
            if session.task != "raw":
                return session.predict(picture, self.conf, self.iou), []
            tensors = [session.preprocess(picture)]
        outputs = session.run(tensors)
        if session.task == "raw":
            return None, outputs
        if picture is None:
            return ClassFinder.of(session.model).find(outputs[0]), outputs
        return session.postprocess(outputs, picture, self.conf, self.iou), outputs

    def _save_tensors(self, outputs: Tensors, target: Path) -> None:
        # np.savez takes names as keywords, and so cannot save an output called `file`.
        with writing(target), atomic_write(target) as file, zipfile.ZipFile(file, "w") as archive:
            for name, values in zip(self.session.output_names, outputs, strict=True):
                with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                    np.save(member, values)

    def _measure(self, picture: np.ndarray | None, given: Tensors | None) -> Record:
        session = self.session
        results: Record = {}
        if not (self.bench_runs or self.profile or self.dump_folder):
            return results
        tensors = [session.preprocess(picture)] if picture is not None and not given else given
        inputs: Any = tensors[0] if tensors and len(tensors) == 1 else tensors
        if self.dump_folder:
            layers = session.trace(inputs)
            measure.dump_layers(layers, self.dump_folder, self.inputs)
            notice(f"Wrote {len(layers)} layers to {self.dump_folder}")
        calls: dict[str, Any] = {"network": lambda: session.run(inputs)}
        if given is None and session.model.predicts_on_pictures:
            label = _WHOLE_PATHS.get(session.task, "picture_to_result")
            calls[label] = lambda: self._infer(session, picture, None)
        if self.bench_runs:
            results["bench"] = {
                name: measure.bench(call, self.bench_runs) for name, call in calls.items()
            }
        if self.profile:
            profile = session.profile(inputs, self.bench_runs or _PROFILE_REPEATS)
            if self.read_nvml:
                facts = measure.gpu_usage([*calls.values()][-1])
                profile = replace(profile, facts=(*profile.facts, *facts))
            results["profile"] = asdict(profile) if self.printer.as_json else profile
        return results
