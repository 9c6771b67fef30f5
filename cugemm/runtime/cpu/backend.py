"""Choosing an instruction set, and holding its kernels and threads."""

import ctypes
from collections.abc import Iterable
from functools import partial

from cugemm.errors import KernelUnavailableError
from cugemm.kernels.cpu import library
from cugemm.kernels.cpu.isa import INSTRUCTION_SETS, InstructionSet, find
from cugemm.plan import Plan
from cugemm.runtime.cpu.program import CpuProgram
from cugemm.runtime.cpu.steps import encode
from cugemm.runtime.cpu.threads import Crew, usable_cores
from cugemm.runtime.program import Program

ENTRY_POINT = "schedule.work"


def choose_isa(name: str) -> InstructionSet:
    best = next(isa for isa in INSTRUCTION_SETS.values() if not isa.missing_features())
    isa = best if name == "cpu-int8" else find(name.removesuffix("-int8"))
    if missing := isa.missing_features():
        raise KernelUnavailableError(
            f"{name} needs a CPU with {', '.join(missing)}, which this one lacks. "
            f"Use --kernel cpu-int8, which picks {best.name}-int8 here and gives the same results."
        )
    return isa


class CpuBackend:
    def __init__(self, name: str = "cpu-int8", threads: int | None = None) -> None:
        self._isa = choose_isa(name)
        load = partial(library.load, self._isa)
        work = ctypes.CFUNCTYPE(None, *[ctypes.c_int64] * 4)(load([ENTRY_POINT])[ENTRY_POINT])
        self._crew = Crew(work, load, threads or usable_cores())
        self.name = f"{self._isa.name}-int8"

    def compile(self, plan: Plan) -> Program:
        return CpuProgram(plan, self._isa, self._crew)

    def prebuild(self, plans: Iterable[Plan]) -> None:
        """Compile their steps' kernels in one build, which is quicker than one for each plan."""
        steps = (step for plan in plans for step in plan.steps)
        records = (each for step in steps for each in encode(step, self._isa, 1))
        self._crew.load(name for each in records for name in each.kernel_names)

    def close(self) -> None:
        self._crew.close()
