"""Exposes an OpenVINO IR's inner tensors."""

import shutil
from pathlib import Path
from xml.etree import ElementTree

from edgeproof.models import openvino
from edgeproof.models.description import Model, Tensor
from edgeproof.models.exposed import Layer


def expose(model: Model, copy: Path) -> list[Layer]:
    root = openvino.parse(Path(model.path))
    every = openvino.connected_layers(root)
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
            layers.append(Layer(number - len(model.inputs), layer.type, Tensor(name, name, "float32", None), name))
            next_id += 1
    ElementTree.ElementTree(root).write(copy, encoding="utf-8", xml_declaration=True)
    for name in openvino.side_files(Path(model.path)):
        shutil.copyfile(Path(model.path).with_name(name), copy.with_name(name))
    return layers
