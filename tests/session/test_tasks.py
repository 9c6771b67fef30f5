"""Classifiers, sensor windows and raw tensors, and their preprocessing."""

import json
import pickle

import numpy as np
import onnx
import onnxruntime
import pytest
from PIL import Image

import cugemm
from cugemm import InputError, ModelError
from tests.small_models import COLOURS, channel_classifier, scene, tinted, windows

IMAGENET = np.array([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]])[..., None, None]


@pytest.fixture
def load(tmp_path):
    def made(shape=(3, 32, 32), model=None, **overrides):
        path = channel_classifier(tmp_path / "model.onnx", shape, **(model or {}))
        return cugemm.load(path, "cpu-fp32", **overrides)

    return made


def onnx_runtime(session, tensor):
    return onnxruntime.InferenceSession(session.model.files[0]).run(None, {"x": tensor})[0]


@pytest.mark.parametrize("size", [(256, 341), (500, 375), (91, 130), (224, 224)])
def test_a_classifier_gets_torchvisions_crop_and_imagenets_scaling(load, size, caplog):
    picture, session = scene(0, size), load((3, 224, 224))
    height, width = (int(side * 256 / min(size)) for side in size)
    resized = np.array(Image.fromarray(picture).resize((width, height), Image.Resampling.BICUBIC))
    crop = resized[round((height - 224) / 2) :, round((width - 224) / 2) :][:224, :224]
    session.run(np.zeros((1, 3, 224, 224), np.float32))
    assert not caplog.messages
    pixels = (session.preprocess(picture)[0] * IMAGENET[1] + IMAGENET[0]) * 255
    np.testing.assert_allclose(pixels, crop.transpose(2, 0, 1), atol=2.01)
    session.predict(picture)
    (assumed,) = caplog.messages
    assert "Assumed" in assumed and "mean 0.485,0.456,0.406, std 0.229,0.224,0.225" in assumed


@pytest.mark.parametrize("size", [(1, 1), (2, 4000), (4000, 2)])
def test_any_picture_can_be_cropped(load, size):
    assert load((3, 96, 96)).predict(tinted(1, size)).class_id == 1


@pytest.mark.parametrize("channels_last", [False, True])
@pytest.mark.parametrize("ending", [None, "Softmax", "LogSoftmax", "Sigmoid"])
def test_scores_are_probabilities_whatever_the_model_ends_with(load, channels_last, ending):
    shape = (32, 32, 3) if channels_last else (3, 32, 32)
    session = load(shape, {"channels_last": channels_last, "ending": ending}, names=COLOURS)
    picture = scene(3)
    tensor = session.preprocess(picture)
    (expected,) = onnx_runtime(session, tensor)
    if ending in (None, "LogSoftmax"):
        expected = np.exp(expected) / np.exp(expected).sum()
    for found in (session.predict(picture), session.postprocess(session.run(tensor), picture)):
        np.testing.assert_allclose(found.probabilities, expected, rtol=1e-4)
        assert found.names == [COLOURS[at] for at in np.argsort(-expected)]
    assert [each.name for each in session.predict([tinted(2), tinted(0)])] == ["blue", "red"]
    assert len(session.predict(picture, limit=2)) == 2
    assert (np.array(found.draw()) != picture).any()


@pytest.mark.parametrize(
    ("first", "white"),
    [
        ([("Div", 255)], 255),
        ([("Sub", [104, 117, 123])], 255),
        ([("Sub", IMAGENET[0]), ("Div", IMAGENET[1])], 1),
    ],
)
def test_a_model_that_scales_its_pixels_is_not_scaled_twice(load, first, white):
    tensor = load(model={"first": first}).preprocess(np.full((9, 9, 3), 255, np.uint8))
    np.testing.assert_array_equal(tensor, white)


