"""Splits the samples: some guide the search, some confirm its winner, and some calibrate."""

import math
from dataclasses import dataclass

from edgeproof.schema.values import Portion
from edgeproof.variants.maker import MOST_CALIBRATION_SAMPLES

MOST_SEARCHED = 64
# The samples are dealt into portions of at most this many.
LARGEST_PORTION = 16


def needed_for_int8(fewest: int) -> int:
    """Return the samples needed for int8: a fifth calibrates, and each of the two checks gets two fifths."""
    return 5 * math.ceil(fewest / 2)


@dataclass(frozen=True)
class Shares:
    """The split of the samples. A portion of None is all of them. `judging` is all that must not be calibrated on."""

    count: int
    search: Portion | None
    confirm: Portion | None
    judging: Portion | None
    # What confirms files that were not calibrated, for which the calibration samples are unseen too.
    uncalibrated: Portion | None = None

    def size(self, portion: Portion | None) -> int:
        return len(portion.indices(self.count)) if portion else self.count

    def few(self, wanted: int) -> Portion:
        """Return about this many samples from all over. Any may be timed, since no answer is looked at."""
        return Portion(1, 1, math.ceil(self.count / wanted))


def share_out(count: int, fewest: int, calibrates: bool, most_searched: int, most_confirming: int) -> Shares:
    """Split `count` samples. Thinning a share to its most leaves the others alone, and never goes below `fewest`."""
    if count < 2:
        return Shares(count, None, None, None)
    of = 10 * math.ceil(count / (10 * LARGEST_PORTION)) if count >= 10 else 5 if calibrates and count >= 5 else 2

    def portions(samples: int) -> int:
        return math.ceil(samples / (count // of))

    judging = of - (min(of // 5, portions(MOST_CALIBRATION_SAMPLES)) if calibrates else 0)
    searching = min(judging // 2, max(portions(fewest), min(round(0.3 * of), portions(MOST_SEARCHED))))

    def share(start: int, end: int, most: int) -> Portion:
        return Portion(start + 1, min(end, start + portions(max(fewest, most))), of)

    return Shares(
        count,
        share(0, searching, most_searched),
        share(searching, judging, most_confirming),
        Portion(1, judging, of),
        share(searching, of, most_confirming),
    )
