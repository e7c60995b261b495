"""The TFLite format. Its modules are imported only when needed."""

from pathlib import Path

from edgeproof import example
from edgeproof.formats.base import OPENVINO_F32, ExactCopy, Format, Layer, RandomOperators, Reference, Route, Shapes
from edgeproof.formats.description import Model
from edgeproof.formats.graph import Graph
from edgeproof.formats.network import Network

RANDOM = ("RANDOM_STANDARD_NORMAL", "RANDOM_UNIFORM", "MULTINOMIAL")


class Tflite(Format):
    name, title, suffixes = "tflite", "TFLite", (".tflite", ".lite", ".tfl")
    channels_last = True
    slow_reference = True

    def recognizes(self, head: bytes) -> bool:
        return head[4:8] == b"TFL3"

    def references(self) -> list[Reference]:
        return [
            Reference(Route("litert", "reference"), "LiteRT's reference kernels"),
            Reference(Route("litert", "builtin"), "LiteRT's builtin kernels"),
            Reference(Route("litert", "cpu"), "XNNPACK"),
            OPENVINO_F32,
        ]

    def probe_model(self, int8: bool) -> Path:
        return example.TFLITE_INT8 if int8 else example.TFLITE

    def has_chosen_names(self, model: Model) -> bool:
        """Return whether the model has a signature. Without one, the outputs' names are the converter's own."""
        return bool(model.signature)

    def metadata(self, model: Model) -> dict[str, str]:
        from edgeproof.formats.tflite import archive

        return archive.metadata(model.path)

    def read(self, path: Path, signature: str | None, shapes: Shapes) -> Graph:
        from edgeproof.formats.tflite import reader

        return reader.read(path, signature, shapes)

    def exact_copy(self, model: Model, path: Path) -> ExactCopy | None:
        from edgeproof.formats.tflite import copies

        return copies.write_exact_copy(model, path)

    def expose(self, model: Model, copy: Path) -> list[Layer]:
        from edgeproof.formats.tflite import copies

        return copies.expose(model, copy)

    def network(self, path: Path, signature: str | None, shapes: Shapes, strict_names: bool) -> Network:
        from edgeproof.formats.tflite import network

        return network.lower(path, signature)

    def random_operators(self, model: Model) -> RandomOperators:
        from ai_edge_litert import schema_py_generated as schema

        from edgeproof.formats.tflite import reader

        types = {each.type for each in model.operators}
        if types & {"WHILE", "IF"}:
            path = Path(model.path)
            count = schema.Model.GetRootAs(path.read_bytes()).SubgraphsLength()
            types |= {each.type for subgraph in range(count) for each in reader.operators_of(path, subgraph)}
        return RandomOperators(sorted(types.intersection(RANDOM)))


FORMAT = Tflite()
