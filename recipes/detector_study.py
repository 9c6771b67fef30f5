"""Prune a detector, recover it with and without distillation, and quantize it.

python -m recipes.detector_study fire_yolov8n.onnx fire/data.yaml -o work/detector

The defaults suit a CPU. An interrupted run goes on from its checkpoints.
"""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import torch
from matplotlib.figure import Figure

from cugemm.bench.chart import bars
from cugemm.bench.machine import processor
from cugemm.compress.comparison import cpu_session, training_samples
from cugemm.compress.costs import count_parameters
from cugemm.compress.data import TrainingData, open_training_data
from cugemm.compress.feed import choose_device
from cugemm.compress.pruning import PruningWatcher, cut_and_recover, narrow, plan_steps
from cugemm.compress.settings import Check, Settings
from cugemm.compress.widths import Widths
from cugemm.graph.model import Model, load_model
from cugemm.quantize.options import Options
from cugemm.quantize.quantizer import quantize_model
from cugemm.tasks.evaluation import DetectorScores, evaluate
from cugemm.tasks.labelled import open_labelled
from cugemm.timing import median_seconds
from recipes import studies
from recipes.studies import json_stage, model_stage

FLOAT, INT8, FINAL = "Float", "INT8 per-channel", "Pruned, distilled, INT8"
SPLITS = ("test", "val")
CHECKS = 4


class Printer(PruningWatcher):
    def checked(self, check: Check) -> None:
        print(check, flush=True)


@dataclass(frozen=True, eq=False)
class Study:
    model: Model
    source: Path
    work: Path
    ratio: float
    settings: Settings

    @cached_property
    def data(self) -> TrainingData:
        return open_training_data(self.source, self.model)

    @cached_property
    def steps(self) -> list[Widths]:
        plan = partial(plan_steps, self.model, self.ratio)
        return json_stage(self.work / "steps.json", lambda: plan(self.data))

    def recovered(self, name: str, *, distil: bool) -> Path:
        settings = replace(self.settings, checkpoint=self.work / "checkpoints" / name)

        def make() -> Model:
            device = choose_device(settings.device)
            done = cut_and_recover(
                self.model, self.steps, self.data, settings, distil=distil, watcher=Printer()
            )
            record = {
                "epochs": sum(each.history[-1].epoch for each in done.recoveries),
                "device": torch.cuda.get_device_name(device)
                if device.type == "cuda"
                else "the CPU",
            }
            studies.write(self.work / f"{name}.json", json.dumps(record).encode())
            return done.model

        return model_stage(self.work / f"{name}.onnx", make)

    def models(self) -> dict[str, Path]:
        def stage(name: str, make: Any) -> Path:
            return model_stage(self.work / f"{name}.onnx", make)

        def int8(**options: Any) -> Model:
            return studies.all_int8(self.model, self.data, **options).model

        def mixed(path: Path) -> Model:
            return quantize_model(load_model(path), training_samples(self.data), Options()).model

        distilled = self.recovered("distilled", distil=True)
        labels = self.recovered("labels", distil=False)
        return {
            FLOAT: self.model.files[0],
            "INT8 per-tensor": stage("per-tensor", partial(int8, per_tensor=True)),
            INT8: stage("per-channel", int8),
            "Pruned": stage("cut", lambda: narrow(self.model, self.steps[-1], self.data)),
            "Pruned, recovered on labels": labels,
            "Pruned, distilled": distilled,
            FINAL: stage("distilled.int8", partial(mixed, distilled)),
        }

    def scores(self, path: Path) -> dict[str, Any]:
        def score() -> dict[str, Any]:
            model = load_model(path)
            with (
                open_labelled(self.source, model, SPLITS) as labelled,
                cpu_session(model) as session,
            ):
                found = evaluate(session, labelled)
            assert isinstance(found, DetectorScores)
            classes = [each.ap50 for each in found.classes]
            return {"map50": found.overall.ap50, "map": found.overall.ap, "classes": classes}

        return json_stage(self.work / f"{path.stem}.scores.json", score)


@dataclass(frozen=True, eq=False)
class Row:
    model: Model
    scores: Mapping[str, Any]
    latency_ms: float


