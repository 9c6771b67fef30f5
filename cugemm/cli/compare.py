"""`cugemm compare`."""

import textwrap
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import click

from cugemm.cli.options import (
    PATH,
    imgsz_option,
    json_option,
    preprocessing_options,
    threads_option,
)
from cugemm.cli.outputs import Inputs, writing
from cugemm.cli.terminal import notice, printable, say, say_json, say_table, with_progress
from cugemm.compare.accuracy import Comparison, compare_models
from cugemm.compare.differences import Differences, compare_dumps, compare_kernels
from cugemm.compare.page import comparison_page, differences_page
from cugemm.compare.tables import ADVICE, ERRORS_EXPLAINED, difference_table, error_table
from cugemm.errors import InputError
from cugemm.files import atomic_write
from cugemm.graph.model import Model, load_model
from cugemm.graph.preprocessing import describe_input
from cugemm.quantize.verdict import affordable_samples, agreement_rows
from cugemm.runtime.backends import FLOAT_KERNELS, KERNELS
from cugemm.session import Session
from cugemm.tasks.overrides import override
from cugemm.tasks.samples import Samples, evenly_spread, open_samples

_KERNEL_SAMPLES = 2  # A faulty kernel shows at once, and `reference` is slow.
_MOST_SAMPLES = 64
_SPLITS = ("val", "test", "train")
_HTML_SUFFIXES = (".html", ".htm")


@dataclass(frozen=True)
class _Options:
    html: Path | None
    as_json: bool
    count: int | None
    threads: int | None


@click.command(short_help="Find the layers where INT8 parts from float, or two kernels differ.")
@click.argument("paths", nargs=-1, type=PATH, metavar="FLOAT.onnx INT8.onnx SOURCE")
@click.option("--html", type=PATH, metavar="FILE", help="Also write one self-contained page.")
@click.option(
    "--kernel",
    "kernels",
    type=click.Choice(KERNELS),
    multiple=True,
    metavar="NAME",
    help="The INT8 model's kernel. Give it twice, and one model, to compare two kernels.",
)
@click.option(
    "--samples",
    "count",
    type=click.IntRange(min=1),
    metavar="N",
    help="Use this many of the source's, evenly spread. The default takes a few seconds.",
)
@json_option
@imgsz_option
@preprocessing_options
@threads_option
def compare(
    paths: tuple[Path, ...],
    html: Path | None,
    kernels: tuple[str, ...],
    count: int | None,
    as_json: bool,
    imgsz: tuple[int, int] | None,
    overrides: dict[str, Any],
    threads: int | None,
) -> None:
    """Show each layer's quantization error and clipping, and the worst layers.

    SOURCE is a picture, a folder, a dataset's YAML file, or a .npy or .npz file. Two other forms
    name the first layer whose bytes differ, and then exit with 1:

    \b
      cugemm compare INT8.onnx SOURCE --kernel cpu-int8 --kernel reference
      cugemm compare DUMP_A DUMP_B    (folders from cugemm-run --dump-layers)
    """
    options = _Options(html, as_json, count, threads)
    if html and html.suffix.lower() not in _HTML_SUFFIXES:
        raise InputError(f"--html {html} does not name a page. Give a name that ends in .html.")
    if len(paths) == 3 and len(kernels) < 2:
        # Either order is clear, since only one of the two is quantized.
        first, second = sorted(map(load_model, paths[:2]), key=lambda model: model.is_quantized)
        if first.is_quantized == second.is_quantized:
            kind = "quantized" if first.is_quantized else "float"
            raise InputError(f"Both models are {kind}. Give a float model and its INT8 form.")
        model = override(second, **overrides)
        with Session(model, (*kernels, "auto")[0], threads, imgsz) as session:
            _compare_models(first, session, paths[2], options)
    elif len(paths) == len(kernels) == 2:
        if (kernels[0] in FLOAT_KERNELS) != (kernels[1] in FLOAT_KERNELS):
            raise InputError(
                "A float kernel and an INT8 one never give the same bytes. "
                "To see how far apart they are, give FLOAT.onnx INT8.onnx SOURCE."
            )
        _compare_kernels(
            override(load_model(paths[0]), **overrides), kernels, paths[1], imgsz, options
        )
    elif len(paths) == 2 and not kernels and not any(path.is_file() for path in paths):
        _check_page(html, [])
        _report_differences(compare_dumps(*paths), options)
    else:
        raise click.UsageError(
            "Give FLOAT.onnx INT8.onnx SOURCE; or a model, a source and --kernel twice; "
            "or two folders of dumped layers."
        )


