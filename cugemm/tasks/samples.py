"""A source of any kind as a model's inputs, read a few samples at a time."""

import os
from bisect import bisect_right
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, replace
from itertools import accumulate
from pathlib import Path
from tempfile import TemporaryDirectory
from threading import Lock

import numpy as np

from cugemm.errors import InputError
from cugemm.graph.model import Model
from cugemm.tasks.datasets import first_split, load_dataset
from cugemm.tasks.finding import SUFFIXES, files_under, find_pictures
from cugemm.tasks.inputs import (
    accepted_kinds,
    canvas_input,
    layout_of,
    picture_canvas,
    picture_input,
    window_input,
)
from cugemm.tasks.pictures import load_picture
from cugemm.tasks.recordings import Windows, window_layout
from cugemm.tasks.stacks import Stack, recording_in, stack_for, stacks_offered, table_recording
from cugemm.tasks.stored import open_stacks, reading, whole
from cugemm.tasks.tables import TABLE_SUFFIXES
from cugemm.tasks.video import VIDEO_SUFFIXES, spread_frames

Source = str | os.PathLike[str] | np.ndarray
Sample = dict[str, np.ndarray]
"""One float32 array for each input, in the file's layout with no batch axis."""

_NUMPY_SUFFIXES = (".npy", ".npz")
ARRAY_SUFFIXES = (*_NUMPY_SUFFIXES, *TABLE_SUFFIXES)
SPLIT_SUFFIXES = (".npz", *TABLE_SUFFIXES)
_SOURCES = "Give a folder of pictures, a dataset YAML, a video, or a .npy, .npz or CSV file."
_MOST_FRAMES = 192  # of a video: enough to calibrate on, and to check the result


class UnreadablePictureError(InputError):
    """One picture is bad; the others can still be read."""


@dataclass(frozen=True)
class Samples:
    noun: str  # pictures, windows or samples
    count: int
    read: Callable[[int], Sample]  # may be called from several threads
    files: Sequence[Path] = ()  # everything that is read
    pictures: Sequence[Path] = ()  # each sample's file, if they are pictures
    starts: Sequence[int] = ()  # each window's first time step, if they are cut from a recording
    groups: Sequence[object] = ()  # each such window's subject or file, if there are several
    # Where that is quicker: one or more samples from the start of a slice, stacked.
    read_stack: Callable[[slice], Sample] | None = None

    def batches(self, most: int) -> Iterator[Sample]:
        """All the samples in order, in stacks of at most that many."""
        done = 0
        while done < self.count:
            batch = self._stack(slice(done, done + most))
            done += len(next(iter(batch.values())))
            yield batch

    def _stack(self, wanted: slice) -> Sample:
        if self.read_stack:
            return self.read_stack(wanted)
        return {name: values[None] for name, values in self.read(wanted.start).items()}


def joined(parts: Sequence[Samples]) -> Samples:
    if len(parts) == 1:
        return parts[0]
    if len({part.noun for part in parts}) > 1:
        raise InputError("Some splits are pictures and some are arrays. Score them one at a time.")
    firsts = [0, *accumulate(part.count for part in parts)]

    def read(index: int) -> Sample:
        part = bisect_right(firsts, index) - 1
        return parts[part].read(index - firsts[part])

    def read_stack(wanted: slice) -> Sample:
        part = bisect_right(firsts, wanted.start) - 1
        return parts[part]._stack(slice(wanted.start - firsts[part], wanted.stop - firsts[part]))

    files = [file for part in parts for file in part.files]
    pictures = [picture for part in parts for picture in part.pictures]
    groups = [each for at, part in enumerate(parts) for each in part.groups or [at] * part.count]
    return Samples(parts[0].noun, firsts[-1], read, files, pictures, (), groups, read_stack)


