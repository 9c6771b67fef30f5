"""Choosing the grid of each 8-bit tensor."""

from collections.abc import Callable, Mapping
from functools import reduce
from operator import add

import numpy as np

from cugemm.graph import layers
from cugemm.graph.layers import Grid, Network
from cugemm.quantize.groups import scale_groups
from cugemm.quantize.statistics import Distribution

SMALLEST_SCALE = 2.0**-40
_KEPT_SHARES = np.linspace(1, 0.25, 25)  # of the range, tried by `mse`


def grid_for(low: float, high: float) -> Grid:
    """The finest grid that spans the range and holds zero exactly, as padding needs."""
    low, high = min(low, 0.0), max(high, 0.0)
    # A tensor that is always zero is exact on any grid.
    scale = float(np.float32(max((high - low or 1.0) / 255, SMALLEST_SCALE)))
    return Grid(scale, round(-low / scale))


def _whole_range(found: Distribution) -> Grid:
    return grid_for(found.low, found.high)


def _least_squared_error(found: Distribution) -> Grid:
    """Clips rare large values where the finer steps gain more than that loses."""
    values, counts = found.histogram()
    peak = max(-found.low, found.high)
    ranges = [(max(found.low, -limit), min(found.high, limit)) for limit in peak * _KEPT_SHARES]

    def error(ends: tuple[float, float]) -> float:
        # Rounding errs evenly within a step, but never by more than the distance to zero.
        rounding = np.minimum(grid_for(*ends).scale ** 2 / 12, values**2)
        return float(((rounding + (values - values.clip(*ends)) ** 2) * counts).sum())

    return grid_for(*min(ranges, key=error))


METHODS: Mapping[str, Callable[[Distribution], Grid]] = {
    "mse": _least_squared_error,
    "minmax": _whole_range,
}


def _never_clipped(network: Network) -> set[str]:
    """The inputs, the results and what the last layers read: a rare peak there is a detection."""
    kept = set(network.results)
    for layer in network.layers:
        if isinstance(layer, layers.Input) or layer.output in network.results:
            kept.update((layer.output, *layer.inputs))
    return kept


def choose_grids(
    network: Network, distributions: Mapping[str, Distribution], method: str
) -> dict[str, Grid]:
    grids, whole = {}, _never_clipped(network)
    for group in scale_groups(network):
        found = reduce(add, (distributions[name] for name in group if name in distributions))
        choose = METHODS[method] if whole.isdisjoint(group) else _whole_range
        grids.update(dict.fromkeys(group, choose(found)))
    return grids
