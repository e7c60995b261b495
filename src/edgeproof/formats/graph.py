"""A format-neutral graph, and what is worked out from it in the same way for every format."""

import math
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field

from msgspec.structs import replace

from edgeproof.formats.description import Gguf, OperatorCount, Shape, Tensor
from edgeproof.notes import Note

# Operators that pass their first input's values on unchanged. Formats differ in case and underscores only.
PASSES_VALUES = re.compile(
    r"(cast|convert|reshape|squeeze|unsqueeze|expanddims|expand|identity|flatten|transpose|slice|stridedslice"
    r"|tile|result|upload|download|fix|reshapefix|(de)?quantize(linear)?)$"
)
INTEGER_LIMITS = {"uint8": (0, 255), "int8": (-128, 127), "uint16": (0, 65535), "int16": (-32768, 32767)}


@dataclass(frozen=True)
class Node:
    type: str
    inputs: Sequence[str]
    outputs: Sequence[str]
    # 0 for light operators, and None where a size is unknown.
    macs: int | None = 0
    # Only for convolutions, matrix products and recurrent layers.
    precision: str | None = None
    name: str = ""

    @property
    def passes_values(self) -> bool:
        return bool(PASSES_VALUES.match(self.type.lower().replace("_", "").replace("-", "")))


@dataclass(frozen=True)
class Quantization:
    """The real values that a quantized tensor can hold."""

    step: float
    low: float
    high: float

    @classmethod
    def of(cls, dtype: str, scale: float, zero_point: int) -> "Quantization | None":
        limits = INTEGER_LIMITS.get(dtype)
        return limits and cls(scale, (limits[0] - zero_point) * scale, (limits[1] - zero_point) * scale)


@dataclass
class Graph:
    """What a format's reader returns."""

    inputs: list[Tensor]
    outputs: list[Tensor]
    nodes: list[Node]
    parameters: int | None
    # For each tensor that is used as an index or compared with a constant, the values that make sense.
    valid_ranges: list[tuple[str, int, int]] = field(default_factory=list)
    # By tensor, for those with a single scale.
    quantized: dict[str, Quantization | None] = field(default_factory=dict)
    side_files: list[str] = field(default_factory=list)
    signature: str | None = None
    signatures: list[str] = field(default_factory=list)
    subgraph: int = 0
    stateful: bool = False
    compiled_for: str | None = None
    notes: list[Note] = field(default_factory=list)
    # Set where the format hides the operators.
    opaque_precision: str | None = None
    gguf: Gguf | None = None

    def __post_init__(self) -> None:
        self._producers = {name: node for node in self.nodes for name in node.outputs}

    def origin(self, tensor: str) -> str:
        """Return the earliest tensor that holds the same values, looking through reshapes, casts and the like."""
        return list(self._carriers(tensor))[-1]

    def quantization_of(self, tensor: str) -> Quantization | None:
        """Return the coarsest step and the narrowest range that a tensor's values went through since their origin."""
        found = [each for name in self._carriers(tensor) if (each := self.quantized.get(name))]
        if not found:
            return None
        return Quantization(max(q.step for q in found), max(q.low for q in found), min(q.high for q in found))

    def _carriers(self, tensor: str) -> Iterator[str]:
        """Yield a tensor, and then each earlier one that holds the same values."""
        yield tensor
        for _ in self.nodes:
            node = self._producers.get(tensor)
            if node is None or not node.passes_values or not node.inputs:
                break
            tensor = node.inputs[0]
            yield tensor

    def bounded_inputs(self) -> list[Tensor]:
        ranges: dict[str, list[tuple[int, int]]] = defaultdict(list)
        for tensor, low, high in self.valid_ranges:
            if low <= high:
                ranges[self.origin(tensor)].append((low, high))
        return [
            replace(t, valid_range=min(ranges[t.tensor], key=lambda r: r[1] - r[0])) if ranges[t.tensor] else t
            for t in self.inputs
        ]

    def traced_outputs(self) -> list[Tensor]:
        makers = [self._producers.get(self.origin(output.tensor)) for output in self.outputs]
        return [replace(t, made_by=node and node.type) for t, node in zip(self.outputs, makers, strict=True)]

    def operators(self) -> list[OperatorCount]:
        macs = defaultdict(list)
        for node in self.nodes:
            macs[node.type].append(node.macs)
        counts = [OperatorCount(kind, len(each), total(each)) for kind, each in macs.items()]
        return sorted(counts, key=lambda count: (-(count.macs or 0), -count.count, count.type))

    def precision(self) -> str:
        """Return the precision of the heavy operators, whatever the file's name and its inputs' types say."""
        if self.opaque_precision:
            return self.opaque_precision
        work: Counter[str] = Counter()
        for node in self.nodes:
            if node.precision:
                work[node.precision] += node.macs or 1
        if not work and {"QuantizeLinear", "DequantizeLinear"} <= {node.type for node in self.nodes}:
            return "int8"
        if not work:
            tensors = [*self.inputs, *self.outputs]
            edges = [precision_of(t.dtype) for t in tensors if t.scale or "float" in t.dtype]
            work.update(edges or [tensor.dtype for tensor in self.outputs[:1]])
        return "+".join(name for name, _ in work.most_common())


def precision_of(activations: str, weights: str | None = None) -> str:
    """Return a name such as fp32 or int8, or such as fp16-weights where only the weights have a lower precision."""

    def name(dtype: str) -> str:
        return dtype.replace("bfloat", "bf").replace("float", "fp").replace("uint", "int")

    if weights and "float" in activations and name(weights) != name(activations):
        return f"{name(weights)}-weights"
    return name(activations)


def total(values: Iterable[int | None]) -> int | None:
    """Return the sum, or None if any value is unknown."""
    listed = list(values)
    return None if None in listed else sum(filter(None, listed))


def product(*shapes: Shape | None) -> int | None:
    """Return the product of all sizes, or None if one is unknown."""
    if any(shape is None or any(size is None or size < 0 for size in shape) for shape in shapes):
        return None
    return math.prod(size or 0 for shape in shapes for size in shape or ())


def quantized_range(dtype: str, scale: float, zero_point: int) -> tuple[float, float] | None:
    found = Quantization.of(dtype, scale, zero_point) if dtype in ("uint8", "int8") else None
    return None if found is None else (found.low, found.high)
