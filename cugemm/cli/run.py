"""`cugemm run`, which is also `cugemm-run`."""

from collections.abc import Sequence
from contextlib import ExitStack, closing
from itertools import groupby
from pathlib import Path
from typing import Any

import click

from cugemm.cli.folders import report_pictures
from cugemm.cli.job import Job
from cugemm.cli.options import (
    PATH,
    imgsz_option,
    json_option,
    kernel_option,
    preprocessing_options,
    threads_option,
)
from cugemm.cli.outputs import Found, Inputs, Targets, check_folder
from cugemm.cli.printing import STANDARD_OUTPUT, csv_columns, open_printer
from cugemm.cli.signals import interrupt, on_stop
from cugemm.cli.sources import find_files, holds_arrays, live_source, recording_target, targets_for
from cugemm.cli.tensors import Tensors, noise, read_tensors
from cugemm.cli.terminal import notice
from cugemm.cli.watching import AlarmRule, parse_alarm, report_stream, report_video
from cugemm.cli.workers import Workers
from cugemm.errors import InputError
from cugemm.graph.model import Model, load_model
from cugemm.runtime.backends import cuda_kernel_for
from cugemm.session import BUNDLED_DETECTOR
from cugemm.tasks.addresses import is_address
from cugemm.tasks.arguments import check_thresholds
from cugemm.tasks.detect import DEFAULT_CONF, DEFAULT_IOU
from cugemm.tasks.inputs import layout_of
from cugemm.tasks.overrides import override
from cugemm.tasks.pictures import load_picture

_SAMPLE_NAME = "synthetic.jpg"  # No such file is read; the labelled picture is named after it.
_SECONDS = click.FloatRange(min=0, min_open=True)
_USUAL_FRAMES = 1000


@click.command(short_help="Run a model on pictures, video, streams or arrays, or time it.")
@click.argument("sources", nargs=-1, metavar="[SOURCE]...")
@click.option(
    "-m",
    "--model",
    "model_path",
    type=PATH,
    default=BUNDLED_DETECTOR,
    help="The ONNX file. The default is the bundled fire and smoke detector.",
)
@kernel_option
@click.option(
    "-o",
    "--output",
    metavar="PATH",
    help="The labelled picture or video, or a folder for them; the default is NAME_pred beside "
    "each. For arrays, or a model with raw outputs, a .npz file for the outputs.",
)
@click.option("--conf", default=DEFAULT_CONF, show_default=True, help="Keep scores above this.")
@click.option(
    "--iou",
    default=DEFAULT_IOU,
    show_default=True,
    help="Of two boxes in a class that overlap by more, drop the worse.",
)
@json_option
@click.option("--csv", "table", type=PATH, metavar="FILE", help="Also write a table; - prints it.")
@click.option("--yolo", type=PATH, metavar="DIR", help="Also write boxes as YOLO label files.")
@click.option(
    "--alarm",
    callback=parse_alarm,
    metavar="K/N",
    help="In video, raise an event when a class is seen in K of the last N frames. "
    "fire,smoke:4/6 watches only those classes.",
)
@click.option("--duration", type=_SECONDS, metavar="S", help="Leave a stream after S seconds.")
@click.option(
    "--give-up",
    type=_SECONDS,
    metavar="S",
    help="Fail when a stream sends no frame for S seconds. By default, one that has worked is "
    "tried for ever.",
)
@imgsz_option
@preprocessing_options
@threads_option
@click.option("--bench", type=click.IntRange(min=1), metavar="N", help="Time N more runs.")
@click.option("--profile", is_flag=True, help="Time each layer.")
@click.option("--cuda-profile", is_flag=True, help="--profile on a GPU, with power and energy.")
@click.option("--input-bin", type=PATH, help="A raw float32 tensor to use as the model's input.")
@click.option("--dump-layers", type=PATH, metavar="DIR", help="Save each layer's values as .npy.")
def run(
    sources: tuple[str, ...],
    model_path: Path,
    kernel: str,
    output: str | None,
    conf: float,
    iou: float,
    as_json: bool,
    table: Path | None,
    yolo: Path | None,
    alarm: AlarmRule | None,
    duration: float | None,
    give_up: float | None,
    imgsz: tuple[int, int] | None,
    overrides: dict[str, Any],
    threads: int | None,
    bench: int | None,
    profile: bool,
    cuda_profile: bool,
    input_bin: Path | None,
    dump_layers: Path | None,
) -> None:
    """Find objects or classes in pictures, folders or videos, and write labelled copies.

    A SOURCE may also be a stream such as rtsp://HOST/PATH, a camera such as 0, or a .npy or .npz
    file of sensor windows or input tensors. A model that is neither a detector nor a classifier
    gives its raw outputs. With --json, --csv or --yolo, and for a stream, labelled copies are
    written only if -o is given. With no SOURCE, it runs on a synthetic picture of a fire.
    """
    profile = profile or cuda_profile
    is_measuring = bool(bench or profile or dump_layers)
    if output in ("", "-"):
        raise click.UsageError("-o needs a path.")
    if output and is_address(output):
        raise click.UsageError("-o writes files, and cannot send a stream. Give a path.")
    if as_json and table == STANDARD_OUTPUT:
        raise click.UsageError("--json and --csv - would both print. Give --csv a file.")
    check_thresholds(conf, iou)
    live = live_source(sources)
    files, failures = ([], 0) if live else find_files(sources)
    if failures and not files:
        raise click.exceptions.Exit(1)
    has_video = bool(live) or any(each.is_video for each in files)
    _check_video_options(
        live, has_video, is_measuring or input_bin, alarm, duration or give_up, yolo
    )
    _check_tensor_options(files, input_bin, dump_layers)

    model = override(load_model(model_path), **overrides)
    has_pictures = bool(live) or not all(map(holds_arrays, files))
    if has_pictures:
        layout_of(model)  # A model that takes no pictures is refused once, not for each.
    _check_task(model, table, yolo, alarm)
    inputs = Inputs([*model.files, *(each.path for each in files), *filter(None, [input_bin])])
    if table and table != STANDARD_OUTPUT:
        inputs.check_output(table, [".csv"])
    uses_sample = not (sources or input_bin) and model.predicts_on_pictures
    if not (sources or input_bin or uses_sample or is_measuring):
        raise click.UsageError("Give a picture, a .npy or .npz file, or a tensor with --input-bin.")
    is_drawn = not (as_json or table or yolo) and bool(files or (uses_sample and not is_measuring))
    if live:
        targets = [Targets(recording_target(model, output, inputs))]
    else:
        read = files or [Found(input_bin or Path(_SAMPLE_NAME), Path())]
        targets = targets_for(model, read, output, yolo, inputs, by_default=is_drawn)
    if cuda_profile:
        kernel = cuda_kernel_for(model, kernel)
    if model.task == "raw" and has_pictures:
        notice(
            "This model is neither a YOLOv5, v8 or 11 detector nor a classifier, so its "
            "outputs are given as raw tensors. Save a picture's with -o NAME.npz."
        )
    pictures = sum(_USUAL_FRAMES if x.is_video else not holds_arrays(x) for x in files)
    columns = csv_columns(model.task, arrays=any(map(holds_arrays, files)), video=has_video)
    is_interrupted = False
    with ExitStack() as stack:
        stack.enter_context(on_stop(interrupt))
        workers = Workers(model, kernel, threads, imgsz, 1 if is_measuring else pictures)
        stack.enter_context(closing(workers))
        printer = stack.enter_context(open_printer(as_json, table, columns))
        job = Job(workers, printer, conf, iou, inputs, bench, profile, cuda_profile, dump_layers)
        job.failures = failures
        given = read_tensors(input_bin, job.session.model) if input_bin else None
        if live:
            is_interrupted = report_stream(job, live, targets[0].output, alarm, duration, give_up)
        elif files:
            _report_files(job, files, targets, given, alarm, is_measuring or bool(given))
        elif uses_sample:
            from cugemm.tasks.synthetic import render_fire  # NumPy's generators are slow to load.

            notice("No SOURCE was given, so this is a synthetic picture, rendered from noise.")
            job.report({"source": "synthetic"}, render_fire(), None, targets[0])
        else:
            heading = {"source": input_bin and str(input_bin)}
            job.report(heading, None, given or noise(job.session.model), targets[0])
    if is_interrupted:
        raise click.Abort
    if job.failures and max(len(sources), len(files)) > 1:
        notice(f"{job.failures} failed, {job.finished} done.")
    if job.failures:
        raise click.exceptions.Exit(1)


