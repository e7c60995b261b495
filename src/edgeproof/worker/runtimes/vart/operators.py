"""The light operators that the compiler commonly leaves to the CPU, on real values."""

from __future__ import annotations

from functools import reduce
from typing import Any, Callable

import numpy as np

from ..base import Array, Fields

ATTRIBUTES = ("axis", "order")


def _softmax(x: Array, axis: int) -> Any:
    raised = np.exp(x - x.max(axis, keepdims=True))
    return raised / raised.sum(axis, keepdims=True)


# All that these do is to take the shape and the scale of their output.
MOVES = ("fix", "fix2float", "float2fix", "identity", "reshape", "flatten", "squeeze")
# Each takes its step, and its inputs.
FUNCTIONS: dict[str, Callable[[Fields, list[Array]], Any]] = {
    **dict.fromkeys(MOVES, lambda step, x: x[0]),
    "transpose": lambda step, x: x[0].transpose(step["order"]),
    "concat": lambda step, x: np.concatenate(x, step["axis"]),
    "add": lambda step, x: reduce(np.add, x),
    "mul": lambda step, x: reduce(np.multiply, x),
    "relu": lambda step, x: np.maximum(x[0], 0),
    "relu6": lambda step, x: np.clip(x[0], 0, 6),
    "tanh": lambda step, x: np.tanh(x[0]),
    "sigmoid": lambda step, x: np.exp(-np.logaddexp(0, -x[0])),
    "softmax": lambda step, x: _softmax(x[0], step.get("axis", -1)),
    "hard-sigmoid": lambda step, x: np.clip(x[0] + 3, 0, 6) / 6,
    "hard-swish": lambda step, x: x[0] * np.clip(x[0] + 3, 0, 6) / 6,
}


def compute(step: Fields, values: dict[str, Array]) -> Array:
    inputs = [values[each["tensor"]].astype(np.float32) * (each["scale"] or 1) for each in step["inputs"]]
    result = FUNCTIONS[step["type"]](step, inputs).reshape(step["shape"])
    if step["scale"]:
        # The DPU rounds halves up.
        limit = 2 ** (step["bits"] - 1)
        result = np.floor(result / step["scale"] + 0.5).clip(-limit, limit - 1)
        result = result * step["scale"] if "float" in step["dtype"] else result
    return np.ascontiguousarray(result, step["dtype"])
