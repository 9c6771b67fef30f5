"""Timing calls on the host's clock."""

import time
from collections.abc import Callable, Sequence

import numpy as np

_FEWEST_ROUNDS, _MOST_ROUNDS = 7, 2000


def seconds_of(call: Callable[[], object]) -> float:
    start = time.perf_counter()
    call()
    return time.perf_counter() - start


def repeat(call: Callable[[], object], seconds: float) -> list[float]:
    """The time of each call: at least one, and more until `seconds` have passed."""
    times_s: list[float] = []
    end = time.perf_counter() + seconds
    while not times_s or time.perf_counter() < end:
        times_s.append(seconds_of(call))
    return times_s


def median_seconds(calls: Sequence[Callable[[], object]], seconds: float) -> list[float]:
    """The calls take turns, so that a busy machine slows them all alike."""
    rounds: list[list[float]] = []
    end = time.perf_counter() + seconds
    while len(rounds) < _FEWEST_ROUNDS or (
        len(rounds) < _MOST_ROUNDS and time.perf_counter() < end
    ):
        rounds.append([])
        for call in calls:
            call()  # The one before has pushed its weights out of the cache.
            rounds[-1].append(seconds_of(call))
    return np.median(rounds, axis=0).tolist()


def summary(times_ms: Sequence[float]) -> dict[str, float]:
    least, median, p90 = np.percentile(times_ms, (0, 50, 90)).tolist()
    return {"runs": len(times_ms), "median_ms": median, "min_ms": least, "p90_ms": p90}
