"""Everything that needs a GPU, within a time limit, in one JSON report: `make gpu-check`.

Each stage is a process of its own, so a crash or a hang costs only that stage.
"""

import json
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from importlib.util import find_spec
from itertools import groupby
from pathlib import Path
from typing import Any

import click

from benchmarks import gpu_report
from benchmarks.gpu_report import Result
from benchmarks.gpu_stages import INT8_VARIANTS, RECORD_MARK, VARIANTS
from cugemm.cli.outputs import Inputs
from cugemm.cli.terminal import notice
from cugemm.errors import CugemmError
from cugemm.files import atomic_write
from cugemm.runtime.cpu.threads import usable_cores

ROOT = Path(__file__).parents[1]
_SETUP = ("doctor", "model")
_SANITIZER_TOOLS = ("memcheck", "racecheck", "synccheck")
_MOST_AT_ONCE = 4  # Each process has a CUDA context, and compiles on every core.
_LOG_LINES = 40


@dataclass(frozen=True)
class Stage:
    name: str  # its kind, then any variant
    command: tuple[str, ...]
    weight: float  # a guess at its seconds on two cores; only the ratios matter
    timed: bool = True  # If not, it may share the GPU with other stages of its kind.
    missing: str = ""  # why it cannot run here

    @property
    def kind(self) -> str:
        return self.name.split()[0]


def _sanitizer() -> str | None:
    toolkit = Path(os.environ.get("CUDA_HOME", "/usr/local/cuda"), "bin")
    return shutil.which("compute-sanitizer") or shutil.which("compute-sanitizer", path=toolkit)


def all_stages(folder: Path, model: Path | None) -> list[Stage]:
    """The most telling come first, and the two that can be slow come last."""

    def command(*arguments: object) -> tuple[str, ...]:
        return (sys.executable, "-m", "benchmarks.gpu_stages", str(folder), *map(str, arguments))

    def needs(module: str) -> str:
        return "" if find_spec(module) else f"{module} is not installed"

    sanitizer = _sanitizer()
    # CuPy probes with calls that may fail, which is no fault of a kernel.
    options = ("--error-exitcode", "9", "--report-api-errors", "no")
    return [
        Stage("doctor", command("doctor"), 5),
        Stage("model", command("model", *filter(None, [model])), 20),
        *(Stage(f"bytes {name}", command("bytes", name), 45, False) for name in VARIANTS),
        Stage("speed", command("speed"), 30),
        Stage("pytorch", command("pytorch"), 40, missing=needs("torch")),
        *(
            Stage(f"selftest {name}", command("selftest", name), 40, False)
            for name in INT8_VARIANTS
        ),
        *(
            Stage(
                f"sanitizer {tool}",
                (str(sanitizer), "--tool", tool, *options, *command("sanitizer")),
                30,
                timed=False,
                missing="" if sanitizer else "compute-sanitizer is not installed",
            )
            for tool in _SANITIZER_TOOLS
        ),
        Stage("cublas", command("cublas"), 10),
        Stage("sweep", command("sweep"), 90),
        Stage("tensorrt", command("tensorrt"), 110, missing=needs("tensorrt")),
    ]


class Runner:
    """Runs stages in order, and shares out the time that is left among those still to come."""

    def __init__(
        self, stages: Sequence[Stage], seconds: float, environment: dict[str, str], workers: int
    ) -> None:
        self._stages, self._environment, self._workers = stages, environment, workers
        self._deadline = time.monotonic() + seconds
        self._running: set[subprocess.Popen[bytes]] = set()
        self._lock = threading.Lock()
        self._stopped = ""

    def run(self, finished: Callable[[Result], None]) -> None:
        for (_, timed), group in groupby(self._stages, lambda stage: (stage.kind, stage.timed)):
            with ThreadPoolExecutor(1 if timed else self._workers) as pool:
                try:
                    for result in pool.map(self._run, group):
                        finished(result)
                        if result.name in _SETUP and not result.records:
                            self._stop(f"{result.name} did not finish, so no later stage runs")
                        elif result.name == "doctor" and not result.records[0]["gpu"]:
                            self._stop("there is no usable GPU, so no later stage runs")
                except BaseException:
                    self._stop("interrupted")
                    raise

    def _stop(self, reason: str) -> None:
        with self._lock:
            self._stopped = self._stopped or reason
            for process in self._running:
                _kill(process)

    def _limit_s(self, stage: Stage) -> float:
        """Up to twice its share, since most stages leave some of theirs."""
        left_s = max(0, self._deadline - time.monotonic())
        if stage.name in _SETUP:  # Nothing else can run without it.
            return left_s
        later = self._stages[self._stages.index(stage) + 1 :]
        others = sum(
            each.weight / (1 if each.timed else self._workers) for each in later if not each.missing
        )
        return left_s * 2 * stage.weight / (2 * stage.weight + others)

    def _run(self, stage: Stage) -> Result:
        start, limit_s = time.monotonic(), self._limit_s(stage)
        # A file, since a pipe would stay open for as long as a stuck child lives.
        with tempfile.TemporaryFile() as output:
            with self._lock:
                if reason := self._stopped or stage.missing:
                    return Result(stage.name, "skipped", log=[reason])
                process = subprocess.Popen(
                    stage.command,
                    stdin=subprocess.DEVNULL,
                    stdout=output,
                    stderr=subprocess.STDOUT,
                    env=self._environment,
                    cwd=ROOT,
                    start_new_session=True,
                )
                self._running.add(process)
            with suppress(subprocess.TimeoutExpired):
                process.wait(limit_s)
            exit_status = process.returncode
            with self._lock:
                _kill(process)
                self._running.remove(process)
            with suppress(subprocess.TimeoutExpired):  # Nothing ends a process stuck in the driver.
                process.wait(2)
            output.seek(0)
            lines = output.read().decode(errors="replace").splitlines()
        return _result(stage, exit_status, time.monotonic() - start, lines)


