"""Converts an ONNX file to another format, and trusts no converter: each file is run and held against its source.

Where one is wrong, the model is bisected for the first operator at fault, which is rewritten if an equal form is known.
"""

import hashlib
import math
import re
import shutil
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import cached_property
from itertools import count, permutations
from pathlib import Path
from typing import Any

import msgspec
import numpy as np

from edgeproof.checks.layers import layer_snr
from edgeproof.checks.values import SAME_FILE_DB, Outputs, coarsest
from edgeproof.errors import Refusal
from edgeproof.formats.base import format_named, format_of
from edgeproof.formats.description import Model
from edgeproof.formats.read import copy_side_files, read_model
from edgeproof.inputs.slots import Array, Port, image_layout, make_slots
from edgeproof.progress import Progress
from edgeproof.schema import store
from edgeproof.variants import cache
from edgeproof.variants.converter import ENVIRONMENTS, Converter, ConverterCrashed, NoTime, NotMade
from edgeproof.worker import scratch

# Runs a file on its own runtime, in a worker. It raises NotMade.
Run = Callable[[Model, Sequence[Sequence[Array]]], list[Outputs]]
# A sample's tensors, by the names of the source's inputs.
Sample = dict[str, Array]

# The formats whose files are made for one shape of the inputs.
FIXED = ("tflite", "ncnn")
MENDED, MATCHES = "mended.onnx", "outputs.json"
MOST_REWRITES = 16
# Rounding can change what these pick, so after them only the task's own comparison can tell right from wrong.
JUMPING = (
    *("ArgMax", "ArgMin", "TopK", "NonMaxSuppression", "NonZero", "Greater", "GreaterOrEqual", "Less", "LessOrEqual"),
    *("QuantizeLinear", "DynamicQuantizeLinear"),
)
# An output that is all but zero has no SNR to speak of.
NEGLIGIBLE = 1e-6


class Match(msgspec.Struct, frozen=True):
    """The source's output that a converted file's output holds, and the transposition that gives the source's."""

    source: str
    order: tuple[int, ...]


@dataclass(frozen=True)
class Converted:
    model: Model
    changes: list[str]
    # The ONNX file that the converter got.
    hub: Model
    # By the file's outputs. Those that the samples could not settle are left out.
    matches: dict[str, Match]


@dataclass(frozen=True)
class Fault:
    # As the end of a sentence about the converter, and what it or the runtime said.
    words: str
    said: str = ""
    # Whether the file ran, and gave other values.
    ran: bool = False

    def __str__(self) -> str:
        said = re.sub(r"^The (converter crashed\.|runtime refused the model:) | See instructions:.*", "", self.said)
        return f"{self.words} ({said.rstrip('.')[:200]})" if said else self.words


@dataclass(frozen=True)
class Culprit:
    kind: str
    name: str
    fault: Fault


@dataclass(frozen=True)
class Rewrite:
    culprit: Culprit
    before: Model
    after: Model
    words: str
    # The names of the nodes that it added, and the rules that have been tried up to it.
    nodes: list[str]
    tried: list[str]


