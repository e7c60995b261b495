"""Choose how a group's outputs are read: as the task that the user named or the model states, or a safe guess."""

import dataclasses
import math
from collections.abc import Mapping, Sequence

from msgspec.structs import replace

from edgeproof.checks.limits import limit_names
from edgeproof.checks.tasks import TASKS
from edgeproof.checks.tasks.base import Evidence, Sample, Stated, Task
from edgeproof.checks.tasks.detection import Detection
from edgeproof.checks.tasks.detection.anchors import is_raw_head
from edgeproof.checks.tasks.embedding import NAMED_AS_EMBEDDING
from edgeproof.checks.tasks.segmentation import Segmentation
from edgeproof.checks.tasks.sequences import Positions, TokenClassification
from edgeproof.checks.unknown_task import find_readings
from edgeproof.checks.values import Outputs, token_input
from edgeproof.errors import Refusal, listing, suggest
from edgeproof.execute.context import Context
from edgeproof.execute.scoring.selection import task_of_labels
from edgeproof.execute.stated import statements
from edgeproof.inputs.shipped import Shipped
from edgeproof.notes import Note
from edgeproof.schema.record import EDITION, Tasked


def evidence_of(context: Context, variant: int, outputs: Sequence[Outputs], samples: Sequence[Sample]) -> Evidence:
    """Return what a variant's first outputs show. Those that only carry a stream's state are left out."""
    group = context.group
    model, state = group.models[variant], group.state_outputs(variant)
    tensors = [tensor for tensor in model.outputs if tensor.name not in state]
    order = sorted(range(len(outputs)), key=lambda k: -sum(outputs[k][tensor.name].size for tensor in tensors))
    images = [image for k in order if (image := samples[k].image)]
    return Evidence(
        tensors,
        [outputs[k] for k in order],
        images[0] if images else None,
        group.plan.checking,
        guessing=_named_task(context) is None and not group.labels.tasks,
        tokens=token_input(model.inputs),
        images=images,
        streamed=group.feed.stream is not None,
    )


def first_task(context: Context, variant: int, evidence: Evidence) -> Task:
    """Choose and record the task of the first variant that has outputs, which decides for the group."""
    group = context.group
    checking, model = group.plan.checking, group.models[variant]
    by_name = {tensor.name: tensor for tensor in evidence.tensors}
    for name in checking.outputs:
        if name in group.state_outputs(variant):
            raise Refusal(
                f"The output {name} only carries state, and holds no answer.", f"Choose from: {listing(by_name)}."
            )
        if name not in by_name:
            raise Refusal(f"{model.path} has no output {name!r}.", suggest(name, by_name))
    tensors = [by_name[name] for name in checking.outputs] or evidence.tensors
    evidence = dataclasses.replace(evidence, tensors=tensors)
    said = statements(model, Shipped(group.sources[variant][1].source, context.progress))
    stated = next(filter(None, (_stated_task(evidence, each) for each in said)), None)
    named = _named_task(context) or task_of_labels(group, variant, evidence, stated.name if stated else None)
    if stated and named in (None, stated.name):
        task: Task | None = stated
    else:
        task = next(filter(None, (kind.fit(evidence) for kind in ([TASKS[named]] if named else TASKS.values()))), None)
    limits = checking.limits
    if _is_undecoded_detector(evidence, named, task):
        message = (
            "The outputs could not be decoded into objects, so they are compared as plain tensors. To judge the "
            "objects, decode them in a function of your own and give it with --metric."
        )
        context.note(None, Note("raw-head", message))
        task, named = Task(evidence), None
        # Settings for decoding bound nothing, so no wrong model passes for want of them.
        limits = {name: value for name, value in limits.items() if name not in TASKS["detection"].thresholds}
    if task is None:
        shapes = listing(f"{tensor.name} {list(evidence.shape(tensor))}" for tensor in tensors)
        raise Refusal(
            f"The task {named} needs {TASKS[named or ''].needs}, and {model.path} gives {shapes}.",
            "Pick its outputs with --outputs, use --task tensor, or compare them yourself with --metric.",
        )
    try:
        require_limits_of(task.name, limits)
    except Refusal as refusal:
        if not group.among_others:
            raise
        context.note(None, Note("limits-unused", refusal.problem))
    how = f"from {task.stated.source}" if task is stated else "by the labels" if named else "guessed"
    return _recorded(context, variant, task, _naming_flag(context) or how)


