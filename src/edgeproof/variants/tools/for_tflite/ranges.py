"""The range that each int8 tensor is to cover."""

from typing import Any

import numpy as np

from . import weights
from .calibrating import Seen
from .choosing import WEIGHTED, before_the_tail
from .network import Network, inputs_of

# The samples seldom hold the surest answer that the model can give, and a clipped score is a wrong one.
ANSWER_HEADROOM = 1.5


def ranges(
    network: Network, operators: list[Any], seen: dict[int, Seen], largest_weight: int
) -> dict[int, tuple[Any, Any]]:
    """By tensor index. It corrects the biases for the weights' rounding."""
    body = before_the_tail(network)
    inner = {k for op in network.graph.operators if op.outputs and op.outputs[0] in body for k in inputs_of(op)}
    spans: dict[int, tuple[Any, Any]] = {}
    for index, each in seen.items():
        span = np.array([each.low.min(), each.high.max()], np.float32) * (1 if index in inner else ANSWER_HEADROOM)
        # A tensor that was always zero still needs a scale that the kernels take.
        spans[index] = span[:1], span[1:] if span.any() else np.ones(1, np.float32)
    for operator in operators:
        data = operator.inputs[2 if network.kind(operator) == "TRANSPOSE_CONV" else 0]
        if network.kind(operator) in WEIGHTED and network.is_constant(operator.inputs[1]) and data in seen:
            low, high = spans[data]
            step = weights.steps(network, operator, largest_weight, float(high[0] - low[0]) / 255)
            spans[operator.inputs[1]] = -127 * step, 127 * step
            if weights.is_plain_layer(network, operator):
                weights.correct_bias(network, operator, step, seen[data].mean)
    return spans
