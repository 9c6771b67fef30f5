"""Labelled data for any task: a YOLO dataset, class folders, or arrays with labels."""

import os
import re
import unicodedata
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from cugemm.errors import ClassesError, InputError
from cugemm.graph.model import Model
from cugemm.tasks.datasets import VALIDATION, Labels, first_split, load_dataset, spellings
from cugemm.tasks.finding import find_pictures, is_hidden
from cugemm.tasks.overrides import read_names
from cugemm.tasks.recordings import Recording, Windows
from cugemm.tasks.samples import (
    SPLIT_SUFFIXES,
    Samples,
    array_samples,
    is_dataset_yaml,
    joined,
    many_files_samples,
    picture_samples,
    sensor_files,
    window_samples,
)
from cugemm.tasks.stacks import LABEL_KEYS, recording_in, table_recording
from cugemm.tasks.stored import open_stacks, stored_values
from cugemm.tasks.tables import TABLE_SUFFIXES

CLASS_LIST = "classes.txt"
_HELD_OUT = (*VALIDATION, "test")
_SAME_CLASSES = "Use the data that the model was trained for, or correct the names."


@dataclass(frozen=True, eq=False)
class Labelled:
    samples: Samples
    labels: np.ndarray | Sequence[Labels]  # int64 class ids, or each picture's objects
    names: tuple[str, ...]  # the model's, or the data's if the model has none
    splits: tuple[str, ...]  # those that were read; none if the data is not split


@contextmanager
def open_labelled(
    data: str | os.PathLike[str], model: Model, split: str | Sequence[str] | None = None
) -> Iterator[Labelled]:
    """One split or several. The default is val, else test, else all that `data` holds.

    Class ids are the model's; data whose classes mean something else is refused.
    """
    path, splits = Path(data), (split,) if isinstance(split, str) else tuple(split or ())
    if not model.has_classes:
        raise InputError(
            "This model gives raw tensors, which have no score. "
            "Give a YOLOv5, v8 or 11 detector, or a classifier of pictures or sensor windows."
        )
    if model.task == "detect":
        yield _objects(path, model, splits or (first_split(path, ("val", "test")),))
        return
    if is_dataset_yaml(path) or not path.exists():
        cause = "this model is a classifier" if path.exists() else "no such file or folder"
        raise InputError(
            f"{path}: {cause}. Give a folder with a subfolder for each class, "
            "a .npz file with `x` and `y`, or a CSV file with a `label` column."
        )
    places = _split_places(path, splits)
    with ExitStack() as files:
        parts = [
            _class_folders(place, model) if place.is_dir() else _arrays(place, model, files)
            for place in places
        ]
        labels = np.concatenate([labels for _, labels, _ in parts])
        names = model.names if model.has_names else parts[0][2]
        chosen = tuple(place.stem for place in places if place != path)
        yield Labelled(joined([samples for samples, _, _ in parts]), labels, names, chosen)


def _plain(name: str) -> str:
    return re.sub(r"[\s_]+", " ", unicodedata.normalize("NFC", name)).strip().casefold()


def _check_names(model: Model, names: Sequence[str]) -> None:
    if len(model.names) != len(names):
        raise ClassesError(
            f"The model has {len(model.names)} classes and the dataset {len(names)}. "
            + _SAME_CLASSES
        )
    for class_id, (ours, theirs) in enumerate(zip(model.names, names, strict=True)):
        if model.has_names and _plain(ours) != _plain(theirs):
            raise ClassesError(
                f"Class {class_id} is {ours!r} in the model but {theirs!r} in the dataset. "
                + _SAME_CLASSES
            )


def _objects(path: Path, model: Model, splits: tuple[str, ...]) -> Labelled:
    dataset = load_dataset(path, splits)
    labels = [dataset.labels(picture) for picture in dataset.pictures]
    _check_names(model, dataset.names)
    return Labelled(picture_samples(dataset.pictures, model, path), labels, dataset.names, splits)


def _split_places(path: Path, splits: tuple[str, ...]) -> list[Path]:
    """The folder or file of each split."""

    def find(names: Sequence[str]) -> Path | None:
        places = (path / f"{name}{suffix}" for name in names for suffix in ("", *SPLIT_SUFFIXES))
        return next((at for at in places if at.is_dir() or (at.suffix and at.is_file())), None)

    if not splits:
        if (place := find(_HELD_OUT)) is None and find(["train"]):
            raise InputError(f"{path}: no `val` or `test` split. Name the split to use.")
        return [place or path]
    places = []
    for split in splits:
        place = find(spellings(split)) or (
            path if path.absolute().stem in spellings(split) else None
        )
        if place is None:
            present = ", ".join(name for name in ("train", *_HELD_OUT) if find([name]))
            way_out = f"Choose from: {present}." if present else "Leave the split out."
            raise InputError(f"{path}: no `{split}` split. {way_out}")
        places.append(place)
    return list(dict.fromkeys(places))


_Part = tuple[Samples, np.ndarray, tuple[str, ...]]


def _class_folders(folder: Path, model: Model) -> _Part:
    recordings = sensor_files(folder, model)
    found = recordings or find_pictures(folder)
    if loose := [path for path in found if path.parent == folder]:
        raise InputError(
            f"{loose[0]} is in no class's folder. Put each {'file' if recordings else 'picture'} "
            "in a subfolder named after its class."
        )
    owners = [path.relative_to(folder).parts[0] for path in found]
    # An empty folder still takes its place in the order.
    folders = sorted(at.name for at in folder.iterdir() if at.is_dir() and not is_hidden(at.name))
    names, ids = _class_order(folder, folders, sorted(set(owners)), model)
    labels = np.array([ids[owner] for owner in owners], np.int64)
    if not recordings:
        return picture_samples(found, model, folder), labels, names
    parts = many_files_samples(recordings, model)
    return joined(parts), labels.repeat([part.count for part in parts]), names


