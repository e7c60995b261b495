"""The part of a record's integrity that only the tasks know: whether their observations are whole."""

from edgeproof.analysis.agreement.tasks import TASKS
from edgeproof.analysis.ledger import Ledger
from edgeproof.record import Compared, Record, Tasked
from edgeproof.record.integrity import damaged


def require_readable(record: Record, ledger: Ledger) -> None:
    for tasked in ledger.all(Tasked):
        if tasked.task not in TASKS:
            raise damaged(record, f"there is no task {tasked.task[:40]!r}")
    for group, kind, subject in dict.fromkeys((each.group, each.kind, each.subject) for each in ledger.all(Compared)):
        seen = ledger.observations(group, kind, subject)
        if seen.faults or not seen.task.keys() - {"metric"}:
            continue
        own = record.header.candidates[subject].variant if kind == "runtime" else subject
        read_as = ledger.last(Tasked, group=group, variant=0 if kind in ("precision", "overall") else own)
        if read_as is None:
            raise damaged(record, "the task of some observations is missing")
        try:
            TASKS[read_as.task].figures(seen.task, record.header.plan.groups[group].checking)
        except (LookupError, ValueError, ArithmeticError) as error:
            raise damaged(record, f"some observations of the task {read_as.task} are missing") from error
