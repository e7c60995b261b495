"""Fetches files into the cache, or finds them there, and reads catalogs. What is cached works without a network."""

import http.client
import json
import re
import urllib.error
import urllib.request
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path, PurePosixPath
from typing import Any
from urllib.parse import quote, unquote, urlsplit

from edgeproof.errors import Refusal, listing, suggest
from edgeproof.formats.downloads import cache
from edgeproof.formats.downloads.cache import COMMIT, SHA256, Absent, HubFile, Unreachable, beside, hub_file, is_remote
from edgeproof.formats.read import identify, sha256_of, side_files
from edgeproof.progress import Progress
from edgeproof.textfile import read_text
from edgeproof.version import __version__

TIMEOUT_SECONDS = 60
NETWORK_ERRORS = (OSError, http.client.HTTPException, ValueError)


@dataclass(frozen=True)
class Fetched:
    path: Path
    # The source with its revision resolved, so that its neighbours come from the same one.
    source: str
    revision: str | None = None


def fetch(source: str, progress: Progress, sha256: str | None = None) -> Fetched:
    """Return the local file for a path, a URL or an hf: name, downloading it unless a current copy is cached."""
    if not is_remote(source):
        if sha256 and Path(source).is_file():
            cache.require_hash(source, sha256_of(Path(source)), sha256)
        return Fetched(Path(source), source)
    source, _, pinned = source.partition("#sha256=")
    if pinned and not SHA256.fullmatch(pinned.lower()):
        raise Refusal(f"{pinned} is not a SHA-256.", "Give all 64 hexadecimal digits.")
    promised, hub = pinned.lower() or sha256, hub_file(source)
    name = _file_name(source, hub)
    known = cache.recall(source)
    known = known if known and promised in (None, known.sha256) else None
    content = promised or (known and known.sha256)
    cached = cache.find(content, name) if content else None
    settled = promised or (hub and COMMIT.fullmatch(hub.revision))
    if not (cached and settled):
        try:
            held = known if cached else None
            if hub:
                # Late, since the library takes a third of a second to import.
                from edgeproof.formats.downloads.hub import from_hub

                cached, known = from_hub(source, hub, name, promised, held, progress)
            else:
                cached, known = _from_url(source, name, promised, held, progress)
            cache.remember(known)
        except Unreachable:
            if cached is None:
                raise
    assert cached is not None
    revision = (known and known.revision) or (hub.revision if hub and COMMIT.fullmatch(hub.revision) else None)
    if hub and revision:
        source = str(replace(hub, revision=revision))
        if known:
            cache.remember(cache.Entry(cache.SCHEMA, source, known.sha256, revision))
    return Fetched(cached, source, revision)


def fetch_model(source: str, progress: Progress, sha256: str | None = None) -> Fetched:
    """Fetch a model, with the external weight files that belong beside it."""
    model = fetch(source, progress, sha256)
    if not is_remote(source):
        return model
    try:
        others = side_files(model.path, identify(model.path))
    except Refusal as refusal:
        raise Refusal(refusal.problem.replace(str(model.path), source), refusal.fix, refusal.code) from None
    if not others:
        return model
    files = {name: fetch(beside(model.source, name), progress).path for name in others}
    return replace(model, path=cache.bundle({model.path.name: model.path, **files}) / model.path.name)


def _file_name(source: str, hub: HubFile | None) -> str:
    try:
        name = PurePosixPath(hub.path if hub else unquote(urlsplit(source).path)).name
    except ValueError:
        raise Refusal(f"{source} is not a URL.", "Check its spelling.") from None
    return re.sub(r'[\\/:*?"<>|\x00-\x1f]', "_", name).lstrip(".")[-120:] or "file"


def _from_url(
    url: str, name: str, promised: str | None, known: cache.Entry | None, progress: Progress
) -> tuple[Path, cache.Entry]:
    """Download a URL unless it is unchanged since `known`, which is given only while its file is in the cache."""
    headers = {"If-None-Match": known.etag or "", "If-Modified-Since": known.modified or ""} if known else {}
    with _open(url, headers) as response:
        if response.status == 304 and known and (cached := cache.find(known.sha256, name)):
            return cached, known
        stated = response.headers.get("Content-Length", "")
        size = int(stated) if stated.isdigit() else None
        path, found = cache.add(_chunks(response, url, size, progress), name, url, promised, size)
        stamps = response.headers.get("ETag"), response.headers.get("Last-Modified")
        return path, cache.Entry(cache.SCHEMA, url, found, None, *stamps)


