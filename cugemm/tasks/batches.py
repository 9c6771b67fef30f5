"""Reading pictures a few ahead, in flat memory."""

import math
import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Executor, Future, ThreadPoolExecutor
from typing import Any, TypeVar

import numpy as np

from cugemm.tasks.pictures import PictureSource, is_on_gpu

# Enough pictures for a GPU to overlap copies with work, and few enough to keep memory flat.
_MOST_PICTURES = 32
_MOST_BYTES = 48 * 2**20
_MOST_DECODERS = 8

Item = TypeVar("Item")
Done = TypeVar("Done")


def is_full(pictures: Sequence[Any]) -> bool:
    size_bytes = sum(math.prod(each.shape) for each in pictures)
    return len(pictures) == _MOST_PICTURES or size_bytes > _MOST_BYTES


def map_ahead(
    threads: Executor, work: Callable[[Item], Done], items: Iterable[Item], ahead: int
) -> Iterator[Done]:
    """In order, with at most `ahead` items under way or unclaimed."""
    pending: deque[Future[Done]] = deque()
    for item in items:
        pending.append(threads.submit(work, item))
        while pending and (len(pending) >= ahead or pending[0].done()):
            yield pending.popleft().result()
    while pending:
        yield pending.popleft().result()


def _loaded(
    images: Iterable[PictureSource], load: Callable[[PictureSource], Any], threads: int | None
) -> Iterator[tuple[PictureSource, Any]]:
    """A list of paths is decoded on several threads."""
    paths = images if isinstance(images, Sequence) else ()
    if threads == 1 or len(paths) < 2 or not all(isinstance(x, str | os.PathLike) for x in paths):
        yield from ((image, load(image)) for image in images)
        return
    from cugemm.runtime.cpu.threads import usable_cores

    count = min(threads or usable_cores(), _MOST_DECODERS)
    with ThreadPoolExecutor(count, "cugemm-decoder") as decoders:
        yield from zip(paths, map_ahead(decoders, load, paths, count + 1), strict=True)


def picture_batches(
    images: Iterable[PictureSource], load: Callable[[PictureSource], Any], threads: int | None
) -> Iterator[tuple[list[PictureSource], list[Any]]]:
    """What each result should keep to draw on, and the loaded pictures."""
    sources: list[PictureSource] = []
    pictures: list[Any] = []
    may_be_refilled = not isinstance(images, Sequence)  # as a generator's frame may
    for image, picture in _loaded(images, load, threads):
        if may_be_refilled and isinstance(image, np.ndarray):
            picture = picture.copy()
        pictures.append(picture)
        sources.append(image if isinstance(image, str | os.PathLike) else picture)
        if is_full(pictures) or (may_be_refilled and is_on_gpu(picture)):
            yield sources, pictures
            sources, pictures = [], []
    if pictures:
        yield sources, pictures
