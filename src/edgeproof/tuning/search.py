"""The search: time candidates first, check only those that would win, and mend those that are fast but wrong."""

import math
import time
from collections.abc import Iterable, Sequence
from pathlib import Path

from msgspec.structs import replace

from edgeproof.analysis.advice import SMALLER, is_right
from edgeproof.checks.cost import ALLOWED_DROP
from edgeproof.formats.read import identify, side_files
from edgeproof.notes import Note
from edgeproof.schema.plan import Route
from edgeproof.schema.result import Row
from edgeproof.schema.values import Portion, Recipe
from edgeproof.tuning.candidates import Candidate, File
from edgeproof.tuning.priors import EIGHT_BITS, Priors
from edgeproof.tuning.samples import Shares
from edgeproof.tuning.trials import Crash, OutOfTime, Trials
from edgeproof.variants.converter import ConverterCrashed, NoTime, NotMade
from edgeproof.variants.workshop import Workshop

# Guesses are checked this many at a time while one check takes less than these seconds, and else one by one.
AT_ONCE, QUICK_SECONDS = 3, 4
# A file that loses too much is mended only if it leads by this much, since float layers will slow it.
WORTH_MENDING = 0.9
# Costs this close are the same to a user, and to a trial's rough timing.
SAME_COST = 1.03
# Another runtime's best is varied too while it is this close.
WITHIN_REACH = 1.3
# A file that is fitted to the limit must stay within this share of it in the search, to hold on new samples.
AIM = 0.8
# A confirmation may settle what the search could not if it has this many times the samples.
MORE_SAMPLES = 1.25


def size_of(path: str) -> int:
    file = Path(path)
    return sum(each.stat().st_size for each in (file, *(file.parent / n for n in side_files(file, identify(file)))))


