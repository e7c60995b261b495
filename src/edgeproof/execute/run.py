"""Carries out a plan."""

from datetime import UTC, datetime
from pathlib import Path

import msgspec

from edgeproof import store
from edgeproof.errors import Refusal
from edgeproof.execute.checking import CheckPass
from edgeproof.execute.context import Context, Progress
from edgeproof.execute.prepare import prepare
from edgeproof.execute.timing import time_group
from edgeproof.hosts.local import HostLost, LocalHost
from edgeproof.plan import Plan
from edgeproof.record import GroupEnded, Header
from edgeproof.result import Machine
from edgeproof.version import __version__


def execute(plan: Plan, out: Path | None, progress: Progress) -> tuple[Path, bool]:
    """Gives the run's folder, and whether Ctrl-C cut the run short."""
    if out is not None:
        store.require_unused(out)
    with LocalHost() as host:  # It starts up while the models are read.
        groups = prepare(plan)
        header = Header(
            version=__version__,
            created=datetime.now(UTC).isoformat(timespec="seconds"),
            plan=plan,
            machine=msgspec.convert(host.ask("describe"), Machine),
            groups=[group.record(host.name) for group in groups],
            candidates=[candidate for group in groups for candidate in group.candidates.values()],
        )
        writer = store.RunWriter(header, out)
        try:
            for group in groups:
                _measure(Context(group, host, writer, progress, plan.seed), plan)
        except KeyboardInterrupt:
            return writer.folder, True
        except Refusal:
            writer.discard_unless_timed()
            raise
    return writer.folder, False


def _measure(context: Context, plan: Plan) -> None:
    try:
        CheckPass(context).run()
        time_group(context, plan.timing)
    except HostLost as lost:
        for row in context.alive:
            context.fail(row, "crashed", f"The process that runs the workers died ({lost}).")
    context.writer.add(GroupEnded(context.group.number))
