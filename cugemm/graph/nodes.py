"""An ONNX graph as plain Python data, in the file's own operators."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Protocol, TypeVar

import numpy as np

from cugemm.errors import ModelError

SHAPE_READERS = ("Shape", "Size")  # the operators that read no value of their input


@dataclass(frozen=True)
class Declared:
    """What a file says of one of its inputs."""

    shape: tuple[int | None, ...]  # None is a dynamic axis
    dtype: np.dtype  # float32 stands for all floats


@dataclass(frozen=True, eq=False)
class Node:
    op: str
    name: str
    inputs: tuple[str, ...]  # "" stands for an omitted optional input
    outputs: tuple[str, ...]
    attributes: Mapping[str, Any] = field(default_factory=dict)


@dataclass(frozen=True, eq=False)
class Branch:
    """A graph inside a node. What it reads from outside is added to that node's inputs."""

    nodes: list[Node]
    constants: dict[str, np.ndarray]
    outputs: tuple[str, ...]

    @property
    def captured(self) -> list[str]:
        own = {"", *self.constants, *(name for node in self.nodes for name in node.outputs)}
        read = (*(name for node in self.nodes for name in node.inputs), *self.outputs)
        return [name for name in dict.fromkeys(read) if name not in own]


def with_branches(nodes: Iterable[Node]) -> Iterator[Node]:
    """The nodes, and those inside them."""
    for node in nodes:
        yield node
        for value in node.attributes.values():
            if isinstance(value, Branch):
                yield from with_branches(value.nodes)


@dataclass(frozen=True, eq=False)
class Graph:
    nodes: list[Node]  # each after those that it reads
    constants: dict[str, np.ndarray]
    inputs: dict[str, Declared]
    outputs: tuple[str, ...]
    opset: int
    metadata: dict[str, str]
    files: tuple[Path, ...]  # the ONNX file, then its external data


class UnsupportedError(Exception):
    """Why a node has no layers of ours, as words that follow its operator: "with indices"."""


class RefusedError(UnsupportedError):
    """`onnx.reference` cannot stand in for the node either."""


class MixesSamplesError(RefusedError):
    def __init__(self) -> None:
        super().__init__("that mixes the samples of a batch")


class _Reader(Protocol):
    @property
    def inputs(self) -> tuple[str, ...]: ...


Reader = TypeVar("Reader", bound=_Reader)


def in_order(producers: Mapping[str, Reader], results: Iterable[str]) -> list[Reader]:
    """What `results` depend on, depth first, so the order in the file has no effect."""
    done: dict[Reader, None] = {}
    open_items: set[Reader] = set()
    stack = [(name, False) for name in results][::-1]
    while stack:
        name, inputs_done = stack.pop()
        item = producers.get(name)
        if item is None or item in done:
            continue
        if inputs_done:
            done[item] = None
        elif item in open_items:
            raise ModelError(f"the tensor {name!r} depends on itself. Export the model again.")
        else:
            open_items.add(item)
            stack.append((name, True))
            stack.extend((source, False) for source in reversed(item.inputs))
    return list(done)


def producers_of(nodes: Iterable[Node]) -> dict[str, Node]:
    return {name: node for node in nodes for name in node.outputs if name}
