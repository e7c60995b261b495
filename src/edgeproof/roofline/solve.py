"""Non-negative least squares on relative errors, which a few wild times cannot pull away."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

Array = NDArray[np.float64]

ROUNDS = 12
# No timing repeats better than this, so a closer fit settles nothing more.
LEAST_NOISE = 0.03
# Cauchy's weights at 95 % efficiency, in standard deviations.
OUTLIER = 2.385
# The rise in chi-squared that is two standard errors.
SIGNIFICANT = 4.0


@dataclass(frozen=True)
class Solution:
    costs: Array
    # Turns each time's error into a share of it, and mutes the outliers.
    weights: Array


def solve(terms: Array, times: Array) -> Solution:
    """`terms` has a row for each time."""
    weights = 1 / times
    for _ in range(ROUNDS):
        costs = _weighted(terms, times, weights)[0]
        fitted = np.maximum(terms @ costs, times * 1e-6)
        errors = np.log(fitted / times)
        noise = max(1.4826 * float(np.median(np.abs(errors))), LEAST_NOISE)
        # Dividing by the time alone would punish too high a fit more than too low a one.
        weights = 1 / np.sqrt(np.maximum(fitted, times / 2) * times * (1 + (errors / (OUTLIER * noise)) ** 2))
    return Solution(_weighted(terms, times, weights)[0], weights)


def settled(terms: Array, times: Array, solution: Solution) -> list[bool]:
    """For each cost, whether half of it and twice it both fit clearly worse, however the others make up for it."""
    best = _weighted(terms, times, solution.weights)[1]
    spare = len(times) - np.count_nonzero(solution.costs)
    if spare < 1:
        return [False] * len(solution.costs)
    variance = max(best / spare, LEAST_NOISE**2)

    def worse(column: int, cost: float) -> bool:
        rest = _weighted(np.delete(terms, column, 1), times - terms[:, column] * cost, solution.weights)[1]
        return bool(rest - best > SIGNIFICANT * variance)

    return [worse(k, cost / 2) and worse(k, cost * 2) for k, cost in enumerate(solution.costs)]


def _weighted(terms: Array, times: Array, weights: Array) -> tuple[Array, float]:
    from scipy.optimize import nnls

    design = terms * weights[:, None]
    lengths = np.linalg.norm(design, axis=0)
    lengths[lengths == 0] = 1
    costs, distance = nnls(design / lengths, times * weights, maxiter=1000)
    return costs / lengths, float(distance) ** 2
