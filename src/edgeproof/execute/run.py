"""Carries out a plan."""

from collections.abc import Callable, Mapping
from datetime import UTC, datetime
from pathlib import Path

import msgspec

from edgeproof import store
from edgeproof.analysis.ledger import Ledger
from edgeproof.errors import Refusal
from edgeproof.execute.browsers import Browsers
from edgeproof.execute.checking import CheckPass
from edgeproof.execute.choosing import survey_of
from edgeproof.execute.context import Context
from edgeproof.execute.diagnosing import Diagnosis
from edgeproof.execute.loading import apply_loads
from edgeproof.execute.prepare import Preparation
from edgeproof.execute.profiling import profile_group
from edgeproof.execute.timing import time_group
from edgeproof.functions import Function
from edgeproof.hosts.local import HostLost, LocalHost
from edgeproof.inputs.saving import save_inputs
from edgeproof.plan import Plan
from edgeproof.progress import Progress
from edgeproof.record import GroupEnded, Header
from edgeproof.result import Machine
from edgeproof.version import __version__


def execute(
    plan: Plan, out: Path | None, functions: Mapping[str, Function], progress: Progress, on_link: Callable[[str], None]
) -> tuple[Path, bool]:
    """Gives the run's folder, and whether Ctrl-C cut the run short."""
    if out is not None:
        store.require_unused(out)
    with Browsers(progress, on_link) as browsers, LocalHost() as host:  # The host starts up while the models are read.
        prepared = Preparation(plan, functions, progress, survey_of(host), browsers)
        header = Header(
            version=__version__,
            created=datetime.now(UTC).isoformat(timespec="seconds"),
            plan=plan,
            machine=msgspec.convert(host.ask("describe"), Machine),
            groups=prepared.records(host.name),
            candidates={row: candidate for group in prepared.groups for row, candidate in group.candidates.items()},
            skipped=prepared.skipped,
        )
        writer = store.RunWriter(header, out)
        try:
            for group in prepared.groups:
                _measure(Context(group, host, writer, progress))
        except KeyboardInterrupt:
            return writer.folder, True
        except Refusal:
            writer.discard_unless_timed()
            raise
    return writer.folder, False


def _measure(context: Context) -> None:
    group = context.group
    try:
        CheckPass(context).run()
        if group.saved_inputs:
            save_inputs(group.feed, group.models, group.saved_inputs)
        Diagnosis(context, Ledger(context.writer.take_recent())).run()
        time_group(context)
        if group.plan.timing.profile:
            profile_group(context, Ledger(context.writer.take_recent()))
        apply_loads(context)
    except HostLost as lost:
        for row in context.alive:
            context.fail(row, "crashed", f"The process that runs the workers died ({lost}).")
        context.host.restart()
    except Refusal as refusal:
        if not group.among_others:
            raise
        for row in context.alive:
            context.fail(row, "failed", f"{refusal.problem} {refusal.fix}")
    context.writer.add(GroupEnded(group.number))
