"""The real driver's own code, with the parts of CuPy that need a GPU replaced by the emulator."""

from contextlib import nullcontext
from types import SimpleNamespace

import numpy as np
import pytest

from cugemm import DeviceError, InputError
from cugemm.runtime.cuda import CudaBackend, backend
from cugemm.runtime.selftest import ConvShape, conv_case, mismatch
from tests.cuda.emulator import EMULATED_T4, DeviceArray

pytestmark = [pytest.mark.nvrtc, pytest.mark.emulated]
cupy = pytest.importorskip("cupy", reason="needs the test-cuda extra")

CASE = conv_case(ConvShape((5, 9), 16, 16), "random")


@pytest.fixture
def emulator(emulated, monkeypatch, tmp_path_factory):
    """Makes back ends open on CupyDriver. NVRTC and the pinned pointer stay CuPy's own."""
    from cugemm.kernels.cuda.compiler import cubins
    from cugemm.runtime.cuda import cupy_driver

    emulator, kernels = emulated().driver, {}

    class Device(nullcontext):
        id = 0

    class Module:
        def load(self, cubin):
            self.kernel = kernels[cubin]

        def get_function(self, name):
            assert name == self.kernel.name
            (function,) = emulator.load([self.kernel])
            function.ptr = 1
            return function

    def remembered_cubins(*arguments):
        found = cubins(*arguments)
        kernels.update({cubin: kernel for kernel, cubin in found.items()})
        return found

    def stream(non_blocking):
        made = emulator.stream()
        made.ptr = made
        return made

    def pinned_memory(size):
        values = emulator.pinned(size)
        return SimpleNamespace(values=values, ptr=values.ctypes.data, size=size)

    def copy(to, source, size, kind, stream):
        assert kind == 4  # cudaMemcpyDefault
        emulator.copy(to, source, size, stream)

    for name, fake in {
        "Device": Device,
        "Memory": emulator.allocate,
        "PinnedMemory": pinned_memory,
        "Module": Module,
        "Stream": stream,
        "get_current_stream": emulator.stream,
        "get_elapsed_time": emulator.elapsed_ms,
        "runtime.memcpyAsync": copy,
        "driver.funcSetAttribute": lambda function, attribute, value: None,
    }.items():
        monkeypatch.setattr(f"cupy.cuda.{name}", fake)
    monkeypatch.setenv("CUGEMM_CACHE_DIR", str(tmp_path_factory.getbasetemp() / "cubins"))
    monkeypatch.setattr(cupy_driver, "cubins", remembered_cubins)
    monkeypatch.setattr(backend, "open_driver", lambda: cupy_driver.CupyDriver(EMULATED_T4))
    return emulator


def test_the_guard_and_a_profile_pass_through_it(emulator, monkeypatch):
    monkeypatch.setattr(backend, "_trusted", set())
    opened = CudaBackend("cuda-int8-mma")
    assert mismatch(opened, CASE) is None
    assert opened.compile(CASE.plan).profile(CASE.inputs, 1).timings[0].name == "upload"


def test_arrays_on_the_gpu_are_checked_and_read_in_place(emulator, monkeypatch):
    def array(values, dtype=np.float32, device=0):
        made = DeviceArray(emulator, values)
        made.dtype, made.device = np.dtype(dtype), SimpleNamespace(id=device)
        made.data, made.nbytes = made.memory, values.nbytes
        return made

    monkeypatch.setattr(cupy, "from_dlpack", lambda array: array)
    monkeypatch.setattr(cupy, "ascontiguousarray", lambda array, dtype: array)
    program = CudaBackend("cuda-int8-mma").compile(CASE.plan)
    outputs = program.run([array(values) for values in CASE.inputs])
    np.testing.assert_array_equal(outputs[0], program.run(CASE.inputs)[0])
    for wrong in ({"dtype": np.uint8}, {"device": 1}):
        with pytest.raises(InputError, match="Give a float array on GPU 0"):
            program.run([array(values, **wrong) for values in CASE.inputs])


def test_a_program_outlives_a_batch_that_does_not_fit(emulator, monkeypatch):
    def fail(size):
        raise cupy.cuda.runtime.CUDARuntimeError(2)

    program = CudaBackend("cuda-int8-mma").compile(CASE.plan)
    expected = program.run(CASE.inputs)[0]
    pair = [np.tile(values, (2, 1, 1, 1)) for values in CASE.inputs]
    with monkeypatch.context() as patch:
        patch.setattr(cupy.cuda, "Memory", fail)
        with pytest.raises(DeviceError, match="out of memory"):
            program.run(pair)
    np.testing.assert_array_equal(program.run(pair)[0][1:], expected)


@pytest.mark.parametrize(
    ("status", "words"), [(2, "out of memory. Use a smaller"), (700, "failed")]
)
def test_a_failure_of_the_gpu_is_one_clear_line(emulator, monkeypatch, status, words):
    def fail(size):
        raise cupy.cuda.runtime.CUDARuntimeError(status)

    opened = CudaBackend("cuda-int8-mma")
    monkeypatch.setattr(cupy.cuda, "Memory", fail)
    with pytest.raises(DeviceError, match=words):
        opened.compile(CASE.plan)
