"""Every build of the kernels gives the reference's bytes."""

from dataclasses import replace

import numpy as np
import pytest

from cugemm.plan import (
    FLOAT32,
    UINT8,
    UINT16,
    Activation,
    Buffer,
    Conv,
    Elementwise,
    Emit,
    Ingest,
    Instruction,
    Operation,
    Plan,
    Port,
    Strided,
)
from cugemm.runtime import selftest
from cugemm.runtime.program import Detect, Pictures
from cugemm.runtime.reference import ReferenceProgram
from cugemm.runtime.selftest import CaseBuilder, ConvShape, Ending
from cugemm.runtime.selftest.builder import DTYPES


def test_self_test(backend):
    assert [found for case in selftest.cases() if (found := selftest.mismatch(backend, case))] == []


@pytest.mark.parametrize("group", selftest.GROUPS)
def test_each_kind_of_step(backend, group):
    cases = selftest.GROUPS[group]()
    assert [found for case in cases if (found := selftest.mismatch(backend, case))] == []


def pairs(random, *ranges):
    return [tuple(random.integers(low, high + 1, 2).tolist()) for low, high in ranges]


def random_shape(random):
    counts, size, padding = pairs(random, (1, 7), (3, 30), (0, 2))
    channels, outputs = (16 * count for count in counts)
    if random.random() < 0.4:
        return ConvShape(size, channels, outputs, (3, 3), padding=padding)
    channels = 4 if random.random() < 0.25 else channels
    size, *geometry = pairs(random, (7, 30), (1, 4), (1, 3), (1, 2), (0, 3))
    return ConvShape(size, channels, outputs, *geometry)


def test_random_convolutions(backend):
    random = np.random.default_rng(0)
    for seed in range(30):
        case = selftest.conv_case(random_shape(random), "random", seed)
        assert selftest.mismatch(backend, case) is None


def sums_case(shape, weights, pixel):
    """A convolution whose output is its sums, on an input of one value."""
    builder = CaseBuilder()
    builder.conv(shape, Activation.NONE, wide=True)
    case = builder.finish("sums")
    ingest, conv, emit = case.plan.steps
    ones = np.ones(shape.outputs, np.float32)
    plain = replace(
        conv.epilogue, sum_offset=0 * conv.epilogue.sum_offset, scale=ones, bias=0 * ones
    )
    filled = np.resize(np.int8(weights), conv.weights.shape)
    steps = (ingest, replace(conv, weights=filled, epilogue=plain), emit)
    return replace(case.plan, steps=steps), [np.full_like(case.inputs[0], pixel)]


# 112 channels stay just within Winograd's range at these weights, and 128 go past it.
@pytest.mark.parametrize(("channels", "kernel"), [(64, 1), (112, 3), (128, 3)])
@pytest.mark.parametrize("weight", [127, -128])
def test_largest_sums_do_not_saturate(backend, channels, kernel, weight):
    shape = ConvShape((7, 9), channels, 32, (kernel, kernel), padding=(0, 0))
    plan, inputs = sums_case(shape, weight, 255)
    (sums,) = backend.compile(plan).run(inputs)
    assert (sums == np.float32(255 * weight * channels * kernel**2)).all()


@pytest.mark.parametrize("pixel", [31, 32, 33, 63, 64, 65, 127, 128, 129, 130])
def test_sums_on_both_sides_of_each_int16_limit(backend, pixel):
    for weight in (127, -128):
        plan, inputs = sums_case(ConvShape((2, 5), 64, 16), weight, pixel)
        assert (backend.compile(plan).run(inputs)[0] == pixel * weight * 64).all()


def detector(channels):
    builder = CaseBuilder()
    source = builder.rough_source((36, 44), 3 if channels == 4 else channels)
    stem = builder.conv(ConvShape((36, 44), channels, 16, (2, 2), (2, 2)), source=source)
    builder.head([stem], classes=18, bins=16)
    return on_a_picture(builder.finish("detector").plan)


