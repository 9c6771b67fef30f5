"""YOLOv8 is recognised by what it computes, and is then free of its batch and size."""

import numpy as np
import onnx
import pytest
from onnxruntime.transformers.float16 import convert_float_to_float16

import cugemm
from cugemm import plan
from cugemm.graph.model import load_model
from cugemm.graph.onnx_file import OPSETS
from cugemm.graph.random_yolov8 import yolov8
from cugemm.runtime.lowering import lower
from tests.graph.exports import Export, scrambled
from tests.graph.oracle import (
    assert_close,
    assert_layers_within_one_step,
    float_outputs,
    noise,
    onnx_runtime,
    reference_program,
    refusal,
    saved,
)

FORMS = {
    "static": {},
    "boxes and scores apart": {"joined": False, "classes": 80},
    "one class": {"classes": 1, "opset": 13},
    "as many classes as box logits": {"classes": 64, "joined": False},
    "dynamic": {"dynamic": True, "opset": 12},
    "dynamic with chunk": {"dynamic": True, "chunk": True, "opset": 11},
    "batch of three": {"batch": 3, "opset": 19},
    "pruned to odd widths": {"pruned": True, "opset": 21},
    "unfolded BatchNorm": {"batch_norm": True, "chunk": True},
    "five bins by MatMul": {"mean": "MatMul", "bins": 5, "opset": 22},
    "newest opset": {"dynamic": True, "opset": OPSETS[-1]},
}


@pytest.mark.parametrize("form", FORMS.values(), ids=FORMS)
def test_every_form_matches_onnx_runtime_in_float_and_int8(form, tmp_path):
    export = Export(**form)
    proto = scrambled(export.model())
    path, x = saved(proto, tmp_path), noise(export.batch, 3, *export.size)
    model = load_model(path)
    assert (model.task, len(model.names), model.stride) == ("detect", export.classes, 32)
    assert_close(float_outputs(path, [x]), onnx_runtime(proto, [x]).values())

    quantized = cugemm.quantize_onnx(path, x, progress=False).proto
    onnx.checker.check_model(quantized, full_check=True)
    assert assert_layers_within_one_step(saved(quantized, tmp_path, "int8.onnx"), [x[:1]]) > 60


@pytest.mark.parametrize("shape", [(2, 3, 32, 32), (3, 3, 160, 64), (1, 3, 32, 224)])
def test_a_static_file_runs_at_any_batch_and_size_as_its_dynamic_twin_does(shape, tmp_path):
    path, x = saved(Export().model(), tmp_path), noise(*shape)
    expected = onnx_runtime(Export(dynamic=True).model(), [x]).values()
    assert_close(float_outputs(path, [x]), expected)
    # The float plan has the kernels' SiLU, whose error adds up over the layers.
    assert_close(reference_program(path, [x], float32=True).run([x]), expected, tolerance=0.02)


def test_a_half_precision_export_is_computed_in_float32(tmp_path):
    proto, x = Export().model(), noise(1, 3, 64, 96)
    expected = onnx_runtime(proto, [x]).values()
    half = convert_float_to_float16(proto, keep_io_types=True, op_block_list=["Resize", "Softmax"])
    assert_close(float_outputs(saved(half, tmp_path), [x]), expected, tolerance=0.02)


@pytest.mark.parametrize(
    "flaw",
    ["anchors", "strides", "bins", "corners", "objectness", "mask coefficients", "transposed"],
)
def test_a_head_that_only_looks_like_yolov8_gives_raw_tensors(flaw, tmp_path):
    proto, x = Export(flaw=flaw).model(), [noise(1, 3, 64, 96)]
    model = load_model(path := saved(proto, tmp_path))
    assert (model.task, model.head) == ("raw", None)
    assert_close(float_outputs(path, x), onnx_runtime(proto, x).values())


def test_a_file_that_only_claims_to_be_dynamic_runs_at_its_own_size_alone(tmp_path):
    proto = Export().model()
    proto.graph.input[0].type.tensor_type.shape.dim[3].dim_param = "width"
    model = load_model(saved(proto, tmp_path))
    assert model.task == "detect"
    assert "such as 64x96" in refusal(model.at, [(3, 64, 128)])


@pytest.fixture(scope="module")
def detector(tmp_path_factory):
    return saved(Export().model(), tmp_path_factory.mktemp("detector"))


@pytest.mark.parametrize(
    ("imgsz", "message"),
    [
        (100, "multiples of 32. Use 128x128"),
        ((64, 33), "Use 64x64"),
        (32_000, "over the limit of 2 GiB"),
        (0, "imgsz must be"),
        (64.0, "imgsz must be"),
        ("64", "imgsz must be"),
        ((64, 64, 3), "imgsz must be"),
    ],
)
def test_a_size_that_cannot_work_is_refused_before_calibration(detector, imgsz, message):
    assert message in refusal(cugemm.quantize_onnx, detector, "never read", imgsz=imgsz)


def test_yolov8n_lowers_with_no_copies_and_no_lone_adds(tmp_path):
    path = saved(yolov8(size=(32, 32)), tmp_path)
    cugemm.quantize_onnx(path, noise(1, 3, 32, 32), progress=False).save(tmp_path / "int8.onnx")
    steps = lower(load_model(tmp_path / "int8.onnx"), [(3, 640, 640)]).steps
    kinds = [type(step) for step in steps]
    # Of 63 convolutions, the first two of each level's branches are merged.
    counts = {plan.Ingest: 1, plan.Conv: 60, plan.MaxPool: 3, plan.Upsample: 2, plan.Decode: 3}
    assert {kind: kinds.count(kind) for kind in kinds} == counts
    convs = [step for step in steps if isinstance(step, plan.Conv)]
    assert sum(step.epilogue.residual is not None for step in convs) == 6
    assert sum(step.target.dtype == np.float32 for step in convs) == 6
