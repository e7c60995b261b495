"""The settings of Transformers' image processors: preprocessor_config.json, or a part of processor_config.json."""

import re
from collections.abc import Mapping
from typing import Any

from PIL import Image

from edgeproof.formats.description import Normalization
from edgeproof.inputs.framing import (
    Framing,
    Resize,
    ResizeAndCrop,
    ResizeAndPad,
    Rule,
    Size,
    exactly,
    rounded_up,
    shorter_side,
    size_text,
)
from edgeproof.inputs.image_configs.base import (
    IMAGENET,
    ImageConfig,
    Unusable,
    height_width,
    number,
    per_channel,
    positive,
    scaled,
    side,
)

Settings = dict[str, Any]

BILINEAR, BICUBIC = 2, 3
COMMON: Settings = {
    "do_resize": True, "resample": BICUBIC, "default_to_square": True, "do_rescale": True, "rescale_factor": 1 / 255,
    "do_normalize": True, "image_mean": 0.5, "image_std": 0.5,
}  # fmt: skip
BY_IMAGENET: Settings = {"image_mean": IMAGENET[0], "image_std": IMAGENET[1]}
BY_CLIP: Settings = {
    "image_mean": (0.48145466, 0.4578275, 0.40821073),
    "image_std": (0.26862954, 0.26130258, 0.27577711),
}
CROPPED: Settings = {"size": 224, "default_to_square": False, "do_center_crop": True, "crop_size": 224}
DETR: Settings = BY_IMAGENET | {
    "size": 800, "max_size": 1333, "default_to_square": False, "resample": BILINEAR, "do_pad": True,
}  # fmt: skip
# What each class takes for the keys that a file leaves out.
DEFAULTS: dict[str, Settings] = {
    "beit": {"size": 224, "crop_size": 224},
    "bit": CROPPED | BY_CLIP,
    "blip": BY_CLIP | {"size": 384},
    "chineseclip": CROPPED | BY_CLIP,
    "clip": CROPPED | BY_CLIP,
    "conditionaldetr": DETR,
    "convnext": {"size": 384, "default_to_square": False, "crop_pct": 0.875},
    "deformabledetr": DETR,
    "deit": {"size": 256, "do_center_crop": True, "crop_size": 224},
    "detr": DETR,
    "dinov3vit": BY_IMAGENET | {"size": 224, "resample": BILINEAR},
    "dpt": {"size": 384},
    "efficientnet": {"size": 346, "crop_size": 289, "include_top": True},
    "glpn": {"size_divisor": 32, "resample": BILINEAR, "do_normalize": False},
    "groundingdino": DETR,
    "levit": CROPPED | BY_IMAGENET,
    "mask2former": DETR | {"size_divisor": 32},
    "maskformer": DETR | {"size_divisor": 32},
    "mobilenetv1": CROPPED | {"size": 256, "resample": BILINEAR},
    "mobilenetv2": CROPPED | {"size": 256, "resample": BILINEAR},
    "mobilevit": CROPPED | {"crop_size": 256, "do_flip_channel_order": True},
    "owlvit": BY_CLIP | {"size": 768, "crop_size": 768},
    "poolformer": CROPPED | BY_IMAGENET | {"crop_pct": 0.9},
    "rtdetr": DETR | {"size": {"height": 640, "width": 640}, "do_normalize": False, "do_pad": False},
    "sam": DETR | {"size": {"longest_edge": 1024}, "pad_size": 1024},
    "segformer": BY_IMAGENET | {"size": 512, "resample": BILINEAR},
    "siglip": {"size": {"height": 224, "width": 224}, "default_to_square": False},
    "vit": {"size": 224, "resample": BILINEAR},
    "yolos": DETR,
}
# The switches that are followed, and those that do not concern the pixels.
SWITCHES = re.compile(
    r"do_(resize|center_crop|rescale|normalize|pad|flip_channel_order|convert_rgb|convert_annotations|reduce_labels)"
)
IMAGE_KEYS = {"size", "crop_size", "image_mean", "do_resize", "do_rescale", "rescale_factor"}
CLASS_KEYS = ("image_processor_type", "feature_extractor_type", "processor_class")
# ConvNeXt stretches from this size on.
CONVNEXT_UNCROPPED = 384


