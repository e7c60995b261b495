"""What the Edge TPU compiler made of a model, from the compiled file, its plain twin and its log."""

import os
import re
import struct
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path

from flatbuffers import flexbuffers
from msgspec.structs import replace

from edgeproof.checks.placement import Step, summarize, with_merged
from edgeproof.devices.edgetpu.target import TARGET
from edgeproof.devices.twins import beside_plain
from edgeproof.errors import Refusal
from edgeproof.formats.description import CompilerLog, EdgeTpuPackage, LoggedOperator, Model
from edgeproof.formats.read import parsing, read_graph
from edgeproof.formats.tflite.reader import operators_of
from edgeproof.notes import Note
from edgeproof.schema.performance import Placement
from edgeproof.textfile import read_text

# Reads the executables that the compiler packs into its custom operator. Numbers are FlatBuffers field slots.

CACHES_PARAMETERS = 1
EXECUTABLES_KEY = "4"


class _Table:
    def __init__(self, data: memoryview, place: int) -> None:
        self._data, self._place = data, place
        self._fields = place - struct.unpack_from("<i", data, place)[0]

    @classmethod
    def root(cls, data: memoryview) -> "_Table":
        return cls(data, struct.unpack_from("<I", data)[0])

    def _field(self, slot: int) -> int | None:
        size, entry = struct.unpack_from("<H", self._data, self._fields)[0], 4 + 2 * slot
        offset = struct.unpack_from("<H", self._data, self._fields + entry)[0] if entry < size else 0
        return self._place + offset if offset else None

    def _follow(self, place: int) -> int:
        return place + int(struct.unpack_from("<I", self._data, place)[0])

    def _vector(self, place: int, width: int) -> range:
        start = self._follow(place) + 4
        end = start + width * struct.unpack_from("<I", self._data, start - 4)[0]
        if end > len(self._data):
            raise ValueError("its Edge TPU executable ends early")
        return range(start, end, width)

    def _bytes(self, place: int) -> memoryview:
        span = self._vector(place, 1)
        return self._data[span.start : span.stop]

    def _entries(self, slot: int) -> range:
        place = self._field(slot)
        return range(0) if place is None else self._vector(place, 4)

    def number(self, slot: int, kind: str = "i") -> int:
        place = self._field(slot)
        return 0 if place is None else int(struct.unpack_from("<" + kind, self._data, place)[0])

    def bytes(self, slot: int) -> memoryview:
        place = self._field(slot)
        return self._data[:0] if place is None else self._bytes(place)

    def strings(self, slot: int) -> Iterator[memoryview]:
        return map(self._bytes, self._entries(slot))

    def tables(self, slot: int) -> Iterator["_Table"]:
        return (_Table(self._data, self._follow(place)) for place in self._entries(slot))


def read_packages(custom_options: Sequence[bytes]) -> EdgeTpuPackage:
    """Return the sizes and versions of the executables. Sizes are summed over the file's Edge TPU operators."""
    packages = [_Table.root(_package_bytes(options)) for options in custom_options]
    executables = [_Table.root(data) for package in packages for data in _Table.root(package.bytes(1)).strings(0)]
    caching = [each for each in executables if each.number(13, "h") == CACHES_PARAMETERS]
    every_call = [each for each in executables if each not in caching]
    # Beside a caching pair, a stand-alone executable is only the fallback.
    every_call = [each for each in every_call if each.number(13, "h")] or every_call
    tokens = {each.number(14, "Q") for each in caching}
    return EdgeTpuPackage(
        cached_bytes=sum(len(each.bytes(6)) for each in caching),
        streamed_bytes=sum(len(each.bytes(6)) for each in every_call),
        instruction_bytes=sum(len(stream.bytes(0)) for each in every_call for stream in each.tables(5)),
        input_bytes=sum(layer.number(1) for each in every_call for layer in each.tables(8)),
        output_bytes=sum(layer.number(1) for each in every_call for layer in each.tables(9)),
        runtime_version=max(package.number(0) for package in packages),
        compiler=bytes(packages[0].bytes(4)).decode("utf-8", "replace"),
        caching_token=hex(min(tokens)) if tokens else None,
    )


def _package_bytes(options: bytes) -> memoryview:
    # The string holds raw bytes, which the library's AsString would decode.
    data = memoryview(flexbuffers.GetRoot(options).AsMap[EXECUTABLES_KEY].AsStringBytes)
    if bytes(data[4:8]) != b"DWN1":
        raise ValueError("its Edge TPU operator holds no executable")
    return data


# Reads the compiler's operation log, or what it printed.

