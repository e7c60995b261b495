"""The layers of an OpenVINO IR, joined by its edges."""

import re
from dataclasses import dataclass, field
from xml.etree import ElementTree


@dataclass
class Layer:
    element: ElementTree.Element
    type: str
    data: dict[str, str]
    sources: dict[int, tuple["Layer", ElementTree.Element]] = field(default_factory=dict)

    def ports(self, side: str) -> list[ElementTree.Element]:
        return self.element.findall(f"{side}/port")

    def name_of(self, port: ElementTree.Element) -> str:
        names = re.split(r"(?<!\\),", port.get("names", ""))
        name = self.element.attrib["name"]
        return names[0].replace("\\,", ",") or (name if len(self.ports("output")) < 2 else f"{name}.{port.get('id')}")


def connected_layers(root: ElementTree.Element) -> list[Layer]:
    layers = {}
    for element in root.findall("layers/layer"):
        data = element.find("data")
        layers[element.get("id")] = Layer(element, element.attrib["type"], {} if data is None else data.attrib)
    for edge in root.findall("edges/edge"):
        source = layers[edge.get("from-layer")]
        port = {port.get("id"): port for port in source.ports("output")}[edge.get("from-port")]
        layers[edge.get("to-layer")].sources[int(edge.attrib["to-port"])] = source, port
    return list(layers.values())
