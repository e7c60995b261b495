"""Which candidate to use and why: the trade-off between speed and error, and the advice on a run or a search."""

import math
import re
import shlex
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import PurePath
from urllib.parse import unquote, urlsplit

from edgeproof.analysis.completion import RETRIED
from edgeproof.analysis.speed import EQUIVALENT
from edgeproof.checks import cost
from edgeproof.checks.event_index import EventIndex
from edgeproof.checks.placement import counted, share
from edgeproof.checks.tasks import TASKS
from edgeproof.errors import listing
from edgeproof.notes import Note
from edgeproof.schema.performance import Speedup
from edgeproof.schema.record import Difference, Tasked, Tuned, VariantRecord
from edgeproof.schema.result import Error, Group, Row, Tuning

# One metric for how far a row's answers lie from the baseline's, and the rows that no other beats on both counts.

NEGLIGIBLE = 1e-5
# Where values jump, one of the task's own metrics stands for the error.
JUMPING = {
    "detection": ("matched", "share of boxes not matched"),
    "keypoints": ("median_px", "median keypoint distance, px"),
}


def error_of(event_index: EventIndex, row: int) -> Error | None:
    """Return how far a row's outputs lie from the baseline's reference, or None if that is unknown."""
    candidate = event_index.header.candidates[row]
    seen = event_index.observations(candidate.group, "overall" if candidate.variant else "runtime", row)
    tasked = event_index.last(Tasked, group=candidate.group, variant=0)
    if not seen.outputs or seen.faults:
        return None
    if tasked and tasked.jumps and tasked.task in JUMPING:
        name, measure = JUMPING[tasked.task]
        metrics = TASKS[tasked.task].metrics(seen.task, event_index.header.plan.groups[candidate.group].checking)
        values = [
            1 - each.value if name == "matched" else each.value
            for each in metrics
            if (each.limit or each.name) == name and each.count
        ]
        return Error(max(values), measure) if values else None
    labels = all(difference.labels for difference in seen.outputs.values())
    worst = max(_relative(each) for each in seen.outputs.values() if labels or not each.labels)
    return Error(worst, "share of labels changed" if labels else "relative RMS error") if math.isfinite(worst) else None


def _relative(difference: Difference) -> float:
    noise, signal = sum(difference.noise), sum(difference.signal)
    share = noise / signal if signal else math.inf if noise else 0
    return share if difference.labels else math.sqrt(share)


def pareto_front(rows: Mapping[int, Row], losses: Mapping[int, float]) -> list[int]:
    """Return the timed rows that pass and lose less than all faster ones that do, fastest first."""
    able = [k for k in losses if is_right(rows[k])]
    front: list[int] = []
    lowest = math.inf
    for k in sorted(able, key=lambda k: -(rows[k].speedup.value or 0)):
        if losses[k] < lowest:
            front.append(k)
            lowest = losses[k]
    return front


def best_tradeoffs(rows: Mapping[int, Row]) -> list[int]:
    """Return the Pareto front of speed and error."""
    # Two float kernels differ by their order of summing, which is no trade-off.
    return pareto_front(rows, {k: max(row.error.value, NEGLIGIBLE) for k, row in rows.items() if row.error})


NOTABLE_KL, NOTABLE_ERROR = 1e-4, 1e-3
# Without an interval, a gain must be beyond the noise: in one set, identical rows have been 1.26 times apart.
CLEAR_GAIN = 1.5
# A file that could not be judged, or timed with an interval, is worth a mention from this speed-up on.
PROMISING_GAIN = 1.25
# By the code of its note, what keeps data from exercising a model.
WEAKENING = {
    "one-answer": "the baseline gives every sample the same answer",
}
# The notes on inputs that may not be what the model gets in production, which bear on every verdict.
DOUBTFUL_INPUTS = {
    "normalization-guessed": "The preprocessing is a guess, so the model may not have seen what it gets in production.",
    "state-not-carried": "No state was carried between the steps, so the model may not have run as in production.",
}


