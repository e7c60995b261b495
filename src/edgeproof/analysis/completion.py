"""Whether a run is complete, and what `--resume` has left to measure."""

from edgeproof.schema.record import FIRST_SCHEMA, Failed, GroupEnded, HandedOver, Noted, Record, Tuned

# A process that died or hung may work the next time. The other failures are the runtime's own answer, and would repeat.
RETRIED = ("crashed", "timeout")


def unended(record: Record) -> list[int]:
    """Return the groups that were cut short, or whose turn never came."""
    ended = {event.group for event in record.events if isinstance(event, GroupEnded)}
    return [k for k, group in enumerate(record.header.groups) if group.waiting or (group.variants and k not in ended)]


def failures(record: Record) -> dict[int, Failed]:
    """Return the last failure of each row that has one."""
    return {event.row: event for event in record.events if isinstance(event, Failed)}


def unfinished(record: Record) -> list[int]:
    """Return the groups that did not end, or that have a row which is worth another try."""
    crashed = (row for row, failure in failures(record).items() if failure.status in RETRIED)
    return sorted({*unended(record), *(record.header.candidates[row].group for row in crashed)})


def awaits_handover(record: Record) -> bool:
    """Return whether it is a run of `convert` that has not yet written its files."""
    converting = any(group.converting for group in record.header.plan.groups)
    return converting and not any(isinstance(event, HandedOver) for event in record.events)


def is_complete(record: Record) -> bool:
    if record.header.schema == FIRST_SCHEMA:  # A stored run keeps what it said, and these counted only the groups.
        return not unended(record)
    searches = (event for event in record.events if isinstance(event, Tuned))
    confirmed = all(each.confirmed and not each.crashes for each in searches)
    return confirmed and not unfinished(record) and not awaits_handover(record)


def is_cut_short(record: Record) -> bool:
    """Return whether the work itself stopped early, as opposed to some rows having crashed."""
    if is_complete(record):
        return False
    not_resumed = any(isinstance(event, Noted) and event.note.code == "not-resumed" for event in record.events)
    unconfirmed = any(isinstance(event, Tuned) and not event.confirmed for event in record.events)
    return bool(unended(record)) or not_resumed or unconfirmed or awaits_handover(record)
