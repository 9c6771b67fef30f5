"""From a plan's steps to launches: which steps share one, and on which tile."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

from cugemm.kernels.cuda import choice, map_launches
from cugemm.kernels.cuda.conv_launches import (
    FusedConv,
    explicit_gemm,
    is_pointwise,
    three_launches,
)
from cugemm.kernels.cuda.gpu import Engine, Gpu
from cugemm.kernels.cuda.launch import Launch
from cugemm.kernels.cuda.tiles import Layout, Shape
from cugemm.plan import (
    UINT8,
    Conv,
    Decode,
    Emit,
    Ingest,
    MaxPool,
    Plan,
    Rescale,
    Step,
    Upsample,
    View,
)

# The cost model is rough, and a launch saved is certain. So a near tie goes to one launch.
_FUSING_MARGIN = 1.15


def _contains(whole: View, part: View) -> bool:
    start = part.channel_offset - whole.channel_offset
    return whole.buffer is part.buffer and 0 <= start <= whole.channels - part.channels


def _readers(plan: Plan, view: View) -> list[Step]:
    """A step that reads the view twice is listed twice."""
    return [step for step in plan.steps for read in step.reads if read.overlaps(view)]


@dataclass(frozen=True)
class Planner:
    engine: Engine
    gpu: Gpu
    fuses: bool = True  # if not, each convolution is im2col, GEMM and epilogue
    winners: Mapping[str, str] = field(default_factory=dict)

    @staticmethod
    def for_kernel(name: str, gpu: Gpu) -> "Planner":
        mma = Engine.M16N8K32 if gpu.capability >= 80 else Engine.M8N8K16
        engine = {"cuda-int8-mma": mma, "cuda-fp32": Engine.FMA}.get(name, Engine.DP4A)
        return Planner(engine, gpu, fuses=name != "cuda-int8")

    def layout(self, shape: Shape) -> Layout:
        """The sweep's winner if there is one, and otherwise the cost model's choice."""
        if winner := self.winners.get(repr(shape)):
            for layout in choice.ranked(shape, self.gpu):
                if str(layout.tile) == winner:
                    return layout
        chosen = choice.choose(shape, self.gpu)
        assert chosen is not None
        return chosen

    def convolutions(self, plan: Plan, batch: int) -> dict[Conv, FusedConv]:
        """For each convolution that starts a launch, all that the launch does."""
        steps = [step for step in plan.steps if isinstance(step, Conv)]
        if not self.fuses:
            return {step: explicit_gemm(step) for step in steps}
        fused = {step: FusedConv(step) for step in steps}
        for upsample in plan.steps:
            if isinstance(upsample, Upsample):
                match _readers(plan, upsample.target):
                    case [Conv() as only] if _contains(only.source, upsample.target):
                        fused[only] = FusedConv(only, upsample)
        for step in steps:
            if step not in fused or step.target.dtype != UINT8:
                continue
            readers = _readers(plan, step.target)
            for reader in readers:
                if not (isinstance(reader, Conv) and reader.reads == (step.target,)):
                    continue
                both = replace(fused[step], following=reader, keeps_target=len(readers) > 1)
                if is_pointwise(reader) and self._pays(both, (fused[step], fused[reader]), batch):
                    fused[step] = both
                    del fused[reader]
                    break
        return fused

    def _pays(self, both: FusedConv, apart: Sequence[FusedConv], batch: int) -> bool:
        def cost(conv: FusedConv) -> float:
            layout = choice.choose(conv.shape(self.engine, batch), self.gpu)
            return choice.cost(layout, self.gpu) if layout else float("inf")

        return cost(both) < _FUSING_MARGIN * sum(map(cost, apart))

    def launches(self, plan: Plan, batch: int, *, keeps_layers: bool = False) -> list[Launch]:
        """With `keeps_layers` the same kernels run, but every layer is also stored."""
        return list(self._launches(plan, batch, keeps_layers))

    def _launches(self, plan: Plan, batch: int, keeps_layers: bool) -> Iterator[Launch]:
        convolutions = self.convolutions(plan, batch)
        folded = {conv.upsample for conv in convolutions.values() if not keeps_layers}
        chains = _pool_chains(plan)
        for step in plan.steps:
            match step:
                case Conv() if conv := convolutions.get(step):
                    layout = self.layout(conv.shape(self.engine, batch))
                    if not self.fuses:
                        yield from three_launches(step, conv, layout)
                    else:
                        keeps_target = conv.keeps_target or keeps_layers
                        yield replace(conv, keeps_target=keeps_target).launch(layout)
                case MaxPool() if chain := chains.get(step):
                    if len(chain) > 1:
                        yield map_launches.pool_chain(chain, batch, self.gpu)
                    else:
                        yield map_launches.max_pool(step, batch)
                case Upsample() if step not in folded:
                    yield map_launches.upsample(step, batch)
                case Ingest():
                    yield map_launches.ingest(step, batch)
                case Rescale():
                    yield map_launches.rescale(step, batch)
                case Decode():
                    yield map_launches.decode(step, batch)
                case Emit():
                    yield map_launches.emit(step, batch)


def _pool_chains(plan: Plan) -> dict[MaxPool, list[MaxPool]]:
    """Each run of pools that one launch does, under its first."""
    chains: dict[MaxPool, list[MaxPool]] = {}
    for step in plan.steps:
        if isinstance(step, MaxPool):
            fitting = (c for c in chains.values() if map_launches.continues_chain(c[-1], step))
            (next(fitting, None) or chains.setdefault(step, [])).append(step)
    return chains
