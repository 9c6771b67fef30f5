"""Cases and comparisons that the emulated and the real GPU share."""

from dataclasses import dataclass, field, replace

import numpy as np

from cugemm.kernels.cuda.tiles import BLOCKS, block_layouts
from cugemm.plan import (
    FLOAT32,
    UINT8,
    UINT16,
    Activation,
    Buffer,
    Elementwise,
    Emit,
    Ingest,
    Instruction,
    MaxPool,
    Operation,
    Plan,
    Port,
    Softmax,
    Strided,
)
from cugemm.runtime.cuda.planner import Planner
from cugemm.runtime.program import Detect
from cugemm.runtime.reference import ReferenceProgram
from cugemm.runtime.selftest import GROUPS, Case, CaseBuilder, ConvShape, Ending, conv_case


@dataclass(frozen=True)
class RandomTiles(Planner):
    """Takes any layout of the given blocks, where there is one."""

    blocks: tuple = BLOCKS
    random: np.random.Generator = field(default_factory=lambda: np.random.default_rng(0))

    def layout(self, shape):
        layouts = [each for block in self.blocks for each in block_layouts(shape, block, self.gpu)]
        return layouts[self.random.integers(len(layouts))] if layouts else super().layout(shape)


def with_random_tiles(backend, blocks=BLOCKS):
    planner = backend.planner
    backend.planner = RandomTiles(planner.engine, planner.gpu, planner.fuses, blocks=blocks)
    return backend


def _hiding(case, *views):
    """The case without the outputs that show these views, so that they need not be stored."""
    hidden = {view.buffer for view in views}
    steps = [s for s in case.plan.steps if not (isinstance(s, Emit) and s.source.buffer in hidden)]
    ports = tuple(step.port for step in steps if isinstance(step, Emit))
    return replace(case, plan=replace(case.plan, steps=tuple(steps), outputs=ports))


def upsample_case(kernel, factor, fill="random"):
    builder = CaseBuilder(fill=fill, batch=2)
    wide = builder.upsample(builder.source((5, 4), 32), factor)
    builder.conv(ConvShape(wide.shape[:2], 64, 48, kernel), source=wide.buffer.view())
    return _hiding(builder.finish(f"upsampling by {factor} into {kernel}"), wide)


def handover_case(channels, outputs, *, wide, stored):
    builder = CaseBuilder(batch=2)
    middle = builder.conv(ConvShape((7, 10), 32, channels, (3, 3)), residual=True)
    builder.conv(ConvShape((7, 10), channels, outputs), Activation.RELU, source=middle, wide=wide)
    case = builder.finish(f"{channels} channels handed over to {outputs}")
    return case if stored else _hiding(case, middle)


def pool_chain_case(size, kernel, padding, batch, dtype=UINT8):
    builder = CaseBuilder(batch=batch)
    source = builder.source(size, 80, dtype)
    case, joined = builder.finish(f"{kernel} pools in a row"), Buffer(*size, 240, dtype)
    views = [source, *(joined.view(start, 80) for start in (0, 80, 160))]
    pools = [MaxPool("pool", *views[i : i + 2], kernel, (1, 1), padding) for i in range(3)]
    port = Port("pooled", (240, *size))
    emit = Emit("pooled", joined.view(), port, np.arange(240, dtype=np.int32))
    plan = Plan(case.plan.inputs, (port,), (*case.plan.steps, *pools, emit))
    return Case(case.name, plan, case.inputs)


def gate_case(size, channels, hidden, dtypes, batch=2):
    """Squeeze-excite. `dtypes` are those of the map and of the three vectors."""
    builder = CaseBuilder(channels, batch=batch)
    source = builder.source(size, channels, dtypes[0])
    whole = ConvShape(size, channels, channels, size, padding=(0, 0))
    vectors = [builder.average_pool(whole, source, Ending(target=dtypes[1]))]
    layers = ((hidden, Activation.RELU, dtypes[2]), (channels, Activation.SIGMOID, dtypes[3]))
    for count, activation, dtype in layers:
        shape = ConvShape((1, 1), vectors[-1].channels, count)
        vectors.append(builder.dense(shape, vectors[-1], Ending(activation, dtype)))
    residual = UINT8 if batch == 1 else None
    builder.multiply(source, vectors[-1], Ending(Activation.HARD_SWISH, dtypes[0], residual))
    return _hiding(builder.finish(f"squeeze-excite of {channels} channels, {dtypes}"), *vectors)


