"""Run `cugemm bench` on many models, and print a Markdown table with the smallest gain first.

Each line of LIST is a model, then optionally its calibration samples and its quantized file.
"""

import json
import shlex
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import product
from pathlib import Path
from typing import TextIO

import click

from cugemm.bench.contest import compare, prepare
from cugemm.bench.entries import OURS, PEERS, Rules
from cugemm.bench.report import Report, figure
from cugemm.bench.store import Store, open_store
from cugemm.bench.subject import open_subject
from cugemm.cli.terminal import notice

# To save time, a peer that is this far behind the fastest at batch 1 is left out of the model's
# later comparisons. The margin allows for the overhead of a call, which a batch spreads.
_FAR_BEHIND, _MARGIN_MS = 1.5, 0.3


def _far_behind(report: Report) -> list[str]:
    times_ms = {row.name: row.p50_ms for row in report.rows if row.p50_ms and row.runtime != OURS}
    most_ms = _FAR_BEHIND * min(times_ms.values(), default=0) + _MARGIN_MS
    return [name for name, time_ms in times_ms.items() if time_ms > most_ms]


def _reports(
    store: Store, rules: Rules, thread_counts: Sequence[int], batches: Sequence[int]
) -> Iterator[Report]:
    for batch, threads in product(sorted(batches), thread_counts):
        report = compare(store, replace(rules, threads=threads, batch=batch))
        if batch == 1:
            rules = replace(rules, left_out=[*rules.left_out, *_far_behind(report)])
        yield report


def table(results: dict[str, list[Report]]) -> str:
    """Times are those of the first setting, and a runtime's is that of its fastest row."""
    settings = next(iter(results.values()))
    runtimes = list(dict.fromkeys(row.runtime for row in settings[0].rows))

    def cells(name: str) -> list[str]:
        rows = sorted((x for x in results[name][0].rows if x.p50_ms), key=lambda x: x.p50_ms)
        fastest = (next((x for x in rows if x.runtime == each), None) for each in runtimes)
        times = [
            f"{figure(x.p50_ms)}{' (float)' * (x.precision != 'INT8')}" if x else "-"
            for x in fastest
        ]
        gains = [f"{x.gains[0].gain:.2f}x" if x.gains else "-" for x in results[name]]
        return [name, *times, *gains]

    def least_gain(name: str) -> float:
        return min((each.gain for report in results[name] for each in report.gains), default=0)

    header = ["Model", *(f"{PEERS.get(each, each)} (ms)" for each in runtimes)]
    header += [
        f"Gain: batch {x.batch}, {x.threads} thread{'s' * (x.threads > 1)}" for x in settings
    ]
    rule = ["---", *["---:"] * (len(header) - 1)]
    lines = (header, rule, *map(cells, sorted(results, key=least_gain)))
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


@click.command(help=__doc__, context_settings={"show_default": True})
@click.argument("listing", type=click.Path(exists=True, path_type=Path), metavar="LIST")
@click.option("--threads", "thread_counts", type=int, multiple=True, default=[1, 2])
@click.option("--batch", "batches", type=int, multiple=True, default=[1, 16])
@click.option("--kernel", default="cpu-int8")
@click.option("--peers", default="onnxruntime,openvino")
@click.option("--seconds", default=0.6, help="Of timing, for each row of each comparison.")
@click.option("--keep", type=Path, help="A folder in which to keep the quantized files.")
@click.option("--log", type=click.File("a"), help="Append each comparison here, as a JSON line.")
@click.option("--prepare", "only_prepare", is_flag=True, help="Fill --keep, and time nothing.")
def main(
    listing: Path,
    thread_counts: Sequence[int],
    batches: Sequence[int],
    kernel: str,
    peers: str,
    seconds: float,
    keep: Path | None,
    log: TextIO | None,
    only_prepare: bool,
) -> None:
    rules = Rules([kernel], peers.split(","), seconds=seconds)
    results: dict[str, list[Report]] = {}
    for line in filter(
        None, (shlex.split(x, comments=True) for x in listing.read_text().split("\n"))
    ):
        path, calibration, int8, *_ = *map(Path, line), None, None
        with (
            open_subject(path, calibration=calibration, int8=int8) as subject,
            open_store(subject, keep, lambda _: None) as store,
        ):
            if only_prepare:
                failures = [x for n in batches for x in prepare(store, replace(rules, batch=n))]
                notice(f"{path.stem}: {' '.join(failures) or 'ready'}")
                continue
            for report in _reports(store, rules, thread_counts, batches):
                results.setdefault(path.stem, []).append(report)
                notice(f"{path.stem}, batch {report.batch}, threads {report.threads}:")
                for remark in report.remarks():
                    notice(f"  {remark}")
                if log:
                    print(json.dumps({"model": str(path)} | report.record()), file=log, flush=True)
    if results:
        click.echo(table(results))


if __name__ == "__main__":
    main()
