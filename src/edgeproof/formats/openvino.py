"""The OpenVINO IR format. The graph is read from the .xml file, without OpenVINO itself."""

import re
import shutil
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from xml.etree import ElementTree

from msgspec.structs import replace as changed

from edgeproof.errors import Refusal
from edgeproof.formats.base import OPENVINO_F32, Format, RandomOperators, Reference, Shapes
from edgeproof.formats.base import Layer as Exposed
from edgeproof.formats.description import BUILT_IN, BuiltIn, Model, Normalization, Shape, Tensor
from edgeproof.formats.graph import Graph, Node, precision_of, product
from edgeproof.formats.openvino_layers import Layer, connected_layers
from edgeproof.formats.openvino_preprocessing import built_in
from edgeproof.formats.read import require_inside, require_weights

CONVOLUTIONS = {
    "Convolution": 1,
    "GroupConvolution": 2,
    "ConvolutionBackpropData": 1,
    "GroupConvolutionBackpropData": 2,
}
RECURRENT = ("LSTMSequence", "GRUSequence", "RNNSequence", "LSTMCell", "GRUCell", "RNNCell")
OPAQUE = ("TensorIterator", "Loop", "If", "ScaledDotProductAttention", "Einsum", *RECURRENT)
# What may stand between stored weights, or a quantized activation, and the operator that uses them.
UNPACKS = ("Convert", "Subtract", "Multiply", "Reshape", "Transpose")
OLDEST_VERSION = 10


def parse(path: Path) -> ElementTree.Element:
    try:
        return ElementTree.parse(path).getroot()
    except (ElementTree.ParseError, LookupError) as error:
        raise ValueError(f"its XML cannot be parsed ({error})") from None


def side_files(path: Path) -> list[str]:
    return [_weights(path).name] if parse(path).findall(".//layer[@type='Const']") else []


def _weights(path: Path) -> Path:
    """Return the .bin file's path, after checking it. OpenVINO opens it whether or not a layer needs it."""
    require_inside(path, path.with_suffix(".bin").name)
    return path.with_suffix(".bin")


def read(path: Path, signature: str | None, shapes: Mapping[str, tuple[int, ...]]) -> Graph:
    root = parse(path)
    if int(root.get("version", 0)) < OLDEST_VERSION:
        raise Refusal(
            f"{path} is IR version {root.get('version')}, which OpenVINO no longer reads.",
            "Convert the original model again, with ovc.",
        )
    layers, weights = connected_layers(root), _weights(path)
    constants = [data.attrib for data in root.findall(".//layer[@type='Const']/data")]
    needed = max((int(each["offset"]) + int(each["size"]) for each in constants), default=0)
    if needed:
        require_weights(path, weights, needed, "a .bin file of the same name")
    inputs = [_input(root, layers, each, weights) for each in layers if each.type == "Parameter"]
    sized = all(None not in (tensor.shape or ())[1:] for tensor in inputs)
    gathers = [layer for layer in layers if layer.type == "Gather" and _looks_up_rows(layer)]
    return Graph(
        inputs=inputs,
        outputs=[_tensor(*layer.sources[0]) for layer in layers if layer.type == "Result"],
        nodes=[
            replace(_node(layer, sized), name=layer.element.attrib["name"])
            for layer in layers
            if layer.type not in ("Parameter", "Const", "Result")
        ],
        parameters=sum(_parameters(each) for each in constants),
        valid_ranges=[(_source_name(g, 1), 0, (_shape(g.ports("input")[0])[0] or 1) - 1) for g in gathers],
        side_files=[str(weights)] if needed else [],
        stateful=any(layer.type == "ReadValue" for layer in layers),
    )


def _dtype(name: str) -> str:
    match = re.fullmatch(r"(fp?|bf|i|u)(\d+)", name.lower())
    if match is None:
        return name.lower().replace("boolean", "bool")
    return {"f": "float", "fp": "float", "bf": "bfloat", "i": "int", "u": "uint"}[match[1]] + match[2]


def _shape(port: ElementTree.Element) -> Shape:
    return tuple(int(text) if (text := axis.text or "").strip().isdigit() else None for axis in port.findall("dim"))


def _tensor(layer: Layer, port: ElementTree.Element) -> Tensor:
    name, dtype = layer.name_of(port), _dtype(layer.data.get("element_type") or port.get("precision", "f32"))
    shape = None if layer.data.get("shape") == "..." else _shape(port)
    return Tensor(name, name, dtype, shape)


def _input(root: ElementTree.Element, layers: list[Layer], parameter: Layer, weights: Path) -> Tensor:
    """Describe an input. It takes plain pixels if a mean or a scale is built into the graph."""
    tensor = _tensor(parameter, parameter.ports("output")[0])
    found = built_in(root, layers, parameter, weights) if len(tensor.shape or ()) in (3, 4) else None
    if found and found.normalizes:
        return changed(tensor, normalization=Normalization((0.0,), (1.0,), BUILT_IN, found.reverses))
    return tensor


def _parameters(constant: Mapping[str, str]) -> int:
    """Count a constant's parameters. Scalars, shapes and axes are not counted."""
    shape = tuple(int(size) for size in re.findall(r"\d+", constant["shape"]))
    return 0 if not shape or constant["element_type"] in ("i64", "i32", "boolean") else product(shape) or 0


