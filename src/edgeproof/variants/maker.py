"""Makes the variants of one model."""

import hashlib
import os
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from fnmatch import fnmatchcase
from functools import cached_property
from pathlib import Path
from typing import Any, Self

from msgspec.structs import replace

from edgeproof.errors import Refusal, listing, plural
from edgeproof.formats.base import format_of
from edgeproof.formats.description import Model, Shape, Tensor
from edgeproof.formats.graph import Node
from edgeproof.formats.read import read_graph, read_model
from edgeproof.inputs.feed import Feed
from edgeproof.inputs.slots import Array
from edgeproof.progress import Progress
from edgeproof.schema import store
from edgeproof.schema.values import GGUF_PRECISIONS, WEIGHTS_ONLY, Recipe
from edgeproof.variants import cache
from edgeproof.variants.converter import Converter, NotMade
from edgeproof.worker import scratch

# Selecting the operators in a part of a network: by position, operator type or name.

REGIONS = ("backbone", "neck", "head")
UPSAMPLES = re.compile(r"resize|upsample|convtranspose|transpose_conv", re.I)


def operators_in(part: str, nodes: Sequence[Node]) -> set[int]:
    chosen: set[int] = set()
    for word in part.removeprefix("except=").split("+"):
        found = _matching(word, nodes)
        if not found:
            heavy = [node for node in nodes if node.precision]
            raise Refusal(
                f"No operator of the model is in the part {word!r}.",
                f"Give backbone, neck or head; a span such as 0-70%; a type: {listing({n.type: 0 for n in heavy})}; "
                f"or a pattern for names such as {listing((n.name or n.outputs[0] for n in heavy), 3)}.",
            )
        chosen |= found
    return set(range(len(nodes))) - chosen if part.startswith("except=") else chosen


def _matching(word: str, nodes: Sequence[Node]) -> set[int]:
    if span := re.fullmatch(r"([0-9]{1,3})%?-([0-9]{1,3})%", word):
        places = _places(nodes)
        return {k for k, place in enumerate(places) if int(span[1]) <= 100 * place / (places[-1] + 1) < int(span[2])}
    if word.lower() in REGIONS:
        return _region(word.lower(), nodes)
    typed = {k for k, node in enumerate(nodes) if node.type.lower() == word.lower()}
    pattern = word if set(word) & set("*?") else f"*{word}*"
    return typed or {k for k, n in enumerate(nodes) if any(fnmatchcase(t, pattern) for t in (n.name, *n.outputs[:1]))}


def _places(nodes: Sequence[Node]) -> list[int]:
    """Return, for each operator, the number of the last convolution or matrix product up to it."""
    places = [-1]
    for node in nodes:
        places.append(places[-1] + bool(node.precision))
    return [max(place, 0) for place in places[1:]]


def _region(word: str, nodes: Sequence[Node]) -> set[int]:
    """Return the operators of the backbone, neck or head: by the model's own names, or else by its structure."""
    words = [set(re.split(r"[^a-z]+", f"{node.name} {' '.join(node.outputs[:1])}".lower())) for node in nodes]
    named = {region: {k for k, each in enumerate(words) if {region, region + "s"} & each} for region in REGIONS}
    named = {region: found for region, found in named.items() if any(nodes[k].precision for k in found)}
    if word in named:
        return named[word]
    head = named.get("head") or _head(nodes)
    start = next((k for k, node in enumerate(nodes) if UPSAMPLES.search(node.type) and k not in head), len(nodes))
    neck = named.get("neck") or set(range(start, len(nodes))) - head
    found = {"head": head, "neck": neck, "backbone": set(range(len(nodes))) - head - neck}[word]
    return found.difference(*named.values())


def _head(nodes: Sequence[Node]) -> set[int]:
    """Return the head: the branches that each lead to one last layer or, if there is only one, it and what follows."""
    lasts: dict[str, set[int]] = {}
    leads_to: dict[int, set[int]] = {}
    for k, node in reversed(list(enumerate(nodes))):
        leads_to[k] = set().union(*(lasts.get(name, ()) for name in node.outputs)) or ({k} if node.precision else set())
        for name in node.inputs:
            lasts.setdefault(name, set()).update(leads_to[k])
    several = len(set().union(*leads_to.values())) > 1
    return {k for k, found in leads_to.items() if (len(found) <= 1 if several else found <= {k})}


MOST_CALIBRATION_SAMPLES = 100
FORMATS = ("onnx", "tflite", "gguf")
Adapt = Callable[[list[Array]], list[Array]]


@dataclass(frozen=True)
class Made:
    path: str
    words: str


def why_not_convertible(model: Model) -> Refusal | None:
    name = Path(model.path).name
    if model.format not in FORMATS or model.compiled_for:
        kind = f"compiled for an {model.compiled_for}" if model.compiled_for else format_of(model).title
        return Refusal(f"No variants can be made of {name}, which is {kind}.", "Give its float ONNX or TFLite source.")
    if not set(model.precision.split("+")) <= {"fp32", "fp16-weights", *["bf16-weights"] * bool(model.gguf)}:
        return Refusal(f"{name} is {model.precision} already.", "Lower precisions are made from the fp32 model.")
    return None


