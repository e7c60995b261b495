"""Remove what identifies its owner from a record, and from free text such as a driver's log.

Free text can hold anything, so a record keeps only known text.
"""

import ipaddress
import re
from collections.abc import Iterable, Iterator
from functools import cache
from pathlib import PureWindowsPath
from typing import Any, TypeVar

from msgspec import Struct, inspect
from msgspec.structs import replace

from edgeproof.analysis.naming import bare_source, group_name
from edgeproof.notes import CODES, Note
from edgeproof.schema import performance, plan, record, result
from edgeproof.schema.performance import Placement
from edgeproof.schema.plan import (
    LOCAL,
    PATH_OPTIONS,
    SETTINGS,
    Checking,
    GroupPlan,
    Route,
    Timing,
    settings_of,
    with_settings,
)
from edgeproof.schema.record import (
    Answered,
    Changed,
    Compared,
    Driven,
    Event,
    Failed,
    GroupRecord,
    Noted,
    Observations,
    Opened,
    Profiled,
    Record,
    Referenced,
    Tuned,
    VariantRecord,
    Verified,
)
from edgeproof.schema.result import Machine

# The events and the text that an anonymous record may hold. All else is dropped.
# A test fails until each new event, and each new field that can hold text, is listed here.
# Each setting declares for itself whether it is public.

HIDDEN = "hidden"
# For each event and each struct with text, the fields whose text stays. It is our own wording, a name inside the
# model, or has been rewritten by this module.
KEPT: dict[type[Struct], str] = {
    record.Header: "schema version created",
    record.GroupRecord: "name host data",
    record.VariantRecord: "path format precision hashes inputs revision plain plain_sha256 recipe",
    record.Skipped: "path message",
    plan.GroupPlan: "variants name",
    plan.Checking: "metric",
    plan.Route: "runtime device python options",
    result.Machine: "system architecture cpu python",
    Note: "code message",
    record.Opened: "runtime python outputs",
    performance.Placement: (
        "device left_over precision kernels reason api browser features untimed cache build_features"
    ),
    performance.Operator: "type name",
    performance.Stretch: "first",
    record.Failed: "message",
    record.Noted: "",
    record.Referenced: "kernels",
    record.Randomized: "operators",
    record.Tasked: "task outputs reading",
    record.Labelled: "names",
    record.Answered: "changed",
    record.Scored: "metrics",
    record.Changed: "",
    result.ChangedAnswer: "name",
    record.Located: "",
    result.Divergence: "against",
    result.LayerError: "type tensor",
    record.Compared: "",
    record.Observations: "outputs task readings",
    record.Counted: "declined",
    performance.EngineLayer: "type shape",
    record.Checked: "",
    record.Loaded: "",
    record.Sampled: "",
    record.Stepped: "states",
    record.Prompted: "",
    record.Forced: "fault",
    record.Tokenized: "",
    record.Deepened: "",
    record.Block: "phases_ns",
    record.Verified: "",
    record.Memory: "",
    record.Conditions: "throttled",
    record.SetEnded: "",
    record.Profiled: "",
    record.Kernel: "type name device kernel",
    record.Driven: "throttled watts unreadable",
    record.Tuned: "goal",
    record.HandedOver: "variants",
    result.Search: "untried",
    result.Tried: "variant route outcome detail",
    result.Offer: "kind variant route",
    result.AccuracyCost: "metric",
    record.GroupEnded: "",
}
# What is known to be private. It is treated like what is not known; listing it only records the decision.
PRIVATE_EVENTS = (record.Shown, record.Continued)
PRIVATE: dict[type[Struct], str] = {
    record.Header: "directory",
    record.Sampled: "names",
    record.Tuned: "remarks setbacks",
    record.HandedOver: "remarks",
    plan.GroupPlan: "hashes recipes ruled_out",
    plan.Place: "address name python routes",
    result.Machine: "cpu_features governor board",
    result.ChangedAnswer: "baseline answer label",
}
WITHOUT_TEXT = (inspect.IntType, inspect.FloatType, inspect.BoolType, inspect.NoneType, inspect.LiteralType)

