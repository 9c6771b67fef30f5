"""The doctor on machines that are made of a stand-in driver and CuPy, under the real probe."""

import ctypes
import importlib.metadata
import json
import sys
from types import SimpleNamespace

import pytest

from cugemm import DeviceError, KernelUnavailableError
from cugemm.cli import doctor
from cugemm.runtime.cuda import probe
from cugemm.runtime.reference import ReferenceBackend
from tests.cli.test_commands import WrongBackend


class Machine:
    """A Colab T4 until a test changes it."""

    def __init__(self):
        self.has_driver, self.has_nvrtc, self.wheels = True, True, ["cupy-cuda13x"]
        self.gpu, self.capability = "Tesla T4", 75
        self.faults = {}

    def load_driver(self, name):
        if not self.has_driver:
            raise OSError(f"{name}: cannot open shared object file")
        return SimpleNamespace(
            cuInit=lambda flags: 0,
            cuDriverGetVersion=lambda version: setattr(version._obj, "value", 13000),
        )

    def getVersion(self):
        if not self.has_nvrtc:
            raise RuntimeError("Failure finding libnvrtc.so")
        return (13, 0)

    def getSupportedArchs(self):
        return (60, 61, 70, 75, 80)

    def getDevice(self):
        return 0

    def getDeviceProperties(self, device):
        return {
            "name": self.gpu.encode(),
            "major": self.capability // 10,
            "minor": self.capability % 10,
            "multiProcessorCount": 40,
            "sharedMemPerMultiprocessor": 65536,
            "sharedMemPerBlockOptin": 65536,
            "maxThreadsPerMultiProcessor": 1024,
        }

    cudaDevAttrClockRate = 13

    def deviceGetAttribute(self, attribute, device):
        return 1_590_000

    def open_backend(self, name):
        if name.startswith("cuda"):
            probe.check_capability(name, probe.usable_gpu())
        return self.faults.get(name, ReferenceBackend)()


@pytest.fixture
def machine(monkeypatch, nvml_library):
    machine = Machine()
    monkeypatch.setattr(probe, "_first_user", None)
    fake_ctypes = SimpleNamespace(**vars(ctypes) | {"CDLL": machine.load_driver})
    monkeypatch.setattr(probe, "ctypes", fake_ctypes)
    monkeypatch.setitem(sys.modules, "cupy", SimpleNamespace(__version__="14.0.1"))
    monkeypatch.setitem(sys.modules, "cupy.cuda", SimpleNamespace(nvrtc=machine, runtime=machine))
    monkeypatch.setattr(
        importlib.metadata,
        "distributions",
        lambda: [SimpleNamespace(name=name) for name in machine.wheels],
    )
    monkeypatch.setattr(doctor, "open_backend", machine.open_backend)
    return machine


def problems(command):
    """Each failing subject's text, and the kernel that auto takes."""
    record = json.loads(command("doctor", "--json").out)
    failing = {each["subject"]: each["text"] for each in record["findings"] if not each["ok"]}
    return failing, record["auto"]


def test_a_t4_has_no_problems(command, machine):
    status, out, _ = command("doctor")
    assert status == 0 and out.endswith("auto runs cuda-int8-mma.\n")
    assert "Tesla T4, sm_75" in out and "driver 580.82.07, 15000 of 15360 MiB free" in out
    assert problems(command)[0] == {}


def test_no_driver_is_explained_once_and_is_no_failure(command, machine):
    machine.has_driver = False
    status, out, _ = command("doctor")
    assert status == 0 and out.endswith("auto runs cpu-int8.\n")
    assert (out.count("No NVIDIA driver"), out.count("See driver.")) == (1, 5)


@pytest.mark.parametrize(
    ("change", "subject", "advice", "auto"),
    [
        ({"wheels": ["cupy-cuda12x", "cupy_cuda13x"]}, "CuPy", "pip uninstall", "cuda-int8-mma"),
        ({"has_nvrtc": False}, "NVRTC", "cupy-cuda13x[ctk]", "cpu-int8"),
        ({"gpu": "Tesla P100", "capability": 60}, "GPU", "no dp4a", "cpu-int8"),
        ({"capability": 70}, "cuda-int8-mma", "no INT8 tensor cores", "cuda-int8-fused"),
    ],
)
def test_each_problem_gets_its_own_advice(command, machine, change, subject, advice, auto):
    vars(machine).update(change)
    failing, chosen = problems(command)
    assert next(iter(failing)) == subject and advice in failing[subject] and chosen == auto


def test_no_cupy(command, machine, monkeypatch):
    monkeypatch.setitem(sys.modules, "cupy", None)
    failing, chosen = problems(command)
    assert "pip install" in failing["CuPy"] and chosen == "cpu-int8"


def test_wrong_bytes_rule_a_kernel_out(command, machine):
    def guarded():
        raise DeviceError("The guard saw wrong bytes.")

    machine.faults = {"cuda-int8-mma": guarded, "cpu-int8": WrongBackend}
    failing, chosen = problems(command)
    assert (list(failing), chosen) == (["cuda-int8-mma", "cpu-int8"], "cuda-int8-fused")


def test_it_fails_only_if_no_fast_kernel_runs(command, machine):
    def broken():
        raise KernelUnavailableError("Reinstall numba.")

    machine.has_driver, machine.faults = False, {"cpu-int8": broken}
    status, out, err = command("doctor")
    assert status == 1 and "Reinstall numba." in out and "no fast kernel" in err


def test_an_unusable_cache_folder_is_named(command, machine, monkeypatch, int8_detector):
    monkeypatch.setenv("CUGEMM_CACHE_DIR", str(int8_detector / "cache"))
    assert "CUGEMM_CACHE_DIR" in problems(command)[0]["cache"]
