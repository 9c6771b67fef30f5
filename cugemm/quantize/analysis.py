"""From calibration to each group's range, and to what rounding it to 8 bits costs."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import starmap

import numpy as np

from cugemm.errors import InputError
from cugemm.graph import layers
from cugemm.graph.layers import Grid, Network
from cugemm.graph.model import Model
from cugemm.graph.numpy_functions import rounded
from cugemm.plan import Activation
from cugemm.quantize.calibration import Calibration, histograms
from cugemm.quantize.centring import centred
from cugemm.quantize.equalization import Terms, choose_gains, equalized
from cugemm.quantize.focus import is_narrow
from cugemm.quantize.gains import Gains
from cugemm.quantize.grids import HISTOGRAM_METHODS, grid_for, ladder_steps
from cugemm.quantize.groups import Group, scale_groups, unrounded_tensors
from cugemm.quantize.options import Options
from cugemm.quantize.passes import Passes
from cugemm.quantize.sensitivity import Sensitivity, measure_sensitivity
from cugemm.quantize.statistics import Ranges, Span
from cugemm.runtime.lowering.draft import SILU_ERROR

# For each look at the gradients: the multiply-adds of its forward passes, and its fewest samples.
_SURVEY = (3e10, 8)
_CLIPPING_TRIALS = (2e10, 8)
_MOST_PROBES = 128  # of either; only a tiny model could afford more
# The trials see few of the rare peaks, so the harm of clipping counts this many times.
_CLIPPING_CAUTION = 3.0
_MOST_SILU_ROOM = 32  # which leaves 11 bits
_ENOUGH_SAMPLES = 32


@dataclass(frozen=True)
class Headroom:
    """How far beyond what calibration saw each kind of range reaches."""

    tensor: float
    channel: float  # one that has a gain
    last: float  # what the last layers read: a peak there is a confident answer
    wide: float  # any tensor of 16 bits
    may_clip: bool = False  # What poor samples seldom reach may be just what matters.


_VARIED = Headroom(tensor=1.0, channel=1.2, last=1.0, wide=2.0, may_clip=True)
_FEW = Headroom(tensor=1.0, channel=1.5, last=1.0, wide=4.0)
# Fires exceed what traffic footage gave a fire detector by 1.5 times in most tensors, 4 times in
# single channels, and 3 times just before the scores.
_NARROW = Headroom(tensor=1.4, channel=3.5, last=3.0, wide=8.0)


@dataclass(frozen=True, eq=False)
class GroupRange:
    group: Group
    at_8_bits: Span
    at_16_bits: Span  # after the `wide_gains` of the analysis
    drift: float  # squared, from rounding and clipping at 8 bits
    is_clipped: bool

    def grid(self, bits: int, symmetric: bool) -> Grid:
        span = self.at_8_bits if bits == 8 else self.at_16_bits
        return grid_for(*span, bits, symmetric=symmetric)


@dataclass(frozen=True, eq=False)
class Analysis:
    network: Network  # float, with the model's results, after equalization
    ranges: tuple[GroupRange, ...]
    wide_gains: Gains  # to apply to `network` where a group gets 16 bits
    is_narrow: bool  # whether the samples left most classes unseen


def _pixels(model: Model) -> tuple[str, np.ndarray]:
    """The input's tensor, and its value [channels, 256] for each byte of a picture."""
    (layer,) = (each for each in model.network.layers if isinstance(each, layers.Input))
    if layer.scale is None or layer.bias is None:
        return layer.output, model.pixel_values
    return layer.output, model.pixel_values * layer.scale[:, None] + layer.bias[:, None]


def _pixel_error(model: Model, grid: Grid) -> float:
    """The squared error of pixels, as a share of other values'. Often they lie on the grid."""
    _, values = _pixels(model)
    return 12 * float(np.square((rounded(values, grid) - values) / grid.scale).mean())


def _widen_to_pixels(model: Model, found: Calibration) -> None:
    """However dark the calibration pictures are, the input's grid must hold every pixel."""
    name, values = _pixels(model)
    if name not in found.ranges:
        return
    seen, pixels = found.ranges[name], Ranges.of(values[:, None])
    (low, high), (darkest, brightest) = seen.span, pixels.span
    if high - low > 16 * (brightest - darkest):
        raise InputError(
            f"The calibration data runs from {low:g} to {high:g}, but this model takes pixels "
            f"from {darkest:g} to {brightest:g}. Scale the data, or calibrate on the pictures."
        )
    found.ranges[name] = seen + pixels


def _is_input(group: Group) -> bool:
    return any(isinstance(layer, layers.Input) for layer in group.writers)


