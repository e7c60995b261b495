"""Runs an export in ONNX Runtime, and compares its outputs with the module's."""

import json
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime

Array = np.ndarray[Any, Any]

# Each value may be off by this share of itself, plus this share of the output's standard deviation. A large offset
# therefore hides nothing. Right exports of real models stay below a tenth of it.
OF_VALUE, OF_SPREAD, FLOOR = 1e-4, 5e-3, 1e-7
HALF_PRECISION_FACTOR = 20
# Larger values are masks, which would drown the spread.
LARGEST_VALUE = 1e4
# Rounding can turn a tie the other way.
CHANGED_INTEGERS = 1e-3


def compare(description: str, path: str, cases: str) -> list[dict[str, str]]:
    facts = json.loads(Path(description).read_bytes())
    inputs, outputs = ([each["name"] for each in facts[key]] for key in ("inputs", "outputs"))
    factor = HALF_PRECISION_FACTOR if "16" in facts["precision"] else 1
    onnxruntime.disable_telemetry_events()
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4
    # The file is on trial here, and not the runtime's optimizer.
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    session = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
    results = []
    with np.load(cases) as arrays:
        for number in range(len(arrays.files) // (len(inputs) + len(outputs))):
            given = {name: arrays[f"{number}/input/{k}"] for k, name in enumerate(inputs)}
            try:
                found = session.run(outputs, given)
            except Exception as error:
                fault = "it fails: " + " ".join(str(error).rpartition("Status Message:")[2].split())[-160:]
            else:
                faults = (
                    _fault(name, arrays[f"{number}/output/{k}"], found[k], factor, bool(facts["random"]))
                    for k, name in enumerate(outputs)
                )
                fault = next(filter(None, faults), "")
            shapes = dict.fromkeys("x".join(map(str, each.shape)) or "a scalar" for each in given.values())
            results.append({"shapes": " with ".join(shapes), "fault": fault})
    return results


def _fault(name: str, expected: Array, found: Array, factor: float, random: bool) -> str:
    if found.shape != expected.shape:
        return f"{name} has the shape {list(found.shape)}, not {list(expected.shape)}"
    if random or not expected.size:
        return ""
    if expected.dtype.kind != "f":
        changed = np.mean(found != expected)
        return f"{changed:.1%} of {name} differs" if changed > CHANGED_INTEGERS else ""
    expected, found = expected.astype(np.float64), found.astype(np.float64)
    usual = expected[np.abs(expected) < LARGEST_VALUE]
    allowed = factor * (OF_SPREAD * (usual.std() if usual.size else 0) + FLOOR)
    right = np.isclose(found, expected, factor * OF_VALUE, allowed, equal_nan=True)
    return "" if right.all() else f"{name} is off by up to {np.abs(found - expected)[~right].max():.2g}"