def test_a_model_that_undoes_imagenets_scaling_gets_it(load):
    """As torchvision's GoogLeNet does."""
    first = [("Mul", IMAGENET[1] / 0.5), ("Add", (IMAGENET[0] - 0.5) / 0.5)]
    tensor = load(model={"first": first}).preprocess(np.full((9, 9, 3), 255, np.uint8))
    np.testing.assert_allclose(tensor * IMAGENET[1] + IMAGENET[0], 1, rtol=1e-5)


def test_what_ultralytics_writes_about_a_vector_is_heeded(load):
    entries = {"names": "{0: 'a', 1: 'b', 2: 'c'}", "stride": "1", "task": "classify"}
    white = np.full((9, 9, 3), 255, np.uint8)
    np.testing.assert_array_equal(load(model={"entries": entries}).preprocess(white), 1)
    for change in ({"task": "pose"}, {"names": "{0: 'a', 1: 'b'}"}):
        assert load(model={"entries": entries | change}).task == "raw"


def test_a_gray_model_gets_the_pictures_luma(load):
    session, picture = load((1, 28, 28)), scene(0, (28, 28))
    luma = picture @ [0.299, 0.587, 0.114] / 255
    np.testing.assert_allclose(session.preprocess(picture)[0, 0], luma, atol=0.003)
    assert session.predict(picture).class_id == 0


@pytest.mark.parametrize(
    ("overrides", "expected"),
    [
        ({"mean": 0.5, "std": 0.5}, [1, -0.6, -1]),
        ({"mean": 127.5, "std": 127.5}, [1, -0.6, -1]),
        ({"mean": 0, "std": 1 / 255}, [255, 51, 0]),
        ({"mean": np.array([104, 117, 123]), "std": 1, "bgr": True}, [-104, -66, 132]),
        ({"bgr": True}, [-0.406 / 0.225, -0.256 / 0.224, 0.515 / 0.229]),
    ],
)
def test_overrides_reach_the_input_and_survive_pickling(load, overrides, expected):
    session = pickle.loads(pickle.dumps(load(**overrides)))
    picture = np.full((9, 9, 3), (255, 51, 0), np.uint8)
    np.testing.assert_allclose(session.preprocess(picture)[0, :, 0, 0], expected, rtol=1e-5)
    assert session.predict(picture).class_id == np.argmax(expected)


@pytest.mark.parametrize(("std", "is_noted"), [(1, False), (1 / 255, True), (0.5, True)])
def test_values_that_an_int8_file_was_not_calibrated_for_are_noted(
    int8_detector, caplog, std, is_noted
):
    cugemm.load(int8_detector, "cpu-int8", mean=0, std=std).predict(scene(0))
    assert ("not calibrated for" in caplog.text) == is_noted


def test_a_bgr_detector_sees_the_colours_swapped(int8_detector):
    plain, swapped = (cugemm.load(int8_detector, "cpu-int8", bgr=bgr) for bgr in (None, True))
    found = swapped.predict(scene(0), 0.01)
    assert list(found) == list(plain.predict(scene(0)[..., ::-1], 0.01))
    assert list(found) != list(plain.predict(scene(0), 0.01))


@pytest.mark.parametrize(
    ("file", "text"),
    [
        ("names.txt", "\ufeff#1, best\r\ntwo\r\n\r\n3\r\n"),
        ("data.yaml", "names: {0: '#1, best', 1: two, 2: 3}"),
    ],
)
def test_names_come_from_a_file(load, tmp_path, file, text):
    (tmp_path / file).write_bytes(text.encode())
    assert load(names=str(tmp_path / file)).names == ("#1, best", "two", "3")


@pytest.mark.parametrize(
    ("shape", "overrides", "message"),
    [
        ((3, 32, 32), {"names": "a,b"}, "3 classes, but 2"),
        ((3, 32, 32), {"names": "missing.txt"}, "missing.txt"),
        ((3, 32, 32), {"mean": [0.5, 0.5]}, "3 channels"),
        ((3, 32, 32), {"std": 0}, "positive"),
        ((3, 32, 32), {"mean": float("nan")}, "finite"),
        ((3, 32, 32), {"mean": "grey"}, "finite"),
        ((1, 28, 28), {"bgr": True}, "no colour"),
        ((3, 20), {"mean": [1, 2]}, "3 channels"),
    ],
)
def test_wrong_overrides_are_refused(load, shape, overrides, message):
    with pytest.raises(InputError, match=message):
        load(shape, **overrides)


