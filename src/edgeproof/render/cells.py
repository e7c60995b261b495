"""The cells of a result's main table, shared by every format that people read, and text layout for the terminal."""

import math
import re
import unicodedata
from collections.abc import Collection, Iterator, Sequence
from pathlib import PurePath

from rich.cells import cell_len, chop_cells
from rich.text import Text

from edgeproof.analysis.naming import brief_routes
from edgeproof.checks import cost
from edgeproof.errors import plural
from edgeproof.schema.performance import Placement, Speedup
from edgeproof.schema.plan import LOCAL
from edgeproof.schema.result import AccuracyCost, Group, Machine, Result, Row, Variant

NOTHING = "-"
BARS = "_\u2581\u2582\u2583\u2584\u2585\u2586\u2588"


def printable(text: str) -> str:
    """Escape control characters. Names come from files, so nothing in them may steer a terminal or break a line."""
    return "".join(
        ascii(char)[1:-1] if unicodedata.category(char) in ("Cc", "Cf", "Cs", "Zl", "Zp") else char for char in text
    )


def figure(value: float | None, digits: int = 3) -> str:
    """Format a number with about this many significant digits, or as a dash if it is missing or not finite."""
    if value is None or not math.isfinite(value):
        return NOTHING
    whole = len(str(int(float(f"{value:.{digits}g}"))))
    return f"{value:.{max(0, digits - whole + (value < 1) + (value < 0.01))}f}"


def amount(value: float | None) -> str:
    """Format a number with the prefix k, M or G."""
    if value is None:
        return "unknown"
    scale, prefix = next(((s, p) for s, p in ((1e9, " G"), (1e6, " M"), (1e3, " k")) if value >= s), (1, ""))
    return f"{value / scale:.3g}{prefix}" if value / scale < 999.5 else f"{value / scale:.0f}{prefix}"


def file_size(size: int) -> str:
    return amount(size) + ("B" if size >= 1000 else " B")


def frames_per_second(fps: float | None) -> str:
    return f"{fps / 1000:.0f}k" if fps and fps >= 99_999.5 else figure(fps)


def is_total_rate(row: Row) -> bool:
    """Return whether a row's FPS is the mean rate of several inferences at once. Otherwise it is 1000 / p50."""
    return any(note.code == "throughput" for note in row.notes)


def speedup(value: Speedup) -> str:
    if value.verdict == "baseline":
        return "1 (baseline)"
    if value.value is None or value.low is None:
        return figure(value.value)
    decimals = 3 if value.value < 0.1 else 2 if value.value < 10 else 1 if value.value < 100 else 0
    return f"{value.value:.{decimals}f} {value.low:.{decimals}f}-{value.high:.{decimals}f}"


def placement(value: Placement) -> str:
    if value.evidence == "unknown":
        return value.labelled("unknown")
    share = f"{value.ops_on_device}/{value.ops}" if value.ops_on_device != value.ops else None
    if share and value.accelerator and value.mac_share is not None and value.mac_share < 0.9:
        share += f" {value.mac_share:.0%} MACs"
    precision = "mixed" if len(value.kernels) > 1 else value.precision
    return " ".join(
        filter(
            None,
            [
                value.labelled(value.short_device),
                share,
                precision and precision.replace("packed-weights", "packed").replace("-weights", "w"),
            ],
        )
    )


def outcome(row: Row) -> str:
    if row.variant is None:
        return "FAIL" if row.verdict == "fail" else "skipped"
    if row.verdict == "fail" and row.status in ("ok", "interrupted"):  # Stopping a run undoes no failed check.
        return "FAIL"
    return row.verdict if row.status == "ok" else row.status


def machine(value: Machine) -> str:
    return f"{value.cpu}, {value.cores} {plural('core', value.cores)}"


def host(group: Group) -> str:
    found = group.machine
    if group.host == LOCAL:
        return machine(found)
    facts = [found.board, machine(found), found.governor, f"{found.celsius:.0f} C" if found.celsius else None]
    return f"{group.host} ({', '.join(filter(None, facts))})"


