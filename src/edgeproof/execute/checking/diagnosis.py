"""The pass that looks for the known causes of wrong answers."""

import re
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import numpy as np
from msgspec.structs import replace

from edgeproof.checks import layers, values
from edgeproof.checks.comparison import SAME_PRECISION_DB
from edgeproof.checks.event_index import EventIndex
from edgeproof.checks.layers import BothSides, Clipped, Coarse, find_clipping, find_coarseness
from edgeproof.checks.pairing import pair_outputs, paired
from edgeproof.checks.values import Array, Outputs
from edgeproof.checks.verdict import judge_row
from edgeproof.errors import listing, sample_title
from edgeproof.execute.batch import Batch
from edgeproof.execute.context import Context
from edgeproof.formats.base import Layer, format_of
from edgeproof.formats.description import Model
from edgeproof.formats.graph import Quantization
from edgeproof.formats.read import read_graph
from edgeproof.inputs.generated import nudged
from edgeproof.inputs.image_to_tensor import dequantize
from edgeproof.notes import Note
from edgeproof.planning.routes import device_of
from edgeproof.schema.plan import Route
from edgeproof.schema.record import Located, Opened, Referenced, Tasked
from edgeproof.schema.result import Divergence, LayerError
from edgeproof.worker import scratch

# What the passes that explain a result have in common: the record so far, and a look inside a model.

WORST_SAMPLES = 3


class NoLayers(Exception):
    """The layers could not be looked at; the text says why."""


class Investigation:
    def __init__(self, context: Context, event_index: EventIndex) -> None:
        self.context, self.group = context, context.group
        self.event_index = event_index
        self.doing = f"Looking into {self.group.name}"

    def reference(self, variant: int) -> Route:
        found = self.event_index.last(Referenced, group=self.group.number, variant=variant)
        if found is None or found.route is None:
            raise NoLayers("There is no reference.")
        return found.route

    def worst_samples(self, kind: str, subject: int, count: int = WORST_SAMPLES) -> Batch:
        seen = self.event_index.observations(self.group.number, kind, subject)
        shares = [np.array(each.noise) / (sum(each.signal) or 1) for each in seen.outputs.values()]
        order = np.argsort(-np.sum(shares, axis=0), kind="stable") if shares else [0]
        return Batch(self.context, [seen.samples[k] if seen.samples else 0 for k in order[:count]])

    def outputs(self, batch: Batch, key: str) -> list[Outputs]:
        outputs = batch.outputs(key)
        if outputs is None:
            raise NoLayers(batch.failures[key]["message"])
        return outputs

    @contextmanager
    def exposed(self, variant: int) -> Iterator[tuple[Model, list[Layer]]]:
        """Yield a temporary copy of the variant whose outputs are its layers, and those layers."""
        model = self.group.models[variant]
        if model.compiled_for:
            raise NoLayers("A compiled file hides them.")
        with scratch.folder() as folder:
            copy = Path(folder, Path(model.path).name)
            try:
                found = format_of(model).expose(model, copy)
            except (ValueError, LookupError, OSError) as error:
                raise NoLayers(f"The file could not be copied with its layers exposed: {error}.") from None
            if not found:
                raise NoLayers("It has none with real values.")
            yield replace(model, path=str(copy), outputs=[layer.tensor for layer in found]), found


# The pass that finds the layer where a failing candidate first diverges.