def _source_name(layer: Layer, position: int) -> str:
    source, port = layer.sources[position]
    return source.name_of(port)


def _stored(layer: Layer) -> Layer:
    for _ in range(2 * len(UNPACKS)):
        if layer.type in UNPACKS:
            layer = layer.sources[0][0]
    return layer


def _looks_up_rows(gather: Layer) -> bool:
    """Return whether it indexes a constant's first axis. The axis itself is among the weights, so the shapes tell."""
    table, indices = map(_shape, gather.ports("input")[:2])
    result = _shape(gather.ports("output")[0])
    return _stored(gather.sources[0][0]).type == "Const" and result == (*indices, *table[1:])


def _stored_type(layer: Layer, position: int) -> str:
    source, port = layer.sources[position]
    stored = _stored(source)
    if stored.type == "FakeQuantize":
        return f"int{(int(stored.data['levels']) - 1).bit_length()}"
    return _dtype(stored.data["element_type"] if stored.type == "Const" else port.get("precision", "f32"))


def _node(layer: Layer, sized: bool) -> Node:
    names = ([_source_name(layer, k) for k in sorted(layer.sources)], list(map(layer.name_of, layer.ports("output"))))
    if layer.type not in (*CONVOLUTIONS, "MatMul"):
        return Node(layer.type, *names, macs=None if layer.type in OPAQUE else 0)
    data, weights, result = map(_shape, (*layer.ports("input")[:2], layer.ports("output")[0]))
    if sized:  # Only the batch can be dynamic, and it counts as 1.
        data, result = (tuple(size or 1 for size in shape) for shape in (data, result))
    if layer.type == "MatMul":
        macs = product(result, (data[-2 if layer.data.get("transpose_a") == "true" else -1],))
    else:
        macs = product(data if "Backprop" in layer.type else result, weights[CONVOLUTIONS[layer.type] :])
    return Node(layer.type, *names, macs, precision_of(_stored_type(layer, 0), _stored_type(layer, 1)))


# Exposing a model's inner tensors.


def expose(model: Model, copy: Path) -> list[Exposed]:
    root = parse(Path(model.path))
    every = connected_layers(root)
    listed, edges = root.findall("layers")[0], root.findall("edges")[0]
    quantized = any(layer.type == "FakeQuantize" for layer in every)
    live: set[int] = set()
    layers, next_id = [], max(int(layer.element.attrib["id"]) for layer in every) + 1
    for number, layer in enumerate(each for each in every if each.type not in ("Const", "Result")):
        fed = any(id(source) in live for source, _ in layer.sources.values())
        if layer.type == "Parameter" or (fed and layer.type != "ShapeOf"):
            live.add(id(layer))
        ports = layer.ports("output")
        # In a quantized graph other tensors lie inside fused kernels.
        wanted = fed and id(layer) in live and (layer.type == "FakeQuantize" or not quantized)
        if wanted and ports and ports[0].get("precision", "FP32").startswith("FP"):
            name = ports[0].attrib["names"] = layer.name_of(ports[0]).replace(",", "_")
            result = ElementTree.SubElement(listed, "layer", id=str(next_id), name=f"exposed {next_id}", type="Result")
            result.set("version", "opset1")
            port = ElementTree.SubElement(ElementTree.SubElement(result, "input"), "port", id="0")
            port.extend(ports[0].findall("dim"))
            ends = {"from-layer": layer.element.attrib["id"], "from-port": ports[0].attrib["id"]}
            ElementTree.SubElement(edges, "edge", ends | {"to-layer": str(next_id), "to-port": "0"})
            layers.append(Exposed(number - len(model.inputs), layer.type, Tensor(name, name, "float32", None), name))
            next_id += 1
    ElementTree.ElementTree(root).write(copy, encoding="utf-8", xml_declaration=True)
    for name in side_files(Path(model.path)):
        shutil.copyfile(Path(model.path).with_name(name), copy.with_name(name))
    return layers


class OpenVino(Format):
    name, title, suffixes = "openvino", "OpenVINO IR", (".xml",)

    def recognizes(self, head: bytes) -> bool:
        text = head.decode("utf-16" if head[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig", "ignore")
        return bool(re.match(r"(?s)\s*(<\?xml[^>]*>\s*)?(?><!--.*?-->\s*)*<net\b", text))

    def read(self, path: Path, signature: str | None, shapes: Shapes) -> Graph:
        return read(path, signature, shapes)

    def side_files(self, path: Path) -> list[str]:
        return side_files(path)

    def references(self) -> list[Reference]:
        return [OPENVINO_F32]

    def expose(self, model: Model, copy: Path) -> list[Exposed]:
        return expose(model, copy)

    def built_in(self, model: Model, tensor: Tensor) -> BuiltIn | None:
        root = parse(path := Path(model.path))
        layers = connected_layers(root)
        parameter = [each for each in layers if each.type == "Parameter"][model.inputs.index(tensor)]
        return built_in(root, layers, parameter, _weights(path))

    def random_operators(self, model: Model) -> RandomOperators:
        types = {layer.get("type") for layer in parse(Path(model.path)).findall(".//layer")}
        return RandomOperators([each for each in ("Multinomial", "RandomUniform") if each in types])


FORMAT = OpenVino()
