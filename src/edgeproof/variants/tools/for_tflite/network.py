"""A TFLite file as objects to edit. A tensor never changes its index, since a name such as `#7` depends on it."""

import io
import struct
import zipfile
from collections import Counter
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np
from ai_edge_litert import schema_py_generated as schema
from ai_edge_litert.tools import flatbuffer_utils
from numpy.typing import NDArray

KINDS: dict[int, str] = {code: name for name, code in vars(schema.BuiltinOperator).items() if name.isupper()}
DTYPES: dict[int, str] = {code: name.lower() for name, code in vars(schema.TensorType).items() if name.isupper()}
ALIGNMENT = 16
# Metadata that counts operators or bytes, and so is wrong after any edit. The runtimes manage without.
STALE = (b"OfflineMemoryAllocation", b"model_control_dependencies")


class Network:
    """A file, and the subgraph of it that is to run."""

    def __init__(self, content: bytes, subgraph: int) -> None:
        self.model = flatbuffer_utils.read_model_from_bytearray(content)
        self.subgraph = subgraph
        self.graph = self.model.subgraphs[subgraph]
        self.tensors: list[Any] = self.graph.tensors
        # Old files fill in only the deprecated field, which OpenVINO goes by. The quantizer knows only the other.
        for code in self.model.operatorCodes or []:
            code.builtinCode = max(code.builtinCode, code.deprecatedBuiltinCode)
            code.deprecatedBuiltinCode = min(code.builtinCode, schema.BuiltinOperator.PLACEHOLDER_FOR_GREATER_OP_CODES)

    def kind(self, operator: Any) -> str:
        return KINDS.get(self.model.operatorCodes[operator.opcodeIndex].builtinCode, "CUSTOM")

    def names(self) -> list[str]:
        """Of the tensors, as edgeproof shows them."""
        names = [(tensor.name or b"").decode("utf-8", "replace") for tensor in self.tensors]
        uses = Counter(names)
        return [name if name and uses[name] == 1 else f"{name}#{k}" for k, name in enumerate(names)]

    def dtype(self, index: int) -> str:
        return DTYPES[self.tensors[index].type]

    def is_constant(self, index: int) -> bool:
        data = self.model.buffers[self.tensors[index].buffer].data
        return data is not None and len(data) > 0

    def unpacks(self, operator: Any) -> bool:
        """Whether it only widens weights that are stored narrow."""
        return self.kind(operator) == "DEQUANTIZE" and self.is_constant(operator.inputs[0])

    def values(self, index: int) -> NDArray[Any]:
        tensor = self.tensors[index]
        return np.frombuffer(self.model.buffers[tensor.buffer].data, self.dtype(index)).reshape(tensor.shape or ())

    def set_values(self, index: int, values: NDArray[Any]) -> None:
        """In a buffer of its own, since tensors may share one."""
        tensor = self.tensors[index]
        self.model.buffers.append(schema.BufferT(data=np.frombuffer(values.tobytes(), np.uint8)))
        tensor.buffer = len(self.model.buffers) - 1
        tensor.type = getattr(schema.TensorType, values.dtype.name.upper())
        tensor.shape, tensor.shapeSignature = list(values.shape), None

    def serialized(self) -> bytes:
        self.model.metadata = [each for each in self.model.metadata or [] if each.name not in STALE]
        self._drop_unused_buffers()
        builder = _AligningBuilder(1024)
        builder.Finish(self.model.Pack(builder), file_identifier=b"TFL3")
        return bytes(builder.Output())

    def _drop_unused_buffers(self) -> None:
        used = {*self.graph.inputs, *self.graph.outputs, *(k for op in self.graph.operators for k in inputs_of(op))}
        for index, tensor in enumerate(self.tensors):
            if index not in used:
                tensor.buffer = 0
        holders = [*(t for graph in self.model.subgraphs for t in graph.tensors or []), *(self.model.metadata or [])]
        kept = {holder.buffer for holder in holders}
        for index, buffer in enumerate(self.model.buffers):
            if index not in kept:
                buffer.data = None
            elif isinstance(buffer.data, bytes | bytearray | memoryview):
                buffer.data = np.frombuffer(buffer.data, np.uint8)


class _AligningBuilder(flatbuffer_utils.flatbuffers.Builder):  # type: ignore[misc]
    """Kernels read weights where they lie, and the generated Python ignores the schema's `force_align`."""

    def CreateNumpyVector(self, values: NDArray[Any]) -> Any:
        if values.dtype == np.uint8:
            self.Prep(ALIGNMENT, values.nbytes)
        return super().CreateNumpyVector(values)


def inputs_of(operator: Any) -> list[int]:
    """Without the optional ones that are left out."""
    return [k for k in operator.inputs or [] if k >= 0]


def readers_of(operators: Iterable[Any], index: int) -> list[Any]:
    return [operator for operator in operators if index in inputs_of(operator)]


def write(out: str, content: bytes, original: bytes) -> None:
    """With the label files that the original carries in a zip archive at its end."""
    whole = io.BytesIO(content)
    try:
        with zipfile.ZipFile(io.BytesIO(original)) as old, zipfile.ZipFile(whole, "a") as new:
            for entry in old.infolist():
                new.writestr(entry, old.read(entry))
    except (zipfile.BadZipFile, struct.error):
        whole = io.BytesIO(content)
    Path(out).write_bytes(whole.getbuffer())