def why_unfit(recipe: Recipe, model_format: str, generates: bool) -> Refusal | None:
    """Return why a precision is not for a format, or for a language model with a cache."""
    if model_format == "gguf" and (recipe.precision not in (*GGUF_PRECISIONS, "fp16") or recipe.part):
        return Refusal(f"A GGUF file cannot become {recipe}.", f"Choose from: {listing(GGUF_PRECISIONS)}.")
    if model_format != "gguf" and recipe.precision in GGUF_PRECISIONS:
        return Refusal(f"{recipe.precision} is a precision of GGUF files.", "Give a float GGUF file, or use int4.")
    if recipe.precision in WEIGHTS_ONLY and model_format != "onnx":
        return Refusal(f"{recipe.precision} is made only of ONNX files.", "Use int8-dynamic.")
    if generates and recipe.calibrated:
        return Refusal(f"{recipe} is calibrated, which a language model with a cache cannot be.", "Use int4.")
    return None


def spread(places: Sequence[int], most: int = MOST_CALIBRATION_SAMPLES) -> list[int]:
    """Return at most `most` of the indices, evenly spaced."""
    count = min(most, len(places))
    return [places[k * len(places) // count] for k in range(count)]


def _origin(model: Model) -> dict[str, Any]:
    return {"sha256": list(model.hashes.values()), "signature": model.signature}


def _method(recipe: Recipe) -> dict[str, Any]:
    return {"precision": recipe.precision, "clipped": recipe.clipped, "smoothed": recipe.smoothed}


def _shapes_of(inputs: Sequence[Tensor]) -> dict[str, object]:
    return {tensor.name: tensor.shape for tensor in inputs}


def _require_same_inputs(source: Model, made: Path) -> None:
    before, after = _shapes_of(source.inputs), _shapes_of(read_graph(replace(source, path=str(made))).inputs)
    if changed := [name for name in before | after if before.get(name, "absent") != after.get(name, "absent")]:
        raise NotMade(f"The converter changed the shapes that the file takes for {listing(changed)}.")


class Maker:
    """Makes variants. `feed` gives the shapes. `calibration` has the samples to calibrate on, and may be set later.

    A variant takes every shape that the model takes, unless its recipe is `fixed`. With `fix_shapes`, the recipe
    `repaired` also fixes them where it can. `adapt` turns the feeds' tensors into this model's, if they are another's.
    """

    def __init__(
        self, model: Model, feed: Feed, fix_shapes: bool, progress: Progress, adapt: Adapt | None = None
    ) -> None:
        self.model, self.progress, self._adapt = model, progress, adapt or list
        self.calibration: Feed | None = None
        self.converter = Converter(f"for_{model.format}", progress)
        # A language model keeps its shapes, and its graph as the exporter made it for its runtime.
        self._as_it_is = feed.generates
        self._shapes: Sequence[Shape | None] = [tensor.shape for tensor in model.inputs]
        if not self._as_it_is:
            self._shapes = [value.shape for value in adapt(feed.sample(0)[0])] if adapt else feed.shapes(0)
        self._dynamic = not self._as_it_is and any(t.shape is None or None in t.shape for t in model.inputs)
        self.may_fix = self._dynamic and not feed.shapes_vary
        self._fix_shapes = fix_shapes and self.may_fix
        # A TFLite file is folded when it is converted, so only its shapes can need a repair.
        repairable = model.format == "onnx" or (model.format == "tflite" and self._fix_shapes)
        self.may_repair = repairable and not self._as_it_is
        self._held = ExitStack()
        # By whether the shapes are fixed.
        self._repairs: dict[bool, tuple[Model, list[str]]] = {}
        self._nodes: dict[str, list[Node]] = {}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.converter.close()
        self._held.close()

    def name(self, recipe: Recipe) -> str:
        return f"{Path(self.model.path).stem}_{recipe.label}.{self.model.format}"

    def make(self, recipe: Recipe, limit: float | None = None) -> Made:
        """Make a variant, or take it from the cache. `limit` is in seconds. Raises NotMade."""
        self.progress(doing := f"Making {self.name(recipe)}", 0)
        if recipe.precision == "repaired":
            repaired, changes = self._fixed(limit) if recipe.fixed else self._repaired(self._fix_shapes, limit)
            if not changes:
                raise NotMade("There is nothing to repair.")
            return Made(repaired.path, "; ".join(changes))
        if recipe.precision == "int8-full" and self.model.format != "tflite":
            raise NotMade("Only TFLite files get integer inputs and outputs. Add --to tflite, or use int8.")
        source, changes = self._source(recipe, limit)
        method = _method(recipe) | {"layers": self._layers(recipe, source)}
        samples, hashed = self._samples if recipe.calibrated else (None, None)

        def convert(out: Path) -> list[str]:
            described = self._described(source)
            arguments = {"model": described, "out": str(out), "calibration": samples}
            remarks = self.converter.call(doing, "convert", limit, **arguments, **method)
            _require_same_inputs(source, out)
            return list(remarks or ())

        path, remarks = cache.obtain(_origin(source) | method | {"calibration": hashed}, self.name(recipe), convert)
        count = self.calibration.count if recipe.calibrated and self.calibration else 0
        words = [
            *changes,
            str(recipe) + (f" calibrated on {count} {plural('sample', count)}" if count else ""),
            *remarks,
        ]
        return Made(
            str(path), "; ".join(words + ([f"kept in float: {listing(recipe.in_float)}"] if recipe.in_float else []))
        )

    def most_sensitive(self, recipe: Recipe, seconds: float) -> list[str]:
        """Return the layers, with the one that suffers most from this precision first."""
        doing = f"Ranking the layers by what {recipe.precision} does to them"
        source = self._source(recipe, seconds)[0]
        arguments = _method(recipe) | {"calibration": self._samples[0], "seconds": seconds}
        limit = 2 * seconds + 3
        ranked = self.converter.call(doing, "sensitivity", limit, model=self._described(source), **arguments)
        converted = self._layers(recipe, source)
        return [name for name, _ in ranked if converted is None or name in converted]

    def require_part(self, recipe: Recipe, limit: float | None) -> None:
        if recipe.part:
            self._layers(recipe, self._source(recipe, limit)[0])

    def _repaired(self, fix: bool, limit: float | None) -> tuple[Model, list[str]]:
        def repair(out: Path) -> list[str]:
            arguments = {"model": self._described(self.model), "out": str(out), "fix_shapes": fix}
            changes = list(self.converter.call(f"Repairing {Path(self.model.path).name}", "repair", limit, **arguments))
            if changes and not fix:
                _require_same_inputs(self.model, out)
            return changes

        if fix not in self._repairs and not self._as_it_is and (self.model.format == "onnx" or fix):
            made_from = _origin(self.model) | {"repair": True, "shapes": self._shapes if fix else None}
            path, changes = cache.obtain(
                made_from, self.name(Recipe("repaired", fixed=fix and not self._fix_shapes)), repair
            )
            self._repairs[fix] = (read_model(path, self.model.signature), changes) if path else (self.model, [])
        return self._repairs.get(fix, (self.model, []))

    def _fixed(self, limit: float | None) -> tuple[Model, list[str]]:
        """Return the repaired model without dynamic dimensions, and its changes."""
        if self._dynamic and not self.may_fix:
            raise NotMade("The samples differ in shape, so there is no one shape to fix the file at.")
        repaired, changes = self._repaired(self._dynamic, limit)
        if self._dynamic and _shapes_of(repaired.inputs) == _shapes_of(self.model.inputs):
            raise NotMade("Its dynamic dimensions cannot be fixed.")
        return repaired, changes

    def _source(self, recipe: Recipe, limit: float | None) -> tuple[Model, list[str]]:
        """Return the model that a conversion starts from, which is the repaired one if any, and its changes."""
        if recipe.fixed and self._dynamic:
            return self._fixed(limit)
        try:
            return self._repaired(False, limit)
        except NotMade:
            return self._repairs.setdefault(False, (self.model, []))

    def _layers(self, recipe: Recipe, source: Model) -> list[str] | None:
        if not recipe.part and not recipe.in_float:
            return None
        if source.path not in self._nodes:
            self._nodes[source.path] = [node for node in read_graph(source).nodes if node.outputs]
        nodes = self._nodes[source.path]
        chosen = sorted(operators_in(recipe.part, nodes)) if recipe.part else range(len(nodes))
        return [nodes[k].outputs[0] for k in chosen if nodes[k].outputs[0] not in recipe.in_float]

    def _described(self, model: Model) -> dict[str, Any]:
        inputs = [
            {"name": t.name, "tensor": t.tensor, "dtype": t.dtype, "shape": shape}
            for t, shape in zip(model.inputs, self._shapes, strict=True)
        ]
        path = os.path.abspath(model.path)
        return {"path": path, "signature": model.signature, "subgraph": model.subgraph, "inputs": inputs}

    @cached_property
    def _samples(self) -> tuple[str, str]:
        """The calibration file, and the hash of its values."""
        if (feed := self.calibration) is None:
            raise NotMade("There are no samples to calibrate on.")
        digest = hashlib.sha256()

        def arrays() -> Iterator[tuple[str, Array]]:
            for sample in range(feed.count):
                self.progress("Reading the samples to calibrate on", sample / feed.count)
                for k, value in enumerate(self._adapt(feed.sample(sample)[0])):
                    digest.update(str(value.shape).encode())
                    digest.update(value.tobytes())
                    yield f"{sample}/{k}", value

        path = Path(self._held.enter_context(scratch.folder()), "calibration.npz")
        with store.writing(path):
            store.write_arrays(path, arrays(), compressed=False)
        return str(path), digest.hexdigest()