class Locator(Investigation):
    def locate(self, row: int, at_runtime: bool, badly_scaled: Collection[str] = ()) -> None:
        """Record the layer where a row first diverges.

        `badly_scaled` names the tensors behind outputs whose scale is known to be at fault.
        """
        variant = self.group.candidates[row].variant
        divergence = self._against_same_file(row) if at_runtime else self._against_baseline(variant)
        # Where a step ruins only a layer's small values, its large ones keep the SNR high.
        by_scale = None if divergence.first else next((e for e in divergence.layers if e.tensor in badly_scaled), None)
        divergence = replace(divergence, first=divergence.first or by_scale)
        self.context.writer.add(Located(row, divergence))
        if first := divergence.first:
            evidence = "whose scale does not fit its values" if by_scale else f"with an SNR of {first.snr_db:.1f} dB"
            message = (
                f"It first diverges from {divergence.against} at operator {first.operator}, {first.type} "
                f"({first.short_name}), {evidence}."
            )
            self.context.note(row, Note("first-divergence", message))
        else:
            message = "No single layer stands out. Exposing the layers can also undo the fused kernel that is at fault."
            self.context.note(row, Note("not-located", message))

    def _against_same_file(self, row: int) -> Divergence:
        candidate, opened = self.group.candidates[row], self.event_index.last(Opened, row=row)
        variant, batch = candidate.variant, self.worst_samples("runtime", row)
        model, inputs = self.group.models[variant], batch.inputs(variant)
        precision = values.coarsest(model.precision, opened.placement.precision if opened else None)
        rng = np.random.default_rng(self.group.plan.seed)
        with self.exposed(variant) as (copy, found):
            batch.queue("own", variant, candidate.route, inputs, copy, on_trial=True)
            batch.queue("trusted", variant, self.reference(variant), inputs, copy)
            if precision == "int":
                batch.queue(
                    "nudged", variant, self.reference(variant), [nudged(i, model.inputs, rng) for i in inputs], copy
                )
            batch.send(self.doing)
        own, trusted, moved = self.outputs(batch, "own"), self.outputs(batch, "trusted"), batch.outputs("nudged")
        curve = [
            LayerError(
                layer.operator,
                layer.type,
                layer.name,
                _snr(trusted, own, name),
                (moved and _snr(trusted, moved, name)) or None,
            )
            for layer in found
            if _is_real(trusted[0], name := layer.tensor.name)
        ]
        limit = values.SAME_FILE_DB[precision]
        if layers.first_below(curve, limit) is None:
            curve = self._bisect(
                row, batch, [each for each in found if _is_real(trusted[0], each.tensor.name)], curve, limit
            )
        first = layers.first_below(curve, limit)
        return Divergence("trusted kernels", None if first is None else curve[first], curve)

    def _bisect(
        self, row: int, batch: Batch, found: list[Layer], flat: list[LayerError], limit: float
    ) -> list[LayerError]:
        """Find the faulty layer by bisection, cutting the model after one layer at a time.

        This is for when exposing all layers has undone the kernel at fault.
        """
        candidate, probed = self.group.candidates[row], {}
        variant, low, high = candidate.variant, 0, len(found)
        model = self.group.models[variant]
        while low < high:
            middle = (low + high) // 2
            with scratch.folder() as folder:
                cut = format_of(model).cut_after(model, found[middle], Path(folder, "cut" + Path(model.path).suffix))
                if cut is None:
                    return flat
                batch.queue("own", variant, candidate.route, batch.inputs(variant), cut, on_trial=True)
                batch.queue("trusted", variant, self.reference(variant), batch.inputs(variant), cut)
                batch.send(self.doing)
            snr = _snr(self.outputs(batch, "trusted"), self.outputs(batch, "own"), found[middle].tensor.name)
            probed[middle] = replace(flat[middle], snr_db=snr)
            low, high = (middle + 1, high) if layers.first_below([probed[middle]], limit) is None else (low, middle)
        return [probed[position] for position in sorted(probed)]

    def _against_baseline(self, variant: int) -> Divergence:
        batch, models = self.worst_samples("precision", variant), self.group.models
        with self.exposed(0) as (baseline, _), self.exposed(variant) as (copy, found):
            batch.queue("baseline", 0, self.reference(0), batch.inputs(0), baseline)
            batch.queue("variant", variant, self.reference(variant), batch.inputs(variant), copy)
            batch.send(self.doing)
        expected, own = self.outputs(batch, "baseline"), self.outputs(batch, "variant")
        pairs = layers.pair_layers(
            *({k: v for k, v in each[0].items() if _is_real(each[0], k)} for each in (expected, own))
        )
        right = {name: [each[theirs] for each in expected] for name, theirs in pairs.items()}
        for position, tensor in enumerate(models[variant].inputs):
            right[tensor.tensor] = [dequantize(each[position], tensor) for each in batch.inputs(variant)]
        _share_across_quantizers(found, right)
        curve = [
            LayerError(layer.operator, layer.type, layer.name, layers.layer_snr(right[name], [o[name] for o in own]))
            for layer in found
            if (name := layer.tensor.name) in right
        ]
        alike = models[0].precision == models[variant].precision
        first = layers.first_below(curve, SAME_PRECISION_DB) if alike else layers.first_step(curve)
        return Divergence(Path(models[0].path).name, None if first is None else curve[first], curve)


