"""Choosing where results go, so that no input and no other result is overwritten."""

import io
import os
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import cache, cached_property
from itertools import count
from pathlib import Path
from typing import NamedTuple, TextIO

from cugemm.errors import InputError
from cugemm.files import atomic_write
from cugemm.tasks.finding import PREDICTION_MARK
from cugemm.tasks.recording import RECORDED_FORMATS
from cugemm.tasks.saving import SAVED_FORMATS, saved_format
from cugemm.tasks.video import VIDEO_SUFFIXES


class Found(NamedTuple):
    """A file, and its subfolder within the source that it was found in."""

    path: Path
    subfolder: Path

    @property
    def is_video(self) -> bool:
        return self.path.suffix.lower() in VIDEO_SUFFIXES


class Targets(NamedTuple):
    """Where one file's results go."""

    output: Path | None = None  # the labelled copy, or the tensors
    labels: Path | None = None  # YOLO text; for a video, the folder of its frames' files


class Inputs:
    """The files that a command reads, under whatever name or link they are reached."""

    def __init__(self, paths: Iterable[Path]) -> None:
        self._paths = list(paths)

    @cached_property
    def _identities(self) -> set[tuple[int, int] | None]:
        return set(map(_identity, self._paths)) - {None}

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
        # `new/../input` leads to the input as soon as `new` has been made.
        status = (Path(os.path.realpath(path)) if ".." in path.parts else path).stat()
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


@contextmanager
def csv_file(path: Path) -> Iterator[TextIO]:
    """Appears once it is whole. The block's own errors pass unchanged."""
    with ExitStack() as stack:
        with writing(path):
            file = stack.enter_context(atomic_write(path))
        text = io.TextIOWrapper(file, "utf-8", "backslashreplace", newline="")
        try:
            yield text
        except BaseException:
            with suppress(OSError):  # On a full disk, closing fails again.
                text.close()
            raise
        with writing(path), stack.pop_all():
            text.close()


def labelled_outputs(files: Sequence[Found], output: str | None, inputs: Inputs) -> list[Path]:
    """A path for each labelled picture or video: `output` if that is a file, else `NAME_pred`."""
    if output is None or not names_a_file(output):
        folder = None if output is None else Path(output)
        return _distinct_paths(files, folder, inputs, _labelled_names)
    path, is_video = Path(output), all(each.is_video for each in files)
    inputs.check_output(path, RECORDED_FORMATS if is_video else SAVED_FORMATS)
    if not is_video:
        saved_format(path)
    elif path.suffix.lower() not in RECORDED_FORMATS:
        raise InputError(f"{path}: not a video's name. End it in {', '.join(RECORDED_FORMATS)}.")
    if len(files) > 1:
        raise InputError(f"-o {output} is one file, for {len(files)} sources. Give a folder.")
    return [path] * len(files)


def label_outputs(files: Sequence[Found], folder: Path, inputs: Inputs) -> list[Path]:
    """A YOLO text file for each picture, and a folder of them for each video."""
    # Nothing tells an earlier run's files from labels that people have drawn or corrected.
    if (earlier := next(folder.rglob("*.[tT][xX][tT]"), None)) is not None:
        raise InputError(
            f"--yolo {folder}: it already holds {earlier}, and labels are never overwritten. "
            "Give a new folder."
        )
    return _distinct_paths(files, folder, inputs, _label_names)


def _distinct_paths(
    files: Sequence[Found],
    folder: Path | None,
    inputs: Inputs,
    names: Callable[[Found], Iterator[str]],
) -> list[Path]:
    if folder is not None:
        check_folder(folder)
    taken: set[str] = set()
    paths, real_folder = [], cache(os.path.realpath)
    for found in files:
        parent = found.path.parent if folder is None else folder / found.subfolder
        for name in names(found):
            # Folded, as many file systems take `A.jpg` and `a.jpg` for the same file.
            key = f"{real_folder(parent)}/{name}".casefold()
            if key not in taken and (path := parent / name) not in inputs:
                taken.add(key)
                paths.append(path)
                break
    return paths


def names_a_file(output: str) -> bool:
    path = Path(output)
    if output.endswith(("/", os.sep)) or path.is_dir():
        return False
    return path.exists() or path.suffix[1:2].isalpha()  # `run-0.25` is a folder


def _labelled_names(found: Found) -> Iterator[str]:
    stem, suffix = found.path.stem, found.path.suffix
    if suffix.lower() not in (RECORDED_FORMATS if found.is_video else SAVED_FORMATS):
        stem, suffix = found.path.name.replace(".", "_"), ".mp4" if found.is_video else ".png"
    yield f"{stem}{PREDICTION_MARK}{suffix}"
    for number in count(2):
        yield f"{stem}_{number}{PREDICTION_MARK}{suffix}"


def _label_names(found: Found) -> Iterator[str]:
    """Training pairs labels with pictures by stem, so a second `a` must not become `a_2`."""
    suffix = "" if found.is_video else ".txt"
    yield f"{found.path.stem}{suffix}"
    yield f"{found.path.name}{suffix}"
    for number in count(2):
        yield f"{found.path.name}.{number}{suffix}"
