"""Detection datasets in the YOLO layout: a YAML file, pictures, and a label file for each."""

import os
import re
import unicodedata
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import chain
from pathlib import Path, PureWindowsPath
from typing import Any

import numpy as np

from cugemm.errors import InputError
from cugemm.tasks.finding import SUFFIXES, find_pictures, is_prediction
from cugemm.tasks.text import plain, text_lines, yaml_text

_SPLITS = ("train", "val", "valid", "validation", "test")
VALIDATION = ("val", "valid", "validation")
_UNSET: tuple[object, ...] = ("", "null", "~", "None", [])
# Labelling tools let a box overhang the picture a little; pixel coordinates go far beyond this.
_OVERHANG = 0.1
_LABEL_ENDS = (".txt", ".TXT")


@dataclass(frozen=True, eq=False)
class Labels:
    """The objects in one picture."""

    class_ids: np.ndarray  # int64 [objects]
    boxes: np.ndarray  # float64 [objects, 4]: x1, y1, x2, y2 as shares of the width and height


@dataclass(frozen=True)
class Dataset:
    names: tuple[str, ...]
    pictures: tuple[Path, ...]
    has_keypoints: bool = False  # Their rows would otherwise read as polygons.

    def labels(self, picture: Path) -> Labels:
        """A picture with no label file has no objects."""
        path = label_file(picture)
        rows = []
        for number, line in text_lines(path) if path else ():
            fields = _fields(line)[: 5 if self.has_keypoints else None]
            if not any(fields):  # a spreadsheet's empty row
                continue
            try:
                rows.append(_parse_label(fields, len(self.names)))
            except ValueError as error:
                raise InputError(f"{path}, line {number}: {error}.") from None
        table = np.array(rows, np.float64).reshape(-1, 5)
        return Labels(table[:, 0].astype(np.int64), table[:, 1:])


def load_dataset(path: str | os.PathLike[str], split: str | Sequence[str]) -> Dataset:
    """The pictures of one split or several, each once. `val` and `valid` are the same split."""
    path = Path(path)
    config = read_yaml(path)
    pictures: dict[Path, None] = {}
    for name in [split] if isinstance(split, str) else split:
        for entry in _entries(path, config, name):
            pictures.update(dict.fromkeys(_pictures_at(_locate(path, config, entry), path.parent)))
    return Dataset(names_in(path, config), tuple(pictures), "kpt_shape" in config)


def first_split(path: Path, splits: Sequence[str]) -> str:
    """The first of them that the dataset has, or else the first."""
    config = read_yaml(path)
    return next((name for name in splits if config.keys() & spellings(name)), splits[0])


def spellings(split: str) -> tuple[str, ...]:
    return (split, *VALIDATION) if split in VALIDATION else (split,)


def label_file(picture: Path) -> Path | None:
    """The picture's labels: in the `labels` twin of its `images` folder, or beside it."""
    parts, folders = picture.absolute().parent.parts, [picture.parent]
    for index in reversed(range(len(parts))):
        if parts[index].lower() in ("images", "jpegimages"):
            twins = ("labels", "Labels", "LABELS")
            folders[:0] = [Path(*parts[:index], twin, *parts[index + 1 :]) for twin in twins]
            break
    # A file that came through macOS may spell its accents in the other form.
    stems = (picture.stem, *(unicodedata.normalize(form, picture.stem) for form in ("NFC", "NFD")))
    # Some tools keep the picture's extension.
    names = [stem + end for stem in dict.fromkeys((*stems, picture.name)) for end in _LABEL_ENDS]
    places = (folder / name for folder in folders for name in names)
    return next(filter(os.path.isfile, places), None)


def read_yaml(path: Path) -> dict[str, Any]:
    import yaml

    advice = "Give the dataset's YAML file, with `names` and splits such as `val`."
    try:
        # This loader keeps every scalar as text, so classes called `no` or `007` keep their names.
        loader = yaml.BaseLoader(yaml_text(path, advice))
        root = loader.get_single_node()
        config = root and loader.construct_document(root)
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise InputError(f"{path}{line}: not valid YAML ({error.problem}). {advice}") from None
    except (yaml.YAMLError, RecursionError):
        raise InputError(f"{path}: not YAML text. {advice}") from None
    if not isinstance(config, dict):
        raise InputError(f"{path}: not a dataset description. {advice}")
    assert root
    for node in (root, *(value for key, value in root.value if key.value == "names")):
        _check_keys_differ(path, node)
    return {key.lower(): value for key, value in config.items() if value not in _UNSET}


def _check_keys_differ(path: Path, node: Any) -> None:
    """PyYAML would quietly keep the last. Saying the same twice does no harm."""
    seen: dict[str, object] = {}
    for key, value in node.value if node.id == "mapping" else ():
        said = value.start_mark.buffer[value.start_mark.pointer : value.end_mark.pointer].split()
        if seen.setdefault(key.value, said) != said:
            line = key.start_mark.line + 1
            raise InputError(f"{path}, line {line}: `{key.value}` is given twice. Remove one.")


