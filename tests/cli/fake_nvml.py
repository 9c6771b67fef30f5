"""A stand-in for libnvidia-ml, underneath the real pynvml."""

import pynvml
import pytest

from cugemm.runtime import nvml

BUS_ID = "0000:00:04.0"


class Library:
    """Answers as a T4 would. Functions named in `unsupported` return NVML's code for that."""

    def __init__(self):
        self.open, self.energy_mj, self.unsupported = 0, 5_000_000, set()

    def __getattr__(self, name):
        answer = object.__getattribute__(self, f"_{name}")

        def function(*arguments):
            if name in self.unsupported:
                return pynvml.NVML_ERROR_NOT_SUPPORTED
            if not self.open and name != "nvmlInitWithFlags":
                return pynvml.NVML_ERROR_UNINITIALIZED
            return answer(*(getattr(each, "_obj", each) for each in arguments)) or 0

        return function

    def _nvmlInitWithFlags(self, flags):
        self.open += 1

    def _nvmlShutdown(self):
        self.open -= 1

    def _nvmlSystemGetDriverVersion(self, text, size):
        text.value = b"580.82.07"

    def _nvmlDeviceGetHandleByPciBusId_v2(self, bus_id, handle):
        return 0 if bus_id.value == BUS_ID.encode() else pynvml.NVML_ERROR_NOT_FOUND

    def _nvmlDeviceGetClockInfo(self, handle, kind, mhz):
        mhz.value = 1305 if kind.value == pynvml.NVML_CLOCK_SM else 5000

    def _nvmlDeviceGetMaxClockInfo(self, handle, kind, mhz):
        mhz.value = 1590 if kind.value == pynvml.NVML_CLOCK_SM else 5001

    def _nvmlDeviceGetMemoryInfo(self, handle, memory):
        memory.total, memory.used, memory.free = 15360 << 20, 360 << 20, 15000 << 20

    def _nvmlDeviceGetPowerUsage(self, handle, milliwatts):
        milliwatts.value = 64_000

    def _nvmlDeviceGetEnforcedPowerLimit(self, handle, milliwatts):
        milliwatts.value = 70_000

    def _nvmlDeviceGetTotalEnergyConsumption(self, handle, millijoules):
        millijoules.value = self.energy_mj


@pytest.fixture
def nvml_library(monkeypatch):
    library = Library()
    monkeypatch.setattr(pynvml, "nvmlLib", library)
    monkeypatch.setattr(pynvml, "_nvmlGetFunctionPointer_cache", {})
    monkeypatch.setattr(nvml, "_pci_bus_id", lambda: BUS_ID)
    monkeypatch.setattr(nvml, "SETTLE_S", 0.002)
    monkeypatch.setattr(nvml, "MEASURE_S", 0.01)
    return library
