"""Timing on a GPU, in the same way for cugemm and its peers."""

from collections.abc import Callable
from itertools import pairwise
from typing import Any

from cugemm.runtime import nvml
from cugemm.timing import repeat, summary

PICTURES_PER_ROUND = 500


def repeats_for(batch: int) -> int:
    return max(PICTURES_PER_ROUND // batch, PICTURES_PER_ROUND // 10, 1)


def event_times_ms(launch: Callable[[], object], repeats: int) -> list[float]:
    """Of launches queued back to back on CuPy's current stream."""
    import cupy

    events = [cupy.cuda.Event() for _ in range(repeats + 1)]
    events[0].record()
    for event in events[1:]:
        launch()
        event.record()
    events[-1].synchronize()
    return [cupy.cuda.get_elapsed_time(*pair) for pair in pairwise(events)]


def timing(
    runtime: str, what: str, batch: int, one_round: Callable[[], list[float]]
) -> dict[str, Any]:
    """A record of three seconds of rounds. The first third, while the clock settles, is dropped."""
    times_ms: list[float] = []

    def call() -> None:
        times_ms.extend(one_round())

    record: dict[str, Any] = {"runtime": runtime, "what": what, "batch": batch}
    try:
        usage = nvml.usage_under(call)
        record |= {"clock_mhz": usage.clock_mhz, "power_w": usage.power_w}
    except nvml.UnavailableError:
        repeat(call, nvml.SETTLE_S + nvml.MEASURE_S)
    return record | summary(times_ms[len(times_ms) // 3 :])
