"""Scale groups: tensors that must share a grid so that moving values between them is free."""

from cugemm.graph import layers
from cugemm.graph.layers import Network
from cugemm.graph.model import unrounded_tensors


def scale_groups(network: Network) -> list[list[str]]:
    """The 8-bit tensors, grouped by the concats, splits, pools and upsamples that link them."""
    group_of: dict[str, list[str]] = {}
    for layer in network.layers:
        group = group_of[layer.output] = [layer.output]
        if not isinstance(layer, layers.Arithmetic):
            for name in layer.inputs:
                if (other := group_of[name]) is not group:
                    group += other
                    group_of.update(dict.fromkeys(other, group))
    unrounded = unrounded_tensors(network)
    return [group for name, group in group_of.items() if name == group[0] and name not in unrounded]
