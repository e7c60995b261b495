"""fp16 inside, with the inputs and outputs still float32."""

from collections.abc import Collection

from onnx import ModelProto, NodeProto, TensorProto
from onnxruntime.transformers.float16 import DEFAULT_OP_BLOCK_LIST, convert_float_to_float16

from .graphs import all_nodes, all_types, copy_of


def half_layers(model: ModelProto) -> list[NodeProto]:
    types = all_types(model.graph)
    nodes = (node for node in all_nodes(model.graph) if node.op_type not in DEFAULT_OP_BLOCK_LIST)
    return [node for node in nodes if any(types.get(name) == TensorProto.FLOAT for name in node.output)]


def to_fp16(source: ModelProto, layers: Collection[str] | None) -> ModelProto | None:
    kept = [node.name for node in half_layers(source) if layers is not None and node.name not in layers]
    if len(kept) == len(half_layers(source)):
        return None
    result: ModelProto = convert_float_to_float16(
        copy_of(source), keep_io_types=True, disable_shape_infer=True, node_block_list=kept
    )
    return result
