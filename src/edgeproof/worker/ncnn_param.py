"""Parses ncnn's .param files, for both the format and the runtime."""

from __future__ import annotations

import os
import re
from typing import NamedTuple

MAGIC = "7767517"
# The layers that multiply by weights, or two blobs with each other.
HEAVY = re.compile(
    r"(Convolution|Deconvolution)(DepthWise)?([13]D)?$"
    r"|(DeformableConv2D|InnerProduct|Gemm|MatMul|Einsum|LSTM|GRU|RNN|MultiHeadAttention|SDPA)$"
)
# For each layer that can be quantized, the number of the parameter that says so.
QUANTIZE_TERMS = {
    **dict.fromkeys(("Convolution", "ConvolutionDepthWise", "InnerProduct", "LSTM", "GRU", "RNN"), 8),
    **dict.fromkeys(("Embed", "Gemm", "MultiHeadAttention", "SDPA"), 18),
}
# From here on, a quantize term's digits describe blocks of weights that are unpacked to floats.
FIRST_BLOCK_TERM = 400


class Layer(NamedTuple):
    type: str
    name: str
    inputs: list[str]
    outputs: list[str]
    parameters: dict[str, str]

    def number(self, key: int, default: int = 0) -> int:
        text = self.parameters.get(str(key), str(default))
        if not re.fullmatch(r"[-+]?[0-9]+", text):
            raise ValueError(f"parameter {key} of the layer {self.name} is not a whole number")
        return int(text)

    @property
    def heavy(self) -> bool:
        return bool(HEAVY.match(self.type))

    @property
    def quantize_term(self) -> int:
        return self.number(QUANTIZE_TERMS[self.type]) if self.type in QUANTIZE_TERMS else 0

    @property
    def computes_in_int8(self) -> bool:
        return 0 < self.quantize_term < FIRST_BLOCK_TERM


def weights_path(path: str) -> str:
    return os.path.splitext(path)[0] + ".bin"


def encoding_of(data: bytes) -> str:
    return "utf-16" if data[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig"


def text_of(data: bytes) -> str:
    """Return the text without what Windows editors add: ncnn stops at a byte-order mark, and misreads CRLF."""
    return re.sub(r"\r\n?", "\n", data.decode(encoding_of(data), "replace"))


def layers_in(text: str) -> list[Layer]:
    """Return the layers in the file's order. Raise ValueError for what ncnn would misread without a word."""
    header = re.match(rf"\s*{MAGIC}\s+([0-9]+)\s+([0-9]+)\s", text)
    if header is None:
        raise ValueError("it does not start with the numbers of its layers and blobs")
    layers = [_layer(line.split()) for line in text[header.end() :].split("\n") if line.strip()]
    if len(layers) != int(header[1]):
        raise ValueError(f"it has {len(layers)} layers, and its second line says {header[1]}")
    blobs: set[str] = set()
    for layer in layers:
        for name in layer.inputs:
            if name not in blobs:
                raise ValueError(f"the layer {layer.name} reads the blob {name}, which no earlier layer makes")
        for name in layer.outputs:
            if name in blobs:
                raise ValueError(f"the blob {name} is made twice")
            blobs.add(name)
    if len(blobs) > int(header[2]):
        raise ValueError(f"it has {len(blobs)} blobs, and its second line says {header[2]}")
    return layers


def _layer(words: list[str]) -> Layer:
    if len(words) >= 4 and words[2].isdecimal() and words[3].isdecimal():
        middle = 4 + int(words[2])
        end = middle + int(words[3])
        if end <= len(words):
            parameters = dict(word.partition("=")[::2] for word in words[end:])
            return Layer(words[0], words[1], words[4:middle], words[middle:end], parameters)
    raise ValueError(f"the line that starts with {' '.join(words[:2])[:60]!r} is not a whole layer")
