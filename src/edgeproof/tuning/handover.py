"""Fills the output folder of `tune`: the record, the winning file, its plan and its script."""

import json
import os
import shutil
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import msgspec
from msgspec.structs import replace

from edgeproof.analysis.advice import PLAN, SCRIPT, file_name
from edgeproof.analysis.analyze import analyze
from edgeproof.execute.generation.text import TextFeed
from edgeproof.formats.description import Model
from edgeproof.formats.read import copy_side_files, read_model, side_files
from edgeproof.inputs.feed import Feed
from edgeproof.planning.plan_file import VERSION, located, rebased
from edgeproof.planning.settings import Settings
from edgeproof.plugins import is_from_python
from edgeproof.schema import store
from edgeproof.schema.plan import FUNCTION_SETTINGS, Making, Route
from edgeproof.schema.record import Event, Header, Opened, Record, Shown, Tuned
from edgeproof.schema.values import Position
from edgeproof.tuning import script
from edgeproof.tuning.journal import Journal
from edgeproof.tuning.script import SAMPLE, script_text

FeedFor = Callable[[list[Model]], Feed]
UNITS = {"percent": "%", "seconds": "s", "frames": ""}
ONLY_FOR_THE_SEARCH = ("on", "threads", "budget", *Making.__struct_fields__)


def show_so_far(journal: Journal, trial: Path | None, events: list[Event], empty: Header) -> None:
    """Write the record of the best candidate so far, without its files, so that the folder is readable after a kill.

    `empty` is the header to use while nothing has been checked.
    """
    folder = journal.folder
    record = store.read_record(trial) if trial else Record("", empty, [])
    kept: list[Event] = [e for e in record.events if not isinstance(e, Shown)]
    kept = [replace(e, outputs=None) if isinstance(e, Opened) else e for e in kept]
    kept += [replace(e, handed_over=False) if isinstance(e, Tuned) else e for e in events]
    with store.revising(folder) as draft:
        store.write_record(Record(str(folder), record.header, kept), draft)
        for name in (store.OUTPUTS, store.IMAGES):
            (draft / name).mkdir()
    with store.writing(folder):
        for name in (store.RESULT, store.REPORT, *journal.state.handed_over):
            if (folder / name).resolve().is_relative_to(folder.resolve()):
                (folder / name).unlink(missing_ok=True)
    if journal.state.handed_over:
        journal.write(replace(journal.state, handed_over=[]))


def hand_over(journal: Journal, trial: Path, events: list[Event], original: Model, feed_for: FeedFor) -> None:
    """Write the winner's file, script, plan and record. Call `show_so_far` first, which deletes an earlier winner."""
    folder, record = journal.folder, store.read_record(trial)
    record = Record(str(folder), record.header, [*record.events, *events])
    result, header = analyze(record), record.header
    best = result.best
    with store.writing(folder):
        if best is not None:
            winner, (group,) = header.candidates[best], header.groups
            variants, source = list(group.variants), group.variants[winner.variant].path
            chosen, name = Path(source if winner.variant else original.path), file_name(source)
            model_format = group.variants[winner.variant].format
            names = [name, *side_files(chosen, model_format), SAMPLE, SCRIPT, PLAN]
            journal.write(replace(journal.state, handed_over=names))
            copy_side_files(chosen, model_format, folder)
            file = Path(shutil.copyfile(chosen, folder / name))
            if winner.variant:  # The cache may be emptied, and this copy stays.
                variants[winner.variant] = replace(variants[winner.variant], path=str(file))
            record = replace(record, header=replace(header, groups=[replace(group, variants=variants)]))
            model = read_model(file, original.signature)
            feed = feed_for([original, model])
            route = script.pinned(winner.route, result.rows[best].placement.kernels)
            write_script(folder, model, route, feed, 1, feed.indices_in(header.plan.groups[0].inputs.portion)[0])
            (folder / PLAN).write_text(_plan(record, best, file.name, journal.request.settings), "utf-8")
    with store.revising(folder) as draft:
        store.write_record(record, draft)
        for name in (store.OUTPUTS, store.IMAGES):
            if (trial / name).is_dir():
                shutil.copytree(trial / name, draft / name)


def write_script(
    folder: Path, model: Model, route: Route, feed: Feed, variant: int, sample: int, again: str = PLAN
) -> None:
    """Write the script that runs a variant of the feed from this folder, and a sample for it."""
    names = (port.tensor.name for port in feed.ports(variant))
    store.write_arrays(folder / SAMPLE, dict(zip(names, feed.sample(sample)[variant], strict=True)))
    shapes = [tuple(-1 if k in p.varying else size for k, size in enumerate(p.sizes)) for p in feed.ports(variant)]
    decoder, inputs = None, feed.describe_inputs(variant)
    if isinstance(feed, TextFeed):
        decoder, inputs = feed.decoders[variant], ["tokens: the ids of a prompt, which it continues greedily"]
        shapes = [tuple(size or -1 for size in tensor.shape or ()) for tensor in model.inputs]
    text = script_text(model, Path(model.path).name, route, shapes, inputs, again, decoder)
    (folder / SCRIPT).write_text(text, "utf-8")


def _plan(record: Record, best: int, file: str, settings: Settings) -> str:
    header, here = record.header, Path.cwd()
    plan, candidates = header.plan.groups[0], (header.candidates[0], header.candidates[best])
    kept = {key: value for key, value in settings.items() if key not in ONLY_FOR_THE_SEARCH}
    functions = [kept.pop(key) for key in FUNCTION_SETTINGS if is_from_python(kept.get(key))]
    kept = rebased(kept, here)
    kept |= {key: value for key in ("frames", "portion", "shapes") if (value := getattr(plan.inputs, key))}
    kept["on"] = list(dict.fromkeys(str(each.route) for each in candidates))
    variants = [located(plan.variants[0], here)]
    if candidates[1].variant:
        variants.append(file)
    lines = [f"# Add {name}, which was given from Python, as FILE.py:NAME." for name in functions]
    lines += [f"{key} = {_toml(value)}" for key, value in {"version": VERSION, **kept}.items()]
    return "\n".join([*lines, "", "[[model]]", f"variants = {_toml(variants)}", ""])


def _toml(value: Any) -> str:
    if isinstance(value, Position):
        return _toml(f"{value.value:.10g}{UNITS[value.unit]}") if UNITS[value.unit] else str(int(value.value))
    if isinstance(value, Mapping):
        return "{ " + ", ".join(f"{_toml(key)} = {_toml(each)}" for key, each in value.items()) + " }"
    if isinstance(value, list | tuple):
        return "[" + ", ".join(map(_toml, value)) + "]"
    text = str(value) if isinstance(value, msgspec.Struct) else value
    return json.dumps(text.replace(os.sep, "/") if isinstance(text, str) else text, ensure_ascii=False)
