"""Scoring with Ray Data: one Session in each worker, or on each GPU."""

import os
from collections.abc import Mapping
from typing import Any

import numpy as np

from cugemm.errors import InputError
from cugemm.graph.model import Model, load_model
from cugemm.session import Session
from cugemm.tasks.arguments import check_thresholds
from cugemm.tasks.batches import is_full
from cugemm.tasks.detect import DEFAULT_CONF, DEFAULT_IOU
from cugemm.tasks.finding import find_pictures
from cugemm.tasks.pictures import load_picture
from cugemm.tasks.records import Record, result_record

try:
    import pyarrow as pa
    import ray
    import ray.data
except ImportError:
    raise ImportError("This needs Ray. Install it with: pip install 'cugemm[ray]'") from None

ModelSource = str | os.PathLike[str] | Model

_BATCH = 32
_INPUT_COLUMNS = ("bytes", "image", "path", "data")
# Stated, since Arrow could not infer the types of a batch in which nothing was found.
_GUESS = [("class_id", pa.int64()), ("name", pa.string()), ("score", pa.float64())]
_BOX = ("box", pa.list_(pa.float64()))
_SIZE = [("width", pa.int64()), ("height", pa.int64())]
_COLUMNS = {
    "detect": [*_SIZE, ("detections", pa.list_(pa.struct([*_GUESS, _BOX])))],
    "classify": [*_SIZE, ("top", pa.list_(pa.struct(_GUESS)))],
    "series": [("top", pa.list_(pa.struct(_GUESS)))],
}


class Predictor:
    """For `Dataset.map_batches`, with the arguments in `fn_constructor_kwargs`.

    `column` holds paths, the bytes of picture files, RGB arrays or sensor windows. By default it
    is the first there is of `bytes`, `image`, `path` and `data`. Results are added as columns,
    and it is dropped unless it holds paths. A row that cannot be read gets only an `error`.
    """

    def __init__(
        self,
        model: ModelSource,
        kernel: str = "auto",
        *,
        conf: float = DEFAULT_CONF,
        iou: float = DEFAULT_IOU,
        imgsz: int | tuple[int, int] | None = None,
        column: str | None = None,
    ) -> None:
        model = _checked(model, conf, iou)
        self.session = Session(model, kernel, _assigned_cores(), imgsz)
        self._conf, self._iou, self._column = conf, iou, column
        self._schema = pa.schema([*_COLUMNS[model.task], ("error", pa.string())])

    def __call__(self, batch: Any) -> pa.Table:
        """`batch` is in any of Ray's formats."""
        from ray.data.block import BlockAccessor

        block = BlockAccessor.for_block(BlockAccessor.batch_to_block(batch))
        column = self._input_column(block.column_names())
        values = batch[column] if isinstance(batch, Mapping) else block.to_numpy(column)
        results = pa.Table.from_pylist(self._records(values), self._schema)
        table, has_paths = block.to_arrow(), all(isinstance(each, str) for each in values)
        # Results replace the columns of their names, such as those of an earlier model.
        dropped = {*results.column_names, *([] if has_paths else [column])}
        kept = {name: table[name] for name in table.column_names if name not in dropped}
        return pa.table(kept | {name: results[name] for name in results.column_names})

    def _input_column(self, names: list[str]) -> str:
        for name in [self._column] if self._column else _INPUT_COLUMNS:
            if name in names:
                return name
        raise InputError(f"The batch has the columns {names}. Name the input with `column`.")

    def _records(self, values: np.ndarray) -> list[Record]:
        records: list[Record] = [{} for _ in values]
        waiting: list[Record] = []
        pictures: list[np.ndarray] = []
        for record, value in zip(records, values, strict=True):
            try:
                if self.session.task == "series":
                    window, *more = self.session.predict_each(np.asarray(value)[None])
                    if more:
                        raise InputError("The row is longer than a window. Give one in each row.")
                    record |= result_record(window)
                else:
                    pictures.append(load_picture(value))
                    waiting.append(record)
            except InputError as error:
                record["error"] = str(error)
            if pictures and (is_full(pictures) or record is records[-1]):
                results = self.session.predict(pictures, self._conf, self._iou)
                for each, result in zip(waiting, results, strict=True):
                    each |= {"width": result.width, "height": result.height} | result_record(result)
                waiting, pictures = [], []
        return records


def predict_folder(
    folder: str | os.PathLike[str],
    model: ModelSource,
    workers: int,
    *,
    gpus: bool = False,
    kernel: str = "auto",
    conf: float = DEFAULT_CONF,
    iou: float = DEFAULT_IOU,
    imgsz: int | tuple[int, int] | None = None,
) -> ray.data.Dataset:
    """A lazy dataset with a row for each picture, in no fixed order.

    Each worker takes a core, and with `gpus` a GPU. The model is sent to them, but they read the
    pictures themselves, so every machine must see the folder under the same path.
    """
    model = _checked(model, conf, iou)
    if model.task == "series":
        raise InputError("This model takes sensor windows. Give those to Predictor.")
    model.inputs_at(imgsz)
    if kernel == "auto" and not gpus:  # Else every worker might take the same GPU.
        kernel = "cpu-int8" if model.is_quantized else "simd-fp32"
    # Arrow holds only UTF-8, and one name that is not must fail as a row, not as the whole job.
    found = (str(each.absolute()) for each in find_pictures(folder))
    paths = [each.encode(errors="backslashreplace").decode() for each in found]
    _check_room(workers, "GPU" if gpus else "CPU")
    blocks = max(len(paths) // _BATCH, min(workers, len(paths)))
    return ray.data.from_arrow(pa.table({"path": paths}), override_num_blocks=blocks).map_batches(
        Predictor,
        fn_constructor_args=(model, kernel),
        fn_constructor_kwargs={"conf": conf, "iou": iou, "imgsz": imgsz},
        compute=ray.data.ActorPoolStrategy(size=workers),
        batch_size=len(paths) // blocks,
        num_cpus=1,
        num_gpus=int(gpus),
    )


def _checked(source: ModelSource, conf: float, iou: float) -> Model:
    check_thresholds(conf, iou)
    model = source if isinstance(source, Model) else load_model(source)
    if model.task not in _COLUMNS:
        raise InputError(
            "This model is neither a detector nor a classifier. "
            "Call Session.run in a class of your own."
        )
    return model


def _check_room(workers: int, resource: str) -> None:
    """Ray would wait for ever for workers that do not fit."""
    if not ray.is_initialized():
        raise InputError("Ray is not running. Call ray.init first.")
    available = int(ray.cluster_resources().get(resource, 0))
    if not 1 <= workers <= available:
        raise InputError(
            f"{workers} workers need a {resource} each, and this cluster has {available}. "
            "Change the number of workers."
        )


def _assigned_cores() -> int | None:
    """Workers share their machine, so each uses only the cores that Ray gave it."""
    if not ray.is_initialized() or not (context := ray.get_runtime_context()).get_actor_id():
        return None
    return max(1, int(context.get_assigned_resources().get("CPU", 1)))
