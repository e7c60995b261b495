"""Writes int8 layers into a graph, with standard operators, in the patterns that the runtimes fuse."""

from collections.abc import Collection
from typing import Any

import numpy as np
from onnx import GraphProto, NodeProto, TensorProto, helper

from ..ranges import Array, Seen, Span
from .graphs import all_graphs, keep_only, readers
from .layers import DENSE, bias_name, grid, is_dense, is_table, lost_mean, output_axis, rounded
from .network import Network
from .planning import ACTIVATIONS, ARITHMETIC, MOVERS, data_inputs


def add_node(graph: GraphProto, kind: str, inputs: list[str], *outputs: str, **attributes: Any) -> str:
    """Append a node, and return its first output. The nodes are sorted when the model is put together."""
    graph.node.append(helper.make_node(kind, inputs, outputs, name=outputs[0], **attributes))
    return outputs[0]


def quantize_tables(network: Network, layers: Collection[str]) -> None:
    """Store embeddings in int8 with a scale for each row. Only the rows that are looked up become floats."""
    for graph in all_graphs(network.graph):
        for node in [node for node in graph.node if node.name in layers and is_table(node, network.arrays)]:
            (table, indices), result = node.input, node.output[0]
            if f"{table}_quantized" not in network.arrays:
                integers, step = rounded(node, network.arrays[table], 127)
                network.put(f"{table}_quantized", integers)
                network.put(f"{table}_scales", step[:, None])
            node.input[0], node.output[0] = f"{table}_quantized", f"{result}_integers"
            floats = add_node(graph, "Cast", [node.output[0]], f"{result}_unscaled", to=TensorProto.FLOAT)
            scales = add_node(graph, "Gather", [f"{table}_scales", indices], f"{result}_scales")
            node.name = node.output[0]
            add_node(graph, "Mul", [floats, scales], result)


def _correct_bias(network: Network, node: NodeProto, shift: Array, users: dict[str, list[NodeProto]]) -> None:
    """Add to a layer's bias. That of a MatMul is the Add after it, and without one nothing is corrected."""
    if not shift.any():
        return
    if node.op_type != "MatMul":
        if not bias_name(node) or bias_name(node) in network.arrays:
            network.give(node, 2, network.arrays.get(bias_name(node), 0) + shift)
        return
    after = users.get(node.output[0], [])
    if len(after) == 1 and after[0].op_type == "Add":
        for index, name in enumerate(after[0].input):
            if name in network.arrays:
                network.give(after[0], index, network.arrays[name] + shift)


def quantize_dynamic(network: Network, layers: Collection[str], largest: int, seen: dict[str, Seen]) -> None:
    """Convert matrix products whose input's range is found as the model runs. `seen`, if any, corrects the biases."""
    for graph in all_graphs(network.graph):
        users = readers(graph)
        inputs: dict[str, list[str]] = {}
        for node in [node for node in graph.node if node.name in layers and is_dense(node, network.arrays)]:
            source, result, weights = node.input[0], node.output[0], network.arrays[node.input[1]]
            if source not in inputs:
                inputs[source] = [f"{result}_input_{part}" for part in ("quantized", "scale", "zero_point")]
                add_node(graph, "DynamicQuantizeLinear", [source], *inputs[source])
            values, scale, zero = inputs[source]
            integers, step = rounded(node, weights, largest)
            _correct_bias(network, node, lost_mean(node, weights, integers, step, seen.get(source)), users)
            # Each layer has its own, since ONNX Runtime's switch against saturation fails on a shared weight.
            stored = network.put(f"{result}_weight_quantized", integers if output_axis(node) else integers.T, graph)
            stored_zero = network.put(f"{result}_weight_zero_point", np.int8(0), graph)
            steps = network.put(f"{result}_weight_scale", step, graph)
            sums = add_node(graph, "MatMulInteger", [values, stored, zero, stored_zero], f"{result}_integers")
            floats = add_node(graph, "Cast", [sums], f"{result}_unscaled", to=TensorProto.FLOAT)
            last = [floats, add_node(graph, "Mul", [scale, steps], f"{result}_scales")]
            if bias := bias_name(node):
                last = [add_node(graph, "Mul", last, f"{result}_unbiased"), bias]
            node.CopyFrom(helper.make_node("Add" if bias else "Mul", last, [result], name=node.name))