def on_a_picture(plan):
    first = plan.steps[0]
    port = replace(first.port, shape=(3, 36, 44))
    # The builder's other inputs only fill channels that nothing here reads.
    rest = [step for step in plan.steps if not isinstance(step, Ingest)]
    return Plan((port,), plan.outputs, (Ingest("input", port, first.target, 255.0), *rest))


@pytest.mark.parametrize("channels", [4, 16])
@pytest.mark.parametrize("gain", [1, 0.7], ids=["plain pixels", "pixel table"])
def test_detect_keeps_what_run_would(backend, channels, gain):
    plan, random = detector(channels), np.random.default_rng(1)
    assert plan.is_detector and isinstance(plan.steps[1], Conv)
    values = np.arange(256) / 255 * gain ** np.arange(3)[:, None]
    sizes = [(1, 1), (2, 1), (1, 300), (400, 2), (36, 44), (72, 88), (108, 132), (17, 91), (90, 31)]
    pictures = [random.integers(0, 256, (*size, 3), np.uint8) for size in sizes]
    program, counts = backend.compile(plan), set()
    for confidence in (0, 0.99, 0.9999, 1):
        request = Detect((36, 44), values.astype(np.float32), confidence)
        expected = ReferenceProgram(plan).detect(pictures, request)
        for want, got in zip(expected, program.detect(pictures, request), strict=True):
            assert got.tobytes() == want.tobytes()
            counts.add(len(got))
    assert len(counts) > 3


class AfterRelu(CaseBuilder):
    def _zero_point(self, source):
        return 0


@pytest.mark.parametrize(
    "shape",
    [
        ConvShape((7, 7), 256, 208, (3, 3)),
        ConvShape((13, 9), 176, 112, (3, 5), (2, 1), (2, 1), padding=(3, 6)),
        ConvShape((6, 14), 384, 256, (2, 3), dilation=(2, 9)),
        ConvShape((45, 23), 144, 128, (3, 3), (2, 1), (3, 1), padding=(9, 1)),  # in three bands
    ],
)
def test_zeros_are_skipped_or_not_with_the_same_result(backend, shape):
    builder = AfterRelu(batch=4)
    source = builder.source(shape.size, shape.channels)
    builder.conv(shape, Activation.RELU, source=source, residual=True)
    builder.conv(shape, Activation.NONE, source=source, wide=True)
    case = builder.finish("sparse")
    shares = np.reshape([0.1, 1, 0, 0.01], (4, 1, 1, 1))
    case.inputs[0] *= builder.random.random(case.inputs[0].shape) < shares
    case.inputs[0][0, :, 2, 3] = 255
    assert selftest.mismatch(backend, case) is None
    if backend.name not in ("neon-int8", "scalar-int8"):
        timings = backend.compile(case.plan).profile(case.inputs, 1).timings
        assert sum("sparse" in timing.kernel for timing in timings) == 2


@pytest.mark.parametrize("residual", DTYPES, ids=str)
@pytest.mark.parametrize("source", [UINT8, UINT16], ids=str)
def test_pixels_that_lie_a_multiple_of_256_bytes_apart(backend, source, residual):
    builder, shape = CaseBuilder(), ConvShape((7, 9), 240, 256)
    ending = Ending(Activation.LEAKY, UINT8, residual, before_activation=source == UINT8)
    builder.dense(shape, builder.source(shape.size, shape.channels, source), ending, bare=True)
    assert selftest.mismatch(backend, builder.finish("crowded")) is None


def test_winograd_blocks_for_large_weights(backend):
    case = selftest.conv_case(ConvShape((23, 26), 176, 176, (3, 3)), "random")
    assert selftest.mismatch(backend, case) is None


