import io

import cv2
import numpy as np
import pytest
from PIL import Image

from cugemm.kernels.letterbox import letterbox
from cugemm.tasks.boxes import suppress
from cugemm.tasks.detect import BoxFinder
from cugemm.tasks.drawing import class_colour

RED, BLUE = (255, 0, 0), (0, 0, 255)


def find(anchors, size=(640, 640), names=("fire", "smoke"), **options):
    finder = BoxFinder(names, (640, 640), conf=0.25, iou=0.7, **options)
    anchors = np.array(anchors, np.float32).reshape(-1, 4 + len(names))
    return finder.find(anchors, size, np.zeros((*size, 3), np.uint8))


@pytest.mark.parametrize("count", [1, 63, 64, 65, 700])
@pytest.mark.parametrize("iou", [0.0, 0.45, 0.7])
def test_suppression_matches_opencv(count, iou):
    rng = np.random.default_rng(count)
    corners, sizes = rng.uniform(0, 100, (count, 2)), rng.uniform(20, 60, (count, 2))
    scores, class_ids = rng.permutation(count) + 1.0, rng.integers(0, 3, count)
    expected = cv2.dnn.NMSBoxesBatched(np.hstack([corners, sizes]), scores, class_ids, 0, iou)
    kept = list(suppress(np.hstack([corners + sizes / 2, sizes]), scores, class_ids, iou))
    assert [each[:2] for each in kept] == [(class_ids[at], scores[at]) for at in expected]
    boxes = np.hstack([corners, corners + sizes])[expected]
    np.testing.assert_allclose([box for *_, box in kept], boxes)


@pytest.mark.parametrize("between", [0, 200])
def test_an_overlap_of_exactly_the_threshold_stays_however_far_apart_the_scores(between):
    apart = [[1000 + 20 * index, 0, 10, 10] for index in range(between)]
    centred = np.array([[4, 5, 8, 10], *apart, [2, 5, 4, 10]], np.float32)
    scores, class_ids = -np.arange(between + 2.0), np.zeros(between + 2, np.int64)
    counts = [len(list(suppress(centred, scores, class_ids, iou))) for iou in (0.5, 0.4999999)]
    assert counts == [between + 2, between + 1]


@pytest.mark.parametrize("size", [(720, 1280), (1280, 720), (361, 640), (1083, 1921)])
def test_boxes_map_back_within_a_pixel(size):
    picture = np.zeros((*size, 3), np.uint8)
    picture[120:300, 210:540] = 255
    lit = letterbox(picture, (640, 640))[..., 0] / 255
    lit[lit == 114 / 255] = 0
    box = []
    for profile in (lit.max(axis=0), lit.max(axis=1)):
        box.append((np.average(np.arange(640) + 0.5, weights=profile), profile.sum()))
    (x, width), (y, height) = box
    found = find([x, y, width, height, 0.9, 0], size)
    np.testing.assert_allclose(found.boxes, [[210, 120, 540, 300]], atol=1)


def test_boxes_are_clipped_and_those_in_the_padding_dropped():
    found = find([[0, 160, 100, 100, 0.9, 0], [300, 50, 40, 40, 0.8, 0]], (320, 640))
    assert list(found) == [(0, "fire", pytest.approx(0.9), (0, 0, 50, 50))]


def test_an_anchor_gives_its_best_class_unless_all_are_asked_for():
    anchors = [[99, 99, 50, 50, 0.5, 0.6], [300, 300, 50, 50, 0.25, 0.3]]
    assert find(anchors).names == ["smoke", "smoke"]
    assert find(anchors, every_class=True).names == ["smoke", "fire", "smoke"]


def test_nothing_found():
    found = find([])
    assert (len(found), found.boxes.shape, list(found)) == (0, (0, 4), [])
    assert not np.asarray(found.draw()).any()


def test_fire_is_red_and_smoke_blue_whatever_their_ids():
    anchors = [[150, 300, 100, 200, 0.9, 0], [450, 300, 100, 200, 0, 0.8]]
    found = find(anchors, names=("Smoke", "fire"))
    drawn = found.draw()
    assert (drawn.getpixel((100, 300)), drawn.getpixel((400, 300))) == (BLUE, RED)
    assert not found.source.any()
    assert Image.open(io.BytesIO(found._repr_jpeg_())).size == (640, 640)


def test_other_classes_get_their_own_colours():
    colours = {class_colour(class_id, "other") for class_id in range(80)}
    assert len(colours - {RED, BLUE}) == 80


@pytest.mark.parametrize("size", [(1, 1), (2, 4000), (4000, 2), (90, 120), (1500, 2000)])
def test_labels_stay_inside_pictures_of_any_size(size):
    drawn = np.asarray(find([320, 320, 640, 640, 0.9, 0], size).draw())
    assert drawn.shape == (*size, 3)
    assert tuple(drawn[0, 0]) == RED
    if min(size) > 50:
        text_rows = np.flatnonzero((drawn[..., 1] > 128).any(axis=1))
        assert len(text_rows) >= max(7, size[0] / 60)
