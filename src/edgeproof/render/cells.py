"""The words and figures of a result, shared by every format that people read."""

import unicodedata
from collections import defaultdict
from collections.abc import Sequence
from pathlib import PurePath

from edgeproof.plan import LOCAL
from edgeproof.result.checks import ChangedAnswer, Check, Divergence
from edgeproof.result.machine import Machine
from edgeproof.result.placement import Placement
from edgeproof.result.run import Group, Note, Result, Row, Variant
from edgeproof.result.speed import Speedup

NOTHING = "-"
BARS = "_\u2581\u2582\u2583\u2584\u2585\u2586\u2588"
BAR_LEVELS_DB = (60, 40, 30, 20, 15, 10, 5)
SUMMARY_HEADINGS = ("model", "best variant", "route", "p50 ms", "speed-up", "pass", "fail", "verdict")


def printable(text: str) -> str:
    """Names come from files, so nothing in them may steer a terminal or break a line."""
    return "".join(
        ascii(char)[1:-1] if unicodedata.category(char) in ("Cc", "Cf", "Cs", "Zl", "Zp") else char for char in text
    )


def figure(value: float | None, digits: int = 3) -> str:
    if value is None:
        return NOTHING
    whole = len(str(int(float(f"{value:.{digits}g}"))))
    return f"{value:.{max(0, digits - whole + (value < 1) + (value < 0.01))}f}"


def amount(value: float | None) -> str:
    if value is None:
        return "unknown"
    scale, prefix = next(((s, p) for s, p in ((1e9, " G"), (1e6, " M"), (1e3, " k")) if value >= s), (1, ""))
    return f"{value / scale:.3g}{prefix}" if value / scale < 999.5 else f"{value / scale:.0f}{prefix}"


def file_size(size: int) -> str:
    return amount(size) + ("B" if size >= 1000 else " B")


def frames_per_second(fps: float | None) -> str:
    return f"{fps / 1000:.0f}k" if fps and fps >= 99_999.5 else figure(fps)


def speedup(value: Speedup) -> str:
    if value.verdict == "baseline":
        return "1 (baseline)"
    if value.value is None or value.low is None:
        return figure(value.value)
    decimals = 3 if value.value < 0.1 else 2 if value.value < 10 else 1 if value.value < 100 else 0
    return f"{value.value:.{decimals}f} {value.low:.{decimals}f}-{value.high:.{decimals}f}"


def placement(value: Placement) -> str:
    if value.evidence == "unknown":
        return "unknown" + " (software)" * value.software
    share = f"{value.ops_on_device}/{value.ops}" if value.ops_on_device != value.ops else None
    if share and value.accelerator and value.mac_share is not None and value.mac_share < 0.9:
        share += f" {value.mac_share:.0%} MACs"
    precision = "mixed" if len(value.kernels) > 1 else value.precision
    return " ".join(
        filter(
            None,
            [
                value.short_device,
                "(simulated)" if value.simulated else "(software)" * value.software,
                share,
                precision and precision.replace("-weights", "w"),
            ],
        )
    )


def outcome(row: Row) -> str:
    if row.variant is None:
        return "skipped"
    return row.status if row.status != "ok" else "FAIL" if row.verdict == "fail" else row.verdict


def machine(value: Machine) -> str:
    return f"{value.cpu}, {value.cores} core{'s' * (value.cores != 1)}"


def host(group: Group) -> str:
    found = group.machine
    if group.host == LOCAL:
        return machine(found)
    facts = [found.board, machine(found), found.governor, f"{found.celsius:.0f} C" if found.celsius else None]
    return f"{group.host} ({', '.join(filter(None, facts))})"


def title(group: Group) -> str:
    return group.name + f" on {group.host}" * (group.host != LOCAL)


def rows_of(result: Result, group: Group) -> dict[int, Row]:
    """By the number that people see, which starts at 1."""
    return {k: row for k, row in enumerate(result.rows, 1) if result.groups[row.group] is group}


def shared_threads(rows: dict[int, Row]) -> str | None:
    counts = {row.route.split(",")[1].removeprefix("threads=") for row in rows.values() if row.route}
    return counts.pop() if len(counts) == 1 else None


def headline(result: Result, group: Group) -> str:
    threads = shared_threads(rows_of(result, group))
    words = [group.data, group.task and f"task {group.task}", threads and f"{threads} thread{'s' * (threads != '1')}"]
    return f"{group.name}: {', '.join(filter(None, words))}, on {host(group)}"


def variant_summary(variant: Variant) -> str:
    return f"{PurePath(variant.model).name}, {variant.precision}, {file_size(variant.bytes)}"


def variant_lines(group: Group) -> list[tuple[str, str]]:
    """Each variant's label, and what it is and was fed."""
    lines = []
    for variant in group.variants:
        lines.append((variant.label, variant_summary(variant)))
        lines += [("", f"revision {variant.revision}")] * bool(variant.revision)
        lines += [("", f"made by: {variant.recipe}")] * bool(variant.recipe)
        lines += [("", text) for text in variant.inputs[:6]]
        if len(variant.inputs) > 6:
            lines.append(("", f"and {len(variant.inputs) - 6} more inputs"))
    return lines


