"""The one video reader: files, streams and cameras, as upright RGB frames with their times."""

import os
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from fractions import Fraction
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from cugemm.errors import InputError
from cugemm.locks import ProcessLock
from cugemm.tasks.addresses import is_address, is_camera, public_address

VIDEO_SUFFIXES = {".avi", ".m4v", ".mkv", ".mov", ".mp4", ".mpeg", ".mpg", ".webm", ".wmv"}
VIDEO_SUFFIXES |= {".3gp", ".flv", ".h264", ".h265", ".m2ts", ".mts", ".ogv", ".ts"}
VIDEO_SUFFIXES |= {".264", ".265", ".asf", ".dav", ".hevc", ".mjpeg", ".mjpg", ".mxf", ".y4m"}
SCHEMES = ("rtsp", "rtsps", "rtmp", "rtmps", "http", "https", "rtp", "tcp", "udp")

_CONNECT_TIMEOUT_S = 10.0
_READ_TIMEOUT_S = 5.0
_STREAM_OPTIONS = {
    # Not `file`: a server's playlist must not make FFmpeg read this machine's files.
    "protocol_whitelist": ",".join((*SCHEMES, "tls", "srtp", "crypto", "httpproxy")),
    "rtsp_flags": "prefer_tcp",  # UDP loses packets whenever this machine is busy.
    "analyzeduration": "500000",  # microseconds of the stream to wait for before the first frame
    "overrun_nonfatal": "1",
}
_USUAL_RATE = Fraction(25)
_JITTER_FRAMES = 4  # A time that goes back by more has started over.
_SHORTEST_STEP_S = 0.001
_MISSING_TAIL_S = 0.5  # Headers round their durations, and count audio padding.

_log_settings = ProcessLock()


class StreamError(InputError):
    """A stream or camera could not be opened, or broke off."""

    def __init__(self, name: str, reason: str, advice: str, is_refusal: bool = False) -> None:
        super().__init__(f"{name}: {reason}. {advice}")
        self.reason, self.is_refusal = reason, is_refusal


class Frame(NamedTuple):
    number: int  # from 0
    time: float  # seconds since the first frame
    stored: Any  # PyAV's frame, which is not converted unless it is used

    def picture(self) -> np.ndarray:
        """As a player shows it: uint8 RGB [height, width, 3]."""
        stored = self.stored
        pixels = stored.to_ndarray(format="rgb24", src_color_range=stored.color_range, threads=1)
        across, down = _directions(stored)
        if across[1]:
            pixels, across, down = pixels.swapaxes(0, 1), down, across
        return np.ascontiguousarray(pixels[:: down[1], :: across[0]])


def _directions(stored: Any) -> tuple[tuple[int, int], tuple[int, int]]:
    """Which way (x, y) the stored rows and columns run on screen. Phones also mirror."""
    if (matrix := stored.side_data.get("DISPLAYMATRIX")) is None:
        return (1, 0), (0, 1)
    a, b, _, c, d = np.frombuffer(matrix, np.int32, 5).tolist()
    a_sign, b_sign, c_sign, d_sign = (-1 if each < 0 else 1 for each in (a, b, c, d))
    return ((0, b_sign), (c_sign, 0)) if abs(b) > abs(a) else ((a_sign, 0), (0, d_sign))


