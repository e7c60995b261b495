"""Routes: the known runtimes, and the text form `RUNTIME:DEVICE[,key=value...]`."""

import importlib
import importlib.util
import os
import re
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from difflib import get_close_matches
from functools import cache
from pathlib import Path

from edgeproof.errors import Refusal, in_one_line, suggest
from edgeproof.formats.base import formats
from edgeproof.formats.compiled import targets
from edgeproof.notes import Note
from edgeproof.plugins import load_plug_ins
from edgeproof.schema.plan import PATH_OPTIONS, Route
from edgeproof.schema.values import MAX_STREAMS, thread_counts
from edgeproof.worker.runtimes.base import Device, Span, Streams

BUILT_IN = ("litert", "ort", "openvino", "ncnn", "web", "torch", "ggml")
OTHER_NAMES = {"tflite": "litert", "xnnpack": "litert", "onnx": "ort", "onnxruntime": "ort", "ov": "openvino"}
OTHER_NAMES |= dict.fromkeys(("gguf", "llama", "llama.cpp", "llamacpp"), "ggml")
OTHER_DEVICE_NAMES = {"webgpu": "gpu", "vulkan": "gpu", "trt": "tensorrt", "directml": "dml"}
NOT_TYPOS = ("nvtensorrtrtx",)


@dataclass(frozen=True)
class Runtime:
    """What a runtime's module declares; see `edgeproof.worker.runtimes.base`."""

    module: str
    formats: tuple[str, ...]
    devices: dict[str, Device]
    other_devices: Device | None
    library: str
    install: str
    # Whether a device that is declared as an accelerator computes on the CPU, given its name and options.
    on_cpu: Callable[[str, Mapping[str, str]], bool] | None = None
    # Whether its module can say which device the host has.
    describes: bool = False
    # Whether it can carry a language model's cache.
    decodes: bool = False
    # Whether it is installed without its library.
    is_installed: Callable[[], bool] = bool

    @property
    def installed(self) -> bool:
        """Whether its library is installed on this machine."""
        try:
            return importlib.util.find_spec(self.library) is not None or self.is_installed()
        except (ImportError, ValueError):  # For a dotted name, the package above it is imported.
            return False


class Runtimes(dict[str, Runtime]):
    """The runtimes that could be loaded, by name."""

    def __init__(self) -> None:
        super().__init__()
        # By name, why a plug-in could not be loaded.
        self.broken: dict[str, Refusal] = {}

    def __missing__(self, name: str) -> Runtime:
        """Refuse an unknown runtime. A resumed run may name a plug-in that has broken or gone since."""
        gone = Refusal(f"There is no runtime {name!r}.", "Install the package that adds it.")
        raise self.broken.get(name, gone)


@cache
def runtimes() -> Runtimes:
    """Return our runtimes, those of the devices, and the plug-ins. A broken one costs only its own routes."""
    found = Runtimes()
    for name in BUILT_IN:
        found[name] = _declared_in(f".runtimes.{name}")
    for target in targets().values():
        found.update({name: _declared_in(module) for name, module in target.runtimes.items()})
    added, found.broken = load_plug_ins("runtime", lambda name, module: _checked(name, _declared_in(module)), found)
    found.update(added)
    for each in formats().known.values():
        for name in found.keys() & each.runtimes:
            found[name] = replace(found[name], formats=(*found[name].formats, each.name))
    return found


def _declared_in(module: str) -> Runtime:
    m = importlib.import_module(module, "edgeproof.worker")
    others, on_cpu = getattr(m, "OTHER_DEVICES", None), getattr(m, "computes_on_cpu", None)
    found = Runtime(module, m.FORMATS, m.DEVICES, others, m.LIBRARY, m.INSTALL, on_cpu, hasattr(m, "describe"))
    return replace(found, decodes=hasattr(m, "open_decoder"), is_installed=getattr(m, "is_installed", bool))


def _checked(name: str, runtime: Runtime) -> Runtime:
    """Raise TypeError if a plug-in's declarations would break the commands that go through all runtimes."""
    devices = runtime.devices
    if not isinstance(devices, Mapping) or not all(isinstance(each, Device) for each in devices.values()):
        raise TypeError("DEVICES must map each name to a Device")
    if not all(
        isinstance(each.options, Mapping) and isinstance(each.required, Collection) for each in devices.values()
    ):
        raise TypeError("a Device's options must be a dictionary, and those required a tuple")
    usable = {key: device for key, device in devices.items() if _can_be_typed(key)}
    if not _can_be_typed(name) or (devices and not usable):
        raise TypeError("its name and its devices' names must be in lower case, without commas or colons")
    if not isinstance(runtime.formats, Collection):
        raise TypeError("FORMATS must be a tuple of names")
    if not isinstance(runtime.library, str) or not isinstance(runtime.install, str):
        raise TypeError("LIBRARY and INSTALL must be strings")
    return replace(runtime, devices=usable)


def _can_be_typed(word: object) -> bool:
    return isinstance(word, str) and word == word.lower().strip() and bool(re.fullmatch("[^,:]+", word))


def plug_in_notes() -> list[Note]:
    """Return a note for each plug-in that cannot be loaded, for a command that would have tried its routes."""
    return [
        Note("plug-in-broken", in_one_line(refusal))
        for refusal in (*runtimes().broken.values(), *formats().broken.values())
    ]


def route_names() -> list[str]:
    return [f"{name}:{device}" for name, runtime in runtimes().items() for device in runtime.devices]


