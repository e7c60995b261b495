"""Estimates a real model's latency on each route of a device profile, from its layers alone."""

import math
from collections import Counter
from collections.abc import Mapping
from pathlib import Path

import numpy as np
from msgspec.structs import replace

from edgeproof.errors import Refusal, listing
from edgeproof.formats.base import format_of
from edgeproof.formats.description import Model, Tensor
from edgeproof.formats.network import Network
from edgeproof.formats.read import read_network
from edgeproof.microbench.fit import MOVING, Work, parts_ms, running_layers, terms_of, work_of
from edgeproof.schema.performance import DISTURBED, Device, DeviceProfile, Estimate

# Where a rate is undetermined, the fitted costs together still hold up to this many times the most work measured.
REACH = 4


def with_estimates(model: Model, profile: DeviceProfile, shapes: Mapping[str, tuple[int, ...]]) -> Model:
    _require_layers(model)
    precision = model.precision.partition("+")[0]
    arithmetic = "fp32" if precision.endswith("-weights") else precision
    devices = [d for d in profile.devices if d.costs and model.format in d.formats and d.precision == arithmetic]
    if not devices:
        has = [f"{d.route} ({'/'.join(d.formats)}, {d.precision})" for d in profile.devices if d.costs]
        raise Refusal(
            f"The profile has no route for {model.path}, which is {format_of(model).title} in {precision}.",
            f"It has {listing(has, 8)}. Run `edgeproof micro` on a route and at a precision that suit this file."
            if has
            else "It has no fit at all: run `edgeproof micro` with more networks.",
        )
    network = read_network(Path(model.path), shapes, model.signature, strict_names=False)
    transfer = sum(_bytes(tensor, network) for tensor in (*model.inputs, *model.outputs))
    layers = [(layer.type, work_of(layer)) for layer in running_layers(network)]
    notes = (
        [f"It is {model.precision}, and is priced as {arithmetic} throughout."] if model.precision != arithmetic else []
    )
    if DISTURBED in profile.notes:
        notes.append(profile.notes[DISTURBED])
    estimates = [_estimate(device, layers, transfer, notes, _unmeasured(model, device)) for device in devices]
    return replace(model, estimates=estimates)


def _require_layers(model: Model) -> None:
    if model.compiled_for:
        problem = f"{model.path} is compiled for an {model.compiled_for}, which hides its layers from an estimate."
        raise Refusal(problem, "Give the model as it was before compiling.")
    if model.format not in ("tflite", "onnx"):
        raise Refusal(f"There is no estimate for {format_of(model).title}.", "Give the TFLite or ONNX file.")
    if model.format == "tflite" and any(None in (tensor.shape or ())[1:] for tensor in model.inputs):
        raise Refusal(
            f"{model.path} has dynamic dimensions, and an estimate needs fixed ones.", "Convert it with fixed sizes."
        )


def _unmeasured(model: Model, device: Device) -> list[str]:
    """Return what slows the model in ways that the profile's networks do not show, which leaves it no upper bound."""
    found = []
    if model.format == "tflite" and not device.accelerator and _computes_in_uint8(model):
        found.append("It computes in uint8, whose kernels were not measured, and can take several times as long.")
    if any(note.code == "weights-as-inputs" for note in model.notes):
        found.append("Its weights are listed as inputs, which can make it several times as slow.")
    return found


def _computes_in_uint8(model: Model) -> bool:
    from edgeproof.formats.tflite import reader

    heavy = (op for op in reader.operators_of(Path(model.path), model.subgraph) if op.type in reader.HEAVY)
    return any(op.outputs[0].dtype == "uint8" for op in heavy)


def _bytes(tensor: Tensor, network: Network) -> int:
    """Return a tensor's size in bytes, taking its dynamic dimensions from the layer that reads or makes it."""
    seen = [layer.source for layer in network.layers if layer.inputs[:1] == (tensor.tensor,)]
    seen += [layer.result for layer in network.layers if layer.outputs[:1] == (tensor.tensor,)]
    values = math.prod(next(filter(None, seen), None) or [size or 1 for size in tensor.shape or ()])
    return values * (np.dtype(tensor.dtype).itemsize if tensor.dtype in np.sctypeDict else 1)


def _estimate(
    device: Device, layers: list[tuple[str, Work | None]], transfer: int, caveats: list[str], unmeasured: list[str]
) -> Estimate:
    asked = terms_of((work for _, work in layers if work), device.precision, transfer)
    within_reach = {kind for kind in device.gops if asked.get(kind, 0) <= REACH * device.largest.get(kind, 0)}
    priced = {MOVING, *within_reach, *(kind for kind, rate in device.gops.items() if rate)}
    counted = [work for _, work in layers if work and work.kind in priced]
    uncounted = Counter(name for name, work in layers if not (work and work.kind in priced))
    parts = parts_ms(device.costs, terms_of(counted, device.precision, transfer))
    ms = sum(parts.values()) if counted or not layers else None
    notes = [*unmeasured, *caveats]
    if unpriced := sorted({work.kind for _, work in layers if work} - priced):
        notes.append(f"The profile has no rate for these layers: {', '.join(unpriced)}.")
    if device.accelerator:
        notes.append("This assumes that every operator runs on the device, and that the weights stay there.")
    band = device.error.band if device.error else None
    return Estimate(
        route=device.route,
        precision=device.precision,
        ms=ms,
        low_ms=ms / band if ms and band else None,
        high_ms=ms * band if ms and band and not (uncounted or unmeasured) else None,
        parts_ms={str(name): value for name, value in parts.items()},
        uncounted=dict(uncounted.most_common()),
        notes=notes,
    )
