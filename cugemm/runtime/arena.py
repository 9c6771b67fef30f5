"""Placing buffers in one block of memory, so that those never alive together share bytes."""

import operator
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass

from cugemm.plan import Buffer, View, round_up

ALIGNMENT_BYTES = 256


@dataclass(frozen=True)
class Arena:
    offsets_bytes: Mapping[Buffer, int]
    size_bytes: int

    def offset_bytes(self, view: View) -> int:
        return self.offsets_bytes[view.buffer] + view.channel_offset * view.dtype.itemsize


def lay_out(
    touched: Iterable[Iterable[View]],
    *,
    batch: int = 1,
    precedes: Callable[[int, int], bool] = operator.lt,
) -> Arena:
    """Place the buffers behind `touched`, which lists the views that each task reads or writes.

    `precedes(i, j)` says that task i always ends before task j starts. If it is never true,
    nothing is shared and every layer survives the run. A buffer holds `batch` samples in a row.
    """
    users: dict[Buffer, set[int]] = {}
    for task, views in enumerate(touched):
        for view in views:
            users.setdefault(view.buffer, set()).add(task)

    def dies_before(early: Buffer, late: Buffer) -> bool:
        return all(precedes(i, j) for i in users[early] for j in users[late])

    spans: dict[Buffer, tuple[int, int]] = {}
    for buffer in sorted(users, key=lambda buffer: -buffer.size_bytes):
        size = round_up(buffer.size_bytes * batch, ALIGNMENT_BYTES)
        taken = sorted(
            span
            for other, span in spans.items()
            if not (dies_before(other, buffer) or dies_before(buffer, other))
        )
        offset = 0
        for start, end in taken:
            if offset + size <= start:
                break
            offset = max(offset, end)
        spans[buffer] = (offset, offset + size)
    offsets = {buffer: start for buffer, (start, _) in spans.items()}
    return Arena(offsets, max((end for _, end in spans.values()), default=0))
