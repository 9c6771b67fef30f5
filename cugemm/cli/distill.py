"""`cugemm distill`."""

from pathlib import Path
from typing import Any

import click

from cugemm.cli import training
from cugemm.cli.options import PATH, preprocessing_options
from cugemm.cli.terminal import notice
from cugemm.compress.settings import DEFAULT_ALPHA, DEFAULT_TEMPERATURE
from cugemm.graph.model import load_model
from cugemm.graph.preprocessing import describe_input
from cugemm.tasks.overrides import override


@click.command(short_help="Train a float model to answer like another.")
@click.argument("model_path", type=PATH, metavar="STUDENT")
@click.option(
    "--teacher",
    "teacher_path",
    type=PATH,
    required=True,
    metavar="MODEL",
    help="A float model with the same task and classes.",
)
@click.option(
    "--data",
    "source",
    type=PATH,
    required=True,
    metavar="DATA",
    help="Labelled data as for finetune, or pictures or arrays with no labels.",
)
@training.output_option("distilled")
@click.option(
    "--alpha",
    type=training.POSITIVE,
    default=DEFAULT_ALPHA,
    metavar="A",
    help=f"The teacher's weight beside the task's loss. The default is {DEFAULT_ALPHA:g}.",
)
@click.option(
    "--temperature",
    type=training.POSITIVE,
    default=DEFAULT_TEMPERATURE,
    metavar="T",
    help=f"Softens a classifier's answers. The default is {DEFAULT_TEMPERATURE:g}.",
)
@click.option("--no-labels", is_flag=True, help="Learn from the teacher alone.")
@click.option("--from-scratch", is_flag=True, help="Start the student from random weights.")
@training.keep_trained_option
@training.training_options
@preprocessing_options
def distill(
    model_path: Path,
    teacher_path: Path,
    source: Path,
    output: Path | None,
    alpha: float,
    temperature: float,
    no_labels: bool,
    from_scratch: bool,
    keep_trained: bool,
    overrides: dict[str, Any],
    **others: Any,
) -> None:
    """Train a student to answer like a teacher, with or without labels.

    --mean, --std and --bgr also apply to a teacher whose file does not state its preprocessing.
    """
    options = training.TrainingOptions(**others)
    model = options.sized(override(load_model(model_path), **overrides))
    teacher = training.read_teacher(teacher_path, overrides)
    output = training.checked_output(output, "distilled", model, teacher)
    settings = options.start(output, must_improve=not keep_trained)
    from cugemm.compress.module import check_trainable
    from cugemm.compress.teaching import fitted_teacher
    from cugemm.compress.training import finetune

    check_trainable(model)
    teacher = fitted_teacher(model, teacher)
    notice(describe_input(model))
    data = training.read_data(source, model, use_labels=not no_labels)
    with training.reporting(settings) as watcher:
        outcome = finetune(
            model,
            data,
            settings,
            teacher,
            alpha=alpha,
            temperature=temperature,
            from_scratch=from_scratch,
            watcher=watcher,
        )
    training.conclude(outcome, settings, output)
