"""Checking what callers give to a session."""

import os
from collections.abc import Iterable, Iterator, Mapping
from numbers import Integral, Real
from typing import Any

import numpy as np

from cugemm.errors import InputError
from cugemm.graph.model import Model
from cugemm.runtime.backends import is_cuda
from cugemm.tasks.inputs import accepted_kinds, without_ones
from cugemm.tasks.pictures import PictureSource, check_gpu_picture, is_on_gpu, load_picture
from cugemm.tasks.predictors import Thresholds

Inputs = Any
"""An array, or for several inputs a list in the file's order or a dict by name."""

_REAL = (float, Real)  # The abstract class is slow to check, so it comes second.


def is_count(value: object) -> bool:
    return isinstance(value, Integral) and int(value) > 0


def is_collection(images: object) -> bool:
    is_file = isinstance(images, str | bytes | bytearray) or hasattr(images, "read")
    return isinstance(images, Iterable) and not is_file


def check_thresholds(
    conf: float, iou: float, limit: int | None = None, every_class: bool = False
) -> Thresholds:
    for name, value in (("conf", conf), ("iou", iou)):
        if not (isinstance(value, _REAL) and 0 <= float(value) <= 1):
            raise InputError(f"{name} must be from 0 to 1, not {value!r}.")
    if limit is not None and not is_count(limit):
        raise InputError(f"limit must be 1 or more, or None for the default, not {limit!r}.")
    return Thresholds(conf, iou, limit, every_class)


def as_picture(image: PictureSource, kernel: str) -> Any:
    """uint8 [height, width, 3], left on the GPU if it is there."""
    if not is_on_gpu(image):
        return load_picture(image)
    _check_runs_on_gpu("The picture", kernel)
    check_gpu_picture(image)
    return image


def as_windows(given: Any, shape: tuple[int, ...]) -> Any:
    """A path, or one array."""
    if isinstance(given, str | os.PathLike):
        return given
    try:
        is_lazy = isinstance(given, Iterator)
        return np.asarray([np.array(each) for each in given] if is_lazy else given)
    except (TypeError, ValueError, RuntimeError):
        raise InputError(f"Give sensor windows as arrays of numbers, each {list(shape)}.") from None


def is_one_window(windows: Any, shape: tuple[int, ...]) -> bool:
    return (
        isinstance(windows, np.ndarray)
        and without_ones(windows.shape) == without_ones(shape)
        and (windows.shape == shape or len(windows) > 1)
    )


def as_tensors(inputs: Inputs, model: Model, kernel: str) -> list[Any]:
    """A batch for each of the model's inputs: C-contiguous float32, or left on the GPU."""
    names = [port.name for port in model.inputs]
    if isinstance(inputs, Mapping):
        if set(inputs) != set(names):
            raise InputError(f"The model's inputs are {names}, not {list(inputs)}.")
        inputs = [inputs[name] for name in names]
    elif not isinstance(inputs, list | tuple):
        inputs = [inputs]
    if len(inputs) != len(names):
        raise InputError(
            f"Got {len(inputs)} tensors for the inputs {names}. "
            "Give one for each input, with a batch stacked along its first axis."
        )
    tensors = []
    for given, port in zip(inputs, model.inputs, strict=True):
        tensors.append(_as_tensor(given, port.name, model, kernel))
        if len(shape := list(tensors[-1].shape)) != len(port.shape) + 1 or 0 in shape:
            raise InputError(
                f"The input {port.name!r} has shape {shape}. "
                f"Give one like {[1, *port.shape]}, with the batch first."
            )
    if len(batches := {tensor.shape[0] for tensor in tensors}) > 1:
        raise InputError(f"The inputs' batch sizes differ: {sorted(batches)}. Make them equal.")
    return tensors


def _as_tensor(given: Any, name: str, model: Model, kernel: str) -> Any:
    if is_on_gpu(given):
        _check_runs_on_gpu(f"The input {name!r}", kernel)
        return given
    try:
        tensor = np.asarray(given)
    except (TypeError, ValueError, RuntimeError) as error:
        raise InputError(f"The input {name!r} is not an array: {error}") from None
    if tensor.dtype.kind not in accepted_kinds(model, name):
        raise InputError(
            f"The input {name!r} must be a float array, not {tensor.dtype}. "
            "Scale and convert it, or give pictures to Session.predict."
        )
    return np.ascontiguousarray(tensor, np.float32)


def _check_runs_on_gpu(what: str, kernel: str) -> None:
    if not is_cuda(kernel):
        raise InputError(
            f"{what} is on the GPU, but this session runs {kernel}. "
            "Copy it to the host, or load the model with a CUDA kernel."
        )
