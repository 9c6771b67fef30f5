"""Boxes and labels on a picture."""

import colorsys
import math
from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from cugemm.tasks.boxes import Box

Colour = tuple[int, int, int]
Words = list[Image.Image]

_NAMED_COLOURS = {"fire": (255, 0, 0), "smoke": (0, 0, 255)}
_GOLDEN_RATIO = 0.618034  # Steps of this size keep neighbouring classes far apart in hue.
_RUNNER_UP_COLOUR = (50, 50, 50)
_SMALLEST_TEXT_PIXELS = 11
_MOST_LETTERS = 200  # of a name, which then spans any picture
_TALL_TEXT = "Aly"


def class_colour(class_id: int, name: str) -> Colour:
    """Red for fire, blue for smoke, and a palette of other hues for the rest."""
    if named := _NAMED_COLOURS.get(name.strip().casefold()):
        return named
    degrees = 25 + (0.45 + class_id * _GOLDEN_RATIO) % 1 * 235
    degrees += 70 if degrees > 200 else 0  # Skip the blues.
    red, green, blue = colorsys.hsv_to_rgb(degrees / 360, 0.9, (0.95, 0.75)[class_id // 5 % 2])
    return (round(red * 255), round(green * 255), round(blue * 255))


def draw_boxes(image: Image.Image, found: Sequence[tuple[int, str, float, Box]]) -> None:
    """Draw (class id, name, score, box) items in place, the first on top."""
    pen, draw = _Pen.of(image), ImageDraw.Draw(image)
    for class_id, name, _, (x1, y1, x2, y2) in reversed(found):
        corners = (round(x1), round(y1), max(round(x1), x2 - 1), max(round(y1), y2 - 1))
        draw.rectangle(corners, outline=class_colour(class_id, name), width=pen.line)

    # Labels come last, so that no box crosses one.
    height = pen.label_height
    labels: list[tuple[Box, Words, Colour]] = []
    taken = np.zeros((image.height // pen.line + 1, image.width // pen.line + 1), bool)

    def cells(place: Box) -> np.ndarray:
        left, top, right, bottom = (int(at) // pen.line for at in place)
        return taken[top:bottom, left:right]

    for class_id, name, score, (x1, y1, _, y2) in found:
        words = pen.words(name, score)
        width = pen.label_width(words)
        left = max(0, min(round(x1), image.width - width))
        above, inside, below = round(y1) - height, round(y1), round(y2)
        # Inside a small box, a label would hide the object.
        tops = (above, inside, below) if y2 - y1 > 4 * height else (above, below, inside)
        places = [(left, top, left + width, top + height) for top in tops]
        places = [each for each in places if each[1] >= 0 and each[3] <= image.height]
        free = (each for each in places if not cells(each).any())
        place = next(free, places[0] if places else (left, 0, left + width, height))
        cells(place).fill(True)
        labels.append((place, words, class_colour(class_id, name)))
    for label in reversed(labels):
        pen.draw_label(draw, *label)


def draw_guesses(image: Image.Image, guesses: Sequence[tuple[int, str, float]]) -> None:
    """Write (class id, name, score) items down the top left corner, in place."""
    pen, draw = _Pen.of(image), ImageDraw.Draw(image)
    for row, (class_id, name, score) in enumerate(guesses):
        words, top = pen.words(name, score), row * pen.label_height
        colour = _RUNNER_UP_COLOUR if row else class_colour(class_id, name)
        pen.draw_label(
            draw, (0, top, pen.label_width(words), top + pen.label_height), words, colour
        )


class _Pen(NamedTuple):
    line: int  # its width, which is also a label's margin
    text_size: int

    @classmethod
    def of(cls, image: Image.Image) -> "_Pen":
        """Sized by area, so that pictures look the same once fitted to a screen."""
        side = math.sqrt(image.width * image.height)
        return cls(max(2, round(side / 280)), max(_SMALLEST_TEXT_PIXELS, round(side / 40)))

    @property
    def label_height(self) -> int:
        return _lettering("", self.text_size).height

    def words(self, name: str, score: float) -> Words:
        texts = (" ".join(name.split())[:_MOST_LETTERS], f" {score:.2f}")
        return [_lettering(text, self.text_size) for text in texts]

    def label_width(self, words: Words) -> int:
        return sum(word.width for word in words) + 2 * self.line

    def draw_label(
        self, draw: ImageDraw.ImageDraw, place: Box, words: Words, colour: Colour
    ) -> None:
        is_light = 0.299 * colour[0] + 0.587 * colour[1] + 0.114 * colour[2] > 125
        draw.rectangle(place, fill=colour)
        left, top = int(place[0]) + self.line, int(place[1])
        for word in words:
            draw.bitmap((left, top), word, "black" if is_light else "white")
            left += word.width


@lru_cache(maxsize=256)
def _lettering(text: str, size: int) -> Image.Image:
    """A mask as high as a label. Names and scores recur, and are slow to typeset."""
    font, margin = _font(size), size // 7 + 1
    _, top, _, bottom = font.getbbox(_TALL_TEXT)
    mask = Image.new("L", (math.ceil(font.getlength(text)), round(bottom - top) + 2 * margin))
    ImageDraw.Draw(mask).text((0, margin - top), text, 255, font)
    return mask


_font = lru_cache(maxsize=16)(ImageFont.load_default)
