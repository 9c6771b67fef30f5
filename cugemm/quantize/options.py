"""How to quantize."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from numbers import Integral, Real

from cugemm.errors import InputError
from cugemm.quantize.config import Rule
from cugemm.quantize.grids import METHODS

DEFAULT_METHOD = "mix"
FLOAT_KERNEL, INT8_KERNEL = "simd-fp32", "cpu-int8"  # that judge the choices


@dataclass(frozen=True)
class Options:
    """`quantize_onnx` describes these."""

    method: str = DEFAULT_METHOD
    per_tensor: bool = False
    symmetric: bool = False
    rules: tuple[Rule, ...] = ()
    max_samples: int | None = None
    max_drop: float | None = None
    data: str | os.PathLike[str] | None = None
    split: str | Sequence[str] | None = None

    def __post_init__(self) -> None:
        if self.method not in METHODS:
            choices = ", ".join(METHODS)
            raise InputError(f"There is no method {self.method!r}. Choose from: {choices}.")
        count = self.max_samples
        if not (count is None or (isinstance(count, Integral) and count >= 1)):
            raise InputError(f"Calibration needs at least one sample, not {count!r}.")
        if self.max_drop is None:
            if self.data is not None or self.split:
                raise InputError(
                    "Labelled data serves only to set a budget. Add --max-drop, or leave out "
                    "--data and --split."
                )
        elif not (isinstance(self.max_drop, Real) and 0 <= self.max_drop < 1):
            raise InputError(
                f"--max-drop is in the task's metric, which runs from 0 to 1, so it cannot be "
                f"{self.max_drop!r}. For one point, give 0.01."
            )
        elif self.data is None:
            raise InputError("--max-drop needs labels to measure the drop. Give them with --data.")