@dataclass(frozen=True)
class Advice:
    best: int | None
    tied: list[int]
    text: str


def advise(rows: Mapping[int, Row], names: Mapping[int, str], compare: Callable[[int, int], Speedup]) -> Advice:
    """Return the row to use, those tied with it, and why. `compare(a, b)` is how many times as fast b is as a."""
    timed = {k: row for k, row in rows.items() if row.status == "ok" and row.speedup.value}
    if not timed:
        stopped = any(row.status == "interrupted" for row in rows.values())
        simulated = [_simulated(names[k], row) for k, row in rows.items() if row.cycles and row.placement.simulated]
        if simulated and not stopped:
            return Advice(None, [], " ".join([*simulated, "A simulation is never recommended for use."]))
        if not stopped and (ran := [row.verdict for row in rows.values() if row.status == "ok"]):
            passed = f"{ran.count('pass')} of {len(rows)}"
            sentences = [f"Nothing was timed, so there is no advice. Candidates that pass: {passed}."]
            for verdict in ("pass", "fail", "unchecked"):
                alike = (k for k, row in rows.items() if row.status == "ok" and row.verdict == verdict)
                sentences += next(filter(None, (on_answers(names[k], rows[k]) for k in alike)), [])
            return Advice(None, [], " ".join(sentences))
        return Advice(None, [], "The run was cut short, so there is no advice." if stopped else "Nothing ran.")
    ranked = sorted(timed, key=lambda k: -(timed[k].speedup.value or 0))
    passing = [k for k in ranked if timed[k].verdict == "pass" and timed[k].placement.proven]
    if not passing:
        unchecked = [k for k in ranked if timed[k].verdict == "unchecked"]
        if right := [k for k in ranked if timed[k].verdict == "pass"]:
            return Advice(
                None, [], f"No candidate is recommended: {names[right[0]]} passes, but {fault(timed[right[0]])}."
            )
        if unchecked:
            text = f"No candidate is proven right. The fastest that did not fail is {names[unchecked[0]]}, unchecked."
            return Advice(None, [], " ".join([text, *on_answers("It", timed[unchecked[0]])]))
        faults = " or ".join(dict.fromkeys(map(fault, timed.values())))
        return Advice(None, [], f"Use none of these: every candidate that ran {faults}.")
    best, baseline = passing[0], min(timed)
    gaps = {k: compare(k, best) for k in passing[1:]}
    tied = [k for k, gap in gaps.items() if not is_gain(gap)]
    if tied:
        sentences = [_tie(names[best], [names[k] for k in tied], [gaps[k] for k in tied])]
    elif len(passing) == 1:
        only = "it passes" if len(rows) == 1 else "it is the only candidate that passes"
        if any(row.verdict == "pass" for k, row in timed.items() if k != best):
            only = "it is the only candidate that passes on a device known to be real"
        sentences = [f"Use {names[best]}: {only}, at {_pace(timed[best])}."]
    else:
        rival = passing[1] if best == baseline or not timed[baseline].placement.proven else baseline
        gain = times(compare(rival, best))
        sentences = [f"Use {names[best]}: it is the fastest that passes, {gain} as fast as {names[rival]}."]
    real_gain = timed[baseline].placement.proven and is_gain(timed[best].speedup)
    if tied and baseline not in (best, *tied) and real_gain:
        sentences.append(f"The first is {times(timed[best].speedup)} as fast as {names[baseline]}.")
    sentences += on_answers(names[best] if tied else "It", timed[best])
    if factor := timed[best].real_time_factor:
        pace = f"{1 / factor:,.{1 if factor > 0.1 else 0}f} times as fast as" if factor < 1 else "too slow for"
        sentences.append(f"Its real-time factor is {factor:.2g}, which is {pace} live audio.")
    if (left := timed[best].placement).accelerator and left.mac_share is not None and left.mac_share < 1:
        sentences.append(f"{names[best]} leaves {share(1 - left.mac_share)} of the MACs to the CPU.")
    if lowered := _lowered(timed[best]):
        sentences.append(f"{names[best]} {lowered}")
    if left.untimed:
        sentences.append(f"The time of {names[best]} leaves out the CPU's part: {counted(left.untimed, 4)}.")
    for verdict in ("fail", "unchecked", "pass"):
        ahead = [k for k in ranked[: ranked.index(best)] if timed[k].verdict == verdict]
        if ahead:
            speed = _lead(compare(best, ahead[0]))
            sentences.append(f"{names[ahead[0]]} {speed}, but {fault(timed[ahead[0]])}.")
            sentences += on_answers("That one", timed[ahead[0]])
    behind = [names[k] for k in ranked[ranked.index(best) :] if timed[k].verdict == "unchecked"]
    if behind:
        sentences.append(
            f"{behind[0]}{f' and {len(behind) - 1} more' if behind[1:] else ''} could not be judged on these data."
        )
        if not any(timed[k].verdict == "unchecked" for k in ranked[: ranked.index(best)]):
            first = next(k for k in ranked if timed[k].verdict == "unchecked")
            sentences += on_answers("That one" if len(behind) == 1 else "The first", timed[first])
    return Advice(best, tied, " ".join(sentences))


