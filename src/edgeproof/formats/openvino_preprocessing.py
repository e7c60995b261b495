"""The preprocessing that is built into an OpenVINO IR: by the converter's record, or by PrePostProcessor's nodes."""

import re
from pathlib import Path
from xml.etree import ElementTree

import numpy as np

from edgeproof.formats.description import BuiltIn
from edgeproof.formats.openvino_layers import Layer

Values = tuple[float, ...]
NUMBER = r"[-+]?(?:\d+\.?\d*|\.\d+)(?:e[-+]?\d+)?"
STORED = {"f32": "<f4", "f16": "<f2", "f64": "<f8", "i32": "<i4", "i64": "<i8"}
# They change the type, layout or size, and leave the values.
NEUTRAL = ("Convert", "Transpose", "Interpolate", "FakeQuantize")
ARITHMETIC = ("Subtract", "Add", "Multiply", "Divide")
MOST_STEPS = 16


def built_in(root: ElementTree.Element, layers: list[Layer], parameter: Layer, weights: Path) -> BuiltIn | None:
    return _recorded(root, parameter) or _from_nodes(layers, parameter, weights)


def _recorded(root: ElementTree.Element, parameter: Layer) -> BuiltIn | None:
    def setting(name: str) -> str:
        places = (f".//{section}/{name}" for section in ("cli_parameters", "conversion_parameters"))
        return next((each.get("value", "") for place in places for each in root.findall(place)), "")

    names = {parameter.element.attrib["name"], *parameter.ports("output")[0].get("names", "").split(",")}
    others = [each for each in root.findall("layers/layer[@type='Parameter']") if each is not parameter.element]
    mean, std = (_values_for(setting(name), names, bool(others)) for name in ("mean_values", "scale_values"))
    std = _values_for(setting("scale"), names, False) if std is None else std
    reverses = setting("reverse_input_channels").lower() == "true"
    if mean is None and std is None:
        return BuiltIn((0.0,), (1.0,), reverses, normalizes=False) if reverses else None
    if any(each is not None and len(each) not in (1, 3) for each in (mean, std)) or min(std or (1,)) <= 0:
        return BuiltIn((0.0,), None, reverses)
    return BuiltIn(mean or (0.0,), std or (1.0,), reverses)


def _values_for(text: str, names: set[str], among_others: bool) -> Values | None:
    """Return an input's numbers from a record such as data[1,2,3],other[4], or one that names no input."""
    lists = re.findall(r"([^,\[\]()]*)[\[(]([^\[\]()]*)[\])]", text) or [("", text)]
    own = [values for name, values in lists if name.strip() in names]
    unnamed = [values for name, values in lists if not name.strip() or not among_others]
    numbers = re.findall(NUMBER, next(iter(own or unnamed), ""))
    return tuple(map(float, numbers)) or None


def _from_nodes(layers: list[Layer], parameter: Layer, weights: Path) -> BuiltIn | None:
    """Follow the input through the nodes that PrePostProcessor marked as its own.

    It folds a scale and a channel swap into the first convolution's weights where it can. The scale is then unknown,
    and the swap shows only in that those weights are named after the Gather that made them.
    """
    mean, std, reverses, marked, layer = np.zeros(3), np.ones(3), False, False, parameter
    for _ in range(MOST_STEPS):
        users = [
            each for each in layers if each.type != "ShapeOf" and any(s is layer for s, _ in each.sources.values())
        ]
        if len(users) != 1:
            break
        layer = users[0]
        operand = _constant(layer, weights)
        if layer.type in NEUTRAL:
            continue
        if layer.type == "Gather" and _is_marked(layer):
            mean, std, reverses, marked = mean[::-1], std[::-1], not reverses, True
        elif layer.type in ARITHMETIC and _is_marked(layer) and operand is not None:
            marked = True
            if layer.type in ("Subtract", "Add"):
                mean = mean + operand * std * (1 if layer.type == "Subtract" else -1)
            elif operand.min() > 0:
                std = std * operand if layer.type == "Divide" else std / operand
        else:
            break
    scale_folded = False
    if "Convolution" in layer.type and 1 in layer.sources:
        kernel = _stored(layer.sources[1][0])
        scale_folded = _is_marked(layer)
        if (marked or _is_marked(kernel)) and re.match(r"Gather_\d+", kernel.element.attrib["name"]):
            mean, std, reverses = mean[::-1], std[::-1], not reverses
    normalizes = scale_folded or bool(mean.any() or (std != 1).any())
    found = BuiltIn(tuple(mean.tolist()), None if scale_folded else tuple(std.tolist()), reverses, normalizes)
    return found if normalizes or reverses else None


def _is_marked(layer: Layer) -> bool:
    return layer.element.find("rt_info/attribute[@name='preprocessing']") is not None


def _stored(layer: Layer) -> Layer:
    return layer.sources[0][0] if layer.type == "Convert" and 0 in layer.sources else layer


def _constant(layer: Layer, weights: Path) -> np.ndarray | None:
    """Return the layer's second operand, if that is one finite number, or one for each of three channels."""
    stored = _stored(layer.sources[1][0]) if 1 in layer.sources else layer
    if stored.type != "Const" or (dtype := STORED.get(stored.data.get("element_type", ""))) is None:
        return None
    count = int(stored.data["size"]) // np.dtype(dtype).itemsize
    if count not in (1, 3):
        return None
    values = np.fromfile(weights, dtype, count, offset=int(stored.data["offset"])).astype(float)
    return values if len(values) == count and np.isfinite(values).all() else None
