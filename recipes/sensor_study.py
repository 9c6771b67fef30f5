"""Shrink an activity classifier by distillation, PTQ and QAT, over several seeds.

python -m recipes.sensor_study har/ -o work/sensor

The folder holds train.npz and test.npz, each with x [N, 6, 128], y, subject and names.
"""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np
import torch
from matplotlib.figure import Figure
from scipy import stats

from cugemm.bench.chart import bars
from cugemm.bench.contest import compare
from cugemm.bench.entries import Rules
from cugemm.bench.report import Report, figure
from cugemm.bench.store import open_store
from cugemm.bench.subject import open_subject
from cugemm.compress.comparison import cpu_session
from cugemm.compress.costs import count_parameters
from cugemm.graph.model import load_model
from cugemm.tasks.confusion import Confusion
from recipes import studies
from recipes.sensor_models import Trial, Windows

STUDENT, DISTILLED = "Student", "Distilled student"
PTQ, QAT = "Distilled, INT8 by PTQ", "Distilled, INT8 by QAT"
PUBLISHED = {"Teacher": 0.90, STUDENT: 0.69, DISTILLED: 0.76, PTQ: 0.72, QAT: 0.74}


@dataclass
class Row:
    """One kind of model, with an entry for each seed."""

    paths: list[Path] = field(default_factory=list)
    confusions: list[Confusion] = field(default_factory=list)

    def add(self, path: Path, test: Windows) -> None:
        with cpu_session(load_model(path), threads=1) as session:
            predicted = session.run(test.x)[0].argmax(axis=1)
        self.paths.append(path)
        self.confusions.append(Confusion.of(test.y, predicted, len(test.names)))

    @property
    def f1(self) -> np.ndarray:
        return np.array([each.macro_f1 for each in self.confusions])


def half_width(values: np.ndarray) -> float:
    """Of the mean's 95% interval, by Student's t."""
    return float(stats.t.ppf(0.975, len(values) - 1) * stats.sem(values))


def trained_rows(trials: Sequence[Trial], test: Windows) -> dict[str, Row]:
    rows: dict[str, Row] = defaultdict(Row)
    for trial in trials:
        teacher, student = trial.teacher(), trial.student()
        distilled = trial.student(teacher)
        paths = {"Teacher": teacher, STUDENT: student, "Student, INT8 by PTQ": trial.ptq(student)}
        paths |= {DISTILLED: distilled, PTQ: trial.ptq(distilled), QAT: trial.qat(distilled)}
        for name, path in paths.items():
            rows[name].add(path, test)
        harder = replace(
            trial, windows=trial.windows.without_gravity(), folder=trial.folder / "no-gravity"
        )
        path = harder.ptq(harder.student())
        rows["Gravity removed: student, INT8 by PTQ"].add(path, test.without_gravity())
    return rows


def timed(rows: Mapping[str, Row], trial: Trial, seconds: float) -> Report:
    """`cugemm bench` on the first seed's QAT model. The peer also gets its float form."""
    windows = trial.folder / "windows.npy"
    np.save(windows, trial.windows.x[~trial.is_validation])
    exact, int8 = rows[DISTILLED].paths[0], rows[QAT].paths[0]
    with (
        open_subject(exact, int8=int8, calibration=windows) as subject,
        open_store(subject, None, lambda _: None) as store,
    ):
        report = compare(store, Rules(["cpu-int8"], ["onnxruntime"], threads=1, seconds=seconds))
    if any(row.error for row in report.rows):
        raise SystemExit("\n".join(report.remarks()))
    return report


def accuracy_text(rows: Mapping[str, Row]) -> str:
    def cells(name: str, row: Row) -> list[object]:
        return [
            name,
            f"{count_parameters(load_model(row.paths[0])):,}",
            f"{row.paths[0].stat().st_size / 1024:.1f}",
            f"{row.f1.mean():.3f} ± {half_width(row.f1):.3f}",
            f"{row.f1.min():.3f}",
            f"{PUBLISHED[name]:.2f}" if name in PUBLISHED else "",
        ]

    def gain(after: str, before: str) -> str:
        changes = rows[after].f1 - rows[before].f1
        return f"{changes.mean():+.3f} ± {half_width(changes):.3f}"

    header = ["Model", "Parameters", "File (KiB)", "Macro F1", "Worst seed", "Published"]
    pairs = zip(rows[QAT].paths, rows[PTQ].paths, strict=True)
    kept = sum(first.read_bytes() == second.read_bytes() for first, second in pairs)
    return (
        f"{studies.table(header, (cells(*each) for each in rows.items()))}\n\n"
        f"Seed by seed, distillation changes macro F1 by {gain(DISTILLED, STUDENT)}, PTQ by "
        f"{gain(PTQ, DISTILLED)},\nand QAT by {gain(QAT, PTQ)} against PTQ. In {kept} of "
        f"{len(rows[QAT].paths)} seeds QAT did no better on the validation\nsubjects, and kept PTQ."
    )


