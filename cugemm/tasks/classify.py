"""From a classifier's output to its best classes."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from PIL import Image

from cugemm.errors import InputError
from cugemm.graph.model import Model
from cugemm.graph.task import gives_probabilities
from cugemm.tasks.pictures import PictureSource, load_picture
from cugemm.tasks.saving import Drawable

DEFAULT_TOP = 5


class Guess(NamedTuple):
    class_id: int
    name: str
    score: float


@dataclass(frozen=True, eq=False, repr=False)
class Classification(Drawable):
    """The best classes of a picture or window, best first. Iterating gives one `Guess` each."""

    class_ids: np.ndarray  # int64 [count]
    scores: np.ndarray  # float32 [count]
    names: list[str]  # of those classes
    probabilities: np.ndarray  # float32 [classes], by class id
    width: int | None  # None for a sensor window, like the two below
    height: int | None
    source: PictureSource | None  # what `draw` draws on; an array is not copied

    @property
    def class_id(self) -> int:
        return int(self.class_ids[0])

    @property
    def name(self) -> str:
        return self.names[0]

    @property
    def score(self) -> float:
        return float(self.scores[0])

    @property
    def top(self) -> list[Guess]:
        return list(self)

    def __len__(self) -> int:
        return len(self.scores)

    def __iter__(self) -> Iterator[Guess]:
        return map(Guess, self.class_ids.tolist(), self.names, self.scores.tolist())

    def __repr__(self) -> str:
        return f"<Classification: {[f'{each.name} {each.score:.2f}' for each in self]}>"

    def draw(self) -> Image.Image:
        """A new picture with the best classes written in its corner."""
        from cugemm.tasks.drawing import draw_guesses

        if self.source is None:
            raise InputError("A sensor window has no picture to draw on. Use its names and scores.")
        image = Image.fromarray(load_picture(self.source))
        draw_guesses(image, list(self)[:DEFAULT_TOP])
        return image

    def _repr_jpeg_(self) -> bytes | None:
        return None if self.source is None else super()._repr_jpeg_()


def softmax(logits: np.ndarray) -> np.ndarray:
    """float32 probabilities along the last axis; float64 inside, where CPUs' exps differ less."""
    powers = np.exp((logits - logits.max(axis=-1, keepdims=True)).astype(np.float64))
    return (powers / powers.sum(axis=-1, keepdims=True)).astype(np.float32)


class ClassFinder(NamedTuple):
    class_names: tuple[str, ...]
    takes_probabilities: bool  # else logits
    limit: int

    @classmethod
    def of(cls, model: Model, limit: int | None = None) -> "ClassFinder":
        return cls(model.names, gives_probabilities(model), limit or DEFAULT_TOP)

    def find(
        self,
        output: np.ndarray,
        size: tuple[int, ...] | None = None,
        source: PictureSource | None = None,
    ) -> Classification:
        """`output` is one sample's, and `size` the picture's (height, width)."""
        return self.find_each(np.reshape(output, (1, -1)), [size], [source])[0]

    def find_each(
        self,
        outputs: np.ndarray,
        sizes: Sequence[tuple[int, ...] | None] = (),
        sources: Sequence[PictureSource | None] = (),
    ) -> list[Classification]:
        """Likewise for a batch. Sensor windows have no sizes and no sources."""
        values = np.array(outputs, np.float32).reshape(len(outputs), -1)
        probabilities = values if self.takes_probabilities else softmax(values)
        # By the output itself, since probabilities can round to the same number.
        class_ids = (-values).argsort(kind="stable")[:, : self.limit].copy()
        scores = probabilities[np.arange(len(values))[:, None], class_ids]
        names = [[self.class_names[at] for at in row] for row in class_ids.tolist()]
        results = []
        for at, own_names in enumerate(names):
            height, width = (sizes and sizes[at]) or (None, None)
            found = (class_ids[at], scores[at], own_names, probabilities[at])
            results.append(Classification(*found, width, height, sources[at] if sources else None))
        return results
