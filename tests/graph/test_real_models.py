"""Other people's files either agree with ONNX Runtime or are refused in one line."""

import onnx

from cugemm.errors import ModelError
from cugemm.graph.model import load_model
from cugemm.runtime.program import picture_tensor
from cugemm.tasks.pictures import find_pictures, load_picture
from tests.graph.oracle import (
    assert_close,
    assert_layers_within_one_step,
    float_outputs,
    onnx_runtime,
)


def photo(shared, model):
    picture = load_picture(find_pictures(shared / "data/fire/test/images")[0])
    return [picture_tensor(picture, model.inputs[0].shape[1:], model.pixel_values)]


def test_each_shared_model_agrees_or_is_refused(shared):
    ran = set()
    for path in (shared / "models").rglob("*.onnx"):
        try:
            model = load_model(path)
        except ModelError as error:
            assert str(error).startswith(f"{path}: ") and str(error).isprintable()
            continue
        inputs = photo(shared, model)
        assert_close(float_outputs(path, inputs), onnx_runtime(onnx.load(path), inputs).values())
        ran.add(path.stem)
    assert ran >= {"coco_yolov8n", "fire_yolov8n"}


def test_each_layer_of_the_int8_fire_model_is_within_one_step(shared, fire_int8):
    onnx.checker.check_model(fire_int8, full_check=True)
    # The input, 57 convolutions before the logits, 3 pools and 2 upsamples.
    assert assert_layers_within_one_step(fire_int8, photo(shared, load_model(fire_int8))) == 63
