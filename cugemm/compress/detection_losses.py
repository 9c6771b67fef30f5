"""Decoding, losses and output matching for YOLOv8 and YOLO11 heads, and for YOLOv5's.

Objects are [batch, count, 5]: corners in input pixels, then the class, which is -1 in unused rows.
Masks stand in for selection throughout, so that no shape depends on the data.
"""

import math
from collections.abc import Mapping

import torch
from torch import Tensor
from torch.nn import functional

from cugemm.graph.layers import AnchorHead, Head

_TINY = 1e-9
_BEST_CELLS = 10  # that learn each object
_WIDEST_RATIO = 4  # between an object's side and that of an anchor that learns it


def _area(start: Tensor, end: Tensor) -> Tensor:
    sides = (end - start).clamp(min=0)
    return sides[..., 0] * sides[..., 1]


def iou(first: Tensor, second: Tensor) -> Tensor:
    """Of corners [..., 4], which broadcast."""
    start = torch.maximum(first[..., :2], second[..., :2])
    shared = _area(start, torch.minimum(first[..., 2:], second[..., 2:]))
    areas = _area(first[..., :2], first[..., 2:]) + _area(second[..., :2], second[..., 2:])
    return shared / (areas - shared + _TINY)


def complete_iou(first: Tensor, second: Tensor) -> Tensor:
    """IoU, less penalties for the distance between the centres and for unlike aspect ratios."""
    overlap = iou(first, second)
    end = torch.maximum(first[..., 2:], second[..., 2:])
    diagonal = (end - torch.minimum(first[..., :2], second[..., :2])).square().sum(-1)
    apart = (first[..., :2] + first[..., 2:] - second[..., :2] - second[..., 2:]) / 2
    sides = [(box[..., 2:] - box[..., :2]).clamp(min=1e-3) for box in (first, second)]
    angles = [torch.atan(side[..., 0] / side[..., 1]) for side in sides]
    unlike = (2 / math.pi * (angles[0] - angles[1])).square()
    weight = (unlike / (1 - overlap + unlike + 1e-6)).detach()
    return overlap - apart.square().sum(-1) / (diagonal + _TINY) - weight * unlike


def _cross_entropy(logits: Tensor, chances: Tensor) -> Tensor:
    return functional.binary_cross_entropy_with_logits(logits, chances, reduction="none")


def _divergence(logits: Tensor, taught: Tensor) -> Tensor:
    """KL between independent yes-or-no answers."""
    return _cross_entropy(logits, taught.sigmoid()) - _cross_entropy(taught, taught.sigmoid())


def _one_hot(class_ids: Tensor, classes: int) -> Tensor:
    return (class_ids[..., None] == torch.arange(classes, device=class_ids.device)).float()


