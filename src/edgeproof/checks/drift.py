"""Drift: how a row's error moves along a recording, where state is carried from each step to the next.

An error that builds up in the state is small over a short test, and the mean over a long one hides how it ends.
"""

from dataclasses import dataclass

import numpy as np

from edgeproof.checks.event_index import EventIndex
from edgeproof.checks.values import Array
from edgeproof.notes import Note
from edgeproof.schema.record import Difference, Stepped
from edgeproof.schema.result import Check, Drift, Verdict

PARTS, FEWEST_STEPS_A_PART = 24, 2
# The end is an eighth of the recording, and the start a quarter.
END, START = PARTS // 8, PARTS // 4
# A random walk grows by more than this between the two.
GROWTH_DB = 6.0
# Errors below this are the rounding of fp32.
NEGLIGIBLE_DB = 90.0
# A growing error must end above these, in exact and in lossy arithmetic. Below the last, no correct file lies.
EXACT_DB, LOSSY_DB, RUINED_DB = 40.0, 20.0, 10.0
HIGHEST_DB = 140.0


@dataclass(frozen=True)
class Drifting:
    drift: Drift
    check: Check
    note: Note | None


def measure(event_index: EventIndex, row: int, against: str, lossy: bool) -> Drifting | None:
    """Return a row's error along the recordings and the check of it, or None where they are too short to show any."""
    candidate = event_index.header.candidates[row]
    stepped = event_index.last(Stepped, group=candidate.group)
    seen = event_index.observations(candidate.group, "overall" if candidate.variant else "runtime", row)
    tasked = event_index.tasked(candidate.group, 0)
    if stepped is None or seen.faults:
        return None
    left_out = {*stepped.states, *(tasked.outputs if tasked.jumps else ())}
    answers = [each for name, each in seen.outputs.items() if name not in left_out]
    places = np.array(stepped.places)[seen.samples]
    if not answers or not places.max():
        return None
    parts = np.minimum((PARTS * places / places.max()).astype(int), PARTS - 1)
    if np.bincount(parts, minlength=PARTS).min() < FEWEST_STEPS_A_PART:
        return None
    curve = np.min([_snr_by_part(each, parts) for each in answers], axis=0)
    drift = Drift(against, stepped.unit, float(places.max()), curve.round(1).tolist())
    return _judged(drift, len(places), lossy)


def _snr_by_part(difference: Difference, parts: Array) -> Array:
    """Return each part's SNR. A quiet part is held against the mean signal, since its own says nothing of the scale."""
    counts = np.bincount(parts)
    signal, noise = (np.bincount(parts, each) / counts for each in (difference.signal, difference.noise))
    with np.errstate(all="ignore"):
        snr = 10 * np.log10(np.maximum(signal, np.mean(difference.signal)) / noise)
    return np.asarray(np.nan_to_num(snr, nan=HIGHEST_DB).clip(-HIGHEST_DB, HIGHEST_DB))


def _judged(drift: Drift, samples: int, lossy: bool) -> Drifting:
    start, end = min(drift.snr_db[:START]), float(np.median(drift.snr_db[-END:]))
    if end > NEGLIGIBLE_DB or end > start - GROWTH_DB:
        summary = f"the error does not grow over {drift.span}"
        return Drifting(drift, Check("pass", drift.against, samples, summary, rule="no-drift"), None)
    limit = LOSSY_DB if lossy else EXACT_DB
    summary = f"SNR falls from {start:.0f} dB to {end:.0f} dB over {drift.span} (needs {limit:.0f})"
    verdict: Verdict = "pass"
    reason = f"Its error grows along the recording, to an SNR of {end:.0f} dB after {drift.span}."
    if end >= limit:
        reason += " That is still small; check it on a recording as long as those in production."
    else:
        verdict = "unchecked" if lossy and end >= RUINED_DB else "fail"
        reason += " Keep the state in a higher precision, or reset it from time to time."
    check = Check(verdict, drift.against, samples, summary, rule="drift", reason=reason)
    return Drifting(drift, check, Note("drift", reason))
