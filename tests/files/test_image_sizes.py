"""Images at their own sizes, the inputs that describe them, and HEIC files."""

import json
import sys
from pathlib import Path
from types import SimpleNamespace

import builders
import numpy as np
import pytest
from helpers import feed, notes, refusal
from PIL import ExifTags, Image, ImageFile


def photos(*sizes):
    Path("p").mkdir(exist_ok=True)
    for number, size in enumerate(sizes):
        Image.new("RGB", size, "red").save(f"p/{number}.png")
    return "p"


def shapes(source, position=0):
    return [source.sample(k)[0][position].shape for k in range(source.count)]


def test_each_image_keeps_its_size_in_every_layout():
    models = builders.identity("a.onnx", "1,3,h,w"), builders.identity("b.onnx", "1,h,w,3")
    source = feed(*models, paths=photos((40, 30), (21, 50)))
    assert [each[0].shape for each in source.sample(1)] == [(1, 3, 50, 21), (1, 50, 21, 3)]
    assert source.image(1, 1) == (50, 21, 3) and "1x3x(30..50)x(21..40)" in notes(source)["size-from-data"]


@pytest.mark.parametrize("suffix", ["jpg", "png", "tif", "webp"])
def test_the_size_is_that_of_the_upright_image(suffix):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    photos((16, 16))
    Image.new("RGB", (40, 20)).save(f"p/turned.{suffix}", exif=exif)
    source = feed(builders.identity("a.onnx", "1,3,h,w"), paths="p")
    assert shapes(source)[1] == (1, 3, 40, 20) and source.image(0, 1) == (40, 20, 3)


def test_sizes_are_rounded_although_the_first_would_do():
    text = """(float[1,3,h,w] x) => (float[1,3,a,b] y) {
        small = MaxPool<kernel_shape = [4, 4], strides = [4, 4]>(x)
        large = Resize(small, , scales)
        y = Add(x, large)
    }"""
    model = builders.onnx_model("m.onnx", text, scales=np.float32([1, 1, 4, 4]))
    assert shapes(feed(model, paths=photos((64, 32), (70, 99)))) == [(1, 3, 32, 64), (1, 3, 96, 64)]


def test_a_fixed_height_keeps_the_proportions_and_a_large_image_is_capped():
    assert shapes(feed(builders.identity("a.onnx", "1,3,16,w"), paths=photos((200, 32)))) == [(1, 3, 16, 100)]
    source = feed(builders.identity("b.onnx", "1,3,h,w"), paths=photos((4096, 2048)))
    assert source.image(0, 0) == (1024, 2048, 3) and "at most 2.1 million pixels" in notes(source)["size-from-data"]


def detector(image, other):
    return builders.onnx_model("m.onnx", f"(float[{image}] x, {other}) => (float[{image}] y) {{ y = Identity(x) }}")


@pytest.mark.parametrize(
    ("other", "expected"),
    [
        ("int64[n,2] orig_target_sizes", [80, 20]),
        ("int64[n,2] target_sizes", [20, 80]),
        ("float[n,2] scale_factor", [1.6, 0.5]),
        ("float[n,2] im_shape", [32, 40]),
        ("float[n,2] image_shape", [20, 80]),
        ("float[1,3] im_info", [32, 40, 1.6]),
    ],
)
def test_size_inputs_are_filled_from_each_image(other, expected):
    source = feed(detector("n,3,32,40", other), paths=photos((16, 16), (80, 20)))
    np.testing.assert_allclose(source.sample(1)[0][1], [expected])
    assert "generated-data" not in notes(source) and "image's" in source.describe_inputs(0)[1]


def test_a_letterboxed_image_gives_the_size_that_its_boxes_are_shares_of():
    source = feed(detector("1,3,32,32", "int64[1,2] orig_target_sizes"), paths=photos((80, 20)), resize="letterbox")
    assert source.sample(0)[0][1].tolist() == [[80, 80]]


def test_the_pixel_mask_follows_the_image_and_leaves_out_padding():
    model, folder = detector("n,3,h,w", "int64[n,h,w] pixel_mask"), photos((40, 20), (18, 30))
    source = feed(model, paths=folder)
    assert shapes(source, 1) == [(1, 20, 40), (1, 30, 18)] and source.sample(1)[0][1].all()
    size = {"max_height": 20, "max_width": 20}
    config = {"image_processor_type": "DetrImageProcessor", "size": size, "pad_size": {"height": 20, "width": 20}}
    Path("preprocessor_config.json").write_text(json.dumps(config))
    pixels, mask = feed(model, paths=folder).sample(0)[0]
    assert mask[0].sum(1).tolist() == [20] * 10 + [0] * 10
    np.testing.assert_array_equal(pixels[0, 0] != 0, mask[0])


HEIC = b"\0\0\0\x18ftypheic" + bytes(20)


def test_heic_without_its_library_names_the_fix(monkeypatch):
    monkeypatch.setitem(sys.modules, "pillow_heif", None)
    Path(photos(), "IMG_1.HEIC").write_bytes(HEIC)
    model = builders.identity("a.onnx", "1,3,16,16")
    for path in ("p", "p/IMG_1.HEIC"):
        assert "pip install pillow-heif" in refusal(feed, model, paths=path)
    assert "IMG_1.HEIC" in notes(feed(model, paths=photos((16, 16))))["files-skipped"]


class GrayHeif(ImageFile.ImageFile):
    format = "HEIF"

    def _open(self):
        self._mode, self._size, self.tile = "L", (2, 2), [ImageFile._Tile("raw", (0, 0, 2, 2), len(HEIC), "L")]


def test_heic_is_read_by_its_library(monkeypatch):
    double = SimpleNamespace(register_heif_opener=lambda: monkeypatch.setitem(Image.OPEN, "HEIF", (GrayHeif, None)))
    monkeypatch.setitem(sys.modules, "pillow_heif", double)
    Path(photos(), "a.heic").write_bytes(HEIC + bytes([1, 2, 3, 4]))
    source = feed(builders.identity("a.onnx", "1,3,2,2"), paths="p", normalize="raw")
    assert source.sample(0)[0][0][0, 0].tolist() == [[1, 2], [3, 4]]
