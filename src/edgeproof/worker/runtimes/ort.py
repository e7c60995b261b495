"""ONNX Runtime."""

from __future__ import annotations

import json
import os
import pathlib
import re
import tempfile
from typing import Any

from .base import Array, Session, Unavailable, observed

FORMATS = ("onnx",)
DEVICES = {"cpu": "CPU"}
TUNED = ("cpu",)
OPTIONS = {"optimize": ("all", "extended", "basic", "none"), "safe_int8": ("0", "1")}
LIBRARY = "onnxruntime"
INSTALL = "pip install onnxruntime"

PROVIDER = "CPUExecutionProvider"
LEVELS = {"all": "ENABLE_ALL", "extended": "ENABLE_EXTENDED", "basic": "ENABLE_BASIC", "none": "DISABLE_ALL"}
HEAVY = re.compile(r"Conv|Gemm|MatMul|LSTM|GRU|RNN|Attention")
MOVES_DATA = re.compile(r"Cast|Reorder|Memcpy|Transpose|Reshape")
PRECISIONS = {"float": "fp32", "double": "fp64", "float16": "fp16", "int8": "int8", "uint8": "int8"}


def probe() -> str:
    try:
        import onnxruntime
    except ImportError as error:
        raise Unavailable(f"ONNX Runtime cannot be imported ({error}). Install it: {INSTALL}") from None
    # Versions that know nothing of ORT_DISABLE_TELEMETRY have only this switch.
    onnxruntime.disable_telemetry_events()
    return f"onnxruntime {onnxruntime.__version__}"


def open(spec: dict[str, Any]) -> Session:
    return OrtSession(spec)


class OrtSession(Session):
    def __init__(self, spec: dict[str, Any]) -> None:
        self.spec = spec
        self.session = self._create(self._options())
        self.input_names = [tensor["tensor"] for tensor in spec["inputs"]]
        self.output_names = [tensor["tensor"] for tensor in spec["outputs"]]

    def _options(self) -> Any:
        import onnxruntime

        options, chosen = onnxruntime.SessionOptions(), self.spec["options"]
        options.log_severity_level = 3
        options.intra_op_num_threads = self.spec["threads"]
        options.inter_op_num_threads = 1
        level = "ORT_" + LEVELS[chosen.get("optimize", "all")]
        options.graph_optimization_level = getattr(onnxruntime.GraphOptimizationLevel, level)
        if chosen.get("safe_int8") == "1":
            if chosen.get("optimize") in ("none", "basic"):
                raise ValueError("safe_int8 takes effect only with optimize=extended or all.")
            options.add_session_config_entry("session.x64quantprecision", "1")
        if os.name != "posix":  # An idle worker cannot be paused there.
            options.add_session_config_entry("session.force_spinning_stop", "1")
        return options

    def _create(self, options: Any) -> Any:
        import onnxruntime

        session = onnxruntime.InferenceSession(self.spec["path"], options, providers=[PROVIDER])
        session.disable_fallback()
        return session

    def submit(self, inputs: list[Array]) -> None:
        self.results: list[Any] = self.session.run(self.output_names, dict(zip(self.input_names, inputs)))

    def read(self) -> list[Any]:
        return self.results

    def placement(self, inputs: list[Array]) -> dict[str, Any]:
        """From the profile of one call in a second session: the kernels that ran, after fusion."""
        with tempfile.TemporaryDirectory() as folder:
            options = self._options()
            options.enable_profiling = True
            options.profile_file_prefix = os.path.join(folder, "profile")
            session = self._create(options)
            session.run(self.output_names, dict(zip(self.input_names, inputs)))
            events = json.loads(pathlib.Path(session.end_profiling()).read_bytes())
        nodes = list({e["name"]: e["args"] for e in events if e["name"].endswith("_kernel_time")}.values())
        left_over = [node["op_name"] for node in nodes if node["provider"] != PROVIDER]
        heavy = [node for node in nodes if HEAVY.search(node["op_name"])]
        others = [node for node in nodes if not MOVES_DATA.match(node["op_name"])]
        kernels = [kernel for kernel in map(_precision, heavy or others) if kernel]
        return observed(DEVICES[self.spec["device"]], len(nodes), left_over, 1, kernels)


def _precision(node: dict[str, Any]) -> str | None:
    if re.search(r"DynamicQuantize|QAttention", node["op_name"]):
        return "int8"
    if "NBits" in node["op_name"]:
        return "packed-weights"
    types = [name for entry in node.get("input_type_shape", []) for name in entry]
    return PRECISIONS.get(types[0]) if types else None