T = TypeVar("T")


def with_known_text(value: T) -> T:
    """Return a copy in which every field of text that `KEPT` does not list is blank, at any depth."""
    if isinstance(value, Struct):
        blanked = {field.name: _blank(field) for field in _unlisted(type(value))}
        inner = {name: with_known_text(getattr(value, name)) for name in _holding_structs(type(value))}
        return replace(value, **(inner | blanked))
    if isinstance(value, dict):
        return {key: with_known_text(each) for key, each in value.items()}  # type: ignore[return-value]
    if isinstance(value, list | tuple):
        return type(value)(map(with_known_text, value))
    return value


def leaves(kind: inspect.Type) -> Iterator[inspect.Type]:
    """Yield the plain types and the structs inside unions and containers."""
    inner = [*getattr(kind, "types", ()), *getattr(kind, "item_types", ())]
    inner += [getattr(kind, name) for name in ("type", "item_type", "key_type", "value_type") if hasattr(kind, name)]
    if not inner:
        yield kind
    for each in inner:
        yield from leaves(each)


def fields_of(struct: type[Struct]) -> tuple[inspect.Field, ...]:
    described = inspect.type_info(struct)
    assert isinstance(described, inspect.StructType)
    return described.fields


def can_hold_text(field: inspect.Field) -> bool:
    """Return whether a field can hold text itself. The structs inside it are looked at on their own."""
    return not all(isinstance(each, (*WITHOUT_TEXT, inspect.StructType)) for each in leaves(field.type))


@cache
def _unlisted(struct: type[Struct]) -> list[inspect.Field]:
    public = [each.field for each in plan.SETTINGS.values() if each.owner is struct and each.public]
    kept = [*KEPT.get(struct, "").split(), *public]
    return [each for each in fields_of(struct) if can_hold_text(each) and each.name not in kept]


@cache
def _holding_structs(struct: type[Struct]) -> list[str]:
    return [f.name for f in fields_of(struct) if any(isinstance(each, inspect.StructType) for each in leaves(f.type))]


def _blank(field: inspect.Field) -> Any:
    if not field.required:
        return field.default_factory() if callable(field.default_factory) else field.default
    return _empty(field.type)


def _empty(kind: inspect.Type) -> Any:
    match kind:
        case inspect.UnionType():
            return None if kind.includes_none else _empty(kind.types[0])
        case inspect.DictType():
            return {}
        case inspect.ListType():
            return []
        case inspect.VarTupleType():
            return ()
        case inspect.TupleType():
            return tuple(map(_empty, kind.item_types))
        case inspect.IntType() | inspect.FloatType():
            return 0
    return HIDDEN


LEFT_OUT = "The details are left out of an anonymous report."
# Settings that may name a place, a person or a device.
PRIVATE_OPTION = re.compile(
    r"lib|path|dir|file|cache|host|addr|url|user|key|token|secret|pass|serial|function|browser|uio|buffer|root", re.I
)
CPU_DEVICES = ("CPU", "XNNPACK", "builtin", "reference", "WebAssembly")


def anonymized(record: Record) -> Record:
    header = record.header
    if header.anonymous:
        return record
    hidden: dict[str, str] = {}
    devices = {e.row: _device(e.placement) for e in record.events if isinstance(e, Opened)}
    boards = list(dict.fromkeys(group.host for group in header.groups if group.host != LOCAL))
    groups = [_group(group, plan, boards) for group, plan in zip(header.groups, header.plan.groups, strict=True)]
    header = replace(
        header,
        anonymous=True,
        machine=_machine(header.machine),
        plan=replace(header.plan, groups=tuple(map(_plan, header.plan.groups, groups))),
        groups=groups,
        candidates={k: replace(c, route=_route(c.route, hidden)) for k, c in header.candidates.items()},
        skipped=[replace(each, path=_file(each.path), message=LEFT_OUT) for each in header.skipped],
    )
    events = [with_known_text(_event(e, devices, hidden)) for e in record.events if type(e) in KEPT]
    return Record(record.folder, with_known_text(header), events)


