"""Gets a file into the cache, or finds it there. What is cached works without a network."""

import http.client
import os
import re
import urllib.error
import urllib.request
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path, PurePosixPath
from typing import Any
from urllib.parse import quote, unquote, urlsplit

from edgeproof.errors import Refusal
from edgeproof.models.diagnosis import identify
from edgeproof.models.read import sha256_of, side_files
from edgeproof.progress import Progress
from edgeproof.sources import cache
from edgeproof.sources.address import HubFile, beside, hub_file, is_remote
from edgeproof.version import __version__

TIMEOUT_SECONDS = 60
SHA256, COMMIT = re.compile(r"[0-9a-f]{64}"), re.compile(r"[0-9a-f]{40}")
NETWORK_ERRORS = (OSError, http.client.HTTPException, ValueError)


@dataclass(frozen=True)
class Fetched:
    path: Path
    # The source with its revision resolved, so that its neighbours come from the same one.
    source: str
    revision: str | None = None


class Absent(Refusal):
    """The server has no such file."""


class Unreachable(Refusal):
    pass


def fetch(source: str, progress: Progress, sha256: str | None = None) -> Fetched:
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
            cached, known = _refresh(source, hub, name, promised, known if cached else None, progress)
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
    """With the files of weights that belong beside it."""
    model = fetch(source, progress, sha256)
    if not is_remote(source):
        return model
    try:
        others = side_files(model.path, identify(model.path))
    except Refusal as refusal:
        raise Refusal(refusal.problem.replace(str(model.path), source), refusal.fix) from None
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


def _refresh(
    source: str, hub: HubFile | None, name: str, promised: str | None, known: cache.Entry | None, progress: Progress
) -> tuple[Path, cache.Entry]:
    """`known` is given only while its file is in the cache."""
    revision, url, headers = None, source, {}
    if hub:
        revision, content = _resolve(source, hub)
        if content:
            cache.require_hash(source, content, promised)
        promised = promised or content or (known.sha256 if known and revision and known.revision == revision else None)
        if promised and (cached := cache.find(promised, name)):
            return cached, cache.Entry(cache.SCHEMA, source, promised, revision)
        url = replace(hub, revision=revision or hub.revision).url
    elif known:
        headers = {"If-None-Match": known.etag or "", "If-Modified-Since": known.modified or ""}
    with _open(source, url, "GET", headers, hub is not None) as response:
        if response.status == 304 and known and (cached := cache.find(known.sha256, name)):
            return cached, known
        stated = response.headers.get("Content-Length", "")
        size = int(stated) if stated.isdigit() else None
        path, found = cache.add(_chunks(response, source, size, progress), name, source, promised, size)
        stamps = response.headers.get("ETag"), response.headers.get("Last-Modified")
        return path, cache.Entry(cache.SCHEMA, source, found, revision, *stamps)


def _resolve(source: str, hub: HubFile) -> tuple[str | None, str | None]:
    """The commit that the revision stands for and, for a large file, its SHA-256. The hub's redirect has both."""
    if os.environ.get("HF_HUB_OFFLINE", "").lower() in ("1", "true", "yes", "on"):
        raise Unreachable(
            f"{source} is not in the cache, and HF_HUB_OFFLINE is set.", "Unset it, to fetch the file once."
        )
    with _open(source, hub.url, "HEAD", {}, to_hub=True) as response:
        commit = response.headers.get("X-Repo-Commit", "")
        content = response.headers.get("X-Linked-Etag", "").removeprefix("W/").strip('"')
    return commit if COMMIT.fullmatch(commit) else None, content if SHA256.fullmatch(content) else None


class _Redirects(urllib.request.HTTPRedirectHandler):
    def redirect_request(self, req: urllib.request.Request, *arguments: Any) -> urllib.request.Request | None:
        _, _, _, headers, url = arguments
        if req.get_method() == "HEAD" and "X-Repo-Commit" in headers:
            return None
        following = super().redirect_request(req, *arguments)
        if following is not None:
            following.method = req.get_method()
            # A token goes only to the host that it is for.
            if urlsplit(url)[:2] == urlsplit(req.full_url)[:2] and "Authorization" in req.unredirected_hdrs:
                following.add_unredirected_header("Authorization", req.unredirected_hdrs["Authorization"])
        return following


def _open(source: str, url: str, method: str, headers: dict[str, str], to_hub: bool) -> Any:
    try:
        sent = {key: value for key, value in headers.items() if value} | {"User-Agent": f"edgeproof/{__version__}"}
        request = urllib.request.Request(quote(url, safe="%/:=&?~#+!$,;'@()*[]"), headers=sent, method=method)
        if to_hub and (token := _hub_token()):
            request.add_unredirected_header("Authorization", f"Bearer {token}")
        return urllib.request.build_opener(_Redirects).open(request, timeout=TIMEOUT_SECONDS)
    except urllib.error.HTTPError as error:
        if error.code == 304 or (method == "HEAD" and "X-Repo-Commit" in error.headers and error.code < 400):
            return error
        problem = f"Cannot fetch {source}: the server says {error.code} {error.reason}."
        if error.code >= 500 or error.code == 429:
            raise Unreachable(problem, "Try again later.") from None
        private = " A private or gated repository needs HF_TOKEN." * (to_hub and error.code in (401, 403))
        raise Absent(problem, "Check its spelling." + private) from None
    except NETWORK_ERRORS as error:
        cause = getattr(error, "reason", error)
        raise Unreachable(f"Cannot fetch {source}: {cause}.", "It is not in the cache. Check the network.") from None


def _hub_token() -> str:
    file = Path(os.environ.get("HF_HOME", "~/.cache/huggingface"), "token").expanduser()
    return (os.environ.get("HF_TOKEN") or (file.read_text("utf-8") if file.is_file() else "")).strip()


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
