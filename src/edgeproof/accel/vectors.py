"""One layer with an input and its output. Whatever a file gave is validated here, before any C code sees it."""

import math
from dataclasses import dataclass

import numpy as np

from edgeproof.errors import Refusal
from edgeproof.worker.runtimes.accel import ROUNDINGS
from edgeproof.worker.runtimes.accel.layer import KINDS, LEVELS, TABLES, Layer
from edgeproof.worker.runtimes.base import Array

MOST_BYTES = 512 * 2**20
MOST_MACS = 5 * 10**10
LARGEST_STEP = 1024


@dataclass(frozen=True)
class Vector:
    layer: Layer
    input: Array
    output: Array


def damaged(path: object, cause: str) -> Refusal:
    return Refusal(
        f"{path} is no whole, consistent file of vectors: {cause}.", "Write it again, and copy it as binary."
    )


def validate(vector: Vector) -> None:
    """Raises ValueError with the cause."""
    layer, weights = vector.layer, vector.layer.filter
    _require(layer.kind in KINDS and layer.rounding in ROUNDINGS, "its kind or its rounding is unknown")
    _require(0 <= layer.number < 2**31 and 0 <= layer.operator < 2**31, "its number is out of range")
    for array in (vector.input, weights, vector.output):
        _require(
            array.dtype == weights.dtype and array.dtype.name in ("int8", "uint8"),
            "its values are not all int8, or all uint8",
        )
        _require(array.ndim == 4 and 0 < min(array.shape) <= max(array.shape) <= 2**24, "a tensor lacks its four sizes")
    (batch, *in_sides, in_c), (out_batch, *out_sides, out_c) = layer.input_shape, layer.output_shape
    if layer.kind == "DEPTHWISE_CONV_2D":
        _require(weights.shape[::3] == (1, out_c) and out_c % in_c == 0, "its channels do not add up")
    else:
        _require(weights.shape[::3] == (out_c, in_c), "its channels do not add up")
    _require(batch == out_batch, "its input and output have different batches")
    _require(
        layer.kind != "FULLY_CONNECTED" or {*in_sides, *weights.shape[1:3]} == {1}, "it is fully connected, but not 1x1"
    )
    for side in zip(in_sides, out_sides, weights.shape[1:3], layer.stride, layer.dilation, layer.padding, strict=True):
        _validate_side(*side)
    _require(math.prod(layer.output_shape) * weights.size // out_c <= MOST_MACS, f"it has over {MOST_MACS:,} MACs")
    limits = np.iinfo(weights.dtype)
    within = all(limits.min <= getattr(layer, name) <= limits.max for name in LEVELS)
    _require(within and layer.act_min <= layer.act_max, "a zero point or an activation's limit is out of range")
    for name, dtype in TABLES.items():
        table = getattr(layer, name)
        _require(table.dtype == dtype and table.shape == (out_c,), f"its {name} is not one {np.dtype(dtype)} a channel")
    _require(
        layer.multiplier.min() >= 0 and -31 <= layer.shift.min() <= layer.shift.max() <= 30,
        "a multiplier or shift is out of range",
    )
    stated = np.ldexp(layer.multiplier.astype(float), layer.shift - 31)
    _require(
        bool(np.isclose(layer.scale, stated, 1e-5, 2**-31).all()) and layer.scale.min() >= 0,
        "its scales are not its multipliers'",
    )


def _validate_side(size: int, out: int, kernel: int, stride: int, dilation: int, pad: int) -> None:
    _require(
        all(1 <= each <= LARGEST_STEP for each in (kernel, stride, dilation)),
        "a kernel, stride or dilation is out of range",
    )
    span = (kernel - 1) * dilation + 1
    # How far the last window reaches beyond the input. Below 0, that much of the input is left over.
    beyond = (out - 1) * stride + span - pad - size
    _require(0 <= pad < span and -stride < beyond < span, "its output's size does not follow from its input's")


def _require(holds: bool, cause: str) -> None:
    if not holds:
        raise ValueError(cause)
