"""A GPU's clock, memory, power and energy under load, from NVML. Any reading may be missing."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from statistics import fmean
from typing import Any

import pynvml

from cugemm.errors import CugemmError
from cugemm.timing import repeat

# Most GPUs since Ampere report power as the mean of the last second, so that long is discarded.
SETTLE_S = 1.0
# The energy counter moves in steps, so it needs a long stretch.
MEASURE_S = 2.0
_SAMPLES = 20


class UnavailableError(CugemmError):
    """NVML cannot be asked about this GPU at all. Inference does not need it."""


@dataclass(frozen=True)
class Usage:
    """Readings for the whole board, other processes and pauses between calls included."""

    calls: int
    seconds: float
    clock_mhz: float | None  # the mean, like the power
    top_clock_mhz: float | None
    memory_used_mib: float | None
    memory_total_mib: float | None
    power_w: float | None
    power_limit_w: float | None
    energy_per_call_mj: float | None
    energy_source: str | None


def _pci_bus_id() -> str:
    """Of CuPy's current device: NVML's own numbering ignores CUDA_VISIBLE_DEVICES."""
    import cupy

    return cupy.cuda.Device().pci_bus_id


@contextmanager
def _device() -> Iterator[Any]:
    try:
        pynvml.nvmlInit()
    except pynvml.NVMLError as error:
        raise UnavailableError(f"NVML, a part of the driver, does not start: {error}.") from None
    try:
        try:
            handle = pynvml.nvmlDeviceGetHandleByPciBusId(_pci_bus_id())
        except (pynvml.NVMLError, ImportError, RuntimeError):
            raise UnavailableError("NVML does not find CuPy's GPU. Check nvidia-smi.") from None
        yield handle
    finally:
        pynvml.nvmlShutdown()


def _read(query: Callable[..., Any], *arguments: Any) -> Any:
    try:
        return query(*arguments)
    except pynvml.NVMLError:  # Old GPUs, MIG and virtual machines each lack some.
        return None


def _mean(readings: list[int | None], unit: float = 1) -> float | None:
    present = [reading for reading in readings if reading is not None]
    return fmean(present) / unit if present else None


def describe() -> str:
    """The driver's version and the GPU's state now."""
    with _device() as gpu:
        parts = [f"driver {_read(pynvml.nvmlSystemGetDriverVersion)}"]
        if memory := _read(pynvml.nvmlDeviceGetMemoryInfo, gpu):
            parts.append(f"{memory.free >> 20} of {memory.total >> 20} MiB free")
        if limit_mw := _read(pynvml.nvmlDeviceGetEnforcedPowerLimit, gpu):
            parts.append(f"power limit {limit_mw / 1000:.0f} W")
    return ", ".join(parts)


def usage_under(call: Callable[[], object]) -> Usage:
    """Repeat `call`, which must wait for the GPU, for three seconds."""
    clocks_mhz: list[int | None] = []
    powers_mw: list[int | None] = []
    done = threading.Event()

    def sample(gpu: Any) -> None:
        while True:
            clocks_mhz.append(_read(pynvml.nvmlDeviceGetClockInfo, gpu, pynvml.NVML_CLOCK_SM))
            powers_mw.append(_read(pynvml.nvmlDeviceGetPowerUsage, gpu))
            if done.wait(MEASURE_S / _SAMPLES):
                return

    with _device() as gpu:
        repeat(call, SETTLE_S)
        # On a thread, so that the GPU does not idle during a query.
        sampler = threading.Thread(target=sample, args=(gpu,))
        sampler.start()
        try:
            before_mj = _read(pynvml.nvmlDeviceGetTotalEnergyConsumption, gpu)
            times_s = repeat(call, MEASURE_S)
            after_mj = _read(pynvml.nvmlDeviceGetTotalEnergyConsumption, gpu)
        finally:
            done.set()
            sampler.join()
        memory = _read(pynvml.nvmlDeviceGetMemoryInfo, gpu)
        top_clock_mhz = _read(pynvml.nvmlDeviceGetMaxClockInfo, gpu, pynvml.NVML_CLOCK_SM)
        limit_mw = _read(pynvml.nvmlDeviceGetEnforcedPowerLimit, gpu)

    calls, seconds = len(times_s), sum(times_s)
    power_w = _mean(powers_mw, 1000)
    energy_mj, source = None, None
    if before_mj is not None and after_mj is not None and after_mj > before_mj:
        energy_mj, source = (after_mj - before_mj) / calls, "the energy counter"
    elif power_w:
        energy_mj, source = 1000 * power_w * seconds / calls, "sampled power"
    return Usage(
        calls=calls,
        seconds=seconds,
        clock_mhz=_mean(clocks_mhz),
        top_clock_mhz=top_clock_mhz,
        memory_used_mib=memory and memory.used / 2**20,
        memory_total_mib=memory and memory.total / 2**20,
        power_w=power_w,
        power_limit_w=limit_mw and limit_mw / 1000,
        energy_per_call_mj=energy_mj,
        energy_source=source,
    )