def measured(study: Study, seconds: float) -> tuple[dict[str, Row], str]:
    """The rows, and the INT8 kernel that ran."""
    paths = study.models()
    scores = [study.scores(path) for path in paths.values()]
    models = [load_model(path) for path in paths.values()]
    with open_labelled(study.source, study.model, SPLITS) as labelled:
        x = labelled.samples.read(0)[study.model.inputs[0].name][None]
    sessions = [cpu_session(model, threads=1) for model in models]
    times = median_seconds([partial(session.run, x) for session in sessions], seconds)
    rows = map(Row, models, scores, (1000 * each for each in times))
    return dict(zip(paths, rows, strict=True)), sessions[-1].kernel


def text(study: Study, rows: Mapping[str, Row], kernel: str) -> str:
    def cells(name: str, row: Row) -> list[str]:
        scores = (row.scores["map50"], *row.scores["classes"], row.scores["map"])
        return [
            name,
            f"{count_parameters(row.model) / 1e6:.2f}",
            f"{row.model.macs / 1e9:.2f}",
            f"{row.model.files[0].stat().st_size / 1e6:.1f}",
            *("-" if each is None else f"{each:.3f}" for each in scores),
            f"{row.latency_ms:.1f}",
        ]

    def training(name: str) -> str:
        record = json.loads((study.work / f"{name}.json").read_bytes())
        return f"{record['epochs']:.1f} epochs on {record['device']}"

    exact, final = rows[FLOAT], rows[FINAL]
    header = ["Model", "Parameters (M)", "GMACs", "File (MB)", "mAP@0.5", *study.model.names]
    removed = 1 - count_parameters(final.model) / count_parameters(exact.model)
    bits = [grid.bits for grid in final.model.network.grids.values()]
    return (
        f"{studies.table([*header, 'mAP@0.5:0.95', 'ms'], (cells(*x) for x in rows.items()))}\n\n"
        f"The last row has {removed:.1%} fewer parameters and is "
        f"{rows[INT8].latency_ms / final.latency_ms:.2f}x as fast as the unpruned INT8 model.\n"
        f"Its mAP@0.5 differs from float's by "
        f"{100 * (final.scores['map50'] - exact.scores['map50']):+.2f} points. "
        f"{bits.count(16)} of its {len(bits)} rounded tensors are int16.\n\n"
        f"- Recovery on labels: {training('labels')}.\n- Distillation: {training('distilled')}.\n"
        f"- Latency: {kernel} and simd-fp32 on {processor()}."
    )


def chart(rows: Mapping[str, Row]) -> Figure:
    figure = Figure((10, 3.2), layout="constrained")
    panels = figure.subplots(1, 3, sharey=True)
    found = list(rows.values())
    colours = [studies.INT8_COLOUR if x.model.is_quantized else studies.FLOAT_COLOUR for x in found]
    millions = [count_parameters(row.model) / 1e6 for row in found]
    bars(panels[0], "mAP@0.5", [row.scores["map50"] for row in found], colours)
    bars(panels[1], "Parameters (millions)", millions, colours)
    bars(panels[2], "Latency (ms)", [row.latency_ms for row in found], colours)
    panels[0].set_yticks(range(len(rows)), list(rows))
    return figure


def main(arguments: Sequence[str] | None = None) -> None:
    parser = studies.parser_for(__doc__)
    parser.add_argument("model", type=Path)
    parser.add_argument("data", type=Path, help="a dataset YAML with train, val and test")
    parser.add_argument("--ratio", type=float, default=0.4)
    parser.add_argument("--epochs", type=float, default=20, help="of each recovery")
    parser.add_argument("--lr", type=float, default=3e-4)
    parser.add_argument("--batch", type=int, default=4)
    parser.add_argument("--bf16", action="store_true", default=None, help="if the CPU has it")
    parser.add_argument("--minutes", type=float, help="the most that each recovery may take")
    parser.add_argument("--timing-seconds", type=float, default=30)
    given = parser.parse_args(arguments)
    seconds = given.minutes and 60 * given.minutes
    settings = Settings(given.epochs, seconds, given.lr, given.batch, device=given.device)
    settings = replace(settings, half=given.bf16, checks=CHECKS, resume=True)
    study = Study(load_model(given.model), given.data, given.work, given.ratio, settings)
    rows, kernel = measured(study, given.timing_seconds)
    studies.publish(
        "detector-study", text(study, rows, kernel), chart(rows), given.work, given.docs
    )


if __name__ == "__main__":
    main()