def _open(url: str, headers: dict[str, str]) -> Any:
    try:
        sent = {key: value for key, value in headers.items() if value} | {"User-Agent": f"edgeproof/{__version__}"}
        request = urllib.request.Request(quote(url, safe="%/:=&?~#+!$,;'@()*[]"), headers=sent)
        return urllib.request.build_opener().open(request, timeout=TIMEOUT_SECONDS)
    except urllib.error.HTTPError as error:
        if error.code == 304:
            return error
        problem = f"Cannot fetch {url}: the server says {error.code} {error.reason}."
        if error.code >= 500 or error.code == 429:
            raise Unreachable(problem, "Try again later.") from None
        raise Absent(problem, "Check its spelling.") from None
    except NETWORK_ERRORS as error:
        cause = getattr(error, "reason", error)
        raise Unreachable(f"Cannot fetch {url}: {cause}.", "It is not in the cache. Check the network.") from None


def _chunks(response: Any, source: str, size: int | None, progress: Progress) -> Iterator[bytes]:
    done = 0
    try:
        while chunk := response.read(2**20):
            done += len(chunk)
            progress(f"Fetching {source}", done / size if size else 0)
            yield chunk
        if size is not None and done < size:
            raise ValueError(f"it ended after {done:,} of {size:,} bytes")
    except NETWORK_ERRORS as error:
        raise Unreachable(f"The download of {source} broke off: {error}.", "Try again.") from None


# Catalogs: JSON files that list a publisher's variants, by id.

MOST_MIB = 16
FORMAT = 'A catalog is {"variants": [{"id": ..., "model": ..., "file": ..., "policy": ..., "sha256": ...}]}.'


@dataclass(frozen=True)
class Family:
    name: str
    # Each variant's source, the baseline first, with its SHA-256 if the catalog has one.
    variants: dict[str, str | None]


def choose(catalogs: Sequence[str], wanted: Sequence[str], progress: Progress) -> list[Family]:
    """Return the wanted models from the catalogs, each with its baseline first.

    `wanted` has variants' ids, or models' names, which stand for all their variants.
    """
    entries = merged(catalogs, progress)
    members: dict[str, list[str]] = {}
    for key, entry in entries.items():
        members.setdefault(str(entry.get("model", key)), []).append(key)
    if not wanted:
        raise Refusal("Name the variants or the models to run.", f"The catalog has: {listing(entries, 60)}.")
    chosen: list[str] = []
    for word in wanted:
        if word not in entries and word not in members:
            raise Refusal(f"The catalog has no variant or model {word!r}.", suggest(word, {**entries, **members}))
        chosen += [word] if word in entries else members[word]
    families = []
    for name in dict.fromkeys(str(entries[key].get("model", key)) for key in chosen):
        picked = [key for key in chosen if key in members[name]]
        baselines = [key for key in [*picked, *members[name]] if _is_baseline(entries[key])]
        keys = dict.fromkeys(baselines[:1] + picked)
        families.append(Family(name, {entries[key]["file"]: entries[key].get("sha256") for key in keys}))
    return families


def _is_baseline(entry: dict[str, Any]) -> bool:
    return str(entry.get("policy", entry.get("precision"))).lower() == "fp32"


def merged(catalogs: Sequence[str], progress: Progress) -> dict[str, dict[str, Any]]:
    """Return the catalogs' entries by id. A later catalog adds variants, and overrides the keys that it gives."""
    entries: dict[str, dict[str, Any]] = {}
    for catalog in catalogs:
        fetched = fetch(catalog, progress)
        for entry in _variants(catalog, read_text(fetched.path, MOST_MIB)):
            earlier = entries.get(entry["id"], {})
            if "file" in entry:
                entry["file"] = beside(fetched.source, entry["file"])
                # The earlier hash is that of the earlier file.
                earlier = earlier if earlier.get("file") == entry["file"] else {**earlier, "sha256": None}
            entries[entry["id"]] = earlier | entry
    if nowhere := [key for key, entry in entries.items() if "file" not in entry]:
        raise Refusal(f"The catalog names no file for {listing(nowhere)}.", FORMAT)
    return entries


def _variants(catalog: str, text: str) -> list[dict[str, Any]]:
    try:
        document = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise Refusal(f"{catalog} is not JSON: {error}.", FORMAT) from None
    variants = document.get("variants") if isinstance(document, dict) else None
    if not isinstance(variants, list):
        raise Refusal(f"{catalog} has no list of variants.", FORMAT)
    found = []
    for number, given in enumerate(variants, 1):
        entry = (
            {key: value for key, value in given.items() if value not in (None, "")} if isinstance(given, dict) else {}
        )
        if not all(isinstance(value, str) for value in (entry.get("id"), entry.get("file", ""))):
            raise Refusal(f"Variant {number} of {catalog} needs an id and a file, both as text.", FORMAT)
        if "sha256" in entry:
            entry["sha256"] = str(entry["sha256"]).strip().lower()
            if not SHA256.fullmatch(entry["sha256"]):
                raise Refusal(
                    f"The sha256 of {entry['id']} in {catalog} is not one.", "Give all 64 hexadecimal digits."
                )
        found.append(entry)
    return found
