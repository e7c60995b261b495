"""The converters, each run in a worker of its own. A tool imports only this folder and `worker` of ours.

A tool is a module with these functions, whose arguments and results are plain JSON. It raises ValueError, in words for
the user, for a model that it cannot convert. One process serves many calls, and may keep what it has worked out.

repair(model, out, fix_shapes) -> list[str]
    Write a float file that gives the same answers, and return a short description of each change. With nothing
    to change, write nothing and return an empty list.
convert(model, out, precision, layers, calibration, clipped, smoothed) -> list[str] | None
    `precision`, `clipped` and `smoothed` are a recipe's. `layers` names the operators to convert, each by its first
    output; None is all. The file takes and gives the same names and shapes as before, and but for int8-full the same
    types. It may return remarks.
sensitivity(model, precision, calibration, seconds, clipped, smoothed) -> list[tuple[str, float]]
    Every operator that it may pay to keep in float, by its first output, with the harm that converting it does; the
    worst first. It takes about `seconds` at most.

A tool named to_FORMAT converts ONNX to that format, with `convert(model, out, half)`. `half` asks for fp16 weights.

`model` has path, signature, subgraph and inputs (name, tensor, dtype, shape). `out` is the path to write; files of
weights go beside it. `calibration` is None, or an .npz file in which "S/K" is input number K of sample number S.
"""

import importlib
from typing import Any


def probe(device: str) -> str:
    return "converters"


def call(tool: str, function: str, arguments: dict[str, Any]) -> dict[str, Any]:
    """Call a tool's function. An error is returned, not raised, so that the worker survives with its cached work."""
    try:
        return {"value": getattr(importlib.import_module(f"{__name__}.{tool}"), function)(**arguments)}
    except Exception as error:
        words = " ".join(str(error).split())[:400]
        return {"error": words if type(error) is ValueError else f"{type(error).__name__}: {words}"}
