"""Making the file that each entry runs, and keeping those that took time to make."""

import hashlib
import shutil
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing, contextmanager, suppress
from functools import cache, cached_property
from importlib.metadata import distributions
from itertools import count, islice
from pathlib import Path
from tempfile import TemporaryDirectory

import onnx

import cugemm
from cugemm.bench import graphs
from cugemm.bench.entries import OURS, Entry
from cugemm.bench.machine import processor
from cugemm.bench.process import Worker
from cugemm.bench.runtimes import write_tensors
from cugemm.bench.subject import Subject
from cugemm.graph.export import to_onnx
from cugemm.graph.model import Model, load_model
from cugemm.quantize.options import Options
from cugemm.quantize.quantizer import quantize_model, split_samples
from cugemm.runtime.backends import open_backend
from cugemm.tasks.samples import Sample, evenly_spread

_USUAL_SAMPLES = 128  # of cugemm's quantizer, for a file that does not say
_SAMPLES_FOR_SPEED = 16  # A peer's speed does not depend on how well it is calibrated.
_TOOLS = ("onnx", "openvino", "nncf", "torch", "tensorrt", "nvidia_modelopt")  # how names begin


def _digest(parts: Iterable[object]) -> str:
    digest = hashlib.sha256()
    for part in parts:
        digest.update(part if isinstance(part, bytes) else ascii(part).encode())
    return digest.hexdigest()[:16]


@cache
def _tool_versions() -> list[str]:
    found = ((str(each.name).lower().replace("-", "_"), each) for each in distributions())
    return sorted({f"{name} {each.version}" for name, each in found if name.startswith(_TOOLS)})


def _gpu_name() -> str:
    with closing(open_backend("cuda-fp32")) as backend:
        return backend.gpu.name  # type: ignore[attr-defined]