def anonymous_routes(routes: Iterable[Route]) -> tuple[list[Route], list[str]]:
    """Return the routes as an anonymous record has them, and the values that were hidden."""
    hidden: dict[str, str] = {}
    return [_route(route, hidden) for route in routes], list(hidden)


def _machine(machine: Machine) -> Machine:
    return Machine(machine.system.split(" ")[0], "", "a CPU", [], machine.cores, None, None, machine.python)


def _file(path: str) -> str:
    return PureWindowsPath(bare_source(path)).name


def _note(note: Note) -> Note:
    known = CODES.get(note.code)
    if known is None or known.shared == "code":
        return Note(note.code, f"{note.code}: {LEFT_OUT}")
    return note if known.shared == "message" else Note(note.code, known.meaning)


def _variant(variant: VariantRecord) -> VariantRecord:
    described = (re.search(r" ([\d(][\dx().]*|scalar) [a-z]+\d*(,.*|$)", text) for text in variant.inputs)
    return replace(
        variant,
        path=_file(variant.path),
        recipe=variant.recipe and LEFT_OUT,
        plain=variant.plain and _file(variant.plain),
        inputs=[f"input {k}{found[0] if found else ''}" for k, found in enumerate(described, 1)],
    )


def _group(group: GroupRecord, plan: GroupPlan, boards: list[str]) -> GroupRecord:
    # A name that was worked out from the paths may be a folder's.
    derived = not plan.name or plan.name.startswith(group_name(plan.variants))
    name = group_name([_file(path) for path in plan.variants]) if derived else group.name
    variants, notes = list(map(_variant, group.variants)), list(map(_note, group.notes))
    host = LOCAL if group.host == LOCAL else f"board {boards.index(group.host) + 1}"
    machine = group.machine and _machine(group.machine)
    return replace(group, name=name, host=host, machine=machine, variants=variants, notes=notes)


def _plan(plan: GroupPlan, group: GroupRecord) -> GroupPlan:
    """Keep the public settings, which are all that analysis reads."""
    bare = GroupPlan(
        tuple(map(_file, plan.variants)),
        name=group.name,
        checking=Checking(metric=plan.checking.metric and HIDDEN, across_variants=plan.checking.across_variants),
        timing=Timing(survey=plan.timing.survey, rounds=plan.timing.rounds),
        fitted=plan.fitted,
    )
    return with_settings(bare, {name: value for name, value in settings_of(plan).items() if SETTINGS[name].public})


def _route(route: Route, hidden: dict[str, str]) -> Route:
    """Return a route with numbered placeholders for its private values, so that different routes still differ."""

    def hide(value: str) -> str:
        return hidden.setdefault(value, f"{HIDDEN}{len(hidden) + 1}")

    def private(key: str, value: str) -> bool:
        named = (key in PATH_OPTIONS or PRIVATE_OPTION.search(key)) and (key, value) != ("browser", "link")
        return bool(named or not re.fullmatch(r"[\w:+-]*|[\d.]+", value))

    options = {key: hide(value) if private(key, value) else value for key, value in route.options.items()}
    return replace(route, python=route.python and hide(route.python), options=options)


def _device(placement: Placement) -> str | None:
    if placement.device in (None, *CPU_DEVICES):
        return placement.device
    return "accelerator" if placement.accelerator else "CPU"


