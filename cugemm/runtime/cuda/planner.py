"""From a plan's steps to launches: which steps share one, and on which tile."""

from collections.abc import Container, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

from cugemm import plan as steps
from cugemm.kernels.cuda import choice, map_launches, port_launches, sum_launches, tensor_launches
from cugemm.kernels.cuda.conv_launches import (
    FusedConv,
    explicit_gemm,
    is_plain_gemm,
    three_launches,
)
from cugemm.kernels.cuda.gpu import Engine, Gpu
from cugemm.kernels.cuda.launch import Launch
from cugemm.kernels.cuda.squeeze_excite import SqueezeExcite
from cugemm.kernels.cuda.tiles import Layout, Shape
from cugemm.plan import FLOAT32, UINT8, AveragePool, Conv, MaxPool, Plan, Step, Upsample, View

# The cost model is rough, and a launch saved is certain. So a near tie goes to one launch.
_FUSING_MARGIN = 1.15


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
        taken = {step for gate in self._gates(plan) for step in gate.steps}
        layers = [step for step in plan.steps if isinstance(step, Conv) and step not in taken]
        if not self.fuses:
            return {
                step: FusedConv(step) if step.source.dtype == FLOAT32 else explicit_gemm(step)
                for step in layers
            }
        fused = {step: FusedConv(step) for step in layers}
        for upsample in plan.steps:
            if isinstance(upsample, Upsample) and (conv := _absorber(plan, upsample, fused)):
                fused[conv] = FusedConv(conv, upsample)
        for step in layers:
            if step not in fused or (step.source.dtype, step.target.dtype) != (UINT8, UINT8):
                continue
            readers = _readers(plan, step.target)
            for reader in readers:
                if not (isinstance(reader, Conv) and reader.reads == (step.target,)):
                    continue
                both = replace(fused[step], following=reader, keeps_target=len(readers) > 1)
                if is_plain_gemm(reader) and self._pays(both, (fused[step], fused[reader]), batch):
                    fused[step] = both
                    del fused[reader]
                    break
        return fused

    def _pays(self, both: FusedConv, apart: Sequence[FusedConv], batch: int) -> bool:
        def cost(conv: FusedConv) -> float:
            layout = choice.choose(conv.shape(self.engine, batch), self.gpu)
            return choice.cost(layout, self.gpu) if layout else float("inf")

        return cost(both) < _FUSING_MARGIN * sum(map(cost, apart))

    def _gates(self, plan: Plan) -> list[SqueezeExcite]:
        """The squeeze-excite blocks that are one launch each."""
        gates = []
        for pool in plan.steps:
            if not (self.fuses and isinstance(pool, AveragePool)):
                continue
            chain: list[Step] = [pool]
            while len(chain) < 4 and (reader := _only_reader(plan, chain[-1])):
                chain.append(reader)
            match chain:
                case [_, Conv() as squeeze, Conv() as excite, steps.Multiply() as product]:
                    gate = SqueezeExcite(pool, squeeze, excite, product)
                    sources = (squeeze.source, excite.source, product.factor.source)
                    is_chain = sources == (pool.target, squeeze.target, excite.target)
                    if is_chain and gate.fits(self.gpu):
                        gates.append(gate)
        return gates

    def launches(
        self, plan: Plan, batch: int, *, keeps_layers: bool = False, tiles_of: int | None = None
    ) -> list[Launch]:
        """With `keeps_layers` the same kernels run, but every layer is also stored.

        Convolutions get the tiles of the batch size `tiles_of`, if that is given.
        """
        return list(self._launches(plan, batch, keeps_layers, tiles_of or batch))

    def _launches(
        self, plan: Plan, batch: int, keeps_layers: bool, tiles_of: int
    ) -> Iterator[Launch]:
        convolutions = self.convolutions(plan, tiles_of)
        folded = {conv.upsample for conv in convolutions.values() if not keeps_layers}
        gates = {step: gate for gate in self._gates(plan) for step in gate.steps}
        chains: dict[Step, list[MaxPool]] = {
            pool: chain for chain in _pool_chains(plan) for pool in chain
        }
        for step in plan.steps:
            if step in gates:
                if step is gates[step].product:
                    yield gates[step].launch(batch, self.gpu)
            elif isinstance(step, Conv):
                if conv := convolutions.get(step):
                    layout = self.layout(conv.shape(self.engine, tiles_of))
                    layout = Layout(conv.shape(self.engine, batch), layout.tile, self.gpu)
                    if conv.writes_sums:
                        yield from three_launches(step, conv, layout)
                    else:
                        keeps_target = conv.keeps_target or keeps_layers
                        yield replace(conv, keeps_target=keeps_target).launch(layout)
            elif step in chains:
                if step is chains[step][0]:
                    yield map_launches.pool_chain(chains[step], batch, self.gpu)
            elif step not in folded:
                yield self._own_launch(step, batch)

    def _own_launch(self, step: Step, batch: int) -> Launch:
        match step:
            case steps.Ingest():
                return port_launches.ingest(step, batch)
            case steps.Decode() | steps.DecodeAnchors():
                return port_launches.decode(step, batch)
            case steps.Emit():
                return port_launches.emit(step, batch)
            case steps.Depthwise():
                return sum_launches.depthwise(step, batch, self.gpu)
            case AveragePool():
                keeps_order = self.engine != Engine.FMA  # The float family promises no bytes.
                return sum_launches.average_pool(step, batch, self.gpu, keeps_order=keeps_order)
            case steps.Rescale() | steps.Multiply():
                return sum_launches.rescale(step, batch, self.gpu)
            case steps.Resize():
                return sum_launches.resize(step, batch)
            case MaxPool():
                return map_launches.max_pool(step, batch, self.gpu)
            case Upsample():
                return map_launches.upsample(step, batch)
            case steps.MovePixels():
                return map_launches.move_pixels(step, batch)
            case steps.MoveChannels():
                return map_launches.move_channels(step, batch)
            case steps.Lookup():
                return map_launches.lookup(step, batch)
            case steps.Elementwise():
                return tensor_launches.elementwise(step, batch)
            case steps.Reduce() | steps.Softmax():
                return tensor_launches.rows(step, batch)
            case steps.MatMul():
                return tensor_launches.matmul(step, batch, self.gpu)
        raise AssertionError(f"{step.name} has no launch of its own")


def _absorber(plan: Plan, upsample: Upsample, among: Container[Conv]) -> Conv | None:
    """The convolution that can upsample as it loads: the only reader, and of all the channels."""
    part = upsample.target
    match _readers(plan, part):
        case [Conv(source=whole) as only] if only in among and whole.buffer is part.buffer:
            start = part.channel_offset - whole.channel_offset
            return only if 0 <= start <= whole.channels - part.channels else None
    return None


def _only_reader(plan: Plan, step: Step) -> Step | None:
    """The one step that reads what `step` writes, if it reads exactly that view."""
    for view in steps.writes(step):
        match _readers(plan, view):
            case [reader] if view in reader.reads:
                return reader
    return None


def _pool_chains(plan: Plan) -> list[list[MaxPool]]:
    """Each run of two or more pools that one launch does."""
    chains: list[list[MaxPool]] = []
    for pool in (step for step in plan.steps if isinstance(step, MaxPool)):
        for chain in chains:
            if map_launches.continues_chain(chain[-1], pool):
                chain.append(pool)
                break
        else:
            chains.append([pool])
    return [chain for chain in chains if len(chain) > 1]
