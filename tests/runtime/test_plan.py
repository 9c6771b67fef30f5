"""Kernels check no bounds, so a step that does not fit must never be made."""

from dataclasses import replace

import numpy as np
import pytest

from cugemm import plan
from cugemm.errors import PlanError
from cugemm.plan import UINT16, Buffer, Conv
from cugemm.runtime import selftest
from cugemm.runtime.reference import ReferenceBackend, ReferenceProgram
from cugemm.runtime.selftest import ConvShape

CASE = selftest.conv_case(ConvShape((4, 4), 16, 16), "random")
CONV = next(step for step in CASE.plan.steps if isinstance(step, Conv))


def test_sums_beyond_int32_are_refused():
    source, weights = Buffer(4, 4, 66_320).view(), np.full((16, 1, 1, 66_320), 127, np.int8)
    with pytest.raises(PlanError, match="sums can reach 2,147,773,200, beyond int32"):
        replace(CONV, source=source, weights=weights)
    assert replace(CONV, source=source, weights=weights - 1).macs == 16 * weights.size


@pytest.mark.parametrize(
    "change",
    [
        {"weights": CONV.weights[:8]},
        {"stride": (0, 1)},
        {"padding": (-1, 0)},
        {"epilogue": replace(CONV.epilogue, scale=CONV.epilogue.scale * np.nan)},
        {"epilogue": replace(CONV.epilogue, zero_point=CONV.epilogue.zero_point + 256)},
    ],
)
def test_a_convolution_that_does_not_fit_is_refused(change):
    with pytest.raises(PlanError, match=r"^conv: "):
        replace(CONV, **change)


STEPS = {}
for group in selftest.GROUPS.values():
    for step in (step for case in group() for step in case.plan.steps):
        STEPS.setdefault(type(step), step)


def shifted(tensor, by):
    return replace(tensor, offset=tensor.offset + by)


@pytest.mark.parametrize(
    ("kind", "change"),
    [
        (plan.Depthwise, lambda step: {"weights": step.weights[..., :8].copy()}),
        (plan.Depthwise, lambda step: {"target": step.source}),
        (plan.Depthwise, lambda step: {"pad_value": 256}),
        (plan.AveragePool, lambda step: {"factors": np.ones((2, 2), np.float32)}),
        (plan.AveragePool, lambda step: {"kernel": (4096, 4096)}),
        (plan.Multiply, lambda step: {"factor": plan.Dequantized(Buffer(2, 7, 48).view())}),
        (plan.Resize, lambda step: {"rows": replace(step.rows, indices=step.rows.indices + 1)}),
        (plan.MovePixels, lambda step: {"rows": step.rows + np.int32([1, 0])}),
        (plan.MovePixels, lambda step: {"rows": step.rows + np.int32([0, 16])}),
        (plan.MoveChannels, lambda step: {"channels": step.channels + 128}),
        (plan.Lookup, lambda step: {"table": step.table[:255]}),
        (plan.Ingest, lambda step: {"port": plan.Port("x", (step.port.size + 1,))}),
        (plan.DecodeAnchors, lambda step: {"first_anchor": 7}),
        (plan.Elementwise, lambda step: {"result": shifted(step.result, 1)}),
        (plan.Elementwise, lambda step: {"result": replace(step.result, strides=(0,))}),
        (plan.Elementwise, lambda step: {"operands": step.operands[:1]}),
        (plan.Reduce, lambda step: {"operand": shifted(step.operand, -4)}),
        (plan.Softmax, lambda step: {"operand": replace(step.operand, strides=(0, 0))}),
        (plan.MatMul, lambda step: {"depth": 99}),
    ],
)
def test_a_step_that_would_leave_its_memory_is_refused(kind, change):
    step = STEPS[kind]
    with pytest.raises(PlanError, match=f"^{step.name}: "):
        replace(step, **change(step))


def test_a_depthwise_sum_of_16_bit_values_is_proved_to_fit():
    source, weights = Buffer(1, 1, 16, UINT16).view(), np.full((1, 259, 16), 127, np.int8)
    with pytest.raises(PlanError, match="beyond int32"):
        replace(STEPS[plan.Depthwise], source=source, weights=weights)
    assert replace(STEPS[plan.Depthwise], source=source, weights=weights[:, 1:].copy()).macs


def test_the_self_test_notices_one_wrong_weight():
    class Faulty(ReferenceBackend):
        def compile(self, plan):
            last = [step for step in plan.steps if isinstance(step, Conv)][-1]
            weights = last.weights.copy()
            weights.flat[5] ^= 1
            wrong = replace(last, weights=weights)
            steps = tuple(wrong if step is last else step for step in plan.steps)
            return ReferenceProgram(replace(plan, steps=steps))

    assert selftest.mismatch(ReferenceBackend(), CASE) is None
    assert "values of output1 differ" in selftest.mismatch(Faulty(), CASE)
