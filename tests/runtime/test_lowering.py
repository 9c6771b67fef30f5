"""A plan computes what its layers do, whatever lowering merges, folds or fuses."""

from contextlib import closing
from types import SimpleNamespace

import numpy as np
import pytest

from cugemm.graph import layers
from cugemm.graph.layers import Window
from cugemm.graph.numpy_functions import FUNCTIONS, rounded
from cugemm.graph.walker import function_for
from cugemm.runtime.backends import open_backend
from cugemm.runtime.lowering.stages import split
from cugemm.runtime.reference import ReferenceBackend
from cugemm.runtime.staged import StagedProgram
from tests.runtime.random_networks import Builder, random_network


def program_for(network, shapes, ports, backend=None):
    model = SimpleNamespace(inputs=ports, output_names=tuple(network.outputs))
    return StagedProgram(model, list(split(network, shapes, ports)), backend or ReferenceBackend())


def assert_same_as_layers(network, shapes, ports, inputs):
    """Each layer, in float, is given the plan's own values, so that errors cannot add up."""
    program = program_for(network, shapes, ports)
    stored, values = program.trace(inputs), {}
    given = {port.name: x[0] for port, x in zip(ports, inputs, strict=True)}
    # Of tensors that the plan does not store: how far its values may be from ours.
    slack = {}
    for layer in network.layers:
        name, grid = layer.output, network.grids.get(layer.output)
        operands = [given[name]] if name in given else [values[each] for each in layer.inputs]
        exact = function_for(layer, FUNCTIONS)(layer, *operands)
        values[name] = rounded(exact, grid) if grid else exact
        slack[name] = sum(slack[each] for each in layer.inputs)
        tolerance = slack[name] + 3e-5 * max(1, np.abs(exact).max()) + (grid.scale if grid else 0)
        if name in stored:
            ours = stored[name].transpose(2, 0, 1).astype(np.float32)
            ours = (ours - grid.zero_point) * np.float32(grid.scale) if grid else ours
            assert np.abs(ours - values[name]).max() <= tolerance, name
            values[name], slack[name] = ours, 0
        elif grid and (slack[name] or isinstance(layer, layers.Concat | layers.Arithmetic)):
            slack[name] += grid.scale * any(network.grids.get(x) != grid for x in layer.inputs)
    for name, (ours,) in zip(network.results, program.run(inputs), strict=True):
        assert ours.shape == values[name].shape
        tolerance = 4 * slack[name] + 1e-4 * max(1, np.abs(values[name]).max())
        assert np.abs(ours - values[name]).max() <= tolerance, name


@pytest.mark.parametrize("first", range(0, 200, 50))
def test_random_networks_compute_their_layers(first):
    for seed in range(first, first + 50):
        assert_same_as_layers(*random_network(seed, fallbacks=seed % 10 == 0))


def assert_same_bytes(found, expected):
    assert found.keys() == expected.keys()
    for name, values in expected.items():
        np.testing.assert_array_equal(found[name], values, err_msg=name, strict=True)


def assert_same_on(backend, network, shapes, ports, inputs):
    batch = [np.concatenate([x, x[:, ::-1]]) for x in inputs]
    ours, exact = (program_for(network, shapes, ports, each) for each in (backend, None))
    assert_same_bytes(ours.trace(inputs), exact.trace(inputs))
    assert_same_bytes(dict(enumerate(ours.run(batch))), dict(enumerate(exact.run(batch))))


def test_random_networks_give_the_same_bytes_on_the_cpu_kernels():
    with closing(open_backend("cpu-int8")) as backend:
        for seed in range(90):
            if seed % 3 != 2:  # those have float convolutions
                assert_same_on(backend, *random_network(seed, fallbacks=seed % 10 == 0))


def steps_of(builder, *results):
    """The kinds of step between the input and the outputs, once they are known to be right."""
    network, shapes, ports, inputs = builder.finish(*results)
    assert_same_as_layers(network, shapes, ports, inputs)
    (only,) = split(network, shapes, ports)
    return [kind for step in only.steps if (kind := type(step).__name__) not in ("Ingest", "Emit")]


def test_padding_and_shuffles_fold_into_a_convolution():
    builder = Builder()
    x = builder.add(layers.Shuffle, [builder.input((24, 5, 6))], np.arange(24)[::-1])
    padded = builder.add(layers.Pad, [builder.add(layers.Slice, [x], 0, 22)], (0, 0, 1, 1))
    outputs = (builder.conv(padded, 32, Window((3, 3), (2, 2))),)
    assert steps_of(builder, *outputs) == ["Conv"]


