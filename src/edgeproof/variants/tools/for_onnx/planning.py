"""Decides which operators compute in calibrated int8, and the range of each tensor between them."""

from collections.abc import Callable, Collection

from onnx import NodeProto

from ..ranges import Seen, Span
from .graphs import STANDARD, bodies, readers, reads
from .layers import DENSE, Arrays, is_conv, is_dense, output_axis
from .network import Network

ACTIVATIONS = {"Relu", "Clip"}
# These give values of their first input, so they lose nothing in int8.
MOVERS = {"MaxPool", "Reshape", "Transpose", "Flatten", "Squeeze", "Unsqueeze", "Slice", "Split", "Resize", "Pad"}
ARITHMETIC = {"Add", "Mul", "Concat", "AveragePool", "GlobalAveragePool", "Sigmoid", "LeakyRelu"}
# The convolutions that lead into a transformer do little of its work, and int8 would blur all that follows them.
LEAST_CONV_WORK = 0.1


def weighted_layers(network: Network, seen: dict[str, Seen]) -> list[NodeProto]:
    """Return the convolutions and matrix products whose tensors have a range."""

    def measured(*names: str) -> bool:
        return all(name in seen and seen[name].finite for name in names)

    return [
        node
        for node in network.graph.node
        if (is_conv(node, network.arrays) and measured(node.input[0], node.output[0]))
        or (is_dense(node, network.arrays) and measured(node.input[0]))
    ]


def static_layers(network: Network, seen: dict[str, Seen], layers: Collection[str] | None) -> list[NodeProto]:
    """Return the layers with weights that are to be converted. `layers` are those that may be; None is all."""
    nodes = weighted_layers(network, seen)

    def multiplications(node: NodeProto) -> float:
        weights = network.arrays[node.input[1]]
        if node.op_type in DENSE:
            return float(seen[node.input[0]].count * weights.shape[output_axis(node)])
        return float(seen[node.output[0]].count * weights[0].size)

    return without_minor_convs(nodes, layers, multiplications, LEAST_CONV_WORK)


def without_minor_convs(
    nodes: list[NodeProto], layers: Collection[str] | None, size: Callable[[NodeProto], float], least: float
) -> list[NodeProto]:
    """Return the nodes in `layers`. Convolutions need the share `least` of the size, unless they are all of those."""
    chosen = [node for node in nodes if layers is None or node.name in layers]
    minor = sum(size(node) for node in nodes if node.op_type == "Conv") < least * sum(map(size, nodes))
    return [node for node in chosen if not (minor and node.op_type == "Conv")] or chosen


def fused_activations(network: Network) -> dict[str, NodeProto]:
    """Return, by tensor, the activation that is its only reader and that a quantizer's range can replace."""
    outputs = {value.name for value in network.graph.output}
    # A body would read the tensor from before the quantizer, which nothing clamps.
    captured = {name for node in network.graph.node if bodies(node) for name in reads(node)}
    return {
        name: nodes[0]
        for name, nodes in readers(network.graph).items()
        if len(nodes) == 1
        and name not in outputs
        and name not in network.arrays
        and _clamps_around_zero(nodes[0], network.arrays)
        and nodes[0].output[0] not in captured
    }


def _clamps_around_zero(node: NodeProto, arrays: Arrays) -> bool:
    return node.op_type in ACTIVATIONS and all(
        not name or (name in arrays and sign * arrays[name].item() >= 0)
        for name, sign in zip(node.input[1:], (-1, 1), strict=False)
    )


def data_inputs(node: NodeProto) -> list[str]:
    return list(node.input if node.op_type in ("Add", "Mul", "Concat") else node.input[:1])


def place(
    network: Network, core: set[str], layers: Collection[str] | None, has_range: Callable[[str], bool]
) -> list[NodeProto]:
    """Return the nodes to compute in int8: the `core` layers with weights, and those of `layers` between two of them.

    An activation goes with the layer before it, whatever `layers` says.
    """
    fused, users = fused_activations(network), readers(network.graph)
    chosen: dict[str, NodeProto] = {}
    integer: set[str] = set()
    for node in network.graph.node:
        data = [name for name in data_inputs(node) if name not in network.arrays]
        follows = bool(data) and integer.issuperset(data) and all(map(has_range, node.output))
        wanted = node.op_type in MOVERS | ARITHMETIC and node.domain in STANDARD
        wanted = wanted and (layers is None or node.name in layers)
        if node.name in core or (follows and (wanted or data[0] in fused)):
            chosen[node.name] = node
            # The integer kernels of matrix products can give floats, which spares the result a rounding.
            if node.op_type not in DENSE:
                integer.update(node.output)
    # What leads to no further integer layer is post-processing, which int8 would only blur.
    for node in reversed(network.graph.node):
        leads_on = any(user.name in chosen for name in node.output for user in users[name])
        fused_in = node.op_type in ACTIVATIONS and node.input[0] in core
        if not (node.name in core or fused_in or leads_on):
            chosen.pop(node.name, None)
    return list(chosen.values())


def spans_of(network: Network, chosen: list[NodeProto], seen: dict[str, Seen], clipped: bool) -> dict[str, Span]:
    """Return the range of each tensor that the chosen nodes round."""
    # What no further layer reads is an answer, and a clipped score is a wrong one.
    inner: set[str] = set()
    for node in reversed(network.graph.node):
        if node.op_type in ("Conv", *DENSE) or inner.intersection(node.output):
            inner.update(node.input)
    rounded = [name for n in chosen for name in (*data_inputs(n), *([] if n.op_type in DENSE else n.output))]
    spans = {name: seen[name].span(clipped and name in inner) for name in set(rounded) if name in seen}
    names, users = {node.name for node in chosen}, readers(network.graph)
    clamped = {name for name, node in fused_activations(network).items() if node.name in names}
    outputs = {value.name for value in network.graph.output}
    for node in reversed(chosen):
        source = node.input[0]
        # A pool keeps its input's range, so the activation after it can as well clamp before it.
        pools = node.op_type == "MaxPool" and node.output[0] in clamped and len(users[source]) == 1
        if (source in clamped or pools) and source not in outputs:
            spans[source] = spans[node.output[0]]
            clamped.add(source)
    # With one range on both sides, a runtime moves the integers as they are. Padding may bring a value of its own.
    for node in chosen:
        if node.op_type in MOVERS and not (node.op_type == "Pad" and _pads_with_a_value(node, network.arrays)):
            spans |= {name: spans[node.input[0]] for name in node.output if name not in clamped}
    return spans


def _pads_with_a_value(node: NodeProto, arrays: Arrays) -> bool:
    return any(name and (name not in arrays or arrays[name].any()) for name in node.input[2:3])
