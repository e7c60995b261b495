"""Audio inputs: which input takes them, at what sample rate, and the inputs that go with them."""

import math
import re
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from edgeproof.errors import Refusal, listing
from edgeproof.inputs import audio_files
from edgeproof.inputs.audio_files import AudioFile
from edgeproof.inputs.audio_windows import SPEECH_RATE, Windows, choose_windows, silero
from edgeproof.inputs.generated import MASK, STATE
from edgeproof.inputs.slots import Array, Shape, Slot, Source, squeezed
from edgeproof.notes import Note
from edgeproof.schema.plan import Inputs

SUFFIXES = audio_files.SUFFIXES
SHORTEST_WINDOW = 64
RATE_INPUT = re.compile(r"sr|fs|sampl(e|ing)_?rate", re.I)


def taker(file: str, slots: Sequence[Slot]) -> Slot | None:
    """Return the input that takes audio."""
    # A state or a mask can have the shape of a waveform, so they come last.
    ranked = sorted(slots, key=lambda slot: bool(STATE.search(slot.name) or MASK.search(slot.name)))
    return next((slot for slot in ranked if silero(slot, slots) or _takes_waveform(slot)), None)


def add_recordings(
    files: Sequence[str], slot: Slot, slots: Sequence[Slot], inputs: Inputs, streamed: bool
) -> list[Note]:
    """Add a source for each file to the slot. A `streamed` model carries state from each window to the next."""
    known, shape = silero(slot, slots), _wanted(slot)
    if known:
        shape = (*(size or 1 for size in shape[:-1]), shape[-1])
    length = None if None in shape else math.prod(size or 1 for size in shape)
    rate_input = next((each for each in slots if each is not slot and _takes_rate(each)), None)
    stated = _given_rate(rate_input, inputs)
    stated = known.rate(stated, length) if known else stated or _tested_rate(rate_input)
    opened = [AudioFile(file) for file in files]
    rate, at = common_rate(opened, stated)
    windows = choose_windows(slot, length, rate, inputs, streamed, known)
    recordings = [Recording(file, slot, shape, rate, windows) for file in opened]
    longest = max(recordings, key=lambda each: each.length)
    slot.take_shape(longest.shape(0), longest.name(0))
    for recording in recordings:
        for index in (0, recording.count - 1):
            slot.vary(recording.shape(index), recording.name(index))
        slot.column.add(recording)
    if rate_input and not rate_input.column.count:
        rate_input.settle(1)
        value = np.full(rate_input.baseline.sizes, rate)
        for source in slot.column.sources:
            rate_input.column.add(Companion(source, lambda index: value))
    return [Note("sound", f"The audio is mono, at {at}, in {windows.describe(rate)}.")]


def _wanted(slot: Slot) -> Shape:
    # An input whose only axis is dynamic is a waveform, not a batch of scalars.
    if slot.baseline.tensor.shape == (None,) and slot.wanted == (1,):
        return (None,)
    return (1, None) if slot.wanted is None else slot.wanted


def _takes_waveform(slot: Slot) -> bool:
    tensor, axes = slot.baseline.tensor, squeezed(_wanted(slot))
    signal = "float" in tensor.dtype or tensor.scale or tensor.dtype == "int16"
    return bool(signal) and len(axes) == 1 and (axes[0] or SHORTEST_WINDOW) >= SHORTEST_WINDOW


def _takes_rate(slot: Slot) -> bool:
    return bool(_tested_rate(slot) or (RATE_INPUT.fullmatch(slot.name) and not squeezed(slot.wanted or ())))


def _tested_rate(slot: Slot | None) -> int | None:
    """Return the sample rate with which the graph compares a scalar input, as voice activity detectors do."""
    low, high = (slot and slot.baseline.tensor.valid_range) or (0, 0)
    return low if low == high >= 4000 else None


def _given_rate(rate_input: Slot | None, inputs: Inputs) -> int | None:
    """Return the rate of --sample-rate, or of the data that was given for the model's own input for it."""
    if rate_input is None or not rate_input.column.count:
        return inputs.sample_rate
    given = int(np.ravel(rate_input.column.sources[0].read(0))[0])
    if given not in audio_files.RATES or inputs.sample_rate not in (None, given):
        raise Refusal(
            f"The input {rate_input.name} was given {given}, which is not the audio's sample rate.",
            f"Give no data for {rate_input.name}: it follows --sample-rate.",
        )
    return given


def common_rate(files: Sequence[AudioFile], stated: int | None) -> tuple[int, str]:
    """Return the sample rate for all the files, and a description of it. Unless it is stated, it is the commonest."""
    rates = Counter(file.rate for file in files)
    rate = stated or max(rates, key=lambda each: (rates[each], each == SPEECH_RATE, -each))
    others = [f"{count} at {each} Hz" for each, count in sorted(rates.items()) if each != rate]
    if not others:
        return rate, f"{rate} Hz" if stated else f"its own {rate} Hz (--sample-rate changes that)"
    resampled = f"resampled files: {listing(others)}"
    if stated:
        return rate, f"{rate} Hz ({resampled})"
    return rate, f"{rate} Hz, the commonest of the files' rates ({resampled}; give the model's with --sample-rate)"


class Recording:
    """A file's consecutive windows."""

    kind = "sound window"

    def __init__(self, file: AudioFile, slot: Slot, shape: Shape, rate: int, windows: Windows) -> None:
        self._file, self._shape, self._rate, self._windows = file, shape, rate, windows
        self._whole_numbers = slot.baseline.tensor.dtype == "int16" and not slot.baseline.tensor.scale
        self._decimals = max(2, math.ceil(math.log10(rate / windows.hop)))
        self.length = file.length_at(rate)
        self.count = windows.count(self.length)

    def name(self, index: int) -> str:
        seconds = index * self._windows.hop / self._rate
        return self._file.path if self.count == 1 else f"{self._file.path}@{seconds:.{self._decimals}f}s"

    def seconds(self, index: int) -> float:
        return self._windows.new_samples(index, self.length) / self._rate

    def _size(self, index: int) -> int:
        windows = self._windows
        if not windows.own_length:
            return windows.context + windows.window
        held = windows.end(index, self.length) - index * windows.hop
        return windows.context + max(held, min(windows.window, self._rate if index else self._rate // 10))

    def shape(self, index: int) -> tuple[int, ...]:
        return tuple(size or self._size(index) for size in self._shape)

    def read(self, index: int) -> Array:
        start = index * self._windows.hop - self._windows.context
        samples = self._file.read(start, start + self._size(index), self._rate).reshape(self.shape(index))
        return np.rint(samples * 32768).clip(-32768, 32767) if self._whole_numbers else samples


@dataclass(frozen=True)
class Companion:
    """The values of an input that goes with the audio, one for each of its samples."""

    audio: Source
    values: Callable[[int], Array]

    @property
    def count(self) -> int:
        return self.audio.count

    @property
    def kind(self) -> str:
        return self.audio.kind

    def name(self, index: int) -> str:
        return self.audio.name(index)

    def read(self, index: int) -> Array:
        return self.values(index)