@pytest.mark.parametrize("dilation", [(2, 2), (1, 3), (5, 2)])
def test_dilated_winograd(backend, dilation):
    shape = ConvShape((37, 47), 32, 16, (3, 3), dilation=dilation)
    case = selftest.conv_case(shape, "random")
    assert selftest.mismatch(backend, case) is None
    if backend.name not in ("neon-int8", "scalar-int8"):
        timings = backend.compile(case.plan).profile(case.inputs, 1).timings
        assert any("winograd" in timing.kernel for timing in timings)


@pytest.mark.parametrize("size", [(5, 6), (40, 27)])
@pytest.mark.parametrize("source", [UINT8, UINT16], ids=str)
def test_a_convolution_of_many_groups(backend, source, size):
    builder, shape = CaseBuilder(), ConvShape(size, 160, 160, (3, 3))
    builder.dense(shape, builder.source(size, 160, source), Ending(Activation.RELU, UINT8, UINT8))
    whole, groups = builder.steps.pop(), np.arange(160) // 16
    weights = whole.weights * (groups[:, None] == groups)[:, None, None]
    for run in (slice(start, start + 32) for start in range(0, 160, 32)):
        ends = {"source": whole.source.part(run), "target": whole.target.part(run)}
        own = weights[run, ..., run].copy()
        builder.steps.append(replace(whole, **ends, weights=own, epilogue=whole.epilogue.part(run)))
    assert selftest.mismatch(backend, builder.finish("groups")) is None


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize(
    "shape",
    [
        ConvShape((1, 1), 400, 208),
        ConvShape((5, 7), 48, 256, (3, 3), (2, 2)),  # more pixels than one stack takes
        ConvShape((6, 5), 96, 96, (3, 3)),  # too many to stack
    ],
)
def test_samples_that_share_heavy_weights(backend, shape, dtype):
    builder = AfterRelu(batch=19)
    source = builder.source(shape.size, shape.channels, dtype, whole_numbers=True)
    middle = builder.dense(shape, source, Ending(Activation.RELU, UINT8, UINT8), bare=True)
    builder.conv(ConvShape(middle.shape[:2], middle.channels, 320), source=middle)
    assert selftest.mismatch(backend, builder.finish("heavy")) is None


class OnPictures(CaseBuilder):
    def _weights(self, shape):
        return super()._weights(shape) * np.int8([1, 1, 1, 0])


def test_random_stems(backend):
    random = np.random.default_rng(2)
    for seed in range(24):
        builder, dtype = OnPictures(seed), (UINT8, UINT16)[seed % 2]
        size = (int(random.integers(7, 12)), int(random.integers(7, 30 if seed % 3 else 300)))
        kernel, stride, padding = pairs(random, (1, 7), (1, 3), (0, 5))
        shape = ConvShape(size, 4, 16 * (1 + seed % 5), kernel, stride, (1, 1), padding)
        builder.dense(shape, builder.source(size, 4, dtype), Ending(target=FLOAT32))
        assert selftest.mismatch(backend, builder.finish(str(shape))) is None


def test_random_depthwise_convolutions(backend):
    random = np.random.default_rng(3)
    for seed in range(24):
        builder, dtype = CaseBuilder(seed), (UINT8, UINT16, FLOAT32)[seed % 3]
        size = (int(random.integers(13, 30)), int(random.integers(13, 30 if seed % 4 else 150)))
        geometry = pairs(random, (1, 5), (1, 3), (1, 3), (0, 5))
        channels = (16, 32, 48, 32, 80)[seed % 5]
        shape = ConvShape(size, channels, channels, *geometry)
        builder.depthwise(shape, builder.source(size, channels, dtype), Ending(target=FLOAT32))
        assert selftest.mismatch(backend, builder.finish(str(shape))) is None


