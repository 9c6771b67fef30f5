"""The arrays in .npy and .npz files, read a part at a time and never unpickled."""

import math
import zipfile
import zlib
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import IO, Any, Literal

import numpy as np

from cugemm.errors import InputError
from cugemm.graph.layers import MAX_TENSOR_ELEMENTS


class StoredArray:
    """The samples in a .npy stream, read without holding the whole array."""

    def __init__(self, file: IO[bytes], size_bytes: int) -> None:
        old = np.lib.format.read_magic(file) == (1, 0)
        read = np.lib.format.read_array_header_1_0 if old else np.lib.format.read_array_header_2_0
        self.shape, self._fortran_order, self.dtype = read(file)
        self._file, self._start = file, file.tell()
        needed_bytes = self._start + math.prod(self.shape) * self.dtype.itemsize
        if min(self.shape, default=0) < 0 or (
            needed_bytes > size_bytes and not self.dtype.hasobject
        ):
            raise EOFError

    def __getitem__(self, samples: slice) -> np.ndarray:
        count, size = self.shape[0], math.prod(self.shape[1:])
        first, end, _ = samples.indices(count)
        if not self._fortran_order:
            return self._values(first * size, (end - first) * size).reshape(-1, *self.shape[1:])
        # Here a sample is every n-th value of the file.
        step = max(1, 2**22 // count)
        pieces = (
            self._values(start * count, min(step, size - start) * count).reshape(-1, count)
            for start in range(0, size, step)
        )
        columns = np.concatenate([piece[:, samples].copy() for piece in pieces])
        return columns.reshape(*self.shape[:0:-1], -1).T

    def whole(self) -> np.ndarray:
        if math.prod(self.shape) * max(4, self.dtype.itemsize) > 4 * MAX_TENSOR_ELEMENTS:
            raise MemoryError
        order: Literal["C", "F"] = "F" if self._fortran_order else "C"
        return self._values(0, math.prod(self.shape)).reshape(self.shape, order=order)

    def _values(self, start: int, count: int) -> np.ndarray:
        self._file.seek(self._start + start * self.dtype.itemsize)
        return np.frombuffer(self._file.read(count * self.dtype.itemsize), self.dtype, count)


@contextmanager
def reading(name: object) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise InputError(f"{name}: {error.strerror or error}. Check the path.") from error
    except MemoryError:
        raise InputError(
            f"{name}: an array that is read whole, such as a recording, must fit in memory and "
            "in 2 GiB. Split it."
        ) from None
    except (ValueError, EOFError, zipfile.BadZipFile, zlib.error) as error:
        raise InputError(
            f"{name}: the file is cut short or holds no NumPy arrays. Save it again with np.save."
        ) from error


def open_stacks(path: Path, files: ExitStack) -> dict[str, StoredArray]:
    with reading(path):
        if path.suffix.lower() == ".npy":
            file = files.enter_context(path.open("rb"))
            return {path.stem: StoredArray(file, path.stat().st_size)}
        archive = files.enter_context(zipfile.ZipFile(path))
        return {
            member.filename.removesuffix(".npy"): StoredArray(
                files.enter_context(archive.open(member)), member.file_size
            )
            for member in archive.infolist()
        }


def whole(stack: Any, name: object) -> np.ndarray:
    with reading(name):
        return stack.whole() if isinstance(stack, StoredArray) else np.asarray(stack)


def stored_values(stacks: Mapping[str, Any], key: str, name: object) -> np.ndarray:
    """All of one array, as numbers or text."""
    if stacks[key].dtype.hasobject:
        raise InputError(f"{name}: `{key}` holds Python objects. Save it as numbers or text.")
    values = whole(stacks[key], name)
    return np.char.decode(values, errors="replace") if values.dtype.kind == "S" else values
