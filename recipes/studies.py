"""What the studies share: stages that are done once, and writing up."""

import argparse
import json
import sys
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

from matplotlib import rc_context
from matplotlib.figure import Figure

from cugemm.compress.comparison import ALL_INT8, training_samples
from cugemm.compress.data import TrainingData
from cugemm.files import atomic_write
from cugemm.graph.export import to_onnx
from cugemm.graph.model import Model
from cugemm.quantize.options import Options
from cugemm.quantize.quantizer import Quantization, quantize_model

FLOAT_COLOUR, INT8_COLOUR, OTHER_COLOUR = "#0072b2", "#d55e00", "#777777"


def parser_for(description: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        description=description, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument(
        "-o",
        "--work",
        type=Path,
        required=True,
        help="for models and results; what is there is reused, but latency is always measured",
    )
    parser.add_argument("--device", default="auto", help="to train on: cpu, cuda or cuda:N")
    parser.add_argument("--docs", type=Path, help="a folder whose studies.md and chart to update")
    return parser


def write(path: Path, content: bytes) -> None:
    with atomic_write(path) as file:
        file.write(content)


def model_stage(path: Path, make: Callable[[], Model]) -> Path:
    if not path.exists():
        print(f"Making {path}", file=sys.stderr, flush=True)
        write(path, to_onnx(make()).SerializeToString())
    return path


def json_stage(path: Path, make: Callable[[], Any]) -> Any:
    if not path.exists():
        write(path, json.dumps(make()).encode())
    return json.loads(path.read_bytes())


def all_int8(model: Model, data: TrainingData, **options: Any) -> Quantization:
    """With no layer promoted to int16."""
    return quantize_model(model, training_samples(data), Options(rules=ALL_INT8, **options))


def table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    rule = ["---", *["---:"] * (len(header) - 1)]
    return "\n".join(f"| {' | '.join(map(str, row))} |" for row in (header, rule, *rows))


def publish(name: str, text: str, chart: Figure, work: Path, docs: Path | None) -> None:
    """The docs' page holds the text between two comments with the study's name."""
    print(text)
    write(work / f"{name}.md", f"{text}\n".encode())
    for folder in filter(None, (work, docs)):
        fixed = {"svg.fonttype": "none", "svg.hashsalt": name}
        with rc_context(fixed), atomic_write(folder / f"{name}.svg") as file:  # type: ignore[arg-type]
            chart.savefig(file, format="svg", metadata={"Date": None, "Creator": None})
    if docs:
        page, mark = docs / "studies.md", f"<!-- {name} -->"
        before, _, after = page.read_text("utf-8").split(mark)
        picture = f"![Chart of the results above]({name}.svg)"
        write(page, f"{before}{mark}\n{text}\n\n{picture}\n{mark}{after}".encode())
