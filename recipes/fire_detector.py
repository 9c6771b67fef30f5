"""Make the bundled fire and smoke detector from random weights: train, quantize and score it.

\b
    python recipes/fire_detector.py DATA --minutes 4                                  # on a GPU
    python recipes/fire_detector.py DATA --minutes 62 --imgsz 160 --batch 16 --bf16   # as bundled

DATA holds fire/data.yaml, and pictures without fire in coco/images/train and coco/images/val.
The same command goes on with an interrupted run. docs/fire-model.md has the results.
"""

import tempfile
import time
from dataclasses import replace
from pathlib import Path

import click
import numpy as np
import onnx
from PIL import Image

import cugemm
from cugemm.compress.augment import Augmentation
from cugemm.compress.data import TrainingData, prepare
from cugemm.compress.feed import Feed
from cugemm.compress.holdout import TWIN_CORRELATION, fingerprint
from cugemm.compress.loop import train
from cugemm.compress.module import GraphModule
from cugemm.compress.objectives import Objective
from cugemm.compress.settings import Check, Settings, Watcher
from cugemm.files import atomic_write
from cugemm.graph import layers
from cugemm.graph.export import to_onnx
from cugemm.graph.model import Model, load_model
from cugemm.graph.random_yolov8 import yolov8
from cugemm.session import Session
from cugemm.tasks.datasets import Labels, load_dataset
from cugemm.tasks.detect import DEFAULT_CONF
from cugemm.tasks.evaluation import DetectorScores, predictions, score
from cugemm.tasks.finding import find_pictures
from cugemm.tasks.labelled import Labelled, open_labelled
from cugemm.tasks.pictures import load_picture
from cugemm.tasks.samples import picture_samples

AUGMENTATION = Augmentation(
    mosaic=0.5,
    paste=0.2,
    zoom=(0.6, 1.6),
    stretch=1.6,
    shift=0.1,
    flip=0.5,
    hue=0.02,
    colour=1.5,
    wild=0.6,
)
NEGATIVE_REPEATS = 5
HOLD_OUT_EVERY = 6  # of the negatives
BLANKS = 24
ALARM_SHARE = 0.02  # of the held-out negatives; well under the 5% aimed at, as they are few
NOTHING = Labels(np.zeros(0, np.int64), np.zeros((0, 4)))


def save(proto: onnx.ModelProto, path: Path) -> None:
    with atomic_write(path) as file:
        file.write(proto.SerializeToString())


def untrained(names: tuple[str, ...], side: int, folder: Path) -> Model:
    proto = yolov8(len(names), (side, side))
    entries = {entry.key: entry.value for entry in proto.metadata_props}
    entries["names"] = str(dict(enumerate(names)))
    entries["description"] = "cugemm's fire and smoke detector. It is not a safety device."
    entries["data"] = "fire-8, Roboflow Universe custom-thxhn/fire-wrpgm v8, CC BY 4.0"
    onnx.helper.set_model_props(proto, entries)
    save(proto, folder / "untrained.onnx")
    return load_model(folder / "untrained.onnx")


def blank_pictures(folder: Path) -> list[Path]:
    """Flat colours, gradients and noise. The fire data alone teaches that a blank is smoke."""
    random, paths = np.random.default_rng(0), []
    for index in range(BLANKS):
        top, bottom = random.uniform(0, 255, (2, 3)) if index > 5 else np.full((2, 3), 51 * index)
        column = np.linspace(top, bottom if index % 2 else top, 320)[:, None]
        pixels = column + random.normal(0, 60 * (index >= BLANKS - 3), (320, 320, 3))
        paths.append(folder / f"blank{index}.png")
        Image.fromarray(pixels.clip(0, 255).astype(np.uint8)).save(paths[-1])
    return paths


