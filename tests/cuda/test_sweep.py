import csv
import json

import numpy as np
import pytest
from click.testing import CliRunner
from PIL import Image

from cugemm import DeviceError
from cugemm.cli.sweep import sweep
from cugemm.kernels.cuda import choice, packing
from cugemm.kernels.cuda.conv_launches import FusedConv
from cugemm.kernels.cuda.gpu import H100, T4, Engine
from cugemm.kernels.cuda.tiles import Shape
from cugemm.plan import UINT8, UINT16
from cugemm.runtime.cuda import cublas, winners
from cugemm.runtime.cuda.sweep import Sweep, gemm
from cugemm.runtime.selftest import CaseBuilder, ConvShape, Ending
from tests.cuda.emulator import EMULATED_T4

FAST = ["--tiles", "2", "--repeats", "1"]


def run(*arguments):
    result = CliRunner().invoke(sweep, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.stdout


@pytest.mark.emulated
def test_a_model_gives_a_table_a_csv_file_and_a_heat_map(emulated, yolov8n_path, tmp_path):
    emulated()
    files = ["--csv", tmp_path / "times.csv", "--heatmap", tmp_path / "times.png"]
    output = run(yolov8n_path, "--imgsz", 32, "--tiles", 1, "--repeats", 1, "--no-save", *files)
    assert output.startswith(f"cuda-int8-mma on {EMULATED_T4.name}\n")
    assert "model.0 " in output and "all layers" in output
    rows = list(csv.DictReader((tmp_path / "times.csv").read_text().splitlines()))
    assert len(rows) > 45 and {row["device"] for row in rows} == {EMULATED_T4.name}
    assert [rows[0][key] for key in ("layer", "m", "n")] == ["model.0", "256", "16"]
    assert Image.open(tmp_path / "times.png").format == "PNG"
    assert not winners.load(EMULATED_T4)


@pytest.mark.emulated
def test_winners_are_used_next_time_on_the_same_gpu_only(emulated):
    planner = emulated().planner
    shape = gemm(2000, 60, 50, is_float=False).shape(planner.engine, 1)
    # The emulator's made-up times favour few blocks, and the cost model favours many.
    times = json.loads(run("--mnk", "2000,60,50", "--tiles", 6, "--repeats", 1, "--json"))["times"]
    (default,), (winner,) = ([t["tile"] for t in times if t[key]] for key in ("default", "winner"))
    assert len(times) == 6 and shape.mnk == (2000, 64, 64)
    assert str(planner.layout(shape).tile) == default != winner
    assert str(emulated().planner.layout(shape).tile) == winner
    assert not winners.load(T4)

    for damaged in ("[1, 2", "[]", json.dumps({repr(shape): "no such tile"})):
        winners.path_for(EMULATED_T4).write_text(damaged)
        assert str(emulated().planner.layout(shape).tile) == default


@pytest.mark.emulated
@pytest.mark.parametrize("dtype", [UINT8, UINT16], ids=str)
def test_tiles_agree_and_if_not_stop_the_sweep(emulated, monkeypatch, dtype):
    builder, shape = CaseBuilder(), ConvShape((5, 8), 32, 32)
    builder.dense(shape, builder.source(shape.size, shape.channels, dtype), Ending(target=dtype))
    backend, layers = emulated(), [FusedConv(builder.steps[-1])]
    (result,) = Sweep(backend, layers, 1, tiles=2, repeats=1)
    assert len(result.times_ms) == 2

    weights, flips = packing.weights, iter([0, 1])
    monkeypatch.setattr(packing, "weights", lambda *given: weights(*given) ^ next(flips))
    with pytest.raises(DeviceError, match="different bytes"):
        list(Sweep(backend, layers, 1, tiles=2, repeats=1))


@pytest.mark.emulated
def test_the_float_gemm_is_compared_with_another_product(emulated, monkeypatch):
    def numpy_product(a, b, _):
        return lambda stream: stream.queue("product", lambda: None, 8.0), lambda: a @ b.T

    emulated("cuda-fp32")
    monkeypatch.setattr(cublas, "_cublas_product", numpy_product)
    (record,) = json.loads(run("--mnk", "70,48,96", "--cublas", "--json", *FAST))["cublas"]
    assert (record["m"], record["n"], record["k"]) == (70, 48, 96)
    assert record["cublas_ms"] == pytest.approx(1) and record["largest_difference"] < 1e-5
    assert "cuBLAS ms" in run("--mnk", "70,48,96", "--cublas", *FAST)


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ([], "either a MODEL or --mnk"),
        (["--mnk", "4,4"], "three sizes"),
        (["--mnk", "99999,99999,4"], "has a matrix of over"),
        (["--mnk", "4,4,4", "--batch", "2"], "for a MODEL"),
        (["model.onnx", "--cublas"], "--mnk shapes only"),
    ],
)
def test_wrong_options_are_explained(arguments, words):
    result = CliRunner().invoke(sweep, arguments)
    assert result.exit_code == 2 and words in result.output


@pytest.mark.parametrize("gpu", [T4, H100], ids=["T4", "H100"])
def test_every_shape_has_a_tile_that_fits(gpu):
    random = np.random.default_rng(0)
    for _ in range(200):
        size, taps, stride, dilation = (
            tuple(random.integers(1, high, 2).tolist()) for high in (400, 12, 9, 40)
        )
        channels, depth = 16 * int(random.integers(1, 80)), int(random.integers(1, 130))
        engine = Engine(random.integers(4))
        layout = choice.choose(Shape(engine, 1, size, channels, depth, taps, stride, dilation), gpu)
        assert layout.shared_bytes <= gpu.block_shared_bytes
        assert layout.slices * layout.slice_units == taps[0] * taps[1] * depth


def test_a_small_layer_gets_small_tiles_and_a_large_one_large():
    def layout(batch):
        shape = Shape(Engine.M8N8K16, batch, (20, 20), 128, 8, (3, 3), (1, 1), (1, 1))
        return choice.choose(shape, T4)

    assert np.prod(layout(1).grid) >= T4.multiprocessors
    assert np.prod(layout(32).tile.block[:2]) >= 4 * np.prod(layout(1).tile.block[:2])
