"""`cugemm finetune`."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import click

from cugemm.cli import training
from cugemm.cli.options import PATH, preprocessing_options
from cugemm.cli.terminal import notice
from cugemm.compress.classes import names_of_data, with_classes
from cugemm.errors import ClassesError, InputError
from cugemm.graph.model import load_model
from cugemm.graph.preprocessing import describe_input
from cugemm.tasks.overrides import override

_RATE_FOR_NEW_CLASSES = 5e-4


@click.command(short_help="Train a float model further on labelled data.")
@click.argument("model_path", type=PATH, metavar="MODEL")
@click.option(
    "--data",
    "source",
    type=PATH,
    required=True,
    metavar="DATA",
    help="A detection dataset's YAML file, a folder of class folders, or a .npz with x and y. "
    "Only its train split is read.",
)
@training.output_option("tuned")
@click.option("--new-classes", is_flag=True, help="Replace the model's classes with the data's.")
@click.option("--from-scratch", is_flag=True, help="Start from random weights.")
@training.keep_trained_option
@training.training_options
@preprocessing_options
def finetune(
    model_path: Path,
    source: Path,
    output: Path | None,
    new_classes: bool,
    from_scratch: bool,
    keep_trained: bool,
    overrides: dict[str, Any],
    **others: Any,
) -> None:
    """Train a float detector or classifier on labelled data, from its ONNX file alone."""
    options = training.TrainingOptions(**others)
    model = options.sized(override(load_model(model_path), **overrides))
    output = training.checked_output(output, "tuned", model)
    settings = options.start(output, must_improve=not keep_trained)
    from cugemm.compress.module import check_trainable
    from cugemm.compress.training import finetune

    check_trainable(model)
    if not model.has_classes:
        raise InputError(
            "This model gives raw tensors, so it has no loss of its own. "
            "Give a YOLOv5, v8 or 11 detector or a classifier, or use `cugemm distill`."
        )
    if new_classes:
        model = with_classes(model, names_of_data(source), settings.seed)
        if not (from_scratch or settings.rate):
            settings = replace(settings, rate=_RATE_FOR_NEW_CLASSES)
    notice(describe_input(model))
    try:
        data = training.read_data(source, model)
    except ClassesError as error:
        if new_classes:
            raise
        raise InputError(f"{error} To learn other classes, add --new-classes.") from None
    with training.reporting(settings) as watcher:
        outcome = finetune(model, data, settings, from_scratch=from_scratch, watcher=watcher)
    training.conclude(outcome, settings, output)
