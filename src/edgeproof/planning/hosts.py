"""The hosts that a run's settings name."""

from collections.abc import Mapping
from typing import Any

from msgspec.structs import replace

from edgeproof.errors import Refusal, suggest
from edgeproof.hosts.ssh import read_address
from edgeproof.plan import LOCAL, Place
from edgeproof.planning.hosts_file import Entry, read_hosts


def places_of(settings: Mapping[str, Any]) -> list[Place | None]:
    """None is this machine."""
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
