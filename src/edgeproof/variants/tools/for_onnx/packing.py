"""Weights of 4 or 8 bits in blocks, by ONNX Runtime's own quantizer."""

from onnx import ModelProto, helper, numpy_helper

from .graphs import all_nodes, layer_name, load, save, tidy, unlist_weights
from .layers import attribute
from .repairs import lift_constants

BITS = {"int4": 4, "int8-weights": 8}


def pack_weights(path: str, out: str, bits: int, layers: list[str] | None) -> None:
    """Give the matrix products weights in blocks of 32. Their inputs are rounded to int8, for speed."""
    from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer

    network = load(path)
    unlist_weights(network)
    lift_constants(network)
    _as_products(network)
    for node in all_nodes(network.graph):
        node.name = layer_name(node)
    left = [node.name for node in all_nodes(network.graph) if layers is not None and node.name not in layers]
    quantizer = MatMulNBitsQuantizer(
        network, bits, block_size=32, is_symmetric=True, accuracy_level=4, nodes_to_exclude=left
    )
    quantizer.process()
    if not any(node.op_type == "MatMulNBits" for node in all_nodes(quantizer.model.model.graph)):
        raise ValueError("it has no MatMul with weights, which is all that this precision converts")
    save(quantizer.model.model, out)


def _as_products(network: ModelProto) -> None:
    """Write each plain Gemm, and each product with a transposed weight, as the MatMul that the quantizer knows."""
    graph, nodes = network.graph, []
    weights = {weight.name: weight for weight in graph.initializer}

    def transposed(name: str) -> str:
        graph.initializer.append(numpy_helper.from_array(numpy_helper.to_array(weights[name]).T, f"{name}_transposed"))
        return str(graph.initializer[-1].name)

    turned = {n.output[0]: n.input[0] for n in graph.node if n.op_type == "Transpose" and n.input[0] in weights}
    for node in graph.node:
        nodes.append(node)
        if node.op_type == "MatMul" and node.input[1] in turned and len(weights[turned[node.input[1]]].dims) == 2:
            node.input[1] = transposed(turned[node.input[1]])
        scales = [attribute(node, "alpha", 1), attribute(node, "beta", 1), 1 - attribute(node, "transA", 0)]
        if node.op_type == "Gemm" and node.input[1] in weights and scales == [1, 1, 1] and any(node.input[2:]):
            weight = transposed(node.input[1]) if attribute(node, "transB", 0) else node.input[1]
            product = helper.make_node("MatMul", [node.input[0], weight], [f"{node.output[0]}_product"])
            nodes[-1:] = [product, helper.make_node("Add", [product.output[0], node.input[2]], node.output)]
    graph.ClearField("node")
    graph.node.extend(nodes)
    tidy(graph)
