"""A sensor recording from a CSV file: a row for each time step, and a column for each channel."""

import csv
import math
import re
from array import array
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import chain, count, islice, takewhile
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from cugemm.errors import InputError
from cugemm.tasks.recordings import GROUP_KEYS, Recording
from cugemm.tasks.text import blocks_of, lines_in, plain

TABLE_SUFFIXES = (".csv", ".tsv")

_ADVICE = "Save it as CSV, with a row for each time step and a column for each channel."
_LABEL_TITLES = ("label", "labels", "class", "activity", "target")
_CLOCK_TITLE = re.compile(
    r"|t|ts|id|idx|index|sample|unnamed: ?\d+|(time|date|datetime|time ?stamp|seconds|millis)\b.*"
)
_MAY_BE_THOUSANDS = re.compile(r"[-+]?[1-9]\d{0,2},\d{3}")
_MISSING = re.compile(r"#.*|n/?a|null|none|\?", re.IGNORECASE)
_COMMENT = re.compile(r"^#([^\S\n].*)?$", re.MULTILINE)
_LARGEST = float(np.finfo(np.float32).max)
_LINES_JUDGED = 20
_TITLES_SHOWN = 12

_Row = tuple[int, list[str]]
"""A line's number and its cells."""


class _Columns(NamedTuple):
    """What a table's columns hold, by their numbers from 0."""

    titles: list[str]  # as written, or their numbers from 1
    channels: list[int]
    label: int | None
    group: int | None

    @property
    def texts(self) -> list[int]:
        return [at for at in (self.label, self.group) if at is not None]

    def recording(self, values: np.ndarray, texts: Mapping[int, np.ndarray]) -> Recording:
        labels, groups = (None if at is None else texts[at] for at in (self.label, self.group))
        return Recording(values.reshape(-1, len(self.channels)), labels, groups)


def read_table(path: Path, channels: int, names: Sequence[str] | None = None) -> Recording:
    """`names` chooses the channels by title, or by number from 1."""
    delimiter, rows = _rows(path)
    if not (start := _without_captions(list(islice(rows, _LINES_JUDGED)), channels)):
        raise InputError(f"{path}: the file has no rows. {_ADVICE}")
    has_titles = _is_header(start[0][1], start[1][1] if start[1:] else [])
    columns = _columns(path, start[0][1], has_titles, channels, names)
    if start[has_titles:]:
        with suppress(ValueError):
            lines = islice(_lines(path), start[has_titles][0] - 1, None)
            return _read_regular(lines, delimiter, columns)
    # The header is left out wherever it stands, since joined files repeat it.
    header = columns.titles if has_titles else None
    data = (row for row in chain(start, rows) if row[1][: len(columns.titles)] != header)
    return _read_cells(path, data, delimiter, columns)


def _without_captions(rows: list[_Row], channels: int) -> list[_Row]:
    """Loggers write a title above the header, and units below it."""
    above = list(takewhile(lambda row: sum(map(_is_number, row[1])) < channels, rows))
    if not 1 < len(above) < len(rows):
        return rows
    at = max(range(len(above)), key=lambda at: sum(map(bool, above[at][1])))
    if any(map(_is_number, rows[at][1])):
        return rows
    has_units = not any(_is_number(cell) or _MISSING.fullmatch(cell) for cell in rows[at + 1][1])
    return [rows[at], *rows[at + 1 + has_units :]]


def _columns(
    path: Path, first: list[str], has_titles: bool, channels: int, names: Sequence[str] | None
) -> _Columns:
    width = max(at for at, cell in enumerate(first, start=1) if cell)
    cells = first[:width] if has_titles else [str(at + 1) for at in range(width)]
    titles = [_title(cell) for cell in cells]
    label, group = (_first(titles, keys) for keys in (_LABEL_TITLES, GROUP_KEYS))
    chosen = [at for at, title in enumerate(titles) if not _is_description(title)]
    # A `y` is an axis, unless it is one column too many and there is no `x`.
    has_x = any(re.match(r"x\b", title) for title in titles)
    if label is None and "y" in titles and len(chosen) > channels and not has_x:
        chosen.remove(label := titles.index("y"))
    if names and (has_titles or len(chosen) != channels):
        chosen = [_column(path, name, titles, cells) for name in names]
    if len(chosen) != channels:
        raise InputError(
            f"{path}: the model takes {channels} channel{'s' * (channels > 1)}, but there are "
            f"{len(chosen)} columns of values ({_listed([cells[at] for at in chosen])}). Write a "
            "row for each time step, or choose the channels in order with --columns."
        )
    return _Columns(cells, chosen, label, group)


