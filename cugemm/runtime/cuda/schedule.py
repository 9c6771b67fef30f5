"""Putting independent launches on different streams."""

from collections.abc import Sequence

from cugemm.kernels.cuda.launch import Launch
from cugemm.plan import Buffer, View

_MOST_STREAMS = 6


class Schedule:
    """For each launch, its stream and the launches on other streams that it waits for."""

    def __init__(self, launches: Sequence[Launch]) -> None:
        self.streams: list[int] = []
        self.waits: list[list[int]] = []
        self._before: list[set[int]] = []
        self._last_on_stream: list[int] = []
        written: dict[Buffer, list[tuple[int, View]]] = {}
        for index, launch in enumerate(launches):
            # Each channel is written once, so a launch needs only the writers of what it reads.
            self._add(
                {
                    writer
                    for view in launch.reads
                    for writer, part in written.get(view.buffer, ())
                    if part.overlaps(view)
                }
            )
            for view in launch.writes:
                written.setdefault(view.buffer, []).append((index, view))

    @property
    def stream_count(self) -> int:
        return len(self._last_on_stream)

    def precedes(self, early: int, late: int) -> bool:
        """Whether one launch always ends before the other starts."""
        return early in self._before[late]

    def _add(self, needs: set[int]) -> None:
        index, lasts = len(self.streams), self._last_on_stream
        before = needs.union(*(self._before[need] for need in needs))
        # Following a launch that comes first anyway costs nothing.
        if free := [last for last in lasts if last in before]:
            stream = lasts.index(max(free))
        elif len(lasts) < _MOST_STREAMS:
            stream = len(lasts)
        else:
            stream = lasts.index(min(lasts))
        previous = set(lasts[stream : stream + 1])
        lasts[stream : stream + 1] = [index]
        implied = previous.union(*(self._before[other] for other in needs | previous))
        self.streams.append(stream)
        self.waits.append(sorted(needs - implied))
        self._before.append(needs | implied)
