"""Grids and weights are judged by the error that they leave on data that did not choose them."""

import numpy as np
import pytest

from cugemm.graph import layers
from cugemm.graph.numpy_functions import conv, patches, sigmoid
from cugemm.plan import Activation
from cugemm.quantize.grids import HISTOGRAM_METHODS, grid_for, ladder_steps
from cugemm.quantize.rounding import (
    round_weights,
    weight_scale,
    with_best_scale,
    with_corrected_bias,
    with_int8_weights,
)
from cugemm.quantize.statistics import LADDER, Ranges, histogram_of, random_patches
from tests.quantize.chains import LENGTH, chain, config, normal, quantized, relative_error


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


def chosen_span(method, values, generator):
    span = Ranges.of(values.reshape(1, 1, -1)).span
    counts = sum(histogram_of(part, span.peak, generator) for part in np.array_split(values, 40))
    costs = HISTOGRAM_METHODS[method](counts, ladder_steps(span, False) / span.peak)
    return span.clipped(costs.argmin())


@pytest.fixture
def long_tail(generator):
    return np.append(generator.exponential(size=10**6) ** 0.8, 14).astype(np.float32)


@pytest.mark.parametrize("sign", [1, -1])
def test_mse_finds_the_grid_that_a_search_over_all_values_finds(generator, long_tail, sign):
    def error(*ends):
        return ((on_grid(sign * long_tail, grid_for(*sorted(ends))) - sign * long_tail) ** 2).sum()

    best = min(error(0, sign * end) for end in np.linspace(8, 14, 13))
    found = error(*chosen_span("mse", sign * long_tail, generator))
    assert found < 1.03 * best < error(0, sign * 14)


def test_percentile_keeps_all_but_one_in_ten_thousand(generator, long_tail):
    limit = np.percentile(long_tail, 99.99)
    assert limit <= chosen_span("percentile", long_tail, generator).high < limit / LADDER[1]


def test_kl_drops_an_outlier_and_keeps_the_bulk(generator, long_tail):
    values = np.append(long_tail, np.float32(80))
    assert np.percentile(values, 99.9) < chosen_span("kl", values, generator).high < 30


@pytest.mark.parametrize("method", HISTOGRAM_METHODS)
def test_evenly_spread_values_are_not_clipped(generator, method):
    values = generator.random(10**5, np.float32) - 0.3
    assert chosen_span(method, values, generator) == (values.min(), values.max())


@pytest.mark.parametrize("peaks_matter", [False, True])
def test_mix_clips_by_the_effect_on_the_output(peaks_matter, tmp_path):
    """Both models round the same long-tailed tensor. One then saturates, so peaks are nothing."""
    x = normal(128, 2, LENGTH)
    identity = ("Conv", np.eye(2)[..., None])
    ending = ("Relu",) if peaks_matter else ("Clip", 0, 1)
    model = chain(tmp_path, identity, ("Exp",), identity, ending, identity)
    errors = [
        relative_error(model, quantized(model, x, method=method, config=rules), x)
        for rules in [config(tmp_path, (".*", "int8"))]
        for method in ("mix", "minmax", "percentile")
    ]
    assert errors[0] < (1.1 if peaks_matter else 0.7) * min(errors[1:])


def test_weights_make_up_for_each_others_errors(generator):
    steps = generator.uniform(-120, 120, (2, 32, 500))
    shared = generator.normal(size=(3000, 2, 5)) @ generator.normal(size=(5, 500))
    seen, unseen = np.split(shared + 0.1 * generator.normal(size=shared.shape), 2)
    errors = [
        (unseen.swapaxes(0, 1) @ (x - steps).mT).std()
        for x in (round_weights(steps, seen), np.rint(steps))
    ]
    assert errors[0] < 0.5 * errors[1]


@pytest.mark.parametrize("seen", [np.ones((0, 8)), np.eye(8)[:5], np.ones((100, 8))])
def test_weights_go_to_the_nearest_step_when_the_patches_say_too_little(generator, seen):
    steps = generator.uniform(-127, 127, (1, 4, 8))
    np.testing.assert_array_equal(round_weights(steps, seen[:, None]), np.rint(steps))


def random_conv(generator, count, channels, groups=1):
    window = layers.Window((3, 2), stride=(1, 2), dilation=(2, 1), pads=(1, 0, 1, 1))
    weights = generator.random((count, channels // groups, 3, 2), np.float32)
    bias = np.zeros(count, np.float32)
    return layers.Conv("conv", ("x",), "y", bias, Activation.NONE, window, weights, groups=groups)


def test_random_patches_are_what_the_filters_cover(generator):
    layer, x = random_conv(generator, 4, 3), normal(3, 7, 9)
    covered = patches(x, layer.window).reshape(18, -1).T
    found = random_patches(layer, x, 99, generator).reshape(-1, 18)
    assert sorted(found.tolist()) == sorted(covered.tolist())


def test_short_filters_gain_from_trying_scales(generator):
    layer = random_conv(generator, 16, 16, groups=16)
    seen, unseen = normal(2, 16, 40, 40)
    arguments = (weight_scale(layer, grid_for(-4, 4)), random_patches(layer, seen, 500, generator))
    errors = [
        (conv(rounding(layer, *arguments), unseen) - conv(layer, unseen)).std()
        for rounding in (with_best_scale, with_int8_weights)
    ]
    assert errors[0] < 0.8 * errors[1]


@pytest.mark.parametrize("groups", [1, 2])
def test_the_bias_restores_the_mean_that_a_coarse_grid_shifts(generator, groups):
    layer, before = random_conv(generator, 4, 4, groups), normal(2, 4, 80, 80)
    seen, unseen = before * sigmoid(before)
    grid, covered = grid_for(-0.28, 180), random_patches(layer, seen, 3000, generator)
    rounded = with_int8_weights(layer, weight_scale(layer, grid), covered)
    corrected = with_corrected_bias(rounded, layer, grid, covered)
    exact, coarse = conv(layer, unseen), on_grid(unseen, grid).astype(np.float32)
    shifts = [abs((conv(each, coarse) - exact).mean()) for each in (corrected, rounded)]
    assert shifts[0] < 0.1 * shifts[1]
