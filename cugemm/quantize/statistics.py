"""What calibration keeps of the float network's values, in a size that no sample count changes."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from cugemm.graph import layers
from cugemm.graph.layers import Network

_RUNGS_PER_OCTAVE = 8
LADDER = 2.0 ** (-np.arange(4 * _RUNGS_PER_OCTAVE + 1) / _RUNGS_PER_OCTAVE)
"""The shares of a tensor's peak at which it may be clipped. Every method picks one rung."""

_PEAKS = 16
HISTOGRAM_BINS = 2**13
_COUNTED_VALUES = 2**15  # about this many of each tensor in each sample
# Over all samples: for the whole network, and for one convolution.
_PATCH_VALUES, _SHALLOW_VALUES = 3 * 2**24, 2**19
_FEWEST_PATCHES, _DEEP_PATCHES, _SHALLOW_PATCHES = 2**8, 2**11, 2**15


class Span(NamedTuple):
    low: float
    high: float

    @property
    def peak(self) -> float:
        return max(-self.low, self.high, 0.0)

    def clipped(self, rung: int) -> "Span":
        limit = self.peak * LADDER[rung]
        return Span(max(self.low, -limit), min(self.high, limit))

    def widened(self, factor: float) -> "Span":
        return Span(self.low * factor, self.high * factor)


@dataclass(frozen=True, eq=False)
class Ranges:
    """The least and the greatest value of each channel."""

    low: np.ndarray
    high: np.ndarray

    @staticmethod
    def of(values: np.ndarray) -> "Ranges":
        """Of a map. Taking its rows first is quick wherever in memory its channels lie."""
        low, high = values.min(axis=1).min(axis=1), values.max(axis=1).max(axis=1)
        return Ranges(low.astype(float), high.astype(float))

    def __add__(self, other: "Ranges") -> "Ranges":
        return Ranges(np.minimum(self.low, other.low), np.maximum(self.high, other.high))

    def times(self, gain: np.ndarray | float) -> "Ranges":
        return Ranges(self.low * gain, self.high * gain)

    @property
    def span(self) -> Span:
        return Span(float(self.low.min()), float(self.high.max()))


def highest_peaks(known: np.ndarray | None, ranges: Ranges) -> np.ndarray:
    """[a few, channels]: the largest of the samples' peaks, from those known and one more."""
    peaks = np.maximum(-ranges.low, ranges.high)[None]
    return peaks if known is None else np.sort(np.vstack([known, peaks]), axis=0)[-_PEAKS:]


def rungs_of(sizes: np.ndarray, peak: float) -> np.ndarray:
    """The first rung that clips each of `sizes`, which are all above the ladder's last."""
    octaves = np.log2(np.float32(peak) / sizes)
    return (octaves * _RUNGS_PER_OCTAVE + 1).astype(np.intp).clip(1, len(LADDER) - 1)


def histogram_of(values: np.ndarray, peak: float, generator: np.random.Generator) -> np.ndarray:
    """Counts of sizes from 0 to `peak`, estimated from an even share. Zeros, being exact, go."""
    stride = values.size // _COUNTED_VALUES | 1
    chosen = np.arange(generator.integers(stride), values.size, stride)
    counted = values[np.unravel_index(chosen, values.shape)]
    bins = (np.abs(counted[counted != 0], dtype=float) / peak * HISTOGRAM_BINS).astype(np.intp)
    return np.bincount(bins.clip(0, HISTOGRAM_BINS - 1), minlength=HISTOGRAM_BINS) * stride


def patch_budgets(network: Network) -> dict[str, int]:
    """How many patches to keep of each convolution, by its output."""
    convs = [layer for layer in network.layers if isinstance(layer, layers.Conv)]
    depths = {layer: layer.weights[0].size * layer.groups for layer in convs}
    dense = sum(depth for layer, depth in depths.items() if not layer.is_depthwise)
    even = min(max(_PATCH_VALUES // max(1, dense), _FEWEST_PATCHES), _DEEP_PATCHES)
    return {
        layer.output: max(
            _FEWEST_PATCHES if layer.is_depthwise else even,  # few suffice for its short filters
            # The first layers have so many pixels that an error in a mean outweighs their noise.
            min(_SHALLOW_VALUES // depth, _SHALLOW_PATCHES),
        )
        for layer, depth in depths.items()
    }


def random_patches(
    layer: layers.Conv, x: np.ndarray, count: int, generator: np.random.Generator
) -> np.ndarray:
    """[at most `count`, channels, taps]: what the filters cover at some of their positions."""
    (height, width), padding = layer.window.fit(x.shape[1:])
    chosen = generator.choice(height * width, min(count, height * width), replace=False)
    window, places = layer.window, []
    for axis, position in enumerate(np.divmod(chosen, width)):
        taps = np.arange(window.kernel[axis]) * window.dilation[axis] - padding[axis]
        places.append(position[:, None] * window.stride[axis] + taps)
    rows, columns = places[0][:, :, None], places[1][:, None, :]
    inside = (rows >= 0) & (rows < x.shape[1]) & (columns >= 0) & (columns < x.shape[2])
    covered = x.transpose(1, 2, 0)[rows.clip(0, x.shape[1] - 1), columns.clip(0, x.shape[2] - 1)]
    covered[~inside] = 0
    return covered.reshape(len(chosen), -1, len(x)).mT
