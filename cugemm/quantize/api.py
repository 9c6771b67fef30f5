"""`cugemm.quantize_onnx`: from the user's files and options to a judged QDQ file."""

import os
import sys
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from tempfile import TemporaryDirectory

import onnx

from cugemm.errors import InputError, ModelError
from cugemm.files import atomic_write
from cugemm.graph.export import to_onnx
from cugemm.graph.model import Model, load_model
from cugemm.quantize.config import Config, read_config
from cugemm.quantize.options import DEFAULT_METHOD, Options
from cugemm.quantize.quantizer import Quantization, quantize_model
from cugemm.quantize.report import Ranked
from cugemm.quantize.verdict import Verdict, judge
from cugemm.tasks.overrides import Columns, Names, Numbers, override
from cugemm.tasks.samples import Samples, Source, open_samples, sized_for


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
