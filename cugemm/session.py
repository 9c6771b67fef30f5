"""A loaded model, ready to run."""

import logging
import os
from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, Self, overload

import numpy as np

from cugemm.errors import InputError
from cugemm.graph.model import Model, load_model
from cugemm.graph.ports import PortForm
from cugemm.graph.preprocessing import cautions
from cugemm.heap import return_freed_memory
from cugemm.plan import FLOAT32
from cugemm.runtime.backends import Engine, open_engine
from cugemm.runtime.program import Profile, Program
from cugemm.tasks.arguments import (
    Inputs,
    as_picture,
    as_tensors,
    as_windows,
    check_thresholds,
    is_collection,
    is_count,
    is_one_window,
)
from cugemm.tasks.batches import picture_batches
from cugemm.tasks.detect import DEFAULT_CONF, DEFAULT_IOU
from cugemm.tasks.inputs import layout_of, picture_input, without_ones
from cugemm.tasks.overrides import Columns, Names, Numbers, override
from cugemm.tasks.pictures import PictureSource, load_picture
from cugemm.tasks.predictors import (
    PicturePredictor,
    Result,
    Thresholds,
    classify_samples,
    predictor_for,
)
from cugemm.tasks.samples import open_samples

BUNDLED_DETECTOR = Path(__file__).parent / "bundled" / "fire.int8.onnx"

_log = logging.getLogger(__name__)


def load(
    path: str | os.PathLike[str] | None = None,
    kernel: str = "auto",
    threads: int | None = None,
    imgsz: int | tuple[int, int] | None = None,
    *,
    mean: Numbers | None = None,
    std: Numbers | None = None,
    names: Names | None = None,
    bgr: bool | None = None,
    hop: int | None = None,
    columns: Columns | None = None,
) -> "Session":
    """Open a float or INT8 ONNX file, or with no path the bundled fire and smoke detector.

    `kernel` is a `--kernel` name. `threads` defaults to every usable core. `imgsz`, a side or
    (height, width), is the size that `predict` fits pictures to; the default is the file's own.

    The rest replace what the file says or what is assumed. For pictures, `mean` and `std` are
    shares of white, or bytes if any is above 1. `names` is a list or a file. `bgr` says that the
    model takes BGR; pictures are still given as RGB. A sensor recording is cut into a window every
    `hop` time steps, and `columns` chooses a CSV file's channels by title or by number from 1.
    """
    model = load_model(BUNDLED_DETECTOR if path is None else path)
    return Session(override(model, mean, std, names, bgr, hop, columns), kernel, threads, imgsz)


class _Loaded(NamedTuple):
    """All that is large. A call holds it while it runs, so closing takes nothing from under one."""

    engine: Engine
    model: Model
    predictor: PicturePredictor | None
    arguments: tuple[Any, ...]


