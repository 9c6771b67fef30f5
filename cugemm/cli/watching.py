"""`run` on video files, streams and cameras."""

import re
from collections.abc import Collection, Iterator, Sequence
from contextlib import ExitStack
from datetime import UTC, datetime
from itertools import chain, islice
from pathlib import Path
from typing import Any, NamedTuple, Self

import click
import numpy as np

from cugemm.cli.job import Job
from cugemm.cli.outputs import Targets, writing
from cugemm.cli.signals import on_stop
from cugemm.cli.terminal import notice, progress_bar
from cugemm.errors import InputError
from cugemm.tasks.alarm import Alarm
from cugemm.tasks.live import LiveStream, Outage, Reconnected
from cugemm.tasks.recording import Recording, record
from cugemm.tasks.records import Record
from cugemm.tasks.video import Frame, Video, open_file

_MOST_PIXELS_UNDER_WAY = 2**27


class AlarmRule(NamedTuple):
    names: tuple[str, ...]  # none for every class
    needed: int
    window: int

    def class_ids(self, known: Sequence[str]) -> Collection[int]:
        folded = [name.strip().casefold() for name in known]
        wanted = {name.strip().casefold() for name in self.names}
        if unknown := sorted(wanted.difference(folded)):
            listed = ", ".join(known[:20]) + (", ..." if len(known) > 20 else "")
            raise InputError(f"--alarm: the model has no class {unknown[0]!r}. It has {listed}.")
        return {at for at, name in enumerate(folded) if name in wanted or not wanted}


def parse_alarm(_: click.Context, __: click.Parameter, text: str | None) -> AlarmRule | None:
    if text is None:
        return None
    if not (match := re.fullmatch(r"(?:(.+):)?\s*(\d{1,9})\s*/\s*(\d{1,9})", text.strip())):
        raise click.BadParameter(f"{text!r} is neither counts such as 4/6 nor fire,smoke:4/6.")
    try:
        alarm = Alarm(int(match[2]), int(match[3]))
    except InputError as error:
        raise click.BadParameter(str(error)) from None
    return AlarmRule(tuple(match[1].split(",")) if match[1] else (), alarm.needed, alarm.window)


class _Examined(NamedTuple):
    record: Record
    drawn: np.ndarray | None
    error: InputError | None


class _Watch:
    """One source's frames, in order, become lines, alarms and a labelled video."""

    def __init__(self, job: Job, name: str, targets: Targets, rule: AlarmRule | None) -> None:
        self._files = ExitStack()
        self._job, self._name, self._targets = job, name, targets
        self.alarm = rule and Alarm(rule.needed, rule.window)
        self._watched = rule.class_ids(job.session.names) if rule else ()
        self._recording: Recording | None = None
        self._is_recorded = targets.output is not None
        self.frames = 0
        self.error: InputError | None = None  # the first file that could not be written

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *failure: Any) -> None:
        self._files.__exit__(*failure)

    def examine(self, frames: list[Frame], facts: Record | None = None) -> list[_Examined]:
        """From any thread."""
        headings = [
            {"source": self._name, "frame": each.number, "time": round(each.time, 6)}
            | (facts or {})
            for each in frames
        ]
        outcomes = self._job.examine(headings, [each.picture() for each in frames])
        examined = []
        for frame, outcome in zip(frames, outcomes, strict=True):
            drawn = failure = None
            if self._is_recorded and outcome.result is not None:
                drawn = np.asarray(outcome.result.draw())
            if folder := self._targets.labels:
                try:
                    self._job.save(outcome, Targets(labels=folder / f"{frame.number:06}.txt"))
                except InputError as error:
                    failure = error
            examined.append(_Examined(outcome.record, drawn, failure))
        return examined

    def report(self, examined: _Examined, video: Video) -> None:
        record = examined.record
        self._job.printer.print(record)
        self.frames += 1
        self.error = self.error or examined.error
        if self.alarm:
            where = {
                key: record[key] for key in ("source", "frame", "time", "clock") if key in record
            }
            for event, class_id, seen in self.alarm.update(self._seen(record)):
                what = {"class_id": class_id, "name": self._job.session.names[class_id]}
                counts = {"seen": seen, "window": self.alarm.window}
                self._job.printer.print({"event": event} | where | what | counts)
        if examined.drawn is not None and self._is_recorded:
            self._record(examined.drawn, record["time"], video)

    def finish(self) -> None:
        """Complete the labelled video."""
        if self._recording and self._is_recorded and (path := self._targets.output):
            with writing(path):
                self._files.close()
            notice(f"Wrote {path}")
        if self.error:
            raise self.error

    def _seen(self, record: Record) -> Iterator[int]:
        found = record["detections"] if "detections" in record else record["top"][:1]
        confident = (each for each in found if "box" in each or each["score"] > self._job.conf)
        return (each["class_id"] for each in confident if each["class_id"] in self._watched)

    def _record(self, picture: np.ndarray, time_s: float, video: Video) -> None:
        """A full disk ends the recording, but must not end the watch."""
        path = self._targets.output
        assert path
        try:
            with writing(path), self._files.pop_all() as abandoned_on_error:
                if self._recording is None:
                    opened = record(path, video.rate, video.pixel_aspect)
                    self._recording = abandoned_on_error.enter_context(opened)
                self._recording.add(picture, time_s)
                self._files = abandoned_on_error.pop_all()
        except InputError as error:
            self._is_recorded, self.error = False, self.error or error
            notice(f"The labelled video is abandoned, and results go on. {error}")