def confusion_text(row: Row, names: Sequence[str]) -> str:
    matrix = np.sum([each.matrix for each in row.confusions], axis=0)
    lines = ([name, *counts] for name, counts in zip(names, matrix.tolist(), strict=True))
    heading = "The QAT row's confusion matrix, summed over the seeds:"
    return f"{heading}\n\n{studies.table(['True, by predicted', *names], lines)}"


def speed_text(report: Report) -> str:
    lines = [
        [
            f"{row.name} ({row.version})",
            *(figure(1000 * time_ms) for time_ms in (row.p50_ms, row.p95_ms, row.p99_ms)),
            *map(figure, (row.cold_start_s, row.peak_memory_mb, row.file_mb * 1e6 / 1024)),
        ]
        for row in report.rows
    ]
    header = ["Runtime", "p50 (µs)", "p95", "p99", "Cold start (s)", "Peak (MB)", "File (KiB)"]
    return (
        f"{studies.table(header, lines)}\n\n"
        f"At p50, cugemm is {report.gains[0].gain:.2f}x as fast as the fastest of the others. "
        f"CPU: {report.machine}."
    )


def chart(rows: Mapping[str, Row], report: Report) -> Figure:
    drawing = Figure((10, 3.4), layout="constrained")
    left, right = drawing.subplots(1, 2, width_ratios=(2, 1))
    for at, (name, row) in enumerate(rows.items()):
        colour = studies.INT8_COLOUR if "INT8" in name else studies.FLOAT_COLOUR
        left.errorbar(row.f1.mean(), at, xerr=half_width(row.f1), fmt="o", color=colour, capsize=3)
    places = [list(rows).index(name) for name in PUBLISHED]
    left.plot(list(PUBLISHED.values()), places, "x", color=studies.OTHER_COLOUR)
    left.legend(left.lines[-1:], ["Published, without gravity"], loc="upper left", fontsize="small")
    left.set_yticks(range(len(rows)), list(rows))
    left.set(
        title="Macro F1 on the test subjects, with 95% intervals", ylim=(len(rows) - 0.5, -0.5)
    )
    left.spines[["top", "right"]].set_visible(False)
    left.grid(alpha=0.3)
    times = report.rows
    colours = [
        studies.FLOAT_COLOUR if x.precision == "float" else studies.INT8_COLOUR for x in times
    ]
    bars(right, "p50 (µs)", [1000 * row.p50_ms for row in times], colours)
    right.set_yticks(range(len(times)), [row.name for row in times])
    return drawing


def main(arguments: Sequence[str] | None = None) -> None:
    parser = studies.parser_for(__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--seeds", type=int, default=5, choices=range(2, 101), metavar="N")
    parser.add_argument("--effort", type=float, default=1, help="a factor on all epochs")
    parser.add_argument("--timing-seconds", type=float, default=2, help="for each runtime")
    given = parser.parse_args(arguments)
    torch.set_num_threads(1)  # More only slow networks this small, and change their sums.
    train, test = (Windows.read(given.data / f"{split}.npz") for split in ("train", "test"))
    trials = [
        Trial(train, seed, given.work / f"seed{seed}", given.effort, given.device)
        for seed in range(given.seeds)
    ]
    rows = trained_rows(trials, test)
    times = timed(rows, trials[0], given.timing_seconds)
    parts = [accuracy_text(rows), confusion_text(rows[QAT], test.names), speed_text(times)]
    studies.publish("sensor-study", "\n\n".join(parts), chart(rows, times), given.work, given.docs)


if __name__ == "__main__":
    main()
