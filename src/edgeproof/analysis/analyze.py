"""Turn a Record into a Result."""

from collections import Counter
from statistics import median

from msgspec.structs import replace

from edgeproof.analysis import caveats, completion, loads, profiles, speed
from edgeproof.analysis.advice import advise, advise_search, best_tradeoffs, error_of, on_inputs, summary
from edgeproof.analysis.conversion_advice import advise_conversion, kept_files
from edgeproof.analysis.generation import continuation, with_generation
from edgeproof.analysis.naming import brief_routes, file_names, variant_labels
from edgeproof.analysis.speed import RowTimes
from edgeproof.checks import placement, values
from edgeproof.checks.event_index import EventIndex
from edgeproof.checks.tasks import TASKS
from edgeproof.checks.verdict import judge_row
from edgeproof.errors import plural
from edgeproof.notes import Note
from edgeproof.schema.files import nearby
from edgeproof.schema.integrity import damaged
from edgeproof.schema.performance import Speedup
from edgeproof.schema.record import (
    Block,
    Compared,
    Conditions,
    Counted,
    Driven,
    Failed,
    GroupEnded,
    HandedOver,
    Loaded,
    Located,
    Memory,
    Noted,
    Opened,
    Profiled,
    Prompted,
    Record,
    Sampled,
    SetEnded,
    Tasked,
    Tuned,
)
from edgeproof.schema.result import Group, Micro, Result, Row, Variant


def require_readable(record: Record, event_index: EventIndex) -> None:
    """Refuse a record whose task is unknown or whose observations are incomplete, which only the tasks can tell."""
    for tasked in event_index.all(Tasked):
        if tasked.task not in TASKS:
            raise damaged(record, f"there is no task {tasked.task[:40]!r}")
    for group, kind, subject in dict.fromkeys(
        (each.group, each.kind, each.subject) for each in event_index.all(Compared)
    ):
        seen = event_index.observations(group, kind, subject)
        if seen.faults or not seen.task.keys() - {"metric"}:
            continue
        own = record.header.candidates[subject].variant if kind == "runtime" else subject
        read_as = event_index.last(Tasked, group=group, variant=0 if kind in ("precision", "overall") else own)
        if read_as is None:
            raise damaged(record, "the task of some observations is missing")
        try:
            TASKS[read_as.task].metrics(seen.task, record.header.plan.groups[group].checking)
        except (LookupError, ValueError, ArithmeticError) as error:
            raise damaged(record, f"some observations of the task {read_as.task} are missing") from error


def analyze(record: Record) -> Result:
    event_index = EventIndex(record)
    require_readable(record, event_index)
    rows: dict[int, Row] = {}
    for skipped in record.header.skipped:
        row = Row(skipped.group, None, skipped.path, "", "unavailable", notes=[Note("skipped", skipped.message)])
        failed = replace(row, status="failed", verdict="fail", notes=[Note("not-converted", skipped.message)])
        rows[skipped.row] = failed if skipped.failed else row
    groups = [_group(event_index, number, rows) for number in range(len(record.header.groups))]
    timing = record.header.plan.groups[0].timing
    return Result(
        folder=record.folder,
        best=groups[0].best if len(groups) == 1 else None,
        complete=completion.is_complete(record),
        cut_short=completion.is_cut_short(record),
        anonymous=record.header.anonymous,
        created=record.header.created,
        version=record.header.version,
        machine=record.header.machine,
        groups=groups,
        rows=[rows[number] for number in sorted(rows)],
        tuning=next((summary(each, groups[0], rows) for each in event_index.all(Tuned)), None),
        converted=kept_files(record, groups[0].variants if groups else ()),
        micro=Micro(timing.survey, timing.rounds) if record.header.plan.micro else None,
    )


