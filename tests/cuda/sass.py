"""Reading what NVRTC made of a kernel."""

import re
import subprocess
import tempfile
from collections import Counter
from dataclasses import dataclass
from functools import cache
from importlib.metadata import files

from cugemm.kernels.cuda.gpu import Engine

PRODUCTS = {
    Engine.FMA: "FFMA",
    Engine.DP4A: "IDP.4A.U8.S8",
    Engine.M8N8K16: "IMMA.8816.U8.S8",
    Engine.M16N8K32: "IMMA.16832.U8.S8",
}


@dataclass(frozen=True)
class Compiled:
    cubin: bytes
    registers: int
    stack_bytes: int  # spills, and arrays that did not stay in registers
    static_shared_bytes: int


@cache
def compiled(kernel, capability):
    from cugemm.kernels.cuda.compiler import compile_cubin

    cubin, log = compile_cubin(kernel, capability, "--ptxas-options=-v")

    def number(pattern):
        return max(map(int, re.findall(pattern, log)), default=0)

    return Compiled(
        cubin,
        number(r"Used (\d+) registers"),
        number(r"(\d+) bytes stack frame"),
        number(r"(\d+) bytes smem"),
    )


@cache
def listing(kernel, capability):
    """Labels, which end in a colon, and instructions without their predicates."""
    (tool,) = (each for each in files("nvidia-cuda-nvdisasm") if each.name == "nvdisasm")
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(compiled(kernel, capability).cubin)
        file.flush()
        text = subprocess.check_output([tool.locate(), "-c", file.name], text=True)
    pattern = r"^(\.L_x_\d+:)|^\s+/\*[0-9a-f]+\*/\s+(?:@!?\w+\s+)?(.*?)\s*;"
    return [label or line for label, line in re.findall(pattern, text, re.MULTILINE)]


def opcodes(lines):
    return Counter(line.split()[0] for line in lines if not line.endswith(":"))


def count(lines, prefix):
    return sum(number for name, number in opcodes(lines).items() if name.startswith(prefix))


def main_loop(lines, product):
    """The innermost loop that holds products, or None if they are all in straight code."""
    loops = [
        lines[lines.index(label) : end + 1]
        for end, line in enumerate(lines)
        if line.startswith("BRA")
        and (label := re.search(r"\.L_x_\d+", line)[0] + ":") in lines[:end]
    ]
    return min((loop for loop in loops if count(loop, product)), key=len, default=None)