def _report_files(
    job: Job,
    files: Sequence[Found],
    targets: Sequence[Targets],
    given: Tensors | None,
    alarm: AlarmRule | None,
    one_at_a_time: bool,
) -> None:
    def is_plain_picture(pair: tuple[Found, Targets]) -> bool:
        return not (one_at_a_time or pair[0].is_video or holds_arrays(pair[0]))

    for are_pictures, pairs in groupby(zip(files, targets, strict=True), is_plain_picture):
        if are_pictures:
            report_pictures(job, [(found.path, target) for found, target in pairs])
            continue
        for found, target in pairs:
            try:
                if found.is_video:
                    report_video(job, found.path, target, alarm)
                elif holds_arrays(found):
                    job.report_arrays(found.path, target.output)
                else:
                    job.report({"source": str(found.path)}, load_picture(found.path), given, target)
            except (InputError, MemoryError) as error:
                job.fail(found.path, error)


def _check_video_options(
    live: str | None,
    has_video: bool,
    is_debugging: object,
    alarm: AlarmRule | None,
    limits_time: object,
    yolo: Path | None,
) -> None:
    if has_video and is_debugging:
        raise click.UsageError(
            "--bench, the profiles, --dump-layers and --input-bin are for a picture, not a video."
        )
    if alarm and not has_video:
        raise click.UsageError("--alarm counts frames. Give a video, a stream or a camera.")
    if limits_time and not live:
        raise click.UsageError("--duration and --give-up are for a stream or a camera.")
    if yolo and live:
        raise click.UsageError("--yolo is for files. For a stream, use --json or --csv.")


def _check_tensor_options(
    files: Sequence[Found], input_bin: Path | None, dump_layers: Path | None
) -> None:
    if len(files) > 1 and (input_bin or dump_layers):
        option = "--input-bin" if input_bin else "--dump-layers"
        raise InputError(f"{option} is for one picture, not {len(files)}. Give just one.")
    if input_bin and any(map(holds_arrays, files)):
        raise InputError("--input-bin and a .npy or .npz file are two inputs. Give just one.")
    if dump_layers:
        check_folder(dump_layers)


def _check_task(
    model: Model, table: Path | None, yolo: Path | None, alarm: AlarmRule | None
) -> None:
    if yolo and model.task != "detect":
        raise InputError("--yolo writes boxes, and this model is not a detector. Use --json.")
    if (table or alarm) and not model.has_classes:
        option = "--csv" if table else "--alarm"
        raise InputError(f"{option} needs classes, and this model gives raw tensors. Use --json.")
    if alarm:
        alarm.class_ids(model.names)
