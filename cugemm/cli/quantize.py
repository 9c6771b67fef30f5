"""`cugemm quantize`."""

from pathlib import Path
from typing import Any

import click

from cugemm.cli.options import PATH, imgsz_option, preprocessing_options
from cugemm.cli.outputs import Inputs, writing
from cugemm.cli.terminal import say
from cugemm.errors import InputError, ModelError
from cugemm.quantize.api import quantize_onnx
from cugemm.quantize.grids import METHODS


@click.command(short_help="Turn a float ONNX model into an INT8 one.")
@click.argument("model_path", type=PATH, metavar="MODEL")
@click.option(
    "--calib",
    type=PATH,
    required=True,
    metavar="SOURCE",
    help="Typical input: a folder of pictures, a dataset's YAML, a video, or .npy, .npz or CSV.",
)
@click.option(
    "-o", "--output", type=PATH, help="The INT8 file. The default is NAME.int8.onnx beside MODEL."
)
@click.option(
    "--method",
    type=click.Choice(METHODS, case_sensitive=False),
    help="Where each tensor is clipped. The default, mix, goes by the effect on the output.",
)
@click.option(
    "--config", type=PATH, metavar="YAML", help="Calibration settings and layers' precisions."
)
@click.option(
    "--max-drop",
    type=float,
    metavar="DROP",
    help="The most that mAP@0.5:0.95, top-1 or macro F1 may fall on --data; 0.01 is one point. "
    "Without it, the budget is drift from the float model's answers.",
)
@click.option("--data", type=PATH, metavar="DATA", help="Labelled data for --max-drop, as in eval.")
@click.option("--split", metavar="NAMES", help="The splits of --data. The default is val.")
@click.option(
    "--symmetric", is_flag=True, help="Signed and zero-centred, with no int16, for TensorRT."
)
@click.option("--per-tensor", is_flag=True, help="One weight scale per layer, for comparison.")
@click.option(
    "--max-samples",
    type=click.IntRange(min=1),
    metavar="N",
    help="The most samples to calibrate on. The default is 128, or up to 1024 for a tiny model.",
)
@imgsz_option
@preprocessing_options
def quantize(
    model_path: Path,
    calib: Path,
    output: Path | None,
    per_tensor: bool,
    split: str | None,
    overrides: dict[str, Any],
    **options: Any,
) -> None:
    """Turn a float ONNX model into a standard INT8 (QDQ) ONNX file, and judge the result."""
    output = output or model_path.parent / f"{model_path.stem}.int8.onnx"
    Inputs([model_path, calib]).check_output(output, [".onnx"])
    if output.suffix.lower() != ".onnx":
        raise InputError(f"-o {output} does not name a model file. Give a name that ends in .onnx.")
    splits = [name.strip() for name in split.split(",")] if split else None
    quantized = quantize_onnx(
        model_path,
        calib,
        per_tensor=per_tensor or None,
        split=splits,
        print_verdict=False,
        **options,
        **overrides,
    )
    with writing(output):
        quantized.save(output)
    say(f"Wrote {output}")
    for line in quantized.verdict.lines():
        say(line)
    if quantized.verdict.is_broken:
        raise ModelError(f"{output} is broken. It is kept only so that you can look into it.")
    if quantized.misses_max_drop:
        raise ModelError(
            f"{output} drops more than {options['max_drop']:g}, even with every activation "
            "promoted. Allow more, or keep the worst layers in float with --config."
        )
