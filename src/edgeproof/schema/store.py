"""A run's folder: written as results come, never over an earlier run, and readable after a crash."""

import errno
import io
import itertools
import os
import re
import shutil
import sys
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from datetime import datetime
from pathlib import Path

import msgspec
from msgspec.structs import replace
from PIL import Image

from edgeproof.errors import Refusal
from edgeproof.schema.files import (
    DRAFTS,
    REVISION_PREFIX,
    Array,
    CannotWrite,
    draft_of,
    is_scratch,
    shown_folder,
    to_json,
    to_lines,
    write_arrays,
    write_samples,
    write_whole,
    writing,
)
from edgeproof.schema.integrity import require_consistent
from edgeproof.schema.record import READABLE_SCHEMAS, Checked, Event, GroupEnded, Header, Loaded, Record
from edgeproof.schema.result import Result
from edgeproof.worker import scratch

# The layout of a run's folder.

HEADER = "record.json"
EVENTS = "events.jsonl"
RESULT = "result.json"
TRACE = "profile.trace.json"
REPORT = "report.html"
OUTPUTS, IMAGES = "outputs", "pictures"
# The runs on single hosts, until they are merged.
PARTS = "parts"
# What `tune` keeps until its search is complete. It is hidden, so that it is never taken for inputs.
SEARCH = ".search"
# Where runs go without --out.
RUNS = "edgeproof-runs"


def image_file(folder: Path, group: int, sample: int) -> Path:
    return folder / IMAGES / f"{group}-{sample}.jpg"


# Revisions change several files of a run atomically: they are written separately, and one rename commits them.

# Holds a revision's files from its commit until they are all in place.
PENDING = ".pending"


@contextmanager
def revising(folder: Path) -> Iterator[Path]:
    """Yield a folder whose contents then replace those of the run. An empty subfolder deletes the run's subfolder."""
    with writing(folder), scratch.folder(folder, REVISION_PREFIX) as home:
        (draft := Path(home, "files")).mkdir()
        yield draft
        settle(folder)
        draft.rename(folder / PENDING)
        settle(folder)


def is_pending(folder: Path) -> bool:
    return (folder / PENDING).is_dir() and not (folder / PENDING).is_symlink()


def settle(folder: Path) -> None:
    """Finish a committed revision, even if its process was killed.

    This needs no free space, and is safe to interrupt.
    """
    if not is_pending(folder):
        return
    pending = folder / PENDING
    with writing(folder), scratch.locked(pending):
        for new in (pending / name for name in (OUTPUTS, IMAGES, PARTS, EVENTS, HEADER)):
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
        (draft / IMAGES).mkdir()


# Reading a run's record, whether the run has ended, is still going or was killed.

READINGS = 3


class _Versioned(msgspec.Struct):
    schema: str


def require_schema(document: bytes, known: Collection[str], place: Path) -> None:
    if (schema := msgspec.json.decode(document, type=_Versioned).schema) not in known:
        raise Refusal(f"{place} has the format {schema}, which this version cannot read.", "Upgrade edgeproof.")


def read_record(run: Path) -> Record:
    folder = run.parent if run.name in (HEADER, EVENTS, RESULT, REPORT) else run
    try:
        text, lines = _of_one_revision(folder)
    except OSError as error:
        inside = sorted(folder.glob(f"*/{HEADER}"))
        fix = f"The newest run in it is {inside[-1].parent}." if inside else "Give the folder that `run` printed."
        raise Refusal(f"{run} is not a run's folder ({HEADER}: {error.strerror}).", fix) from None
    try:
        require_schema(text, READABLE_SCHEMAS, run)
        header = msgspec.json.decode(text, type=Header)
        decoder: msgspec.json.Decoder[Event] = msgspec.json.Decoder(Event)
        # What follows the last line break is a write that a crash cut short.
        events = [decoder.decode(line) for line in lines.split(b"\n")[:-1] if line.strip()]
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise Refusal(f"The record in {run} is damaged: {error}.", "Restore it, or run again.") from None
    return require_consistent(Record(str(folder.absolute()), header, events))


