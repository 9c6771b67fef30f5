"""Checking a back end against the reference, on edge shapes and extreme values."""

from collections.abc import Callable, Iterator

import numpy as np

from cugemm.runtime.program import Backend
from cugemm.runtime.reference import ReferenceProgram
from cugemm.runtime.selftest import maps, tensors
from cugemm.runtime.selftest.builder import Case, CaseBuilder, ConvShape, Ending
from cugemm.runtime.selftest.yolo import cases, conv_case

__all__ = [
    "GROUPS",
    "Case",
    "CaseBuilder",
    "ConvShape",
    "Ending",
    "cases",
    "conv_case",
    "every_case",
    "mismatch",
]

GROUPS: dict[str, Callable[[], Iterator[Case]]] = {
    group.__name__: group
    for group in (
        maps.epilogues,
        maps.rescales,
        maps.wide_convolutions,
        maps.float_convolutions,
        maps.depthwise,
        maps.averages,
        maps.products,
        maps.resizes,
        maps.moves,
        maps.lookups,
        maps.ports,
        maps.anchor_heads,
        tensors.elementwise,
        tensors.rows,
        tensors.matrix_products,
    )
}


def every_case() -> Iterator[Case]:
    yield from cases()
    for group in GROUPS.values():
        yield from group()


def mismatch(backend: Backend, case: Case) -> str | None:
    """Where the back end first differs from the reference, or None if no byte does."""
    expected = ReferenceProgram(case.plan).run(case.inputs)
    actual = backend.compile(case.plan).run(case.inputs)
    for port, want, got in zip(case.plan.outputs, expected, actual, strict=True):
        differs = want.view(np.uint32) != got.view(np.uint32)
        wrong = np.argwhere(differs & ~(np.isnan(want) & np.isnan(got)))
        if len(wrong):
            first = tuple(wrong[0].tolist())
            return (
                f"{case.name}: {len(wrong)} of {want.size} values of {port.name} differ; "
                f"at {first} it is {got[first]}, not {want[first]}"
            )
    return None
