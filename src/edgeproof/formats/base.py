"""The contract of a model format, and the formats that are known.

A format is a module with a `FORMAT`: in this package, in a device's `target.py`, or under another package's entry
point in the group `edgeproof.formats`. Every command imports it, so it imports its parser only when it reads a file.

Outside packages may rely on these, which later releases keep: `Format` with name, title, suffixes, runtimes,
channels_last, recognizes, side_files, read, references and probe_model; `Reference`; `Route`; `Tensor`; `opaque`.
"""

import importlib
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import NamedTuple

from edgeproof.errors import Refusal
from edgeproof.formats.description import BuiltIn, Model
from edgeproof.formats.description import Tensor as Tensor
from edgeproof.formats.graph import Graph
from edgeproof.formats.network import Network
from edgeproof.plugins import declared_in, load_plug_ins
from edgeproof.schema.plan import Route as Route

Shapes = Mapping[str, tuple[int, ...]]


class Reference(NamedTuple):
    """A route whose kernels can give a file's reference outputs, and what a report calls them."""

    route: Route
    kernels: str


OPENVINO_F32 = Reference(Route("openvino", "cpu", options={"precision": "f32", "safe_int8": "1"}), "OpenVINO in f32")


@dataclass(frozen=True)
class ExactCopy:
    """A copy of a model in which trusted kernels compute every operator exactly. It has the same tensors."""

    path: Path
    # What differs from the model, as phrases that can follow "with".
    changes: list[str]
    # The folder of an ONNX model's external data, which stays where it is.
    data_folder: Path | None = None


@dataclass(frozen=True)
class Layer:
    """An operator's first output. `operator` counts the file's operators from 0."""

    operator: int
    type: str
    tensor: Tensor
    # What to call it, where the tensor that is exposed only carries its values.
    name: str
    # For an operator that only quantizes, the layer or the model's input whose values it takes.
    source: str | None = None


@dataclass(frozen=True)
class RandomOperators:
    types: list[str]
    # Copies of two files get the same noise if these are equal. Empty where the noise cannot be fixed.
    streams: tuple[tuple[str, str], ...] = ()


class Format:
    """A subclass needs the first three attributes, `recognizes` and `read`. The rest has safe defaults."""

    name: str
    title: str
    suffixes: tuple[str, ...]
    # Runtimes that read it although their own FORMATS do not list it.
    runtimes: tuple[str, ...] = ()
    # How to read an image input whose shape fits either layout.
    channels_last = False
    # Without a magic number, a file with this suffix that no other format recognizes is taken to have this format.
    has_magic = True
    # Whether its first reference is too slow for a survey of large models.
    slow_reference = False
    # Whether a board can run it once its file and side files are sent there.
    portable = True

    def recognizes(self, head: bytes) -> bool:
        """Return whether a file that starts with these 4,096 bytes has this format."""
        raise NotImplementedError

    def read(self, path: Path, signature: str | None, shapes: Shapes) -> Graph:
        """Return the file's graph, or `opaque(inputs, outputs)`. Raise ValueError, with the cause, if it is damaged."""
        raise NotImplementedError

    def side_files(self, path: Path) -> list[str]:
        """Return the files of weights that the model needs, relative to its folder, whether they are there or not."""
        return []

    def content(self, path: Path) -> tuple[int, dict[str, str]] | None:
        """Return the size and the hashes of the model, where the file only describes it."""
        return None

    def references(self) -> list[Reference]:
        """Return the trusted kernels, and then the next best. Without any, a file is compared with the baseline."""
        return []

    def probe_model(self, int8: bool) -> Path | None:
        """Return `edgeproof.example`'s classifier in this format, with which `doctor` tries a route."""
        return None

    def exact_copy(self, model: Model, path: Path) -> ExactCopy | None:
        """Write the file that the reference runs to `path`, or return None if the model needs no change."""
        return None

    def expose(self, model: Model, copy: Path) -> list[Layer]:
        """Write a copy whose outputs are the inner tensors, so that any route can show its layers."""
        raise ValueError(f"the format {self.title} does not allow that")

    def cut_after(self, model: Model, layer: Layer, copy: Path) -> Model | None:
        """Write a copy that ends at this layer, if the format allows that."""
        return None

    def random_operators(self, model: Model) -> RandomOperators:
        """Return the random operators, with those in subgraphs."""
        return RandomOperators([])

    def fix_noise(self, model: Model, copy: Path) -> None:
        """Write a copy whose random operators give fixed noise. This is called only if they have `streams`."""
        raise NotImplementedError

    def network(self, path: Path, signature: str | None, shapes: Shapes, strict_names: bool) -> Network | None:
        """Return the layers with their sizes, for estimates. Unless `strict_names`, `shapes` may name other inputs."""
        return None

    def accepts(self, model: Model, shapes: Shapes) -> bool:
        """Return False if the graph's shapes are known to be inconsistent with these input shapes."""
        return True

    def python(self, model: Model) -> str | None:
        """Return the interpreter that the model needs, for a route that names none."""
        return None

    def metadata(self, model: Model) -> dict[str, str]:
        return {}

    def built_in(self, model: Model, tensor: Tensor) -> BuiltIn | None:
        """Return the preprocessing that a converter put between this image input and the network."""
        return None

    def has_chosen_names(self, model: Model) -> bool:
        """Return whether programs ask for the model's outputs by the names that it has."""
        return True


def opaque(inputs: list[Tensor], outputs: list[Tensor], precision: str = "unknown") -> Graph:
    """Describe a file that tells only its inputs and outputs. `precision` is such as fp32, fp16 or int8."""
    return Graph(inputs, outputs, [], None, opaque_precision=precision)


class Formats(NamedTuple):
    known: dict[str, Format]
    # By name, why a plug-in could not be loaded.
    broken: dict[str, Refusal]


@cache
def formats() -> Formats:
    ours = [*declared_in("edgeproof.formats", "FORMAT"), *declared_in("edgeproof.devices", "FORMAT", "target")]
    known = {each.name: each for each in ours}
    added, broken = load_plug_ins("format", _plug_in, known)
    return Formats(known | added, broken)


def _plug_in(name: str, module: str) -> Format:
    found = importlib.import_module(module).FORMAT
    if not isinstance(found, Format) or found.name != name or not isinstance(found.title, str):
        raise TypeError("FORMAT must be a Format with a title, whose name is that of its entry point")
    if not found.suffixes or not all(len(each) > 1 and each[0] == "." and each.islower() for each in found.suffixes):
        raise TypeError("its suffixes must be a tuple such as ('.abc',), in lower case")
    found.recognizes(b"")
    return found


def format_named(name: str) -> Format:
    known, broken = formats()
    if name not in known:
        raise broken.get(name) or Refusal(f"There is no format {name!r}.", "Install the package that adds it.")
    return known[name]


def format_of(model: Model) -> Format:
    return format_named(model.format)


def suffixes() -> dict[str, str]:
    """Return the name of the format that each suffix stands for. A plug-in cannot take one of ours."""
    return {suffix: name for name, each in reversed(formats().known.items()) for suffix in each.suffixes}
