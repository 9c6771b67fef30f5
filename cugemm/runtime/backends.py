"""The `--kernel` names, and choosing among them."""

import logging
import weakref
from collections.abc import Callable
from functools import partial

from cugemm.errors import DeviceError, InputError, KernelUnavailableError, ModelError
from cugemm.graph.model import Model
from cugemm.locks import ProcessLock
from cugemm.runtime.program import Backend, Program

CUDA_INT8_KERNELS = ("cuda-int8-mma", "cuda-int8-fused", "cuda-int8")
CPU_INT8_KERNELS = ("vnni-int8", "avxvnni-int8", "avx2-int8", "neon-int8", "scalar-int8")
BLAS_KERNELS = ("cpu-fp32", "scalar-fp32")
FLOAT_KERNELS = ("cuda-fp32", "simd-fp32", *BLAS_KERNELS)
KERNELS = ("auto", *CUDA_INT8_KERNELS, "cpu-int8", *CPU_INT8_KERNELS, *FLOAT_KERNELS, "reference")

AUTO_INT8 = ("cuda-int8-mma", "cuda-int8-fused", "cpu-int8")
_AUTO_FLOAT = ("cuda-fp32", "simd-fp32")
_QUANTIZE = "`cugemm quantize MODEL --calib PICTURES -o OUT.onnx`"
_MOST_PROGRAMS = 8  # Each holds an arena and packed weights.

Shapes = tuple[tuple[int, ...], ...]
"""One per-sample shape for each input."""

_log = logging.getLogger(__name__)


def is_cuda(kernel: str) -> bool:
    return kernel.startswith("cuda")


def open_backend(name: str, threads: int | None = None) -> Backend:
    """A back end that compiles plans, or KernelUnavailableError. Each is imported only here."""
    if is_cuda(name):
        from cugemm.runtime.cuda import CudaBackend

        return CudaBackend(name)
    if name == "reference":
        from cugemm.runtime.reference import ReferenceBackend

        return ReferenceBackend()
    from cugemm.runtime.cpu import CpuBackend
    from cugemm.runtime.cpu.threads import usable_cores

    # Threads meet after every layer, so those without a core would hold up the rest.
    return CpuBackend(name, threads and min(threads, usable_cores()))


class Engine:
    """A model on an opened kernel, with programs for the last few input shapes.

    The back end closes with the last reference to this, so never under a running call.
    """

    def __init__(self, model: Model, kernel: str, threads: int | None) -> None:
        self._compile: Callable[[Shapes], Program]
        if kernel in BLAS_KERNELS:
            self.kernel = BLAS_KERNELS[0]
            self._compile = partial(_blas_program, model, threads)
        else:
            # Each CPU build has float kernels beside its integer ones.
            backend = open_backend("cpu-int8" if kernel == "simd-fp32" else kernel, threads)
            weakref.finalize(self, backend.close)
            is_float = kernel in FLOAT_KERNELS
            self.kernel = kernel if is_float else backend.name
            self._compile = partial(_planned_program, model, backend, is_float)
        self.programs: dict[Shapes, Program] = {}
        self._compiling = ProcessLock()

    def program(self, shapes: Shapes) -> Program:
        if (program := self.programs.get(shapes)) is not None:
            return program
        with self._compiling.here():
            if shapes not in self.programs:
                self.programs[shapes] = self._compile(shapes)
                if len(self.programs) > _MOST_PROGRAMS:
                    # The oldest but one: the first is the session's own size.
                    del self.programs[list(self.programs)[1]]
            return self.programs[shapes]


def open_engine(model: Model, shapes: Shapes, kernel: str, threads: int | None) -> Engine:
    """The model on the named kernel, or on the fastest that works, compiled for `shapes`."""
    if kernel not in KERNELS:
        raise InputError(f"There is no kernel {kernel!r}. Choose from: {', '.join(KERNELS)}.")
    if not (model.is_quantized or kernel == "auto" or kernel in FLOAT_KERNELS):
        raise KernelUnavailableError(
            f"{kernel} needs an INT8 model, and this one is float. "
            f"Make one with {_QUANTIZE}, or use the kernel simd-fp32."
        )

    def compiled(name: str) -> Engine:
        engine = Engine(model, name, threads)
        engine.program(shapes)
        return engine

    if kernel != "auto":
        try:
            return compiled(kernel)
        except KernelUnavailableError as error:
            if not is_cuda(kernel):
                raise
            # The cause speaks of the machine, and may not say what else there is.
            on_cpu = (AUTO_INT8 if model.is_quantized else _AUTO_FLOAT)[-1]
            raise KernelUnavailableError(
                f"{kernel} cannot run here. {error} The kernel {on_cpu} needs no GPU."
            ) from None
    *on_gpu, on_cpu = AUTO_INT8 if model.is_quantized else _AUTO_FLOAT
    reason = ""
    for name in on_gpu:
        try:
            engine = compiled(name)
            break
        except (KernelUnavailableError, DeviceError, ModelError) as error:
            reason = str(error)
    else:
        engine = compiled(on_cpu)
    notes = [reason] if reason else []
    if not model.is_quantized:
        notes.append(f"This model is float; INT8 is faster: {_QUANTIZE}.")
    if notes:
        _log.warning("Using %s. %s", engine.kernel, " ".join(notes))
    return engine


def cuda_kernel_for(model: Model, kernel: str) -> str:
    """`kernel` if it runs on a GPU, or for `auto` the best one that opens here."""
    if kernel != "auto":
        if not is_cuda(kernel):
            raise InputError(f"{kernel} is not a CUDA kernel. Use --profile to time its layers.")
        return kernel
    *better, last, _ = AUTO_INT8 if model.is_quantized else _AUTO_FLOAT
    for name in better:
        try:
            open_backend(name).close()
            return name
        except DeviceError as error:
            _log.warning("Using %s. %s", last, error)
        except KernelUnavailableError:
            pass  # Either `last` runs, or its own error says why not.
    return last


def _planned_program(model: Model, backend: Backend, is_float: bool, shapes: Shapes) -> Program:
    from cugemm.runtime.staged import compile_model

    return compile_model(model, backend, shapes, float32=is_float)


def _blas_program(model: Model, threads: int | None, shapes: Shapes) -> Program:
    from cugemm.runtime.float_graph import FloatProgram

    return FloatProgram(model, shapes, threads)
