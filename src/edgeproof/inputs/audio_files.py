"""Reads any part of an audio file as mono from -1 to 1, at any sample rate, without holding the file in memory."""

import math
import os
import struct
import tempfile
import threading
from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache
from typing import IO, Any, BinaryIO, Literal

import numpy as np

from edgeproof.errors import Refusal
from edgeproof.inputs import video
from edgeproof.inputs.slots import Array
from edgeproof.plugins import require_extra

SUFFIXES = {
    *(".wav", ".wave", ".rf64", ".w64", ".aif", ".aiff", ".au", ".caf", ".sph"),
    *(".mp3", ".flac", ".ogg", ".oga", ".opus", ".m4a", ".aac", ".wma", ".amr", ".mka", ".weba"),
}
CONTAINERS = video.CONTAINERS + ",wav,w64,aiff,au,caf,nistsphere,mp3,flac,ogg,aac,amr"
RATES = range(1000, 10**6 + 1)
BLOCK = 2**16
ByteOrder = Literal["little", "big"]
PCM, FLOAT, EXTENSIBLE = 1, 3, 0xFFFE
# What SciPy's resample_poly designs by default: a Kaiser window over this many zero crossings on each side.
CROSSINGS, KAISER_BETA = 10, 5.0


def _unreadable(path: str, cause: object) -> Refusal:
    return Refusal(f"Cannot read the audio {path}: {cause}.", "Check that it plays, or save it as a PCM WAV file.")


# WAV files with plain samples, which need no library.


@dataclass(frozen=True)
class _Wav:
    path: str
    rate: int
    length: int
    offset: int
    channels: int
    sample_bytes: int
    is_float: bool
    big_endian: bool

    def read(self, start: int, stop: int) -> Array:
        size, frame_bytes = self.sample_bytes, self.sample_bytes * self.channels
        raw = np.fromfile(self.path, np.uint8, (stop - start) * frame_bytes, offset=self.offset + start * frame_bytes)
        if len(raw) != (stop - start) * frame_bytes:
            raise _unreadable(self.path, "it became shorter while it was being read")
        if self.big_endian:
            raw = raw.reshape(-1, size)[:, ::-1].flatten()
        if size == 3:
            raw, size = np.pad(raw.reshape(-1, 3), ((0, 0), (1, 0))), 4
        stored = raw.view(f"<f{size}" if self.is_float else f"<i{size}" if size > 1 else "u1")
        return _mono(stored.reshape(-1, self.channels))


def _mono(stored: Array) -> Array:
    """Mix frames x channels of any sample type."""
    mixed: Array = stored.T.astype(np.float32, order="C").mean(axis=0)  # Far quicker than along the short axis.
    if stored.dtype.kind == "f":
        return mixed
    full = 2.0 ** (8 * stored.dtype.itemsize - 1)
    return (mixed - full if stored.dtype.kind == "u" else mixed) / full


def _chunks(file: BinaryIO, order: ByteOrder) -> Iterator[tuple[bytes, int]]:
    """Yield each chunk's name and stated size, with the file at its content."""
    while len(header := file.read(8)) == 8 and any(header):
        start, size = file.tell(), int.from_bytes(header[4:], order)
        yield header[:4], size
        file.seek(start + size + size % 2)


