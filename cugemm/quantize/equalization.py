"""Choosing gains for channels that share a grid, so that the small ones are not rounded away."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cache
from typing import NamedTuple

import numpy as np

from cugemm.graph import layers
from cugemm.graph.layers import Grid, Layer, Network
from cugemm.plan import Activation
from cugemm.quantize.calibration import Calibration
from cugemm.quantize.gains import Gains, with_gains
from cugemm.quantize.grids import SMALLEST_SCALE, grid_for
from cugemm.quantize.groups import Group, scale_groups
from cugemm.quantize.rounding import WEIGHT_PEAK
from cugemm.quantize.sensitivity import Sensitivity
from cugemm.quantize.statistics import Ranges

# Gains must save this much squared drift, in budgets and as a share, or the group is left alone.
_WORTHWHILE_DRIFT, _WORTHWHILE_SHARE = 0.002, 0.25
_HEADROOMS = (1.0, 1.5, 2.25, 3.5, 6.0)
_SHORT_SIDES = (0.0, 1 / 16, 1 / 4, 1.0)
_FULL_SHARES = (0.0, 0.1, 0.25, 0.5, 0.75)
_COMPENSATED = 0.5  # of the weights' squared error is left after rounding them with care
_PROPORTIONAL = (Activation.NONE, Activation.RELU, Activation.LEAKY)
_LARGEST_GAIN = 2.0**24
_WIDE_GAIN, _BALANCING_STEPS = 4, 6  # at 16 bits, a gain may be this many times larger or smaller


@dataclass(frozen=True)
class Terms:
    """What the choice of gains must allow for."""

    headroom: float  # the least, over the range that a channel was seen to have
    symmetric: bool
    per_tensor: bool
    takes_pictures: bool  # whose pixels the input's grid holds as they are


def _moved(layer: layers.Move, *parts: np.ndarray) -> np.ndarray:
    """One entry for each channel, carried through a move."""
    match layer:
        case layers.Slice():
            return parts[0][layer.start : layer.stop]
        case layers.Shuffle():
            return parts[0][layer.channels]
        case layers.DepthToSpace():
            return parts[0][: len(parts[0]) // (layer.factor[0] * layer.factor[1])]
    return np.concatenate(parts)


def _undoes_gain(layer: Layer, position: int, group: Group, terms: Terms) -> bool:
    if isinstance(layer, layers.Arithmetic):
        # A residual has one step for all its channels, so the filters must match its gains.
        return position == 0 or (layer.activation in _PROPORTIONAL and not terms.per_tensor)
    if isinstance(layer, layers.AveragePool | layers.Multiply):
        return position == 0
    return (
        layer.output in group.tensors
        and isinstance(layer, layers.Move)
        and not isinstance(layer, layers.DepthToSpace)
    )


class _Recipe(NamedTuple):
    headroom: float  # over the range that a channel was seen to have
    short_side: float  # the share of the peak that the grid's shorter side may grow to
    full_share: float  # of the channels, that may fill the grid


class _Channels:
    """A group's channels, numbered in the order of its writers."""

    def __init__(
        self,
        network: Network,
        group: Group,
        found: Calibration,
        sensitivity: Mapping[str, Sensitivity],
        terms: Terms,
    ) -> None:
        self._terms = terms
        names = [layer.output for layer in group.writers]

        def joined(values_of: Callable[[str], np.ndarray]) -> np.ndarray:
            return np.concatenate([values_of(name) for name in names], axis=-1)

        self.seen = Ranges(
            joined(lambda name: found.ranges[name].low).clip(max=0),
            joined(lambda name: found.ranges[name].high).clip(min=0),
        )
        peaks = joined(lambda name: found.peaks[name])
        second = peaks[-2:][0] / peaks[-1].clip(SMALLEST_SCALE)
        self._but_one = Ranges(self.seen.low * second, self.seen.high * second)
        self._worth = np.sqrt(joined(lambda name: sensitivity[name].values))
        self._rounding = joined(lambda name: sensitivity[name].smooth_rounding)
        self._overshoot = joined(lambda name: sensitivity[name].peak) / len(found.focuses)
        edges = np.cumsum([len(found.ranges[name].low) for name in names])[:-1]
        self.of = dict(zip(names, np.split(np.arange(len(second)), edges), strict=True))
        self._fixed = np.zeros(len(second), bool)
        for layer in network.layers:
            if layer.output in group.tensors:
                self._trace(layer, layer.output in network.results)
            for position, name in enumerate(layer.inputs):
                if name in group.tensors and not _undoes_gain(layer, position, group, terms):
                    self._fixed[self.of[name]] = True
        self._filters = [
            self._filters_of(layer, found.patches[layer.output], sensitivity[layer.output])
            for layer in group.readers
            if isinstance(layer, layers.Conv) and layer.inputs[0] in group.tensors
            if layer.output in found.patches
        ]

    def _trace(self, layer: Layer, is_result: bool) -> None:
        if isinstance(layer, layers.Move):
            self.of[layer.output] = _moved(layer, *(self.of[name] for name in layer.inputs))
        is_signal = isinstance(layer, layers.Input) and not self._terms.takes_pictures
        if is_result or not (is_signal or isinstance(layer, layers.Computed | layers.Move)):
            self._fixed[self.of[layer.output]] = True

    def _filters_of(
        self, layer: layers.Conv, patches: np.ndarray, sensitivity: Sensitivity
    ) -> tuple[np.ndarray, ...]:
        """The channels read, their variances and the weights' peaks, all [groups, n or 1, c]."""
        shape = (layer.groups, -1, layer.weights.shape[1])
        variances = patches[:: len(patches) // 256 + 1].var(axis=0, dtype=float).sum(axis=1)
        peaks = np.abs(layer.weights).max(axis=(2, 3))
        arrays = (self.of[layer.inputs[0]], variances, peaks)
        return (*(x.reshape(shape) for x in arrays), sensitivity.sums.reshape(layer.groups, -1))

    def follow(self, recipe: _Recipe | None, seen: Ranges) -> tuple[np.ndarray, Ranges]:
        """The gains, and the ranges that they allow for. With no recipe, all gains are 1.

        Channels get gains in proportion to their worth, until they fill the grid. So one that
        was rarely active is not stretched to the little that was seen of it.
        """
        live = seen.high > seen.low
        free, anchors = live & ~self._fixed & (self._worth > 0), live & self._fixed
        if recipe is None or not free.any():
            return np.ones(len(live)), seen
        low = np.maximum(seen.low * recipe.headroom, seen.low.min())
        high = np.minimum(seen.high * recipe.headroom, seen.high.max())
        anchors = anchors if anchors.any() else live
        down, up = -low[anchors].min(), high[anchors].max()
        least = recipe.short_side * max(down, up)
        fills = np.maximum(high / (max(up, least) or down), -low / (max(down, least) or up))
        most = 1 / fills.clip(1 / _LARGEST_GAIN, _LARGEST_GAIN)
        shares = np.sort(most[free] / self._worth[free])
        level = shares[int(recipe.full_share * len(shares))]
        gain = (level * self._worth).clip(np.minimum(1, most / 16), most)
        return np.where(self._fixed, 1, gain.astype(np.float32)).astype(float), Ranges(low, high)

    def _grid(self, gain: np.ndarray, ranges: Ranges) -> Grid:
        return grid_for(*ranges.times(gain).span, symmetric=self._terms.symmetric)

    def _weights_drift(self, gain: np.ndarray) -> float:
        """The squared drift from rounding the readers' weights."""
        total, narrow_gain = 0.0, gain.astype(np.float32)
        for channels, variances, peaks, worth in self._filters:
            steps = (peaks / narrow_gain[channels]).max(axis=2).astype(float) / WEIGHT_PEAK
            steps = steps.max() if self._terms.per_tensor else steps
            power = (variances * gain[channels] ** 2).sum(axis=2)
            total += _COMPENSATED * (worth * steps**2 * power).sum() / 12
        return total

    def for_weights(self, start: np.ndarray) -> np.ndarray:
        """Gains near `start` that suit the readers' weights alone, or `start` if none pay.

        A larger gain shrinks a channel's weights, which refines the filters whose peaks they are,
        but multiplies their rounding errors by larger values. Each step balances the two.
        """
        if (before := self._weights_drift(start)) <= _WORTHWHILE_DRIFT:
            return start
        gain = start
        for _ in range(_BALANCING_STEPS):
            up, down = np.zeros((2, len(gain)))
            for channels, variances, peaks, worth in self._filters:
                sizes, powers = peaks / gain[channels], variances * gain[channels] ** 2
                tops = sizes.max(axis=2, keepdims=True).clip(1e-30)
                harm = worth[..., None] * tops**2
                shares = np.square(np.square(np.square(sizes / tops)))  # a smooth maximum's
                shares *= harm / shares.sum(axis=2, keepdims=True).clip(1)
                np.add.at(up, channels, shares.sum(1, keepdims=True) * powers.sum(2, keepdims=True))
                np.add.at(down, channels, harm.sum(axis=1, keepdims=True) * powers)
            ratio = np.divide(up, down, out=np.ones_like(up), where=~self._fixed & (down > 0))
            # The ratio falls with the gain's tenth power.
            gain = (gain * ratio**0.1).clip(start / _WIDE_GAIN, start * _WIDE_GAIN)
        return gain if _is_worthwhile(before, self._weights_drift(gain)) else start

    def drift(self, recipe: _Recipe | None) -> float:
        """The squared drift from the channels' rounding and overflow, and from their readers'."""
        gain, ranges = self.follow(recipe, self.seen)
        total = self._grid(gain, ranges).scale ** 2 * (self._rounding / gain**2).sum() / 12
        total += self._weights_drift(gain)
        # New input overflows as each channel's highest peak would, had it not been seen.
        gain, ranges = self.follow(recipe, self._but_one)
        grid, seen = self._grid(gain, ranges), self.seen.times(gain)
        bottom, top = (np.array([0, grid.top]) - grid.zero_point) * grid.scale
        beyond = np.maximum(seen.high - top, bottom - seen.low).clip(0) / gain
        return float(total + self._overshoot @ beyond**2)


def _best_recipe(channels: _Channels, least_headroom: float) -> _Recipe:
    """One setting at a time, twice over."""
    options = ([least_headroom * each for each in _HEADROOMS], _SHORT_SIDES, _FULL_SHARES)
    best, drift = _Recipe(*(values[1] for values in options)), cache(channels.drift)
    for field, values in [*zip(_Recipe._fields, options, strict=True)][::-1] * 2:
        best = min((best._replace(**{field: value}) for value in values), key=drift)
    return best


def _is_worthwhile(before: float, after: float) -> bool:
    return before - after > max(_WORTHWHILE_DRIFT, _WORTHWHILE_SHARE * before)


class Equalization(NamedTuple):
    gains: Gains  # those that pay at 8 bits
    ranges: dict[str, Ranges]  # to allow for the channels that have one, before it
    wide_gains: Gains  # on top of `gains`, for a group that gets 16 bits


def choose_gains(
    network: Network, found: Calibration, sensitivity: Mapping[str, Sensitivity], terms: Terms
) -> Equalization:
    result = Equalization({}, {}, {})
    for group in scale_groups(network):
        channels, recipe = _Channels(network, group, found, sensitivity, terms), None
        if (before := channels.drift(None)) > _WORTHWHILE_DRIFT:
            best = _best_recipe(channels, terms.headroom)
            recipe = best if _is_worthwhile(before, channels.drift(best)) else None
        gain, allowed = channels.follow(recipe, channels.seen)
        wide_gain = channels.for_weights(gain) / gain if _has_spare_bits(group, terms) else None
        for name, chosen in channels.of.items():
            if (gain[chosen] != 1).any():
                result.gains[name] = gain[chosen]
                if name in found.ranges:
                    result.ranges[name] = Ranges(allowed.low[chosen], allowed.high[chosen])
            if wide_gain is not None and (wide_gain[chosen] != 1).any():
                result.wide_gains[name] = wide_gain[chosen]
    return result


def _has_spare_bits(group: Group, terms: Terms) -> bool:
    """At 16 bits. A SiLU spends them on a step that is coarse enough for its fast form."""
    activations = {getattr(layer, "activation", None) for layer in group.writers}
    return not (terms.symmetric or Activation.SILU in activations)


def equalized(network: Network, found: Calibration, gains: Gains) -> Network:
    """A float network with the same results. `found` is changed to describe it."""
    for layer in network.layers:
        if layer.output in gains and layer.output in found.ranges:
            found.ranges[layer.output] = found.ranges[layer.output].times(gains[layer.output])
            found.peaks[layer.output] *= gains[layer.output]
        if layer.output in found.patches and layer.inputs[0] in gains:
            found.patches[layer.output] *= gains[layer.inputs[0]].astype(np.float32)[:, None]
    return with_gains(network, gains)