class Conversion:
    """Converts one ONNX model. `samples` gives a few of the user's, on which each file must give the model's values."""

    def __init__(
        self, model: Callable[[], Model], samples: Callable[[], list[Sample]], run: Run, progress: Progress
    ) -> None:
        self._get_model, self._get_samples, self._run, self._progress = model, samples, run, progress
        self._held, self._numbers, self._deadline = ExitStack(), count(), math.inf
        self._tools: dict[str, Converter] = {}

    @property
    def _model(self) -> Model:
        return self._get_model()

    @cached_property
    def _samples(self) -> list[Sample]:
        return self._get_samples()

    def close(self) -> None:
        self._held.close()

    def tool(self, name: str) -> Converter:
        if name not in self._tools:
            self._tools[name] = self._held.enter_context(Converter(name, self._progress))
        return self._tools[name]

    def proven(self, target: str, name: str, limit: float | None) -> Converted:
        """Return the model in the target format, in a file of this name. Raises NotMade, which names the operator."""
        self._deadline = time.monotonic() + (math.inf if limit is None else limit)
        hub, changes = self._portable(target in FIXED)
        digest = hashlib.sha256(b"".join(value.tobytes() for each in self._samples for value in each.values()))
        made_from = {"sha256": list(hub.hashes.values()), "to": target, "proven_on": digest.hexdigest()}
        path, more = cache.obtain(made_from, name, lambda out: self._convert_and_mend(hub, target, out))
        assert path is not None
        hub = read_model(mended) if (mended := path.with_name(MENDED)).exists() else hub
        matches = msgspec.json.decode(path.with_name(MATCHES).read_bytes(), type=dict[str, Match])
        return Converted(read_model(path), [*changes, *more], hub, matches)

    def unproven(self, hub: Model, target: str, name: str, half: bool, limit: float | None) -> Path:
        """Convert to a lower precision, or a file that has one. Only the checks of a run can judge that."""
        self._deadline = time.monotonic() + (math.inf if limit is None else limit)
        made_from = {"sha256": list(hub.hashes.values()), "to": target, "half": half}
        return cache.obtain_file(made_from, name, lambda out: self._convert(hub, target, out, half))

    def _call(self, tool: str, doing: str, function: str, **arguments: object) -> Any:
        left = self._deadline - time.monotonic()
        return self.tool(tool).call(doing, function, left if left < math.inf else None, **arguments)

    def _described(self, model: Model) -> dict[str, Any]:
        inputs = []
        for tensor in model.inputs:
            shape = self._samples[0][tensor.name].shape
            is_image = (layout := image_layout(shape, "onnx")) is not None and layout.axes == "NCHW"
            inputs.append({"tensor": tensor.tensor, "dtype": tensor.dtype, "shape": shape, "is_image": is_image})
        return {"path": str(Path(model.path).absolute()), "inputs": inputs, "outputs": [t.name for t in model.outputs]}

    def _portable(self, fixed: bool) -> tuple[Model, list[str]]:
        described, doing = self._described(self._model), f"Preparing {Path(self._model.path).name}"

        def make(out: Path) -> list[str]:
            return list(self._call("for_onnx", doing, "make_portable", model=described, out=str(out), fix_shapes=fixed))

        shapes = [each["shape"] for each in described["inputs"]] if fixed else None
        made_from = {"sha256": list(self._model.hashes.values()), "portable": True, "shapes": shapes}
        path, changes = cache.obtain(made_from, "portable.onnx", make)
        assert path is not None
        return read_model(path), changes

    def _convert(self, hub: Model, target: str, out: Path, half: bool = False, doing: str = "") -> None:
        doing = doing or f"Converting to {format_named(target).title}"
        self._call(f"to_{target}", doing, "convert", model=self._described(hub), out=str(out), half=half)

    def _convert_and_mend(self, portable: Model, target: str, out: Path) -> list[str]:
        converter, hub, rewrites = ENVIRONMENTS[f"to_{target}"], portable, list[Rewrite]()
        # The prepared model is in fp32, so it is a stricter judge of a converter than its source may be.
        expected, draws = self._outputs(hub), bool(format_of(hub).random_operators(hub).types)
        for attempt in count():
            if not isinstance(found := self._attempt(hub, target, out, expected), Fault) or (draws and found.ran):
                break
            culprit = self._first_fault(hub, target, found)
            if culprit.fault.ran and culprit.kind in JUMPING:
                break
            if isinstance(mended := self._rewritten(hub, culprit, rewrites), Culprit) or attempt == MOST_REWRITES:
                culprit = mended if isinstance(mended, Culprit) else culprit
                raise NotMade(
                    f"The first operator at fault is {culprit.kind} ({culprit.name}): with it, {converter.package} "
                    f"{culprit.fault}. Export the model without that operator, or use another format."
                )
            rewrites, hub = mended, mended[-1].after
            if not draws and _matched(expected, self._outputs(hub, most=1), _least_snr(hub)) is None:
                raise NotMade(f"The model's own values changed when edgeproof {rewrites[-1].words}.")
        if rewrites:
            shutil.copyfile(hub.path, out.with_name(MENDED))
            copy_side_files(Path(hub.path), "onnx", out.parent)
        out.with_name(MATCHES).write_bytes(msgspec.json.encode({} if isinstance(found, Fault) else found))
        changes = [f"{each.words}, with which {converter.package} {each.culprit.fault.words}" for each in rewrites]
        return [*changes, f"converted by {converter.package} {converter.version}"]

    def _rewritten(self, hub: Model, culprit: Culprit, earlier: list[Rewrite]) -> list[Rewrite] | Culprit:
        """Return the rewrites with one more for the culprit, or else the source's operator for which no form is left.

        If the culprit came from an earlier rewrite, that one is replaced.
        """
        tried, path = earlier[-1].tried if earlier else [], self._scratch()
        if (origin := next((k for k, each in enumerate(earlier) if culprit.name in each.nodes), None)) is not None:
            undone, earlier = earlier[origin], earlier[:origin]
            hub, culprit, tried = undone.before, undone.culprit, undone.tried
        arguments = {"path": hub.path, "name": culprit.name, "tried": tried, "samples": self._saved, "out": str(path)}
        if not (change := self._call("for_onnx", f"Rewriting {culprit.kind}", "rewrite", **arguments)):
            return culprit
        rewrite = Rewrite(culprit, hub, read_model(path), change["words"], change["nodes"], [*tried, change["rule"]])
        return [*earlier, rewrite]

    def _attempt(
        self, hub: Model, target: str, out: Path, expected: list[Outputs], doing: str = ""
    ) -> dict[str, Match] | Fault:
        """Convert and run. Return which output is which, or what is wrong."""
        step = "fails"
        try:
            self._convert(hub, target, out, doing=doing)
            step = "writes a file that does not run"
            found = self._outputs(read_model(out), hub, len(expected))
        except NoTime:
            raise
        except ConverterCrashed as crash:
            return Fault("crashes", str(crash))
        except (NotMade, Refusal) as error:
            if isinstance(error, Refusal) and step == "fails":  # Its environment could not be made.
                raise
            said = error.problem if isinstance(error, Refusal) else str(error)
            return Fault(step, said.replace(str(out), out.name))
        matches = _matched(expected, found, _least_snr(hub))
        return Fault("writes a file that gives wrong values", ran=True) if matches is None else matches

    def _first_fault(self, hub: Model, target: str, whole: Fault) -> Culprit:
        """Return the operator with which a conversion of the model's start goes wrong."""
        operators = self._call("for_onnx", "Reading the operators", "operators", path=hub.path)
        if not operators:
            raise NotMade(f"The converter {whole}.")
        right, wrong, fault = 0, len(operators), whole
        while wrong - right > 1:
            middle, start = (right + wrong) // 2, self._scratch()
            doing = f"Looking for the operator that does not convert, among {wrong - right}"
            self._call("for_onnx", doing, "cut", path=hub.path, count=middle, samples=self._saved, out=str(start))
            part, out = read_model(start), start.with_name("part" + format_named(target).suffixes[0])
            if isinstance(found := self._attempt(part, target, out, self._outputs(part, most=2), doing), Fault):
                wrong, fault = middle, found
            else:
                right = middle
            shutil.rmtree(start.parent, ignore_errors=True)
        kind, name = operators[wrong - 1]
        return Culprit(kind, name, fault)

    def _outputs(self, model: Model, source: Model | None = None, most: int | None = None) -> list[Outputs]:
        """Run the samples through a file, which takes them as it would in a run beside `source`."""
        return self._run(model, [adapted(each, source or model, model) for each in self._samples[:most]])

    @cached_property
    def _folder(self) -> Path:
        return Path(self._held.enter_context(scratch.folder()))

    def _scratch(self) -> Path:
        (folder := self._folder / str(next(self._numbers))).mkdir()
        return folder / MENDED

    @cached_property
    def _saved(self) -> str:
        """The first sample, as a file for the tools."""
        values = [each.astype(np.float32) if each.dtype == np.float16 else each for each in self._samples[0].values()]
        with store.writing(path := self._folder / "sample.npz"):
            store.write_arrays(path, {f"0/{k}": each for k, each in enumerate(values)}, compressed=False)
        return str(path)


