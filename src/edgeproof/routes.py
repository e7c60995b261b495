"""Routes: the known runtimes, and the text form `RUNTIME:DEVICE[,key=value...]`."""

import importlib
import importlib.util
import os
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cache
from importlib.metadata import entry_points

from edgeproof.errors import Refusal, suggest
from edgeproof.plan import Format, Route

BUILT_IN = ("litert", "ort", "openvino")
OTHER_NAMES = {"tflite": "litert", "xnnpack": "litert", "onnx": "ort", "onnxruntime": "ort", "ov": "openvino"}
MAX_THREADS = 1024


@dataclass(frozen=True)
class Runtime:
    """What a runtime's module declares; see `edgeproof.worker.runtimes.base`."""

    module: str
    formats: tuple[str, ...]
    devices: tuple[str, ...]
    tuned: tuple[str, ...]
    options: dict[str, tuple[str, ...]]
    library: str
    install: str

    @property
    def installed(self) -> bool:
        return importlib.util.find_spec(self.library) is not None


@cache
def runtimes() -> dict[str, Runtime]:
    modules = {name: f".runtimes.{name}" for name in BUILT_IN}
    for entry in entry_points(group="edgeproof.runtimes"):
        modules.setdefault(entry.name, entry.value)
    found = {}
    for name, module in modules.items():
        m = importlib.import_module(module, "edgeproof.worker")
        found[name] = Runtime(module, m.FORMATS, tuple(m.DEVICES), m.TUNED, m.OPTIONS, m.LIBRARY, m.INSTALL)
    return found


def route_names() -> list[str]:
    return [f"{name}:{device}" for name, runtime in runtimes().items() for device in runtime.devices]


def parse_route(text: str, threads: Sequence[int] = (1,)) -> list[Route]:
    """The route at each of the thread counts, unless it names its own."""
    # Only a comma that starts a setting splits, so that a path may hold one.
    head, *settings = (part.strip() for part in re.split(r",(?=\s*\w+\s*(?:=|,|$)|\s*$)", text))
    name, _, device = (part.strip() for part in head.lower().partition(":"))
    runtime = runtimes().get(name)
    if runtime is None or device not in runtime.devices:
        likely = f"{OTHER_NAMES.get(name, name)}:{device or 'cpu'}"
        raise Refusal(f"There is no route {head!r}.", suggest(likely, route_names()))
    options: dict[str, str] = {}
    for setting in filter(None, settings):
        key, _, value = (part.strip() for part in setting.partition("="))
        valid = ["threads", "python", *runtime.options]
        if key not in valid:
            raise Refusal(f"The route {head} has no option {key!r}.", suggest(key, valid))
        if not value or key in options:
            raise Refusal(f"In the route {text!r}, {key} needs one value.", f"Write it once, as {key}=VALUE.")
        if runtime.options.get(key) and value not in runtime.options[key]:
            raise Refusal(f"In the route {head}, {key} cannot be {value!r}.", suggest(value, runtime.options[key]))
        options[key] = value
    python = options.pop("python", None)
    counts = parse_threads([options.pop("threads")] if "threads" in options else threads)
    return [Route(name, device, count, python and os.path.expanduser(python), options) for count in counts]


def parse_threads(values: Iterable[int | str]) -> tuple[int, ...]:
    counts = [str(value).strip() for value in values]
    if not counts or not all(re.fullmatch(r"[0-9]{1,9}", c) and 1 <= int(c) <= MAX_THREADS for c in counts):
        raise Refusal(
            f"{','.join(counts)!r} is not a thread count.",
            f"Give whole numbers from 1 to {MAX_THREADS}, such as --threads 1,2 or threads=2 in a route.",
        )
    return tuple(map(int, counts))


def tuned_routes(model_format: Format) -> list[tuple[str, Runtime]]:
    """The routes that run when none is named, the format's own runtime first."""
    return [
        (f"{name}:{device}", runtime)
        for name, runtime in runtimes().items()
        if model_format in runtime.formats
        for device in runtime.tuned
    ]
