"""Code from elsewhere: plug-ins, optional packages, and the user's own functions."""

import contextlib
import importlib
import logging
import os
import pkgutil
import shutil
import sys
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from importlib import import_module
from importlib.metadata import distributions
from itertools import chain
from pathlib import Path
from typing import Any, TypeVar
from weakref import WeakValueDictionary

from edgeproof.errors import Refusal, listing, suggest
from edgeproof.notes import Note
from edgeproof.worker import functions, missing
from edgeproof.worker.function_process import Ended, FunctionProcess

# Discovery: what other packages add by entry point, and what our own sub-packages declare.

T = TypeVar("T")


def declared_in(package: str, name: str, module: str = "") -> Iterator[Any]:
    """Yield the attribute `name` of each member of our package that has it, or of each member's `module`."""
    for member in pkgutil.iter_modules(importlib.import_module(package).__path__):
        if module and not member.ispkg:
            continue
        imported = importlib.import_module(".".join(filter(None, (package, member.name, module))))
        if hasattr(imported, name):
            yield getattr(imported, name)


def load_plug_ins(
    kind: str, load: Callable[[str, str], T], taken: Collection[str]
) -> tuple[dict[str, T], dict[str, Refusal]]:
    """Call `load(name, module)` for each plug-in of this kind. Return those that work, and why the others do not."""
    found: dict[str, T] = {}
    broken: dict[str, Refusal] = {}
    for package, name, module in _entry_points(f"edgeproof.{kind}s"):
        if name in taken or name in found or name in broken:
            continue
        try:
            # What it prints must not end up in a JSON document.
            with contextlib.redirect_stdout(sys.stderr):
                found[name] = load(name, module)
        except (Exception, SystemExit) as error:
            cause = " ".join(f"{type(error).__name__}: {error}".split())[:300].rstrip(".")
            broken[name] = Refusal(
                f"The {kind} {name!r}, a plug-in from the package {package}, cannot be loaded ({cause}).",
                f"Upgrade or uninstall {package}.",
            )
    return found, broken


def _entry_points(group: str) -> Iterator[tuple[str, str, str]]:
    """Yield each entry point's package, name and module.

    Packages are read one by one, since any may have damaged metadata.
    """
    for package in distributions():
        try:
            entries = package.entry_points.select(group=group)
            yield from [(package.name or entry.value, entry.name, entry.value) for entry in entries]
        except (OSError, ValueError, TypeError, KeyError):
            continue


# The user's own Python functions, named as MODULE:NAME or FILE.py:NAME.

Function = Callable[..., Any]
FROM_PYTHON = "the "
OTHER_PYTHON = "Check that it runs there, or name another interpreter with --function-python."


def name_in_plan(setting: str, function: Function) -> str:
    """Return the name that stands in a plan for a function which was given from Python."""
    return f"{FROM_PYTHON}{setting} function {getattr(function, '__name__', '')}".strip()


def is_from_python(name: object) -> bool:
    return str(name).startswith(FROM_PYTHON)


class _Failed(Exception):
    """Loading or calling a function went wrong. `others` has the module's functions, if it lacks the one named."""

    def __init__(self, error: str, lacks_module: bool = False, others: list[str] | None = None) -> None:
        super().__init__(error)
        self.lacks_module, self.others = lacks_module, others


@contextlib.contextmanager
def _user_code() -> Iterator[None]:
    try:
        # What it prints must not end up in a JSON document.
        with contextlib.redirect_stdout(sys.stderr):
            yield
    except (Exception, SystemExit) as error:
        raise _Failed(**functions.failure_of(error)) from error


class _Here:
    """A function in this process."""

    python = None

    def __init__(self, function: Function, script: Path | None = None) -> None:
        self._function, self._script, self.facts = function, script, functions.facts_of(function)

    def call(self, arguments: Sequence[object]) -> Any:
        with _user_code(), functions.with_neighbours(self._script):
            return functions.as_arrays(self._function(*arguments))


