"""`cugemm quantize`."""

from pathlib import Path

import click

from cugemm.cli.options import PATH, imgsz_option
from cugemm.cli.outputs import Inputs, writing
from cugemm.cli.terminal import say
from cugemm.errors import InputError
from cugemm.quantize.grids import METHODS
from cugemm.quantize.quantizer import DEFAULT_METHOD, quantize_onnx


@click.command()
@click.argument("model_path", type=PATH, metavar="MODEL")
@click.option(
    "--calib",
    type=PATH,
    required=True,
    metavar="SOURCE",
    help="Typical input: a folder of pictures, a dataset's YAML file, or .npy or .npz tensors.",
)
@click.option(
    "-o", "--output", type=PATH, help="The INT8 file. The default is NAME.int8.onnx beside MODEL."
)
@click.option(
    "--method",
    type=click.Choice(list(METHODS)),
    default=DEFAULT_METHOD,
    show_default=True,
    help="How each tensor's range is chosen: for the least squared error, or never to clip.",
)
@click.option("--per-tensor", is_flag=True, help="One weight scale per layer, for comparison.")
@imgsz_option
def quantize(
    model_path: Path,
    calib: Path,
    output: Path | None,
    method: str,
    per_tensor: bool,
    imgsz: tuple[int, int] | None,
) -> None:
    """Turn a float ONNX model into a standard INT8 (QDQ) ONNX file."""
    output = output or model_path.parent / f"{model_path.stem}.int8.onnx"
    Inputs([model_path, calib]).check_output(output, [".onnx"])
    if output.suffix.lower() != ".onnx":
        raise InputError(f"-o {output} does not name a model file. Give a name that ends in .onnx.")
    quantized = quantize_onnx(model_path, calib, method=method, per_tensor=per_tensor, imgsz=imgsz)
    with writing(output):
        quantized.save(output)
    say(f"Wrote {output}: {output.stat().st_size / 1e6:.2f} MB")
