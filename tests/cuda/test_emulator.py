"""The emulator must notice what it is there to notice: each test plants one fault."""

from dataclasses import dataclass, replace
from types import SimpleNamespace

import pytest

from cugemm.kernels.cuda import tensor_launches
from cugemm.kernels.cuda.source import Kernel
from cugemm.kernels.cuda.tiles import BLOCKS, block_layouts
from cugemm.runtime.cuda.planner import Planner
from cugemm.runtime.cuda.schedule import Schedule
from cugemm.runtime.selftest import GROUPS, ConvShape, cases, conv_case
from tests.cuda.emulator import EMULATED_H100, EMULATED_T4, EmulationError

pytestmark = pytest.mark.emulated


@dataclass(frozen=True)
class Edited(Kernel):
    edit: tuple = ()

    @property
    def text(self):
        assert self.edit[0] in super().text
        return super().text.replace(*self.edit)


def run_edited(backend, edit):
    class Editing(Planner):
        def layout(self, shape):
            return block_layouts(shape, BLOCKS[0], self.gpu)[0]

        def launches(self, plan, batch):
            return [
                replace(each, kernel=Edited(**vars(each.kernel), edit=edit))
                if each.layout
                else each
                for each in super().launches(plan, batch)
            ]

    backend.planner = Editing(backend.planner.engine, backend.planner.gpu)
    case = conv_case(ConvShape((5, 9), 48, 32, (3, 3)), "random")
    backend.compile(case.plan).run(case.inputs)


@pytest.mark.parametrize(
    ("gpu", "old", "new", "problem"),
    [
        (EMULATED_T4, "if (kBuffers == 1 && slice > 0) __syncthreads();", "", "shared race"),
        (EMULATED_T4, "constants.land(0);", "", "shared memory never written"),
        (EMULATED_T4, "buffer + kPatchBytes", "buffer + kPatchBytes + 64", "outside shared"),
        (EMULATED_T4, "step.weights + size_t", "step.weights + 4 + size_t", "misaligned"),
        (EMULATED_T4, "step.weights + size_t", "step.weights + 999936 + size_t", "outside every"),
        (EMULATED_T4, "  Patch patch;", "if (lane() == 3) return; Patch patch;", "only some"),
        (EMULATED_H100, "wait_for_copies<kAhead - 1>", "wait_for_copies<kAhead>", "in flight"),
    ],
)
def test_a_faulty_kernel_is_caught(emulated, gpu, old, new, problem):
    with pytest.raises(EmulationError, match=problem):
        run_edited(emulated(gpu=gpu), (old, new))


def test_two_threads_that_store_the_same_byte_are_caught(emulated, monkeypatch):
    backend, case = emulated(), list(GROUPS["elementwise"]())[-1]
    store = "store_byte(at(step, index),"

    def edited(*arguments, **options):
        return Edited(**vars(Kernel.of(*arguments, **options)), edit=(store, store[:-2] + " / 2),"))

    monkeypatch.setattr(tensor_launches, "Kernel", SimpleNamespace(of=edited))
    with pytest.raises(EmulationError, match="race within one launch"):
        backend.compile(case.plan).run(case.inputs)


@pytest.mark.parametrize("backwards", [False, True])
def test_a_missing_edge_of_the_graph_is_caught(emulated, monkeypatch, backwards):
    backend, case, make = emulated(), next(cases(quick=True)), Schedule.__init__

    def without_waits(self, launches):
        make(self, launches)
        self.waits = [[] for _ in launches]

    monkeypatch.setattr(Schedule, "__init__", without_waits)
    backend.driver.backwards = backwards
    with pytest.raises(EmulationError, match=r"another stream|never written"):
        backend.compile(case.plan).run(case.inputs)


def test_an_arena_that_ignores_the_streams_is_caught(emulated, monkeypatch):
    backend, case = emulated(), conv_case(ConvShape((5, 9), 16, 16), "random", seed=1)
    monkeypatch.setattr(Schedule, "precedes", lambda _, early, late: early < late)
    with pytest.raises(EmulationError, match="another stream"):
        backend.compile(case.plan).run(case.inputs)