def test_interleaved_slices_become_one_larger_window():
    builder = Builder()
    assert steps_of(builder, builder.space_to_depth(builder.input((3, 8, 12)))) == ["Conv"]


def test_a_rounded_silu_becomes_a_table():
    builder = Builder()
    assert steps_of(builder, builder.rounded_silu(builder.input((20, 9, 9)))) == ["Lookup"]


def test_a_grouped_convolution_multiplies_few_zeros():
    builder = Builder()
    y = builder.conv(builder.input((128, 4, 4)), 128, Window((1, 1)), groups=32)
    assert steps_of(builder, y) == ["Conv"] * 4


def test_a_growing_concat_copies_nothing():
    builder = Builder()
    parts = [builder.input((16, 3, 3))]
    for _ in range(3):
        parts.append(builder.add(layers.MaxPool, parts[-1:], Window((1, 1))))
    joined = [builder.add(layers.Concat, parts[:count]) for count in (2, 3, 4)]
    assert steps_of(builder, *joined) == ["MaxPool"] * 3


@pytest.mark.parametrize(
    ("size", "window", "kernel"),
    [
        ((1, 2), Window((3, 3), pads=(1, 1, 1, 1)), (1, 3)),
        ((2, 2), Window((3, 3), (2, 2), pads=(1, 1, 1, 1)), (2, 2)),
        ((6, 7), Window((3, 3), dilation=(12, 6), pads=(12, 6, 12, 6)), (1, 3)),
    ],
)
def test_taps_that_only_meet_padding_are_dropped(size, window, kernel):
    builder = Builder()
    y = builder.conv(builder.input((16, *size)), 16, window)
    assert steps_of(builder, y) == ["Conv"]
    (only,) = split(*builder.finish(y)[:3])
    assert only.steps[1].kernel == kernel


def test_a_run_of_tensor_layers_is_one_step_for_each_part_of_the_output():
    builder, parts = Builder(), []
    for size in (4, 2):
        x = builder.add(layers.Reshape, [builder.input((12, size, size))], (3, 4, size * size))
        x = builder.add(layers.Elementwise, [x, builder.add(layers.Elementwise, [x], "Erf")], "Mul")
        parts.append(builder.add(layers.Cut, [x], np.s_[:, ::-2, :]))
    joined = builder.add(layers.Reshape, [builder.add(layers.Join, parts, 2)], (6, 20))
    assert steps_of(builder, builder.add(layers.Transpose, [joined], (1, 0))) == ["Elementwise"] * 2


def test_a_formula_too_long_for_one_step_is_cut():
    builder = Builder()
    x = builder.input((5, 3), layers.Order.TENSOR)
    for _ in range(6):
        x = builder.add(layers.Elementwise, [x], "Erf")
    assert 1 < len(steps_of(builder, x)) <= 3


def test_a_transpose_of_more_axes_than_a_step_has():
    builder = Builder()
    x = builder.input((2,) * 8, layers.Order.TENSOR)
    assert len(steps_of(builder, builder.add(layers.Transpose, [x], tuple(range(8))[::-1]))) == 4


@pytest.mark.parametrize(
    ("bits", "size", "expected"),
    [
        (8, (190, 180), ["AveragePool"]),
        (16, (190, 180), ["AveragePool"] * 2),
        (16, (1, 33_000), ["Rescale", "AveragePool"]),
    ],
)
def test_a_pool_whose_sum_could_pass_int32_goes_on_in_float(bits, size, expected):
    builder = Builder(bits=(bits,))
    pooled = builder.add(layers.AveragePool, [builder.input((2, *size))], None)
    assert steps_of(builder, pooled) == expected


def test_a_depthwise_sum_that_could_pass_int32_runs_in_float():
    builder = Builder(bits=(16,))
    y = builder.conv(builder.input((2, 31, 31)), 2, Window((31, 31)), groups=2)
    assert steps_of(builder, y) == ["Rescale", "Depthwise"]


def test_functions_at_the_edges_of_their_domains():
    builder = Builder()
    x = builder.input((8,), layers.Order.TENSOR)
    values = builder.inputs[x] = np.float32([0, -0.0, -1, 2.5, -2.5, 3, 1e-30, 1e30])
    names = [builder.add(layers.Elementwise, [x], op) for op in layers.tensors.UNARY if op != "Exp"]
    network, shapes, ports, inputs = builder.finish(*names)
    found = program_for(network, shapes, ports).run(inputs)
    for layer, (ours,) in zip(network.layers[1:], found, strict=True):
        expected = FUNCTIONS[layers.Elementwise](layer, values)
        np.testing.assert_allclose(ours, expected, rtol=1e-6, atol=5e-7, err_msg=layer.op)