def _share_across_quantizers(found: list[Layer], right: dict[str, list[Array]]) -> None:
    """Give the tensors before and after a QUANTIZE the same expected values: a float model has one for both."""
    for layer in found:
        if layer.source in right:
            right.setdefault(layer.tensor.name, right[layer.source])
        elif layer.source and layer.tensor.name in right:
            right[layer.source] = right[layer.tensor.name]


def _is_real(outputs: Outputs, name: str) -> bool:
    return outputs[name].size > 0 and (outputs[name].dtype.kind == "f" or outputs[name].dtype == np.int32)


def _snr(expected: list[Outputs], found: list[Outputs], name: str) -> float:
    return layers.layer_snr((each[name] for each in expected), (each[name] for each in found))


# The pass that looks for a variant's outputs whose scale is too coarse or clips.

SAMPLES = 16


@dataclass(frozen=True)
class ScaleFault:
    # The inner tensor whose values the output carries.
    tensor: str
    note: Note


class OutputScales(Investigation):
    def faults(self, variant: int) -> list[ScaleFault]:
        baseline, model = self.group.models[0], self.group.models[variant]
        # What a model makes of generated data says nothing of the range that it needs.
        if self.group.feed.generated or model.compiled_for:
            return []
        graph = read_graph(model)
        quantized = {t.name: scale for t in model.outputs if (scale := graph.quantization_of(t.tensor))}
        if not quantized:
            return []
        batch = self.worst_samples("precision", variant, SAMPLES)
        try:
            batch.queue("baseline's outputs", 0, self.reference(0), batch.inputs(0))
            batch.queue("variant's outputs", variant, self.reference(variant), batch.inputs(variant))
            batch.send(self.doing)
            expected, own = self.outputs(batch, "baseline's outputs"), self.outputs(batch, "variant's outputs")
        except NoLayers:
            return []
        tasked = self.event_index.last(Tasked, group=self.group.number, variant=0)
        faults = []
        for pair in pair_outputs(baseline, model, expected, own).pairs:
            name, sides = pair.variant.name, BothSides(pair.baseline.name, expected, [paired([pair], o) for o in own])
            sizes = ((e[sides.name].size, f[sides.name].size) for e, f in zip(expected, sides.found, strict=True))
            if name not in quantized or any(ours != theirs for ours, theirs in sizes):
                continue
            tensor, quantization = graph.origin(pair.variant.tensor), quantized[name]
            if clipped := find_clipping(sides, quantization):
                faults.append(ScaleFault(tensor, _clipping_note(name, quantization, clipped)))
            elif coarse := find_coarseness(sides, quantization.step):
                detects = tasked is not None and tasked.task == "detection"
                faults.append(ScaleFault(tensor, _coarseness_note(name, quantization.step, coarse, detects)))
        return faults


def _clipping_note(output: str, quantization: Quantization, clipped: Clipped) -> Note:
    message = (
        f"The output {output} is clipped: its scale holds {quantization.low:.4g} to {quantization.high:.4g}, but the "
        f"baseline gives {clipped.low:.4g} to {clipped.high:.4g}, with {100 * clipped.share:.3g}% of the values "
        "outside on the samples that differ most. Calibrate again on samples like these, or keep the last layer in "
        "float."
    )
    return Note("output-clipped", message)


