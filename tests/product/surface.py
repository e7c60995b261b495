"""All that programs can rely on, as {subject: names}. `python tests/product/surface.py` prints it."""

import inspect
import re
import typing
from pathlib import Path

import msgspec
from msgspec import inspect as shapes

import edgeproof
from edgeproof.api import OF_COMPARISONS, OF_RESULTS
from edgeproof.checks.limits import limit_names
from edgeproof.checks.tasks import TASKS
from edgeproof.cli.parser import COMMANDS, parser_of
from edgeproof.formats import base as format_base
from edgeproof.formats.base import formats
from edgeproof.notes import CODES
from edgeproof.planning import routes
from edgeproof.schema.plan import CONVERT_SETTINGS, PREPROCESSING, SETTINGS
from edgeproof.schema.result import DoctorReport
from edgeproof.variants.converter import ENVIRONMENTS
from edgeproof.worker.runtimes import base

PACKAGE = Path(edgeproof.__file__).parent
MODULES = {
    ".".join(file.relative_to(PACKAGE.parent).with_suffix("").parts).removesuffix(".__init__"): file.read_text("utf-8")
    for file in sorted(PACKAGE.rglob("*.py"))
}
SOURCE = "\n".join(MODULES.values())
KEYWORDS = {
    "tune": [name for name, each in SETTINGS.items() if each.tune and name != "budget"],
    "convert": [name for name in CONVERT_SETTINGS if name != "to"],
    "accel_dump": PREPROCESSING,
}
CONVERTERS = [each.setting for each in ENVIRONMENTS.values()]
FOR_TESTS = {"EDGEPROOF_SILENCE_SECONDS", "EDGEPROOF_SYSFS"}


def described(names):
    """Those that the contract of a runtime promises."""
    promised = base.__doc__.partition("- Of `Device`")[2].partition("All else")[0]
    return [name for name in names if name in {"Device", *re.findall(r"\w+", promised)}]


def promised_of_formats(names):
    promised = re.findall(r"\w+", format_base.__doc__.partition("later releases keep:")[2])
    return sorted(name for name in names if name in promised)


def arguments(function):
    """With the place of each that can be given by position, and a `!` on each that is required."""
    for place, each in enumerate(inspect.signature(function).parameters.values()):
        if each.kind is each.VAR_KEYWORD:
            yield from KEYWORDS[function.__name__]
        elif each.kind is each.VAR_POSITIONAL:
            yield f"{place}:*"
        else:
            position = f"{place}:" * (each.kind is not each.KEYWORD_ONLY)
            yield position + each.name + "!" * (each.default is each.empty)


def flags(command):
    for action in parser_of(command)._actions:
        value = "" if action.nargs == 0 else "="
        yield from [flag + value for flag in action.option_strings] or [action.metavar]


def fields(shape, path, seen):
    """The JSON's fields and closed lists of words. A type that was listed already refers to that place."""
    if isinstance(shape, shapes.StructType):
        if (first := seen.setdefault(shape.cls, path)) != path:
            yield path, ["=" + first.replace(" ", ":")]
            return
        yield path, [field.encode_name for field in shape.fields]
        for field in shape.fields:
            yield from fields(field.type, f"{path}.{field.encode_name}", seen)
    elif isinstance(shape, shapes.LiteralType):
        yield f"{path} words", list(map(str, shape.values))
    elif isinstance(shape, shapes.UnionType):
        for each in shape.types:
            yield from fields(each, path, seen)
    elif inner := getattr(shape, "item_type", None) or getattr(shape, "value_type", None):
        yield from fields(inner, path, seen)


def surface():
    functions = {n: f for n in edgeproof.__all__ if inspect.isfunction(f := getattr(edgeproof, n))}
    found = {"names": edgeproof.__all__}
    found |= {f"function {name}": list(arguments(function)) for name, function in functions.items()}
    found |= {f"command {command}": list(flags(command)) for command in COMMANDS}
    for name in routes.route_names():
        runtime, device = name.split(":")
        found[f"route {name}"] = ["threads", "python", *routes.runtimes()[runtime].devices[device].options]
    found |= {
        "plan keys": list(SETTINGS),
        "tasks": list(TASKS),
        "limits": list(limit_names(None)),
        "formats of a result": list(OF_RESULTS),
        "formats of a comparison": list(OF_COMPARISONS),
        "schemas": sorted(set(re.findall(r'"(edgeproof\.[a-z-]+/\d+)"', SOURCE))),
        "environment": sorted({*re.findall(r'"(EDGEPROOF_[A-Z_]+)"', SOURCE), *CONVERTERS} - FOR_TESTS),
        "note codes": sorted(CODES),
        "format base": promised_of_formats(vars(format_base).keys() - {"suffixes"}),
        "format Format": promised_of_formats({*vars(format_base.Format), *format_base.Format.__annotations__}),
        "runtime base": described(vars(base)),
        "runtime Device": described(base.Device._fields),
        "runtime Session": described(vars(base.Session)),
    }
    returned = [typing.get_type_hints(f)["return"] for f in (functions["run"], *functions.values())]
    returned.append(DoctorReport)  # It is written, not returned.
    seen = {}
    for kind in dict.fromkeys(kind for kind in returned if issubclass(kind, msgspec.Struct)):
        schema = next(field.default for field in msgspec.structs.fields(kind) if field.name == "schema")
        if kind not in seen:
            # A later version of a format keeps the fields of the first, and so its lines.
            name = schema.removeprefix("edgeproof.").partition("/")[0]
            found |= fields(shapes.type_info(kind), f"json {name}/1", seen)
    found["json model/1.format words"] = list(formats().known)
    return found


if __name__ == "__main__":
    for subject, names in surface().items():
        print(f"{subject}: {' '.join(names)}")
