"""The inputs of `run` that are not pictures: noise, and --input-bin."""

import math
from itertools import accumulate
from pathlib import Path

import numpy as np

from cugemm.cli.terminal import notice
from cugemm.errors import InputError
from cugemm.graph.model import Model

Tensors = list[np.ndarray]
"""One for each input or output, with a batch of one."""


def noise(model: Model) -> Tensors:
    generator = np.random.default_rng(0)
    return [generator.random((1, *port.shape), np.float32) for port in model.inputs]


def read_tensors(path: Path, model: Model) -> Tensors:
    """Little-endian float32, one input after another."""
    shapes = [[1, *port.shape] for port in model.inputs]
    *starts, count = accumulate(map(math.prod, shapes))
    with path.open("rb") as file:
        data = file.read(4 * count + 1)
    if len(data) != 4 * count:
        size = f"more than {4 * count:,}" if len(data) > 4 * count else f"{len(data):,}"
        raise InputError(
            f"{path}: {size} bytes, but the input {' and '.join(map(str, shapes))} in float32 is "
            f"{4 * count:,}. Write it with tensor.astype('float32').tofile(), and give its size "
            "with --imgsz."
        )
    values = np.frombuffer(data, "<f4")
    if not np.isfinite(values).all():
        raise InputError(f"{path}: holds NaN or infinity. Write finite little-endian float32.")
    tensors = [x.reshape(shape) for x, shape in zip(np.split(values, starts), shapes, strict=True)]
    if model.predicts_on_pictures:
        _note_wrong_range(tensors[0], model.pixel_values)
    return tensors


def _note_wrong_range(tensor: np.ndarray, pixel_values: np.ndarray) -> None:
    """Pixels that were never scaled would otherwise just give wrong results."""
    low, high = pixel_values.min(), pixel_values.max()
    overshoot = (high - low) / 4  # as much as cubic resizing can add
    if tensor.min() < low - overshoot or tensor.max() > high + overshoot:
        notice(
            f"The tensor runs from {tensor.min():.4g} to {tensor.max():.4g}, but this model takes "
            f"{low:.4g} to {high:.4g}, so its results may be wrong. Scale the tensor."
        )
