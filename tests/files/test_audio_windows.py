"""How recordings are cut into windows, and what the inputs beside the audio get."""

import builders
import numpy as np
import pytest
from helpers import feed, notes, refusal, saved
from numpy.testing import assert_array_equal
from scipy.io import wavfile

from edgeproof.formats.read import read_model
from edgeproof.inputs import audio
from edgeproof.inputs.files import file_of
from edgeproof.inputs.slots import make_slots
from edgeproof.schema.plan import Inputs


def ramp(length, name="ramp.wav", rate=16000):
    """Sample n has the value n + 1, so a window shows where it was cut."""
    wavfile.write(name, rate, np.arange(1, length + 1, dtype=np.float32))
    return name


def streamed(model, *files, **settings):
    inputs = Inputs(**settings)
    slots = make_slots([read_model(model)], inputs.shapes)
    (note,) = audio.add_recordings(files, audio.taker(files[0], slots), slots, inputs, True)
    return slots, note.message


@pytest.mark.parametrize(
    ("shape", "settings", "window", "hop", "context", "count"),
    [
        ("1,t", {"window": "100"}, 100, 100, 0, 11),
        ("1,t", {"window": "10ms", "hop": "0.005s", "context": "1ms"}, 160, 80, 16, 13),
        ("1,128", {"context": "28"}, 100, 100, 28, 11),
        ("1,128", {"window": "100", "hop": "700"}, 100, 700, 28, 2),
        ("n,1,t", {"shapes": {"x": (1, 1, 200)}, "hop": "1"}, 200, 1, 0, 851),
        ("t", {"window": "2000"}, 2000, 2000, 0, 1),
    ],
)
def test_streamed_windows(shape, settings, window, hop, context, count):
    (slot,), _ = streamed(builders.identity("m.onnx", shape), ramp(1050), **settings)
    (source,) = slot.column.sources
    padded = np.concatenate([np.zeros(context), np.arange(1, 1051), np.zeros(window)])
    assert (source.count, slot.baseline.varying) == (count, {})
    heard = set()
    for k in range(count):
        assert source.read(k).shape == slot.baseline.sizes
        assert_array_equal(source.read(k).ravel(), padded[k * hop : k * hop + context + window])
        new = set(range(k * hop, min(1050, k * hop + window))) - heard
        assert source.seconds(k) == len(new) / 16000
        heard |= new
    names = {source.name(k) for k in range(count)}
    assert len(names) == count and {file_of(name) for name in names} == {"ramp.wav"}


@pytest.mark.parametrize(
    ("shape", "settings", "words"),
    [
        ("1,t", {}, "--window 512"),
        ("1,128", {"window": "200"}, "add up to 128"),
        ("1,128", {"context": "128"}, "add up to 128"),
        ("1,128", {"window": "100", "context": "0"}, "add up to 128"),
        ("1,128", {"hop": "0.01ms"}, "is 0 samples"),
    ],
)
def test_windows_that_cannot_be_are_refused(shape, settings, words):
    assert words in refusal(streamed, builders.identity("m.onnx", shape), ramp(1050), **settings)


@pytest.mark.parametrize(
    ("settings", "rate", "length", "count"),
    [
        ({}, 16000, 576, 32),
        ({"shapes": {"input": (1, 576)}}, 16000, 576, 32),
        ({"window": "32ms"}, 16000, 576, 32),
        ({"sample_rate": 8000}, 8000, 288, 32),
        ({"shapes": {"input": (1, 288)}}, 8000, 288, 32),
        ({"shapes": {"input": (1, 512)}, "context": "0"}, 16000, 512, 32),
    ],
)
def test_silero_gets_its_window_and_its_rate(corpus, settings, rate, length, count):
    (heard, _, sr), note = streamed(corpus / "onnx/silero_vad.onnx", ramp(44100, rate=44100), **settings)
    assert (heard.baseline.sizes, heard.column.count) == ((1, length), count)
    assert sr.column.sources[0].read(5) == rate and f"at {rate} Hz" in note
    assert np.count_nonzero(heard.column.sources[0].read(0)) == rate * 32 // 1000


def test_silero_is_not_run_in_a_way_that_hears_nothing(corpus):
    model = corpus / "onnx/silero_vad.onnx"
    assert "--shape input=1x576" in refusal(streamed, model, ramp(999), shapes={"input": (1, 512)})
    assert "16000 or 8000 Hz" in refusal(streamed, model, ramp(999), sample_rate=44100)


def test_the_older_silero_has_no_context():
    text = """(float[n,t] input, int64 sr, float[2,n,64] h, float[2,n,64] c)
        => (float[n,t] output, float[2,n,64] hn, float[2,n,64] cn)
        { output = Identity(input) hn = Identity(h) cn = Identity(c) }"""
    slots, note = streamed(builders.onnx_model("v4.onnx", text), ramp(999))
    assert slots[0].baseline.sizes == (1, 512) and "Silero" in note
    assert "takes audio at 16000 Hz" in refusal(streamed, "v4.onnx", "ramp.wav", sample_rate=8000)


def test_a_rate_given_as_data_is_the_rate_of_the_audio(corpus):
    paths = [ramp(999), saved("sr.npy", np.int64(8000))]
    assert "at 8000 Hz" in notes(feed(corpus / "onnx/silero_vad.onnx", paths=paths))["sound"]
    assert "follows --sample-rate" in refusal(feed, corpus / "onnx/silero_vad.onnx", paths=paths, sample_rate=16000)