def _read_regular(lines: Iterable[str], delimiter: str, columns: _Columns) -> Recording:
    """NumPy is many times as quick as `_read_cells`. A ValueError leaves the table to that."""
    width, used = len(columns.titles), [*columns.channels, *columns.texts]
    if len(set(used)) < len(used):
        raise ValueError("a column is read twice")
    codes: dict[int, dict[str, int]] = {at: defaultdict(count().__next__) for at in columns.texts}
    kinds = dict.fromkeys(columns.channels, "f4") | dict.fromkeys(columns.texts, "i4")
    # Every cell takes four bytes, and the channels come first, so that they need no copy.
    order = [*used, *(at for at in range(width) if at not in used)]
    row: Any = {
        "names": [str(at) for at in range(width)],
        "formats": [kinds.get(at, "U1") for at in range(width)],
        "offsets": (4 * np.argsort(order)).tolist(),
    }
    table = np.loadtxt(
        lines,
        np.dtype(row),
        comments=None,
        delimiter=delimiter.strip(" ") or None,
        converters={at: own.__getitem__ for at, own in codes.items()},
        ndmin=1,
    )
    values = table.view(np.float32).reshape(-1, width)[:, : len(columns.channels)]
    if not np.isfinite([values.min(), values.max()]).all():
        raise ValueError("a value is not finite")

    def texts(at: int) -> np.ndarray:
        rows = (csv.reader([x], delimiter=delimiter, skipinitialspace=True) for x in codes[at])
        return np.array(["".join(next(row)).strip() for row in rows], str)[table[str(at)]]

    return columns.recording(values, {at: texts(at) for at in codes})


def _read_cells(path: Path, rows: Iterable[_Row], delimiter: str, columns: _Columns) -> Recording:
    numbers, width = _Numbers(path, columns.titles, delimiter), len(columns.titles)
    texts: dict[int, list[str]] = {at: [] for at in columns.texts}
    once: dict[str, str] = {}  # so that a million rows share their few labels
    for number, row in rows:
        if any(row[width:]):
            raise InputError(
                f"{path}, line {number}: {len(row)} cells, but the first row has {width}. "
                "Put cells that hold the separator in quotes."
            )
        row += [""] * (width - len(row))
        numbers.add(number, row, columns.channels)
        for at, column in texts.items():
            column.append(once.setdefault(row[at], row[at]))
    return columns.recording(numbers.values(), {at: np.array(x, str) for at, x in texts.items()})


def _lines(path: Path) -> Iterator[str]:
    """A comment stays as an empty line, so that it is counted."""
    blocks = map(plain, blocks_of(path, _ADVICE))
    return lines_in(_COMMENT.sub("", block) if "#" in block else block for block in blocks)


def _rows(path: Path) -> tuple[str, Iterator[_Row]]:
    """The separator, and the rows that are not empty."""
    lines = _lines(path)
    start = list(islice(lines, _LINES_JUDGED))
    if start and (stated := re.fullmatch(r'"?sep=(.)"?\s*', start[0], re.IGNORECASE)):
        start[0], delimiter = "", stated[1]
    else:
        delimiter = _delimiter([line for line in start if line.strip()])
    source = (line.strip() if delimiter == " " else line for line in chain(start, lines))
    reader = csv.reader(source, delimiter=delimiter, skipinitialspace=True)

    def rows() -> Iterator[_Row]:
        try:
            for row in reader:
                if any(cells := [cell.strip() for cell in row]):
                    yield reader.line_num, cells
        except csv.Error as error:
            raise InputError(f"{path}, line {reader.line_num}: {error}. {_ADVICE}") from None

    return delimiter, rows()


