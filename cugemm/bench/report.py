"""The results of one comparison."""

from dataclasses import asdict, dataclass, field
from typing import Any

from cugemm.bench.entries import OURS

METRICS = {"map50": "mAP@0.5", "map": "mAP@0.5:0.95", "top1": "top-1", "macro_f1": "macro F1"}


@dataclass
class Row:
    """One entry's figures. Times are for a whole batch. What is not known is None."""

    name: str
    runtime: str
    precision: str
    device: str
    version: str | None = None
    runs: int = 0
    p50_ms: float | None = None
    p95_ms: float | None = None
    p99_ms: float | None = None
    samples_per_s: float | None = None
    cores_used: float | None = None  # CPU time over wall time, while it was timed
    cold_start_s: float | None = None
    peak_memory_mb: float | None = None
    file_mb: float | None = None
    energy_mj: float | None = None  # for one sample
    agreement: float | None = None  # with the float model, on the timed samples
    answers_differ: bool = False
    accuracy: dict[str, float | None] = field(default_factory=dict)  # by the keys of METRICS
    error: str | None = None

    @property
    def label(self) -> str:
        return self.name + " (failed)" * bool(self.error) + " (differs)" * self.answers_differ

    @property
    def remark(self) -> str:
        if self.error:
            return f"{self.name} failed. {self.error}"
        if self.answers_differ:
            return f"{self.name} differs from the float model, with {self.agreement:.0%} agreement."
        return ""


@dataclass(frozen=True)
class Gain:
    kernel: str  # the name of cugemm's row
    peer: str  # that of the fastest peer on the same device
    gain: float  # the peer's p50 over cugemm's


@dataclass(frozen=True)
class Report:
    inputs: dict[str, tuple[int, ...]]  # one sample of each
    batch: int
    threads: int
    machine: str
    notes: list[str]
    rows: list[Row]

    @property
    def gains(self) -> list[Gain]:
        """A peer whose answers differ counts too: better calibration might cost it no time."""
        timed = [(row.p50_ms, row) for row in self.rows if row.p50_ms]
        peers = sorted((each for each in timed if each[1].runtime != OURS), key=lambda x: x[0])
        found = []
        for ours_ms, ours in timed:
            rivals = [(time_ms, row) for time_ms, row in peers if row.device == ours.device]
            if ours.runtime == OURS and rivals:
                found.append(Gain(ours.name, rivals[0][1].name, rivals[0][0] / ours_ms))
        return found

    def remarks(self) -> list[str]:
        """What to say below the table."""
        gains = (
            f"{each.kernel} is {each.gain:.2f}x as fast as the fastest peer: {each.peer}."
            for each in self.gains
        )
        return [*gains, *filter(None, (row.remark for row in self.rows)), *self.notes]

    def record(self) -> dict[str, Any]:
        return asdict(self) | {"gains": [asdict(each) for each in self.gains]}


def figure(value: float | None) -> str:
    """To three significant digits, with no exponent."""
    if value is None:
        return "-"
    exponent = int(f"{value:.2e}".partition("e")[2])
    return f"{value:.{max(0, 2 - exponent)}f}"