def _event(event: Event, devices: dict[int, str | None], hidden: dict[str, str]) -> Event:
    match event:
        case Opened(placement=placement):
            bare = replace(
                placement,
                device=devices[event.row],
                api=placement.api and re.split(" on |,| \\d", placement.api)[0],
                browser=placement.browser and "a browser",
                features=[feature for feature in placement.features if feature == "shader-f16"],
                reason=placement.reason and LEFT_OUT,
                memory_before_mb=None,
                memory_after_mb=None,
            )
            return replace(event, placement=bare)
        case Referenced(route=Route() as route):
            return replace(event, route=_route(route, hidden))
        case Profiled():
            there = devices.get(event.row) or HIDDEN
            return replace(
                event, kernels=[k if k.device in CPU_DEVICES else replace(k, device=there) for k in event.kernels]
            )
        case Tuned(search=search):
            tried = [replace(each, route=each.route.partition(",")[0], detail="") for each in search.tried]
            offers = [replace(each, route=each.route.partition(",")[0]) for each in search.offers]
            return replace(event, search=replace(search, tried=tried, offers=offers))
        case Driven():
            return replace(event, unreadable=["A meter"] if event.unreadable else [])
        case Failed():
            return replace(event, message=LEFT_OUT)
        case Noted():
            return replace(event, note=_note(event.note))
        case Answered():
            return replace(event, changed={sample: f"sample {sample + 1}" for sample in event.changed})
        case Changed():
            return replace(event, answers=[replace(each, name=f"sample {each.sample + 1}") for each in event.answers])
        case Compared(observations=seen) | Verified(observations=Observations() as seen):
            return replace(event, observations=replace(seen, faults=list(map(_note, seen.faults))))
    return event


# Taking what identifies a person or a machine out of free text, such as a driver's log.
# First go the values that are known from the machines themselves, and then whatever has the form of such a value.

# The names that systems and boards come with. They tell of nobody, and are also words that a report needs.
STOCK_NAMES = {
    *("root", "user", "admin", "default", "localhost", "localdomain", "local", "lan", "home", "linux", "board"),
    *("ubuntu", "debian", "fedora", "pi", "raspberrypi", "nvidia", "jetson", "tegra", "orin", "nano", "mendel"),
    *("coral", "xilinx", "petalinux", "kria", "intel", "amd", "arm", "cpu", "gpu", "npu", "dpu", "edgeproof"),
}
# Shorter names count only as whole words, and shorter ids not at all: a number such as 1 is in every line.
LONG_NAME, SHORTEST_ID = 6, 6
# Stands for a known folder until the path that starts with it is taken out whole.
FOLDER = "/~"
# A rare letter stands for a mark's brackets until the end, so that the mark splits no path or address.
BRACKET = "\u01c2"
SYSTEM_PATH = re.compile(r"/(usr|lib|lib64|bin|sbin|etc|sys|proc|dev(?!/(serial|disk|shm)))(/|$)")
CODE_FILE = re.compile(r"[\w.+-]+\.(so[\d.]*|dll|dylib|py|c|cc|cpp|cu|h|hpp|js|wasm)|python[\d.]*")
PATH_END = r"""[^\s"'`<>|,;:()\[\]{}]"""
PATH = re.compile(
    rf"(?<![\w>)*/.])(?:[A-Za-z]:[\\/]|\\\\|~\w*/|\.{{0,2}}/+(?=[\w~.])){PATH_END}*"
    rf"|(?<![\w.+/-])[\w.+-]+/{PATH_END}*\.[A-Za-z]+[\d.]*(?!{PATH_END})"
)
URL = re.compile(r"""(?<![a-z])[a-z]{2,12}://[^\s"'<>]+""", re.I)
IPV4 = re.compile(r"(?<![\w.])(?<!version )(?<!version: )\d{1,3}(?:\.\d{1,3}){3}(?!\w|\.\d)", re.I)
IPV6 = re.compile(r"(?<!\w)(?:[0-9a-f]{0,4}:){2,7}[0-9a-f]{1,4}(?:%\w+)?(?!\w)", re.I)
SECRET_WORDS = r"serial(?:[ _-]?(?:number|num|no))?|s/n|sn|uuid|luid|ecid|token|secret|passw(?:or)?d|api[ _-]?key"
FORMS = [
    (re.compile(pattern), replacement)
    for pattern, replacement in (
        (rf"""(?i)(?<![a-z])((?:{SECRET_WORDS})["']?[ \t]*[:=#][ \t]*["']?)[^\s"',;]+""", r"\1<id>"),
        (r"(?i)\b(serial(?: number)? |s/n |bearer )(?=[^\s,;]*\d)[^\s,;]+", r"\1<id>"),
        (r"\b(?:hf_|gh[pousr]_|github_pat_|glpat-|sk-|xox\w-|AKIA|eyJ)[\w.-]{16,}", "<id>"),
        # Not a node of a device tree, such as gpu@17000000, nor a symbol's version.
        (r"(?<![\w.+-])[\w.+-]+@(?![0-9a-f]*\d[0-9a-f]*(?![\w.-])|GLIBC|CXXABI)[\w-]+(?:\.[\w-]+)*", "<address>"),
        (r"(?i)(?<![0-9a-f])[0-9a-f]{2}([:-])(?:[0-9a-f]{2}\1){4}[0-9a-f]{2}(?![0-9a-f])", "<address>"),
        (r"(?i)(?<![\w.-])(?:[\w-]+\.)+(?:local|lan|home|internal|corp|com|net|org|edu|io)\b(?![.-]\w)", "<host>"),
        (r"(?i)[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12}", "<id>"),
        # Not after 0x, as a DPU's fingerprint is.
        (r"(?i)(?<![0-9a-z])(?=\d*[a-f])[0-9a-f]{16,}(?![0-9a-z])", "<id>"),
    )
]


