"""Runs a model on the exact back end, and writes each layer's input and output as test vectors."""

import re
import shutil
from collections.abc import Callable
from pathlib import Path

from msgspec import Struct

from edgeproof.devices.accel.runtime.binding import WEIGHTED, Layer, kinds_named
from edgeproof.devices.accel.vectors import ROUNDING, Vector, write_hex, write_npz, write_tdump
from edgeproof.errors import Refusal, listing, suggest
from edgeproof.execute.group import Browsers, PreparedGroup
from edgeproof.execute.prepare import Preparation
from edgeproof.execute.route_selection import HostInventory
from edgeproof.hosts.base import LocalHost
from edgeproof.notes import Note
from edgeproof.planning.routes import parse_route
from edgeproof.progress import Progress
from edgeproof.schema import store
from edgeproof.schema.plan import Plan, Route
from edgeproof.worker import scratch

WRITERS: dict[str, Callable[[Vector], dict[str, bytes]]] = {
    "npz": write_npz,
    "hex": write_hex,
    "tdump": write_tdump,
}
MOST_LAYERS = 100_000


class Dump(Struct, frozen=True, kw_only=True):
    """The result of `accel dump`. `files` are relative to the folder. `layers` counts those written for one sample."""

    schema: str = "edgeproof.dump/1"
    folder: str
    format: str
    rounding: str
    layers: int
    samples: list[str]
    files: list[str]
    notes: list[Note]


def layer_numbers(text: str) -> list[int]:
    numbers: list[int] = []
    for part in re.split(r"[,;]", text.replace("\u2013", "-")):
        span = re.fullmatch(r"\s*([0-9]{1,5})\s*(?:-\s*([0-9]{1,5})\s*)?", part)
        if span is None or int(span[1]) > int(span[2] or span[1]) or len(numbers) > MOST_LAYERS:
            raise Refusal(f"--layers cannot be {text[:80]!r}.", "Give numbers and ranges from 0, such as 0-3,7.")
        numbers += range(int(span[1]), int(span[2] or span[1]) + 1)
    return sorted(set(numbers))


def _route(kind: str, rounding: str | None) -> Route:
    if kind not in WRITERS:
        raise Refusal(f"There is no format {kind!r}.", suggest(kind, WRITERS))
    if kind == "tdump" and rounding not in (None, ROUNDING):
        problem = f"tdump cannot hold a full multiplier, so its outputs must come from the rounding {ROUNDING}."
        raise Refusal(problem, "Leave out --rounding, or use --format npz.")
    return parse_route(f"accel:exact,rounding={rounding or (ROUNDING if kind == 'tdump' else 'reference')}")[0]


def dump(
    plan: Plan,
    out: Path,
    kind: str,
    layers: str | None,
    kinds: str | None,
    rounding: str | None,
    samples: int,
    progress: Progress,
) -> Dump:
    if layers is not None and kinds is not None:
        raise Refusal("--layers and --kinds both choose the layers.", "Give one of them.")
    try:
        chosen = kinds_named(WEIGHTED if kinds is None else kinds)
    except ValueError as error:
        raise Refusal("--kinds names an unknown kind.", str(error)) from None
    route, wanted = _route(kind, rounding), None if layers is None else layer_numbers(layers)
    try:
        store.require_unused(out)
    except Refusal as refusal:  # Its advice is a run's, which can do without --out.
        raise Refusal(refusal.problem, "Give --out a new or empty folder that you can write to.") from None
    (group,) = Preparation(plan, {}, progress, HostInventory(None), Browsers(progress)).groups
    model = group.models[0]
    if model.format != "tflite" or model.compiled_for:
        raise Refusal(f"{model.path} is not a plain TFLite file.", "The delegate takes quantized .tflite models.")
    if not 1 <= samples <= group.feed.count:
        raise Refusal(
            f"--samples must be from 1 to {group.feed.count}, the number of samples that there are.",
            "Change it, or give more --inputs.",
        )
    files: list[str] = []
    with store.writing(out):
        out.absolute().parent.mkdir(parents=True, exist_ok=True)
        # Written to a scratch folder first, so that a refusal leaves nothing behind.
        with scratch.folder(out.absolute().parent, ".partial-") as aside, LocalHost() as host:
            for sample in range(samples):
                progress("Running the model", sample / samples)
                vectors, all_kinds = _vectors(host, group, route, wanted, chosen, sample)
                for name, data in (file for vector in vectors for file in WRITERS[kind](vector).items()):
                    files.append(f"sample-{sample}/{name}" if samples > 1 else name)
                    Path(aside, files[-1]).parent.mkdir(exist_ok=True)
                    Path(aside, files[-1]).write_bytes(data)
            out.mkdir(exist_ok=True)
            for entry in Path(aside).iterdir():
                shutil.move(entry, out)
    names, notes = list(map(group.feed.name, range(samples))), group.notes + group.feed.clipping(0)
    if layers is None and kinds is None and (others := [each for each in all_kinds if each not in WEIGHTED]):
        message = f"The model also has {listing(sorted(set(others)))}. `--kinds all` writes those layers too."
        notes.append(Note("more-kinds", message))
    return Dump(
        folder=str(out),
        format=kind,
        rounding=route.options["rounding"],
        layers=len(vectors),
        samples=names,
        files=files,
        notes=notes,
    )


def _vectors(
    host: LocalHost, group: PreparedGroup, route: Route, wanted: list[int] | None, kinds: list[str], sample: int
) -> tuple[list[Vector], list[str]]:
    """Return one sample's vectors, and the kinds of all the model's layers."""
    path, inputs = group.models[0].path, group.feed.sample(sample)[0]
    job = group.job("dump", 0, route) | {"inputs": inputs}
    arguments = {"inputs": inputs, "numbers": wanted, "kinds": kinds}
    used = host.agent.use(job=job, method="layers", arguments=arguments)
    if used["event"] == "failed":
        raise Refusal(
            f"{path} could not be run. {used['message']}", "`edgeproof doctor --on accel:exact` tries the delegate."
        )
    found = dict(used["result"]["kinds"])
    if not found:
        raise Refusal(f"The delegate takes no layer of {path}.", "`edgeproof inspect MODEL --for accel` says why.")
    if wanted and wanted[-1] > max(found):
        raise Refusal(f"{path} has the layers 0-{max(found)}, and no layer {wanted[-1]}.", "Change --layers.")
    if not used["result"]["layers"]:
        raise Refusal(
            f"The layers of {path} are {listing(sorted(set(found.values())))}.", "Name one of those with --kinds."
        )
    vectors = [Vector(Layer(**each["layer"]), each["input"], each["output"]) for each in used["result"]["layers"]]
    return vectors, list(found.values())
