"""A few small cases against the reference, before a kernel family is first trusted on a GPU."""

from dataclasses import fields, is_dataclass, replace
from typing import Any

import numpy as np

from cugemm.plan import FLOAT32, UINT16, Activation, Buffer, Conv, Epilogue
from cugemm.runtime.program import Backend, Detect
from cugemm.runtime.reference import ReferenceProgram
from cugemm.runtime.selftest import Case, CaseBuilder, ConvShape, Ending, cases, conv_case, mismatch


def in_float32(case: Case) -> Case:
    """The same steps on float buffers and weights. Sums of small whole numbers stay exact."""
    buffers: dict[Buffer, Buffer] = {}

    def convert(thing: Any) -> Any:
        if isinstance(thing, Buffer):
            return buffers.setdefault(thing, replace(thing, dtype=FLOAT32))
        if isinstance(thing, tuple):
            return tuple(map(convert, thing))
        if not is_dataclass(thing) or isinstance(thing, type):
            return thing
        changes = {field.name: convert(getattr(thing, field.name)) for field in fields(thing)}
        if isinstance(thing, Epilogue):  # Floats have no zero point.
            changes["sum_offset"] = np.zeros_like(thing.sum_offset)
        else:
            changes |= dict.fromkeys({"zero_point", "pad_value"} & changes.keys(), 0)
        if isinstance(thing, Conv):
            changes["weights"] = thing.weights.astype(FLOAT32)
        return replace(thing, **changes)

    return convert(case)


def _wide_case() -> Case:
    """The bytes of uint16 and of a depthwise window are sorted in registers."""
    builder, shape = CaseBuilder(), ConvShape((5, 9), 48, 48, (3, 3))
    source = builder.source(shape.size, shape.channels, UINT16)
    layer = builder.dense(shape, source, Ending(Activation.EXACT_SILU, UINT16))
    builder.depthwise(replace(shape, kernel=(5, 5)), layer, Ending(target=UINT16))
    return builder.finish("layers on uint16")


def _detection_fault(backend: Backend, is_float: bool) -> str | None:
    builder, size = CaseBuilder(fill="ties"), (8, 12)
    builder.head([builder.rough_source(size, 3)], classes=1, bins=16)
    case = builder.finish("picture")
    plan = (in_float32(case) if is_float else case).plan
    pictures = [np.random.default_rng(0).integers(0, 256, (11, 29, 3), np.uint8)]
    request = Detect(size, np.tile(np.arange(256, dtype=FLOAT32) // 8, (3, 1)), confidence=0.1)
    (expected,) = ReferenceProgram(plan).detect(pictures, request)
    (actual,) = backend.compile(plan).detect(pictures, request)
    return None if expected.tobytes() == actual.tobytes() else "the boxes of a picture differ"


def first_fault(backend: Backend, is_float: bool) -> str | None:
    if is_float:
        checks = [in_float32(conv_case(ConvShape((5, 9), 48, 80, (3, 3)), "ties", seed=1))]
    else:
        checks = [*cases(quick=True), _wide_case()]
    for case in checks:
        if fault := mismatch(backend, case):
            return fault
    return _detection_fault(backend, is_float)