class Search:
    """The steps of a search. Each skips what is already known, so all of them can be run again.

    `deadline` is on the monotonic clock. A step that would pass it is skipped, and named in `untried`.
    """

    def __init__(self, trials: Trials, maker: Workshop, priors: Priors, shares: Shares, timed: Portion | None) -> None:
        self.trials, self.maker, self.priors, self.shares, self.timed = trials, maker, priors, shares, timed
        self.goal, self.deadline = priors.goal, math.inf
        self.limit = trials.plan.checking.limits.get("accuracy_drop", ALLOWED_DROP)
        self.fix_shapes = False
        self.notes: list[Note] = []
        self.untried: dict[str, None] = {}
        self.rankings: dict[Recipe, list[str]] = {}
        self.files: dict[Recipe, File | None] = {}
        # Why a converter refused a recipe, which it would do again.
        self.refused: dict[Recipe, str] = {}

    @property
    def left(self) -> float:
        return self.deadline - time.monotonic()

    @property
    def converting(self) -> bool:
        """Whether the user's own file is not in a format that was asked for, and so cannot win."""
        return "" not in self.priors.formats

    # What the trials have shown.

    def ranked(self, candidates: Iterable[Candidate]) -> list[Candidate]:
        wanted = (each for each in candidates if each.ran and each.file.to in self.priors.formats)
        allowed = (each for each in wanted if self.fix_shapes or not each.file.fixed)
        return sorted((each for each in allowed if not self._only_rounds(each)), key=lambda c: c.cost(self.goal))

    def _only_rounds(self, candidate: Candidate) -> bool:
        """Return whether a lossy file runs on the same kernels as a lossless one, so that it can lead only by noise."""
        if self.goal == "size" or not candidate.file.lossy:
            return False
        plain = (c for c in self.trials.candidates if c.ran and not c.file.lossy and c.route == candidate.route)
        # llama.cpp's arithmetic on a GPU is the same for every file.
        return (
            bool(candidate.kernels)
            and not self.priors.generates
            and any(each.kernels == candidate.kernels for each in plain)
        )

    def accepts(self, candidate: Candidate) -> bool:
        """Return whether a candidate is trusted, has passed with room to spare, or lacks only more samples."""
        row, loss = candidate.check.row, candidate.loss
        if row is None:
            return candidate.trusted
        if candidate.check.afresh:
            return candidate.passes
        if (recipe := candidate.file.recipe) and 0 < len(recipe.in_float) <= self._too_few_in_float(recipe):
            return False
        if loss is None:
            return candidate.passes
        if candidate.passes:
            # A few labels are too coarse to show the room, but a loss by them is no proof of none either.
            second_draw = candidate.file.lossy and any(each.file.lossy for each in self.trials.rejected)
            return not (candidate.file.fitted or second_draw) or loss.value <= AIM * self.limit
        more = self.shares.size(self.shares.confirm) >= MORE_SAMPLES * self.shares.size(self.shares.search)
        allowed = 2 * self.limit if loss.source == "labels" else AIM * self.limit
        return more and row.verdict == "unchecked" and "runtime" not in candidate.doubts and loss.value <= allowed

    def _too_few_in_float(self, recipe: Recipe) -> int:
        """Return twice the float layers of a version that new samples rejected. One more would be as near the limit."""
        rejected = (each.file.recipe for each in self.trials.rejected)
        counts = [len(each.in_float) for each in rejected if each and _family(each) == _family(recipe)]
        layers = len(self.rankings.get(replace(recipe, in_float=()), ()))
        return min(2 * max(counts, default=0), max(0, layers - 2))

    @property
    def accepted(self) -> list[Candidate]:
        return self.ranked(filter(self.accepts, self.trials.candidates))

    @property
    def hopeful(self) -> list[Candidate]:
        """The candidates that are accepted or not yet checked, the best first.

        A file that loses too much on one route gets no second draw on another.
        """
        everyone = self.trials.candidates
        wrong = (c for c in everyone if c.judged and not self.accepts(c) and "runtime" not in c.doubts)
        spoilt = {
            c.file for c in wrong if "precision" in c.doubts or (c.file.lossy and c.doubts and "bf16" not in c.kernels)
        }
        return self.ranked(c for c in everyone if self.accepts(c) or not (c.judged or c.file in spoilt))

    def awaits_check(self, candidate: Candidate) -> bool:
        """Return whether a candidate is not checked yet, and leads by more than rough times can stray."""
        return not (candidate.judged or candidate.trusted) and self.leads(candidate, 1 / SAME_COST)

    def leads(self, candidate: Candidate, margin: float = 1) -> bool:
        """Return whether a candidate costs less than `margin` times the best accepted one, at its thread count."""
        rivals = [each for each in self.accepted if each.counts == candidate.counts] or self.accepted
        return candidate.ran and all(candidate.cost(self.goal) < margin * c.cost(self.goal) for c in rivals[:1])

    # Making, timing and checking, while there is time.

    def file(self, recipe: Recipe | None, needed: bool = False) -> File | None:
        """Return the file for a recipe, making it if there is time or it is needed, or None if it cannot be made."""
        if recipe is None:
            return self.trials.default.file
        if recipe not in self.files and (needed or self._affordable([recipe.label])):
            try:
                made = self.maker.make(recipe, None if needed or self.left == math.inf else self.left)
                self.files[recipe] = File(made.path, size_of(made.path), recipe, made.words)
            except ConverterCrashed as reason:
                self.files[recipe] = None
                self.trials.crashes.append(Crash(recipe.label, str(reason)))
            except NoTime:
                self.files[recipe] = self.untried[recipe.label] = None
            except NotMade as reason:
                self.refuse(recipe, str(reason))
            self.trials.save()
        return self.files.get(recipe)

    def refuse(self, recipe: Recipe, reason: str) -> None:
        self.refused[recipe], self.files[recipe] = reason, None
        if "nothing to repair" not in reason and (self.fix_shapes or not recipe.fixed):
            self.notes.append(Note("variant-not-made", f"{recipe.label} could not be made. {reason}"))

    def candidates(self, pairs: Iterable[tuple[Recipe | None, Route]]) -> list[Candidate]:
        return [self.trials.candidate(file, route) for recipe, route in pairs if (file := self.file(recipe))]

    def _affordable(self, names: Sequence[str], samples: int = 0) -> int:
        """Return how many of the named candidates a trial has time for. The others count as untried."""
        count = sum(self.trials.seconds(k + 1, samples) <= self.left for k in range(len(names)))
        self.untried |= dict.fromkeys(names[count:])
        return count

    def _time(self, candidates: Iterable[Candidate], name: str = "", beside: Sequence[Candidate] = ()) -> None:
        new = [each for each in dict.fromkeys(candidates) if not each.row]
        names = [name or self._plain_name(each) for each in new]
        if chosen := new[: self._affordable(names)]:
            try:
                self.trials.time([*beside, *chosen], self.timed)
            except OutOfTime:
                self.untried |= dict.fromkeys(names)

    def _check(self, candidates: Sequence[Candidate]) -> bool:
        """Check those that are new, and return whether any was."""
        new = list({each.check: each for each in reversed(candidates) if not each.judged}.values())[::-1]
        names = [f"a check of {self._plain_name(each)}" for each in new]
        if chosen := new[: self._affordable(names, self.shares.size(self.shares.search))]:
            try:
                self.trials.check(chosen, self.shares.search)
            except OutOfTime:
                self.untried |= dict.fromkeys(names)
                return False
        return bool(chosen)

    @staticmethod
    def _plain_name(candidate: Candidate) -> str:
        return f"{candidate.file.label} on {candidate.route.runtime}:{candidate.route.device}"

    @property
    def _at_once(self) -> int:
        return AT_ONCE if self.trials.seconds(0, self.shares.size(self.shares.search)) < QUICK_SECONDS else 1

    # The steps.

    def retry(self) -> None:
        """Time the candidates that a crash left without a result, regardless of the remaining budget."""
        if lost := [each for each in self.trials.to_retry if not each.row]:
            self.trials.time(lost, self.timed)

    def screen(self, recipes: Iterable[Recipe | None]) -> None:
        """Time each recipe's file on the routes where it may gain."""
        self._time(self.candidates((recipe, route) for recipe in recipes for route in self.priors.routes_for(recipe)))

    def settle(self) -> None:
        """Check the leading candidates until the leader is accepted."""
        while leading := [each for each in self.hopeful if self.awaits_check(each)]:
            # The first guess is mostly right, so others are checked beside it only once one has failed.
            missed = any(each.judged and not each.passes for each in self.trials.candidates)
            if not self._check(leading[: self._at_once if missed else 1]):
                return

    def mend(self) -> None:
        """Look for passing versions of fast candidates that fail: by a cure for their runtime, or a better recipe."""
        attempted: set[object] = set()
        first_counts = self.trials.default.counts
        while True:
            wrong = (c for c in self.trials.candidates if c.judged and not self.accepts(c) and not c.file.fitted)
            worth = [c for c in wrong if c.check.mending or self.leads(c, self._worth_mending(c))]
            # Versions are compared at one thread count, which is varied afterwards.
            order = sorted(self.ranked(worth), key=lambda each: each.counts != first_counts)
            if (candidate := next((each for each in order if each.check not in attempted), None)) is None:
                return
            attempted.add(candidate.check)
            candidate.check.mending, recipe = True, candidate.file.recipe
            if "runtime" in candidate.doubts:
                self._time(self.candidates(self.priors.cures(recipe, candidate.route, "int8" in candidate.kernels)))
            elif recipe and candidate.file.lossy and _family(recipe) not in attempted:
                attempted.add(_family(recipe))
                self._lose_less(candidate, recipe)
            self.settle()

    def _worth_mending(self, failing: Candidate) -> float:
        """Return the share of the best's cost below which mending may win. The more is lost, the more must be float."""
        if "runtime" in failing.doubts:
            return 1
        return WORTH_MENDING**2 if failing.check.row and failing.check.row.verdict == "fail" else WORTH_MENDING

    def _lose_less(self, failing: Candidate, recipe: Recipe) -> None:
        """Try the recipe's more exact versions. Unless one passes at its speed, keep layers of the best in float."""
        pairs = list(self.priors.more_exact(recipe, failing.route))
        pairs = [pair for pair in pairs if self.maker.calibration or not pair[0].calibrated]
        versions: list[Candidate] = []
        # Fixed before the first check, which changes what a check is thought to cost.
        for start in range(0, len(pairs), step := self._at_once):
            new = self.candidates(pairs[start : start + step])
            self._time(each for each in new if each.route != failing.route)  # An exact option can cost all the gain.
            self._check([each for each in new if not each.row or self.leads(each, WORTH_MENDING)])
            versions += (each for each in new if each.judged and each.ran)
            quick = (each for each in versions if each.cost(self.goal) < SAME_COST**2 * failing.cost(self.goal))
            if any(map(self.accepts, quick)):
                return
        sound = [c for c in versions if not self.accepts(c) and "runtime" not in c.doubts]
        better = [
            c for c in sound if c.error < 0.9 * failing.error and c.cost(self.goal) < 1.1 * failing.cost(self.goal)
        ]
        self._keep_in_float(min(better, key=lambda each: each.error, default=failing))

    def _most_sensitive(self, recipe: Recipe) -> list[str]:
        if recipe not in self.rankings and self.maker.calibration:
            if self.trials.seconds(2, self.shares.size(self.shares.search)) > self.left:
                self.untried[f"{recipe.label} with layers in float"] = None
                return []
            try:
                self.rankings[recipe] = self.maker.most_sensitive(recipe, min(self.left / 5, 10))
            except ConverterCrashed as reason:
                self.trials.crashes.append(Crash("the ranking of the layers", str(reason)))
            except NotMade as reason:
                self.notes.append(Note("variant-not-made", f"The layers could not be ranked. {reason}"))
            self.trials.save()
        return self.rankings.setdefault(recipe, [])

    def _keep_in_float(self, failing: Candidate) -> None:
        """Keep more and more layers in float until the candidate passes, and then narrow down while that gains."""
        recipe = failing.file.recipe
        assert recipe is not None
        layers = self._most_sensitive(recipe)
        while True:
            judged = {0: failing} | self._with_float_layers(failing)
            enough = min((count for count, each in judged.items() if count and self.accepts(each)), default=None)
            too_few = max(count for count in judged if enough is None or count < enough)
            # To narrow down, the gain need only be one that timing can show.
            leads = self.leads(judged[too_few], WORTH_MENDING if enough is None else 1 / SAME_COST**2)
            if not leads or not self._gains(judged[too_few], WORTH_MENDING):
                return
            counts = _next_counts(max(too_few, self._too_few_in_float(recipe)), enough, len(layers), self._at_once)
            pairs = [(replace(recipe, in_float=tuple(layers[:count])), failing.route) for count in counts]
            if not self._check(self.candidates(pairs)):
                return

    def _with_float_layers(self, plain: Candidate) -> dict[int, Candidate]:
        """Return the versions of a candidate that have been checked, by their numbers of float layers."""
        found = {}
        for each in self.trials.candidates:
            recipe = each.file.recipe
            if each.judged and recipe and recipe.in_float and (replace(recipe, in_float=()), each.route) == plain.key:
                found[len(recipe.in_float)] = each
        return found

    def vary(self, threads: Sequence[int]) -> None:
        """Try other options and thread counts on the best of each runtime, and again on a new best."""
        trials, priors = self.trials, self.priors
        for _ in range(2):
            best = self._contenders()
            # The winner must beat the default on as many cores, and the lossless file that would be its runner-up.
            enough = WORTH_MENDING * trials.default.cost(self.goal)
            exact = [each for each in self._contenders(lossless=True) if each.cost(self.goal) < enough]
            varied = dict.fromkeys([*best, *exact, *[trials.default] * trials.default.ran])
            others = [(c.file, route) for c in varied for route in priors.other_counts(c.route, threads)]
            others += [(c.file, route) for c in best for route in priors.other_options(c.route, c.kernels)]
            self._time((trials.candidate(*each) for each in others), "other options and thread counts")
            self.settle()
            if not best or not (now := self._contenders()) or now[0] in varied:
                return

    def _contenders(self, lossless: bool = False) -> list[Candidate]:
        # At the routes' own thread counts, so that a second round of the search picks like the first.
        first = {(route.threads, route.streams) for route in (self.trials.default.route, *self.priors.routes)}
        hopeful = [each for each in self.hopeful if each.counts in first and not (lossless and each.lossy)]
        best = self.ranked({each.route.runtime: each for each in reversed(hopeful)}.values())[:2]
        return [each for each in best if each.cost(self.goal) < WITHIN_REACH * best[0].cost(self.goal)]

    def fix_the_shapes(self) -> None:
        """Time the best candidate with its dynamic dimensions fixed. It may win only with `fix_shapes`."""
        for best in [each for each in self.accepted if not each.file.fixed][:1]:
            if best.file.to not in ("", "onnx"):
                return
            recipe = replace(best.file.recipe or Recipe("repaired"), fixed=True)
            self._time(self.candidates([(recipe, best.route)]), beside=[best])
            self.settle()

    # The finalists.

    def default_beside(self, candidate: Candidate) -> Candidate:
        """Return the default on as many cores as a candidate, so that no gain comes from them."""
        threads, streams = candidate.counts
        cores = max(threads, min(threads * streams, self.priors.machine.cores))
        return self.trials.candidate(self.trials.default.file, replace(self.trials.default.route, threads=cores))

    def _gains(self, candidate: Candidate, margin: float = SMALLER) -> bool:
        default = self.default_beside(candidate)
        if candidate is default:
            return False
        if self.converting or (default.judged and not default.passes):
            return True
        return candidate.cost(self.goal) < margin * (default if default.ran else self.trials.default).cost(self.goal)

    def _may_gain(self, candidate: Candidate) -> bool:
        """Return whether rough times disagree: it is about level with the default, but far ahead on fewer threads."""
        twins = (each for each in self.accepted if each.check is candidate.check)
        return self._gains(candidate, 1.1) and any(self._gains(each, WORTH_MENDING) for each in twins)

    def finalists(self) -> list[Candidate]:
        """Return the best candidate if it gains on the default and, if it is lossy, the best lossless one that does."""
        # With a budget too short to check the leader, the confirmation is its check.
        hopeful = self.hopeful
        best = next((each for each in hopeful if self.accepts(each) or self.awaits_check(each)), None)
        if best is None:
            return []
        if not self._gains(best):
            return [each for each in self.accepted if each.counts == best.counts and self._may_gain(each)][:1]
        alike = (each for each in hopeful if not each.lossy and each.counts == best.counts)
        lossless = [each for each in alike if self._gains(each, WORTH_MENDING)]
        return [best, *lossless[:1]] if best.lossy else [best]


def _family(recipe: Recipe) -> tuple[str, ...]:
    return EIGHT_BITS.get(recipe.precision, recipe.precision), recipe.part, recipe.to


def _next_counts(too_few: int, enough: int | None, layers: int, at_once: int) -> list[int]:
    if enough is None:
        first = 3 * too_few or (1 if at_once > 1 else 2)
        counts = {min(first * 3**k, layers - 1) for k in range(at_once)}
    else:
        counts = {too_few + round((enough - too_few) * k / (at_once + 1)) for k in range(1, at_once + 1)}
    return sorted(count for count in counts if too_few < count < (enough or layers))


def in_order(rows: Sequence[Row], goal: str) -> list[int]:
    """Return the rows of a confirmation's finalists, by preference. A lossless runner-up leads if it is no slower."""
    order = list(range(1, len(rows)))
    if len(order) < 2 or goal == "size" or not all(is_right(rows[k]) for k in order):
        return order
    return order[::-1] if (rows[2].speedup.value or 0) >= (rows[1].speedup.value or 0) else order
