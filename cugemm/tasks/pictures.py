"""The one loader of pictures: files, PIL images and arrays, as upright RGB bytes."""

import io
import os
from typing import IO, Any

import numpy as np
from PIL import ExifTags, Image, UnidentifiedImageError

from cugemm.errors import InputError

MAX_PIXELS = 2**28  # above a phone's 200 megapixels, and its RGB bytes still fit an int32 index

PictureSource = str | os.PathLike[str] | bytes | IO[bytes] | Image.Image | np.ndarray
"""A file by its path, as its bytes or opened; a PIL image; or a uint8 RGB array."""

_DLPACK_CUDA_DEVICES = (2, 13)  # kDLCUDA, kDLCUDAManaged
_TO_UPRIGHT = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
_ROWS_BECOME_COLUMNS = (5, 6, 7, 8)
_FIRST_ROW_COMES_LAST = (3, 4, 6, 7)
_OVERSHOOT = 0.1
_STRIP_PIXELS = 2**18
_SMALL_PIXELS = 2**20  # Up to this size, whole copies cost less time than strips.


def load_picture(source: PictureSource) -> np.ndarray:
    """The upright picture as C-contiguous uint8 RGB [height, width, 3].

    The result may be `source` itself. Alpha is dropped, as it is by the loaders that detectors
    are trained with.
    """
    if isinstance(source, np.ndarray):
        return _from_array(source)
    if is_on_gpu(source):
        return _from_array(_downloaded(source))
    if isinstance(source, Image.Image):
        name = getattr(source, "filename", "") or "the PIL image"
    elif isinstance(source, str | os.PathLike):
        name = os.fspath(source)
    elif isinstance(source, bytes | bytearray):
        source, name = io.BytesIO(source), "The picture's bytes"
    elif hasattr(source, "read") and not isinstance(source, io.TextIOBase):
        name = str(getattr(source, "name", "The open file"))
    else:
        raise InputError(
            "A picture is a path, a binary file or its bytes, a PIL image or a uint8 RGB array, "
            f"not {type(source).__name__}."
        )
    try:
        if isinstance(source, Image.Image):
            return _from_image(source, name)
        with Image.open(source) as image:
            return _from_image(image, name)
    except (InputError, MemoryError):
        raise
    except FileNotFoundError:
        raise InputError(f"{name}: no such file. Check the path.") from None
    except UnidentifiedImageError:
        raise _not_a_picture(name) from None
    except Image.DecompressionBombError:
        raise InputError(
            f"{name}: more pixels than Pillow allows. "
            "Scale it down, or raise PIL.Image.MAX_IMAGE_PIXELS."
        ) from None
    except Exception as error:  # Pillow's decoders raise many types on damaged data.
        if isinstance(error, OSError) and error.strerror:
            raise InputError(f"{name}: {error.strerror}. Give a readable picture file.") from None
        raise InputError(
            f"{name}: the picture is truncated or damaged ({error}). Copy or save it again."
        ) from None


def as_rgb(
    array: Any, *, bgr: bool = False, channels_first: bool = False, white: float | None = None
) -> np.ndarray:
    """An array of a declared kind as the uint8 RGB [height, width, 3] that `predict` takes.

    `bgr` is OpenCV's order of colours, and `channels_first` PyTorch's layout. `white` is the value
    of full brightness, such as 1.0 or 65535; every type but uint8 needs it.
    """
    pixels = np.asarray(array)
    if channels_first and pixels.ndim == 3:
        pixels = np.moveaxis(pixels, 0, -1)
    if bgr and pixels.ndim == 3:
        pixels = pixels[..., 2::-1] if pixels.shape[2] in (3, 4) else pixels
    if white is not None and pixels.size and pixels.dtype.kind in "buif":
        lowest, highest = float(pixels.min()), float(pixels.max())
        # Filters overshoot a little. Much more than that is another range.
        if not (
            white > 0 and -_OVERSHOOT * white <= lowest and highest <= (1 + _OVERSHOOT) * white
        ):
            raise InputError(
                f"The array's values run from {lowest:g} to {highest:g}, not from 0 to {white!r}. "
                "Give its true white, and undo any mean and deviation."
            )
        pixels = np.rint(np.multiply(pixels, 255 / white, dtype=np.float32))
        pixels = pixels.clip(0, 255).astype(np.uint8)
    return _from_array(pixels)


def is_on_gpu(array: Any) -> bool:
    if isinstance(array, np.ndarray) or not hasattr(array, "__dlpack_device__"):
        return False
    return array.__dlpack_device__()[0] in _DLPACK_CUDA_DEVICES


def check_gpu_picture(array: Any) -> None:
    """Nothing converts a picture on the GPU. Its element type is the back end's to check."""
    if len(array.shape) != 3 or array.shape[2] != 3:
        raise InputError(
            f"A picture on the GPU must be [height, width, 3] in RGB order, not "
            f"{list(array.shape)}. Move the channels last, and give several pictures as a list."
        )
    _check_size("The picture array", array.shape[1], array.shape[0])