class Store:
    """A kept file's folder is named for all that went into the file, so none is ever stale."""

    def __init__(
        self, subject: Subject, scratch: Path, keep: Path, tell: Callable[[str], None]
    ) -> None:
        self.subject, self.tell = subject, tell
        self._scratch, self._keep, self._numbers = scratch, keep, count()
        self._graphs: dict[object, Path | None] = {}
        self._calibrations: dict[int, list[Path]] = {}

    def file_for(self, entry: Entry, batch: int, timeout_s: float) -> Path | None:
        """None if the entry has no graph that takes this batch."""
        if entry.runtime == OURS:
            return self._own_int8 if entry.precision == "INT8" else self._own(self.subject.model)
        if not entry.converter:
            return self._graph(entry, batch)
        calibrates = entry.precision == "INT8"
        causes = [*self._model_causes, batch, entry.converter, _tool_versions()]
        causes.append(_gpu_name() if entry.device == "cuda" else processor())
        causes += [self._sample_causes, self._peer_indices] if calibrates else []
        path = self._kept_path(entry, causes)
        if not path.exists():
            if (source := self._graph(entry, batch)) is None:
                return None
            self.tell(f"{'Quantizing' if calibrates else 'Converting'} for {entry.name}")
            calibration = self._calibration(batch) if calibrates else []
            with _whole_folder(path) as target, closing(Worker(timeout_s)) as worker:
                worker.ask("convert", entry.runtime, entry.converter, source, target, calibration)
        return path

    def batch_files(self, samples: Iterable[Sample], batch: int) -> list[Path]:
        """The samples in whole batches."""
        paths, waiting = [], iter(samples)
        while some := list(islice(waiting, batch)):
            paths.append(write_tensors(self._new_path(".npz"), self.subject.stacked(some, batch)))
        return paths

    def _new_path(self, suffix: str) -> Path:
        return self._scratch / f"{next(self._numbers)}{suffix}"

    def _saved(self, proto: onnx.ModelProto) -> Path:
        onnx.save(proto, path := self._new_path(".onnx"))
        return path

    def _graph(self, entry: Entry, batch: int) -> Path | None:
        make, model = graphs.float_graph, self.subject.model
        if entry.is_same_file:
            make, model = graphs.as_given, self._int8_model
        elif entry.precision == "FP16" and entry.runtime != "torch":  # which reads it through us
            make = graphs.half_graph
        if (make, batch) not in self._graphs:
            proto = make(model, batch)
            self._graphs[make, batch] = proto and self._saved(proto)
        return self._graphs[make, batch]

    def _own(self, model: Model) -> Path:
        """The user's file if it has this size, so that cugemm's start is the user's own."""
        if len(model.files) == 1 and load_model(model.files[0]).inputs == model.inputs:
            return model.files[0]
        return self._saved(to_onnx(model))

    @cached_property
    def _own_int8(self) -> Path:
        subject = self.subject
        if subject.int8:
            return self._own(subject.int8)
        code = map(Path.read_bytes, sorted(Path(cugemm.__file__).parent.glob("quantize/*.py")))
        causes = [*self._model_causes, subject.model.names, self._sample_causes, *code]
        path = self._kept_path(Entry(OURS, "INT8"), causes)
        if not path.exists():
            self.tell("Quantizing for cugemm")
            done = quantize_model(subject.model, subject.samples, Options())
            with _whole_folder(path) as target:
                onnx.save(to_onnx(done.model), target)
        return path

    @cached_property
    def _model_causes(self) -> list[object]:
        model, int8 = self.subject.model, self.subject.int8
        files = model.files or (int8.files if int8 else ())
        return [_digest(map(Path.read_bytes, files)), [port.shape for port in model.inputs]]

    @cached_property
    def _int8_model(self) -> Model:
        return load_model(self._own_int8)

    @cached_property
    def _sample_causes(self) -> object:
        """Reading every sample would take as long as quantizing does."""
        metadata = self.subject.model.metadata
        files = ((file.resolve(), file.stat()) for file in self.subject.samples.files)
        stamps = [(str(path), status.st_size, status.st_ctime_ns) for path, status in files]
        return (stamps, metadata.preprocessing, metadata.hop, metadata.columns)

    @cached_property
    def _peer_indices(self) -> list[int]:
        """The samples that cugemm calibrates on, or a few of them if nothing is scored."""
        total, is_scored = self.subject.samples.count, self.subject.labelled is not None
        own = self._int8_model.metadata.provenance.get("samples") if is_scored else None
        used, _ = split_samples(total, max(own, 1) if isinstance(own, int) else _USUAL_SAMPLES)
        most = total if is_scored else _SAMPLES_FOR_SPEED
        return [used[at] for at in evenly_spread(len(used), most)]

    def _calibration(self, batch: int) -> list[Path]:
        if batch not in self._calibrations:
            samples = self.subject.readable(self._peer_indices)
            self._calibrations[batch] = self.batch_files(samples, batch)
        return self._calibrations[batch]

    def _kept_path(self, entry: Entry, causes: Iterable[object]) -> Path:
        name = f"{entry.runtime}-{entry.precision}-{_digest([cugemm.__version__, *causes])}"
        return self._keep / name.lower() / f"model{entry.suffix}"


@contextmanager
def _whole_folder(path: Path) -> Iterator[Path]:
    """Gives a place to write `path` and any files beside it. They appear all at once."""
    with TemporaryDirectory(prefix=".partial", dir=path.parents[1]) as temporary:
        (partial := Path(temporary, "files")).mkdir()
        yield partial / path.name
        if not path.exists():
            shutil.rmtree(path.parent, ignore_errors=True)
        with suppress(OSError):  # Another run has just made it.
            partial.rename(path.parent)


def size_bytes(path: Path) -> int:
    """OpenVINO's weights are in a second file."""
    weights = [path.with_suffix(".bin")] if path.suffix == ".xml" else []
    return sum(file.stat().st_size for file in (path, *weights))


@contextmanager
def open_store(subject: Subject, keep: Path | None, tell: Callable[[str], None]) -> Iterator[Store]:
    with TemporaryDirectory(prefix="cugemm-bench-") as scratch:
        if keep:
            keep.mkdir(parents=True, exist_ok=True)
        yield Store(subject, Path(scratch), keep or Path(scratch), tell)
