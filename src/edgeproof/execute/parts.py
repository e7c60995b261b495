"""Split a run into parts, and merge them into one record.

A part is some groups of a run on one host. It is a whole run of its own, in the folder `parts`, until merged.
"""

import shutil
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import msgspec
from msgspec.structs import replace

from edgeproof.analysis import completion
from edgeproof.errors import Refusal, listing
from edgeproof.execute.group import new_header, unprepared
from edgeproof.notes import Note
from edgeproof.schema import store
from edgeproof.schema.plan import Plan
from edgeproof.schema.record import READABLE_SCHEMAS, Candidate, Compared, Event, Noted, Opened, Record, Shown, Skipped
from edgeproof.schema.store import PARTS
from edgeproof.worker import machine

# One record from the groups of several, with rows and groups numbered anew.


class Source(NamedTuple):
    """A group to take from a record. `problem` is why a later try at it failed."""

    record: Record
    group: int
    problem: str = ""


def combined(whole: Record, sources: Sequence[Source], staging: Path | None) -> Record:
    """Return one record with the groups of these sources.

    The groups' files are copied into `staging` under their new numbers. Without it they stay where they are.
    """
    candidates: dict[int, Candidate] = {}
    skipped: list[Skipped] = []
    groups, events = [], list[Event]()
    sorted_events = {id(record): _by_group(record) for record in {id(s.record): s.record for s in sources}.values()}
    for number, (record, old, problem) in enumerate(sources):
        header, first = record.header, len(candidates) + len(skipped)
        ran = {row: each for row, each in header.candidates.items() if each.group == old}
        left = {each.row: each for each in header.skipped if each.group == old}
        rows = {row: first + k for k, row in enumerate(sorted([*ran, *left]))}
        candidates |= {rows[row]: replace(each, group=number) for row, each in ran.items()}
        group = header.groups[old]
        reason = problem if group.waiting else ""
        skipped += [
            replace(each, row=rows[row], group=number, message=reason or each.message) for row, each in left.items()
        ]
        groups.append(replace(group, machine=group.machine or (None if group.waiting else header.machine)))
        home = Path(record.folder)
        for event in sorted_events[id(record)][old]:
            events.append(_with_files(_renumbered(event, number, rows), home, old, number, Path(whole.folder), staging))
        if problem and not reason:
            events.append(Noted(number, None, Note("not-resumed", problem)))
    # A run of an earlier release that was resumed holds events of the later format.
    schema = max((source.record.header.schema for source in sources), key=READABLE_SCHEMAS.index)
    header = replace(whole.header, schema=schema, groups=groups, candidates=candidates, skipped=skipped)
    return Record(whole.folder, header, events)


def _by_group(record: Record) -> dict[int, list[Event]]:
    found: dict[int, list[Event]] = defaultdict(list)
    for event in record.events:
        row = getattr(event, "row", None)
        found[getattr(event, "group", 0) if row is None else record.header.candidates[row].group].append(event)
    return found


def _renumbered(event: Event, group: int, rows: dict[int, int]) -> Event:
    changes = {"group": group} if hasattr(event, "group") else {}
    if (row := getattr(event, "row", None)) is not None:
        changes["row"] = rows[row]
    if isinstance(event, Compared) and event.kind in ("runtime", "overall"):
        changes["subject"] = rows[event.subject]
    return replace(event, **changes)


def _with_files(event: Event, home: Path, old: int, group: int, folder: Path, staging: Path | None) -> Event:
    if isinstance(event, Opened) and event.outputs:
        # Only its name is taken, since the record may have come from another machine.
        file, place = home / store.OUTPUTS / Path(event.outputs).name, f"{store.OUTPUTS}/{event.row}.npz"
        if staging is None:
            return replace(event, outputs=file.relative_to(folder).as_posix())
        _copy(file, staging / place)
        return replace(event, outputs=place)
    if isinstance(event, Shown) and staging is not None:
        _copy(store.image_file(home, old, event.sample), store.image_file(staging, group, event.sample))
    return event


def _copy(file: Path, place: Path) -> None:
    if file.is_file():
        place.unlink(missing_ok=True)  # Several rows may show one image.
        try:
            place.hardlink_to(file)  # It takes no space.
        except OSError:
            shutil.copyfile(file, place)


# A second try at a group: whether it replaces the first, and what it must still say of the first.


@dataclass(frozen=True)
class Attempt:
    record: Record
    group: int

    @property
    def ended(self) -> bool:
        return self.group not in completion.unended(self.record)

    @property
    def rows(self) -> dict[int, str]:
        """The name of each row. Its number may differ from one attempt to the next."""
        header = self.record.header
        variants = header.groups[self.group].variants
        own = {row: each for row, each in header.candidates.items() if each.group == self.group}
        return {row: f"{variants[each.variant].path} on {each.route}" for row, each in own.items()}

    @property
    def measured(self) -> list[str]:
        failed = completion.failures(self.record)
        return [name for row, name in self.rows.items() if row not in failed]

    def notes(self, code: str) -> list[Noted]:
        noted = (event for event in self.record.events if isinstance(event, Noted))
        return [event for event in noted if event.group == self.group and event.note.code == code]


