"""Distillation: how far a student's answers and features are from its teacher's."""

from collections.abc import Mapping

import torch
from torch import Tensor, nn
from torch.nn import functional

from cugemm.compress.detection_losses import prediction
from cugemm.compress.heads import class_scores, neck_features
from cugemm.compress.module import GraphModule, check_trainable
from cugemm.errors import InputError, ModelError
from cugemm.graph.layers import AnchorHead, Head
from cugemm.graph.model import Model
from cugemm.graph.task import picture_layout

Tensors = Mapping[str, Tensor]

_FEATURE_WEIGHT = 4.0
_RIDGE = 1e-3


def class_logits(model: Model, tensors: Tensors) -> Tensor:
    name, are_probabilities = class_scores(model)
    values = tensors[name].flatten(1).float()
    return values.clamp(min=1e-12).log() if are_probabilities else values


def _zero_like(tensors: Tensors) -> Tensor:
    """A loss of zero on their device."""
    return next(iter(tensors.values())).new_zeros((), dtype=torch.float32)


def _relative_error(found: Tensor, wanted: Tensor) -> Tensor:
    found, wanted = found.flatten().float(), wanted.flatten().float()
    spread = wanted.var(correction=0) + 1e-4 * wanted.square().mean() + 1e-8
    return functional.mse_loss(found, wanted) / spread


def _cell_layout(head: Head | AnchorHead | None) -> object:
    if isinstance(head, AnchorHead):
        return [(level.stride, len(level.anchors)) for level in head.levels]
    return head and (head.bins, [level.stride for level in head.levels])


def heads_match(student: Model, teacher: Model) -> bool:
    """Whether the two answer for the same cells, so that their outputs can be compared."""
    return _cell_layout(student.head) == _cell_layout(teacher.head)


def fitted_teacher(student: Model, teacher: Model) -> Model:
    """The teacher at the size that it will be run at, if it can teach this student."""
    try:
        check_trainable(teacher)
    except ModelError as error:
        raise ModelError(f"The teacher: {error}") from None
    if student.task != teacher.task:
        raise InputError(
            f"The student's task is {student.task} and the teacher's {teacher.task}. "
            "Give a teacher of the same kind."
        )
    names = [[name.casefold() for name in model.names] for model in (student, teacher)]
    are_named = student.has_names and teacher.has_names
    if len(names[0]) != len(names[1]) or (are_named and names[0] != names[1]):
        raise InputError(
            f"The student's {len(names[0])} classes are not the teacher's {len(names[1])}. "
            "Give a teacher with the same classes, in the same order."
        )
    ours, theirs = student.inputs[0].shape, teacher.inputs[0].shape
    layouts = [picture_layout(model.inputs) for model in (student, teacher)]
    if layouts[0] and layouts[1] and layouts[0].channels == layouts[1].channels:
        if student.task != "classify":
            teacher = teacher.at([port.shape for port in teacher.inputs_at(layouts[0].size)])
    elif ours != theirs:
        raise InputError(
            f"The student takes {list(ours)} and the teacher {list(theirs)}. "
            "Give a teacher with the same input."
        )
    if not student.has_classes and [x.shape for x in student.outputs] != [
        x.shape for x in teacher.outputs
    ]:
        raise InputError("The student's outputs have other shapes than the teacher's. Match them.")
    return teacher


class _Adapter(nn.Module):
    """Carries the student's channels over to the teacher's, starting from the best linear map."""

    spread: Tensor

    def __init__(self, ours: Tensor, theirs: Tensor) -> None:
        super().__init__()
        x, y = (each.movedim(1, -1).flatten(0, 2).cpu().double() for each in (ours, theirs))
        variance = y.var(dim=0, correction=0)
        spread = (variance + 0.1 * variance.mean() + 1e-12).sqrt()
        x = functional.pad(x, (0, 1), value=1)
        products = x.T @ x
        products += _RIDGE * products.diagonal().mean() * torch.eye(len(products))
        solution = torch.linalg.solve(products, x.T @ (y / spread)).float()
        self.weights = nn.Parameter(solution[:-1].T[..., None, None].contiguous())
        self.bias = nn.Parameter(solution[-1].clone())
        self.register_buffer("spread", spread.float()[:, None, None])

    def forward(self, ours: Tensor, theirs: Tensor) -> Tensor:
        carried = functional.conv2d(ours.float(), self.weights, self.bias)
        return functional.mse_loss(carried, theirs.float() / self.spread)


