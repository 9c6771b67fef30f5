"""The peers' copies of a network compute what its file does."""

import numpy as np
import onnx
import onnxruntime
import pytest

from benchmarks.gpu_stages import closeness
from cugemm.bench import graphs
from cugemm.graph.model import load_model
from cugemm.session import BUNDLED_DETECTOR

BATCH = np.random.default_rng(0).random((2, 3, 64, 64), np.float32)


def run(model, x):
    source = model.SerializeToString() if isinstance(model, onnx.ModelProto) else model
    session = onnxruntime.InferenceSession(source)
    return session.run(None, {session.get_inputs()[0].name: x})[0].astype(np.float32)


def error(actual, expected):
    return closeness(actual, expected, "FP16")["relative_error"]


@pytest.fixture(scope="module")
def expected(float_detector):
    return np.concatenate([run(float_detector, each[None]) for each in BATCH])


def test_a_file_of_one_sample_is_used_as_it_is_or_exported_for_a_batch(float_detector, expected):
    model = load_model(float_detector)
    assert graphs.as_given(model, 1) and not graphs.as_given(model, 2)
    assert error(run(graphs.float_graph(model, 2), BATCH), expected) < 1e-5


def test_half_precision_is_the_same_network_and_is_widened_again(
    float_detector, expected, tmp_path
):
    half = graphs.half_graph(load_model(float_detector), 2)
    onnx.checker.check_model(half, full_check=True)
    assert 1e-5 < error(run(half, BATCH.astype(np.float16)), expected) < 0.01
    onnx.save(half, tmp_path / "half.onnx")
    widened = graphs.float_graph(load_model(tmp_path / "half.onnx"), 2)
    assert error(run(widened, BATCH), expected) < 0.01


def test_wrong_scores_are_not_hidden_by_right_boxes(expected):
    for wrong in (np.nan, expected[:, 4:, ::-1]):
        output = expected.copy()
        output[:, 4:] = wrong
        assert "fault" in closeness(output, expected, "FP16")


def test_the_head_is_all_that_follows_the_last_layers(float_detector):
    proto = graphs.float_graph(load_model(float_detector), 1)
    head = set(graphs.head_nodes(proto))
    kinds = [node.op_type for node in proto.graph.node if node.name in head]
    assert (kinds.count("Conv"), kinds.count("Softmax"), kinds.count("Sigmoid")) == (1, 1, 1)


def test_a_quantized_file_gives_a_float_graph_with_nearly_its_outputs():
    model = load_model(BUNDLED_DETECTOR)
    proto = graphs.float_graph(graphs.dequantized(model), 1)
    assert not any("uantize" in node.op_type for node in proto.graph.node)
    x = np.random.default_rng(0).random((1, *model.inputs[0].shape), np.float32)
    np.testing.assert_allclose(run(proto, x)[:, 4:], run(BUNDLED_DETECTOR, x)[:, 4:], atol=0.05)


@pytest.mark.parametrize(("dtype", "most_error"), [("float32", 1e-5), ("float16", 0.01)])
def test_the_torch_network_gives_what_onnx_runtime_gives(
    float_detector, expected, dtype, most_error
):
    torch = pytest.importorskip("torch")
    from cugemm.bench.torch_network import TorchNetwork

    network = TorchNetwork(float_detector, "cpu", dtype := getattr(torch, dtype))
    (output,) = network([torch.tensor(BATCH, dtype=dtype)])
    assert error(output.float().numpy(force=True), expected) < most_error


@pytest.mark.filterwarnings("ignore")  # Tracing warns of every shape that it reads.
@pytest.mark.parametrize("pads", [(1, 1, 1, 1), (0, 0, 1, 1), (1, 0, 0, 2)])
def test_torchscript_pads_as_the_file_says(pads, tmp_path):
    pytest.importorskip("torch")
    from cugemm.bench.runtimes import torch

    window = f"kernel_shape = [3, 3], strides = [2, 2], pads = {list(pads)}"
    text = f"""<ir_version: 8, opset_import: ["" : 17]>
        padded (float[1, 1, 14, 15] x) => (float[1, 1, h, w] y)
        <float[1, 1, 3, 3] k = {{1, -2, 3, -4, 5, -6, 7, -8, 1}}> {{
            sums = Conv <{window}> (x, k)
            leaky = LeakyRelu(sums)
            means = AveragePool <kernel_shape = [2, 2], pads = [1, 1, 0, 0]> (leaky)
            y = MaxPool <{window}> (means)
        }}"""
    onnx.save(onnx.parser.parse_model(text), source := tmp_path / "padded.onnx")
    torch.convert(source, tmp_path / "padded.pt", ())
    x = BATCH[:1, :1, :14, :15].copy()
    (output,) = torch._on_cpu(tmp_path / "padded.pt")([x])()
    np.testing.assert_allclose(output, run(source, x), atol=1e-5)
