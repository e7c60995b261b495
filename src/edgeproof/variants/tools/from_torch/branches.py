"""Finds the decisions that a module takes in Python. A trace keeps only the way that its example went."""

import traceback
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch.utils import _pytree as pytree

from ....worker.runtimes.torch_modules import Flat

# What hands a tensor's values to Python.
READS = {"__bool__", "__int__", "__float__", "__index__", "__contains__", "__array__", "__complex__"}
READS |= {"item", "tolist", "numpy", "equal", "allclose", "is_nonzero"}
# What takes only the type or the shape of its other tensors.
FIRST_ONLY = ("to", "type_as", "view_as", "reshape_as", "expand_as")


def value_read(flat: Flat, inputs: Sequence[Any]) -> str:
    """Return the file and the line where Python first reads a value that comes from the inputs, or ""."""
    # By identity. Holding the tensors keeps their ids from being used again.
    derived = {id(each): each for each in inputs}
    places = []

    class Watch(torch.overrides.TorchFunctionMode):  # type: ignore[misc]
        def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
            if torch.compiler.is_compiling():  # torch.cond compiles its branches, and this method with them.
                return function(*args, **(kwargs or {}))
            name, result = getattr(function, "__name__", ""), function(*args, **(kwargs or {}))
            given = _tensors(args[:1] if name in FIRST_ONLY else (args, kwargs))
            if name.endswith("_like") or name.startswith("new_") or not any(id(each) in derived for each in given):
                return result
            if name in READS:
                places.append(_caller())
            mark(args[0] if name == "__setitem__" else result)
            return result

    def mark(value: Any) -> None:
        for each in _tensors(value):
            derived.update({id(one): one for one in (each, each._base) if one is not None})

    def after(module: Any, args: Any, result: Any) -> None:
        # What happens inside TorchScript cannot be watched.
        if isinstance(module, torch.jit.ScriptModule):
            mark(result)

    with torch.no_grad(), torch.nn.modules.module.register_module_forward_hook(after), Watch():
        flat(*inputs)
    return next(iter(places), "")


def _tensors(value: Any) -> list[Any]:
    return [each for each in pytree.tree_flatten(value)[0] if isinstance(each, torch.Tensor)]


def _caller() -> str:
    inner = Path(torch.__file__).parent
    frames = [(Path(each.filename), each.lineno) for each in traceback.extract_stack()]
    file, line = next(each for each in frames[::-1] if each[0] != Path(__file__) and inner not in each[0].parents)
    return f"{file.name}, line {line}"


def sizes_beyond(flat: Flat, inputs: Sequence[Any], shapes: Any) -> list[tuple[str, int]]:
    """Return sizes of axes just outside the ranges in which the module goes the way that it goes for these inputs."""
    try:
        program = torch.export.export(flat, tuple(inputs), dynamic_shapes=(shapes,), strict=False)
    except Exception:  # Much that can be traced is beyond torch.export. The usual sizes must do then.
        return []
    nodes = {node.name: node for node in program.graph.nodes if node.op == "placeholder"}
    found = set()
    for key, name in zip(flat.example, program.graph_signature.user_inputs, strict=True):
        for axis, called in flat.axes[key].items():
            size = nodes[name].meta["val"].shape[axis]
            low, high = (size, size) if isinstance(size, int) else _bounds(size.node)
            found |= {(called, int(each)) for each in (low - 1, high + 1) if 1 < each < 2**31}
    return sorted(found)


def _bounds(node: Any) -> tuple[Any, Any]:
    bounds = node.shape_env.bound_sympy(node.expr)
    return bounds.lower, bounds.upper
