"""Keeps references' outputs between trials and runs, by a hash of all that they depend on."""

import hashlib
import io
import shutil
import sqlite3
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from functools import cache
from importlib.metadata import distributions
from pathlib import Path

import numpy as np

from edgeproof.checks.values import Array
from edgeproof.formats.description import Model
from edgeproof.formats.downloads.cache import folder
from edgeproof.schema.plan import Route
from edgeproof.worker import machine

FILE = "references.sqlite"
SEAL_BYTES = 32
MOST_BYTES, LARGEST_ENTRY = 2**30, 4 * 2**20
# Below this many MACs or parameters, an inference is about as quick as a lookup.
LEAST_WORK = 10**7
RUNTIMES = ("ort", "litert", "openvino")


def is_worth_keeping(model: Model, route: Route) -> bool:
    work = max(model.macs or 0, model.parameters or 0)
    return work >= LEAST_WORK and route.runtime in RUNTIMES and route.python is None


@cache
def _setting() -> bytes:
    """Return a hash of the CPU, the installed packages' versions, and our code that prepares and runs a reference."""
    here, home = machine.describe(), Path(__file__).parents[1]
    digest = hashlib.sha256(repr([here["cpu"], here["cpu_features"]]).encode())
    digest.update(repr(sorted(f"{each.name} {each.version}" for each in distributions())).encode())
    for source in sorted(path for part in ("formats", "worker") for path in (home / part).rglob("*.py")):
        digest.update(source.read_bytes())
    return digest.digest()


def keys_of(model: Model, route: Route, calls: Sequence[Sequence[Array]]) -> list[bytes]:
    """Return a key for each inference."""
    made_by = (list(model.hashes.values()), model.signature, str(route))
    common, keys = hashlib.sha256(_setting() + repr(made_by).encode()), []
    for inputs in calls:
        digest = common.copy()
        for value in inputs:
            digest.update(f"{value.dtype} {value.shape}".encode())
            digest.update(ascii(value.tolist()).encode() if value.dtype.hasobject else value.tobytes())
        keys.append(digest.digest())
    return keys


@contextmanager
def _database() -> Iterator[sqlite3.Connection]:
    path = folder() / FILE
    path.parent.mkdir(parents=True, exist_ok=True)
    if path.is_dir():
        shutil.rmtree(path)
    try:
        with closing(sqlite3.connect(path, timeout=2)) as database, database:
            database.execute("PRAGMA synchronous = OFF")
            database.execute("CREATE TABLE IF NOT EXISTS kept (key BLOB PRIMARY KEY, used REAL, outputs BLOB)")
            yield database
    except sqlite3.DatabaseError as error:
        if error.sqlite_errorcode in (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB):
            path.unlink(missing_ok=True)
        raise


def _sealed(key: bytes, archive: bytes) -> bytes:
    """Put a hash first. An archive's own checksums miss damage to its list of files, or to an array's shape."""
    return hashlib.sha256(key + archive).digest() + archive


def recall(keys: Sequence[bytes]) -> dict[bytes, list[Array]]:
    """Return the outputs that are kept, by key. What cannot be read is left out, and so is computed again."""
    found = {}
    with suppress(sqlite3.Error, OSError), _database() as database:
        for key in keys:
            for (packed,) in database.execute("SELECT outputs FROM kept WHERE key = ?", [key]):
                if isinstance(packed, bytes) and packed == _sealed(key, archive := packed[SEAL_BYTES:]):
                    with np.load(io.BytesIO(archive)) as kept:
                        found[key] = list(kept.values())
        database.executemany("UPDATE kept SET used = ? WHERE key = ?", [(time.time(), key) for key in found])
    return found


def keep(outputs: Iterable[tuple[bytes, list[Array]]]) -> None:
    """Add outputs, and drop the longest unused ones beyond the limit. A cache that cannot be written is no error."""
    with suppress(sqlite3.Error, OSError), _database() as database:
        for key, values in outputs:
            if sum(each.nbytes for each in values) <= LARGEST_ENTRY and not any(v.dtype.hasobject for v in values):
                np.savez(archive := io.BytesIO(), *values)
                entry = [key, time.time(), _sealed(key, archive.getvalue())]
                database.execute("REPLACE INTO kept VALUES (?, ?, ?)", entry)
        if (folder() / FILE).stat().st_size > MOST_BYTES:
            database.execute(
                "DELETE FROM kept WHERE key IN (SELECT key FROM"
                " (SELECT key, SUM(length(outputs)) OVER (ORDER BY used DESC) AS total FROM kept) WHERE total > ?)",
                [MOST_BYTES * 3 // 4],
            )
