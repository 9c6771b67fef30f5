"""Cutting a network at the rare operators that only the host can compute."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

from cugemm.graph import layers
from cugemm.graph.layers import Layer, Network, Order, Shape
from cugemm.plan import Plan, Port
from cugemm.runtime.lowering.network import lower_network

Stage = Plan | layers.Fallback
"""Stages pass values by name: a plan's ports, and a fallback's inputs and output."""


def _depths(network: Network) -> dict[str, int]:
    """How many fallbacks in a row come before each tensor."""
    depths: dict[str, int] = {}
    for layer in network.layers:
        before = max((depths[name] for name in layer.inputs), default=0)
        depths[layer.output] = before + isinstance(layer, layers.Fallback)
    return depths


def split(network: Network, shapes: Mapping[str, Shape], inputs: Sequence[Port]) -> Iterator[Stage]:
    """Plans and fallbacks in turn. A rounded map crosses as its real values, without loss."""
    depths, makers = _depths(network), network.producers
    last = max(depths.values())
    taken = {*shapes, *network.outputs, *(port.name for port in inputs)}
    mark = "'" * (1 + max(name.count("'") for name in taken))

    def crossing(name: str) -> str:
        """A name that no port of the file has."""
        return name + mark

    def stand_in(name: str) -> Layer:
        if isinstance(makers[name], layers.Constant):
            return makers[name]
        order = Order.CHANNELS_FIRST if makers[name].makes_map else Order.TENSOR
        return layers.Input(crossing(name), (), name, order)

    owners = {
        x.output: None if isinstance(x, layers.Fallback) else depths[x.output]
        for x in network.layers
    }
    head_inputs = network.head.inputs if network.head else ()
    crossers = {name for name in head_inputs if owners[name] != last}
    for layer in network.layers:
        owner = owners[layer.output]
        for name in layer.inputs:  # a later plan has its own copy of a constant
            is_variable = not isinstance(makers[name], layers.Constant)
            if owner is None or (owners[name] != owner and is_variable):
                crossers.add(name)

    for depth in range(last + 1):
        for layer in network.layers:
            if isinstance(layer, layers.Fallback) and depths[layer.output] == depth:
                names = tuple(map(crossing, layer.inputs))
                yield replace(layer, inputs=names, output=crossing(layer.output))
        own = [layer for layer in network.layers if owners[layer.output] == depth]
        outputs = {crossing(x.output): x.output for x in own if x.output in crossers}
        outputs |= {port: name for port, name in network.outputs.items() if depths[name] == depth}
        head = network.head if depth == last else None
        part = Network(tuple(own), outputs, head, network.grids)
        if not part.results:
            continue
        read = dict.fromkeys([*part.read_counts(), *part.results])
        entering = [stand_in(name) for name in read if owners[name] != depth]
        ports = [Port(x.name, shapes[x.output]) for x in entering if isinstance(x, layers.Input)]
        part = replace(part, layers=(*entering, *own))
        yield lower_network(part, shapes, ports if depth else inputs)
