"""A run as the page shows it: its state, its command, and each row with all that bears on its verdict."""

import re
from collections.abc import Iterable
from pathlib import PurePath
from typing import Any

from edgeproof.app.fields import in_page_terms
from edgeproof.app.fixes import Fix, fixes_in
from edgeproof.app.form import LINKED, choices_of
from edgeproof.app.library import Library
from edgeproof.app.request import Request, from_plan
from edgeproof.app.runs import Runs, State
from edgeproof.app.uploads import without_storage
from edgeproof.app.winners import Winner, winners
from edgeproof.checks import cost
from edgeproof.errors import Refusal, in_one_line
from edgeproof.render import cells, sections, tables
from edgeproof.schema import store
from edgeproof.schema.result import Group, Result, Row
from edgeproof.worker.runtimes.web.hub import PAGE_GONE

# By the code of its note, why a verdict proves less than it seems to.
DOUBTS = {
    "generated-data": "generated data",
    "normalization-guessed": "guessed pixel values",
    "preprocessing-likelier": "probably the wrong preprocessing",
    "inputs-clipped": "clipped inputs",
    "state-not-carried": "no state carried",
    "own-text": "edgeproof's own text",
    "one-answer": "the same answer to every sample",
    "thin-evidence": "little evidence",
    "labels-unfit": "labels that do not fit",
}
NO_OBJECTS = re.compile(r"\b0 of 0 objects|\b0/0 boxes")
LOST_TO_RELOAD = "This page was reloaded or closed while it ran this row, so the row was lost. Keep the page open."
UNSEEN_END = "It ended without saving its result, as when its process is killed or the machine goes down."
MOST_CHANGES = 5


def run_view(name: str, runs: Runs, library: Library) -> dict[str, Any]:
    job = runs.job_of(name)
    if job is None:
        runs.folder(name)
    state, started = runs.state(name), runs.started(name)
    request = started.request if started else _request_in_record(runs, name)
    page = _Page(runs, library, request, state)
    problem = started.problem if started and state in ("killed", "failed") else ""
    view: dict[str, Any] = {
        "name": name,
        "state": state,
        "running": state == "running",
        "command": str(request) if request else "",
        "rebuilt": started is None,
        "form": page.form,
        "no_form": page.no_form,
        "groups": [],
        "complete": False,
        "inputs": False,
        "winners": [],
    }
    if job:
        view |= {"doing": job.doing, "share": job.share, "link": job.link, "stopping": job.stopping}
        view["said"] = page.words(" ".join(job.said)) if job.running else ""
    try:
        result = runs.result(name)
    except FileNotFoundError:
        if state == "stopped":
            problem = "It was stopped before it measured anything."
    except Refusal as refusal:
        if job is None:
            raise
        problem = problem or ("" if job.running else in_one_line(refusal))
    else:
        view |= page.result(name, result)
    if state == "killed" and not problem:
        problem = UNSEEN_END
    return view | {"problem": page.words(problem), "fixes": page.fixes(problem)}


def _request_in_record(runs: Runs, name: str) -> Request | None:
    return None if runs.result(name).tuning else from_plan(store.read_record(runs.folder(name)).header)


