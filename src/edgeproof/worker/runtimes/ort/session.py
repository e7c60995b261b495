"""ONNX Runtime's sessions: plain, with outputs bound to the device, and replayed as a CUDA graph."""

from __future__ import annotations

import json
import os
import pathlib
import tempfile
from typing import Any, Sequence

import numpy as np

from ...messages import Kernel, Spec
from ..base import Array, Fields, Session
from . import providers, trace
from .providers import Provider

LEVELS = {"all": "ENABLE_ALL", "extended": "ENABLE_EXTENDED", "basic": "ENABLE_BASIC", "none": "DISABLE_ALL"}
WARMING_CALLS = 2
DATA_FOLDER = "session.model_external_initializers_file_folder_path"


class OrtSession(Session):
    def __init__(self, spec: Spec, provider: Provider) -> None:
        self.spec, self.provider = spec, provider
        # Placement fields that only whoever opened it knows.
        self.facts: Fields = {}
        self.level = spec["options"].get("optimize", "all")
        self.session = providers.create(spec["path"], self._options(self.level), provider)
        self.input_names = [tensor["tensor"] for tensor in spec["inputs"]]
        self.output_names = [tensor["tensor"] for tensor in spec["outputs"]]

    def _options(self, level: str) -> Any:
        import onnxruntime

        options = onnxruntime.SessionOptions()
        options.log_severity_level = 3
        options.intra_op_num_threads = self.spec["threads"]
        options.inter_op_num_threads = 1
        options.graph_optimization_level = getattr(onnxruntime.GraphOptimizationLevel, "ORT_" + LEVELS[level])
        if self.spec["options"].get("safe_int8") == "1":
            if level in ("none", "basic"):
                raise ValueError("safe_int8 takes effect only with optimize=extended or all.")
            options.add_session_config_entry("session.x64quantprecision", "1")
        if self.spec.get("exact"):  # The kernels that replace QDQ patterns can saturate, or quantize their input.
            options.add_session_config_entry("session.disable_quant_qdq", "1")
        if self.spec.get("data_folder"):
            options.add_session_config_entry(DATA_FOLDER, self.spec["data_folder"])
        if os.name != "posix":  # An idle worker cannot be paused there.
            options.add_session_config_entry("session.force_spinning_stop", "1")
        return options

    def takes(self, shapes: Sequence[Sequence[int]]) -> bool:
        return not self.provider.replays

    def submit(self, inputs: list[Array]) -> None:
        self.results: list[Any] = self.session.run(self.output_names, dict(zip(self.input_names, inputs)))

    def read(self) -> list[Any]:
        return self.results

    def device(self) -> Fields:
        return {**providers.describe(self.provider), **self.facts}

    def placement(self, inputs: list[Array]) -> Fields:
        """Return the kernels that ran, after fusion, from the profile of one inference in a second session."""
        on_cpu = self.provider.name == providers.CPU
        # The last level only changes the CPU's layouts, after the graph was partitioned, and renames the nodes.
        session, events = self._traced(inputs, 1, "extended" if self.level == "all" and not on_cpu else self.level)
        return trace.placement(session, trace.nodes(events), self.provider)

    def profile(self, inputs: list[Array], calls: int) -> list[list[Kernel]]:
        _, events = self._traced(inputs, WARMING_CALLS + calls, self.level)
        return trace.kernels(events, self.provider)[WARMING_CALLS:]

    def _traced(self, inputs: list[Array], calls: int, level: str) -> tuple[Any, list[Fields]]:
        with tempfile.TemporaryDirectory() as folder:
            options = self._options(level)
            options.enable_profiling = True
            options.profile_file_prefix = os.path.join(folder, "profile")
            options.add_session_config_entry("session.record_ep_graph_assignment_info", "1")
            # A replayed inference has no events of its own.
            session = providers.create(self.spec["path"], options, self.provider.without_replay())
            for _ in range(calls):
                session.run(self.output_names, dict(zip(self.input_names, inputs)))
            return session, json.loads(pathlib.Path(session.end_profiling()).read_bytes())


class BoundSession(OrtSession):
    """A session that leaves the outputs on the device until `read`."""

    def __init__(self, spec: Spec, provider: Provider) -> None:
        super().__init__(spec, provider)
        edges = [*self.session.get_inputs(), *self.session.get_outputs()]
        self.reads_back = all(edge.type.startswith("tensor(") and "string" not in edge.type for edge in edges)
        self.binding = self.session.io_binding()

    def submit(self, inputs: list[Array]) -> None:
        if not self.reads_back:
            return super().submit(inputs)
        binding = self.binding
        for name, value in zip(self.input_names, inputs):
            binding.bind_cpu_input(name, value)
        # Bound anew, since a size may depend on the data.
        for name in self.output_names:
            binding.bind_output(name, self.provider.memory, self.provider.number)
        self.session.run_with_iobinding(binding)
        return None

    def read(self) -> list[Any]:
        return list(self.binding.copy_outputs_to_cpu()) if self.reads_back else self.results


class ReplayedSession(BoundSession):
    """A session that replays a CUDA graph. Its addresses are fixed, so each input is copied into the same buffer."""

    def __init__(self, spec: Spec, provider: Provider) -> None:
        super().__init__(spec, provider)
        if not self.reads_back:
            raise ValueError("a CUDA graph takes only tensors of numbers as inputs and outputs. Leave that option out.")
        self.buffers: list[Any] | None = None

    def submit(self, inputs: list[Array]) -> None:
        if self.buffers is None:
            self.buffers, self.shapes = self._bind(inputs), [value.shape for value in inputs]
        for buffer, shape, value in zip(self.buffers, self.shapes, inputs):
            if value.shape != shape:
                raise ValueError(f"a CUDA graph that was recorded for the shape {shape} cannot take {value.shape}.")
            buffer.update_inplace(np.require(value, requirements="C"))
        self.session.run_with_iobinding(self.binding)

    def _bind(self, inputs: list[Array]) -> list[Any]:
        import onnxruntime

        where = self.provider.memory, self.provider.number
        buffers = [onnxruntime.OrtValue.ortvalue_from_numpy(value.copy(), *where) for value in inputs]
        for name, buffer in zip(self.input_names, buffers):
            self.binding.bind_ortvalue_input(name, buffer)
        for name in self.output_names:  # The first inference allocates them, and they stay bound.
            self.binding.bind_output(name, *where)
        return buffers
