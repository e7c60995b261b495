"""Finds a module's inputs and outputs, and the axes that it really leaves dynamic, by running it."""

import hashlib
import sys
from collections import Counter
from pathlib import Path
from typing import Any

import numpy as np

from ....worker.runtimes import torch_modules
from ....worker.runtimes.torch_modules import BATCH, Flat, Observed, Unloadable, as_array, as_tensors
from .branches import value_read
from .examples import Array, example_sizes, own_example, run, varied

# For each axis, the shapes of the outputs at each other size that the module takes.
Trials = dict[str, dict[int, list[tuple[int, ...]]]]


def describe(source: dict[str, Any]) -> dict[str, Any]:
    try:
        flat = torch_modules.load(source)
        try:
            return _facts(flat, source)
        except Unloadable:
            raise
        except (Exception, SystemExit) as error:
            cause = torch_modules.explained(error, source)
            raise Unloadable(f"It fails on its example inputs. {cause.problem}", cause.fix) from None
    except Unloadable as error:
        return {"problem": error.problem, "fix": error.fix}


def _facts(flat: Flat, source: dict[str, Any]) -> dict[str, Any]:
    # Before the first inference, which may fill caches.
    weights = torch_modules.weights_digest(flat)
    example = own_example(flat)
    seen = Observed(flat, as_tensors(example))
    outputs = {name: as_array(value).copy() for name, value in seen.outputs.items()}
    if not outputs:
        raise Unloadable("Its module returns no tensor.", "Wrap it in a module that returns tensors.")
    if flat.absent and any(np.isnan(each).any() for each in outputs.values()):
        raise Unloadable(
            f"Its checkpoint lacks weights that the model needs, such as {', '.join(flat.absent[:3])}.",
            "They would be random. Check that `architectures` in config.json names the class that was saved.",
        )
    names = list(flat.example)
    rows = {names[number]: count for number, count in seen.table_rows.items()}
    sizes = example_sizes(flat)
    trials = {name: _other_sizes(flat, name, size, rows) for name, size in sizes.items()}
    if flat.guessed and not _is_batch(sizes[BATCH], trials[BATCH], list(outputs.values())):
        trials = {}
    trials = {name: found for name, found in trials.items() if found}
    is_users = source["kind"] in ("script", "pt2")
    parameters = list(flat.model.parameters())
    # Without a convolution or a matrix product, the types that it holds and returns tell the precision.
    kernels = seen.kernels or [torch_modules.precision_name(each.dtype) for each in parameters or seen.outputs.values()]
    return {
        "inputs": [
            _input(key, value, flat.axes.get(key, {}), trials, rows) for key, value in zip(names, example, strict=True)
        ],
        "outputs": [
            _output(name, value, number, sizes, trials, is_users and seen.sizes_from_values)
            for number, (name, value) in enumerate(outputs.items())
        ],
        "sizes": {name: [sizes[name], *found] for name, found in trials.items()},
        "parameters": sum(each.numel() for each in parameters),
        "precision": "+".join(name for name, _ in Counter(kernels).most_common()),
        "operators": seen.operators,
        "makers": seen.makers,
        "random": seen.random,
        "weights": weights,
        "weight_bytes": sum(each.numel() * each.element_size() for each in torch_modules.held_tensors(flat).values()),
        "answers": hashlib.sha256(b"".join(each.tobytes() for each in outputs.values())).hexdigest()
        if is_users
        else "",
        "imported": _neighbours(Path(source["path"])) if source["kind"] == "script" else [],
        "fixed": [] if flat.guessed else sorted(sizes.keys() - trials.keys()),
        "unused": flat.unused,
        "only_encoder": flat.only_encoder,
        "value_read": value_read(flat, as_tensors(example)) if source["kind"] == "script" else "",
    }


def _other_sizes(flat: Flat, name: str, size: int, rows: dict[str, int]) -> dict[int, list[tuple[int, ...]]]:
    """Return the outputs' shapes at a smaller and a larger size of an axis, as far as the module takes any."""
    # Odd sizes show the most. A network with strides may need multiples, and a .pt2 file may have bounds.
    smaller = [size // 2 | 1, size // 2, size - 1]
    larger = [*([8 * size + 3] if size <= 32 else []), 2 * size + 3, 2 * size, size + 1]
    found = {}
    for choices in ([1], [2], [3]) if "batch" in name.lower() else (smaller, larger):
        for other in dict.fromkeys(each for each in choices if 0 < each != size):
            try:
                found[other] = [each.shape for each in run(flat, varied(flat, {name: other}, rows, other))]
            except Exception:  # A module refuses a size in any way that it likes.
                continue
            break
    return found


def _is_batch(size: int, trials: dict[int, list[tuple[int, ...]]], outputs: list[Array]) -> bool:
    """Return whether the first axis of every output, and no other, follows that of the inputs."""
    shapes = {size: [each.shape for each in outputs], **trials}
    return {1, 2, 3} <= shapes.keys() and all(
        found == [(other, *each.shape[1:]) for each in outputs] for other, found in shapes.items()
    )


def _tensor(name: str, value: Array, axes: dict[int, str]) -> dict[str, Any]:
    return {
        "name": name,
        "tensor": name,
        "dtype": value.dtype.name,
        "shape": [None if axis in axes else size for axis, size in enumerate(value.shape)],
        "axis_names": [axes.get(axis, "") for axis in range(value.ndim)] if axes else [],
    }


def _input(name: str, value: Array, axes: dict[int, str], trials: Trials, rows: dict[str, int]) -> dict[str, Any]:
    found = _tensor(name, value, {axis: called for axis, called in axes.items() if called in trials})
    return found | ({"valid_range": [0, rows[name] - 1]} if name in rows else {})


def _output(
    name: str, value: Array, number: int, sizes: dict[str, int], trials: Trials, sized_by_values: bool
) -> dict[str, Any]:
    """Describe an output. An axis that always has the size of an input's axis gets that one's name."""
    seen = {called: {other: shapes[number] for other, shapes in found.items()} for called, found in trials.items()}
    if any(len(shape) != value.ndim for found in seen.values() for shape in found.values()):
        return _tensor(name, value, {}) | {"shape": None}
    axes = {0: f"{name}_size_0"} if sized_by_values and value.ndim else {}
    for axis, size in enumerate(value.shape):
        movers = [called for called, found in seen.items() if any(shape[axis] != size for shape in found.values())]
        if movers:
            same = all(shape[axis] == other for other, shape in seen[movers[0]].items()) and size == sizes[movers[0]]
            axes[axis] = movers[0] if same and len(movers) == 1 else f"{name}_size_{axis}"
    return _tensor(name, value, axes)


def _neighbours(script: Path) -> list[str]:
    """Return the user's own files that the script has imported."""
    files = {Path(file) for each in list(sys.modules.values()) if isinstance(file := _file_of(each), str)}
    installed = (Path(sys.prefix), Path(sys.base_prefix), Path(torch_modules.__file__).parents[2])
    own = (file for file in files if file.is_relative_to(script.parent) and file != script and file.is_file())
    return sorted(str(file) for file in own if not any(map(file.is_relative_to, installed)))


def _file_of(module: object) -> object:
    # Not by attribute, which would make a lazy module import all that it stands for.
    return getattr(module, "__dict__", {}).get("__file__")
