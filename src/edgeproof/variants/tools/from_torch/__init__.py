"""Describes a PyTorch source and exports it to ONNX, in the interpreter that has PyTorch.

It shares the loading of a source with the runtime `torch`. Only `compare` runs in our own interpreter.
"""

import importlib.metadata
import importlib.util
from typing import Any

from ....worker import missing

PACKAGES = ("torch", "transformers", "timm", "onnx", "onnxscript")


def environment() -> dict[str, Any]:
    """Return the installed packages' versions and the start of a pip command, without importing any of them."""
    versions = {}
    for name in filter(importlib.util.find_spec, PACKAGES):
        try:
            versions[name] = importlib.metadata.version(name)
        except importlib.metadata.PackageNotFoundError:
            # A bare folder of that name, such as onnx/, is no package.
            if getattr(importlib.util.find_spec(name), "origin", None):
                versions[name] = "unknown"
    return {"versions": versions, "pip": missing.pip_command()}


def describe(source: dict[str, Any]) -> dict[str, Any]:
    """Return the facts of `formats.torch.Description`, or a `problem` with its `fix`."""
    from . import describing

    return describing.describe(source)


def export(description: str, exporter: str, out: str, cases: str) -> None:
    """Export with `torchscript` or `dynamo`, and write inputs with the module's outputs to the .npz file `cases`."""
    from . import exporting

    exporting.export(description, exporter, out, cases)


def compare(description: str, path: str, cases: str) -> list[dict[str, str]]:
    """Run an export on the cases. Return for each its `shapes`, and its `fault`, which is empty if it is right."""
    from . import comparing

    return comparing.compare(description, path, cases)
