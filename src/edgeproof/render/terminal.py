"""What the commands print, within 100 columns."""

from collections.abc import Iterator

from rich.text import Text

from edgeproof.render import cells, sections, tables
from edgeproof.render.cells import WIDTH, columns, paragraph
from edgeproof.render.views import view_of
from edgeproof.schema.performance import Profile
from edgeproof.schema.plan import LOCAL
from edgeproof.schema.result import Group, Health, Result, Row, Tuning
from edgeproof.schema.store import REPORT, TRACE, shown_folder

VARIANT, ROUTE, SPEEDUP, PLACEMENT = map(cells.HEADINGS.index, ("variant", "route", "speed-up", "placement"))
SHRINK = ((ROUTE, 17), (PLACEMENT, 13), (ROUTE, 13), (PLACEMENT, 9), (VARIANT, 6), (SPEEDUP, 12), (ROUTE, 7))
UNTIMED = ("#", "variant", "route", "placement", "verdict")
# The report has these too.
MAKE_ROOM_FOR_COST = ("first", "load")
MOST_CHANGES = 10
MOST_OPERATORS = 12
PROFILES_ACROSS = 7
MOST_LAYERS = 72
CURVE_WIDTH = 60


def result_text(result: Result) -> str:
    return "".join(line.plain + "\n" for line in result_lines(result))


def result_lines(result: Result) -> Iterator[Text]:
    if view := view_of(result):
        yield from view.lines(result)
        yield Text()
    for group in [] if view else result.groups:
        yield from _group_lines(result, group)
        yield Text()
    if len(result.groups) > 1 and not view:
        yield Text("Summary", "bold")
        shrink = ((0, 28), (2, 17), (0, 12), (2, 12))
        yield from columns(
            [sections.SUMMARY_HEADINGS, *sections.summary(result)],
            right=(3, 5, 6),
            shrink=shrink,
            breaks=" ,_",
            headings=1,
        )
        yield Text()
    if result.tuning:
        yield from _tuning_lines(result, result.tuning)
    if not result.complete:
        yield from paragraph(tables.what_happened(result), "yellow")
        if command := tables.how_to_finish(result):
            yield Text(cells.printable(command), "yellow")  # Not wrapped, so that it can be copied.
    yield Text(f"Saved in {cells.printable(shown_folder(result))}, with {REPORT}", "dim")


def _group_lines(result: Result, group: Group) -> Iterator[Text]:
    if not group.variants:
        yield from paragraph(f"{cells.title(group)}: skipped", "bold")
        yield from columns([(rows, note.message) for rows, note in sections.note_lines(result, group)], indent=2)
        return
    yield from paragraph(cells.headline(result, group), "bold")
    yield Text()
    yield from _table_lines(result, group)
    yield Text()
    yield from paragraph(group.advice, "bold")
    yield Text()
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
    yield from _engine_lines(result, group)
    yield from _load_lines(cells.rows_of(result, group))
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
    for number, row in cells.rows_of(result, group).items():
        if row.divergence and row.divergence.layers:
            yield from paragraph(f"Error by layer: row {number} against {row.divergence.against}; taller is worse")
            yield Text("  " + sections.curve(row.divergence, WIDTH - 2))
            yield from columns(sections.layer_lines(row.divergence), right=(1, 3), indent=2)
    yield from _profile_lines(tables.profiles(result, group))
    yield Text("Files and their inputs")
    yield from columns(sections.variant_lines(group), indent=2)
    if notes := sections.note_lines(result, group):
        yield Text("Notes")
        yield from columns([(rows, note.message) for rows, note in notes], indent=2)


def _table_lines(result: Result, group: Group) -> Iterator[Text]:
    """Return the lines of a group's main table. Where nothing was timed, the columns of times are left out."""
    timed = any(row.load_ms or row.calls for row in cells.rows_of(result, group).values())
    body, (headings, units) = cells.table(result, group), cells.headings(result, group)
    kept = [k for k, name in enumerate(headings) if timed or name in UNTIMED or k >= len(cells.HEADINGS)]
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


def _tuning_lines(result: Result, tuning: Tuning) -> Iterator[Text]:
    if tuning.search.offers:
        yield from paragraph(tables.TRADE_OFF)
        yield from columns(tables.offers_table(tuning), right=(3, 4), indent=2, headings=1, breaks=" ,")
        yield Text()
    yield from paragraph(tables.search_headline(tuning))
    yield from columns(tables.search_table(tuning), right=(2, 3), indent=2, headings=1, breaks=" ,")
    if files := tables.search_files(tuning):
        yield Text()
        yield from paragraph(f"In {shown_folder(result)}", "bold")
        yield from columns(files, indent=2)
    yield Text()


def _engine_lines(result: Result, group: Group) -> Iterator[Text]:
    engines = tables.engines(result, group)
    if engines:
        yield Text(tables.TITLE)
        yield from columns(tables.engine_table(result, group), right=range(1, 7), indent=2, headings=1)
    for number, each in engines.items():
        most = MOST_LAYERS if len(engines) == 1 else MOST_OPERATORS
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
