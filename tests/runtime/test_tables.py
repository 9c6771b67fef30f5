"""Every package that has a rule for layers, operations or steps has one for each of them."""

from typing import get_args

import pytest

from cugemm import plan
from cugemm.graph import layers, numpy_functions
from cugemm.kernels import reference_tensors
from cugemm.kernels.cpu.isa import INSTRUCTION_SETS
from cugemm.runtime import backends, reference, selftest
from cugemm.runtime.lowering import formulas
from tests.runtime.random_networks import random_network

EXPORTED = [kind for name in layers.__all__ if isinstance(kind := getattr(layers, name), type)]
LAYERS = {
    kind
    for kind in EXPORTED
    if issubclass(kind, layers.Layer)
    and not any(other is not kind and issubclass(other, kind) for other in EXPORTED)
}


def without_entry(table):
    return {kind for kind in LAYERS if not issubclass(kind, tuple(table))}


def test_numpy_computes_every_layer():
    assert not without_entry(numpy_functions.FUNCTIONS)


def test_torch_computes_every_layer_that_can_be_trained():
    table = pytest.importorskip("cugemm.compress.functions").FUNCTIONS
    added_by_the_module = {layers.Conv, layers.Constant}
    assert without_entry(table) - added_by_the_module <= {layers.Fallback, layers.Round}


def test_the_random_networks_have_every_layer():
    networks = (random_network(seed, fallbacks=seed % 10 == 0)[0] for seed in range(50))
    assert {type(layer) for network in networks for layer in network.layers} >= LAYERS


def test_every_elementwise_layer_has_a_formula():
    names = {*layers.tensors.UNARY, *layers.tensors.BINARY}
    assert formulas.FUNCTIONS.keys() == numpy_functions.ELEMENTWISE.keys() == names


def test_every_step_has_a_reference_and_a_self_test():
    steps = [step for case in selftest.every_case() for step in case.plan.steps]
    assert {type(step) for step in steps} == reference.FUNCTIONS.keys() == set(get_args(plan.Step))
    formulas = (step.instructions for step in steps if isinstance(step, plan.Elementwise))
    operations = {each.operation for formula in formulas for each in formula}
    assert operations == reference_tensors.OPERATIONS.keys() == set(plan.Operation)
    for kind in (plan.Conv, plan.Depthwise, plan.Rescale):
        rules = [step.epilogue for step in steps if isinstance(step, kind)]
        assert {rule.activation for rule in rules} == set(plan.Activation)


def test_every_instruction_set_is_a_kernel():
    assert list(backends.CPU_INT8_KERNELS) == [f"{name}-int8" for name in INSTRUCTION_SETS]
