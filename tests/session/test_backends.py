import pytest

import cugemm
from cugemm import DeviceError, KernelUnavailableError
from cugemm.graph.model import load_model
from cugemm.runtime import backends
from cugemm.runtime.reference import ReferenceBackend


@pytest.fixture
def failures(monkeypatch):
    """Kernels put in this dict raise their error; the others open as the reference."""
    errors = {}

    def open_backend(name, threads=None):
        if name in errors:
            raise errors[name]
        backend = ReferenceBackend()
        backend.name = name
        return backend

    monkeypatch.setattr(backends, "open_backend", open_backend)
    return errors


def test_auto_steps_down_with_one_line_that_says_why(int8_detector, failures, caplog):
    assert cugemm.load(int8_detector).kernel == "cuda-int8-mma"
    failures["cuda-int8-mma"] = DeviceError("Tensor cores gave wrong bytes.")
    assert cugemm.load(int8_detector).kernel == "cuda-int8-fused"
    failures["cuda-int8-fused"] = KernelUnavailableError("No driver.")
    assert cugemm.load(int8_detector).kernel == "cpu-int8"
    assert caplog.messages == [
        "Using cuda-int8-fused. Tensor cores gave wrong bytes.",
        "Using cpu-int8. No driver.",
    ]


def test_auto_runs_a_float_model_and_suggests_quantizing(float_detector, failures, caplog):
    assert cugemm.load(float_detector).kernel == "cuda-fp32"
    failures["cuda-fp32"] = KernelUnavailableError("No driver.")
    assert cugemm.load(float_detector).kernel == "simd-fp32"
    assert ["cugemm quantize" in message for message in caplog.messages] == [True, True]


def test_a_named_kernel_never_falls_back(int8_detector, failures):
    failures["cuda-int8-fused"] = KernelUnavailableError("No driver.")
    with pytest.raises(KernelUnavailableError, match=r"fused cannot .* No driver.* cpu-int8"):
        cugemm.load(int8_detector, "cuda-int8-fused")


def test_profiles_step_down_from_a_wrong_kernel_but_stay_on_the_gpu(
    int8_detector, failures, caplog
):
    failures["cuda-int8-mma"] = DeviceError("Tensor cores gave wrong bytes.")
    assert backends.cuda_kernel_for(load_model(int8_detector), "auto") == "cuda-int8-fused"
    assert caplog.messages == ["Using cuda-int8-fused. Tensor cores gave wrong bytes."]


@pytest.mark.parametrize("kernel", ["cpu-int8", "cuda-int8-fused", "reference"])
def test_an_int8_kernel_refuses_a_float_model(float_detector, kernel):
    with pytest.raises(KernelUnavailableError, match="cugemm quantize"):
        cugemm.load(float_detector, kernel)
