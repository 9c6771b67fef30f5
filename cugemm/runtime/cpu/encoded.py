"""A step as the kernels take it, before it has a place in the arena."""

from dataclasses import dataclass, field

import numpy as np

from cugemm.kernels.cpu.parameters import CACHE_LINE_BYTES, Operation
from cugemm.plan import divide_up


def aligned_empty(shape: int | tuple[int, ...], dtype: type | np.dtype = np.uint8) -> np.ndarray:
    """An array that starts on a cache line, so that no vector in it straddles two."""
    size_bytes = int(np.prod(shape)) * np.dtype(dtype).itemsize
    raw = np.empty(size_bytes + CACHE_LINE_BYTES, np.uint8)
    return raw[-raw.ctypes.data % CACHE_LINE_BYTES :][:size_bytes].view(dtype).reshape(shape)


@dataclass
class Encoded:
    """The fields of a STEP record, and the arrays that they point into."""

    kernel: str
    lanes: int  # threads that share the step
    fields: dict[str, float] = field(default_factory=dict)
    arrays: list[np.ndarray] = field(default_factory=list)
    staging_bytes: int = 0

    def set(self, **fields: float) -> None:
        self.fields.update(fields)

    def allocate(self, shape: tuple[int, ...], dtype: type | np.dtype) -> np.ndarray:
        """An aligned array that lives as long as this does."""
        self.arrays.append(aligned_empty(shape, dtype))
        return self.arrays[-1]

    def keep(self, values: np.ndarray) -> int:
        """The address of an aligned copy."""
        copy = self.allocate(values.shape, values.dtype)
        copy[...] = values
        return copy.ctypes.data

    def cut(self, operation: Operation, total: int, most: int, grain: int = 1) -> tuple[int, int]:
        """Cut the work into blocks of at most `most`. Returns their number and largest size."""
        grains = divide_up(total, grain)
        blocks = divide_up(grains, max(1, most // grain))
        if blocks >= self.lanes:
            blocks = min(grains, divide_up(blocks, self.lanes) * self.lanes)
        size = divide_up(grains, blocks) * grain
        self.set(operation=operation, total=total, grain=grain, blocks=blocks, block_size=size)
        self.set(parts=1)
        return blocks, size
