"""Writes the networks' files."""

import os
from pathlib import Path
from typing import NamedTuple

from edgeproof import store
from edgeproof.roofline.networks import Network

FORMATS, PRECISIONS = ("tflite", "onnx"), ("fp32", "int8")


class Form(NamedTuple):
    format: str
    precision: str

    def file_name(self, network: Network) -> str:
        return f"{network.name}_{self.precision}.{self.format}"


def write_network(network: Network, form: Form, folder: Path) -> Path:
    """A file that is already right is left alone, since another run may be using it."""
    if form.format == "tflite":
        from edgeproof.microbench.as_tflite import as_tflite as serialize
    else:
        from edgeproof.microbench.as_onnx import as_onnx as serialize
    path, data = folder / form.file_name(network), serialize(network, form.precision == "int8")
    with store.writing(folder):
        folder.mkdir(parents=True, exist_ok=True)
        if not path.is_file() or path.read_bytes() != data:
            partial = folder / f".{os.getpid()}.partial"
            partial.write_bytes(data)
            partial.replace(path)
    return path
