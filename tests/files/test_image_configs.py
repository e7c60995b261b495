"""Images are preprocessed as the model's metadata and side files say."""

import json
import zipfile
from pathlib import Path

import builders
import numpy as np
import onnx
import pytest
from helpers import feed, notes, refusal
from PIL import Image

from edgeproof.inputs.framing import resized

MEAN, STD = [0.485, 0.456, 0.406], [0.229, 0.224, 0.225]
CONVNEXT = {"feature_extractor_type": "ConvNextFeatureExtractor", "size": 28, "image_mean": MEAN, "image_std": STD}
BILINEAR, BICUBIC = Image.Resampling.BILINEAR, Image.Resampling.BICUBIC


def photo(name="a.png", size=(90, 60)):
    image = Image.fromarray(np.random.default_rng(0).integers(0, 256, (size[1], size[0], 3), np.uint8))
    Path(name).parent.mkdir(exist_ok=True)
    image.save(name)
    return image


def model(shape, name="m.onnx", metadata=None, **files):
    builders.identity(name, shape)
    proto = onnx.load(name)
    onnx.helper.set_model_props(proto, {key: str(value) for key, value in (metadata or {}).items()})
    onnx.save(proto, name)
    for stem, settings in files.items():
        Path(name).with_name(f"{stem}.json").write_text(json.dumps(settings))
    return name


def fed(source, variant=0, sample=0):
    return source.sample(sample)[variant][0][0].transpose(1, 2, 0)


def assert_is(found, image, mean=0, std=1):
    np.testing.assert_allclose(found, (np.asarray(image) / 255 - mean) / std, atol=1e-5)


def test_convnext_crops_by_crop_pct_and_says_so():
    image = photo()
    source = feed(model("batch,num_channels,height,width", preprocessor_config=CONVNEXT), paths="a.png")
    assert_is(fed(source), image.resize((48, 32), BICUBIC).crop((10, 2, 38, 30)), MEAN, STD)
    assert source.view(0) == pytest.approx((10 / 48, 2 / 32, 28 / 48, 28 / 32))
    assert source.describe_inputs(0)[0].endswith(
        "shorter side 32, centre crop 28x28, bicubic (preprocessor_config.json)"
    )
    assert not source.notes


@pytest.mark.parametrize(
    ("kind", "keys", "size", "box", "resample"),
    [
        ("ViTFeatureExtractor", {"size": 16}, (16, 16), None, BILINEAR),
        ("ViTFeatureExtractor", {"size": "16", "resample": "3"}, (16, 16), None, BICUBIC),
        ("ViTImageProcessorFast", {"size": {"height": 8, "width": 20}, "resample": 3}, (20, 8), None, BICUBIC),
        ("DeiTFeatureExtractor", {"size": 21, "crop_size": 16}, (21, 21), (2, 2, 18, 18), BICUBIC),
        ("CLIPFeatureExtractor", {"size": 18, "crop_size": 18}, (27, 18), (4, 0, 22, 18), BICUBIC),
        ("MobileNetV2ImageProcessor", {"size": 16, "crop_size": 19}, (24, 16), (2, -2, 21, 17), BILINEAR),
        ("DetrFeatureExtractor", {"size": 40, "max_size": 45}, (45, 30), None, BILINEAR),
        ("YolosImageProcessor", {"size": {"shortest_edge": 40, "longest_edge": 99}}, (48, 32), None, BILINEAR),
        (
            "DPTImageProcessor",
            {"size": 42, "keep_aspect_ratio": True, "ensure_multiple_of": 7},
            (63, 42),
            None,
            BICUBIC,
        ),
    ],
)
def test_each_class_has_its_own_meaning_of_size(kind, keys, size, box, resample):
    image, settings = photo(), keys | {"image_processor_type": kind, "do_normalize": False}
    source = feed(model("1,3,h,w", processor_config={"image_processor": settings}), paths="a.png")
    assert_is(fed(source), image.resize(size, resample).crop(box))


