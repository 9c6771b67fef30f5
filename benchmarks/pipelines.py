"""Time `cugemm run` or `cugemm eval` beside the script that a user would otherwise write.

Each is a new process, timed from its start to its exit, and they take turns. The script is
peer_script.py, on each runtime that is given a model. Needs Linux.
"""

import compileall
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import click
import numpy as np

from cugemm.tasks.datasets import load_dataset

ROOT = Path(__file__).resolve().parents[1]
PATH = click.Path(exists=True, path_type=Path, resolve_path=True)


class Cost(NamedTuple):
    time_s: float
    cpu_s: float
    peak_mib: float
    lines: int  # that it printed


def cost_of(arguments: Sequence[object], checkout: Path = ROOT) -> Cost:
    """Of a Python process that imports cugemm from `checkout`."""
    compileall.compile_dir(checkout / "cugemm", quiet=1)  # as installing it does
    command = [sys.executable, *map(str, arguments)]
    with tempfile.TemporaryFile() as lines, tempfile.TemporaryFile() as notices:
        start = time.perf_counter()
        process = subprocess.Popen(command, stdout=lines, stderr=notices, cwd=checkout)
        _, process.returncode, usage = os.wait4(process.pid, 0)
        time_s = time.perf_counter() - start
        lines.seek(0)
        notices.seek(0)
        if process.returncode:
            raise click.ClickException(notices.read().decode(errors="replace"))
        cpu_s = usage.ru_utime + usage.ru_stime
        return Cost(time_s, cpu_s, usage.ru_maxrss / 1024, sum(1 for _ in lines))


@click.command(help=__doc__)
@click.argument("job", type=click.Choice(["run", "eval"]))
@click.argument("source", type=PATH)
@click.argument("model", type=PATH)
@click.option("--onnxruntime", type=PATH, help="Its model.")
@click.option("--openvino", type=PATH, help="Its model.")
@click.option("--save", is_flag=True, help="Also draw and save the boxes.")
@click.option("--checkout", type=PATH, help="Another checkout of cugemm to time.")
@click.option("--rounds", default=3, show_default=True)
def main(
    job: str,
    source: Path,
    model: Path,
    save: bool,
    checkout: Path | None,
    rounds: int,
    **peers: Path | None,
) -> None:
    with tempfile.TemporaryDirectory() as folder:
        ours: list[object] = ["-m", "cugemm", job, "--json", *["-o", folder] * save]
        ours += [source, "-m", model] if job == "run" else [model, "--data", source]
        if source.suffix == ".yaml":
            source = load_dataset(source, "val").pictures[0].parent
        entries = {"cugemm": (ours, ROOT)} | ({"checkout": (ours, checkout)} if checkout else {})
        script = ROOT / "benchmarks/peer_script.py"
        for runtime, its_model in peers.items():
            if its_model:
                entries[runtime] = (
                    [script, runtime, its_model, job, source, *[folder] * save],
                    ROOT,
                )
        costs = [[cost_of(*entry) for entry in entries.values()] for _ in range(rounds)]
    for name, (time_s, cpu_s, peak_mib, _) in zip(entries, np.median(costs, axis=0), strict=True):
        click.echo(f"{name:12} {time_s:6.2f} s {cpu_s:6.2f} CPU s {peak_mib:5.0f} MiB")


if __name__ == "__main__":
    main()
