"""Quantize the reference models with default settings, and score each beside its float form.

    python benchmarks/accuracy.py ../shared --work accuracy

The first folder holds `models/` and `data/`. A model that it lacks is looked for in `--work`, and
else skipped. Exits with 1 if a model keeps less than its bar.
"""

import json
import sys
import time
from pathlib import Path
from typing import NamedTuple

import click

import cugemm
from cugemm.cli.terminal import notice, say_table
from cugemm.quantize.grids import METHODS
from cugemm.tasks.evaluation import DetectorScores, evaluate
from cugemm.tasks.labelled import open_labelled


class Case(NamedTuple):
    model: str
    calibration: str
    data: str
    splits: tuple[str, ...]
    bar: float  # the share of the float score to keep


_FIRE = ("fire/data.yaml", ("test", "valid"), 0.995)
_COCO = ("coco/images/train", "coco/data.yaml", ("val",), 0.99)
_IMAGENET = ("imagenet/calibration", "imagenet/val", ())
CASES = {
    "fire": Case("fire_yolov8n", "fire/train/images", *_FIRE),
    "yolov8n": Case("coco_yolov8n", *_COCO),
    "yolov5n": Case("coco_yolov5n_fp16", *_COCO),
    "yolo11n": Case("coco_yolo11n_320", *_COCO),
    "resnet18": Case("resnet18", *_IMAGENET, 0.99),
    "resnet50": Case("resnet50", *_IMAGENET, 0.99),
    "mobilenetv3": Case("mobilenetv3_small", *_IMAGENET, 0.98),
    # With no fire to calibrate on, the bar is only that the fires are not lost.
    "fire-on-coco": Case("fire_yolov8n", "coco/images/train", *_FIRE[:2], 0.97),
    "fire-on-traffic": Case("fire_yolov8n", "video/car-detection.mp4", *_FIRE[:2], 0.97),
}


def score(path: Path, kernel: str, case: Case, data: Path) -> tuple[str, float]:
    with (
        cugemm.load(path, kernel) as session,
        open_labelled(data / case.data, session.model, case.splits) as labelled,
    ):
        scores = evaluate(session, labelled)
    if isinstance(scores, DetectorScores) and case.data == _FIRE[0]:
        return "mAP@0.5", scores.overall.ap50 or 0.0
    return scores.metric, scores.main or 0.0


@click.command()
@click.argument("shared", type=click.Path(exists=True, file_okay=False, path_type=Path))
@click.option(
    "--work",
    type=click.Path(file_okay=False, path_type=Path),
    required=True,
    help="A folder for the INT8 files, and for the float scores, which are reused.",
)
@click.option("--case", "names", type=click.Choice(list(CASES)), multiple=True)
@click.option("--method", type=click.Choice(METHODS))
@click.option("--symmetric", is_flag=True)
def main(shared: Path, work: Path, names: tuple[str, ...], **options: object) -> None:
    work.mkdir(parents=True, exist_ok=True)
    rows, data, missed = [], shared / "data", False
    for name in names or CASES:
        case = CASES[name]
        places = [folder / f"{case.model}.onnx" for folder in (shared / "models", work)]
        if (model := next(filter(Path.exists, places), None)) is None:
            notice(f"Skipped {name}: there is no {' or '.join(map(str, places))}.")
            continue
        int8 = work / f"{name}.int8.onnx"
        if not (known := work / f"{case.model}.float.json").exists():
            known.write_text(json.dumps(score(model, "simd-fp32", case, data)))
        metric, wanted = json.loads(known.read_text())
        began = time.process_time()
        quantized = cugemm.quantize_onnx(model, data / case.calibration, **options)
        cpu_s = time.process_time() - began
        quantized.save(int8)
        _, found = score(int8, "cpu-int8", case, data)
        promoted = sum(row.precision != "int8" for row in quantized.ranking)
        missed |= found < case.bar * wanted
        rows.append(
            (
                *(name, metric, f"{wanted:.4f}", f"{found:.4f}"),
                *(f"{found / wanted:.1%}", f"{case.bar:.1%}"),
                f"{quantized.verdict.agreement.share:.1%}",
                *(f"{promoted} of {len(quantized.ranking)}", f"{cpu_s:.0f}"),
            )
        )
    header = ("Case", "Metric", "Float", "INT8", "Kept", "Bar", "Agreement", "Promoted", "CPU s")
    say_table(header, rows, text_columns=2)
    sys.exit(missed)


if __name__ == "__main__":
    main()
