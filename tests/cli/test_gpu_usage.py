import threading

import pytest

from cugemm import DeviceError
from cugemm.cli.measure import gpu_usage
from cugemm.runtime import backends, nvml
from cugemm.runtime.reference import ReferenceBackend

ENERGY = "nvmlDeviceGetTotalEnergyConsumption"


def test_energy_comes_from_the_counter_without_the_settling_calls(nvml_library):
    def picture():
        nvml_library.energy_mj += 75

    facts = dict(gpu_usage(picture))
    assert facts.pop("energy per picture").startswith("75.0 mJ for the whole board, from the e")
    assert facts == {
        "SM clock under load": "1305 of 1590 MHz",
        "GPU memory in use": "360 of 15360 MiB",
        "power under load": "64 of 70 W",
    }
    assert nvml_library.open == 0


@pytest.mark.parametrize("unsupported", [{ENERGY}, set()], ids=["no counter", "stuck counter"])
def test_without_a_counter_energy_is_power_times_time(nvml_library, unsupported):
    nvml_library.unsupported = unsupported
    usage = nvml.usage_under(lambda: None)
    assert usage.energy_source == "sampled power"
    assert usage.energy_per_call_mj * usage.calls == pytest.approx(64_000 * usage.seconds)


def test_each_reading_may_be_missing(nvml_library):
    lacking = ("PowerUsage", "MemoryInfo", "MaxClockInfo", "EnforcedPowerLimit")
    nvml_library.unsupported = {ENERGY, *(f"nvmlDeviceGet{name}" for name in lacking)}
    assert [text for _, text in gpu_usage(lambda: None)] == ["1305 MHz", *["not reported"] * 3]
    assert nvml.describe() == "driver 580.82.07"


def test_another_gpus_readings_are_never_shown(nvml_library, monkeypatch):
    monkeypatch.setattr(nvml, "_pci_bus_id", lambda: "0000:00:05.0")
    ((_, text),) = gpu_usage(lambda: None)
    assert "does not find" in text and nvml_library.open == 0


def test_a_failing_gpu_is_not_blamed_on_nvml(nvml_library):
    threads = set(threading.enumerate())

    def picture():
        if set(threading.enumerate()) - threads:
            raise DeviceError("Out of GPU memory.")

    nvml.MEASURE_S = 60
    with pytest.raises(DeviceError):
        gpu_usage(picture)
    assert nvml_library.open == 0 and set(threading.enumerate()) <= threads


@pytest.mark.parametrize(
    ("option", "unsupported", "last_line"),
    [
        ("--cuda-profile", set(), "energy per picture: "),
        ("--cuda-profile", {"nvmlInitWithFlags"}, "clock, power and energy: unknown. NVML"),
        ("--profile", set(), "total "),
    ],
)
def test_cuda_profile_ends_with_what_nvml_has(
    command, int8_detector, nvml_library, monkeypatch, option, unsupported, last_line
):
    monkeypatch.setattr(backends, "open_backend", lambda *_: ReferenceBackend())
    nvml_library.unsupported = unsupported
    status, out, _ = command("run", "-m", int8_detector, option, "--bench", 1)
    assert status == 0 and out.splitlines()[-1].startswith(last_line)