def negatives(folder: Path) -> tuple[list[Path], list[Path]]:
    """Pictures without fire: those to learn from, and those to check on."""
    pictures = find_pictures(folder / "coco/images/train")
    held_out = pictures[::HOLD_OUT_EVERY]
    return [picture for picture in pictures if picture not in held_out], held_out


def training_data(folder: Path, side: int) -> TrainingData:
    """The train split and the negatives. The valid split is only watched; test is never read."""
    fires, valid = (load_dataset(folder / "fire/data.yaml", split) for split in ("train", "val"))
    learnt, held_out = negatives(folder)
    with tempfile.TemporaryDirectory() as scratch:
        model = untrained(fires.names, side, Path(scratch))
        parts = [fires.pictures, learnt, blank_pictures(Path(scratch)), valid.pictures, held_out]
        pictures = [picture for part in parts for picture in part]
        repeats = np.repeat([1, NEGATIVE_REPEATS, 1, 0, 0], [len(part) for part in parts])
        burning = {picture: fires.labels(picture) for picture in fires.pictures + valid.pictures}
        labels = [burning.get(picture, NOTHING) for picture in pictures]
        labelled = Labelled(picture_samples(pictures, model, folder), labels, fires.names, ())
        data = prepare(model, labelled, repeats == 0)
    return replace(data, training=np.repeat(np.arange(len(pictures)), repeats))


class Keeper(Watcher):
    """Writes the latest weights at each check. 47 pictures are too few to choose others by."""

    def __init__(self, objective: Objective, path: Path) -> None:
        self.objective, self.path = objective, path

    def checked(self, check: Check) -> None:
        scores = self.objective.scores
        assert isinstance(scores, DetectorScores)
        alarms = f"{scores.false_alarms} boxes on {scores.empty_pictures} negatives"
        click.echo(f"{check}, mAP@0.5 {scores.overall.ap50:.3f}, {alarms}", err=True)
        if check.score.is_finite:
            save(to_onnx(self.objective.module.to_model()), self.path)


def train_detector(folder: Path, side: int, settings: Settings, path: Path) -> None:
    started = time.monotonic()
    data = training_data(folder, side)
    module = GraphModule(data.model)
    module.restart(settings.seed)
    feed = Feed(data, settings, AUGMENTATION)
    objective = Objective(module, feed)
    spent = time.monotonic() - started
    click.echo(f"Ready in {spent:.0f} s: batches of {feed.batch_size} on {feed.device}", err=True)
    assert settings.seconds
    settings = replace(settings, seconds=max(settings.seconds - spent, 1))
    if train(objective, feed, settings, Keeper(objective, path)).diverged:
        raise click.ClickException("The training diverged.")


