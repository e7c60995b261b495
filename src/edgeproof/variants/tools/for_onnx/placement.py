"""Chooses the operators that compute in int8: the layers with weights, and what lies between two of them."""

from collections.abc import Collection

from onnx import GraphProto, NodeProto, TensorProto, numpy_helper

from .calibration import Summary
from .graphs import STANDARD, bodies, readers, reads

ACTIVATIONS = {"Relu", "Clip"}
# These give values of their first input, so they lose nothing in int8.
MOVERS = {"MaxPool", "Reshape", "Transpose", "Flatten", "Squeeze", "Unsqueeze", "Slice", "Split", "Resize", "Pad"}
ARITHMETIC = {"Add", "Mul", "Concat", "AveragePool", "GlobalAveragePool", "Sigmoid", "LeakyRelu"}
# Their integer kernels can give floats, which spares the result a rounding.
FLOAT_RESULT = ["MatMul", "Gemm"]


def weighted_layers(graph: GraphProto, seen: dict[str, Summary]) -> list[NodeProto]:
    weights = {weight.name: weight for weight in graph.initializer if weight.data_type == TensorProto.FLOAT}
    return [
        node
        for node in graph.node
        if node.op_type in ("Conv", *FLOAT_RESULT)
        and node.domain in STANDARD
        and all(name in weights for name in node.input[1:] if name)
        and (node.op_type == "Conv" or len(weights[node.input[1]].dims) == 2)
        and all(name in seen and seen[name].finite for name in (node.input[0], node.output[0]))
    ]


def fused_activations(graph: GraphProto) -> dict[str, NodeProto]:
    """By tensor, the activation that alone reads it, and that the range of a quantizer can stand in for."""
    outputs, weights = {value.name for value in graph.output}, {weight.name: weight for weight in graph.initializer}
    # A body would read the tensor from before the quantizer, which nothing clamps.
    captured = {name for node in graph.node if bodies(node) for name in reads(node)}
    return {
        name: nodes[0]
        for name, nodes in readers(graph).items()
        if len(nodes) == 1
        and name not in outputs
        and name not in weights
        and _clamps_around_zero(nodes[0], weights)
        and nodes[0].output[0] not in captured
    }


def _clamps_around_zero(node: NodeProto, weights: dict[str, TensorProto]) -> bool:
    return node.op_type in ACTIVATIONS and all(
        not name or (name in weights and sign * numpy_helper.to_array(weights[name]).item() >= 0)
        for name, sign in zip(node.input[1:], (-1, 1), strict=False)
    )


def data_inputs(node: NodeProto) -> list[str]:
    return list(node.input if node.op_type in ("Add", "Mul", "Concat") else node.input[:1])


def place(graph: GraphProto, seen: dict[str, Summary], layers: Collection[str] | None) -> list[NodeProto]:
    """An activation goes with the layer before it, whatever `layers` says."""
    core = {node.name for node in weighted_layers(graph, seen) if layers is None or node.name in layers}
    fused, users = fused_activations(graph), readers(graph)
    weights = {weight.name for weight in graph.initializer}
    chosen: dict[str, NodeProto] = {}
    integer: set[str] = set()
    for node in graph.node:
        data = [name for name in data_inputs(node) if name not in weights]
        follows = bool(data) and integer.issuperset(data) and all(n in seen and seen[n].finite for n in node.output)
        wanted = node.op_type in MOVERS | ARITHMETIC and node.domain in STANDARD
        wanted = wanted and (layers is None or node.name in layers)
        if node.name in core or (follows and (wanted or data[0] in fused)):
            chosen[node.name] = node
            if node.op_type not in FLOAT_RESULT:
                integer.update(node.output)
    # What leads to no further integer layer is post-processing, which int8 would only blur.
    for node in reversed(graph.node):
        leads_on = any(user.name in chosen for name in node.output for user in users[name])
        fused_in = node.op_type in ACTIVATIONS and node.input[0] in core
        if not (node.name in core or fused_in or leads_on):
            chosen.pop(node.name, None)
    return list(chosen.values())