def _group(event_index: EventIndex, number: int, all_rows: dict[int, Row]) -> Group:
    header, record = event_index.header, event_index.header.groups[number]
    rows = {k: _row(event_index, k) for k in event_index.rows_of(number)}
    sets = event_index.all(SetEnded, group=number)
    # A set that was cut short counts only while there is no whole one.
    whole = {each.set for each in sets} or {0}
    survey = header.plan.groups[number].timing.survey
    times = {
        k: RowTimes((block for block in event_index.all(Block, row=k) if block.set in whole), survey)
        for k, row in rows.items()
        if row.calls
    }

    def compare(slower: int, faster: int) -> Speedup:
        return speed.speedup(times[slower], times[faster])

    for k, each in times.items():
        found = replace(compare(k, k), verdict="baseline") if k == min(times) else compare(min(times), k)
        sampled = event_index.last(Sampled, group=number)
        rows[k] = replace(
            rows[k],
            speedup=found,
            sets=len(each.rounds),
            real_time_factor=each.real_time_factor(sampled.seconds if sampled else {}),
            notes=[*rows[k].notes, *caveats.on_samples(each, sampled)],
        )
    rows = {k: replace(row, versus_cpu=placement.versus_cpu(event_index, k, rows, compare)) for k, row in rows.items()}
    labels = variant_labels([v.path for v in record.variants], [v.precision for v in record.variants])
    tuned = event_index.last(Tuned)
    notes = [
        *record.notes,
        *(event.note for event in event_index.all(Noted, group=number, row=None)),
        *caveats.on_conditions(event_index.all(Conditions, group=number), header.machine_of(number)),
        *caveats.on_timing(list(rows.values()), sets, header.plan.groups[number].timing, bool(tuned)),
    ]
    if record.samples < values.FEW_SAMPLES and any(
        row.verdict == "pass" and not row.generation for row in rows.values()
    ):
        few = f"{record.samples} {plural('sample', record.samples)}"
        notes.append(Note("thin-evidence", f"The checks rest on only {few}; other data may show faults."))
    answers = {tuple(top[:1]) for top in event_index.answers(number, None).values()}
    if len(answers) == 1 and record.samples >= values.FEW_SAMPLES and not record.generated:
        message = "The baseline gives every sample the same class, so the checks prove little. Give more varied data."
        notes.append(Note("one-answer", message))
    # A row read on its own still carries what holds for its whole group.
    ran = {k: row for k, row in rows.items() if row.calls or row.cycles or row.status == "ok"}
    rows |= {k: replace(row, notes=[*row.notes, *notes]) for k, row in ran.items()}
    all_rows |= rows
    advice = advise(rows, _row_names(event_index, number), compare)
    if tuned:
        folder = "RUN" if header.anonymous else nearby(event_index.folder)
        advice = advise_search(tuned, rows, record.variants, _row_names(event_index, number), folder)
    if handed_over := event_index.last(HandedOver):
        advice = advise_conversion(handed_over, all_rows, record.variants)
    builds = [note for row in rows.values() for note in row.notes if note.code == "slow-build"]
    tasked = next(iter(event_index.all(Tasked, group=number)), None)
    return Group(
        name=record.name,
        host=record.host,
        machine=header.machine_of(number),
        best=advice.best,
        tied=advice.tied,
        tradeoffs=best_tradeoffs(rows),
        advice=" ".join([advice.text, *(on_inputs(list(dict.fromkeys([*notes, *builds]))) if ran else [])]),
        task=tasked.task if tasked else None,
        task_note=tasked.reading if tasked else "",
        data=record.data,
        samples=record.samples,
        variants=[
            Variant(v.path, label, v.format, v.precision, v.sha256, v.bytes, v.inputs, v.revision, v.recipe)
            for v, label in zip(record.variants, labels, strict=True)
        ],
        notes=notes,
        continuation=continuation(event_index, number, None),
    )


def _row_names(event_index: EventIndex, group: int) -> dict[int, str]:
    files = file_names([variant.path for variant in event_index.header.groups[group].variants])
    candidates = {k: event_index.header.candidates[k] for k in event_index.rows_of(group)}
    routes = brief_routes([str(each.route) for each in candidates.values()])
    if all(each.route is None or each.route.threads == 1 for each in candidates.values()):  # That is the default.
        routes = [route.replace(",threads=1", "", 1) for route in routes]
    names = {k: f"{files[c.variant]} on {route}" for (k, c), route in zip(candidates.items(), routes, strict=True)}
    uses = Counter(names.values())
    return {k: name if uses[name] == 1 else f"{name} (row {k + 1})" for k, name in names.items()}


