"""GGUF, the format of llama.cpp. Only its header is read: the package `gguf` takes seconds over a vocabulary."""

import math
import mmap
import re
import struct
from collections import Counter
from pathlib import Path
from typing import Any, NamedTuple

from edgeproof.formats.base import Format, Reference, Route, Shapes
from edgeproof.formats.description import Gguf, Tensor, TensorType
from edgeproof.formats.graph import Graph, Node
from edgeproof.formats.read import require_weights

# The codes of `struct` for the types of a value. 8 is a string, and 9 an array.
SCALARS = dict(enumerate("BbHhIif?")) | {10: "Q", 11: "q", 12: "d"}
STRING, ARRAY = 8, 9
# Each type of tensor, with the values in a block and its bytes.
TYPES = {
    0: ("f32", 1, 4),
    1: ("f16", 1, 2),
    30: ("bf16", 1, 2),
    28: ("f64", 1, 8),
    24: ("i8", 1, 1),
    25: ("i16", 1, 2),
    26: ("i32", 1, 4),
    27: ("i64", 1, 8),
    2: ("q4_0", 32, 18),
    3: ("q4_1", 32, 20),
    6: ("q5_0", 32, 22),
    7: ("q5_1", 32, 24),
    8: ("q8_0", 32, 34),
    10: ("q2_k", 256, 84),
    11: ("q3_k", 256, 110),
    12: ("q4_k", 256, 144),
    13: ("q5_k", 256, 176),
    14: ("q6_k", 256, 210),
    16: ("iq2_xxs", 256, 66),
    17: ("iq2_xs", 256, 74),
    18: ("iq3_xxs", 256, 98),
    19: ("iq1_s", 256, 50),
    20: ("iq4_nl", 32, 18),
    21: ("iq3_s", 256, 110),
    22: ("iq2_s", 256, 82),
    23: ("iq4_xs", 256, 136),
    29: ("iq1_m", 256, 56),
    34: ("tq1_0", 256, 54),
    35: ("tq2_0", 256, 66),
    39: ("mxfp4", 32, 17),
    40: ("nvfp4", 64, 36),
    41: ("q1_0", 128, 18),
}
FLOATS = {"f32": "fp32", "f16": "fp16-weights", "bf16": "bf16-weights"}
PART = re.compile(r"(.*)-(\d{5})-of-(\d{5})\.gguf")
PLAIN = Reference(
    Route("ggml", "cpu", options={"cache": "f32", "flash_attention": "0", "repack": "0"}), "llama.cpp's plain kernels"
)


class Weight(NamedTuple):
    name: str
    shape: tuple[int, ...]
    type: str
    bytes: int


class _Header:
    """`values` has the metadata, with an array's length in its place."""

    def __init__(self, path: Path) -> None:
        with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as self._data:
            self._at = 4
            version, tensors, keys = self._numbers("IQQ")
            if version not in (2, 3):
                raise ValueError(f"its version is {version}, where 2 and 3 in little-endian are known")
            self.values = {self._text(): self._value(*self._numbers("I")) for _ in range(keys)}
            placed = [self._weight() for _ in range(tensors)]
            alignment = self.count("general.alignment") or 32
            start = -(-self._at // alignment) * alignment
            if any(start + offset + each.bytes > len(self._data) for each, offset in placed):
                raise ValueError("it ends before its last tensor")
        self.weights = [each for each, _ in placed]

    def count(self, key: str) -> int | None:
        """Return a value that must be a count, or None if the file has none."""
        value = self.values.get(key)
        if value is not None and (type(value) is not int or value < 0):
            raise ValueError(f"its {key} is {value!r:.40}, which is no count")
        return value

    def _numbers(self, codes: str) -> tuple[Any, ...]:
        found = struct.unpack_from("<" + codes, self._data, self._at)
        self._at += struct.calcsize("<" + codes)
        return found

    def _text(self) -> str:
        (length,) = self._numbers("Q")
        self._at += length
        return self._data[self._at - length : self._at].decode(errors="replace")

    def _value(self, kind: int) -> Any:
        if kind != ARRAY:
            return self._text() if kind == STRING else self._numbers(SCALARS[kind])[0]
        inner, count = self._numbers("IQ")
        if inner == STRING:
            for _ in range(count):
                self._text()
        else:
            self._at += count * struct.calcsize("<" + SCALARS[inner])
        return count

    def _weight(self) -> tuple[Weight, int]:
        name, (rank,) = self._text(), self._numbers("I")
        if rank > 4:
            raise ValueError("a tensor has more than four axes")
        *shape, kind, offset = self._numbers("Q" * rank + "IQ")
        called, block, size = TYPES.get(kind, (f"quant{kind}", 1, 0))
        return Weight(name, tuple(shape), called, math.prod(shape) // block * size), offset


class GgufFormat(Format):
    name, title, suffixes = "gguf", "GGUF", (".gguf",)

    def recognizes(self, head: bytes) -> bool:
        return head.startswith(b"GGUF")

    def side_files(self, path: Path) -> list[str]:
        part = PART.fullmatch(path.name)
        return [f"{part[1]}-{k:05}-of-{part[3]}.gguf" for k in range(2, int(part[3]) + 1)] if part else []

    def read(self, path: Path, signature: str | None, shapes: Shapes) -> Graph:
        header, others = _Header(path), [path.with_name(name) for name in self.side_files(path)]
        if header.values.get("split.no"):
            raise ValueError("it is a later part of a split model, whose first part is the one to give")
        for file in others:
            require_weights(path, file, 1, "several parts")
        weights, values = [*header.weights, *(w for file in others for w in _Header(file).weights)], header.values
        architecture = str(values.get("general.architecture", "unknown"))
        sizes = Counter[str]()
        for each in weights:
            sizes[each.type] += each.bytes
        details = Gguf(
            architecture=architecture,
            generates=bool(values.get(f"{architecture}.attention.causal", True)) and "tokenizer.ggml.tokens" in values,
            layers=header.count(f"{architecture}.block_count"),
            context_length=header.count(f"{architecture}.context_length"),
            tokenizer="/".join(str(values[k]) for k in ("tokenizer.ggml.model", "tokenizer.ggml.pre") if k in values),
            tensor_types=[TensorType(t, sum(w.type == t for w in weights), size) for t, size in sizes.most_common()],
        )
        classes = header.count("tokenizer.ggml.tokens")
        tokens = Tensor("tokens", "tokens", "int32", (1, None), valid_range=(0, classes - 1) if classes else None)
        logits = Tensor("logits", "logits", "float32", (1, None, classes))
        return Graph([tokens], [logits], _products(weights), sum(math.prod(w.shape) for w in weights), gguf=details)

    def references(self) -> list[Reference]:
        return [PLAIN]


def _products(weights: list[Weight]) -> list[Node]:
    """Return the matrix products of one token. Without a table for the output, that of the tokens serves twice."""
    tied = all(each.name != "output.weight" for each in weights)
    matrices = (w for w in weights if len(w.shape) > 1 and ("_embd" not in w.name or (tied and "token" in w.name)))
    # Only some of the experts in a tensor with three axes work on a token.
    return [
        Node("MUL_MAT", (), [w.name], math.prod(w.shape) if len(w.shape) == 2 else None, FLOATS.get(w.type, w.type))
        for w in matrices
    ]


FORMAT = GgufFormat()
