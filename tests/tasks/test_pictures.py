import io

import cv2
import numpy as np
import pytest
from PIL import Image

from cugemm.errors import InputError
from cugemm.tasks import pictures
from cugemm.tasks.finding import find_pictures
from cugemm.tasks.pictures import as_rgb, load_picture
from cugemm.tasks.saving import save_picture

RGB = np.random.default_rng(0).integers(0, 256, (24, 40, 3), np.uint8)
GRAY = RGB[..., 0]
GRAY_TWIN = np.dstack([GRAY] * 3)
# What a camera stores for each orientation tag, given the upright picture.
STORED = {
    1: RGB,
    2: RGB[:, ::-1],
    3: RGB[::-1, ::-1],
    4: RGB[::-1],
    5: RGB.transpose(1, 0, 2),
    6: np.rot90(RGB),
    7: RGB[::-1, ::-1].transpose(1, 0, 2),
    8: np.rot90(RGB, -1),
}


@pytest.mark.parametrize("suffix", [".png", ".webp", ".tif"])
@pytest.mark.parametrize("orientation", STORED)
def test_orientation_is_applied_once_however_the_picture_arrives(
    tmp_path, monkeypatch, orientation, suffix
):
    monkeypatch.setattr(pictures, "_STRIP_PIXELS", 280)  # several strips, and a short last one
    exif = Image.Exif()
    exif[0x0112] = orientation
    path = tmp_path / f"picture{suffix}"
    Image.fromarray(STORED[orientation]).save(path, exif=exif, lossless=True)
    with Image.open(path) as opened, Image.open(io.BytesIO(path.read_bytes())) as in_memory:
        for source in (path, str(path), opened, opened, in_memory, opened.convert("RGBA")):
            np.testing.assert_array_equal(load_picture(source), RGB)
    with path.open("rb") as file:
        for source in (file, file, path.read_bytes()):
            np.testing.assert_array_equal(load_picture(source), RGB)


def test_sixteen_bit_white_may_be_zero(tmp_path):
    Image.fromarray(~GRAY * np.uint16(257)).save(tmp_path / "scan.tif", tiffinfo={262: 0})
    np.testing.assert_array_equal(load_picture(tmp_path / "scan.tif"), GRAY_TWIN)


def test_an_image_that_was_closed_unread_is_not_called_damaged(tmp_path):
    Image.fromarray(RGB).save(tmp_path / "a.png")
    with Image.open(tmp_path / "a.png") as image:
        pass
    with pytest.raises(InputError, match="closed before it was read"):
        load_picture(image)


@pytest.mark.parametrize(
    ("array", "declared"),
    [
        (RGB[..., ::-1], {"bgr": True}),
        (np.dstack([RGB[..., ::-1], GRAY]), {"bgr": True}),
        (RGB * np.uint16(257), {"white": 65535}),
        (np.float16(RGB / 255).transpose(2, 0, 1), {"channels_first": True, "white": 1}),
    ],
)
def test_other_arrays_are_taken_once_they_are_declared(array, declared):
    np.testing.assert_array_equal(as_rgb(array, **declared), RGB)


@pytest.mark.parametrize(
    ("array", "white"), [(RGB / 255, None), (RGB / 1, 1), (RGB / 128 - 1, 1), (RGB * np.nan, 1)]
)
def test_a_range_is_never_guessed(array, white):
    with pytest.raises(InputError, match="white"):
        as_rgb(array, white=white)


def test_broken_exif_leaves_the_picture_as_stored(tmp_path):
    Image.fromarray(RGB).save(tmp_path / "a.png", exif=b"Exif\0\0not a TIFF header")
    np.testing.assert_array_equal(load_picture(tmp_path / "a.png"), RGB)


def test_real_formats_match_opencv(shared):
    paths = find_pictures(shared / "data/formats")
    assert len(paths) == 46
    for path in paths:
        twin = path.with_suffix(".png") if "cmyk" in path.name else path
        difference = load_picture(path).astype(np.int16) - cv2.imread(str(twin))[..., ::-1]
        assert np.abs(difference).mean() <= (1 if path.suffix == ".jpg" else 0), path


@pytest.mark.parametrize("suffix", [".png", ".tif", ".pgm"])
def test_sixteen_bit_gray_is_scaled(tmp_path, suffix):
    cv2.imwrite(str(tmp_path / f"deep{suffix}"), GRAY.astype(np.uint16) * 257)
    np.testing.assert_array_equal(load_picture(tmp_path / f"deep{suffix}"), GRAY_TWIN)


