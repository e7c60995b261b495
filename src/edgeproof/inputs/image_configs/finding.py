"""Finds the settings that describe a variant's image input, and checks that they fit it."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import yaml

from edgeproof.errors import Refusal
from edgeproof.formats.base import format_of
from edgeproof.inputs.framing import size_text
from edgeproof.inputs.image_configs import libraries, transformers
from edgeproof.inputs.image_configs.base import ImageConfig, Unusable
from edgeproof.inputs.image_configs.libraries import Fixed
from edgeproof.inputs.normalization import INSIDE
from edgeproof.inputs.shipped import MOST_MIB, Shipped
from edgeproof.inputs.slots import Port
from edgeproof.textfile import read_text


def find_config(port: Port) -> tuple[ImageConfig | None, list[str]]:
    """Return the first settings that fit the input, and for each that did not, a sentence that says why."""
    problems = []
    for source, read in _candidates(port):
        try:
            config = read()
            _require_fitting(config, port)
        except Unusable as reason:
            problems.append(f"{source} was not used: it {reason}.")
        else:
            return config, problems
    return None, problems


def _candidates(port: Port) -> Iterator[tuple[str, Callable[[], ImageConfig]]]:
    """Yield each source with its reader. What is inside the model comes first, since it cannot be another's."""
    model, shipped, fixed = port.model, port.shipped, _fixed(port)
    metadata = format_of(model).metadata(model)
    if libraries.is_ultralytics(metadata, model):
        yield INSIDE, partial(libraries.ultralytics, metadata, INSIDE, fixed)
    if "character" in metadata and libraries.reads_lines(model) and _declared(port, "C") in (None, 3):
        yield INSIDE, partial(libraries.paddle_recognizer, INSIDE, (libraries.LINE[0], fixed[1] or libraries.LINE[1]))
    config = shipped.config("config.json")
    processors = {"processor_config.json": shipped.config("processor_config.json").get("image_processor")}
    processors["preprocessor_config.json"] = shipped.config("preprocessor_config.json")
    for name, settings in processors.items():
        if settings and isinstance(settings, dict):
            yield name, partial(transformers.read, settings, name, config.get("model_type"))
    # Older files of timm's are the settings themselves.
    if isinstance(cfg := config if {"input_size", "crop_pct"} <= config.keys() else config.get("pretrained_cfg"), dict):
        yield "config.json", partial(libraries.timm, cfg, "config.json", fixed)
    if libraries.is_ultralytics(exported := _yaml(shipped, "metadata.yaml"), model):
        yield "metadata.yaml", partial(libraries.ultralytics, exported, "metadata.yaml", fixed)
    if "PreProcess" in (steps := _yaml(shipped, "inference.yml")):
        yield "inference.yml", partial(libraries.paddle, steps, "inference.yml", fixed, model)


def _yaml(shipped: Shipped, name: str) -> dict[str, Any]:
    if (file := shipped.file(name)) is None:
        return {}
    try:
        found = yaml.load(read_text(file, MOST_MIB), _Loader)
    except (yaml.YAMLError, ValueError, RecursionError) as error:
        problem = f"{file}, which lies beside the model, is not valid YAML: {' '.join(str(error).split())[:200]}."
        raise Refusal(problem, "Export it again, or remove it.") from None
    return found if isinstance(found, dict) else {}


class _Loader(yaml.SafeLoader):
    """Reads plain data only. A value with another tag, such as a lone = in a list of characters, is None."""


_Loader.add_multi_constructor("", lambda *_: None)


def _declared(port: Port, axis: str) -> int | None:
    """Return the size that the model's own file gives an axis."""
    assert port.layout is not None
    return port.layout.size(port.tensor.shape, axis) if port.tensor.shape else None


def _fixed(port: Port) -> Fixed:
    return _declared(port, "W"), _declared(port, "H")


def _require_fitting(config: ImageConfig, port: Port) -> None:
    assert port.layout is not None and port.shape is not None
    if (channels := port.layout.size(port.shape, "C")) != config.channels:
        raise Unusable(f"is for images of {config.channels} channels, and the model takes {channels}")
    size = config.framing.made_for if config.framing else None
    if size and any(own not in (None, wanted) for own, wanted in zip(_fixed(port), size, strict=True)):
        raise Unusable(f"is for images of {size_text(size)}, and the model takes {port.tensor.shape_text}")
