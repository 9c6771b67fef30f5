"""The report of `make gpu-check`: each stage's result, the times side by side, and the targets."""

from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, field
from typing import Any

from cugemm.cli.terminal import say, say_table

_T4_MOST_MS = {"network": 0.70, "picture to boxes": 1.2}
_H100_LEAST_SPEED_UP = {1: 3.0, 32: 2.0}  # over PyTorch, by batch


@dataclass(frozen=True)
class Result:
    name: str
    status: str  # ok, failed, timed out or skipped
    seconds: float = 0
    exit_status: int | None = None
    records: list[dict[str, Any]] = field(default_factory=list)
    log: list[str] = field(default_factory=list)


def passed(results: Sequence[Result]) -> bool:
    return all(result.status in ("ok", "skipped") for result in results)


def progress_line(result: Result) -> str:
    faults = [record["fault"] for record in result.records if "fault" in record]
    reasons = [] if result.status in ("ok", "timed out") else faults[:1] or result.log[-1:]
    return f"{result.name:28} {result.status:9} {result.seconds:5.1f} s  {''.join(reasons)}".strip()


def _records(results: Sequence[Result], key: str) -> list[dict[str, Any]]:
    return [record for result in results for record in result.records if key in record]


def _gpu(results: Sequence[Result]) -> str | None:
    return next((record["gpu"] for record in _records(results, "gpu")), None)


def _targets(results: Sequence[Result]) -> Iterator[dict[str, Any]]:
    """Each is for one GPU and the built-in YOLOv8n, and is judged on the default tiles."""
    if not any(record["built_in"] for record in _records(results, "built_in")):
        return
    words = (_gpu(results) or "").replace("-", " ").split()
    medians_ms = {
        (each["runtime"].split()[0], each["what"], each["batch"]): each["median_ms"]
        for each in _records(results, "median_ms")
        if "swept" not in each["runtime"] and "fault" not in each
    }
    for what, most_ms in _T4_MOST_MS.items():
        if "T4" in words and (ours_ms := medians_ms.get(("cuda-int8-mma", what, 1))):
            target = f"{what} in at most {most_ms} ms"
            yield {"target": target, "measured": ours_ms, "met": ours_ms <= most_ms}
    for batch, least in _H100_LEAST_SPEED_UP.items():
        ours_ms = medians_ms.get(("cuda-int8-mma", "network", batch))
        peer_ms = medians_ms.get(("PyTorch", "network", batch))
        if "H100" in words and ours_ms and peer_ms:
            target = f"at least {least:g}x PyTorch at batch {batch}"
            ratio = peer_ms / ours_ms
            yield {"target": target, "measured": ratio, "met": ratio >= least}


def record(results: Sequence[Result], complete: bool) -> dict[str, Any]:
    return {
        "gpu": _gpu(results),
        "complete": complete,
        "passed": complete and passed(results),
        "targets": list(_targets(results)),
        "stages": [asdict(result) for result in results],
    }


def say_summary(results: Sequence[Result]) -> None:
    timings = sorted(_records(results, "median_ms"), key=lambda each: (each["what"], each["batch"]))
    if not timings:
        return
    rows = [
        [
            each["what"],
            each["runtime"] + (", WRONG OUTPUT" if "fault" in each else ""),
            str(each["batch"]),
            f"{each['median_ms']:.3f}",
            f"{1000 * each['batch'] / each['median_ms']:.0f}",
            f"{each['clock_mhz']:.0f}" if each.get("clock_mhz") else "",
        ]
        for each in timings
    ]
    say(f"Times on {_gpu(results)}")
    say_table(["what", "runtime", "batch", "median ms", "pictures/s", "SM MHz"], rows, 2)
    for each in _targets(results):
        say(
            f"Target {'met' if each['met'] else 'MISSED'}: {each['target']}: {each['measured']:.3f}"
        )
