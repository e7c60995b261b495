"""Writes a file whole or not at all, and says why not."""

import errno
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from edgeproof.errors import Refusal
from edgeproof.worker import scratch, system

# What a command that was killed may leave in a run's folder.
DRAFTS, REVISION_PREFIX = ".*.draft", ".revision-"


class CannotWrite(Refusal):
    """The disk is at fault, and no model or input."""


@contextmanager
def writing(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        first = "Free some space, or choose" if error.errno in (errno.ENOSPC, errno.EDQUOT) else "Choose"
        raise CannotWrite(
            f"Cannot write to {path}: {error.strerror or error}.", f"{first} another place with {_setting_for(path)}."
        ) from None


def _setting_for(path: Path) -> str:
    if path.is_relative_to(system.cache_folder()):
        return "EDGEPROOF_CACHE"
    return "TMPDIR" if is_scratch(path) else "--out"


def is_scratch(path: Path) -> bool:
    return any(os.path.exists(f"{above}{scratch.LOCK}") for above in (path, *path.parents))


@contextmanager
def draft_of(path: Path) -> Iterator[Path]:
    """A name beside `path`, for a file that is renamed once it is whole. Any other is removed."""
    draft = path.with_name(f".{path.name}.{os.urandom(4).hex()}.draft")
    try:
        yield draft
    finally:
        with suppress(OSError):
            draft.unlink()


def write_whole(path: Path, data: bytes) -> None:
    with draft_of(path) as draft:
        draft.write_bytes(data)
        draft.replace(path)
