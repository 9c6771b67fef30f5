"""A loaded model: its network, its ports and what it says about itself."""

import math
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from numbers import Integral
from pathlib import Path

import numpy as np

from cugemm.errors import InputError, ModelError
from cugemm.graph import layers, loading, metadata, preprocessing
from cugemm.graph.layers import Network, Shape, ShapeError
from cugemm.graph.metadata import Metadata
from cugemm.graph.onnx_file import read_graph
from cugemm.graph.ports import PortForm, spatial_axes
from cugemm.graph.task import class_count, picture_layout, task_of
from cugemm.plan import Port, round_up


@dataclass(frozen=True, eq=False)
class Model:
    network: Network
    inputs: tuple[Port, ...]  # one sample of each, in the file's layout, at the network's size
    metadata: Metadata
    stride: int  # any other height and width must be a multiple of this
    files: tuple[Path, ...]  # that it was read from: the ONNX file, then its external data
    forms: Mapping[str, PortForm] = field(default_factory=dict)  # of inputs and outputs
    imported: loading.Imported | None = None  # of a dynamic file, to read it at other sizes

    @property
    def is_quantized(self) -> bool:
        return bool(self.network.grids)

    @property
    def has_dynamic_size(self) -> bool:
        return self.imported is not None

    @property
    def output_names(self) -> tuple[str, ...]:
        network = self.network
        return (network.head.output,) if network.head else tuple(network.outputs)

    @cached_property
    def outputs(self) -> tuple[Port, ...]:
        """With the file's own shape of one sample, at the inputs' size."""
        shapes, network = self.tensor_shapes, self.network
        if network.head:
            return (Port(network.head.output, network.head.shape(shapes)),)
        return tuple(Port(output, shapes[name]) for output, name in network.outputs.items())

    def form(self, port: str) -> PortForm:
        return self.forms.get(port) or PortForm()

    def in_file_form(self, outputs: Sequence[np.ndarray]) -> list[np.ndarray]:
        """A program's outputs with the file's own integer types, and only its own axes."""
        return [self.form(name).of(x) for name, x in zip(self.output_names, outputs, strict=True)]

    @property
    def head(self) -> layers.Head | layers.AnchorHead | None:
        """How to read the first output, if it has been proved to be a detector's."""
        return self.network.head or self.network.rounded_head

    @property
    def takes_pictures(self) -> bool:
        return picture_layout(self.inputs) is not None

    @property
    def task(self) -> str:
        return self.metadata.task

    @property
    def has_classes(self) -> bool:
        """Whether its answers can be scored and trained on. Other models' are only tensors."""
        return self.task in ("detect", "classify", "series")

    @property
    def predicts_on_pictures(self) -> bool:
        """Whether `predict` turns a picture into a result that can be drawn."""
        return self.takes_pictures and self.task != "raw"

    @property
    def has_names(self) -> bool:
        return self.metadata.names is not None

    @cached_property
    def names(self) -> tuple[str, ...]:
        classes = class_count(self) if self.has_classes else 0
        return self.metadata.names or tuple(f"class{number}" for number in range(classes))

    @cached_property
    def pixel_values(self) -> np.ndarray:
        """float32 [channels, 256]: the input value for each channel and pixel byte."""
        assert self.metadata.preprocessing
        return self.metadata.preprocessing.pixel_values()

    def _spatial_axes(self, port: Port) -> range:
        inputs = (layer for layer in self.network.layers if isinstance(layer, layers.Input))
        return spatial_axes(next(x.order for x in inputs if x.name == port.name), len(port.shape))

    def _size_text(self, shapes: Sequence[Shape]) -> str:
        sizes = (
            "x".join(str(shape[axis]) for axis in self._spatial_axes(port))
            for port, shape in zip(self.inputs, shapes, strict=True)
        )
        return ", ".join(dict.fromkeys(filter(None, sizes)))

    def inputs_at(self, imgsz: int | Sequence[int] | None) -> tuple[Port, ...]:
        """The inputs at a side or a length, or a height and width. None keeps their size."""
        if imgsz is None:
            return self.inputs
        size = tuple(imgsz) if isinstance(imgsz, list | tuple) else (imgsz, imgsz)
        sides = [int(side) for side in size if isinstance(side, Integral)]
        if not len(sides) == len(size) == 2 or min(sides) < 1:
            raise InputError(
                f"imgsz must be a side such as 640, or (height, width), not {imgsz!r}."
            )
        sized = [port for port in self.inputs if self._spatial_axes(port)]
        is_signal = any(len(port.shape) == 2 for port in sized)
        if not sized or (is_signal and sides[0] not in (1, sides[1])):
            raise InputError("imgsz does not suit this model's inputs. Leave it out.")
        if len({tuple(port.shape[i] for i in self._spatial_axes(port)) for port in sized}) > 1:
            raise InputError("imgsz is for models whose inputs have one size. Leave it out.")

        def resized(port: Port) -> Port:
            given = dict(zip(self._spatial_axes(port)[::-1], sides[::-1], strict=False))
            return Port(port.name, tuple(given.get(i, side) for i, side in enumerate(port.shape)))

        return tuple(map(resized, self.inputs))

    def at(self, input_shapes: Sequence[Sequence[int]]) -> "Model":
        """The model for one per-sample shape for each input. Refuses a size that cannot work."""
        given = self._checked(input_shapes)
        ports = tuple(Port(name, shape) for name, shape in given.items())
        if all(port.shape == given[port.name] for port in self.inputs):
            return self
        # A network that has been changed since is not the file's any more.
        if self.imported is None or self.imported.network is not self.network:
            self.shapes(input_shapes)
            return replace(self, inputs=ports)
        try:
            imported = loading.read_at(self.imported.graph, given)
        except ModelError as error:
            raise self._misfit(given, error.__cause__ or error) from error
        if self.head and not (imported.network.head or imported.network.rounded_head):
            raise self._misfit(given, "its head is made for another size")
        return replace(self, network=imported.network, inputs=ports, imported=imported)

    @cached_property
    def tensor_shapes(self) -> dict[str, Shape]:
        """The shape of every tensor, at the inputs' size."""
        return layers.shapes_of(self.network, {port.name: port.shape for port in self.inputs})

    @property
    def macs(self) -> int:
        """The multiply-adds of all convolutions and products with weights, for one sample."""
        shapes = self.tensor_shapes
        convs = (layer for layer in self.network.layers if isinstance(layer, layers.Conv))
        return sum(conv.weights.size * math.prod(shapes[conv.output][1:]) for conv in convs)

    def shapes(self, input_shapes: Sequence[Sequence[int]]) -> dict[str, Shape]:
        """The shape of every tensor, given one per-sample shape for each input."""
        given = self._checked(input_shapes)
        try:
            shapes = layers.shapes_of(self.network, given)
            layers.check_memory(self.network, shapes)
        except ShapeError as error:
            raise self._misfit(given, error) from error
        constants = (x.value for x in self.network.layers if isinstance(x, layers.Constant))
        has_tables = any(value.size > 1 for value in constants)
        for layer in self.network.layers:
            if _is_size_bound(layer, self.tensor_shapes, shapes, has_tables):
                raise self._misfit(given, f"{layer.name!r} was exported for another size")
        return shapes

    def _misfit(self, given: Mapping[str, Shape], reason: object) -> InputError:
        wanted = self._size_text([*given.values()])
        own = self._size_text([port.shape for port in self.inputs])
        return InputError(
            f"The model cannot run at {wanted}: {str(reason).rstrip('.')}. "
            f"Use another size, such as {own}."
        )

    def _checked(self, input_shapes: Sequence[Sequence[int]]) -> dict[str, Shape]:
        if len(input_shapes) != len(self.inputs):
            raise InputError(f"The model takes {len(self.inputs)} inputs, not {len(input_shapes)}.")
        shapes = [tuple(map(int, shape)) for shape in input_shapes]
        for port, shape in zip(self.inputs, shapes, strict=True):
            if shape != port.shape:
                self._check_other_shape(port, shape)
        return {port.name: shape for port, shape in zip(self.inputs, shapes, strict=True)}

    def _check_other_shape(self, port: Port, shape: Shape) -> None:
        axes = self._spatial_axes(port)
        names = ("height", "width") if len(axes) == 2 else ("length",)
        words = dict(zip(axes, names, strict=False))
        expected = [words.get(axis, side) for axis, side in enumerate(port.shape)]
        if len(shape) != len(expected) or any(
            side < 1 or (axis not in axes and side != expected[axis])
            for axis, side in enumerate(shape)
        ):
            raise InputError(
                f"The input {port.name!r} must be [{', '.join(map(str, ['batch', *expected]))}], "
                f"but each sample has the shape {list(shape)}."
            )
        if any(shape[axis] % self.stride for axis in axes):
            wanted = "x".join(str(shape[axis]) for axis in axes)
            nearest = "x".join(str(round_up(shape[axis], self.stride)) for axis in axes)
            raise InputError(
                f"The model cannot run at {wanted}: {' and '.join(words.values())} must be "
                f"multiples of {self.stride}. Use {nearest}."
            )


