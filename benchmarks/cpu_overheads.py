"""Measure what surrounds the network on a CPU: pictures, start-up, memory and a tiny model's call.

MODEL is a quantized detector, and PHOTO is scaled to 1920x1080. Needs Linux.
"""

import os
import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

import click
import numpy as np
import onnx
from PIL import Image

import cugemm
from cugemm.timing import median_seconds, repeat

_TINY = """
<ir_version: 8, opset_import: ["" : 17]>
tiny (float[1, 1, 4, 4] x) => (float[1, 2, 4, 4] y) <float[2, 1, 1, 1] w = {1, -2}> {
    y = Conv(x, w)
}
"""
# A child's peak includes its parent's at the fork, so a small process stands in between.
_PEAK_KIB = """
import resource, subprocess, sys
subprocess.run(sys.argv[1:], check=True, capture_output=True)
print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)
"""


def _report_pictures(model: Path, photo: Path, kernel: str) -> None:
    picture = np.array(Image.open(photo))
    networks_s = []
    for threads in (1, 2):
        session = cugemm.load(model, kernel, threads)
        calls = [
            partial(session.run, session.preprocess(picture)),
            partial(session.predict, picture),
        ]
        network_s, predict_s = median_seconds(calls, seconds=5)
        networks_s.append(network_s)
        click.echo(
            f"{threads} threads: run {1000 * network_s:.2f} ms, predict on 1920x1080 "
            f"{1000 * predict_s:.2f} ms ({predict_s / network_s - 1:+.0%})"
        )
    click.echo(f"2 threads are {networks_s[0] / networks_s[1]:.2f}x as fast as 1")


def _report_start(model: Path, photo: Path, kernel: str, folder: Path) -> None:
    launch = partial(subprocess.run, check=True, capture_output=True)
    options = ["-m", model, "--kernel", kernel, "-o", folder / "boxes.jpg"]
    command = [sys.executable, "-m", "cugemm", "run", photo, *options]
    imports = [sys.executable, "-c", "import numba, onnx, PIL.Image, click"]

    def peak_mb() -> float:
        return int(launch([sys.executable, "-c", _PEAK_KIB, *command]).stdout) * 1024 / 1e6

    os.environ["CUGEMM_CACHE_DIR"] = str(folder / "cache")
    start = time.perf_counter()
    first_mb = peak_mb()
    click.echo(f"first run: {time.perf_counter() - start:.1f} s, largest process {first_mb:.0f} MB")
    ours_s, imports_s = median_seconds([partial(launch, command), partial(launch, imports)], 0)
    click.echo(
        f"later runs: {ours_s:.2f} s, {ours_s / imports_s:.2f}x the {imports_s:.2f} s of importing "
        f"numba, onnx, Pillow and click; {peak_mb():.0f} MB"
    )


def _report_tiny_model(kernel: str, folder: Path) -> None:
    samples = np.random.default_rng(0).random((8, 1, 4, 4), np.float32)
    onnx.save(onnx.parser.parse_model(_TINY), folder / "tiny.onnx")
    np.save(folder / "samples.npy", samples)
    quantized = cugemm.quantize_onnx(folder / "tiny.onnx", folder / "samples.npy", progress=False)
    quantized.save(folder / "tiny.int8.onnx")
    session = cugemm.load(folder / "tiny.int8.onnx", kernel)
    call_s = np.median(repeat(partial(session.run, samples[:1]), seconds=0.2))
    click.echo(f"a tiny model's run: {1e6 * call_s:.1f} microseconds")


@click.command(help=__doc__)
@click.argument("model", type=click.Path(exists=True, dir_okay=False, path_type=Path))
@click.argument("photo", type=click.Path(exists=True, dir_okay=False, path_type=Path))
@click.option("--kernel", default="auto")
def main(model: Path, photo: Path, kernel: str) -> None:
    with tempfile.TemporaryDirectory() as folder:
        scaled = Path(folder, "photo.jpg")
        Image.open(photo).convert("RGB").resize((1920, 1080)).save(scaled)
        _report_start(model, scaled, kernel, Path(folder))
        _report_pictures(model, scaled, kernel)
        _report_tiny_model(kernel, Path(folder))


if __name__ == "__main__":
    main()
