"""How a setting is declared. The declarations themselves are on the fields of the plan."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any, Literal, get_type_hints

from msgspec import Struct

Section = Literal["routes", "hosts", "inputs", "variants", "checks", "timing", "loads"]
# "samples" may be NAME=PATH, "function" is FILE.py:NAME, and "labels" may be the word `folders`. A "live" file is
# still being written during the run. A "local" one is used only where the command runs.
PathKind = Literal["file", "samples", "function", "labels", "tokenizer", "live", "local"]


@dataclass(frozen=True)
class Setting:
    """One setting: a flag, an argument of `run`, a key of a plan file and a field of the plan."""

    # Parses a value from the command line, TOML or Python. It raises `Unreadable`.
    read: Callable[[Any], object]
    # None for a switch.
    metavar: str | None
    help: str
    # Whether the flag takes one value, may be repeated, or also takes several values at once.
    count: Literal["one", "repeated", "several"] = "one"
    # Set where the value names files.
    path: PathKind | None = None
    # Whether `tune` takes it.
    tune: bool = True
    # Whether an anonymous record keeps it.
    public: bool = False
    # Whether its value may start with a minus sign.
    signed: bool = False
    # These default to the field's name, the name as a flag, and the section of the field's struct.
    name: str = ""
    flag: str = ""
    section: Section | None = None
    # The struct and the field that hold it.
    owner: type[Struct] = Struct
    field: str = ""


def declared_on(owner: type[Struct], section: Section | None = None) -> Iterator[Setting]:
    """Yield the settings on a struct's fields, with their defaults filled in."""
    for field, annotation in get_type_hints(owner, include_extras=True).items():
        for each in getattr(annotation, "__metadata__", ()):
            if isinstance(each, Setting):
                name = each.name or field
                flag = each.flag or "--" + name.replace("_", "-")
                yield replace(each, name=name, flag=flag, section=each.section or section, owner=owner, field=field)
