"""Measure what an unattended session costs: memory over many calls, CPU while idle, and closing.

The model is a small YOLOv8 with random weights. Needs Linux. Exits 1 if a target is missed.
"""

import os
import sys
import tempfile
import threading
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import click
import numpy as np
import onnx
from PIL import Image

import cugemm
from cugemm.graph.random_yolov8 import yolov8

_SIDE = 32
_WARM_UP_CALLS = 1000
_IDLE_S = 3
_MOST_GROWTH_MB = 1  # 10 bytes in each of 100,000 calls, which is less than any object
_MOST_IDLE_SHARE = 0.001


def _resident_mb() -> float:
    pages = int(Path("/proc/self/statm").read_text().split()[1])
    return pages * os.sysconf("SC_PAGE_SIZE") / 1e6


def _growth_mb(call: Callable[[], object], calls: int, warm_up_calls: int) -> float:
    for _ in range(warm_up_calls):
        call()
    before_mb = _resident_mb()
    for _ in range(calls):
        call()
    return _resident_mb() - before_mb


def _quantized(folder: Path, picture: np.ndarray) -> Path:
    onnx.save(yolov8(size=(_SIDE, _SIDE), width=0.125), folder / "float.onnx")
    Image.fromarray(picture).save(folder / "picture.png")
    model = cugemm.quantize_onnx(folder / "float.onnx", folder, method="minmax", progress=False)
    model.save(folder / "int8.onnx")
    return folder / "int8.onnx"


def _idle_share(session: cugemm.Session) -> float:
    """Of one core, after an input that is large enough to start the helper threads."""
    session.run(np.zeros((1, 3, 10 * _SIDE, 10 * _SIDE), np.float32))
    start_s = time.process_time()
    time.sleep(_IDLE_S)
    return (time.process_time() - start_s) / _IDLE_S


@click.command(help=__doc__)
@click.option("--kernel", default="cpu-int8", show_default=True)
@click.option("--calls", default=100_000, show_default=True)
def main(kernel: str, calls: int) -> None:
    picture = np.random.default_rng(0).integers(0, 256, (30, 40, 3), np.uint8)
    with tempfile.TemporaryDirectory() as folder:
        path = _quantized(Path(folder), picture)
        threads_before = threading.active_count()

        def open_and_close() -> None:
            with cugemm.load(path, kernel) as session:
                session.predict(picture)

        with cugemm.load(path, kernel) as session:
            run = partial(session.run, session.preprocess(picture))
            predict = partial(session.predict, picture, limit=3)
            growths_mb = {
                f"{calls:,} calls of run": _growth_mb(run, calls, _WARM_UP_CALLS),
                f"{calls:,} calls of predict": _growth_mb(predict, calls, _WARM_UP_CALLS),
            }
            idle_share = _idle_share(session)
            helpers = threading.active_count() - threads_before
        left = threading.active_count() - threads_before
        growths_mb["30 sessions opened and closed"] = _growth_mb(open_and_close, 30, 10)
    for what, growth_mb in growths_mb.items():
        click.echo(f"{what}: {growth_mb:+.2f} MB")
    click.echo(f"idle for {_IDLE_S} s: {idle_share:.3%} of a core")
    click.echo(f"helper threads: {helpers} while open, {left} after close")
    if max(growths_mb.values()) > _MOST_GROWTH_MB or idle_share > _MOST_IDLE_SHARE or left:
        sys.exit(1)


if __name__ == "__main__":
    main()
