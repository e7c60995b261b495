"""Audio inputs: which input takes them, at what sample rate, and the inputs that go with them."""

import math
import re
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import numpy as np

from edgeproof.errors import Refusal, listing, plural
from edgeproof.formats.description import Shape
from edgeproof.inputs import audio_files
from edgeproof.inputs.audio_features import OWN_CODE, Extractor, Settings, guessed_extractor, shipped_extractor
from edgeproof.inputs.audio_files import AudioFile
from edgeproof.inputs.audio_windows import SPEECH_RATE, Windows, choose_windows, silero
from edgeproof.inputs.generated import MASK, STATE
from edgeproof.inputs.slots import MAX_ELEMENTS, Array, Slot, Source, matches, shape_text, squeezed
from edgeproof.notes import Note
from edgeproof.schema.plan import Inputs

SUFFIXES = audio_files.SUFFIXES
SHORTEST_WINDOW = 64
# Convolutions fail on less than their kernels span, so a shorter clip, or last piece of one, is padded to this.
SHORTEST_CLIP_SECONDS, SHORTEST_TAIL_SECONDS = 0.1, 1.0
RATE_INPUT = re.compile(r"sr|fs|sampl(e|ing)_?rate", re.I)
LENGTH_INPUT = re.compile(r"(\w*_)?(len|length)s?", re.I)
MASK_INPUT = re.compile(r"((attention|audio|input|input_values|input_features|features?)_)*mask", re.I)
NOT_OF_AUDIO = re.compile(r"token|text|target|label|decoder|prompt|max|min|cache|state|past|processed", re.I)


@dataclass(frozen=True)
class Form:
    """What an input makes of audio. `shape` has None only on the time axis, where that is dynamic."""

    extractor: Extractor
    shape: Shape
    time_axis: int
    time_last: bool = True

    @property
    def steps(self) -> int | None:
        return self.shape[self.time_axis]


def taker(file: str, slots: Sequence[Slot]) -> Slot | None:
    """Return the input that takes audio. One that may take a spectrogram of an unknown kind is refused."""
    signals = _signals(slots)
    if found := next((slot for slot in signals if _form(slot, slots)), None):
        return found
    for slot in (slot for slot in signals if len(squeezed(_wanted(slot))) == 2):
        port, extractor = slot.baseline, shipped_extractor(slot.baseline.shipped)
        problem = (
            f"{file} is a waveform, and the model takes none: the input {slot.name} of {Path(port.model.path).name} "
            f"is {port.tensor.shape_text}."
        )
        if extractor is None:
            fix = "If that is a spectrogram, put the model's preprocessor_config.json beside the model."
            raise Refusal(problem, f"{fix} Otherwise {OWN_CODE[0].lower()}{OWN_CODE[1:]}")
        if type(extractor) is Extractor:
            name = extractor.settings.feature_extractor_type or "its feature extractor"
            raise Refusal(f"{problem} edgeproof does not know how {name} computes that.", OWN_CODE)
        raise Refusal(
            f"{problem} That does not fit {extractor.describe()}, {extractor.origin}.",
            "Give the part of the model that takes the audio, such as its encoder, beside its own side files.",
        )
    return None


def takes_audio(slots: Sequence[Slot]) -> bool:
    return any(_form(slot, slots) for slot in _signals(slots))


def size_for_known_model(slots: Sequence[Slot]) -> bool:
    """Give generated data the length of a window, if the model is one that works with no other. Return whether so."""
    for slot in _signals(slots):
        if known := silero(slot, slots):
            slot.settle(known.length(known.rates[0]))
            return True
    return False


def add_recordings(
    files: Sequence[str], slot: Slot, slots: Sequence[Slot], inputs: Inputs, streamed: bool
) -> list[Note]:
    """Add a source for each file to the slot. A `streamed` model carries state from each window to the next."""
    form, known = _form(slot, slots), silero(slot, slots)
    assert form is not None
    extractor, others = form.extractor, [each for each in slots if each is not slot]
    length = None if form.steps is None else extractor.samples(form.steps)
    rate_input = next(filter(_takes_rate, others), None)
    stated = _given_rate(rate_input, inputs)
    stated = known.rate(stated, length) if known else _extractor_rate(extractor, stated) or _tested_rate(rate_input)
    opened = [AudioFile(file) for file in files]
    rate, at = common_rate(opened, stated)
    windows = choose_windows(slot, length, rate, inputs, streamed, known, padded=bool(extractor.usual_steps))
    if extractor.keeps_tail:
        windows = replace(windows, keeps_tail=True)
    recordings = [Recording(file, slot, form, rate, windows) for file in opened]
    _add_sources(slot, recordings, recordings, Recording.shape)
    filled = [each.name for each in others if not each.column.count and _fill(each, slots, recordings, form)]
    if rate_input and not rate_input.column.count:
        rate_input.settle(1)
        value = np.full(rate_input.baseline.sizes, rate)
        for source in slot.column.sources:
            rate_input.column.add(Companion(source, lambda index: value))
        filled.append(rate_input.name)
    sentences = [f"The audio is mono, at {at}, {_cutting(recordings, windows, rate)}."]
    if extractor.origin:
        sentences.append(f"The input {slot.name} gets {extractor.describe()}, {extractor.origin}.")
    if filled:
        sentences.append(f"Set to match the audio: {listing(filled)}.")
    return [Note("sound", " ".join(sentences))]


