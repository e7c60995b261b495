"""Which candidate to use, and why, in a sentence or two."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

from edgeproof.analysis.speed import EQUIVALENT
from edgeproof.errors import listing
from edgeproof.result import Row, Speedup


@dataclass(frozen=True)
class Advice:
    best: int | None
    tied: list[int]
    text: str


def advise(rows: Mapping[int, Row], names: Mapping[int, str], compare: Callable[[int, int], Speedup]) -> Advice:
    """`compare(a, b)` is how many times as fast b is as a."""
    timed = {k: row for k, row in rows.items() if row.status == "ok" and row.speedup.value}
    if not timed:
        stopped = any(row.status == "interrupted" for row in rows.values())
        return Advice(None, [], "The run was cut short, so there is no advice." if stopped else "Nothing ran.")
    ranked = sorted(timed, key=lambda k: -(timed[k].speedup.value or 0))
    passing = [k for k in ranked if timed[k].verdict == "pass" and not timed[k].placement.software]
    if not passing:
        unchecked = [k for k in ranked if timed[k].verdict == "unchecked"]
        if unchecked:
            text = f"No candidate is proven right. The fastest that did not fail is {names[unchecked[0]]}, unchecked."
            return Advice(None, [], text)
        return Advice(None, [], "Use none of these: every candidate that ran gives wrong answers.")
    best, baseline = passing[0], min(timed)
    gaps = {k: compare(k, best) for k in passing[1:]}
    tied = [k for k, gap in gaps.items() if gap.verdict != "faster"]
    if tied:
        sentences = [_tie(names[best], [names[k] for k in tied], [gaps[k] for k in tied])]
    elif len(passing) == 1:
        only = "it passes" if len(rows) == 1 else "it is the only candidate that passes"
        sentences = [f"Use {names[best]}: {only}, at {timed[best].latency_ms.p50:.3g} ms a call."]
    else:
        rival = passing[1] if best == baseline else baseline
        gain = _times(compare(rival, best))
        sentences = [f"Use {names[best]}: it is the fastest that passes, {gain} as fast as {names[rival]}."]
    if tied and baseline not in (best, *tied) and timed[best].speedup.verdict == "faster":
        sentences.append(f"The first is {_times(timed[best].speedup)} as fast as {names[baseline]}.")
    for verdict, why in (("fail", "gives wrong answers"), ("unchecked", "is unchecked")):
        ahead = [k for k in ranked[: ranked.index(best)] if timed[k].verdict == verdict]
        if ahead:
            speed = "is faster" if compare(best, ahead[0]).verdict == "faster" else "looks as fast"
            sentences.append(f"{names[ahead[0]]} {speed}, but {why}.")
    return Advice(best, tied, " ".join(sentences))


def _times(speedup: Speedup) -> str:
    interval = f" ({speedup.low:.2f}-{speedup.high:.2f})" if speedup.low else ""
    return f"{speedup.value:.2f} times{interval}"


def _tie(best: str, others: list[str], gaps: list[Speedup]) -> str:
    rivals = listing(others, 3)
    if any(gap.low is None for gap in gaps):
        return f"{best} passes and looks fastest, but too little was timed to rule out a tie with {others[0]}."
    if all(gap.verdict == "equivalent" for gap in gaps):
        reason = f"their speeds are within {EQUIVALENT:.0%}"
    else:
        reason = "any difference in speed is within the noise"
    return f"A tie: use {best} or {rivals}. They pass, and {reason}."