def test_the_class_comes_from_the_model_type_and_gives_the_defaults():
    image = photo()
    name = model("1,3,16,16", preprocessor_config={"size": 16}, config={"model_type": "mobilevit"})
    assert "is for images of 256x256" in notes(feed(name, paths="a.png"))["config-unused"]
    model("1,3,16,16", preprocessor_config={"size": 16, "crop_size": 16})
    assert_is(fed(feed(name, paths="a.png"))[..., ::-1], image.resize((24, 16), BICUBIC).crop((4, 0, 20, 16)))


def test_timm_rounds_an_odd_margin_to_even():
    image = photo()
    cfg = {"input_size": [3, 20, 20], "crop_pct": 0.87, "interpolation": "bicubic", "mean": MEAN, "std": STD}
    source = feed(model("1,3,20,20", config={"pretrained_cfg": cfg}), paths="a.png")
    assert_is(fed(source), image.resize((33, 22), BICUBIC).crop((6, 1, 26, 21)), MEAN, STD)


def test_flags_override_a_config_step_by_step():
    image, name = photo(), model("1,3,28,28", preprocessor_config=CONVNEXT)
    cropped = image.resize((48, 32), BICUBIC).crop((10, 2, 38, 30))
    stretched = feed(name, paths="a.png", resize="stretch")
    assert_is(fed(stretched), image.resize((28, 28), BICUBIC), MEAN, STD)
    assert stretched.view(0) == (0, 0, 1, 1)
    assert_is(fed(feed(name, paths="a.png", normalize="unit")), cropped)
    assert_is(fed(feed(name, paths="a.png", bgr=True))[..., ::-1], cropped, MEAN, STD)


@pytest.mark.parametrize(
    ("shape", "settings", "reason"),
    [
        ("1,3,16,16", CONVNEXT, "is for images of 28x28"),
        ("1,3,16,16", {"feature_extractor_type": "WhisperFeatureExtractor", "sampling_rate": 16000}, "not for images"),
        ("1,3,16,16", CONVNEXT | {"size": 16, "image_std": [0, 1, 1]}, "has 0.0 for the standard deviation"),
        ("1,3,16,16", CONVNEXT | {"size": "large"}, "has no number for size"),
    ],
)
def test_a_config_that_does_not_fit_is_not_applied(shape, settings, reason):
    image = photo()
    source = feed(model(shape, preprocessor_config=settings), paths="a.png")
    assert_is(fed(source), image.resize((16, 16), BILINEAR))
    assert reason in notes(source)["config-unused"] and "normalization-guessed" in notes(source)


def test_a_step_that_is_not_done_is_named():
    photo()
    settings = {"image_processor_type": "DonutImageProcessor", "size": [16, 16], "do_thumbnail": True}
    assert (
        "do_thumbnail" in notes(feed(model("1,3,16,16", preprocessor_config=settings), paths="a.png"))["config-unused"]
    )


def test_a_variant_follows_the_baseline_unless_it_has_a_config():
    image = photo()
    vit = {"image_processor_type": "ViTImageProcessor", "size": 28}
    first = model("1,3,28,28", "a/m.onnx", preprocessor_config=CONVNEXT)
    others = model("1,3,28,28", "b/m.onnx"), model("1,3,28,28", "c/m.onnx", preprocessor_config=vit)
    source = feed(first, *others, model("1,3,14,14", "a/small.onnx"), paths="a.png")
    np.testing.assert_array_equal(fed(source, 1), fed(source, 0))
    assert "(preprocessor_config.json of m.onnx)" in source.describe_inputs(1)[0]
    assert_is(fed(source, 2), image.resize((28, 28), BILINEAR), 0.5, 0.5)
    assert_is(fed(source, 3), image.resize((24, 16), BICUBIC).crop((5, 1, 19, 15)), MEAN, STD)
    assert not source.notes


def test_opencv_bilinear_reads_only_the_four_nearest_pixels():
    image = photo()
    np.testing.assert_array_equal(resized(image, (30, 20), "opencv"), np.asarray(image)[1::3, 1::3])
    larger = np.asarray(resized(image, (131, 77), "opencv"), int)
    assert np.abs(larger - np.asarray(image.resize((131, 77), BILINEAR))).max() <= 1


