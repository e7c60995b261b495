"""LiteRT, or the older tflite-runtime, through the Interpreter API."""

from __future__ import annotations

import importlib
from typing import Any

import numpy as np

from .base import Array, Session, Unavailable, observed

FORMATS = ("tflite",)
DEVICES = {"cpu": "XNNPACK", "builtin": "builtin", "reference": "reference"}
TUNED = ("cpu",)
OPTIONS: dict[str, tuple[str, ...]] = {}
LIBRARY = "ai_edge_litert"
INSTALL = "pip install ai-edge-litert"

RESOLVERS = {"cpu": "AUTO", "builtin": "BUILTIN_WITHOUT_DEFAULT_DELEGATES", "reference": "BUILTIN_REF"}
# For each heavy operator, where its activation and its weights stand among its inputs.
HEAVY = {
    "CONV_2D": (0, 1),
    "CONV_3D": (0, 1),
    "DEPTHWISE_CONV_2D": (0, 1),
    "TRANSPOSE_CONV": (2, 1),
    "FULLY_CONNECTED": (0, 1),
    "BATCH_MATMUL": (0, 1),
    "LSTM": (0, 2),
    "UNIDIRECTIONAL_SEQUENCE_LSTM": (0, 2),
}
PRECISIONS = {"float32": "fp32", "float16": "fp16", "int8": "int8", "uint8": "int8", "int16": "int16"}


def _library() -> tuple[Any, str]:
    problems = []
    for package in (LIBRARY, "tflite_runtime"):
        try:
            module = importlib.import_module(package + ".interpreter")
        except ImportError as error:
            problems.append(str(error))
        else:
            version = getattr(importlib.import_module(package), "__version__", "")
            return module, f"{package.replace('_', '-')} {version}"
    raise Unavailable(f"LiteRT cannot be imported ({'; '.join(problems)}). Install it: {INSTALL}")


_loaded: list[Any] = []


def probe() -> str:
    module, version = _library()
    _loaded.append(module)
    return version


def open(spec: dict[str, Any]) -> Session:
    return OtherSignature(spec) if spec["subgraph"] else MainGraph(spec)


class LiteRtSession(Session):
    def __init__(self, spec: dict[str, Any]) -> None:
        self.spec = spec
        self.load()

    def load(self) -> None:
        library = _loaded[0]
        self.interpreter = library.Interpreter(
            model_path=self.spec["path"],
            num_threads=self.spec["threads"],
            experimental_op_resolver_type=getattr(library.OpResolverType, RESOLVERS[self.spec["device"]]),
        )

    def reset(self) -> None:
        # reset_all_variables() leaves resource variables as they are, and knows only the main graph.
        if self.spec["stateful"]:
            self.load()


class MainGraph(LiteRtSession):
    def load(self) -> None:
        super().load()
        interpreter, spec = self.interpreter, self.spec
        details = interpreter.get_input_details()
        for detail, wanted in zip(details, spec["inputs"]):
            if list(detail["shape"]) != wanted["shape"]:
                interpreter.resize_tensor_input(detail["index"], wanted["shape"])
        interpreter.allocate_tensors()
        self.input_indices = [detail["index"] for detail in details]
        self.output_indices = [detail["index"] for detail in interpreter.get_output_details()]

    def submit(self, inputs: list[Array]) -> None:
        interpreter = self.interpreter
        for index, value in zip(self.input_indices, inputs):
            interpreter.set_tensor(index, value)
        interpreter.invoke()

    def read(self) -> list[Any]:
        return list(map(self.interpreter.get_tensor, self.output_indices))

    def placement(self, inputs: list[Array]) -> dict[str, Any]:
        # The list keeps the replaced operators, and adds one DELEGATE node a partition.
        nodes = self.interpreter._get_ops_details()
        partitions = [node for node in nodes if node["op_name"] == "DELEGATE"]
        operators = [node for node in nodes if node["op_name"] != "DELEGATE"]
        device, kernels = DEVICES[self.spec["device"]], self._kernels(operators)
        if self.spec["device"] != "cpu":
            return observed(device, len(operators), [], 1, kernels)
        taken = _delegated(operators, partitions)
        left_over = [node["op_name"] for node in operators if node["index"] not in taken]
        return observed(device, len(operators), left_over, len(partitions), kernels)

    def _kernels(self, operators: list[dict[str, Any]]) -> list[str]:
        types = {t["index"]: np.dtype(t["dtype"]).name for t in self.interpreter.get_tensor_details()}
        kernels = []
        for node in operators:
            if node["op_name"] in HEAVY:
                data, weights = (PRECISIONS.get(types.get(node["inputs"][k], "")) for k in HEAVY[node["op_name"]])
                kernels.append("int8-weights" if (data, weights) == ("fp32", "int8") else data)
        if not kernels:
            kernels = [PRECISIONS.get(types.get(t, "")) for node in operators for t in node["outputs"][:1]]
        return [kernel for kernel in kernels if kernel]


def _delegated(operators: list[dict[str, Any]], partitions: list[dict[str, Any]]) -> set[int]:
    """Walk back from each partition's outputs to its inputs."""
    producers = {tensor: node for node in operators for tensor in node["outputs"]}
    taken: set[int] = set()
    for partition in partitions:
        boundary, pending = set(partition["inputs"]), list(partition["outputs"])
        while pending:
            node = producers.get(pending.pop())
            if node is not None and node["index"] not in taken:
                taken.add(node["index"])
                pending.extend(tensor for tensor in node["inputs"] if tensor not in boundary)
    return taken


class OtherSignature(LiteRtSession):
    """LiteRT lists only the main graph's operators, so this one's placement stays unknown."""

    def load(self) -> None:
        super().load()
        self.runner = self.interpreter.get_signature_runner(self.spec["signature"])
        self.names = [tensor["name"] for tensor in self.spec["inputs"]]

    def submit(self, inputs: list[Array]) -> None:
        self.results = self.runner(**dict(zip(self.names, inputs)))

    def read(self) -> list[Any]:
        return [self.results[tensor["name"]] for tensor in self.spec["outputs"]]
