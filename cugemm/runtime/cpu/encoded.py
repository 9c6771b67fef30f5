"""A step as the kernels take it, before it has a place in the arena."""

from dataclasses import dataclass, field

import numpy as np

from cugemm.kernels.cpu.parameters import PART, WORD_BIAS
from cugemm.plan import FLOAT32, UINT8, UINT16, Buffer, Port, View, divide_up
from cugemm.runtime.cpu.allocation import aligned_empty

TYPE_NAMES = {UINT8: "bytes", UINT16: "words", FLOAT32: "floats"}


def bias_of(dtype: np.dtype) -> int:
    """How much less than its stored value an element is in memory."""
    return WORD_BIAS if dtype == UINT16 else 0


def in_memory(values: np.ndarray) -> np.ndarray:
    """Stored values as the kernels hold them, or the reverse."""
    return values ^ np.uint16(WORD_BIAS) if values.dtype == UINT16 else values


def pattern_of(value: float, dtype: np.dtype) -> int:
    """Four bytes of memory that is filled with a stored value."""
    return in_memory(np.full(4 // dtype.itemsize, value, dtype)).view(np.int32).item()


@dataclass
class Encoded:
    """The fields of a STEP record, and what they point to."""

    label: str  # in profiles
    lanes: int  # threads that share the step
    fields: dict[str, float] = field(default_factory=dict)
    kernels: dict[str, str] = field(default_factory=dict)  # by the field that gets the address
    views: dict[str, View] = field(default_factory=dict)  # likewise
    memories: list[Port | Buffer | np.ndarray] = field(default_factory=list)
    arrays: list[np.ndarray] = field(default_factory=list)
    parts: np.ndarray = field(default_factory=lambda: np.empty(0, PART))
    weights: np.ndarray | None = None  # those of its parts, in order
    links: list["Encoded"] = field(default_factory=list)  # the steps of a chain
    scratch_offsets: dict[Buffer, int] = field(default_factory=dict)  # of what lies between them
    staging_bytes: int = 0

    @property
    def touched(self) -> list[View]:
        """In the arena."""
        whole = [memory.view() for memory in self.memories if isinstance(memory, Buffer)]
        linked = [view for link in self.links for view in link.touched]
        views = [*self.views.values(), *whole, *linked]
        return [view for view in views if view.buffer not in self.scratch_offsets]

    @property
    def kernel_names(self) -> list[str]:
        return [name for each in (self, *self.links) for name in each.kernels.values()]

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

    def cut(self, kernel: str, total: int, most: int, grain: int = 1) -> tuple[int, int]:
        """Cut the work into blocks of at most `most`. Returns their number and largest size."""
        grains = divide_up(total, grain)
        blocks = divide_up(grains, max(1, most // grain))
        if blocks >= self.lanes:
            blocks = min(grains, divide_up(blocks, self.lanes) * self.lanes)
        size = divide_up(grains, blocks) * grain
        self.kernels["kernel"] = kernel
        self.set(total=total, grain=grain, blocks=blocks, block_size=size, parts=1)
        return blocks, size

    def cut_channels(self, channels: int, most: int, grain: int = 16) -> np.ndarray:
        """PART records for near-equal runs of the channels, enough to occupy every lane."""
        grains = divide_up(channels, grain)
        sharers = divide_up(self.lanes, int(self.fields["blocks"]))
        count = min(grains, divide_up(divide_up(channels, most), sharers) * sharers)
        edges = np.minimum(np.arange(count + 1) * grains // count * grain, channels)
        self.parts = self.allocate((count,), PART)
        self.parts["channel"], self.parts["channels"] = edges[:-1], np.diff(edges)
        self.set(parts=count, part_table=self.parts.ctypes.data)
        return self.parts