def _of_one_revision(folder: Path) -> tuple[bytes, bytes]:
    """Return the header and the events of the same revision, since a revision may renumber the rows."""
    for _ in range(READINGS):
        settle(folder)
        header = (folder / HEADER).read_bytes()
        events = (folder / EVENTS).read_bytes() if (folder / EVENTS).exists() else b""
        if not is_pending(folder) and header == (folder / HEADER).read_bytes():
            return header, events
    raise Refusal(f"The record in {folder} is being changed.", f"Try again, or remove {PENDING} from it.")


# Giving each command a folder of its own, even when several start at once.


def require_unused(out: Path | None) -> None:
    """Refuse, before any work, an output folder that is in use or not writable. None means the default location."""
    place = out or Path(RUNS)
    to_json(str(place.absolute()))  # The result will name it.
    with writing(place):
        if out and out.exists() and (not out.is_dir() or any(not file.match(DRAFTS) for file in out.iterdir())):
            raise _taken(out)
        nearest = next(each for each in (place, *place.absolute().parents) if each.exists())
        if not os.access(nearest, os.W_OK):
            code = errno.EACCES
            if sys.platform != "win32" and os.statvfs(nearest).f_flag & os.ST_RDONLY:
                code = errno.EROFS
            raise OSError(code, os.strerror(code))


def _taken(folder: Path) -> Refusal:
    fix = "Give --out a new or empty folder, or leave it out."
    if (folder / SEARCH).is_dir():
        fix += f" To finish the search that is there: edgeproof tune --resume {folder}"
    return Refusal(f"{folder} already holds something, and a run never overwrites.", fix)


def new_folder(home: Path, name: str) -> Path:
    stem = f"{datetime.now():%Y%m%d-%H%M%S}-{re.sub(r'[^-.0-9A-Za-z]+', '_', name)[:40]}"
    home.mkdir(parents=True, exist_ok=True)
    for attempt in itertools.count(1):
        with suppress(FileExistsError):
            (folder := Path(home, stem if attempt == 1 else f"{stem}-{attempt}")).mkdir()
            break
    return folder


def claim(header: Header, out: Path | None, name: str) -> Path:
    """Create a new run's folder with its header, and return it. Without `out`, `name` is part of the folder's name."""
    return _claimed(out, name, HEADER, to_json(header))


def write_folder(out: Path | None, name: str, files: Mapping[str, bytes]) -> Path:
    """Write files to a new folder and return it, for a command that measures nothing and so has no record."""
    require_unused(out)
    first, *others = files
    folder = _claimed(out, name, first, files[first])
    with writing(folder):
        for file in others:
            write_whole(folder / file, files[file])
    return folder


def _claimed(out: Path | None, name: str, file: str, data: bytes) -> Path:
    """Claim a folder by creating its first file, and return it. If several commands try, only the first succeeds."""
    with writing(out or Path(RUNS)):
        folder = (out or new_folder(Path(RUNS), name)).absolute()
        folder.mkdir(parents=True, exist_ok=True)
        with draft_of(folder / file) as draft:
            draft.write_bytes(data)
            try:
                os.link(draft, folder / file)
            except OSError:
                if (folder / file).exists():
                    raise _taken(folder) from None
                draft.rename(folder / file)  # The file system has no hard links.
    return folder


@contextmanager
def holding(folder: Path) -> Iterator[None]:
    """Lock a run's folder, so that --resume cannot take a run that is still going, and delete leftover drafts."""
    with ExitStack() as stack:
        try:
            stack.enter_context(scratch.locked(folder, wait=False))
        except BlockingIOError:
            raise Refusal(f"The run in {folder} still goes on.", "Wait for it, or end it with Ctrl-C.") from None
        for draft in [file for place in ("", OUTPUTS, IMAGES) for file in (folder / place).glob(DRAFTS)]:
            with suppress(OSError):
                draft.unlink()
        scratch.sweep(str(folder), REVISION_PREFIX)
        yield


# Adding to a run's folder as results come.


