"""Writing pictures as a video."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from fractions import Fraction
from pathlib import Path
from typing import Any

import numpy as np

from cugemm.files import atomic_write
from cugemm.tasks.video import import_av

# Encoding shares the cores with the network, so these are the fast presets.
_H264 = ("libx264", {"preset": "ultrafast", "crf": "23"})
_VP9 = ("libvpx-vp9", {"deadline": "realtime", "cpu-used": "8", "crf": "32", "b": "0"})
RECORDED_FORMATS = {
    ".mp4": ("mp4", *_H264),
    ".mov": ("mov", *_H264),
    ".mkv": ("matroska", *_H264),
    ".webm": ("webm", *_VP9),
}
_TICKS_PER_S = 90_000
_MKV_TICK = _TICKS_PER_S // 1000  # Matroska counts milliseconds, and two frames cannot share one.
_BT709 = 1
_LIMITED_RANGE = 1


class Recording:
    def __init__(self, container: Any, track: Any, pixel_aspect: Fraction) -> None:
        self._container, self._track, self._pixel_aspect = container, track, pixel_aspect
        self._last_tick: int | None = None

    def add(self, picture: np.ndarray, time_s: float) -> None:
        """`picture` is uint8 RGB [height, width, 3], and is scaled to the size of the first."""
        from av import VideoFrame

        encoder, tick = self._track.codec_context, round(time_s * _TICKS_PER_S)
        if self._last_tick is None:
            encoder.height, encoder.width = picture.shape[:2]
            # Every player shows 4:2:0, but it cannot have an odd side.
            encoder.pix_fmt = "yuv444p" if encoder.height % 2 or encoder.width % 2 else "yuv420p"
            encoder.colorspace, encoder.color_range = _BT709, _LIMITED_RANGE
            encoder.time_base = Fraction(1, _TICKS_PER_S)
            encoder.sample_aspect_ratio = self._pixel_aspect
            encoder.thread_type = "FRAME"
        else:
            tick = max(tick, self._last_tick + _MKV_TICK)
        frame = VideoFrame.from_ndarray(picture, "rgb24").reformat(
            encoder.width,
            encoder.height,
            encoder.pix_fmt,
            dst_colorspace=_BT709,
            dst_color_range=_LIMITED_RANGE,
        )
        frame.pts, frame.time_base = tick, Fraction(1, _TICKS_PER_S)
        self._last_tick = tick
        self._container.mux(self._track.encode(frame))


@contextmanager
def record(path: Path, rate: Fraction, pixel_aspect: Fraction) -> Iterator[Recording]:
    """A video that appears at `path` once it is whole. Any failure to write is an OSError."""
    av = import_av(str(path))
    kind, codec, options = RECORDED_FORMATS[path.suffix.lower()]
    with atomic_write(path) as file:
        # By name: PyAV swallows a Ctrl-C that strikes in a Python file's write, and the data too.
        container = av.open(Path(file.name), "w", kind)
        try:
            track = container.add_stream(codec, rate, options)
            yield Recording(container, track, pixel_aspect)
            container.mux(track.encode(None))
            container.close()
        except av.FFmpegError as error:
            raise OSError(error.errno, error.strerror) from None
        finally:
            with suppress(OSError, av.FFmpegError):  # The first failure is the one to report.
                container.close()
