"""Keeps each layer of a quantized graph in the precision that was chosen for it.

As it loads a file, ONNX Runtime quantizes a float layer that it finds between two quantizers, and joins an integer
MatMul and its bias into a float Gemm. A Sum of one tensor changes no value, but hides those patterns.
"""

from onnx import GraphProto, NodeProto, helper

from .placement import ACTIVATIONS, ARITHMETIC, FLOAT_RESULT, MOVERS, data_inputs

QUANTIZED_ON_LOAD = {"Conv", "ConvTranspose", "Softmax", *FLOAT_RESULT, *ARITHMETIC}


def shield(graph: GraphProto, integer: set[str], floating: set[str]) -> None:
    maker = {name: node for node in graph.node for name in node.output}

    def unrounded(name: str) -> str:
        """The tensor before its quantizer, if a float layer made it."""
        last = maker.get(name)
        first = maker.get(last.input[0]) if last and last.op_type == "DequantizeLinear" else None
        if first is None or first.op_type != "QuantizeLinear":
            return name
        origin = maker.get(first.input[0])
        return name if origin and origin.name in integer and origin.op_type not in FLOAT_RESULT else str(first.input[0])

    def made_by(name: str, through: set[str]) -> NodeProto:
        node = maker.get(name)
        while node and node.name in floating and node.op_type in through:
            node = maker.get(node.input[0])
        return node or NodeProto()

    for node in graph.node:
        if node.name in floating:
            node.input[:] = [unrounded(name) for name in node.input]
    for value in graph.output:
        if (exact := unrounded(value.name)) != value.name:
            maker[value.name].output[0] = rounded = f"{value.name}_rounded"
            maker[rounded] = maker.pop(value.name)
            for node in graph.node:
                node.input[:] = [rounded if name == value.name else name for name in node.input]
            graph.node.append(helper.make_node("Identity", [exact], [value.name], name=f"{value.name}_exact"))
    for node in list(graph.node):
        if node.op_type == "QuantizeLinear":
            origin = made_by(node.input[0], ACTIVATIONS | MOVERS | {"Identity", "Dropout"})
            sources = {made_by(name, MOVERS | {"Identity", "Dropout"}).op_type for name in data_inputs(origin)}
            if origin.name in floating and origin.op_type in QUANTIZED_ON_LOAD and sources == {"DequantizeLinear"}:
                _hide(graph, node, 0)
        elif node.op_type == "Add":
            for index, name in enumerate(node.input):
                if name in maker and maker[name].op_type == "MatMul" and maker[name].name in integer:
                    _hide(graph, node, index)


def _hide(graph: GraphProto, node: NodeProto, index: int) -> None:
    hidden = f"{node.output[0]}_input{index}"
    graph.node.append(helper.make_node("Sum", [node.input[index]], [hidden], name=hidden))
    node.input[index] = hidden