def _row(event_index: EventIndex, number: int) -> Row:
    candidate = event_index.header.candidates[number]
    variant = event_index.header.groups[candidate.group].variants[candidate.variant]
    row = Row(candidate.group, candidate.variant, variant.path, str(candidate.route), "interrupted")
    if failed := event_index.last(Failed, row=number):
        return replace(row, status=failed.status, notes=[Note(failed.status, failed.message)])
    opened = event_index.last(Opened, row=number)
    if opened is None:
        return row
    judged, located = judge_row(event_index, number), event_index.last(Located, row=number)
    notes, machine = judged.notes, event_index.header.machine_of(candidate.group)
    notes += (event.note for event in event_index.all(Noted, row=number))
    notes += caveats.on_placement(candidate.route, opened.placement, variant.precision, machine)
    load, load_notes = loads.load_of(event_index.all(Driven, row=number), candidate.route)
    notes += load_notes
    row = replace(
        row,
        load=load,
        status="ok" if event_index.all(GroupEnded, group=candidate.group) else "interrupted",
        verdict=judged.verdict,
        runtime=opened.runtime,
        placement=opened.placement,
        profile=next(map(profiles.profile, event_index.all(Profiled, row=number)), None),
        checks=judged.checks,
        accuracy=judged.accuracy,
        accuracy_cost=judged.cost,
        language=judged.language,
        drift=judged.drift,
        error=error_of(event_index, number) if judged.checks.made else None,
        changed=judged.changed,
        changed_count=judged.changed_count,
        divergence=located.divergence if located else None,
        outputs=opened.outputs,
        notes=notes,
    )
    row = profiles.with_counters(row, event_index.all(Counted, row=number))
    if prompted := event_index.last(Prompted, group=candidate.group):
        row = with_generation(row, number, prompted, event_index)
    return _with_times(
        row,
        event_index.all(Loaded, row=number),
        event_index.all(Block, row=number),
        event_index.all(Memory, row=number),
    )


def _with_times(row: Row, starts: list[Loaded], blocks: list[Block], memory: list[Memory]) -> Row:
    if starts:
        load_ns, first_ns = median(each.load_ns for each in starts), median(each.first_ns for each in starts)
        row = replace(row, load_ms=load_ns / 1e6, first_ms=first_ns / 1e6)
    if peak := max((each.peak_bytes or 0 for each in memory), default=0):
        before = median(each.bytes_before or 0 for each in starts)
        row = replace(row, memory_mb=peak / 1e6, model_memory_mb=(peak - before) / 1e6)
    times = [time for block in blocks for time in block.times_ns]
    if not times:
        return row
    if submits := [time for block in blocks for time in block.submit_ns]:
        readbacks = [whole - submit for whole, submit in zip(times, submits, strict=True)]
        row = replace(row, submit_ms=median(submits) / 1e6, readback_ms=median(readbacks) / 1e6)
    latency = speed.latency(times)
    samples = len({sample for block in blocks for sample in block.samples}) or None
    cpu_ms = None if blocks[0].cpu_ns is None else sum(block.cpu_ns or 0 for block in blocks) / len(times) / 1e6
    fps = 1000 / latency.p50 if latency.p50 else None
    if (at_once := blocks[0].at_once) > 1 and latency.mean:
        # Each thread always has one inference under way, so the rate follows from the mean (Little's law).
        fps = 1000 * at_once / latency.mean
        message = (
            f"With {at_once} inferences at once, its FPS (*) is their mean rate together, {fps:,.1f} per second, "
            "and not 1000 / p50. Its speed-up is that of this rate, and its times are for one inference among them, "
            "with its wait for a core."
        )
        row = replace(row, notes=[*row.notes, Note("throughput", message)])
    return replace(row, latency_ms=latency, fps=fps, cpu_ms=cpu_ms, calls=len(times), timed_samples=samples)