def _coarseness_note(output: str, step: float, coarse: Coarse, detects: bool) -> Note:
    if not coarse.columns:
        message = (
            f"The output {output} has a step of {step:.4g}, but the baseline's values span only {coarse.spread:.3g}. "
            "Calibrate again on samples like these, without outliers, or keep the last layer in float."
        )
    elif detects and coarse.are_scores:
        message = (
            f"Boxes and scores share an output step of {step:.4g} in {output}, but the scores span only "
            f"{coarse.spread:.3g}. Export the boxes normalized to 0..1 or as an output of their own, or keep the "
            "operator that joins them in float."
        )
    else:
        message = (
            f"Large and small values share an output step of {step:.4g} in {output}, but those at "
            f"{listing(map(str, coarse.columns))} of axis {coarse.axis} span only {coarse.spread:.3g}. Give them an "
            "output of their own, scale the columns alike, or keep the last layer in float."
        )
    return Note("output-step-coarse", message)


OVERFLOW_SAMPLES = 8
FP16_MAX = 65504
# Attention masks are made of the lowest number on purpose.
MASKING = ("Where", "Expand", "Cast", "Add", "Sub", "Unsqueeze", "Reshape", "Slice", "SELECT", "SELECT_V2", "ADD")
CURE_SAMPLES = 8
# The gain in SNR that counts as a cure. fp32 gains far more where 16-bit floats are the whole cause.
SAFE_INT8_DB, FP32_DB = 3, 20


