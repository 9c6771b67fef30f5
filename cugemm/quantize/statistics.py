"""What calibration keeps of the float network's values, in a size that no sample count changes."""

from dataclasses import dataclass

import numpy as np

from cugemm.graph import layers, numpy_functions

# A histogram's bins are the leading bits of a float32: its sign, exponent and 5 more. They need no
# range in advance, so one pass is enough.
_DROPPED_BITS = 18
_BINS = 2 ** (32 - _DROPPED_BITS)
_COUNTED_VALUES = 2**15  # about this many of each tensor in each sample
# For each convolution, over all samples.
_MAX_PATCHES = 2**13
_MAX_PATCH_VALUES = 2**20


@dataclass(frozen=True, eq=False)
class Distribution:
    """The exact range of some values, and a histogram of an even share of them."""

    low: float
    high: float
    counts: np.ndarray  # int64 [_BINS], scaled to stand for all the values

    def __add__(self, other: "Distribution") -> "Distribution":
        low, high = min(self.low, other.low), max(self.high, other.high)
        return Distribution(low, high, self.counts + other.counts)

    def histogram(self) -> tuple[np.ndarray, np.ndarray]:
        """The middle of each bin that is in use, and its count."""
        used = np.flatnonzero(self.counts).astype(np.uint32)
        middles = (used << _DROPPED_BITS | 1 << _DROPPED_BITS - 1).view(np.float32)
        return middles.astype(np.float64).clip(self.low, self.high), self.counts[used]


def distribution_of(values: np.ndarray, generator: np.random.Generator) -> Distribution:
    stride = values.size // _COUNTED_VALUES | 1
    counted = values.reshape(-1)[generator.integers(stride) :: stride]
    counts = np.bincount(counted.view(np.uint32) >> _DROPPED_BITS, minlength=_BINS)
    return Distribution(float(values.min()), float(values.max()), counts * stride)


def patch_budget(layer: layers.Conv) -> int:
    return min(_MAX_PATCHES, _MAX_PATCH_VALUES // layer.weights[0].size)


def random_patches(
    layer: layers.Conv, x: np.ndarray, count: int, generator: np.random.Generator
) -> np.ndarray:
    """[at most `count`, k]: what the filters are multiplied by at some of their positions."""
    patches = numpy_functions.patches(x, layer.window).transpose(3, 4, 0, 1, 2)
    height, width = patches.shape[:2]
    chosen = generator.choice(height * width, min(count, height * width), replace=False)
    return patches[np.divmod(chosen, width)].reshape(len(chosen), layer.weights[0].size)
