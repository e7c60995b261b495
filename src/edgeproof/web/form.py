"""From what the page chose to the words of `edgeproof run`. It only chooses among our options."""

from collections.abc import Mapping
from typing import Annotated, Literal, TypeVar

from msgspec import Meta, Struct

from edgeproof import routes
from edgeproof.errors import Refusal
from edgeproof.planning.settings import read_settings
from edgeproof.web.library import Library

T = TypeVar("T")


class Choice(Struct, frozen=True):
    route: str
    heading: str
    formats: tuple[str, ...]
    ticked: bool


class Form(Struct, frozen=True, forbid_unknown_fields=True):
    variants: list[int]
    routes: list[str]
    samples: list[int] = []
    each: bool = False
    threads: Annotated[int, Meta(ge=1, le=routes.MAX_THREADS)] = 1
    roi: tuple[float, float, float, float] | None = None
    frames: Annotated[int, Meta(ge=1, le=100_000)] | None = None
    normalize: Literal["unit", "signed", "raw", "imagenet"] | None = None
    resize: Literal["crop", "letterbox"] | None = None
    task: Annotated[str, Meta(max_length=40)] | None = None
    shape: Annotated[str, Meta(max_length=400)] = ""
    budget: Annotated[float, Meta(gt=0, le=10**6)] | None = None
    profile: bool = False
    locate: bool = False
    keep_inputs: bool = True


def choices() -> list[Choice]:
    found = []
    for name in routes.plain_route_names():
        runtime, device = routes.runtimes()[name.split(":")[0]], routes.device_of(routes.parse_route(name)[0])
        if runtime.installed:
            heading = "Accelerators" if device.accelerator and name != "accel:exact" else "CPU"
            found.append(Choice(name, heading, runtime.formats, device.tuned))
    for heading, suffix in (("This browser", ",browser=link"), ("A headless browser", "")):
        found += [Choice(f"web:{device}{suffix}", heading, ("onnx", "tflite"), False) for device in ("wasm", "webgpu")]
        found.append(Choice(f"web:webgpu,mode=capture{suffix}", heading, ("onnx",), False))
    return found


def _known(keys: list[int], known: Mapping[int, T]) -> list[T]:
    if any(key not in known for key in keys):
        raise Refusal("The page chose a file that the app does not have.", "Reload the page.")
    return [known[key] for key in keys]


def command(form: Form, library: Library) -> list[str]:
    variants, samples = _known(form.variants, library.variants), _known(form.samples, library.samples)
    if not variants or not form.routes:
        raise Refusal(f"Tick at least one {'route' if variants else 'model'}.")
    if not set(form.routes) <= {choice.route for choice in choices()}:
        raise Refusal("The page can choose only among the listed routes.", "Use the command line for others.")
    if len(catalogs := {variant.catalog for variant in variants}) > 1:
        raise Refusal("A catalog's variants cannot run beside other files.", "Tick from one source.")
    words = ["run", *(library.words[variant.id] for variant in variants)]
    if (number := catalogs.pop()) is not None:
        words += ["--catalog", library.words[number]]
    words += [word for route in form.routes for word in ("--on", route)]
    words += ["--inputs", *(library.words[sample.id] for sample in samples)] * bool(samples)
    kinds, shapes = {sample.kind for sample in samples}, form.shape.split()
    roi = form.roi if kinds - {"other"} else None
    values = {
        "threads": form.threads if form.threads > 1 else None,
        "roi": ",".join(f"{share:g}" for share in roi) if roi else None,
        "resize": form.resize if kinds - {"other"} and not roi else None,
        "frames": form.frames if "video" in kinds else None,
        "normalize": form.normalize,
        "task": form.task,
        "budget": form.budget and f"{form.budget:g}",
    }
    read_settings({**values, "shapes": shapes or None})
    words += [f"--{key}={value}" for key, value in values.items() if value is not None]
    words += [f"--shape={shape}" for shape in shapes]
    switches = {"each": form.each and number is None, "profile": form.profile, "locate": form.locate}
    return words + [f"--{key}" for key, wanted in switches.items() if wanted]
