"""`cugemm sweep`."""

import csv
import io
import re
from collections.abc import Sequence
from dataclasses import asdict
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import click
import numpy as np

from cugemm.cli.options import PATH, imgsz_option, json_option
from cugemm.cli.outputs import Inputs, as_csv_text, writing
from cugemm.cli.terminal import notice, printable, say, say_json, say_table, with_progress
from cugemm.errors import InputError
from cugemm.files import atomic_write
from cugemm.graph.model import load_model
from cugemm.kernels.cuda.tiles import BLOCKS
from cugemm.runtime.backends import CUDA_INT8_KERNELS, cuda_kernel_for
from cugemm.runtime.cuda import CudaBackend, cublas, winners
from cugemm.runtime.cuda.sweep import Result, Sweep, gemm
from cugemm.runtime.lowering import lower

_FLOAT_KERNEL = "cuda-fp32"
_BATCHES = ("1", "2", "4", "8", "16", "32")  # the sizes in which batches run
_LARGEST_MATRIX = 2**28  # values
_LONGEST_LABEL = 40

Mnk = tuple[int, int, int]


def _mnks(_: click.Context, __: click.Parameter, texts: Sequence[str]) -> list[Mnk]:
    shapes = []
    for text in texts:
        if not re.fullmatch(r"[1-9]\d{0,8}([x,][1-9]\d{0,8}){2}", text):
            raise click.BadParameter(f"{text!r} is not three sizes such as 6400,64,576.")
        m, n, k = map(int, re.split("[x,]", text))
        if max(m * n, m * k, n * k) > _LARGEST_MATRIX:
            raise click.BadParameter(f"{text} has a matrix of over {_LARGEST_MATRIX:,} values.")
        shapes.append((m, n, k))
    return shapes


@click.command()
@click.argument("model", type=PATH, required=False)
@click.option(
    "--mnk",
    multiple=True,
    callback=_mnks,
    metavar="M,N,K",
    help="Time a plain GEMM in place of a model. May be repeated.",
)
@click.option(
    "--kernel",
    type=click.Choice(("auto", *CUDA_INT8_KERNELS, _FLOAT_KERNEL)),
    default="auto",
    help="The kernel family to tune.",
)
@imgsz_option
@click.option("--batch", type=click.Choice(_BATCHES), default="1", help="The model's batch size.")
@click.option(
    "--tiles",
    type=click.IntRange(min=1),
    default=8,
    show_default=True,
    help="Tiles to time for each layer, the most promising first.",
)
@click.option("--repeats", type=click.IntRange(1, 1000), default=20, show_default=True)
@click.option("--csv", "csv_path", type=PATH, help="Write every time to this CSV file.")
@click.option("--heatmap", type=PATH, help="Draw the times in this PNG file.")
@click.option("--cublas", "with_cublas", is_flag=True, help="Time cuBLAS too, on each --mnk.")
@click.option("--no-save", is_flag=True, help="Do not keep the winners for later runs.")
@json_option
def sweep(
    model: Path | None,
    mnk: list[Mnk],
    kernel: str,
    imgsz: tuple[int, int] | None,
    batch: str,
    tiles: int,
    repeats: int,
    csv_path: Path | None,
    heatmap: Path | None,
    with_cublas: bool,
    no_save: bool,
    as_json: bool,
) -> None:
    """Time tile shapes for each layer of MODEL on this GPU, and keep the winners."""
    if (model is None) == (not mnk):
        raise click.UsageError("Give either a MODEL or --mnk.")
    if mnk and (imgsz or batch != "1"):
        raise click.UsageError("--imgsz and --batch are for a MODEL; M counts every row.")
    if with_cublas and (model or kernel not in ("auto", _FLOAT_KERNEL)):
        raise click.UsageError(f"--cublas compares {_FLOAT_KERNEL} on --mnk shapes only.")
    inputs = Inputs([model] if model else [])
    for path, suffix in ((csv_path, ".csv"), (heatmap, ".png")):
        if path:
            inputs.check_output(path, [suffix])
    if heatmap and not find_spec("matplotlib"):
        raise InputError("--heatmap needs Matplotlib. Run `pip install matplotlib`.")

    if model:
        loaded = load_model(model)
        kernel = cuda_kernel_for(loaded, kernel)
        shapes = [port.shape for port in loaded.inputs_at(imgsz)]
        plan = lower(loaded, shapes, float32=kernel == _FLOAT_KERNEL)
        backend = CudaBackend(kernel)
        convolutions = list(backend.planner.convolutions(plan, int(batch)).values())
        if not convolutions:
            raise InputError(f"{model} has no convolution, so there is no tile to choose.")
    else:
        default = _FLOAT_KERNEL if with_cublas else CUDA_INT8_KERNELS[0]
        backend = CudaBackend(default if kernel == "auto" else kernel)
        convolutions = [gemm(*each, is_float=backend.name == _FLOAT_KERNEL) for each in mnk]

    trials = Sweep(backend, convolutions, int(batch), tiles, repeats)
    results = list(with_progress(trials, len(trials), "Timing"))
    comparisons = cublas.compare(backend, mnk, repeats) if with_cublas else []
    title = f"{backend.name} on {backend.gpu.name}"
    if as_json:
        record = {"device": backend.gpu.name, "kernel": backend.name, "times": _records(results)}
        say_json(record | {"cublas": list(map(asdict, comparisons))})
    else:
        say(title)
        _say_results(results)
        _say_comparisons(comparisons)
    if csv_path:
        _write(csv_path, _csv(_records(results), backend))
    if heatmap:
        _write(heatmap, _heat_map(results, title))
    if not no_save:
        with writing(winners.path_for(backend.planner.gpu)):
            path = winners.save(backend.planner.gpu, {each.shape: each.winner for each in results})
        notice(f"Kept the winners in {path}.")


