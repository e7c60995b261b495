"""Who enters the confirmation, and who has the first claim to win it."""

from collections.abc import Sequence

from msgspec.structs import replace

from edgeproof.analysis.tuning import SMALLER, is_right
from edgeproof.result.run import Row
from edgeproof.tuning.search import Search
from edgeproof.tuning.trials import Candidate


def choose_finalists(search: Search) -> list[Candidate]:
    """The best; should it fail on new samples, a more exact one; and the best that changes no value."""
    trials, goal, default = search.trials, search.goal, search.trials.default
    # With a budget too short to check them, the confirmation is their check.
    unjudged = [c for c in search.ranked(trials.candidates) if not c.judged and search.leads(c)]
    hopeful = search.ranked([*search.passing, *unjudged[:2]])
    ahead = [c for c in hopeful if not default.passes or c.cost(goal) < SMALLER * default.cost(goal)]
    if not ahead:
        return []
    best, *others = ahead
    lossless = [c for c in others if not c.file.lossy]
    safer = [c for c in others if c.file.lossy and c.passes and (not best.passes or _error(c) < 0.9 * _error(best))]
    spares = [*safer[:1], *lossless[:1]] if best.file.lossy or not best.passes else []
    counts = {"threads": best.route.threads, "streams": best.route.streams}
    return list(dict.fromkeys([best, *(trials.candidate(c.file, replace(c.route, **counts)) for c in spares)]))


def _error(candidate: Candidate) -> float:
    return candidate.row.error.value if candidate.row and candidate.row.error else 0


def in_order(rows: Sequence[Row], finalists: int, goal: str) -> list[int]:
    """Their rows. A runner-up is the more exact, so it goes first if it turns out no slower than the leader."""
    order = list(range(1, finalists + 1))
    if finalists < 2 or goal == "size" or not is_right(rows[1]):
        return order
    speeds = {k: rows[k].speedup.value or 0 for k in order if is_right(rows[k])}
    return list(dict.fromkeys([*(k for k in speeds if k > 1 and speeds[k] >= speeds[1]), *order]))
