"""The kinds of step, and the plan that orders them."""

from dataclasses import dataclass

import numpy as np

from cugemm.plan.memory import Port, View
from cugemm.plan.moves import Lookup, MaxPool, MoveChannels, MovePixels, Upsample
from cugemm.plan.ports import Decode, DecodeAnchors, Emit, Ingest
from cugemm.plan.sums import AveragePool, Conv, Depthwise, Multiply, Rescale, Resize
from cugemm.plan.tensors import Elementwise, MatMul, Reduce, Softmax

EpilogueStep = Conv | Depthwise | AveragePool | Rescale | Multiply | Resize
MoveStep = MaxPool | Upsample | MovePixels | MoveChannels | Lookup
BufferStep = Ingest | EpilogueStep | MoveStep
PortStep = Decode | DecodeAnchors | Emit
TensorStep = Elementwise | Reduce | Softmax | MatMul
Step = BufferStep | PortStep | TensorStep


def writes(step: Step) -> tuple[View, ...]:
    """A tensor step counts as writing, and reading, whole buffers."""
    if isinstance(step, TensorStep):
        return step.result.views
    return (step.target,) if isinstance(step, BufferStep) else ()


def ports_of(step: Step) -> tuple[Port, ...]:
    """The inputs that a step reads, and the output that it writes."""
    if isinstance(step, Elementwise):
        memories = (each.memory for each in (*step.operands, step.result))
        return tuple(memory for memory in memories if isinstance(memory, Port))
    return (step.port,) if isinstance(step, Ingest | PortStep) else ()


def macs(step: Step) -> int:
    """Multiply-adds per sample."""
    return step.macs if isinstance(step, Conv | Depthwise | MatMul) else 0


@dataclass(frozen=True, eq=False)
class Traced:
    """Where to find one of the ONNX file's tensors, for dumps and comparisons."""

    name: str
    view: View
    channels: np.ndarray  # of the view, without the filler


@dataclass(frozen=True, eq=False)
class Plan:
    """Steps in an order in which they can run."""

    inputs: tuple[Port, ...]
    outputs: tuple[Port, ...]
    steps: tuple[Step, ...]
    layers: tuple[Traced, ...] = ()

    @property
    def picture_ingest(self) -> Ingest | None:
        """The step that a picture's bytes can replace: the one reader of the one RGB input."""
        readers = [step for step in self.steps if set(ports_of(step)) & set(self.inputs)]
        match readers:
            case [Ingest(channels=3) as ingest] if len(self.inputs) == 1:
                return ingest
        return None

    @property
    def is_detector(self) -> bool:
        """Whether a picture leads to one output, all decoded by steps of one kind."""
        ends = {type(step) for step in self.steps if set(ports_of(step)) & set(self.outputs)}
        decoded = len(self.outputs) == 1 and ends in ({Decode}, {DecodeAnchors})
        return decoded and self.picture_ingest is not None
