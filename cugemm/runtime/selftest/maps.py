"""Self-test cases for the steps on feature maps, in every type and with every epilogue."""

from collections.abc import Iterator
from itertools import cycle, product

import numpy as np

from cugemm import plan
from cugemm.plan import FLOAT32, THIN_CHANNELS, UINT8, UINT16, Activation, Buffer, padded
from cugemm.runtime.selftest.builder import DTYPES, FILLS, Case, CaseBuilder, ConvShape, Ending

_DENSE = (
    ConvShape((1, 1), 576, 48),
    ConvShape((5, 13), 48, 80),
    ConvShape((9, 11), 32, 32, (3, 3)),
    ConvShape((13, 15), 4, 16, (3, 3), (2, 2)),
    ConvShape((16, 19), 4, 64, (7, 7), (2, 2)),
    ConvShape((1, 37), 16, 32, (1, 5), (1, 2), (1, 3)),
)
_DEPTHWISE = (
    ConvShape((1, 1), 16, 16, (3, 3)),
    ConvShape((9, 17), 48, 48, (3, 3)),
    ConvShape((14, 13), 16, 16, (3, 3), (2, 2)),
    ConvShape((7, 7), 144, 144, (5, 5)),
    ConvShape((12, 9), 32, 32, (5, 5), (2, 2)),
    ConvShape((6, 21), 32, 32, (3, 3), (2, 1), padding=(0, 0)),
    ConvShape((8, 9), 16, 16, (7, 7)),
    ConvShape((1, 37), 80, 80, (1, 9), (1, 3)),
    ConvShape((11, 12), 32, 32, (3, 2), (1, 3), (2, 3)),
    ConvShape((3, 4), 16, 16, (1, 1), padding=(1, 2)),
)
_AVERAGES = (
    ConvShape((7, 7), 576, 576, (7, 7), padding=(0, 0)),
    ConvShape((37, 29), 16, 16, (37, 29), padding=(0, 0)),
    ConvShape((1, 33), 48, 48, (1, 33), padding=(0, 0)),
    ConvShape((6, 19), 32, 32, (1, 19), padding=(0, 0)),
    ConvShape((9, 10), 48, 48, (3, 3), (2, 2)),
    ConvShape((8, 7), 16, 16, (2, 2), (2, 2), padding=(0, 0)),
)


def _endings() -> Iterator[Ending]:
    """Cycles of coprime lengths, so that any long run pairs each choice with the others."""
    residuals = (None, UINT8, None, UINT16, FLOAT32)
    choices = (Activation, DTYPES, residuals, (False, True, True, False, True, False, True))
    return map(Ending, *map(cycle, choices))


def epilogues() -> Iterator[Case]:
    """On a uint8 source: each activation after each kind of convolution kernel."""
    shapes = (ConvShape((3, 7), 32, 48), ConvShape((12, 13), 64, 32, (3, 3)))
    for seed, (activation, fill) in enumerate(zip(Activation, cycle(FILLS))):
        builder = CaseBuilder(seed, fill)
        for shape in shapes:
            source = builder.source(shape.size, shape.channels)
            builder.dense(shape, source, Ending(activation, DTYPES[seed % 2]))
            builder.dense(shape, source, Ending(activation, UINT8, UINT8, before_activation=True))
        yield builder.finish(f"convolutions with {activation.name}, {fill}")


def rescales() -> Iterator[Case]:
    endings = _endings()
    for seed, (dtype, fill) in enumerate(product(DTYPES, FILLS)):
        builder = CaseBuilder(seed, fill, batch=1 + seed % 2)
        source = builder.source((3, 11), 48, dtype)
        for _ in range(4):
            builder.rescale(source, next(endings))
        yield builder.finish(f"rescaling {dtype}, {fill}")


def _dense(dtype: np.dtype) -> Iterator[Case]:
    for seed, (shape, fill, ending) in enumerate(
        zip(_DENSE * 2, cycle(FILLS + FILLS[::-1][:2]), _endings())
    ):
        builder = CaseBuilder(seed, fill, batch=1 + seed % 2)
        source = builder.source(shape.size, shape.channels, dtype, whole_numbers=True)
        builder.dense(shape, source, ending)
        builder.dense(shape, source, Ending(target=FLOAT32))
        yield builder.finish(f"convolution of {dtype}, {shape}, {fill}")


def wide_convolutions() -> Iterator[Case]:
    return _dense(UINT16)


def float_convolutions() -> Iterator[Case]:
    return _dense(FLOAT32)


def _windows(shapes: tuple[ConvShape, ...]) -> Iterator[tuple[CaseBuilder, ConvShape, plan.View]]:
    """Each shape on uint8, and on one other type."""
    for seed, (shape, is_bytes) in enumerate(product(shapes, (True, False))):
        builder = CaseBuilder(seed, FILLS[seed % 3], batch=1 + (seed % 5 == 2))
        dtype = UINT8 if is_bytes else FLOAT32 if seed % 8 == 3 else UINT16
        yield builder, shape, builder.source(shape.size, shape.channels, dtype)


def depthwise() -> Iterator[Case]:
    for (builder, shape, source), ending in zip(_windows(_DEPTHWISE), _endings(), strict=False):
        builder.depthwise(shape, source, ending)
        builder.depthwise(shape, source, Ending(target=FLOAT32))
        yield builder.finish(f"depthwise of {source.dtype}, {shape}")