class Teacher(nn.Module):
    def __init__(
        self, model: Model, student: GraphModule, inputs: Tensor, temperature: float
    ) -> None:
        """`inputs` is a batch for the student, which must be on its device."""
        super().__init__()
        self.student, self.temperature = student.model, temperature
        self.model = fitted_teacher(student.model, model)
        # Not a submodule, so that no optimizer, average or checkpoint holds its weights.
        self._run = GraphModule(self.model).requires_grad_(False).eval().to(inputs.device).forward
        self._scaling = [self._statistics(each, inputs) for each in (self.student, self.model)]
        ours, theirs = (neck_features(each) for each in (self.student, self.model))
        self.pairs = [(name, theirs[stride]) for stride, name in ours.items() if stride in theirs]
        self.wanted = [name for name, _ in self.pairs]
        self._taught = [name for _, name in self.pairs]
        if self.model.task in ("classify", "series"):
            self._taught.append(class_scores(self.model)[0])
        with torch.no_grad():
            found, taught = student.eval()(inputs, self.wanted), self.answer(inputs)
        self.adapters = nn.ModuleList(_Adapter(found[a], taught[b]) for a, b in self.pairs)

    @staticmethod
    def _statistics(model: Model, like: Tensor) -> Tensor:
        """The mean and deviation, shaped for a batch with a picture's channels first."""
        how, shape = model.metadata.preprocessing, model.inputs[0].shape
        if how is None or len(how.mean) == 1:
            return like.new_tensor([how.mean[0], how.std[0]] if how else [0.0, 1.0])
        after = 2 if picture_layout(model.inputs) else len(shape) - 1 - shape.index(len(how.mean))
        return like.new_tensor([how.mean, how.std]).view(2, -1, *[1] * after)

    def _converted(self, x: Tensor) -> Tensor:
        """The student's input as the teacher's."""
        ours, theirs = (each.metadata.preprocessing for each in (self.student, self.model))
        if ours == theirs and self.student.inputs[0].shape == self.model.inputs[0].shape:
            return x
        source, target = (picture_layout(each.inputs) for each in (self.student, self.model))
        x = x.movedim(-1, 1) if source and source.channels_last else x
        x = x * self._scaling[0][1] + self._scaling[0][0]
        if ours and theirs and ours.channels != theirs.channels:
            x = x.flip(1)
        if source and target and source.size != target.size:
            x = functional.interpolate(x, target.size, mode="bilinear", antialias=True)
        x = (x - self._scaling[1][0]) / self._scaling[1][1]
        return x.movedim(1, -1) if target and target.channels_last else x

    @torch.no_grad()
    def answer(self, inputs: Tensor) -> Tensors:
        return self._run(self._converted(inputs), self._taught)

    def output_mismatch(self, found: Tensors, taught: Tensors) -> Tensor:
        """Zero for detectors whose cells cannot be compared."""
        ours, theirs = self.student, self.model
        if ours.head and theirs.head:
            if not heads_match(ours, theirs):
                return _zero_like(found)
            answers = prediction(ours.head, found), prediction(theirs.head, taught)
            return answers[0].mismatch(answers[1])  # type: ignore[arg-type]
        if not theirs.has_classes:
            pairs = zip(ours.network.results, theirs.network.results, strict=True)
            return torch.stack([_relative_error(found[a], taught[b]) for a, b in pairs]).sum()
        soft, wanted = (
            (class_logits(model, tensors) / self.temperature).log_softmax(dim=1)
            for model, tensors in ((ours, found), (theirs, taught))
        )
        divergence = functional.kl_div(soft, wanted, reduction="batchmean", log_target=True)
        return self.temperature**2 * divergence

    def feature_mismatch(self, found: Tensors, taught: Tensors) -> Tensor:
        pairs = zip(self.adapters, self.pairs, strict=True)
        errors = [adapter(found[ours], taught[theirs]) for adapter, (ours, theirs) in pairs]
        return _FEATURE_WEIGHT * sum(errors, _zero_like(found)) / max(1, len(errors))