class Diagnosis(Investigation):
    def run(self) -> None:
        for variant in sorted({candidate.variant for candidate in self.context.alive.values()}):
            self._fp16_overflow(variant)
        scale_faults = cache(OutputScales(self.context, self.event_index).faults)
        for row in self.context.alive:
            checks, variant = judge_row(self.event_index, row).checks, self.group.candidates[row].variant
            failed = [name for name, check in checks.made.items() if check.verdict == "fail" and name != "offload"]
            # A cost above the limit can be the doing of the runtime or of the file.
            doubted = {name for name, check in checks.made.items() if check.verdict != "pass"}
            if "runtime" in failed or ("accuracy" in doubted and "precision" not in doubted):
                self._lossy_int8_kernels(row)
                self._narrow_floats(row)
            faults = scale_faults(variant) if checks.precision and doubted & {"precision", "accuracy"} else []
            for fault in faults:
                self.context.note(row, fault.note)
            if failed and self.group.plan.checking.locate:
                at_runtime = "precision" not in failed and ("runtime" in failed or not variant)
                badly_scaled = [] if at_runtime else [fault.tensor for fault in faults]
                try:
                    Locator(self.context, self.event_index).locate(row, at_runtime, badly_scaled)
                except NoLayers as error:
                    self.context.note(row, Note("not-located", f"Its layers could not be compared. {error}"))

    def _lossy_int8_kernels(self, row: int) -> None:
        """Note int8 saturation or dynamic quantization as the cause, if safe_int8=1 fixes the worst samples."""
        candidate, opened = self.group.candidates[row], self.event_index.last(Opened, row=row)
        route, stored = candidate.route, self.group.models[candidate.variant].precision
        if not opened or "safe_int8" not in device_of(route).options or route.options.get("safe_int8") == "1":
            return
        cure = f"It goes away with --on {route.runtime}:{route.device},safe_int8=1."
        # What an accelerator leaves to the CPU saturates too.
        in_int8 = "int8" in opened.placement.kernels or (opened.placement.left_over and "int8" in stored)
        only_weights = re.search(r"int\d+-weights", stored) and not (in_int8 and "int8" in stored.split("+"))
        if in_int8 and self.event_index.header.machine_of(self.group.number).saturates_int8:
            cause = "The cause is int8 saturation: on a CPU without VNNI, this runtime's sums overflow 16 bits."
            note = Note("int8-saturation", f"{cause} {cure} Weights quantized to 7 bits avoid it too.")
        elif route.runtime == "openvino" and only_weights:
            cause = "OpenVINO rounds the inputs of integer weights to 8 bits."
            note = Note("dynamic-quantization", f"{cause} That is the cause. {cure}")
        else:
            return
        if self._is_cured_by(row, {"safe_int8": "1"}, SAFE_INT8_DB):
            self.context.note(row, note)

    def _narrow_floats(self, row: int) -> None:
        """Note the runtime's fp16 or bf16 as the cause, if precision=f32 fixes the worst samples."""
        route, opened = self.group.candidates[row].route, self.event_index.last(Opened, row=row)
        narrow = [each for each in ("fp16", "bf16") if opened and each in opened.placement.kernels]
        if not narrow or "precision" not in device_of(route).options or route.options.get("precision") == "f32":
            return
        if self._is_cured_by(row, {"precision": "f32"}, FP32_DB):
            cure = f"It goes away with --on {route.runtime}:{route.device},precision=f32."
            self.context.note(row, Note("narrow-floats", f"The cause is rounding to {listing(narrow)}. {cure}"))

    def _is_cured_by(self, row: int, cure: dict[str, str], least_db: float) -> bool:
        route, variant = self.group.candidates[row].route, self.group.candidates[row].variant
        reference = self.event_index.last(Referenced, group=self.group.number, variant=variant)
        if not (reference and reference.route):
            return False
        # safe_int8 takes no effect at a lower level of optimization.
        options = {key: value for key, value in route.options.items() if key != "optimize"}
        routes = {
            "own": route,
            "cured": replace(route, options=options | cure),
            "trusted": reference.route,
        }
        batch = self.worst_samples("runtime", row, CURE_SAMPLES)
        for key, each in routes.items():
            batch.queue(key, variant, each, batch.inputs(variant), on_trial=key != "trusted")
        batch.send(self.doing)
        own, cured, trusted = map(batch.outputs, routes)
        return bool(own and cured and trusted and _lowest_snr(trusted, cured) > _lowest_snr(trusted, own) + least_db)

    def _fp16_overflow(self, variant: int) -> None:
        """Note the first layer that overflows fp16.

        A CPU computes most fp16 files in fp32, and so hides what an fp16 accelerator would do.
        """
        rows = [row for row, candidate in self.context.alive.items() if candidate.variant == variant]
        halved = [r for r in rows for o in self.event_index.all(Opened, row=r) if "fp16" in o.placement.kernels]
        stored = self.group.models[variant].precision
        rows = rows if "fp16" in stored or (self.group.plan.checking.locate and stored == "fp32") else halved
        try:
            message = self._first_overflow(variant) if rows else None
        except NoLayers:
            return
        if message:
            for row in rows:
                self.context.note(row, Note("fp16-overflow", message))

    def _first_overflow(self, variant: int) -> str | None:
        count, route = self.group.feed.count, self.reference(variant)
        samples = list(range(0, count, -(-count // OVERFLOW_SAMPLES)))
        with self.exposed(variant) as (copy, found):
            # One sample at a time: all layers of a large model take much memory.
            for sample in samples:
                batch = Batch(self.context, [sample], more=sample != samples[-1])
                batch.queue(f"overflow {variant}", variant, route, batch.inputs(variant), copy)
                batch.send(self.doing, sample / count, 0)
                (outputs,) = self.outputs(batch, f"overflow {variant}")
                for layer in found:
                    values = outputs[layer.tensor.name]
                    signed = values if layer.type in MASKING or values.dtype.kind != "f" else np.abs(values)
                    if values.dtype.kind == "f" and (signed > FP16_MAX).any():
                        return (
                            f"{layer.type} {layer.name} exceeds {FP16_MAX}, the largest fp16 number, on "
                            f"{sample_title(self.group.feed.name(sample))}. A CPU may hide that by computing in fp32, "
                            "but true fp16 gives wrong answers. Keep that layer in fp32, or scale its input down."
                        )
        return None


def _lowest_snr(expected: list[Outputs], found: list[Outputs]) -> float:
    return min(
        layers.layer_snr((each[name] for each in expected), (each[name] for each in found)) for name in expected[0]
    )