class Secrets(Struct, frozen=True):
    users: list[str]
    hosts: list[str]
    folders: list[str]
    ids: list[str]


class Redactor:
    def __init__(self, known: Iterable[Secrets]) -> None:
        found: dict[str, tuple[int, str]] = {}
        for secrets in known:
            for names, mark in ((secrets.users, "<user>"), (secrets.hosts, "<host>")):
                for name in names:
                    if len(name) > 1 and name.lower() not in STOCK_NAMES:
                        found[_name_pattern(name)] = len(name), mark
            for folder in (each.rstrip("/\\") for each in secrets.folders):
                if re.search(r"[/\\]\S", folder) and not SYSTEM_PATH.match(folder):
                    found[rf"(?<![\w.-]){re.escape(folder)}(?![\w-])"] = len(folder), FOLDER
            for value in (line.strip() for each in secrets.ids for line in each.splitlines()):
                # A USB controller gives its place on the bus as its serial number.
                if len(value) >= SHORTEST_ID and not re.fullmatch(r"0+|0000:\w\w:\w\w\.\d", value):
                    found[re.escape(value)] = len(value), "<id>"
        # In one pass and the longest first, so that a name inside a token does not spare the rest of it.
        ordered = sorted(found, key=lambda pattern: -found[pattern][0])
        self._marks = [found[pattern][1] for pattern in ordered]
        self._known = re.compile("|".join(f"({pattern})" for pattern in ordered) or "(?!)", re.I)

    def __call__(self, text: str, is_version: bool = False) -> str:
        """Return the text redacted. `is_version` keeps a version of four numbers, which looks like an IP address."""
        text = URL.sub("<address>", text)
        text = self._known.sub(lambda found: _unbracketed(self._marks[(found.lastindex or 1) - 1]), text)
        text = PATH.sub(_path, text)
        for pattern, replacement in FORMS:
            text = pattern.sub(replacement, text)
        text = IPV6.sub(_address, text if is_version else IPV4.sub(_address, text))
        return re.sub(f"{BRACKET}([a-z]+){BRACKET}", r"<\1>", text)


def _unbracketed(mark: str) -> str:
    return re.sub("[<>]", BRACKET, mark)


def _name_pattern(name: str) -> str:
    return re.escape(name) if len(name) >= LONG_NAME else rf"(?<![^\W\d_]){re.escape(name)}(?![^\W\d_])"


def _path(found: re.Match[str]) -> str:
    """Keep a system's path, and of any other only the name of a library or a source file."""
    path = found[0].rstrip(".")
    if SYSTEM_PATH.match(path) and ".." not in path and FOLDER not in path:
        return found[0]
    name = re.split(r"[\\/]", path)[-1]
    return (f"<path>/{name}" if CODE_FILE.fullmatch(name) else "<path>") + found[0][len(path) :]


def _address(found: re.Match[str]) -> str:
    try:
        ipaddress.ip_address(found[0])
    except ValueError:
        return found[0]
    # C++ has names such as Add::Add.
    return "<address>" if re.search(r"\d", found[0]) else found[0]
