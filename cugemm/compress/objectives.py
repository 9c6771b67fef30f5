"""What a run minimizes, and how it is judged on the held-out part."""

import hashlib
import math
from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from cugemm.compress.detection_losses import prediction
from cugemm.compress.feed import Batch, Feed
from cugemm.compress.heads import class_scores
from cugemm.compress.module import GraphModule, relative_steps
from cugemm.compress.settings import DEFAULT_ALPHA, DEFAULT_TEMPERATURE, Score
from cugemm.compress.teaching import Teacher, Tensors, class_logits, heads_match
from cugemm.errors import InputError
from cugemm.graph.model import Model
from cugemm.tasks.evaluation import DetectorScores, Scores, score_outputs
from cugemm.tasks.samples import evenly_spread

_RATE_FOR_TRAINED_WEIGHTS = 2e-4
_RATE_FOR_RANDOM_WEIGHTS = 2e-3


def headline(scores: Scores, loss: float = 0.0) -> Score:
    """The one figure that checkpoints are chosen by."""
    if isinstance(scores, DetectorScores):
        # mAP@0.5 is what most users read, and the stricter mean steadies it on few pictures.
        both = (scores.overall.ap50 or 0.0, scores.overall.ap or 0.0)
        return Score("mean of both mAPs", sum(both) / 2, loss)
    return Score(scores.metric, scores.main, loss)


class Objective(nn.Module):
    """The task's loss if the data has labels, plus `alpha` times the mismatch with a teacher."""

    def __init__(
        self,
        module: GraphModule,
        feed: Feed,
        teacher: Model | None = None,
        alpha: float = DEFAULT_ALPHA,
        temperature: float = DEFAULT_TEMPERATURE,
    ) -> None:
        super().__init__()
        self.module, self.feed, self.alpha = module.to(feed.device), feed, alpha
        model, data = module.model, feed.data
        count = max(8, min(256, 2**22 // data.stored[0].size))
        typical = feed.plain(data.training[evenly_spread(len(data.training), count)]).inputs
        self.usual_rate = _RATE_FOR_RANDOM_WEIGHTS
        if not module.is_restarted:
            self.usual_rate = _RATE_FOR_TRAINED_WEIGHTS
            module.steady(typical)
        self.wanted = [class_scores(model)[0]] if model.task in ("classify", "series") else []
        self.scores: Scores | None = None  # in full, from the last `score`
        self.teacher = None
        if teacher:
            if not (0 < alpha < math.inf and 0 < temperature < math.inf):
                raise InputError("`alpha` and `temperature` must be finite numbers above 0.")
            self.teacher = Teacher(teacher, module, typical, temperature)
            self.wanted += self.teacher.wanted
        if not data.labelled and not (teacher and heads_match(model, teacher)):
            raise InputError(
                "The teacher has another kind of head, so only its features can be matched. "
                "Give data with labels too."
                if teacher
                else "The data has no labels. Give labelled data, or distil from a teacher."
            )

    def identity(self) -> bytes:
        digest = hashlib.sha256(
            repr(self.teacher and (self.alpha, self.teacher.temperature)).encode()
        )
        for values in self.module.parameters():
            digest.update(values.numpy(force=True).tobytes())
        for layer in self.teacher.model.network.layers if self.teacher else ():
            digest.update(np.asarray(getattr(layer, "bias", None), np.float32).tobytes())
        return digest.digest()

    def step_sizes(self) -> dict[str, Tensor | float]:
        sizes = {f"module.{name}": size for name, size in self.module.step_sizes().items()}
        for index, adapter in enumerate(self.teacher.adapters if self.teacher else ()):
            sizes[f"teacher.adapters.{index}.weights"] = relative_steps(
                adapter.get_parameter("weights")
            )
        return sizes

    def _task_loss(self, found: Tensors, targets: Tensor) -> Tensor:
        model = self.module.model
        if model.head:
            return prediction(model.head, found).loss(targets)
        return functional.cross_entropy(class_logits(model, found), targets)

    def forward(self, batch: Batch) -> Tensor:
        # Cached casts would outlive a captured step.
        with torch.autocast(
            self.feed.device.type, torch.bfloat16, bool(self.feed.half), cache_enabled=False
        ):
            found = self.module(batch.inputs, self.wanted)
            taught = self.teacher.answer(batch.inputs) if self.teacher else {}
        losses = [self._task_loss(found, batch.targets)] if self.feed.data.labelled else []
        if self.teacher:
            losses.append(self.alpha * self.teacher.output_mismatch(found, taught))
            losses.append(self.alpha * self.teacher.feature_mismatch(found, taught))
        return torch.stack(losses).sum()

    @torch.no_grad()
    def score(self) -> Score:
        """The task's metric, or with no labels, how close the outputs are to the teacher's."""
        data, model, losses = self.feed.data, self.module.model, []

        def outputs() -> Iterator[list[np.ndarray]]:
            for batch in self.feed.held_out():
                found = self.module(batch.inputs, self.wanted)
                losses.append(float(self._task_loss(found, batch.targets)) * len(batch.inputs))
                head, first = model.head, model.network.results[0]
                output = prediction(head, found).decoded() if head else found[first]
                yield from ([each] for each in output.nan_to_num(0, 0, 0).numpy(force=True))

        if data.labelled:
            self.scores = score_outputs(model, data.labelled, outputs(), data.held_out.tolist())
            return headline(self.scores, sum(losses) / len(data.held_out))
        assert self.teacher
        for batch in self.feed.held_out():
            found = self.module(batch.inputs, self.wanted)
            mismatch = self.teacher.output_mismatch(found, self.teacher.answer(batch.inputs))
            losses.append(float(mismatch) * len(batch.inputs))
        loss = sum(losses) / len(data.held_out)
        return Score("closeness to the teacher", float(np.exp(-max(loss, 0))), loss)
