"""Which operators it pays to convert."""

from collections.abc import Collection
from typing import Any

from .network import Network, inputs_of

STATIC = ("int8", "int8-7bit")
WEIGHTED = ("CONV_2D", "DEPTHWISE_CONV_2D", "TRANSPOSE_CONV", "FULLY_CONNECTED", "BATCH_MATMUL", "EMBEDDING_LOOKUP")
# What is cheaper in int8 than a trip through float. Average pooling is not: XNNPACK lacks it, and it would have to
# round small means to the steps of its input. Softmax, divisions and roots lose too much.
COMPUTING = ("ADD", "SUB", "MUL", "MEAN", "MAXIMUM", "HARD_SWISH", "LOGISTIC", "TANH", "GELU", "RESIZE_BILINEAR")
MOVING = (
    *("RELU", "MAX_POOL_2D", "RESIZE_NEAREST_NEIGHBOR", "CONCATENATION", "SPLIT", "SLICE", "STRIDED_SLICE", "RESHAPE"),
    *("TRANSPOSE", "PAD", "PADV2", "MIRROR_PAD", "PACK", "UNPACK", "SPACE_TO_DEPTH"),
)


def convertible(network: Network, precision: str) -> list[int]:
    """Each operator by the index of its first output, in the order of running."""
    if precision not in (*STATIC, "fp16", "int8-dynamic"):
        raise ValueError(f"TFLite has no precision {precision}")
    operators = [op for op in network.graph.operators if op.outputs and network.dtype(op.outputs[0]) == "float32"]
    if precision not in STATIC:
        stored = ("float32",) if precision == "fp16" else ("float32", "float16")
        weights = _weight_types(network)
        # XNNPACK has no depthwise convolution with int8 weights on float inputs, and those weights are few.
        kinds = set(WEIGHTED) if precision == "fp16" else set(WEIGHTED) - {"DEPTHWISE_CONV_2D"}
        return [op.outputs[0] for op in operators if network.kind(op) in kinds and weights.get(op.inputs[1]) in stored]
    body = before_the_tail(network)
    kinds = {*WEIGHTED, *COMPUTING, *MOVING} - {"EMBEDDING_LOOKUP"}
    return [op.outputs[0] for op in operators if network.kind(op) in kinds and op.outputs[0] in body]


def worth_it(network: Network, layers: Collection[int]) -> list[Any]:
    """Their operators. One that only moves values is dropped unless it moves them to one in int8."""
    chosen: list[Any] = []
    read: set[int] = set()
    for operator in reversed(network.graph.operators):
        wanted = operator.outputs and operator.outputs[0] in layers
        if wanted and (network.kind(operator) not in MOVING or read.intersection(operator.outputs)):
            chosen.append(operator)
            read.update(inputs_of(operator))
    return chosen[::-1]


def _weight_types(network: Network) -> dict[int, str]:
    """How each constant is stored, also one that comes through a DEQUANTIZE."""
    types = {k: network.dtype(k) for k in range(len(network.tensors)) if network.is_constant(k)}
    for operator in network.graph.operators:
        if network.kind(operator) == "DEQUANTIZE" and operator.inputs[0] in types:
            types[operator.outputs[0]] = types[operator.inputs[0]]
    return types


def before_the_tail(network: Network) -> set[int]:
    """What follows the last weights decodes the answers. It takes little time, and int8 would blur it."""
    needed: set[int] = set()
    body: list[Any] = []
    for operator in reversed(network.graph.operators):
        if network.kind(operator) in WEIGHTED or needed.intersection(operator.outputs or []):
            body.append(operator)
            if network.kind(operator) != "SHAPE":
                needed.update(inputs_of(operator))
    return {operator.outputs[0] for operator in body}
