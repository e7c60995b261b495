"""PyTorch sources. Only PyTorch can read one, so `variants/pytorch.py` has it write the description that this reads."""

import os
import re
from pathlib import Path
from typing import Any, Literal

import msgspec

from edgeproof.errors import Refusal
from edgeproof.formats.base import Format, RandomOperators, Reference, Route, Shapes
from edgeproof.formats.description import Model, Tensor
from edgeproof.formats.graph import Graph, Node
from edgeproof.notes import Note
from edgeproof.worker.system import cache_folder

SCHEMA = "edgeproof.torch/1"
SUFFIX = ".torch"
CONFIG, WEIGHTS, INDEX = "config.json", "model.safetensors", "model.safetensors.index.json"
REPOSITORY = re.compile(r"(?i:hf):/*(?P<repository>[\w.-]+/[\w.-]+)/?(?:@(?P<revision>.+))?")
SCRIPT = re.compile(r"(?P<file>.+\.py):(?P<function>\w+)")


def kind_of(source: str) -> Literal["repository", "folder", "pt2", "script"] | None:
    """Return which kind of PyTorch source this is, if any. Code is never taken from a URL or the hub."""
    if re.match(r"hf:|https?://", source, re.I):
        return "repository" if REPOSITORY.fullmatch(source) else None
    if os.path.isdir(source):
        weights = (WEIGHTS, INDEX, "pytorch_model.bin", "pytorch_model.bin.index.json")
        has = [os.path.exists(os.path.join(source, name)) for name in (CONFIG, *weights)]
        return "folder" if has[0] and any(has[1:]) else None
    if SCRIPT.fullmatch(source):
        return "script"
    return "pt2" if source.lower().endswith(".pt2") else None


class Description(msgspec.Struct, frozen=True, kw_only=True):
    schema: str = SCHEMA
    # How to load it, for `worker/runtimes/torch_modules.py`.
    source: dict[str, Any]
    python: str
    versions: dict[str, str]
    # Of the files that hold the model.
    bytes: int
    hashes: dict[str, str]
    # The digests of the tensors that the module really has and, for the user's code, of its outputs on its example.
    weights: str
    answers: str
    inputs: list[Tensor]
    outputs: list[Tensor]
    # For each dynamic axis, sizes that the module takes. The first is the example's.
    sizes: dict[str, list[int]]
    parameters: int
    precision: str
    # What ran on the example, which of those wrote each output, and which draw random numbers.
    operators: list[str]
    makers: list[int]
    random: list[str]
    # Where the user's module reads, in Python, a value that comes from its inputs. Empty if it does not.
    value_read: str = ""
    notes: list[Note]


def read_description(path: str | Path) -> Description:
    # It names code to run, so one that came from anywhere else is not followed.
    if Path(path).resolve().parents[1] != Path(cache_folder(), "variants").resolve():
        raise Refusal(
            f"{path} describes a PyTorch source, and is not from this machine's cache.", "Name the source itself."
        )
    try:
        return msgspec.json.decode(Path(path).read_bytes(), type=Description)
    except msgspec.DecodeError as error:
        raise ValueError(str(error)) from None


class Torch(Format):
    name, title, suffixes = "torch", "PyTorch", (".pt2", SUFFIX)
    portable = False

    def recognizes(self, head: bytes) -> bool:
        return head.startswith(b'{"schema":"%s"' % SCHEMA.encode())

    def read(self, path: Path, signature: str | None, shapes: Shapes) -> Graph:
        found = read_description(path)
        nodes = [
            Node(kind, (), [t.tensor for t, maker in zip(found.outputs, found.makers, strict=True) if maker == k], None)
            for k, kind in enumerate(found.operators)
        ]
        return Graph(
            found.inputs, found.outputs, nodes, found.parameters, notes=found.notes, opaque_precision=found.precision
        )

    def content(self, path: Path) -> tuple[int, dict[str, str]]:
        found = read_description(path)
        return found.bytes, found.hashes

    def references(self) -> list[Reference]:
        return [Reference(Route("torch", "cpu", options={"kernels": "plain"}), "PyTorch without oneDNN")]

    def random_operators(self, model: Model) -> RandomOperators:
        return RandomOperators(read_description(model.path).random)

    def python(self, model: Model) -> str:
        return read_description(model.path).python


FORMAT = Torch()