def evenly_spread(count: int, limit: int) -> list[int]:
    """At most `limit` indices, from the middle of equal stretches of `count`."""
    chosen = min(count, limit)
    return [(2 * index + 1) * count // (2 * chosen) for index in range(chosen)]


def window_samples(windows: Windows, model: Model, name: object, files: Sequence[Path]) -> Samples:
    samples = array_samples({"x": windows}, model, name, files)
    groups = () if windows.groups is None else windows.groups.tolist()
    return replace(samples, noun="windows", starts=windows.starts.tolist(), groups=groups)


def _stacked_or_cut(
    stacks: Mapping[str, Stack], model: Model, name: object, files: Sequence[Path] = ()
) -> Samples:
    if (recording := recording_in(stacks, model, name)) is None:
        return array_samples(stacks, model, name, files)
    return window_samples(Windows(recording, model, name), model, name, files)


def file_samples(path: Path, model: Model, files: ExitStack) -> Samples:
    """Of a .npy, .npz or CSV file."""
    if path.suffix.lower() in TABLE_SUFFIXES:
        return window_samples(
            Windows(table_recording(path, model), model, path), model, path, [path]
        )
    return _stacked_or_cut(open_stacks(path, files), model, path, [path])


def sensor_files(folder: Path, model: Model) -> list[Path]:
    """A folder's recordings and stacks of windows; none for a model that takes no windows."""
    with reading(folder):
        return (
            files_under(folder, ARRAY_SUFFIXES) if folder.is_dir() and window_layout(model) else []
        )


def many_files_samples(paths: Sequence[Path], model: Model) -> list[Samples]:
    """Each file is read and closed at once, since a process may hold only so many open."""
    parts = []
    for path in paths:
        if path.suffix.lower() in TABLE_SUFFIXES:
            parts.append(file_samples(path, model, ExitStack()))
            continue
        with ExitStack() as files:
            stacks = open_stacks(path, files)
            arrays = {key: whole(x, path) for key, x in stacks.items() if not x.dtype.hasobject}
        parts.append(_stacked_or_cut(arrays, model, path, [path]))
    return parts


def array_samples(
    stacks: Mapping[str, Stack], model: Model, name: object, files: Sequence[Path] = ()
) -> Samples:
    ports, is_series = model.inputs, model.task == "series"
    chosen = [stack_for(port, stacks, name, len(ports) == 1) for port in ports]
    for port, stack in zip(ports, chosen, strict=True):
        # A sensor may count in integers.
        if stack.dtype.kind not in ("fiu" if is_series else accepted_kinds(model, port.name)):
            raise InputError(
                f"{name}: the samples are {stack.dtype}. "
                "Save them as floats, scaled as the model's input expects."
            )
    counts = {stack.shape[0] for stack in chosen}
    if len(counts) > 1 or 0 in counts:
        raise InputError(f"{name}: every input needs the same number of samples, at least one.")
    lock = Lock()

    def read_stack(wanted: slice) -> Sample:
        with lock, reading(name), np.errstate(over="ignore"):
            arrays = [stack[wanted].astype(np.float32, order="C") for stack in chosen]
        for values in arrays:
            if not (is_finite := np.isfinite(values)).all():
                index = wanted.start + np.argwhere(~is_finite)[0, 0]
                raise InputError(f"{name}: sample {index} has NaN or infinite values. Remove it.")
        if is_series:
            arrays = [window_input(model, arrays[0])]
        return {
            port.name: x.reshape(-1, *port.shape) for port, x in zip(ports, arrays, strict=True)
        }

    def read(index: int) -> Sample:
        return {key: values[0] for key, values in read_stack(slice(index, index + 1)).items()}

    noun = "windows" if is_series else "samples"
    return Samples(noun, counts.pop(), read, files, read_stack=read_stack)


def picture_samples(pictures: Sequence[Path], model: Model, source: Path) -> Samples:
    def read(index: int) -> Sample:
        try:
            picture = load_picture(pictures[index])
        except InputError as error:
            raise UnreadablePictureError(str(error)) from error
        return {model.inputs[0].name: picture_input(model, picture)}

    _check_takes_pictures(model, source)
    return Samples("pictures", len(pictures), read, [source, *pictures], pictures)


def _check_takes_pictures(model: Model, source: Path) -> None:
    try:
        layout_of(model)
    except InputError as error:
        raise InputError(f"{source}: {error}") from None


def _video_samples(path: Path, model: Model, folder: Path) -> Samples:
    """A video decodes only in order, so some frames wait in `folder`, at the model's size."""
    _check_takes_pictures(model, path)
    count = 0
    for count, frame in enumerate(spread_frames(path, _MOST_FRAMES), start=1):
        np.save(folder / f"{count - 1}.npy", picture_canvas(model, np.ascontiguousarray(frame)))
    if not count:
        raise InputError(f"{path}: no frame can be decoded. Check that a player shows it.")

    def read(index: int) -> Sample:
        return {model.inputs[0].name: canvas_input(model, np.load(folder / f"{index}.npy"))}

    return Samples("pictures", count, read, [path])


def is_dataset_yaml(path: Path) -> bool:
    return path.suffix.lower() in (".yaml", ".yml")


def _pictures_in(path: Path, splits: Sequence[str]) -> Sequence[Path]:
    if is_dataset_yaml(path):
        return load_dataset(path, first_split(path, splits)).pictures
    if path.is_file() and path.suffix.lower() not in SUFFIXES:
        raise InputError(f"{path}: cannot read samples from this kind of file. {_SOURCES}")
    return find_pictures(path)


def _split_file(path: Path, splits: Sequence[str]) -> Path:
    places = (path / f"{split}{suffix}" for split in splits for suffix in SPLIT_SUFFIXES)
    return next(filter(os.path.isfile, places), path)


def sized_for(source: Source, model: Model) -> Model:
    """A model of dynamic size at that of the source's arrays, if it has any that can fit."""
    stacks: Mapping[str, Stack] = {"array": source} if isinstance(source, np.ndarray) else {}
    if not model.has_dynamic_size:
        return model
    if isinstance(source, str | os.PathLike):
        path = _split_file(Path(source), ("train",))
        with ExitStack() as files:
            stacks = open_stacks(path, files) if path.suffix.lower() in _NUMPY_SUFFIXES else {}
    shapes = [
        stack.shape[1:]
        for port in model.inputs
        for stack in stacks_offered(port, stacks, len(model.inputs) == 1)
        if len(stack.shape) == len(port.shape) + 1
    ]
    with suppress(InputError):  # reading the arrays tells better what is wrong with them
        return model.at(shapes)
    return model


@contextmanager
def open_samples(
    source: Source, model: Model, splits: Sequence[str] = ("train",)
) -> Iterator[Samples]:
    """Pictures, arrays or the windows of recordings.

    Of a dataset YAML or a folder of splits, the first of `splits` that it has is read.
    """
    if isinstance(source, np.ndarray):
        yield _stacked_or_cut({"array": source}, model, "The array")
        return
    if not isinstance(source, str | os.PathLike):
        raise InputError(f"Cannot read samples from a {type(source).__name__}. {_SOURCES}")
    path = _split_file(Path(source), splits)
    if path.suffix.lower() in VIDEO_SUFFIXES and not path.is_dir():
        with TemporaryDirectory() as folder:
            yield _video_samples(path, model, Path(folder))
        return
    part = next(filter(os.path.isdir, (path / split for split in splits)), path)
    if found := sensor_files(part, model):
        yield joined(many_files_samples(found, model))
        return
    if path.suffix.lower() not in ARRAY_SUFFIXES:
        yield picture_samples(_pictures_in(path, splits), model, path)
        return
    with ExitStack() as files:
        yield file_samples(path, model, files)