def _cutting(recordings: Sequence["Recording"], windows: Windows, rate: int) -> str:
    cut = sum(each.count > 1 for each in recordings)
    if windows.own_length and not cut and not windows.context:
        return "and each clip has its own length"
    words = f"in {windows.describe(rate)}"
    if windows.own_length:
        return f"{words}; that cuts {cut:,} of {len(recordings):,} {plural('recording', len(recordings))} into pieces"
    lost = sum(each.length - windows.end(each.count - 1, each.length) for each in recordings)
    return words + (f"; {lost / rate:.3g} s after the last full windows are left out" if lost else "")


def _add_sources(
    slot: Slot,
    sources: Sequence[Source],
    recordings: Sequence["Recording"],
    shape: Callable[["Recording", int], tuple[int, ...]],
) -> None:
    """Add a source for each recording. The longest sample gives the input its shape."""
    longest = max(recordings, key=lambda each: each.length)
    if math.prod(sizes := shape(longest, 0)) > MAX_ELEMENTS:
        raise Refusal(f"{longest.name(0)} would make the input {slot.name} {shape_text(sizes)}.", "Shorten --window.")
    slot.take_shape(sizes, longest.name(0))
    for source, recording in zip(sources, recordings, strict=True):
        for index in (0, recording.count - 1):  # Those between them are as long as the first.
            slot.vary(shape(recording, index), recording.name(index))
        slot.column.add(source)


# Which input takes the audio, and in what form.


def _signals(slots: Sequence[Slot]) -> list[Slot]:
    """Return the inputs that could take audio. A state, a mask or a length can have the shape of a waveform too."""

    def is_signal(slot: Slot) -> bool:
        tensor = slot.baseline.tensor
        beside = STATE.search(slot.name) or MASK.search(slot.name) or LENGTH_INPUT.fullmatch(slot.name)
        return bool("float" in tensor.dtype or tensor.scale or tensor.dtype == "int16") and not (beside and slots[1:])

    return list(filter(is_signal, slots))


def _wanted(slot: Slot) -> Shape:
    # An input whose only axis is dynamic is a sequence, not a batch of scalars.
    tensor = slot.baseline.tensor
    if tensor.shape == (None,) and slot.wanted == (1,) and "batch" not in str(tensor.axis_names):
        return (None,)
    return (1, None) if slot.wanted is None else slot.wanted


def _form(slot: Slot, slots: Sequence[Slot]) -> Form | None:
    shape, plain = _wanted(slot), Extractor(Settings(), "")
    if silero(slot, slots):
        return Form(plain, (*(size or 1 for size in shape[:-1]), shape[-1]), len(shape) - 1)
    axes = [axis for axis, size in enumerate(shape) if size != 1]
    if len(axes) == 2:
        extractor = shipped_extractor(slot.baseline.shipped) or guessed_extractor(squeezed(shape))
        return _spectrogram(extractor, shape, *axes) if extractor and extractor.bins else None
    if len(axes) != 1 or (shape[axes[0]] or SHORTEST_WINDOW) < SHORTEST_WINDOW:
        return None
    extractor = shipped_extractor(slot.baseline.shipped) or plain
    if extractor.bins or (type(extractor) is Extractor and extractor.origin):
        # The model computes its own spectrogram, or its extractor is not known.
        name = extractor.settings.feature_extractor_type or "its feature extractor"
        if not extractor.bins and extractor.settings.do_normalize:
            raise Refusal(f"The model's audio is normalized by {name}, which edgeproof does not know.", OWN_CODE)
        extractor = Extractor(extractor.settings, f"and only the sample rate is taken from {name}")
    return Form(extractor, shape, axes[0])


def _spectrogram(extractor: Extractor, shape: Shape, first: int, second: int) -> Form | None:
    """Find the axes of the bins and of time: in the publisher's order, or else in the other."""
    orders = [(first, second), (second, first)]
    for bins, time in orders if extractor.time_last else reversed(orders):
        if shape[bins] == extractor.bins or (shape[bins] is None and shape[time] in (None, extractor.usual_steps)):
            sizes = {bins: extractor.bins, time: shape[time] or extractor.usual_steps}
            return Form(extractor, tuple(sizes.get(axis, 1) for axis in range(len(shape))), time, time > bins)
    return None


