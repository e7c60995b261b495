"""What a search has to say beside its winner: all that it tried, the trade-off, and where the winner may be shipped."""

import math
from collections.abc import Iterator, Sequence

from edgeproof.analysis.advice import SCRIPT
from edgeproof.errors import listing
from edgeproof.schema.result import Offer, Tried
from edgeproof.tuning.candidates import Candidate
from edgeproof.tuning.priors import EXACT_OPTIONS, SAFE_INT8, may_saturate
from edgeproof.tuning.search import SAME_COST, Search

# Beyond this many times the limit, a loss is no trade-off.
FAR_BEYOND = 5
NOTABLE_GAIN = 1.05


def tried(search: Search, ended: bool) -> list[Tried]:
    found, explained = [], set()
    for each in sorted((c for c in search.trials.candidates if c.row), key=lambda each: each.cost(search.goal)):
        outcome, detail = _outcome(search, each, ended)
        # The thread counts of a route share one check.
        shown = "" if (each.check, detail) in explained else detail
        explained.add((each.check, detail))
        found.append(Tried(each.file.label, str(each.route), each.file.bytes, each.speedup, outcome, shown))
    return found


def _outcome(search: Search, candidate: Candidate, ended: bool) -> tuple[str, str]:
    assert candidate.row is not None
    row = candidate.check.row if candidate.row.status == "ok" and candidate.check.row else candidate.row
    if row.status != "ok":
        return row.status, next((note.message[:120] for note in row.notes), "")
    if candidate.file.to not in search.priors.formats and not candidate.judged:
        return "dropped", "the source"
    if candidate.file.fixed and not search.fix_shapes:
        return "dropped", "needs --fix-shapes"
    if not candidate.judged:
        leads = candidate in search.hopeful[:1] if candidate.trusted else search.awaits_check(candidate)
        leads = leads and candidate in search.hopeful and bool(search.untried or not ended)
        return "not reached" if leads or not candidate.speedups else "dropped", ""
    if row.verdict == "pass" or not row.checks.made:
        return row.verdict, "too near the limit" if candidate.passes and not search.accepts(candidate) else ""
    name, check = next(each for each in row.checks.made.items() if each[1].verdict == row.verdict)
    detail = "its task is not known; give --task" if check.rule == "a-reading-shows-harm" else check.summary
    return row.verdict, f"{name}{', afresh' if candidate.check.afresh else ''}: {detail}"


def offers(search: Search) -> list[Offer]:
    """Return the best candidate at no loss, within the limit, and just beyond it, all at the default's thread count."""
    alike = search.ranked(each for each in search.trials.candidates if each.counts == search.trials.default.counts)
    found = [("lossless", each) for each in alike if not each.lossy and search.accepts(each)][:1]

    def gains(candidate: Candidate) -> bool:
        return all(SAME_COST * candidate.cost(search.goal) < each.cost(search.goal) for _, each in found)

    # Once new samples have rejected a lossy file, a pass in the search alone is no ground for an offer.
    doubted = any(each.lossy for each in search.trials.rejected)
    sound = (each for each in alike if each.lossy and each.passes and (each.check.afresh or not doubted))
    found += [("within", each) for each in sound if gains(each)][:1]
    costly = [c for c in alike if c.doubts == {"accuracy"} and c.loss and gains(c)]
    losses = {each: each.loss.value for each in costly if each.loss}
    beyond = [each for each, loss in losses.items() if search.limit < loss <= FAR_BEYOND * search.limit]
    found += [("beyond", each) for each in sorted(beyond, key=losses.__getitem__)[:1]]
    return [_offer(kind, each) for kind, each in found] if len(found) > 1 else []


def _offer(kind: str, candidate: Candidate) -> Offer:
    # With room, since it must pass both the search's samples and the confirmation's.
    limit = math.ceil(150 * candidate.loss.value) / 100 if kind == "beyond" and candidate.loss else None
    loss = candidate.loss if candidate.lossy else None
    return Offer(kind, candidate.file.label, str(candidate.route), candidate.file.bytes, candidate.speedup, loss, limit)


def setbacks(search: Search, finalists: Sequence[Candidate]) -> list[str]:
    """Return a sentence on the earlier finalists that their confirmations rejected, if there are any."""
    latest = [each.check for each in finalists]
    names = [each.name for each in search.trials.rejected if each.check not in latest and each.doubts]
    return [f"On new samples, {listing(names)} did not pass."] if names else []


def remarks(search: Search, finalist: Candidate, shapes: str) -> list[str]:
    """Return what whoever ships this finalist must know. `shapes` are those that a fixed file takes."""
    return [*_on_other_cpus(search, finalist), *_on_shapes(search, finalist, shapes)]


def _on_other_cpus(search: Search, finalist: Candidate) -> Iterator[str]:
    route, recipe = finalist.route, finalist.file.recipe
    instead = " 7-bit weights are right on every CPU, but lost more or were slower here." * (not search.priors.named)
    if route.options.get(SAFE_INT8[0]) == SAFE_INT8[1]:
        yield f"On an x86 CPU without VNNI it is right only with safe_int8=1, which {SCRIPT} sets."
    elif may_saturate(recipe, route) and "int8" in finalist.kernels and not search.priors.machine.saturates_int8:
        yield (
            "It may be right only on a CPU like this one: on x86 without VNNI its 8-bit weights can overflow, "
            f"unless it runs with safe_int8=1.{instead}"
        )
    for key, value in EXACT_OPTIONS[1:]:
        others = {name: each for name, each in route.options.items() if name != key}
        plain = (c for c in search.trials.candidates if c.file == finalist.file and c.route.options == others)
        failed = any(c.route.runtime == route.runtime and c.judged and not c.passes for c in plain)
        if route.options.get(key) == value and failed:
            yield f"It is right only with {key}={value}, which {SCRIPT} sets."
    if "bf16" in finalist.kernels:
        yield "It computes in bf16, so a CPU without that gains less."


def _on_shapes(search: Search, finalist: Candidate, shapes: str) -> Iterator[str]:
    def speedup(fixed: bool) -> float | None:
        label = finalist.file.label.removesuffix("-fixed")
        labels = {label, *(("original", "repaired") if not finalist.file.lossy else ())}
        twins = (c for c in search.trials.candidates if c.route == finalist.route and c.file.fixed == fixed)
        speedups = [c.speedup for c in twins if c.file.label.removesuffix("-fixed") in labels and c.speedup]
        return max(speedups, default=None)

    fixed, dynamic = speedup(True), speedup(False)
    gain = fixed / dynamic if fixed and dynamic else None
    if finalist.file.fixed:
        yield f"It takes only {shapes}" + (f", which makes it about {gain:.2f} times as fast." if gain else ".")
    elif gain and search.fix_shapes:
        yield "Fixed shapes gained nothing, so it still takes every shape."
    elif gain and gain >= NOTABLE_GAIN:
        yield f"It takes every shape. With --fix-shapes, at {shapes}, it is about {gain:.2f} times as fast again."
