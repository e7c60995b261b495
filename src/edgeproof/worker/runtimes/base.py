"""The contract of a runtime's module. Importing the module must not import the runtime.

FORMATS   the model formats that it reads
DEVICES   each device's name, with a few words on it
TUNED     the devices that run when the user names no route
OPTIONS   each route option's name, with its allowed values
LIBRARY   the top-level Python module that it needs
INSTALL   the command that installs that
probe()     imports the runtime and returns its name and version, or raises Unavailable
open(spec)  loads the model and returns a Session

`spec` has path, format, device, options, threads, signature, subgraph, and lists of inputs (name, tensor,
dtype, shape) and outputs (name, tensor, keys). Arrays come and go in the order of those lists.
"""

from __future__ import annotations

from collections import Counter
from typing import TYPE_CHECKING, Any, Iterable, Sequence

import numpy as np

if TYPE_CHECKING:
    Array = np.ndarray[Any, Any]
else:
    Array = np.ndarray


class Unavailable(Exception):
    """The runtime or the device is not on this host."""


class Session:
    """A loaded model. It never reads a clock."""

    def submit(self, inputs: list[Array]) -> None:
        """Hand over the inputs and start the work."""
        raise NotImplementedError

    def read(self) -> list[Any]:
        """Wait for the work, and return outputs in host memory that later calls leave alone."""
        raise NotImplementedError

    def reset(self) -> None:
        """Forget any state that earlier calls left."""

    def placement(self, inputs: list[Array]) -> dict[str, Any]:
        """Where the operators ran, in the fields of a row's `placement`."""
        return {"evidence": "unknown"}


def observed(device: str, ops: int, left_over: list[str], partitions: int, kernels: Iterable[str]) -> dict[str, Any]:
    """A placement. `kernels` has the precision of each convolution or matrix product that ran."""
    return {
        "evidence": "observed",
        "device": device,
        "ops": ops,
        "ops_on_device": ops - len(left_over),
        "partitions": partitions,
        "left_over": dict(Counter(left_over)),
        "kernels": dict(Counter(kernels).most_common()),
    }


def as_array(value: Any, keys: Sequence[Any] = ()) -> Array:
    """Any output as one array: a map gives its values in the order of `keys`, and a sequence is stacked or joined."""
    if isinstance(value, dict):
        return np.array([value[key] for key in keys or sorted(value)])
    if isinstance(value, (list, tuple)):
        parts = [as_array(part, keys) for part in value]
        if len({part.shape for part in parts}) > 1:
            return np.concatenate([part.ravel() for part in parts])
        return np.array(parts)
    return np.empty(0, np.float32) if value is None else np.asarray(value)
