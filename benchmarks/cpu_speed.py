"""Time `session.run` beside ONNX Runtime and OpenVINO, in float and INT8, at equal threads.

Each runtime has a process of its own. They take turns in short rounds, so that a noisy machine
slows them all alike. Needs the `bench` extra.
"""

import contextlib
import multiprocessing
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from pathlib import Path

import click
import cpu_peers
import numpy as np
import onnx

import cugemm
from cugemm.graph.export import to_onnx
from cugemm.graph.model import load_model
from cugemm.tasks.pictures import find_pictures

_PEER_CALIBRATION_PICTURES = 16  # their speed does not depend on it
_ROUND_S = 0.25
_REST_S = 0.1  # for the threads that a peer leaves spinning

_runner: cpu_peers.Runner  # of this worker process


def _cugemm_runner(path: Path, threads: int, kernel: str) -> cpu_peers.Runner:
    return cugemm.load(path, kernel, threads).run


def _open(make: Callable[..., cpu_peers.Runner], *arguments: object) -> None:
    global _runner
    _runner = make(*arguments)


def _one_round(tensors: list[np.ndarray]) -> list[float]:
    _runner(tensors[-1])
    times_ms: list[float] = []
    while sum(times_ms) < 1000 * _ROUND_S:
        for tensor in tensors:
            start = time.perf_counter()
            _runner(tensor)
            times_ms.append(1000 * (time.perf_counter() - start))
    return times_ms


def _prepare(model_path: Path, pictures: Path, size: tuple[int, int], folder: Path) -> None:
    """Write each runtime's files for one input size, and the tensors to time."""
    model = load_model(model_path)
    (port,) = model.inputs
    if port.shape[1:] == size:
        exported = onnx.load(model_path)
    else:
        exported = to_onnx(replace(model, inputs=(replace(port, shape=(3, *size)),)))
    for value in (*exported.graph.input, *exported.graph.output):
        value.type.tensor_type.shape.dim[0].dim_value = 1  # peers are fastest on fixed shapes
    source = folder / "float.onnx"
    onnx.save(exported, source)
    session = cugemm.load(source, "cpu-fp32")
    paths = find_pictures(pictures)
    samples = [
        session.preprocess(path) for path in paths[:: -(-len(paths) // _PEER_CALIBRATION_PICTURES)]
    ]
    with contextlib.redirect_stdout(sys.stderr):
        cugemm.quantize_onnx(source, pictures).save(folder / "cugemm.onnx")
        cpu_peers.quantize_for_onnxruntime(source, samples, folder / "onnxruntime.onnx")
        cpu_peers.quantize_for_openvino(source, samples, folder / "openvino.xml")
    np.save(folder / "tensors.npy", samples[::4])


def _medians_ms(folder: Path, threads: int, kernel: str, rounds: int) -> dict[str, float]:
    runtimes = {
        "cugemm": (_cugemm_runner, folder / "cugemm.onnx", threads, kernel),
        "OpenVINO INT8": (cpu_peers.openvino_runner, folder / "openvino.xml", threads),
        "ONNX Runtime INT8": (cpu_peers.onnxruntime_runner, folder / "onnxruntime.onnx", threads),
        "OpenVINO float": (cpu_peers.openvino_runner, folder / "float.onnx", threads),
        "ONNX Runtime float": (cpu_peers.onnxruntime_runner, folder / "float.onnx", threads),
    }
    tensors = list(np.load(folder / "tensors.npy"))
    times_ms: dict[str, list[float]] = {name: [] for name in runtimes}
    spawn = multiprocessing.get_context("spawn")
    with contextlib.ExitStack() as stack:
        workers = {
            name: stack.enter_context(ProcessPoolExecutor(1, spawn, _open, arguments))
            for name, arguments in runtimes.items()
        }
        for turn in range(1 + rounds):
            for name, worker in workers.items():
                measured = worker.submit(_one_round, tensors).result()
                times_ms[name] += measured if turn else []
                time.sleep(_REST_S)
    return {name: float(np.median(times)) for name, times in times_ms.items()}


@click.command(help=__doc__)
@click.argument("model", type=click.Path(exists=True, dir_okay=False, path_type=Path))
@click.argument("pictures", type=click.Path(exists=True, file_okay=False, path_type=Path))
@click.option("--size", "sizes", type=(int, int), multiple=True, default=[(640, 640)])
@click.option("--threads", "thread_counts", type=int, multiple=True, default=[1, 2])
@click.option("--kernel", default="cpu-int8")
@click.option("--rounds", default=6)
@click.option("--keep", type=Path, help="A folder in which to keep and reuse the quantized files.")
def main(
    model: Path,
    pictures: Path,
    sizes: list[tuple[int, int]],
    thread_counts: list[int],
    kernel: str,
    rounds: int,
    keep: Path | None,
) -> None:
    with tempfile.TemporaryDirectory() as temporary:
        for height, width in sizes:
            folder = Path(keep or temporary) / f"{model.stem}-{height}x{width}"
            if not (folder / "tensors.npy").exists():
                folder.mkdir(parents=True, exist_ok=True)
                _prepare(model, pictures, (height, width), folder)
            for threads in thread_counts:
                medians_ms = _medians_ms(folder, threads, kernel, rounds)
                times = ", ".join(f"{name} {median:.2f}" for name, median in medians_ms.items())
                ours_ms = medians_ms.pop("cugemm")
                gain = min(medians_ms.values()) / ours_ms
                click.echo(f"{folder.name}, {threads} threads: {gain:.2f}x. In ms: {times}")


if __name__ == "__main__":
    main()
