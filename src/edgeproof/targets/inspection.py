"""Adds to a model's description what a target does with it."""

from collections.abc import Callable

from edgeproof.errors import Refusal, suggest
from edgeproof.models.description import Model
from edgeproof.models.diagnosis import COMPILED_FIXES
from edgeproof.progress import Progress
from edgeproof.targets import accel, twins
from edgeproof.targets.edgetpu import compiled, predict

PREDICTORS: dict[str, Callable[[Model], Model]] = {"edgetpu": predict.predict, "accel": accel.predict}


def with_target(source: str, model: Model, target: str | None, progress: Progress) -> Model:
    if target is not None and target not in PREDICTORS:
        raise Refusal(f"There is no target {target!r}.", suggest(target, PREDICTORS))
    if model.compiled_for == "Edge TPU" and target in (None, "edgetpu"):
        return compiled.describe(model, twins.plain_model(source, model, [], progress))
    if model.compiled_for and target:
        raise Refusal(f"{source} is already compiled for an {model.compiled_for}.", COMPILED_FIXES[model.compiled_for])
    return PREDICTORS[target](model) if target else model
