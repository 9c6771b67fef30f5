"""What Python adds to the kernels: start-up, memory, and the session's share of each call."""

import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any

import click
import numpy as np
from PIL import Image

import cugemm
from cugemm.runtime.program import Program

_IMPORTS = "import numba, onnx, PIL.Image, click"
_PROCESSES = 7
_CALLS = 100
# A child's peak memory starts from its parent's, so it is started by a parent that holds nothing.
_MEASURE = """
import os, subprocess, sys, time
start = time.perf_counter()
child = subprocess.Popen(sys.argv[1:], stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
_, status, usage = os.wait4(child.pid, 0)
print(time.perf_counter() - start, usage.ru_maxrss * 1024)
sys.exit(bool(status))
"""


def _say_processes(commands: dict[str, list[str | Path]]) -> None:
    """They take turns, so that a noisy machine slows them alike."""
    results: dict[str, list[list[float]]] = {name: [] for name in commands}
    for _ in range(_PROCESSES):
        for name, arguments in commands.items():
            command = [sys.executable, "-S", "-c", _MEASURE, sys.executable, *arguments]
            results[name].append(list(map(float, subprocess.check_output(command).split())))
    for name, rows in results.items():
        seconds, peak_bytes = np.median(rows, axis=0)
        print(f"{name}: {seconds:.2f} s, {peak_bytes / 1e6:.0f} MB")


def _say_added_time(name: str, call: Callable[[], object], program: Program, method: str) -> None:
    """The time of `call` outside the program's method: with the network running, and without."""
    real = getattr(program, method)
    last: dict[str, Any] = {}

    def timed(*arguments: Any) -> Any:
        start = time.perf_counter()
        last["arguments"], last["result"] = arguments, real(*arguments)
        last["seconds"] = time.perf_counter() - start
        return last["result"]

    def outside_us(outer: Callable[[], object]) -> float:
        times_s = []
        for _ in range(_CALLS):
            start = time.perf_counter()
            outer()
            times_s.append(time.perf_counter() - start - last["seconds"])
        return 1e6 * median(times_s)

    setattr(program, method, timed)
    # Calling `timed` by itself shows what the measuring costs.
    cold_us = outside_us(call) - outside_us(partial(timed, *last["arguments"]))
    setattr(program, method, lambda *_: last["result"])
    last["seconds"] = 0
    print(f"{name}: {outside_us(call):.1f} us alone, {cold_us:.0f} us between network runs")
    delattr(program, method)


@click.command()
@click.argument("model", type=click.Path(exists=True, path_type=Path))
@click.argument("photo", type=click.Path(exists=True, path_type=Path))
def main(model: Path, photo: Path) -> None:
    """Measure an INT8 detector on cpu-int8, with PHOTO scaled to 1920x1080. For Linux."""
    session = cugemm.load(model, "cpu-int8")  # This fills the kernel cache too.
    image = Image.open(photo).convert("RGB").resize((1920, 1080))
    with tempfile.TemporaryDirectory() as folder:
        image.save(path := Path(folder, "photo.jpg"))
        run: list[str | Path] = ["-m", "cugemm", "run", path, "-m", model, "--kernel", "cpu-int8"]
        _say_processes({_IMPORTS: ["-c", _IMPORTS], "cugemm-run, one photo": run})

    (program,) = session._open_engine().programs.values()
    picture = np.asarray(image)
    tensor = session.preprocess(picture)
    _say_added_time("session.run", partial(session.run, tensor), program, "run")
    _say_added_time("session.predict", partial(session.predict, picture), program, "detect")
    print(f"{session.kernel}, {len(os.sched_getaffinity(0))} cores, {session.predict(picture)}")


if __name__ == "__main__":
    main()