def names_in(path: Path, config: dict[str, Any]) -> tuple[str, ...]:
    names = config.get("names")
    if isinstance(names, str) and names.lower().endswith((".txt", ".names")):
        names = [line for _, line in text_lines(_locate(path, config, names), comments=False)]
    elif isinstance(names, str) and ":" not in names:  # `0:fire` is a map that lacks its space
        names = [name.strip() for name in names.split(",")]
    elif isinstance(names, list) and all(isinstance(each, dict) for each in names):
        names = {key: name for each in names for key, name in each.items()}  # `- 0: fire`
    if isinstance(names, dict):
        names = [names.get(str(class_id)) for class_id in range(len(names))]
    if not (names and isinstance(names, list) and all(isinstance(n, str) and n for n in names)):
        raise InputError(
            f"{path}: `names` must list the classes, or map 0, 1, 2... to them with no gaps. "
            "For example, `names: [fire, smoke]`."
        )
    if config.get("nc", str(len(names))) not in (str(len(names)), f"{len(names)}.0"):
        raise InputError(f"{path}: `nc` disagrees with the {len(names)} `names`. Correct one.")
    return tuple(names)


def _entries(path: Path, config: dict[str, Any], split: str) -> list[str]:
    value = next((config[key] for key in spellings(split) if key in config), None)
    if value is None:
        present = ", ".join(key for key in _SPLITS if key in config)
        way_out = f"Choose from: {present}." if present else f"Add `{split}: FOLDER` to it."
        raise InputError(f"{path}: no `{split}` split. {way_out}")
    entries = value if isinstance(value, list) else [value]
    if not all(isinstance(entry, str) and entry for entry in entries):
        raise InputError(f"{path}: `{split}` must be a folder, a text file, or a list of those.")
    return entries


def _as_path(text: str) -> Path:
    return Path(os.path.expanduser(text.replace("\\", "/")))  # noqa: PTH111 (Path's can raise)


def _moved(written: Path, folder: Path) -> Iterator[Path]:
    """Where a path that was written for another machine or folder would be under `folder`."""
    parts = written.parts
    if written.is_absolute() or PureWindowsPath(written).drive:
        # A lone `images` could be any split's, so a folder keeps its parent's name too.
        shortest = 1 if written.suffix else 2
        yield from (folder.joinpath(*parts[at:]) for at in range(1, len(parts) - shortest + 1))
    elif parts and parts[0] in ("..", folder.absolute().name):
        yield folder.joinpath(*parts[1:])
        yield from _moved(Path(*parts[1:]), folder)


def _locate(path: Path, config: dict[str, Any], entry: str) -> Path:
    folder, written = path.parent, _as_path(entry)
    roots = [folder]
    if isinstance(config.get("path"), str):
        root = _as_path(config["path"])
        roots = [folder / root, folder, folder / root.name]
    places = [root / written for root in roots]
    moved = [place for root in roots for place in _moved(written, root)]
    # Roboflow's `../` is always spurious, even where another dataset happens to lie there.
    for place in moved + places if "roboflow" in config else places + moved:
        if os.path.exists(place):  # noqa: PTH110 (Path's raises on another user's folder)
            return place
    raise InputError(
        f"{path}: nothing at {places[0]}. Give the split's path from the YAML file's folder."
    )


def _pictures_at(place: Path, folder: Path) -> list[Path]:
    """A list's paths start at its own folder, or at `folder`, the dataset's."""
    if place.is_dir():
        found = find_pictures(place, predictions=True)
        return [each for each in found if not is_prediction(each) or label_file(each)]
    if place.suffix.lower() in SUFFIXES:
        return [place]
    pictures, roots = [], (place.parent, folder)
    for number, line in text_lines(place):
        written = _as_path(line.strip('"'))  # as Windows copies a path
        places = [root / written for root in roots]
        moved = (each for root in roots for each in _moved(written, root))
        picture = next(filter(os.path.isfile, chain(places, moved)), None)
        if picture is None:
            raise InputError(f"{place}, line {number}: no picture at {places[0]}. Fix the path.")
        pictures.append(picture)
    if not pictures:
        raise InputError(f"{place}: lists no pictures. Write one path on each line.")
    return pictures


def _fields(line: str) -> list[str]:
    """Commas separate the numbers where nothing else does, and else are decimal marks."""
    text = plain(line).partition("#")[0].strip(" \t,;")
    spaced = re.split(r"[\s;]+", text)
    if len(spaced) >= 5:
        return [field.strip(",").replace(",", ".") for field in spaced]
    return re.split(r"[\s;,]+", text)


def _parse_label(fields: list[str], classes: int) -> tuple[float, ...]:
    """The class and corners from `class x y width height`, or from a polygon's points."""
    form = "Write `class x y width height`, with spaces between numbers such as 0.25"
    try:
        class_id, *values = map(float, fields)
    except ValueError:
        raise ValueError(f"{' '.join(fields)[:60]!r} is not all numbers. {form}") from None
    if len(values) < 4 or len(values) % 2:
        raise ValueError(f"{len(fields)} numbers are neither a box nor a polygon. {form}")
    if not (class_id.is_integer() and 0 <= class_id < classes):
        raise ValueError(f"class {fields[0]} is not in `names`. Use 0 to {classes - 1}")
    if not all(-_OVERHANG <= value <= 1 + _OVERHANG for value in values):
        raise ValueError("a coordinate is outside 0 to 1. Divide pixels by the picture's size")
    if len(values) > 4:
        xs, ys = values[::2], values[1::2]
        return (class_id, min(xs), min(ys), max(xs), max(ys))
    x, y, width, height = values
    if min(width, height) < 0:
        raise ValueError(f"the box has a negative size. {form}")
    return (class_id, x - width / 2, y - height / 2, x + width / 2, y + height / 2)