class _Page:
    def __init__(self, runs: Runs, library: Library, request: Request | None, state: State) -> None:
        self.runs, self.library, self.running = runs, library, state in ("running", "running elsewhere")
        # The form that repeats the run, or why there is none.
        self.form: dict[str, Any] | None = None
        self.no_form = ""
        if request and not self.running:
            try:
                self.form = choices_of(request, library)
            except Refusal as refusal:
                self.no_form = self.words(in_one_line(refusal))

    def words(self, message: str) -> str:
        return in_page_terms(without_storage(message, self.runs.home))

    def fixes(self, message: str) -> list[Fix]:
        return fixes_in(message, self.form) if self.form else []

    def remark(self, text: str, kind: str = "note") -> dict[str, Any]:
        return {"text": self.words(text), "kind": kind, "fixes": self.fixes(text)}

    def result(self, name: str, result: Result) -> dict[str, Any]:
        found = [] if self.running else winners(result, self.runs.folder(name), self.library)
        unfinished = not result.complete or bool(result.tuning and result.tuning.search.untried)
        view = {
            "groups": [self.group(result, group) for group in result.groups],
            "complete": not result.cut_short,
            "inputs": bool(self.runs.inputs(name)),
            "winners": [_winner(result, each) for each in found],
            "resumable": unfinished and not self.running and self.runs.can_resume(name),
        }
        if not result.complete and not self.running and not view["resumable"]:
            view["to_finish"] = tables.how_to_finish(result)
        if result.tuning:
            offers = tables.offers_table(result.tuning)[1:]
            view["search"] = {
                "headline": tables.search_headline(result.tuning),
                "offers": [self.remark(f"Best {kind}: {_tried(*rest)}") for kind, *rest in offers],
                "tried": [self.words(_tried(*line)) for line in tables.search_table(result.tuning)[1:]],
            }
        return view

    def group(self, result: Result, group: Group) -> dict[str, Any]:
        rows, findings = cells.rows_of(result, group), sections.findings(result, group)
        headings = cells.headings(result, group)[0]
        shown = []
        for line, (number, row) in zip(cells.table(result, group), rows.items(), strict=True):
            own = [each for each in findings if number in each.rows]
            view = dict(zip(headings, line, strict=True)) | self.row(group, row, own)
            shown.append(view | {"best": number - 1 == group.best})
        unfinished = self.running and (result.tuning or any(row.status == "interrupted" for row in rows.values()))
        advice, general = "" if unfinished else group.advice, [each for each in findings if not each.rows]
        offered = [fix for each in findings for fix in self.fixes(each.text)]
        return {
            "name": self.words(cells.title(group)),
            "data": cells.conditions(result, group),
            "advice": self.words(advice),
            "fixes": [fix for fix in self.fixes(advice) if fix not in offered],
            "generates": cells.is_generation(result, group),
            "rows": shown,
            "remarks": [self.remark(each.text, each.kind) for each in general],
            "files": [
                {"label": each.label, "file": cells.variant_summary(each), "inputs": each.inputs}
                for each in group.variants
            ],
            "more": self._unsaid([sections.task_line(group), *(n.message for n in group.notes)], general),
        }

    def row(self, group: Group, row: Row, findings: list[sections.Finding]) -> dict[str, Any]:
        reason = row.notes[0].message if row.notes and row.status not in ("ok", "interrupted") else ""
        view: dict[str, Any] = {
            "speed": row.speedup.value,
            "pace": _pace(row),
            "reason": self.words(reason),
            "evidence": [self.words(f"{name}: {sections.evidence(check)}") for name, check in row.checks.made.items()],
            "facts": _facts(row),
            "doubts": _doubts(group, row),
            "remarks": [self.remark(each.text, each.kind) for each in findings],
        }
        changes = [f"{PurePath(c.name).name}: {c.baseline} -> {c.answer}" for c in row.changed[:MOST_CHANGES]]
        notes = [note.message for note in row.notes if note not in group.notes]
        view["more"] = self._unsaid(notes, findings) + [f"Changed from the baseline's answer, {c}" for c in changes]
        if row.status == "interrupted" and (self.running or row.checks.made):
            view["verdict"] = row.verdict if row.checks.made else "waiting"
        if row.status == "interrupted" and self.running:
            view["remarks"], view["more"] = [], []
        if LINKED in row.route and any(PAGE_GONE in note.message for note in row.notes):
            again = [Fix("Run again", self.form)] if self.form else []
            view["remarks"] = [{"text": LOST_TO_RELOAD, "kind": "cause", "fixes": again}]
        elif row.verdict == "fail" and view["remarks"] and not any(each["fixes"] for each in view["remarks"]):
            # A language model's layers cannot be compared.
            view["remarks"][0]["fixes"] = [] if row.generation else self.fixes("--locate")
        return view

    def _unsaid(self, messages: Iterable[str], findings: list[sections.Finding]) -> list[str]:
        return [self.words(text) for text in messages if text and not any(text in each.text for each in findings)]


def _doubts(group: Group, row: Row) -> list[str]:
    if not row.checks.made:
        return []
    codes = {note.code for note in (*row.notes, *group.notes)}
    found = [words for code, words in DOUBTS.items() if code in codes]
    if any(NO_OBJECTS.search(check.summary) for check in row.checks.made.values()):
        found.insert(0, "no objects in the samples")
    if row.status == "interrupted":
        found.insert(0, "unfinished checks")
    return found


def _pace(row: Row) -> str:
    if row.generation:
        return cells.frames_per_second(row.generation.decode_tps)
    return cells.figure(row.latency_ms.p50)


def _facts(row: Row) -> list[str]:
    """Return where a row ran, and its metrics in the user's units."""
    facts = [cells.placement(row.placement)] if row.runtime else []
    if accuracy := row.accuracy:
        span = f"{accuracy.as_text(accuracy.low)} to {accuracy.as_text(accuracy.high)}"
        facts.append(f"{accuracy.title} {accuracy.as_text(accuracy.main)} ({span}) on {accuracy.samples:,} labelled")
    if (lost := row.accuracy_cost) and (row.variant or lost.value):
        facts.append(cost.in_words(lost))
    if row.language:
        facts.append(f"KL {row.language.kl:.2g}, {row.language.same_token:.0%} of next tokens the same")
    if row.generation and row.generation.ttft_ms:
        facts.append(f"first token after {cells.figure(row.generation.ttft_ms)} ms")
    if cells.is_total_rate(row):
        facts.append(f"{cells.frames_per_second(row.fps)} inferences per second in all streams together")
    if row.real_time_factor:
        facts.append(f"real-time factor {row.real_time_factor:.2g}")
    return facts


def _tried(variant: str, route: str, speedup: str, *rest: str) -> str:
    return ", ".join(filter(None, [f"{variant} on {route}", speedup and f"roughly {speedup} times as fast", *rest]))


def _winner(result: Result, winner: Winner) -> dict[str, Any]:
    row, variant = result.rows[winner.row - 1], winner.variant
    return {
        "row": winner.row,
        "name": winner.file.name,
        "about": f"{variant.precision}, {cells.file_size(variant.bytes)}, on {cells.short_route(row.route)}",
        "doubts": _doubts(result.groups[row.group], row),
        "has_weights": len(winner.model_files) > 1,
        "has_extras": bool(winner.extras),
    }
