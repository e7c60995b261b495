"""Turns what the page chose into a request, and an earlier request back into choices.

The page only chooses among our options: files by id, and routes from a list.
"""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NoReturn, TypeVar

import msgspec
from msgspec import Struct

from edgeproof.app.fields import BY_FOLDER, FIELDS, Command, Field
from edgeproof.app.library import Library
from edgeproof.app.offers import Document, Offer, Sample, Variant
from edgeproof.app.request import Request, typed
from edgeproof.errors import Refusal, suggest
from edgeproof.formats.downloads.cache import is_remote
from edgeproof.formats.torch import kind_of
from edgeproof.inputs import gather
from edgeproof.inputs.files import files_in
from edgeproof.planning import routes
from edgeproof.planning.settings import group_plan, read_settings
from edgeproof.schema.plan import SETTINGS

T = TypeVar("T")

# The options that cure a wrong answer, and so are offered beside the plain routes.
CURES = {"safe_int8": "1", "precision": "f32"}
# No other route reads their formats. If one is not installed, its row says how to get it.
ONLY_READERS = ("torch:cpu", "ggml:cpu", "ggml:gpu")
LINKED = ",browser=link"
MOST_VALUE_CHARACTERS = 400
# More files than these are given as their folder, where that is the same.
MOST_NAMED_SAMPLES = 3
RELOAD = "Reload the page."


class Choice(Struct, frozen=True):
    route: str
    heading: str
    formats: tuple[str, ...]
    ticked: bool
    # Whether the page shows it only on request.
    extra: bool = False


def choices() -> list[Choice]:
    found = []
    for name in (*routes.plain_route_names(), *ONLY_READERS):
        runtime, device = routes.runtimes()[name.split(":")[0]], routes.device_of(routes.parse_route(name)[0])
        if runtime.installed or name in ONLY_READERS:
            heading = "Accelerators" if device.accelerator and name != "accel:exact" else "CPU"
            found.append(Choice(name, heading, runtime.formats, device.tuned))
            for option, value in CURES.items():
                if isinstance(allowed := device.options.get(option), tuple) and value in allowed:
                    found.append(Choice(f"{name},{option}={value}", heading, runtime.formats, False, extra=True))
    for heading, suffix in (("This browser", LINKED), ("A headless browser", "")):
        found += [Choice(f"web:{device}{suffix}", heading, ("onnx", "tflite"), False) for device in ("wasm", "webgpu")]
        found.append(Choice(f"web:webgpu,mode=capture{suffix}", heading, ("onnx",), False))
    return found


class Form(Struct, frozen=True):
    """What the page sends. The fields' values stand beside these in the same object."""

    variants: list[int]
    routes: list[str]
    samples: list[int] = []
    command: Command = "run"
    keep_inputs: bool = True


Values = dict[str, bool | int | float | str | list[float] | None]


def read_form(body: bytes) -> tuple[Form, Values]:
    try:
        form, sent = msgspec.json.decode(body, type=Form), msgspec.json.decode(body, type=dict[str, Any])
    except msgspec.DecodeError:
        raise Refusal("The form needs `variants` as a list of ids, and `routes` as a list of names.", RELOAD) from None
    values: Values = {}
    for name in (name for name in sent if name not in Form.__struct_fields__):
        if name not in FIELDS:
            raise Refusal(f"The page has no setting {name[:40]!r}.", "Use the command line for it.")
        try:
            values |= msgspec.convert({name: sent[name]}, Values)
        except msgspec.ValidationError:
            raise Refusal(f"{FIELDS[name].flag} cannot be {str(sent[name])[:80]}.", RELOAD) from None
    return form, values


def _known(keys: list[int], known: Mapping[int, T]) -> list[T]:
    if any(key not in known for key in keys):
        raise Refusal("The page chose a file that the app no longer has.", RELOAD)
    return [known[key] for key in keys]


def request_of(form: Form, values: Values, library: Library) -> Request:
    """Validate the form, and return the request that it stands for."""
    variants, samples = _known(form.variants, library.all(Variant)), _known(form.samples, library.all(Sample))
    _require_fitting(form, variants)
    catalog = variants[0].catalog
    settings = _settings(form, values, library, {sample.kind for sample in samples})
    if catalog is not None:
        settings.pop("each", None)
    if form.command == "convert" and "to" not in settings:
        raise Refusal("Under --to, tick at least one.")
    group_plan(["model"], read_settings({name: value for name, value in settings.items() if name in SETTINGS}))
    return Request(
        command=form.command,
        models=[library.words[variant.id] for variant in variants],
        routes=form.routes,
        inputs=_inputs(samples, library),
        settings=settings,
        directory=os.getcwd(),
        catalog=None if catalog is None else library.words[catalog],
    )


def _require_fitting(form: Form, variants: list[Variant]) -> None:
    if not variants or (form.command == "run" and not form.routes):
        raise Refusal(f"Tick at least one {'route' if variants else 'model'}.")
    if not set(form.routes) <= {choice.route for choice in choices()}:
        raise Refusal("The page can choose only among the listed routes.", "Use the command line for others.")
    if len({variant.catalog for variant in variants}) > 1:
        raise Refusal("A catalog's variants cannot run beside other files.", "Tick from one source.")
    if form.command == "run":
        return
    job = form.command.capitalize()
    if len(variants) > 1 or variants[0].catalog is not None:
        raise Refusal(
            f"{job} starts from one file, and not from a catalog.", "Add the file or its address, and tick it."
        )
    if any(route.endswith(LINKED) for route in form.routes):
        raise Refusal(f"{job} cannot use this browser.", "Tick a headless browser instead.")


