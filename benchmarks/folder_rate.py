"""Time `cugemm run FOLDER --json` beside the rate that decoding and the network allow.

MODEL is a quantized detector or classifier. The JPEGs in PICTURES are copied, in turn, until
there are enough. Needs Linux.

The bound is every core busy with nothing but Pillow's decoding and Session.run, on one thread
each, where the network is most efficient. The command is timed from its start to its exit.
"""

import multiprocessing
import shutil
import statistics
import sys
import tempfile
import time
from itertools import cycle, islice
from multiprocessing.synchronize import Barrier
from pathlib import Path
from typing import Any

import click
from PIL import Image

import cugemm
from benchmarks.pipelines import PATH, cost_of
from cugemm.runtime.cpu.threads import usable_cores
from cugemm.tasks.finding import find_pictures

TARGET = 0.8


def _bare_share(model: Path, paths: list[Path], ready: Barrier, times: Any) -> None:
    session = cugemm.load(model, "cpu-int8", threads=1)
    tensor = session.preprocess(paths[0])
    session.run(tensor)
    ready.wait()
    start, start_cpu = time.perf_counter(), time.process_time()
    for path in paths:
        with Image.open(path) as image:
            image.load()
    decoded_cpu = time.process_time()
    for _ in paths:
        session.run(tensor)
    end, end_cpu = time.perf_counter(), time.process_time()
    times.put((len(paths) / (end - start), decoded_cpu - start_cpu, end_cpu - decoded_cpu))


def _bound(model: Path, paths: list[Path], cores: int) -> list[float]:
    """Pictures a second, and the CPU seconds of decoding and of the network."""
    context = multiprocessing.get_context("spawn")
    ready, times = context.Barrier(cores), context.SimpleQueue()
    shares = [
        context.Process(target=_bare_share, args=(model, paths[core::cores], ready, times))
        for core in range(cores)
    ]
    for share in shares:
        share.start()
    for share in shares:
        share.join()
        assert share.exitcode == 0
    return [sum(column) for column in zip(*(times.get() for _ in shares), strict=True)]


@click.command(help=__doc__)
@click.argument("model", type=PATH)
@click.argument("pictures", type=PATH)
@click.option("--count", default=1000, show_default=True)
@click.option("--rounds", default=3, show_default=True)
def main(model: Path, pictures: Path, count: int, rounds: int) -> None:
    jpegs = [each for each in find_pictures(pictures) if each.suffix.lower() in (".jpg", ".jpeg")]
    if not jpegs:
        raise click.UsageError(f"{pictures} holds no JPEGs.")
    cores, shares = usable_cores(), []
    with tempfile.TemporaryDirectory() as folder:
        paths = [Path(folder, f"{number:06}.jpg") for number in range(count)]
        for source, path in zip(islice(cycle(jpegs), count), paths, strict=True):
            shutil.copyfile(source, path)
        for _ in range(rounds):  # They take turns, so that a noisy machine slows both alike.
            bound, decoding_s, network_s = _bound(model, paths, cores)
            command = ["-m", "cugemm", "run", folder, "-m", model, "--kernel", "cpu-int8", "--json"]
            time_s, cpu_s, peak_mib, lines = cost_of(command)
            assert lines == count
            shares.append(count / time_s / bound)
            click.echo(
                f"bound {bound:.1f}/s (decoding {decoding_s:.2f} and network {network_s:.2f} CPU s)"
                f", command {count / time_s:.1f}/s ({cpu_s:.2f} CPU s, {peak_mib:.0f} MiB): "
                f"{shares[-1]:.0%}, or {(decoding_s + network_s) / cpu_s:.0%} by CPU time"
            )
    share = statistics.median(shares)
    click.echo(
        f"{count} JPEGs on {cores} cores: {share:.0%} of the bound; the target is {TARGET:.0%}."
    )
    sys.exit(share < TARGET)


if __name__ == "__main__":
    main()
