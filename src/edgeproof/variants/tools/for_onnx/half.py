"""fp16 inside, with the inputs and outputs still float32."""

from collections.abc import Collection

from onnx import GraphProto, ModelProto, NodeProto, TensorProto
from onnxruntime.transformers.float16 import DEFAULT_OP_BLOCK_LIST, convert_float_to_float16

from .graphs import all_graphs, all_nodes, all_types, bodies, copy_of, separate_weights


def half_layers(model: ModelProto) -> list[NodeProto]:
    types = all_types(model.graph)
    nodes = (node for node in all_nodes(model.graph) if node.op_type not in DEFAULT_OP_BLOCK_LIST and not bodies(node))
    return [node for node in nodes if any(types.get(name) == TensorProto.FLOAT for name in node.output)]


def to_fp16(source: ModelProto, layers: Collection[str] | None) -> ModelProto | None:
    names = {node.name for node in half_layers(source)}
    kept = set() if layers is None else names.difference(layers)
    if kept == names:
        return None
    model = copy_of(source)
    separate_weights(model, names - kept)
    original = {node.name for node in model.graph.node}
    result: ModelProto = convert_float_to_float16(
        model, keep_io_types=True, disable_shape_infer=True, node_block_list=kept
    )
    _move_casts_home(result, original)
    for graph in all_graphs(result.graph):
        _skip_round_trips(graph)
    return result


def _move_casts_home(model: ModelProto, original: set[str]) -> None:
    """The converter puts every new Cast in the main graph, even one whose input exists only inside a body."""
    casts = [node for node in model.graph.node if node.name not in original]
    for graph in list(all_graphs(model.graph))[1:]:
        own = {name for node in graph.node for name in node.output}
        own |= {value.name for value in (*graph.input, *graph.initializer)}
        # The second pass finds the casts that read other casts.
        for _ in range(2):
            for cast in [cast for cast in casts if cast.input[0] in own]:
                graph.node.append(cast)
                own.add(cast.output[0])
                casts.remove(cast)
                model.graph.node.remove(cast)


def _skip_round_trips(graph: GraphProto) -> None:
    """The converter passes a tensor from one float layer to the next through fp16, where it may overflow."""
    added = ("_cast_to_fp16_node", "_cast_to_fp32_node")
    ends = ("graph_input_cast", "graph_output_cast")
    casts = [n for n in graph.node if n.op_type == "Cast" and (n.name.endswith(added) or n.name.startswith(ends))]
    before = {node.output[0]: node.input[0] for node in casts if node.attribute[0].i == TensorProto.FLOAT16}
    for node in casts:
        if node.attribute[0].i == TensorProto.FLOAT and node.input[0] in before:
            node.op_type, node.input[0] = "Identity", before[node.input[0]]
            del node.attribute[:]