def _delimiter(lines: Sequence[str]) -> str:
    """One that is on every line. Commas come late, since they may be decimal marks."""
    bare = [re.sub(r'"[^"]*"', "0", line).strip("\n ") for line in lines]
    found = (mark for test in (all, any) for mark in "\t;|," if test(mark in x for x in bare))
    mark = next(found, " " if all(" " in line for line in bare) else ";")
    # One column of decimal commas, under a title that has none.
    is_one_column = mark == "," and "," not in bare[0] and all(x.count(",") < 2 for x in bare)
    return ";" if is_one_column else mark


def _is_number(cell: str) -> bool:
    try:
        float(cell.replace(",", "."))
    except ValueError:
        return False
    return True


def _is_header(first: Sequence[str], second: Sequence[str]) -> bool:
    """Text above a number, or pandas' default titles."""
    counted = list(map(str, range(len(first))))
    if len(first) > 1 and list(first) in (counted, ["", *counted[:-1]]):
        return len(first) > 2 or not first[0]
    if any(_is_number(cell) and not cell.isalnum() for cell in first):  # such as 0.5, or -3
        return False
    pairs = zip(first, second or ["0"] * len(first), strict=False)
    is_text = [bool(above) and not _is_number(above) for above, below in pairs if _is_number(below)]
    return any(is_text) or not any(map(_is_number, first))


def _title(cell: str) -> str:
    return cell.lstrip("#").replace("_", " ").strip().casefold()


def _is_description(title: str) -> bool:
    return title in (*_LABEL_TITLES, *GROUP_KEYS) or bool(_CLOCK_TITLE.fullmatch(title))


def _first(titles: Sequence[str], keys: Sequence[str]) -> int | None:
    return next((titles.index(key) for key in keys if key in titles), None)


def _listed(cells: Sequence[str]) -> str:
    return ", ".join([*cells[:_TITLES_SHOWN], *["..."] * (len(cells) > _TITLES_SHOWN)])


def _column(path: Path, name: str, titles: Sequence[str], cells: Sequence[str]) -> int:
    if titles.count(_title(name)) == 1:
        return titles.index(_title(name))
    if name.isdecimal() and 0 < int(name) <= len(titles):
        return int(name) - 1
    raise InputError(
        f"{path}: no single column {name!r} among {_listed(cells)}. "
        "Give --columns by title, or by number from 1."
    )


class _Numbers:
    """Collects cells as float32, with either decimal mark but no guess at what `1,234` means."""

    def __init__(self, path: Path, titles: Sequence[str], delimiter: str) -> None:
        self._path, self._titles = path, titles
        self._values = array("f")
        self._has_points = False
        self._commas_are_decimal = delimiter == ";"
        self._first_comma: tuple[int, int, str] | None = None

    def add(self, line: int, row: Sequence[str], chosen: Sequence[int]) -> None:
        for at in chosen:
            cell = row[at]
            self._has_points |= "." in cell
            if "," in cell:
                self._first_comma = self._first_comma or (line, at, cell)
                self._commas_are_decimal |= not _MAY_BE_THOUSANDS.fullmatch(cell)
            try:
                value = float(cell.replace(",", ".")) if cell else math.nan
            except ValueError:
                raise self._error(line, at, cell, "is not a number. Correct it") from None
            if not -_LARGEST <= value <= _LARGEST:
                raise self._error(line, at, cell, "is empty, NaN or infinite. Fill it in")
            self._values.append(value)

    def values(self) -> np.ndarray:
        if self._first_comma and (self._has_points or not self._commas_are_decimal):
            problem = "may have a thousands separator. Save the numbers without any"
            raise self._error(*self._first_comma, problem)
        return np.frombuffer(self._values, np.float32)

    def _error(self, line: int, column: int, cell: str, problem: str) -> InputError:
        place = f"{self._path}, line {line}, column {self._titles[column]}"
        return InputError(f"{place}: {cell[:40]!r} {problem}.")
