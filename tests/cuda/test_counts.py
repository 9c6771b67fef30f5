"""The counts that tuning goes by, and the script that prints them."""

import json
from dataclasses import replace

import numpy as np
import onnx
import pytest
from click.testing import CliRunner
from onnx import TensorProto, helper, numpy_helper

import cugemm
from benchmarks import cuda_counts
from cugemm.kernels.cuda import tiles
from cugemm.kernels.cuda.gpu import T4
from cugemm.plan import Buffer, Conv, Ingest, Plan, Port
from cugemm.runtime.cuda.planner import Planner
from cugemm.runtime.selftest import ConvShape, conv_case
from tests.cuda import checks

pytestmark = [pytest.mark.nvrtc, pytest.mark.emulated, pytest.mark.usefixtures("emulated")]
pytest.importorskip("cupy", reason="needs the test-cuda extra")

SHAPE = ConvShape((16, 16), 64, 64, (3, 3))
MACS = 16 * 16 * 64 * 64 * 9


class OneTile(Planner):
    def layout(self, shape):
        return tiles.Layout(shape, tiles.Tile(tiles.Block(64, 64, 2, 2), 8, 2, 2, False), T4)


def conv_counts(name, channel_offset=0):
    (conv, *_) = (s for s in conv_case(SHAPE, "random").plan.steps if isinstance(s, Conv))
    source, target = (Buffer(16, 16, 96).view(channel_offset, 64) for _ in range(2))
    port = Port("x", (64, 16, 16))
    steps = (Ingest("x", port, source), replace(conv, source=source, target=target))
    plan, planner = Plan((port,), (), steps), OneTile(Planner.for_kernel(name, T4).engine, T4)
    return cuda_counts.count_plan(plan, planner, checks.random_inputs(plan))[1]


@pytest.mark.parametrize(
    ("name", "macs"), [("cuda-int8-mma", 8 * 8 * 16), ("cuda-int8-fused", 128)]
)
def test_a_layer_wastes_no_product_bank_pass_or_sector(name, macs):
    counts = conv_counts(name)
    assert (counts.blocks, counts.products, counts.spilled_bytes) == (4, MACS // macs, 0)
    assert counts.bank_passes == counts.least_bank_passes > 0
    assert counts.stored_sectors == counts.least_stored_sectors == 16 * 16 * 64 // 32
    # Each block loads its 9x9 patch, the weights and the epilogue's table once.
    assert counts.loaded_sectors == 4 * (9 * 9 * 64 + 9 * 64 * 64 + 20 * 64) // 32


def test_a_view_that_straddles_sectors_shows_as_uncoalesced():
    counts = conv_counts("cuda-int8-mma", channel_offset=16)
    assert counts.stored_sectors == 2 * counts.least_stored_sectors
    assert counts.loaded_sectors > counts.least_loaded_sectors


@pytest.mark.parametrize("planes", tiles._PLANES)
def test_any_eight_neighbours_store_to_different_banks(planes):
    units = np.arange(8 * planes).reshape(-1, 8)
    banks = (units % planes * tiles._plane_residue(planes) + units // planes) % 8
    assert (np.sort(banks) == np.arange(8)).all()


def test_a_bad_pitch_shows_as_bank_conflicts(monkeypatch):
    monkeypatch.setattr(tiles, "_plane_residue", lambda planes: 0)
    counts = conv_counts("cuda-int8-mma")
    assert counts.bank_passes > counts.least_bank_passes


def test_the_script_counts_a_file_and_compares_its_layers(tmp_path):
    random = np.random.default_rng(0)
    weights = numpy_helper.from_array(random.standard_normal((16, 3, 3, 3), np.float32), "w")
    x, y = (
        helper.make_tensor_value_info(name, TensorProto.FLOAT, shape)
        for name, shape in (("x", (1, 3, 10, 10)), ("y", (1, 16, 8, 8)))
    )
    graph = helper.make_graph(
        [helper.make_node("Conv", ["x", "w"], ["y"])], "g", [x], [y], [weights]
    )
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)
    onnx.save(model, tmp_path / "float.onnx")
    np.save(tmp_path / "x.npy", random.random((4, 3, 10, 10), np.float32))
    path = tmp_path / "int8.onnx"
    cugemm.quantize_onnx(tmp_path / "float.onnx", tmp_path / "x.npy", progress=False).save(path)

    def run(*arguments):
        return CliRunner().invoke(cuda_counts.main, list(map(str, arguments))).output

    table = run(path, "--every-layer")
    assert "no GPU ran it" in table and "3 launches" in table and "reference's bytes" in table
    kernels = [each["kernel"] for each in json.loads(run(path, "--json"))["launches"]]
    assert kernels[::2] == ["ingest", "emit"] and kernels[1].endswith("m8n8k16")
    assert run(tmp_path / "missing.onnx").count("\n") == 1