def _downloaded(array: Any) -> np.ndarray:
    try:
        return np.from_dlpack(array, device="cpu")
    except (TypeError, BufferError, RuntimeError) as error:
        raise InputError(
            f"NumPy cannot read this GPU array ({error}). Copy it to the host first."
        ) from None


def _not_a_picture(name: str) -> InputError:
    return InputError(f"{name}: not a picture that can be read. Use JPEG, PNG, WebP, TIFF or BMP.")


def _check_size(name: str, width: int, height: int) -> None:
    if not 0 < width * height <= MAX_PIXELS:
        raise InputError(
            f"{name}: {width}x{height} is outside the limit of 1 to {MAX_PIXELS:,} pixels. "
            "Resize it."
        )


def _from_image(image: Image.Image, name: str) -> np.ndarray:
    if image.format == "EPS":  # Pillow would hand it to Ghostscript, which executes it.
        raise _not_a_picture(name)
    _check_size(name, *image.size)
    if getattr(image, "tile", None) and getattr(image, "fp", None) is None:
        raise InputError(f"{name}: the image was closed before it was read. Give its path.")
    image.load()  # This turns a TIFF upright and drops its tag, so read the tag afterwards.
    try:
        orientation = image.getexif().get(ExifTags.Base.Orientation, 1)
    except (SyntaxError, ValueError):  # Viewers show a picture with broken EXIF as it is stored.
        orientation = 1
    if image.mode.startswith(("I", "F")):
        image = _to_eight_bits(image, name)
    if image.mode == "P" and "transparency" in image.info:  # Pillow warns on the direct way.
        image = image.convert("RGBA")
    return _upright_rgb(image, orientation)


def _upright_rgb(image: Image.Image, orientation: int) -> np.ndarray:
    """In strips: converting, turning and exporting would each copy the whole picture."""
    width, height = image.size
    if image.mode == "RGB" and orientation not in _TO_UPRIGHT and width * height <= _SMALL_PIXELS:
        return np.array(image)
    is_sideways = orientation in _ROWS_BECOME_COLUMNS
    pixels = np.empty((width, height, 3) if is_sideways else (height, width, 3), np.uint8)
    rows = max(1, _STRIP_PIXELS // width)
    for top in range(0, height, rows):
        bottom = min(top + rows, height)
        strip = image.crop((0, top, width, bottom))
        if strip.mode != "RGB":
            strip = strip.convert("RGB")
        if orientation in _TO_UPRIGHT:
            strip = strip.transpose(_TO_UPRIGHT[orientation])
        start = height - bottom if orientation in _FIRST_ROW_COMES_LAST else top
        place = slice(start, start + bottom - top)
        pixels[(slice(None), place) if is_sideways else place] = np.asarray(strip)
    return pixels


def _to_eight_bits(gray: Image.Image, name: str) -> Image.Image:
    """Keep the high byte, as Pillow does for 16-bit colour; its own gray conversion clips."""
    # Pillow opens 16-bit PGM, and 16-bit PNG before 10.3, in its 32-bit mode.
    if not (gray.mode.startswith("I;16") or (gray.mode == "I" and gray.format in ("PNG", "PPM"))):
        raise InputError(
            f"{name}: signed, 32-bit and float pixels have no agreed white. "
            "Convert it to unsigned 8 or 16 bits."
        )
    tags = getattr(gray, "tag_v2", {})
    (bits, *_) = tags.get(ExifTags.Base.BitsPerSample, (16,))
    pixels = (np.asarray(gray) >> (bits - 8)).astype(np.uint8)
    # Scanners may store white as zero, which Pillow undoes only up to 8 bits.
    is_inverted = tags.get(ExifTags.Base.PhotometricInterpretation) == 0
    return Image.fromarray(~pixels if is_inverted else pixels)


def _from_array(array: np.ndarray) -> np.ndarray:
    if array.dtype != np.uint8:
        raise InputError(
            f"A picture array must be uint8, 0 to 255: the range of {array.dtype} is ambiguous. "
            "Declare it with cugemm.as_rgb(array, white=...), or give a tensor to Session.run."
        )
    pixels = array[..., None] if array.ndim == 2 else array
    if pixels.ndim != 3 or pixels.shape[2] not in (1, 3, 4):
        raise InputError(
            f"A picture array must be [height, width, 3] in RGB order, not {list(array.shape)}. "
            "Move the channels last, as cugemm.as_rgb can, and give several pictures as a list."
        )
    _check_size("The picture array", pixels.shape[1], pixels.shape[0])
    if pixels.shape[2] == 3 and pixels.flags.c_contiguous:
        return np.asarray(pixels)
    # NumPy copies whole planes several times faster than runs of three bytes.
    rgb = np.empty((*pixels.shape[:2], 3), np.uint8)
    for channel in range(3):
        rgb[..., channel] = pixels[..., channel % pixels.shape[2]]
    return rgb
