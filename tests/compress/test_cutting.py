"""Pruning with no training. ONNX Runtime runs every file, before and after."""

import subprocess
import sys

import numpy as np
import onnx
import pytest
from onnx import numpy_helper

from cugemm.compress.channels import couple
from cugemm.compress.costs import Costs, count_parameters
from cugemm.compress.data import open_training_data
from cugemm.compress.pruning import narrow, plan_steps, prune
from cugemm.graph import layers
from cugemm.graph.builder import Builder
from cugemm.graph.export import to_onnx
from cugemm.graph.model import load_model
from cugemm.graph.random_yolov8 import yolov8
from tests.graph.oracle import noise, onnx_runtime, refusal, saved

WIDTH = 32


class Blocks:
    """Builds a network of WIDTH channels. Each filter whose index is in `dead` gives zero."""

    def __init__(self, seed, dead=()):
        self.builder, self.random = Builder(20, ["x", "y"]), np.random.default_rng(seed)
        self.dead = list(dead)

    def add(self, op, *inputs, **attributes):
        return self.builder.add(op, op.lower(), *inputs, **attributes)

    def values(self, *shape, spread=0.3):
        values = self.random.normal(0, spread, shape)
        values[np.isin(np.arange(len(values)) % WIDTH, self.dead)] = 0
        return values

    def conv(self, x, reads=WIDTH, writes=WIDTH, side=3, group=1):
        spread = (2 * group / reads) ** 0.5 / side
        weights = self.values(writes, reads // group, side, side, spread=spread)
        return self.add("Conv", x, weights, self.values(writes), pads=[side // 2] * 4, group=group)

    def plain(self, x):
        return self.add("Relu", self.conv(x))

    def residual(self, x):
        return self.add("Relu", self.add("Add", self.conv(self.plain(x)), x))

    def split(self, x):
        halves = [self.builder.tensor_name("half") for _ in range(2)]
        wide = self.conv(x, writes=2 * WIDTH, side=1)
        self.builder.add_many("Split", "split", [wide, [WIDTH, WIDTH]], halves, axis=1)
        joined = self.add("Concat", *halves, self.residual(halves[1]), axis=1)
        return self.conv(joined, 3 * WIDTH, side=1)

    def depthwise(self, x):
        return self.conv(self.add("HardSwish", self.conv(x, group=WIDTH)), side=1)

    def excite(self, x):
        squeezed = self.add("Relu", self.conv(self.add("GlobalAveragePool", x), side=1))
        return self.add("Mul", x, self.add("Sigmoid", self.conv(squeezed, side=1)))

    def norm(self, x):
        x = self.add("MaxPool", x, kernel_shape=[3, 3], pads=[1] * 4)
        statistics = (self.random.normal(size=WIDTH), self.random.uniform(0.5, 2, WIDTH))
        x = self.add("BatchNormalization", x, self.values(WIDTH), self.values(WIDTH), *statistics)
        return self.add("PRelu", x, self.random.random((WIDTH, 1, 1)))

    def shuffle(self, x):
        joined = self.add("Concat", x, self.plain(x), axis=1)
        mixed = self.add("Gather", joined, self.random.permutation(2 * WIDTH), axis=1)
        return self.conv(mixed, 2 * WIDTH, side=1)

    def spelled_out(self, x):
        return self.add("Gelu", self.conv(x))

    def grouped(self, x):
        return self.plain(self.conv(self.plain(x), group=4))

    def network(self, kinds):
        x = self.conv("x", 4)
        for kind in kinds:
            x = getattr(self, kind)(x)
        flat = self.add("Flatten", self.plain(x))
        self.add("Gemm", flat, self.random.normal(0, 0.05, (WIDTH * 20, 5)), output="y")
        return self.builder.model({"x": ("n", 4, 4, 5)}, {"y": ("n", 5)}, {})


KINDS = ["plain", "residual", "split", "depthwise", "excite", "norm", "shuffle", "spelled_out"]


def outputs(model, x):
    return onnx_runtime(to_onnx(model), [x])["y"]


def widths(model):
    convs = [layer for layer in model.network.layers if isinstance(layer, layers.Conv)]
    return [len(conv.weights) for conv in convs]


@pytest.mark.parametrize("kinds", [*([kind] for kind in KINDS), KINDS, KINDS[::-1]], ids="-".join)
def test_removing_zero_channels_changes_nothing(kinds, tmp_path):
    dead = np.random.default_rng(len(kinds[0])).permutation(WIDTH)[:16]
    proto, x = Blocks(0, dead).network(kinds), noise(3, 4, 4, 5)
    model = load_model(saved(proto, tmp_path))
    groups = couple(model.network, model.tensor_shapes).groups
    halved = narrow(model, dict.fromkeys(groups, 16))
    assert set(widths(halved)[:-1]) <= {16, 32} and widths(halved)[0] == 16
    assert count_parameters(halved) < 0.4 * count_parameters(model)
    expected = onnx_runtime(proto, [x])["y"]
    assert np.ptp(expected, axis=0).min() > 1e-5
    for pruned in (halved, prune(model, 0.3).model):
        np.testing.assert_allclose(outputs(pruned, x), expected, rtol=1e-4, atol=1e-5)


def test_eight_zero_channels_go_before_sixteen_that_live(tmp_path):
    model = load_model(saved(Blocks(0, range(3, 11)).network(["residual"]), tmp_path))
    pruned, x = prune(model, 0.3).model, noise(2, 4, 4, 5)
    assert 24 in widths(pruned)
    np.testing.assert_allclose(outputs(pruned, x), outputs(model, x), rtol=1e-4, atol=1e-5)


def test_the_weakest_filters_go_however_batchnorm_scaled_them(tmp_path):
    builder, random = Builder(reserved=["x", "y"]), np.random.default_rng(0)
    strengths, folded = random.permutation(np.geomspace(0.01, 1, 32)), np.geomspace(1e-2, 1e2, 32)
    first = random.choice([-1, 1], (32, 4, 1, 1)) * (strengths * folded)[:, None, None, None]
    second = random.choice([-1, 1], (4, 32, 1, 1)) / folded[:, None, None]
    hidden = builder.add("Relu", "relu", builder.add("Conv", "first", "x", first))
    builder.add("Conv", "second", hidden, second, output="y")
    proto = builder.model({"x": (1, 4, 2, 2)}, {"y": (1, 4, 2, 2)}, {})
    kept = prune(load_model(saved(proto, tmp_path)), 0.45).model.network.layers[1].weights
    np.testing.assert_array_equal(kept, first[strengths > 0.1].astype(np.float32))


@pytest.mark.parametrize("seed", range(12))
def test_random_networks_lose_the_share_asked_for(seed, tmp_path):
    random = np.random.default_rng(seed)
    kinds, ratio = random.choice([*KINDS, "grouped"], 4), random.uniform(0.1, 0.5)
    model = load_model(saved(Blocks(seed).network(kinds), tmp_path))
    pruned = load_model(saved(to_onnx(prune(model, ratio).model), tmp_path))
    assert ratio <= 1 - count_parameters(pruned) / count_parameters(model) < ratio + 0.1
    assert all(width % 8 == 0 for width in widths(pruned)[:-1])
    assert (pruned.inputs, pruned.outputs) == (model.inputs, model.outputs)
    assert np.isfinite(outputs(pruned, noise(2, 4, 4, 5))).all()


def test_a_grouped_convolution_keeps_its_channels(tmp_path):
    model = load_model(saved(Blocks(0).network(["grouped"]), tmp_path))
    assert widths(prune(model, 0.55).model)[1:3] == [WIDTH, WIDTH]


def test_a_detector_is_cut_in_tenths_and_keeps_its_head(tmp_path):
    model = load_model(saved(yolov8(size=(64, 64), width=0.25), tmp_path))
    steps, whole = plan_steps(model, 0.4), count_parameters(model)
    removed = [1 - count_parameters(narrow(model, step)) / whole for step in steps]
    np.testing.assert_allclose(removed, [0.11, 0.21, 0.31, 0.41], atol=0.011)
    assert np.mean([width % 16 == 0 for width in steps[-1].values()]) > 0.95
    pruned = load_model(saved(to_onnx(narrow(model, steps[-1])), tmp_path))
    assert (pruned.task, pruned.outputs) == ("detect", model.outputs)
    assert pruned.macs < 0.75 * model.macs
    coupling = couple(model.network, model.tensor_shapes)
    lost = np.array([len(units) - steps[-1][name] for name, units in coupling.groups.items()])
    assert Costs(model, coupling).parameters(lost) == count_parameters(pruned)


def two_branches(folder, gains, copies=False):
    """y = the sum over branches of gain * conv(relu(conv(x)))."""
    builder, random, ends = Builder(reserved=["x", "y"]), np.random.default_rng(0), []
    for gain in gains:
        filters = random.normal(size=(WIDTH, 8, 1, 1))
        if copies:
            filters[16:] = 0.1 * filters[:16]
        hidden = builder.add("Relu", "relu", builder.add("Conv", "hidden", "x", filters))
        ends.append(builder.add("Conv", "end", hidden, gain * random.normal(size=(4, WIDTH, 1, 1))))
    builder.add("Add", "add", *ends, output="y")
    proto = builder.model({"x": ("n", 8, 8, 8)}, {"y": ("n", 4, 8, 8)}, {})
    model = load_model(saved(proto, folder))
    np.save(folder / "x.npy", noise(40, 8, 8, 8) - 0.5)
    return model, open_training_data(folder / "x.npy", model)


@pytest.mark.parametrize("gains", [(1, 0.01), (0.01, 1)])
def test_data_spares_the_sensitive_layer(gains, tmp_path):
    model, data = two_branches(tmp_path, gains)
    (*_, last) = plan_steps(model, 0.24, data)
    assert [last["hidden"], last["hidden_1"]] == [32 if gain == 1 else 16 for gain in gains]


def test_data_lets_the_channels_that_stay_stand_in(tmp_path):
    model, data = two_branches(tmp_path, (1, 1), copies=True)
    x = noise(4, 8, 8, 8, seed=1) - np.float32(0.5)
    errors = [
        np.std(outputs(narrow(model, {"hidden": 16}, given), x) - outputs(model, x))
        for given in (None, data)
    ]
    assert errors[1] < errors[0] / 3


def test_what_cannot_be_pruned_is_refused(tmp_path):
    model = load_model(saved(Blocks(0).network(["plain"]), tmp_path))
    for ratio in (0, 1, 40, -0.1, float("nan")):
        assert "above 0 and below 1" in refusal(prune, model, ratio)
    most = int(refusal(prune, model, 0.99).split("%")[0].split()[-1])
    assert set(widths(prune(model, most / 100).model)[:-1]) == {8}


def test_the_command_only_cuts_without_torch(tmp_path):
    path = saved(Blocks(0).network(["split"]), tmp_path)
    script = "import sys; sys.modules['torch'] = None; from cugemm.cli.main import main; main()"
    arguments = ["prune", path, "--ratio", "0.5", "--epochs", "0"]
    out = subprocess.check_output([sys.executable, "-c", script, *arguments], text=True)
    counts = []
    for name in ("model.onnx", "model.pruned.onnx"):
        arrays = map(numpy_helper.to_array, onnx.load(tmp_path / name).graph.initializer)
        counts.append(sum(array.size for array in arrays if array.dtype == np.float32))
    assert counts[1] <= counts[0] / 2
    assert f"{counts[1]:,}" in out and "MACs" in out and "Latency" in out
    assert "Accuracy is not measured" in out


@pytest.mark.parametrize("name", ["mobilenetv3_small", "coco_yolo11n_320", "zoo/fastestdet"])
def test_real_models_keep_their_ports(name, shared, tmp_path):
    model = load_model(shared / f"models/{name}.onnx")
    proto = to_onnx(prune(model, 0.3).model)
    pruned = load_model(saved(proto, tmp_path))
    assert (pruned.task, pruned.names, pruned.outputs) == (model.task, model.names, model.outputs)
    assert 0.69 <= count_parameters(pruned) / count_parameters(model) <= 0.7
    (found,) = onnx_runtime(proto, [noise(1, *model.inputs[0].shape)]).values()
    assert found.shape[1:] == model.outputs[0].shape
