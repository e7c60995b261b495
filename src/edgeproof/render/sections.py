"""What is said around a result's table: checks, changed answers, layers, files and notes, for every format."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from pathlib import PurePath
from typing import Literal, NamedTuple

from edgeproof.analysis.naming import brief_route
from edgeproof.checks.cost_check import ESTIMATED
from edgeproof.errors import plural
from edgeproof.notes import BY_SUBJECT, CODES, Note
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
from edgeproof.schema.result import ChangedAnswer, Check, Checks, Divergence, Group, Result, Row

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
        "precision": f"File: against {check.against}",
        "overall": f"Overall: the candidate against {check.against}, by the limits",
        "accuracy": f"Accuracy: on {check.samples:,} labelled samples",
        "offload": "Offload: by --require-offload",
        "timed": f"Timed inferences: against {check.against}",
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
            best = [label, short_route(brief_route(row.route)), figure(row.latency_ms.p50), speedup(row.speedup)]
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


# What a reader must not miss: why a row does not pass, and the notes that change what to do.

DIAGNOSES = BY_SUBJECT["The cause of a wrong answer"]
# Of a CPU's own delegate, this much of the MACs is no reason to act.
ENOUGH_OFFLOADED = 0.9
VARYING_TIME = "time-depends-on-input"


class Finding(NamedTuple):
    """`rows` count from 1, and are empty for the whole group. A cause's `code` is a status, or a check's name."""

    rows: tuple[int, ...]
    kind: Literal["cause", "note"]
    text: str
    code: str


def findings(result: Result, group: Group) -> list[Finding]:
    """Return the cause and fix of each row that does not pass, and then the notes to act on. Each is said once."""
    about: dict[Finding, list[int]] = defaultdict(list)
    rows = rows_of(result, group)
    for number, row in rows.items():
        if cause := _cause(row, group):
            about[cause].append(number)
    causes = " ".join(each.text for each in about)
    # That the time depends on the input is the model's doing, so one row's range will do: the best's, or the first.
    varying = [number for number, row in rows.items() if any(note.code == VARYING_TIME for note in row.notes)]
    telling = min(varying, key=lambda number: number - 1 != group.best, default=None)
    for number, row in rows.items():
        for note in (note for note in row.notes if note.code != VARYING_TIME or number == telling):
            if note not in group.notes and note.message not in causes and _matters(note, row):
                about[Finding((), "note", note.message, note.code)].append(number)
    everywhere = [Finding((), "note", note.message, note.code) for note in group.notes if _matters(note, None)]
    return [each._replace(rows=tuple(numbers)) for each, numbers in about.items()] + everywhere


def beyond_the_advice(result: Result, group: Group) -> list[Finding]:
    """Return the findings without what the group's advice has just said."""
    return [each for each in findings(result, group) if each.text not in group.advice]


def finding_line(result: Result, finding: Finding) -> tuple[str, str, str]:
    """Return a finding's rows, their outcome or "note", and its text."""
    word = outcome(result.rows[finding.rows[0] - 1]) if finding.kind == "cause" else "note"
    return numbers(finding.rows) or "all", word, finding.text


def accuracy_line(rows: Mapping[int, Row]) -> str:
    """Return each row's main metric on the labels, or "" without labels."""
    about: dict[str, list[int]] = defaultdict(list)
    scored = {number: row.accuracy for number, row in rows.items() if row.accuracy}
    for number, each in scored.items():
        about[each.as_text(each.main)].append(number)
    if not scored:
        return ""
    first = next(iter(scored.values()))
    values = "; ".join(f"{text} in {plural('row', len(alike))} {numbers(alike)}" for text, alike in about.items())
    return f"{first.title} on {first.samples:,} labelled samples: {values}."


def _matters(note: Note, row: Row | None) -> bool:
    if note.code == "partial-offload" and row:
        placement, share = row.placement, row.placement.mac_share
        if placement.accelerator:
            return share != 1 or (placement.partitions or 0) > 1
        return share is not None and share < ENOUGH_OFFLOADED
    return note.code not in CODES or CODES[note.code].weight == "act"


def _cause(row: Row, group: Group) -> Finding | None:
    if row.status not in ("ok", "interrupted"):
        return Finding((), "cause", row.notes[0].message if row.notes else row.status, row.status)
    deciding = [(name, check) for name, check in row.checks.made.items() if check.verdict == row.verdict != "pass"]
    if not deciding:
        return None
    if row.verdict == "unchecked":  # The last check says best how much data it takes.
        name, check = next((each for each in reversed(deciding) if each[1].reason), deciding[0])
        return Finding((), "cause", check.reason or f"It could not be checked: {check.summary}.", name)
    name, check = deciding[0]
    diagnoses = [note for note in row.notes if note.code in DIAGNOSES and note.code != "not-located"]
    sentences = [_what_is_wrong(name, check), *(note.message for note in diagnoses)]
    has_fix = any(DIAGNOSES[note.code].weight == "act" for note in diagnoses)
    return Finding((), "cause", " ".join(filter(None, [*sentences, "" if has_fix else _fix(name, row, group)])), name)


def _what_is_wrong(name: str, check: Check) -> str:
    lead = {
        "runtime": f"On this route it differs from {check.against}",
        "precision": f"The file differs from {check.against}",
        "overall": f"It differs from {check.against}",
        "accuracy": "It loses too much",
        "tokenizer": f"Its tokenizer differs from {check.against}",
    }.get(name)
    if lead is None:
        return check.reason or f"{check.summary[:1].upper()}{check.summary[1:]}."
    # These rules only repeat what the lead and the metrics say.
    reason = "" if check.rule in ("answers-differ", "values-far-off") else check.reason
    return f"{lead}: {check.summary}. {reason}".strip() if check.summary else f"{lead}. {reason}".strip()


def _fix(name: str, row: Row, group: Group) -> str:
    if name in ("runtime", "timed"):
        locatable = name == "runtime" and not row.divergence and not row.generation
        return "Use the file on another route." + (" --locate names the first layer at fault." if locatable else "")
    if name == "offload":
        return "`edgeproof inspect` lists the operators; replace those that the device lacks."
    if name == "tokenizer" or row.generation:
        return "Convert it again from the same source" + ("." if name == "tokenizer" else ", with more bits.")
    if not row.variant:
        return ""
    if group.variants[row.variant].precision == "fp32":
        return "If it should be the same model, convert it again: `edgeproof convert` proves its files."
    return "`edgeproof tune` on the float model looks for a file that loses less."
