"""The launches of a convolution: fused into one, or as im2col, GEMM and epilogue."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from cugemm.kernels.cuda import epilogue, packing, sum_launches
from cugemm.kernels.cuda.gpu import Engine
from cugemm.kernels.cuda.launch import Fields, Launch, depth_bytes, extent, pad_word, spread
from cugemm.kernels.cuda.parameters import divisor
from cugemm.kernels.cuda.source import Format, Kernel
from cugemm.kernels.cuda.tiles import UNIT_BYTES, Layout, Shape
from cugemm.plan import FLOAT32, UINT8, UINT16, Activation, Buffer, Conv, Upsample, View, divide_up


def _is_thin(step: Conv) -> bool:
    """Four floats fill a unit, so only bytes need the first layer's own gathering."""
    return depth_bytes(step.source) < UNIT_BYTES


def _thin_constants(step: Conv) -> dict[str, int]:
    taps, spacing = (step.kernel[1], step.dilation[1]) if _is_thin(step) else (0, 0)
    return {"thin_taps": taps, "thin_spacing": spacing}


def is_plain_gemm(step: Conv) -> bool:
    return step.is_pointwise and not _is_thin(step)


def _tap_units(step: Conv) -> int:
    pixels = step.kernel[1] if _is_thin(step) else 1
    return divide_up(pixels * depth_bytes(step.source), UNIT_BYTES)


def _window_fields(step: Conv, gemm: Conv, batch: int) -> Fields:
    return {
        **extent(step.target, batch),
        "source": step.source,
        "source_size": gemm.source.shape[:2],
        "kernel": gemm.kernel,
        "stride": gemm.stride,
        "dilation": gemm.dilation,
        "padding": gemm.padding,
        "pad_word": pad_word(step.source, step.pad_value),
        "depth_bytes": _tap_units(gemm) * UNIT_BYTES,
    }


def _kernel(layout: Layout, generated: str, **of_steps: int) -> Kernel:
    shape, tile, block = layout.shape, layout.tile, layout.tile.block
    types = "f32" if shape.engine == Engine.FMA else "u8s8"
    return Kernel.of(
        "conv",
        layout.threads,
        min_blocks=layout.min_blocks,
        name=f"conv_{types}_{block.pixels}x{block.channels}_{shape.engine.name.lower()}",
        generated=generated,
        engine=shape.engine,
        source=Format.FLOATS if shape.engine == Engine.FMA else Format.BYTES,
        source_halves=layout.halves,
        flat=shape.is_flat,
        tile_rows=layout.rows,
        tile_columns=tile.columns,
        tile_channels=block.channels,
        warps_m=block.warps_m,
        warps_n=block.warps_n,
        planes=tile.planes,
        buffers=tile.buffers,
        shares_rows=layout.shares_rows,
        walks_taps=tile.walks_taps,
        one_slice=layout.slices == 1,
        window_rows=layout.window[0],
        window_columns=layout.window[1],
        stride_y=layout.stride[0],
        stride_x=layout.stride[1],
        dilation_y=layout.dilation[0],
        dilation_x=layout.dilation[1],
        patch_rows=layout.patch_rows,
        patch_columns=layout.patch_columns,
        row_pitch=layout.row_pitch,
        phase_pitch=layout.phase_pitch,
        plane_pitch=layout.plane_pitch,
        handover_pitch=layout.handover_pitch,
        next_channels=layout.next_channels,
        **{"async": layout.is_async},
        **of_steps,
    )


