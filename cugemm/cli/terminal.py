"""Results go to standard output; notices and progress go to standard error."""

import json
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, TypeVar

import click

from cugemm.tasks.addresses import hide_passwords

Item = TypeVar("Item")

_JSON = json.JSONEncoder(check_circular=False, default=lambda array: array.tolist())


def printable(text: str) -> str:
    """One line in which a file or class name cannot act on the terminal."""
    if text.isprintable():
        return text
    return "".join(each if each.isprintable() else ascii(each)[1:-1] for each in text)


def say(line: str = "") -> None:
    click.echo(printable(line))


def say_json(record: dict[str, Any]) -> None:
    sys.stdout.write(_JSON.encode(record) + "\n")
    sys.stdout.flush()


def say_table(header: Sequence[str], rows: Iterable[Sequence[str]], text_columns: int = 1) -> None:
    """The first columns are aligned left, and the numbers after them right."""
    lines = [[printable(cell) for cell in row] for row in (header, *rows)]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    for line in lines:
        cells = (
            cell.ljust(widths[index]) if index < text_columns else cell.rjust(widths[index])
            for index, cell in enumerate(line)
        )
        say("  ".join(cells).rstrip())


def notice(line: str) -> None:
    click.echo(printable(hide_passwords(line)), err=True)


def describe(error: Exception) -> str:
    if isinstance(error, MemoryError):
        return "Out of memory. Use a smaller --imgsz or picture, or close other programs."
    if isinstance(error, OSError):
        place = f"{error.filename}: " if error.filename else ""
        return f"{place}{error.strerror or error}. Check the path, its permissions and free space."
    return str(error)


@contextmanager
def progress_bar(total: int | None, label: str) -> Iterator[Callable[[], None]]:
    """Gives a call that counts one more. Lines that are printed meanwhile appear above the bar."""
    if not sys.stderr.isatty() or total == 1:
        yield lambda: None
        return
    from rich import progress
    from rich.console import Console

    with progress.Progress(
        progress.TextColumn("{task.description}", markup=False),
        progress.BarColumn(),
        progress.MofNCompleteColumn(),
        progress.TimeRemainingColumn(),
        console=Console(stderr=True, soft_wrap=True),
        transient=True,
        redirect_stdout=sys.stdout.isatty(),  # Results that are piped must stay in the pipe.
    ) as bar:
        task = bar.add_task(printable(label), total=total)
        yield lambda: bar.advance(task)


def with_progress(items: Iterable[Item], total: int, label: str) -> Iterator[Item]:
    """The items, behind a progress bar if standard error is a terminal."""
    if not sys.stderr.isatty():
        return iter(items)
    from rich.console import Console
    from rich.progress import track

    return iter(track(items, label, total, console=Console(stderr=True), transient=True))
