"""Clips at their own lengths, and what the side files of a speech model say to do with them."""

import json
from pathlib import Path

import builders
import numpy as np
import pytest
from helpers import feed, notes, refusal
from numpy.testing import assert_allclose, assert_array_equal
from scipy.io import wavfile


def clip(name, length, rate=16000):
    """Save a rising tone over faint noise, and return its samples."""
    time = np.arange(length) / 16000
    noise = np.random.RandomState(0).uniform(-0.01, 0.01, length)
    samples = np.float32(0.1 + 0.3 * np.sin(2 * np.pi * (300 + 2000 * time) * time) + noise)
    wavfile.write(name, rate, samples)
    return samples


def described(kind, file="preprocessor_config.json", **keys):
    keys = {"feature_extractor_type": f"{kind}FeatureExtractor", "sampling_rate": 16000, **keys}
    Path(file).write_text(json.dumps({"feature_extractor": keys} if file == "processor_config.json" else keys))


def model(shape, beside="int64[n,t] attention_mask"):
    text = f"(float[{shape}] x, {beside}) => (float[{shape}] y) {{ y = Identity(x) }}"
    return builders.onnx_model("m.onnx", text)


def test_clips_keep_their_lengths_and_long_ones_are_cut():
    short, long = clip("a.wav", 5000), clip("b.wav", 60 * 16000 + 3)
    fed = feed(model("n,t", "int32[n] x_lens"), paths=["a.wav", "b.wav"])
    samples = [fed.sample(k)[0] for k in range(fed.count)]
    assert [(x.shape, length.tolist()) for x, length in samples] == [
        ((1, 5000), [5000]),
        ((1, 480000), [480000]),
        ((1, 480000), [480000]),
        ((1, 16000), [1600]),
    ]
    assert_array_equal(np.concatenate([x[0] for x, _ in samples]), np.concatenate([short, long, np.zeros(15997)]))
    assert fed.ports(0)[0].varying == {1: (5000, 480000)}
    assert "cuts 1 of 2 recordings" in notes(fed)["sound"] and "generated-data" not in notes(fed)
    assert feed("m.onnx", paths="b.wav", window="61s").shapes(0)[0] == (1, len(long))


@pytest.mark.parametrize("file", ["preprocessor_config.json", "processor_config.json"])
def test_a_waveform_is_normalized_before_it_is_padded(file):
    described("Wav2Vec2", file, sampling_rate=8000, do_normalize=True)
    samples = clip("a.wav", 3000, 8000)
    clip("b.wav", 9000), clip("c.wav", 9000)
    fed = feed(model("n,4000"), paths=["a.wav", "b.wav", "c.wav"])
    values, mask = fed.sample(0)[0]
    assert_allclose(values[0], np.pad((samples - samples.mean()) / samples.std(), (0, 1000)), atol=1e-4)
    assert mask.tolist() == [[1] * 3000 + [0] * 1000]
    assert [fed.sample(k)[0][1].sum() for k in range(fed.count)] == [3000, 4000, 800, 4000, 800]


def test_audio_that_fills_no_window_is_accounted_for():
    clip("a.wav", 24000)
    assert "0.5 s after the last full" in notes(feed(builders.identity("m.onnx", "1,16000"), paths="a.wav"))["sound"]


# For a clip of 8,080 samples: the shape, every 997th value from the 5th on, and the mask's sum, by transformers 5.27.
FEATURES = [
    ("Whisper", {"chunk_length": 1}, "n,a,b", (1, 80, 100), [1.0991, 1.2744, -0.6997, -0.6997, -0.6997], 51),
    ("AST", {"max_length": 60}, "n,a,128", (1, 60, 128), [-0.8982, 0.0486, -0.0929, 0.9825, -0.6008], 49),
    ("Speech2Text", {}, "n,t,80", (1, 49, 80), [2.5013, -0.5247, -1.3765, -0.2254], 49),
    ("SeamlessM4T", {"padding_value": 1}, "n,t,160", (1, 25, 160), [2.4756, -0.5193, -1.3624, -0.2231, 1.0], 24),
]


@pytest.mark.parametrize(("kind", "keys", "declared", "shape", "values", "real"), FEATURES)
def test_features_are_the_publishers(kind, keys, declared, shape, values, real):
    described(kind, **keys)
    clip("a.wav", 8080)
    found, mask = feed(model(declared), paths="a.wav").sample(0)[0]
    assert (found.shape, mask.sum()) == (shape, real)
    assert_allclose(found.ravel()[5::997][: len(values)], values, atol=1e-3)


@pytest.mark.parametrize("kind", ["Whisper", "AST", "Speech2Text", "SeamlessM4T"])
def test_a_moment_of_silence_gives_finite_features(kind):
    described(kind)
    wavfile.write("a.wav", 16000, np.zeros(10, np.int16))
    assert np.isfinite(feed(model("n,a,b"), paths="a.wav").sample(0)[0][0]).all()


def test_whisper_is_known_by_its_config_or_guessed_by_its_shape():
    clip("a.wav", 31 * 16000)
    guessed = feed(builders.identity("m.onnx", "1,3000,128"), paths="a.wav")
    assert "a guess" in notes(guessed)["sound"]
    Path("config.json").write_text('{"model_type": "whisper", "num_mel_bins": 128}')
    known = feed(builders.identity("m.onnx", "n,bins,frames"), paths="a.wav")
    assert "as config.json says" in notes(known)["sound"]
    assert [known.name(k) for k in range(known.count)] == ["a.wav@0.00s", "a.wav@30.00s"]
    assert_array_equal(known.sample(1)[0][0][0], guessed.sample(1)[0][0][0].T)
    shorter = feed("m.onnx", paths="a.wav", window="10s")
    assert (shorter.count, shorter.shapes(0)) == (4, [(1, 128, 3000)])


@pytest.mark.parametrize(
    ("kind", "keys", "shape", "settings", "words"),
    [
        (None, {}, "1,t,80", {}, "preprocessor_config.json beside"),
        ("Clap", {}, "1,1,1001,64", {}, "how ClapFeatureExtractor computes"),
        ("Other", {"do_normalize": True}, "1,t", {}, "--preprocess"),
        ("Whisper", {}, "1,128,3000", {}, "does not fit Whisper's log-mel spectrogram of 80 bins"),
        ("Whisper", {}, "n,t,384", {}, "such as its encoder"),
        ("Whisper", {}, "1,80,3000", {"sample_rate": 8000}, "Leave out --sample-rate"),
        ("Whisper", {"hop_length": 0}, "1,80,3000", {}, "hop_length"),
        ("AST", {"sampling_rate": 44100}, "1,1024,128", {}, "only at 16000 Hz"),
    ],
)
def test_features_that_are_not_known_are_refused(kind, keys, shape, settings, words):
    clip("a.wav", 999)
    if kind:
        described(kind, **keys)
    assert words in refusal(feed, builders.identity("m.onnx", shape), paths="a.wav", **settings)
