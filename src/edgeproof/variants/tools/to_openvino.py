"""Converts an ONNX file to OpenVINO's IR."""

from typing import Any

import openvino


def convert(model: dict[str, Any], out: str, half: bool) -> None:
    # Left to itself, it would store the weights in fp16.
    openvino.save_model(openvino.Core().read_model(model["path"]), out, compress_to_fp16=half)
