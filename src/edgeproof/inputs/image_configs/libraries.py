"""The settings of timm, Ultralytics and PaddleOCR."""

import math
import re
from collections.abc import Mapping
from typing import Any

from PIL import Image

from edgeproof.formats.description import Model
from edgeproof.inputs.framing import (
    Letterbox,
    Resize,
    ResizeAndCrop,
    Rule,
    Size,
    TextLine,
    exactly,
    shorter_side,
    size_text,
)
from edgeproof.inputs.image_configs.base import (
    IMAGENET,
    ImageConfig,
    Unusable,
    height_width,
    per_channel,
    positive,
    scaled,
    side,
)

# The width and the height that a model's file fixes.
Fixed = tuple[int | None, int | None]


def timm(given: Mapping[str, Any], source: str, fixed: Fixed) -> ImageConfig:
    """Return what timm's `pretrained_cfg` asks for. A model that was exported at its test size gets that crop."""
    cfg = {key: value for key, value in given.items() if value is not None}
    shape, share = cfg.get("input_size", [3, 224, 224]), cfg.get("crop_pct", 0.875)
    size = height_width(shape, "input_size")
    if fixed != size and "test_input_size" in cfg and fixed == height_width(cfg["test_input_size"], "test_input_size"):
        size, share = height_width(cfg["test_input_size"], "test_input_size"), cfg.get("test_crop_pct", share)
    width, height = (math.floor(each / positive(share, "crop_pct", 0.1)) for each in size)
    mean, mode = per_channel(cfg.get("mean", IMAGENET[0]), "mean"), cfg.get("crop_mode", "center")
    resample = Image.Resampling.__members__.get(str(cfg.get("interpolation", "bicubic")).upper())
    if resample is None:
        raise Unusable(f"has {cfg['interpolation']!r} for interpolation")
    if mode == "squash":
        rule = exactly((width, height))
    elif mode == "border" or width != height:
        rule = _in_proportion((width, height), within=mode == "border")
    else:
        rule = shorter_side(width)
    red, green, blue = (round(255 * each) if mode == "border" else 0 for each in (mean * 3)[:3])
    return ImageConfig(
        source,
        ResizeAndCrop(rule, size, to_even=True, resample=resample, fill=(red, green, blue)),
        scaled(mean, cfg.get("std", IMAGENET[1]), 1 / 255, source),
        ("crop_border_pixels",) if cfg.get("crop_border_pixels") else (),
        side(shape[0], "input_size") if isinstance(shape, list) and len(shape) == 3 else 3,
    )


def _in_proportion(size: Size, within: bool) -> Rule:
    def of(image: Size) -> Size:
        ratio = (max if within else min)(image[0] / size[0], image[1] / size[1])
        return round(image[0] / ratio), round(image[1] / ratio)

    return Rule(f"{'within' if within else 'covering'} {size_text(size)}", of)


GRAY = (114, 114, 114)


def is_ultralytics(metadata: Mapping[str, Any], model: Model) -> bool:
    """Return whether it is Ultralytics' metadata. YOLOv5's has no size or task, and its classifiers differ."""
    detects = any(len(tensor.shape or ()) > 2 for tensor in model.outputs)
    return "stride" in metadata and ("imgsz" in metadata or ("names" in metadata and detects))


def ultralytics(metadata: Mapping[str, Any], source: str, fixed: Fixed) -> ImageConfig:
    def numbers(key: str, default: object) -> list[float]:
        """Inside a model every value is text."""
        return [float(each) for each in re.findall(r"-?\d+(?:\.\d*)?", str(metadata.get(key, default)))] or [0.0]

    size = height_width(numbers("imgsz", [fixed[1] or 640, fixed[0] or 640]), "imgsz")
    pixels, channels = scaled(0, 1, 1 / 255, source), side(numbers("channels", 3)[0], "channels")
    if metadata.get("task") == "classify":
        rule = shorter_side(size[0]) if size[0] == size[1] else exactly(size)
        return ImageConfig(source, ResizeAndCrop(rule, size, to_even=True), pixels, channels=channels)
    if re.search("rt-?detr", f"{metadata.get('head')} {metadata.get('description')}", re.I):
        return ImageConfig(source, Resize(exactly(size), resample="opencv"), pixels, channels=channels)
    stride = side(max(numbers("stride", 32)), "stride")
    return ImageConfig(source, Letterbox(size, stride, resample="opencv", fill=GRAY), pixels, channels=channels)


LINE: Size = (320, 48)
# PaddleX squeezes a longer line too.
WIDEST_LINE = 3200
# Steps that only handle labels, or arrange the result.
NO_PIXELS = re.compile(r"\w*(LabelEncode|Encode)|KeepKeys|ToCHWImage")


def reads_lines(model: Model) -> bool:
    """Return whether the model has a recognizer's output, with scores for each step along the line."""
    return any(tensor.shape is None or len(tensor.shape) == 3 for tensor in model.outputs)


def paddle_recognizer(source: str, size: Size, bgr: bool = True, skipped: tuple[str, ...] = ()) -> ImageConfig:
    framing = TextLine(size, max(size[0], WIDEST_LINE), resample="opencv", fill=None)
    return ImageConfig(source, framing, scaled(0.5, 0.5, 1 / 255, source, bgr), skipped)


def paddle(settings: Mapping[str, Any], source: str, fixed: Fixed, model: Model) -> ImageConfig:
    """Return what PaddleOCR's inference.yml asks for. Of other models than recognizers, only the pixel values."""
    listed = part.get("transform_ops") if isinstance(part := settings.get("PreProcess"), dict) else None
    if not isinstance(listed, list):
        raise Unusable("has no steps under PreProcess")
    steps = {
        str(name): options if isinstance(options, dict) else {}
        for step in listed
        if isinstance(step, dict)
        for name, options in step.items()
        if not NO_PIXELS.fullmatch(str(name))
    }
    bgr = steps.pop("DecodeImage", {}).get("img_mode", "BGR" if "RecResizeImg" in steps else "RGB") == "BGR"
    if ("RecResizeImg" in steps) != reads_lines(model):
        raise Unusable("is for another kind of model")
    if "RecResizeImg" in steps:
        size = height_width(steps.pop("RecResizeImg").get("image_shape"), "image_shape")
        if fixed[1] not in (None, size[1]):
            raise Unusable(f"is for lines of height {size[1]}, and the model takes {fixed[1]}")
        return paddle_recognizer(source, size, bgr, tuple(steps))
    if (values := steps.pop("NormalizeImage", None)) is None:
        raise Unusable("has no step that edgeproof follows")
    scale = values.get("scale") or 1 / 255
    if re.fullmatch(r"1(\.0*)? ?/ ?255(\.0*)?", str(scale)):
        scale = 1 / 255
    mean, std = values.get("mean") or IMAGENET[0], values.get("std") or IMAGENET[1]
    return ImageConfig(source, None, scaled(mean, std, positive(scale, "scale"), source, bgr), tuple(steps))
