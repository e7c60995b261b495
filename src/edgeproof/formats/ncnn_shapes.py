"""Follows shapes through the common layers of an ncnn model, to count MACs. Like ncnn's, they have no batch axis."""

import math
from collections.abc import Mapping

from edgeproof.worker.ncnn_param import Layer

Sizes = tuple[int, ...]

KEEP_SHAPE = {
    *("Split", "Noop", "Dropout", "Softmax", "Scale", "Bias", "Eltwise", "UnaryOp", "ShuffleChannel", "LRN"),
    *("BatchNorm", "GroupNorm", "InstanceNorm", "LayerNorm", "RMSNorm", "Normalize"),
    *("ReLU", "PReLU", "Clip", "Sigmoid", "TanH", "HardSigmoid", "HardSwish", "Swish", "Mish", "GELU", "ELU"),
}
CONVOLUTIONS = ("Convolution", "ConvolutionDepthWise")
SAME_PADDING = (-233, -234)
# Permute's orders of three axes, by their number.
ORDERS = ((0, 1, 2), (0, 2, 1), (1, 0, 2), (1, 2, 0), (2, 0, 1), (2, 1, 0))


def stated_sizes(layer: Layer) -> Sizes:
    """Return the c, d, h and w that an Input or MemoryData layer has, from the first that is not 0."""
    c, d, h, w = map(layer.number, (2, 11, 1, 0))
    return (c, d, h, w) if d else (c, h, w) if c else (h, w) if h else (w,) if w else ()


def follow(layers: list[Layer], inputs: Mapping[str, Sizes]) -> dict[str, Sizes]:
    """Return the shape of each blob for which it is sure."""
    known = dict(inputs)
    for layer in layers:
        if all(name in known for name in layer.inputs):
            try:
                sizes = _result(layer, [known[name] for name in layer.inputs])
            except (ValueError, IndexError, ZeroDivisionError):  # A form of the layer that is not followed here.
                continue
            if sizes and min(sizes) > 0:
                known.update(dict.fromkeys(layer.outputs, sizes))
    return known


def macs_of(layer: Layer, known: Mapping[str, Sizes]) -> int | None:
    if not layer.heavy:
        return 0
    result = known.get(layer.outputs[0])
    if result and layer.type in CONVOLUTIONS:
        return layer.number(6) * math.prod(result[1:])
    if result and layer.type == "InnerProduct":
        return layer.number(2) * math.prod(result[:-1])
    return None


def _result(layer: Layer, inputs: list[Sizes]) -> Sizes | None:
    if layer.type == "MemoryData":
        return stated_sizes(layer)
    first = inputs[0]
    if layer.type in KEEP_SHAPE:
        return first
    if layer.type == "BinaryOp" and len(set(map(len, inputs))) == 1:
        return tuple(map(max, zip(*inputs, strict=True)))
    if layer.type == "BinaryOp":
        return max(inputs, key=len) if min(map(math.prod, inputs)) in (1, max(inputs, key=len)[0]) else None
    if layer.type == "Concat":
        axis = layer.number(0) % len(first)
        return (*first[:axis], sum(each[axis] for each in inputs), *first[axis + 1 :])
    if len(inputs) > 1:
        return None
    if layer.type in CONVOLUTIONS:
        return _convolved(layer, first)
    if layer.type == "Pooling":
        return _pooled(layer, first)
    if layer.type == "InnerProduct":
        by_rows = len(first) == 2 and first[1] * layer.number(0) == layer.number(2)
        return (first[0], layer.number(0)) if by_rows else (layer.number(0),)
    if layer.type == "Flatten":
        return (math.prod(first),)
    if layer.type == "Reshape":
        return _reshaped(layer, first)
    if layer.type == "Permute" and len(first) == 3:
        return tuple(first[axis] for axis in ORDERS[layer.number(0)])
    if layer.type == "Interp" and layer.parameters.keys() <= {"0", "1", "2", "3", "4", "6"}:
        c, h, w = first
        by_scale = (int(h * float(layer.parameters.get("1", 1))), int(w * float(layer.parameters.get("2", 1))))
        return (c, layer.number(3), layer.number(4)) if layer.number(3) and layer.number(4) else (c, *by_scale)
    return None


def _pair(layer: Layer, key: int, default: int) -> tuple[int, int]:
    """Return a parameter's height and width. The height has the key 10 higher, and is the width unless given."""
    width = layer.number(key, default)
    return layer.number(key + 10, width), width


def _convolved(layer: Layer, sizes: Sizes) -> Sizes:
    _, height, width = sizes
    kernels, dilations, strides, (top, left) = (_pair(layer, *each) for each in ((1, 0), (2, 1), (3, 1), (4, 0)))
    if left in SAME_PADDING:
        return layer.number(0), math.ceil(height / strides[0]), math.ceil(width / strides[1])
    padded = height + top + layer.number(16, top), width + left + layer.number(15, left)
    axes = zip(padded, kernels, dilations, strides, strict=True)
    return layer.number(0), *((size - (kernel - 1) * gap - 1) // stride + 1 for size, kernel, gap, stride in axes)


def _pooled(layer: Layer, sizes: Sizes) -> Sizes:
    channels, height, width = sizes
    if layer.number(4):
        return (channels,)
    if layer.number(7):
        return channels, *_pair(layer, 8, 0)
    kernels, strides, (top, left) = (_pair(layer, *each) for each in ((1, 0), (2, 1), (3, 0)))
    mode = layer.number(5)
    if mode > 1:
        return channels, math.ceil(height / strides[0]), math.ceil(width / strides[1])
    padded = height + top + layer.number(15, top), width + left + layer.number(14, left)
    rounded = math.floor if mode else math.ceil
    axes = zip(padded, kernels, strides, strict=True)
    return channels, *(rounded((size - kernel) / stride) + 1 for size, kernel, stride in axes)


def _reshaped(layer: Layer, sizes: Sizes) -> Sizes | None:
    wanted = [size for size in (layer.number(key, -233) for key in (2, 11, 1, 0)) if size != -233]
    if not layer.parameters.keys() <= {"0", "1", "2", "11"} or 0 in wanted:
        return None
    rest = math.prod(sizes) // math.prod(size for size in wanted if size != -1)
    return tuple(rest if size == -1 else size for size in wanted)
