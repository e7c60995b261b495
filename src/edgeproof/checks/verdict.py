"""A row's verdict: its checks, and the notes that explain them."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import PurePath

from msgspec.structs import replace

from edgeproof.checks import accuracy, drift, generation, values
from edgeproof.checks.comparison import SAME_PRECISION_DB, Comparison, worst
from edgeproof.checks.cost_check import Pricing
from edgeproof.checks.event_index import EventIndex
from edgeproof.checks.placement import check_offload
from edgeproof.checks.rules import random_noise
from edgeproof.checks.tasks import TASKS
from edgeproof.checks.values import decibels
from edgeproof.notes import Note
from edgeproof.schema.record import Checked, Noted, Observations, Opened, Prompted, Referenced, Tasked, Verified
from edgeproof.schema.result import Accuracy, AccuracyCost, ChangedAnswer, Check, Checks, Drift, Language, Verdict

# The check of the timed inferences: their outputs against those that the same row gave when it was checked.

AGAINST = "its checked outputs"


def check_timed(events: Sequence[Verified], tasked: Tasked, compare: Callable[[Observations], Check]) -> Check | None:
    """Check the timed outputs against the checked ones, or return None if none were verified.

    `compare` judges outputs as it would another runtime's. Each process is judged on its own.
    """
    verified, calls = sum(each.verified for each in events), sum(each.calls for each in events)
    if not verified:
        return None
    counted = f"{verified:,} of {calls:,} inferences"
    judged = [(_judge(event, tasked, compare), event) for event in events if event.observations]
    verdict = worst(check.verdict for check, _ in judged) if judged else "pass"
    if verdict == "pass":
        if not all(each.repeatable for each in events):
            summary = f"no NaN or infinity in {counted}; they cannot repeat the checked outputs"
        else:
            summary = f"{'within rounding' if judged else 'identical'} in {counted}"
        return Check("pass", AGAINST, verified, summary, rule="timed-outputs-agree")
    check, event = next(each for each in judged if each[0].verdict == verdict)
    if verdict == "fail":
        reason = f"{_during(event)}, it gave other answers than when it was checked, so its times do not count."
    else:
        reason = f"{_during(event)}, it gave other outputs than when it was checked, and they may be wrong."
    if event.observations and event.observations.faults:
        reason += f" {event.observations.faults[0].message}"
    return replace(check, against=AGAINST, samples=verified, rule="timed-outputs-differ", reason=reason)


def _judge(event: Verified, tasked: Tasked, compare: Callable[[Observations], Check]) -> Check:
    seen = event.observations
    assert seen
    if seen.faults:
        summary = ", ".join(dict.fromkeys(note.code.replace("-", " ") for note in seen.faults))
        # State that is never reset, or a rare draw, can overflow in a correct runtime too.
        return Check("fail" if event.repeatable else "unchecked", AGAINST, 0, summary)
    # Rounding never ruins an output that was right before, so many good inferences do not excuse a ruined one.
    for name, difference in seen.outputs.items():
        if not difference.labels and not (tasked.jumps and name in tasked.outputs):
            calls = zip(difference.signal, difference.noise, difference.close, strict=True)
            lowest = min((decibels(signal, noise) for signal, noise, close in calls if not close), default=99)
            if lowest < values.LOWEST_LIMIT_DB:
                return Check("fail", AGAINST, 0, f"max error {max(difference.largest):.2g} in {name}")
    return compare(seen)


def _during(event: Verified) -> str:
    if event.during == "timing":
        return "While it was timed"
    if event.during == "overlap":
        return "With several inferences at once"
    return f"With --{event.during}" + (f" {event.setting:g}" if event.setting else "")


@dataclass
class Judgement:
    verdict: Verdict = "unchecked"
    checks: Checks = field(default_factory=Checks)
    notes: list[Note] = field(default_factory=list)
    accuracy: Accuracy | None = None
    changed: list[ChangedAnswer] = field(default_factory=list)
    changed_count: int | None = None
    cost: AccuracyCost | None = None
    language: Language | None = None
    drift: Drift | None = None


def judge_row(event_index: EventIndex, row: int) -> Judgement:
    opened = event_index.last(Opened, row=row)
    if opened is None or not event_index.all(Checked, group=event_index.header.candidates[row].group):
        return Judgement()
    if prompted := event_index.last(Prompted, group=event_index.header.candidates[row].group):
        judge = generation.Judge(event_index, row, prompted, opened.placement)
        checks = replace(judge.checks(), offload=check_offload(event_index, row, opened.placement))
        return Judgement(worst(check.verdict for check in checks.made.values()), checks, language=judge.language())
    return _Judge(event_index, row, opened).judge()


class _Judge:
    def __init__(self, event_index: EventIndex, row: int, opened: Opened) -> None:
        self.event_index, self.row, self.opened = event_index, row, opened
        self.candidate = event_index.header.candidates[row]
        self.group, self.variant = self.candidate.group, self.candidate.variant
        self.record = event_index.header.groups[self.group]
        self.checking = event_index.header.plan.groups[self.group].checking
        self.found = Judgement()
        self.pricing = Pricing(event_index, row, self._is_lossy())

    def judge(self) -> Judgement:
        found = self.found
        runtime: Check | None = self._runtime()
        cost = self._accuracy()
        precision = self._precision() if self.variant and self.checking.across_variants else None
        if not self.record.variants[self.variant].has_references:
            runtime, precision = self._without_reference(runtime, precision)
        comparison = self._comparison("overall", self.row, 0, self._baseline_name())
        held = self.checking.limits or TASKS[comparison.tasked.task].decisive
        overall = comparison.overall() if held and comparison.seen.outputs else None
        offload = check_offload(self.event_index, self.row, self.opened.placement)
        # Outputs that were wrong when they were checked need no second verdict.
        timed = None if runtime and runtime.verdict == "fail" else self._timed()
        found.checks = Checks(runtime, precision, overall, cost, offload, timed, self._drift())
        found.verdict = worst(check.verdict for check in found.checks.made.values())
        if found.verdict != "fail":
            found.notes += filter(None, map(_open_question, found.checks.made.values()))
        else:  # What would settle another check no longer matters.
            moot = {name: replace(c, reason="") for name, c in found.checks.made.items() if c.verdict == "unchecked"}
            found.checks = replace(found.checks, **moot)
        found.notes = list(dict.fromkeys(found.notes))
        return found

    def _without_reference(self, runtime: Check | None, precision: Check | None) -> tuple[Check | None, Check | None]:
        """Return the runtime and precision checks for a format that no trusted kernels run.

        One comparison, with the baseline, has to stand for both.
        """
        if runtime and (runtime.samples or runtime.verdict == "fail"):
            return runtime, precision
        if precision and precision.samples:
            return None, precision
        if any(event.note.code == "cpu-part-unchecked" for event in self.event_index.all(Noted, row=self.row)):
            return Check("unchecked", "nothing", 0, "its CPU subgraphs could not be computed"), None
        if not self.record.variants[0].has_references:
            suffix = PurePath(self.record.variants[self.variant].path).suffix
            message = (
                f"Such a file ({suffix}) is checked against the float model that it was made from. Give that first, as "
                f"in `edgeproof run float.onnx model{suffix}`, or give all of its outputs with --expected."
            )
            self.found.notes.append(Note("twin-missing", message))
        return Check("unchecked", "nothing", 0, "no float model gave outputs to compare with"), None

    def _comparison(self, kind: str, subject: int, variant: int, against: str) -> Comparison:
        tasked = self.event_index.tasked(self.group, variant)
        seen = self.event_index.observations(self.group, kind, subject)
        random = random_noise(self.event_index, self.row, kind, seen)
        return Comparison(seen, tasked, self.checking, against, self.record.generated, random)

    def _baseline_name(self) -> str:
        if self.record.expected:
            return "the expected outputs"
        baseline, *others = (PurePath(variant.path) for variant in self.record.variants)
        has_namesake = any(other.name == baseline.name and other != baseline for other in others)
        return str(PurePath(*baseline.parts[-2:])) if has_namesake else baseline.name

    def _runtime(self) -> Check:
        reference = self.event_index.last(Referenced, group=self.group, variant=self.variant)
        given = self.record.expected and self.variant == 0
        plain = self.record.variants[self.variant].plain
        file = f"its plain model {PurePath(plain).name}" if plain else "the same file"
        against = "the expected outputs" if given else f"{file} on {reference.kernels if reference else ''}"
        comparison = self._comparison("runtime", self.row, self.variant, against)
        seen, route = comparison.seen, self.candidate.route
        self.found.notes += seen.faults
        if not (given and seen.outputs) and (reference is None or reference.route is None):
            return Check("fail" if seen.faults else "unchecked", "nothing", 0, "no reference could run this file")
        if given:
            check = comparison.variant(self._is_lossy())
        else:
            spread = self.event_index.observations(self.group, "rounding", self.variant)
            aimed = self.event_index.observations(self.group, "rounding-aimed", self.variant)
            check = comparison.runtime(spread, aimed, self._arithmetic())
            if check.verdict != "pass" and self._may_round_its_inputs(comparison):
                check = comparison.variant(lossy=True)
        if check.rule == "stale-output":
            self.found.notes.append(Note("stale-output", check.reason))
        stand_in = reference.route if reference and not reference.trusted and not given else None
        own_reference = stand_in and route and (route.runtime, route.device) == (stand_in.runtime, stand_in.device)
        if own_reference and check.verdict == "pass":
            reason = "A candidate that is its own reference proves nothing."
            summary = "no other kernels could run this file"
            return replace(check, verdict="unchecked", summary=summary, rule="own-reference", reason=reason)
        return check

    def _timed(self) -> Check | None:
        tasked = self.event_index.tasked(self.group, self.variant)
        rounding = [
            self.event_index.observations(self.group, kind, self.variant) for kind in ("rounding", "rounding-aimed")
        ]

        def compare(seen: Observations) -> Check:
            comparison = Comparison(seen, tasked, self.checking, "", self.record.generated)
            return comparison.runtime(rounding[0], rounding[1], self._arithmetic())

        check = check_timed(self.event_index.all(Verified, row=self.row), tasked, compare)
        if check and check.verdict != "pass":
            self.found.notes.append(Note("timed-outputs-differ", check.reason))
        return check

    def _drift(self) -> Check | None:
        against = self._baseline_name() if self.variant or self.record.expected else "the same file on trusted kernels"
        drifting = drift.measure(self.event_index, self.row, against, self._is_lossy())
        if drifting is None:
            return None
        self.found.drift = drifting.drift
        self.found.notes += filter(None, [drifting.note])
        return drifting.check

    def _may_round_its_inputs(self, comparison: Comparison) -> bool:
        """Return whether the kernels may have quantized float inputs, as those for integer weights can.

        The reference does not, so the answers decide.
        """
        allowed = re.search(r"int\d+-(weights|dynamic)", self.record.variants[self.variant].precision)
        plausible = comparison.lowest_snr >= values.NOISIEST_SOUND_INT_DB
        return bool(allowed) and comparison.tasked.edition > 1 and plausible

    def _arithmetic(self) -> str:
        """Return the coarsest precision that the row computes in. Narrow float weights are widened exactly."""
        placement = self.opened.placement
        # An accelerator that does not tell its precision most likely computes floats in fp16.
        ran = placement.precision or ("fp16" if placement.accelerator else None)
        return values.coarsest(self.record.variants[self.variant].precision.replace("fp16-weights", ""), ran)

    def _is_lossy(self) -> bool:
        return values.coarsest(self.record.variants[self.variant].precision, self._arithmetic()) != "fp32"

    def _precision(self) -> Check:
        comparison = self._comparison("precision", self.variant, 0, self._baseline_name())
        precisions = [self.record.variants[k].precision for k in (0, self.variant)]
        if not self.record.variants[self.variant].has_references:  # Each row answers for its own outputs.
            precisions.append(self._arithmetic())
            own = self._comparison("overall", self.row, 0, comparison.against)
            comparison = own if own.seen.samples else comparison
        self.found.notes += comparison.seen.faults
        comparison.as_good = self.pricing.is_as_good(self.found.accuracy, self.found.cost)
        if not comparison.seen.faults and len(comparison.seen.samples) < self.record.samples:
            return Check("unchecked", comparison.against, 0, "no reference could run both files")
        if values.coarsest(*precisions) != "fp32":
            return comparison.variant(lossy=True)
        # Pruned, distilled and fake-quantized files are fp32 too, so answers decide where there are enough to judge.
        by_answers = comparison.tasked.edition > 1 and bool(comparison.tasked.outputs) and not comparison.thin
        check, snr = comparison.variant(lossy=by_answers and not comparison.same_function), comparison.lowest_snr
        if check.verdict != "fail" and by_answers and snr < SAME_PRECISION_DB and not comparison.tasked.jumps:
            message = (
                f"Both files are fp32, yet their values differ (SNR {snr:.1f} dB), so they are not the same function. "
                "It was judged by its answers. If it should be an exact conversion, the converter changed something."
            )
            self.found.notes.append(Note("fp32-differs", message))
        return check

    def _accuracy(self) -> Check | None:
        found, pricing = self.found, self.pricing
        found.changed, found.changed_count = accuracy.changed_answers(self.event_index, self.row)
        found.accuracy, measured = accuracy.measure(self.event_index, self.row) or (None, None)
        if found.accuracy:
            found.notes += accuracy.label_notes(self.event_index, self.group)
        found.cost, check = pricing.check(found.accuracy, measured)
        if random := random_noise(self.event_index, self.row, "overall" if self.variant else "runtime", pricing.seen):
            found.cost = None
            return random.unchecked(check) if check and found.accuracy else None
        found.language = pricing.language()
        return check


def _open_question(check: Check) -> Note | None:
    """Return the note that says what would settle an unchecked comparison."""
    if check.verdict != "unchecked" or check.rule in ("", "own-reference", "timed-outputs-differ", "drift"):
        return None
    if check.rule == "random-operator":
        return Note("random-operator", check.reason)
    if check.rule == "a-reading-shows-harm":
        return Note("task-unknown", check.reason)
    return Note("too-few-samples", check.reason)