def test_random_shallow_convolutions(backend):
    random = np.random.default_rng(6)
    for seed in range(24):
        builder, dtype = CaseBuilder(seed), (UINT8, UINT16)[seed % 2]
        size = (int(random.integers(5, 24)), int(random.integers(7, 30 if seed % 3 else 200)))
        geometry = pairs(random, (1, 2), (1, 3), (1, 3), (0, 3)) if seed % 4 < 3 else []
        shape = ConvShape(size, (4, 16, 16)[seed % 3], 16 * (1 + seed % 5), *geometry)
        ending = Ending(target=(UINT8, UINT16, FLOAT32)[seed // 8], residual=dtype)
        builder.dense(shape, builder.source(size, shape.channels, dtype), ending)
        assert selftest.mismatch(backend, builder.finish(str(shape))) is None


def test_random_transposing_formulas(backend):
    random = np.random.default_rng(7)
    for _ in range(20):
        shape = tuple(random.choice([2, 5, 16, 21, 40, 70], 3).tolist())
        given, shown = Port("input", shape), Port("output", shape)

        def strided(port, shape=shape):
            order = random.permutation(3)
            laid_out = np.empty(np.take(shape, order), np.uint8).transpose(np.argsort(order))
            return Strided(port, 0, laid_out.strides)

        formula = (Instruction(Operation.MULTIPLY, (0, 2)), Instruction(Operation.SUBTRACT, (1, 3)))
        operands = (strided(given), strided(given))
        step = Elementwise("turn", shape, operands, strided(shown), (3.0,), formula)
        plan, inputs = Plan((given,), (shown,), (step,)), [random.random((2, *shape), np.float32)]
        (want,), (got,) = (p.run(inputs) for p in (ReferenceProgram(plan), backend.compile(plan)))
        assert got.tobytes() == want.tobytes()


def assert_same_pictures(program, plan, request, pictures):
    expected = ReferenceProgram(plan).run_pictures(pictures, request)
    for want, got in zip(expected, program.run_pictures(pictures, request), strict=True):
        assert (got.shape, got.tobytes()) == (want.shape, want.tobytes())


@pytest.mark.parametrize("dtype", [UINT8, UINT16, FLOAT32], ids=str)
@pytest.mark.parametrize("channels", [4, 16])
def test_pictures_give_what_their_tensors_would(backend, dtype, channels):
    target, random = Buffer(21, 35, channels, dtype).view(), np.random.default_rng(4)
    given, shown = Port("input", (3, 21, 35)), Port("output", (channels, 21, 35))
    affine = np.float32([[1, 2, 3], [0.5, 0, -0.5]])
    ingest = Ingest("input", given, target, 40.0, 0 if dtype == FLOAT32 else 99, affine=affine)
    emit = Emit("output", target, shown, np.arange(channels, dtype=np.int32))
    plan = Plan((given,), (shown,), (ingest, emit))
    request = Pictures((21, 35), random.normal(size=(3, 256)).astype(np.float32))
    pictures = [random.integers(0, 256, (*size, 3), np.uint8) for size in [(21, 35), (50, 9)]]
    assert_same_pictures(backend.compile(plan), plan, request, pictures)


@pytest.mark.parametrize("classes", [1, 27])
def test_detect_keeps_what_run_would_of_an_anchor_head(backend, classes):
    builder = CaseBuilder()
    source = builder.rough_source((36, 44), 3)
    stem = builder.conv(ConvShape((36, 44), 4, 16, (2, 2), (2, 2)), source=source)
    builder.anchor_head([stem], classes, 3)
    plan = on_a_picture(builder.finish("detector").plan)
    program, counts = backend.compile(plan), set()
    picture = np.random.default_rng(5).integers(0, 256, (60, 50, 3), np.uint8)
    values = np.tile(np.arange(256, dtype=np.float32) / 255, (3, 1))
    for confidence in (0, 0.01, 0.1, 0.4, 0.8, 1):
        request = Detect((36, 44), values, confidence, objectness=True)
        (want,), (got,) = (p.detect([picture], request) for p in (ReferenceProgram(plan), program))
        assert got.tobytes() == want.tobytes()
        counts.add(len(got))
    assert len(counts) > 2
    assert_same_pictures(program, plan, request, [picture])
