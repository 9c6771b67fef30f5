"""What a file says about itself. It is parsed as data, never evaluated."""

import ast
import json
import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from cugemm.errors import ModelError
from cugemm.plan import Pair

FORMAT_VERSION = 1
KEY = "cugemm"
MAX_ENTRY_CHARACTERS = 2**20

_UNPARSABLE = (ValueError, TypeError, LookupError, SyntaxError, RecursionError, MemoryError)


@dataclass(frozen=True)
class Preprocessing:
    """A picture is letterboxed as RGB, and each byte becomes (byte - mean) / std."""

    mean: tuple[float, ...] = (0.0, 0.0, 0.0)
    std: tuple[float, ...] = (255.0, 255.0, 255.0)

    def pixel_values(self) -> np.ndarray:
        mean, std = np.array([self.mean, self.std], np.float32)[..., None]
        return (np.arange(256, dtype=np.float32) - mean) / std


@dataclass(frozen=True, eq=False)
class Metadata:
    names: tuple[str, ...] | None
    size: Pair | None  # the height and width that the model was exported for
    preprocessing: Preprocessing | None
    provenance: Mapping[str, Any]
    entries: Mapping[str, str]  # everything in the file, such as its licence


def _unreadable(key: str) -> ModelError:
    return ModelError(f"its metadata entry {key!r} cannot be read. Export the model again.")


def _literal(entries: Mapping[str, str], key: str) -> Any:
    """Ours are JSON; Ultralytics writes Python literals."""
    text = entries.get(key, "null")
    if len(text) > MAX_ENTRY_CHARACTERS:
        raise ModelError(f"its metadata entry {key!r} is over the limit of 1 MiB. Remove it.")
    try:
        try:
            return json.loads(text)
        except ValueError:
            return ast.literal_eval(text)
    except _UNPARSABLE as error:
        raise _unreadable(key) from error


def _names(names: Any) -> tuple[str, ...] | None:
    if names is None:
        return None
    if isinstance(names, dict):
        by_number = {int(number): name for number, name in names.items()}
        names = [by_number[number] for number in range(len(names))]
    if not isinstance(names, list | tuple) or not all(isinstance(n, str | int) for n in names):
        raise TypeError
    return tuple(map(str, names))


def _size(size: Any) -> Pair | None:
    if size is None:
        return None
    height, width = (size, size) if isinstance(size, int) else size
    if not (isinstance(height, int) and isinstance(width, int) and min(height, width) > 0):
        raise ValueError
    return (height, width)


def _preprocessing(stored: Any) -> Preprocessing:
    mean, std = (tuple(float(value) for value in stored[key]) for key in ("mean", "std"))
    if (
        (stored["resize"], stored["channels"]) != ("letterbox", "RGB")
        or not len(mean) == len(std) == 3
        or not all(map(math.isfinite, mean + std))
        or min(std) <= 0
    ):
        raise ValueError
    return Preprocessing(mean, std)


def parse(entries: Mapping[str, str]) -> Metadata:
    key = KEY
    try:
        ours = _literal(entries, key)
        if ours is None:
            key = "names"
            names = _names(_literal(entries, key))
            key = "imgsz"
            return Metadata(names, _size(_literal(entries, key)), None, {}, entries)
        if int(ours["format"]) > FORMAT_VERSION:
            raise ModelError(
                f"it has format version {int(ours['format'])}, and this cugemm reads up to "
                f"{FORMAT_VERSION}. Upgrade cugemm, or quantize the float model again."
            )
        preprocessing = _preprocessing(ours["preprocessing"])
        return Metadata(
            _names(ours["names"]), None, preprocessing, dict(ours["provenance"]), entries
        )
    except (*_UNPARSABLE, OverflowError) as error:
        raise _unreadable(key) from error


def entries_for(metadata: Metadata, task: str, size: Pair) -> dict[str, str]:
    """The source file's entries, so that its licence travels along, and ours."""
    assert metadata.preprocessing
    ours = {
        "format": FORMAT_VERSION,
        "task": task,
        "names": metadata.names,
        "preprocessing": {
            "resize": "letterbox",
            "channels": "RGB",
            "mean": metadata.preprocessing.mean,
            "std": metadata.preprocessing.std,
        },
        "provenance": metadata.provenance,
    }
    resized = {"imgsz": str(list(size))} if "imgsz" in metadata.entries else {}
    return {**metadata.entries, **resized, KEY: json.dumps(ours)}
