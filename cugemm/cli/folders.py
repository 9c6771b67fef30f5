"""`run` on many pictures: reading, inference and writing overlap, and a bad file stops nothing."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np

from cugemm.cli.job import Job
from cugemm.cli.outputs import Targets
from cugemm.cli.terminal import progress_bar
from cugemm.errors import InputError
from cugemm.tasks.batches import is_full
from cugemm.tasks.pictures import load_picture
from cugemm.tasks.records import Record


@dataclass
class _Entry:
    path: Path
    targets: Targets
    record: Record | None = None
    error: Exception | None = None

    def fail(self, error: Exception) -> None:
        # A traceback would keep the picture alive.
        self.error = MemoryError() if isinstance(error, MemoryError) else InputError(str(error))


def report_pictures(job: Job, pictures: Sequence[tuple[Path, Targets]]) -> None:
    entries = (_Entry(*each) for each in pictures)
    with progress_bar(len(pictures), "Pictures") as advance:
        for entry in job.workers.map(partial(_handle, job), entries):
            if entry.record:  # even if a file could not be written: the results are still good
                job.printer.print(entry.record)
            if entry.error:
                job.fail(entry.path, entry.error)
            else:
                job.finished += 1
            advance()


def _handle(job: Job, entries: list[_Entry]) -> list[_Entry]:
    loaded: list[_Entry] = []
    pictures: list[np.ndarray] = []
    for entry in entries:
        try:
            pictures.append(load_picture(entry.path))
            loaded.append(entry)
        except (InputError, MemoryError) as error:
            entry.fail(error)
        if pictures and (is_full(pictures) or entry is entries[-1]):
            _finish(job, loaded, pictures)
            loaded, pictures = [], []
    return entries


def _finish(job: Job, entries: list[_Entry], pictures: list[np.ndarray]) -> None:
    try:
        outcomes = job.examine([{"source": str(each.path)} for each in entries], pictures)
    except (InputError, MemoryError) as error:
        for entry in entries:
            entry.fail(error)
        return
    for entry, outcome in zip(entries, outcomes, strict=True):
        entry.record = outcome.record
        try:
            job.save(outcome, entry.targets)
        except (InputError, MemoryError) as error:
            entry.fail(error)