def read(given: Mapping[str, Any], source: str, model_type: object) -> ImageConfig:
    """Return what the processor does. `model_type`, from config.json, stands in where the file names no class."""
    named = str(next((given[key] for key in CLASS_KEYS if given.get(key)), model_type or ""))
    kind = re.sub(r"(imageprocessor|featureextractor|processor)(fast|pil)?$|[_-]", "", named.lower())
    kind = {"resnet": "convnext", "regnet": "convnext", "dinov2": "bit", "swin": "vit"}.get(kind, kind)
    if "sampling_rate" in given or not (kind in DEFAULTS or IMAGE_KEYS & given.keys()):
        raise Unusable("is not for images")
    stated = {key: value for key, value in given.items() if value is not None}
    skipped = [key for key, value in stated.items() if key[:3] == "do_" and value and not SWITCHES.fullmatch(key)]
    if kind in DEFAULTS:
        settings = COMMON | DEFAULTS[kind] | stated
    else:
        unstated = {
            "do_resize": "size" in stated,
            "do_normalize": "image_mean" in stated,
            "default_to_square": not stated.get("do_center_crop"),
        }
        settings = COMMON | unstated | stated
        skipped.append(f"whatever {named or 'its class'} does beyond the usual keys")
    if settings.get("do_pad") and kind not in DEFAULTS:
        skipped.append("do_pad")
        settings["do_pad"] = False
    return ImageConfig(source, _framing(kind, settings), _normalization(kind, settings, source), tuple(skipped))


def _normalization(kind: str, settings: Settings, source: str) -> Normalization:
    scale = positive(settings["rescale_factor"], "rescale_factor") if settings["do_rescale"] else 1.0
    mean, std = (per_channel(settings[key], key) for key in ("image_mean", "image_std"))
    again = std if kind == "efficientnet" and settings["include_top"] else (1.0,) * len(std)
    if not settings["do_normalize"] or kind == "mobilevit":
        mean, std = (0.0,), (1.0,) * len(std)
    if settings.get("rescale_offset") and settings["do_rescale"]:
        mean = tuple(each + 1 for each in mean)
    std = tuple(first * second for first, second in zip(std, again, strict=True))
    if settings.get("do_flip_channel_order", settings.get("do_flip_channels")):
        return scaled(mean[::-1], std[::-1], scale, source, bgr=True)
    return scaled(mean, std, scale, source)


def _framing(kind: str, settings: Settings) -> Framing | None:
    if (code := number(settings["resample"], "resample")) not in range(len(Image.Resampling)):
        raise Unusable(f"has {settings['resample']!r} for resample")
    resample = Image.Resampling(int(code))
    rule = _rule(kind, settings) if settings["do_resize"] else Rule("not resized", lambda image: image)
    if kind == "convnext" and settings["do_resize"]:
        edge = side(_edges(settings).get("shortest_edge"), "shortest_edge")
        if edge >= CONVNEXT_UNCROPPED:
            return Resize(exactly((edge, edge)), resample=resample)
        return ResizeAndCrop(shorter_side(_before_crop(edge, settings)), (edge, edge), resample=resample)
    if settings.get("do_center_crop") and not (kind == "dpt" or DEFAULTS.get(kind, {}).get("max_size")):
        return ResizeAndCrop(rule, _size(settings.get("crop_size"), "crop_size"), resample=resample)
    if settings.get("do_pad") and "pad_size" in settings:
        return ResizeAndPad(rule, _size(settings["pad_size"], "pad_size"), resample=resample, fill=None)
    if settings.get("do_pad") and kind == "dpt" and "size_divisor" in settings:
        step = side(settings["size_divisor"], "size_divisor")
        return ResizeAndPad(rule, step=step, centred=True, resample=resample, fill=None)
    return Resize(rule, resample=resample) if settings["do_resize"] else None


def _size(value: Any, key: str) -> Size:
    if isinstance(value, dict):
        return side(value.get("width"), key), side(value.get("height"), key)
    return height_width(value, key)


