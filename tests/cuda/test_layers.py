"""The kernels of docs/gpu-layers.md, executed on the host, against the reference."""

from contextlib import closing
from dataclasses import replace

import numpy as np
import pytest

from cugemm.kernels.cuda.gpu import T4
from cugemm.plan import FLOAT32, UINT8, Emit, Port
from cugemm.runtime.backends import open_backend
from cugemm.runtime.cuda.planner import Planner
from cugemm.runtime.program import Detect
from cugemm.runtime.selftest import GROUPS, CaseBuilder, ConvShape, Ending, conv_case, mismatch
from tests.cuda import checks
from tests.cuda.emulator import EMULATED_H100
from tests.cuda.test_kernels import FAMILIES, launches, prebuilt
from tests.runtime.random_networks import random_network
from tests.runtime.test_lowering import assert_same_on

pytestmark = pytest.mark.emulated

DENSE_GROUPS = ("epilogues", "wide_convolutions", "float_convolutions")


def check(backend, some_cases):
    for index, case in enumerate(prebuilt(backend, list(some_cases))):
        backend.driver.backwards = index % 2 == 1
        assert mismatch(backend, case) is None


@pytest.mark.parametrize("group", [name for name in GROUPS if name not in DENSE_GROUPS])
def test_steps_that_every_family_runs_alike(emulated, group):
    check(emulated(gpu=EMULATED_H100), GROUPS[group]())


@pytest.mark.parametrize("family", ["m8n8k16", "m16n8k32", "dp4a", "three-launches"])
def test_new_epilogues_and_types_in_dense_layers(emulated, family):
    """The families share the cases out, and each gets some of each group."""
    first = ["m8n8k16", "m16n8k32", "dp4a", "three-launches"].index(family)
    some_cases = [case for name in DENSE_GROUPS for case in list(GROUPS[name]())[first::4]]
    check(emulated(*FAMILIES[family]), some_cases)


def test_the_kernels_of_large_batches(emulated, monkeypatch):
    backend, some_cases = checks.as_if_busy(emulated(), monkeypatch), checks.busy_cases()
    names = {launch.kernel.name for case in some_cases for launch in launches(backend, case)}
    assert {"depthwise_3x3_4", "depthwise_5x5_4", "depthwise_3x3_2"} <= names
    check(backend, some_cases)


def test_odd_windows_long_rows_and_gates(emulated):
    backend = emulated()
    for case in checks.gate_cases():
        assert "squeeze_excite" in [launch.kernel.name for launch in launches(backend, case)]
    check(backend, checks.layer_cases())


def test_a_gate_that_another_step_reads_keeps_its_launches():
    plan = checks.gate_case((3, 3), 16, 16, [UINT8] * 4).plan
    gate = next(step for step in plan.steps if step.name == "multiply").factor.source
    emit = Emit("gate", gate, Port("gate", (16,)), np.arange(16, dtype=np.int32))
    plan = replace(plan, steps=(*plan.steps, emit), outputs=(*plan.outputs, emit.port))
    names = [each.kernel.name for each in Planner.for_kernel("cuda-int8-mma", T4).launches(plan, 1)]
    assert "squeeze_excite" not in names and "multiply" in names


@pytest.mark.parametrize(("family", "seed"), [("m8n8k16", 0), ("m16n8k32", 1), ("dp4a", 4)])
def test_random_networks(emulated, family, seed):
    assert_same_on(emulated(*FAMILIES[family]), *random_network(seed))


def test_float_layers_in_an_int8_family_give_the_bytes_of_the_cpu(emulated):
    builder = CaseBuilder()
    for shape in (ConvShape((5, 9), 48, 32, (3, 3)), ConvShape((9, 9), 4, 16, (3, 3), (2, 2))):
        builder.dense(
            shape, builder.source(shape.size, shape.channels, FLOAT32), Ending(target=FLOAT32)
        )
    case = builder.finish("float layers")
    inputs = [each / 7 for each in case.inputs]  # so that the order of the sums shows
    with closing(open_backend("cpu-int8")) as cpu:
        expected = cpu.compile(case.plan).run(inputs)
    for backend in (emulated(), checks.with_random_tiles(emulated(gpu=EMULATED_H100))):
        checks.assert_same_bytes(backend.compile(case.plan).run(inputs), expected)


@pytest.mark.parametrize(("head", "dtype", "channels"), checks.PICTURE_PLANS)
def test_pictures_alone_and_in_batches(emulated, head, dtype, channels):
    backend = emulated()
    backend.driver.backwards = head == "v5"
    checks.assert_pictures_as_reference(backend, head, dtype, channels)


def test_sixteen_pictures_take_two_uploads_and_two_downloads(emulated):
    backend = emulated()
    program = backend.compile(checks.picture_plan("v8", UINT8, 4))
    request = Detect((6, 8), np.ones((3, 256), np.float32), 0.5)
    for _ in range(2):  # The first call also uploads the weights.
        backend.driver.copied_bytes.clear()
        program.detect([np.zeros((9, 9, 3), np.uint8)] * 16, request)
    assert len(backend.driver.copied_bytes) == 4


def test_an_input_that_nothing_reads_is_not_copied(emulated):
    case = conv_case(ConvShape((2, 2), 16, 16), "random")
    plan = replace(case.plan, inputs=(*case.plan.inputs, Port("unused", (3,))))
    case = replace(case, plan=plan, inputs=[*case.inputs, np.zeros((1, 3), np.float32)])
    assert mismatch(emulated(), case) is None
