"""Code from elsewhere: plug-ins, optional packages, and the user's own functions."""

import contextlib
import importlib
import importlib.util
import pkgutil
import sys
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass
from importlib import import_module
from importlib.metadata import distributions
from pathlib import Path
from typing import Any, TypeVar

from edgeproof.errors import Refusal, suggest
from edgeproof.worker import missing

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


@dataclass(frozen=True)
class UserFunction:
    name: str
    function: Function

    def __call__(self, subject: str, *arguments: object) -> Any:
        try:
            return self.function(*arguments)
        except Exception as error:
            raise Refusal(f"{self.name} failed on {subject}: {_describe(error)}", "Mend the function.") from error


def _describe(error: BaseException) -> str:
    step, place = error.__traceback__, ""
    # The first frame below ours is the user's.
    if step and step.tb_next and not (code := step.tb_next.tb_frame.f_code).co_filename.startswith("<"):
        place = f" ({Path(code.co_filename).name}, line {step.tb_next.tb_lineno})"
    return f"{type(error).__name__}: {error}{place}"


def name_in_plan(setting: str, function: Function) -> str:
    """Return the name that stands in a plan for a function which was given from Python."""
    return f"{FROM_PYTHON}{setting} function {getattr(function, '__name__', '')}".strip()


def is_from_python(name: object) -> bool:
    return str(name).startswith(FROM_PYTHON)


def load_function(name: str | None, given: Mapping[str, Function], python: str | None = None) -> UserFunction | None:
    """Load the user's function that `name` refers to.

    `given` has the functions that came through the API, by the names that stand for them in the plan.
    """
    if name is None:
        return None
    if name in given:
        return UserFunction(name, given[name])
    home, _, attribute = name.rpartition(":")
    if not home or not attribute.isidentifier():
        raise Refusal(f"{name!r} does not name a function.", "Write FILE.py:NAME or MODULE:NAME.")
    try:
        module = _import(home)
    except Exception as error:
        raise Refusal(f"Cannot load {home}: {_describe(error)}", "Check the name, and that Python runs it.") from error
    function = getattr(module, attribute, None)
    if not callable(function):
        others = [key for key, value in vars(module).items() if callable(value) and not key.startswith("_")]
        raise Refusal(f"{home} has no function {attribute}.", suggest(attribute, others))
    return UserFunction(name, function)


def _import(home: str) -> Any:
    file = Path(home if home.endswith(".py") else home + ".py")
    if not home.endswith(".py") and not file.is_file():
        return importlib.import_module(home)
    spec = importlib.util.spec_from_file_location(f"edgeproof_user_{file.stem}", file)
    assert spec is not None and spec.loader is not None
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    # Let the file import its neighbours, as a script can.
    sys.path.insert(0, str(file.absolute().parent))
    try:
        spec.loader.exec_module(module)
    finally:
        sys.path.remove(str(file.absolute().parent))
    return module


# The optional packages that the command itself imports. A runtime's module names its own.

PACKAGES = {
    "app": ("starlette", "uvicorn"),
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
