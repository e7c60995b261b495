"""The layers with weights: which they are, and how their weights are rounded."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from onnx import NodeProto, helper

from ..ranges import Array, Seen, Span
from .graphs import STANDARD

Arrays = Mapping[str, Array]

# Without VNNI, x86 adds two products of a uint8 and a weight in 16 bits. 2 * 255 * 64 still fits.
LARGEST_WEIGHT = {"int8": 127, "int8-7bit": 64, "int8-dynamic": 127, "int8-dynamic-7bit": 64}
DENSE = ("MatMul", "Gemm")
# A smaller table saves nothing worth having, and a narrow one holds coordinates rather than embeddings.
SMALLEST_TABLE, NARROWEST_TABLE = 2**14, 16


def attribute(node: NodeProto, name: str, default: Any) -> Any:
    return next((helper.get_attribute_value(each) for each in node.attribute if each.name == name), default)


def is_conv(node: NodeProto, arrays: Arrays) -> bool:
    return node.op_type == "Conv" and node.domain in STANDARD and all(name in arrays for name in node.input[1:] if name)


def is_dense(node: NodeProto, arrays: Arrays) -> bool:
    """Return whether a node multiplies its input's last axis by a matrix of weights, and at most adds to that."""
    if node.op_type not in DENSE or node.domain not in STANDARD or node.input[0] in arrays:
        return False
    plain = not attribute(node, "transA", 0) and attribute(node, "alpha", 1) == 1
    plain = plain and (attribute(node, "beta", 1) == 1 or not bias_name(node))
    return plain and node.input[1] in arrays and arrays[node.input[1]].ndim == 2


def is_table(node: NodeProto, arrays: Arrays) -> bool:
    """Return whether a node looks up embeddings."""
    if node.op_type != "Gather" or node.domain not in STANDARD or attribute(node, "axis", 0) != 0:
        return False
    table = arrays.get(node.input[0])
    return table is not None and table.ndim == 2 and table.size >= SMALLEST_TABLE and table.shape[1] >= NARROWEST_TABLE


def weight_index(node: NodeProto) -> int:
    return 0 if node.op_type == "Gather" else 1


def bias_name(node: NodeProto) -> str:
    return str(node.input[2]) if len(node.input) > 2 else ""


def output_axis(node: NodeProto) -> int:
    """Return the axis of a layer's weights along which each slice has a scale of its own."""
    return int(node.op_type in DENSE and not attribute(node, "transB", 0))


def by_input_channel(values: Array, node: NodeProto, shape: tuple[int, ...]) -> Array:
    """Broadcast one value for each input channel over a layer's weights of this shape."""
    if node.op_type in DENSE:
        return values[:, None] if output_axis(node) else values[None]
    groups = attribute(node, "group", 1)
    rows = np.repeat(values.reshape(groups, -1), shape[0] // groups, axis=0)
    return rows.reshape(shape[:2] + (1,) * (len(shape) - 2))


def by_output_channel(values: Array, node: NodeProto, rank: int) -> Array:
    return values.reshape([-1 if axis == output_axis(node) else 1 for axis in range(rank)])


def has_channels_of(seen: Seen, node: NodeProto, weights: Array) -> bool:
    """Return whether the statistics of a layer's input are by the channels that the layer reads."""
    if node.op_type in DENSE:
        return seen.axis == -1 and len(seen.mean) == weights.shape[1 - output_axis(node)]
    return bool(seen.axis == 1 and len(seen.mean) == weights.shape[1] * attribute(node, "group", 1))


def rounded(node: NodeProto, weights: Array, largest: int, least_step: Array | float = 0) -> tuple[Array, Array]:
    """Return a layer's weights as integers up to `largest`, and the step of each output channel."""
    others = tuple(axis for axis in range(weights.ndim) if axis != output_axis(node))
    step = np.maximum(np.maximum(weights.max(others), -weights.min(others)) / largest, least_step)
    step = np.maximum(step, max(step.max() * 1e-6, 1e-10)).astype(np.float32)
    steps = weights / by_output_channel(step, node, weights.ndim)
    return np.rint(steps, out=steps).astype(np.int8), step


def lost_mean(node: NodeProto, weights: Array, integers: Array, step: Array, seen: Seen | None) -> Array:
    """Return what rounding the weights takes from each output channel's mean. `seen` is of the layer's input."""
    if seen is None or not has_channels_of(seen, node, weights):
        return np.zeros_like(step)
    if node.op_type in DENSE:
        form = "kn,k->n" if output_axis(node) else "nk,k->n"
        return np.asarray(np.einsum(form, weights, seen.mean) - step * np.einsum(form, integers, seen.mean))
    lost = weights - integers * by_output_channel(step, node, weights.ndim)
    return np.asarray((lost * by_input_channel(seen.mean, node, weights.shape)).sum(tuple(range(1, weights.ndim))))


def grid(span: Span) -> tuple[np.float32, np.uint8]:
    """Return the scale and the zero point with which uint8 covers a range."""
    scale = (span[1] - span[0]) / 255 or 1.0
    return np.float32(scale), np.uint8(round(-span[0] / scale))
