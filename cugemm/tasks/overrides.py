"""Preprocessing and class names that the user gives in place of the file's."""

import os
from collections.abc import Iterable, Mapping, Sequence, Set
from dataclasses import replace
from numbers import Integral
from pathlib import Path

import numpy as np

from cugemm.errors import InputError
from cugemm.graph.metadata import Metadata, Preprocessing
from cugemm.graph.model import Model
from cugemm.graph.task import class_count, gives_embedding, picture_layout
from cugemm.tasks.datasets import names_in, read_yaml
from cugemm.tasks.inputs import without_ones
from cugemm.tasks.recordings import window_layout
from cugemm.tasks.text import text_lines

Numbers = float | Sequence[float]
Names = Sequence[str] | str | os.PathLike[str]
"""A list, names with commas between them, or a file: one name on each line, or a dataset YAML."""
Columns = Sequence[str | int] | str
"""A CSV file's channels by title or by number from 1: a list, or with commas between them."""

_NAME_FILES = (".txt", ".names", ".yaml", ".yml")


def override(
    model: Model,
    mean: Numbers | None = None,
    std: Numbers | None = None,
    names: Names | None = None,
    bgr: bool | None = None,
    hop: int | None = None,
    columns: Columns | None = None,
) -> Model:
    """The model with what is given, and its own values for the rest.

    `mean` and `std` are one number or one for each channel, in the input's order. For a picture
    they are shares of white, as in torchvision, or bytes if any of them is above 1.
    """
    described = model.metadata
    if names is not None:
        task = "classify" if gives_embedding(model) else model.task  # The user knows better.
        if task == "raw":
            raise InputError(
                "This model gives raw tensors, with no classes to name. Leave names out."
            )
        described = replace(described, task=task, names=_fitting_names(model, read_names(names)))
    if any(value is not None for value in (mean, std, bgr)):
        given = {
            key: _numbers(key, value)
            for key, value in (("mean", mean), ("std", std))
            if value is not None
        }
        described = replace(described, preprocessing=_preprocessing(model, given, bgr))
    if hop is not None or columns is not None:
        described = _with_cutting(model, described, hop, columns)
    return model if described is model.metadata else replace(model, metadata=described)


def _with_cutting(
    model: Model, described: Metadata, hop: int | None, columns: Columns | None
) -> Metadata:
    if (layout := window_layout(model)) is None:
        raise InputError("This model takes no sensor windows. Leave hop and columns out.")
    if hop is not None:
        if not (isinstance(hop, Integral) and 0 < hop < 2**31):
            raise InputError(f"hop must be a number of time steps, 1 or more, not {hop!r}.")
        described = replace(described, hop=int(hop))
    if columns is not None:
        listed = columns.split(",") if isinstance(columns, str) else np.ravel(columns).tolist()
        if len(listed) != layout.channels:
            raise InputError(
                f"The model has {layout.channels} channels, but {len(listed)} columns were given. "
                "List them in order with commas."
            )
        described = replace(described, columns=tuple(str(each).strip() for each in listed))
    return described


def read_names(names: Names) -> tuple[str, ...]:
    if not isinstance(names, str | os.PathLike):
        if not (isinstance(names, Iterable) and not isinstance(names, Mapping | Set)):
            raise InputError("names must list the classes in order, or be the path of a file.")
        return tuple(map(str, names))
    path = Path(names)
    is_file = os.path.isfile(names)  # noqa: PTH113 (Path's raises on a long list of names)
    if isinstance(names, str) and not (is_file or path.suffix.lower() in _NAME_FILES):
        return tuple(name.strip() for name in names.split(","))
    if path.suffix.lower() in (".yaml", ".yml"):
        return names_in(path, read_yaml(path))
    return tuple(line for _, line in text_lines(path, comments=False))


def _fitting_names(model: Model, names: tuple[str, ...]) -> tuple[str, ...]:
    if len(names) != class_count(model) or not all(names):
        raise InputError(
            f"The model has {class_count(model)} classes, but {sum(map(bool, names))} names were "
            "given. List them in order with commas, or one on each line of a file."
        )
    return names


def _numbers(key: str, given: Numbers) -> tuple[float, ...]:
    try:
        values = tuple(np.asarray(given, np.float64).ravel().tolist())
    except (TypeError, ValueError):
        values = ()
    # Beyond these, an input could overflow float32.
    lowest = 1e-12 if key == "std" else -1e12
    if not (values and all(lowest <= value <= 1e12 for value in values)):
        kind = "positive" if key == "std" else "finite"
        raise InputError(f"{key} must be a {kind} number, or one for each channel, not {given!r}.")
    return values


def _preprocessing(
    model: Model, given: dict[str, tuple[float, ...]], bgr: bool | None
) -> Preprocessing | None:
    how, layout = model.metadata.preprocessing, picture_layout(model.inputs)
    if bgr and not (layout and layout.channels == 3):
        raise InputError("This model takes no colour picture, so BGR does not apply. Leave it out.")
    if not (layout or given):
        return how
    if layout and how:
        count = layout.channels
        unit = 1 if any(abs(value) > 1 for values in given.values() for value in values) else 255
        if bgr is not None and layout.channels == 3 and bgr != (how.channels == "BGR"):
            # Each colour keeps its own mean and deviation.
            channels = "BGR" if bgr else "RGB"
            how = replace(how, channels=channels, mean=how.mean[::-1], std=how.std[::-1])
    elif model.task == "series":
        how = how or Preprocessing((0.0,), (1.0,), "none", "sensors")
        sides = without_ones(model.inputs[0].shape) or (1,)
        longest = max(map(len, (how.mean, *given.values())))
        count, unit = longest if longest in (1, *sides) else min(sides), 1
    else:
        raise InputError(
            "This model takes raw tensors, so mean and std do not apply. Scale its inputs yourself."
        )
    values = {"mean": how.mean, "std": how.std}
    for key, numbers in given.items():
        if len(numbers) not in (1, count):
            raise InputError(
                f"{key} has {len(numbers)} numbers, but the input has {count} "
                f"channel{'s' * (count > 1)}. Give one number, or one for each channel."
            )
        values[key] = tuple(number * unit for number in numbers)
    mean, std = (numbers * (count // len(numbers)) for numbers in values.values())
    return replace(how, mean=mean, std=std, is_assumed=how.is_assumed and len(given) < 2)
