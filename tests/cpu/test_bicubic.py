import numpy as np
import pytest
from PIL import Image

from cugemm.runtime.cpu.bicubic import resize


@pytest.mark.parametrize("largest", [6, 40, 400])
def test_any_part_at_any_size_has_pillows_bytes(largest):
    random = np.random.default_rng(largest)
    for case in range(100):
        shape, size = random.integers(1, largest, 2), tuple(random.integers(1, 70, 2).tolist())
        picture = random.integers(0, 256, (*shape, 3), np.uint8)
        if case % 3 == 0:  # The filter overshoots most between black and white.
            picture = np.where(picture > 127, 255, 0).astype(np.uint8)
        margins = random.uniform(0, 0.4, (2, 2)) * (case % 2)
        (top, bottom), (left, right) = (abs(margins - (0, 1)) * shape[:, None]).tolist()
        # A pass at a time, since Pillow's versions order them differently.
        image, bicubic = Image.fromarray(picture), Image.Resampling.BICUBIC
        image = image.resize((size[1], image.height), bicubic, (left, 0, right, image.height))
        expected = image.resize(size[::-1], bicubic, (0, top, size[1], bottom))
        resized = resize(picture, size, (top, bottom), (left, right))
        np.testing.assert_array_equal(resized, expected, err_msg=f"{shape} to {size}")
