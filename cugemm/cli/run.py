"""`cugemm run`, which is also `cugemm-run`."""

import math
import time
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import click
import numpy as np

from cugemm.cli import measure
from cugemm.cli.options import PATH, imgsz_option, json_option, kernel_option, threads_option
from cugemm.cli.outputs import Found, Inputs, check_folder, picture_outputs, writing
from cugemm.cli.terminal import describe, notice, say, say_json
from cugemm.errors import InputError
from cugemm.graph.model import load_model
from cugemm.runtime.backends import cuda_kernel_for
from cugemm.session import Session, check_thresholds
from cugemm.tasks.detect import DEFAULT_CONF, DEFAULT_IOU, Detections
from cugemm.tasks.pictures import find_pictures, load_picture

_PROFILE_REPEATS = 10


@click.command(short_help="Find objects in pictures, or time a model.")
@click.argument("sources", nargs=-1, type=PATH, metavar="[SOURCE]...")
@click.option("-m", "--model", "model_path", type=PATH, required=True, help="The ONNX file.")
@kernel_option
@click.option(
    "-o",
    "--output",
    metavar="PATH",
    help="The labelled picture, or a folder for them. The default is NAME_pred beside each.",
)
@click.option("--conf", default=DEFAULT_CONF, show_default=True, help="Keep scores above this.")
@click.option(
    "--iou",
    default=DEFAULT_IOU,
    show_default=True,
    help="Of two boxes in a class that overlap by more, drop the worse.",
)
@json_option
@imgsz_option
@threads_option
@click.option("--bench", type=click.IntRange(min=1), metavar="N", help="Time N more runs.")
@click.option("--profile", is_flag=True, help="Time each layer.")
@click.option("--cuda-profile", is_flag=True, help="--profile on a GPU, with power and energy.")
@click.option("--input-bin", type=PATH, help="A raw float32 tensor to use as the model's input.")
@click.option("--dump-layers", type=PATH, metavar="DIR", help="Save each layer's values as .npy.")
def run(
    sources: tuple[Path, ...],
    model_path: Path,
    kernel: str,
    output: str | None,
    conf: float,
    iou: float,
    as_json: bool,
    imgsz: tuple[int, int] | None,
    threads: int | None,
    bench: int | None,
    profile: bool,
    cuda_profile: bool,
    input_bin: Path | None,
    dump_layers: Path | None,
) -> None:
    """Find objects in pictures, or in folders of them, and write labelled copies.

    With --json, pictures are written only if -o is given.
    """
    profile = profile or cuda_profile
    if not (sources or input_bin or bench or profile):
        raise click.UsageError("Give a picture or a folder, or a tensor with --input-bin.")
    if output in ("", "-") or (output and not (sources or input_bin)):
        raise click.UsageError("-o needs a path, and a picture to label.")
    check_thresholds(conf, iou)
    pictures, failures = _find(sources)
    if sources and not pictures:
        raise click.exceptions.Exit(1)
    if len(pictures) > 1 and (input_bin or dump_layers):
        option = "--input-bin" if input_bin else "--dump-layers"
        raise InputError(f"{option} is for one picture, not {len(pictures)}. Give just one.")
    if dump_layers:
        check_folder(dump_layers)

    inputs = Inputs([model_path, *(each.path for each in pictures), *filter(None, [input_bin])])
    drawn = pictures or ([Found(input_bin, Path())] if input_bin else [])
    targets: Sequence[Path | None] = [None] * max(1, len(pictures))
    if output or (pictures and not as_json):
        targets = picture_outputs(drawn, output, inputs)

    model = load_model(model_path)
    if cuda_profile:
        kernel = cuda_kernel_for(model, kernel)
    with Session(model, kernel, threads, imgsz) as session:
        if pictures or output:
            session.picture_size()  # A model that takes no pictures is refused once, not for each.
        job = _Job(session, conf, iou, as_json, inputs, bench, profile, cuda_profile, dump_layers)
        given = _read_tensor(input_bin, session) if input_bin else None
        if given is not None and session.task == "detect":
            _note_wrong_range(given, model.pixel_values)
        if not pictures:
            tensor = _noise(session) if given is None else given
            picture = _as_picture(tensor, model.pixel_values) if session.task == "detect" else None
            job.report(input_bin, picture, tensor, targets[0])
            return
        for found, target in zip(pictures, targets, strict=True):
            try:
                job.report(found.path, load_picture(found.path), given, target)
            except (InputError, MemoryError) as error:
                name = f"{found.path}: " if isinstance(error, MemoryError) else ""
                notice(f"Error: {name}{describe(error)}")
                failures += 1
    if failures and max(len(sources), len(pictures)) > 1:
        notice(f"{failures} failed, {job.finished} done.")
    if failures:
        raise click.exceptions.Exit(1)


def _find(sources: Sequence[Path]) -> tuple[list[Found], int]:
    """The pictures, and how many sources had none."""
    pictures: dict[Path, Found] = {}
    failures = 0
    for source in sources:
        try:
            for path in find_pictures(source):
                pictures.setdefault(path, Found(path, path.relative_to(source).parent))
        except InputError as error:
            notice(f"Error: {error}")
            failures += 1
    return list(pictures.values()), failures