def test_a_quantized_file_keeps_its_preprocessing_and_names(tmp_path, calibration, caplog):
    given = {"mean": (0.1, 0.2, 0.3), "std": 0.5, "names": COLOURS, "bgr": True}
    path = channel_classifier(tmp_path / "float.onnx", (3, 96, 96))
    cugemm.quantize_onnx(path, calibration, progress=False, **given).save(tmp_path / "int8.onnx")
    session, picture = cugemm.load(tmp_path / "int8.onnx", "cpu-int8"), scene(5)
    tensor = session.preprocess(picture)
    np.testing.assert_array_equal(
        tensor, cugemm.load(path, "cpu-fp32", **given).preprocess(picture)
    )
    np.testing.assert_array_equal(
        session.predict(picture).probabilities,
        session.postprocess(session.run(tensor), picture).probabilities,
    )
    assert (session.task, session.names, caplog.messages) == ("classify", COLOURS, [])


@pytest.mark.parametrize("change", [{"mean": [0], "std": [1]}, {"resize": "none"}, {"std": []}])
def test_stored_preprocessing_that_does_not_fit_is_refused(load, change):
    stored = {"resize": "crop", "channels": "RGB", "mean": [0] * 3, "std": [1] * 3} | change
    entry = {"format": 1, "names": None, "provenance": {}, "preprocessing": stored}
    with pytest.raises(ModelError, match="metadata entry"):
        load(model={"entries": {"cugemm": json.dumps(entry)}})


@pytest.mark.parametrize("shape", [(3, 20), (3, 1, 20)])
def test_windows_come_alone_stacked_listed_or_in_a_file(load, tmp_path, shape):
    session, labels = load(shape), [2, 0, 1, 1]
    data = windows(labels)
    np.save(tmp_path / "w.npy", data)
    assert session.task == "series"
    assert session.predict(data[0]).class_id == 2
    assert [each.class_id for each in session.predict(data[:1])] == [2]
    for many in (data, list(data), iter(data), tmp_path / "w.npy", (data * 100).astype(np.int16)):
        assert [each.class_id for each in session.predict(many)] == labels


def test_a_sensor_mean_and_std_apply_to_predict_but_not_to_run(load):
    session = load((20, 3), {"channels_last": True}, mean=[0, 0, -5], std=[1, 2, 10])
    data = windows([0, 1]).transpose(0, 2, 1).astype(np.float32)
    np.testing.assert_allclose(session.run(data)[0], onnx_runtime(session, data), atol=1e-5)
    logits = onnx_runtime(session, np.float32((data - [0, 0, -5]) / [1, 2, 10]))
    found = [each.probabilities for each in session.predict(data)]
    np.testing.assert_allclose(found, np.exp(logits) / np.exp(logits).sum(1)[:, None], rtol=1e-4)


@pytest.mark.parametrize(
    ("given", "message"),
    [
        (np.zeros((4, 20, 3)), "another order"),
        (np.zeros((20, 3)), "another order"),
        (np.zeros((4, 3, 21)), r"\[samples, 3, 20\]"),
        (np.full((3, 20), np.nan), "NaN"),
        ([np.zeros((3, 20)), np.zeros((3, 5))], "arrays of numbers"),
        ("photo.jpg", "photo.jpg"),
    ],
)
def test_wrong_windows_are_refused(load, given, message):
    with pytest.raises(InputError, match=message):
        load((3, 20)).predict(given)