def paired_inputs(source: Model, model: Model, shapes: dict[str, tuple[int, ...]]) -> list[tuple[Port, Port]]:
    """Return each of a converted model's inputs, in its order, after the source's input that it stands for."""
    slots = make_slots([source, model], {tensor.name: shapes[tensor.name] for tensor in source.inputs})
    return sorted(((s.baseline, s.ports[1]) for s in slots), key=lambda pair: model.inputs.index(pair[1].tensor))


def adapted(sample: Sample, source: Model, model: Model) -> list[Array]:
    """Return a sample of the source in a float model's order, layouts and types."""
    values = []
    for theirs, own in paired_inputs(source, model, {name: value.shape for name, value in sample.items()}):
        if own.open or (order := theirs.order_to(own)) is None:
            raise NotMade(f"its input {own.tensor.name} is {own.tensor.shape_text}, not {theirs.tensor.shape_text}")
        value = sample[theirs.tensor.name].transpose(order).reshape(own.sizes)
        values.append(value if own.tensor.dtype == "string" else np.asarray(value, own.tensor.dtype, order="C"))
    return values


def _least_snr(model: Model) -> float:
    return SAME_FILE_DB[coarsest(model.precision)]


def _matched(expected: list[Outputs], found: list[Outputs], least_snr: float) -> dict[str, Match] | None:
    """Return, by each found output, the expected one whose values it has in some layout. None if one has no match."""
    matches: dict[str, Match] = {}
    for name in expected[0]:
        right = [each[name] for each in expected[: len(found)]]
        fitting = (
            (other, Match(name, order))
            for other in sorted(found[0].keys() - matches.keys(), key=lambda other: (other != name, other))
            for order in _orders(right[0], found[0][other])
            if _agree(right, [each[other].transpose(order) for each in found], least_snr)
        )
        if (match := next(fitting, None)) is None:
            return None
        matches[match[0]] = match[1]
    return matches


def _orders(like: Array, value: Array) -> Iterator[tuple[int, ...]]:
    """Yield the transpositions that give a value the shape of `like`, but for axes of size 1. The identity is first."""
    wanted = [size for size in like.shape if size != 1]
    for order in permutations(range(value.ndim)) if value.size == like.size else ():
        if [value.shape[axis] for axis in order if value.shape[axis] != 1] == wanted:
            yield order


def _agree(expected: list[Array], found: list[Array], least_snr: float) -> bool:
    for right, value in zip(expected, found, strict=True):
        if right.size != value.size:
            return False
        value = value.reshape(right.shape)
        if right.dtype.kind != "f":
            same = np.array_equal(right, value)
        else:
            same = np.allclose(right, value, 0, NEGLIGIBLE) or layer_snr([right], [value.astype(float)]) >= least_snr
        if not same:
            return False
    return True
