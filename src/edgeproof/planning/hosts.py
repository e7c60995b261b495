"""Read a hosts file, which has a [[host]] table for each board, and choose the hosts that the settings name."""

import re
from collections import Counter
from collections.abc import Mapping
from typing import Any, NamedTuple

from msgspec.structs import replace

from edgeproof.errors import Refusal, require_version, suggest
from edgeproof.hosts.ssh import read_address
from edgeproof.planning import routes
from edgeproof.planning.plan_file import parse_toml
from edgeproof.schema import values
from edgeproof.schema.plan import LOCAL, Place

VERSION = 1
MOST_HOSTS = 1000
READERS: dict[str, Any] = {
    "address": values.text,
    "name": values.text,
    "tags": values.tags,
    "python": values.text,
    "on": values.texts,
}
OTHER_NAMES = {"hosts": "host", "tag": "tags", "routes": "on"}
EXAMPLE = 'Add a table [[host]] with address = "pi@raspberrypi" for each board.'


class Entry(NamedTuple):
    place: Place
    tags: tuple[str, ...]


def read_hosts(path: str) -> list[Entry]:
    written = parse_toml(path)
    require_version(path, written.get("version", VERSION), VERSION)
    tables = _keys(written, ["version", "host"], path).get("host")
    tables = [tables] if isinstance(tables, dict) else tables
    if not isinstance(tables, list) or not tables or not all(isinstance(table, dict) for table in tables):
        raise Refusal(f"{path} has no hosts.", EXAMPLE)
    if len(tables) > MOST_HOSTS:
        raise Refusal(f"{path} has {len(tables):,} hosts; the limit is {MOST_HOSTS:,}.", "Split it.")
    entries = [_entry(table, f"{path}, host {number}") for number, table in enumerate(tables, 1)]
    name, count = Counter(str(entry.place).casefold() for entry in entries).most_common(1)[0]
    if count > 1:
        raise Refusal(f"{path} has {count} hosts called {name}.", "Give each a name of its own.")
    return entries


def _keys(table: Mapping[str, object], known: list[str], where: str) -> dict[str, object]:
    found: dict[str, object] = {}
    for written, value in table.items():
        key = OTHER_NAMES.get(plain := written.strip().lower(), plain)
        if key not in known:
            fix = EXAMPLE if key in READERS else suggest(key, known)
            raise Refusal(f"{where} has the unknown key {written!r}.", fix)
        if key in found:
            raise Refusal(f"{where} gives {key} twice.", "Keep one.")
        found[key] = value
    return found


def _entry(table: Mapping[str, object], where: str) -> Entry:
    read = {}
    for key, value in _keys(table, list(READERS), where).items():
        try:
            read[key] = READERS[key](value.strip() if isinstance(value, str) else value)
        except values.Unreadable:
            raise Refusal(f"{where}: {key} cannot be {str(value)[:80]!r}.", "Give it as text, in quotes.") from None
    if "address" not in read:
        raise Refusal(f"{where} has no address.", EXAMPLE)
    try:
        place = Place(read_address(read["address"])[0], read.get("name"), read.get("python"), read.get("on", ()))
        for route in place.routes:
            routes.parse_route(route)
    except Refusal as refusal:
        raise Refusal(f"{where}: {refusal.problem}", refusal.fix) from None
    if LOCAL in (place.name, place.address):
        raise Refusal(f"{where} is called {LOCAL}, which is this machine.", f"Leave it out, and add --host {LOCAL}.")
    # A name is also a Dask resource, and `dask worker` splits those at spaces, commas and equals signs.
    if place.name and not re.fullmatch(r"[\w.-]{1,64}", place.name):
        raise Refusal(f"{where} cannot be called {place.name[:80]!r}.", "Use letters, digits, dots and dashes.")
    return Entry(place, tuple(tag.casefold() for tag in read.get("tags", ())))


def places_of(settings: Mapping[str, Any]) -> list[Place | None]:
    """Return the hosts that the settings choose. None stands for this machine."""
    file, tags, python = settings.get("hosts"), settings.get("tag", ()), settings.get("host_python")
    if tags and not file:
        raise Refusal("--tag chooses among the hosts of a file, and none is given.", "Add --hosts FILE.")
    entries = read_hosts(file) if file else []
    places = [_named(each.strip(), entries) for each in settings.get("host", ())]
    places += [place for tag in tags for place in _tagged(tag, entries, str(file))]
    places = places or [entry.place for entry in entries] or [None]
    if python and not any(places):
        raise Refusal("--host-python is the interpreter on a board, and no --host is given.", "Add --host NAME.")
    return list(dict.fromkeys(place and replace(place, python=python or place.python) for place in places))


def one_place(settings: Mapping[str, Any], command: str) -> Place | None:
    places = places_of(settings)
    if len(places) > 1:
        raise Refusal(f"`{command}` works on one host, not {len(places)}.", "Run it once for each, with --host NAME.")
    return places[0]


def _named(word: str, entries: list[Entry]) -> Place | None:
    if word == LOCAL:
        return None
    known = [entry.place for entry in entries if str(entry.place).casefold() == word.casefold()]
    known += [entry.place for entry in entries if entry.place.address == word]
    return known[0] if known else Place(read_address(word)[0])


def _tagged(tag: str, entries: list[Entry], file: str) -> list[Place]:
    if places := [entry.place for entry in entries if tag.casefold() in entry.tags]:
        return places
    known = sorted({each for entry in entries for each in entry.tags})
    fix = suggest(tag, known) if known else 'Give its hosts some, such as tags = ["arm"].'
    raise Refusal(f"No host in {file} has the tag {tag!r}.", fix)
