"""Copies the files that passed into the output folder, each with all that a program needs to use it."""

import shutil
from pathlib import Path

import msgspec
from msgspec.structs import replace

from edgeproof.analysis.analyze import analyze
from edgeproof.execute.generation.text import TextFeed
from edgeproof.execute.group import MadeVariant, PreparedGroup
from edgeproof.formats.description import Model, Tensor
from edgeproof.formats.read import copy_side_files
from edgeproof.inputs.slots import Port
from edgeproof.inputs.tokenizing import tokenizer_files
from edgeproof.schema import store
from edgeproof.schema.files import REVISION_PREFIX
from edgeproof.schema.plan import Route
from edgeproof.schema.record import HandedOver, Record
from edgeproof.schema.values import Recipe
from edgeproof.tuning import script
from edgeproof.tuning.handover import write_script
from edgeproof.variants.conversion import Match
from edgeproof.worker import scratch

SCHEMA, INTERFACE = "edgeproof.interface/1", "interface.json"
# The notes that whoever ships a file must read.
REMARKS = ("shapes-fixed", "for-device")


class Described(msgspec.Struct, frozen=True, omit_defaults=True):
    """An input or output. A real value is (stored value - zero_point) * scale."""

    name: str
    dtype: str
    shape: tuple[int | None, ...] | None
    source_name: str
    # Such as NHWC, for an image.
    layout: str | None = None
    # The transposition that gives it the source's layout, if it has another.
    to_source_axes: tuple[int, ...] | None = None
    scale: float | None = None
    zero_point: int | None = None
    preprocessing: str | None = None


class Interface(msgspec.Struct, frozen=True):
    """The inputs and outputs are in the file's order."""

    schema: str
    file: str
    format: str
    precision: str
    source: str
    steps: str
    inputs: list[Described]
    outputs: list[Described]


def hand_over(folder: Path, group: PreparedGroup) -> None:
    record = store.read_record(folder)
    header, rows, made = record.header, analyze(record).rows, {each.path: each for each in group.made}
    variants, kept = list(header.groups[0].variants), {word: list[int]() for word in group.plan.making.to}
    # A source that already has one of the formats stands for itself.
    if (own := group.models[0].format) in kept and not group.plan.making.precision:
        made[group.sources[0][0]] = MadeVariant(Recipe("repaired"), own, group.models[0].path)
    remarks = [note.message for note in group.notes if note.code in REMARKS]
    for variant, (source, _) in enumerate(group.sources):
        own_rows = [k for k, row in enumerate(rows) if row.variant == variant]
        if source not in made or not all(rows[k].status == "ok" and rows[k].verdict == "pass" for k in own_rows):
            continue
        each, first = made[source], own_rows[0]
        route = script.pinned(header.candidates[first].route, rows[first].placement.kernels)
        home = folder / "-".join([each.asked, *[replace(each.recipe, to="").label] * each.recipe.lossy])
        with store.writing(folder):
            file = _write_whole(home, group, variant, each, route)
        if each.compiled:
            remarks.append(
                f"{each.compiled.name} was compiled from {file.name}, but has not run. To prove it, give it to "
                "`edgeproof run` beside the device."
            )
        variants[variant] = replace(variants[variant], path=str(file.absolute()))
        kept[each.asked].append(variant)
    header = replace(header, groups=[replace(header.groups[0], variants=variants)])
    with store.revising(folder) as draft:
        store.write_record(Record(str(folder), header, [*record.events, HandedOver(kept, remarks)]), draft)


def _write_whole(home: Path, group: PreparedGroup, variant: int, made: MadeVariant, route: Route) -> Path:
    """Return the model's file. It arrives last, so that a kill or a full disk leaves no half of a model."""
    name = Path(group.models[variant].path).name
    with scratch.folder(home.parent, REVISION_PREFIX) as temporary:
        _write(draft := Path(temporary, "files"), group, variant, made, route)
        home.mkdir(exist_ok=True)
        for each in sorted(draft.iterdir(), key=lambda path: path.name == name):
            each.replace(home / each.name)
    return home / name


def _write(home: Path, group: PreparedGroup, variant: int, made: MadeVariant, route: Route) -> None:
    model, feed = group.models[variant], group.feed
    file = Path(model.path)
    home.mkdir()
    shutil.copyfile(file, home / file.name)
    copy_side_files(file, model.format, home)
    # With its configs and tokenizer beside it, a later run prepares its inputs as this one did.
    for other in (*filter(None, [made.compiled]), *feed.slots[0].baseline.shipped.used, *_tokenizer(group)):
        shutil.copyfile(other, home / other.name)
    (home / INTERFACE).write_bytes(msgspec.json.format(msgspec.json.encode(_interface(group, variant, made))) + b"\n")
    write_script(home, model, route, feed, variant, 0, "SOURCE FILE --inputs PATH")


def _tokenizer(group: PreparedGroup) -> list[Path]:
    if isinstance(group.feed, TextFeed) and not group.feed.vocabularies[0].exists:
        return []
    has_text = group.feed.has_text or group.feed.generates
    has_tokens = has_text and all(tensor.dtype != "string" for tensor in group.models[0].inputs)
    return tokenizer_files(group.plan.inputs.tokenizer, group.feed.slots[0].baseline.shipped) if has_tokens else []


def _interface(group: PreparedGroup, variant: int, made: MadeVariant) -> Interface:
    model, feed = group.models[variant], group.feed
    about = SCHEMA, Path(model.path).name, model.format, model.precision, group.sources[0][0]
    steps = group.plan.recipes.get(group.sources[variant][0], "")
    if feed.generates:
        inputs, outputs = ([_described(t, t.name, None) for t in each] for each in (model.inputs, model.outputs))
        return Interface(*about, steps, inputs, outputs)
    sources = {id(slot.ports[variant]): slot.baseline for slot in feed.slots}
    by = "".join(f", from text by {file.name}" for file in _tokenizer(group)[:1])
    prepared = zip(feed.ports(variant), feed.describe_inputs(variant), strict=True)
    return Interface(
        *about,
        steps=steps,
        inputs=[_input(port, sources[id(port)], words + by) for port, words in prepared],
        outputs=[_output(tensor, made.matches.get(tensor.name), group.models[0]) for tensor in model.outputs],
    )


def _described(tensor: Tensor, source_name: str, order: tuple[int, ...] | None) -> Described:
    moved = order if order and list(order) != sorted(order) else None
    zero_point = tensor.zero_point if tensor.scale else None
    return Described(tensor.name, tensor.dtype, tensor.shape, source_name, None, moved, tensor.scale, zero_point)


def _input(port: Port, source: Port, words: str) -> Described:
    layout = port.layout.axes if port.layout and len(port.sizes) == 4 else None
    return replace(
        _described(port.tensor, source.tensor.name, port.order_to(source)), layout=layout, preprocessing=words
    )


def _output(tensor: Tensor, match: Match | None, source: Model) -> Described:
    if match is None:
        return _described(tensor, tensor.name if any(t.name == tensor.name for t in source.outputs) else "", None)
    return _described(tensor, match.source, match.order)