@pytest.mark.parametrize(
    ("width", "output", "ending", "task"),
    [
        (128, "y", "Identity(pooled)", "raw"),
        (128, "y", "LpNormalization(linear)", "raw"),
        (128, "y", "HardSwish(linear)", "raw"),
        (128, "image_embeds", "Identity(linear)", "raw"),
        (128, "y", "Identity(linear)", "classify"),
        (128, "y", "Softmax(pooled)", "classify"),
        (128, "y", "LogSoftmax(linear)", "classify"),
        (200, "y", "Identity(pooled)", "classify"),
    ],
)
def test_an_embedding_is_not_taken_for_class_scores(tmp_path, width, output, ending, task):
    model = onnx.parser.parse_model(
        '<ir_version: 8, opset_import: ["" : 17]>'
        f"backbone (float[1, 3, 8, 8] x) => (float[1, {width}] {output})"
        "{ maps = Conv(x, filters) active = Relu(maps) mean = GlobalAveragePool(active)"
        + " pooled = Flatten(mean)"
        + " linear = Gemm(pooled, matrix)" * ("linear" in ending)
        + f" {output} = {ending} }}"
    )
    for name, shape in (("filters", (width, 3, 1, 1)), ("matrix", (width, width))):
        weights = np.random.default_rng(0).normal(size=shape).astype(np.float32)
        model.graph.initializer.append(onnx.numpy_helper.from_array(weights, name))
    onnx.save(model, path := tmp_path / "backbone.onnx")
    session = cugemm.load(path, "cpu-fp32")
    named = cugemm.load(path, "cpu-fp32", names=[f"c{at}" for at in range(width)])
    assert (session.task, named.task) == (task, "classify")
    np.testing.assert_array_equal(session.preprocess(scene(0)), named.preprocess(scene(0)))
    assert named.predict(scene(0)).name.startswith("c")
    if ending == "HardSwish(linear)":
        inputs = session.preprocess(scene(0))
        quantized = cugemm.quantize_onnx(path, inputs, method="minmax", progress=False)
        quantized.save(tmp_path / "int8.onnx")
        assert cugemm.load(tmp_path / "int8.onnx", "cpu-fp32").task == task


def test_paths_that_threads_decode_keep_their_order(load, tmp_path):
    paths = [tmp_path / f"{number}.png" for number in range(40)]
    for number, path in enumerate(paths):
        Image.fromarray(scene(number, (20 + number, 30))).save(path)
    session = load(threads=2)
    for path, found in zip(paths, session.predict(paths), strict=True):
        assert found.source == path
        np.testing.assert_array_equal(found.probabilities, session.predict(path).probabilities)
    paths[35].write_bytes(b"")
    with pytest.raises(InputError, match=r"35\.png"):
        session.predict(paths)


@pytest.mark.parametrize("output", [(6, 40), (40, 6), (56, 40)])
def test_outputs_that_only_look_like_a_detectors_are_not_decoded(tmp_path, output):
    channels = output[0] * output[1] // 40
    model = onnx.parser.parse_model(
        '<ir_version: 8, opset_import: ["" : 17]>'
        f"alike (float[1, 3, 5, 8] x) => (float[1, {output[0]}, {output[1]}] y)"
        f"<int64[3] shape = {{1, {output[0]}, {output[1]}}}>"
        "{ maps = Conv(x, weights) y = Reshape(maps, shape) }"
    )
    weights = np.ones((channels, 3, 1, 1), np.float32)
    model.graph.initializer.append(onnx.numpy_helper.from_array(weights, "weights"))
    onnx.helper.set_model_props(model, {"names": "{0: 'a', 1: 'b'}", "task": "detect"})
    onnx.save(model, tmp_path / "alike.onnx")
    session = cugemm.load(tmp_path / "alike.onnx", "cpu-fp32")
    with pytest.raises(InputError, match=r"Session\.run"):
        session.predict(scene(0))
    tensor = session.preprocess(scene(0))
    np.testing.assert_allclose(session.run(tensor)[0], onnx_runtime(session, tensor), atol=1e-5)


