"""Training data of any kind, decoded once and split in two. Nothing here needs torch."""

import math
import os
import tempfile
import zipfile
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from itertools import pairwise
from pathlib import Path

import numpy as np

from cugemm.compress.holdout import fingerprint, held_out_mask, twin_clusters
from cugemm.errors import InputError
from cugemm.graph.model import Model
from cugemm.kernels.letterbox import fit
from cugemm.tasks.datasets import VALIDATION, Labels
from cugemm.tasks.evaluation import Scores, score_outputs
from cugemm.tasks.finding import find_pictures
from cugemm.tasks.inputs import layout_of, picture_canvas
from cugemm.tasks.labelled import Labelled, open_labelled
from cugemm.tasks.pictures import load_picture
from cugemm.tasks.recordings import GROUP_KEYS
from cugemm.tasks.samples import (
    SPLIT_SUFFIXES,
    Samples,
    array_samples,
    is_dataset_yaml,
    open_samples,
    sensor_files,
)
from cugemm.tasks.stacks import LABEL_KEYS, table_recording
from cugemm.tasks.tables import TABLE_SUFFIXES

_MOST_BYTES_IN_MEMORY = 2**31
_CHUNK = 256
_NEIGHBOURS = 16  # Windows that are cut from one recording overlap those beside them.


