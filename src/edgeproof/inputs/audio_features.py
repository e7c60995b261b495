"""Turns audio into what a model takes, as the feature extractor that its side files name would.

A step is one place along the input's time axis: a sample of a waveform, or a frame of a spectrogram.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache
from typing import Annotated, Any

import msgspec
import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from edgeproof.errors import Refusal
from edgeproof.inputs.audio_windows import SPEECH_RATE
from edgeproof.inputs.shipped import Shipped
from edgeproof.inputs.slots import Array

OWN_CODE = "Compute the input in a function of your own with --preprocess, or give it as .npy or .npz data."
# What transformers adds to a variance before it divides by the root.
EPSILON = 1e-7
Size = Annotated[int, msgspec.Meta(ge=1, le=2**14)]


class Settings(msgspec.Struct, frozen=True):
    """The keys of preprocessor_config.json that bear on the values, with the defaults of transformers."""

    feature_extractor_type: str = ""
    sampling_rate: Annotated[int, msgspec.Meta(ge=1000, le=10**6)] = SPEECH_RATE
    padding_value: float = 0.0
    do_normalize: bool | None = None
    feature_size: Size = 80
    num_mel_bins: Size | None = None
    # Whisper
    n_fft: Size = 400
    hop_length: Size = 160
    chunk_length: Annotated[int, msgspec.Meta(ge=1, le=600)] = 30
    # AST
    max_length: Size = 1024
    mean: float = -4.2677393
    std: Annotated[float, msgspec.Meta(gt=0)] = 4.5689974
    # Speech2Text. The first key is spelled so in its files.
    do_ceptral_normalize: bool = True
    normalize_means: bool = True
    normalize_vars: bool = True
    # SeamlessM4T
    stride: Annotated[int, msgspec.Meta(ge=1, le=16)] = 2


@dataclass(frozen=True)
class Extractor:
    """The plain waveform, and the base of the others. `origin` ends a sentence on where the settings came from."""

    settings: Settings
    origin: str

    # Whether time is the last axis of the publisher's tensor.
    time_last = True
    # Whether audio beyond the last full window counts. Words would be lost without it.
    keeps_tail = False

    @property
    def bins(self) -> int | None:
        """The number of values in a step of a spectrogram."""
        return None

    @property
    def usual_steps(self) -> int | None:
        """The length to which the publisher pads every clip, if it does."""
        return None

    def describe(self) -> str:
        return "a plain waveform"

    def steps(self, samples: int) -> int:
        """Return the length that this much audio has."""
        return samples

    def real_steps(self, samples: int) -> int:
        """Return how many of those steps are no padding."""
        return self.steps(samples)

    def samples(self, steps: int) -> int:
        """Return how much audio fills this length."""
        return steps

    def __call__(self, audio: Array, steps: int) -> Array:
        """Return the values padded to this length, with time as the first axis."""
        return _padded(audio, steps, 0)


def _padded(values: Array, steps: int, filling: float) -> Array:
    if len(values) >= steps:
        return values[:steps]
    padding = np.full((steps - len(values), *values.shape[1:]), filling, values.dtype)
    return np.concatenate([values, padding])


class Wav2Vec2(Extractor):
    keeps_tail = True

    def describe(self) -> str:
        plain = self.settings.do_normalize is False
        return "a plain waveform" if plain else "a waveform with a mean of 0 and a variance of 1"

    def __call__(self, audio: Array, steps: int) -> Array:
        if self.settings.do_normalize is not False:
            audio = (audio - audio.mean()) / np.sqrt(audio.var() + EPSILON)
        return _padded(audio, steps, self.settings.padding_value)


class Whisper(Extractor):
    keeps_tail = True

    @property
    def bins(self) -> int:
        return self.settings.feature_size

    @property
    def usual_steps(self) -> int:
        return self.settings.chunk_length * self.settings.sampling_rate // self.settings.hop_length

    def describe(self) -> str:
        return f"Whisper's log-mel spectrogram of {self.bins} bins"

    def steps(self, samples: int) -> int:
        return -(-samples // self.settings.hop_length)

    def samples(self, steps: int) -> int:
        return steps * self.settings.hop_length

    def __call__(self, audio: Array, steps: int) -> Array:
        size, hop = self.settings.n_fft, self.settings.hop_length
        audio = _padded(audio, self.samples(steps), self.settings.padding_value)
        frames = sliding_window_view(np.pad(audio, size // 2, "reflect"), size)[::hop][:steps]
        filters = _slaney_filters(self.bins, size, self.settings.sampling_rate)
        decades = np.log10(np.maximum(_power(frames * np.hanning(size + 1)[:-1], size) @ filters, 1e-10))
        return np.asarray((np.maximum(decades, decades.max() - 8) + 4) / 4, np.float32)


def _power(frames: Array, size: int) -> Array:
    spectrum = np.fft.rfft(frames, size)
    return np.asarray(spectrum.real**2 + spectrum.imag**2)


def _triangles(places: Array, corners: Array) -> Array:
    """Return places x filters. Filter k rises from corner k to the next, and falls to the one after."""
    return np.stack([np.interp(places, corners[k : k + 3], (0, 1, 0)) for k in range(len(corners) - 2)], axis=1)


@lru_cache(maxsize=2)
def _slaney_filters(bins: int, size: int, rate: int) -> Array:
    """Return filters of equal area up to 8 kHz. The scale has 15 mels up to 1 kHz, and 27 for each factor of 6.4."""
    mels = np.linspace(0, 15 + 27 * np.log(8) / np.log(6.4), bins + 2)
    corners = np.where(mels < 15, mels * 1000 / 15, 1000 * 6.4 ** ((mels - 15) / 27))
    return np.asarray(_triangles(np.linspace(0, rate // 2, size // 2 + 1), corners) * 2 / (corners[2:] - corners[:-2]))


# Kaldi's filter banks at 16 kHz: frames of 25 ms every 10 ms.

FRAME, FRAME_HOP, FFT_SIZE = 400, 160, 512
PREEMPHASIS, LOWEST_HZ = 0.97, 20
POVEY_POWER = 0.85
INT16_SCALE = 32768


@lru_cache(maxsize=2)
def _kaldi_filters(bins: int) -> Array:
    def mel(hertz: Any) -> Any:
        return np.log1p(hertz / 700)

    corners = np.linspace(mel(LOWEST_HZ), mel(SPEECH_RATE / 2), bins + 2)
    return _triangles(mel(np.fft.rfftfreq(FFT_SIZE, 1 / SPEECH_RATE)), corners)


def _filter_bank(audio: Array, bins: int, window_power: float) -> Array:
    """Return frames x bins, with at least the two frames that a variance needs."""
    audio = _padded(audio, max(len(audio), FRAME + FRAME_HOP), 0).astype(np.float64)
    frames = sliding_window_view(audio, FRAME)[::FRAME_HOP]
    frames = frames - frames.mean(axis=1, keepdims=True)
    frames -= PREEMPHASIS * np.concatenate([frames[:, :1], frames[:, :-1]], axis=1)
    energies = _power(frames * np.hanning(FRAME) ** window_power, FFT_SIZE) @ _kaldi_filters(bins)
    return np.asarray(np.log(np.maximum(energies, np.finfo(np.float32).eps)))


class Speech2Text(Extractor):
    time_last = False
    keeps_tail = True

    @property
    def bins(self) -> int:
        return self.settings.num_mel_bins or 80

    def describe(self) -> str:
        return f"{type(self).__name__}'s log-mel filter banks of {self.bins} values a frame"

    def steps(self, samples: int) -> int:
        return max(2, 1 + (samples - FRAME) // FRAME_HOP)

    def samples(self, steps: int) -> int:
        return FRAME + (steps - 1) * FRAME_HOP

    def __call__(self, audio: Array, steps: int) -> Array:
        settings, banks = self.settings, _filter_bank(audio * INT16_SCALE, self.bins, POVEY_POWER)
        if settings.do_ceptral_normalize and settings.normalize_means:
            banks -= banks.mean(axis=0)
        if settings.do_ceptral_normalize and settings.normalize_vars:
            deviation = banks.std(axis=0)
            banks /= np.where(deviation > EPSILON, deviation, 1)  # Digital silence has none.
        return _padded(banks, steps, settings.padding_value).astype(np.float32)


class AST(Speech2Text):
    keeps_tail = False

    @property
    def bins(self) -> int:
        return self.settings.num_mel_bins or 128

    @property
    def usual_steps(self) -> int:
        return self.settings.max_length

    def __call__(self, audio: Array, steps: int) -> Array:
        banks = _padded(_filter_bank(audio, self.bins, 1), steps, 0)
        if self.settings.do_normalize is not False:
            banks = (banks - self.settings.mean) / (2 * self.settings.std)
        return banks.astype(np.float32)


class SeamlessM4T(Speech2Text):
    """Each step is `stride` frames side by side. The frames are first padded to an even number."""

    @property
    def bins(self) -> int:
        return super().bins * self.settings.stride

    def steps(self, samples: int) -> int:
        frames = super().steps(samples)
        return max(1, (frames + frames % 2) // self.settings.stride)

    def real_steps(self, samples: int) -> int:
        # A step counts if its second frame does.
        return min(self.steps(samples), len(range(1, super().steps(samples), self.settings.stride)))

    def samples(self, steps: int) -> int:
        return super().samples(steps * self.settings.stride)

    def __call__(self, audio: Array, steps: int) -> Array:
        banks = _filter_bank(audio * INT16_SCALE, super().bins, POVEY_POWER)
        banks = (banks - banks.mean(axis=0)) / np.sqrt(banks.var(axis=0, ddof=1) + EPSILON)
        banks = _padded(banks, steps * self.settings.stride, self.settings.padding_value)
        return banks.reshape(steps, -1).astype(np.float32)


EXTRACTORS = {f"{each.__name__}FeatureExtractor": each for each in (Wav2Vec2, Whisper, AST, Speech2Text, SeamlessM4T)}


def shipped_extractor(shipped: Shipped) -> Extractor | None:
    """Return the extractor that the model's side files describe. One that is not known is a plain `Extractor`."""
    for file, keys in _descriptions(shipped):
        name = str(keys.get("feature_extractor_type") or "")
        kind = EXTRACTORS.get(name, Extractor)
        if kind is Extractor and "sampling_rate" not in keys:  # That of an image model.
            continue
        read = {"feature_extractor_type", "sampling_rate", "do_normalize"} if kind is Extractor else keys
        try:
            given = {key: keys[key] for key in read if keys.get(key) is not None}
            settings = msgspec.convert(given, Settings, strict=False)
        except msgspec.ValidationError as error:
            raise Refusal(
                f"{shipped.file(file)} has a setting that cannot be right: {error}.",
                "Correct it, or download it again.",
            ) from None
        if issubclass(kind, Speech2Text) and settings.sampling_rate != SPEECH_RATE:
            problem = f"{shipped.file(file)} asks for {name} at {settings.sampling_rate} Hz."
            raise Refusal(f"{problem} edgeproof computes it only at {SPEECH_RATE} Hz.", OWN_CODE)
        return kind(settings, f"as {file} says")
    return None


def _descriptions(shipped: Shipped) -> Iterator[tuple[str, dict[str, Any]]]:
    """Yield each place that may describe the extractor, in the order in which transformers looks."""
    for part in ("feature_extractor", "audio_processor"):
        if isinstance(nested := shipped.config("processor_config.json").get(part), dict):
            yield "processor_config.json", nested
    yield "preprocessor_config.json", shipped.config("preprocessor_config.json")
    if (model := shipped.config("config.json")).get("model_type") == "whisper":
        keys = {"feature_extractor_type": "WhisperFeatureExtractor", "feature_size": model.get("num_mel_bins")}
        yield "config.json", keys


def guessed_extractor(sizes: tuple[int | None, ...]) -> Extractor | None:
    """Return Whisper's extractor for an input of its shape, which no other common model has."""
    bins = next((bins for bins in (80, 128) if sizes in ((bins, 3000), (3000, bins))), None)
    origin = "which is a guess from its shape: put the model's preprocessor_config.json beside it"
    return Whisper(Settings(feature_size=bins), origin) if bins else None