def _check_page(html: Path | None, read: Sequence[Path]) -> None:
    if html:
        Inputs(read).check_output(html, _HTML_SUFFIXES)


def _write_page(path: Path, page: str) -> None:
    with writing(path), atomic_write(path) as file:
        file.write(page.encode("utf-8", "backslashreplace"))
    notice(f"Wrote {path}")


def _chosen(samples: Samples, count: int) -> Iterator[int]:
    indices = evenly_spread(samples.count, count)
    return with_progress(indices, len(indices), "Comparing")


def _compare_kernels(
    model: Model,
    kernels: Sequence[str],
    source: Path,
    imgsz: tuple[int, int] | None,
    options: _Options,
) -> None:
    with (
        Session(model, kernels[0], options.threads, imgsz) as first,
        Session(model, kernels[1], options.threads, imgsz) as second,
        open_samples(source, first.model, _SPLITS) as samples,
    ):
        _check_page(options.html, [*model.files, *samples.files])
        indices = _chosen(samples, options.count or _KERNEL_SAMPLES)
        _report_differences(compare_kernels(first, second, samples, indices), options)


def _report_differences(found: Differences, options: _Options) -> None:
    title = " against ".join(found.sides)
    if options.as_json:
        first = found.differing[0].name if found.differing else None
        record = {"sides": found.sides, "equal": found.are_equal, "first_difference": first}
        layers = [asdict(layer) for layer in found.layers.values()]
        say_json(record | {"unpaired": found.unpaired, "layers": layers})
    else:
        say(title)
        if found.differing:
            say_table(*difference_table(found))
            say()
        for line in found.lines():
            say(line)
    if options.html:
        _write_page(options.html, differences_page(printable(title), found))
    if not found.are_equal:
        raise click.exceptions.Exit(1)


def _compare_models(float_model: Model, session: Session, source: Path, options: _Options) -> None:
    model = session.model
    if session.kernel in FLOAT_KERNELS:
        raise InputError(f"{session.kernel} rounds nothing. Give an INT8 kernel, such as cpu-int8.")
    with open_samples(source, model, _SPLITS) as samples:
        _check_page(options.html, [*float_model.files, *model.files, *samples.files])
        # A sample takes two float passes here, and about as much again in statistics.
        count = options.count or min(affordable_samples(model) // 2, _MOST_SAMPLES)
        found = compare_models(float_model, session, samples, _chosen(samples, count))
    for reason in found.skipped:
        notice(f"Skipped {reason}")
    title = f"{model.files[0].name} against {float_model.files[0].name}"
    notes = [
        f"{found.samples} of {samples.count} {samples.noun} from {source}, kernel {session.kernel}."
    ]
    notes += [describe_input(model)] if samples.pictures else []
    if found.seems_unrelated:
        notes.append(
            "Most layers' weights differ widely. Is this the float model that it came from?"
        )
    findings = agreement_rows(found.agreement, model.task, model.names)
    if options.as_json:
        say_json({"kernel": session.kernel} | _record(found))
    else:
        for line in (title, *notes, ""):
            say(line)
        _say_comparison(found, findings)
    if options.html:
        _write_page(options.html, comparison_page(printable(title), notes, findings, found))


def _record(found: Comparison) -> dict[str, Any]:
    keys = ("name", "tensor", "kind", "precision", "own", "weights", "accumulated", "clipped")
    return {
        "samples": found.samples,
        "agreement": found.agreement.share,
        "score_shift": found.agreement.score_shift,
        "worst": [layer.name for layer in found.worst],
        "layers": [{key: getattr(layer, key) for key in keys} for layer in found.layers],
    }


def _say_comparison(found: Comparison, findings: Sequence[tuple[str, str]]) -> None:
    say_table(*error_table(found.layers, found.layers))
    for line in ("", *textwrap.wrap(ERRORS_EXPLAINED, 96), "", "The worst layers, by own error:"):
        say(line)
    say_table(*error_table(found.worst, found.layers))
    say(ADVICE)
    say()
    for label, text in findings:
        say(f"{label:13}{text}")
