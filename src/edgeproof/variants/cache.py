"""The cache of generated variants, each with its recipe, in a folder named by a hash of all that went into it."""

import hashlib
from collections.abc import Callable
from contextlib import suppress
from functools import lru_cache
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path
from typing import Any

import msgspec

from edgeproof.formats.downloads import cache
from edgeproof.formats.read import sha256_of

SCHEMA = "edgeproof.recipe/1"
RECIPE = "recipe.json"


class Entry(msgspec.Struct, frozen=True):
    """A cached variant. `file` is None where there was nothing to change. `hashes` covers it and its weights."""

    schema: str
    made_from: dict[str, Any]
    changes: list[str]
    file: str | None
    hashes: dict[str, str]


@lru_cache
def _converters() -> dict[str, str]:
    sources = sorted(Path(__file__).parent.rglob("*.py"))
    found = {"edgeproof": hashlib.sha256(b"".join(path.read_bytes() for path in sources)).hexdigest()[:16]}
    for package in ("onnx", "onnxruntime"):
        with suppress(PackageNotFoundError):
            found[package] = version(package)
    return found


_HASHES: dict[tuple[int, ...], str] = {}


def _hash(path: Path) -> str:
    """Return a file's hash. It is read again only if it has been written since, and not if its folder has moved."""
    status = path.stat()
    key = (status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns)
    if key not in _HASHES or not status.st_ino:
        _HASHES[key] = sha256_of(path)
    return _HASHES[key]


def obtain(made_from: dict[str, Any], name: str, make: Callable[[Path], list[str]]) -> tuple[Path | None, list[str]]:
    """Return the variant's file under this name, and what was changed. `make` runs only without a valid cached copy."""
    made_from = {**made_from, "converters": _converters()}
    folder = cache.folder() / "variants" / hashlib.sha256(msgspec.json.encode(made_from)).hexdigest()[:20]
    entry = _valid_entry(folder)
    if entry is None:
        with cache.replacing(folder.parent) as draft:
            draft.mkdir()
            changes = make(draft / name)
            hashes = {file.name: _hash(file) for file in sorted(draft.iterdir())}
            entry = Entry(SCHEMA, made_from, changes, name if name in hashes else None, hashes)
            (draft / RECIPE).write_bytes(msgspec.json.format(msgspec.json.encode(entry)))
            cache.put_folder(draft, folder, lambda: _valid_entry(folder) is not None)
        entry = _valid_entry(folder) or entry  # Another command may have been quicker.
    if entry.file is None:
        return None, entry.changes
    if name != entry.file and not ((folder / name).is_file() and _hash(folder / name) == entry.hashes[entry.file]):
        cache.copy(folder / entry.file, folder / name)
    return folder / name, entry.changes


def obtain_file(made_from: dict[str, Any], name: str, write: Callable[[Path], object]) -> Path:
    """As `obtain`, for a file that is always written and has no changes to tell of."""

    def make(out: Path) -> list[str]:
        write(out)
        return []

    path, _ = obtain(made_from, name, make)
    assert path is not None
    return path


def _valid_entry(folder: Path) -> Entry | None:
    try:
        entry = msgspec.json.decode((folder / RECIPE).read_bytes(), type=Entry)
    except (OSError, msgspec.DecodeError, UnicodeDecodeError):
        return None
    whole = all((folder / name).is_file() and _hash(folder / name) == hashed for name, hashed in entry.hashes.items())
    return entry if entry.schema == SCHEMA and whole and entry.file in (None, *entry.hashes) else None
