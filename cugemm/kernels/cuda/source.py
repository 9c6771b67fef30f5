"""A kernel's whole text: its constants, the shared headers and its .cu file."""

import re
from dataclasses import dataclass
from enum import IntEnum
from functools import cache
from importlib.resources import files

import numpy as np

from cugemm.kernels import constants
from cugemm.kernels.cuda import parameters
from cugemm.kernels.cuda.gpu import Engine
from cugemm.plan import UINT8, Activation, View

_HEADERS = ("common.cuh", "ptx.cuh", "arithmetic.cuh", "addressing.cuh")
_RESIDENT_THREADS = 1024  # fills a T4's SM, and leaves each thread 64 registers


class Format(IntEnum):
    """What a map holds."""

    BYTES = 0
    FLOATS = 1
    SUMS = 2  # int32, between the launches of an unfused convolution

    @staticmethod
    def of(view: View) -> "Format":
        return Format.BYTES if view.dtype == UINT8 else Format.FLOATS


@dataclass(frozen=True)
class Kernel:
    """One .cu file with its constants settled. Sizes and addresses come later, in a `Step`."""

    file: str
    name: str
    threads: int
    constants: tuple[tuple[str, int], ...]

    @staticmethod
    def of(file: str, threads: int = 256, *, name: str = "", **constants: int) -> "Kernel":
        """The constant `min_blocks` bounds the registers, so that this many blocks fit an SM."""
        constants = {"min_blocks": _RESIDENT_THREADS // threads, **constants}
        return Kernel(f"{file}.cu", name or file, threads, tuple(constants.items()))

    @property
    def text(self) -> str:
        own = _constants({"threads": self.threads, **dict(self.constants)})
        return f"#define KERNEL_NAME {self.name}\n{own}{_prelude()}{_read(self.file)}"


def _constants(values: dict[str, int]) -> str:
    """`tile_rows` becomes `kTileRows`."""
    return "".join(
        f"constexpr int k{''.join(map(str.capitalize, name.split('_')))} = {int(value)};\n"
        for name, value in values.items()
    )


@cache
def _read(file: str) -> str:
    # Includes are resolved here, so that the cache's key covers every line that is compiled.
    text = files(__package__).joinpath(file).read_text(encoding="utf-8")
    return re.sub(r'^#include "(.+)"$', lambda match: _read(match[1]), text, flags=re.MULTILINE)


@cache
def _prelude() -> str:
    choices = {each.name: each.value for kind in (Engine, Format, Activation) for each in kind}
    coefficients = "".join(
        f"#define {name} {', '.join(f'{float(x).hex()}f' for x in np.atleast_1d(values))}\n"
        for name, values in vars(constants).items()
        if name.isupper()
    )
    headers = "".join(map(_read, _HEADERS))
    return _constants(choices) + coefficients + parameters.declarations() + headers