def title(group: Group) -> str:
    return group.name + (f" on {group.host}" if group.host != LOCAL else "")


def short_route(route: str) -> str:
    """Return a route without its thread count, where that is the default."""
    return route.replace(",threads=1,", ",").removesuffix(",threads=1")


def rows_of(result: Result, group: Group) -> dict[int, Row]:
    """Return a group's rows by the number that people see, which starts at 1."""
    return {k: row for k, row in enumerate(result.rows, 1) if result.groups[row.group] is group}


def shared_threads(rows: dict[int, Row]) -> str | None:
    counts = {row.route.split(",")[1].removeprefix("threads=") for row in rows.values() if row.route}
    return counts.pop() if len(counts) == 1 else None


def conditions(result: Result, group: Group) -> str:
    """Return what holds for all rows. A thread count that they share is left out of their routes."""
    threads = shared_threads(rows_of(result, group))
    words = [
        group.data,
        group.task and f"task {group.task}" + (" (guessed)" if group.task_note.startswith("guessed") else ""),
        threads and f"{threads} thread{'s' if threads != '1' else ''}",
    ]
    return ", ".join(filter(None, words))


def headline(result: Result, group: Group) -> str:
    return f"{group.name}: {conditions(result, group)}, on {host(group)}"


def variant_summary(variant: Variant) -> str:
    return f"{PurePath(variant.model).name}, {variant.precision}, {file_size(variant.bytes)}"


def numbers(rows: Sequence[int]) -> str:
    """Format row numbers as a range or a list, such as 1-4 or 1,3."""
    consecutive = len(rows) > 2 and rows[-1] - rows[0] == len(rows) - 1
    return f"{rows[0]}-{rows[-1]}" if consecutive else ",".join(map(str, rows))


HEADINGS = ("#", "variant", "route", "p50", "p95", "FPS", "speed-up", "load", "first", "memory", "placement", "verdict")
UNITS = ("", "", "", "ms", "ms", "", "95% interval", "ms", "ms", "MB", "", "")
UNTIMED = ("#", "variant", "route", "placement", "verdict")
NUMERIC = tuple(map(HEADINGS.index, ("#", "p50", "p95", "FPS", "load", "first", "memory")))

# A language model's, which has its numbers in the same columns.
GENERATION_HEADINGS = (*HEADINGS[:3], "1st token", "prefill", "decode", *HEADINGS[6:], "KL")
GENERATION_UNITS = (*UNITS[:3], "ms", "tok/s", "tok/s", *UNITS[6:], "nats")


def is_generation(result: Result, group: Group) -> bool:
    return any(row.generation for row in rows_of(result, group).values())


def _speeds(row: Row) -> list[str]:
    if each := row.generation:
        return [figure(each.ttft_ms), frames_per_second(each.prefill_tps), frames_per_second(each.decode_tps)]
    return [
        figure(row.latency_ms.p50),
        figure(row.latency_ms.p95),
        frames_per_second(row.fps) + "*" * is_total_rate(row),
    ]


def accuracy_cost(value: AccuracyCost | None) -> str:
    """Return the points lost, with a tilde for an estimate, and their upper bound."""
    if value is None:
        return NOTHING
    return f"{'~' if value.source == 'estimate' else ''}{cost.points(value.value)} ({cost.bound(value.high)})"


def headings(result: Result, group: Group) -> tuple[tuple[str, ...], tuple[str, ...]]:
    """Return the table's headings and units. It ends in the cost, where some row has one."""
    if is_generation(result, group):
        return GENERATION_HEADINGS, GENERATION_UNITS
    metric = next((row.accuracy_cost.metric for row in rows_of(result, group).values() if row.accuracy_cost), None)
    if metric is None:
        return HEADINGS, UNITS
    return (*HEADINGS, f"{cost.METRIC_NAMES.get(metric, metric)} lost"), (*UNITS, "pts (max)")


def untimed_columns(names: Sequence[str]) -> list[int]:
    """Return the places of the main table's columns that hold no time."""
    return [k for k, name in enumerate(names) if name in UNTIMED or k >= len(HEADINGS)]