class Video:
    """An open file or connection, to be read once."""

    def __init__(self, name: str, container: Any, complaints: set[str] | None = None) -> None:
        """A file comes with the `complaints` from opening it."""
        if not (tracks := _video_tracks(container)):
            raise InputError(f"{name}: it has no video track. Give another source.")
        self.name, self._container, self._track = name, container, tracks[0]
        if self._track.codec_context is None:
            raise InputError(f"{name}: PyAV has no decoder for this video. Convert it to H.264.")
        self.rate = _fraction(self._track.guessed_rate) or _USUAL_RATE
        self.pixel_aspect = _fraction(self._track.sample_aspect_ratio) or Fraction(1)
        method = container.duration_estimation_method
        self._duration_s = (container.duration or 0) / 1e6
        self._has_stated_duration = method == "stream"
        # A file on a web server has both a size and a length; a live source lacks one.
        self.is_live = complaints is None and not (
            (container.size or 0) > 0 and self._duration_s and method != "bitrate"
        )
        self.expected_frames: int = self._track.frames or round(self._duration_s * self.rate)
        self._complaints = complaints
        self._packets = self._decoded = self._damaged = self._due = 0
        self._first_key_stamp: int | None = None
        self._has_frame_per_packet = self._track.codec_context.name in ("h264", "hevc")
        self._end_s = 0.0

    def packets(self) -> Iterator[Any]:
        """The last is empty, and brings out the frames that the decoder has held back."""
        from av import FFmpegError, Packet

        try:
            for packet in iter(partial(self._next_packet, self._container.demux()), None):
                if packet.pts is not None and packet.time_base:
                    end_s = float((packet.pts + (packet.duration or 0)) * packet.time_base)
                    self._end_s = max(self._end_s, end_s)
                if packet.stream is self._track and packet.size:
                    self._packets += 1
                    yield packet
        except FFmpegError:
            if self.is_live:
                raise
            self._damaged += 1  # The frames so far are still good.
        yield Packet()

    def _next_packet(self, packets: Iterator[Any]) -> Any:
        with nullcontext() if self._complaints is None else _noting_errors(self._complaints):
            return next(packets, None)

    def decode(self, packet: Any) -> list[Any]:
        """Recordings from cameras often have a damaged frame, which is counted and passed over."""
        from av import FFmpegError

        self._count(packet)
        try:
            frames = self._track.decode(packet if packet.size else None)
        except FFmpegError as error:
            if isinstance(error, MemoryError):
                raise
            self._damaged += 1
            return []
        if frames and not self._decoded and _directions(frames[0])[0][1]:
            self.pixel_aspect = 1 / self.pixel_aspect  # It is turned on its side.
        self._decoded += len(frames)
        self._has_frame_per_packet &= not any(each.interlaced_frame for each in frames)
        self._damaged += sum(bool(each.is_corrupt or each.decode_error_flags) for each in frames)
        return frames

    def _count(self, packet: Any) -> None:
        """Decoders drop some damaged frames without a word. None is due before the first key."""
        self._damaged += packet.is_corrupt
        if packet.pts is None or packet.is_discard:
            return
        if self._first_key_stamp is None and packet.is_keyframe:
            self._first_key_stamp = packet.pts
        self._due += self._first_key_stamp is not None and packet.pts >= self._first_key_stamp

    def frames(self) -> Iterator[Frame]:
        """Every frame, in order. Times rise even if the file's are missing or start over."""
        time_s, offset_s, step_s = 0.0, 0.0, float(1 / self.rate)
        has_no_stamps = self._container.format.name == "avi"  # FFmpeg's guesses are out of order.
        decoded = (frame for packet in self.packets() for frame in self.decode(packet))
        for number, stored in enumerate(decoded):
            stamp = stored.dts if has_no_stamps else stored.best_effort_timestamp
            expected_s = time_s + step_s if number else 0.0
            if stamp is None:
                time_s = expected_s
            else:
                stamp_s = float(stamp * self._track.time_base)
                if not number or stamp_s + offset_s < time_s - _JITTER_FRAMES * step_s:
                    offset_s = expected_s - stamp_s
                time_s = max(stamp_s + offset_s, time_s + _SHORTEST_STEP_S) if number else 0.0
            yield Frame(number, time_s, stored)

    def check_whole(self) -> None:
        """After the last frame: an error if some could not be read."""
        if not self._decoded:
            raise InputError(f"{self.name}: no frame can be decoded. Check that a player shows it.")
        if self._has_stated_duration and self._end_s < self._duration_s - _MISSING_TAIL_S:
            raise InputError(
                f"{self.name}: the video stops after {self._end_s:.1f} of its "
                f"{self._duration_s:.1f} seconds. Copy it again."
            )
        has_undecoded = self._has_frame_per_packet and self._decoded < self._due
        if self._damaged or has_undecoded or self._has_lost_packets():
            raise InputError(
                f"{self.name}: the video is damaged, so some frames are missing or wrong. "
                "Copy it again."
            )

    def _has_lost_packets(self) -> bool:
        """A demuxer passes over damage to the next sound place, and at most logs that."""
        kind = self._container.format.name
        if kind == "avi":  # Its header also counts frames that were never captured.
            return self._packets < len(self._track.index_entries)
        return kind in (self._complaints or ()) and self._decoded < self.expected_frames


@contextmanager
def _noting_errors(parts: set[str]) -> Iterator[None]:
    """Add the parts of FFmpeg that log an error. Its log's settings are put back."""
    from av import logging as log

    with _log_settings.here(), log.Capture() as lines:
        level, skips_repeats = log.get_level(), log.get_skip_repeated()
        log.set_level(log.ERROR)
        log.set_skip_repeated(False)
        try:
            yield
        finally:
            log.set_level(level)
            log.set_skip_repeated(skips_repeats)
            parts.update(part for _, part, _ in lines)


