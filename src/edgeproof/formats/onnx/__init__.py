"""The ONNX format. Its modules are imported only when needed, since onnx alone takes most of a second."""

import re
from pathlib import Path

from edgeproof import example
from edgeproof.formats.base import OPENVINO_F32, ExactCopy, Format, Layer, RandomOperators, Reference, Route, Shapes
from edgeproof.formats.description import Model
from edgeproof.formats.graph import Graph
from edgeproof.formats.network import Network

RANDOM = ("RandomNormal", "RandomNormalLike", "RandomUniform", "RandomUniformLike", "Bernoulli", "Multinomial")


class Onnx(Format):
    name, title, suffixes = "onnx", "ONNX", (".onnx",)
    # Protobuf's fields may come in any order.
    has_magic = False

    def recognizes(self, head: bytes) -> bool:
        return bool(re.match(rb"(?s)\x08[\x01-\x20][\x12\x1a\x22\x28\x32\x3a\x42]", head)) and head[4:8] != b"\0\0\0\0"

    def references(self) -> list[Reference]:
        return [
            Reference(Route("ort", "cpu", options={"optimize": "none"}), "ONNX Runtime unoptimized"),
            # Optimizing can remove an operator that has no kernel.
            Reference(Route("ort", "cpu", options={"optimize": "extended"}), "ONNX Runtime with its fusions"),
            OPENVINO_F32,
        ]

    def probe_model(self, int8: bool) -> Path:
        return example.ONNX

    def read(self, path: Path, signature: str | None, shapes: Shapes) -> Graph:
        from edgeproof.formats.onnx import reader

        return reader.read(path, shapes)

    def side_files(self, path: Path) -> list[str]:
        from edgeproof.formats.onnx import reader

        return reader.side_files(path)

    def exact_copy(self, model: Model, path: Path) -> ExactCopy | None:
        from edgeproof.formats.onnx import copies

        return copies.write_exact_copy(model, path)

    def expose(self, model: Model, copy: Path) -> list[Layer]:
        from edgeproof.formats.onnx import copies

        return copies.expose(model, copy)

    def cut_after(self, model: Model, layer: Layer, copy: Path) -> Model:
        from edgeproof.formats.onnx import copies

        return copies.cut_after(model, layer, copy)

    def random_operators(self, model: Model) -> RandomOperators:
        from edgeproof.formats.onnx import copies

        return copies.find(model)

    def fix_noise(self, model: Model, copy: Path) -> None:
        from edgeproof.formats.onnx import copies

        copies.write_fixed_noise_copy(model, copy)

    def network(self, path: Path, signature: str | None, shapes: Shapes, strict_names: bool) -> Network:
        from edgeproof.formats.onnx import network

        return network.lower(path, shapes, strict_names)

    def accepts(self, model: Model, shapes: Shapes) -> bool:
        from edgeproof.formats.onnx import reader

        return reader.accepts(Path(model.path), shapes)

    def metadata(self, model: Model) -> dict[str, str]:
        from edgeproof.formats.onnx import reader

        return reader.metadata(Path(model.path))


FORMAT = Onnx()