class RunWriter:
    def __init__(self, header: Header, out: Path | None) -> None:
        self.folder = claim(header, out, header.groups[0].name)
        self._header = header
        self._kinds: set[type] = set()
        self._taken = 0

    @property
    def has_verdicts(self) -> bool:
        return Checked in self._kinds

    @property
    def has_measurements(self) -> bool:
        return bool(self._kinds & {Loaded, GroupEnded})

    def discard(self) -> None:
        """Delete the run after a refusal, so that the corrected command can use the same folder."""
        for name in (OUTPUTS, IMAGES):
            shutil.rmtree(self.folder / name, ignore_errors=True)
        with suppress(OSError):
            for name in (EVENTS, HEADER):
                (self.folder / name).unlink(missing_ok=True)
            self.folder.rmdir()

    def so_far(self, group: int, samples: int) -> Record:
        """Return the record as it would be if a group's checks ended now, after its first samples."""
        groups = [replace(each, samples=samples) if k == group else each for k, each in enumerate(self._header.groups)]
        taken, events = self._taken, self.take_recent().events
        self._taken = taken
        return Record(str(self.folder), replace(self._header, groups=groups), [*events, Checked(group)])

    def shorten(self, group: int, samples: int) -> None:
        """Record that a group has only its first samples."""
        groups = list(self._header.groups)
        groups[group] = replace(groups[group], samples=samples, data=f"the first {samples} of {groups[group].data}")
        self._header = replace(self._header, groups=groups)
        with writing(self.folder):
            write_whole(self.folder / HEADER, to_json(self._header))

    def take_recent(self) -> Record:
        """Return the events added since the last call.

        They are read back from disk, so they take no memory until then.
        """
        with writing(self.folder), (self.folder / EVENTS).open("rb") as file:
            file.seek(self._taken)
            recent: list[Event] = msgspec.json.Decoder(Event).decode_lines(file.read())
            self._taken = file.tell()
        return Record(str(self.folder), self._header, recent)

    def add(self, *events: Event) -> None:
        """Append all of the events, or none: half a line would corrupt the next one."""
        data = memoryview(to_lines(events))
        with writing(self.folder), (self.folder / EVENTS).open("ab", buffering=0) as file:
            end = file.seek(0, io.SEEK_END)
            try:
                while data:
                    data = data[file.write(data) :]
            except OSError:
                file.truncate(end)
                raise
        self._kinds.update(map(type, events))

    def add_image(self, group: int, sample: int, image: Image.Image) -> None:
        image.info.clear()
        image.save(data := io.BytesIO(), "JPEG", quality=80)
        with writing(self.folder):
            (self.folder / IMAGES).mkdir(exist_ok=True)
            write_whole(image_file(self.folder, group, sample), data.getvalue())

    def add_outputs(self, row: int, samples: Sequence[Mapping[str, Array]]) -> str:
        """Store each output with the sample as a new first axis, and return the file's path within the folder."""
        place = f"{OUTPUTS}/{row}.npz"
        with writing(self.folder):
            (self.folder / OUTPUTS).mkdir(exist_ok=True)
            write_samples(self.folder / place, samples)
        return place


def write_result(result: Result, exports: Mapping[str, str]) -> None:
    """Write the result into its folder, with the other files whose text `exports` has by name."""
    folder = Path(result.folder)
    try:
        with writing(folder):
            for name, text in exports.items():
                write_whole(folder / name, text.encode())
            write_whole(folder / RESULT, to_json(result))
    except CannotWrite as refusal:
        raise with_what_is_kept(refusal, folder) from None


def with_what_is_kept(refusal: CannotWrite, folder: Path) -> CannotWrite:
    """Return the refusal with a fix that says what was saved, and how to resume."""
    if is_scratch(folder):
        return refusal
    search = folder.parent.parent if folder.parent.name == SEARCH else folder  # A trial is part of its search.
    if (search / SEARCH).is_dir():
        return CannotWrite(
            refusal.problem, f"The finished trials are kept. Once there is space: edgeproof tune --resume {search}"
        )
    return CannotWrite(
        refusal.problem,
        f"What was measured is kept, and `edgeproof report {folder}` shows it. "
        f"Once there is space, repeat the command or, if it was `run`, finish it: edgeproof run --resume {folder}",
    )


__all__ = [
    "EVENTS",
    "HEADER",
    "IMAGES",
    "OUTPUTS",
    "PARTS",
    "REPORT",
    "RESULT",
    "RUNS",
    "SEARCH",
    "TRACE",
    "CannotWrite",
    "RunWriter",
    "claim",
    "holding",
    "image_file",
    "new_folder",
    "read_record",
    "replace_with_anonymous",
    "require_schema",
    "require_unused",
    "revising",
    "rewrite",
    "shown_folder",
    "to_json",
    "with_what_is_kept",
    "write_arrays",
    "write_folder",
    "write_record",
    "write_result",
    "write_whole",
    "writing",
]
