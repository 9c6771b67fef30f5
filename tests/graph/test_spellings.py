"""However an exporter spells a block, it becomes the few layers that have tuned kernels."""

from dataclasses import replace

import numpy as np
import pytest

from cugemm.graph import layers
from cugemm.graph.builder import Builder
from cugemm.graph.export import to_onnx
from cugemm.graph.model import load_model
from cugemm.plan import Activation
from tests.graph.oracle import (
    assert_close,
    assert_faithful,
    assert_layers_within_one_step,
    float_outputs,
    kinds,
    noise,
    onnx_runtime,
    reference_program,
    refusal,
    saved,
)

FIRST, LAST = {"perm": [0, 3, 1, 2]}, {"perm": [0, 2, 3, 1]}


class Net:
    """Each operator is a method, as in `net.Relu(x)`."""

    def __init__(self):
        self.builder, self.random = Builder(), np.random.default_rng(0)

    def __getattr__(self, op):
        return lambda *inputs, **attributes: self.builder.add(op, op, *inputs, **attributes)

    def weights(self, *shape):
        return self.random.normal(size=shape)

    def conv(self, x, channels=8, **attributes):
        return self.Conv(x, self.weights(channels, 8, 1, 1), self.weights(channels), **attributes)

    def model(self, shape):
        self.builder.rename_last_output("y")
        proto = self.builder.model({"x": ("n", *shape)}, {}, {})
        proto.graph.output.add(name="y")
        return proto


def built(spell, shape=(8, 4, 6)):
    net = Net()
    spell(net)
    return net.model(shape), [noise(2, *shape) * 2 - 1]


def clipped(n, x):
    return n.Clip(n.Add(x, 3.0), 0.0, 6.0)


ACTIVATIONS = {
    "Paddle": (lambda n, x: n.Div(n.Mul(x, clipped(n, x)), 6.0), Activation.HARD_SWISH),
    "TensorFlow": (lambda n, x: n.Mul(x, n.Mul(1 / 6, clipped(n, x))), Activation.HARD_SWISH),
    "sixth first": (lambda n, x: n.Mul(n.Div(x, 6.0), clipped(n, x)), Activation.HARD_SWISH),
    "opset 13": (lambda n, x: n.Mul(n.HardSigmoid(x, alpha=1 / 6), x), Activation.HARD_SWISH),
    "SiLU": (lambda n, x: n.Mul(n.Sigmoid(x), x), Activation.SILU),
    "hard sigmoid": (lambda n, x: n.Div(clipped(n, x), 6.0), Activation.CLIP),
    "Keras's PReLU": (
        lambda n, x: n.Add(n.Relu(x), n.Mul(n.Relu(n.Neg(x)), n.weights(8, 1, 1))),
        Activation.LEAKY,
    ),
}


@pytest.mark.parametrize(("spell", "activation"), ACTIVATIONS.values(), ids=ACTIVATIONS)
def test_a_spelled_out_activation_joins_its_convolution(spell, activation, tmp_path):
    model = assert_faithful(*built(lambda n: spell(n, n.conv("x"))), tmp_path)
    assert kinds(model) == ["Input", "Conv"]
    assert model.network.layers[1].activation == activation


def attention(n):
    heads = n.Reshape(n.conv("x", 14), [0, 2, 7, -1])
    queries, keys, values = (n.Slice(heads, [a], [b], [2]) for a, b in ((0, 2), (2, 4), (4, 7)))
    products = n.Div(n.MatMul(n.Transpose(queries, perm=[0, 1, 3, 2]), keys), 9.0)
    shares = n.Transpose(n.Softmax(products), perm=[0, 1, 3, 2])
    n.Reshape(n.MatMul(values, shares), [0, 6, 4, 6])


def shuffle_through_the_batch(n):
    pairs = n.Transpose(n.Reshape("x", [-1, 2, 24]), perm=[1, 0, 2])
    n.Gather(n.Reshape(pairs, [2, -1, 4, 4, 6]), 1)


def squeeze_excite(n):
    gate = n.Sigmoid(n.Gemm(n.ReduceMean("x", axes=[2, 3], keepdims=0), n.weights(8, 8)))
    n.Mul("x", n.Expand(n.Reshape(gate, [-1, 8, 1, 1]), n.Shape("x")))


def keras_classifier(n):
    x = n.Transpose(n.Sub(n.Mul("x", 0.5), n.weights(8)), **FIRST)
    x = n.Conv(n.Pad(x, [0, 0, 0, 0, 0, 0, 1, 1]), n.weights(4, 8, 3, 3), strides=[2, 2])
    flat = n.Reshape(n.Relu(n.Transpose(x, **LAST)), [-1, 24])
    n.Add(n.MatMul(flat, n.weights(24, 5)), n.weights(5))


def keras_signal(n):
    x = n.Conv(n.Transpose(n.Unsqueeze("x", [1]), **FIRST), n.weights(4, 8, 1, 3))
    x = n.Relu(n.Squeeze(n.Transpose(x, **LAST), [1]))
    x = n.MaxPool(n.Transpose(n.Unsqueeze(x, [2]), **FIRST), kernel_shape=[2, 1], strides=[2, 1])
    n.MatMul(
        n.ReduceMean(n.Squeeze(n.Transpose(x, **LAST), [2]), axes=[1], keepdims=0), n.weights(4, 3)
    )


def up_block(n):
    x = n.ConvTranspose("x", n.weights(8, 4, 4, 4), strides=[2, 2], pads=[1] * 4)
    n.Relu(n.BatchNormalization(x, *n.weights(3, 4), np.ones(4)))


