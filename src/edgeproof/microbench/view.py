"""Shows a `micro` run in brief: a line per network, a column per route and precision, and each note once."""

import re
import sys
from collections import Counter, defaultdict
from collections.abc import Iterator
from pathlib import Path

from msgspec.structs import replace
from rich.text import Text

from edgeproof.errors import listing, plural
from edgeproof.microbench import profile_view
from edgeproof.microbench.surveys import profile_of
from edgeproof.render import cells
from edgeproof.render.cells import columns, paragraph
from edgeproof.render.exports import FOLDER
from edgeproof.render.markdown import escaped, markdown_table
from edgeproof.schema.performance import DeviceProfile
from edgeproof.schema.result import Result, Row

COLUMNS_ACROSS = 6
MARKS = {
    "?": "unchecked",
    "f": "folded or fused: fewer layers ran than the file holds",
    "p": "part of it fell back to other kernels",
    "*": "ran in another precision than the file's",
    "s": "not proven to be a real device's time",
}
MARKED_NOTES = {"folded": "f", "partial-offload": "p", "precision-differs": "*"}
# Notes that apply to all rows alike and are covered by the method's text, or that are about what is not shown.
UNSHOWN = {"generated-data", "thin-evidence", "survey", "few-calls", "too-few-samples", "profile-failed"}
TEMPLATES, TITLE = Path(__file__).with_name("templates"), "Micro-benchmarks"


def headline(result: Result) -> str:
    count = len(result.groups)
    return f"{count} {plural('micro-network', count)} on {cells.machine(result.machine)}: median ms per inference"


def _columns(result: Result) -> dict[tuple[str, str, int], dict[int, Row]]:
    """Return the table's columns by route, file and repetition, each with its rows by group."""
    found: dict[tuple[str, str, int], dict[int, Row]] = defaultdict(dict)
    seen: Counter[object] = Counter()
    for row in result.rows:
        variant = result.groups[row.group].variants[row.variant or 0]
        key = cells.short_route(row.route), f"{variant.precision} {variant.format}"
        seen[row.group, key] += 1
        found[*key, seen[row.group, key]][row.group] = row
    order = list(dict.fromkeys(route for route, _, _ in found))
    return dict(sorted(found.items(), key=lambda item: order.index(item[0][0])))


def _marks(row: Row) -> str:
    if cells.outcome(row) not in ("pass", "unchecked"):
        return ""
    own = {MARKED_NOTES.get(note.code) for note in row.notes}
    own |= {("?" if row.verdict == "unchecked" else ""), ("s" if not row.placement.proven else "")}
    return "".join(mark for mark in MARKS if mark in own)


def _cell(row: Row | None) -> tuple[str, str]:
    """Return a row's time and its marks. A row that is wrong or has no time shows its outcome instead."""
    if row is None:
        return cells.NOTHING, ""
    time = row.latency_ms.p50 or row.simulated_ms
    shown = time and cells.outcome(row) in ("pass", "unchecked")
    return cells.figure(time) if shown else cells.outcome(row), _marks(row)


def table(result: Result) -> list[list[str]]:
    """Return the table of times, with one line of headings."""
    found = _columns(result)
    return [["network", *(f"{route} {file}" for route, file, _ in found)]] + [
        [group.name, *(" ".join(_cell(rows.get(number))).strip() for rows in found.values())]
        for number, group in enumerate(result.groups)
    ]


def legend(result: Result) -> list[tuple[str, str]]:
    used = {mark for row in result.rows for mark in _marks(row)}
    return [(mark, meaning) for mark, meaning in MARKS.items() if mark in used]


def column_table(result: Result) -> list[list[str]]:
    """Return a table of where each column ran, and how its checks came out."""
    lines = [["route", "file", "ran on", "kernels", "checks"]]
    for (route, file, _), rows in _columns(result).items():
        places = [row.placement for row in rows.values()]
        devices = dict.fromkeys(each.labelled(each.short_device) for each in places if each.device)
        kernels = Counter(name for each in places for name in each.kernels)
        outcomes = Counter(map(cells.outcome, rows.values()))
        checks = ", ".join(f"{count} {word}" for word, count in outcomes.most_common())
        lines.append([route, file, ", ".join(devices), ", ".join(name for name, _ in kernels.most_common()), checks])
    return lines


