"""Bar charts. Importing this needs matplotlib."""

import io
from collections.abc import Sequence

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from cugemm.bench.entries import OURS
from cugemm.bench.report import METRICS, Report, figure

_OUR_COLOUR, _PEER_COLOUR = "#d55e00", "#0072b2"


def bars(axes: Axes, title: str, values: Sequence[float | None], colours: Sequence[str]) -> None:
    """One labelled bar for each value, from the top down."""
    lengths = [value or 0 for value in values]
    drawn = axes.barh(range(len(values)), lengths, 0.6, color=colours)
    axes.bar_label(drawn, [figure(value) for value in values], padding=3)
    limits = {"xlim": (0, 1.25 * max(lengths) or 1), "ylim": (len(values) - 0.5, -0.5)}
    axes.set(title=title, xticks=[], **limits)
    axes.spines[["top", "right", "bottom"]].set_visible(False)
    axes.tick_params(left=False)


def chart(report: Report, title: str, file_format: str) -> bytes:
    """A panel for each figure that is known."""
    rows = report.rows
    panels = {
        "p50 (ms)": [row.p50_ms for row in rows],
        "Cold start (s)": [row.cold_start_s for row in rows],
        "Peak memory (MB)": [row.peak_memory_mb for row in rows],
        "File (MB)": [row.file_mb for row in rows],
        "Energy (mJ)": [row.energy_mj for row in rows],
        **{label: [row.accuracy.get(key) for row in rows] for key, label in METRICS.items()},
    }
    panels = {label: values for label, values in panels.items() if any(values)} or panels
    drawing = Figure((3 + 2.2 * len(panels), 1.1 + 0.3 * len(rows)), layout="constrained")
    drawing.suptitle(title, parse_math=False, fontsize="medium")
    (every_axes,) = drawing.subplots(1, len(panels), sharey=True, squeeze=False)
    colours = [_OUR_COLOUR if row.runtime == OURS else _PEER_COLOUR for row in rows]
    for axes, (label, values) in zip(every_axes, panels.items(), strict=True):
        bars(axes, label, values, colours)
    every_axes[0].set_yticks(range(len(rows)), [row.label for row in rows])
    content = io.BytesIO()
    drawing.savefig(content, format=file_format, dpi=150)
    return content.getvalue()
