"""Finding out whether CUDA kernels can run here, and saying why not."""

import ctypes
import os
import sys
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass

from cugemm.errors import KernelUnavailableError
from cugemm.kernels.cuda.gpu import Gpu

# dp4a came with sm_61, and INT8 tensor cores with sm_75.
LOWEST_CAPABILITY = {"cuda-int8-mma": 75, "cuda-int8-fused": 61, "cuda-int8": 61, "cuda-fp32": 50}

_DRIVER_LIBRARY = "nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1"
_NOT_INITIALIZED = 3  # CUDA_ERROR_NOT_INITIALIZED
_FORKED = (
    "CUDA cannot be used in a process forked after CUDA started. "
    'Start workers with multiprocessing.get_context("spawn").'
)

_first_user: int | None = None  # the process that started CUDA


@dataclass(frozen=True)
class Finding:
    """One line of `cugemm doctor`. If it is not `ok`, the text gives the cause and the way out."""

    subject: str
    text: str
    ok: bool


def check_process() -> None:
    if _first_user not in (None, os.getpid()):
        raise KernelUnavailableError(_FORKED)


def driver_version() -> tuple[int, int]:
    """The newest CUDA that the driver supports. This is quick, and imports no CuPy."""
    global _first_user
    check_process()
    try:
        library = ctypes.CDLL(_DRIVER_LIBRARY)
    except OSError:
        raise KernelUnavailableError(
            "No NVIDIA driver was found. Install one, or in Colab choose a GPU runtime."
        ) from None
    status = library.cuInit(0)
    if status == _NOT_INITIALIZED:  # another library started CUDA before the fork
        raise KernelUnavailableError(_FORKED)
    if status:
        raise KernelUnavailableError(
            f"The NVIDIA driver offers no GPU (CUDA error {status}). "
            "Check nvidia-smi and CUDA_VISIBLE_DEVICES."
        )
    _first_user = os.getpid()
    version = ctypes.c_int()
    library.cuDriverGetVersion(ctypes.byref(version))
    return (version.value // 1000, version.value % 1000 // 10)


def _cupy_wheels() -> list[str]:
    from importlib.metadata import distributions

    names = {(found.name or "").lower().replace("_", "-") for found in distributions()}
    return sorted(name for name in names if name == "cupy" or name.startswith("cupy-cuda"))


def _wheel_for_driver() -> str:
    """The newest that the driver runs. One for CUDA 12 runs on newer drivers too, so it stays."""
    with suppress(KernelUnavailableError):
        if driver_version()[0] < 13:
            return "cupy-cuda12x"
    return "cupy-cuda12x" if _cupy_wheels() == ["cupy-cuda12x"] else "cupy-cuda13x"


def _install_advice(wheel: str = "") -> str:
    """Commands that end with this one CuPy wheel and its libraries, and no other."""
    wheel, installed = wheel or _wheel_for_driver(), _cupy_wheels()
    install = f'`pip install "{wheel}[ctk]"`'
    if installed in ([], [wheel]):
        return install
    return f"`pip uninstall {' '.join(installed)}`, then {install}"


def first_line(error: Exception) -> str:
    return str(error).strip().partition("\n")[0] or type(error).__name__


def cupy_version() -> str:
    try:
        import cupy
    except ImportError as error:
        problem = "is not installed" if error.name == "cupy" else "does not load"
        raise KernelUnavailableError(f"CuPy {problem}. Run {_install_advice()}.") from None
    return cupy.__version__


def _one_cupy() -> str:
    if len(wheels := _cupy_wheels()) > 1:
        raise KernelUnavailableError(
            f"{' and '.join(wheels)} overwrite each other's files. Run {_install_advice()}."
        )
    return " ".join([*wheels, cupy_version()])


def nvrtc_version() -> tuple[int, int]:
    cupy_version()
    from cupy.cuda import nvrtc

    try:
        return nvrtc.getVersion()
    except (RuntimeError, OSError, ImportError):
        raise KernelUnavailableError(
            f"CuPy finds no NVRTC, the compiler of GPU kernels. Run {_install_advice()}."
        ) from None


def current_gpu() -> Gpu:
    """CuPy's current device, if the driver and CuPy can use it."""
    driver_version()
    cupy_version()
    from cupy.cuda import runtime

    try:
        device = runtime.getDevice()
        properties = runtime.getDeviceProperties(device)
        # CUDA 13 dropped the clock from the properties.
        clock_khz = runtime.deviceGetAttribute(runtime.cudaDevAttrClockRate, device)
    except RuntimeError as error:
        raise KernelUnavailableError(
            f"CuPy cannot use the GPU ({first_line(error)}). "
            f"Update the driver, or run {_install_advice()}."
        ) from None
    return Gpu(
        name=properties["name"].decode(),
        capability=10 * properties["major"] + properties["minor"],
        multiprocessors=properties["multiProcessorCount"],
        clock_mhz=clock_khz // 1000,
        shared_bytes=properties["sharedMemPerMultiprocessor"],
        block_shared_bytes=properties["sharedMemPerBlockOptin"],
        resident_threads=properties["maxThreadsPerMultiProcessor"],
    )


def check_capability(kernel: str, gpu: Gpu) -> None:
    if gpu.capability >= LOWEST_CAPABILITY[kernel]:
        return
    has_dp4a = gpu.capability >= LOWEST_CAPABILITY["cuda-int8-fused"]
    lacks, other = ("INT8 tensor cores", "cuda-int8-fused") if has_dp4a else ("dp4a", "cpu-int8")
    raise KernelUnavailableError(
        f"{gpu.name} (sm_{gpu.capability}) has no {lacks}, which {kernel} needs. "
        f"Use the kernel {other}."
    )


def usable_gpu() -> Gpu:
    """The current GPU, if this NVRTC can compile for it."""
    gpu = current_gpu()
    major, minor = nvrtc_version()
    from cupy.cuda import nvrtc

    supported = nvrtc.getSupportedArchs()
    if gpu.capability not in supported:
        wheel = "cupy-cuda12x" if gpu.capability < min(supported) else "cupy-cuda13x"
        raise KernelUnavailableError(
            f"NVRTC {major}.{minor} cannot compile for {gpu.name} (sm_{gpu.capability}). "
            f"Run {_install_advice(wheel)}."
        )
    return gpu


def _gpu_line() -> str:
    gpu = usable_gpu()
    check_capability("cuda-int8-fused", gpu)
    return f"{gpu.name}, sm_{gpu.capability}, {gpu.multiprocessors} SMs at {gpu.clock_mhz} MHz"


def findings() -> list[Finding]:
    """The state of the driver, CuPy, NVRTC and the GPU. This never raises."""
    checks: dict[str, Callable[[], str]] = {
        "driver": lambda: "CUDA {}.{}".format(*driver_version()),
        "CuPy": _one_cupy,
        "NVRTC": lambda: "{}.{}".format(*nvrtc_version()),
        "GPU": _gpu_line,
    }
    found = []
    for subject, check in checks.items():
        try:
            found.append(Finding(subject, check(), ok=True))
        except KernelUnavailableError as error:
            found.append(Finding(subject, str(error), ok=False))
    return found