def notes(result: Result) -> list[tuple[str, str]]:
    """Return each note's subject and text. Of notes that differ only in their numbers, the first stands for all."""
    about: dict[tuple[str, str], tuple[str, dict[str, None]]] = {}
    for (route, file, _), rows in _columns(result).items():
        for number, row in rows.items():
            group, check = result.groups[number], row.checks.runtime
            texts = [
                ("" if note in group.notes or note.code == "optimized-reference" else f"{route} {file}", note.message)
                for note in row.notes
                if note.code not in UNSHOWN and note.code not in MARKED_NOTES
            ]
            if check and check.verdict != "pass":
                texts.append((f"{route} {file}", f"{check.verdict.capitalize()}: {check.summary}."))
            for column, text in texts:
                about.setdefault((column, re.sub(r"-?\d[\d.e+-]*", "", text)), (text, {}))[1][group.name] = None
    merged: dict[tuple[str, str], list[str]] = defaultdict(list)
    for (column, _), (text, names) in about.items():
        merged["all" if len(names) == len(result.groups) else listing(names, 2), text] += filter(None, [column])
    return [(names + (f" on {listing(where)}" if where else ""), text) for (names, text), where in merged.items()]


def method(result: Result) -> str:
    assert result.micro is not None
    micro, samples = result.micro, sorted({group.samples for group in result.groups}, reverse=True)
    text = (
        "A survey: one worker a route loads network after network, and the times have no interval; "
        "--thorough uses the full method."
        if micro.survey
        else "Timed by the full method, in sets of fresh processes; the CSV and JSON exports have the intervals."
    )
    if micro.rounds:
        text += f" The inferences of the {micro.rounds} {plural('round', micro.rounds)} are in {FOLDER}/."
    text += f" Each row is checked against the same file on other kernels, on {samples[0]} generated "
    return text + plural("sample", samples[0]) + (f" ({samples[-1]} above 1 GMAC)" if len(samples) > 1 else "") + "."


def lines(result: Result) -> Iterator[Text]:
    yield from paragraph(headline(result), "bold")
    found = list(_columns(result).items())
    for start in range(0, len(found), COLUMNS_ACROSS):
        shown = found[start : start + COLUMNS_ACROSS]
        # The marks have columns of their own, which keeps the numbers aligned.
        lines = [
            ["", *(text for (route, _, _), _ in shown for text in (route, ""))],
            ["", *(text for (_, file, _), _ in shown for text in (file.split()[1], ""))],
            ["network", *(text for (_, file, _), _ in shown for text in (file.split()[0], ""))],
            *(
                [group.name, *(text for _, rows in shown for text in _cell(rows.get(number)))]
                for number, group in enumerate(result.groups)
            ),
        ]
        times = range(1, len(lines[0]), 2)
        yield Text()
        shrink = [(k, width) for width in (12, 9, 7) for k in times]
        yield from columns(lines, right=times, headings=3, shrink=shrink, breaks=" ,:=")
    yield Text()
    yield from columns(legend(result), indent=2)
    yield from ([Text()] if legend(result) else [])
    yield from columns(column_table(result), headings=1, shrink=((0, 20), (2, 20), (4, 16)), breaks=" ,")
    yield Text()
    if remarks := notes(result):
        yield Text("Notes")
        yield from columns(remarks, indent=2, shrink=((0, 34), (1, 20)))
        yield Text()
    yield from paragraph(method(result))
    if result.device_profile and any(device.costs for device in result.device_profile.devices):
        yield Text()
        yield from profile_view.profile_lines(result.device_profile)


def completed(result: Result) -> Result:
    """Return the result with its fitted device profile."""
    return replace(result, device_profile=profile_of(result))


def markdown(result: Result) -> Iterator[str]:
    yield from (f"## {escaped(headline(result))}", *markdown_table(table(result)), "")
    yield from (f"- `{mark}` {meaning}" for mark, meaning in legend(result))
    yield from (*markdown_table(column_table(result)), "")
    yield from (f"- {escaped(about)}: {escaped(text)}" for about, text in notes(result))
    yield from ("", escaped(method(result)), "")
    if result.device_profile:
        yield from _profile_markdown(result.device_profile)


def _profile_markdown(profile: DeviceProfile) -> Iterator[str]:
    if not (fitted := [device for device in profile.devices if device.costs]):
        return
    yield from (f"## Device profile: {escaped(profile.source)}", "")
    for device in profile.devices:
        about = f"{device.summary} {profile_view.left_out(device)}".strip()
        yield f"- **{escaped(profile_view.name(device, profile))}**: {escaped(about)}"
    yield from markdown_table(
        [["", *(profile_view.name(device, profile) for device in fitted)], *profile_view.constants(fitted)]
    )
    yield from ("", escaped(" ".join([profile_view.LEGEND, *profile.notes.values()])), "")


def profile_html(profile: DeviceProfile) -> str:
    from edgeproof.render.html.report import template

    return template("measured.html", TEMPLATES).render(profile=profile, view=sys.modules[__name__])