@dataclass(frozen=True, eq=False)
class TrainingData:
    """For the model that it was opened for, and any other with that input and those classes."""

    model: Model
    samples: Samples  # for its noun and files; it may be closed
    stored: np.ndarray  # uint8 pictures [count, height, width, channels], or float32 inputs
    regions: np.ndarray  # [count, 4]: the corners of each picture within its padding
    labelled: Labelled | None
    training: np.ndarray  # indices; one that repeats is drawn that much more often
    held_out: np.ndarray

    @property
    def has_pictures(self) -> bool:
        return self.stored.dtype == np.uint8

    @property
    def labels(self) -> np.ndarray | Sequence[Labels] | None:
        return self.labelled.labels if self.labelled else None

    def tensors(self, indices: Sequence[int] | np.ndarray) -> np.ndarray:
        """These samples as a float32 batch for the model, with no augmentation."""
        chosen = self.stored[np.asarray(indices)]
        if not self.has_pictures:
            return np.asarray(chosen)
        planes = [values[chosen[..., at]] for at, values in enumerate(self.model.pixel_values)]
        return np.stack(planes, axis=-1 if layout_of(self.model).channels_last else 1)

    def targets(self) -> np.ndarray:
        """Class ids [count], or objects [count, most, 5] as the detection losses take them."""
        if isinstance(self.labels, np.ndarray):
            return self.labels
        labels = self.labels or ()
        most = max((len(each.boxes) for each in labels), default=0)
        objects = np.full((len(self.stored), max(most, 1), 5), -1, np.float32)
        for rows, each, region in zip(objects, labels, self.regions, strict=False):
            start, size = np.tile(region[:2], 2), np.tile(region[2:] - region[:2], 2)
            rows[: len(each.boxes), :4] = start + each.boxes.clip(0, 1) * size
            rows[: len(each.boxes), 4] = each.class_ids
        return objects

    def held_out_batches(self) -> list[np.ndarray]:
        size = max(1, min(256, 2**23 // self.stored[0].size))
        return [self.held_out[at : at + size] for at in range(0, len(self.held_out), size)]

    def score(self, run: Callable[[np.ndarray], Sequence[np.ndarray]]) -> Scores:
        """On the labelled held-out part. `run` is a session's, or anything like it."""
        assert self.labelled
        batches = (run(self.tensors(indices)) for indices in self.held_out_batches())
        outputs = (sample for batch in batches for sample in zip(*batch, strict=True))
        return score_outputs(self.model, self.labelled, outputs, self.held_out.tolist())


def _keep(arrays: Iterator[np.ndarray], shape: tuple[int, ...], dtype: type) -> np.ndarray:
    """The arrays as one, in a temporary file if memory might not hold them."""
    if math.prod(shape) * np.dtype(dtype).itemsize <= _MOST_BYTES_IN_MEMORY:
        return np.fromiter(arrays, np.dtype((dtype, shape[1:])), shape[0])
    with tempfile.TemporaryFile() as file:
        file.writelines(array.tobytes() for array in arrays)
        file.flush()
        return np.memmap(file, dtype, "r+", shape=shape)


def _decode(model: Model, pictures: Sequence[Path]) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The pictures as the model sees them, their regions, and their fingerprints."""
    layout, how = layout_of(model), model.metadata.preprocessing
    regions = np.tile([0.0, 0.0, *layout.size[::-1]], (len(pictures), 1))
    fingerprints = {}

    def read(index: int) -> np.ndarray:
        picture = load_picture(pictures[index])
        fingerprints[index] = fingerprint(picture)
        if how and how.resize == "letterbox":
            box = fit(picture.shape[:2], layout.size)
            regions[index] = (box.left, box.top, box.left + box.width, box.top + box.height)
        return picture_canvas(model, picture)

    # A chunk at a time, so that a bad picture ends the wait early and few results pile up.
    chunks = pairwise([*range(0, len(pictures), _CHUNK), len(pictures)])
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        canvases = (canvas for chunk in chunks for canvas in pool.map(read, range(*chunk)))
        stored = _keep(canvases, (len(pictures), *layout.size, layout.channels), np.uint8)
    return stored, regions, np.array([fingerprints[at] for at in range(len(pictures))])


def _array_groups(samples: Samples) -> np.ndarray:
    """Each sample's subject if the file names them, else a run of neighbours."""
    if len(set(samples.groups)) > 1:
        return np.array(samples.groups, str)
    for path in () if samples.starts else samples.files[:1]:
        if (key := next((key for key in GROUP_KEYS if key in array_names(path)), None)) is None:
            break
        try:
            with np.load(path) as archive:
                groups = archive[key].reshape(samples.count)
        except ValueError:
            raise InputError(f"{path}: `{key}` must hold a number or text per sample.") from None
        if len(np.unique(groups)) > 1:
            return groups
    return np.arange(samples.count) // max(1, min(_NEIGHBOURS, samples.count // 100))


def prepare(
    model: Model, source: Samples | Labelled, is_held_out: np.ndarray | None = None
) -> TrainingData:
    """Read every sample. Unless `is_held_out` says otherwise, whole clusters are held out."""
    samples, labelled = (source.samples, source) if isinstance(source, Labelled) else (source, None)
    if samples.count < 2:
        raise InputError(f"Training needs at least two {samples.noun}, as one is held out.")
    if samples.pictures:
        stored, regions, fingerprints = _decode(model, samples.pictures)
    else:
        port = model.inputs[0]
        arrays = (samples.read(index)[port.name] for index in range(samples.count))
        stored = _keep(arrays, (samples.count, *port.shape), np.float32)
        regions = np.zeros((samples.count, 4))
    if is_held_out is None:
        clusters = twin_clusters(fingerprints) if samples.pictures else _array_groups(samples)
        if len(np.unique(clusters)) == 1:
            # A fixed camera's frames are all alike. The least alike are those far apart in time.
            clusters = np.arange(samples.count) * 10 // samples.count
        is_held_out = held_out_mask(clusters)
    parts = (np.flatnonzero(~is_held_out), np.flatnonzero(is_held_out))
    return TrainingData(model, samples, stored, regions, labelled, *parts)


def from_arrays(
    model: Model, x: np.ndarray, y: np.ndarray, held_x: np.ndarray, held_y: np.ndarray
) -> TrainingData:
    """A classifier's samples and class ids, already split."""
    samples = array_samples({"x": np.concatenate([x, held_x])}, model, "The arrays")
    labelled = Labelled(samples, np.concatenate([y, held_y]).astype(np.int64), model.names, ())
    return prepare(model, labelled, np.arange(samples.count) >= len(x))


def array_names(path: Path) -> list[str]:
    """The arrays in a .npz file. What is wrong with a file is for its reader to say."""
    try:
        with zipfile.ZipFile(path) as archive:
            return [name.removesuffix(".npy") for name in archive.namelist()]
    except (OSError, zipfile.BadZipFile):
        return []


def training_part(path: Path) -> Path:
    """Within a folder of splits, so that no run learns from its validation or test data."""

    def find(*names: str) -> Path | None:
        places = (path / f"{name}{suffix}" for name in names for suffix in ("", *SPLIT_SUFFIXES))
        return next((place for place in places if place.exists()), None)

    if (place := find("train")) is None and find(*VALIDATION, "test"):
        raise InputError(f"{path}: no `train` split. Give the folder or file to train on.")
    return place or path


def _has_labels(path: Path, model: Model) -> bool:
    if model.task == "detect" or not model.has_classes:
        return model.task == "detect" and is_dataset_yaml(path)
    if path.is_dir():
        return any(at.parent != path for at in sensor_files(path, model) or find_pictures(path))
    if path.suffix.lower() in TABLE_SUFFIXES:
        return table_recording(path, model).labels is not None
    return not set(LABEL_KEYS).isdisjoint(array_names(path))


def open_training_data(
    source: str | os.PathLike[str], model: Model, *, use_labels: bool = True
) -> TrainingData:
    """The training split of what `eval` reads, or with no labels, anything that calibrates."""
    path = training_part(Path(source))
    if not (use_labels and _has_labels(path, model)):
        with open_samples(path, model) as samples:
            return prepare(model, samples)
    with open_labelled(path, model, "train" if is_dataset_yaml(path) else None) as labelled:
        data = prepare(model, labelled)
    if model.task == "detect" and (data.targets()[..., 4] < 0).all():
        return replace(data, labelled=None)  # No label file was found for any picture.
    return data