def is_gain(speedup: Speedup) -> bool:
    return speedup.verdict == "faster" or (speedup.low is None and (speedup.value or 0) > CLEAR_GAIN)


def _lead(speedup: Speedup) -> str:
    if is_gain(speedup):
        return "is faster"
    return "may be faster" if (speedup.value or 0) > 1 + EQUIVALENT else "is about as fast"


def on_answers(name: str, row: Row) -> list[str]:
    """Return the sentences on what a row's answers cost, what would settle them, and what weakens their pass."""
    sentences = []
    if (lost := row.accuracy_cost) and (lost.source == "estimate" or row.variant or lost.value):
        sentences.append(f"{name} {cost.in_words(lost)}.")
    if row.language and row.language.kl > NOTABLE_KL:
        kept = f"{row.language.same_token:.0%} of the baseline's next tokens"
        sentences.append(f"{name} keeps {kept}, at a KL of {row.language.kl:.2g}.")
    # Where the task has no cost, its own metrics say what a lossy file changes.
    unpriced = row.verdict == "pass" and not row.accuracy_cost and not row.language
    if unpriced and row.checks.precision and row.error and row.error.value > NOTABLE_ERROR:
        sentences.append(f"{name} differs from the baseline within the limits: {row.checks.precision.summary}.")
    if row.verdict == "unchecked":
        open_checks = [check for check in row.checks.made.values() if check.verdict == "unchecked" and check.reason]
        # The cost's check comes last, and says best how much data it takes. But first the task must be known.
        first = [check.reason for check in open_checks if check.rule == "a-reading-shows-harm"]
        reasons = first or [check.reason for check in open_checks[-1:]]
        if reasons and not sentences and name not in ("It", "That one", "The first"):
            sentences.append(f"{name} is unchecked.")
        sentences += reasons[:1]
    if row.verdict == "pass":
        sentences += [note.message for note in row.notes if note.code == "drift"]
    weak = [WEAKENING[note.code] for note in row.notes if note.code in WEAKENING]
    if weak and row.verdict == "pass" and row.error and row.error.value > NEGLIGIBLE:
        sentences.append(f"The pass proves less than it could: {' and '.join(weak)}.")
    return sentences


def on_inputs(notes: Sequence[Note]) -> list[str]:
    """Return the sentences on doubtful inputs and builds, and on the preprocessing that is likelier."""
    doubts = [DOUBTFUL_INPUTS[note.code] for note in notes if note.code in DOUBTFUL_INPUTS]
    return doubts + [note.message for note in notes if note.code in ("preprocessing-likelier", "slow-build")]


def _pace(row: Row) -> str:
    return (
        f"{row.fps or 0:,.3g} tokens per second"
        if row.generation
        else f"{milliseconds(row.latency_ms.p50 or 0)} per inference"
    )


