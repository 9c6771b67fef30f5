"""The launches of every step but a convolution."""

from collections.abc import Sequence

from cugemm.kernels.cuda import packing
from cugemm.kernels.cuda.gpu import Gpu
from cugemm.kernels.cuda.launch import Fields, Launch, depth_bytes, extent, grid_for
from cugemm.kernels.cuda.source import Format, Kernel
from cugemm.kernels.cuda.tiles import UNIT_BYTES
from cugemm.kernels.letterbox import PAD_PIXEL
from cugemm.plan import (
    UINT8,
    Conv,
    Decode,
    Emit,
    Epilogue,
    Ingest,
    MaxPool,
    Rescale,
    Step,
    Upsample,
    View,
    writes,
)

SELECTION_HEADER_BYTES = 16
_CHAIN_SHARED_BYTES = 48 * 1024  # what every GPU gives a block


def _spread(step: Step, kernel: Kernel, fields: Fields, pieces: int) -> Launch:
    """A launch with one thread for each of the `pieces` of every pixel."""
    grid = grid_for(kernel, fields["pixels"] * pieces)
    return Launch(step.name, kernel, grid, fields, step.reads, writes(step))


def ingest(step: Ingest, batch: int) -> Launch:
    fields = {
        **extent(step.target, batch),
        "target": step.target,
        "port": step.port,
        "channels": step.port.shape[0],
        "scale": step.inverse_step,
        "zero_point": step.zero_point,
    }
    kernel = Kernel.of("ingest", target=Format.of(step.target))
    return _spread(step, kernel, fields, step.target.channels // 4)


def letterbox(step: Ingest) -> Launch:
    """What replaces `step` for one picture. The caller adds the fields of that picture."""
    kernel = Kernel.of("letterbox", target=Format.of(step.target), pad_pixel=PAD_PIXEL)
    filler = step.zero_point if step.target.dtype == UINT8 else 0
    fields = {**extent(step.target, 1), "target": step.target, "pad_word": filler}
    return _spread(step, kernel, fields, 1)


def residual_fields(rule: Epilogue) -> Fields:
    if (residual := rule.residual) is None:
        return {}
    return {"residual": residual.source, "scale": residual.scale, "zero_point": residual.zero_point}


def epilogue(step: Conv | Rescale, source: View, source_format: Format, batch: int) -> Launch:
    rule = step.epilogue
    kernel = Kernel.of(
        "rescale",
        source=source_format,
        target=Format.of(step.target),
        activation=rule.activation,
        adds_residual=rule.residual is not None,
    )
    fields = {
        **extent(step.target, batch),
        **residual_fields(rule),
        "source": source,
        "target": step.target,
        "channels": step.target.channels,
        "table": packing.epilogue_table(rule, 4),
    }
    grid = grid_for(kernel, fields["pixels"] * step.target.channels // 4)
    return Launch(step.name, kernel, grid, fields, (source, *rule.reads), (step.target,))


def rescale(step: Rescale, batch: int) -> Launch:
    return epilogue(step, step.source, Format.of(step.source), batch)


def _resampling(step: MaxPool | Upsample, kernel: Kernel, batch: int, window: Fields) -> Launch:
    fields = {
        **extent(step.target, batch),
        **window,
        "source": step.source,
        "target": step.target,
        "source_size": step.source.shape[:2],
        "depth_bytes": depth_bytes(step.source),
    }
    return _spread(step, kernel, fields, depth_bytes(step.source) // UNIT_BYTES)


def upsample(step: Upsample, batch: int) -> Launch:
    return _resampling(step, Kernel.of("upsample"), batch, {"stride": step.factor})


def max_pool(step: MaxPool, batch: int) -> Launch:
    kernel = Kernel.of("pool", source=Format.of(step.source))
    window = {"kernel": step.kernel, "stride": step.stride, "padding": step.padding}
    return _resampling(step, kernel, batch, {**window, "dilation": (1, 1)})


def _chain_bytes(view: View, words: int) -> int:
    return 2 * view.pixels * 4 * words


def continues_chain(last: MaxPool, step: MaxPool) -> bool:
    """Whether `step` repeats the pool `last` on its result, and writes right beside that."""
    return (
        step.source == last.target
        and step.target.buffer is last.target.buffer
        and step.target.channel_offset == last.target.channel_offset + last.target.channels
        and (step.kernel, step.padding) == (last.kernel, last.padding)
        and step.stride == last.stride == (1, 1)
        and last.source.shape == last.target.shape
        and step.source.dtype == UINT8
        and _chain_bytes(step.source, 1) <= _CHAIN_SHARED_BYTES
    )


def pool_chain(steps: Sequence[MaxPool], batch: int, gpu: Gpu) -> Launch:
    first, source = steps[0], steps[0].source
    # Whole units move best, but single words make four times the blocks.
    fills_gpu = batch * source.channels // UNIT_BYTES >= gpu.multiprocessors
    words = 4 if fills_gpu and _chain_bytes(source, 4) <= _CHAIN_SHARED_BYTES else 1
    rows, columns = first.kernel
    kernel = Kernel.of(
        "pool_chain", 512, words=words, pools=len(steps), kernel_y=rows, kernel_x=columns
    )
    fields = {"source": source, "target": first.target, "padding": first.padding}
    return Launch(
        " > ".join(step.name for step in steps),
        kernel,
        (source.channels // (4 * words), 1, batch),
        {**fields, **extent(source, batch)},
        reads=(source,),
        writes=tuple(step.target for step in steps),
        shared_bytes=_chain_bytes(source, words),
    )


def decode(step: Decode, batch: int, *, selects: bool = False) -> Launch:
    """With `selects`, the caller adds the field `selection`, which takes the port's place."""
    kernel = Kernel.of(
        "decode", 128, bins=step.bins, selects=selects, selection_header=SELECTION_HEADER_BYTES
    )
    fields = {
        **extent(step.boxes, batch),
        "source": step.boxes,
        "extra": step.scores,
        "port": step.port,
        "channels": step.classes,
        "scale": step.stride,
        "first_anchor": step.first_anchor,
        "anchors": step.port.shape[1],
    }
    return _spread(step, kernel, fields, 4)


def emit(step: Emit, batch: int) -> Launch:
    fields = {
        **extent(step.source, batch),
        "source": step.source,
        "port": step.port,
        "table": step.channels.astype("int32"),
        "channels": len(step.channels),
        "scale": step.scale,
        "zero_point": step.zero_point,
    }
    kernel = Kernel.of("emit", source=Format.of(step.source))
    return _spread(step, kernel, fields, len(step.channels))