def _open_wav(path: str) -> _Wav | None:
    """Read the header. Return None for another kind of file, and for a WAV file that needs a codec."""
    with open(path, "rb") as file:
        riff, form, long_size = file.read(12), b"", None
        if riff[:4] not in (b"RIFF", b"RIFX", b"RF64", b"BW64") or riff[8:] != b"WAVE":
            return None
        order: ByteOrder = "big" if riff.startswith(b"RIFX") else "little"
        for name, size in _chunks(file, order):
            if name == b"fmt ":
                form = file.read(min(size, 40))
            elif name == b"ds64":
                long_size = int.from_bytes(file.read(16)[8:], "little")
            elif name == b"data" and len(form) >= 16:
                offset = file.tell()
                size = _data_bytes(file, size if long_size is None else long_size, order)
                break
        else:
            raise _unreadable(path, "its header is incomplete")
    codec, channels, rate, _, frame_bytes, _ = struct.unpack((">" if order == "big" else "<") + "HHIIHH", form[:16])
    if codec == EXTENSIBLE:
        codec = int.from_bytes(form[24:28], order)
    if codec not in (PCM, FLOAT):
        return None
    sample_bytes, rest = divmod(frame_bytes, channels or 1)
    if rest or not channels or sample_bytes not in ((4, 8) if codec == FLOAT else (1, 2, 3, 4, 8)):
        raise _unreadable(path, "its header is damaged")
    return _Wav(path, rate, size // frame_bytes, offset, channels, sample_bytes, codec == FLOAT, order == "big")


def _data_bytes(file: BinaryIO, stated: int, order: ByteOrder) -> int:
    """Return the size of the samples. A recorder that was stopped, or wrote to a pipe, leaves a wrong one."""
    start = file.tell()
    left = file.seek(0, os.SEEK_END) - start
    if stated >= left:
        return left
    # The size is right if a tag or another chunk follows it, with or without the byte that makes it even.
    for end in (stated, stated + stated % 2):
        file.seek(start + end)
        after = file.read(8)
        is_chunk = all(32 <= byte < 127 for byte in after[:4]) and int.from_bytes(after[4:], order) <= left - end
        if is_chunk or after[:3] in (b"ID3", b"TAG", b"APE") or len(after) < 8:
            return stated
    return left


# Every other file, through PyAV.

# The runs for several boards share a decoded file.
_SEEKING = threading.Lock()


@dataclass(frozen=True)
class _Decoded:
    """A file's audio, decoded into a nameless temporary file.

    Seeking in a lossy stream gives other values than decoding from its start, and a sample must always be the same.
    """

    rate: int
    length: int
    store: IO[bytes]

    def read(self, start: int, stop: int) -> Array:
        with _SEEKING:
            self.store.seek(4 * start)
            return np.frombuffer(self.store.read(4 * (stop - start)), np.float32)

    def __del__(self) -> None:
        self.store.close()


def _decode(path: str) -> _Decoded:
    av = require_extra("av", "audio", f"Reading {os.path.basename(path)}, which is not a PCM WAV file,")
    # /tmp is often held in memory, and /var/tmp is not.
    on_disk = "TMPDIR" not in os.environ and os.access("/var/tmp", os.W_OK)
    store = tempfile.TemporaryFile(dir="/var/tmp" if on_disk else None)  # noqa: SIM115
    try:
        with av.open("file:" + path, options={"format_whitelist": CONTAINERS}, metadata_errors="ignore") as container:
            if not container.streams.audio:
                raise _unreadable(path, "it has no audio track")
            rate = 0
            for frame in _frames(av, container):
                if rate not in (0, frame.sample_rate):
                    raise _unreadable(path, "its sample rate changes midway")
                rate = frame.sample_rate
                store.write(_mono(_samples(frame)).tobytes())
        store.flush()
    except BaseException as error:
        store.close()
        if isinstance(error, av.FFmpegError):
            raise _unreadable(path, error.strerror) from None
        raise
    return _Decoded(rate, store.tell() // 4, store)


def _frames(av: Any, container: Any) -> Iterator[Any]:
    """Yield the decoded frames. As in a player, a damaged packet is skipped, such as the last of a cut file."""
    for packet in container.demux(container.streams.best("audio")):
        try:
            yield from packet.decode()
        except av.InvalidDataError:
            continue


def _samples(frame: Any) -> Array:
    """Return a decoded frame as frames x channels."""
    stored: Array = frame.to_ndarray()
    return stored.T if frame.format.is_planar else stored.reshape(frame.samples, -1)


@lru_cache(maxsize=4)
def _track(path: str, modified: int) -> _Wav | _Decoded:
    track = _open_wav(path) or _decode(path)
    if not track.length:
        raise _unreadable(path, "it holds no audio")
    if track.rate not in RATES:
        raise _unreadable(path, f"it states a sample rate of {track.rate} Hz")
    return track


class AudioFile:
    """One file, with its own sample rate and its length at that rate."""

    def __init__(self, path: str) -> None:
        self.path, self._absolute = path, os.path.abspath(path)
        try:
            self._modified = os.stat(path).st_mtime_ns
            track = _track(self._absolute, self._modified)
        except OSError as error:
            raise _unreadable(path, error.strerror) from None
        self.rate, self.length = track.rate, track.length

    def length_at(self, rate: int) -> int:
        return -(-self.length * rate // self.rate)

    def read(self, start: int, stop: int, rate: int) -> Array:
        """Return the samples from `start` to `stop` at this rate. Those outside the recording are zeros."""
        samples = np.zeros(stop - start, np.float32)
        position, end = max(start, 0), min(stop, self.length_at(rate))
        while position < end:
            number, skipped = divmod(position, BLOCK)
            part = _block(self, rate, number)[skipped : skipped + end - position]
            samples[position - start : position - start + len(part)] = part
            position += len(part)
        return samples

    def stored(self, start: int, stop: int) -> Array:
        """Return the same at the file's own rate, without the cache of blocks."""
        first, last = max(start, 0), min(stop, self.length)
        try:
            samples = _track(self._absolute, self._modified).read(first, last)
        except OSError as error:
            raise _unreadable(self.path, error.strerror) from None
        if not np.isfinite(samples).all():
            raise _unreadable(self.path, "it holds NaN or infinite values")
        return np.pad(samples, (first - start, stop - last))


@lru_cache(maxsize=32)
def _block(file: AudioFile, rate: int, number: int) -> Array:
    """Return a block of the file at this rate, with the values that resampling the whole file would give."""
    start = number * BLOCK
    stop = min(start + BLOCK, file.length_at(rate))
    if rate == file.rate:
        return file.stored(start, stop)
    from scipy.signal import resample_poly

    common = math.gcd(rate, file.rate)
    up, down = rate // common, file.rate // common
    reach = CROSSINGS * max(up, down)
    # The two rates share a sample once in each period, so the piece must begin with one.
    period = (start * down - reach) // (up * down)
    piece = file.stored(period * down, (stop * down + reach) // up + 1)
    resampled: Array = resample_poly(piece, up, down, window=_low_pass(max(up, down)))
    return resampled[start - period * up : stop - period * up]


@lru_cache(maxsize=4)
def _low_pass(factor: int) -> Array:
    from scipy.signal import firwin

    return np.asarray(firwin(2 * CROSSINGS * factor + 1, 1 / factor, window=("kaiser", KAISER_BETA)), np.float32)
