"""Frames of a video, found by seeking."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Any

from PIL import Image

from edgeproof.errors import Refusal
from edgeproof.inputs.images import MAX_PIXELS
from edgeproof.plugins import require_extra
from edgeproof.schema.values import Position

SUFFIXES = {".mp4", ".m4v", ".mov", ".mkv", ".webm", ".avi", ".mpg", ".mpeg", ".mts", ".ts", ".3gp", ".wmv", ".flv"}
DEFAULT_FRAMES = 16
# Up to this distance, decoding forward is quicker than seeking to a key frame.
NEAR_SECONDS = 1.0
# Containers only: a playlist under a video's name would have FFmpeg open other files and addresses.
CONTAINERS = "mov,mp4,matroska,webm,avi,mpeg,mpegts,mpegvideo,h264,asf,flv"


@contextmanager
def _reading(path: str) -> Iterator[None]:
    av = require_extra("av", "video", "Reading a video")
    try:
        yield
    except (av.FFmpegError, OSError, IndexError) as error:
        cause = "it has no video track" if isinstance(error, IndexError) else getattr(error, "strerror", error)
        raise Refusal(f"Cannot read the video {path}: {cause}.", "Check that it plays, or convert it to MP4.") from None


class _Decoder:
    """An open video. Times are seconds from its first frame."""

    def __init__(self, path: str) -> None:
        import av

        self.container = av.open("file:" + path, options={"format_whitelist": CONTAINERS}, metadata_errors="ignore")
        self.stream = self.container.streams.video[0]
        if self.stream.width * self.stream.height > MAX_PIXELS:
            raise Refusal(f"{path} has more than {MAX_PIXELS // 10**6} million pixels a frame.", "Scale it down first.")
        self.tick = float(self.stream.time_base or 0.001)
        self.start = self.stream.start_time or 0
        self.rate = float(self.stream.average_rate or self.stream.guessed_rate or 25)
        self.frames: Iterator[Any] = iter(())
        self.latest: Any = None

    def duration(self) -> float:
        if self.stream.duration:
            return float(self.stream.duration * self.tick)
        if self.container.duration:
            return float(self.container.duration / 1e6)
        # Screen and browser recordings often do not state it.
        last = max((packet.pts or 0 for packet in self.container.demux(self.stream)), default=0)
        return (last - self.start) * self.tick + 1 / self.rate

    def time_of(self, frame: Any) -> float:
        return float(((frame.pts if frame.pts is not None else frame.dts or 0) - self.start) * self.tick)

    def frame_at(self, seconds: float) -> Any:
        """Return the frame nearest to that time, or None if the video has none."""
        slack = 0.5 / self.rate
        if self.latest is None or not -slack <= seconds - self.time_of(self.latest) <= NEAR_SECONDS:
            # Some containers land after the key frame that was asked for, so step back until one comes before.
            for back in (0, 2, 20, seconds + 20):
                self.container.seek(self.start + round((seconds - back) / self.tick), stream=self.stream)
                self.frames = self.container.decode(self.stream)
                self.latest = next(self.frames, None)
                if self.latest is not None and self.time_of(self.latest) <= seconds + slack:
                    break
        while self.latest is not None and self.time_of(self.latest) < seconds - slack:
            following = next(self.frames, None)
            if following is None:
                break
            self.latest = following
        return self.latest


@lru_cache(maxsize=4)
def _decoder(path: str, modified: int) -> _Decoder:
    return _Decoder(path)


class VideoFile:
    kind = "frame"

    def __init__(self, path: str, frames: int | tuple[Position, ...] | None) -> None:
        self.path = path
        with _reading(path):
            decoder = self._open()
            duration, rate = decoder.duration(), decoder.rate
            decoder.latest = None
        if isinstance(frames, tuple):
            scales = {"percent": duration / 100, "seconds": 1, "frames": 1 / rate}
            self._times = [position.value * scales[position.unit] for position in frames]
            if max(self._times) > duration + 1e-6:
                raise Refusal(
                    f"--frames asks for {max(self._times):.1f} s, but {path} ends after {duration:.1f} s.",
                    "Give earlier positions, or give them in percent.",
                )
        else:
            total = max(1, round(duration * rate))
            count = min(frames or DEFAULT_FRAMES, total)
            self._times = [int((k + 0.5) * total / count) / rate for k in range(count)]
        self.count = len(self._times)

    @cached_property
    def size(self) -> tuple[int, int]:
        return self.read(0).size

    def _open(self) -> _Decoder:
        return _decoder(str(Path(self.path).absolute()), Path(self.path).stat().st_mtime_ns)

    def name(self, index: int) -> str:
        return f"{self.path}@{self._times[index]:.2f}s"

    def read(self, index: int) -> Image.Image:
        with _reading(self.path):
            decoder = self._open()
            frame = decoder.frame_at(self._times[index])
            if frame is None:
                raise Refusal(f"The video {self.name(index)} has no frame there.", "It may be truncated.")
            width = round(frame.width * (decoder.stream.sample_aspect_ratio or 1))
            image: Image.Image = frame.to_image(width=width, height=frame.height)
        # Phones store the sensor's image, and say how to rotate it.
        return image.rotate(frame.rotation, expand=True) if frame.rotation else image
