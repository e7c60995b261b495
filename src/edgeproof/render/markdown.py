"""A result as Markdown, for a pull request or a wiki."""

import re
from collections.abc import Iterator, Sequence

from edgeproof.render import cells, devices, engine, loads, micro
from edgeproof.result.run import Group, Result

MOST_CHANGES = 50
MOST_OPERATORS = 10


def result_markdown(result: Result) -> str:
    lines = list(_micro(result)) if result.micro else [line for g in result.groups for line in _group(result, g)]
    if len(result.groups) > 1 and not result.micro:
        lines += ["## Summary", "", _line(cells.SUMMARY_HEADINGS), "|---" * len(cells.SUMMARY_HEADINGS) + "|"]
        lines += [*map(_line, cells.summary(result)), ""]
    if not result.complete:
        lines.append("This run was cut short; what it had measured is kept.")
    return "\n".join(lines).rstrip() + "\n"


def escaped(text: str) -> str:
    text = cells.printable(text).replace("&", "&amp;").replace("<", "&lt;").replace(">", "&gt;")
    # An underscore inside a word is plain text already.
    return re.sub(r"[\\`*\[\]|~$]|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", text)


def _line(row: Sequence[str]) -> str:
    return "| " + " | ".join(map(escaped, row)) + " |"


def _table(rows: Sequence[Sequence[str]]) -> list[str]:
    return ["", _line(rows[0]), "|---" * len(rows[0]) + "|", *map(_line, rows[1:])] if rows else []


def _micro(result: Result) -> Iterator[str]:
    yield from (f"## {escaped(micro.headline(result))}", *_table(micro.table(result)), "")
    yield from (f"- `{mark}` {meaning}" for mark, meaning in micro.legend(result))
    yield from (*_table(micro.column_table(result)), "")
    yield from (f"- {escaped(about)}: {escaped(text)}" for about, text in micro.notes(result))
    yield from ("", escaped(micro.method(result)), "")


def _group(result: Result, group: Group) -> Iterator[str]:
    yield from (f"## {escaped(cells.headline(result, group))}", "", f"**{escaped(group.advice)}**", "")
    yield _line([f"{name} ({unit})" if unit else name for name, unit in zip(cells.HEADINGS, cells.UNITS, strict=True)])
    yield "|" + "".join("--:|" if name in cells.NUMERIC else "---|" for name in cells.HEADINGS)
    yield from map(_line, cells.table(result, group))
    if named := devices.device_lines(result, group):
        yield from ("", "### Devices", "", *(f"- Row {number}: {escaped(text)}" for number, text in named))
        yield from _table(devices.accelerator_table(result, group))
    if engines := engine.engines(result, group):
        yield from ("", f"### {engine.TITLE}", *_table(engine.summary_table(result, group)))
    for number, each in engines.items():
        yield from ("", f"Where row {number}'s cycles go:", *_table(engine.layer_table(each)))
    for title, table in loads.tables(cells.rows_of(result, group)).items():
        yield from ("", f"### {title}", *_table(table))
    yield from ("", escaped(cells.task_line(group)))
    for title, checks in cells.check_lines(result, group).items():
        yield from ("", f"### {escaped(title)}", "")
        yield from (f"- Row {rows}: **{check.verdict}**, {escaped(check.summary)}" for rows, check in checks)
    if changed := cells.changed_lines(result, group, MOST_CHANGES):
        yield from ("", "### Answers that changed from the baseline's", "")
        yield from (f"- {'Row ' * bool(rows)}{rows} {escaped(name)}: {escaped(text)}" for rows, name, text in changed)
    for number, row in cells.rows_of(result, group).items():
        if row.divergence and row.divergence.layers:
            yield from ("", f"### Error by layer: row {number}", "", f"`{cells.curve(row.divergence, 100)}`", "")
            yield from (f"- {escaped(' '.join(line).strip())}" for line in cells.layer_lines(row.divergence))
    if shown := devices.profiles(result, group):
        yield from ("", "### Profile", *_table(devices.family_table(shown)), "", escaped(devices.profile_caveat(shown)))
        for number, profile in shown.items():
            headings = ["ms", "share", f"slowest in row {number}" + "*" * profile.queued, "device", "kernel"]
            yield from _table([headings, *devices.slowest_table(profile, MOST_OPERATORS)])
    yield from ("", "### Files and their inputs", "")
    for label, text in cells.variant_lines(group):
        yield f"- **{escaped(label)}**: {escaped(text)}" if label else f"  - {escaped(text)}"
    if notes := cells.note_lines(result, group):
        yield from ("", "### Notes", "")
        yield from (f"- {'All rows' if k == 'all' else 'Row ' + k}: {escaped(note.message)}" for k, note in notes)
    yield ""
