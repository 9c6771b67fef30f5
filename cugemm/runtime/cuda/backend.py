"""Opening a family of CUDA kernels."""

from cugemm.errors import KernelUnavailableError
from cugemm.plan import Plan
from cugemm.runtime.cuda import probe
from cugemm.runtime.program import Program


class CudaBackend:
    def __init__(self, name: str) -> None:
        self.name = name
        probe.check_capability(name, probe.usable_gpu())

    def compile(self, plan: Plan) -> Program:
        raise KernelUnavailableError("This build has no CUDA launch code. Use the kernel cpu-int8.")

    def close(self) -> None:
        """Nothing is held."""
