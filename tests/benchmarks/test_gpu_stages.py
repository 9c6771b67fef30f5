"""The stages on the emulated driver, with a small model."""

import json
import os
import shutil
import subprocess
import sys
from types import SimpleNamespace

import numpy as np
import pytest

from benchmarks import gpu_stages, gpu_timing
from cugemm.runtime import nvml, selftest
from tests.bench.conftest import STAND_INS
from tests.cuda.emulator import DeviceArray, emulated_gpu

__all__ = ["emulated_gpu"]
pytestmark = pytest.mark.emulated


@pytest.fixture(scope="module")
def prepared(float_detector, tmp_path_factory):
    folder = tmp_path_factory.mktemp("prepared")
    assert next(gpu_stages.model(folder, str(float_detector)))["input"] == (3, 64, 64)
    return folder


@pytest.fixture
def stage(prepared, emulated_gpu, monkeypatch, tmp_path):
    """Runs a stage briefly, and gives its records as the report would hold them."""
    cupy = SimpleNamespace(asarray=lambda values: DeviceArray(emulated_gpu, values))
    monkeypatch.setitem(sys.modules, "cupy", cupy)
    monkeypatch.setattr(nvml, "_pci_bus_id", lambda: "none")
    for module, name, value in (
        (gpu_stages, "BATCHES", (1,)),
        (gpu_stages, "REPEATS", 1),
        (gpu_stages, "SWEEP_TILES", 1),
        (gpu_timing, "PICTURES_PER_ROUND", 1),
        (nvml, "SETTLE_S", 0),
        (nvml, "MEASURE_S", 0),
    ):
        monkeypatch.setattr(module, name, value)
    folder = shutil.copytree(prepared, tmp_path / "prepared")

    def run(name, *arguments):
        return json.loads(json.dumps(list(gpu_stages.STAGES[name](folder, *arguments))))

    run.folder = folder
    return run


def faults(records):
    return [record["fault"] for record in records if "fault" in record]


def test_the_byte_comparison_passes_and_sees_one_wrong_bit(stage):
    records = stage("bytes", "cuda-int8-mma")
    assert not faults(records) and records[0]["layers"] > 50
    assert all(record["values"] for record in records[1:])

    outputs = np.load(stage.folder / "int8.npy")
    outputs.view(np.uint32)[2, 0, -1] ^= 1
    np.save(stage.folder / "int8.npy", outputs)
    assert faults(stage("bytes", "cuda-int8-mma"))[0].startswith("batch 3: 1 of ")


def test_the_t4_variant_is_skipped_on_a_t4(stage):
    assert "skipped" in stage("bytes", "cuda-int8-mma-t4")[0]


def test_the_self_test_reports_each_case(stage, monkeypatch):
    quick = list(selftest.cases(quick=True))
    monkeypatch.setattr(selftest, "every_case", lambda: quick)
    assert stage("selftest", "cuda-int8-mma") == [{"check": case.name} for case in quick]


def test_speed_times_the_network_and_the_whole_way(stage, monkeypatch):
    monkeypatch.setattr(gpu_stages, "SLOWER_KERNELS", ())
    network, whole, profile = stage("speed")
    assert (network["runtime"], network["what"]) == ("cuda-int8-mma", "network")
    assert network["median_ms"] > 0 and network["launches"] > 0
    assert (whole["what"], whole["candidates"]) == ("picture to boxes", 30)
    assert "no GPU" in dict(profile["profile"]["facts"])["device"]


def test_the_sweeps_winners_are_checked_and_timed(stage):
    swept, check, *timings = stage("sweep")
    assert swept["sweep"]["times"] and check["values"]
    assert [each["runtime"] for each in timings] == ["cuda-int8-mma swept"] * 2


def test_the_float_kernel_is_within_its_tolerance(stage):
    (record,) = stage("bytes", "cuda-fp32")
    assert record["relative_error"] < 0.005


def test_the_tensorrt_stage_runs_on_a_stand_in(prepared, tmp_path):
    """In a process of its own, so that no other test meets the stand-ins."""
    script = """if True:
        from benchmarks import gpu_stages, gpu_timing
        gpu_timing.PICTURES_PER_ROUND, gpu_timing.nvml.SETTLE_S, gpu_timing.nvml.MEASURE_S = 1, 0, 0
        gpu_stages.main("prepared", "tensorrt")"""
    shutil.copytree(prepared, tmp_path / "prepared")
    paths = {"PYTHONPATH": os.pathsep.join([str(STAND_INS / "gpu"), *sys.path])}
    line = subprocess.check_output(
        [sys.executable, "-c", script], cwd=tmp_path, env=os.environ | paths, text=True
    )
    record = json.loads(line.removeprefix(gpu_stages.RECORD_MARK))
    assert record["median_ms"] > 0 and record["relative_error"] < 0.01