class Static:
    """Puts QuantizeLinear and DequantizeLinear around the chosen nodes."""

    def __init__(self, network: Network, spans: dict[str, Span], seen: dict[str, Seen], largest: int) -> None:
        self._network, self._spans, self._seen, self._largest = network, spans, seen, largest
        self._graph, self._users = network.graph, readers(network.graph)
        self._rounded: dict[str, str] = {}

    def quantize(self, chosen: list[NodeProto]) -> None:
        names = {node.name for node in chosen}
        floating = [node for node in self._graph.node if node.name not in names]
        # The range of the tensor before it does an activation's work.
        dropped = {node.input[0]: node for node in chosen if node.op_type in ACTIVATIONS}
        integer: set[str] = set()
        for node in chosen:
            if node.op_type in ACTIVATIONS:
                continue
            if node.op_type in ("Conv", *DENSE):
                self._weights(node)
            for index, name in enumerate(data_inputs(node)):
                node.input[index] = self._rounded.get(name) or self._round(name, name)
            for index, name in enumerate([] if node.op_type in DENSE else node.output):
                while name in dropped:
                    name = dropped[name].output[0]
                node.output[index] = self._result(name)
                integer.add(name)
        for node in floating:
            node.input[:] = [self._rounded[name] if name in integer else name for name in node.input]
        floating_names = {node.name for node in floating}
        keep_only(self._graph.node, lambda node: node.op_type not in ACTIVATIONS or node.name not in names)
        _shield(self._graph, names, floating_names)

    def _result(self, name: str) -> str:
        """Round what an integer node gives, and return the name under which the node is to write it."""
        if all(value.name != name for value in self._graph.output):
            self._round(name, name)
            return name
        self._round(name, f"{name}_unrounded")
        parts = [f"{name}_{part}" for part in ("quantized", "scale", "zero_point")]
        self._graph.node.append(helper.make_node("DequantizeLinear", parts, [name], name=f"{name}_output"))
        return f"{name}_unrounded"

    def _round(self, name: str, source: str) -> str:
        constant, put = self._network.arrays.get(name), self._network.put
        span = self._spans[name] if constant is None else (constant.min(initial=0), constant.max(initial=0))
        scale, zero = grid(span)
        steps = [put(f"{name}_scale", scale), put(f"{name}_zero_point", zero)]
        if constant is None:
            add_node(self._graph, "QuantizeLinear", [source, *steps], f"{name}_quantized")
        else:
            put(f"{name}_quantized", (np.rint(constant / scale) + zero).clip(0, 255).astype(np.uint8))
        rounded_name = add_node(self._graph, "DequantizeLinear", [f"{name}_quantized", *steps], f"{name}_rounded")
        self._rounded[name] = rounded_name
        return rounded_name

    def _weights(self, node: NodeProto) -> None:
        arrays = self._network.arrays
        weights, input_step = arrays[node.input[1]], grid(self._spans[node.input[0]])[0]
        channels, bias = weights.shape[output_axis(node)], arrays.get(bias_name(node))
        by_channel = bias is not None and bias.shape in ((channels,), (1, channels))
        # A channel that training has switched off has next to no weights, and its bias must still fit in 32 bits.
        least = np.abs(bias).ravel() / input_step / 2**30 if bias is not None and by_channel else 0
        integers, step = rounded(node, weights, self._largest, least)
        shift = lost_mean(node, weights, integers, step, self._seen[node.input[0]])
        _correct_bias(self._network, node, shift, self._users)
        node.input[1] = self._stored(f"{node.name}_weight", integers, step, output_axis(node))
        if bias_name(node) in arrays and arrays[node.input[2]].shape in ((channels,), (1, channels)):
            counts = np.rint(arrays[node.input[2]].ravel().astype(np.float64) / (step * input_step))
            node.input[2] = self._stored(f"{node.name}_bias", counts.astype(np.int32), step * input_step, 0)

    def _stored(self, name: str, integers: Array, step: Array, axis: int) -> str:
        parts = {"quantized": integers, "scale": step, "zero_point": np.zeros(step.shape, integers.dtype)}
        inputs = [self._network.put(f"{name}_{part}", values) for part, values in parts.items()]
        return add_node(self._graph, "DequantizeLinear", inputs, f"{name}_rounded", axis=axis)


# Keeping each layer of a quantized graph in the precision that was chosen for it. As it loads a file, ONNX Runtime
# quantizes a float layer that it finds between two quantizers, and joins an integer MatMul and its bias into a float
# Gemm. A Sum, of one tensor or in place of the Add, changes no value but hides those patterns.

QUANTIZED_ON_LOAD = {"Conv", "ConvTranspose", "Softmax", *DENSE, *ARITHMETIC}


def _shield(graph: GraphProto, integer: set[str], floating: set[str]) -> None:
    maker = {name: node for node in graph.node for name in node.output}

    def made_by(name: str, through: set[str]) -> NodeProto:
        node = maker.get(name)
        while node and node.name in floating and node.op_type in through:
            node = maker.get(node.input[0])
        return node or NodeProto()

    for node in list(graph.node):
        if node.op_type == "QuantizeLinear":
            origin = made_by(node.input[0], ACTIVATIONS | MOVERS | {"Identity", "Dropout"})
            sources = {made_by(name, MOVERS | {"Identity", "Dropout"}).op_type for name in data_inputs(origin)}
            if origin.name in floating and origin.op_type in QUANTIZED_ON_LOAD and sources == {"DequantizeLinear"}:
                node.input[0] = add_node(graph, "Sum", [node.input[0]], f"{node.output[0]}_input")
        elif node.op_type == "Add":
            origins = [maker[name] for name in node.input if name in maker]
            if any(origin.op_type == "MatMul" and origin.name in integer for origin in origins):
                node.op_type = "Sum"