def _is_size_bound(
    layer: layers.Layer, own: Mapping[str, Shape], other: Mapping[str, Shape], has_tables: bool
) -> bool:
    """Whether the layer would run at the other shapes, but might no longer mean the same."""
    if not layer.inputs or (before := own[layer.inputs[0]]) == (after := other[layer.inputs[0]]):
        return False
    match layer:
        case layers.Reshape():  # a table of anchors also fits with height and width swapped
            return -1 not in layer.target or (
                has_tables and own[layer.output] == other[layer.output]
            )
        case layers.Reduce():  # a mean divides it by a constant
            return before[layer.axis] != after[layer.axis]
        case layers.Cut():
            sides = zip(layer.index, before, after, strict=True)
            return any(cut != slice(None) and old != new for cut, old, new in sides)
    return isinstance(layer, layers.Fallback)


def _stride(network: Network, is_dynamic: bool) -> int:
    """Anchors and upsampling line up with the input only where no stride leaves a remainder.

    A dynamic file may see to that itself, and fails by itself if it does not.
    """
    upsamples = any(isinstance(x, layers.Upsample | layers.DepthToSpace) for x in network.layers)
    if not (network.head or network.rounded_head or (upsamples and not is_dynamic)):
        return 1
    strides = layers.strides(network.layers).values()
    return math.lcm(*(side.numerator for pair in strides for side in pair))


