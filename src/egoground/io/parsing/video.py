"""Random access to the frames of an MP4 or QuickTime video."""

import hashlib
import mmap
import shutil
import tempfile
import threading
from bisect import bisect_right
from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache
from typing import IO, Any, Self

from PIL import Image

from egoground.errors import InputError
from egoground.io.parsing.file_store import ARCHIVE_ERRORS, FileEntry, get_file_state
from egoground.io.parsing.images import Size, check_pixel_count

_hash_lock, _extraction_lock = threading.Lock(), threading.Lock()
_thread_state = threading.local()


@dataclass(frozen=True, eq=False)
class Video:
    """A video's seek index: ascending presentation timestamps, in the stream's time base."""

    entry: FileEntry
    size: Size
    frame_pts: list[int]
    keyframes: list[tuple[int, int]]
    """Presentation and decoding timestamps. Without an edit list, seeking is by the latter."""

    @classmethod
    def from_entry(cls, entry: FileEntry) -> Self:
        """Index `entry` by demuxing it. No frame is decoded."""
        import av

        try:
            with _open_seekable(entry) as file, _open_container(file) as container:
                stream = container.streams.video[0]
                if not (stream.codec_context and stream.codec_context.width):
                    raise ValueError("the video stream has no decodable format")
                size = stream.codec_context.width, stream.codec_context.height
                packets = sorted(
                    (packet.pts, min(packet.pts, packet.dts or 0), packet.is_keyframe)
                    for packet in container.demux(stream)
                    if packet.size and packet.pts is not None
                )
        except (av.FFmpegError, IndexError, ValueError) as error:
            raise InputError(f"{entry} is not a valid MP4 video. Copy it again.") from error
        check_pixel_count(size, entry)
        keyframes = [(pts, dts) for pts, dts, is_keyframe in packets if is_keyframe]
        if not keyframes:
            raise InputError(f"{entry} has no keyframe. Copy it again.")
        return cls(entry, size, [pts for pts, _, _ in packets], keyframes)


@dataclass(frozen=True, eq=False)
class VideoFrame:
    """An `ImageSource` for frame `index` of `video`."""

    video: Video
    index: int

    @property
    def size(self) -> Size:
        return self.video.size

    def load_pixels(self) -> Image.Image:
        import av

        decoder = getattr(_thread_state, "decoder", None)
        file_state = _get_entry_state(self.video.entry)
        try:
            if not decoder or decoder.video is not self.video or decoder.file_state != file_state:
                decoder = _thread_state.decoder = _VideoDecoder(self.video, file_state)
            return decoder.decode_frame(self.video.frame_pts[self.index])
        except (av.FFmpegError, StopIteration, ValueError) as error:
            _thread_state.decoder = None
            raise OSError(f"{self.video.entry} is corrupt at frame {self.index}") from error

    def compute_digest(self) -> bytes:
        entry = self.video.entry
        with _hash_lock:
            return _compute_file_digest(entry, _get_entry_state(entry)) + b"%d" % self.index


class _VideoDecoder:
    """A per-thread decoder that keeps its position: decoding forward is cheaper than seeking."""

    def __init__(self, video: Video, file_state: tuple[int, ...]) -> None:
        self.video, self.file_state = video, file_state
        self._container = _open_container(_open_seekable(video.entry))
        self._frames: Iterator[Any] = iter(())
        self._last_pts: int | None = None

    def decode_frame(self, pts: int) -> Image.Image:
        keyframe_count = bisect_right(self.video.keyframes, pts, key=lambda keyframe: keyframe[0])
        keyframe_pts, keyframe_dts = self.video.keyframes[max(0, keyframe_count - 1)]
        if self._last_pts is None or not keyframe_pts <= self._last_pts < pts:
            self._container.seek(keyframe_dts, stream=self._container.streams.video[0])
            self._frames = self._container.decode(video=0)
        frame = next(frame for frame in self._frames if (frame.pts or 0) >= pts)
        if frame.pts != pts or (frame.width, frame.height) != self.video.size:
            raise ValueError(f"the decoder returned another frame than pts={pts}")
        self._last_pts = frame.pts
        return Image.fromarray(frame.to_ndarray(format="rgb24"))


def _open_container(file: IO[bytes]) -> Any:
    import av

    # Stray Scanner's first frame has a negative timestamp, which the edit list would hide.
    return av.open(file, "r", format="mov", container_options={"ignore_editlist": "1"})


def _open_seekable(entry: FileEntry) -> Any:
    """Open `entry` for random access. Each backward seek in a zip member would inflate it again."""
    if not entry.is_zipped:
        return entry.open_binary()
    with _extraction_lock:
        file = _extract_member(entry, _get_entry_state(entry))
        return mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)


@lru_cache(maxsize=1)
def _extract_member(entry: FileEntry, _file_state: tuple[int, ...]) -> IO[bytes]:
    """Copy `entry` to an unnamed temporary file, which is deleted with its last reference."""
    temp_file = tempfile.TemporaryFile()  # noqa: SIM115
    try:
        with entry.open_binary() as member:
            shutil.copyfileobj(member, temp_file)
        temp_file.flush()
    except (OSError, *ARCHIVE_ERRORS) as error:
        raise OSError(
            f"{entry} cannot be extracted to {tempfile.gettempdir()} ({error}). If that directory "
            "is full, unzip the archive yourself"
        ) from error
    return temp_file


def _get_entry_state(entry: FileEntry) -> tuple[int, ...]:
    return get_file_state(entry.root if entry.is_zipped else entry.root / entry.relative_path)


@lru_cache(maxsize=16)
def _compute_file_digest(entry: FileEntry, _file_state: tuple[int, ...]) -> bytes:
    digest = hashlib.sha256()
    with _open_seekable(entry) as file:
        while chunk := file.read(2**20):
            digest.update(chunk)
    return digest.digest()