def channel_by_channel(n, order):
    """As torchvision's GoogLeNet normalizes its input."""
    planes = (n.Unsqueeze(n.Gather("x", np.int64(i), axis=1), [1]) for i in order)
    n.Concat(*(n.Add(n.Mul(x, n.weights()), n.weights()) for x in planes), axis=1)


BLOCKS = {
    "GoogLeNet's input": (lambda n: channel_by_channel(n, (0, 1, 2)), (3, 4, 6), ""),
    "channels in another order": (lambda n: channel_by_channel(n, (2, 0, 1)), (3, 4, 6), "Shuffle"),
    "some channels": (
        lambda n: channel_by_channel(n, (0, 1)),
        (3, 4, 6),
        "Slice Rescale Slice Rescale Concat",
    ),
    "ResNet's": (lambda n: n.Relu(n.Add(n.conv("x"), "x")), None, "Conv"),
    "attention": (attention, None, "Conv Attention"),
    "shuffle": (
        lambda n: n.Reshape(
            n.Transpose(n.Reshape("x", [0, 2, 4, 4, 6]), perm=[0, 2, 1, 3, 4]), [0, 8, 4, 6]
        ),
        None,
        "Shuffle",
    ),
    "shuffle through the batch": (shuffle_through_the_batch, None, "Shuffle"),
    "repeat": (
        lambda n: n.Reshape(n.Tile(n.Unsqueeze("x", [3]), [1, 1, 1, 2, 1]), [0, 8, 8, 6]),
        None,
        "Upsample",
    ),
    "mean of a flattened map": (
        lambda n: n.ReduceMean(n.Reshape("x", [0, 8, -1]), axes=[-1], keepdims=0),
        None,
        "AveragePool Reshape",
    ),
    "squeeze-excite": (squeeze_excite, None, "AveragePool Conv Multiply"),
    "Keras's classifier": (keras_classifier, (4, 6, 8), "Conv Conv Reshape"),
    "Keras's signal": (keras_signal, (10, 8), "Conv MaxPool AveragePool Conv Reshape"),
    "U-Net's way up": (up_block, None, "Conv DepthToSpace Crop"),
}


@pytest.mark.parametrize(("spell", "shape", "expected"), BLOCKS.values(), ids=BLOCKS)
def test_a_block_becomes_its_own_layers_and_stays_so_in_our_file(spell, shape, expected, tmp_path):
    model = assert_faithful(*built(spell, shape or (8, 4, 6)), tmp_path)
    assert (
        kinds(model) == kinds(load_model(tmp_path / "again.onnx")) == ["Input", *expected.split()]
    )


def test_attention_over_the_queries_is_not_taken_for_ours(tmp_path):
    proto, x = built(attention)
    softmax = next(node for node in proto.graph.node if node.op_type == "Softmax")
    softmax.attribute.add(name="axis", type=2, i=2)
    assert "Attention" not in kinds(assert_faithful(proto, x, tmp_path))


@pytest.mark.parametrize("signed", [False, True])
def test_gains_and_wide_grids_survive_a_file(signed, tmp_path):
    proto, x = built(lambda n: n.conv(n.HardSwish(n.conv("x"))))
    model = load_model(saved(proto, tmp_path))
    source, *convs = model.network.layers
    scale, gain = np.full(8, 0.03, np.float32), np.linspace(0.5, 2, 8, dtype=np.float32)
    first, last = (
        replace(x, weights=np.rint(x.weights / 0.03).astype(np.int8), weight_scale=scale)
        for x in convs
    )
    grids = {"x": layers.Grid(0.01, 128), first.output: layers.Grid(0.001, 2**15, bits=16)}
    network = replace(model.network, layers=(source, replace(first, gain=gain), last), grids=grids)
    export = to_onnx(replace(model, network=network), signed=signed)
    again = load_model(path := saved(export, tmp_path)).network
    assert export.opset_import[0].version == 21
    np.testing.assert_array_equal(again.layers[1].gain, gain)
    assert [(x.zero_point, x.bits) for x in again.grids.values()] == [(128, 8), (2**15, 16)]
    assert_close(reference_program(path, x).run(x), onnx_runtime(export, x).values(), 0.002)
    assert signed or assert_layers_within_one_step(path, [x[0][:1]]) == 2


@pytest.mark.parametrize(
    "spell",
    [
        lambda n: n.ReduceMean(n.conv("x"), axes=[2]),
        lambda n: n.GlobalMaxPool(n.conv("x")),
        lambda n: n.Reshape(n.conv("x"), [0, 8, 12, 2]),
        lambda n: n.Gemm(n.Flatten("x"), n.weights(192, 3)),
        lambda n: n.Add(n.Reshape("x", [0, 8, -1]), n.weights(24)),
    ],
)
def test_a_fixed_file_refuses_a_size_at_which_it_would_mean_something_else(spell, tmp_path):
    model = load_model(saved(built(spell)[0], tmp_path))
    assert "such as 4x6" in refusal(model.at, [(8, 6, 4)])


def test_channels_last_and_signals_take_another_size(tmp_path):
    for spell, shape, size, other in (
        (lambda n: n.conv(n.Transpose("x", **FIRST)), (4, 6, 8), (3, 5), (3, 5, 8)),
        (keras_signal, (10, 8), 20, (20, 8)),
    ):
        path, x = saved(built(spell, shape)[0], tmp_path), [noise(2, *other)]
        assert load_model(path).inputs_at(size)[0].shape == other
        assert_close(float_outputs(path, x), onnx_runtime(built(spell, other)[0], x).values())


def test_a_changed_network_never_goes_back_to_its_dynamic_file(tmp_path):
    net = Net()
    net.conv("x")
    model = load_model(saved(net.model((8, "h", "w")), tmp_path))
    changed = replace(model, network=replace(model.network))
    assert changed.at([(8, 5, 5)]).network is changed.network
