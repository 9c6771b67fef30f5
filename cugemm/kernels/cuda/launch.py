"""One kernel launch, described before any memory exists."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from cugemm.kernels.cuda.parameters import STEP, divisor
from cugemm.kernels.cuda.source import Kernel, float_bits
from cugemm.kernels.cuda.tiles import Layout
from cugemm.plan import FLOAT32, Port, Step, View, divide_up, largest_value, macs, writes

Fields = Mapping[str, Any]
"""Values for a `Step`. Views, ports and arrays stand for their addresses on the device."""

Locate = Callable[[View | Port | np.ndarray], int]


@dataclass(frozen=True, eq=False)
class Launch:
    name: str
    kernel: Kernel
    grid: tuple[int, int, int]
    fields: Fields
    reads: tuple[View, ...]
    writes: tuple[View, ...]
    next_fields: Fields = field(default_factory=dict)
    shared_bytes: int = 0
    macs: int = 0  # for each sample
    layout: Layout | None = None  # of a convolution
    part: str = ""  # which of a layer's launches this is, if it has several

    @property
    def _values(self) -> list[Any]:
        fields = self.fields
        return [*fields.values(), *self.next_fields.values(), *fields.get("tensors", ())]

    @property
    def arrays(self) -> list[np.ndarray]:
        """The constants that must be on the device."""
        return [value for value in self._values if isinstance(value, np.ndarray)]

    @property
    def ports(self) -> list[Port]:
        return [value for value in self._values if isinstance(value, Port)]

    def given(self, **fields: Any) -> "Launch":
        return replace(self, fields={**self.fields, **fields})

    def arguments(self, locate: Locate) -> tuple[np.ndarray, np.ndarray]:
        return (_step(self.fields, locate), _step(self.next_fields, locate))


def _step(fields: Fields, locate: Locate) -> np.ndarray:
    step = np.zeros(1, STEP)
    for name, value in fields.items():
        if name == "tensors":
            step[name][0, : len(value)] = list(map(locate, value))
            continue
        if isinstance(value, View):
            value = (locate(value), value.pixel_stride * value.dtype.itemsize, value.channels)
        elif isinstance(value, Port | np.ndarray):
            value = locate(value)
        step[name][0] = value
    return step


def grid_for(kernel: Kernel, threads: int) -> tuple[int, int, int]:
    return (divide_up(threads, kernel.threads), 1, 1)


def spread(step: Step, kernel: Kernel, fields: Fields, pieces: int) -> Launch:
    """A launch with one thread for each of the `pieces` of every pixel."""
    grid = grid_for(kernel, fields["pixels"] * pieces)
    fields = {**fields, "pieces": divisor(pieces)}
    return Launch(step.name, kernel, grid, fields, step.reads, writes(step), macs=macs(step))


def extent(view: View, batch: int) -> Fields:
    """The fields by which a kernel turns a pixel's index into its sample, row and column."""
    sides = {"down": divisor(view.height), "across": divisor(view.width)}
    return {"size": view.shape[:2], "pixels": batch * view.pixels, **sides}


def depth_bytes(view: View) -> int:
    return view.channels * view.dtype.itemsize


def pad_word(view: View, value: float) -> int:
    """Four bytes of a map that holds `value` everywhere."""
    if view.dtype == FLOAT32:
        return float_bits(value)
    return int(value) * (0xFFFFFFFF // largest_value(view.dtype))
