"""What `run` reports for --bench, --profile and --dump-layers."""

import re
from collections.abc import Callable
from pathlib import Path

import numpy as np

from cugemm.cli.outputs import Inputs, writing
from cugemm.cli.terminal import say, say_table
from cugemm.files import atomic_write
from cugemm.runtime.program import Profile
from cugemm.timing import seconds_of, summary

_MOST_WARM_UP_CALLS = 3
_LONGEST_LAYER_NAME = 120  # characters, leaving room within a file name's 255 bytes


def bench(call: Callable[[], object], runs: int) -> dict[str, float]:
    """Wall times of `runs` calls, after warming up."""
    for _ in range(min(runs, _MOST_WARM_UP_CALLS)):
        call()
    return summary([1000 * seconds_of(call) for _ in range(runs)])


def say_bench(results: dict[str, dict[str, float]]) -> None:
    rows = [
        [name, str(times["runs"])]
        + [f"{times[key]:.3f}" for key in ("median_ms", "min_ms", "p90_ms")]
        + [f"{1000 / times['median_ms']:.1f}"]
        for name, times in results.items()
    ]
    say()
    say_table(["bench", "runs", "median ms", "min ms", "p90 ms", "per second"], rows)


def say_profile(profile: Profile) -> None:
    total_ms = sum(timing.time_ms for timing in profile.timings)
    part_totals: dict[str, float] = {}
    for timing in profile.timings:
        for part, time_ms in timing.parts_ms:
            part_totals[part] = part_totals.get(part, 0) + time_ms

    def numbers(time_ms: float, macs: int, parts: dict[str, float]) -> list[str]:
        gmacs = macs / time_ms / 1e6 if time_ms else 0
        cells = [f"{time_ms:.3f}", f"{time_ms / (total_ms or 1):.1%}"]
        cells.append(f"{gmacs:.1f}" if gmacs else "")
        if profile.peak_gmacs:
            cells.append(f"{gmacs / profile.peak_gmacs:.1%}" if gmacs else "")
        return cells + [f"{parts[part]:.3f}" if part in parts else "" for part in part_totals]

    header = ["layer", "kernel", "ms", "share", "GMAC/s"]
    header += ["of peak"] if profile.peak_gmacs else []
    header += [f"{part} ms" for part in part_totals]
    rows = [
        [timing.name, timing.kernel, *numbers(timing.time_ms, timing.macs, dict(timing.parts_ms))]
        for timing in profile.timings
    ]
    total_macs = sum(timing.macs for timing in profile.timings)
    rows.append(["total", "", *numbers(total_ms, total_macs, part_totals)])
    say()
    say_table(header, rows, text_columns=2)
    for label, fact in profile.facts:
        say(f"{label}: {fact}")


def gpu_usage(call: Callable[[], object]) -> list[tuple[str, str]]:
    """A profile's lines for what NVML reads while `call` handles one picture after another."""
    from cugemm.runtime import nvml

    try:
        usage = nvml.usage_under(call)
    except nvml.UnavailableError as error:
        return [("clock, power and energy", f"unknown. {error}")]

    def share(value: float | None, most: float | None, unit: str) -> str:
        if value is None:
            return "not reported"
        return f"{value:.0f} of {most:.0f} {unit}" if most else f"{value:.0f} {unit}"

    energy = "not reported"
    if usage.energy_per_call_mj is not None:
        energy = (
            f"{usage.energy_per_call_mj:.1f} mJ for the whole board, from {usage.energy_source} "
            f"over {usage.calls} runs in {usage.seconds:.1f} s"
        )
    return [
        ("SM clock under load", share(usage.clock_mhz, usage.top_clock_mhz, "MHz")),
        ("GPU memory in use", share(usage.memory_used_mib, usage.memory_total_mib, "MiB")),
        ("power under load", share(usage.power_w, usage.power_limit_w, "W")),
        ("energy per picture", energy),
    ]


def dump_layers(layers: dict[str, np.ndarray], folder: Path, inputs: Inputs) -> None:
    """One .npy file for each layer, numbered in the order in which they ran."""
    digits = max(3, len(str(len(layers))))
    for index, (name, values) in enumerate(layers.items()):
        plain = re.sub(r"[^A-Za-z0-9.-]+", "_", name).strip("_")[-_LONGEST_LAYER_NAME:]
        path = folder / f"{index:0{digits}}_{plain}.npy"
        inputs.check_output(path, [".npy"])
        with writing(path), atomic_write(path) as file:
            np.save(file, np.ascontiguousarray(values))
