import random
from contextlib import nullcontext
from fractions import Fraction

import av
import cv2
import numpy as np
import pytest

from cugemm.errors import InputError
from cugemm.tasks.addresses import hide_passwords, public_address
from cugemm.tasks.alarm import Alarm
from cugemm.tasks.recording import RECORDED_FORMATS, record
from cugemm.tasks.video import open_file, read_video, spread_frames
from tests.small_models import scene
from tests.videos import RATE, grays, number_of, write_video


@pytest.mark.parametrize(
    ("name", "codec"),
    [
        ("a.mp4", "libx264"),
        ("a.mkv", "libx264"),
        ("a.avi", "libx264"),
        ("a.avi", "mjpeg"),
        ("a.ts", "libx264"),
        ("a.h264", "libx264"),
        ("a.flv", "libx264"),
        ("a.mpg", "mpeg2video"),
        ("a.wmv", "wmv2"),
        ("a.webm", "libvpx-vp9"),
        ("50% é:1.MOV", "libx264"),
    ],
)
def test_every_frame_comes_in_order_with_its_time(tmp_path, name, codec):
    frames = list(read_video(write_video(tmp_path / name, grays(30), codec)))
    assert [each.number for each in frames] == list(range(30))
    assert [number_of(each.picture()) for each in frames] == list(range(30))
    assert [each.time for each in frames] == pytest.approx(np.arange(30) / RATE, abs=1e-3)


def test_uneven_times_are_kept(tmp_path):
    times_ms = [500, 540, 545, 1500, 1540]
    frames = read_video(write_video(tmp_path / "a.mkv", grays(5), times_ms=times_ms))
    assert [1000 * each.time + 500 for each in frames] == pytest.approx(times_ms)


def test_times_keep_rising_through_joined_recordings(tmp_path):
    path = write_video(tmp_path / "a.ts", grays(10))
    path.write_bytes(2 * path.read_bytes())
    with open_file(path) as video:
        assert [each.time for each in video.frames()] == pytest.approx(np.arange(20) / RATE)


@pytest.mark.parametrize("mirrored", [False, True])
@pytest.mark.parametrize("degrees", [0, 90, 180, 270])
def test_frames_are_upright(tmp_path, degrees, mirrored):
    def turn(track):
        track.set_display_rotation(degrees, hflip=mirrored)

    stored = scene(0, (48, 64))
    path = write_video(tmp_path / "a.mp4", [stored], "ffv1", prepare=turn)
    upright = np.rot90(stored, degrees // 90)[:, :: -1 if mirrored else 1]
    np.testing.assert_array_equal(next(read_video(path)).picture(), upright)
    np.testing.assert_array_equal(next(spread_frames(path, 1)), upright)
    if not mirrored:
        np.testing.assert_array_equal(cv2.VideoCapture(str(path)).read()[1][..., ::-1], upright)


@pytest.mark.parametrize(("colorspace", "color_range"), [(1, 1), (1, 2), (5, 1), (5, 2)])
def test_colours_follow_the_files_matrix_and_range(tmp_path, colorspace, color_range):
    colour = np.array([230, 90, 20])
    red, blue = (0.2126, 0.0722) if colorspace == 1 else (0.299, 0.114)
    luma = colour @ [red, 1 - red - blue, blue]
    chroma = np.array([(colour[2] - luma) / (1 - blue), (colour[0] - luma) / (1 - red)]) / 2
    if color_range == 1:
        luma, chroma = 16 + luma * 219 / 255, chroma * 224 / 255
    planes = np.repeat(np.rint([luma] * 4 + [*(chroma + 128)]), 256).astype(np.uint8)
    with av.open(tmp_path / "a.mkv", "w") as file:
        track = file.add_stream("ffv1", RATE)
        frame = av.VideoFrame.from_ndarray(planes.reshape(48, 32), "yuv420p")
        for each in (track.codec_context, frame):
            each.colorspace, each.color_range = colorspace, color_range
        track.codec_context.width = track.codec_context.height = 32
        file.mux([*track.encode(frame), *track.encode(None)])
    assert np.abs(next(read_video(tmp_path / "a.mkv")).picture() - colour).max() <= 3


@pytest.mark.parametrize("size", [(48, 64), (45, 63)])
@pytest.mark.parametrize("suffix", RECORDED_FORMATS)
def test_a_recording_keeps_frames_times_colours_and_shape(tmp_path, suffix, size):
    times = [0, 0.04, 0.05, 0.5, 2.0]
    colours = [(230, 20, 20), (20, 230, 20), (20, 20, 230), (0, 0, 0), (255, 255, 255)]
    with record(path := tmp_path / f"a{suffix}", Fraction(RATE), Fraction(4, 3)) as recording:
        for colour, time_s in zip(colours, times, strict=True):
            recording.add(np.full((*size, 3), colour, np.uint8), time_s)
    with open_file(path) as video:
        frames = list(video.frames())
        video.check_whole()
        assert video.pixel_aspect == pytest.approx(4 / 3, rel=0.01)
    assert [each.time for each in frames] == pytest.approx(times, abs=1e-3)
    for frame, colour in zip(frames, colours, strict=True):
        assert frame.picture().shape == (*size, 3)
        assert np.abs(np.median(frame.picture(), axis=(0, 1)) - colour).max() <= 6


@pytest.mark.parametrize("name", ["a.mp4", "a.mkv", "a.avi"])
def test_a_cut_file_gives_its_frames_and_then_an_error(tmp_path, name):
    pictures = [scene(seed, (48, 64)) for seed in range(60)]
    path = write_video(tmp_path / name, pictures)
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])
    frames = []
    with pytest.raises(InputError, match="Copy it again"):
        frames.extend(read_video(path))
    assert 15 < len(frames) < 45


