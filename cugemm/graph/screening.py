"""What rules out a node on feature maps, whatever the shapes of its inputs.

Shapes are unknown after a refused node. These rules need none, so one message can list the
problems of the whole file.
"""

from collections.abc import Iterator, Sequence

from cugemm.graph.nodes import Node
from cugemm.graph.onnx_file import FLOAT_TYPES

_AUTO_PADS = ("NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER")
_NEAREST = ("round_prefer_floor", "round_prefer_ceil")
# For each coordinate_transformation_mode, the nearest_modes with which a whole factor can come
# to repeating each pixel.
_REPEATING = {
    "asymmetric": ("floor", "round_prefer_floor"),
    "half_pixel": _NEAREST,
    "half_pixel_symmetric": _NEAREST,
    "pytorch_half_pixel": _NEAREST,
    "tf_half_pixel_for_nn": ("floor",),
}


def _window_problems(node: Node) -> Iterator[str]:
    get = node.attributes.get
    steps = [*get("strides", ()), *get("dilations", ())]
    pads, auto_pad = get("pads", ()), get("auto_pad", "NOTSET")
    if len(get("kernel_shape", (1, 1))) != 2:
        yield "that is not 2-D"
    if not all(0 < step < 2**12 for step in steps):
        yield "with a stride or dilation outside 1 to 4095"
    if not all(0 <= pad < 2**12 for pad in pads):
        yield "with padding outside 0 to 4095"
    if auto_pad not in _AUTO_PADS:
        yield f"with auto_pad={auto_pad!r}"
    if auto_pad != "NOTSET" and (any(pads) or get("ceil_mode")):
        yield "with auto_pad beside pads or ceil_mode"


def _resize_problems(node: Node) -> Iterator[str]:
    get = node.attributes.get
    coordinates = get("coordinate_transformation_mode", "half_pixel")
    rounding = get("nearest_mode", "round_prefer_floor")
    if get("mode", "nearest") != "nearest":
        yield f"with mode={get('mode')!r}"
    elif rounding not in _REPEATING.get(coordinates, ()):
        yield f"with {coordinates!r} coordinates and nearest_mode={rounding!r}"
    if get("keep_aspect_ratio_policy", "stretch") != "stretch":
        yield "that keeps the aspect ratio"


def problems(node: Node, is_map: Sequence[bool]) -> Iterator[str]:
    """Words that follow the node's operator. `is_map` tells for each input if pixels reach it."""
    get = node.attributes.get
    match node.op:
        case "Conv":
            yield from _window_problems(node)
            if get("group", 1) != 1:
                yield "with groups"
        case "MaxPool":
            yield from _window_problems(node)
            if any(step != 1 for step in get("dilations", ())):
                yield "with dilation"
            if any(node.outputs[1:]):
                yield "with indices"
            # The padding would be negative, which runtimes clamp, apply or reject.
            pairs = zip(get("strides", ()), get("kernel_shape", ()), strict=False)
            if get("auto_pad", "").startswith("SAME") and any(step > side for step, side in pairs):
                yield "with SAME padding and a stride above its window"
        case "Resize":
            yield from _resize_problems(node)
        case "BatchNormalization" if get("training_mode") or any(node.outputs[1:]):
            yield "in training mode"
        case "Swish" if get("alpha", 1) != 1:
            yield "with an alpha other than 1"
        case "Cast" if get("to") not in FLOAT_TYPES:
            yield "of a feature map to a type other than float"
        case "Concat" | "Split" if get("axis", 0) not in (1, -3):
            yield "along an axis other than the channels"
        case "Concat" if not all(is_map):
            yield "with a constant"
        case "Mul" | "Sub" if all(is_map):
            yield "of two feature maps"
        case "Div" if any(is_map[1:]):
            yield "by a feature map"
    if node.op not in ("Add", "Concat", "Div", "Mul", "Sub") and any(is_map[1:]):
        yield "with parameters that are not constant"
