"""Gets a file from Hugging Face into our cache, through huggingface_hub.

The library's own cache is read but not written. It holds links, which ONNX Runtime refuses as external data, so a
download that went there would take its room twice.
"""

import os

# The library and its Xet client read this as they are imported.
os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"

import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import httpx2
from huggingface_hub import (
    HfApi,
    HfFileMetadata,
    constants,
    get_hf_file_metadata,
    hf_hub_download,
    hf_hub_url,
    try_to_load_from_cache,
)
from huggingface_hub.errors import (
    HfHubHTTPError,
    HFValidationError,
    LocalEntryNotFoundError,
    OfflineModeIsEnabled,
    OIDCError,
)
from huggingface_hub.file_download import http_get
from huggingface_hub.utils import build_hf_headers  # type: ignore[attr-defined]
from huggingface_hub.utils.tqdm import tqdm

from edgeproof.errors import Refusal
from edgeproof.formats.downloads import cache
from edgeproof.formats.downloads.cache import COMMIT, SHA256, Absent, HubFile, Unreachable
from edgeproof.progress import Progress
from edgeproof.version import __version__

CALLER: dict[str, Any] = {"library_name": "edgeproof", "library_version": __version__}
SHA1_DIGITS = 40
# The Xet client raises RuntimeError.
LIBRARY_ERRORS = (OSError, ValueError, RuntimeError, httpx2.HTTPError, httpx2.InvalidURL, OIDCError)


class _Busy(Unreachable):
    """A temporary failure, after which a retry may succeed."""


def _offline_by() -> str | None:
    """Return the environment variable that forbids the network, if one does."""
    name = "HF_HUB_OFFLINE" if os.environ.get("HF_HUB_OFFLINE") else "TRANSFORMERS_OFFLINE"
    return name if os.environ.get(name, "").upper() in constants.ENV_VARS_TRUE_VALUES else None


_OFFLINE_AT_IMPORT = _offline_by()


def from_hub(
    source: str, hub: HubFile, name: str, promised: str | None, known: cache.Entry | None, progress: Progress
) -> tuple[Path, cache.Entry]:
    """Fetch a file from the hub, and return its cached path and entry.

    `known` is given only while its file is in our cache. Raises Unreachable if that copy should be used.
    """
    try:
        try:
            return _refresh(source, hub, name, promised, known, progress, patient=False)
        except _Busy:
            # Waiting is worth it only where no copy is at hand.
            if known or _in_library_cache(hub, hub.revision):
                raise
            progress(f"Waiting for the server of {source}", 0)
            return _refresh(source, hub, name, promised, known, progress, patient=True)
    except Unreachable:
        if known or not (adopted := _adopt(source, hub, hub.revision, name, promised)):
            raise
        return adopted


def _endpoint() -> str | None:
    return os.environ.get("HF_ENDPOINT", "").rstrip("/") or None


def file_names(hub: HubFile) -> list[str]:
    """Return the files of a repository, or none if it cannot be listed."""
    with suppress(*LIBRARY_ERRORS):
        if not _offline_by():
            api = HfApi(_endpoint(), **CALLER)
            return api.list_repo_files(hub.repository, revision=hub.revision)
    return []


def _refresh(
    source: str,
    hub: HubFile,
    name: str,
    promised: str | None,
    known: cache.Entry | None,
    progress: Progress,
    patient: bool,
) -> tuple[Path, cache.Entry]:
    # The library reads its variables only once, and a program may change these two between calls of ours.
    endpoint = _endpoint()
    with _explained(source):
        if _offline_by():
            raise OfflineModeIsEnabled
        if _OFFLINE_AT_IMPORT:
            constants.HF_HUB_OFFLINE = False
        url = hf_hub_url(hub.repository, hub.path, revision=hub.revision, endpoint=endpoint)
        facts = get_hf_file_metadata(url, endpoint=endpoint, retry_on_errors=patient, **CALLER)
    commit = facts.commit_hash if COMMIT.fullmatch(facts.commit_hash or "") else None
    if stated := _stated_sha256(url, facts):
        cache.require_hash(source, stated, promised)
    promised = promised or stated or (known.sha256 if known and commit and known.revision == commit else None)
    if promised and (cached := cache.find(promised, name)):
        return cached, cache.Entry(cache.SCHEMA, source, promised, commit)
    if commit and (adopted := _adopt(source, hub, commit, name, promised)):
        return adopted
    bar = _bar(f"Fetching {source}", facts.size, progress)
    with cache.drafting(facts.size) as draft:
        with _explained(source, downloading=True):
            if commit and facts.etag:
                # Use an empty cache, since any copy in the library's own has just been found unusable.
                folders: dict[str, Any] = {"local_dir": draft, "cache_dir": draft.with_name("empty")}
                made = hf_hub_download(
                    hub.repository, hub.path, revision=commit, endpoint=endpoint, tqdm_class=bar, **folders, **CALLER
                )
                draft = Path(made)
            else:  # A mirror that only serves files, which hf_hub_download refuses.
                with draft.open("wb") as file:
                    http_get(url, file, headers=build_hf_headers(**CALLER), tqdm_class=bar)
        path, found = cache.keep(draft, name, source, promised)
    return path, cache.Entry(cache.SCHEMA, source, found, commit)