def _lowered(row: Row) -> str:
    """Return the end of a sentence that warns that the runtime chose a narrower precision, or "" if it did not."""
    narrow = [precision for precision in row.placement.kernels if precision in ("tf32", "fp16", "bf16")]
    differs = any(note.code == "precision-differs" for note in row.notes)
    return f"computes in {listing(narrow)} there." if narrow and differs else ""


def _simulated(name: str, row: Row) -> str:
    outcome = "passes" if row.verdict == "pass" else fault(row)
    return f"{name} {outcome}, in {row.cycles:,} simulated cycles."


def fault(row: Row) -> str:
    """Return why a row is not the one to use, as the end of a sentence."""
    if row.verdict == "pass" and row.placement.emulated:
        return "ran on an emulated processor"
    if row.verdict == "pass":
        return "ran on a software device" if row.placement.software else "did not prove where it ran"
    failed = {name for name, check in row.checks.made.items() if check.verdict == "fail"}
    if failed == {"offload"}:
        return "falls back to the CPU" if row.placement.evidence == "observed" else "did not prove where it ran"
    if failed == {"tokenizer"}:
        return "has another tokenizer"
    if row.generation and failed and all(row.checks.made[name].rule == "beyond-the-limit" for name in failed):
        return "strays too far from the baseline"
    return "gives wrong answers" if row.verdict == "fail" else "is unchecked"


def milliseconds(value: float) -> str:
    return f"{value:.3g} ms" if value < 999.5 else f"{value:,.0f} ms"


def times(speedup: Speedup) -> str:
    if speedup.low is None:
        return f"roughly {speedup.value:.2f} times"
    return f"{speedup.value:.2f} times ({speedup.low:.2f}-{speedup.high:.2f})"


def _tie(best: str, others: list[str], gaps: list[Speedup]) -> str:
    *firsts, last = [best, *others[:3], *([f"{len(others) - 3} more"] if len(others) > 3 else [])]
    if any(gap.low is None for gap in gaps):
        return f"Use {best}: it passes and looks fastest, but too little was timed to rule out a tie with {others[0]}."
    if all(gap.verdict == "equivalent" for gap in gaps):
        reason = f"their speeds are within {EQUIVALENT:.0%}"
    else:
        reason = "any difference in speed is within the noise"
    return f"A tie: use {', '.join(firsts)} or {last}. They pass, and {reason}."


# The winner of a search, by the run that was to confirm it. Row 0 is the default.

PLAN, SCRIPT = "plan.toml", "run_model.py"
SMALLER = 0.98


def is_right(row: Row) -> bool:
    return row.status == "ok" and row.verdict == "pass" and row.placement.proven and bool(row.speedup.value)


