"""From files to the exact tensors."""

from pathlib import Path

import builders
import numpy as np
import pytest
from helpers import feed, refusal, saved
from numpy.testing import assert_allclose, assert_array_equal
from PIL import Image

from edgeproof.inputs.arrays import divide

COLOUR = np.array([255, 102, 0])


def picture(name="orange.png", size=(30, 20), colour=COLOUR):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Image.new("RGB", size, tuple(colour)).save(name)
    return name


def pixel(source, variant=0):
    return source.sample(0)[variant][0].reshape(-1, 3)[0]


@pytest.fixture
def nhwc():
    return builders.identity("nhwc.onnx", "1,8,6,3")


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({}, [1, 0.4, 0]),
        ({"normalize": "raw"}, COLOUR),
        ({"normalize": "-1..1"}, [1, -0.2, -1]),
        ({"normalize": "ImageNet"}, (COLOUR / 255 - [0.485, 0.456, 0.406]) / [0.229, 0.224, 0.225]),
        (
            {"normalize": "imagenet", "bgr": True},
            ((COLOUR / 255 - [0.485, 0.456, 0.406]) / [0.229, 0.224, 0.225])[::-1],
        ),
        ({"mean": (0.485, 0.456, 0.406), "std": (0.2,)}, (COLOUR / 255 - [0.485, 0.456, 0.406]) / 0.2),
        ({"mean": (1, 2, 3), "std": (2,), "bgr": True}, [-0.5, 50, 126]),
        ({"mean": (127.5,)}, COLOUR - 127.5),
        ({"bgr": True}, [0, 0.4, 1]),
    ],
)
def test_normalization_flags(nhwc, settings, expected):
    assert_allclose(pixel(feed(nhwc, paths=picture(), **settings)), expected, atol=1e-5)


def test_a_guessed_normalization_is_said_to_be_one(nhwc):
    source = feed(nhwc, paths=picture())
    assert source.describe_inputs(0) == ["x 1x8x6x3 float32, NHWC RGB, 0..1 (a guess), stretched"]
    assert [note.code for note in source.notes] == ["normalization-guessed"]


def test_a_quantized_twin_gives_the_scale(nhwc):
    twin = builders.dequantizer("twin.tflite", (1, 8, 6, 3), scale=2 / 255, zero_point=0)
    source = feed(nhwc, twin, paths=picture())
    assert_array_equal(pixel(source, 1), COLOUR - 128)
    assert_allclose(pixel(source), (COLOUR - 128) * 2 / 255, atol=1e-6)
    assert "the input scale of twin.tflite" in source.describe_inputs(0)[0]


def test_tflite_metadata_gives_the_scale(corpus):
    source = feed(corpus / "tflite/mobilenet_v1_0.25_224_fp32.tflite", paths=picture())
    assert_allclose(pixel(source), [1, -0.2, -1], atol=1e-6)
    assert "metadata" in source.describe_inputs(0)[0]


def test_an_integer_input_without_a_scale_takes_plain_pixels():
    model = builders.identity("bytes.onnx", "1,8,6,3", "uint8")
    assert_array_equal(pixel(feed(model, paths=picture())), COLOUR)
    assert "cannot be normalized" in refusal(feed, model, paths=picture(), normalize="unit")


def test_each_variant_gets_its_own_size_and_layout_from_one_picture():
    left_red = np.zeros((40, 40, 3), np.uint8)
    left_red[:, :20, 0] = 255
    Image.fromarray(left_red).save("half.png")
    shapes = {"a.onnx": "1,8,6,3", "b.onnx": "1,3,4,10", "c.onnx": "2,1,4,4"}
    (a,), (b,), (c,) = feed(*(builders.identity(*each) for each in shapes.items()), paths="half.png").sample(0)
    assert (a[0, -1, 0].tolist(), a[0, 0, -1].tolist()) == ([1, 0, 0], [0, 0, 0])
    assert (b[0, :, -1, 0].tolist(), b[0, :, 0, -1].tolist()) == ([1, 0, 0], [0, 0, 0])
    assert_allclose(c[:, 0, 0, 0], [0.299, 0.299], atol=0.002)


def test_an_open_size_is_the_pictures_unless_the_model_cannot_take_that():
    assert feed(builders.identity("any.onnx", "n,3,h,w"), paths=picture(size=(70, 45))).shapes(0) == [(1, 3, 45, 70)]
    text = """(float[n,3,h,w] x) => (float[n,3,h,w] y) {
        small = MaxPool<kernel_shape = [2, 2], strides = [2, 2]>(x)
        large = Resize(small, , scales)
        y = Add(x, large)
    }"""
    pyramid = builders.onnx_model("pyramid.onnx", text, scales=np.float32([1, 1, 2, 2]))
    assert feed(pyramid, paths=picture(size=(70, 45))).shapes(0) == [(1, 3, 32, 64)]