@pytest.mark.parametrize("lost", ["start", "middle"])
def test_a_hole_is_an_error_but_a_late_start_is_not(tmp_path, lost):
    def short_groups(track):
        track.codec_context.gop_size = 10

    pictures = [scene(seed // 10) for seed in range(60)]
    path = write_video(tmp_path / "a.ts", pictures, prepare=short_groups)
    data, frames = path.read_bytes(), []
    middle = len(data) // 376 * 188
    path.write_bytes(data[middle:] if lost == "start" else data[:middle] + data[middle + 940 :])
    with nullcontext() if lost == "start" else pytest.raises(InputError, match="damaged"):
        frames.extend(read_video(path))
    assert len(frames) >= 20


@pytest.mark.parametrize(
    ("name", "codec"), [("a.mkv", "libx264"), ("a.webm", "libvpx-vp9"), ("a.avi", "mjpeg")]
)
def test_frames_that_the_demuxer_passes_over_are_an_error(tmp_path, name, codec):
    def short_groups(track):
        track.codec_context.gop_size = 10

    times_ms = [40 * number + 6000 * (number >= 30) for number in range(40)]  # a new cluster
    path = write_video(tmp_path / name, grays(40), codec, times_ms=times_ms, prepare=short_groups)
    assert len(list(read_video(path))) == 40  # A pause is no damage.
    with open_file(path) as video:
        start = [packet.pos for packet in video.packets()][15]
    data = path.read_bytes()
    header = start - (8 if codec == "mjpeg" else 2)
    path.write_bytes(data[:header] + bytes(2) + data[header + 2 :])
    for _ in range(2):  # PyAV hides a message that repeats the last.
        with pytest.raises(InputError, match="Copy it again"):
            list(read_video(path))
    assert av.logging.get_level() is None


def test_a_playlist_in_disguise_reads_no_other_file(tmp_path):
    other = write_video(tmp_path / "other.ts", grays(5))
    (tmp_path / "a.mp4").write_text(f"ffconcat version 1.0\nfile {other.name}\n")
    with pytest.raises(InputError, match="cannot read this video"):
        list(read_video(tmp_path / "a.mp4"))


@pytest.mark.parametrize("limit", [4, 50])
def test_calibration_frames_are_spread(tmp_path, limit):
    path = write_video(tmp_path / "a.mp4", grays(40))
    expected = [0, 10, 20, 30] if limit == 4 else list(range(40))
    assert list(map(number_of, spread_frames(path, limit))) == expected


@pytest.mark.parametrize(
    ("address", "shown"),
    [
        ("rtsp://camera.test:554/live", "rtsp://camera.test:554/live"),
        ("rtsp://admin:secret@camera.test/live", "rtsp://***@camera.test/live"),
        ("rtsp://admin:s@e/c#r?et@camera.test/live", "rtsp://***@camera.test/live"),
        ("rtsp://admin:secret==@camera.test/live", "rtsp://***@camera.test/live"),
        ("http://camera.test/a.cgi?user=admin&pwd=secret", "http://camera.test/a.cgi?user=***"),
        ("http://camera.test/a.cgi?pwd=sec@ret", "http://***"),
        ("http://camera.test/a?secret", "http://camera.test/a?***"),
        ("rtsp://camera.test/user=a_password=secret_1.sdp", "rtsp://camera.test/user=***"),
        ("rtmp://camera.test/live/secret", "rtmp://camera.test/live/***"),
        ("rtsp:/admin:secret@camera.test/live", "rtsp:/***@camera.test/live"),
        ("admin:secret@camera.test/live", "***@camera.test/live"),
    ],
)
def test_passwords_are_hidden_wherever_they_stand(address, shown):
    assert public_address(address) == public_address(shown) == shown
    assert hide_passwords(f"Error: {address}: no such file.") == f"Error: {shown}: no such file."


def test_other_text_is_not_taken_for_an_address():
    text = r"C:\photos\a@2x.png: width=3 at 12:30, see me@example.test"
    assert hide_passwords(text) == text


@pytest.mark.parametrize("seed", range(20))
def test_alarms_agree_with_counting_the_window(seed):
    generator = random.Random(seed)
    window = generator.randint(1, 8)
    needed = generator.randint(1, window)
    alarm, history, raised = Alarm(needed, window), [], set()
    for _ in range(300):
        if generator.random() < 0.03:
            alarm.interrupt()
            history = []
        history.append([each for each in (0, 0, 1, 2) if generator.random() < 0.2 * (each + 1)])
        expected = []
        for class_id in range(3):
            seen = sum(class_id in each for each in history[-window:])
            if class_id not in raised and seen >= needed:
                expected.append(("alarm", class_id, seen))
            elif class_id in raised and not seen and len(history) >= window:
                expected.append(("clear", class_id, 0))
        raised ^= {class_id for _, class_id, _ in expected}
        assert alarm.update(history[-1]) == expected
