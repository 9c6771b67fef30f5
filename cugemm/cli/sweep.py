"""`cugemm sweep`."""

import re
from collections.abc import Sequence
from dataclasses import asdict
from importlib.util import find_spec
from pathlib import Path

import click

from cugemm.cli import sweep_report as report
from cugemm.cli.options import PATH, imgsz_option, json_option
from cugemm.cli.outputs import Inputs, writing
from cugemm.cli.terminal import notice, say, say_json, with_progress
from cugemm.errors import InputError
from cugemm.files import atomic_write
from cugemm.graph.model import load_model
from cugemm.runtime.backends import CUDA_INT8_KERNELS, cuda_kernel_for
from cugemm.runtime.cuda import CudaBackend, cublas, winners
from cugemm.runtime.cuda.sweep import Sweep, gemm
from cugemm.runtime.lowering import lower

_FLOAT_KERNEL = "cuda-fp32"
_BATCHES = ("1", "2", "4", "8", "16", "32")  # the sizes in which batches run
_LARGEST_MATRIX = 2**28  # values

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
        record = {
            "device": backend.gpu.name,
            "kernel": backend.name,
            "times": report.records(results),
        }
        say_json(record | {"cublas": list(map(asdict, comparisons))})
    else:
        say(title)
        report.say_results(results)
        report.say_comparisons(comparisons)
    if csv_path:
        _write(csv_path, report.as_csv(results, backend))
    if heatmap:
        _write(heatmap, report.heat_map(results, title))
    if not no_save:
        with writing(winners.path_for(backend.planner.gpu)):
            path = winners.save(backend.planner.gpu, {each.shape: each.winner for each in results})
        notice(f"Kept the winners in {path}.")


def _write(path: Path, content: bytes) -> None:
    with writing(path), atomic_write(path) as file:
        file.write(content)
