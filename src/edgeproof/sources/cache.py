"""Downloaded files, kept by their SHA-256 and verified on every use."""

import errno
import hashlib
import shutil
import tempfile
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

import msgspec

from edgeproof.errors import Refusal
from edgeproof.models.read import sha256_of
from edgeproof.worker.system import cache_folder

SCHEMA = "edgeproof.download/1"


class Entry(msgspec.Struct, frozen=True):
    """What a source gave when it was last fetched."""

    schema: str
    source: str
    sha256: str
    revision: str | None = None
    etag: str | None = None
    modified: str | None = None


def folder() -> Path:
    return Path(cache_folder())


@contextmanager
def _writing() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        full = error.errno in (errno.ENOSPC, errno.EDQUOT)
        problem = (
            f"The disk with the cache {folder()} is full." if full else f"Cannot write to {folder()}: {error.strerror}."
        )
        raise Refusal(
            problem, f"{'Free some space, or set' if full else 'Set'} EDGEPROOF_CACHE to another folder."
        ) from None


@contextmanager
def replacing(near: Path) -> Iterator[Path]:
    """A scratch file to rename into place, so that no reader ever sees half a file."""
    with _writing():
        near.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=near, prefix=".partial-") as scratch:
            yield Path(scratch, "file")


def find(sha256: str, name: str) -> Path | None:
    """The file with this content, under this name. A corrupt one is removed."""
    place = folder() / "files" / sha256 / name
    for file in sorted(place.parent.glob("[!.]*"), key=lambda file: file != place):
        if sha256_of(file) == sha256:
            return place if file == place else copy(file, place)
        with _writing():
            file.unlink(missing_ok=True)
    return None


def add(chunks: Iterable[bytes], name: str, source: str, promised: str | None, size: int | None) -> tuple[Path, str]:
    with replacing(folder() / "files") as scratch:
        if size and size > shutil.disk_usage(scratch.parent).free:
            raise OSError(errno.ENOSPC, "")
        digest = hashlib.sha256()
        with scratch.open("wb") as file:
            for chunk in chunks:
                digest.update(chunk)
                file.write(chunk)
        require_hash(source, digest.hexdigest(), promised)
        place = folder() / "files" / digest.hexdigest() / name
        place.parent.mkdir(exist_ok=True)
        return scratch.replace(place), digest.hexdigest()


def require_hash(source: str, found: str, promised: str | None) -> None:
    if promised and found != promised:
        raise Refusal(
            f"{source} is not the file that was promised: its SHA-256 is {found}, not {promised}.",
            "It was not used. If the file was changed on purpose, change the hash too.",
        )


def bundle(files: Mapping[str, Path]) -> Path:
    """A folder with these cached files under these relative names, for a model whose weights lie beside it."""
    key = hashlib.sha256(repr(sorted((name, file.parent.name) for name, file in files.items())).encode()).hexdigest()
    for name, file in files.items():
        place = folder() / "bundles" / key / name
        if not place.is_file() or sha256_of(place) != file.parent.name:
            copy(file, place)
    return folder() / "bundles" / key


def copy(file: Path, place: Path) -> Path:
    with replacing(place.parent) as scratch:
        # A copy: ONNX Runtime refuses external data that is a link.
        shutil.copyfile(file, scratch)
        return scratch.replace(place)


def _entry_file(source: str) -> Path:
    return folder() / "sources" / (hashlib.sha256(source.encode("utf-8", "replace")).hexdigest() + ".json")


def recall(source: str) -> Entry | None:
    try:
        entry = msgspec.json.decode(_entry_file(source).read_bytes(), type=Entry)
    except (OSError, msgspec.DecodeError, UnicodeDecodeError):
        return None
    return entry if entry.schema == SCHEMA and entry.sha256.isalnum() else None


def remember(entry: Entry) -> None:
    if recall(entry.source) != entry:
        with replacing(folder() / "sources") as scratch:
            scratch.write_bytes(msgspec.json.encode(entry))
            scratch.replace(_entry_file(entry.source))
