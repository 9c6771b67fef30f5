"""A loaded model, ready to run."""

import math
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from numbers import Integral, Real
from typing import Any, Self, overload

import numpy as np

from cugemm.errors import InputError
from cugemm.graph.model import Model, load_model
from cugemm.plan import FLOAT32
from cugemm.runtime.backends import Engine, is_cuda, open_engine
from cugemm.runtime.program import Detect, Profile, Program, keep_confident, picture_tensor
from cugemm.tasks.detect import DEFAULT_CONF, DEFAULT_IOU, BoxFinder, Detections
from cugemm.tasks.pictures import PictureSource, check_gpu_picture, is_on_gpu, load_picture

Inputs = Any
"""An array, or for several inputs a list in the file's order or a dict by name."""

# Enough pictures for a GPU to overlap copies with work, and few enough to keep memory flat.
_CHUNK_PICTURES = 16
_CHUNK_BYTES = 48 * 2**20
_REAL = (float, Real)  # The abstract class is slow to check, so it comes second.


def load(
    path: str | os.PathLike[str],
    kernel: str = "auto",
    threads: int | None = None,
    imgsz: int | tuple[int, int] | None = None,
) -> "Session":
    """Open a float or INT8 ONNX file.

    `kernel` is a `--kernel` name. `threads` defaults to every usable core. `imgsz`, a side or
    (height, width), is the size that `predict` fits pictures to; the default is the file's own.
    """
    return Session(load_model(path), kernel, threads, imgsz)


