"""Where and how files are written."""

import hashlib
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


def _seal(path: Path, code: bytes) -> bytes:
    return hashlib.sha256(path.name.encode() + code).digest()


def write_cached(path: Path, code: bytes) -> None:
    """Keep compiled code behind a digest, since running a damaged or misplaced file can crash."""
    with atomic_write(path) as file:
        file.write(_seal(path, code) + code)


def read_cached(path: Path) -> bytes | None:
    """What `write_cached` kept under this name, if it is still whole."""
    try:
        content = path.read_bytes()
    except OSError:
        return None
    seal, code = content[:32], content[32:]
    return code if seal == _seal(path, code) else None