def report_video(job: Job, path: Path, targets: Targets, rule: AlarmRule | None) -> None:
    """Every frame of a file."""
    with open_file(path) as video, _Watch(job, str(path), targets, rule) as watch:
        frames, workers = video.frames(), job.workers
        first = list(islice(frames, 1))
        pixels = max((each.stored.width * each.stored.height for each in first), default=1)
        ahead = workers.size + 2
        batch = max(1, min(workers.batch, _MOST_PIXELS_UNDER_WAY // (pixels * ahead)))
        with progress_bar(video.expected_frames or None, path.name) as advance:
            for examined in workers.map(watch.examine, chain(first, frames), batch, ahead):
                watch.report(examined, video)
                advance()
        watch.finish()
        video.check_whole()
    job.finished += 1


def report_stream(
    job: Job,
    source: str,
    output: Path | None,
    rule: AlarmRule | None,
    duration: float | None,
    give_up: float | None,
) -> bool:
    """Follow a stream or camera. However that ends, files are kept; returns whether by Ctrl-C."""
    with (
        LiveStream(source, duration, give_up) as stream,
        # An exception could strike halfway through a frame of the recording.
        on_stop(stream.stop),
        _Watch(job, stream.name, Targets(output), rule) as watch,
    ):
        try:
            _follow(job, stream, watch)
        except InputError as error:
            job.fail(stream.name, error)
        finally:
            if watch.frames:
                counts = f"dropped: {stream.dropped}, outages: {stream.outages}"
                notice(f"{stream.name}: frames done: {watch.frames}, {counts}.")
            try:
                watch.finish()
            except InputError as error:
                job.fail(stream.name, error)
    return stream.is_stopped


def _follow(job: Job, stream: LiveStream, watch: _Watch) -> None:
    for item in stream:
        clock = {"clock": datetime.now(UTC).isoformat(timespec="milliseconds")}
        when = {"source": stream.name, "time": round(item.time, 3)} | clock
        if isinstance(item, Outage):
            job.printer.print({"event": "outage"} | when | {"reason": item.reason})
            if watch.alarm:
                watch.alarm.interrupt()
        elif isinstance(item, Reconnected):
            job.printer.print(
                {"event": "reconnected"} | when | {"outage_s": round(item.outage_s, 3)}
            )
        else:
            assert stream.video
            (examined,) = watch.examine([item], clock | {"dropped": stream.dropped})
            watch.report(examined, stream.video)