def untimed_table(result: Result, group: Group) -> list[list[str]]:
    """Return the main table, with its headings, less the columns of times."""
    names, units = headings(result, group)
    kept = untimed_columns(names)
    top = [f"{name}, {unit}" if unit else name for name, unit in zip(names, units, strict=True)]
    return [[line[k] for k in kept] for line in (top, *table(result, group))]


def table(result: Result, group: Group) -> list[list[str]]:
    rows = rows_of(result, group)
    threads, width = shared_threads(rows), len(headings(result, group)[0])
    routes = dict(zip(rows, brief_routes([row.route for row in rows.values()]), strict=True))
    return [
        [
            str(number),
            PurePath(row.model).name if row.variant is None else group.variants[row.variant].label,
            routes[number].replace(f",threads={threads}", "", 1) if threads else routes[number],
            *_speeds(row),
            speedup(row.speedup),
            figure(row.load_ms, 2),
            figure(row.first_ms, 2),
            figure(row.memory_mb, 2),
            placement(row.placement) if row.runtime else NOTHING,
            outcome(row),
            f"{row.language.kl:.2g}" if row.generation and row.language else accuracy_cost(row.accuracy_cost),
        ][:width]
        for number, row in rows.items()
    ]


# Plain columns and wrapped paragraphs within a fixed width, as styled lines.

WIDTH = 100
STYLES = {"pass": "green", "ok": "green", "FAIL": "bold red", "fail": "bold red"}
STYLES |= dict.fromkeys(["unchecked", "unavailable", "unsupported", "interrupted", "skipped"], "yellow")
STYLES |= dict.fromkeys(["failed", "crashed", "timeout"], "red")


def wrap(text: str, width: int, breaks: str = " ") -> list[str]:
    """Wrap text into lines. They break after one of `breaks`, and inside a word only where it is longer than a line."""
    lines = [""]
    for word in re.split(f"(?<=[{breaks}])", printable(text)):
        for piece in chop_cells(word, width) if cell_len(word.rstrip()) > width else [word]:
            if lines[-1] and cell_len(lines[-1] + piece.rstrip()) > width:
                lines.append("")
            lines[-1] += piece if lines[-1] else piece.lstrip()
    return [line.rstrip() for line in lines]


def paragraph(text: str, style: str = "") -> Iterator[Text]:
    yield from (Text(line, style) for line in wrap(text, WIDTH))


def columns(
    rows: Sequence[Sequence[str]],
    *,
    right: Collection[int] = (),
    shrink: Sequence[tuple[int, int]] = (),
    breaks: str = " ",
    indent: int = 0,
    headings: int = 0,
    bold: Collection[int] = (),
) -> Iterator[Text]:
    """Lay out rows as aligned columns. `shrink` lists the columns that may wrap, in turn, each with its least width."""
    if not rows:
        return
    widths = [max(cell_len(printable(cell)) for cell in column) for column in zip(*rows, strict=True)]
    gap = 2 if indent + sum(widths) + 2 * (len(widths) - 1) <= WIDTH or not shrink else 1
    gap = 2 if len(widths) < 6 else gap
    for column, least in shrink or [(k, 24) for k in range(len(widths) - 1)] + [(len(widths) - 1, 10)]:
        excess = indent + sum(widths) + gap * (len(widths) - 1) - WIDTH
        if excess > 0:
            narrowed = max(min(least, widths[column]), widths[column] - excess)
            widths[column] = max(cell_len(line) for row in rows for line in wrap(row[column], narrowed, breaks))
    for number, row in enumerate(rows):
        wrapped = [wrap(cell, max(width, 1), breaks) for cell, width in zip(row, widths, strict=True)]
        for depth in range(max(map(len, wrapped))):
            line = Text(" " * indent, "dim" if number < headings else "bold" if number in bold else "")
            for column, lines in enumerate(wrapped):
                cell = lines[depth] if depth < len(lines) else ""
                padding = " " * (widths[column] - cell_len(cell))
                line.append(padding if column in right else "").append(cell, STYLES.get(cell, ""))
                line.append((padding if column not in right else "") + " " * gap)
            line.rstrip()
            yield line
