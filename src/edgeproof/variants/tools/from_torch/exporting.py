"""Exports a module to ONNX, and computes what the export has to answer."""

import json
import os
import re
import warnings
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import torch

from ....worker.runtimes import torch_modules
from ....worker.runtimes.torch_modules import Flat, as_tensors
from .branches import sizes_beyond
from .examples import Array, own_example, run, varied

# Inputs, and the module's outputs.
Case = tuple[list[Array], list[Array]]
# The lowest that each exporter writes with LayerNormalization. Converters know the older operators best.
OPSETS = {"torchscript": 17, "dynamo": 18}
# A protocol buffer holds less than 2 GiB.
MOST_INLINE_BYTES = 1.9e9
# Of an input that is only made to reach a branch.
MOST_VALUES = 2e7


@lru_cache(maxsize=1)
def _loaded(description: str) -> tuple[Flat, dict[str, Any]]:
    facts = json.loads(Path(description).read_bytes())
    flat = torch_modules.load(facts["source"], eager_attention=True)
    torch_modules.require_weights(flat, facts["weights"])
    flat.axes = {each["name"]: _axes(each) for each in facts["inputs"]}
    # Fused attention and the fused encoder layer have no plain counterpart in ONNX.
    torch.backends.mha.set_fastpath_enabled(False)
    return flat, facts


def _axes(tensor: dict[str, Any]) -> dict[int, str]:
    return {axis: name for axis, name in enumerate(tensor["axis_names"]) if name}


def export(description: str, exporter: str, out: str, cases: str) -> None:
    flat, facts = _loaded(description)
    rows = {each["name"]: each["valid_range"][1] + 1 for each in facts["inputs"] if each["valid_range"]}
    # An exporter takes a size of 1 for a constant, and transformers skips a mask that has no padding.
    sizes = {name: next((size for size in known if size > 1), 1) for name, known in facts["sizes"].items()}
    inputs = tuple(as_tensors(varied(flat, sizes, rows, 100, pad=True) if sizes else own_example(flat)))
    shapes = tuple(dict.fromkeys(flat.axes[key], torch.export.Dim.AUTO) or None for key in flat.example)
    if not os.path.exists(cases):
        usual = _usual_cases(flat, facts["sizes"], rows)  # Before any exporter has touched the module.
        # The user's own code may go another way from some size on.
        is_script = facts["source"]["kind"] == "script"
        beyond = sizes_beyond(flat, inputs, shapes) if sizes and is_script else []
        most = max(each.numel() for each in inputs)
        others = (_case(flat, {name: n}, rows, 0) for name, n in beyond if most * n / sizes[name] <= MOST_VALUES)
        _write_cases([*usual, *filter(None, others)], cases)
    options: dict[str, Any] = {
        "input_names": list(flat.example),
        "output_names": [each["name"] for each in facts["outputs"]],
        "opset_version": OPSETS[exporter],
        "dynamo": exporter == "dynamo",
    }
    if exporter == "dynamo":
        size = sum(each.numel() * each.element_size() for each in flat.parameters())
        options |= {"dynamic_shapes": (shapes,), "external_data": size > MOST_INLINE_BYTES, "verbose": False}
    else:
        options["dynamic_axes"] = {each["name"]: _axes(each) for each in (*facts["inputs"], *facts["outputs"])}
    try:
        with torch.no_grad(), warnings.catch_warnings():
            warnings.simplefilter("ignore")
            scripted = any(isinstance(each, torch.jit.ScriptModule) for each in flat.modules())
            # The exporter's own tracer cannot enter a TorchScript module. This one can, and keeps its branches.
            module = torch.jit.trace(flat, inputs, check_trace=False) if scripted and exporter != "dynamo" else flat
            torch.onnx.export(module, inputs, out, **options)
    except Exception as error:
        raise ValueError(_cause(error)) from None
    _declare(out, facts)


def _cause(error: BaseException) -> str:
    """Return the first line of the innermost error. The exporters wrap it in pages of advice."""
    while error.__cause__:
        error = error.__cause__
    text = re.sub(r"\x1b\[[\d;]*m", "", str(error)).strip()
    return f"{type(error).__name__}: " + text.partition("\n")[0][:240]


def _usual_cases(flat: Flat, sizes: dict[str, list[int]], rows: dict[str, int]) -> list[Case]:
    """Return the example, and three cases that take every axis through the sizes that the module is known to take.

    The largest batch goes with the example's other sizes, and the smallest with the largest of them.
    """
    cases = [(own_example(flat), run(flat, own_example(flat)))]
    for number in range(3):
        chosen = {}
        for name, known in sizes.items():
            order = sorted(known) if "batch" in name.lower() else [max(known), min(known), known[0]]
            chosen[name] = order[number % len(order)]
        # Sizes that the module takes one by one may not go together.
        together = _case(flat, chosen, rows, number)
        apart = [] if together else [_case(flat, {name: size}, rows, number) for name, size in chosen.items()]
        cases += filter(None, [together, *apart])
    return cases


def _write_cases(cases: list[Case], path: str) -> None:
    arrays: dict[str, Any] = {}
    for number, (inputs, outputs) in enumerate(cases):
        arrays |= {f"{number}/input/{k}": value for k, value in enumerate(inputs)}
        arrays |= {f"{number}/output/{k}": value for k, value in enumerate(outputs)}
    np.savez(path, **arrays)


def _case(flat: Flat, sizes: dict[str, int], rows: dict[str, int], number: int) -> Case | None:
    inputs = varied(flat, sizes, rows, number, pad=number > 0)
    try:
        return inputs, run(flat, inputs)
    except Exception:  # What the module refuses, its export need not take.
        return None


def _declare(path: str, facts: dict[str, Any]) -> None:
    """Give the file the inputs and outputs of the description. Exporters drop unused inputs, and rename axes."""
    model = onnx.load(path, load_external_data=False)
    graph = model.graph
    for declared, tensors in ((graph.input, facts["inputs"]), (graph.output, facts["outputs"])):
        del declared[:]
        for each in tensors:
            axes = _axes(each)
            shape = each["shape"] and [axes.get(axis, size) for axis, size in enumerate(each["shape"])]
            kind = onnx.helper.np_dtype_to_tensor_dtype(np.dtype(each["dtype"]))
            declared.append(onnx.helper.make_tensor_value_info(each["name"], kind, shape))
    # These still have the exporter's names for axes, and its nodes have the paths of the user's source files.
    del graph.value_info[:]
    for node in graph.node:
        node.ClearField("doc_string")
        node.ClearField("metadata_props")
    Path(path).write_bytes(model.SerializeToString())
