"""Grids and weights are judged by the error that they leave on data that did not choose them."""

import numpy as np
import pytest

from cugemm.graph import layers
from cugemm.graph.model import load_model
from cugemm.graph.numpy_functions import conv, sigmoid
from cugemm.plan import Activation
from cugemm.quantize.grids import METHODS, choose_grids, grid_for
from cugemm.quantize.rounding import quantize_conv, round_weights
from cugemm.quantize.statistics import distribution_of, random_patches


@pytest.fixture
def generator():
    return np.random.default_rng(0)


def on_grid(values, grid):
    steps = np.rint(values / grid.scale).clip(-grid.zero_point, 255 - grid.zero_point)
    return steps * grid.scale


def test_a_grid_just_spans_its_range(generator):
    for low, high in np.sort(generator.normal(size=(200, 2)) * 10):
        grid, ends = grid_for(low, high), np.array([low, high])
        assert 0 <= grid.zero_point <= 255
        assert np.abs(on_grid(ends, grid) - ends).max() <= 0.5001 * grid.scale
        assert grid.scale * 255 == pytest.approx(max(high, 0) - min(low, 0))


@pytest.mark.parametrize("sign", [1, -1])
def test_mse_finds_the_grid_that_a_search_over_all_values_finds(generator, sign):
    values = sign * generator.exponential(size=60_000).astype(np.float32) ** 0.8
    values = np.concatenate([values] * 50 + [values[:1] * 0 + sign * 14])
    found = distribution_of(values, generator)

    def error(grid):
        return ((on_grid(values[-60_001:], grid) - values[-60_001:]) ** 2) @ weights

    weights = np.append(np.full(60_000, 50), 1)
    best = min(error(grid_for(*sorted([0, sign * end]))) for end in np.linspace(3, 14, 45))
    assert error(METHODS["mse"](found)) < 1.1 * best < error(METHODS["minmax"](found))


def test_mse_does_not_clip_evenly_spread_values(generator):
    found = distribution_of(generator.random(10_000, np.float32) - 0.3, generator)
    assert METHODS["mse"](found) == METHODS["minmax"](found)


def test_the_input_and_what_the_logits_are_made_of_are_never_clipped(float_detector, generator):
    network = load_model(float_detector).network
    values = np.append(generator.random(10**6, np.float32), np.float32(1.5))
    found = distribution_of(values, generator)
    grids = choose_grids(network, {layer.output: found for layer in network.layers}, "mse")
    last = [layer.inputs[0] for layer in network.layers if layer.output in network.results]
    whole = {name for name, grid in grids.items() if grid == grid_for(0, 1.5)}
    assert whole == {"images", *last}


def test_weights_make_up_for_each_others_errors(generator):
    steps = generator.uniform(-120, 120, (32, 40))
    shared = generator.normal(size=(4000, 5)) @ generator.normal(size=(5, 40))
    seen, unseen = np.split(shared + 0.1 * generator.normal(size=shared.shape), 2)
    errors = [(unseen @ (x - steps).T).std() for x in (round_weights(steps, seen), np.rint(steps))]
    assert errors[0] < 0.5 * errors[1]


@pytest.mark.parametrize("patches", [np.ones((0, 8)), np.eye(8), np.ones((100, 8))])
def test_weights_go_to_the_nearest_step_when_the_patches_say_too_little(generator, patches):
    steps = generator.uniform(-127, 127, (4, 8))
    np.testing.assert_array_equal(round_weights(steps, patches), np.rint(steps))


def test_the_bias_restores_the_mean_that_a_coarse_grid_shifts(generator):
    window = layers.Window((3, 2), stride=(1, 2), pads=(1, 0, 1, 1))
    weights = generator.random((4, 3, 3, 2), np.float32)
    layer = layers.Conv(
        "conv", ("x",), "y", np.zeros(4, np.float32), Activation.NONE, window, weights
    )
    before = generator.standard_normal((2, 3, 80, 80), np.float32)
    seen, unseen = before * sigmoid(before)
    grid = grid_for(-0.28, 180)
    rounded = quantize_conv(layer, grid, random_patches(layer, seen, 3000, generator), False)
    exact, coarse = conv(layer, unseen), on_grid(unseen, grid).astype(np.float32)
    shifts = [abs((conv(each, coarse) - exact).mean()) for each in (rounded, layer)]
    assert shifts[0] < 0.1 * shifts[1]
