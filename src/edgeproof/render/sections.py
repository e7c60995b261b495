"""What is said around a result's table: checks, changed answers, layers, files and notes, for every format."""

from collections import defaultdict
from collections.abc import Iterable
from pathlib import PurePath

from edgeproof.checks.cost_check import ESTIMATED
from edgeproof.notes import Note
from edgeproof.render.cells import (
    BARS,
    NOTHING,
    figure,
    numbers,
    outcome,
    rows_of,
    short_route,
    speedup,
    title,
    variant_summary,
)
from edgeproof.schema.result import ChangedAnswer, Check, Checks, Divergence, Group, Result

BAR_LEVELS_DB = (60, 40, 30, 20, 15, 10, 5)
REAL_TIME = "Real-time factor: the time taken over the audio's length; below 1 keeps up"
DIFFERS = "[>]"
CONTINUATIONS = f"Greedy continuations; {DIFFERS} marks the first token that is not the baseline's"
DRIFT = "Error along the recording; taller is worse"
SUMMARY_HEADINGS = ("model", "best variant", "route", "p50 ms", "speed-up", "pass", "fail", "verdict")


def variant_lines(group: Group) -> list[tuple[str, str]]:
    """Return lines with each variant's label, what it is, and what inputs it got."""
    lines = []
    for variant in group.variants:
        lines.append((variant.label, variant_summary(variant)))
        if variant.revision:
            lines.append(("", f"revision {variant.revision}"))
        if variant.recipe:
            lines.append(("", f"made by: {variant.recipe}"))
        lines += [("", text) for text in variant.inputs[:6]]
        if len(variant.inputs) > 6:
            lines.append(("", f"and {len(variant.inputs) - 6} more inputs"))
    return lines


def evidence(check: Check) -> str:
    """Return a check's metrics and, unless it passed, the sentence of the rule that decided."""
    if check.verdict == "pass" or not check.reason:
        return check.summary
    return f"{check.summary}. {check.reason}" if check.summary else check.reason


def _check_heading(name: str, check: Check) -> str:
    if check.against == ESTIMATED:
        return "Accuracy: estimated without labels"
    return {
        "runtime": f"Runtime: against {check.against}",
        "precision": f"Precision: the file against {check.against}",
        "overall": f"Overall: the candidate against {check.against}, by the limits",
        "accuracy": f"Accuracy: on {check.samples:,} labelled samples",
        "offload": "Offload: by --require-offload",
        "timed": f"Timed calls: against {check.against}",
        "tokenizer": f"Tokenizer: against {check.against}",
        "drift": f"Drift: along the recording, against {check.against}",
    }[name]


def check_lines(result: Result, group: Group) -> dict[str, list[tuple[str, Check]]]:
    """Return the checks by heading, each with the rows that it is about."""
    found: dict[str, dict[tuple[int, ...], Check]] = defaultdict(dict)
    rows = rows_of(result, group)
    for name in Checks.__struct_fields__:
        made = {number: check for number, row in rows.items() if (check := row.checks.made.get(name))}
        for number, check in made.items():
            if name == "timed" and check.verdict == "pass":  # It would only repeat the runtime's check.
                continue
            alike = [number]
            if name == "precision":  # It is mostly that of the file, and is then shown once for all its rows.
                alike = [k for k in made if rows[k].variant == rows[number].variant and made[k] == check]
            found[_check_heading(name, check)][tuple(alike)] = check
    return {title: [(numbers(k), check) for k, check in checks.items()] for title, checks in found.items()}


def task_line(group: Group) -> str:
    return f"Task: {group.task}" + (f" ({group.task_note})" if group.task_note else "") if group.task else ""


