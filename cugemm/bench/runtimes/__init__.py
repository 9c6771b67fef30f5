"""One module for each runtime. Only worker processes import them.

Each has `load(setup) -> Runner`. A peer's may have converters, which write the file that it
loads: `converter(source, target, calibration)`. They import their tools only when called, so that
a timed process is charged for nothing but its runtime.
"""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

Tensors = Sequence[np.ndarray]
"""A file's inputs or its outputs, in its order."""
Call = Callable[[], Sequence[Tensors]]
"""Runs a batch, and gives each part's outputs. They need last only until the next call."""


class Setup(NamedTuple):
    path: Path
    device: str  # cpu or cuda
    threads: int
    parts: int = 1  # that a batch comes in: one, or its samples
    kernel: str = ""  # cugemm's


class Runner(NamedTuple):
    version: str
    bind: Callable[[Sequence[Tensors]], Call]  # takes each part's inputs, and is not timed


def in_turn(
    bind: Callable[[Tensors], Callable[[], Tensors]],
) -> Callable[[Sequence[Tensors]], Call]:
    """A Runner's `bind` that runs one part after another."""

    def bind_parts(parts: Sequence[Tensors]) -> Call:
        calls = [bind(inputs) for inputs in parts]
        return lambda: [call() for call in calls]

    return bind_parts


def read_tensors(path: Path) -> dict[str, np.ndarray]:
    """What `write_tensors` wrote."""
    with np.load(path) as stored:
        names, *tensors = stored.values()
    return dict(zip(names.tolist(), tensors, strict=True))


def write_tensors(path: Path, tensors: dict[str, np.ndarray]) -> Path:
    """The names are stored as an array, since not every one can be a key in a .npz file."""
    np.savez(path, list(tensors), *tensors.values())
    return path
