"""Finding pictures and other files in folders."""

import os
from collections.abc import Container, Iterator
from pathlib import Path

from cugemm.errors import InputError

PREDICTION_MARK = "_pred"
SUFFIXES = frozenset(
    {".jpg", ".jpeg", ".jfif", ".mpo", ".png", ".bmp", ".gif", ".webp", ".tif", ".tiff"}
    | {".ppm", ".pgm", ".pnm", ".jp2", ".avif", ".heic"}
)


def is_prediction(path: Path) -> bool:
    """Whether the name is that of a labelled picture from an earlier run."""
    return path.stem.endswith(PREDICTION_MARK)


def find_pictures(path: str | os.PathLike[str], *, predictions: bool = False) -> list[Path]:
    """The file itself, or the pictures in a folder and its subfolders, sorted; never none.

    Hidden files are left out, and so are earlier `_pred` outputs unless `predictions` is set.
    """
    path = Path(path)
    try:
        if not path.exists():
            raise InputError(f"{path}: no such file or folder. Check the path.")
        if not path.is_dir():
            return [path]
        found = files_under(path, SUFFIXES)
    except OSError as error:
        raise InputError(f"{error.filename}: {error.strerror}. Give a readable folder.") from None
    wanted = [picture for picture in found if predictions or not is_prediction(picture)]
    if not wanted:
        other = f" other than earlier {PREDICTION_MARK} outputs" if found else ""
        raise InputError(
            f"{path}: no pictures in this folder{other}. "
            "Give a folder with JPEG, PNG, WebP, TIFF or BMP files."
        )
    return wanted


def files_under(folder: Path, suffixes: Container[str]) -> list[Path]:
    """The visible files with those extensions, in the folder and its subfolders, sorted."""
    return [path for path in _walk(folder, set()) if path.suffix.lower() in suffixes]


def is_hidden(name: str) -> bool:
    """Also what macOS adds to archives, and a Synology to every folder."""
    return name.startswith(".") or name in ("__MACOSX", "@eaDir")


def _walk(folder: Path, seen: set[Path]) -> Iterator[Path]:
    if (real := folder.resolve()) in seen:  # Links are followed, and may form a loop.
        return
    seen.add(real)
    with os.scandir(folder) as entries:
        visible = sorted((each.name, each.is_dir()) for each in entries if not is_hidden(each.name))
    for name, is_folder in visible:
        yield from _walk(folder / name, seen) if is_folder else [folder / name]
