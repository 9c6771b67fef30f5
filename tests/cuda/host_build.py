"""Compiling the machine, and kernels' own text, with g++."""

import ctypes
import subprocess
import tempfile
from ctypes import c_bool, c_char_p, c_int, c_uint, c_uint64, c_void_p
from functools import cache
from itertools import count
from pathlib import Path

HOST = Path(__file__).parent / "host"
# No contraction, as the _rn intrinsics promise. Sums wrap, as they do on a GPU.
FLAGS = ["-std=c++17", "-shared", "-fPIC", "-pipe", "-ffp-contract=off", "-fwrapv", f"-I{HOST}"]

_numbers = count()
_entries = {}


def _library(text, *flags):
    with tempfile.TemporaryDirectory() as folder:
        path = f"{folder}/library{next(_numbers)}.so"
        command = ["g++", *FLAGS, *flags, "-x", "c++", "-", "-o", path]
        done = subprocess.run(command, input=text, text=True, capture_output=True)
        assert done.returncode == 0, done.stderr[:4000]
        return ctypes.CDLL(path, ctypes.RTLD_GLOBAL)


@cache
def machine():
    library = _library((HOST / "machine.cpp").read_text(), "-O3", "-march=native")
    launch = [c_void_p] * 4 + [c_int, c_int, c_bool, c_void_p]
    for function, result, arguments in (
        (library.add_allocation, c_uint64, [c_void_p, c_void_p, c_uint64]),
        (library.remove_allocation, None, [c_uint64]),
        (library.begin_operation, None, [c_uint, c_uint, c_char_p]),
        (library.copy_bytes, c_char_p, [c_uint64] * 3),
        (library.run_kernel, c_char_p, launch),
    ):
        function.restype, function.argtypes = result, arguments
    return library


def _wrapped(kernel, number):
    return f"""
namespace space{number} {{
SHARED_LOADS
#define {kernel.name} kernel{number}
{kernel.text}
#undef {kernel.name}
#undef KERNEL_NAME
extern "C" __attribute__((visibility("default")))
void entry{number}(const Step* step, const Step* next) {{ kernel{number}(*step, *next); }}
}}"""


def entries(kernels):
    """Each kernel's address. Those not yet built in this process are compiled together."""
    machine()
    if numbers := {kernel: next(_numbers) for kernel in kernels if kernel not in _entries}:
        text = '#include "device.h"' + "".join(map(_wrapped, numbers, numbers.values()))
        library = _library(text, "-O0", "-fvisibility-inlines-hidden", "-nostdlib")
        for kernel, number in numbers.items():
            _entries[kernel] = ctypes.cast(library[f"entry{number}"], c_void_p).value
    return [_entries[kernel] for kernel in kernels]
