"""Options that several commands share."""

import re
from pathlib import Path

import click

from cugemm.runtime.backends import KERNELS

# Readers and writers check paths themselves, so that Python callers get the same messages.
PATH = click.Path(path_type=Path, readable=False)


def _size(_: click.Context, __: click.Parameter, text: str | None) -> tuple[int, int] | None:
    if text is None:
        return None
    if not (match := re.fullmatch(r"([1-9]\d{0,5})(?:[x, ]+([1-9]\d{0,5}))?", text.lower())):
        raise click.BadParameter(f"{text!r} is neither a side such as 640 nor HEIGHTxWIDTH.")
    return (int(match[1]), int(match[2] or match[1]))


kernel_option = click.option(
    "--kernel",
    type=click.Choice(KERNELS),
    default="auto",
    metavar="NAME",
    help=f"One of {', '.join(KERNELS)}. The default, auto, is the fastest that works here.",
)
threads_option = click.option(
    "--threads",
    type=click.IntRange(min=1),
    metavar="N",
    help="CPU threads. The default is every usable core.",
)
imgsz_option = click.option(
    "--imgsz",
    callback=_size,
    metavar="SIZE",
    help="The network's input: 640, or 384x640 as height x width. The default is the model's own.",
)
json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON in place of text.")
