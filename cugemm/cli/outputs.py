"""Choosing where results go, so that no input and no other result is overwritten."""

import os
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager
from itertools import count
from pathlib import Path
from typing import NamedTuple

from cugemm.errors import InputError
from cugemm.tasks.pictures import PREDICTION_MARK, SAVED_FORMATS, saved_format


class Found(NamedTuple):
    """A picture, and its subfolder within the source that it was found in."""

    path: Path
    subfolder: Path


class Inputs:
    """The files that a command reads, under whatever name or link they are reached."""

    def __init__(self, paths: Iterable[Path]) -> None:
        self._identities = set(map(_identity, paths)) - {None}

    def __contains__(self, path: Path) -> bool:
        return _identity(path) in self._identities

    def check_output(self, path: Path, suffixes: Collection[str]) -> None:
        """Refuse, before any work, to replace an input or a different kind of file."""
        if path in self:
            raise InputError(f"{path} is an input, and is never overwritten. Choose another name.")
        if path.exists() and not (path.is_file() and path.suffix.lower() in suffixes):
            kind = "a folder" if path.is_dir() else "another kind of file"
            raise InputError(f"{path} is {kind}. Give a name that ends in {next(iter(suffixes))}.")
        check_folder(path.parent)


def _identity(path: Path) -> tuple[int, int] | None:
    try:
        # Resolved first: `new/../input` leads to the input as soon as `new` has been made.
        status = Path(os.path.realpath(path)).stat()
    except OSError:
        return None
    return (status.st_dev, status.st_ino)


def check_folder(folder: Path) -> None:
    """Refuse a folder that can neither be written to nor made."""
    nearest = next(each for each in (folder, *folder.absolute().parents) if each.exists())
    if not nearest.is_dir():
        raise InputError(f"{nearest} is a file, not a folder. Choose another place to write.")
    if not os.access(nearest, os.W_OK | os.X_OK):
        raise InputError(f"{nearest}: no permission to write here. Choose another place to write.")


@contextmanager
def writing(path: Path) -> Iterator[None]:
    """Report a failed write under the name that the user knows, not that of a temporary file."""
    try:
        yield
    except OSError as error:
        raise InputError(
            f"Cannot write {path}: {error.strerror or error}. Choose another place to write."
        ) from None


def as_csv_text(cell: str) -> str:
    """Spreadsheets would run a cell that starts like a formula."""
    return f"'{cell}" if cell.lstrip().startswith(("=", "+", "-", "@")) else cell


def picture_outputs(pictures: Sequence[Found], output: str | None, inputs: Inputs) -> list[Path]:
    """A path for each labelled picture: `output` if that names a file, else `NAME_pred`."""
    folder = None if output is None else Path(output)
    if output is not None and _names_a_file(output):
        inputs.check_output(Path(output), SAVED_FORMATS)
        saved_format(Path(output))
        if len(pictures) > 1:
            raise InputError(
                f"-o {output} is one file, for {len(pictures)} pictures. Give a folder."
            )
        return [Path(output)] * len(pictures)
    if folder is not None:
        check_folder(folder)

    taken: set[str] = set()
    paths = []
    for picture in pictures:
        parent = picture.path.parent if folder is None else folder / picture.subfolder
        for name in _names(picture.path):
            # Folded, as many file systems take `A.jpg` and `a.jpg` for the same file.
            key = os.path.realpath(parent / name).casefold()
            if key not in taken and parent / name not in inputs:
                taken.add(key)
                paths.append(parent / name)
                break
    return paths


def _names_a_file(output: str) -> bool:
    path = Path(output)
    if output.endswith(("/", os.sep)) or path.is_dir():
        return False
    return path.exists() or path.suffix[1:2].isalpha()  # `run-0.25` is a folder


def _names(picture: Path) -> Iterator[str]:
    stem, suffix = picture.stem, picture.suffix
    if suffix.lower() not in SAVED_FORMATS:
        stem, suffix = picture.name.replace(".", "_"), ".png"
    yield f"{stem}{PREDICTION_MARK}{suffix}"
    for number in count(2):
        yield f"{stem}_{number}{PREDICTION_MARK}{suffix}"
