"""Timing on a GPU, in the same way for cugemm and its peers."""

from collections.abc import Callable
from itertools import pairwise
from typing import Any

import numpy as np

from cugemm.runtime import nvml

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
        nvml.repeat(call, nvml.SETTLE_S + nvml.MEASURE_S)
    steady = times_ms[len(times_ms) // 3 :]
    least, median, p90 = np.percentile(steady, (0, 50, 90)).tolist()
    return record | {"runs": len(steady), "median_ms": median, "min_ms": least, "p90_ms": p90}
