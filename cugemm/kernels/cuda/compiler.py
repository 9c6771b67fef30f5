"""Compiling kernels to cubins with NVRTC, which needs no GPU, and keeping them on disk."""

import hashlib
import logging
import os
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

from cupy.cuda import nvrtc

from cugemm.errors import DeviceError
from cugemm.files import cache_folder, read_cached, write_cached
from cugemm.kernels.cuda.source import Kernel

_KERNELS_WORTH_A_NOTICE = 12

_log = logging.getLogger(__name__)


def _options(capability: int) -> tuple[str, ...]:
    return (f"-arch=sm_{capability}", "--std=c++17")


def compile_cubin(kernel: Kernel, capability: int, *more_options: str) -> tuple[bytes, str]:
    """The cubin and the compiler's log."""
    program = nvrtc.createProgram(kernel.text, kernel.file, (), ())
    try:
        nvrtc.compileProgram(program, (*_options(capability), *more_options))
        # CuPy takes the cubin for a string, and drops its last byte, a zero.
        return nvrtc.getCUBIN(program) + b"\0", nvrtc.getProgramLog(program)
    except nvrtc.NVRTCError as error:
        lines = nvrtc.getProgramLog(program).splitlines()
        reason = next((line for line in lines if "error" in line), str(error))
        raise DeviceError(
            f"NVRTC cannot compile {kernel.name} for sm_{capability} ({reason.strip()}). "
            "Use another kernel, and report this."
        ) from None
    finally:
        nvrtc.destroyProgram(program)


def _cache_path(kernel: Kernel, capability: int) -> Path:
    key = f"{nvrtc.getVersion()} {_options(capability)} {kernel.text}"
    return cache_folder() / "cuda" / f"{hashlib.sha256(key.encode()).hexdigest()[:32]}.cubin"


def cubins(kernels: Sequence[Kernel], capability: int) -> dict[Kernel, bytes]:
    """From the cache, or compiled on every core."""
    paths = {kernel: _cache_path(kernel, capability) for kernel in kernels}
    found = {kernel: cubin for kernel, path in paths.items() if (cubin := read_cached(path))}
    missing = [kernel for kernel in paths if kernel not in found]
    if len(missing) >= _KERNELS_WORTH_A_NOTICE:
        _log.warning("Compiling %d GPU kernels. They are kept for next time.", len(missing))

    def build(kernel: Kernel) -> bytes:
        cubin, _ = compile_cubin(kernel, capability)
        # A cache that cannot be written only costs time.
        with suppress(OSError):
            write_cached(paths[kernel], cubin)
        return cubin

    with ThreadPoolExecutor(min(os.cpu_count() or 1, 16)) as pool:
        return found | dict(zip(missing, pool.map(build, missing), strict=True))
