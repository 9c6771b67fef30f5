"""A back end for every instruction set, whether or not this CPU has it."""

import ctypes
import shutil
import struct
import subprocess
from pathlib import Path

import numpy as np
import pytest

from cugemm.kernels.cpu import library
from cugemm.kernels.cpu.isa import INSTRUCTION_SETS
from cugemm.runtime.cpu import CpuBackend
from cugemm.runtime.cpu.program import CpuProgram
from cugemm.runtime.cpu.threads import Crew

NATIVE = [name for name, isa in INSTRUCTION_SETS.items() if not isa.missing_features()]
PAGE_BYTES = 4096


def require(*programs):
    for program in programs:
        if not shutil.which(program):
            pytest.skip(f"needs {program}")


def open_build(name, folder):
    if name == "neon" and name not in NATIVE:
        return EmulatedArm(folder)
    if name in INSTRUCTION_SETS and name not in NATIVE:
        pytest.skip(f"this CPU lacks {name}; its portable build is tested instead")
    return CpuBackend(f"{name}-int8", threads=2)


class EmulatedArm:
    """The Arm object code under qemu-user; guest.c describes the exchange."""

    name = "neon-int8"

    def __init__(self, folder):
        require("qemu-aarch64", "aarch64-linux-gnu-gcc")
        code, guest = folder / "kernels.o", folder / "guest"
        code.write_bytes(library.object_code(INSTRUCTION_SETS["neon"]))
        source = Path(__file__).with_name("guest.c")
        subprocess.run(["aarch64-linux-gnu-gcc", "-static", source, code, "-o", guest], check=True)
        command = ["qemu-aarch64", "-cpu", "cortex-a76", guest]
        self._guest = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)

    def compile(self, plan):
        return CpuProgram(plan, INSTRUCTION_SETS["neon"], Crew(self._work, 1))

    def close(self):
        self._guest.communicate()

    def _send(self, data):
        self._guest.stdin.write(data)
        self._guest.stdin.flush()

    def _work(self, *arguments):
        self._send(struct.pack("4q", *arguments))
        sent = {}
        while address := struct.unpack("q", self._guest.stdout.read(8))[0]:
            sent[address] = ctypes.string_at(address, PAGE_BYTES)
            self._send(sent[address])
        for address, before in sent.items():
            after = np.frombuffer(self._guest.stdout.read(PAGE_BYTES), np.uint8)
            # The rest of the page belongs to Python, which has moved on since.
            changed = after != np.frombuffer(before, np.uint8)
            if changed.any():
                page = np.frombuffer((ctypes.c_uint8 * PAGE_BYTES).from_address(address), np.uint8)
                page[changed] = after[changed]