def _settings(form: Form, values: Values, library: Library, kinds: set[str]) -> dict[str, str | list[str] | bool]:
    """Return the settings that have an effect on this command and these kinds of samples, as they would be typed."""
    given: dict[str, str | list[str] | bool] = {}
    for field in FIELDS.values():
        value = values.get(field.name)
        if value is not None and value is not False and str(value).strip() and form.command in field.commands:
            given[field.setting] = _typed(field, value, library)
    no_effect = {
        "threads": given.get("threads") == "1" and form.command != "tune",
        "roi": kinds <= {"other"},
        "resize": kinds <= {"other"} or "roi" in given,
        "frames": "video" not in kinds,
    }
    return {name: value for name, value in given.items() if not no_effect.get(name)}


def _typed(field: Field, value: object, library: Library) -> str | list[str] | bool:
    if field.control == "switch":
        return True if value is True else _refuse(field, value, "Give true or false.")
    if isinstance(value, bool) or len(str(value)) > MOST_VALUE_CHARACTERS or "\0" in str(value):
        return _refuse(field, value, "Give a shorter, plain value.")
    if field.control == "file" and value not in [*field.options]:
        if not isinstance(value, int):
            return _refuse(field, value, "Choose one of the listed files.")
        return library.words[_known([value], library.all(Document))[0].id]
    if field.name == "goal" and value not in [field.hint, *field.options]:
        return _refuse(field, value, suggest(str(value), [field.hint, *field.options]))
    return typed(field.setting, value)


def _refuse(field: Field, value: object, fix: str) -> NoReturn:
    raise Refusal(f"{field.flag} cannot be {str(value)[:80]!r}.", fix)


def _inputs(samples: list[Sample], library: Library) -> list[str]:
    """Return the samples' files, or their folder where a run would read exactly these from it."""
    files = [library.words[sample.id] for sample in samples]
    kinds = {sample.holds for sample in samples}
    if len(files) <= MOST_NAMED_SAMPLES or kinds not in ({"image"}, {"sound"}):
        return files
    try:
        folder = os.path.commonpath(files)
    except ValueError:  # Some are relative, and some are not.
        return files
    # A folder that looks like a model or a plan would be taken for one.
    is_plain = folder and not Path(folder).suffix and not kind_of(folder) and "=" not in folder
    # Only a folder that was offered is looked into.
    in_one = len({sample.folder for sample in samples}) == 1 and (samples[0].folder or _is_upload(folder, library))
    return [folder] if is_plain and in_one and _samples_in(folder) == files else files


def _is_upload(folder: str, library: Library) -> bool:
    return library.uploads.folder.absolute() in Path(folder).absolute().parents


def _samples_in(folder: str) -> list[str]:
    """Return a folder's inputs. Text beside other inputs holds their labels."""
    kinds = {file: gather.SUFFIXES.get(Path(file).suffix.lower()) for file in files_in(Path(folder))}
    return [file for file, kind in kinds.items() if kind not in (None, "text")] or [f for f in kinds if kinds[f]]


def choices_of(request: Request, library: Library) -> dict[str, Any]:
    """Return the form that repeats a request. It is refused unless the page offers all that the request names."""

    def place(word: str) -> str:
        return _absolute(word, request.directory)

    def ids(kind: type[Offer], words: list[str]) -> list[int]:
        offered = {_absolute(library.words[key]): key for key in library.all(kind)}
        if lacking := [word for word in words if place(word) not in offered]:
            raise Refusal(f"The page no longer has {lacking[0]}.", "Add it, to run this again from here.")
        return [offered[place(word)] for word in words]

    if request.catalog is None:
        variants = ids(Variant, request.models)
    else:
        variants = _catalog_ids(place(request.catalog), request.models, library)
    files = [f for word in request.inputs for f in (_samples_in(place(word)) if os.path.isdir(place(word)) else [word])]
    form: dict[str, Any] = {"command": request.command, "variants": variants, "samples": ids(Sample, files)}
    form["routes"] = request.routes or [each.route for each in choices() if each.ticked and request.command == "run"]
    fields = {field.setting: field for field in FIELDS.values()}
    if request.settings.keys() - fields.keys() or set(request.routes) - {each.route for each in choices()}:
        raise Refusal("It has settings that only the command line offers.", "To run it again, copy its command.")
    for name, value in request.settings.items():
        if fields[name].control == "file" and value != BY_FOLDER:
            form[fields[name].name] = ids(Document, [str(value)])[0]
        else:
            form[fields[name].name] = " ".join(value) if isinstance(value, list) else value
    return form


def _absolute(word: str, directory: str = "") -> str:
    return word if is_remote(word) else os.path.abspath(os.path.join(directory, word))


def _catalog_ids(catalog: str, names: list[str], library: Library) -> list[int]:
    def is_in_it(variant: Variant) -> bool:
        return variant.catalog is not None and _absolute(library.words[variant.catalog]) == catalog

    offered = {each.name: key for key, each in library.all(Variant).items() if is_in_it(each)}
    if not set(names) <= offered.keys():
        raise Refusal(f"The page no longer has the catalog {catalog}.", "Add it, to run this again from here.")
    return [offered[name] for name in names]
