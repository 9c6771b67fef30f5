"""Saving a labelled picture, and showing it in a notebook."""

import io
import os
from abc import ABC, abstractmethod
from pathlib import Path

from PIL import Image

from cugemm.errors import InputError
from cugemm.files import atomic_write
from cugemm.tasks.pictures import MAX_PIXELS

SAVED_FORMATS = {
    ".jpg": "JPEG",
    ".jpeg": "JPEG",
    ".png": "PNG",
    ".webp": "WEBP",
    ".bmp": "BMP",
    ".tif": "TIFF",
    ".tiff": "TIFF",
}
_NOTEBOOK_SIDE = 1280


def saved_format(path: Path) -> str:
    """Pillow's name for the format that the extension asks for."""
    if (suffix := path.suffix.lower()) not in SAVED_FORMATS:
        raise InputError(f"{path}: not a picture's name. End it in {', '.join(SAVED_FORMATS)}.")
    return SAVED_FORMATS[suffix]


def save_picture(image: Image.Image, path: Path) -> None:
    kind = saved_format(path)
    options = {"JPEG": {"quality": 92}, "WEBP": {"quality": 92}, "PNG": {"compress_level": 1}}
    if max(image.size) > {"JPEG": 65500, "WEBP": 16383}.get(kind, MAX_PIXELS):
        raise InputError(f"{path}: the picture is too long for {kind}. Save it as .png.")
    with atomic_write(path) as file:
        image.save(file, kind, **options.get(kind, {}))


def shrunk(image: Image.Image, longest: int) -> Image.Image:
    """With no side over `longest`. Pillow's `thumbnail` can leave a thin picture no rows."""
    ratio = min(1, longest / max(image.size))
    width, height = (max(1, round(side * ratio)) for side in image.size)
    return image.resize((width, height), reducing_gap=2)


class Drawable(ABC):
    """A result that can be saved as a labelled picture, and shows as one in a notebook."""

    @abstractmethod
    def draw(self) -> Image.Image: ...

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the labelled picture, in the format that the extension names."""
        save_picture(self.draw(), Path(path))

    def _repr_jpeg_(self) -> bytes | None:
        image, data = shrunk(self.draw(), _NOTEBOOK_SIDE), io.BytesIO()
        image.save(data, "JPEG", quality=90)
        return data.getvalue()
