"""The driver for a real GPU."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import cupy
import numpy as np
from cupy import cuda

from cugemm.errors import DeviceError, InputError
from cugemm.kernels.cuda.compiler import cubins
from cugemm.kernels.cuda.gpu import Gpu
from cugemm.kernels.cuda.source import Kernel
from cugemm.runtime.cuda import probe
from cugemm.runtime.cuda.driver import Function, Memory, Stream

_OUT_OF_MEMORY = 2  # in both the runtime's and the driver's numbering
_DEFAULT_SHARED_BYTES = 48 * 1024


class CupyDriver:
    def __init__(self, gpu: Gpu) -> None:
        self.gpu = gpu
        self._device = cuda.Device()
        self._functions: dict[Kernel, Function] = {}

    @contextmanager
    def active(self) -> Iterator[None]:
        try:
            with self._device:
                yield
        except (
            cuda.runtime.CUDARuntimeError,
            cuda.driver.CUDADriverError,
            cuda.memory.OutOfMemoryError,
        ) as error:
            if isinstance(error, MemoryError) or error.status == _OUT_OF_MEMORY:
                raise DeviceError(
                    f"{self.gpu.name} is out of memory. Use a smaller batch or input size, "
                    "or close other programs that use it."
                ) from None
            raise DeviceError(
                f"{self.gpu.name} failed ({probe.first_line(error)}). "
                "Restart Python and run `cugemm selftest`, or use the kernel cpu-int8."
            ) from None

    def allocate(self, size_bytes: int) -> Memory:
        # Not from CuPy's pool, which would keep the memory after the session has closed.
        return cuda.Memory(size_bytes)

    def pinned(self, size_bytes: int) -> np.ndarray:
        return np.frombuffer(cuda.PinnedMemoryPointer(cuda.PinnedMemory(size_bytes), 0), np.uint8)

    def borrow(self, array: Any, dtype: np.dtype, stream: Any) -> Memory:
        wanted = "uint8" if dtype == np.uint8 else "float"
        # This runs on the caller's current stream, which is the one that DLPack makes wait.
        try:
            array = cupy.from_dlpack(array)
        except (TypeError, ValueError, BufferError) as error:
            raise InputError(
                f"CuPy cannot read this GPU array ({probe.first_line(error)}). "
                f"Give a plain {wanted} one."
            ) from None
        if not array.dtype.name.startswith(wanted) or array.device.id != self._device.id:
            raise InputError(
                f"The input is {array.dtype} on GPU {array.device.id}. "
                f"Give a {wanted} array on GPU {self._device.id}."
            )
        packed = cupy.ascontiguousarray(array, dtype)
        stream.wait_event(cuda.get_current_stream().record())
        # The original too must outlive the conversion, since its owner may reuse its memory.
        return cuda.UnownedMemory(packed.data.ptr, packed.nbytes, (array, packed), self._device.id)

    def copy(self, to: int, source: int, size_bytes: int, stream: Any) -> None:
        cuda.runtime.memcpyAsync(to, source, size_bytes, cuda.runtime.memcpyDefault, stream.ptr)

    def load(self, kernels: Sequence[Kernel]) -> list[Function]:
        # RawKernel would do the same, but it needs the toolkit's headers and compiles one by one.
        missing = [kernel for kernel in kernels if kernel not in self._functions]
        for kernel, cubin in cubins(missing, self.gpu.capability).items():
            module = cuda.Module()
            module.load(cubin)
            function = module.get_function(kernel.name)
            if self.gpu.block_shared_bytes > _DEFAULT_SHARED_BYTES:
                limit = cuda.driver.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
                cuda.driver.funcSetAttribute(function.ptr, limit, self.gpu.block_shared_bytes)
            self._functions.setdefault(kernel, function)
        return [self._functions[kernel] for kernel in kernels]

    def stream(self) -> Stream:
        return cuda.Stream(non_blocking=True)

    def elapsed_ms(self, start: Any, end: Any) -> float:
        return cuda.get_elapsed_time(start, end)