@pytest.mark.parametrize("suffix", [".png", ".tif"])
def test_sixteen_bit_colour_is_scaled(tmp_path, suffix):
    cv2.imwrite(str(tmp_path / f"deep{suffix}"), RGB[..., ::-1].astype(np.uint16) * 257)
    np.testing.assert_array_equal(load_picture(tmp_path / f"deep{suffix}"), RGB)


@pytest.mark.filterwarnings("error")
def test_other_modes_match_their_rgb_twin(tmp_path):
    image = Image.fromarray(RGB)
    for mode, twin in (("RGBA", RGB), ("CMYK", RGB)):
        np.testing.assert_array_equal(load_picture(image.convert(mode)), twin)
    np.testing.assert_array_equal(load_picture(Image.fromarray(GRAY).convert("LA")), GRAY_TWIN)
    palette = image.quantize(16)
    palette.save(tmp_path / "palette.png", transparency=bytes(range(0, 256, 16)))
    np.testing.assert_array_equal(load_picture(tmp_path / "palette.png"), palette.convert("RGB"))


def test_arrays_come_out_contiguous_rgb():
    for array, twin in [
        (RGB, RGB),
        (RGB[::2, :, ::-1], RGB[::2, :, ::-1]),
        (np.dstack([RGB, GRAY]), RGB),
        (GRAY, GRAY_TWIN),
        (GRAY[..., None], GRAY_TWIN),
    ]:
        picture = load_picture(array)
        np.testing.assert_array_equal(picture, twin)
        assert picture.flags.c_contiguous


@pytest.mark.parametrize(
    ("source", "message"),
    [
        (RGB / 255, "ambiguous"),
        (RGB.astype(np.uint16), "ambiguous"),
        (RGB.transpose(2, 0, 1), "channels last"),
        (RGB[None], "as a list"),
        (RGB[:0], "limit"),
        (Image.fromarray(GRAY).convert("F"), "no agreed white"),
        (Image.fromarray(GRAY).convert("I"), "no agreed white"),
        (None, "not NoneType"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_ambiguous_pixels_are_refused(source, message):
    with pytest.raises(InputError, match=message):
        load_picture(source)


def test_bad_files_are_named(tmp_path):
    for suffix in (".jpg", ".png"):
        Image.fromarray(RGB).save(tmp_path / f"cut{suffix}")
        data = (tmp_path / f"cut{suffix}").read_bytes()
        (tmp_path / f"cut{suffix}").write_bytes(data[:-200])
    (tmp_path / "empty.jpg").touch()
    Image.fromarray(RGB).save(tmp_path / "postscript.jpg", "EPS")
    for name, message in [
        ("cut.jpg", "truncated"),
        ("cut.png", "truncated"),
        ("empty.jpg", "not a picture"),
        ("postscript.jpg", "not a picture"),
        ("missing.jpg", "no such file"),
    ]:
        with pytest.raises(InputError, match=f"{name}: .*{message}"):
            load_picture(tmp_path / name)


def test_too_many_pixels_are_refused_from_the_header(tmp_path, monkeypatch):
    (tmp_path / "huge.ppm").write_bytes(b"P6 20000 20000 255 ")
    with pytest.raises(InputError, match="more pixels than Pillow allows"):
        load_picture(tmp_path / "huge.ppm")
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", None)
    with pytest.raises(InputError, match=f"20000x20000 .*{pictures.MAX_PIXELS:,}"):
        load_picture(tmp_path / "huge.ppm")


def test_folders_give_visible_pictures_in_order_and_survive_link_loops(tmp_path):
    wanted = ["B.JPG", "a b.png", "sub/火.webp"]
    for name in [*wanted, "B_pred.JPG", "._B.JPG", ".cache/c.jpg", "notes.txt"]:
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).touch()
    (tmp_path / "sub/loop").symlink_to(tmp_path)
    assert find_pictures(tmp_path) == [tmp_path / name for name in wanted]
    assert find_pictures(tmp_path / "B_pred.JPG") == [tmp_path / "B_pred.JPG"]


def test_a_folder_without_pictures_is_an_error(tmp_path):
    with pytest.raises(InputError, match="no pictures in this folder"):
        find_pictures(tmp_path)


def test_saving_refuses_what_the_format_cannot_hold(tmp_path):
    with pytest.raises(InputError, match="too long for WEBP"):
        save_picture(Image.new("RGB", (20000, 1)), tmp_path / "long.webp")
    assert not list(tmp_path.iterdir())
