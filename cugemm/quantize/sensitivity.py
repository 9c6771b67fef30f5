"""How much an error in each tensor moves the model's answers.

One backward pass from a random mix of the readings in focus gives each value's slope. The mean
square of slope times error is then the squared drift that the error causes, to first order.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from cugemm.graph import layers
from cugemm.graph.layers import Network
from cugemm.quantize.calibration import Calibration
from cugemm.quantize.gradients import Tape
from cugemm.quantize.grids import SMALLEST_SCALE
from cugemm.quantize.passes import Passes
from cugemm.quantize.statistics import LADDER, Ranges, rungs_of
from cugemm.tasks.samples import Sample

_PEAK_WEIGHT = 8  # a peak has neighbours that are cut with it
# Clipping is tried on this share of a large tensor's values, the highest, and on one in so many
# of the others.
_FEW_VALUES, _RARE_SHARE, _THINNING = 2**12, 0.04, 17
_LARGEST = 1e100


@dataclass(frozen=True, eq=False)
class Sensitivity:
    """Squared drift. The first four are by channel, for errors of variance 1."""

    values: np.ndarray  # independent ones, in the channel's values
    rounding: np.ndarray  # those of rounding, which spares zeros and is alike where values are
    sums: np.ndarray  # independent ones, in its sums before the activation
    peak: np.ndarray  # one at the channel's highest value
    clipping: np.ndarray  # from clipping the tensor at each rung of the ladder
    tail: np.ndarray  # the sum of the largest values' squared slopes, and of their weights
    samples: int = 1

    def plus(self, other: "Sensitivity | None") -> "Sensitivity":
        if other is None:
            return self
        return Sensitivity(*map(np.add, vars(self).values(), vars(other).values()))

    @property
    def smooth_rounding(self) -> np.ndarray:
        """A few samples tell the sum of `rounding`, but not how the channels share it."""
        return self.values * (self.rounding.sum() / (self.values.sum() or 1))

    def pooled(self, other: "Sensitivity") -> "Sensitivity":
        """With `rounding` from the samples of both."""
        rounding = np.average((self.rounding, other.rounding), 0, (self.samples, other.samples))
        return replace(self, rounding=rounding)

    def after_gain(self, gain: np.ndarray) -> "Sensitivity":
        return replace(self, values=self.values / gain**2, rounding=self.smooth_rounding / gain**2)


def _energy(gradient: np.ndarray) -> np.ndarray:
    rows = gradient.reshape(len(gradient), -1)
    return np.vecdot(rows, rows).astype(float)


def _rounding(values: np.ndarray, gradient: np.ndarray, steps: np.ndarray) -> np.ndarray:
    """In a clear sky every pixel rounds the same way, which harms far more than noise would."""
    errors = values.reshape(len(values), -1) / steps[:, None].astype(np.float32)
    errors -= np.rint(errors)
    return 12 * np.vecdot(errors, gradient.reshape(errors.shape)).astype(float) ** 2


def _typical_steps(ranges: Ranges) -> np.ndarray:
    """The tensor's at 8 bits, or a finer one for a channel that it would wipe out."""
    peaks = np.maximum(-ranges.low, ranges.high)
    return np.minimum(peaks.max() / 255, peaks / 16).clip(SMALLEST_SCALE)


def _beyond(sizes: np.ndarray, lowest: float) -> tuple[np.ndarray, np.ndarray]:
    """The places of the sizes above `lowest`, and how many values each of them stands for.

    Few limits that cut many values are any good, so an even share of the common ones will do.
    """
    thinned, floor = sizes[::_THINNING], lowest
    if sizes.size > _FEW_VALUES:
        place = int(len(thinned) * (1 - _RARE_SHARE))
        floor = max(lowest, np.partition(thinned, place)[place])
    rare = np.flatnonzero(sizes > floor)
    common = np.flatnonzero((thinned > lowest) & (thinned <= floor)) * _THINNING
    counts = np.array([1, _THINNING], np.float32).repeat([len(rare), len(common)])
    return np.concatenate([rare, common]), counts


def _clipping(values: np.ndarray, gradient: np.ndarray, peak: float | None) -> list[np.ndarray]:
    if not peak:
        return [np.zeros(len(LADDER)), np.zeros(2)]
    places, counts = _beyond(np.abs(values).reshape(-1), peak * LADDER[-1].item())
    chosen = values.reshape(-1)[places]
    sizes, slopes = np.abs(chosen), gradient.reshape(-1)[places] * np.sign(chosen)
    rungs, pulls = rungs_of(sizes, peak), slopes * counts
    # Clipping pulls whole regions the same way, so the changes add up before they are squared.
    moments = [np.bincount(rungs, each, len(LADDER)).cumsum() for each in (pulls * sizes, pulls)]
    weights = counts * np.square(np.square(sizes / np.float32(peak)))
    tail = np.array([weights @ slopes**2, weights.sum()], float)
    return [(moments[0] - peak * LADDER * moments[1]) ** 2, tail]


def _with_rare_peaks(
    found: Sensitivity, rare: np.ndarray, peak: float, tried_share: float
) -> Sensitivity:
    """The trials miss most samples that have the `rare` peaks, so their harm is estimated."""
    cut = (rare[..., None] - peak * LADDER).clip(0)
    slope = found.tail[0] / (found.tail[1] or 1)
    harm = _PEAK_WEIGHT * slope * tried_share * (cut**2).sum(axis=(0, 1))
    return replace(found, clipping=found.clipping + harm)


def measure_sensitivity(
    passes: Passes,
    network: Network,
    calibration: Calibration,
    indices: Sequence[int],
    peaks: Mapping[str, float],
) -> dict[str, Sensitivity]:
    """Of each map that a layer computes. Clipping is tried only on the tensors of `peaks`."""
    focuses = calibration.focuses
    weight = sum(focuses[index].weight for index in indices)

    def probe(position: int, sample: Sample) -> dict[str, Sensitivity]:
        tape, generator, found = Tape(network, sample), np.random.default_rng(position), {}
        results = {name: tape.values[name] for name in network.results}
        seeds = focuses[indices[position]].probe(results, generator)
        seeds = {name: seed * np.float32(weight**-0.5) for name, seed in seeds.items()}
        for layer, values, outer, inner in tape.backward(seeds):
            if layer.makes_map and not isinstance(layer, layers.Move):
                clipping = _clipping(values, outer, peaks.get(layer.output))
                steps = _typical_steps(calibration.ranges[layer.output]) * generator.uniform(0.5, 1)
                energy, pixels = _energy(outer), values[0].size
                at_peak = energy * min(1, _PEAK_WEIGHT**2 / pixels)
                parts = (
                    energy,
                    _rounding(values, outer, steps),
                    _energy(inner),
                    at_peak,
                    *clipping,
                )
                # A slope can overflow. This is `nan_to_num`, which is many times slower.
                found[layer.output] = Sensitivity(
                    *(np.fmin(np.fmax(x, 0), _LARGEST) for x in parts)
                )
        return found

    totals: dict[str, Sensitivity] = {}
    for found in passes.results("Weighing errors", indices, probe):
        totals = {name: each.plus(totals.get(name)) for name, each in found.items()}
    share = len(indices) / len(focuses)
    for name, peak in peaks.items():
        totals[name] = _with_rare_peaks(totals[name], calibration.peaks[name], peak, share)
    return totals
