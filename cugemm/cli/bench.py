"""`cugemm bench`."""

import os
from collections.abc import Sequence
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import click

from cugemm.bench.entries import OURS, PEERS, Rules
from cugemm.bench.report import METRICS, Report, figure
from cugemm.cli.options import (
    PATH,
    imgsz_option,
    json_option,
    preprocessing_options,
    threads_option,
)
from cugemm.cli.outputs import Inputs, check_folder, writing
from cugemm.cli.signals import interrupt, on_stop
from cugemm.cli.terminal import notice, printable, say, say_json, say_table
from cugemm.errors import InputError
from cugemm.files import atomic_write
from cugemm.runtime.backends import KERNELS
from cugemm.session import BUNDLED_DETECTOR

_CHART_SUFFIXES = (".png", ".svg", ".pdf")
_COLUMNS = {
    "p50_ms": "p50 ms",
    "p95_ms": "p95 ms",
    "p99_ms": "p99 ms",
    "samples_per_s": "samples/s",
    "cold_start_s": "start s",
    "peak_memory_mb": "peak MB",
    "file_mb": "file MB",
    "energy_mj": "mJ/sample",
}


def _names(_: click.Context, __: click.Parameter, lists: Sequence[str]) -> list[str]:
    return [name.strip() for names in lists for name in names.split(",")]


def _kernels(context: click.Context, option: click.Parameter, lists: Sequence[str]) -> list[str]:
    return [click.Choice(KERNELS)(name, option, context) for name in _names(context, option, lists)]


def _duration(_: click.Context, __: click.Parameter, seconds: float) -> float:
    if not 0 < seconds <= 86_400:
        raise click.BadParameter("give more than 0 seconds, and at most a day.")
    return seconds


@click.command(short_help="Time a model beside ONNX Runtime, OpenVINO, PyTorch and TensorRT.")
@click.argument("model_path", type=PATH, default=BUNDLED_DETECTOR, metavar="[MODEL]")
@click.option(
    "--calib",
    type=PATH,
    metavar="SOURCE",
    help="Typical input to calibrate and time on, as for quantize. The default is the training "
    "split of --data, or else synthetic input, which serves only for speed.",
)
@click.option("--data", type=PATH, metavar="DATA", help="Labelled data to score on, as in eval.")
@click.option(
    "--split", multiple=True, callback=_names, metavar="NAMES", help="The splits of --data."
)
@click.option(
    "--int8", type=PATH, metavar="FILE", help="MODEL's quantized form, in place of a new one."
)
@click.option(
    "--kernel",
    "kernels",
    multiple=True,
    default=["auto"],
    callback=_kernels,
    metavar="NAMES",
    help=f"Any of {', '.join(KERNELS)}. The default is auto.",
)
@click.option(
    "--peers",
    multiple=True,
    callback=_names,
    metavar="NAMES",
    help=f"Any of {', '.join(PEERS)}, or none. The default is all that are installed.",
)
@threads_option
@click.option(
    "--batch", type=click.IntRange(min=1), default=1, metavar="N", help="Samples in each call."
)
@imgsz_option
@click.option(
    "--seconds",
    default=2.0,
    callback=_duration,
    metavar="S",
    help="How long to time each row. The default is 2.",
)
@click.option(
    "--timeout",
    default=300.0,
    callback=_duration,
    metavar="S",
    help="Give up on a runtime that needs longer for one step. The default is 300.",
)
@click.option(
    "--keep", type=PATH, metavar="DIR", help="Keep the quantized files here, for later runs."
)
@json_option
@click.option("--chart", "chart_path", type=PATH, metavar="FILE", help="Draw a .png, .svg or .pdf.")
@preprocessing_options
def bench(
    model_path: Path,
    calib: Path | None,
    data: Path | None,
    split: list[str],
    int8: Path | None,
    kernels: list[str],
    peers: list[str],
    threads: int | None,
    batch: int,
    imgsz: tuple[int, int] | None,
    seconds: float,
    timeout: float,
    keep: Path | None,
    as_json: bool,
    chart_path: Path | None,
    overrides: dict[str, Any],
) -> None:
    """Time a model, by default the bundled detector, beside the runtimes that are installed.

    Each runtime quantizes it with its own tool, and runs in a fresh process. They take turns, on
    the same inputs and the same number of threads.
    """
    from cugemm.bench.contest import compare
    from cugemm.bench.store import open_store
    from cugemm.bench.subject import open_subject

    if os.name != "posix":
        raise InputError("`cugemm bench` needs POSIX signals. On Windows, run it under WSL.")
    if split and not data:
        raise InputError("--split chooses a part of --data. Give that too.")
    if keep:
        check_folder(keep)
    chosen = [name for name in peers if name != "none"] if peers else None
    rules = Rules(kernels, chosen, threads, batch, seconds, timeout)
    sources = {"int8": int8, "calibration": calib, "data": data}
    with (
        on_stop(interrupt),
        open_subject(model_path, **sources, splits=split, imgsz=imgsz, overrides=overrides) as what,
        open_store(what, keep, notice) as store,
    ):
        if chart_path:
            _check_chart(chart_path, Inputs(what.files))
        report = compare(store, rules)
    title = _title(model_path, report)
    if as_json:
        say_json({"model": str(model_path)} | report.record())
    else:
        _say_report(title, report)
    if chart_path:
        from cugemm.bench.chart import chart

        with writing(chart_path), atomic_write(chart_path) as file:
            file.write(chart(report, title, chart_path.suffix[1:].lower()))
        notice(f"Wrote {chart_path}")
    if any(row.error for row in report.rows if row.runtime == OURS):
        raise click.exceptions.Exit(1)


def _check_chart(path: Path, inputs: Inputs) -> None:
    if path.suffix.lower() not in _CHART_SUFFIXES:
        raise InputError(f"--chart {path}: give a name that ends in {', '.join(_CHART_SUFFIXES)}.")
    inputs.check_output(path, _CHART_SUFFIXES)
    if not find_spec("matplotlib"):
        raise InputError("--chart needs matplotlib. Run `pip install matplotlib`.")


def _title(model_path: Path, report: Report) -> str:
    shapes = ", ".join("x".join(map(str, shape)) for shape in report.inputs.values())
    threads = f"{report.threads} thread{'s' * (report.threads > 1)}"
    return printable(
        f"{model_path.name}: {shapes}, batch {report.batch}, {threads}, on {report.machine}"
    )


def _say_report(title: str, report: Report) -> None:
    rows = report.rows
    keys = [key for key in _COLUMNS if any(getattr(row, key) for row in rows)]
    metrics = [key for key in METRICS if any(key in row.accuracy for row in rows)]
    say(title)
    say_table(
        [
            "runtime",
            "version",
            "runs",
            *map(_COLUMNS.__getitem__, keys),
            *(METRICS[x] for x in metrics),
        ],
        (
            [row.label, row.version or "-", str(row.runs)]
            + [figure(getattr(row, key)) for key in keys]
            + ["-" if (x := row.accuracy.get(key)) is None else f"{x:.4f}" for key in metrics]
            for row in rows
        ),
        text_columns=2,
    )
    say()
    for line in report.remarks():
        say(line)
