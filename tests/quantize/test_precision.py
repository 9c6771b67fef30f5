"""Which layers get more than 8 bits, and the signed form."""

from itertools import combinations

import numpy as np
import onnx
import pytest
from onnx import numpy_helper

import cugemm
from cugemm.quantize.precision import Offer, cheapest, choices
from tests.graph.oracle import onnx_runtime, refusal
from tests.quantize.chains import (
    LENGTH,
    bits,
    chain,
    config,
    fragile_steps,
    normal,
    quantized,
    relative_error,
)
from tests.small_models import channel_classifier

SEEN, UNSEEN = np.split(normal(128, 8, LENGTH), 2)


@pytest.fixture
def fragile(tmp_path):
    return chain(tmp_path, *fragile_steps())


@pytest.mark.parametrize("seed", range(5))
def test_each_choice_is_the_cheapest_for_its_saving(seed):
    prices, savings = np.random.default_rng(seed).lognormal(3, 1.5, (2, 9))
    singles = [
        Offer(*pair, frozenset([at])) for at, pair in enumerate(zip(prices, savings, strict=True))
    ]
    subsets = [list(each) for count in range(10) for each in combinations(range(9), count)]
    offers = choices(singles)
    assert (len(offers[0].groups), len(offers[-1].groups)) == (0, 9)
    for offer in offers:
        assert offer.price == pytest.approx(prices[list(offer.groups)].sum())
        best = min(prices[x].sum() for x in subsets if savings[x].sum() >= offer.saving - 1e-9)
        assert offer.price <= 1.05 * best
        assert cheapest(offers, lambda each, least=offer.saving: each.saving >= least) == offer


@pytest.mark.parametrize("failing", range(3, 11))
def test_one_dearer_set_that_fails_does_not_mislead_the_search(failing):
    offers = [Offer(price, price, frozenset([price])) for price in range(12)]
    assert cheapest(offers, lambda each: 2 <= each.price != failing) == offers[2]


@pytest.mark.parametrize("method", ["mix", "minmax", "percentile", "mse", "kl"])
def test_the_fragile_layer_ranks_first_and_is_promoted(fragile, method):
    result = cugemm.quantize_onnx(fragile, SEEN, method=method, progress=False)
    result.save(int8 := fragile.with_name("int8.onnx"))
    assert result.ranking[0].layers == ("model.2",) and result.ranking[0].share > 0.9
    assert bits(int8)["model.2"] == 16
    assert relative_error(fragile, int8, UNSEEN) < 0.1 and not result.verdict.is_broken
    assert onnx.load(int8).opset_import[0].version == 21


def test_a_sturdy_model_stays_at_8_bits(tmp_path):
    identity = ("Conv", np.eye(8)[..., None])
    assert set(bits(quantized(chain(tmp_path, identity, ("Relu",), identity), SEEN)).values()) == {
        8
    }


def test_a_sensor_model_keeps_its_near_ties_where_that_is_free(tmp_path):
    """8 bits would be within the budget that the easy windows set."""
    labels = np.arange(96) % 3
    leads = np.eye(3)[labels][..., None] + np.zeros(8)
    easy = np.float32(np.linspace(2, 20, 96)[:, None, None] * leads + normal(96, 3, 1) / 4)
    ties = np.float32(1 + 0.01 * leads + normal(96, 1, 1) / 4)
    model = channel_classifier(tmp_path / "model.onnx", (3, 8))
    with cugemm.load(quantized(model, easy), "cpu-int8") as session:
        np.testing.assert_array_equal(session.run(ties)[0].argmax(axis=1), labels)


def test_a_broken_model_is_kept_and_ends_the_command_with_an_error(fragile, command, tmp_path):
    np.save("x.npy", SEEN)
    arguments = ("quantize", fragile, "--calib", "x.npy", "-o", "out.onnx")
    status, out, err = command(*arguments, "--config", config(tmp_path, (".*", "int8")))
    assert status == 1 and (out + err).count("BROKEN") == 1 and "out.onnx is broken" in err
    assert set(bits(tmp_path / "out.onnx").values()) == {8}
    status, out, err = command(*arguments)
    assert status == 0 and "Verdict" in out and "int16  model.2" in err


def test_the_symmetric_form_is_signed_and_centred_with_float_for_int16(fragile):
    path = quantized(fragile, SEEN, symmetric=True)
    proto = onnx.load(path)
    onnx.checker.check_model(proto, full_check=True)
    constants = {each.name: numpy_helper.to_array(each) for each in proto.graph.initializer}
    points = [
        constants[x.input[2]] for x in proto.graph.node if x.op_type.endswith("uantizeLinear")
    ]
    assert points and all(each.dtype == np.int8 and not each.any() for each in points)
    assert bits(path)["model.2"] == 32 and 8 in bits(path).values()
    with cugemm.load(path, "cpu-int8") as session:
        (ours,), (theirs,) = session.run(UNSEEN), onnx_runtime(proto, [UNSEEN]).values()
    assert np.abs(ours - theirs).mean() < 0.01 * theirs.std()
    assert relative_error(fragile, path, UNSEEN) < 0.05


@pytest.fixture
def close_calls(tmp_path):
    """A classifier, easy samples to calibrate on, and labelled ones that 8 bits cannot tell."""
    labels = np.arange(90) % 3
    np.save(tmp_path / "easy.npy", np.float32(np.eye(3)[labels][..., None] + normal(90, 3, 8)))
    close = np.eye(3)[labels][..., None] * 0.002 + normal(90, 1, 1) / 4 + np.zeros(8)
    np.savez(tmp_path / "close.npz", x=np.float32(close), y=labels)
    return channel_classifier(tmp_path / "model.onnx", (3, 8))


def test_max_drop_promotes_until_the_metric_holds(close_calls, command):
    arguments = ("quantize", close_calls, "--calib", "easy.npy", "--data", "close.npz")
    status, _, err = command(*arguments, "--max-drop", "0.99", "-o", "loose.onnx")
    assert status == 0 and set(bits("loose.onnx").values()) == {8}
    status, _, err = command(*arguments, "--max-drop", "0.01", "-o", "tight.onnx")
    assert status == 0 and "macro F1 on 90 windows: 1.0000 in float" in err
    scores = [
        command("eval", x, "--data", "close.npz", "--json").out
        for x in ("loose.onnx", "tight.onnx")
    ]
    assert ['"macro_f1": 1.0' in each for each in scores] == [False, True]


def test_a_drop_that_cannot_be_met_is_an_error(close_calls, command, tmp_path):
    pinned = config(tmp_path, (".*", "int8"))
    arguments = ("--calib", "easy.npy", "--data", "close.npz", "--config", pinned)
    status, _, err = command("quantize", close_calls, *arguments, "--max-drop", "0.01")
    assert status == 1 and "beyond the drop of 0.01" in err


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"max_drop": 0.01}, "needs labels"),
        ({"data": "close.npz"}, "Add --max-drop"),
        ({"max_drop": 1, "data": "close.npz"}, "give 0.01"),
        ({"max_drop": float("nan"), "data": "close.npz"}, "give 0.01"),
        ({"max_drop": 0.01, "data": "close.npz"}, "raw tensors"),
    ],
)
def test_a_budget_that_makes_no_sense_is_refused(fragile, options, message):
    assert message in refusal(quantized, fragile, SEEN, **options)
