"""What the compiler made of the inner loops."""

import re
import subprocess

import pytest

from cugemm.kernels.cpu.isa import INSTRUCTION_SETS, TILE_ROWS, host_architecture
from tests.cpu.builds import BYTE_RUNS, WORD_RUNS, WORD_TILES, require, write_objects

VECTOR_SETS = [isa for isa in INSTRUCTION_SETS.values() if isa.architecture]
JUMP = re.compile(r"^(?:j\w+|b\.\w+|cbn?z \w+,) ([0-9a-f]+) ")
STACK_VECTOR = re.compile(r"%[xyz]mm.*\(%rsp\)|\(%rsp\).*%[xyz]mm|\bq\d+.*\[sp")


@pytest.fixture(scope="module", params=VECTOR_SETS, ids=lambda isa: isa.name)
def built(request, tmp_path_factory):
    """An instruction set, each kernel's instructions by address, and all symbol tables."""
    isa, kernels, tables = request.param, {}, ""
    native = isa.architecture == host_architecture()
    objdump = "objdump" if native else f"{isa.architecture}-linux-gnu-objdump"
    require(objdump)
    for path in write_objects(isa, tmp_path_factory.mktemp("objects")):
        text = subprocess.check_output([objdump, "-dt", "--no-show-raw-insn", path], text=True)
        lines = re.findall(r"^ +([0-9a-f]+):\t(.*)", text, re.MULTILINE)
        kernels[path.stem] = {int(address, 16): " ".join(line.split()) for address, line in lines}
        tables += text
    return isa, kernels, tables


def innermost_loops(instructions):
    spans = [
        (int(jump[1], 16), address)
        for address, line in instructions.items()
        if (jump := JUMP.match(line)) and int(jump[1], 16) < address
    ]
    for start, end in spans:
        if not any(start <= inner < inner_end < end for inner, inner_end in spans):
            yield [line for address, line in instructions.items() if start <= address <= end]


def test_multiplies_fill_their_loops_and_stay_in_registers(built):
    isa, kernels, _ = built
    dots = {"gemm.on_bytes": isa.byte_dot}
    if isa.word_dot:
        dots |= dict.fromkeys([*WORD_TILES, *WORD_RUNS], isa.word_dot)
    if isa.has_exact_byte_dot:
        dots |= dict.fromkeys(BYTE_RUNS, isa.byte_dot)
    for name, dot in dots.items():
        loops = innermost_loops(kernels[name])
        counted = [(sum(dot in line for line in loop), loop) for loop in loops]
        tiles = [(count, loop) for count, loop in counted if count >= TILE_ROWS]
        assert len(tiles) >= (1 if "rectangles" in name else isa.tile_channels // 16), name
        for count, loop in tiles:
            assert not any(STACK_VECTOR.search(line) for line in loop), "\n".join(loop)
            if not isa.may_saturate:
                assert len(loop) <= 3.2 * count, "\n".join(loop)


def test_uses_no_instruction_beyond_its_set(built):
    isa, kernels, _ = built
    text = "\n".join(line for instructions in kernels.values() for line in instructions.values())
    assert bool(re.search(r"%zmm|%k\d|%[xy]mm(1[6-9]|[23]\d)", text)) == (isa.name == "vnni")
    assert ("vpdp" in text) == ("vnni" in isa.name)
    assert bool(re.search(r"^vpdp", text, re.MULTILINE)) == (isa.name == "vnni")  # else "{vex}"


def test_calls_nothing_outside_itself(built):
    assert re.findall(r"\*UND\*.*", built[2]) == []
