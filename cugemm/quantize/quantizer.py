"""Quantizing a float ONNX model to a QDQ one."""

import hashlib
import os
import sys
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from pathlib import Path
from tempfile import TemporaryDirectory

import onnx

from cugemm import __version__
from cugemm.errors import InputError, ModelError
from cugemm.files import atomic_write
from cugemm.graph.export import to_onnx
from cugemm.graph.layers import Network
from cugemm.graph.model import Model, load_model
from cugemm.quantize import report
from cugemm.quantize.analysis import Analysis, analyse
from cugemm.quantize.assembly import Assembly
from cugemm.quantize.budgets import Outcome, by_drift, by_metric
from cugemm.quantize.calibration import Calibration, calibrate
from cugemm.quantize.config import Config, Precision, read_config
from cugemm.quantize.groups import scale_groups
from cugemm.quantize.options import DEFAULT_METHOD, Options
from cugemm.quantize.passes import Passes
from cugemm.quantize.precision import Offer, choices, price_of
from cugemm.quantize.progress import progress_bar
from cugemm.quantize.report import Ranked
from cugemm.quantize.verdict import Verdict, judge
from cugemm.tasks.labelled import open_labelled
from cugemm.tasks.overrides import Columns, Names, Numbers, override
from cugemm.tasks.samples import Samples, Source, evenly_spread, open_samples, sized_for

# By default, as many samples as take so many multiply-adds, between these numbers.
_CALIBRATION, _MOST_SAMPLES = (6e10, 128), 1024
_MOST_HELD_OUT = 256
_HELD_OUT_SHARE = 8  # of a small source, one sample in so many is kept for the verdict


@dataclass(frozen=True, eq=False)
class Quantization:
    model: Model  # integer
    network: Network  # the same layers and grids, with the weights from before their rounding
    groups: tuple[tuple[str, ...], ...]  # tensors that share a grid, or together have none
    ranking: tuple[Ranked, ...]
    used: tuple[int, ...]  # the samples that calibrated it
    held_out: tuple[int, ...]  # some that did not
    skipped: tuple[str, ...]  # why, for each picture that could not be read
    unseen: tuple[int, ...]  # the classes that appear in none of the samples used
    misses_max_drop: bool
    lines: tuple[str, ...]  # what was done, for the user


@dataclass(frozen=True, eq=False)
class QuantizedModel:
    proto: onnx.ModelProto = field(repr=False)
    inputs: tuple[Path, ...] = field(repr=False)  # the model's files and all the data
    samples: int  # how many it was calibrated on
    available: int  # how many the calibration source holds
    skipped: tuple[str, ...]  # why, for each picture that could not be read
    ranking: tuple[Ranked, ...] = field(repr=False)  # the most sensitive first
    verdict: Verdict = field(repr=False)
    misses_max_drop: bool

    def save(self, path: str | os.PathLike[str]) -> None:
        path = Path(path)
        try:
            # Resolved first: `new/../input` leads to the input as soon as `new` has been made.
            target = Path(os.path.realpath(path))
            if target.exists() and any(x.exists() and x.samefile(target) for x in self.inputs):
                raise InputError(
                    f"{path} is an input, and is never overwritten. Choose another name."
                )
            with atomic_write(path) as file:
                file.write(self.proto.SerializeToString())
        except OSError as error:
            raise InputError(f"{path}: {error.strerror}. Save somewhere else.") from error


