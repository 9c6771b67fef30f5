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

    def _stream_after(self, earlier: set[int]) -> int:
        """The stream for a launch that must follow `earlier`: perhaps a new one."""
        lasts = self._last_on_stream
        # Following a launch that comes first anyway costs nothing.
        if free := [last for last in lasts if last in earlier]:
            return lasts.index(max(free))
        return len(lasts) if len(lasts) < _MOST_STREAMS else lasts.index(min(lasts))

    def _ancestors(self, launches: set[int]) -> set[int]:
        return set().union(*(self._before[launch] for launch in launches))

    def _add(self, needs: set[int]) -> None:
        index = len(self.streams)
        stream = self._stream_after(needs | self._ancestors(needs))
        if stream == self.stream_count:
            previous = set()
            self._last_on_stream.append(index)
        else:
            previous = {self._last_on_stream[stream]}
            self._last_on_stream[stream] = index
        implied = previous | self._ancestors(needs | previous)  # these need no event
        self.streams.append(stream)
        self.waits.append(sorted(needs - implied))
        self._before.append(needs | implied)
