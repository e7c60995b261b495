"""Passes that explain: the known causes of a failure, and the layer where it starts."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
from msgspec.structs import replace

from edgeproof.analysis import closeness, layers
from edgeproof.analysis.agreement import SAME_PRECISION_DB
from edgeproof.analysis.difference import Outputs
from edgeproof.analysis.ledger import Ledger
from edgeproof.analysis.verdicts import judge_row
from edgeproof.execute.batch import Batch
from edgeproof.execute.context import Context
from edgeproof.inputs.nudge import nudged
from edgeproof.models.description import Model
from edgeproof.models.exposed import Layer, expose
from edgeproof.plan import Route
from edgeproof.record import Located, Opened, Referenced
from edgeproof.result import Divergence, LayerError, Note
from edgeproof.store import read_record

WORST_SAMPLES = 3
OVERFLOW_SAMPLES = 8
FP16_MAX = 65504
# Attention masks are made of the lowest number on purpose.
MASKING = ("Where", "Expand", "Cast", "Add", "Sub", "Unsqueeze", "Reshape", "Slice", "SELECT", "SELECT_V2", "ADD")
CURE_SAMPLES, CURED_DB = 8, 3


class NoLayers(Exception):
    """The layers could not be looked at; the text says why."""


class Diagnosis:
    def __init__(self, context: Context) -> None:
        self.context, self.group = context, context.group
        self.ledger = Ledger(read_record(context.writer.folder))
        self.doing = f"Looking into {self.group.name}"

    def run(self) -> None:
        for variant in sorted({candidate.variant for candidate in self.context.alive.values()}):
            self._fp16_overflow(variant)
        for row in self.context.alive:
            checks = judge_row(self.ledger, row).checks
            failed = [name for name, check in checks.made.items() if check.verdict == "fail"]
            if "runtime" in failed:
                self._int8_saturation(row)
            if failed and self.group.plan.checking.locate:
                try:
                    self._locate(row, at_runtime=failed[0] == "runtime" or not self.group.candidates[row].variant)
                except NoLayers as error:
                    self.context.note(row, Note("not-located", f"Its layers could not be compared. {error}"))

    def _reference(self, variant: int) -> Route:
        found = self.ledger.last(Referenced, group=self.group.number, variant=variant)
        if found is None or found.route is None:
            raise NoLayers("There is no reference.")
        return found.route

    def _worst_samples(self, kind: str, subject: int, count: int = WORST_SAMPLES) -> Batch:
        seen = self.ledger.observations(self.group.number, kind, subject)
        shares = [np.array(each.noise) / (sum(each.signal) or 1) for each in seen.outputs.values()]
        order = np.argsort(-np.sum(shares, axis=0), kind="stable") if shares else [0]
        return Batch(self.context, [seen.samples[k] if seen.samples else 0 for k in order[:count]])

    def _outputs(self, batch: Batch, key: str) -> list[Outputs]:
        outputs = batch.outputs(key)
        if outputs is None:
            raise NoLayers(batch.replies[key]["message"])
        return outputs

    def _int8_saturation(self, row: int) -> None:
        """Named only where the runtime's own switch against it cures the samples that went most wrong."""
        candidate, opened = self.group.candidates[row], self.ledger.last(Opened, row=row)
        route, variant = candidate.route, candidate.variant
        prone = route.runtime in ("ort", "openvino") and route.device == "cpu" and route.options.get("safe_int8") != "1"
        reference = self.ledger.last(Referenced, group=self.group.number, variant=variant)
        if not (prone and opened and "int8" in opened.placement.kernels and reference and reference.route):
            return
        if not self.ledger.header.machine.saturates_int8:
            return
        options = {key: value for key, value in route.options.items() if key != "optimize"}
        routes = {
            "own": route,
            "safe": replace(route, options=options | {"safe_int8": "1"}),
            "trusted": reference.route,
        }
        batch = self._worst_samples("runtime", row, CURE_SAMPLES)
        for key, each in routes.items():
            batch.queue(key, variant, each, batch.inputs(variant))
        batch.send(self.doing)
        own, safe, trusted = map(batch.outputs, routes)
        if own and safe and trusted and _lowest_snr(trusted, safe) > _lowest_snr(trusted, own) + CURED_DB:
            message = (
                "The cause is int8 saturation: on a CPU without VNNI, this runtime's sums overflow 16 bits. "
                f"It goes away with --on {route.runtime}:cpu,safe_int8=1. Weights quantized to 7 bits avoid it too."
            )
            self.context.note(row, Note("int8-saturation", message))

    @contextmanager
    def _exposed(self, variant: int) -> Iterator[tuple[Model, list[Layer]]]:
        with tempfile.TemporaryDirectory(prefix="edgeproof-") as folder:
            try:
                copy, found = expose(self.group.models[variant], Path(folder))
            except (ValueError, LookupError, OSError) as error:
                raise NoLayers(f"The file could not be copied with its layers exposed: {error}.") from None
            if not found:
                raise NoLayers("It has none with real values.")
            yield copy, found

    def _fp16_overflow(self, variant: int) -> None:
        """A CPU computes most fp16 files in fp32, and so hides what an fp16 accelerator would do."""
        rows = [row for row, candidate in self.context.alive.items() if candidate.variant == variant]
        halved = [r for r in rows for o in self.ledger.all(Opened, row=r) if "fp16" in o.placement.kernels]
        stored = self.group.models[variant].precision
        rows = rows if "fp16" in stored or (self.group.plan.checking.locate and stored == "fp32") else halved
        try:
            message = self._first_overflow(variant) if rows else None
        except NoLayers:
            return
        for row in rows if message else ():
            self.context.note(row, Note("fp16-overflow", message or ""))

    def _first_overflow(self, variant: int) -> str | None:
        count, route = self.group.feed.count, self._reference(variant)
        samples = list(range(0, count, -(-count // OVERFLOW_SAMPLES)))
        with self._exposed(variant) as (copy, found):
            # One sample at a time: all layers of a large model take much memory.
            for sample in samples:
                batch = Batch(self.context, [sample], more=sample != samples[-1])
                batch.queue(f"overflow {variant}", variant, route, batch.inputs(variant), copy)
                batch.send(self.doing, sample / count, 0)
                (outputs,) = self._outputs(batch, f"overflow {variant}")
                for layer in found:
                    values = outputs[layer.tensor.name]
                    signed = values if layer.type in MASKING or values.dtype.kind != "f" else np.abs(values)
                    if values.dtype.kind == "f" and (signed > FP16_MAX).any():
                        return (
                            f"{layer.type} {layer.name} exceeds {FP16_MAX}, the largest fp16 number, on "
                            f"{Path(self.group.feed.name(sample)).name}. A CPU may hide that by computing in fp32, but "
                            "true fp16 gives wrong answers. Keep that layer in fp32, or scale its input down."
                        )
        return None

    def _locate(self, row: int, at_runtime: bool) -> None:
        variant = self.group.candidates[row].variant
        divergence = self._against_same_file(row) if at_runtime else self._against_baseline(variant)
        self.context.writer.add(Located(row, divergence))
        if first := divergence.first:
            message = (
                f"It first diverges from {divergence.against} at operator {first.operator}, {first.type} "
                f"({first.short_name}), with an SNR of {first.snr_db:.1f} dB."
            )
            self.context.note(row, Note("first-divergence", message))
        else:
            message = "No single layer stands out. Exposing the layers can also undo the fused kernel that is at fault."
            self.context.note(row, Note("not-located", message))

    def _against_same_file(self, row: int) -> Divergence:
        candidate, opened = self.group.candidates[row], self.ledger.last(Opened, row=row)
        variant, batch = candidate.variant, self._worst_samples("runtime", row)
        model, inputs = self.group.models[variant], batch.inputs(variant)
        precision = closeness.coarsest(model.precision, opened.placement.precision if opened else None)
        rng = np.random.default_rng(self.group.plan.seed)
        with self._exposed(variant) as (copy, found):
            batch.queue("own", variant, candidate.route, inputs, copy)
            batch.queue("trusted", variant, self._reference(variant), inputs, copy)
            if precision == "int":
                batch.queue(
                    "nudged", variant, self._reference(variant), [nudged(i, model.inputs, rng) for i in inputs], copy
                )
            batch.send(self.doing)
        own, trusted, moved = self._outputs(batch, "own"), self._outputs(batch, "trusted"), batch.outputs("nudged")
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
        first = layers.first_below(curve, closeness.SAME_FILE_DB[precision])
        return Divergence("trusted kernels", None if first is None else curve[first], curve)

    def _against_baseline(self, variant: int) -> Divergence:
        batch, models = self._worst_samples("precision", variant), self.group.models
        with self._exposed(0) as (baseline, _), self._exposed(variant) as (copy, found):
            batch.queue("baseline", 0, self._reference(0), batch.inputs(0), baseline)
            batch.queue("variant", variant, self._reference(variant), batch.inputs(variant), copy)
            batch.send(self.doing)
        expected, own = self._outputs(batch, "baseline"), self._outputs(batch, "variant")
        pairs = layers.pair_layers(
            *({k: v for k, v in each[0].items() if _is_real(each[0], k)} for each in (expected, own))
        )
        curve = [
            LayerError(
                layer.operator, layer.type, layer.name, _snr(expected, own, layer.tensor.name, pairs[layer.tensor.name])
            )
            for layer in found
            if layer.tensor.name in pairs
        ]
        alike = models[0].precision == models[variant].precision
        first = layers.first_below(curve, SAME_PRECISION_DB) if alike else layers.first_step(curve)
        return Divergence(Path(models[0].path).name, None if first is None else curve[first], curve)


def _is_real(outputs: Outputs, name: str) -> bool:
    return outputs[name].size > 0 and (outputs[name].dtype.kind == "f" or outputs[name].dtype == np.int32)


def _snr(expected: list[Outputs], found: list[Outputs], name: str, their_name: str | None = None) -> float:
    return layers.layer_snr([each[their_name or name] for each in expected], [each[name] for each in found])


def _lowest_snr(expected: list[Outputs], found: list[Outputs]) -> float:
    return min(_snr(expected, found, name) for name in expected[0])
