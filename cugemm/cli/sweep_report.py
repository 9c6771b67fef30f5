"""What `cugemm sweep` measured, as tables, records, CSV and a heat map."""

import csv
import io
from collections.abc import Sequence
from typing import Any

import numpy as np

from cugemm.cli.outputs import as_csv_text
from cugemm.cli.terminal import printable, say, say_table
from cugemm.kernels.cuda.tiles import BLOCKS
from cugemm.runtime.cuda import CudaBackend, cublas
from cugemm.runtime.cuda.sweep import Result

_LONGEST_LABEL = 40


def _label(result: Result) -> str:
    more = f" (+{len(result.names) - 1})" if len(result.names) > 1 else ""
    return printable(result.names[0])[:_LONGEST_LABEL] + more


def records(results: Sequence[Result]) -> list[dict[str, Any]]:
    return [
        {
            "layer": name,
            **dict(zip("mnk", result.shape.mnk, strict=True)),
            "tile": str(tile),
            "ms": time_ms,
            "gmacs": result.macs / time_ms / 1e6,
            "default": tile == result.default,
            "winner": tile == result.winner,
        }
        for result in results
        for name in result.names
        for tile, time_ms in result.times_ms.items()
    ]


def say_results(results: Sequence[Result]) -> None:
    rows, totals = [], np.zeros(2)
    for result in results:
        times = np.array([result.times_ms[result.default], result.times_ms[result.winner]])
        totals += len(result.names) * times
        texts = [_label(result), "x".join(map(str, result.shape.mnk))]
        texts += [str(result.default), str(result.winner)]
        numbers = [*times * 1000, result.macs / times[1] / 1e6]
        rows.append(texts + [f"{number:.1f}" for number in numbers])
    rows.append(["all layers", "", "", "", *(f"{total * 1000:.1f}" for total in totals), ""])
    header = ["layer", "MxNxK", "default", "winner", "default us", "winner us", "GMAC/s"]
    say_table(header, rows, text_columns=4)


def say_comparisons(comparisons: Sequence[cublas.Comparison]) -> None:
    rows = [
        [
            f"{each.m}x{each.n}x{each.k}",
            f"{each.ours_ms:.3f}",
            f"{each.cublas_ms:.3f}",
            f"{each.cublas_ms / each.ours_ms:.0%}",
            f"{each.largest_difference:.1e}",
        ]
        for each in comparisons
    ]
    if rows:
        say()
        say_table(["MxNxK", "ms", "cuBLAS ms", "of its speed", "difference"], rows)


def as_csv(results: Sequence[Result], backend: CudaBackend) -> bytes:
    rows, text = records(results), io.StringIO()
    writer = csv.DictWriter(text, ["device", "kernel", *rows[0]])
    writer.writeheader()
    for record in rows:
        where = {"device": backend.gpu.name, "kernel": backend.name}
        writer.writerow(where | record | {"layer": as_csv_text(record["layer"])})
    return text.getvalue().encode()


def heat_map(results: Sequence[Result], title: str) -> bytes:
    """Layers by blocks, coloured by each block's best time over the layer's best."""
    from matplotlib.figure import Figure

    blocks = [b for b in BLOCKS if any(t.block == b for each in results for t in each.times_ms)]
    times_us = np.full((len(results), len(blocks)), np.nan)
    for row, result in zip(times_us, results, strict=True):
        for tile, time_ms in result.times_ms.items():
            column = blocks.index(tile.block)
            row[column] = np.fmin(row[column], time_ms * 1000)
    size = (6 + 0.5 * len(blocks), 2.5 + 0.25 * len(results))
    figure = Figure(figsize=size, layout="constrained")
    axes = figure.subplots()
    ratios = times_us / np.nanmin(times_us, axis=1, keepdims=True)
    image = axes.imshow(ratios, cmap="YlOrRd", vmin=1, vmax=2, aspect="auto")
    for (row, column), time_us in np.ndenumerate(times_us):
        if not np.isnan(time_us):
            axes.text(column, row, f"{time_us:.1f}", ha="center", va="center", fontsize=7)
    axes.set_xticks(range(len(blocks)), list(map(str, blocks)), rotation=60)
    axes.set_yticks(range(len(results)), list(map(_label, results)), parse_math=False)
    axes.set_xlabel("pixels x channels / warps; cells in microseconds")
    figure.suptitle(title, parse_math=False)
    figure.colorbar(image, label="time over the layer's best", extend="max")
    picture = io.BytesIO()
    figure.savefig(picture, format="png", dpi=110)
    return picture.getvalue()
