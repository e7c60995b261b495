"""Photos, videos, sound, text and raw files, as people have them."""

import json
import struct
import wave
import zlib
from pathlib import Path

import av
import builders
import numpy as np
import pytest
from helpers import checked, feed, notes, outputs, refusal, saved, verdicts
from numpy.testing import assert_allclose, assert_array_equal
from PIL import Image

from edgeproof.schema import values


@pytest.fixture
def square():
    return builders.identity("square.onnx", "1,20,20,3")


def pixels(model, path, sample=0, **settings):
    return feed(model, paths=path, normalize="raw", **settings).sample(sample)[0][0][0]


def left_half_white(size=(40, 20)):
    picture = Image.new("RGB", size)
    picture.paste("white", (0, 0, size[0] // 2, size[1]))
    return picture


@pytest.mark.parametrize(
    ("name", "make", "expected"),
    [
        ("gray.PNG", lambda: Image.new("L", (9, 9), 100), [100] * 3),
        ("palette.gif", lambda: Image.new("RGB", (9, 9), (200, 100, 0)).quantize(), [200, 100, 0]),
        ("alpha.png", lambda: Image.new("RGBA", (9, 9), (0, 0, 0, 128)), [127] * 3),
        ("print.JPG", lambda: Image.new("CMYK", (9, 9), (0, 255, 255, 0)), [255, 0, 0]),
        ("deep.png", lambda: Image.fromarray(np.full((9, 9), 100 * 257, np.uint16)), [100] * 3),
        ("deep.tiff", lambda: Image.fromarray(np.full((9, 9), 100 * 257, np.uint16)), [100] * 3),
        ("صورة 写真.webp", lambda: Image.new("RGB", (9, 9), (200, 100, 0)), [200, 100, 0]),
    ],
)
def test_colour_modes(square, name, make, expected):
    make().save(name)
    assert_allclose(pixels(square, name)[5, 5], expected, atol=3)


def test_exif_rotation(square):
    exif = Image.Exif()
    exif[0x0112] = 6
    left_half_white().save("phone.jpg", exif=exif)
    assert_allclose(pixels(square, "phone.jpg")[[2, 17], 10, 0], [255, 0], atol=5)


def test_stray_and_broken_files_in_a_folder(square):
    Path("photos").mkdir()
    left_half_white().save("photos/real.jpg")
    for name in ("empty.jpg", "labels.txt", "labels.npy", "model.bin"):
        Path("photos", name).touch()
    source = feed(square, paths="photos")
    assert source.count == 1
    assert "empty.jpg, labels.npy, labels.txt, model.bin" in source.notes[0].message


def test_an_oversized_picture_is_refused_by_its_header(square):
    chunks = (b"IHDR" + struct.pack(">IIBBBBB", 12_000, 12_000, 8, 2, 0, 0, 0), b"IDAT", b"IEND")
    framed = (struct.pack(">I", len(each) - 4) + each + struct.pack(">I", zlib.crc32(each)) for each in chunks)
    Path("huge.png").write_bytes(b"\x89PNG\r\n\x1a\n" + b"".join(framed))
    assert "more than 120 million pixels" in refusal(feed, square, paths="huge.png")


def test_resize_modes(square):
    stripes = np.zeros((20, 40, 3), np.uint8) + 200
    stripes[:, :8] = 50
    Image.fromarray(stripes).save("wide.png")
    stretched, cropped, boxed = (
        pixels(square, "wide.png", resize=mode)[..., 0] for mode in ("stretch", "crop", "letterbox")
    )
    assert (stretched[0, 0], cropped.min()) == (50, 200)
    assert (boxed[:5].max(), boxed[15:].max(), boxed[5, 0], boxed[14, 19]) == (0, 0, 50, 200)


def test_a_region_is_widened_to_the_models_proportions_and_padded(square):
    Image.fromarray(np.broadcast_to(np.arange(50, 250, 2, dtype=np.uint8)[:, None], (100, 100, 3)).copy()).save(
        "ramp.png"
    )
    # 10 x 20 pixels at the left edge become 20 x 20, of which 5 columns lie outside.
    assert pixels(square, "ramp.png", roi=(0, 40, 10, 20))[7, :, 0].tolist() == [0] * 5 + list(range(50, 80, 2))


def video(name, frames=100, rotation=0, codec="mpeg4"):
    """Ten frames a second. A frame's left half has twice its number as its brightness, and its right half is white."""
    with av.open(name, "w") as container:
        stream = container.add_stream(codec, rate=10)
        stream.width, stream.height, stream.gop_size, stream.bit_rate = 64, 32, 25, 10**6
        if rotation:
            stream.set_display_rotation(rotation)
        for number in range(frames):
            values = np.full((32, 64, 3), 255, np.uint8)
            values[:, :32] = 2 * number
            container.mux(stream.encode(av.VideoFrame.from_ndarray(values)))
        container.mux(stream.encode())
    return name


@pytest.mark.parametrize(("name", "codec"), [("a.MP4", "mpeg4"), ("a.mkv", "libx264"), ("a.ts", "libx264")])
@pytest.mark.parametrize(
    ("frames", "expected"),
    [("4", [12, 37, 62, 87]), ("80%,20%,100%", [80, 20, 99]), ("1.5s,0:06", [15, 60]), ("0,26,27", [0, 26, 27])],
)
def test_frames_by_count_or_position(square, name, codec, frames, expected):
    source = feed(square, paths=video(name, codec=codec), normalize="raw", frames=values.frames(frames))
    found = [source.sample(k)[0][0][0, 10, 3, 1] / 2 for k in range(source.count)]
    # Lossy coding moves a gray level by up to one frame's step.
    assert_allclose(found, expected, atol=1.01)


def test_a_phones_rotation(square):
    # A quarter turn clockwise, as phones held upright store it, brings the left half to the top.
    frame = pixels(square, video("phone.mp4", frames=3, rotation=-90))
    assert_allclose(frame[[2, 17], 10, 0], [0, 255], atol=8)


def test_bad_videos(square):
    Path("broken.mp4").write_bytes(b"not a video" * 100)
    assert "Cannot read the video" in refusal(feed, square, paths="broken.mp4")
    assert "ends after 10.0 s" in refusal(feed, square, paths=video("a.mp4"), frames=values.frames("11s,"))
    assert feed(square, paths=video("b.mp4", frames=5), frames=50).count == 5


def test_raw_files():
    int8 = builders.dequantizer("int8.tflite")
    np.float32([0, 0.2, 1, 1, 1, 1]).astype("<f4").tofile("x.f32")
    np.int8([-128, -77, 127]).tofile("x.bin")
    for path, count in (("x.f32", 2), ("x.bin", 1)):
        source = feed(int8, paths=path)
        assert (source.count, source.sample(0)[0][0].tolist()) == (count, [[-128, -77, 127]])
    assert "takes 8" in refusal(feed, builders.double(), paths="x.bin")


def test_sound_is_mixed_scaled_resampled_and_cut():
    tone = 0.5 * np.sin(2 * np.pi * 100 * np.arange(8000) / 8000)
    with wave.open("tone.WAV", "wb") as file:
        file.setparams((2, 2, 8000, 0, "NONE", ""))
        file.writeframes(np.stack([tone * 32767, tone * 0], axis=1).astype("<i2").tobytes())
    windows = feed(builders.identity("m.onnx", "1,1600"), paths="tone.WAV", sample_rate=16000)
    assert windows.count == 10
    assert_allclose(windows.sample(3)[0][0][0], 0.25 * np.sin(2 * np.pi * 100 * np.arange(1600) / 16000), atol=0.002)
    assert feed(builders.identity("open.onnx", "n,t"), paths="tone.WAV").shapes(0) == [(1, 8000)]
    assert "takes none" in refusal(feed, builders.identity("mfcc.onnx", "1,49,10,1"), paths="tone.WAV")


@pytest.mark.parametrize(
    ("rates", "stated", "rate", "words"),
    [
        ((44100, 8000, 8000), None, 8000, "8000 Hz, the commonest of the files' rates (resampled files: 1 at 44100 Hz"),
        ((48000, 8000, 16000), None, 16000, "1 at 8000 Hz, 1 at 48000 Hz; give the model's with --sample-rate"),
        ((44100, 8000, 8000), 16000, 16000, "16000 Hz (resampled files: 2 at 8000 Hz, 1 at 44100 Hz)"),
        ((8000, 8000), None, 8000, "its own 8000 Hz"),
    ],
)
def test_files_of_mixed_rates_get_one_rate(rates, stated, rate, words):
    def tone(rate):
        return 0.5 * np.sin(2 * np.pi * 440 * np.arange(rate) / rate)

    for k, own in enumerate(rates):
        with wave.open(f"{k}.wav", "wb") as file:
            file.setparams((1, 2, own, 0, "NONE", ""))
            file.writeframes((tone(own) * 32767).astype("<i2").tobytes())
    fed = feed(builders.identity("m.onnx", "1,t"), paths=[f"{k}.wav" for k in range(len(rates))], sample_rate=stated)
    assert fed.count == len(rates)
    for k in range(fed.count):
        assert_allclose(fed.sample(k)[0][0][0][100:-100], tone(rate)[100:-100], atol=0.003)
    assert words in notes(fed)["sound"]


def test_a_voice_detector_on_speech(corpus):
    result = checked(
        corpus / "onnx/silero_vad.onnx", inputs=corpus / "data/yes_1000ms.wav", shapes={"input": "1x576"}, on="ort:cpu"
    )
    assert verdicts(result) == ["pass"]
    assert "16000 Hz" in notes(result.groups[0])["sound"]


def test_text_goes_through_the_tokenizer_beside_the_model():
    vocabulary = {word: number for number, word in enumerate(["[PAD]", "[UNK]", "red", "fox", "runs"])}
    tokenizer = {"version": "1.0", "added_tokens": [], "pre_tokenizer": {"type": "Whitespace"}}
    tokenizer["model"] = {"type": "WordLevel", "vocab": vocabulary, "unk_token": "[UNK]"}
    Path("lines.txt").write_bytes(b"\xef\xbb\xbfred fox\r\n\r\nfox runs very fast\r\n")
    model = builders.tokens("onnx/model.onnx")
    assert "--tokenizer" in refusal(checked, model, inputs="lines.txt")
    Path("tokenizer.json").write_text(json.dumps(tokenizer))
    result = checked(model, inputs="lines.txt", on="ort:cpu", save_inputs="fed.npz")
    with np.load("fed.npz") as fed:
        assert (fed["ids"].tolist(), fed["attention_mask"].tolist()) == (
            [[[2, 3, 0]], [[3, 4, 1]]],
            [[[1, 1, 0]], [[1, 1, 1]]],
        )
    assert "1 of 2 texts was cut to 3 tokens" in notes(result.groups[0])["inputs-cut"]


def test_preprocessing_by_the_users_own_function():
    left_half_white().save("a.png")
    Path("mine.py").write_text("def halves(picture):\n    return picture[0, [0, -1], 0] / 255\n")
    assert outputs(checked(builders.double(), inputs="a.png", preprocess="mine.py:halves"))["y"].tolist() == [[[2, 0]]]
    Path("row.csv").write_text("3,4")
    result = checked(
        builders.double(), inputs="row.csv", preprocess=lambda path: {"x": np.loadtxt(path, delimiter=",")}
    )
    assert outputs(result)["y"].tolist() == [[[6, 8]]]
    assert "an array of 1x2" in refusal(checked, builders.double(), inputs="a.png", preprocess=lambda picture: picture)


@pytest.mark.parametrize(("place", "again"), [("fed.npz", "fed-int8.npz"), ("fed", "fed/int8")])
def test_saved_inputs_are_each_variants_own_and_can_be_fed_again(place, again):
    files = builders.identity("m_fp32.onnx", "1,3"), builders.dequantizer("m_int8.tflite")
    data = saved("x.npy", [[0, 0.2, 1], [1, 1, 0]])
    checked(*files, inputs=data, on="openvino:cpu", save_inputs=place)
    source = feed(files[1], paths=again)
    assert_array_equal(
        [source.sample(k)[0][0] for k in range(2)], np.int8([[[-128, -77, 127]], [[127, 127, -128]]]), strict=True
    )
    assert "never overwrites" in refusal(checked, *files, inputs=data, save_inputs=place)


def test_scalars_and_outputs_that_are_not_tensors():
    text = "(float[1,2] x, float gain) => (seq(float[1,2]) y) { z = Mul(x, gain) y = SequenceConstruct(x, z) }"
    result = checked(builders.onnx_model("m.onnx", text), inputs=saved("x.npz", x=[1, 2], gain=3), on="ort:cpu")
    assert (verdicts(result), outputs(result)["y"].tolist()) == (["pass"], [[[[1, 2]], [[3, 6]]]])
