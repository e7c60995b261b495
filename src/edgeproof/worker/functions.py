"""Loads and calls a user's function. With `boot.py functions`, it does so in the interpreter that has its packages."""

from __future__ import annotations

import contextlib
import importlib
import importlib.util
import inspect
import os
import sys
import traceback
from pathlib import Path
from typing import Any, Callable, Iterator

import numpy as np

from . import protocol, system
from .protocol import Message

OUR_FOLDER = os.path.dirname(os.path.dirname(os.path.abspath(__file__)))


class NoFunction(Exception):
    """The module lacks the function. Its argument lists those that it has."""


def script_of(home: str) -> Path | None:
    """Return the file that the first half of FILE.py:NAME or MODULE:NAME stands for, or None for a module."""
    file = Path(home if home.endswith(".py") else home + ".py")
    return file.absolute() if home.endswith(".py") or file.is_file() else None


@contextlib.contextmanager
def with_neighbours(script: Path | None) -> Iterator[None]:
    """Let a file import those beside it, as a script can."""
    folders = [str(script.parent)] if script else []
    sys.path[:0] = folders
    try:
        yield
    finally:
        for folder in set(folders) & set(sys.path):
            sys.path.remove(folder)


def load(home: str, attribute: str) -> Callable[..., Any]:
    script = script_of(home)
    if script is None:
        module = importlib.import_module(home)
    else:
        spec = importlib.util.spec_from_file_location(f"edgeproof_user_{script.stem}", script)
        assert spec is not None and spec.loader is not None
        module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
        with with_neighbours(script):
            spec.loader.exec_module(module)
    function: Callable[..., Any] | None = getattr(module, attribute, None)
    if not callable(function):
        raise NoFunction([key for key, value in vars(module).items() if callable(value) and not key.startswith("_")])
    return function


def source_of(function: Any) -> str:
    """Return the source of a function or a module, or "" if it has none."""
    try:
        return inspect.getsource(function)
    except (OSError, TypeError):
        return ""


def facts_of(function: Callable[..., Any]) -> Message:
    """Return the source of the function's module, and the names of its parameters."""
    try:
        parameters = list(inspect.signature(function).parameters)
    except (TypeError, ValueError):
        parameters = []
    return {"source": source_of(inspect.getmodule(function) or function), "parameters": parameters}


def failure_of(error: BaseException) -> Message:
    """Describe an error, with the last line that ran in the user's own file."""
    if isinstance(error, NoFunction):
        return {"error": "", "others": error.args[0], "lacks_module": False}
    ours = (os.path.join(OUR_FOLDER, ""), os.path.dirname(importlib.__file__), "<")
    frames = [frame for frame in traceback.extract_tb(error.__traceback__) if not frame.filename.startswith(ours)]
    own = [frame for frame in frames if frame.filename == frames[0].filename]
    place = f" ({os.path.basename(own[-1].filename)}, line {own[-1].lineno})" if own else ""
    # Libraries often raise an error of their own from the ImportError.
    lacks_module = any(isinstance(each, ImportError) for each in (error, error.__cause__))
    return {"error": f"{type(error).__name__}: {str(error).strip()}{place}", "lacks_module": lacks_module}


def as_arrays(value: Any) -> Any:
    """Return a result with NumPy's arrays for tensors and lists, and a dict for anything like one."""
    if hasattr(value, "keys"):
        return {str(key): as_arrays(value[key]) for key in value.keys()}  # noqa: SIM118
    if hasattr(value, "detach"):  # PyTorch's tensor, which may be on a GPU, or of a type that NumPy lacks.
        value = value.detach().cpu()
        value = value.float() if "bfloat16" in str(value.dtype) else value
    if isinstance(value, (list, tuple)):
        value = [each if np.isscalar(each) else as_arrays(each) for each in value]
    elif value is None or isinstance(value, (str, int, float)):
        return value
    array = np.asarray(value)
    if array.dtype == object and all(isinstance(each, str) for each in array.flat):
        return array.astype(str)
    if array.dtype.kind not in "biufcSU":
        raise TypeError(f"it returned {type(value).__name__}, which is no array of numbers or of strings")
    return array


def _argument(sent: Message) -> Any:
    return Path(sent["path"]) if "path" in sent else sent["value"]


def main() -> None:
    """Answer a request to load a function, and then each request to call it."""
    system.become_expendable()
    incoming, outgoing = protocol.take_standard_streams()
    with contextlib.suppress(protocol.Closed):
        protocol.send(outgoing, {"ready": True})
        request = protocol.receive(incoming)
        script, function = script_of(request["home"]), None
        while True:
            try:
                if function is None:
                    function = load(request["home"], request["attribute"])
                    reply = facts_of(function)
                else:
                    with with_neighbours(script):
                        reply = {"value": as_arrays(function(*map(_argument, request["arguments"])))}
            except (Exception, SystemExit) as error:
                reply = failure_of(error)
            sys.stdout.flush()
            sys.stderr.flush()
            protocol.send(outgoing, reply)
            request = protocol.receive(incoming)
