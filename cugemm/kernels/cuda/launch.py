"""One kernel launch, described before any memory exists."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from cugemm.kernels.cuda.parameters import STEP
from cugemm.kernels.cuda.source import Kernel
from cugemm.kernels.cuda.tiles import Layout
from cugemm.plan import UINT8, Port, View, divide_up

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
    def arrays(self) -> list[np.ndarray]:
        """The constants that must be on the device."""
        return [value for value in self.fields.values() if isinstance(value, np.ndarray)]

    def arguments(self, locate: Locate) -> tuple[np.ndarray, np.ndarray]:
        return (_step(self.fields, locate), _step(self.next_fields, locate))


def _step(fields: Fields, locate: Locate) -> np.ndarray:
    step = np.zeros(1, STEP)
    for name, value in fields.items():
        if isinstance(value, View):
            value = (locate(value), value.pixel_stride * value.dtype.itemsize, value.channels)
        elif isinstance(value, Port | np.ndarray):
            value = locate(value)
        step[name][0] = value
    return step


def grid_for(kernel: Kernel, threads: int) -> tuple[int, int, int]:
    return (divide_up(threads, kernel.threads), 1, 1)


def extent(view: View, batch: int) -> Fields:
    return {"size": view.shape[:2], "pixels": batch * view.pixels}


def depth_bytes(view: View) -> int:
    return view.channels * view.dtype.itemsize


def pad_word(view: View, value: int) -> int:
    """Four bytes of a map that holds `value` everywhere."""
    return value * 0x01010101 if view.dtype == UINT8 else int(np.float32(value).view(np.uint32))
