"""Build a Plan from what `run` was given: files, a plan file, unrelated models, or a catalog's ids."""

import os
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path

from msgspec.structs import replace

from edgeproof.analysis.naming import group_name
from edgeproof.errors import Refusal
from edgeproof.formats.base import suffixes
from edgeproof.formats.downloads import download
from edgeproof.formats.torch import kind_of
from edgeproof.inputs.files import files_in
from edgeproof.inputs.slots import shapes_text
from edgeproof.planning.hosts import places_of
from edgeproof.planning.plan_file import PlannedModel, read_plan
from edgeproof.planning.settings import Settings, group_plan, layered, swept
from edgeproof.progress import Progress
from edgeproof.schema.plan import GroupPlan, Place, Plan


def build_plan(words: Sequence[str], flags: Settings, each: bool, catalogs: Sequence[str], progress: Progress) -> Plan:
    is_plan = any(word.lower().endswith(".toml") for word in words)
    if is_plan and (len(words) > 1 or each or catalogs):
        raise Refusal("A plan is run on its own.", "Put the other models and catalogs into the plan.")
    if not words and not catalogs:
        raise Refusal("No model was given.", "Name a .tflite, .onnx or .xml file, or try `edgeproof demo`.")
    if is_plan:
        models = read_plan(words[0])
    elif each and not catalogs:
        models = [PlannedModel(None, (file,), (), {}) for word in words for file in _model_files(word)]
    else:
        models = [PlannedModel(None, tuple(words), tuple(catalogs), {})]
    found = [
        (group, layered(model.settings, flags))
        for model in models
        for whole in _groups(model, flags, progress)
        for group in _at_each_shape(whole)
    ]
    groups = [
        _on_host(replace(group, save_inputs=None if k else group.save_inputs), place)
        for group, (_, settings) in zip(_told_apart([group for group, _ in found]), found, strict=True)
        for k, place in enumerate(places_of(settings))
    ]
    return Plan(tuple(groups), skips=is_plan or each)


def _at_each_shape(group: GroupPlan) -> Iterator[GroupPlan]:
    """Yield the group or, for a sweep, one for each of its shapes."""
    steps = swept(group.inputs.shapes)
    changing = [name for name in steps[0] if len({step[name] for step in steps}) > 1]
    for step in steps:
        name = f"{group.name} at {shapes_text(step[each] for each in changing)}" if changing else group.name
        yield replace(group, name=name, inputs=replace(group.inputs, shapes=step))


def _on_host(group: GroupPlan, place: Place | None) -> GroupPlan:
    return replace(group, host=place, routes=group.routes or (place.routes if place else ()))


def _model_files(word: str) -> list[str]:
    if not os.path.isdir(word) or kind_of(word):
        return [word]
    # Loading a .pt2 file runs code, so it has to be named.
    files = [file for file in files_in(Path(word)) if suffixes().get(Path(file).suffix.lower(), "torch") != "torch"]
    # Data sets come with XML files too.
    files = [file for file in files if not file.lower().endswith(".xml") or Path(file).with_suffix(".bin").exists()]
    if not files:
        raise Refusal(
            f"{word} holds no models.", "Give a folder with .tflite, .onnx, OpenVINO .xml or ncnn .param files."
        )
    return files


def _groups(model: PlannedModel, flags: Settings, progress: Progress) -> Iterator[GroupPlan]:
    settings = layered(model.settings, flags)
    if not model.catalogs:
        yield group_plan(model.variants, settings, model.name or group_name(model.variants))
        return
    for family in download.choose(model.catalogs, model.variants, progress):
        hashes = {source: sha256 for source, sha256 in family.variants.items() if sha256}
        yield group_plan(list(family.variants), settings, model.name or family.name, hashes)


def _told_apart(groups: list[GroupPlan]) -> Iterator[GroupPlan]:
    """Yield the groups, each with a unique name and its own place for saved inputs."""
    names, places = Counter(group.name for group in groups), Counter(group.save_inputs for group in groups)
    for number, group in enumerate(groups, 1):
        if names[group.name] > 1:
            group = replace(group, name=f"{group.name} ({number})")
        if group.save_inputs and places[group.save_inputs] > 1:
            place = Path(group.save_inputs)
            own = place.with_stem(f"{place.stem}-{number}") if place.suffix.lower() == ".npz" else place / str(number)
            group = replace(group, save_inputs=str(own))
        yield group