YOLO = {"stride": 8, "task": "detect", "imgsz": [30, 30]}


@pytest.mark.parametrize("place", ["onnx", "yaml", "tflite"])
def test_ultralytics_letterboxes_in_gray(place):
    image = photo()
    if place == "tflite":
        name = builders.dequantizer("m.tflite", (1, 30, 30, 3))
        with zipfile.ZipFile(name, "a") as archive:
            archive.writestr("temp_meta.txt", str(YOLO))
    else:
        name = model("1,3,30,30", metadata=YOLO if place == "onnx" else None)
    if place == "yaml":
        Path("metadata.yaml").write_text("stride: 8\ntask: detect\nimgsz:\n- 30\n- 30\n")
    source, expected = feed(name, paths="a.png"), np.full((30, 30, 3), 114)
    expected[5:25] = np.asarray(image)[1::3, 1::3]
    assert_is((source.sample(0)[0][0][0] + 128.0) / 255 if place == "tflite" else fed(source), expected)
    assert source.view(0) == pytest.approx((0, -0.25, 1, 1.5))
    shown = np.asarray(source.as_framed(0, 60))
    assert (shown[:10] == 114).all() and (shown[50:] == 114).all() and (shown[10] != 114).any()


def test_a_dynamic_yolo_gets_bars_only_up_to_its_stride():
    photo("p/a.png"), photo("p/b.png", (20, 64))
    source = feed(model("b,3,h,w", metadata=YOLO | {"imgsz": [32, 32]}), paths="p")
    assert [fed(source, sample=k).shape for k in (0, 1)] == [source.image(0, 0), source.image(0, 1)]
    assert [source.image(0, k) for k in (0, 1)] == [(24, 32, 3), (32, 16, 3)]
    assert source.view(1) == pytest.approx((-0.3, 0, 1.6, 1))


PADDLE = """PreProcess:
  transform_ops:
  - DecodeImage: {img_mode: BGR}
  - MultiLabelEncode: null
  - RecResizeImg:
      image_shape: [3, 48, 320]
PostProcess:
  character_dict: [a, =]
"""


@pytest.mark.parametrize("place", ["metadata", "inference.yml"])
def test_paddle_pads_a_line_with_zeros_after_normalizing(place):
    short, _ = photo("p/a.png", (100, 48)), photo("p/b.png", (250, 24))
    name = builders.onnx_model(
        "m.onnx", "(float[n,3,h,w] x) => (float[n,h,w] y) { y = ReduceMax<axes=[1], keepdims=0>(x) }"
    )
    if place == "metadata":
        proto = onnx.load(name)
        onnx.helper.set_model_props(proto, {"character": "a\nb"})
        onnx.save(proto, name)
    else:
        Path(place).write_text(PADDLE)
    source = feed(name, paths="p")
    assert_is(fed(source)[:, :100, ::-1], short, 0.5, 0.5)
    assert fed(source).shape == (48, 320, 3) and not fed(source)[:, 100:].any()
    assert fed(source, sample=1).shape == (48, 500, 3) and not source.notes


def test_a_recognizers_settings_are_not_for_the_detector_beside_it():
    photo()
    Path("inference.yml").write_text(PADDLE)
    assert "another kind of model" in notes(feed(model("1,3,h,w"), paths="a.png"))["config-unused"]
    Path("inference.yml").write_text("a: [")
    assert "is not valid YAML" in refusal(feed, "m.onnx", paths="a.png")


def test_a_very_thin_image_is_cropped_without_being_enlarged_whole():
    Image.new("RGB", (2_000_000, 1), (255, 0, 0)).save("thin.png")
    source = feed(model("1,3,28,28", preprocessor_config=CONVNEXT), paths="thin.png")
    assert_is(fed(source), Image.new("RGB", (28, 28), (255, 0, 0)), MEAN, STD)