def test_integer_ports_and_outputs_without_a_batch_are_as_in_onnx_runtime(tmp_path):
    model = onnx.parser.parse_model(
        '<ir_version: 8, opset_import: ["" : 17]>'
        "forms (uint8[1, 3, 4, 4] x) => (int64[1, 4, 4] best, float[3] means) {"
        "  pixels = Cast<to = 1>(x)"
        "  best = ArgMax<axis = 1, keepdims = 0>(pixels)"
        "  pooled = GlobalAveragePool(pixels)"
        "  means = Squeeze(pooled) }"
    )
    onnx.save(model, tmp_path / "forms.onnx")
    session, picture = cugemm.load(tmp_path / "forms.onnx", "cpu-fp32"), scene(0, (4, 4))
    pixels = picture.transpose(2, 0, 1)[None]
    expected = onnxruntime.InferenceSession(tmp_path / "forms.onnx").run(None, {"x": pixels})
    for given in (pixels, session.preprocess(picture)):
        for ours, theirs in zip(session.run(given), expected, strict=True):
            np.testing.assert_array_equal(ours, theirs, strict=True)


def one_class_yolov5(path):
    """Its output, [1, 16, 6], could be a transposed two-class YOLOv8's."""
    model = onnx.parser.parse_model(
        '<ir_version: 8, opset_import: ["" : 17]>'
        "yolov5 (float[1, 3, 32, 32] x) => (float[1, 16, 6] y)"
        "<int64[5] cells = {1, 1, 6, 4, 4}, int64[3] parts = {2, 2, 2}, int64[3] rows = {1, 16, 6},"
        " float two = {2}, float stride = {8}, float[2] anchor = {6, 9}> {"
        "  logits = Conv<strides = [8, 8]>(x, weights)"
        "  by_anchor = Reshape(logits, cells)"
        "  turned = Transpose<perm = [0, 1, 3, 4, 2]>(by_anchor)"
        "  s = Sigmoid(turned)"
        "  xy, wh, scores = Split<axis = 4>(s, parts)"
        "  xy2 = Mul(xy, two)  moved = Add(xy2, grid)  centres = Mul(moved, stride)"
        "  wh2 = Mul(wh, two)  squared = Pow(wh2, two)  sizes = Mul(squared, anchor)"
        "  joined = Concat<axis = 4>(centres, sizes, scores)"
        "  y = Reshape(joined, rows) }"
    )
    weights = np.random.default_rng(0).normal(0, 0.1, (6, 3, 8, 8))
    grid = np.indices((4, 4))[::-1].transpose(1, 2, 0) - 0.5
    for name, values in (("weights", weights), ("grid", grid)):
        model.graph.initializer.append(onnx.numpy_helper.from_array(np.float32(values), name))
    onnx.save(model, path)
    return path


@pytest.mark.parametrize("kernel", ["cpu-fp32", "cpu-int8"])
def test_a_one_class_yolov5_scores_objectness_times_class(tmp_path, calibration, kernel):
    path, picture = one_class_yolov5(tmp_path / "float.onnx"), scene(0, (32, 32))
    if kernel == "cpu-int8":
        cugemm.quantize_onnx(path, calibration, progress=False).save(path := tmp_path / "int8.onnx")
    session = cugemm.load(path, kernel)
    (rows,) = onnx_runtime(session, session.preprocess(picture))
    rows = rows[np.argsort(-rows[:, 4] * rows[:, 5])]
    corners = np.hstack([rows[:, :2] - rows[:, 2:4] / 2, rows[:, :2] + rows[:, 2:4] / 2]).clip(
        0, 32
    )
    found = session.predict(picture, conf=0, iou=1, limit=5)
    assert session.names == ("class0",)
    np.testing.assert_allclose(found.scores, rows[:5, 4] * rows[:5, 5], atol=1e-4)
    np.testing.assert_allclose(found.boxes, corners[:5], atol=0.01)
