"""Where and how files are written."""

import os
import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO


@contextmanager
def atomic_write(path: Path) -> Iterator[BinaryIO]:
    """Open a file that appears at `path` only once it is whole."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{secrets.token_hex(8)}.partial")
    try:
        with partial.open("xb") as file:
            yield file
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def cache_folder() -> Path:
    """The user's folder for compiled kernels and tuning results; it may not exist yet."""
    if chosen := os.environ.get("CUGEMM_CACHE_DIR"):
        return Path(chosen)
    # Not at the top: `make gpu-check` sets the variable, and runs where nothing can be installed.
    from platformdirs import user_cache_path

    return user_cache_path("cugemm")