class _Elsewhere:
    """A function in a process of another interpreter."""

    def __init__(self, python: str, home: str, attribute: str) -> None:
        self.python, script = python, functions.script_of(home)
        try:
            self.process = FunctionProcess(python, str(script) if script else None)
        except Ended as ended:
            raise _Failed(f"the interpreter does not start: {ended}", lacks_module=True) from None
        self.facts = self._ask({"home": home, "attribute": attribute})

    def call(self, arguments: Sequence[object]) -> Any:
        sent = [{"path": str(each)} if isinstance(each, Path) else {"value": each} for each in arguments]
        # Strings arrive as arrays of objects.
        return functions.as_arrays(self._ask({"arguments": sent})["value"])

    def _ask(self, request: dict[str, Any]) -> dict[str, Any]:
        try:
            reply = self.process.ask(request)
        except Ended as ended:
            raise _Failed(str(ended)) from None
        if not reply.get("lacks_module"):
            sys.stderr.write(self.process.printed())
        if "error" in reply:
            raise _Failed(**reply)
        return reply


# A search loads its functions for each trial, and a plan for each group. Importing PyTorch once is enough.
_running: WeakValueDictionary[object, _Elsewhere] = WeakValueDictionary()


def _elsewhere(python: str, home: str, attribute: str) -> _Elsewhere:
    script = functions.script_of(home)
    key = python, os.getcwd(), home, attribute, script and script.is_file() and script.read_bytes()
    if (found := _running.get(key)) is None or not found.process.alive:
        found = _running[key] = _Elsewhere(python, home, attribute)
    return found


class UserFunction:
    """One of the user's functions. Unless it is told where to run, it moves to an interpreter that has its packages."""

    def __init__(self, name: str, function: Function | None = None, python: str | None = None) -> None:
        self.name = name
        self._home, _, self._attribute = name.rpartition(":")
        # The interpreters that are left to try, each with how it was found. None stands for this process.
        self._places: Iterator[tuple[str | None, str]] = iter([(None, "")])
        self._how, self._tried = "", list[str]()
        self._runner: _Here | _Elsewhere
        if function is not None:
            self._places, self._runner = iter(()), _Here(function)
            self._runner.facts["source"] = functions.source_of(function)
            return
        if python:
            self._places = iter([(named_interpreter(python, "--function-python"), "--function-python")])
        else:
            self._places = chain(self._places, user_interpreters(functions.script_of(self._home)))
        self._move(f"Cannot load {self._home}", None)

    @property
    def source(self) -> str:
        """The source of its module or, for a function that was given from Python, its own."""
        return str(self._runner.facts["source"])

    @property
    def parameters(self) -> list[str]:
        return list(self._runner.facts["parameters"])

    @property
    def notes(self) -> list[Note]:
        python = self._runner.python
        return [Note("function-python", f"{self.name} runs in {python} ({self._how}).")] if python else []

    def __call__(self, subject: str, *arguments: object) -> Any:
        first = None
        while True:
            try:
                value = self._runner.call(arguments)
            except _Failed as failed:
                problem = f"{self.name} failed on {subject}"
                if not failed.lacks_module or is_from_python(self.name):
                    where = f" in {python}" if (python := self._runner.python) else ""
                    raise Refusal(f"{problem}{where}: {failed}", "Fix the function.") from failed.__cause__
                first = first or failed
                self._tried += [f"{python} ({failed})"] if (python := self._runner.python) else []
                self._move(problem, first)
            else:
                # A metric is first called after the run's notes were gathered.
                for note in self.notes if first else ():
                    logging.getLogger("edgeproof").warning("note: %s", note.message)
                return value

    def _move(self, problem: str, first: _Failed | None) -> None:
        """Load the function in the next interpreter that has what it imports. `first` is what has gone wrong so far."""
        for python, how in self._places:
            self._how = how
            try:
                self._runner = _elsewhere(python, self._home, self._attribute) if python else self._load_here()
            except _Failed as failed:
                if failed.others is not None:
                    missing_name = f"{self._home} has no function {self._attribute}."
                    raise Refusal(missing_name, suggest(self._attribute, failed.others)) from None
                if not failed.lacks_module:
                    where = f" in {python}" if python else ""
                    fix = OTHER_PYTHON if python else "Check the name, and that Python runs it."
                    raise Refusal(f"{problem}{where}: {failed}", fix) from failed.__cause__
                first = first or failed
                self._tried += [f"{python} ({failed})"] if python else []
            else:
                return
        if self._how == "--function-python":
            fix = "Install what is missing there, NumPy too, or name another interpreter with --function-python."
            raise Refusal(f"{problem} in {self._tried[-1]}.", fix)
        also = f" Nor does it run in {listing(self._tried)}." if self._tried else ""
        raise Refusal(
            f"{problem}: {first}.{also}",
            "Check the name, or give the environment that has its packages with --function-python PATH.",
        )

    def _load_here(self) -> _Here:
        with _user_code():
            return _Here(functions.load(self._home, self._attribute), functions.script_of(self._home))