def _before_crop(edge: int, settings: Settings) -> int:
    return int(edge / positive(settings["crop_pct"], "crop_pct", 0.1))


def _edges(settings: Settings) -> dict[str, int]:
    """Return `size` in today's form. Older files have one number, whose meaning depends on the class."""
    size = settings.get("size")
    if isinstance(size, dict):
        return {key: side(value, key) for key, value in size.items() if value is not None}
    if isinstance(size, list) or settings["default_to_square"]:
        return dict(zip(("width", "height"), height_width(size, "size"), strict=True))
    longest = {"longest_edge": side(settings["max_size"], "max_size")} if "max_size" in settings else {}
    return {"shortest_edge": side(size, "size")} | longest


def _rule(kind: str, settings: Settings) -> Rule:
    if kind == "glpn":
        return _in_steps(Rule("its own size", lambda image: image), settings["size_divisor"], up=False)
    edges = _edges(settings)
    shortest, longest = edges.get("shortest_edge"), edges.get("longest_edge")
    if shortest and longest:
        rule = _between(shortest, longest)
        rule = _in_steps(rule, 16, up=False) if kind == "yolos" else rule
    elif shortest and kind == "poolformer":
        rule = shorter_side(_before_crop(shortest, settings))
    elif shortest:
        rule = shorter_side(int(256 / 224 * shortest) if kind == "levit" else shortest)
    elif longest:
        rule = _longer_side(longest)
    elif "max_height" in edges:
        rule = _within((side(edges.get("max_width"), "max_width"), edges["max_height"]))
    elif kind == "dpt":
        step = side(settings.get("ensure_multiple_of", 1), "ensure_multiple_of")
        rule = _least_scaled(_size(edges, "size"), step, bool(settings.get("keep_aspect_ratio")))
    elif kind == "poolformer":
        width, height = (_before_crop(each, settings) for each in _size(edges, "size"))
        rule = shorter_side(width) if width == height else exactly((width, height))
    else:
        rule = exactly(_size(edges, "size"))
    return _in_steps(rule, settings["size_divisor"], up=True) if "mask" in kind and settings["size_divisor"] else rule


def _between(shortest: int, longest: int) -> Rule:
    def of(image: Size) -> Size:
        short, long = sorted(image)
        wanted = longest * short / long if long / short * shortest > longest else shortest
        if round(wanted) == short:
            return image
        sides = round(wanted), int(wanted * long / short)
        return sides if image[0] < image[1] else (sides[1], sides[0])

    return Rule(f"shorter side {shortest}, longer side at most {longest}", of)


def _longer_side(longest: int) -> Rule:
    def of(image: Size) -> Size:
        scale = longest / max(image)
        return int(image[0] * scale + 0.5), int(image[1] * scale + 0.5)

    return Rule(f"longer side {longest}", of)


def _within(most: Size) -> Rule:
    def of(image: Size) -> Size:
        scale = min(most[0] / image[0], most[1] / image[1])
        return int(image[0] * scale), int(image[1] * scale)

    return Rule(f"within {size_text(most)}", of)


def _least_scaled(wanted: Size, step: int, keep_proportions: bool) -> Rule:
    """Return DPT's rule, which keeps the proportions by giving its wanted size to the side that changes less."""

    def of(image: Size) -> Size:
        across, down = wanted[0] / image[0], wanted[1] / image[1]
        if keep_proportions:
            across = down = across if abs(1 - across) < abs(1 - down) else down
        return max(1, round(across * image[0] / step)) * step, max(1, round(down * image[1] / step)) * step

    if not keep_proportions:
        return exactly(of(wanted))
    return Rule(f"in proportion towards {size_text(wanted)}, in multiples of {step}", of)


def _in_steps(rule: Rule, divisor: object, up: bool) -> Rule:
    step = side(divisor, "size_divisor")

    def of(image: Size) -> Size:
        width, height = rule(image)
        return (
            rounded_up((width, height), step) if up else (max(1, width // step) * step, max(1, height // step) * step)
        )

    return exactly(of(rule.fixed)) if rule.fixed else Rule(f"{rule.words}, in multiples of {step}", of)
