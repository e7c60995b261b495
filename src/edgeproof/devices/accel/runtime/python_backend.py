"""A designer's function, `output = function(layer, input)`, as a back end."""

from __future__ import annotations

import ctypes
import importlib
import os
import sys
import traceback
from typing import Any, Callable

import numpy as np

from ....worker.runtimes.base import Array, Unavailable
from . import binding
from .binding import KINDS, Input, Layer, from_c, input_at, kinds_named, view


def _load(name: str) -> Callable[[Layer, Input], Any]:
    home, _, attribute = name.rpartition(":")
    if not home or not attribute:
        raise Unavailable(f"function={name} names no function. Write MODULE:NAME or FILE.py:NAME.")
    folder, module = os.path.split(home[:-3]) if home.endswith(".py") else ("", home)
    sys.path.insert(0, os.path.abspath(folder))
    try:
        function = getattr(importlib.import_module(module), attribute)
    except Exception as error:
        raise Unavailable(f"{name} cannot be loaded: {_described(error)}") from None
    return function  # type: ignore[no-any-return]


class WrongResult(Exception):
    """What the function returned cannot be the layer's output."""


def _described(error: BaseException) -> str:
    """Return the error as text, with the last line of the user's own code that it passed through."""
    if isinstance(error, WrongResult):
        return f"the function returned {error}."
    libraries = (os.path.dirname(__file__), os.path.dirname(np.__file__), os.path.dirname(os.__file__), "<")
    frames = [frame for frame in traceback.extract_tb(error.__traceback__) if not frame.filename.startswith(libraries)]
    place = f" ({os.path.basename(frames[-1].filename)}, line {frames[-1].lineno})" if frames else ""
    text = f"{type(error).__name__}: {error}{place}."
    if isinstance(error, AttributeError) and str(error).startswith("'Layer' object"):
        names = dict.fromkeys([*Layer.__annotations__, *vars(Layer)])
        text += f" It has {', '.join(name for name in names if not name.startswith('_'))}."
    return text


def _checked(given: Any, layer: Layer) -> Array:
    """Return the function's result as the layer's output, or raise WrongResult. A cast would hide a designer's bugs."""
    result, limits = np.asarray(given), np.iinfo(layer.filter.dtype)
    if given is None or given is NotImplemented:
        raise WrongResult(f"{given}. For a layer that it does not model, return layer.reference(input)")
    if result.dtype.kind not in "iu":
        raise WrongResult(f"{result.dtype}, not integers. Round the values, and cast them to {limits.dtype}")
    if np.squeeze(result).shape != tuple(size for size in layer.output_shape if size != 1):
        raise WrongResult(f"the shape {result.shape}, not {layer.output_shape}, which is NHWC")
    if result.min() < limits.min or result.max() > limits.max:
        narrow = result.dtype.itemsize == 1
        fix = f"Cast to layer.filter.dtype, not to {result.dtype}" if narrow else "Clamp to act_min and act_max"
        raise WrongResult(f"{result.min()}..{result.max()}, which {limits.dtype} cannot hold. {fix}")
    return result.reshape(layer.output_shape)


class PythonBackend:
    def __init__(self, name: str) -> None:
        self._function = _load(name)
        try:
            kinds = kinds_named(getattr(self._function, "edgeproof_kinds", ()))
        except (TypeError, ValueError) as error:
            raise Unavailable(f"{name}.edgeproof_kinds must be a list of names. {error}") from None
        self._table = binding.CBackend(
            binding.BACKEND_VERSION,
            name=name.rpartition(":")[2].encode(),
            run=binding.Run(self._run),
            kinds=sum(1 << KINDS.index(kind) for kind in kinds),
            run_several=binding.Run(self._run_several),
        )
        self.address = ctypes.addressof(self._table)

    def _run(self, own: int, c_layer: Any, prepared: int, source: int, target: int, error: int) -> int:
        sources = ctypes.c_void_p(source)
        return self._run_several(own, c_layer, prepared, ctypes.addressof(sources), target, error)

    def _run_several(self, own: int, c_layer: Any, prepared: int, sources: int, target: int, error: int) -> int:
        try:
            layer = from_c(c_layer[0])
            result = self._function(layer, input_at(layer, sources))
            view(target, layer.filter.dtype, layer.output_shape)[...] = _checked(result, layer)
        except BaseException as failure:  # Nothing may unwind through C.
            text = _described(failure).encode("ascii", "backslashreplace")[: binding.ERROR_SIZE - 1] + b"\0"
            ctypes.memmove(error, text, len(text))
            return 1
        return 0
