"""Finding the cheapest groups to give more than 8 bits, so that the model meets a budget."""

import math
from bisect import bisect_left
from collections.abc import Callable, Mapping, Sequence
from itertools import pairwise
from typing import NamedTuple

from cugemm.graph import layers
from cugemm.graph.layers import Shape
from cugemm.quantize.groups import Group

Promoted = frozenset[Group]

# In int8 multiply-adds, as measured on Zen 5: storing a value at 16 bits, and a 3x3 layer's.
_VALUE_PRICE, _WINOGRAD_SHARE = 30, 0.6
_FLOAT_FACTOR = 5
_PRICE_STEP = 1.02  # sets that differ by less in price count as one
_SAME_PRICE = 1.05  # a set is not worth a try if a far better one costs under this many times more
_DRIFT_STEP = 0.8  # each set that is tried leaves at most this much of the last one's drift
_NEGLIGIBLE = 0.02  # of a budget's squared drift, or of the whole if that is less


class Offer(NamedTuple):
    price: float
    saving: float  # of squared drift
    groups: Promoted


_NOTHING = Offer(0, 0, frozenset())


def price_of(group: Group, shapes: Mapping[str, Shape], in_float: bool) -> float:
    """The work that promoting the group adds to one inference."""
    price: float = _VALUE_PRICE * sum(math.prod(shapes[layer.output]) for layer in group.writers)
    for layer in group.readers:
        if isinstance(layer, layers.Conv) and layer.inputs[0] in group.tensors:
            pixels, window = math.prod(shapes[layer.output][1:]), layer.window
            is_winograd = (window.kernel, window.stride) == ((3, 3), (1, 1))
            price += layer.weights.size * pixels * (_WINOGRAD_SHARE if is_winograd else 1)
    return price * (_FLOAT_FACTOR if in_float else 1)


def best_offers(singles: Sequence[Offer]) -> list[Offer]:
    """For each price, the union of `singles` that saves most: a knapsack's frontier."""
    frontier = [_NOTHING]
    for single in sorted(singles, key=lambda offer: -offer.saving):
        grown = [
            Offer(
                each.price + single.price, each.saving + single.saving, each.groups | single.groups
            )
            for each in frontier
        ]
        by_price: dict[float, Offer] = {}
        best = -1.0
        for offer in sorted(frontier + grown, key=lambda offer: (offer.price, -offer.saving)):
            if offer.saving > best:
                by_price[math.log(offer.price + 1) // math.log(_PRICE_STEP)] = offer
                best = offer.saving
        frontier = list(by_price.values())
    return frontier


def choices(singles: Sequence[Offer]) -> list[Offer]:
    """From nothing to everything: the cheapest sets that leave less and less drift."""
    total = sum(offer.saving for offer in singles)
    frontier, kept, left = best_offers(singles), [_NOTHING], total
    for offer, dearer in pairwise(frontier):
        remaining = total - offer.saving
        # The last set before a leap in price is worth a try, though it adds less.
        enough = _DRIFT_STEP if dearer.price < 1.5 * offer.price else _DRIFT_STEP**0.25
        if left > _NEGLIGIBLE * min(total, 1) and remaining <= enough * left:
            if offer.price < _SAME_PRICE * kept[-1].price:
                kept.pop()
            kept.append(offer)
            left = remaining
    groups = _NOTHING.groups.union(*(offer.groups for offer in singles))
    everything = Offer(sum(offer.price for offer in singles), total, groups)
    return [*(offer for offer in kept if offer.groups != groups), everything]


def cheapest(offers: Sequence[Offer], suffices: Callable[[Offer], bool]) -> Offer:
    """The first that suffices, by bisection, or else the last."""
    if len(offers) == 1 or suffices(offers[0]):
        return offers[0]
    found = bisect_left(offers, True, 1, len(offers) - 1, key=suffices)
    # A dearer set may lack a group that matters more than was estimated, and so fail by itself.
    if found > 2 and suffices(offers[found - 2]):
        return cheapest(offers[: found - 1], suffices)
    return offers[found]
