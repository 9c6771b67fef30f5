"""Text files as editors, shells and spreadsheets save them."""

import codecs
import io
import re
from collections.abc import Iterable, Iterator
from itertools import chain
from pathlib import Path

from cugemm.errors import InputError

MAX_YAML_BYTES = 2**20
MAX_YAML_DEPTH = 64
MAX_LINE_CHARACTERS = 2**20

_BLOCK_CHARACTERS = 2**16
_WINDOWS_LETTERS = "cugemm.windows-1252"
# What editors and web pages put in place of plain spaces and signs, and marks that joining leaves.
_PLAIN = str.maketrans("\xa0\u2212", " -", "\u200b\x1a")
_CURLY_QUOTES = re.compile(
    r"(?<![^\s\[{,:])([\u2018\u201c])([^\u2018\u201c]*?)[\u2019\u201d](?![^\s\]},:])"
)
_DOUBLE_QUOTED = re.compile(r'(?<=[\s\[,:])"(?:[^"\\]|\\.)*"')
_LETTER_CODE = r"x[\da-fA-F]{2}|u[\da-fA-F]{4}|U[\da-fA-F]{8}"


def _as_windows_letters(error: UnicodeError) -> tuple[str, int]:
    assert isinstance(error, UnicodeDecodeError)
    return error.object[error.start : error.end].decode("cp1252", "replace"), error.end


codecs.register_error(_WINDOWS_LETTERS, _as_windows_letters)


def blocks_of(path: Path, advice: str) -> Iterator[str]:
    """Runs of whole lines, from UTF-8, UTF-16 with a byte order mark, or Windows-1252."""
    try:
        with path.open("rb") as file:
            is_wide = file.peek(2).startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
            with io.TextIOWrapper(file, "utf-16" if is_wide else "utf-8", _WINDOWS_LETTERS) as text:
                while block := text.read(_BLOCK_CHARACTERS):
                    last_start = block.rfind("\n") + 1
                    block += text.readline(MAX_LINE_CHARACTERS + 1)
                    if "\0" in block:
                        raise InputError(f"{path}: not a text file. {advice}")
                    if len(block) - last_start > MAX_LINE_CHARACTERS:
                        raise InputError(f"{path}: a line is past the 1 MiB limit. {advice}")
                    yield block.replace("\ufeff", "").rstrip("\x1a")
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}. {advice}") from None


def lines_in(blocks: Iterable[str]) -> Iterator[str]:
    """Each line with its end."""
    return chain.from_iterable(map(io.StringIO, blocks))


def plain(text: str) -> str:
    return text if text.isascii() else text.translate(_PLAIN)


def text_lines(path: Path, *, comments: bool = True) -> Iterator[tuple[int, str]]:
    """The lines that say something, with their numbers."""
    lines = lines_in(blocks_of(path, "Give a readable text file."))
    for number, line in enumerate(lines, start=1):
        if (line := line.strip()) and not (comments and line.startswith("#")):
            yield number, line


def yaml_text(path: Path, advice: str) -> str:
    """The file's text within the limits, with the slips that YAML would refuse or misread mended.

    Those are tabs, curly quotes, and backslashes between double quotes.
    """
    lines, size_bytes, depth = [], 0, 0
    for line in lines_in(blocks_of(path, advice)):
        if (size_bytes := size_bytes + len(line.encode())) > MAX_YAML_BYTES:
            raise InputError(f"{path}: larger than the 1 MiB limit for YAML. {advice}")
        # PyYAML's time grows with the square of the depth.
        for bracket in re.findall(r"[][{}]", line):
            if (depth := max(0, depth + (1 if bracket in "[{" else -1))) > MAX_YAML_DEPTH:
                raise InputError(f"{path}: brackets nest over {MAX_YAML_DEPTH} deep. {advice}")
        line = _CURLY_QUOTES.sub(_straight, plain(line).expandtabs(4))
        lines.append(_DOUBLE_QUOTED.sub(_escaped, line))
    return "".join(lines)


def _straight(quoted: re.Match[str]) -> str:
    quote = "'" if quoted[1] == "\u2018" else '"'
    return quote + quoted[2] + quote


def _escaped(quoted: re.Match[str]) -> str:
    r"""YAML wants "C:\\new" and "model\\.1", but whoever writes one backslash means the same."""
    return re.sub(rf'(\\(?:[\\"]|{_LETTER_CODE}))|\\(?=.)', lambda at: at[1] or r"\\", quoted[0])