@dataclass
class _Job:
    session: Session
    conf: float
    iou: float
    as_json: bool
    inputs: Inputs
    bench_runs: int | None
    profile: bool
    read_nvml: bool
    dump_folder: Path | None
    finished: int = 0
    measured: bool = False

    def report(
        self,
        source: Path | None,
        picture: np.ndarray | None,
        tensor: np.ndarray | None,
        target: Path | None,
    ) -> None:
        """Run on the tensor if there is one, else on the picture; print, and save to `target`."""
        record: dict[str, Any] = {"source": source and str(source)}
        if picture is not None:
            record |= {"width": picture.shape[1], "height": picture.shape[0]}
        start = time.perf_counter()
        result = self._infer(picture, tensor)
        time_ms = (time.perf_counter() - start) * 1000
        record |= {"kernel": self.session.kernel, "time_ms": round(time_ms, 3)}
        if source is not None and isinstance(result, Detections):
            record["detections"] = _detection_records(result)
        elif source is not None:
            record["outputs"] = dict(zip(self.session.output_names, result, strict=True))
        # Printed even if the picture cannot be written: the detections are still good.
        try:
            if target is not None and isinstance(result, Detections):
                with writing(target):
                    result.save(target)
                record["output"] = str(target)
            if not self.measured:
                self.measured = True
                record |= self._measure(picture, tensor)
        finally:
            say_json(record) if self.as_json else _say_record(record)
        self.finished += 1

    def _infer(self, picture: np.ndarray | None, tensor: np.ndarray | None) -> Any:
        if tensor is None and picture is not None:
            return self.session.predict(picture, self.conf, self.iou)
        outputs = self.session.run(tensor)
        if picture is None:
            return outputs
        return self.session.postprocess(outputs, picture, self.conf, self.iou)

    def _measure(self, picture: np.ndarray | None, given: np.ndarray | None) -> dict[str, Any]:
        session = self.session
        results: dict[str, Any] = {}
        if not (self.bench_runs or self.profile or self.dump_folder):
            return results
        tensor = session.preprocess(picture) if given is None and picture is not None else given
        if self.dump_folder:
            layers = session.trace(tensor)
            measure.dump_layers(layers, self.dump_folder, self.inputs)
            notice(f"Wrote {len(layers)} layers to {self.dump_folder}")
        calls = {"network": lambda: session.run(tensor)}
        if given is None:
            calls["picture_to_boxes"] = lambda: self._infer(picture, None)
        if self.bench_runs:
            results["bench"] = {
                name: measure.bench(call, self.bench_runs) for name, call in calls.items()
            }
        if self.profile:
            profile = session.profile(tensor, self.bench_runs or _PROFILE_REPEATS)
            if self.read_nvml:
                facts = measure.gpu_usage(calls.get("picture_to_boxes", calls["network"]))
                profile = replace(profile, facts=(*profile.facts, *facts))
            results["profile"] = asdict(profile) if self.as_json else profile
        return results


def _detection_records(found: Detections) -> list[dict[str, Any]]:
    return [
        each._asdict() | {"score": round(each.score, 6), "box": [round(at, 2) for at in each.box]}
        for each in found
    ]


def _say_record(record: dict[str, Any]) -> None:
    size = f"{record['width']}x{record['height']}, " if "width" in record else ""
    line = f"{record['source'] or 'random input'}: {size}kernel {record['kernel']}"
    line += f", inference {record['time_ms']:.1f} ms"
    if "detections" in record:
        count = len(record["detections"])
        line += f", {count or 'no'} detection{'' if count == 1 else 's'}"
    say(line + (f" -> {record['output']}" if "output" in record else ""))
    detections = record.get("detections", ())
    name_width = max((len(each["name"]) for each in detections), default=0)
    for each in detections:
        box = ", ".join(f"{at:.0f}" for at in each["box"])
        say(f"  {each['name']:{name_width}}  {each['score']:.3f}  [{box}]")
    for name, values in record.get("outputs", {}).items():
        say(f"  {name} {list(values.shape)}: {values.min():.6g} to {values.max():.6g}")
    if "bench" in record:
        measure.say_bench(record["bench"])
    if "profile" in record:
        measure.say_profile(record["profile"])


def _input_shape(session: Session) -> tuple[int, ...]:
    if len(session.inputs) != 1:
        raise InputError(f"The model has {len(session.inputs)} inputs. Use Session.run in Python.")
    (shape,) = session.inputs.values()
    return (1, *shape)


def _noise(session: Session) -> np.ndarray:
    return np.random.default_rng(0).random(_input_shape(session), np.float32)


def _read_tensor(path: Path, session: Session) -> np.ndarray:
    shape = _input_shape(session)
    size_bytes = 4 * math.prod(shape)
    with path.open("rb") as file:
        data = file.read(size_bytes + 1)
    if len(data) != size_bytes:
        size = f"more than {size_bytes:,}" if len(data) > size_bytes else f"{len(data):,}"
        raise InputError(
            f"{path}: {size} bytes, but the input {list(shape)} in float32 is {size_bytes:,}. "
            "Write it with tensor.astype('float32').tofile(), and give its size with --imgsz."
        )
    tensor = np.frombuffer(data, "<f4").reshape(shape)
    if not np.isfinite(tensor).all():
        raise InputError(f"{path}: holds NaN or infinity. Write finite little-endian float32.")
    return tensor


def _note_wrong_range(tensor: np.ndarray, pixel_values: np.ndarray) -> None:
    """Pixels that were never scaled would otherwise just give no boxes."""
    low, high = pixel_values.min(), pixel_values.max()
    overshoot = (high - low) / 4  # as much as cubic resizing can add
    if tensor.min() < low - overshoot or tensor.max() > high + overshoot:
        notice(
            f"The tensor runs from {tensor.min():.4g} to {tensor.max():.4g}, but this model takes "
            f"{low:.4g} to {high:.4g}, so its boxes may be wrong. Scale the tensor."
        )


def _as_picture(tensor: np.ndarray, pixel_values: np.ndarray) -> np.ndarray:
    """The picture that a detector's input stands for."""
    planes = [
        np.interp(plane, values, np.arange(256))
        for plane, values in zip(tensor[0], pixel_values, strict=True)
    ]
    return np.stack(planes, axis=-1).round().astype(np.uint8)
