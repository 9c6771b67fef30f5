"""Scale groups: tensors that must share a grid so that moving values between them is free."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from cugemm.graph import layers
from cugemm.graph.layers import Layer, Network
from cugemm.quantize.statistics import Ranges, Span


@dataclass(frozen=True, eq=False)
class Group:
    tensors: tuple[str, ...]
    writers: tuple[Layer, ...]  # that compute and round its values
    readers: tuple[Layer, ...]  # that compute with them

    def span(self, ranges: Mapping[str, Ranges]) -> Span:
        lows, highs = zip(*(ranges[layer.output].span for layer in self.writers), strict=True)
        return Span(min(lows), max(highs))


def unrounded_tensors(network: Network) -> set[str]:
    """The tensors that a quantized network leaves in float32, so that nothing clips them.

    Those are the float tensors, the maps after the last convolutions, and the computed maps that
    only become float tensors.
    """
    feeds_sums: set[str] = set()
    read_as_maps: set[str] = set()
    for layer in reversed(network.layers):
        if isinstance(layer, layers.Conv | layers.Attention) or layer.output in feeds_sums:
            feeds_sums.update(layer.inputs)
            if layer.makes_map:
                read_as_maps.update(layer.inputs)
    found: set[str] = set()
    for layer in network.layers:
        if not layer.makes_map:
            is_float = True
        elif isinstance(layer, layers.Move) and not isinstance(layer, layers.Concat):
            is_float = layer.inputs[0] in found
        elif isinstance(layer, layers.Concat):
            is_float = layer.output not in read_as_maps and not found.isdisjoint(layer.inputs)
        else:
            is_float = layer.output not in read_as_maps
        if is_float:
            found.add(layer.output)
    return found


def _linked(network: Network) -> Iterable[list[str]]:
    group_of: dict[str, list[str]] = {}
    unrounded = unrounded_tensors(network)
    for layer in (each for each in network.layers if each.output not in unrounded):
        group = group_of[layer.output] = [layer.output]
        if isinstance(layer, layers.Move):
            for name in layer.inputs:
                if (other := group_of[name]) is not group:
                    group += other
                    group_of.update(dict.fromkeys(other, group))
    return {id(group): group for group in group_of.values()}.values()


def scale_groups(network: Network) -> list[Group]:
    """The tensors to round, grouped by the concats, splits and other moves that link them."""
    computing = [layer for layer in network.layers if not isinstance(layer, layers.Move)]
    return [
        Group(
            tuple(names),
            tuple(layer for layer in computing if layer.output in names),
            tuple(layer for layer in computing if not set(names).isdisjoint(layer.inputs)),
        )
        for names in _linked(network)
    ]