def _cells(logits: Tensor) -> Tensor:
    """[cells, 2]: the column and row of each cell of a map."""
    height, width = logits.shape[2:]
    numbers = torch.arange(height * width, device=logits.device)
    return torch.stack([numbers % width, numbers // width], dim=-1).float()


def _corners(centres: Tensor, sizes: Tensor) -> Tensor:
    return torch.cat([centres - sizes / 2, centres + sizes / 2], dim=-1)


class BinPrediction:
    """A YOLOv8 head's answer: for each cell, class logits and a distribution for each side."""

    def __init__(self, head: Head, tensors: Mapping[str, Tensor]) -> None:
        def rows(names: tuple[str, ...]) -> Tensor:
            return torch.cat([tensors[x].permute(0, 2, 3, 1).flatten(1, 2) for x in names], dim=1)

        cells = [(_cells(tensors[level.scores]), level.stride) for level in head.levels]
        self.centres = torch.cat([(each + 0.5) * stride for each, stride in cells])
        self.strides = torch.cat([torch.full_like(each[:, :1], stride) for each, stride in cells])
        self.logits = rows(head.inputs[1::2]).float()
        self.bins = rows(head.inputs[0::2]).float().unflatten(-1, (4, head.bins)).log_softmax(-1)
        self.steps = torch.arange(head.bins, device=self.bins.device)
        reach = (self.bins.exp() * self.steps).sum(-1) * self.strides
        self.boxes = torch.cat([self.centres - reach[..., :2], self.centres + reach[..., 2:]], -1)
        self.finest = min(level.stride for level in head.levels)

    def decoded(self) -> Tensor:
        """The ONNX file's output."""
        start, end = self.boxes[..., :2], self.boxes[..., 2:]
        return torch.cat([(start + end) / 2, end - start, self.logits.sigmoid()], dim=-1).mT

    @torch.no_grad()
    def assign(self, objects: Tensor) -> tuple[Tensor, Tensor]:
        """Task-aligned assignment: each cell's object, and the score that it should give it."""
        truth, class_ids = objects[:, :, None, :4], objects[..., 4]
        # An object smaller than a cell still has to hold one's centre.
        half = ((truth[..., 2:] - truth[..., :2]) / 2).clamp(min=0.51 * self.finest)
        is_inside = ((self.centres - (truth[..., :2] + truth[..., 2:]) / 2).abs() < half).all(-1)
        is_inside &= class_ids[..., None] >= 0
        overlap = iou(truth, self.boxes[:, None])
        own_class = class_ids.long().clamp(min=0)[..., None].expand_as(overlap)
        scores = self.logits.mT.gather(1, own_class).sigmoid()
        fit = (scores.sqrt() * overlap**6 + 1e-30) * is_inside
        best = fit.topk(min(_BEST_CELLS, fit.shape[-1])).indices
        is_chosen = (torch.zeros_like(fit).scatter_(-1, best, 1.0) > 0) & is_inside
        owners = torch.where(is_chosen, overlap, -1.0).argmax(dim=1)
        is_chosen &= _one_hot(owners, objects.shape[1]).mT > 0
        fit, overlap = fit * is_chosen, overlap * is_chosen
        share = fit / fit.amax(-1, keepdim=True).clamp(min=1e-30)
        quality = (share * overlap.amax(-1, keepdim=True)).amax(dim=1)
        return objects.gather(1, owners[..., None].expand(-1, -1, 5)), quality

    def loss(self, objects: Tensor) -> Tensor:
        truth, quality = self.assign(objects)
        wanted = _one_hot(truth[..., 4], self.logits.shape[-1]) * quality[..., None]
        reach = torch.cat([self.centres - truth[..., :2], truth[..., 2:4] - self.centres], dim=-1)
        reach = (reach / self.strides).clamp(0, len(self.steps) - 1)
        nearest_two = (1 - (reach[..., None] - self.steps).abs()).clamp(min=0)
        sides = -(self.bins * nearest_two).sum(-1).mean(-1)
        boxes = 7.5 * (1 - complete_iou(self.boxes, truth[..., :4])) + 1.5 * sides
        total = 0.5 * _cross_entropy(self.logits, wanted).sum() + (boxes * quality).sum()
        return total / quality.sum().clamp(min=len(objects))

    def mismatch(self, teacher: "BinPrediction") -> Tensor:
        """Class scores count everywhere, and boxes as far as the teacher sees an object."""
        interest = teacher.logits.amax(-1).sigmoid()
        sides = (teacher.bins.exp() * (teacher.bins - self.bins)).sum(-1).mean(-1)
        boxes = 4 * (1 - complete_iou(self.boxes, teacher.boxes)) + 2 * sides
        total = _divergence(self.logits, teacher.logits).sum() + (boxes * interest).sum()
        return total / interest.sum().clamp(min=len(interest))


class AnchorPrediction:
    """A YOLOv5 head's answer: for each anchor of each cell, a box, objectness and class logits."""

    def __init__(self, head: AnchorHead, tensors: Mapping[str, Tensor]) -> None:
        self.head = head
        self.sizes = [tensors[level.logits].shape[2:] for level in head.levels]
        # A level's logits and boxes are [batch, anchors, cells, values].
        self.logits, self.boxes, self.anchors = [], [], []
        for level in head.levels:
            maps = tensors[level.logits].float()
            logits = maps.reshape(len(maps), len(level.anchors), 5 + head.classes, -1).mT
            sides = [maps.new_full((), side) for anchor in level.anchors for side in anchor]
            anchors = torch.stack(sides).view(-1, 1, 2)
            doubled = 2 * logits[..., :4].sigmoid()
            centres = (doubled[..., :2] + _cells(maps) - 0.5) * level.stride
            self.logits.append(logits)
            self.boxes.append(torch.cat([centres, doubled[..., 2:].square() * anchors], dim=-1))
            self.anchors.append(anchors)

    def _rows(self) -> tuple[Tensor, Tensor]:
        boxes, logits = ([x.flatten(1, 2) for x in each] for each in (self.boxes, self.logits))
        return torch.cat(boxes, dim=1), torch.cat(logits, dim=1)

    def decoded(self) -> Tensor:
        """The ONNX file's output."""
        boxes, logits = self._rows()
        return torch.cat([boxes, logits[..., 4:].sigmoid()], dim=-1)

    def _level_loss(self, index: int, objects: Tensor) -> Tensor:
        """An object is learnt by its cell and the two nearest, with each anchor of a like size."""
        logits, (height, width) = self.logits[index], self.sizes[index]
        stride = self.head.levels[index].stride
        at = (objects[..., :2] + objects[..., 2:4]) / 2 / stride
        (x, y), (dx, dy) = at.floor().unbind(-1), torch.where(at % 1 < 0.5, -1, 1).unbind(-1)
        x, y = torch.cat([x, x + dx, x], dim=1), torch.cat([y, y, y + dy], dim=1)
        truth = objects.repeat(1, 3, 1)[:, None]
        ratio = (truth[..., 2:4] - truth[..., :2]).clamp(min=_TINY) / self.anchors[index]
        is_used = (torch.maximum(ratio, 1 / ratio).amax(-1) < _WIDEST_RATIO) & (truth[..., 4] >= 0)
        is_used &= ((x >= 0) & (x < width) & (y >= 0) & (y < height))[:, None]
        cells = (y.clamp(0, height - 1) * width + x.clamp(0, width - 1)).long()
        cells = cells[:, None].expand_as(is_used)

        def picked(values: Tensor) -> Tensor:
            return values.gather(2, cells[..., None].expand(-1, -1, -1, values.shape[-1]))

        boxes = picked(self.boxes[index])
        overlap = complete_iou(_corners(boxes[..., :2], boxes[..., 2:]), truth[..., :4])
        wanted = _one_hot(truth[..., 4], self.head.classes).expand(*cells.shape, -1)
        classes = _cross_entropy(picked(logits)[..., 5:], wanted).sum(-1) / 160
        matched = ((0.05 * (1 - overlap) + classes) * is_used).sum() / is_used.sum().clamp(min=1)
        presence = torch.zeros_like(logits[..., 4])
        presence = presence.scatter_reduce(2, cells, overlap.detach() * is_used, "amax")
        # YOLOv5's weights of the levels, which it set for 640x640.
        weight = {8: 4.0, 16: 1.0}.get(stride, 0.4) * height * width * (stride / 640) ** 2
        return matched + weight * _cross_entropy(logits[..., 4], presence).mean()

    def loss(self, objects: Tensor) -> Tensor:
        """Scaled to the size of the other head's loss, so that one `alpha` suits both."""
        losses = [self._level_loss(index, objects) for index in range(len(self.logits))]
        return 30 * torch.stack(losses).sum()

    def mismatch(self, teacher: "AnchorPrediction") -> Tensor:
        """Objectness counts everywhere, and the rest as far as the teacher sees an object."""
        (boxes, logits), (true_boxes, taught) = self._rows(), teacher._rows()
        interest = taught[..., 4].sigmoid()
        corners = (_corners(each[..., :2], each[..., 2:]) for each in (boxes, true_boxes))
        rest = 4 * (1 - complete_iou(*corners)) + _divergence(logits, taught)[..., 5:].sum(-1)
        total = _divergence(logits[..., 4], taught[..., 4]).sum() + (rest * interest).sum()
        return total / interest.sum().clamp(min=len(interest))


def prediction(
    head: Head | AnchorHead, tensors: Mapping[str, Tensor]
) -> BinPrediction | AnchorPrediction:
    if isinstance(head, Head):
        return BinPrediction(head, tensors)
    return AnchorPrediction(head, tensors)