def _stated_sha256(url: str, facts: HfFileMetadata) -> str | None:
    """Return the SHA-256 that the hub states for a file, or None.

    A large file is stored elsewhere, and its ETag is its SHA-256. A small one's is its git object id.
    """
    elsewhere = facts.xet_file_data is not None or httpx2.URL(facts.location) != httpx2.URL(url)
    # Where git itself uses SHA-256, the two kinds of tag look alike.
    distinct = len(facts.commit_hash or "") == SHA1_DIGITS
    return facts.etag if elsewhere and distinct and SHA256.fullmatch(facts.etag or "") else None


def _in_library_cache(hub: HubFile, revision: str) -> Path | None:
    with suppress(OSError, ValueError):
        if isinstance(found := try_to_load_from_cache(hub.repository, hub.path, revision=revision), str):
            return Path(found)
    return None


def _adopt(
    source: str, hub: HubFile, revision: str, name: str, promised: str | None
) -> tuple[Path, cache.Entry] | None:
    """Copy the file from the library's cache, where another program left it. A corrupt one is ignored."""
    if (file := _in_library_cache(hub, revision)) is None:
        return None
    commit = file.parents[len(Path(hub.path).parts) - 1].name
    # It is a link to a blob that is named by the file's tag.
    tag = file.readlink().name if file.is_symlink() and len(commit) == SHA1_DIGITS else ""
    with cache.drafting(file.stat().st_size) as draft, suppress(Refusal, PermissionError):
        shutil.copyfile(file, draft)
        path, found = cache.keep(draft, name, source, promised or (tag if SHA256.fullmatch(tag) else None))
        return path, cache.Entry(cache.SCHEMA, source, found, commit)
    return None


def _bar(doing: str, size: int | None, progress: Progress) -> type[tqdm]:
    """Return a progress bar for the library that draws nothing, and reports to `progress`."""

    class Bar(tqdm):
        monitor_interval = 0
        # The Xet client has two bars, for the bytes received and for those written. The one that is ahead counts.
        done = furthest = 0.0

        def __init__(self, **settings: Any) -> None:
            super().__init__(**settings | {"disable": True})  # type: ignore[no-untyped-call]

        def update(self, n: float | None = 1) -> None:
            self.done += n or 0
            Bar.furthest = max(Bar.furthest, self.done)
            progress(doing, min(Bar.furthest / size, 1) if size else 0)

    return Bar


@contextmanager
def _explained(source: str, downloading: bool = False) -> Iterator[None]:
    """Turn the library's errors into refusals. Disk errors pass through, for the cache to explain."""
    try:
        yield
    except LIBRARY_ERRORS as error:
        cause = error.__cause__ if isinstance(error, LocalEntryNotFoundError) else None
        if downloading and isinstance(error, OSError) and error.errno:
            raise
        raise _refusal(source, cause or error, downloading) from None


def _refusal(source: str, error: BaseException, downloading: bool) -> Refusal:
    said = " ".join(str(error).split()).rstrip(".")[:300] or type(error).__name__
    if isinstance(error, OfflineModeIsEnabled):
        problem = f"{source} is not in the cache, and {_offline_by() or 'HF_HUB_OFFLINE'} is set."
        return Unreachable(problem, "Unset it, to fetch the file once.")
    if isinstance(error, HFValidationError):
        return Absent(f"{source} does not name a file on Hugging Face. {said}.", "Check its spelling.")
    if isinstance(error, HfHubHTTPError):
        code = error.response.status_code
        problem = f"Cannot fetch {source}: the server says {code} {error.response.reason_phrase}."
        if code in (401, 403):
            access = "A private or gated repository needs HF_TOKEN, or `hf auth login`."
            return Unreachable(problem, f"Check its spelling. {access}")
        if code >= 500 or code in (408, 429):
            return _Busy(problem, "Try again later.")
        return Absent(problem, "Check its spelling.")
    if downloading:
        return Unreachable(f"The download of {source} broke off: {said}.", "Try again.")
    # Without any network, half a minute of retries would only delay the message.
    passing = isinstance(error, httpx2.ReadTimeout | httpx2.ReadError | httpx2.RemoteProtocolError)
    return (_Busy if passing else Unreachable)(
        f"Cannot fetch {source}: {said}.", "It is not in the cache. Check the network."
    )
