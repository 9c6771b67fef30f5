"""Each random graph either means to us what it means to ONNX Runtime, or is refused."""

import numpy as np
import onnx
import pytest
from onnxruntime.capi.onnxruntime_pybind11_state import Fail, InvalidArgument, RuntimeException

import cugemm
from cugemm.graph.export import to_onnx
from cugemm.graph.model import load_model
from tests.graph.oracle import (
    assert_close,
    assert_layers_within_one_step,
    float_outputs,
    onnx_runtime,
    reference_program,
    refusal,
    saved,
)
from tests.graph.random_graphs import RandomGraph


def check_graph(seed, folder):
    """Whether the graph ran."""
    graph = RandomGraph(seed)
    proto = graph.model()
    path = saved(proto, folder)
    own, other = graph.sample(3, (17, 14)), graph.sample(2, (24, 36))
    try:
        expected = onnx_runtime(proto, own).values()
    except (Fail, InvalidArgument, RuntimeException):
        refusal(load_model, path)
        return False
    try:
        model = load_model(path)
    except cugemm.ModelError as error:
        assert not graph.is_supported or "wider than its input" in str(error)
        return False
    assert_close(float_outputs(path, own), expected)
    assert_close(reference_program(path, own, float32=True).run(own), expected, tolerance=0.02)
    assert_close(onnx_runtime(to_onnx(model), own).values(), expected)
    if 12 % model.stride == 0:
        assert_close(float_outputs(path, other), onnx_runtime(proto, other).values())

    np.savez(folder / "samples.npz", **{x.name: y for x, y in zip(graph.inputs, own, strict=True)})
    quantized = cugemm.quantize_onnx(path, folder / "samples.npz", progress=False).proto
    onnx.checker.check_model(quantized, full_check=True)
    path, first = saved(quantized, folder, "int8.onnx"), [x[:1] for x in own]
    assert_layers_within_one_step(path, first)
    outputs = reference_program(path, own).run(own)
    for ours, theirs in zip(outputs, expected, strict=True):
        assert np.abs(ours - theirs).mean() <= 0.05 * max(1, np.abs(theirs).max())
    assert list(onnx_runtime(quantized, own, optimized=True)) == graph.outputs
    return True


@pytest.mark.parametrize("first_seed", range(0, 200, 25))
def test_random_graphs_match_onnx_runtime_or_are_refused(first_seed, tmp_path):
    ran = [check_graph(seed, tmp_path) for seed in range(first_seed, first_seed + 25)]
    assert sum(ran) >= 15
