"""Compile the kernels for one instruction set, and write the object code to standard output.

The arguments are LLVM's triple, CPU name and features.
`library` runs this as its own process, so that programs never import Numba or pay for its memory.
Numba turns the Python into LLVM IR; that is then optimized once, whole, for the real target.
"""

import re
import sys

import llvmlite.binding as llvm
import numba

from cugemm.kernels.cpu import schedule
from cugemm.kernels.cpu.emitting import undefer
from cugemm.kernels.cpu.isa import target_machine
from cugemm.kernels.cpu.library import ENTRY_POINT
from cugemm.kernels.cpu.target import ISA

# Numba's functions first take a place for their result and one for an exception. Its own C wrapper
# would call into its runtime to report the exception, and no kernel raises any.
_ENTRY = """
define void @{entry}(i64 %a, i64 %b, i64 %c, i64 %d) {{
  %result = alloca ptr
  %exception = alloca ptr
  call i32 @"{work}"(ptr %result, ptr %exception, i64 %a, i64 %b, i64 %c, i64 %d)
  ret void
}}
"""


def _keep_apart(source: str) -> str:
    """Merged into one function, the kernels would compete for its registers."""
    # Older llvmlite's add_function_attribute puts it on the return value.
    inlining = re.findall(r"^attributes (#\d+) = .*alwaysinline", source, re.MULTILINE)

    def mark(header: re.Match[str]) -> str:
        return header[0] + ("" if header[0].split()[-1] in inlining else " noinline")

    return re.sub(r"^define .*@_ZN6cugemm.*(?= \{$)", mark, source, flags=re.MULTILINE)


def build(machine: llvm.TargetMachine) -> bytes:
    arguments = (numba.int64,) * 4
    schedule.work.compile(arguments)
    work = schedule.work.overloads[arguments].fndesc.mangled_name
    source = undefer(schedule.work.inspect_llvm(arguments))
    module = llvm.parse_assembly(_keep_apart(source) + _ENTRY.format(entry=ENTRY_POINT, work=work))
    module.triple, module.data_layout = machine.triple, str(machine.target_data)
    for value in (*module.functions, *module.global_variables):
        if value.name != ENTRY_POINT and not value.is_declaration:
            value.linkage = "internal"

    llvm.set_option("cugemm", "-unroll-runtime=false")  # most loops here take few turns
    options = llvm.create_pipeline_tuning_options(speed_level=3)
    # The kernels spell out their vectors and their unrolling; only the plain loops need help.
    options.loop_vectorization = ISA.byte_dot == "loops"
    options.slp_vectorization = False
    passes = llvm.create_pass_builder(machine, options)
    passes.getModulePassManager().run(module, passes)
    return machine.emit_object(module)


if __name__ == "__main__":
    sys.stdout.buffer.write(build(target_machine(*sys.argv[1:])))
