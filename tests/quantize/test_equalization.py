"""Awkward numbers come out right, judged on samples that did not calibrate."""

import numpy as np
import onnx
import pytest

from cugemm.errors import ModelError
from cugemm.graph.model import load_model
from cugemm.graph.numpy_functions import FUNCTIONS
from cugemm.graph.walker import walk
from cugemm.quantize import equalization
from cugemm.quantize.grids import METHODS
from cugemm.quantize.groups import scale_groups
from cugemm.quantize.options import Options
from cugemm.quantize.quantizer import quantize_model
from cugemm.tasks.samples import array_samples
from tests.graph.oracle import assert_close, onnx_runtime, saved
from tests.graph.random_graphs import RandomGraph
from tests.quantize.chains import LENGTH, chain, config, filters, normal, quantized, relative_error

UNITS = np.float32([1e-4, 1e-2, 1, 9.81, 300, 1e5])[:, None]
OFFSETS = np.float32([0, 0, 0, 0, 2e4, 1e7])[:, None]
SIZES = np.float32(np.geomspace(1e-3, 1e3, 16))[:, None]
FIRST, LAST = filters(16, 6, 3), filters(4, 16, seed=1)
TINY = np.where(np.arange(16) == 3, 1e-20, 1)[:, None, None]
RELU = ("Relu",)

# The steps, and the units and offsets of the input.
AWKWARD = {
    "inputs in different units": ([("Conv", FIRST / UNITS), RELU, ("Conv", LAST)], UNITS, 0),
    "inputs far from zero, normalized in the graph": (
        [("Sub", OFFSETS), ("Div", UNITS), ("Conv", FIRST), RELU, ("Conv", LAST)],
        UNITS,
        OFFSETS,
    ),
    "inputs far from zero, normalized in the weights": (
        [("Conv", (w := FIRST[..., :1] / UNITS), -(w * OFFSETS).sum((1, 2))), RELU, ("Conv", LAST)],
        UNITS,
        OFFSETS,
    ),
    "a constant input": (
        [("Conv", FIRST[..., :1]), RELU, ("Conv", LAST)],
        UNITS < 1e5,
        OFFSETS > 1e6,
    ),
    "channels of different sizes": (
        [("Conv", FIRST * SIZES[..., None]), RELU, ("Conv", LAST / SIZES)],
        1,
        0,
    ),
    "one huge channel behind a hard-swish": (
        [
            ("Conv", FIRST * (big := np.where(SIZES > 900, 500, 1))[..., None]),
            ("HardSwish",),
            ("Conv", LAST / big),
        ],
        1,
        0,
    ),
    "dead channels": ([("Conv", FIRST * (SIZES > 1)[..., None]), RELU, ("Conv", LAST)], 1, 0),
    "unread channels": (
        [("Conv", FIRST * np.maximum(SIZES, 1)[..., None]), RELU, ("Conv", LAST * (SIZES < 1))],
        1,
        0,
    ),
    "a large bias on tiny weights": (
        [
            ("Conv", FIRST * TINY, 5000.0 * (TINY.ravel() < 1)),
            RELU,
            ("Conv", LAST, -5000 * LAST[:, 3, 0]),
        ],
        1,
        0,
    ),
    "a tensor that is always zero": (
        [("Conv", FIRST, np.full(16, -99)), RELU, ("Conv", LAST, np.arange(4))],
        1,
        0,
    ),
    "a constant tensor": ([("Conv", FIRST * 0, np.arange(16)), RELU, ("Conv", LAST)], 1, 0),
}


@pytest.mark.parametrize("method", METHODS[:2])
@pytest.mark.parametrize("name", AWKWARD)
def test_awkward_numbers_come_out_right_in_8_bits(name, method, tmp_path):
    steps, units, offsets = AWKWARD[name]
    seen, unseen = np.split(np.float32(normal(128, 6, LENGTH) * units + offsets), 2)
    model = chain(tmp_path, *steps)
    int8 = quantized(model, seen, method=method, config=config(tmp_path, (".*", "int8")))
    assert relative_error(model, int8, unseen) < 0.04
    (theirs,) = onnx_runtime(onnx.load(int8), [unseen], optimized=True).values()
    assert np.isfinite(theirs).all()


def test_a_channel_that_calibration_hardly_woke_is_not_stretched_to_that(tmp_path):
    bias = np.where(np.arange(16) == 0, -3.2, 0) * SIZES[:, 0]
    model = chain(tmp_path, ("Conv", FIRST * SIZES[..., None], bias), RELU, ("Conv", LAST / SIZES))
    int8 = quantized(model, normal(64, 6, LENGTH), config=config(tmp_path, (".*", "int8")))
    waking = np.zeros((1, 6, LENGTH), np.float32)
    waking[0, :, 4:7] = FIRST[0] * 4.2 / (FIRST[0] ** 2).sum()
    (exact,), (found,) = (onnx_runtime(onnx.load(x), [waking]).values() for x in (model, int8))
    assert np.abs(found - exact).max() < 0.2 * np.abs(LAST[:, 0]).max()


@pytest.mark.parametrize("first_seed", [0, 20])
def test_gains_leave_any_float_graphs_results_alone(first_seed, monkeypatch, tmp_path):
    monkeypatch.setattr(equalization, "_WORTHWHILE_DRIFT", -np.inf)
    monkeypatch.setattr(equalization, "_WORTHWHILE_SHARE", -np.inf)
    gained = 0
    for seed in range(first_seed, first_seed + 20):
        graph = RandomGraph(seed)
        try:
            model = load_model(saved(graph.model(), tmp_path))
        except ModelError:
            continue
        if not scale_groups(model.network):
            continue
        arrays = {x.name: y for x, y in zip(graph.inputs, graph.sample(3, (17, 14)), strict=True)}
        samples = array_samples(arrays, model, "the samples")
        network = quantize_model(model, samples, Options(method="minmax")).network
        before, after = (
            {layer.output: x[None] for layer, x in walk(each, samples.read(0), FUNCTIONS)}
            for each in (model.network, network)
        )
        assert_close(*([values[name] for name in network.results] for values in (after, before)))
        gained += sum(getattr(layer, "gain", None) is not None for layer in network.layers)
    assert gained >= 10


def test_gains_for_16_bits_refine_the_small_weights_of_loud_channels(monkeypatch, tmp_path):
    monkeypatch.setattr(equalization, "_best_recipe", lambda *_: None)  # no gains for 8 bits
    loudness = np.where(np.arange(16) < 8, 1, 0.05)[:, None]
    seen, unseen = np.split(np.float32(normal(64, 16, LENGTH) * loudness), 2)
    steps = ("Conv", np.eye(16)[..., None]), ("Conv", filters(16, 16) / loudness)
    model = chain(tmp_path, *steps)
    rules = config(tmp_path, (".*", "int16"))
    refined = relative_error(model, quantized(model, seen, config=rules), unseen)
    monkeypatch.setattr(equalization, "_BALANCING_STEPS", 0)
    assert refined < 0.4 * relative_error(model, quantized(model, seen, config=rules), unseen)