def _write(path: Path, content: bytes) -> None:
    with writing(path), atomic_write(path) as file:
        file.write(content)


def _label(result: Result) -> str:
    more = f" (+{len(result.names) - 1})" if len(result.names) > 1 else ""
    return printable(result.names[0])[:_LONGEST_LABEL] + more


def _records(results: Sequence[Result]) -> list[dict[str, Any]]:
    return [
        {
            "layer": name,
            **dict(zip("mnk", result.shape.mnk, strict=True)),
            "tile": str(tile),
            "ms": time_ms,
            "gmacs": result.macs / time_ms / 1e6,
            "default": tile == result.default,
            "winner": tile == result.winner,
        }
        for result in results
        for name in result.names
        for tile, time_ms in result.times_ms.items()
    ]


def _say_results(results: Sequence[Result]) -> None:
    rows, totals = [], np.zeros(2)
    for result in results:
        times = np.array([result.times_ms[result.default], result.times_ms[result.winner]])
        totals += len(result.names) * times
        texts = [_label(result), "x".join(map(str, result.shape.mnk))]
        texts += [str(result.default), str(result.winner)]
        numbers = [*times * 1000, result.macs / times[1] / 1e6]
        rows.append(texts + [f"{number:.1f}" for number in numbers])
    rows.append(["all layers", "", "", "", *(f"{total * 1000:.1f}" for total in totals), ""])
    header = ["layer", "MxNxK", "default", "winner", "default us", "winner us", "GMAC/s"]
    say_table(header, rows, text_columns=4)


def _say_comparisons(comparisons: Sequence[cublas.Comparison]) -> None:
    rows = [
        [
            f"{each.m}x{each.n}x{each.k}",
            f"{each.ours_ms:.3f}",
            f"{each.cublas_ms:.3f}",
            f"{each.cublas_ms / each.ours_ms:.0%}",
            f"{each.largest_difference:.1e}",
        ]
        for each in comparisons
    ]
    if rows:
        say()
        say_table(["MxNxK", "ms", "cuBLAS ms", "of its speed", "difference"], rows)


def _csv(records: Sequence[dict[str, Any]], backend: CudaBackend) -> bytes:
    text = io.StringIO()
    writer = csv.DictWriter(text, ["device", "kernel", *records[0]])
    writer.writeheader()
    for record in records:
        where = {"device": backend.gpu.name, "kernel": backend.name}
        writer.writerow(where | record | {"layer": as_csv_text(record["layer"])})
    return text.getvalue().encode()


def _heat_map(results: Sequence[Result], title: str) -> bytes:
    """Layers by blocks, coloured by each block's best time over the layer's best."""
    from matplotlib.figure import Figure

    blocks = [b for b in BLOCKS if any(t.block == b for each in results for t in each.times_ms)]
    times_us = np.full((len(results), len(blocks)), np.nan)
    for row, result in zip(times_us, results, strict=True):
        for tile, time_ms in result.times_ms.items():
            column = blocks.index(tile.block)
            row[column] = np.fmin(row[column], time_ms * 1000)
    size = (6 + 0.5 * len(blocks), 2.5 + 0.25 * len(results))
    figure = Figure(figsize=size, layout="constrained")
    axes = figure.subplots()
    ratios = times_us / np.nanmin(times_us, axis=1, keepdims=True)
    image = axes.imshow(ratios, cmap="YlOrRd", vmin=1, vmax=2, aspect="auto")
    for (row, column), time_us in np.ndenumerate(times_us):
        if not np.isnan(time_us):
            axes.text(column, row, f"{time_us:.1f}", ha="center", va="center", fontsize=7)
    axes.set_xticks(range(len(blocks)), list(map(str, blocks)), rotation=60)
    axes.set_yticks(range(len(results)), list(map(_label, results)), parse_math=False)
    axes.set_xlabel("pixels x channels / warps; cells in microseconds")
    figure.suptitle(title, parse_math=False)
    figure.colorbar(image, label="time over the layer's best", extend="max")
    picture = io.BytesIO()
    figure.savefig(picture, format="png", dpi=110)
    return picture.getvalue()
