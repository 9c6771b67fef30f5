"""Opening a family of CUDA kernels."""

import os
from dataclasses import replace
from typing import TYPE_CHECKING

from cugemm.errors import DeviceError
from cugemm.kernels.cuda.gpu import T4, Engine, Gpu
from cugemm.plan import Plan
from cugemm.runtime.cuda import probe

# The launch code is imported only once a GPU is found: `auto` comes here on every CPU too.
if TYPE_CHECKING:
    from cugemm.runtime.cuda.driver import Driver
    from cugemm.runtime.cuda.program import CudaProgram

_trusted: set[tuple[str, Gpu, Gpu]] = set()


def open_driver() -> "Driver":
    gpu = probe.usable_gpu()
    from cugemm.runtime.cuda.cupy_driver import CupyDriver

    return CupyDriver(gpu)


class CudaBackend:
    """One of the `cuda-*` kernels on CuPy's current GPU.

    With `t4_kernels`, or CUGEMM_CUDA_T4_KERNELS=1, a newer GPU runs the kernels and tiles of a T4.
    """

    def __init__(self, name: str, *, t4_kernels: bool = False) -> None:
        self.name = name
        self.driver = open_driver()
        self.gpu = self.driver.gpu
        probe.check_capability(name, self.gpu)
        from cugemm.runtime.cuda import guard, winners
        from cugemm.runtime.cuda.planner import Planner

        t4_kernels = t4_kernels or os.environ.get("CUGEMM_CUDA_T4_KERNELS") == "1"
        gpu = self.gpu
        if t4_kernels and gpu.capability > T4.capability:
            gpu = replace(T4, name=f"{gpu.name} as a T4")
        self.planner = replace(Planner.for_kernel(name, gpu), winners=winners.load(gpu))

        if (name, self.gpu, gpu) not in _trusted:
            if fault := guard.first_fault(self, is_float=self.planner.engine == Engine.FMA):
                raise DeviceError(
                    f"{name} gave wrong results on {self.gpu.name} ({fault}). "
                    "Use another kernel, and report this."
                )
            _trusted.add((name, self.gpu, gpu))

    def compile(self, plan: Plan) -> "CudaProgram":
        from cugemm.runtime.cuda.program import CudaProgram

        probe.check_process()
        return CudaProgram(plan, self.driver, self.planner)

    def close(self) -> None:
        """Each program's memory is freed with the last reference to it."""