def _stated_task(evidence: Evidence, stated: Stated) -> Task | None:
    """Return the task that the model's files state, if the outputs bear it out.

    A file may describe another model, or a whole of which this is the backbone. So the classes must be as many.
    """
    if not stated.task:
        return None
    evidence = dataclasses.replace(evidence, stated=stated, guessing=False)
    task = TASKS[stated.task].fit(evidence)
    if task is None:
        return None
    tensor = next(each for each in evidence.tensors if each.name == task.outputs[0])
    if isinstance(task, Detection):
        fits = evidence.image is not None and (task.layout.certain or task.layout.has_classes(stated.classes))
    elif isinstance(task, Segmentation):
        fits = evidence.image is not None and (task.jumps or task.classes == stated.classes)
    elif isinstance(task, Positions):
        tagger = isinstance(task, TokenClassification)
        fits = task.classes == stated.classes and len(evidence.shape(tensor)) == 3 and tagger == bool(evidence.tokens)
    else:
        is_row = all(math.prod(shape[1:] or shape) == stated.classes for shape in evidence.shapes(tensor))
        fits = is_row and len(task.outputs) == 1
    return task if fits and not NAMED_AS_EMBEDDING.search(tensor.name) else None


def _is_undecoded_detector(evidence: Evidence, named: str | None, task: Task | None) -> bool:
    """Return whether the outputs are a detector's that could not be decoded.

    A detector gives a table or a map. One row of values is no detector's, even if the user says so.
    """
    if named == "detection":
        return task is None and any(sum(size > 1 for size in evidence.shape(t)) > 1 for t in evidence.tensors)
    return named is None and task is not None and task.name == "tensor" and is_raw_head(evidence)


def same_task(context: Context, variant: int, evidence: Evidence, first: Task, names: dict[str, str]) -> Task:
    """Fit the first variant's task to another variant. `names` maps the first one's output names to its own."""
    group = context.group
    by_name = {tensor.name: tensor for tensor in evidence.tensors}
    tensors = [by_name[names[name]] for name in first.outputs if name in names]
    checking = replace(group.plan.checking, outputs=tuple(tensor.name for tensor in tensors))
    evidence = dataclasses.replace(evidence, tensors=tensors, checking=checking, guessing=False, stated=first.stated)
    task = type(first).fit(evidence) if len(tensors) == len(first.outputs) else None
    return _recorded(context, variant, task or Task(evidence), "")


def open_readings(context: Context, evidence: Evidence, task: Task) -> dict[str, Task]:
    """Return the other ways to read the outputs.

    There are none for a micro-benchmark, whose outputs mean nothing, or where the user's metric alone decides.
    """
    checking = context.group.plan.checking
    if not checking.across_variants or (checking.metric and not checking.task):
        return {}
    settled = bool(task.stated.task) and task.stated.exact
    return find_readings(dataclasses.replace(evidence, guessing=evidence.guessing and not settled), task)


def _named_task(context: Context) -> str | None:
    checking = context.group.plan.checking
    if checking.task:
        return checking.task
    if checking.joints or checking.columns:
        return "keypoints"
    return "tensor" if checking.metric and not context.group.labels.tasks else None


def _naming_flag(context: Context) -> str:
    """Return how the user chose the task, or "" if they did not."""
    checking = context.group.plan.checking
    if checking.task or not _named_task(context):
        return "as given" if checking.task else ""
    return "by --joints" if checking.joints else "by --columns" if checking.columns else "judged by --metric"


def require_limits_of(task: str, limits: Mapping[str, float]) -> None:
    """Refuse limits that the task does not have. Ignoring one would let a wrong model pass."""
    if foreign := [name for name in limits if name not in limit_names(task)]:
        raise Refusal(
            f"The task {task} has no limit {listing(foreign)}.",
            f"Name another task with --task, or choose from: {listing(limit_names(task), 20)}.",
        )


def _recorded(context: Context, variant: int, task: Task, how: str) -> Task:
    reading = "; ".join(filter(None, [how, task.reading]))
    context.writer.add(Tasked(context.group.number, variant, task.name, task.outputs, task.jumps, reading, EDITION))
    return task