def _video_tracks(container: Any) -> list[Any]:
    from av.stream import Disposition

    return [x for x in container.streams.video if Disposition.attached_pic not in x.disposition]


def _fraction(ratio: Any) -> Fraction | None:
    return Fraction(ratio.numerator, ratio.denominator) if ratio else None


def import_av(name: str) -> Any:
    try:
        import av
    except ImportError:
        raise InputError(
            f"{name}: video needs PyAV. Install it with: pip install 'cugemm[video]'"
        ) from None
    return av


@contextmanager
def open_file(path: Path) -> Iterator[Video]:
    av = import_av(str(path))
    complaints: set[str] = set()
    with ExitStack() as stack:
        try:
            # A playlist in disguise must not make FFmpeg fetch anything.
            options = {"protocol_whitelist": "none"}
            file = stack.enter_context(path.open("rb", buffering=0))
            with _noting_errors(complaints):  # Opening reads the first seconds.
                container = stack.enter_context(av.open(file, "r", options=options))
        except (OSError, av.FFmpegError) as error:
            raise InputError(
                f"{path}: cannot read this video ({error.strerror}). Check that a player shows it."
            ) from None
        yield Video(str(path), container, complaints)


def stream_name(source: str) -> str:
    """What output calls a stream or camera."""
    if is_address(source):
        return public_address(source)
    return f"camera {source}" if source.isdigit() else source


@contextmanager
def open_stream(source: str) -> Iterator[Video]:
    """One connection to an address or camera."""
    name = stream_name(source)
    av = import_av(name)
    target, kind, options = _how_to_open(source, name)
    timeout = (_CONNECT_TIMEOUT_S, _READ_TIMEOUT_S)
    try:
        with av.open(target, "r", kind, options, timeout=timeout) as container:
            if not _video_tracks(container):
                raise StreamError(name, "It has no video track", "Give another source.")
            yield Video(name, container)
    except av.FFmpegError as error:
        # Only this part is safe to show: the error itself holds the whole address.
        reason = "No data in time" if isinstance(error, av.error.ExitError) else error.strerror
        is_refusal = isinstance(error, av.error.HTTPClientError | PermissionError)
        is_refusal |= isinstance(error, FileNotFoundError) and is_camera(source)
        check = "that it is plugged in and yours to use" if kind else "the address and password"
        raise StreamError(name, reason, f"Check {check}.", is_refusal) from None


def _how_to_open(source: str, name: str) -> tuple[str, str | None, dict[str, str]]:
    if not is_camera(source):
        scheme, _, rest = source.partition("://")
        if scheme.lower() not in SCHEMES:
            raise InputError(f"{name}: not a stream's address. Use one of {', '.join(SCHEMES)}.")
        return f"{scheme.lower()}://{rest}", None, dict(_STREAM_OPTIONS)
    if sys.platform == "darwin":
        return source, "avfoundation", {"framerate": "30"}
    if os.name == "nt":
        raise InputError(f"{name}: cameras open on Linux and macOS. Give its stream's address.")
    return f"/dev/video{source}" if source.isdigit() else source, "v4l2", {}


def read_video(path: str | os.PathLike[str]) -> Iterator[Frame]:
    """Every frame of a video file. If it is damaged, an InputError follows the last."""
    with open_file(Path(path)) as video:
        yield from video.frames()
        video.check_whole()


def spread_frames(path: Path, limit: int) -> Iterator[np.ndarray]:
    """At most `limit` frames from all through the video, each uint8 [height, width, 3]."""
    count = keys = gap = longest_gap = 0
    with open_file(path) as video:  # headers often lack the number of frames, or get it wrong
        for packet in video.packets():
            count, keys = count + bool(packet.size), keys + packet.is_keyframe
            gap = 1 if packet.is_keyframe else gap + bool(packet.size)
            longest_gap = max(longest_gap, gap)
    # A long video has enough key frames all through it, which decode without the others.
    only_keys = longest_gap * limit <= count
    count = keys if only_keys else count
    with open_file(path) as video:
        wanted = (x for x in video.packets() if not only_keys or x.is_keyframe or not x.size)
        decoded = (frame for packet in wanted for frame in video.decode(packet))
        for number, stored in zip(range(count), decoded, strict=False):
            if number * limit % count < limit:
                yield Frame(number, 0.0, stored).picture()