def _ids_by_name(folders: Sequence[str], names: Sequence[str]) -> dict[str, int]:
    """Folders match a whole name, or its first word, as WordNet ids do; never two names."""
    found: dict[str, int] = {}
    for key in (_plain, lambda name: _plain(name).partition(" ")[0]):
        ids: dict[str, list[int]] = {}
        for class_id, name in enumerate(names):
            ids.setdefault(key(name), []).append(class_id)
        for folder in folders:
            if len(matches := ids.get(_plain(folder), [])) == 1:
                found.setdefault(folder, matches[0])
    return found


def _class_order(
    folder: Path, folders: Sequence[str], used: Sequence[str], model: Model
) -> tuple[tuple[str, ...], dict[str, int]]:
    """The classes' names, and the class id of each folder."""
    names, where = model.names, "the model's classes"
    if model.has_names and len(ids := _ids_by_name(used, names)) == len(used):
        return names, ids
    lists = (folder / CLASS_LIST, folder.resolve().parent / CLASS_LIST)
    if listed := next((path for path in lists if path.is_file()), None):
        names, where = read_names(listed), str(listed)
        if len(names) != len(model.names):
            raise ClassesError(
                f"{listed} lists {len(names)} classes, and the model has {len(model.names)}. "
                + _SAME_CLASSES
            )
    ids = _ids_by_name(used, names)
    if len(ids) == len(used):
        return names, ids
    if all(name.isdecimal() and int(name) < len(names) for name in used):
        return names, {name: int(name) for name in used}
    if listed or model.has_names:
        unknown = next(name for name in used if name not in ids)
        raise ClassesError(f"{folder / unknown}: no such class in {where}. {_SAME_CLASSES}")
    if len(folders) != len(names):
        raise ClassesError(
            f"{folder} has {len(folders)} class folders, and the model has {len(names)} unnamed "
            f"classes. Give their order with --names, or in a {CLASS_LIST} beside the folders."
        )
    return tuple(folders), {name: class_id for class_id, name in enumerate(folders)}


def _no_labels(path: Path) -> InputError:
    return InputError(
        f"{path}: no labels. Save the inputs as `x` and their class ids as `y` in a .npz file, add "
        "a `label` column to a CSV file, or give a folder with a subfolder for each class."
    )


def _cut(path: Path, recording: Recording, model: Model, names: tuple[str, ...]) -> _Part:
    if recording.labels is None:
        raise _no_labels(path)
    windows = Windows(recording, model, path, by_label=True)
    assert windows.labels is not None
    class_ids = _class_ids(path, windows.labels.tolist(), names)
    return window_samples(windows, model, path, [path]), class_ids, names


def _arrays(path: Path, model: Model, files: ExitStack) -> _Part:
    names = model.names
    if path.suffix.lower() in TABLE_SUFFIXES:
        return _cut(path, table_recording(path, model), model, names)
    stacks = open_stacks(path, files) if path.suffix.lower() == ".npz" else {}
    if (key := next((key for key in LABEL_KEYS if key in stacks), None)) is None:
        raise _no_labels(path)
    if "names" in stacks:
        names = tuple(map(str, stored_values(stacks, "names", path).ravel().tolist()))
        _check_names(model, names)
    if recording := recording_in(stacks, model, path):
        if recording.labels is None:
            steps = len(recording.values)
            raise InputError(f"{path}: `{key}` must hold a class for each of the {steps} steps.")
        return _cut(path, recording, model, names)
    inputs = {name: stack for name, stack in stacks.items() if name not in (key, "names")}
    samples, labels = array_samples(inputs, model, path, [path]), stored_values(stacks, key, path)
    if labels.shape == (samples.count, len(names)) and labels.dtype.kind in "fiub":
        is_one_hot = ((labels == 1).sum(axis=1) == 1).all() and np.isin(labels, (0, 1)).all()
        labels = labels.argmax(axis=1) if is_one_hot else labels
    if labels.shape not in ((samples.count,), (samples.count, 1)):
        raise InputError(
            f"{path}: `{key}` is {list(labels.shape)}, for {samples.count} {samples.noun}. "
            "Save one class id for each."
        )
    return samples, _class_ids(path, labels.ravel().tolist(), names), names


def _class_ids(path: Path, labels: Sequence[object], names: Sequence[str]) -> np.ndarray:
    """Each label is a class's name or its id. A table's ids are text, such as `2` or `2.0`."""
    ids: dict[object, int] = {at: at for at in range(len(names))}
    ids |= {f"{at}{end}": at for at in range(len(names)) for end in ("", ".0", ",0")}
    ids |= {_plain(name): at for at, name in enumerate(names)}
    keys = {label: _plain(label) if isinstance(label, str) else label for label in labels}
    if unknown := [label for label, key in keys.items() if key not in ids]:
        raise ClassesError(
            f"{path}: a label holds {unknown[0]!r}, which is not one of the model's classes. "
            f"Number them from 0 to {len(names) - 1}, or give the model's names with --names."
        )
    return np.array([ids[keys[label]] for label in labels], np.int64)