def _kill(process: subprocess.Popen[bytes]) -> None:
    with suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGKILL)


def _result(stage: Stage, exit_status: int | None, seconds: float, lines: list[str]) -> Result:
    records: list[dict[str, Any]] = []
    log = []
    for line in lines:
        before, mark, record = line.partition(RECORD_MARK)
        try:
            records += [json.loads(record)] if mark else []
        except ValueError:  # cut off as the process was killed
            before = line
        log += [before] if before.strip() else []
    if len(log) > _LOG_LINES:  # A sanitizer's first finding matters, and a traceback's last line.
        log[_LOG_LINES // 2 : -_LOG_LINES // 2] = ["..."]

    refusals = [record["skipped"] for record in records if "skipped" in record]
    if stage.kind == "sanitizer":
        refusals += [line for line in log if "Device not supported" in line]
    if any("fault" in record for record in records):
        status = "failed"
    elif refusals:
        status, log = "skipped", refusals[:1]
    else:
        status = {None: "timed out", 0: "ok"}.get(exit_status, "failed")
    return Result(stage.name, status, round(seconds, 1), exit_status, records, log)


@click.command(context_settings={"help_option_names": ["-h", "--help"], "show_default": True})
@click.option("-o", "--output", type=click.Path(path_type=Path), default="gpu-report.json")
@click.option(
    "--model",
    type=click.Path(exists=True, dir_okay=False, resolve_path=True, path_type=Path),
    help="A float YOLOv8 file, in place of a YOLOv8n with random weights.",
)
@click.option("--only", metavar="KINDS", help="Run just these stages, such as speed,pytorch.")
@click.option("--minutes", type=click.FloatRange(0, min_open=True), default=7.5, help="The limit.")
def main(output: Path, model: Path | None, only: str | None, minutes: float) -> None:
    """Check and time the CUDA kernels. The exit status is 1 if a stage fails or times out."""
    try:
        Inputs(filter(None, [model])).check_output(output, [".json"])
    except CugemmError as error:
        raise click.ClickException(str(error)) from None
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with tempfile.TemporaryDirectory(prefix="cugemm-gpu-check-") as folder:
        stages = all_stages(Path(folder), model)
        if only:
            kinds, wanted = dict.fromkeys(stage.kind for stage in stages), only.split(",")
            if not kinds.keys() >= set(wanted):
                raise click.BadParameter(f"choose from {', '.join(kinds)}.", param_hint="--only")
            stages = [stage for stage in stages if stage.kind in (*_SETUP, *wanted)]
        results: list[Result] = []

        def finished(result: Result) -> None:
            if result.status != "skipped" or result.log != results[-1].log:  # each reason once
                notice(gpu_report.progress_line(result))
            results.append(result)
            report = gpu_report.record(results, complete=len(results) == len(stages))
            with atomic_write(output) as file:
                file.write(json.dumps(report, indent=1).encode())

        # An empty cache, so that an earlier sweep neither helps the default tiles nor is replaced.
        environment = os.environ | {"CUGEMM_CACHE_DIR": folder}
        environment.pop("CUGEMM_CUDA_T4_KERNELS", None)
        Runner(stages, 60 * minutes, environment, min(usable_cores(), _MOST_AT_ONCE)).run(finished)
    gpu_report.say_summary(results)
    notice(f"Wrote {output}")
    sys.exit(0 if gpu_report.passed(results) else 1)


if __name__ == "__main__":
    main()
