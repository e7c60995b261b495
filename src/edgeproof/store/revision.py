"""Changes several files of a run in one step: they are written apart, and one rename makes them count."""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from edgeproof.record import Record
from edgeproof.store.documents import to_json, to_lines
from edgeproof.store.files import REVISION_PREFIX, writing
from edgeproof.store.names import EVENTS, HEADER, OUTPUTS, PARTS, PICTURES
from edgeproof.worker import scratch

# The new files, from when they count until they are all in place.
PENDING = ".pending"


@contextmanager
def revising(folder: Path) -> Iterator[Path]:
    """Gives a folder whose files and folders then replace those of the run. An empty folder removes the run's."""
    with writing(folder), scratch.folder(folder, REVISION_PREFIX) as home:
        (draft := Path(home, "files")).mkdir()
        yield draft
        settle(folder)
        draft.rename(folder / PENDING)
        settle(folder)


def is_pending(folder: Path) -> bool:
    return (folder / PENDING).is_dir() and not (folder / PENDING).is_symlink()


def settle(folder: Path) -> None:
    """Finishes a revision, also one whose maker was killed. It needs no free space, and can itself be cut short."""
    if not is_pending(folder):
        return
    pending = folder / PENDING
    with writing(folder), scratch.locked(pending):
        for new in (pending / name for name in (OUTPUTS, PICTURES, PARTS, EVENTS, HEADER)):
            if new.is_dir():
                shutil.rmtree(folder / new.name, ignore_errors=True)
            if new.is_dir() and not any(new.iterdir()):
                new.rmdir()
            elif new.exists():
                new.replace(folder / new.name)
        shutil.rmtree(pending, ignore_errors=True)


def write_record(record: Record, draft: Path) -> None:
    (draft / EVENTS).write_bytes(to_lines(record.events))
    (draft / HEADER).write_bytes(to_json(record.header))


def rewrite(record: Record) -> None:
    with revising(Path(record.folder)) as draft:
        write_record(record, draft)


def replace_with_anonymous(record: Record) -> None:
    with revising(Path(record.folder)) as draft:
        write_record(record, draft)
        (draft / PICTURES).mkdir()
