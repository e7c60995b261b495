"""Which task a kind of labels settles, and which labels each task can be scored on."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from edgeproof.checks.tasks import TASKS
from edgeproof.checks.tasks.base import Evidence, scored_output
from edgeproof.checks.values import Outputs
from edgeproof.errors import Refusal
from edgeproof.execute.context import Context
from edgeproof.execute.group import PreparedGroup
from edgeproof.execute.scoring.base import Scorer, batch_size
from edgeproof.execute.scoring.columns import MultilabelScorer, RegressionScorer
from edgeproof.execute.scoring.text import CtcScorer, LanguageScorer, TokenScorer
from edgeproof.execute.scoring.vision import DetectionScorer, SegmentationScorer
from edgeproof.inputs.labels import Labels

SCORERS: dict[str, Callable[[Context, Any, list[Outputs]], Scorer[Any, Any]]] = {
    "ctc": CtcScorer,
    "detection": DetectionScorer,
    "language-model": LanguageScorer,
    "multilabel": MultilabelScorer,
    "regression": RegressionScorer,
    "segmentation": SegmentationScorer,
    "token-classification": TokenScorer,
}
# For each task with a metric, the forms that its labels can have, and the same in words.
TAKES = {
    "classification": (("class folders", "a table", "an array"), "a class for each sample"),
    "ctc": (("a table", "an array", "a list of names"), "a text for each sample"),
    "detection": (("boxes",), "COCO's JSON or a folder of YOLO's text files"),
    "multilabel": (("class folders", "a table", "an array"), "a multi-hot table or a list of labels for each sample"),
    "regression": (("a table", "an array"), "an array or a table of numbers"),
    "segmentation": (("masks", "an array"), "a folder of mask images"),
    "token-classification": (("a table", "an array"), "a tag for each word or token"),
}
# A guess of these rests on the outputs' layout, which labels for a row of scores do not overrule.
LAID_OUT = ("segmentation", "keypoints", "ctc", "token-classification", "language-model")


def task_of_labels(group: PreparedGroup, variant: int, evidence: Evidence, stated: str | None) -> str | None:
    """Return the stated or guessed task if the labels can be for it, and else the likeliest that fits both."""
    tasks = group.labels.tasks
    if not tasks or group.labels.form in ("boxes", "masks"):
        return next(iter(tasks), None)
    guess = stated or next(name for name, kind in TASKS.items() if kind.fit(replace(evidence, guessing=True)))
    is_row = _is_row_of_scores(evidence, batch_size(group, variant))
    possible = {
        "classification": is_row,
        "multilabel": is_row,
        "ctc": guess == "ctc" and not is_row,
        "token-classification": evidence.tokens is not None and not is_row,
        "segmentation": evidence.image is not None and not is_row,
        # Whole numbers are classes, unless something says otherwise.
        "regression": guess == "regression" or "classification" not in tasks,
    }
    fitting = [task for task in tasks if possible[task]]
    # A detector's list of scores looks like a classifier's row.
    if guess in fitting or guess == "detection" or (guess in LAID_OUT and not is_row):
        return guess
    return next(iter(fitting or tasks))


def _is_row_of_scores(evidence: Evidence, batch: int) -> bool:
    tensor = scored_output(evidence)
    if tensor is None or evidence.varying(tensor):
        return False
    axes = [size for size in evidence.shape(tensor) if size != 1]
    return len(axes) <= 1 or (len(axes) == 2 and axes[0] == batch)


def require_fitting(labels: Labels, task: str) -> bool:
    """Refuse labels of a form that the task cannot take. Return False if there are some, and it takes none at all."""
    if not labels.form:
        return True
    if task not in TAKES:
        return False
    forms, wanted = TAKES[task]
    if labels.form not in forms:
        raise Refusal(
            f"The task is {task}, which cannot be scored on {labels.source}: it holds {labels.form}.",
            f"Give {wanted}, or name another task with --task.",
        )
    return True
