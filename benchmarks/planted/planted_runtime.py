"""XNNPACK with one fault planted, as a runtime that checks.py installs."""

import numpy as np
from ai_edge_litert import schema_py_generated as schema
from ai_edge_litert.interpreter import Interpreter

from edgeproof.worker.runtimes.base import Device

FORMATS = ("tflite",)
DEVICES = {"cpu": Device({"fault": ("swapped-channels", "wrong-zero-point", "corrupted-layer", "shifted", "zeros")})}
LIBRARY = "ai_edge_litert"
INSTALL = "pip install ai-edge-litert"

ZERO_POINT_ERROR = 32
SHIFT = 0.05


def probe(device: str) -> str:
    return "planted"


def open(spec: dict) -> "Session":
    return Session(spec)


def with_corrupted_layer(data: bytes) -> bytes:
    """The weights of the middle convolution, shuffled."""
    copy = bytearray(data)
    model = schema.Model.GetRootAs(copy)
    graph = model.Subgraphs(0)
    operators = map(graph.Operators, range(graph.OperatorsLength()))
    codes = [model.OperatorCodes(k).DeprecatedBuiltinCode() for k in range(model.OperatorCodesLength())]
    convolutions = [each for each in operators if codes[each.OpcodeIndex()] == schema.BuiltinOperator.CONV_2D]
    tensor = graph.Tensors(convolutions[len(convolutions) // 2].Inputs(1))
    weights = model.Buffers(tensor.Buffer()).DataAsNumpy()
    np.random.default_rng(0).shuffle(weights.view(np.float32) if tensor.Type() == 0 else weights)
    return bytes(copy)


def with_wrong_zero_point(value: np.ndarray) -> np.ndarray:
    """As if the input's zero point were off by 32 steps."""
    if value.dtype.kind == "f":
        return value + np.float32(np.ptp(value) * ZERO_POINT_ERROR / 255)
    return np.minimum(value.astype(int) + ZERO_POINT_ERROR, np.iinfo(value.dtype).max).astype(value.dtype)


def shifted(value: np.ndarray) -> np.ndarray:
    """Boxes, joints or a mask, moved by a twentieth of the picture."""
    if value.ndim == 3 and value.dtype.kind == "i":
        return np.roll(value, round(SHIFT * value.shape[2]), axis=2)
    offsets = {(3, 4): [0, SHIFT, 0, SHIFT], (4, 3): [0, SHIFT, 0]}.get((value.ndim, value.shape[-1]), 0)
    return value + np.float32(offsets)


class Session:
    def __init__(self, spec: dict) -> None:
        self.fault = spec["options"]["fault"]
        data = np.fromfile(spec["path"], np.uint8).tobytes()
        self.interpreter = Interpreter(
            model_content=with_corrupted_layer(data) if self.fault == "corrupted-layer" else data
        )
        self.interpreter.allocate_tensors()

    def submit(self, inputs: list[np.ndarray]) -> None:
        change = {"swapped-channels": lambda value: value[..., ::-1].copy(), "wrong-zero-point": with_wrong_zero_point}
        for detail, value in zip(self.interpreter.get_input_details(), inputs, strict=True):
            self.interpreter.set_tensor(detail["index"], change.get(self.fault, np.asarray)(value))
        self.interpreter.invoke()

    def read(self) -> list[np.ndarray]:
        change = {"zeros": np.zeros_like, "shifted": shifted}.get(self.fault, np.asarray)
        return [change(self.interpreter.get_tensor(each["index"])) for each in self.interpreter.get_output_details()]

    def reset(self) -> None:
        pass

    def placement(self, inputs: list[np.ndarray]) -> dict:
        return {"evidence": "unknown"}
