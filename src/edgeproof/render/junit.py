"""A comparison as JUnit XML: a test case for each row."""

import re
from collections import Counter
from xml.etree import ElementTree
from xml.etree.ElementTree import Element, SubElement

from edgeproof.analysis.regression.comparison import Comparison, RowChange
from edgeproof.render import cells
from edgeproof.render.comparison import difference_lines, headline, placement_change, speed, verdict


def _text(*lines: str) -> str:
    """XML cannot hold these two either."""
    return "\n".join(re.sub("[\ufffe\uffff]", "?", cells.printable(line)) for line in lines if line)


def comparison_junit(comparison: Comparison) -> str:
    rows = comparison.rows
    counts = {"tests": len(rows), "failures": sum(row.regressed for row in rows), "errors": 0}
    totals = {name: str(count) for name, count in counts.items()}
    root = Element("testsuites", totals)
    suite = SubElement(root, "testsuite", totals, name="edgeproof compare", skipped=str(sum(map(_unjudged, rows))))
    uses: Counter[tuple[str, str]] = Counter()
    for row in rows:
        # Dashboards keep only one of the cases that share a name.
        name = row.name + f" on {row.route}" * bool(row.route)
        uses[row.host, name] += 1
        name += f" ({uses[row.host, name]})" * (uses[row.host, name] > 1)
        case = SubElement(suite, "testcase", classname=_text(f"edgeproof.{row.host}"), name=_text(name), time="0")
        details = _details(row)
        if row.lost_pass:
            SubElement(case, "failure", type="lost-pass", message=f"Lost pass: {verdict(row)}").text = details
        elif row.too_slow and row.slowdown:
            message = f"Slower by more than {comparison.max_slowdown * 100:g}%: {speed(row.slowdown)}"
            SubElement(case, "failure", type="slowdown", message=message).text = details
        elif _unjudged(row):
            SubElement(case, "skipped", message=verdict(row) if row.old else f"Only in the new run: {verdict(row)}")
        SubElement(case, "system-out").text = details
    differences = (f"{what}: {change}" for what, change in difference_lines(comparison))
    notes = (note.message for note in comparison.notes)
    SubElement(suite, "system-out").text = _text(headline(comparison), *differences, *notes)
    ElementTree.indent(root)
    return '<?xml version="1.0" encoding="UTF-8"?>\n' + ElementTree.tostring(root, "unicode") + "\n"


def _unjudged(row: RowChange) -> bool:
    """A row that is not right must not show as a test that passed, though it is no regression."""
    return not row.regressed and not (row.old and row.new and row.new.passed)


def _details(row: RowChange) -> str:
    return _text(
        f"Verdict: {verdict(row)}",
        f"Time: {speed(row.slowdown)}" if row.slowdown else "",
        f"Memory: {row.memory_change_mb:+.1f} MB" if row.memory_change_mb is not None else "",
        f"Placement: {placement_change(row)}" if row.placement_changed else "",
        *(note.message for note in row.notes),
    )
