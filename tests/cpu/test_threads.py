"""Sharing work between threads, callers and forked processes."""

import gc
import multiprocessing
import os
import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from cugemm.errors import KernelUnavailableError
from cugemm.kernels.cpu import isa
from cugemm.runtime import selftest
from cugemm.runtime.cpu import CpuBackend
from cugemm.runtime.cpu.threads import Pace, usable_cores
from cugemm.runtime.reference import ReferenceProgram
from cugemm.runtime.selftest import ConvShape

CASE = selftest.conv_case(ConvShape((40, 40), 32, 64, (3, 3)), "random")


@pytest.fixture(scope="module")
def is_right():
    expected = [array.tobytes() for array in ReferenceProgram(CASE.plan).run(CASE.inputs)]
    return lambda program: [array.tobytes() for array in program.run(CASE.inputs)] == expected


def helpers():
    return {thread for thread in threading.enumerate() if thread.name == "cugemm"}


def test_concurrent_callers_on_more_threads_than_cores(is_right):
    backend = CpuBackend(threads=6)
    programs = [backend.compile(CASE.plan) for _ in range(2)]
    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(is_right, programs * 30))


@pytest.mark.parametrize("side", [6, 24], ids=["too small to share", "shared"])
def test_a_batch_goes_a_sample_to_a_thread_and_keeps_its_order(side):
    builder = selftest.CaseBuilder(batch=11)
    builder.conv(ConvShape((side, side), 64, 64, (3, 3)), residual=True)
    case = builder.finish("batch")
    (expected,) = ReferenceProgram(case.plan).run(case.inputs)
    before, program = helpers(), CpuBackend(threads=3).compile(case.plan)
    for batch in (11, 11, 1, 2, 3, 10, 11):
        (output,) = program.run([tensor[-batch:] for tensor in case.inputs])
        assert output.tobytes() == expected[-batch:].tobytes()
    assert len(helpers() - before) == 2


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_forked_child_gets_its_own_helpers(is_right):
    program = CpuBackend(threads=2).compile(CASE.plan)
    assert is_right(program)
    child = multiprocessing.get_context("fork").Process(
        target=lambda: os._exit(0 if is_right(program) and len(helpers()) == 1 else 1)
    )
    child.start()
    child.join(60)
    assert child.exitcode == 0
    assert is_right(program)


def test_interrupts_leave_the_program_usable(is_right):
    program = CpuBackend(threads=2).compile(CASE.plan)
    small = selftest.conv_case(ConvShape((1, 1), 16, 16), "random")
    quick = CpuBackend(threads=2).compile(small.plan)
    # Python itself mishandles an interrupt while it starts a thread or runs a finalizer.
    assert is_right(program)
    gc.collect()
    previous = signal.signal(signal.SIGALRM, signal.default_int_handler)
    try:
        for turn in range(300):
            with pytest.raises(KeyboardInterrupt):
                signal.setitimer(signal.ITIMER_REAL, 1e-4 + turn * 1e-6)
                while True:
                    program.run(CASE.inputs) if turn % 2 else quick.run(small.inputs)
    finally:
        signal.signal(signal.SIGALRM, previous)
    assert is_right(program)
    expected = ReferenceProgram(small.plan).run(small.inputs)
    assert quick.run(small.inputs)[0].tobytes() == expected[0].tobytes()


def share_with_help(pace, helped_s, alone_s, calls):
    choices = []
    for _ in range(calls):
        choices.append(pace.wants_help)
        pace.note(helped_s if pace.wants_help else alone_s)
    return sum(choices) / calls


def test_helpers_are_woken_only_while_they_pay():
    pace = Pace()
    assert share_with_help(pace, 3e-4, 5e-4, 5000) > 0.99
    assert share_with_help(pace, 8e-4, 5e-4, 500) < 0.15
    assert share_with_help(pace, 3e-4, 5e-4, 500) > 0.9


def test_a_long_job_is_never_tried_alone():
    assert share_with_help(Pace(), 0.01, 0.1, 5000) == 1


def test_helpers_end_with_their_back_end(is_right):
    before = helpers()
    closed, dropped = CpuBackend(threads=3), CpuBackend(threads=3)
    assert is_right(closed.compile(CASE.plan)) and is_right(dropped.compile(CASE.plan))
    started = helpers() - before
    assert len(started) == 4
    closed.close()
    del dropped
    gc.collect()
    for helper in started:
        helper.join(60)
    assert not helpers() & started


@pytest.mark.skipif(not hasattr(os, "sched_getaffinity"), reason="needs thread affinity")
def test_the_callers_affinity_is_respected_and_unchanged(is_right):
    allowed, before = os.sched_getaffinity(0), helpers()
    program = CpuBackend(threads=2).compile(CASE.plan)
    assert is_right(program)
    (helper,) = helpers() - before
    assert os.sched_getaffinity(helper.native_id) <= allowed == os.sched_getaffinity(0)


@pytest.mark.parametrize(
    ("files", "most"),
    [
        ({"cpu.max": "50000 100000\n"}, 1),
        ({"cpu.max": "max 100000\n"}, None),
        ({"cpu/cpu.cfs_quota_us": "100000\n", "cpu/cpu.cfs_period_us": "100000\n"}, 1),
        ({"cpu/cpu.cfs_quota_us": "-1\n", "cpu/cpu.cfs_period_us": "100000\n"}, None),
    ],
)
def test_a_container_quota_limits_the_threads(tmp_path, files, most):
    unlimited = usable_cores(tmp_path)
    (tmp_path / "cpu").mkdir()
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    assert usable_cores(tmp_path) == (most or unlimited)


def test_a_kernel_that_this_cpu_lacks_names_the_way_out(monkeypatch):
    monkeypatch.setattr(isa, "host_features", frozenset)
    with pytest.raises(KernelUnavailableError, match=r"lacks\. Use --kernel cpu-int8.*scalar-int8"):
        CpuBackend("avx2-int8")