def advise_search(
    tuned: Tuned,
    rows: Mapping[int, Row],
    variants: Sequence[VariantRecord],
    names: Mapping[int, str],
    folder: str = "RUN",
) -> Advice:
    """Return the winner and the headline. `folder` is the run's, as a command would name it."""

    def size(row: int) -> int:
        return variants[rows[row].variant or 0].bytes

    def gains(row: int) -> bool:
        if tuned.goal == "size":
            return size(row) < SMALLER * size(0)
        return is_gain(rows[row].speedup)

    def promises(row: int) -> bool:
        speedup = rows[row].speedup
        return tuned.goal != "size" and speedup.low is None and (speedup.value or 0) > PROMISING_GAIN

    default = is_right(rows[0])
    best = next(
        (k for k in tuned.finalists if is_right(rows[k]) and (gains(k) or tuned.converting or not default)), None
    )
    outcomes = [*(row.status for row in rows.values()), *(each.outcome for each in tuned.search.tried)]
    crashed = bool(tuned.crashes) or any(outcome in RETRIED for outcome in outcomes)
    if best is None and (crashed or not tuned.confirmed):
        sentences = [_undecided(names[0], rows[0])]
    elif best is None and tuned.converting:
        sentences = ["No converted file passes."]
    elif best is None:
        failure = f"Nothing that was tried passes. The default {_trouble(rows[0])}."
        cut_short = any(is_right(rows[k]) and promises(k) for k in tuned.finalists)
        sentences = [_keeping(names[0], tuned, cut_short) if default else failure]
    else:
        rate = "completes inferences" if tuned.goal == "throughput" else "is"
        gain = f"{rate} {times(rows[best].speedup)} as fast as"
        gain = f"is {size(0) / size(best):.2f} times smaller than, and {gain}," if tuned.goal == "size" else gain
        against = (
            f" and {gain} the {'source' if tuned.converting else 'default'}, {names[0]}"
            if rows[0].speedup.value
            else ""
        )
        sentences = [f"Use {names[best]}: it passes{against}."]
        sentences += [*on_answers("It", rows[best]), *tuned.remarks.get(best, ())]
        if not default:
            sentences.append(f"The default {_trouble(rows[0])}.")
    for k in tuned.finalists[: tuned.finalists.index(best) if best else None]:
        setback = "showed no gain" if is_right(rows[k]) else _trouble(rows[k])
        place = "led the search" if k == min(tuned.finalists) else "was the runner-up"
        sentences.append(f"{names[k]} {place}, but in this check it {setback}.")
    sentences += tuned.setbacks
    if not tuned.confirmed:
        found = ", so this is its best so far, and is not confirmed afresh" if best or default else ""
        sentences.append(f"The search was cut short{found}.")
    elif best:
        unseen = ", on samples that the search never saw" if tuned.search.held_out else ""
        sentences.append(f"That was measured afresh{unseen}.")
        if rows[best].speedup.low is None:
            sentences.append("The budget was too short for an interval.")
    if tuned.confirmed and (untried := tuned.search.untried):
        sentences.append(f"The budget left no time for {listing(untried, 3)}.")
    if crashed:
        sentences.append("Some candidates crashed or timed out, so the search may have missed the best.")
    elif tuned.confirmed and tuned.search.untried:
        sentences.append(f"To go on: edgeproof tune --resume {shlex.quote(folder)}")
    return Advice(best or (0 if default and not tuned.converting else None), [], " ".join(sentences))


def _undecided(name: str, default: Row) -> str:
    if default.status == "interrupted":
        return "There is no winner yet."
    return f"There is no winner yet. The default, {name}, {'passes' if is_right(default) else _trouble(default)}."


def _keeping(default: str, tuned: Tuned, cut_short: bool) -> str:
    tried = tuned.search.tried
    if cut_short or tuned.search.untried or any(each.outcome == "not reached" for each in tried):
        return f"There is no winner yet, since the budget ran out. The default, {default}, passes."
    unjudged = any(each.outcome == "unchecked" and (each.speedup or 0) > PROMISING_GAIN for each in tried)
    more = " Faster ones are unchecked: more samples, --labels or --task may settle that." if unjudged else ""
    return f"Nothing beats the default: keep {default}.{more}"


def _trouble(row: Row) -> str:
    return fault(row) if row.status == "ok" else f"did not run ({row.status})"


def summary(tuned: Tuned, group: Group, rows: Mapping[int, Row]) -> Tuning:
    file = file_name(rows[group.best].model) if group.best is not None and tuned.handed_over else None
    confirmed = tuned.confirmed and not (tuned.crashes and all(row.status in RETRIED for row in rows.values()))
    return Tuning(
        tuned.goal, bool(group.best), confirmed, file, file and PLAN, file and SCRIPT, tuned.search, tuned.converting
    )


def file_name(source: str) -> str:
    """Return the name of a source's file, without a URL's revision, hash, query or escapes."""
    if source.lower().startswith("hf:"):
        return PurePath(re.split("@|#sha256=", source)[0]).name
    if re.match("https?://", source, re.I):
        return (
            re.sub(r'[\\:*?"<>|\x00-\x1f]', "_", unquote(urlsplit(source).path).rpartition("/")[2]).lstrip(".")
            or "file"
        )
    return PurePath(source).name
