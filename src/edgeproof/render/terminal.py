"""What the commands print, within 100 columns."""

from collections import defaultdict
from collections.abc import Iterator

from rich.text import Text

from edgeproof.errors import listing
from edgeproof.notes import CODES
from edgeproof.render import cells, sections, tables
from edgeproof.render.cells import WIDTH, columns, paragraph
from edgeproof.render.views import view_of
from edgeproof.schema.performance import Profile
from edgeproof.schema.plan import LOCAL
from edgeproof.schema.result import Group, Health, Result, Row, Tuning
from edgeproof.schema.store import REPORT, TRACE, shown_folder

VARIANT, ROUTE, SPEEDUP, PLACEMENT = map(cells.HEADINGS.index, ("variant", "route", "speed-up", "placement"))
SHRINK = ((ROUTE, 17), (PLACEMENT, 13), (ROUTE, 13), (PLACEMENT, 9), (VARIANT, 6), (SPEEDUP, 12), (ROUTE, 7))
# The report has these too.
MAKE_ROOM_FOR_COST = ("first", "load")
MOST_CHANGES = 10
# With more models than this, the summary stands for their tables.
MOST_TABLES = 3
MOST_OPERATORS = 12
PROFILES_ACROSS = 7
MOST_LAYERS = 72
CURVE_WIDTH = 60


def result_text(result: Result) -> str:
    return "".join(line.plain + "\n" for line in result_lines(result, verbose=True))


def result_lines(result: Result, verbose: bool = False) -> Iterator[Text]:
    """Yield the answer, what went wrong, and what was asked for by a flag. `verbose` adds all the evidence."""
    if view := view_of(result):
        yield from view.lines(result)
        yield Text()
    elif len(result.groups) > 1:
        yield Text("Summary", "bold")
        table, shrink = [sections.SUMMARY_HEADINGS, *sections.summary(result)], ((0, 28), (2, 17), (0, 12), (2, 12))
        yield from columns(table, right=(3, 5, 6), shrink=shrink, breaks=" ,_", headings=1)
        yield Text()
    if not view and len(result.groups) > MOST_TABLES and not verbose:
        yield from _many_groups_lines(result)
    elif not view:
        for group in result.groups:
            yield from _group_lines(result, group, verbose)
    if result.tuning:
        yield from _tuning_lines(result, result.tuning, verbose)
    if kept := tables.kept_files(result):
        yield Text(tables.KEPT, "bold")
        yield from (Text(f"  {cells.printable(file)}") for file in kept)  # Not wrapped, to be copied.
        yield Text()
    if not result.complete:
        yield from paragraph(tables.what_happened(result), "yellow")
        if command := tables.how_to_finish(result):
            yield Text(cells.printable(command), "yellow")  # Not wrapped, so that it can be copied.
    yield Text(f"Saved in {cells.printable(shown_folder(result))}, with {REPORT}", "dim")
    if not verbose and not view:
        yield Text("Every check and note is there, and in `edgeproof report FOLDER --verbose`.", "dim")


def _many_groups_lines(result: Result) -> Iterator[Text]:
    """Yield each model's findings. A note that several models share is said once."""
    lines, about = [], defaultdict(list)
    for group in result.groups:
        names = {int(line[0]): " on ".join(filter(None, line[1:3])) for line in cells.table(result, group)}
        for each in sections.findings(result, group):
            if each.kind == "cause":
                lines.append((cells.title(group), f"{listing((names[k] for k in each.rows), 2)}: {each.text}"))
            else:
                about[each.code].append((cells.title(group), each.text))
    for code, said in about.items():
        titles, texts = (list(dict.fromkeys(each)) for each in zip(*said, strict=True))
        who = titles[0] if len(titles) == 1 else "all" if len(titles) == len(result.groups) else listing(titles, 2)
        lines.append((who, texts[0] if len(texts) == 1 or code not in CODES else CODES[code].meaning))
    if lines:
        yield from columns(lines, indent=2, breaks=" _")
        yield Text()


