"""One figure for how far a row's answers lie from the baseline's, and the rows that no other beats on both counts."""

import math
from collections.abc import Mapping

from edgeproof.analysis.agreement.tasks import TASKS
from edgeproof.analysis.ledger import Ledger
from edgeproof.record import Difference, Tasked
from edgeproof.result.checks import Error
from edgeproof.result.run import Row

NEGLIGIBLE = 1e-5
# Where values jump, one of the task's own figures stands for the error.
JUMPING = {
    "detection": ("matched", "share of boxes not matched"),
    "keypoints": ("median_px", "median joint distance, px"),
}


def error_of(ledger: Ledger, row: int) -> Error | None:
    candidate = ledger.header.candidates[row]
    seen = ledger.observations(candidate.group, "overall" if candidate.variant else "runtime", row)
    tasked = ledger.last(Tasked, group=candidate.group, variant=0)
    if not seen.outputs or seen.faults:
        return None
    if tasked and tasked.jumps and tasked.task in JUMPING:
        name, measure = JUMPING[tasked.task]
        figures = TASKS[tasked.task].figures(seen.task, ledger.header.plan.groups[candidate.group].checking)
        values = [
            1 - each.value if name == "matched" else each.value
            for each in figures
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


def best_tradeoffs(rows: Mapping[int, Row]) -> list[int]:
    """Of the rows that could be best, fastest first: each is more exact than all that are faster."""
    able = [k for k, row in rows.items() if row.verdict == "pass" and row.placement.proven and row.status == "ok"]
    front: list[int] = []
    lowest = math.inf
    for k in sorted(able, key=lambda k: -(rows[k].speedup.value or 0)):
        error = rows[k].error
        # Two float kernels differ by their order of summing, which is no trade-off.
        if error and rows[k].speedup.value and max(error.value, NEGLIGIBLE) < lowest:
            front.append(k)
            lowest = max(error.value, NEGLIGIBLE)
    return front
