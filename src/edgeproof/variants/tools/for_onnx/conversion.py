"""Makes one variant of a model."""

from collections.abc import Collection
from typing import Any

from onnx import ModelProto, TensorProto

from .calibration import calibrated
from .dynamic import to_dynamic_int8
from .files import save
from .graphs import all_nodes, all_weights, bodies, keep_only, tidy
from .half import to_fp16
from .prepare import is_quantized, prepared
from .static import WEIGHT_STEPS, to_int8


def convert(model: dict[str, Any], out: str, precision: str, layers: list[str] | None, calibration: str | None) -> None:
    variant = converted(model, precision, None if layers is None else set(layers), calibration)
    if variant is None:
        nested = any(bodies(node) for node in prepared(model["path"], precision).graph.node)
        if nested and precision in WEIGHT_STEPS:
            raise ValueError(f"{precision} cannot calibrate layers inside If, Loop or Scan. Try int8-dynamic or fp16")
        which = "the model has no layer" if layers is None else "none of the chosen layers is one"
        raise ValueError(f"{which} that can be converted to {precision}")
    variant.metadata_props.add(key="edgeproof.precision", value=precision)
    save(variant, out)


def float_model(model: dict[str, Any], precision: str) -> ModelProto:
    if precision not in ("fp16", "int8-dynamic", *WEIGHT_STEPS):
        raise ValueError(f"{precision} is not a precision that an ONNX model can be converted to")
    source = prepared(model["path"], precision)
    if is_quantized(source):
        raise ValueError("the model is already quantized. Give the float model")
    if any(weight.data_type == TensorProto.FLOAT16 for weight in all_weights(source.graph).values()):
        raise ValueError("the model is already fp16. Give the float32 model")
    return source


def converted(
    model: dict[str, Any], precision: str, layers: Collection[str] | None, calibration: str | None
) -> ModelProto | None:
    """None if no layer would change."""
    source = float_model(model, precision)
    if precision == "fp16":
        variant = to_fp16(source, layers)
    elif precision == "int8-dynamic":
        variant = to_dynamic_int8(source, layers)
    elif calibration is None:
        raise ValueError(f"{precision} needs samples to calibrate on")
    else:
        variant = to_int8(calibrated(model, precision, calibration), precision, layers)
    if variant is not None:
        tidy(variant.graph)
        domains = {"", "ai.onnx"} | {node.domain for node in all_nodes(variant.graph)}
        keep_only(variant.opset_import, lambda entry: entry.domain in domains or bool(source.functions))
        keep_only(variant.metadata_props, lambda entry: entry.key != "onnx.infer")
    return variant
