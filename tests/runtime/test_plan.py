"""Kernels check no bounds, so a step that does not fit must never be made."""

from dataclasses import replace

import numpy as np
import pytest

from cugemm.errors import PlanError
from cugemm.plan import Buffer, Conv
from cugemm.runtime import selftest
from cugemm.runtime.cases import ConvShape
from cugemm.runtime.reference import ReferenceBackend, ReferenceProgram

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