class Session:
    """A model on one kernel. Many threads may share it, and it can be pickled."""

    def __init__(
        self,
        model: Model,
        kernel: str = "auto",
        threads: int | None = None,
        imgsz: int | tuple[int, int] | None = None,
    ) -> None:
        if threads is not None and not _is_count(threads):
            raise InputError(f"threads must be 1 or more, or None for all cores, not {threads!r}.")
        self._arguments = (model, kernel, threads, imgsz)
        self._model = model
        self._shapes = tuple(port.shape for port in model.inputs_at(imgsz))
        _, height, width = self._shapes[0]
        self._picture_size = (height, width) if model.task == "detect" else None
        self._engine: Engine | None = open_engine(model, self._shapes, kernel, threads)
        self._kernel = self._engine.kernel

    @property
    def kernel(self) -> str:
        """The kernel in use: what `auto` or `cpu-int8` came to here."""
        return self._kernel

    @property
    def task(self) -> str:
        """`detect`, or `raw` for a model that only `run` serves."""
        return self._model.task

    @property
    def names(self) -> tuple[str, ...]:
        """Class names, by class id."""
        return self._model.names

    @property
    def inputs(self) -> dict[str, tuple[int, ...]]:
        """Each input's name and its shape without the batch axis."""
        names = (port.name for port in self._model.inputs)
        return dict(zip(names, self._shapes, strict=True))

    @property
    def output_names(self) -> tuple[str, ...]:
        return tuple(self._model.output_names)

    def picture_size(self) -> tuple[int, int]:
        """The (height, width) that pictures are fitted to; an error if the model takes none."""
        if self._picture_size is None:
            raise InputError(
                "This model is not a YOLOv8-style detector, so it takes tensors, not pictures. "
                "Use Session.run, or cugemm-run --input-bin."
            )
        return self._picture_size

    def run(self, inputs: Inputs) -> list[np.ndarray]:
        """The file's outputs for its own float input, at any batch and any size that it allows.

        Several inputs come as a list or a dict. CUDA kernels also take arrays on the GPU.
        """
        engine = self._engine
        # The usual call. Only a shape that passed the checks before has a program.
        if type(inputs) is np.ndarray and inputs.dtype is FLOAT32 and engine is not None:
            program = engine.programs.get((inputs.shape[1:],))
            if program is not None and inputs.size and inputs.flags.c_contiguous:
                return program.run((inputs,))
        engine = self._open_engine()
        program, tensors = self._prepare(engine, inputs)
        return program.run(tensors)

    @overload
    def predict(  # type: ignore[overload-overlap]  # Arrays and strings are iterable too.
        self, image: PictureSource, conf: float = ..., iou: float = ..., limit: int | None = ...
    ) -> Detections: ...

    @overload
    def predict(
        self,
        image: Iterable[PictureSource],
        conf: float = ...,
        iou: float = ...,
        limit: int | None = ...,
    ) -> list[Detections]: ...

    def predict(
        self,
        image: Any,
        conf: float = DEFAULT_CONF,
        iou: float = DEFAULT_IOU,
        limit: int | None = None,
    ) -> Detections | list[Detections]:
        """Find objects in a path, PIL image or uint8 RGB array, or in each of a list of them.

        Boxes score above `conf`. Of two in one class that overlap by more than `iou`, the better
        stays. `limit` keeps only that many of the best. CUDA kernels also take arrays on the GPU.
        """
        if not hasattr(image, "shape") and _is_collection(image):
            return list(self.predict_each(image, conf, iou, limit))
        finder = self._finder(conf, iou, limit)
        picture = self._picture(image)
        (anchors,) = self._detect([picture], conf)
        return finder.find(anchors, picture.shape[:2], picture)

    def predict_each(
        self,
        images: Iterable[PictureSource],
        conf: float = DEFAULT_CONF,
        iou: float = DEFAULT_IOU,
        limit: int | None = None,
        *,
        every_class: bool = False,
    ) -> Iterator[Detections]:
        """`predict` for any number of pictures in flat memory; it reads a few ahead.

        A result keeps a path in place of its pixels, and reads it again to draw. With
        `every_class`, a box is offered for each class above `conf`, as in published scores.
        """
        if not _is_collection(images):
            raise InputError("predict_each takes a list of pictures. Give a single one to predict.")
        finder = self._finder(conf, iou, limit, every_class)
        for sources, pictures in self._chunks(images):
            kept = self._detect(pictures, conf)
            for source, picture, anchors in zip(sources, pictures, kept, strict=True):
                yield finder.find(anchors, picture.shape[:2], source)

    def preprocess(self, image: PictureSource) -> np.ndarray:
        """The input [1, 3, height, width] that `predict` gives the network for this picture."""
        return picture_tensor(load_picture(image), self.picture_size(), self._model.pixel_values)

    def postprocess(
        self,
        outputs: Sequence[np.ndarray],
        image: PictureSource,
        conf: float = DEFAULT_CONF,
        iou: float = DEFAULT_IOU,
    ) -> Detections:
        """What `predict` finds, from the outputs of `run` on the picture's `preprocess` tensor."""
        finder = self._finder(conf, iou, None)
        shapes = [np.shape(output) for output in outputs]
        if [shape[:-1] for shape in shapes] != [(1, 4 + len(self.names))]:
            raise InputError(f"Give the list that run returns for one picture, not {shapes}.")
        picture = load_picture(image)
        return finder.find(keep_confident(outputs[0][0], conf), picture.shape[:2], picture)

    def trace(self, inputs: Inputs) -> dict[str, np.ndarray]:
        """Each layer's stored values [height, width, channels] for one sample, in order."""
        engine = self._open_engine()
        program, tensors = self._prepare(engine, inputs, one_sample=True)
        return program.trace(tensors)

    def profile(self, inputs: Inputs, repeats: int = 20) -> Profile:
        """Each layer's median time for one sample."""
        if not _is_count(repeats):
            raise InputError(f"repeats must be 1 or more, not {repeats!r}.")
        engine = self._open_engine()
        program, tensors = self._prepare(engine, inputs, one_sample=True)
        return program.profile(tensors, repeats)

    def close(self) -> None:
        """Release threads and memory, as soon as calls that are under way have finished."""
        self._engine = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __reduce__(self) -> tuple[type["Session"], tuple[Any, ...]]:
        # The model travels whole, and `auto` chooses again on the other side.
        return (Session, self._arguments)

    def __repr__(self) -> str:
        state = "" if self._engine else ", closed"
        return f"<Session: {self.task} on {self.kernel}, inputs {self.inputs}{state}>"

    def _open_engine(self) -> Engine:
        """Callers hold on to the result while they use its programs."""
        if (engine := self._engine) is None:
            raise InputError("This session is closed. Open another with cugemm.load.")
        return engine

    def _finder(
        self, conf: float, iou: float, limit: int | None, every_class: bool = False
    ) -> BoxFinder:
        check_thresholds(conf, iou)
        if limit is not None and not _is_count(limit):
            raise InputError(f"limit must be 1 or more, or None for every box, not {limit!r}.")
        return BoxFinder(self.names, self.picture_size(), conf, iou, limit, every_class)

    def _picture(self, image: PictureSource) -> Any:
        """uint8 [height, width, 3], left on the GPU if it is there."""
        if not is_on_gpu(image):
            return load_picture(image)
        self._check_runs_on_gpu("The picture")
        check_gpu_picture(image)
        return image

    def _chunks(
        self, images: Iterable[PictureSource]
    ) -> Iterator[tuple[list[PictureSource], list[Any]]]:
        sources: list[PictureSource] = []
        pictures: list[Any] = []
        may_be_refilled = not isinstance(images, Sequence)  # as a generator's frame may
        for image in images:
            picture = self._picture(image)
            if may_be_refilled and isinstance(image, np.ndarray):
                picture = picture.copy()
            pictures.append(picture)
            sources.append(image if isinstance(image, str | os.PathLike) else picture)
            size_bytes = sum(math.prod(each.shape) for each in pictures)
            is_full = len(pictures) == _CHUNK_PICTURES or size_bytes > _CHUNK_BYTES
            if is_full or (may_be_refilled and is_on_gpu(picture)):
                yield sources, pictures
                sources, pictures = [], []
        if pictures:
            yield sources, pictures

    def _check_runs_on_gpu(self, what: str) -> None:
        if not is_cuda(self.kernel):
            raise InputError(
                f"{what} is on the GPU, but this session runs {self.kernel}. "
                "Copy it to the host, or load the model with a CUDA kernel."
            )

    def _detect(self, pictures: Sequence[Any], conf: float) -> list[np.ndarray]:
        engine = self._open_engine()
        request = Detect(self.picture_size(), self._model.pixel_values, float(conf))
        return engine.program(self._shapes).detect(pictures, request)

    def _prepare(
        self, engine: Engine, inputs: Inputs, *, one_sample: bool = False
    ) -> tuple[Program, list[Any]]:
        expected = self.inputs
        if isinstance(inputs, Mapping):
            if set(inputs) != set(expected):
                raise InputError(f"The model's inputs are {list(expected)}, not {list(inputs)}.")
            inputs = [inputs[name] for name in expected]
        elif not isinstance(inputs, list | tuple):
            inputs = [inputs]
        if len(inputs) != len(expected):
            raise InputError(
                f"Got {len(inputs)} tensors for the inputs {list(expected)}. "
                "Give one for each input, with a batch stacked along its first axis."
            )
        tensors = [
            self._checked(tensor, name, shape)
            for tensor, (name, shape) in zip(inputs, expected.items(), strict=True)
        ]
        batches = {tensor.shape[0] for tensor in tensors}
        if len(batches) > 1:
            raise InputError(f"The inputs' batch sizes differ: {sorted(batches)}. Make them equal.")
        if one_sample and batches != {1}:
            raise InputError("Traces and profiles are of one sample. Give a batch of 1.")
        return engine.program(tuple(tuple(tensor.shape[1:]) for tensor in tensors)), tensors

    def _checked(self, tensor: Any, name: str, shape: tuple[int, ...]) -> Any:
        if is_on_gpu(tensor):
            self._check_runs_on_gpu(f"The input {name!r}")
        else:
            try:
                tensor = np.asarray(tensor)
            except (TypeError, ValueError, RuntimeError) as error:
                raise InputError(f"The input {name!r} is not an array: {error}") from None
            if tensor.dtype.kind != "f":
                raise InputError(
                    f"The input {name!r} must be a float array, not {tensor.dtype}. "
                    "Scale and convert it, or give pictures to Session.predict."
                )
            tensor = np.ascontiguousarray(tensor, FLOAT32)
        given = tuple(tensor.shape)
        if len(given) != len(shape) + 1 or 0 in given or given[1:2] != shape[:1]:
            raise InputError(
                f"The input {name!r} has shape {list(given)}. "
                f"Give one like {[1, *shape]}, with the batch first."
            )
        return tensor


def check_thresholds(conf: float, iou: float) -> None:
    for name, value in (("conf", conf), ("iou", iou)):
        if not (isinstance(value, _REAL) and 0 <= float(value) <= 1):
            raise InputError(f"{name} must be from 0 to 1, not {value!r}.")


def _is_count(value: object) -> bool:
    return isinstance(value, Integral) and int(value) > 0


def _is_collection(images: object) -> bool:
    return isinstance(images, Iterable) and not isinstance(images, str | bytes)