def _group_lines(result: Result, group: Group, verbose: bool) -> Iterator[Text]:
    if not group.variants:
        yield from paragraph(f"{cells.title(group)}: skipped", "bold")
        yield from columns([(rows, note.message) for rows, note in sections.note_lines(result, group)], indent=2)
        yield Text()
        return
    yield from paragraph(cells.headline(result, group), "bold")
    yield Text()
    yield from _table_lines(result, group)
    yield Text()
    yield from paragraph(group.advice, "bold")
    yield Text()
    found = [each for each in sections.beyond_the_advice(result, group) if each.kind == "cause" or not verbose]
    rest = [*columns([sections.finding_line(result, each) for each in found], indent=2)]
    rest += _asked_for_lines(result, group, verbose)
    rest += _evidence_lines(result, group) if verbose else []
    yield from [*rest, Text()] if rest else []


def _asked_for_lines(result: Result, group: Group, verbose: bool) -> Iterator[Text]:
    """Yield what only a flag or a named route brings: labels, an engine, load patterns, --locate and --profile."""
    rows = cells.rows_of(result, group)
    if not verbose and (scores := sections.accuracy_line(rows)):
        yield from paragraph(scores)
    yield from _engine_lines(result, group, verbose)
    yield from _load_lines(rows)
    for number, row in rows.items():
        if row.divergence and row.divergence.layers:
            yield from paragraph(f"Error by layer: row {number} against {row.divergence.against}; taller is worse")
            yield Text("  " + sections.curve(row.divergence, WIDTH - 2))
            yield from columns(sections.layer_lines(row.divergence), right=(1, 3), indent=2)
    yield from _profile_lines(tables.profiles(result, group))


def _evidence_lines(result: Result, group: Group) -> Iterator[Text]:
    if named := tables.device_lines(result, group):
        yield Text("Devices")
        yield from columns(named, indent=2)
        yield from columns(tables.accelerator_table(result, group), indent=2, headings=1)
    if speeds := tables.generation_table(result, group):
        yield Text(tables.GENERATION)
        yield from columns(speeds, indent=2, headings=1)
    if factors := sections.real_time_lines(result, group):
        yield Text(sections.REAL_TIME)
        yield from columns(factors, indent=2)
    yield from paragraph(sections.task_line(group)) if group.task else ()
    for title, checks in sections.check_lines(result, group).items():
        yield from paragraph(title)
        yield from columns([(rows, check.verdict, sections.evidence(check)) for rows, check in checks], indent=2)
    if drifts := sections.drift_lines(result, group):
        yield Text(sections.DRIFT)
        yield from columns(drifts, indent=2)
    if continuations := sections.continuation_lines(result, group):
        yield Text(sections.CONTINUATIONS)
        yield from columns(continuations, indent=2)
    if changed := sections.changed_lines(result, group, MOST_CHANGES):
        yield Text("Answers that changed from the baseline's")
        yield from columns(changed, indent=2)
    yield Text("Files and their inputs")
    yield from columns(sections.variant_lines(group), indent=2)
    if notes := sections.note_lines(result, group):
        yield Text("Notes")
        yield from columns([(rows, note.message) for rows, note in notes], indent=2)


def _table_lines(result: Result, group: Group) -> Iterator[Text]:
    """Return the lines of a group's main table. Where nothing was timed, the columns of times are left out."""
    timed = any(row.load_ms or row.calls for row in cells.rows_of(result, group).values())
    body, (headings, units) = cells.table(result, group), cells.headings(result, group)
    kept = list(range(len(headings))) if timed else cells.untimed_columns(headings)
    top: list[tuple[str, ...]] = [headings, units] if timed or headings != cells.HEADINGS else [headings]

    def too_wide() -> bool:
        return sum(max(len(line[k]) for line in (*top, *body)) + 1 for k in kept) > WIDTH + 1

    # A shorter heading often spares a row its second line.
    if too_wide():
        top[0] = tuple("mem" if heading == "memory" else heading for heading in headings)
    for name in MAKE_ROOM_FOR_COST if timed and headings != cells.HEADINGS else ():
        if too_wide():
            kept.remove(headings.index(name))
    lines = [[line[k] for k in kept] for line in (*top, *body)]
    return columns(
        lines,
        right=[place for place, k in enumerate(kept) if k in cells.NUMERIC],
        shrink=[(kept.index(k), least) for k, least in SHRINK if k in kept],
        breaks=" ,",
        headings=len(top),
        bold=[k for k, row in enumerate(body, len(top)) if int(row[0]) - 1 == group.best],
    )


