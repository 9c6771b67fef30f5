"""Other people's files agree with ONNX Runtime, and none of them needs the host."""

import numpy as np
import onnx
import pytest

from cugemm.graph.export import to_onnx
from cugemm.graph.model import load_model
from cugemm.runtime.program import picture_tensor
from cugemm.tasks.finding import find_pictures
from cugemm.tasks.pictures import load_picture
from tests.graph.oracle import (
    assert_close,
    assert_layers_within_one_step,
    float_outputs,
    kinds,
    noise,
    onnx_runtime,
    saved,
)

# Each file's task, and another size for those that are dynamic.
FLOAT_MODELS = {
    "coco_yolo11n_320": ("detect", None),
    "coco_yolov5n_fp16": ("detect", None),
    "fire_yolov8n": ("detect", None),
    "mobilenetv3_small": ("classify", None),
    "resnet18": ("classify", None),
    "zoo/conv1d_streaming_espdl": ("series", None),
    "zoo/fastestdet": ("raw", None),
    "zoo/mnist_cntk": ("classify", None),
    "zoo/ppocr_cls_mobilenetv3_paddle": ("classify", (48, 192)),
    "zoo/selfie_segmentation_tf2onnx_nhwc": ("raw", None),
    "zoo/yolox_nano": ("raw", None),
    "zoo/yunet_n_dynamic": ("raw", (96, 160)),
}


@pytest.mark.parametrize("name", FLOAT_MODELS)
def test_each_shared_model_and_its_export_agree_with_onnx_runtime(name, shared, tmp_path):
    (task, size), path = FLOAT_MODELS[name], shared / f"models/{name}.onnx"
    model = load_model(path)
    assert model.task == task and "Fallback" not in kinds(model)
    model = model.at([port.shape for port in model.inputs_at(size)])
    dtype, tolerance = (np.float16, 0.05) if "fp16" in name else (np.float32, 2e-4)
    x = noise(1, *model.inputs[0].shape).astype(dtype)
    expected = onnx_runtime(onnx.load(path), [x]).values()
    assert_close(float_outputs(path, [x]), expected, tolerance)
    export = to_onnx(model)
    assert_close(onnx_runtime(export, [x.astype(np.float32)]).values(), expected, tolerance)
    assert kinds(load_model(saved(export, tmp_path))) == kinds(model)


def test_our_export_of_a_dynamic_file_still_takes_other_sizes(shared, tmp_path):
    path, x = shared / "models/zoo/yunet_n_dynamic.onnx", [noise(2, 3, 64, 96)]
    export = saved(to_onnx(load_model(path)), tmp_path)
    assert_close(float_outputs(export, x), onnx_runtime(onnx.load(path), x).values())


def test_each_layer_of_the_int8_fire_model_is_within_one_step(shared, fire_int8):
    onnx.checker.check_model(fire_int8, full_check=True)
    model = load_model(fire_int8)
    picture = load_picture(find_pictures(shared / "data/fire/test/images")[0])
    x = picture_tensor(picture, model.inputs[0].shape[1:], model.pixel_values)
    # The input, 57 convolutions before the logits, 3 pools and 2 upsamples.
    assert assert_layers_within_one_step(fire_int8, [x]) >= 63
