"""Backpropagation against finite differences, and drift against the decoded outputs."""

from dataclasses import replace

import numpy as np
import pytest

from cugemm.graph import layers
from cugemm.graph.model import load_model
from cugemm.graph.numpy_functions import ELEMENTWISE, FUNCTIONS, finish
from cugemm.graph.walker import function_for, walk
from cugemm.quantize import focus, gradients
from tests.graph.oracle import noise
from tests.runtime.random_networks import random_network


def test_every_layer_has_a_rule():
    for kind in FUNCTIONS:
        assert any(base in gradients.RULES for base in kind.__mro__), kind
    assert gradients.PARTIALS.keys() == ELEMENTWISE.keys()


def is_stepped(layer):
    return isinstance(layer, layers.Round) or getattr(layer, "op", "") == "Floor"


@pytest.mark.parametrize("seed", range(40))
def test_each_layers_gradient_is_the_slope_of_its_function(seed):
    network, _, ports, inputs = random_network(seed)
    network, random = network.with_float_weights(), np.random.default_rng(seed)
    sample = {port.name: x[0] for port, x in zip(ports, inputs, strict=True)}
    shapes = {layer.output: x.shape for layer, x in walk(network, sample, FUNCTIONS)}
    for layer in (each for each in network.layers if each.inputs and not is_stepped(each)):
        # Away from the poles, a small step seldom crosses a kink.
        low = 0.5 if isinstance(layer, layers.Elementwise) else -4
        given = {name: np.float32(random.uniform(low, 4, shapes[name])) for name in layer.inputs}
        sources = [layers.Input(name, (), name, layers.Order.TENSOR) for name in given]
        tape = gradients.Tape(replace(network, layers=(*sources, layer)), given)
        weights = random.standard_normal(shapes[layer.output])
        found = {each.output: outer for each, _, outer, _ in tape.backward({layer.output: weights})}
        step = {name: 3e-4 * random.standard_normal(x.shape) for name, x in given.items()}
        after, before = (
            function_for(layer, FUNCTIONS)(
                layer, *(given[x] + sign * step[x] for x in layer.inputs)
            )
            for sign in (1, -1)
        )
        changes = (after - before) / 2 * weights
        predicted = sum((found[name] * step[name]).sum() for name in given)
        assert predicted == pytest.approx(changes.sum(), abs=0.06 * np.linalg.norm(changes) + 1e-9)


def changes_of_a_detection(model, results):
    """Drift as `focus` reads it from the logits, and as the decoded outputs show it."""
    random, head = np.random.default_rng(0), model.network.head
    moved = {name: x + 1e-3 * random.standard_normal(x.shape) for name, x in results.items()}
    rows, others = (finish(model.network, each)[0].astype(float) for each in (results, moved))
    if not head.objectness:
        rows, others = rows.T, others.T
    scores, moved_scores = (
        x[:, 4:5] * x[:, 5:].max(1, keepdims=True) if head.objectness else x[:, 4:]
        for x in (rows, others)
    )
    best = np.unravel_index(np.argsort(-scores, axis=None)[:128], scores.shape)
    logits = [np.log(x[best] / (1 - x[best])) for x in (scores, moved_scores)]
    centres, sides = np.hsplit((others - rows)[best[0], :4] / np.tile(rows[best[0], 2:4], 2), 2)
    edges = (centres**2 + sides**2 / 4).mean(axis=1)
    squares = ((logits[1] - logits[0]) / focus.SCORE_BUDGET) ** 2 + edges / focus.EDGE_BUDGET**2
    found = focus.focus_of(model, results, random)
    return found.squared_change(moved) / found.weight, np.average(
        squares, weights=scores[best] ** 0.5
    )


@pytest.mark.parametrize("objectness", [False, True])
def test_a_detectors_drift_is_that_of_its_decoded_scores_and_edges(float_detector, objectness):
    model = load_model(float_detector)
    shapes = model.shapes([(3, 64, 64)])
    results = {name: 4 * noise(*shapes[name]) - 2 for name in model.network.results}
    if objectness:
        level = layers.AnchorLevel("logits", 8, ((300.0, 400.0), (500.0, 350.0)))
        head = layers.AnchorHead("output", (level,), classes=3)
        model = replace(model, network=replace(model.network, head=head))
        results = {"logits": 4 * noise(16, 9, 9) - 2}
    ours, decoded = changes_of_a_detection(model, results)
    assert ours * (focus.ANCHOR_SHARE**2 if objectness else 1) == pytest.approx(decoded, rel=0.02)