def changed_lines(result: Result, group: Group, most: int) -> list[tuple[str, str, str]]:
    """Return each changed answer once, as its rows, its sample and the change."""
    about: dict[ChangedAnswer, list[int]] = defaultdict(list)
    rows = rows_of(result, group)
    for number, row in rows.items():
        for change in row.changed:
            about[change].append(number)
    lines = [
        (
            numbers(tuple(about[c])),
            " ".join(c.name.split()) if "sentence" in group.data else PurePath(c.name).name,
            f"{c.baseline} -> {c.answer}" + (f" (label: {c.label})" if c.label else ""),
        )
        for c in sorted(about, key=lambda change: change.sample)
    ]
    if len(lines) > most:
        counts = ", ".join(f"{row.changed_count} in row {k}" for k, row in rows.items() if row.changed_count)
        lines[most:] = [("", "and more", f"{counts}; --json lists them")]
    return lines


def continuation_lines(result: Result, group: Group) -> list[tuple[str, str, str]]:
    """Return the prompt and each different greedy continuation, with a mark before the first token that differs."""
    if group.continuation is None:
        return []
    about: dict[tuple[int | None, str], list[int]] = {(None, group.continuation.text): []}
    for number, row in rows_of(result, group).items():
        if own := row.continuation:
            same = own.text if own.first_difference is None else own.text[: own.shared_characters] + DIFFERS
            about.setdefault((own.first_difference, same + own.text[own.shared_characters :]), []).append(number)
    lines = [("", "prompt", group.continuation.prompt)]
    for (place, text), rows in about.items():
        lines.append((numbers(rows), "baseline" if place is None else f"token {place + 1}", text))
    return lines


def real_time_lines(result: Result, group: Group) -> list[tuple[str, str]]:
    factors = {number: row.real_time_factor for number, row in rows_of(result, group).items()}
    return [(str(number), f"{factor:#.2g}") for number, factor in factors.items() if factor]


def drift_lines(result: Result, group: Group) -> list[tuple[str, str, str]]:
    """Return each row's error along the recording as a text chart, with its SNR at the start and at the end."""
    drifts = {number: row.drift for number, row in rows_of(result, group).items() if row.drift}
    return [
        (str(number), _bars(each.snr_db), f"SNR {each.snr_db[0]:.0f} dB to {each.snr_db[-1]:.0f} dB, over {each.span}")
        for number, each in drifts.items()
    ]


def _bars(snrs: Iterable[float]) -> str:
    return "".join(BARS[sum(snr < level for level in BAR_LEVELS_DB)] for snr in snrs)


def curve(divergence: Divergence, width: int) -> str:
    """Return a text chart with a bar for each layer, or for the worst of several. The taller, the larger the error."""
    each = max(1, -(-len(divergence.layers) // width))
    snrs = [
        min(layer.snr_db for layer in divergence.layers[k : k + each]) for k in range(0, len(divergence.layers), each)
    ]
    return _bars(snrs)


def layer_lines(divergence: Divergence) -> list[tuple[str, ...]]:
    """Return lines for the layers around the first that diverges."""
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
    """Return the summary table, with a line for each model."""
    lines = []
    for group in result.groups:
        rows = list(rows_of(result, group).values())
        passed, failed = (sum(outcome(row) == word for row in rows) for word in ("pass", "FAIL"))
        if group.best is None:
            states = list(map(outcome, rows))
            word = next((w for w in ("unchecked", "FAIL", "interrupted", *states) if w in states), NOTHING)
            best = [NOTHING] * 4
        else:
            row, word = result.rows[group.best], "tie" if group.tied and result.rows[group.best].speedup.low else "pass"
            label = group.variants[row.variant or 0].label
            best = [label, short_route(row.route), figure(row.latency_ms.p50), speedup(row.speedup)]
        lines.append([title(group), *best, f"{passed}/{len(rows)}", str(failed), word])
    return lines


def note_lines(result: Result, group: Group) -> list[tuple[str, Note]]:
    """Return each note once, with its rows. A note that a check gives as its reason is shown there instead."""
    about: dict[Note, list[int]] = defaultdict(list)
    for number, row in rows_of(result, group).items():
        said = {check.reason for check in row.checks.made.values()}
        for note in row.notes:
            if note not in group.notes and note.message not in said:
                about[note].append(number)
    return [(numbers(tuple(rows)), note) for note, rows in about.items()] + [("all", note) for note in group.notes]