MOST_MIB = 4
MAPPED = "Mapped to Edge TPU"
UNITS = {"B": 1, "KiB": 2**10, "MiB": 2**20, "GiB": 2**30}
FIXES = {
    "Operation not supported": "Replace it with a supported operator, or move it to the end of the model.",
    "Operation version not supported": "Use compiler 16, or convert the model with an older TensorFlow.",
    "More than one subgraph": "It follows a refused operator; fix that one.",
    "unsupported data type": "Quantize it to int8 or uint8.",
    "unitary strides": "Use strides of 1.",
    "unspecified limitation": "Float inputs and outputs, and large tensors, are the usual causes.",
}


def read_log(path: Path) -> CompilerLog:
    text = "\n".join(" ".join(line.split()) for line in read_text(path, MOST_MIB).splitlines() if line.strip())
    rows = [
        LoggedOperator(kind, int(count), status, next((fix for sign, fix in FIXES.items() if sign in status), ""))
        for kind, count, status in re.findall(r"^([A-Z][A-Z0-9_]+) (\d{1,9}) (.+)", text, re.M)
    ]
    version = re.search(r"Edge TPU Compiler version (\S+)", text)

    def number(words: str) -> int | None:
        found = re.search(words + r":\s*(\d{1,12}(?:\.\d+)?) ?(B|KiB|MiB|GiB)?", text)
        return found and round(float(found[1]) * UNITS[found[2] or "B"])

    total = number("Total number of operations")
    if not (version or "Count" in text) or not (rows or total):
        fix = "Give the _edgetpu.log file of a compilation that worked, or what edgetpu_compiler -s printed."
        raise Refusal(f"{path} holds no table of operators from the Edge TPU compiler.", fix)
    if len(re.findall("^Operator Count", text, re.M)) > 1 or text.count("Total number of operations") > 1:
        raise Refusal(f"{path} covers several models.", "Give one model's own _edgetpu.log file.")
    left: Counter[str] = Counter()
    for row in rows:
        left.update({row.type: row.count} if row.status != MAPPED else {})
    listed = sum(row.count for row in rows)
    if rows and total is not None and total != listed:
        raise Refusal(f"{path} is cut short: it lists {listed} of {total} operators.", "Copy all of the output.")
    ops = listed or total or 0
    on_cpu = left.total() if rows else number("operations that will run on CPU") or 0
    placement = Placement(
        "observed",
        "Edge TPU",
        accelerator=True,
        ops=ops,
        ops_on_device=ops - on_cpu,
        partitions=number("Number of Edge TPU subgraphs") or int(ops > on_cpu),
        left_over=dict(left),
    )
    return CompilerLog(
        path=str(path),
        compiler=version and version[1],
        placement=placement,
        operators=rows,
        cached_bytes=number("used for caching model parameters"),
        streamed_bytes=number("used for streaming uncached model parameters"),
    )


def inspect_log(path: str | os.PathLike[str]) -> CompilerLog:
    """Read the Edge TPU compiler's log, or what it printed."""
    return read_log(Path(path))


def describe(model: Model, plain: Model | None) -> Model:
    path, nodes = Path(model.path), read_graph(model).nodes
    steps = [Step(node.type, k if node.type == TARGET.operator else None, k) for k, node in enumerate(nodes)]
    placement = summarize(Placement("observed", "Edge TPU", accelerator=True), steps, lambda: nodes)
    log, notes = _log_beside(path, placement)
    if plain:
        placement = beside_plain(placement, nodes, read_graph(plain).nodes)
    elif log:
        placement = with_merged(placement, log.placement.ops_on_device or 0)
    else:
        message = (
            "The mapped part counts as one operator: neither the plain model nor the compiler's log lies beside it."
        )
        notes.append(Note("plain-model-missing", message))
    try:
        with parsing(path, "tflite"):
            package = read_packages(
                [op.custom_options for op in operators_of(path, model.subgraph) if op.type == TARGET.operator]
            )
    except Refusal:
        package = None
        notes.append(Note("executable-unread", "Its executable is damaged, or of an unknown kind. Compile it again."))
    if package and package.streamed_bytes > package.input_bytes:
        message = (
            "More parameters than input cross the link on every inference. Shrink the model, or compile it on its own."
        )
        notes.append(Note("parameters-streamed", message))
    return replace(model, placement=placement, edgetpu=package, compiler_log=log, notes=[*model.notes, *notes])


def _log_beside(path: Path, placement: Placement) -> tuple[CompilerLog | None, list[Note]]:
    if not path.with_suffix(".log").is_file():
        return None, []
    try:
        log = read_log(path.with_suffix(".log"))
    except Refusal as refusal:
        return None, [Note("log-unread", refusal.problem)]
    if sum(log.placement.left_over.values()) != sum(placement.left_over.values()):
        return None, [Note("log-unread", f"{Path(log.path).name} is from another compilation: its counts differ.")]
    return log, []