def _load_lines(rows: dict[int, Row]) -> Iterator[Text]:
    for title, table in tables.load_tables(rows).items():
        yield Text(title)
        yield from columns(table, right=range(1, len(table[0])), indent=2, headings=1)
    curves = [
        (str(number), name, span, "".join(cells.BARS[round(7 * v)] for v in values[:: -(-len(values) // CURVE_WIDTH)]))
        for number, row in rows.items()
        if row.load and row.load.sustained
        for name, span, values in tables.sustained_series(row.load.sustained.windows)
    ]
    if curves:
        yield Text("Over time, each on its own scale")
        yield from columns(curves, indent=2)


def _tuning_lines(result: Result, tuning: Tuning, verbose: bool) -> Iterator[Text]:
    if tuning.search.offers:
        yield from paragraph(tables.TRADE_OFF)
        offers = tables.offers_table(tuning)
        yield from columns([line[:-1] for line in offers], right=(3, 4), indent=2, headings=1, breaks=" ,")
        for kind, *_, remark in offers[1:]:  # As a column, these would wrap after every other word.
            yield from paragraph(f"The best {kind}: {remark}.") if remark else ()
        yield Text()
    yield from paragraph(tables.search_headline(tuning))
    if verbose or not tuning.improved:
        yield from columns(tables.search_table(tuning), right=(2, 3), indent=2, headings=1, breaks=" ,")
    if files := tables.search_files(tuning):
        yield Text()
        yield from paragraph(f"In {shown_folder(result)}", "bold")
        yield from columns(files, indent=2, shrink=((1, 15), (0, 24)))  # The names stay whole, to be copied.
    yield Text()


def _engine_lines(result: Result, group: Group, verbose: bool) -> Iterator[Text]:
    engines = tables.engines(result, group)
    if engines:
        yield Text(tables.TITLE)
        yield from columns(tables.engine_table(result, group), right=range(1, 7), indent=2, headings=1)
        yield Text(tables.HOST_TITLE)
        yield from columns(tables.host_table(result, group), right=range(1, 5), indent=2, headings=1)
    for number, each in engines.items():
        most = MOST_LAYERS if verbose and len(engines) == 1 else MOST_OPERATORS
        yield Text(
            f"Where row {number}'s cycles go" + (f": the {most} slowest layers" if len(each.layers) > most else "")
        )
        yield from columns(tables.layer_table(each, most), right=tables.LAYER_FIGURES, indent=2, headings=1)


def _profile_lines(shown: dict[int, Profile]) -> Iterator[Text]:
    if not shown:
        return
    yield Text(f"Profile, from a pass apart from the timing; {TRACE} in the run's folder opens in Perfetto")
    numbers = list(shown)
    for start in range(0, len(numbers), PROFILES_ACROSS):
        table = tables.family_table({k: shown[k] for k in numbers[start : start + PROFILES_ACROSS]})
        yield from columns(table, right=range(1, len(table[0])), indent=2, headings=1)
    yield from columns([(caveat,) for caveat in [tables.profile_caveat(shown)] if caveat], indent=2)
    for number, profile in shown.items():
        yield Text(f"Slowest in row {number}{'*' if profile.queued else ''}: ms, share, operator, device, kernel")
        slowest = tables.slowest_table(profile, max(3, MOST_OPERATORS // len(shown)))
        yield from columns(slowest, right=(0, 1), indent=2, shrink=((4, 28), (2, 24), (3, 12)))


def health_lines(health: Health) -> Iterator[Text]:
    machine = health.machine
    title = f"edgeproof {health.version}, Python {machine.python}, {machine.system}, {cells.machine(machine)}"
    if health.host != LOCAL:
        title += f", on {health.host}"
    yield from paragraph(title, "bold")
    yield Text()
    yield from columns([(r.route, r.status, r.runtime or "", r.message) for r in health.routes], indent=2)
    for note in health.notes:
        yield Text()
        yield from paragraph(note.message)