def gate_cases():
    return [
        gate_case((3, 3), 576, 144, [UINT8] * 4),
        gate_case((37, 35), 16, 16, [UINT8, UINT16, UINT8, UINT16], batch=1),
        gate_case((9, 10), 240, 64, [UINT16, UINT8, UINT16, UINT8]),
    ]


def sigmoid_case():
    """The kernels divide in their own way, which is hardest just beside 0."""
    builder = CaseBuilder()
    sizes = np.concatenate([np.arange(200) * 2.0**-26, np.geomspace(1e-6, 100, 20_000)])
    shape, formula = (2 * len(sizes),), (Instruction(Operation.SIGMOID, (0,)),)
    ports = (builder.input(np.concatenate([sizes, -sizes])[None]), builder.output(shape))
    operand, result = (Strided(port, 0, (1,)) for port in ports)
    builder.steps.append(Elementwise("sigmoid", shape, (operand,), result, (), formula))
    return builder.finish("sigmoids")


def layer_cases():
    """Paths of the kernels in docs/gpu-layers.md that the self-test's sizes do not reach."""
    builder = CaseBuilder(batch=2)
    dilated = ConvShape((5, 12), 4, 16, (2, 3), dilation=(1, 2))
    builder.dense(dilated, builder.source((5, 12), 4, UINT16), Ending(Activation.LEAKY, UINT16))
    source = builder.source((9, 6), 16)
    for kernel in ((2, 4), (6, 3), (9, 8)):
        builder.depthwise(ConvShape((9, 6), 16, 16, kernel), source, Ending(target=FLOAT32))
    for stride in (1, 2):
        builder.max_pool(source, (13, 13), (stride, stride), (6, 6))
    shape, rows = (2, 1100), Buffer(1, 1, 2208, FLOAT32)
    port = builder.input(builder.random.normal(0, 3, (2, rows.size)))
    operand, result = Strided(rows, 0, (1100, 1)), Strided(replace(rows), 0, (1100, 1))
    builder.steps += [
        Ingest("rows", port, rows.view()),
        Softmax("long rows", shape, operand, result),
        Elementwise("out", shape, (result,), Strided(builder.output(shape), 0, (1100, 1))),
    ]
    return [builder.finish("odd windows and long rows"), sigmoid_case(), *gate_cases()]


def as_if_busy(backend, monkeypatch):
    """Small cases then get the kernels of large batches, whose threads make several pixels."""
    monkeypatch.setattr("cugemm.kernels.cuda.sum_launches._BUSY_THREADS", 1)
    backend.planner = replace(backend.planner, gpu=replace(backend.planner.gpu, multiprocessors=1))
    return backend


def busy_cases():
    groups = ("depthwise", "rescales", "products", "matrix_products")
    return [
        case for name in groups for case in list(GROUPS[name]())[:: 1 if name == "depthwise" else 2]
    ]


def fusion_cases():
    """Each has steps that share a launch."""
    return [
        upsample_case((1, 1), (2, 2)),
        upsample_case((3, 3), (2, 3)),
        handover_case(48, 80, wide=False, stored=True),
        handover_case(80, 16, wide=True, stored=False),
        handover_case(16, 32, wide=False, stored=False),
        pool_chain_case((9, 7), (5, 5), (2, 2), batch=1),
        pool_chain_case((23, 29), (2, 3), (0, 2), batch=1, dtype=UINT16),
        pool_chain_case((3, 4), (5, 5), (2, 2), batch=8),
    ]


def large_window_cases():
    """Their patches or weights are too large to stage whole."""
    shapes = (
        ConvShape((9, 9), 32, 32, (3, 3), dilation=(24, 36)),
        ConvShape((6, 5), 16, 16, (13, 13)),
        ConvShape((40, 60), 4, 16, (32, 32), (16, 16), padding=(1, 1)),
        ConvShape((1, 700), 16, 16, (1, 3), dilation=(1, 2048)),
    )
    return [conv_case(shape, "random", seed) for seed, shape in enumerate(shapes)]


def random_case(seed):
    random = np.random.default_rng(seed)

    def pair(low, high):
        return tuple(random.integers(low, high + 1, 2).tolist())

    channels, outputs = int(random.choice([4, 16, 32, 48, 96])), 16 * int(random.integers(1, 7))
    shape = ConvShape(pair(1, 24), channels, outputs, pair(1, 5), pair(1, 3), pair(1, 2))
    return conv_case(shape, "random", seed, batch=int(random.integers(1, 4)))


