"""`cugemm qat`."""

from pathlib import Path
from typing import Any

import click

from cugemm.cli import training
from cugemm.cli.options import PATH, preprocessing_options
from cugemm.cli.scores import score_rows
from cugemm.cli.terminal import notice, say, say_table
from cugemm.compress import comparison
from cugemm.compress.settings import Score
from cugemm.errors import CugemmError, ModelError
from cugemm.graph.model import load_model
from cugemm.quantize.config import Config, read_config
from cugemm.quantize.options import DEFAULT_METHOD, Options
from cugemm.quantize.quantizer import quantize_model
from cugemm.tasks.overrides import override


def _choice(ptq: Score, better: Score | None) -> str:
    """Which model was written, and why."""
    if better is None:
        return (
            f"QAT did no better than PTQ on the held-out part ({ptq.metric} {ptq.value:.4f}), "
            "so the file is PTQ's."
        )
    margin = f"{better.value:.4f} against {ptq.value:.4f}"
    if better.value == ptq.value:
        margin = f"{ptq.value:.4f} for both; loss {better.loss:.4f} against {ptq.loss:.4f}"
    return f"QAT beat PTQ on the held-out part ({ptq.metric} {margin}), so the file is QAT's."


@click.command(
    short_help="Quantize a float model, and train it further with the rounding in place."
)
@click.argument("model_path", type=PATH, metavar="MODEL")
@click.option(
    "--data",
    "source",
    type=PATH,
    required=True,
    metavar="DATA",
    help="Training data, with or without labels. It also calibrates.",
)
@training.output_option("qat")
@click.option(
    "--teacher",
    "teacher_path",
    type=PATH,
    metavar="MODEL",
    help="A float model to learn from. The default is MODEL itself.",
)
@click.option("--config", type=PATH, metavar="YAML", help="Precisions and method, as for quantize.")
@click.option("--per-tensor", is_flag=True, help="One weight scale per layer.")
@click.option("--symmetric", is_flag=True, help="The signed form that TensorRT needs.")
@training.training_options
@preprocessing_options
def qat(
    model_path: Path,
    source: Path,
    output: Path | None,
    teacher_path: Path | None,
    config: Path | None,
    per_tensor: bool,
    symmetric: bool,
    overrides: dict[str, Any],
    **others: Any,
) -> None:
    """Quantization-aware training. Writes an INT8 file, which is PTQ's unless QAT does better.

    --mean, --std and --bgr also apply to a teacher whose file does not state its preprocessing.
    """
    options = training.TrainingOptions(**others)
    model = options.sized(override(load_model(model_path), **overrides))
    teacher = training.read_teacher(teacher_path, overrides) if teacher_path else model
    for each in (model, teacher):
        if each.is_quantized:
            raise ModelError(f"{each.files[0]}: it is already quantized. Give its float form.")
    output = training.checked_output(output, "qat", model, teacher)
    asked = read_config(config) if config else Config()
    how = Options(
        asked.method or DEFAULT_METHOD, per_tensor or asked.per_tensor, symmetric, asked.rules
    )
    settings = options.start(output)
    from cugemm.compress.module import check_trainable
    from cugemm.compress.qat import train_quantized

    check_trainable(model)
    data = training.read_data(source, model)
    ptq = quantize_model(model, comparison.training_samples(data), how, progress=True)
    for line in ptq.lines:
        notice(line)
    with training.reporting(settings) as watcher:
        trained = train_quantized(model, ptq, data, settings, teacher, watcher=watcher)
    before, best, diverged = trained.outcome.before, trained.outcome.best, trained.outcome.diverged
    assert settings.checkpoint
    if diverged and trained.kept_ptq and output.exists():
        settings.checkpoint.unlink(missing_ok=True)
        raise CugemmError(f"The training diverged, so {output} is unchanged. Try a lower --lr.")
    training.save_model(trained.model, output, signed=symmetric)
    settings.checkpoint.unlink(missing_ok=True)

    accuracy = comparison.accuracy([model, ptq.model, load_model(output)], source, data)
    say_table(["", "Float", "PTQ", "Saved", "Change"], score_rows(accuracy))
    say(f"These are on {accuracy.where}; PTQ and the saved file ran on the INT8 kernels.")
    if diverged:
        say("The training diverged. Try a lower --lr.")
    say(_choice(before, None if trained.kept_ptq else best))