@dataclass(frozen=True, eq=False)
class FusedConv:
    """A convolution, with the neighbouring steps that share its launch."""

    step: Conv
    upsample: Upsample | None = None  # makes some of the source's channels on the way in
    following: Conv | None = None  # a 1x1 convolution of the whole target
    keeps_target: bool = True  # false if `following` is its only reader
    writes_sums: bool = False  # int32, with no epilogue

    @property
    def name(self) -> str:
        steps = (self.upsample, self.step, self.following)
        return " > ".join(step.name for step in steps if step)

    @cached_property
    def gemm(self) -> Conv:
        return packing.on_bytes(self.step)

    def _upsampled_bytes(self) -> tuple[int, int]:
        if self.upsample is None:
            return (0, 0)
        source, part = self.step.source, self.upsample.target
        start = (part.channel_offset - source.channel_offset) * source.dtype.itemsize
        return (start, depth_bytes(part))

    def shape(self, engine: Engine, batch: int) -> Shape:
        step, (start, length) = self.gemm, self._upsampled_bytes()
        return Shape(
            engine=engine if step.source.dtype == UINT8 else Engine.FMA,
            batch=batch,
            size=step.target.shape[:2],
            channels=step.target.channels,
            depth_units=_tap_units(step),
            taps=(step.kernel[0], 1 if _is_thin(step) else step.kernel[1]),
            stride=step.stride,
            dilation=step.dilation,
            is_flat=is_plain_gemm(step) and self.upsample is None,
            is_thin=_is_thin(step),
            is_wide=self.step.source.dtype == UINT16,
            keeps_order=step.source.dtype == FLOAT32 and engine != Engine.FMA,
            upsampled_units=(start // UNIT_BYTES, length // UNIT_BYTES),
            next_channels=self.following.target.channels if self.following else 0,
        )

    def launch(self, layout: Layout) -> Launch:
        step, gemm, following = self.step, self.gemm, self.following
        columns = gemm.target.channels // step.target.channels
        rules = epilogue.rule(
            step, columns=columns, target=Format.SUMS if self.writes_sums else None
        )
        rules += epilogue.rule(following or step, "NextRule")
        tables = [packing.epilogue_table(gemm.epilogue, layout.tile.block.channels)]
        takes_eight = columns == 2 or step.target.dtype != FLOAT32
        weights = packing.weights(packing.tap_rows(gemm), layout, takes_eight)
        fields = {
            **_window_fields(step, gemm, layout.shape.batch),
            **epilogue.fields(step.epilogue),
            **epilogue.fields(gemm.epilogue),
            "channels": gemm.target.channels,
            "slices": layout.slices,
            "tiles_across": divisor(divide_up(step.target.width, layout.tile.columns)),
            "weights": weights,
        }
        if layout.shape.is_flat:
            fields["size"] = fields["source_size"] = (1, fields["pixels"])
        reads, writes = list(step.reads), list[View]()
        if self.keeps_target:
            fields["target"] = step.target
            writes.append(step.target)
        if self.upsample:
            fields["extra"] = self.upsample.source
            fields["extra_start"], fields["extra_bytes"] = self._upsampled_bytes()
            reads.append(self.upsample.source)
        next_fields = {}
        if following:
            target = following.target
            tables.append(packing.epilogue_table(following.epilogue, layout.next_channels))
            tables.append(packing.next_weights(following, layout, target.dtype != FLOAT32))
            next_fields = {"target": target, "size": fields["size"], "channels": target.channels}
            next_fields |= epilogue.fields(following.epilogue)
            writes.append(target)
        fields["table"] = np.concatenate([table.ravel().view(np.uint8) for table in tables])

        upsample_y, upsample_x = self.upsample.factor if self.upsample else (1, 1)
        kernel = _kernel(
            layout,
            rules,
            **_thin_constants(gemm),
            upsamples=self.upsample is not None,
            upsample_y=upsample_y,
            upsample_x=upsample_x,
        )
        return Launch(
            self.name,
            kernel,
            layout.grid,
            fields,
            tuple(reads),
            tuple(writes),
            next_fields,
            layout.shared_bytes,
            macs=step.macs + (following.macs if following else 0),
            layout=layout,
        )


def explicit_gemm(step: Conv) -> FusedConv:
    """The sums of a layer on integers as a plain product, from a matrix that `im2col` writes."""
    step = packing.on_bytes(step)
    rows = packing.tap_rows(step).view(np.int8).reshape(step.target.channels, 1, 1, -1)
    size = step.target.shape[:2]
    gemm = replace(
        step,
        source=Buffer(*size, rows.shape[3]).view(),
        target=Buffer(*size, step.target.channels, FLOAT32).view(),
        weights=rows,
        stride=(1, 1),
        padding=(0, 0),
        epilogue=replace(step.epilogue, activation=Activation.NONE, residual=None, slope=None),
    )
    return FusedConv(gemm, writes_sums=True)


def three_launches(step: Conv, product: FusedConv, layout: Layout) -> list[Launch]:
    matrix, sums, batch = product.step.source, product.step.target, layout.shape.batch
    gemm = packing.on_bytes(step)
    kernel = Kernel.of("im2col", 256, name="im2col", generated="", **_thin_constants(gemm))
    fields = {**_window_fields(step, gemm, batch), "target": matrix}
    im2col = spread(step, kernel, fields, matrix.channels // UNIT_BYTES)
    return [
        replace(im2col, reads=(step.source,), writes=(matrix,), macs=0, part="im2col"),
        replace(product.launch(layout), part="GEMM", macs=step.macs),
        replace(sum_launches.finish_sums(step, gemm, sums, batch), macs=0, part="epilogue"),
    ]
