"""A result as Markdown, for a pull request or a wiki."""

import re
from collections.abc import Collection, Iterator, Sequence

from edgeproof.render import cells, sections, tables
from edgeproof.render.views import view_of
from edgeproof.schema.result import Group, Result

MOST_CHANGES = 50
MOST_OPERATORS = 10


def result_markdown(result: Result) -> str:
    view = view_of(result)
    lines = list(view.markdown(result)) if view else [line for g in result.groups for line in _group(result, g)]
    if len(result.groups) > 1 and not view:
        lines += ["## Summary", *markdown_table([sections.SUMMARY_HEADINGS, *sections.summary(result)]), ""]
    if result.tuning:
        lines += [
            "## The search",
            "",
            escaped(tables.search_headline(result.tuning)),
            *markdown_table(tables.search_table(result.tuning)),
            "",
        ]
        if result.tuning.search.offers:
            lines += [escaped(tables.TRADE_OFF), *markdown_table(tables.offers_table(result.tuning)), ""]
    if not result.complete:
        lines.append(tables.what_happened(result))
    return "\n".join(lines).rstrip() + "\n"


def escaped(text: str) -> str:
    text = cells.printable(text).lstrip().replace("&", "&amp;").replace("<", "&lt;").replace(">", "&gt;")
    # An underscore inside a word is plain text already. A web address would become a link.
    text = re.sub(r"[\\`*\[\]|~$]|(?<![^\W_])_|_(?![^\W_])|:(?=//)|(?<=www)\.", r"\\\g<0>", text)
    # At the start of a line these would begin a heading or a list.
    text = re.sub(r"^(?:\d+(?=[.)] )|(?=#+ .|[-+] .))", r"\g<0>\\", text)
    # On GitHub, @name would notify someone. Only a character in between prevents that.
    return re.sub(r"(?<!\w)@(?=\w)", "@&#8288;", text)


def _line(row: Sequence[str]) -> str:
    return "| " + " | ".join(map(escaped, row)) + " |"


def markdown_table(rows: Sequence[Sequence[str]]) -> list[str]:
    return ["", _line(rows[0]), "|---" * len(rows[0]) + "|", *map(_line, rows[1:])] if rows else []


def aligned_table(
    headings: Sequence[str], units: Sequence[str], right: Collection[int], rows: Sequence[Sequence[str]]
) -> list[str]:
    named = [f"{name} ({unit})" if unit else name for name, unit in zip(headings, units, strict=True)]
    rule = "|" + "".join("--:|" if k in right else "---|" for k in range(len(headings)))
    return [_line(named), rule, *map(_line, rows)]


def _group(result: Result, group: Group) -> Iterator[str]:
    yield from (f"## {escaped(cells.headline(result, group))}", "", f"**{escaped(group.advice)}**", "")
    yield from aligned_table(*cells.headings(result, group), cells.NUMERIC, cells.table(result, group))
    if named := tables.device_lines(result, group):
        yield from ("", "### Devices", "", *(f"- Row {number}: {escaped(text)}" for number, text in named))
        yield from markdown_table(tables.accelerator_table(result, group))
    if speeds := tables.generation_table(result, group):
        yield from ("", f"### {tables.GENERATION}", *markdown_table(speeds))
    if factors := sections.real_time_lines(result, group):
        yield from ("", f"### {sections.REAL_TIME}", "", *(f"- Row {number}: {text}" for number, text in factors))
    if engines := tables.engines(result, group):
        yield from ("", f"### {tables.TITLE}", *markdown_table(tables.engine_table(result, group)))
        yield from ("", f"{tables.HOST_TITLE}:", *markdown_table(tables.host_table(result, group)))
    for number, each in engines.items():
        yield from ("", f"Where row {number}'s cycles go:", *markdown_table(tables.layer_table(each)))
    for title, table in tables.load_tables(cells.rows_of(result, group)).items():
        yield from ("", f"### {title}", *markdown_table(table))
    yield from ("", escaped(sections.task_line(group)))
    for title, checks in sections.check_lines(result, group).items():
        yield from ("", f"### {escaped(title)}", "")
        yield from (f"- Row {rows}: **{check.verdict}**, {escaped(sections.evidence(check))}" for rows, check in checks)
    if drifts := sections.drift_lines(result, group):
        yield from ("", f"### {sections.DRIFT}", "", *(f"- Row {k}: `{bars}` {text}" for k, bars, text in drifts))
    if continuations := sections.continuation_lines(result, group):
        yield from (
            "",
            f"### {escaped(sections.CONTINUATIONS)}",
            *markdown_table([("rows", "", "text"), *continuations]),
        )
    if changed := sections.changed_lines(result, group, MOST_CHANGES):
        yield from ("", "### Answers that changed from the baseline's", "")
        yield from (
            f"- {'Row ' if rows else ''}{rows} {escaped(name)}: {escaped(text)}" for rows, name, text in changed
        )
    for number, row in cells.rows_of(result, group).items():
        if row.divergence and row.divergence.layers:
            yield from ("", f"### Error by layer: row {number}", "", f"`{sections.curve(row.divergence, 100)}`", "")
            yield from (f"- {escaped(' '.join(line).strip())}" for line in sections.layer_lines(row.divergence))
    if shown := tables.profiles(result, group):
        yield from (
            "",
            "### Profile",
            *markdown_table(tables.family_table(shown)),
            "",
            escaped(tables.profile_caveat(shown)),
        )
        for number, profile in shown.items():
            headings = ["ms", "share", f"slowest in row {number}" + ("*" if profile.queued else ""), "device", "kernel"]
            yield from markdown_table([headings, *tables.slowest_table(profile, MOST_OPERATORS)])
    yield from ("", "### Files and their inputs", "")
    for label, text in sections.variant_lines(group):
        yield f"- **{escaped(label)}**: {escaped(text)}" if label else f"  - {escaped(text)}"
    if notes := sections.note_lines(result, group):
        yield from ("", "### Notes", "")
        yield from (f"- {'All rows' if k == 'all' else 'Row ' + k}: {escaped(note.message)}" for k, note in notes)
    yield ""
