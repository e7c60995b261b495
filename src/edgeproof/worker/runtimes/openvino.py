"""OpenVINO, which also reads TFLite and ONNX files."""

from __future__ import annotations

import os
import shutil
import sys
import tempfile
from typing import Any

import numpy as np

from .base import Array, Session, Unavailable, observed

FORMATS = ("openvino", "tflite", "onnx")
DEVICES = {"cpu": "CPU"}
TUNED = ("cpu",)
OPTIONS = {"precision": ("f32", "f16", "bf16"), "safe_int8": ("0", "1")}
LIBRARY = "openvino"
INSTALL = "pip install openvino"

HEAVY = ("Convolution", "Deconvolution", "FullyConnected", "MatMul", "RNNSeq", "RNNCell")
NOT_WORK = ("Const", "Input", "Output")
PRECISIONS = {"f32": "fp32", "f16": "fp16", "bf16": "bf16", "i8": "int8", "u8": "int8"}


def probe() -> str:
    # The converter is what loads the telemetry module, and it doubles the time of the import.
    sys.modules.setdefault("openvino.tools.ovc", None)  # type: ignore[arg-type]
    try:
        import openvino
    except ImportError as error:
        raise Unavailable(f"OpenVINO cannot be imported ({error}). Install it: {INSTALL}") from None
    return "openvino " + str(openvino.__version__).split("-")[0]


def open(spec: dict[str, Any]) -> Session:
    if spec["subgraph"]:
        raise ValueError("OpenVINO runs only the first signature of a TFLite file.")
    return OpenVinoSession(spec)


def _read(core: Any, spec: dict[str, Any]) -> Any:
    if spec["format"] != "tflite" or spec["path"].endswith(".tflite"):
        return core.read_model(spec["path"])
    # Its TFLite reader goes by the exact extension.
    with tempfile.TemporaryDirectory() as folder:
        return core.read_model(shutil.copy(spec["path"], os.path.join(folder, "model.tflite")))


def _properties(spec: dict[str, Any]) -> dict[str, Any]:
    properties = {"PERFORMANCE_HINT": "LATENCY", "INFERENCE_NUM_THREADS": spec["threads"]}
    if spec["threads"] > 1:  # Or it would use fewer threads than the other routes, on sibling cores.
        properties["ENABLE_HYPER_THREADING"] = True
    if "precision" in spec["options"]:
        properties["INFERENCE_PRECISION_HINT"] = spec["options"]["precision"]
    if spec["options"].get("safe_int8") == "1":
        properties.update(LP_TRANSFORMS_MODE=False, DYNAMIC_QUANTIZATION_GROUP_SIZE=0)
    return properties


def _positions(ports: list[Any], tensors: list[dict[str, Any]]) -> list[int]:
    """Find each tensor's port by name. Where the names were lost, it is the same file, so in the same order."""
    by_name = {name: position for position, port in enumerate(ports) for name in port.get_names()}
    found = [by_name.get(tensor["tensor"], -1) for tensor in tensors]
    if -1 not in found and len(set(found)) == len(found):
        return found
    if len(ports) != len(tensors):
        raise ValueError(f"OpenVINO sees {len(ports)} inputs or outputs where the file has {len(tensors)}.")
    return list(range(len(ports)))


class OpenVinoSession(Session):
    def __init__(self, spec: dict[str, Any]) -> None:
        import openvino

        core = openvino.Core()
        model = _read(core, spec)
        inputs = _positions(model.inputs, spec["inputs"])
        self.outputs = _positions(model.outputs, spec["outputs"])
        # Fixed shapes are how one deploys it: open ones take slower kernels.
        if any(port.partial_shape.is_dynamic for port in model.inputs):
            model.reshape({k: openvino.PartialShape(t["shape"]) for k, t in zip(inputs, spec["inputs"])})
        self.compiled = core.compile_model(model, spec["device"].upper(), _properties(spec))
        self.request = self.compiled.create_infer_request()
        self.input_tensors = [self.request.get_input_tensor(position) for position in inputs]
        if any(tensor["dtype"] == "string" for tensor in spec["inputs"]):
            raise ValueError("this route does not take string inputs.")
        self.buffers = [tensor.data for tensor in self.input_tensors]
        # The public infer() spends tens of microseconds on dispatching its arguments.
        self.infer = super(openvino.InferRequest, self.request).infer  # type: ignore[misc]

    def submit(self, inputs: list[Array]) -> None:
        for buffer, value in zip(self.buffers, inputs):
            np.copyto(buffer, value)
        self.results = self.infer({}, share_outputs=False, decode_strings=True)

    def read(self) -> list[Any]:
        values = list(self.results.values())
        return [values[position] for position in self.outputs]

    def reset(self) -> None:
        for state in self.request.query_state():
            state.reset()

    def placement(self, inputs: list[Array]) -> dict[str, Any]:
        infos = [node.get_rt_info() for node in self.compiled.get_runtime_model().get_ordered_ops()]
        nodes = [(info["layerType"].astype(str), info["primitiveType"].astype(str)) for info in infos]
        nodes = [node for node in nodes if node[0] not in NOT_WORK]
        heavy = [node for node in nodes if node[0] in HEAVY]
        # The kernel's name ends in the type that it computes in; runtimePrecision is only its input's type.
        kernels = [PRECISIONS.get(kernel.rsplit("_", 1)[-1].lower()) for _, kernel in heavy]
        kernels = kernels or [PRECISIONS.get(self.compiled.get_property("INFERENCE_PRECISION_HINT").get_type_name())]
        device = "+".join(self.compiled.get_property("EXECUTION_DEVICES"))
        placement = observed(device, len(nodes), [], 1, filter(None, kernels))
        return dict(placement, threads=int(self.compiled.get_property("INFERENCE_NUM_THREADS")))
