"""Memory for the kernels: aligned, safe to overread, and for large arrays in huge pages."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

import numpy as np

from cugemm.kernels.cpu.parameters import CACHE_LINE_BYTES, OVERREAD_BYTES

_HUGE_PAGE_BYTES = 2 << 20
_SLAB_BYTES = 32 << 20  # glibc maps this much afresh, and what stays untouched costs nothing
_LEAST_SLAB_ARRAY_BYTES = 64_000  # so that a tiny model takes no huge page

_unused_slab: ContextVar[np.ndarray | None] = ContextVar("unused_slab", default=None)


@contextmanager
def in_huge_pages() -> Iterator[None]:
    """Within it, large arrays are cut from shared slabs, so they should all live equally long.

    On Linux, NumPy asks for huge pages for arrays of 4 MiB or more. Few layers' weights are so
    large, and reading them from small pages keeps missing the TLB.
    """
    token = _unused_slab.set(np.empty(0, np.uint8))
    try:
        yield
    finally:
        _unused_slab.reset(token)


def aligned_empty(shape: int | tuple[int, ...], dtype: type | np.dtype = np.uint8) -> np.ndarray:
    """An array that starts on a cache line, so that no vector in it straddles two."""
    size_bytes = int(np.prod(shape)) * np.dtype(dtype).itemsize
    raw = _raw(size_bytes + CACHE_LINE_BYTES + OVERREAD_BYTES)
    return _from_multiple(raw, CACHE_LINE_BYTES)[:size_bytes].view(dtype).reshape(shape)


def _raw(size_bytes: int) -> np.ndarray:
    slab = _unused_slab.get()
    if slab is None or not _LEAST_SLAB_ARRAY_BYTES <= size_bytes <= _SLAB_BYTES:
        return np.empty(size_bytes, np.uint8)
    if len(slab) < size_bytes:
        slab = _from_multiple(np.empty(_SLAB_BYTES + _HUGE_PAGE_BYTES, np.uint8), _HUGE_PAGE_BYTES)
    _unused_slab.set(slab[size_bytes:])
    return slab[:size_bytes]


def _from_multiple(raw: np.ndarray, alignment_bytes: int) -> np.ndarray:
    return raw[-raw.ctypes.data % alignment_bytes :]