def check_lines(result: Result, group: Group) -> dict[str, list[tuple[str, Check]]]:
    """Under each heading, the rows that a check is about, and the check."""
    found: dict[str, dict[tuple[int, ...], Check]] = defaultdict(dict)
    rows = rows_of(result, group)
    for number, row in rows.items():
        if row.checks.runtime:
            found[f"Runtime: against {row.checks.runtime.against}"][number,] = row.checks.runtime
    for row in rows.values():
        if row.checks.precision:
            alike = tuple(k for k, other in rows.items() if other.variant == row.variant and other.checks.precision)
            found[f"Precision: the file against {row.checks.precision.against}"][alike] = row.checks.precision
    for number, row in rows.items():
        if row.checks.overall:
            found[f"Overall: the candidate against {row.checks.overall.against}, by your limits"][number,] = (
                row.checks.overall
            )
    for number, row in rows.items():
        if row.checks.accuracy:
            found[f"Accuracy: on {row.checks.accuracy.samples:,} labelled samples"][number,] = row.checks.accuracy
    for number, row in rows.items():
        if row.checks.offload:
            found["Offload: by --require-offload"][number,] = row.checks.offload
    return {title: [(numbers(k), check) for k, check in checks.items()] for title, checks in found.items()}


def task_line(group: Group) -> str:
    return f"Task: {group.task}" + f" ({group.task_note})" * bool(group.task_note) if group.task else ""


def changed_lines(result: Result, group: Group, most: int) -> list[tuple[str, str, str]]:
    """The rows, the sample and the change, with each change once."""
    about: dict[ChangedAnswer, list[int]] = defaultdict(list)
    rows = rows_of(result, group)
    for number, row in rows.items():
        for change in row.changed:
            about[change].append(number)
    lines = [
        (
            numbers(tuple(about[c])),
            PurePath(c.name).name,
            f"{c.baseline} -> {c.answer}" + f" (label: {c.label})" * bool(c.label),
        )
        for c in sorted(about, key=lambda change: change.sample)
    ]
    if len(lines) > most:
        counts = ", ".join(f"{row.changed_count} in row {k}" for k, row in rows.items() if row.changed_count)
        lines[most:] = [("", "and more", f"{counts}; --json lists them")]
    return lines


def curve(divergence: Divergence, width: int) -> str:
    """One bar a layer, or the worst of several: the taller, the larger its error."""
    each = max(1, -(-len(divergence.layers) // width))
    snrs = [
        min(layer.snr_db for layer in divergence.layers[k : k + each]) for k in range(0, len(divergence.layers), each)
    ]
    return "".join(BARS[sum(snr < level for level in BAR_LEVELS_DB)] for snr in snrs)


def layer_lines(divergence: Divergence) -> list[tuple[str, ...]]:
    """The layers around the first that diverges."""
    centre = divergence.layers.index(divergence.first) if divergence.first else len(divergence.layers)
    return [
        (
            "first" if layer == divergence.first else "",
            str(layer.operator),
            layer.type,
            f"{layer.snr_db:.1f} dB",
            layer.short_name,
        )
        for layer in divergence.layers[max(0, centre - 2) : centre + 3]
    ]


def summary(result: Result) -> list[list[str]]:
    """One line a model."""
    lines = []
    for group in result.groups:
        rows = list(rows_of(result, group).values())
        passed, failed = (sum(outcome(row) == word for row in rows) for word in ("pass", "FAIL"))
        if group.best is None:
            states = {outcome(row) for row in rows}
            word = next((w for w in ("unchecked", "FAIL", "interrupted") if w in states), outcome(rows[0]))
            best = [NOTHING] * 4
        else:
            row, word = result.rows[group.best], "tie" if group.tied and result.rows[group.best].speedup.low else "pass"
            label = group.variants[row.variant or 0].label
            best = [label, row.route.removesuffix(",threads=1"), figure(row.latency_ms.p50), speedup(row.speedup)]
        lines.append([title(group), *best, f"{passed}/{len(rows)}", str(failed), word])
    return lines


def note_lines(result: Result, group: Group) -> list[tuple[str, Note]]:
    """Each note once, with the rows that it is about."""
    about: dict[Note, list[int]] = defaultdict(list)
    for number, row in rows_of(result, group).items():
        for note in row.notes:
            if note not in group.notes:
                about[note].append(number)
    return [(numbers(tuple(rows)), note) for note, rows in about.items()] + [("all", note) for note in group.notes]


def numbers(rows: Sequence[int]) -> str:
    consecutive = len(rows) > 2 and rows[-1] - rows[0] == len(rows) - 1
    return f"{rows[0]}-{rows[-1]}" if consecutive else ",".join(map(str, rows))


HEADINGS = ("#", "variant", "route", "p50", "p95", "FPS", "speed-up", "load", "first", "memory", "placement", "verdict")
UNITS = ("", "", "", "ms", "ms", "", "95% interval", "ms", "ms", "MB", "", "")
NUMERIC = {"#", "p50", "p95", "FPS", "load", "first", "memory"}


def table(result: Result, group: Group) -> list[list[str]]:
    rows = rows_of(result, group)
    threads = shared_threads(rows)
    return [
        [
            str(number),
            PurePath(row.model).name if row.variant is None else group.variants[row.variant].label,
            row.route.replace(f",threads={threads}", "", 1) if threads else row.route,
            figure(row.latency_ms.p50),
            figure(row.latency_ms.p95),
            frames_per_second(row.fps),
            speedup(row.speedup),
            figure(row.load_ms, 2),
            figure(row.first_ms, 2),
            figure(row.memory_mb, 2),
            placement(row.placement) if row.runtime else NOTHING,
            outcome(row),
        ]
        for number, row in rows.items()
    ]
