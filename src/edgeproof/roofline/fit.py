"""From the times of small networks on one route to that route's constants."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np
from msgspec.structs import replace

from edgeproof.result.device_profile import Device, FitError, Point
from edgeproof.roofline.bound import explain
from edgeproof.roofline.solve import Array, settled, solve
from edgeproof.roofline.work import KINDS, OVERHEADS

LEAST_TIMES = 4
LEAST_JUDGED = 5
BAND_SHARE = 0.9


@dataclass(frozen=True)
class Sample:
    """The networks of a `family` are so alike that they leave a fit together."""

    network: str
    family: str
    terms: Mapping[str, float]
    ms: float


@dataclass
class Survey:
    """All that was measured on one route at one precision."""

    route: str
    precision: str
    formats: list[str]
    accelerator: bool = False
    samples: list[Sample] = field(default_factory=list)
    left_out: dict[str, str] = field(default_factory=dict)


def fit(survey: Survey) -> Device:
    samples = survey.samples
    names = [name for name in (*OVERHEADS, *KINDS) if any(each.terms.get(name) for each in samples)]
    terms = np.array([[each.terms.get(name, 0) for name in names] for each in samples], float)
    times = np.array([each.ms for each in samples])
    costs: dict[str, float] = {}
    known: dict[str, float] = {}
    if len(samples) >= LEAST_TIMES:
        solution = solve(terms, times)
        costs = dict(zip(names, solution.costs.tolist(), strict=True))
        known = {name: costs[name] for name, sure in zip(names, settled(terms, times, solution), strict=True) if sure}

    def rate(name: str, unit: float) -> float | None:
        return 1000 / known[name] / unit if name in known else None

    device = Device(
        route=survey.route,
        precision=survey.precision,
        formats=survey.formats,
        accelerator=survey.accelerator,
        call_ms=known.get("call"),
        transfer_mb_s=rate("transfer", 1e6),
        layer_us=1000 * known["layers"] if "layers" in known else None,
        memory_gb_s=rate("memory", 1e9),
        gops={kind: rate(kind, 1e9) for kind in KINDS if kind in names},
        error=_left_out_error(terms, times, [each.family for each in samples]) if costs else None,
        bound=None,
        summary="",
        costs=costs,
        largest={name: float(terms[:, k].max()) for k, name in enumerate(names)},
        points=[_point(each, costs) for each in samples],
        left_out=survey.left_out,
    )
    bound, summary = explain(device, [each.terms for each in samples])
    return replace(device, bound=bound, summary=summary)


def _point(sample: Sample, costs: Mapping[str, float]) -> Point:
    ops = {kind: sample.terms.get(kind, 0) for kind in KINDS}
    moved = sample.terms.get("memory", 0)
    fitted = sum(cost * sample.terms.get(name, 0) for name, cost in costs.items())
    kind = max(ops, key=ops.__getitem__)
    return Point(sample.network, kind, sum(ops.values()), moved, sample.terms["transfer"], sample.ms, fitted)


def _left_out_error(terms: Array, times: Array, families: Sequence[str]) -> FitError | None:
    ratios: list[float] = []
    for family in dict.fromkeys(families):
        out = np.array(families) == family
        # The only family of its kind is not judged: an estimate would not count such a layer either.
        if (~out).sum() >= LEAST_TIMES and terms[~out].any(0).all():
            ratios += np.maximum(terms[out] @ solve(terms[~out], times[~out]).costs / times[out], 1e-3).tolist()
    if len(ratios) < LEAST_JUDGED:
        return None
    errors = np.abs(np.array(ratios) - 1)
    band = np.exp(np.quantile(np.abs(np.log(ratios)), BAND_SHARE))
    return FitError(float(np.median(errors)), float(errors.max()), float(band))