def plain_route_names() -> list[str]:
    """Return the names of the routes that need no option and no setup."""
    return [
        f"{name}:{key}"
        for name, runtime in runtimes().items()
        for key, device in runtime.devices.items()
        if not (device.required or device.on_request)
    ]


def device_of(route: Route) -> Device:
    runtime = runtimes()[route.runtime]
    device = runtime.devices.get(route.device) or runtime.other_devices or Device()
    if runtime.on_cpu and runtime.on_cpu(route.device, route.options):
        return device._replace(accelerator=False)
    return device


def _parts(text: str) -> list[str]:
    # Only a comma that starts a setting splits, so that a path may hold one.
    return [part.strip() for part in re.split(r",(?=\s*\w+\s*(?:,|$)|\s*[\w.-]+\s*=|\s*$)", text)]


def rebased(text: str, folder: Path) -> str:
    """Return a route with its relative paths starting from `folder`.

    A bare name stays, for the system to find, unless the file lies in that folder.
    """
    head, *settings = _parts(text)
    for k, (key, _, value) in enumerate(setting.partition("=") for setting in settings):
        path = os.path.expanduser(value.strip())
        if key.strip() in PATH_OPTIONS and (os.path.dirname(path) or (folder / path).exists()):
            settings[k] = f"{key}={os.path.join(folder, path)}"
        home = value.strip().rpartition(":")[0]
        if key.strip() == "function" and (file := folder / (home.removesuffix(".py") + ".py")).is_file():
            settings[k] = f"{key}={file}:{value.rpartition(':')[2]}"
    return ",".join([head, *settings])


def parse_route(text: str, threads: Sequence[int] = (1,)) -> list[Route]:
    """Parse a route, and return it at each of the thread counts, unless it names its own."""
    head, *settings = _parts(text)
    name, _, device = (part.strip() for part in head.lower().partition(":"))
    device = _known_device(head, name, device)
    declared, has_streams = device_of(Route(name, device)), takes_streams(Route(name, device))
    valid = ["threads", "python", *(["streams"] if has_streams else []), *declared.options]
    options: dict[str, str] = {}
    for setting in filter(None, settings):
        key, _, value = (part.strip() for part in setting.partition("="))
        if key not in valid and not declared.passes_options:
            raise Refusal(f"The route {head} has no option {key!r}.", suggest(key, valid))
        if not value or key in options:
            raise Refusal(f"In the route {text!r}, {key} needs one value.", f"Write it once, as {key}=VALUE.")
        if fix := _what_is_wanted(value, declared.options.get(key, ())):
            raise Refusal(f"In the route {head}, {key} cannot be {value!r}.", fix)
        options[key] = _located(value) if key in PATH_OPTIONS and key in valid else value
    for key in declared.required:
        if key not in options:
            raise Refusal(
                f"The route {head} needs the option {key}.",
                f"Write {head},{key}={'MODULE:NAME' if key == 'function' else 'PATH'}.",
            )
    python = options.pop("python", None)
    counts = thread_counts([options.pop("threads")] if "threads" in options else threads)
    streams = options.pop("streams", "1")
    if fix := _what_is_wanted(streams, Span(1, MAX_STREAMS if has_streams else 1)):
        raise Refusal(f"In the route {head}, streams cannot be {streams!r}.", fix)
    return [Route(name, device, count, python, options, int(streams)) for count in counts]


def takes_streams(route: Route) -> bool:
    return device_of(route).streams is Streams.SESSIONS


def _what_is_wanted(value: str, allowed: tuple[str, ...] | Span) -> str:
    """Return advice on how to fix an option's value, or "" if it is valid."""
    if not isinstance(allowed, Span):
        return suggest(value, allowed) if allowed and value not in allowed else ""
    if (
        re.fullmatch(r"[0-9]+" if allowed.whole else r"[0-9]*\.?[0-9]+", value)
        and allowed.low <= float(value) <= allowed.high
    ):
        return ""
    return f"Give a {'whole ' if allowed.whole else ''}number from {allowed.low} to {allowed.high}."


def _known_device(head: str, name: str, device: str) -> str:
    """Return the device's name, or refuse an unknown route.

    Only the host can tell whether another name is a provider. A near miss of one of ours is taken for a typo.
    """
    if name in runtimes().broken:
        raise runtimes().broken[name]
    runtime = runtimes().get(name)
    if runtime and runtime.other_devices:
        device = OTHER_DEVICE_NAMES.get(bare := device.removesuffix("executionprovider"), bare)
        typo = get_close_matches(device, runtime.devices, cutoff=0.65) and device not in NOT_TYPOS
        if re.fullmatch(r"\w+", device) and not typo:
            return device
    if runtime is None or device not in runtime.devices:
        likely = f"{OTHER_NAMES.get(name, name)}:{device or 'cpu'}"
        raise Refusal(f"There is no route {head!r}.", suggest(likely, route_names()))
    return device


def _located(path: str) -> str:
    """Expand a path, and put ./ before the bare name of a file here: the system looks everywhere but here."""
    path = os.path.expanduser(path)
    return os.path.join(os.curdir, path) if not os.path.dirname(path) and os.path.isfile(path) else path


def tuned_routes(model_format: str) -> list[tuple[str, Runtime]]:
    """Return the routes that run when none is named, the format's own runtime first."""
    return [
        (f"{name}:{device}", runtime)
        for name, runtime in runtimes().items()
        if model_format in runtime.formats
        for device, declared in runtime.devices.items()
        if declared.tuned and not declared.required
    ]