def _interpreter_in(folder: str) -> str | None:
    places = ("bin/python", "bin/python3", "Scripts/python.exe", "python.exe", "python", "python3")
    return next(filter(os.path.isfile, (os.path.abspath(os.path.join(folder, place)) for place in places)), None)


def named_interpreter(named: str, setting: str) -> str:
    path = os.path.expanduser(named)
    found = _interpreter_in(path) if os.path.isdir(path) else path if os.path.isfile(path) else shutil.which(path)
    if found is None:
        raise Refusal(
            f"{setting} {named} is no Python interpreter, nor an environment with one.",
            "Give a path such as .venv or .venv/bin/python.",
        )
    # Links are not followed: a virtual environment's interpreter is one, and finds its packages by its own path.
    return os.path.abspath(found)


def user_interpreters(script: Path | None) -> Iterator[tuple[str, str]]:
    """Yield the interpreters that the user may work with, other than ours, each with how it was found."""
    found = [
        (_interpreter_in(folder), f"from {variable}")
        for variable in ("VIRTUAL_ENV", "CONDA_PREFIX")
        if (folder := os.environ.get(variable))
    ]
    homes = [*([(str(script.parent), "beside the script")] if script else []), (os.getcwd(), "in the working folder")]
    found += [(_interpreter_in(os.path.join(home, name)), how) for home, how in homes for name in (".venv", "venv")]
    found += [(shutil.which(name), "on PATH") for name in ("python", "python3")]
    seen = {os.path.realpath(os.path.dirname(sys.executable))}
    for python, how in found:
        if python and (place := os.path.realpath(os.path.dirname(python))) not in seen:
            seen.add(place)
            yield os.path.abspath(python), how


def load_function(name: str | None, given: Mapping[str, Function], python: str | None = None) -> UserFunction | None:
    """Load the user's function that `name` refers to, in the interpreter or environment `python` if there is one.

    `given` has the functions that came through the API, by the names that stand for them in the plan.
    """
    if name is None:
        return None
    home, _, attribute = name.rpartition(":")
    if name not in given and not (home and attribute.isidentifier()):
        raise Refusal(f"{name!r} does not name a function.", "Write FILE.py:NAME or MODULE:NAME.")
    return UserFunction(name, given.get(name), python)


# The optional packages that the command itself imports. A runtime's module names its own.

PACKAGES = {
    "app": ("starlette", "uvicorn"),
    "audio": ("av",),
    "lab": ("cloudpickle", "distributed"),
    "text": ("tokenizers",),
    "video": ("av",),
}


def require_extra(module: str, extra: str, purpose: str) -> Any:
    """Import an optional package, or refuse with the command that installs it."""
    try:
        return import_module(module)
    except ImportError as error:
        raise Refusal(
            f"{purpose} needs edgeproof's extra `{extra}` ({error}).", missing.packages(*PACKAGES[extra])
        ) from None
