"""What a file says about itself. It is parsed as data, never evaluated."""

import ast
import json
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar

import numpy as np

from cugemm.errors import ModelError
from cugemm.plan import Pair

FORMAT_VERSION = 1
KEY = "cugemm"
MAX_ENTRY_CHARACTERS = 2**20
RESIZES = ("letterbox", "crop", "stretch", "none")
CHANNELS = ("RGB", "BGR", "gray", "sensors")

_UNPARSABLE = (
    ValueError,
    TypeError,
    LookupError,
    SyntaxError,
    OverflowError,
    RecursionError,
    MemoryError,
)

Parsed = TypeVar("Parsed")


@dataclass(frozen=True)
class Preprocessing:
    """How a picture or a sensor window becomes the input: each value is (value - mean) / std.

    `mean` and `std` are in bytes for a picture, and follow the input's order of channels.
    """

    mean: tuple[float, ...] = (0.0, 0.0, 0.0)
    std: tuple[float, ...] = (255.0, 255.0, 255.0)
    resize: str = "letterbox"  # one of RESIZES
    channels: str = "RGB"  # one of CHANNELS
    crop_share: float = 1.0  # of the largest centred window, for `crop`
    is_assumed: bool = field(default=False, compare=False)  # The file did not say.

    def pixel_values(self) -> np.ndarray:
        """float32 [channels, 256]: the input value for each channel and pixel byte."""
        mean, std = np.array([self.mean, self.std], np.float32)[..., None]
        return (np.arange(256, dtype=np.float32) - mean) / std


@dataclass(frozen=True, eq=False)
class Metadata:
    names: tuple[str, ...] | None
    size: Pair | None  # the height and width that the model was exported for
    preprocessing: Preprocessing | None  # None if inputs are used as they come
    provenance: Mapping[str, Any]
    entries: Mapping[str, str]  # everything in the file, such as its licence
    task: str = "raw"  # detect, classify, series or raw; `task.task_of` reads it off the network
    hop: int | None = None  # time steps from one window of a recording to the next
    columns: tuple[str, ...] | None = None  # of a CSV file, one for each channel


def _literal(text: str) -> Any:
    """Ours are JSON; Ultralytics writes Python literals."""
    try:
        return json.loads(text)
    except ValueError:
        return ast.literal_eval(text)


def _entry(entries: Mapping[str, str], key: str, convert: Callable[[Any], Parsed]) -> Parsed | None:
    """None if there is no such entry. `convert` raises one of _UNPARSABLE on a wrong one."""
    text = entries.get(key, "null")
    if len(text) > MAX_ENTRY_CHARACTERS:
        raise ModelError(f"its metadata entry {key!r} is over the limit of 1 MiB. Remove it.")
    try:
        value = _literal(text)
        return None if value is None else convert(value)
    except _UNPARSABLE as error:
        raise ModelError(
            f"its metadata entry {key!r} cannot be read. Export the model again."
        ) from error


def _names(names: Any) -> tuple[str, ...] | None:
    if names is None:
        return None
    if isinstance(names, dict):
        by_number = {int(number): name for number, name in names.items()}
        names = [by_number[number] for number in range(len(names))]
    if not isinstance(names, list | tuple) or not all(isinstance(n, str | int) for n in names):
        raise TypeError
    return tuple(map(str, names))


def _size(size: Any) -> Pair:
    height, width = (size, size) if isinstance(size, int) else size
    if not (isinstance(height, int) and isinstance(width, int) and min(height, width) > 0):
        raise ValueError
    return (height, width)


def _preprocessing(stored: Any) -> Preprocessing | None:
    if stored is None:
        return None
    mean, std = (tuple(float(value) for value in stored[key]) for key in ("mean", "std"))
    resize, channels = stored["resize"], stored["channels"]
    crop_share = float(stored.get("crop_share", 1))
    if (
        resize not in RESIZES
        or channels not in CHANNELS
        or (resize == "none") != (channels == "sensors")
        or len(mean) != len(std)
        or not all(map(math.isfinite, mean + std))
        or min(std) <= 0
        or not 0.1 <= crop_share <= 1
    ):
        raise ValueError
    return Preprocessing(mean, std, resize, channels, crop_share)


def _ours(stored: Any, entries: Mapping[str, str]) -> Metadata:
    if int(stored["format"]) > FORMAT_VERSION:
        raise ModelError(
            f"it has format version {int(stored['format'])}, and this cugemm reads up to "
            f"{FORMAT_VERSION}. Upgrade cugemm, or quantize the float model again."
        )
    preprocessing = _preprocessing(stored["preprocessing"])
    names, provenance = _names(stored["names"]), dict(stored["provenance"])
    hop, columns = stored.get("hop"), _names(stored.get("columns"))
    if not (hop is None or (isinstance(hop, int) and 0 < hop < 2**31)):
        raise ValueError
    return Metadata(names, None, preprocessing, provenance, entries, hop=hop, columns=columns)


def parse(entries: Mapping[str, str]) -> Metadata:
    """From our own entry, or else from those that Ultralytics writes."""
    if ours := _entry(entries, KEY, lambda stored: _ours(stored, entries)):
        return ours
    names, size = _entry(entries, "names", _names), _entry(entries, "imgsz", _size)
    return Metadata(names, size, None, {}, entries)


def _stored(preprocessing: Preprocessing) -> dict[str, Any]:
    crop = ("crop_share",) if preprocessing.resize == "crop" else ()
    return {
        key: getattr(preprocessing, key) for key in ("resize", *crop, "channels", "mean", "std")
    }


def entries_for(metadata: Metadata, size: Sequence[int] | None) -> dict[str, str]:
    """The source file's entries, so that its licence travels along, and ours.

    `size` is the height and width of the new file's picture, if it takes one.
    """
    ours = {
        "format": FORMAT_VERSION,
        "task": metadata.task,
        "names": metadata.names,
        "preprocessing": metadata.preprocessing and _stored(metadata.preprocessing),
        "provenance": metadata.provenance,
    }
    ours |= {key: value for key in ("hop", "columns") if (value := getattr(metadata, key))}
    resized = {"imgsz": str(list(size))} if size and "imgsz" in metadata.entries else {}
    return {**metadata.entries, **resized, KEY: json.dumps(ours)}
