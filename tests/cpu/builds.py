"""A back end for every instruction set, whether or not this CPU has it."""

import ctypes
import shutil
import struct
import subprocess
from pathlib import Path

import numpy as np
import pytest

from cugemm.kernels.cpu import library
from cugemm.kernels.cpu.isa import INSTRUCTION_SETS, find
from cugemm.runtime.cpu import CpuBackend
from cugemm.runtime.cpu.backend import ENTRY_POINT
from cugemm.runtime.cpu.program import CpuProgram
from cugemm.runtime.cpu.threads import Crew

NATIVE = [name for name, isa in INSTRUCTION_SETS.items() if not isa.missing_features()]
PAGE_BYTES = 4096
KERNELS = {
    "chain": "run",
    "epilogue": "to_bytes to_bytes_by_32 to_words to_floats join_low_bytes",
    "gemm": "stage on_bytes on_floats",
    "ingest": "to_bytes to_words to_floats",
    "letterbox": "letterbox",
    "moves": "max_pool_bytes max_pool_words max_pool_floats move_pixels move_channels split_words",
    "outputs": "decode decode_anchors emit_planes emit_pixels",
    "rectangles": "depthwise_on_floats",
    "schedule": "run_alone",
    "stacks": "stage finish_each",
    "stem": "stage",
    "tensors": "elementwise reduce softmax matmul",
    "values": "rescale multiply average_pool resize",
}
WORD_TILES = ["gemm.on_words", "winograd.in_fives", "winograd.in_fours"]
WORD_RUNS = [
    f"rectangles.{name}"
    for name in ("depthwise_in_pairs", "pointwise_on_words", "shallow_on_words")
]
BYTE_RUNS = [
    f"rectangles.{name}"
    for name in ("depthwise_in_fours", "pointwise_on_bytes", "shallow_on_bytes")
]
WORD_KERNELS = [
    *WORD_TILES,
    *WORD_RUNS,
    "moves.lookup",
    "one_pixel.convolve",
    "sparse.choose",
    "sparse.convolve",
]


def build_all(isa):
    """In one go, which is quicker than as each test asks for them."""
    names = [f"{module}.{name}" for module, names in KERNELS.items() for name in names.split()]
    names += (
        WORD_KERNELS
        if isa.word_dot
        else ["rectangles.depthwise_on_integers", "moves.lookup_one_by_one"]
    )
    names += BYTE_RUNS if isa.has_exact_byte_dot else []
    return library.object_codes(isa, [ENTRY_POINT, *names])


def write_objects(isa, folder):
    codes = build_all(isa)
    for name, code in codes.items():
        (folder / f"{name}.o").write_bytes(code)
    return [folder / f"{name}.o" for name in codes]


def require(*programs):
    for program in programs:
        if not shutil.which(program):
            pytest.skip(f"needs {program}")


def open_build(name, folder):
    if name == "neon" and name not in NATIVE:
        return EmulatedArm(folder)
    if name in INSTRUCTION_SETS and name not in NATIVE:
        pytest.skip(f"this CPU lacks {name}; its portable build is tested instead")
    if name.endswith("-portable") and name.removesuffix("-portable") in NATIVE:
        pytest.skip("this CPU runs the real build")
    build_all(find(name))
    return CpuBackend(f"{name}-int8", threads=2)


class EmulatedArm:
    """The Arm object code under qemu-user; guest.c describes the exchange."""

    name = "neon-int8"

    def __init__(self, folder):
        require("qemu-aarch64", "aarch64-linux-gnu-gcc")
        codes, guest = write_objects(INSTRUCTION_SETS["neon"], folder), folder / "guest"
        source = Path(__file__).with_name("guest.c")
        subprocess.run(
            ["aarch64-linux-gnu-gcc", "-static", source, *codes, "-o", guest], check=True
        )
        table = subprocess.check_output(["aarch64-linux-gnu-nm", guest], text=True)
        self._symbols = {line[19:]: line[:16] for line in table.splitlines()}
        command = ["qemu-aarch64", "-cpu", "cortex-a76", guest]
        self._guest = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)

    def compile(self, plan):
        return CpuProgram(plan, INSTRUCTION_SETS["neon"], Crew(self._work, self._load, 1))

    def _load(self, names):
        return {name: int(self._symbols[library.symbol_of(name)], 16) for name in names}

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