def _last_groups(network: Network, groups: Sequence[Group]) -> set[Group]:
    unrounded = unrounded_tensors(network)
    return {
        group
        for group in groups
        if any(layer.output in unrounded for layer in group.readers)
        or not set(group.tensors).isdisjoint(network.results)
    }


def _silu_room(group: Group, span: Span) -> float:
    """The headroom at which 16 bits are as coarse as the fast SiLU needs, within reason."""
    gains = [
        1.0 if layer.gain is None else float(layer.gain.max())
        for layer in group.writers
        if isinstance(layer, layers.Arithmetic) and layer.activation == Activation.SILU
    ]
    room = 1.01 * SILU_ERROR * max(gains, default=0) / grid_for(*span, 16).scale
    return room if room <= _MOST_SILU_ROOM else 1


def _drifts(group: Group, steps: np.ndarray, found: Mapping[str, Sensitivity]) -> np.ndarray:
    """The squared drift at each rung of the ladder."""
    each = [found[layer.output] for layer in group.writers]
    rounding = sum(one.rounding.sum() for one in each) * steps**2 / 12
    return rounding + _CLIPPING_CAUTION * sum(one.clipping for one in each)


def _equalize(
    passes: Passes, found: Calibration, terms: Terms
) -> tuple[Network, dict[str, Sensitivity], Gains]:
    if terms.takes_pictures:
        _widen_to_pixels(passes.model, found)
    network = centred(passes.model.network, found)
    surveyed = passes.affordable(list(found.focuses), *_SURVEY, _MOST_PROBES)
    sensitivity = measure_sensitivity(passes, network, found, surveyed, {})
    gains, allowed, wide_gains = choose_gains(network, found, sensitivity, terms)
    found.ranges.update(allowed)
    sensitivity |= {name: sensitivity[name].after_gain(gains[name]) for name in allowed}
    return equalized(network, found, gains), sensitivity, wide_gains


def analyse(passes: Passes, found: Calibration, options: Options) -> Analysis:
    """`found` is changed to describe the network that this returns."""
    model, indices, symmetric = passes.model, list(found.focuses), options.symmetric
    narrow = is_narrow(model, list(found.focuses.values()))
    room = _NARROW if narrow else _FEW if len(indices) < _ENOUGH_SAMPLES else _VARIED
    takes_pictures = passes.samples.noun == "pictures" or model.task == "detect"
    terms = Terms(room.channel, symmetric, options.per_tensor, takes_pictures)
    network, sensitivity, wide_gains = _equalize(passes, found, terms)

    spans = {group: group.span(found.ranges) for group in scale_groups(network)}
    last = _last_groups(network, list(spans))
    by_histogram = HISTOGRAM_METHODS.get(options.method)
    may_clip = by_histogram or (options.method == "mix" and room.may_clip)
    peaks = {
        layer.output: span.peak
        for group, span in spans.items()
        if may_clip and span.peak and not (group in last or _is_input(group))
        for layer in group.writers
    }
    if peaks:
        tried = passes.affordable(indices, *_CLIPPING_TRIALS, _MOST_PROBES)
        trials = measure_sensitivity(passes, network, found, tried, peaks)
        sensitivity = {name: each.pooled(sensitivity[name]) for name, each in trials.items()}
    counts = histograms(passes, network, indices, peaks) if peaks and by_histogram else {}
    wide_ranges = {name: x.times(wide_gains.get(name, 1.0)) for name, x in found.ranges.items()}

    def range_of(group: Group, span: Span) -> GroupRange:
        if takes_pictures and _is_input(group):
            drift = _drifts(group, ladder_steps(span, symmetric), sensitivity)[0]
            drift *= _pixel_error(model, grid_for(*span, symmetric=symmetric))
            return GroupRange(group, span, span, float(drift), is_clipped=False)
        roomy, rung = span.widened(room.last if group in last else room.tensor), 0
        drifts = _drifts(group, ladder_steps(roomy, symmetric), sensitivity)
        if group.writers[0].output in counts:
            total = np.sum([counts[layer.output] for layer in group.writers], axis=0)
            if by_histogram and total.any():
                rung = int(by_histogram(total, ladder_steps(span, symmetric) / span.peak).argmin())
        elif group.writers[0].output in peaks:
            rung = int(drifts.argmin())
        wide = group.span(wide_ranges).widened(max(room.wide, _silu_room(group, span)))
        return GroupRange(group, roomy.clipped(rung), wide, float(drifts[rung]), rung > 0)

    return Analysis(network, tuple(starmap(range_of, spans.items())), wide_gains, narrow)