class Session:
    """A model on one kernel. Many threads may share it, and it can be pickled."""

    def __init__(
        self,
        model: Model,
        kernel: str = "auto",
        threads: int | None = None,
        imgsz: int | tuple[int, int] | None = None,
    ) -> None:
        if threads is not None and not is_count(threads):
            raise InputError(f"threads must be 1 or more, or None for all cores, not {threads!r}.")
        self._shapes = tuple(port.shape for port in model.inputs_at(imgsz))
        sized = model if imgsz is None else model.at(self._shapes)
        self._task, self._names, self._output_names = sized.task, sized.names, sized.output_names
        self._input_names = [port.name for port in sized.inputs]
        self._has_plain_outputs = all(model.form(name) == PortForm() for name in model.output_names)
        self._cautions = cautions(sized)
        engine = open_engine(model, self._shapes, kernel, threads)
        self._kernel, self._threads = engine.kernel, threads
        arguments = (model, kernel, threads, imgsz)
        self._loaded: _Loaded | None = _Loaded(engine, sized, predictor_for(sized), arguments)

    @property
    def kernel(self) -> str:
        """The kernel in use: what `auto` or `cpu-int8` came to here."""
        return self._kernel

    @property
    def model(self) -> Model:
        """The network and its metadata, at this session's size."""
        return self._open().model

    @property
    def task(self) -> str:
        """`detect`, `classify`, `series` (sensor windows), or `raw`, which only `run` serves."""
        return self._task

    @property
    def names(self) -> tuple[str, ...]:
        """Class names, by class id."""
        return self._names

    @property
    def inputs(self) -> dict[str, tuple[int, ...]]:
        """Each input's name and its shape without the batch axis."""
        return dict(zip(self._input_names, self._shapes, strict=True))

    @property
    def output_names(self) -> tuple[str, ...]:
        return self._output_names

    def picture_size(self) -> tuple[int, int]:
        """The (height, width) that pictures are fitted to; an error if the model takes none."""
        return layout_of(self.model).size

    def run(self, inputs: Inputs) -> list[np.ndarray]:
        """The file's outputs for its own float input, at any batch and any size that it allows.

        Several inputs come as a list or a dict. CUDA kernels also take arrays on the GPU.
        """
        loaded = self._loaded or self._open()
        # The usual call. Only a shape that passed the checks before has a program.
        if (
            type(inputs) is np.ndarray
            and inputs.dtype is FLOAT32
            and (program := loaded.engine.programs.get((inputs.shape[1:],))) is not None
            and inputs.size
            and inputs.flags.c_contiguous
        ):
            outputs = program.run((inputs,))
        else:
            program, tensors = self._prepare(loaded, inputs)
            outputs = program.run(tensors)
        return outputs if self._has_plain_outputs else loaded.model.in_file_form(outputs)

    @overload
    def predict(  # type: ignore[overload-overlap]  # Arrays and strings are iterable too.
        self, image: PictureSource, conf: float = ..., iou: float = ..., limit: int | None = ...
    ) -> Result: ...

    @overload
    def predict(
        self,
        image: Iterable[PictureSource],
        conf: float = ...,
        iou: float = ...,
        limit: int | None = ...,
    ) -> list[Result]: ...

    def predict(
        self,
        image: Any,
        conf: float = DEFAULT_CONF,
        iou: float = DEFAULT_IOU,
        limit: int | None = None,
    ) -> Result | list[Result]:
        """The objects or the classes in a file, PIL image or uint8 RGB array, or in each of a list.

        Boxes score above `conf`. Of two in one class that overlap by more than `iou`, the better
        stays. `limit` keeps only that many of the best: all boxes by default, or 5 classes. CUDA
        kernels also take arrays on the GPU. A sensor model takes one window, or gives a list for
        a stack or list of windows, a longer recording, or a .npy, .npz or CSV file.
        """
        if self._task == "series":
            windows = as_windows(image, self._shapes[0])
            results = list(self.predict_each(windows, conf, iou, limit))
            return results[0] if is_one_window(windows, self._shapes[0]) else results
        if not hasattr(image, "shape") and is_collection(image):
            return list(self.predict_each(image, conf, iou, limit))
        wanted = check_thresholds(conf, iou, limit)
        pictures = [as_picture(image, self._kernel)]
        return self._predict(pictures, pictures, wanted)[0]

    def predict_each(
        self,
        images: Iterable[PictureSource],
        conf: float = DEFAULT_CONF,
        iou: float = DEFAULT_IOU,
        limit: int | None = None,
        *,
        every_class: bool = False,
    ) -> Iterator[Result]:
        """`predict` for any number of pictures in flat memory; it reads a few ahead.

        A result keeps a path in place of its pixels, and reads it again to draw. With
        `every_class`, a box is offered for each class above `conf`, as in published scores.
        """
        wanted = check_thresholds(conf, iou, limit, every_class)
        if self._task == "series":
            with open_samples(as_windows(images, self._shapes[0]), self.model) as samples:
                yield from classify_samples(self.model, self.run, samples, limit)
            return
        if not is_collection(images):
            raise InputError("predict_each takes a list of pictures. Give a single one to predict.")
        load = partial(as_picture, kernel=self._kernel)
        for sources, pictures in picture_batches(images, load, self._threads):
            yield from self._predict(pictures, sources, wanted)

    def preprocess(self, image: PictureSource) -> np.ndarray:
        """The input, a batch of one, that `predict` gives the network for this picture."""
        self._state_cautions()
        return picture_input(self.model, load_picture(image))[None]

    def postprocess(
        self,
        outputs: Sequence[np.ndarray],
        image: PictureSource,
        conf: float = DEFAULT_CONF,
        iou: float = DEFAULT_IOU,
    ) -> Result:
        """What `predict` gives, from the outputs of `run` on the picture's `preprocess` tensor."""
        wanted, predictor = check_thresholds(conf, iou), self._picture_predictor()
        model, shapes = self.model, [np.shape(output) for output in outputs]
        if [*map(without_ones, shapes)] != [without_ones(port.shape) for port in model.outputs]:
            raise InputError(f"Give the list that run returns for one picture, not {shapes}.")
        picture = load_picture(image)
        return predictor.postprocess(outputs, picture.shape[:2], picture, wanted)

    def trace(self, inputs: Inputs) -> dict[str, np.ndarray]:
        """Each layer's stored values [height, width, channels] for one sample, in order."""
        loaded = self._open()
        program, tensors = self._prepare(loaded, inputs, one_sample=True)
        return program.trace(tensors)

    def profile(self, inputs: Inputs, repeats: int = 20) -> Profile:
        """Each layer's median time for one sample."""
        if not is_count(repeats):
            raise InputError(f"repeats must be 1 or more, not {repeats!r}.")
        loaded = self._open()
        program, tensors = self._prepare(loaded, inputs, one_sample=True)
        return program.profile(tensors, repeats)

    def close(self) -> None:
        """Release threads and memory, as soon as calls that are under way have finished."""
        self._loaded = None
        return_freed_memory()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __reduce__(self) -> tuple[type["Session"], tuple[Any, ...]]:
        # The model travels whole, and `auto` chooses again on the other side.
        return (Session, self._open().arguments)

    def __repr__(self) -> str:
        state = "" if self._loaded else ", closed"
        return f"<Session: {self.task} on {self.kernel}, inputs {self.inputs}{state}>"

    def _open(self) -> _Loaded:
        if (loaded := self._loaded) is None:
            raise InputError("This session is closed. Open another with cugemm.load.")
        return loaded

    def _state_cautions(self) -> None:
        """Once, and only when a picture is used: `run` assumes nothing."""
        lines, self._cautions = self._cautions, []
        for line in lines:
            _log.warning("%s", line)

    def _picture_predictor(self) -> PicturePredictor:
        if (predictor := self._open().predictor) is None:
            self.picture_size()
            outputs = ", ".join(str([1, *port.shape]) for port in self.model.outputs[:4])
            raise InputError(
                f"This model gives {outputs}, which is neither a YOLOv5, v8 or 11 detector's "
                "output nor class scores. Use Session.run on Session.preprocess(picture), and "
                "decode the tensors yourself."
            )
        return predictor

    def _predict(
        self, pictures: Sequence[Any], sources: Sequence[PictureSource], wanted: Thresholds
    ) -> Sequence[Result]:
        predictor, engine = self._picture_predictor(), self._open().engine
        self._state_cautions()
        return predictor.predict(engine.program(self._shapes), pictures, sources, wanted)

    def _prepare(
        self, loaded: _Loaded, inputs: Inputs, *, one_sample: bool = False
    ) -> tuple[Program, list[Any]]:
        tensors = as_tensors(inputs, loaded.model, self._kernel)
        if one_sample and tensors[0].shape[0] != 1:
            raise InputError("Traces and profiles are of one sample. Give a batch of 1.")
        return loaded.engine.program(tuple(tuple(x.shape[1:]) for x in tensors)), tensors
