import cv2
import numpy as np

from cugemm.kernels.letterbox import PAD_PIXEL, letterbox


def with_opencv(picture, size):
    ratio = min(size[0] / picture.shape[0], size[1] / picture.shape[1])
    height, width = (max(1, round(side * ratio)) for side in picture.shape[:2])
    top, left = round((size[0] - height) / 2 - 0.1), round((size[1] - width) / 2 - 0.1)
    resized = cv2.resize(picture, (width, height), interpolation=cv2.INTER_LINEAR)
    pads = [(top, size[0] - height - top), (left, size[1] - width - left), (0, 0)]
    return np.pad(resized, pads, constant_values=PAD_PIXEL)


def test_matches_opencv():
    random = np.random.default_rng(0)
    sizes = [(1, 1), (2, 4000), (96, 128), (192, 256), (1080, 1920)]
    for size in sizes + random.integers(2, 500, (30, 2)).tolist():
        picture = random.integers(0, 256, (*size, 3), np.uint8)
        assert np.array_equal(letterbox(picture, (96, 128)), with_opencv(picture, (96, 128))), size
