"""WAV files, for models that take a waveform."""

import math
import struct
import warnings
from collections import Counter
from collections.abc import Sequence
from functools import lru_cache
from pathlib import Path

import numpy as np

from edgeproof.errors import Refusal, listing
from edgeproof.inputs.slots import Array, Slot, shape_text, squeezed
from edgeproof.notes import Note
from edgeproof.schema.plan import Inputs

SUFFIXES = {".wav"}
MAX_BYTES = 2**30
SHORTEST_WINDOW = 64
SPEECH_RATE = 16000


def taker(file: str, slots: Sequence[Slot]) -> Slot | None:
    """Return the input that takes audio."""
    return next(filter(takes_waveform, slots), None)


def add_recordings(
    files: Sequence[str], slot: Slot, slots: Sequence[Slot], inputs: Inputs, streamed: bool
) -> list[Note]:
    """Add a source for each file to the slot. A `streamed` model carries state from each window to the next."""
    # Voice activity detectors have a scalar input that the graph compares with a sample rate.
    stated = [r[0] for s in slots if (r := s.baseline.tensor.valid_range) and r[0] == r[1] >= 4000]
    rate, at = common_rate(files, inputs.sample_rate or next(iter(stated), None))
    for file in files:
        slot.column.add(AudioFile(file, slot, rate))
    length = f"{shape_text(slot.baseline.sizes)} values" + (
        " (--shape changes that)" if None in (slot.baseline.tensor.shape or (None,))[-1:] else ""
    )
    return [Note("sound", f"The sound is mono, at {at}, in windows of {length}.")]


def takes_waveform(slot: Slot) -> bool:
    port = slot.baseline
    axes = squeezed(port.shape) if port.shape is not None else (None,)
    signal = "float" in port.tensor.dtype or port.tensor.scale or port.tensor.dtype == "int16"
    return bool(signal) and len(axes) == 1 and (axes[0] or SHORTEST_WINDOW) >= SHORTEST_WINDOW


@lru_cache(maxsize=2)
def _load(path: str, modified: int, rate: int | None) -> tuple[int, Array]:
    """Return the file's sample rate, and its audio in mono from -1 to 1, resampled to `rate` if one is given."""
    from scipy.io import wavfile

    try:
        if Path(path).stat().st_size > MAX_BYTES:
            raise ValueError(f"it is larger than {MAX_BYTES >> 30} GiB")
        with warnings.catch_warnings(action="ignore"):
            own_rate, stored = wavfile.read(path)
        if not stored.size or not 0 < own_rate <= 10**6:
            raise ValueError("it holds no sound")
    except (OSError, ValueError, EOFError, ZeroDivisionError, UnboundLocalError, struct.error) as error:
        raise Refusal(f"Cannot read the sound {path}: {error}.", "Save it as a PCM WAV file.") from None
    waveform = stored.astype(np.float32).reshape(len(stored), -1).mean(axis=1)
    if stored.dtype.kind != "f":
        full = 2.0 ** (8 * stored.dtype.itemsize - 1)
        waveform = (waveform - full * (stored.dtype.kind == "u")) / full
    if rate and rate != own_rate:
        from scipy.signal import resample_poly

        common = math.gcd(rate, own_rate)
        waveform = resample_poly(waveform, rate // common, own_rate // common).astype(np.float32)
    return own_rate, waveform


def common_rate(files: Sequence[str], stated: int | None) -> tuple[int, str]:
    """Return the sample rate for all the files, and a description of it. Unless it is stated, it is the commonest."""
    rates = Counter(_load(*_identity(file), None)[0] for file in files)
    rate = stated or max(rates, key=lambda each: (rates[each], each == SPEECH_RATE, -each))
    others = [f"{count} at {each} Hz" for each, count in sorted(rates.items()) if each != rate]
    if not others:
        return rate, f"{rate} Hz" if stated else f"its own {rate} Hz (--sample-rate changes that)"
    resampled = f"resampled files: {listing(others)}"
    if stated:
        return rate, f"{rate} Hz ({resampled})"
    return rate, f"{rate} Hz, the commonest of the files' rates ({resampled}; give the model's with --sample-rate)"


def _identity(path: str) -> tuple[str, int]:
    return str(Path(path).absolute()), Path(path).stat().st_mtime_ns


class AudioFile:
    """A WAV file, cut into consecutive windows of the input's length. A dynamic length becomes the clip's."""

    kind = "sound window"

    def __init__(self, path: str, slot: Slot, rate: int) -> None:
        self.path, self._rate, self._port = path, rate, slot.baseline
        waveform = self._waveform()
        if self._port.open:
            self._port.shape = tuple(size or len(waveform) for size in self._port.shape or (1, None))
            slot.share_sizes()
        self._length = math.prod(self._port.sizes)
        self.count = max(1, len(waveform) // self._length)

    def _waveform(self) -> Array:
        return _load(*_identity(self.path), self._rate)[1]

    def name(self, index: int) -> str:
        seconds = index * self._length / self._rate
        return self.path if self.count == 1 else f"{self.path}@{seconds:.2f}s"

    def seconds(self, index: int) -> float:
        return self._length / self._rate

    def read(self, index: int) -> Array:
        window = self._waveform()[index * self._length : (index + 1) * self._length]
        window = np.pad(window, (0, self._length - len(window))).reshape(self._port.sizes)
        plain = self._port.tensor.dtype == "int16" and not self._port.tensor.scale
        return np.rint(window * 32768).clip(-32768, 32767) if plain else window
