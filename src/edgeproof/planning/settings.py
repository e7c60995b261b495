"""Read the settings that `schema/plan.py` declares, from flags, arguments or a plan file."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from edgeproof.checks.limits import GENERAL, limit_names
from edgeproof.errors import Refusal, suggest
from edgeproof.inputs import normalization
from edgeproof.planning import routes
from edgeproof.plugins import Function, name_in_plan
from edgeproof.schema import values
from edgeproof.schema.plan import (
    FUNCTION_SETTINGS,
    SETTINGS,
    Checking,
    GroupPlan,
    Inputs,
    Loads,
    Plan,
    settings_of,
    with_settings,
)

Settings = dict[str, Any]

SHARES = (
    "top1",
    "top5",
    "changed",
    "matched",
    "box_iou",
    "match_iou",
    "iou",
    "pixels",
    "lost",
    "astray",
    "accuracy_drop",
    "exact",
    "cer",
    "same_tag",
    "same_token",
    "r2",
    "kept",
    "mask_iou",
    "keypoint_oks",
)


def as_flag(key: str) -> str:
    return SETTINGS[key].flag


def read_settings(given: Mapping[str, object], called: Callable[[str], str] = as_flag) -> Settings:
    """Parse and validate settings, leaving out those that are None. `called` gives a key's name in a message."""
    settings = {}
    for key, value in given.items():
        try:
            if value is not None:
                settings[key] = SETTINGS[key].read(value)
        except values.Unreadable as error:
            shown = " ".join(map(str, value)) if isinstance(value, list) else value
            raise Refusal(f"{called(key)} cannot be {str(shown)[:80]!r}.", str(error)) from None
    for route in settings.get("on", ()):  # type: ignore[attr-defined]
        routes.parse_route(route)
    _validate_limits(settings.get("limits", {}), called("limits"))  # type: ignore[arg-type]
    return settings


def require_readable(plan: Plan, run: object) -> None:
    """Validate a stored plan as its flags were validated, before it is carried out again."""
    for group in plan.groups:
        # Places in a video are stored in another form than they are given in.
        given = {
            key: value
            for key, value in settings_of(group).items()
            if value and SETTINGS[key].owner in (Inputs, Checking, Loads) and key != "frames"
        }
        try:
            read_settings(given, called=str)
        except Refusal as refusal:
            raise Refusal(f"The plan in {run} is damaged: {refusal.problem}", "Restore it, or run again.") from None


def read_arguments(given: Mapping[str, Any]) -> tuple[Settings, dict[str, Function]]:
    """Read the API's arguments, and return the settings and the functions among them.

    A program may pass functions themselves. The settings then hold names for them.
    """
    named, functions = dict(given), {}
    for key in FUNCTION_SETTINGS:
        if callable(function := given.get(key)):
            named[key] = name_in_plan(key, function)
            functions[named[key]] = function
    return read_settings(named), functions


def _validate_limits(limits: Mapping[str, float], called: str) -> None:
    for name, value in limits.items():
        if name not in limit_names(None):
            raise Refusal(f"{called} has no limit {name!r}.", suggest(name, limit_names(None), 40))
        if (value < 0 and name not in GENERAL and "cosine" not in name) or (
            value > 1 and (name in SHARES or "cosine" in name)
        ):
            raise Refusal(
                f"The limit {name} cannot be {value:g}.", "Write a share as 0.95 or as 95%, and nothing below 0."
            )


def layered(*layers: Settings) -> Settings:
    """Merge layers of settings. Later layers win, and tables merge by name."""
    merged: Settings = {}
    for layer in layers:
        if layer.keys() & {"host", "tag"}:  # Together they are one choice of hosts.
            merged = {key: value for key, value in merged.items() if key not in ("host", "tag")}
        merged |= {k: _merged(merged.get(k, {}), v) if isinstance(v, dict) else v for k, v in layer.items()}
    return merged


def _merged(earlier: dict[str, Any], later: dict[str, Any]) -> dict[str, Any]:
    if not isinstance(earlier, values.Sweep) and not isinstance(later, values.Sweep):
        return {**earlier, **later}
    if isinstance(later, values.Sweep):
        return values.Sweep([{**earlier, **step} for step in later.steps])
    return values.Sweep([{**step, **later} for step in swept(earlier)])


def swept(shapes: dict[str, tuple[int, ...]]) -> list[dict[str, tuple[int, ...]]]:
    """Return each different set of shapes that the setting stands for."""
    steps = shapes.steps if isinstance(shapes, values.Sweep) else [shapes]
    return [step for k, step in enumerate(steps) if step not in steps[:k]]


def group_plan(
    variants: Sequence[str], settings: Settings, name: str | None = None, hashes: Mapping[str, str] | None = None
) -> GroupPlan:
    group = with_settings(GroupPlan(tuple(variants), name=name, hashes=dict(hashes or {})), settings)
    normalization.from_flags(group.inputs)
    if ("metric" in settings) != bool({"metric_max", "metric_min"} & set(settings.get("limits", ()))):
        raise Refusal(
            "A metric and its limit go together.",
            "Give --metric FILE.py:NAME with --limit metric_max=X or metric_min=X.",
        )
    return group


def require_keywords(function: str, given: Iterable[str], known: Iterable[str]) -> None:
    """Raise the TypeError that Python would, for a function that takes some of the settings as keywords."""
    if unknown := set(given) - set(known):
        raise TypeError(f"{function}() got an unexpected keyword argument {min(unknown)!r}")