def averages() -> Iterator[Case]:
    for (builder, shape, source), ending in zip(_windows(_AVERAGES), _endings(), strict=False):
        builder.average_pool(shape, source, ending)
        builder.average_pool(shape, source, Ending(target=FLOAT32))
        yield builder.finish(f"average of {source.dtype}, {shape}")


def products() -> Iterator[Case]:
    sizes = cycle([(1, 1), (5, 7), (1, 1), (5, 1), (1, 7)])
    endings = _endings()
    for seed, (dtype, other) in enumerate(product(DTYPES, DTYPES)):
        builder = CaseBuilder(seed, FILLS[seed // 2 % 3], batch=2)
        source = builder.source((5, 7), 48, dtype)
        for ending in (Ending(target=dtype), next(endings)):
            builder.multiply(source, builder.source(next(sizes), 48, other), ending)
        yield builder.finish(f"{dtype} times {other}")


def resizes() -> Iterator[Case]:
    for seed, (dtype, ending) in enumerate(zip(DTYPES, _endings(), strict=False)):
        builder = CaseBuilder(seed, batch=2)
        source = builder.source((5, 7), 32, dtype)
        builder.resize(source, (10, 14), ending)
        builder.resize(source, (3, 11), Ending(target=FLOAT32, residual=dtype))
        yield builder.finish(f"bilinear resizing of {dtype}")


def _table(indices: list[int], offsets: list[int] | int = 0) -> np.ndarray:
    return np.stack(np.broadcast_arrays(indices, offsets), axis=1).astype(np.int32)


def moves() -> Iterator[Case]:
    for dtype, fill in zip(DTYPES, (200, 40_000, -1.5), strict=True):
        builder = CaseBuilder(batch=2)
        source = builder.source((3, 5), 128, dtype)
        builder.max_pool(source, (3, 3), (2, 2), (1, 1))
        builder.upsample(source, (2, 2))
        pad_and_slice = (_table([-1, 0, 1, 2, -1, -1]), _table([4, 2, 0, -1]), 128)
        depth_to_space = (_table([0, 0, 2, 2], [0, 64] * 2), _table([3, 3, 4], [0, 32, 0]), 32)
        for rows, columns, channels in (pad_and_slice, depth_to_space):
            target = builder.target((len(rows), len(columns)), channels, dtype)
            builder.steps.append(plan.MovePixels("pixels", source, target, rows, columns, fill))
        shuffle = np.arange(48).reshape(2, 24).T.ravel()
        for picks in (shuffle, np.arange(1, 128, 2), builder.random.integers(0, 128, 80)):
            target = builder.target((3, 5), len(picks), dtype)
            builder.steps.append(
                plan.MoveChannels("channels", source, target, picks.astype(np.int32))
            )
        yield builder.finish(f"moves of {dtype}")


def lookups() -> Iterator[Case]:
    builder = CaseBuilder(batch=2)
    for size, channels in (((1, 1), 16), ((7, 9), 80)):
        source, target = builder.source(size, channels), builder.target(size, channels)
        table = builder.random.permutation(256).astype(np.uint8)
        builder.steps.append(plan.Lookup("table", source, target, table))
    yield builder.finish("tables")


def ports() -> Iterator[Case]:
    layouts = (((6, 7), 3, THIN_CHANNELS), ((1, 19), 6, 16), ((1, 1), 37, 48))
    for dtype, channels_last in product(DTYPES, (False, True)):
        builder = CaseBuilder(batch=2)
        gain, zero_point = {UINT8: (1, 7), UINT16: (256, 30_001), FLOAT32: (1, 0)}[dtype]
        for index, (size, count, width) in enumerate(layouts):
            sides = [side for side in size if side > 1]
            shape = (*sides, count) if channels_last else (count, *sides)
            port = builder.input(builder.random.integers(-300, 700, (2, *shape)) / 4)
            scaled = (index % 2 == 1) != channels_last
            affine = (
                builder.random.integers(-16, 17, (2, count)).astype(np.float32) / 8
                if scaled
                else None
            )
            stored = Buffer(*size, width, dtype).view()
            builder.steps.append(
                plan.Ingest("input", port, stored, 2.0 * gain, zero_point, channels_last, affine)
            )
            if stored.is_thin:  # only a convolution reads it
                builder.dense(ConvShape(size, width, 16), stored, Ending(target=FLOAT32))
                continue
            picks = builder.random.permutation(padded(count)).astype(np.int32)[: count + 1]
            port = builder.output((stored.pixels * len(picks),))
            builder.steps.append(
                plan.Emit("output", stored, port, picks, 0.375, zero_point, channels_last)
            )
        yield builder.finish(f"ports of {dtype}, channels {'last' if channels_last else 'first'}")


def anchor_heads() -> Iterator[Case]:
    for classes, count in ((80, 3), (1, 3), (6, 4)):
        builder = CaseBuilder(batch=2)
        levels = [builder.source((5, 7), 16), builder.source((1, 2), 32)]
        builder.anchor_head(levels, classes, count)
        yield builder.finish(f"head with {count} anchor sizes and {classes} classes")
