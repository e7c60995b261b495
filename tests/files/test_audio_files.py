"""Audio files as people have them."""

import shutil
import struct
import sys
import tracemalloc
from pathlib import Path

import av
import builders
import numpy as np
import pytest
from helpers import checked, feed, refusal
from numpy.testing import assert_allclose, assert_array_equal
from scipy.io import wavfile
from scipy.signal import resample_poly

from edgeproof.inputs.audio_files import AudioFile

TONE = 0.5 * np.sin(2 * np.pi * 440 * np.arange(48001) / 48000)
PCM16 = np.rint(TONE * 32768).astype("<i2").tobytes()
TAG = b"LIST" + struct.pack("<I", 4) + b"INFO"


def wav(data=PCM16, bits=16, codec=1, channels=1, size=None, extensible=False, riff=b"RIFF", before=b"", after=b""):
    frame = channels * bits // 8
    form = struct.pack("<HHIIHH", 0xFFFE if extensible else codec, channels, 48000, 48000 * frame, frame, bits)
    if extensible:
        form += struct.pack("<HHIH14x", 22, bits, 0, codec)
    chunks = before + b"fmt " + struct.pack("<I", len(form)) + form
    chunks += b"data" + struct.pack("<I", len(data) if size is None else size) + data + bytes(len(data) % 2) + after
    return riff + struct.pack("<I", 0 if size is not None else 4 + len(chunks)) + b"WAVE" + chunks


def whole(path, rate=None):
    file = AudioFile(path)
    return file.read(0, file.length_at(rate or file.rate), rate or file.rate)


WIDE = np.rint(TONE * 2**31).astype("<i4")
WAVS = {
    "8 bits": wav(np.rint(TONE * 128 + 128).astype("u1").tobytes(), 8, after=TAG),
    "24 bits": wav(WIDE.view("u1").reshape(-1, 4)[:, 1:].tobytes(), 24, extensible=True),
    "32 bits": wav(WIDE.tobytes(), 32),
    "float": wav(TONE.astype("<f4").tobytes(), 32, 3, extensible=True),
    "double, stereo": wav(np.stack([2 * TONE, 0 * TONE], 1).tobytes(), 64, 3, 2),
    "tags": wav(before=b"JUNK\3\0\0\0abc\0", after=TAG),
    "rf64": wav(size=2**32 - 1, riff=b"RF64", before=b"ds64" + struct.pack("<IQQ12x", 28, 0, len(PCM16)), after=TAG),
    "big-endian": struct.pack(
        ">4sI8sIHHIIHH4sI", b"RIFX", 0, b"WAVEfmt ", 16, 1, 1, 48000, 96000, 2, 16, b"data", len(PCM16)
    )
    + np.frombuffer(PCM16, "<i2").byteswap().tobytes(),
    "piped": wav(size=2**32 - 1),
    "never closed": wav(size=0),
    "last closed midway": wav(size=4096),
}


@pytest.mark.parametrize("kind", WAVS)
def test_a_wav_file_needs_no_library(kind, monkeypatch):
    monkeypatch.setitem(sys.modules, "av", None)
    Path("a.wav").write_bytes(WAVS[kind])
    assert_allclose(whole("a.wav"), TONE, atol=2**-8 if kind == "8 bits" else 2**-16)


def encoded(name, codec):
    with av.open(name, "w") as container:
        stream = container.add_stream(codec, 48000, layout="stereo")
        frame = av.AudioFrame.from_ndarray(np.float32([1.5 * TONE, 0.5 * TONE]), "fltp", "stereo")
        frame.sample_rate, frame.pts = 48000, 0
        container.mux([*stream.encode(frame), *stream.encode()])
    return name


@pytest.mark.parametrize(
    ("name", "codec", "delay"),
    [
        ("a.flac", "flac", 0),
        ("a.mp3", "libmp3lame", 0),
        ("a.opus", "libopus", 0),
        ("a.ogg", "libopus", 0),
        ("a.m4a", "aac", 0),
        ("a.aac", "aac", 1024),  # This container does not state the encoder's delay.
        ("a.wav", "pcm_mulaw", 0),
        ("a.aiff", "pcm_s16be", 0),
    ],
)
def test_other_files_go_through_pyav(name, codec, delay, monkeypatch):
    found = whole(encoded(name, codec))[delay:]
    assert 0 <= len(found) - len(TONE) < 1024
    assert np.sqrt(np.mean((found[: len(TONE)] - TONE) ** 2)) < 0.03
    monkeypatch.setitem(sys.modules, "av", None)
    assert "pip install av" in refusal(AudioFile, shutil.copy(name, f"copy of {name}"))


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (b"", "Cannot read the audio"),
        (b"<html>Not found</html>", "Cannot read the audio"),
        (wav()[:30], "header is incomplete"),
        (wav(b""), "holds no audio"),
        (wav(channels=0), "header is damaged"),
        (wav(np.float32([0, np.nan]).tobytes(), 32, 3), "NaN"),
    ],
    ids=range(6),
)
def test_a_damaged_file_is_refused(content, words):
    Path("a.wav").write_bytes(content)
    assert words in refusal(whole, "a.wav")


@pytest.mark.parametrize(("own", "rate"), [(44100, 16000), (8000, 16000), (48000, 16000), (11025, 48000)])
def test_blocks_hold_what_resampling_the_whole_gives(own, rate):
    noise = np.random.default_rng(0).uniform(-1, 1, 10 * own + 1).astype(np.float32)
    wavfile.write("a.wav", own, noise)
    expected, file = resample_poly(noise, rate, own), AudioFile("a.wav")
    assert_array_equal(file.read(131000, 131100, rate), expected[131000:131100])
    assert_array_equal(whole("a.wav", rate), expected)


def test_a_file_beyond_four_gibibytes_is_read_in_little_memory():
    with open("a.wav", "wb") as file:
        file.write(wav(b"", size=2**32 - 1))
        file.seek(5 * 2**30, 1)
        file.write(PCM16)
    tracemalloc.start()
    found = AudioFile("a.wav").read(5 * 2**29, 5 * 2**29 + len(TONE), 48000)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert_allclose(found, TONE, atol=2**-16)
    assert peak < 2**22


def test_a_video_gives_its_audio_to_a_model_that_takes_no_images(corpus):
    fed = feed(builders.identity("m.onnx", "1,t"), paths=encoded("a.mkv", "flac"))
    assert_allclose(fed.sample(0)[0][0][0], TONE, atol=1e-4)
    assert feed(builders.identity("mel.onnx", "1,80,3000"), paths="a.mkv").describe() == "1 audio clip"
    assert feed(corpus / "onnx/silero_vad.onnx", paths="a.mkv").count == 32


def test_a_transcript_is_refused_for_a_recording_in_pieces():
    Path("a.wav").write_bytes(wav())
    Path("said.tsv").write_text("a.wav\tone long tone\n")
    given = {"inputs": "a.wav", "labels": "said.tsv", "window": "0.4s", "on": "ort:cpu"}
    assert "cut into 3 samples" in refusal(checked, builders.identity("m.onnx", "1,t"), **given)
