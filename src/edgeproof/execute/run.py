"""Carry out a plan on one host."""

from collections.abc import Callable, Mapping
from contextlib import ExitStack
from pathlib import Path

from edgeproof.checks.event_index import EventIndex
from edgeproof.checks.verdict import judge_row
from edgeproof.errors import Refusal, in_one_line
from edgeproof.execute.checking.check_pass import CheckPass
from edgeproof.execute.checking.diagnosis import Diagnosis
from edgeproof.execute.context import Context, joining
from edgeproof.execute.generation.text import TextFeed
from edgeproof.execute.generation.timing import measure_generation
from edgeproof.execute.group import Browsers, PreparedGroup, new_header
from edgeproof.execute.load_patterns import apply_loads
from edgeproof.execute.prepare import Preparation
from edgeproof.execute.real_states import with_real_states
from edgeproof.execute.route_selection import HostInventory, all_named_routes
from edgeproof.execute.timing import profile_group, time_group
from edgeproof.hosts.base import HostLost, LinkLost, LocalHost
from edgeproof.hosts.opening import open_host, refusing_if_lost
from edgeproof.inputs.feed import Memory
from edgeproof.inputs.saving import save_inputs
from edgeproof.notes import Note
from edgeproof.plugins import Function
from edgeproof.progress import Progress
from edgeproof.schema import store
from edgeproof.schema.files import is_scratch
from edgeproof.schema.plan import Plan
from edgeproof.schema.record import GroupEnded, Noted
from edgeproof.worker import exhaustion


def execute(
    plan: Plan,
    out: Path | None,
    functions: Mapping[str, Function],
    progress: Progress,
    on_link: Callable[[str], None],
    memory: Memory | None = None,
    on_prepared: Callable[[PreparedGroup], None] = lambda _: None,
) -> tuple[Path, bool]:
    """Run a plan, and return the run's folder and whether Ctrl-C cut the run short.

    `memory` keeps the samples' tensors for later runs with the same inputs.
    """
    store.require_unused(out)
    place, named = plan.groups[0].host, [route for group in plan.groups for route in all_named_routes(group)]
    with ExitStack() as stack:
        browsers = stack.enter_context(Browsers(progress, on_link))
        concurrent_runs = stack.enter_context(joining())
        host = stack.enter_context(open_host(place, named, progress))
        home = stack.enter_context(LocalHost()) if host.remote else host
        with refusing_if_lost(host):
            prepared = Preparation(plan, functions, progress, HostInventory(host), browsers)
            candidates = {row: each for group in prepared.groups for row, each in group.candidates.items()}
            header = new_header(plan, host.agent.describe(), prepared.records(host.name), candidates, prepared.skipped)
        writer = store.RunWriter(header, out)
        stack.enter_context(store.holding(writer.folder))
        try:
            for group in prepared.groups:
                on_prepared(group)
                if memory is not None:
                    group.feed.remember_in(memory)
                _measure(Context(group, host, home, writer, progress, concurrent_runs))
        except LinkLost as lost:
            writer.add(Noted(group.number, None, Note("link-lost", str(lost))))
        except KeyboardInterrupt:
            return writer.folder, True
        except Refusal as refusal:
            if isinstance(refusal, store.CannotWrite) and writer.has_verdicts:
                raise store.with_what_is_kept(refusal, writer.folder) from None
            if not writer.has_measurements:
                writer.discard()
            raise
    return writer.folder, False


def _has_only_losers(context: Context, checked: EventIndex) -> bool:
    """Return whether this is a search's confirmation, and none of its finalists passes, so that no time matters.

    Without a budget only the leader counts, since there is time for the search to go on and to confirm again.
    """
    plan = context.group.plan
    finalists = list(context.group.candidates)[1 : None if plan.timing.budget else 2] * (plan.trial == "confirming")
    return bool(finalists) and not any(judge_row(checked, row).verdict == "pass" for row in finalists)


def _measure_inferences(context: Context) -> None:
    group, checks = context.group, CheckPass(context)
    checks.run()
    if group.saved_inputs:
        save_inputs(with_real_states(group.feed, group.plan.timing.timeout), group.models, group.saved_inputs)
    checked = EventIndex(context.writer.take_recent())
    moot = _has_only_losers(context, checked)
    if not moot and not group.plan.is_searching:
        Diagnosis(context, checked).run()
    if not moot and checks.timed.samples:
        time_group(context, checks.timed)
    if group.plan.timing.profile:
        profile_group(context, EventIndex(context.writer.take_recent()))
    apply_loads(context, checks.timed)


def _measure(context: Context) -> None:
    group, writer = context.group, context.writer
    try:
        if isinstance(group.feed, TextFeed):
            measure_generation(context, group.feed, lambda: _has_only_losers(context, EventIndex(writer.take_recent())))
        else:
            _measure_inferences(context)
    except HostLost as lost:
        for row in context.alive:
            context.fail(row, "crashed", f"The process that runs the workers died ({lost}).")
        context.home.restart()
    except Refusal as refusal:
        if not group.among_others or isinstance(refusal, store.CannotWrite):
            raise
        for row in context.alive:
            context.fail(row, "failed", in_one_line(refusal))
    except Exception as error:
        if not exhaustion.is_cause_of(error):
            raise
        fix = exhaustion.advice()
        if context.writer.has_measurements and not is_scratch(context.writer.folder):
            fix += f" What was measured is kept, and `edgeproof report {context.writer.folder}` shows it."
        raise Refusal(f"Ran out of memory while measuring {group.name}.", fix) from None
    finally:
        context.reference_files.close()
        context.fixed_noise.close()
        context.closing.close()
    context.writer.add(GroupEnded(group.number))