def views(picture: np.ndarray) -> list[np.ndarray]:
    """The picture and three crops, each also mirrored."""
    down, across = (side // 4 for side in picture.shape[:2])
    crops = [
        picture[top:, left:][: 3 * down, : 3 * across]
        for top, left in ((0, 0), (down, across), (0, across))
    ]
    return [view for each in (picture, *crops) for view in (each, each[:, ::-1])]


def made_cautious(model: Model, pictures: list[Path]) -> Model:
    """Lower every class logit alike, until few views of these unseen negatives raise an alarm.

    That moves the point that the default confidence stands for, and leaves the ranking alone.
    """
    with Session(model) as session:
        shown = (view for picture in pictures for view in views(load_picture(picture)))
        scores = [
            each.scores.max(initial=1e-3) for each in session.predict_each(shown, 1e-3, limit=1)
        ]
    pair = np.array([np.quantile(scores, 1 - ALARM_SHARE), DEFAULT_CONF])
    drop = np.float32(max(0, np.subtract(*np.log(pair / (1 - pair)))))
    click.echo(f"Class logits lowered by {drop:.2f}", err=True)
    assert isinstance(model.head, layers.Head)
    last = {level.scores for level in model.head.levels}
    lowered = tuple(
        replace(x, bias=x.bias - drop) if isinstance(x, layers.Conv) and x.output in last else x
        for x in model.network.layers
    )
    return replace(model, network=replace(model.network, layers=lowered))


def with_half_weights(proto: onnx.ModelProto) -> onnx.ModelProto:
    """Stores the filters as float16. The file still computes in float32."""
    for tensor in proto.graph.initializer:
        if len(tensor.dims) == 4 and tensor.data_type == onnx.TensorProto.FLOAT:
            name, half = tensor.name, onnx.numpy_helper.to_array(tensor).astype(np.float16)
            tensor.CopyFrom(onnx.numpy_helper.from_array(half, f"{name}/half"))
            cast = onnx.helper.make_node("Cast", [tensor.name], [name], to=onnx.TensorProto.FLOAT)
            proto.graph.node.insert(0, cast)
    return proto


def report(folder: Path, paths: list[Path]) -> None:
    """The only reader of the test split and of the val negatives."""
    source = folder / "fire/data.yaml"
    learnt, tested = (
        np.array([fingerprint(load_picture(x)) for x in load_dataset(source, split).pictures])
        for split in ("train", "test")
    )
    lone = np.flatnonzero((tested @ learnt.T).max(axis=1) <= TWIN_CORRELATION).tolist()
    harmless = find_pictures(folder / "coco/images/val")
    for path in paths:
        with cugemm.load(path) as session, open_labelled(source, session.model, "test") as test:
            found = list(predictions(session, test))
            click.echo(f"{path}: {path.stat().st_size / 1e6:.2f} MB")
            for label, chosen in (("test", range(len(found))), ("test, with no twin", lone)):
                if not chosen:
                    continue
                scores = score(session.model, test, [found[at] for at in chosen], chosen)
                assert isinstance(scores, DetectorScores)
                by_class = [f"{each.ap50:.3f}" for each in scores.classes if each.objects]
                noticed = sum((found[at].scores > DEFAULT_CONF).any() for at in chosen)
                click.echo(
                    f"  {label}: mAP@0.5 {scores.overall.ap50:.3f} ({', '.join(by_class)}), "
                    f"mAP@0.5:0.95 {scores.overall.ap:.3f}, alarms on {noticed} of {len(chosen)}"
                )
            alarms = sum(len(each) > 0 for each in session.predict_each(harmless))
            click.echo(f"  false alarms on {alarms} of {len(harmless)} pictures without fire")


@click.command(help=__doc__)
@click.argument("folder", metavar="DATA", type=click.Path(exists=True, path_type=Path))
@click.option("-o", "--output", type=Path, default="runs/fire", show_default=True)
@click.option("--minutes", type=float, default=4, show_default=True, help="For training.")
@click.option("--imgsz", type=int, default=640, show_default=True)
@click.option("--batch", type=int, default=32, show_default=True)
@click.option("--bf16", is_flag=True, help="On a CPU that has bfloat16, use it.")
@click.option("--trained", type=Path, help="Do not train: finish this fire.onnx of an earlier run.")
def main(
    folder: Path,
    output: Path,
    minutes: float,
    imgsz: int,
    batch: int,
    bf16: bool,
    trained: Path | None,
) -> None:
    settings = Settings(
        epochs=None,
        seconds=60 * minutes,
        batch=batch,
        half=bf16 or None,
        weight_decay=0.1,
        checks=5,
        checkpoint=output / "checkpoint.pt",
        resume=True,
    )
    half, int8 = output / "fire.fp16.onnx", output / "fire.int8.onnx"
    try:
        if trained is None:
            train_detector(folder, imgsz, settings, trained := output / "fire.onnx")
        model = made_cautious(load_model(trained), negatives(folder)[1])
        save(with_half_weights(to_onnx(model)), half)
        cugemm.quantize_onnx(half, folder / "fire/data.yaml").save(int8)
        report(folder, [half, int8])
    except cugemm.CugemmError as error:
        raise click.ClickException(str(error)) from None


if __name__ == "__main__":
    main()