def split_samples(count: int, max_samples: int) -> tuple[list[int], list[int]]:
    """The indices to calibrate on, and others for the verdict. Both span the whole source."""
    spare = min(max(count - max_samples, count // _HELD_OUT_SHARE), _MOST_HELD_OUT)
    chosen = evenly_spread(count, max_samples + spare)
    held_out = {chosen[at] for at in evenly_spread(len(chosen), spare)}
    return [index for index in chosen if index not in held_out], sorted(held_out)


def _choices(
    passes: Passes, analysis: Analysis, assembly: Assembly, options: Options
) -> list[Offer]:
    free = [each for each in analysis.ranges if each.group not in assembly.pinned]
    if options.symmetric and Precision.INT8 not in assembly.pinned.values():
        free.remove(min(free, key=lambda each: each.drift))  # or nothing would be quantized
    prices = (price_of(each.group, passes.shapes, options.symmetric) for each in free)
    return choices(
        [Offer(price, x.drift, frozenset([x.group])) for x, price in zip(free, prices, strict=True)]
    )


def _with_provenance(model: Model, options: Options, samples: int) -> Model:
    """No path and no date, so that the same inputs give the same file."""
    provenance: dict[str, object] = {"cugemm": __version__}
    for source in model.files[:1]:
        with source.open("rb") as file:
            provenance["source_sha256"] = hashlib.file_digest(file, "sha256").hexdigest()
    weights = "per-tensor" if options.per_tensor else "per-channel"
    provenance |= {"method": options.method, "weights": weights, "samples": samples}
    return replace(model, metadata=replace(model.metadata, provenance=provenance))


def _unseen(model: Model, found: Calibration) -> tuple[int, ...]:
    seen = frozenset[int]().union(*(focus.classes for focus in found.focuses.values()))
    return tuple(class_id for class_id in range(len(model.names)) if class_id not in seen)


def quantize_model(
    model: Model, samples: Samples, options: Options, *, progress: bool = False
) -> Quantization:
    """Calibrate a float model, choose its precisions and round it."""
    model = replace(model, network=model.network.with_float_weights())
    asked = Config(rules=options.rules).precisions(model)
    if not scale_groups(model.network):
        raise ModelError("The model has no Conv or Gemm to quantize. Run it as it is.")
    with ExitStack() as stack:
        labelled = None
        if options.data is not None:
            labelled = stack.enter_context(open_labelled(options.data, model, options.split))
        passes = Passes(model, samples, stack.enter_context(progress_bar(progress)))
        limit = options.max_samples or len(passes.affordable(range(_MOST_SAMPLES), *_CALIBRATION))
        indices, held_out = split_samples(samples.count, limit)
        found = calibrate(passes, indices)
        analysis = analyse(passes, found, options)
        assembly = Assembly(analysis, found.patches, asked, options)
        if all(assembly.pinned.get(each.group) == Precision.FLOAT for each in analysis.ranges):
            raise InputError("The config leaves every layer in float. Run the model as it is.")
        offers = _choices(passes, analysis, assembly, options)
        outcome: Outcome
        if labelled is None or options.max_drop is None:
            outcome = by_drift(passes, found.focuses, offers, assembly.network)
        else:
            outcome = by_metric(passes, labelled, options.max_drop, offers, assembly.network)
        network = assembly.network(outcome.promoted)
    ranking = report.ranking(analysis, assembly, outcome.promoted)
    lines = [
        *report.calibration_lines(model, samples, found, analysis, options),
        *report.precision_lines(network, ranking, asked),
        outcome.line,
    ]
    return Quantization(
        model=_with_provenance(replace(model, network=network), options, len(found.focuses)),
        network=assembly.unrounded(outcome.promoted),
        groups=tuple(each.group.tensors for each in analysis.ranges),
        ranking=ranking,
        used=tuple(found.focuses),
        held_out=tuple(held_out),
        skipped=tuple(found.skipped),
        unseen=_unseen(model, found),
        misses_max_drop=outcome.is_over,
        lines=tuple(lines),
    )


def _judged(model: Model, proto: onnx.ModelProto, samples: Samples, done: Quantization) -> Verdict:
    """The verdict is on the file's bytes, read as any user's session will read them."""
    with TemporaryDirectory() as folder:
        size_bytes = (path := Path(folder, "int8.onnx")).write_bytes(proto.SerializeToString())
        saved = load_model(path)
        return judge(
            model,
            saved,
            samples,
            done.held_out,
            done.used,
            size_bytes=size_bytes,
            unseen=done.unseen,
        )


def _tell(lines: Sequence[str]) -> None:
    for line in lines:
        print(line if line.isprintable() else ascii(line), file=sys.stderr)


def quantize_onnx(
    model_path: str | os.PathLike[str],
    calibration: Source,
    *,
    method: str | None = None,
    per_tensor: bool | None = None,
    symmetric: bool = False,
    config: str | os.PathLike[str] | None = None,
    max_drop: float | None = None,
    data: str | os.PathLike[str] | None = None,
    split: str | Sequence[str] | None = None,
    imgsz: int | Sequence[int] | None = None,
    mean: Numbers | None = None,
    std: Numbers | None = None,
    names: Names | None = None,
    bgr: bool | None = None,
    hop: int | None = None,
    columns: Columns | None = None,
    max_samples: int | None = None,
    progress: bool = True,
    print_verdict: bool = True,
) -> QuantizedModel:
    """Quantize a float model; read the result's `verdict`, and call its `save`.

    `calibration` is a folder of pictures, a dataset YAML, a video, a .npy, .npz or CSV file, or
    an array of inputs. At most `max_samples` of them calibrate, evenly spread: by default 128,
    or up to 1024 for a tiny model. `method` is mix,
    minmax, percentile, mse or kl. `config` is a YAML file, which `method` and `per_tensor`
    override. `symmetric` writes the signed form that TensorRT needs. `max_drop` is the most that
    the task's metric may fall on the `split` of labelled `data`; without it the budget is
    drift from the float model's answers. `imgsz` is the side, or the height and width, of the new
    file's input. `mean`, `std`, `names`, `bgr`, `hop` and `columns` are as for `load`. `progress`
    reports on standard error, and ends with the verdict unless `print_verdict` is off.
    """
    settings = Config() if config is None else read_config(Path(config))
    options = Options(
        method=method or settings.method or DEFAULT_METHOD,
        per_tensor=settings.per_tensor if per_tensor is None else per_tensor,
        symmetric=symmetric,
        rules=settings.rules,
        max_samples=max_samples,
        max_drop=max_drop,
        data=data,
        split=split,
    )
    model = load_model(model_path)
    if model.is_quantized:
        raise ModelError(
            f"{model_path}: it is already quantized. Run it, or quantize the float model."
        )
    if imgsz is None:
        model = sized_for(calibration, model)
    model = model.at([port.shape for port in model.inputs_at(imgsz)])
    model = override(model, mean, std, names, bgr, hop, columns)
    with open_samples(calibration, model) as samples:
        done = quantize_model(model, samples, options, progress=progress)
        if progress:
            _tell(done.lines)
        proto = to_onnx(done.model, signed=symmetric)
        verdict = _judged(model, proto, samples, done)
    if progress and print_verdict:
        _tell(verdict.lines())
    given = (*samples.files, *(Path(each) for each in (config, data) if each is not None))
    return QuantizedModel(
        proto=proto,
        inputs=(*model.files, *(file.absolute() for file in given)),
        samples=len(done.used),
        available=samples.count,
        skipped=done.skipped,
        ranking=done.ranking,
        verdict=verdict,
        misses_max_drop=done.misses_max_drop,
    )