def test_a_folder_is_read_in_natural_order_without_its_clutter(nhwc):
    for name, red in (("10.PNG", 10), ("2.bmp", 2), ("sub/1.png", 99)):
        picture(f"photos/{name}", colour=(red, 0, 0))
    for name in ("._2.bmp", "Thumbs.db", "notes.docx"):
        Path("photos", name).write_text("not an image")
    source = feed(nhwc, paths="photos", normalize="raw")
    assert [source.sample(k)[0][0][0, 0, 0, 0] for k in range(source.count)] == [2, 10, 99]
    assert [note.message for note in source.notes] == ["Left out, as they are not inputs: notes.docx."]


@pytest.mark.parametrize(
    ("stored", "wanted", "count", "shape"),
    [
        ((1, 4), (1, 4), 1, (1, 4)),
        ((4,), (1, 4), 1, (1, 4)),
        ((5, 4), (1, 4), 5, (1, 4)),
        ((5, 1, 4), (1, 4), 5, (1, 4)),
        ((6, 4), (2, 4), 3, (2, 4)),
        ((5,), (1, 1), 5, (1, 1)),
        ((5,), (), 5, ()),
        ((576,), (1, None), 1, (1, 576)),
        ((3, 576), (1, None), 3, (1, 576)),
        ((4, 4), (1, 1, None, None), 1, (1, 1, 4, 4)),
        ((5, 28, 28), (1, 28, 28, 1), 5, (1, 28, 28, 1)),
        ((5, 784), (1, 1, 28, 28), 5, (1, 1, 28, 28)),
        ((5, 8, 6, 3), (1, 3, 8, 6), 5, (1, 3, 8, 6)),
        ((8, 6, 3), (1, 3, None, None), 1, (1, 3, 8, 6)),
    ],
)
def test_how_arrays_divide_into_samples(stored, wanted, count, shape):
    division = divide(stored, wanted)
    assert (division.count, division.shape) == (count, shape)


@pytest.mark.parametrize(("stored", "wanted"), [((144,), (1, 3, 8, 6)), ((1, 6, 8, 3), (1, 8, 6, 3)), ((3,), (1, 4))])
def test_arrays_are_not_reshaped_where_that_would_scramble_them(stored, wanted):
    assert divide(stored, wanted) is None


@pytest.mark.parametrize("dtype", [">f8", "<f2", ">i2", "u1"])
def test_any_byte_order_and_memory_order(dtype):
    values = np.asfortranarray(np.arange(24).reshape(3, 8).astype(dtype))
    (tensor,) = feed(builders.scaled("m.onnx", 1), paths=saved("x.npy", values)).sample(1)[0]
    assert_array_equal(tensor, np.arange(8, 16, dtype=np.float32)[None], strict=True)


def test_stored_integers_mean_the_same_to_the_float_twin():
    models = builders.identity("float.onnx", "1,3"), builders.dequantizer("int8.tflite")
    (real,), (stored,) = feed(*models, paths=saved("x.npy", np.int8([-128, -77, 127]))).sample(0)
    assert_allclose(real[0], [0, 0.2, 1], atol=1e-6)
    assert stored.tolist() == [[-128, -77, 127]]


def test_inputs_can_be_named_and_one_value_serves_all_samples():
    paths = [f"ids={saved('a.npy', [[1, 2, 3], [4, 5, 6]])}", saved("type_ids.npy", [0, 1, 0])]
    source = feed(builders.tokens(), paths=paths)
    assert [tensor.tolist() for tensor in source.sample(1)[0]] == [[[4, 5, 6]], [[0, 1, 0]], [[1, 1, 1]]]
    assert "attention_mask" in source.notes[0].message


def test_generated_data_follows_the_seed(nhwc):
    first, again, other = (feed(nhwc, seed=seed).sample(3)[0][0] for seed in (1, 1, 2))
    assert_array_equal(first, again)
    assert not np.array_equal(first, other)


def test_bad_inputs_are_explained(nhwc):
    Path("empty").mkdir()
    Path("text.jpg").write_text("hello")
    Path("cut.npy").write_bytes(Path(saved("whole.npy", np.zeros((9, 8, 6, 3)))).read_bytes()[:500])
    np.save("objects.npy", np.array([{}]))
    for path, words in {
        "nowhere": "does not exist",
        "empty": "holds no inputs",
        "text.jpg": "it is no image",
        "cut.npy": "truncated",
        "objects.npy": "Python objects",
        saved("small.npy", np.zeros(5)): "Save it as 1x8x6x3",
        saved("none.npy", np.zeros((0, 8, 6, 3))): "is empty",
    }.items():
        assert words in refusal(feed, nhwc, paths=path)
    assert "takes none" in refusal(feed, builders.double(), paths=picture())
    assert "Did you mean type_ids?" in refusal(
        feed, builders.tokens(), paths=saved("k.npz", ids=[1, 2, 3], typeids=[0] * 3)
    )
    assert "such as 0.5" in refusal(feed(builders.tokens(), paths=saved("ids.npy", [0.5, 1, 2])).sample, 0)
    assert "does not fit" in refusal(feed, nhwc, shapes={"x": (1, 3, 8, 6)})
    assert "are for images" in refusal(feed, builders.double(), normalize="unit")
    assert "needs from 1 to" in refusal(feed, builders.open_convolution(), shapes={"x": (1, 1, 10**6, 10**6)})