def after_retry(earlier: Attempt, later: Attempt) -> tuple[Record | None, str]:
    """Return the later record if its group is to replace the earlier one. Else return None, and the reason if any.

    A group is replaced whole or not at all, since times compare only within the same minutes.
    """
    if not later.ended:
        return None, next((event.note.message for event in later.notes("link-lost")), "")
    if earlier.ended and len(later.measured) < len(earlier.measured):
        lost = listing(name for name in earlier.measured if name not in later.measured)
        return None, f"Another try did not measure {lost}, so the earlier one is kept."
    notes = [*_on_crashes(earlier, later), *_on_files(earlier, later)]
    return replace(later.record, events=[*later.record.events, *dict.fromkeys(notes)]), ""


def _on_crashes(earlier: Attempt, later: Attempt) -> Iterator[Noted]:
    """Yield notes on the rows that crashed or timed out earlier.

    One that crashes only now and then must not look reliable.
    """
    names, now = earlier.rows, {name: row for row, name in later.rows.items()}
    found = [(event.row, event.note) for event in earlier.notes("retried")]
    for row, failure in completion.failures(earlier.record).items():
        if failure.status in completion.RETRIED:
            found.append((row, Note("retried", f"An earlier try of this row did not finish. {failure.message}")))
    for number, note in found:
        if number is not None and (name := names.get(number)) in now:
            yield Noted(later.group, now[name], note)


def _on_files(earlier: Attempt, later: Attempt) -> Iterator[Noted]:
    before, after = (
        {v.path: v.hashes for v in each.record.header.groups[each.group].variants} for each in (earlier, later)
    )
    if changed := [path for path, hashes in after.items() if before.get(path, hashes) != hashes]:
        message = f"{listing(changed)} changed before the run was resumed. These rows were all measured after that."
        yield Noted(later.group, None, Note("model-changed", message))


MANIFEST, RUN = "part.json", "run"
SCHEMA = "edgeproof.part/1"
WAITING = "It was not measured: the run ended before its turn."


class Manifest(msgspec.Struct, frozen=True):
    groups: list[int]
    # Why the part has no run.
    problem: str = ""
    schema: str = SCHEMA


@dataclass(frozen=True)
class Part:
    groups: list[int]
    plan: Plan
    home: Path

    @property
    def folder(self) -> Path:
        """The folder for its run, which `new_part` does not create."""
        return self.home / RUN

    def fail(self, problem: str) -> None:
        with store.writing(self.home):
            store.write_whole(self.home / MANIFEST, store.to_json(Manifest(self.groups, problem)))


def new_part(folder: Path, plan: Plan, groups: list[int]) -> Part:
    part = Part(groups, replace(plan, groups=tuple(plan.groups[k] for k in groups)), folder / PARTS / str(groups[0]))
    with store.writing(part.home):
        part.home.mkdir(parents=True)
    part.fail("")
    return part


def begin(plan: Plan, out: Path | None) -> Path:
    """Create a run in which every group is still waiting, and return its folder."""
    records = [unprepared(group.name, group.host_name, waiting=True) for group in plan.groups]
    skipped = [Skipped(k, k, group.variants[0], WAITING) for k, group in enumerate(plan.groups)]
    header = new_header(plan, machine.describe(), records, {}, skipped)
    store.require_unused(out)
    return store.claim(header, out, records[0].name)


def read_whole(run: Path) -> Record:
    """Read a run's record, with what its parts hold so far. Nothing is changed, so the run may still be going on."""
    record = store.read_record(run)
    return combined(record, _sources(record), None) if Path(record.folder, PARTS).is_dir() else record


def absorb(folder: Path) -> Record:
    """Merge the parts into the run's own record, for good."""
    record = store.read_record(folder)
    folder = Path(record.folder)
    if (folder / PARTS).is_dir():
        with store.revising(folder) as draft:
            for name in (store.OUTPUTS, store.IMAGES, PARTS):
                (draft / name).mkdir()
            record = combined(record, _sources(record), draft)
            store.write_record(record, draft)
    return record


def _sources(record: Record) -> list[Source]:
    """Return where each group comes from.

    A part's group replaces one that is waiting or, once it has ended, an earlier try.
    """
    sources = [Source(record, k) for k in range(len(record.header.groups))]
    for file in sorted(Path(record.folder, PARTS).glob(f"*/{MANIFEST}")):
        with suppress(msgspec.DecodeError, UnicodeDecodeError, OSError, IndexError):  # A damaged part is measured anew.
            store.require_schema(text := file.read_bytes(), [SCHEMA], file)
            manifest = msgspec.json.decode(text, type=Manifest)
            for number in manifest.groups:
                sources[number] = Source(record, number, manifest.problem)
            with suppress(Refusal):  # It has not begun.
                part = store.read_record(file.parent / RUN)
                for own, number in enumerate(manifest.groups):
                    if record.header.groups[number].waiting:
                        sources[number] = Source(part, own)
                        continue
                    later, problem = after_retry(Attempt(record, number), Attempt(part, own))
                    sources[number] = (
                        Source(later, own) if later else Source(record, number, problem or manifest.problem)
                    )
    return sources