# The sample rate.


def _extractor_rate(extractor: Extractor, given: int | None) -> int | None:
    own = extractor.settings.sampling_rate if extractor.origin else None
    if extractor.bins and given not in (None, own):
        raise Refusal(
            f"{extractor.describe()} is made from audio at {own} Hz, not at {given} Hz.",
            "Leave out --sample-rate: the files are resampled.",
        )
    return given or own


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
    given = int(np.asarray(rate_input.column.sources[0].read(0)).flat[0])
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


# The samples.


class Recording:
    """A file's consecutive windows."""

    def __init__(self, file: AudioFile, slot: Slot, form: Form, rate: int, windows: Windows) -> None:
        self._file, self._form, self._rate, self._windows = file, form, rate, windows
        self._whole_numbers = slot.baseline.tensor.dtype == "int16" and not slot.baseline.tensor.scale
        self._decimals = max(2, math.ceil(math.log10(rate / windows.hop)))
        self.length = file.length_at(rate)
        self.count = windows.count(self.length)
        self.kind = "audio clip" if self.count == 1 else "audio window"

    def name(self, index: int) -> str:
        seconds = index * self._windows.hop / self._rate
        return self._file.path if self.count == 1 else f"{self._file.path}@{seconds:.{self._decimals}f}s"

    def seconds(self, index: int) -> float:
        return self._windows.new_samples(index, self.length) / self._rate

    def _span(self, index: int) -> tuple[int, int]:
        """Return where a window starts and stops, with its context and without its padding."""
        return index * self._windows.hop - self._windows.context, self._windows.end(index, self.length)

    def steps(self, index: int) -> int:
        """Return a window's length along the input's time axis, with its padding."""
        windows, (start, stop) = self._windows, self._span(index)
        least = windows.window
        if windows.own_length:
            least = min(least, round(self._rate * (SHORTEST_TAIL_SECONDS if index else SHORTEST_CLIP_SECONDS)))
        return self._form.steps or self._form.extractor.steps(max(stop - start, windows.context + least))

    def real_steps(self, index: int) -> int:
        start, stop = self._span(index)
        # A model that goes by the real length fails on too short a one, so the least padding counts as audio.
        least = min(self._windows.window, round(self._rate * SHORTEST_CLIP_SECONDS))
        return min(self.steps(index), self._form.extractor.real_steps(max(stop - start, least)))

    def shape(self, index: int) -> tuple[int, ...]:
        return tuple(size or self.steps(index) for size in self._form.shape)

    def read(self, index: int) -> Array:
        values = self._form.extractor(self._file.read(*self._span(index), self._rate), self.steps(index))
        values = (values.T if self._form.time_last else values).reshape(self.shape(index))
        return np.rint(values * 32768).clip(-32768, 32767) if self._whole_numbers else values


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


def _fill(slot: Slot, slots: Sequence[Slot], recordings: Sequence[Recording], form: Form) -> bool:
    """Give the slot its values if it is the audio's length or its mask, and return whether it is."""
    if NOT_OF_AUDIO.search(slot.name):
        return False
    if LENGTH_INPUT.fullmatch(slot.name) and squeezed(slot.wanted or ()) in ((), (None,)):
        slot.settle(1)
        for recording in recordings:
            slot.column.add(Companion(recording, partial(_length, slot, recording)))
        return True
    # Beside token ids, a plain attention mask is theirs.
    of_text = slot.answers_to("attention_mask") and any(each.answers_to("input_ids") for each in slots)
    wanted = _wanted(slot)
    if not MASK_INPUT.fullmatch(slot.name) or of_text or not matches(squeezed(wanted), (form.steps,)):
        return False

    def shape(recording: Recording, index: int) -> tuple[int, ...]:
        return tuple(size or recording.steps(index) for size in wanted)

    def mask(recording: Recording, index: int) -> Array:
        real = np.arange(math.prod(shape(recording, index))) < recording.real_steps(index)
        return real.reshape(shape(recording, index)).astype(np.int64)

    _add_sources(slot, [Companion(each, partial(mask, each)) for each in recordings], recordings, shape)
    return True


def _length(slot: Slot, recording: Recording, index: int) -> Array:
    # SpeechBrain's models take the share of the input that is audio.
    relative = slot.answers_to("wav_lens") and "float" in slot.baseline.tensor.dtype
    real = recording.real_steps(index)
    return np.full(slot.baseline.sizes, real / recording.steps(index) if relative else real)