def assert_same_bytes(actual, expected):
    """For two lists or dicts of arrays."""
    if isinstance(expected, dict):
        assert list(actual) == list(expected)
    else:
        assert len(actual) == len(expected)
    for key in expected if isinstance(expected, dict) else range(len(expected)):
        assert (actual[key].shape, actual[key].dtype) == (expected[key].shape, expected[key].dtype)
        assert actual[key].tobytes() == expected[key].tobytes(), key


def random_inputs(plan, batch=1):
    random = np.random.default_rng(batch)
    return [random.random((batch, *port.shape), np.float32) for port in plan.inputs]


def assert_matches_reference(program, plan, inputs):
    reference = ReferenceProgram(plan)
    assert_same_bytes(program.trace(inputs), reference.trace(inputs))
    assert_same_bytes(program.run(inputs), reference.run(inputs))


def assert_detects_as_reference(program, plan, pixel_values):
    """On pictures that shrink, grow and keep their size, with all, some and no anchors kept."""
    random, size = np.random.default_rng(0), plan.inputs[0].shape[1:]
    sizes = (size, (1, 1), (35, 200), (3 * size[0], 3 * size[1]), (517, 301))
    pictures = [random.integers(0, 256, (*each, 3), np.uint8) for each in sizes]
    everything = Detect(size, pixel_values, 0.0)
    expected = ReferenceProgram(plan).detect(pictures, everything)
    assert_same_bytes(program.detect(pictures, everything), expected)

    best = expected[0][:, 4:].max(axis=1)
    for confidence in (np.sort(best)[-9], 1.0):  # a score equal to the threshold is dropped
        kept = program.detect(pictures[:1], Detect(size, pixel_values, float(confidence)))
        assert_same_bytes(kept, [expected[0][best > confidence]])


def picture_plan(head, dtype, channels):
    """A picture, scaled for each channel, then one layer and a v8 or v5 head, or none."""
    builder, size = CaseBuilder(), (6, 8)
    port, stored = builder.input(np.zeros((1, 3, *size))), Buffer(*size, channels, dtype).view()
    affine = np.array([[1, 2, 3], [0, -1, 2]], np.float32)
    gain, zero_point = {UINT8: (1, 3), UINT16: (250, 700), FLOAT32: (1, 0)}[dtype]
    builder.steps.append(Ingest("picture", port, stored, gain, zero_point, affine=affine))
    layer = builder.dense(ConvShape(size, channels, 16, (3, 3)), stored, Ending())
    if head == "v8":
        builder.head([layer], classes=3, bins=4)
    elif head == "v5":
        builder.anchor_head([layer, builder.max_pool(layer, (2, 2), (2, 2), (0, 0))], classes=80)
    plan = builder.finish(head).plan
    # Only the picture's own step may read an input, so the margins of targets stay unwritten.
    steps = [s for s in plan.steps if not isinstance(s, Ingest | Emit) or s.port is port]
    if not head:
        outputs = (Port("layer", (16, *size)),)
        steps.append(Emit("layer", layer, *outputs, np.arange(16, dtype=np.int32)))
    return Plan((port,), plan.outputs if head else outputs, tuple(steps))


PICTURE_PLANS = [("v8", UINT8, 4), ("v5", UINT16, 4), ("", UINT8, 16), ("", FLOAT32, 4)]


def assert_pictures_as_reference(backend, head, dtype, channels):
    """Alone, in full batches, with places left empty, and with a few left over."""
    plan, random = picture_plan(head, dtype, channels), np.random.default_rng(0)
    assert plan.picture_ingest and plan.is_detector == bool(head)
    program, reference = backend.compile(plan), ReferenceProgram(plan)
    table = np.tile(np.arange(256, dtype=np.float32) // 4, (3, 1))
    sizes = [(6, 8), *random.integers(1, 40, (19, 2)), (300, 200)]
    pictures = [random.integers(0, 256, (*size, 3), np.uint8) for size in sizes]
    for count, confidence in ((1, 0.5), (10, 0.6), (21, 0.0)):
        some, request = pictures[:count], Detect((6, 8), table, confidence, head == "v5")
        expected = reference.run_pictures(some, request)
        assert_same_bytes(program.run_pictures(some, request), expected)
        if head:
            kept = reference.detect(some, request)
            assert sum(map(len, kept)) > 0
            assert_same_bytes(program.detect(some, request), kept)
