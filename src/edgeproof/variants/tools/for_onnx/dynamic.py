"""int8 weights, with the range of each input found as the model runs."""

from collections.abc import Collection

from onnx import ModelProto, NodeProto, TensorProto
from onnxruntime.quantization import QuantizationMode, QuantType
from onnxruntime.quantization.onnx_quantizer import ONNXQuantizer

from .graphs import all_nodes, all_weights, copy_of, unshare_weights
from .placement import FLOAT_RESULT

WEIGHT_INPUT = {"Conv": 1, "MatMul": 1, "Gemm": 1, "LSTM": 1, "Attention": 1, "Gather": 0}


def dynamic_layers(model: ModelProto) -> list[NodeProto]:
    weights = {n for n, w in all_weights(model.graph).items() if w.data_type == TensorProto.FLOAT and len(w.dims) > 1}
    nodes = (node for node in all_nodes(model.graph) if node.op_type in WEIGHT_INPUT)
    return [node for node in nodes if node.input[WEIGHT_INPUT[node.op_type]] in weights]


def to_dynamic_int8(source: ModelProto, layers: Collection[str] | None) -> ModelProto | None:
    model = copy_of(source)
    chosen = [node for node in dynamic_layers(model) if layers is None or node.name in layers]
    if not chosen:
        return None
    names = [node.name for node in chosen]
    # For the switch against saturation, as in `static`.
    unshare_weights(model, [(node, 1) for node in chosen if node.op_type in FLOAT_RESULT])
    quantizer = ONNXQuantizer(
        model,
        per_channel=True,
        reduce_range=False,
        mode=QuantizationMode.IntegerOps,
        static=False,
        weight_qType=QuantType.QInt8,
        activation_qType=QuantType.QUInt8,
        tensors_range=None,
        # The quantizer splits a Gemm into a MatMul of this name and an Add.
        nodes_to_quantize=names + [f"{name}_MatMul" for name in names],
        nodes_to_exclude=[],
        op_types_to_quantize=list(WEIGHT_INPUT),
        extra_options={"EnableSubgraph": True, "MatMulConstBOnly": True, "DefaultTensorType": TensorProto.FLOAT},
    )
    result: ModelProto = quantizer.quantize_model()
    integer = (TensorProto.INT8, TensorProto.UINT8)
    return result if any(weight.data_type in integer for weight in all_weights(result.graph).values()) else None
