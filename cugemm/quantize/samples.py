"""Calibration data, read one sample at a time."""

import math
import os
import zipfile
import zlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from threading import Lock
from typing import IO

import numpy as np

from cugemm.errors import InputError
from cugemm.graph.model import Model
from cugemm.plan import Port
from cugemm.runtime.program import picture_tensor
from cugemm.tasks.datasets import load_dataset
from cugemm.tasks.pictures import SUFFIXES, find_pictures, load_picture

Source = str | os.PathLike[str] | np.ndarray
Sample = dict[str, np.ndarray]
"""One float32 [channels, height, width] array for each input."""

_SOURCES = "Give a folder of pictures, a dataset YAML, or a .npy or .npz file."


class UnreadablePictureError(InputError):
    """One picture is bad; calibration goes on without it."""


@dataclass(frozen=True)
class Samples:
    noun: str
    count: int
    read: Callable[[int], Sample]  # may be called from several threads
    files: Sequence[Path] = ()


def evenly_spread(count: int, limit: int) -> list[int]:
    """At most `limit` indices, from the middle of equal stretches of `count`."""
    chosen = min(count, limit)
    return [(2 * index + 1) * count // (2 * chosen) for index in range(chosen)]


class _StoredArray:
    """The samples in a .npy stream, read without holding the whole array."""

    def __init__(self, file: IO[bytes]) -> None:
        old = np.lib.format.read_magic(file) == (1, 0)
        read = np.lib.format.read_array_header_1_0 if old else np.lib.format.read_array_header_2_0
        self.shape, self._fortran_order, self.dtype = read(file)
        self._file, self._start = file, file.tell()

    def __getitem__(self, index: int) -> np.ndarray:
        size = math.prod(self.shape[1:])
        if not self._fortran_order:
            return self._values(index * size, size).reshape(self.shape[1:])
        # Here a sample is every n-th value of the file.
        count = self.shape[0]
        step = max(1, 2**22 // count)
        pieces = [
            self._values(start * count, min(step, size - start) * count)[index::count].copy()
            for start in range(0, size, step)
        ]
        return np.concatenate(pieces).reshape(self.shape[1:], order="F")

    def _values(self, start: int, count: int) -> np.ndarray:
        self._file.seek(self._start + start * self.dtype.itemsize)
        return np.frombuffer(self._file.read(count * self.dtype.itemsize), self.dtype, count)


Stack = np.ndarray | _StoredArray


@contextmanager
def _reading(name: object) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise InputError(f"{name}: {error.strerror or error}. {_SOURCES}") from error
    except (ValueError, EOFError, zipfile.BadZipFile, zlib.error) as error:
        raise InputError(
            f"{name}: the file is cut short or holds no NumPy arrays. Save it again with np.save."
        ) from error


def _stack_for(port: Port, stacks: Mapping[str, Stack], name: object, alone: bool) -> Stack:
    """The array named after the input; a lone input also takes the only one of its shape."""
    fitting = [stack for stack in stacks.values() if stack.shape[1:] == port.shape]
    if port.name in stacks:
        fitting = [stack for stack in fitting if stack is stacks[port.name]]
    if len(fitting) != 1 or not (alone or port.name in stacks):
        found = ", ".join(f"{key!r} {list(stack.shape)}" for key, stack in stacks.items())
        raise InputError(
            f"{name}: the input {port.name!r} needs one array of "
            f"[samples, {', '.join(map(str, port.shape))}], but there is {found or 'none'}. "
            "Save it in that layout, under the input's name if there are several, "
            "or set imgsz to its size."
        )
    (stack,) = fitting
    if stack.dtype.kind != "f":
        raise InputError(
            f"{name}: the samples are {stack.dtype}. "
            "Save them as floats, scaled as the model's input expects."
        )
    return stack


def _arrays(stacks: Mapping[str, Stack], ports: Sequence[Port], name: object) -> Samples:
    chosen = {port.name: _stack_for(port, stacks, name, len(ports) == 1) for port in ports}
    counts = {stack.shape[0] for stack in chosen.values()}
    if len(counts) > 1 or 0 in counts:
        raise InputError(f"{name}: every input needs the same number of samples, at least one.")
    lock = Lock()

    def read(index: int) -> Sample:
        with lock, _reading(name), np.errstate(over="ignore"):
            sample = {key: stack[index].astype(np.float32) for key, stack in chosen.items()}
        if not all(np.isfinite(values).all() for values in sample.values()):
            raise InputError(f"{name}: sample {index} has NaN or infinite values. Remove it.")
        return sample

    return Samples("samples", counts.pop(), read)


def _open_stacks(path: Path, files: ExitStack) -> dict[str, Stack]:
    with _reading(path):
        if path.suffix.lower() == ".npy":
            return {path.stem: _StoredArray(files.enter_context(path.open("rb")))}
        archive = files.enter_context(zipfile.ZipFile(path))
        return {
            member.removesuffix(".npy"): _StoredArray(files.enter_context(archive.open(member)))
            for member in archive.namelist()
        }


def _pictures(path: Path, model: Model) -> Samples:
    if not model.takes_pictures:
        raise InputError(
            f"{path}: this model does not take one RGB picture. "
            "Calibrate it on a .npy or .npz file of its inputs."
        )
    is_dataset = path.suffix.lower() in (".yaml", ".yml")
    if path.is_file() and not (is_dataset or path.suffix.lower() in SUFFIXES):
        raise InputError(f"{path}: cannot calibrate on this kind of file. {_SOURCES}")
    pictures = load_dataset(path, "train").pictures if is_dataset else find_pictures(path)
    port = model.inputs[0]

    def read(index: int) -> Sample:
        try:
            picture = load_picture(pictures[index])
        except InputError as error:
            raise UnreadablePictureError(str(error)) from error
        size = (port.shape[1], port.shape[2])
        return {port.name: picture_tensor(picture, size, model.pixel_values)[0]}

    return Samples("pictures", len(pictures), read, [path, *pictures])


@contextmanager
def open_samples(source: Source, model: Model) -> Iterator[Samples]:
    with ExitStack() as files:
        if isinstance(source, np.ndarray):
            yield _arrays({"array": source}, model.inputs, "The calibration data")
        elif not isinstance(source, str | os.PathLike):
            raise InputError(f"Cannot calibrate on a {type(source).__name__}. {_SOURCES}")
        elif (path := Path(source)).suffix.lower() in (".npy", ".npz"):
            yield replace(_arrays(_open_stacks(path, files), model.inputs, path), files=[path])
        else:
            yield _pictures(path, model)
