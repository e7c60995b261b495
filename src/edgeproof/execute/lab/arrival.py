"""Takes in what a job returned. It is only data: its size, its names and its record are checked first."""

import re
import shutil
from collections.abc import Mapping
from pathlib import Path

import msgspec
from msgspec.structs import replace

from edgeproof import store
from edgeproof.errors import Refusal
from edgeproof.execute.lab.job import MOST_RESULT_BYTES, RUN_FILE, Outcome, renamed
from edgeproof.execute.lab.merging import Source, combined
from edgeproof.execute.lab.parts import Part
from edgeproof.record import Record
from edgeproof.sources import cache

BARE_NAME = re.compile(r"[^./\\\0][^/\\\0]{0,250}")
MOST_PROBLEM_CHARACTERS = 2000
# For the names and the framing.
SLACK_BYTES = 2**24


def take_in(part: Part, returned: object, revisions: Mapping[str, str | None]) -> None:
    """Leaves a whole run in the part's folder, or fails the part."""
    staging = part.home / "arriving"
    try:
        if not isinstance(returned, bytes) or len(returned) > MOST_RESULT_BYTES + SLACK_BYTES:
            raise ValueError("it is too large, or not bytes")
        outcome = msgspec.msgpack.decode(returned, type=Outcome)
        if outcome.problem:
            return part.fail(outcome.problem[:MOST_PROBLEM_CHARACTERS])
        _unpack(outcome, staging)
        store.rewrite(_as_ours(_checked(staging, part), part, revisions))
        with store.writing(part.home):
            staging.rename(part.folder)
    except (msgspec.DecodeError, ValueError, LookupError, TypeError) as error:
        part.fail(f"What its Dask worker returned makes no sense: {str(error)[:200]}.")
    finally:
        shutil.rmtree(staging, ignore_errors=True)
    return None


def _unpack(outcome: Outcome, folder: Path) -> None:
    strange = [name for name in outcome.files if not RUN_FILE.fullmatch(name)]
    strange += [name for files in outcome.made.values() for name in files if not BARE_NAME.fullmatch(name)]
    if strange:
        raise ValueError(f"it has a file called {strange[0]!r}")
    made = {path: _keep(files) for path, files in outcome.made.items()}
    with store.writing(folder):
        for name, data in outcome.files.items():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_bytes(renamed(data, made) if name in (store.HEADER, store.EVENTS) else data)


def _keep(files: Mapping[str, bytes]) -> str:
    """Puts a variant that was made there into the cache here, and gives its path."""
    kept = {name: cache.add([data], name, name, None, len(data))[0] for name, data in files.items()}
    model = list(kept)[0]  # noqa: RUF015 - An IndexError is caught, where a StopIteration would not be.
    return str(cache.bundle(kept) / model if len(kept) > 1 else kept[model])


def _checked(folder: Path, part: Part) -> Record:
    try:
        record = store.read_record(folder)
    except Refusal:
        raise ValueError("its record cannot be read") from None
    if [group.host for group in record.header.groups] != [group.host_name for group in part.plan.groups]:
        raise ValueError("its record is that of another job")
    # What cannot be merged would cost the other jobs' results too.
    combined(record, [Source(record, number) for number in range(len(part.groups))], None)
    return record


def _as_ours(record: Record, part: Part, revisions: Mapping[str, str | None]) -> Record:
    groups = [
        replace(group, variants=[replace(v, revision=revisions.get(v.path, v.revision)) for v in group.variants])
        for group in record.header.groups
    ]
    return replace(record, header=replace(record.header, plan=part.plan, groups=groups, directory=str(Path.cwd())))
