"""From a step's sums to the values that it stores."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from cugemm.plan.codes import Activation
from cugemm.plan.memory import FLOAT32, View, check_zero_point, require

# In this range no epilogue overflows, or meets the denormals that a GPU flushes.
SMALLEST_SCALE, LARGEST_SCALE = 2.0**-60, 2.0**60


@dataclass(frozen=True)
class Dequantized:
    """A view of any type, read as (source - zero_point) * scale."""

    source: View
    scale: float = 1.0
    zero_point: int = 0


@dataclass(frozen=True)
class Residual(Dequantized):
    """What the epilogue adds."""

    before_activation: bool = False


@dataclass(frozen=True, eq=False)
class Epilogue:
    """Scale, bias, activation, residual and one rounding. Arrays have one entry per channel.

    A float32 target ignores `inverse_step` and `zero_point`. They are per channel so that merged
    sibling convolutions keep their own scales.
    """

    sum_offset: np.ndarray  # int32: removes the source's zero point from the sums
    scale: np.ndarray  # float32
    bias: np.ndarray  # float32
    activation: Activation
    residual: Residual | None
    inverse_step: np.ndarray  # float32: 1 / the target's scale
    zero_point: np.ndarray  # int32, within the target's range
    limits: tuple[float, float] = (0.0, 6.0)  # of CLIP; either may be infinite
    slope: np.ndarray | None = None  # float32, with LEAKY only

    @property
    def reads(self) -> tuple[View, ...]:
        return (self.residual.source,) if self.residual else ()

    @property
    def arrays(self) -> dict[str, np.ndarray]:
        """By their fields' names."""
        return {name: value for name, value in vars(self).items() if isinstance(value, np.ndarray)}

    def part(self, run: slice) -> "Epilogue":
        """For a run of its channels."""
        arrays: dict[str, Any] = {name: array[run] for name, array in self.arrays.items()}
        added = self.residual and replace(self.residual, source=self.residual.source.part(run))
        return replace(self, residual=added, **arrays)

    def check(self, name: str, source: View, target: View) -> None:
        slopes = () if self.slope is None else (self.slope,)
        floats = (self.scale, self.bias, self.inverse_step, *slopes)
        integers = (self.sum_offset, self.zero_point)
        require(
            all(array.shape == (target.channels,) for array in floats + integers)
            and all(array.dtype == FLOAT32 for array in floats)
            and all(array.dtype == np.int32 for array in integers)
            and not target.is_thin,
            name,
            "its scales do not match its channels",
        )
        require(bool(slopes) == (self.activation == Activation.LEAKY), name, "its slope is wrong")
        require(self.limits[0] <= self.limits[1], name, "its lower limit is above its upper")
        sizes = np.abs(np.concatenate(floats))
        require(
            ((sizes == 0) | ((sizes >= SMALLEST_SCALE) & (sizes <= LARGEST_SCALE))).all(),
            name,
            "a scale or bias is not a number of size 2^-60 to 2^60",
        )
        if target.dtype != FLOAT32:
            check_zero_point(name, self.zero_point, target.dtype)
        if source.dtype == FLOAT32:
            check_zero_point(name, self.sum_offset, FLOAT32)
        if self.residual:
            added = self.residual.source
            require(added.shape == target.shape, name, "its residual has another shape")
            check_zero_point(name, self.residual.zero_point, added.dtype)
        overlaps = any(view.overlaps(target) for view in (source, *self.reads))
        require(not overlaps, name, "it writes channels that it reads")
