"""Opening, batches, threads, profiles and failures, on the emulator."""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest

import cugemm
from cugemm import DeviceError, KernelUnavailableError
from cugemm.kernels.cuda import packing
from cugemm.kernels.cuda.gpu import Engine
from cugemm.runtime.cuda import CudaBackend, backend, probe
from cugemm.runtime.reference import ReferenceProgram
from cugemm.runtime.selftest import ConvShape, conv_case
from tests.cuda import checks
from tests.cuda.emulator import EMULATED_H100, EMULATED_T4, DeviceArray

pytestmark = pytest.mark.emulated

SHAPE = ConvShape((5, 9), 16, 32, (3, 3))


def test_a_missing_driver_is_found_without_importing_cupy_or_the_launch_code():
    code = """
import sys
from cugemm.errors import KernelUnavailableError
from cugemm.runtime.cuda import CudaBackend, probe
probe._DRIVER_LIBRARY = "no-such-library"
try:
    CudaBackend("cuda-int8-mma")
except KernelUnavailableError as error:
    print(error, {"cupy", "cugemm.runtime.cuda.planner"} & set(sys.modules))
"""
    output = subprocess.check_output([sys.executable, "-c", code], text=True)
    assert output.startswith("No NVIDIA driver") and output.endswith("set()\n")


@pytest.mark.parametrize(
    ("name", "capability", "way_out"),
    [("cuda-int8-mma", 70, "cuda-int8-fused"), ("cuda-int8-fused", 60, "cpu-int8")],
)
def test_an_old_gpu_is_refused_with_the_way_out(emulated, name, capability, way_out):
    with pytest.raises(KernelUnavailableError, match=f"sm_{capability}.*Use the kernel {way_out}"):
        emulated(name, replace(EMULATED_T4, capability=capability))


@pytest.mark.parametrize(
    ("driver", "installed", "advice"),
    [
        (12, [], '`pip install "cupy-cuda12x[ctk]"`'),
        (13, ["cupy-cuda13x"], '`pip install "cupy-cuda13x[ctk]"`'),
        (None, ["cupy-cuda12x"], '`pip install "cupy-cuda12x[ctk]"`'),
        (12, ["cupy-cuda13x"], '`pip uninstall cupy-cuda13x`, then `pip install "cupy-cuda12x'),
        (13, ["cupy-cuda12x"], '`pip install "cupy-cuda12x[ctk]"`'),
        (13, ["cupy", "cupy-cuda13x"], "`pip uninstall cupy cupy-cuda13x`, then `pip install"),
    ],
)
def test_advice_never_leads_to_two_cupy_wheels(monkeypatch, driver, installed, advice):
    monkeypatch.setattr(probe, "_cupy_wheels", lambda: installed)
    monkeypatch.setattr(probe, "_DRIVER_LIBRARY", "no-such-library")
    if driver:
        monkeypatch.setattr(probe, "driver_version", lambda: (driver, 0))
    assert probe._install_advice().startswith(advice)


def test_a_newer_gpu_can_run_the_kernels_of_a_t4(emulated, monkeypatch):
    plan = conv_case(SHAPE, "random").plan

    def kernels(opened):
        return [launch.kernel for launch in opened.planner.launches(plan, 1)]

    t4 = kernels(emulated())
    assert kernels(emulated(gpu=EMULATED_H100)) != t4
    assert kernels(emulated(gpu=EMULATED_H100, t4_kernels=True)) == t4
    monkeypatch.setenv("CUGEMM_CUDA_T4_KERNELS", "1")
    assert kernels(emulated(gpu=EMULATED_H100)) == t4


def test_the_guard_catches_wrong_bytes_and_auto_steps_down(
    emulated, monkeypatch, caplog, yolov8n_path
):
    emulated()
    weights = packing.weights

    def wrong_on_tensor_cores(rows, layout, writes_bytes):
        return weights(rows[::-1] if layout.shape.engine.is_mma else rows, layout, writes_bytes)

    monkeypatch.setattr(packing, "weights", wrong_on_tensor_cores)
    monkeypatch.setattr(backend, "_trusted", set())
    with pytest.raises(DeviceError, match="cuda-int8-mma gave wrong results"):
        CudaBackend("cuda-int8-mma")
    assert cugemm.load(yolov8n_path).kernel == "cuda-int8-fused"
    assert "gave wrong results" in caplog.text


@pytest.mark.parametrize("batch", [7, 35])
def test_any_batch_gives_each_sample_its_own_bytes(emulated, batch):
    case = conv_case(SHAPE, "random", seed=1, batch=batch)
    outputs = emulated().compile(case.plan).run(case.inputs)
    checks.assert_same_bytes(outputs, ReferenceProgram(case.plan).run(case.inputs))


def test_an_array_on_the_device_is_taken_from_there(emulated):
    case, opened = conv_case(SHAPE, "random", batch=3), emulated()
    on_device = [DeviceArray(opened.driver, values) for values in case.inputs]
    outputs = opened.compile(case.plan).run(on_device)
    checks.assert_same_bytes(outputs, ReferenceProgram(case.plan).run(case.inputs))


def test_threads_share_a_program(emulated):
    plan = conv_case(SHAPE, "random").plan
    program = emulated().compile(plan)
    calls = [[255 * each for each in checks.random_inputs(plan, batch)] for batch in range(1, 7)]
    with ThreadPoolExecutor(3) as pool:
        for inputs, outputs in zip(calls, pool.map(program.run, calls), strict=True):
            checks.assert_same_bytes(outputs, ReferenceProgram(plan).run(inputs))


def test_after_a_fork_the_error_says_to_spawn(emulated, monkeypatch):
    case, opened = conv_case(SHAPE, "random"), emulated()
    program = opened.compile(case.plan)
    monkeypatch.setattr(probe, "_first_user", os.getpid() + 1)
    for use in (lambda: program.run(case.inputs), lambda: opened.compile(case.plan)):
        with pytest.raises(KernelUnavailableError, match="spawn"):
            use()
    with pytest.raises(KernelUnavailableError, match="spawn"):
        probe.usable_gpu()


@pytest.mark.parametrize(
    ("name", "engine", "parts"),
    [
        ("cuda-int8-mma", Engine.M8N8K16, []),
        ("cuda-int8", Engine.DP4A, ["im2col", "GEMM", "epilogue"]),
    ],
)
def test_a_profile_has_copies_layers_and_the_device(emulated, name, engine, parts):
    case = conv_case(SHAPE, "random")
    program = emulated(name).compile(case.plan)
    profile = program.profile(case.inputs, repeats=2)
    names = [timing.name for timing in profile.timings]
    assert names == ["upload", *(step.name for step in case.plan.steps), "download"]
    for timing in (each for each in profile.timings if each.name == "conv"):
        assert timing.macs == 5 * 9 * 32 * 16 * 9
        assert timing.kernel.endswith(engine.name.lower())
        assert [part for part, _ in timing.parts_ms] == parts
        assert not parts or timing.time_ms == pytest.approx(sum(dict(timing.parts_ms).values()))
    assert profile.peak_gmacs == pytest.approx(65_000 if engine.is_mma else 16_300, rel=0.01)
    assert dict(profile.facts)["device"] == EMULATED_T4.name
    assert dict(profile.facts)["launches"].startswith(f"{program.launches},")
    assert np.shape(program.replay_ms(case.inputs, 3)) == (3,)
