"""The peers' copies of a network compute what its file does. This needs no GPU."""

import numpy as np
import onnx
import onnxruntime
import pytest

from benchmarks.gpu_stages import closeness
from benchmarks.gpu_tensorrt import half_precision
from cugemm.graph.layers import Window
from cugemm.graph.model import load_model

BATCH = np.random.default_rng(0).random((2, 3, 64, 64), np.float32)


@pytest.fixture(scope="module")
def expected(float_detector):
    session = onnxruntime.InferenceSession(float_detector)
    return np.concatenate([session.run(None, {"images": each[None]})[0] for each in BATCH])


def test_the_file_for_tensorrt_is_the_network_in_half_precision(float_detector, expected):
    proto = half_precision(load_model(float_detector), len(BATCH))
    onnx.checker.check_model(proto, full_check=True)
    session = onnxruntime.InferenceSession(proto.SerializeToString())
    (output,) = session.run(None, {"images": BATCH.astype(np.float16)})
    assert output.dtype == np.float16
    assert closeness(output.astype(np.float32), expected, "FP16")["relative_error"] < 0.01


def test_wrong_scores_are_not_hidden_by_right_boxes(expected):
    for wrong in (np.nan, expected[:, 4:, ::-1]):
        output = expected.copy()
        output[:, 4:] = wrong
        assert "fault" in closeness(output, expected, "FP16")


@pytest.mark.parametrize(("dtype", "most_error"), [("float32", 1e-5), ("float16", 0.01)])
def test_the_torch_network_gives_what_onnx_runtime_gives(
    float_detector, expected, dtype, most_error
):
    torch = pytest.importorskip("torch")
    from benchmarks.gpu_torch import Detector

    detector = Detector(load_model(float_detector), "cpu", getattr(torch, dtype))
    output = detector(detector.channels_last(BATCH)).float().numpy()
    assert closeness(output, expected, "FP16")["relative_error"] < most_error


@pytest.mark.parametrize("pads", [(1, 1, 1, 1), (0, 0, 1, 1), (1, 0, 0, 2), (0, 0, 0, 0)])
@pytest.mark.parametrize("size", [(6, 7), (7, 8)])
@pytest.mark.parametrize("stride", [1, 2])
def test_torch_pads_as_the_window_says(pads, size, stride):
    torch = pytest.importorskip("torch")
    from benchmarks.gpu_torch import _padding

    conv, pad = torch.nn.functional.conv2d, torch.nn.functional.pad
    x, weights = torch.arange(np.prod(size)).float().reshape(1, 1, *size), torch.ones(1, 1, 3, 3)
    padded, padding = _padding(x, Window((3, 3), (stride, stride), pads=pads), 0)
    plain = conv(pad(x, (pads[1], pads[3], pads[0], pads[2])), weights, stride=stride)
    assert torch.equal(conv(padded, weights, stride=stride, padding=padding), plain)
    assert padded is x or pads != (1, 1, 1, 1)