def _described(model: Model) -> Model:
    """With its task, and with preprocessing if it takes pictures."""
    task, names = task_of(model), model.metadata.names
    how = preprocessing.stated_or_assumed(model, task)
    model = replace(model, metadata=replace(model.metadata, task=task, preprocessing=how))
    if model.has_classes and names is not None and len(names) != class_count(model):
        raise ModelError(
            f"its metadata names {len(names)} classes, but it has {class_count(model)}. "
            "Correct the `names` entry, or export the model again."
        )
    return model


def _load(path: Path) -> Model:
    graph = read_graph(path)
    described = metadata.parse(graph.metadata)
    imported, is_dynamic = loading.read(graph, described.size), loading.has_dynamic_size(graph)
    model = Model(
        imported.network,
        tuple(Port(name, shape) for name, shape in imported.inputs.items()),
        described,
        _stride(imported.network, is_dynamic),
        graph.files,
        imported.forms,
        imported if is_dynamic else None,
    )
    return _described(model)


def load_model(path: str | os.PathLike[str]) -> Model:
    """Read a float or QDQ ONNX file. Whatever cannot be run exactly is refused here."""
    try:
        return _load(Path(path))
    except ModelError as error:
        raise ModelError(f"{path}: {error}") from error
    except MemoryError:
        raise ModelError(f"{path}: there is not enough memory to read it. Free some.") from None
