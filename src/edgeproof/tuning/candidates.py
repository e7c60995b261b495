"""A search's candidates: a file on a route, and what the trials have shown of it."""

import math
from dataclasses import dataclass, field
from pathlib import Path
from statistics import geometric_mean

from msgspec.structs import replace

from edgeproof.schema.plan import Route
from edgeproof.schema.result import AccuracyCost, Row
from edgeproof.schema.values import Recipe
from edgeproof.tuning.journal import Key
from edgeproof.tuning.priors import may_saturate

# Between candidates that are about as fast, the plainer one wins, and the one that is right on every CPU.
LOSSY_HANDICAP, CHANGE_HANDICAP, NARROWING_HANDICAP = 1.04, 1.015, 1.04


@dataclass(frozen=True)
class File:
    path: str
    bytes: int
    recipe: Recipe | None = None
    words: str = ""

    @property
    def label(self) -> str:
        return self.recipe.label if self.recipe else "original"

    @property
    def lossy(self) -> bool:
        return self.recipe is not None and self.recipe.lossy

    @property
    def to(self) -> str:
        return self.recipe.to if self.recipe else ""

    @property
    def fixed(self) -> bool:
        return self.recipe is not None and self.recipe.fixed

    @property
    def fitted(self) -> bool:
        """Whether just enough of its layers were kept in float for it to pass, which puts it near the limit."""
        return self.recipe is not None and bool(self.recipe.in_float)


@dataclass(eq=False)
class Check:
    """The latest check of a file on a route. It stands for all thread counts until the confirmation."""

    row: Row | None = None
    # The trial's folder, and the row's number there.
    place: tuple[Path, int] | None = None
    # Whether that trial was a confirmation.
    afresh: bool = False
    # Whether the search has begun to look for a version that passes.
    mending: bool = False


def without_counts(route: Route) -> Route:
    return replace(route, threads=1, streams=1)


@dataclass(eq=False)
class Candidate:
    file: File
    route: Route
    # Its speedup over the default, one from each trial.
    speedups: list[float] = field(default_factory=list)
    # From the latest trial that ran it.
    row: Row | None = None
    check: Check = field(default_factory=Check)

    @property
    def key(self) -> Key:
        return self.file.recipe, self.route

    @property
    def name(self) -> str:
        return f"{self.file.label} on {self.route}"

    @property
    def counts(self) -> tuple[int, int]:
        return self.route.threads, self.route.streams

    @property
    def speedup(self) -> float | None:
        return geometric_mean(self.speedups) if self.speedups else None

    @property
    def ran(self) -> bool:
        return bool(self.row and self.row.status == "ok" and self.row.placement.proven and self.speedups)

    @property
    def judged(self) -> bool:
        return self.check.row is not None

    @property
    def passes(self) -> bool:
        row = self.check.row
        return bool(row and row.status == "ok" and row.verdict == "pass" and row.placement.proven)

    @property
    def doubts(self) -> set[str]:
        """The names of the checks that it did not pass."""
        made = self.check.row.checks.made if self.check.row else {}
        return {name for name, check in made.items() if check.verdict != "pass"}

    @property
    def loss(self) -> AccuracyCost | None:
        return self.check.row.accuracy_cost if self.check.row else None

    @property
    def error(self) -> float:
        return self.check.row.error.value if self.check.row and self.check.row.error else math.inf

    @property
    def kernels(self) -> set[str]:
        """The precisions that the candidate really ran in."""
        return set(self.row.placement.kernels) if self.row else set()

    @property
    def lossy(self) -> bool:
        """Whether its file, or else its runtime, rounds more than the user's file asks for."""
        return self.file.lossy or bool(self.kernels & {"fp16", "bf16", "tf32"})

    @property
    def trusted(self) -> bool:
        """Whether it is lossless and in fp32 on a CPU. That so seldom fails that the confirmation is check enough."""
        on_cpu = bool(self.row and not self.row.placement.accelerator)
        return on_cpu and not self.file.lossy and self.kernels <= {"fp32"}

    def cost(self, goal: str) -> float:
        """Return the value that the search minimizes for a goal. It is infinite for a candidate that did not run."""
        if not self.ran:
            return math.inf
        slowness = 1 / (self.speedup or 1)
        if goal == "size":
            return self.file.bytes * (1 + 0.01 * slowness / (1 + slowness)) * NARROWING_HANDICAP**self._narrowings
        changes = len(self.route.options) + (self.file.recipe is not None) + (self.route.threads > 1)
        handicap = CHANGE_HANDICAP**changes * NARROWING_HANDICAP**self._narrowings
        return slowness * handicap * (LOSSY_HANDICAP if self.file.lossy else 1)

    @property
    def _narrowings(self) -> int:
        """In how many ways it serves in fewer places than the user's file: on fewer CPUs, or for fewer shapes."""
        return may_saturate(self.file.recipe, self.route) + self.file.fixed
