"""Finds the files of a model of transformers or timm, in a folder or on the hub. Only safetensors will do."""

import json
import os
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from edgeproof.errors import Refusal, listing
from edgeproof.formats.base import suffixes
from edgeproof.formats.downloads import cache
from edgeproof.formats.downloads.cache import Absent, Unreachable, beside, hub_file
from edgeproof.formats.downloads.download import Fetched, fetch
from edgeproof.formats.read import require_safetensors, sha256_of
from edgeproof.formats.torch import CONFIG, INDEX, REPOSITORY, WEIGHTS
from edgeproof.progress import Progress
from edgeproof.textfile import read_text

MOST_MIB = 64
PICKLES = (".bin", ".pt", ".pth", ".ckpt")
IF_TRUSTED = "If you trust it, load it in a function that returns the module and example inputs, and give FILE.py:NAME."


@dataclass(frozen=True)
class Pretrained:
    library: str
    folder: Path
    config: Fetched
    settings: dict[str, Any]
    weights: list[str]
    # By file, with the weights first.
    hashes: dict[str, str]


def fetch_pretrained(source: str, progress: Progress) -> Pretrained:
    named = REPOSITORY.fullmatch(source)
    place = f"hf:{named['repository']}/{CONFIG}@{named['revision'] or 'main'}" if named else str(Path(source, CONFIG))
    try:
        config = fetch(place, progress)
    except Absent as absent:
        if not (names := _file_names(place)):
            raise Refusal(absent.problem.replace(place, source), absent.fix) from None
        raise _no_model(source, place, names, CONFIG) from None

    def get(name: str) -> Path:
        if not (file := fetch(beside(config.source, name), progress).path).is_file():
            raise Absent(f"{source} lacks {name}.", "Copy it there, from where the model came.")
        return file

    settings = _json(config.path, f"The {CONFIG} of {source}")
    if settings.get("auto_map") or "transformers_weights" in settings:
        raise Refusal(f"{source} needs code of its own to load, and edgeproof runs no remote code.", IF_TRUSTED)
    if settings.get("quantization_config"):
        raise Refusal(f"{source} is quantized already.", "Give the float model that it was made from.")
    if not named and Path(source, "adapter_config.json").exists():
        raise Refusal(f"{source} holds an adapter.", "Merge it into the weights, and save those in another folder.")
    files = _weights(source, config.source, get) | {CONFIG: config.path}
    weights = [name for name in files if name.endswith(".safetensors")]
    for name in weights:
        require_safetensors(files[name])
    return Pretrained(
        library=_library(source, settings),
        folder=cache.bundle(files) if named else Path(os.path.abspath(source)),
        config=config,
        settings=settings,
        weights=weights,
        # The cache keeps each file in a folder that is named by its hash.
        hashes={name: file.parent.name if named else sha256_of(file) for name, file in files.items()},
    )


def _json(file: Path, called: str) -> dict[str, Any]:
    try:
        found = json.loads(read_text(file, MOST_MIB))
    except (ValueError, RecursionError) as error:
        raise Refusal(f"{called} is not valid JSON: {error}.", "Download or save it again.") from None
    return found if isinstance(found, dict) else {}


def _library(source: str, settings: dict[str, Any]) -> str:
    classes = settings.get("architectures")
    if isinstance(classes, list) and classes and isinstance(classes[0], str):
        return "transformers"
    if isinstance(settings.get("architecture"), str):
        return "timm"
    raise Refusal(
        f"The {CONFIG} of {source} does not say which model it is.",
        'Add the class that was saved, as in "architectures": ["BertForSequenceClassification"].',
    )


def _weights(source: str, config: str, get: Callable[[str], Path]) -> dict[str, Path]:
    """Return the one file of weights, or else the shards and their index."""
    try:
        return {WEIGHTS: get(WEIGHTS)}
    except (Absent, Unreachable) as single:
        try:
            index = get(INDEX)
        except (Absent, Unreachable) as sharded:
            if unreachable := [each for each in (single, sharded) if isinstance(each, Unreachable)]:
                raise unreachable[0] from None
            raise _no_model(source, config, _file_names(config), WEIGHTS) from None
    places = _json(index, f"The {INDEX} of {source}").get("weight_map")
    shards = sorted(set(map(str, places.values()))) if isinstance(places, dict) else []
    if not shards or not all(name.endswith(".safetensors") and not set(name) & set("/\\:@") for name in shards):
        raise Refusal(f"The {INDEX} of {source} must list safetensors files beside it.", "Download or save it again.")
    return {name: get(name) for name in shards} | {INDEX: index}


def _file_names(config: str) -> list[str]:
    """Return the files of the repository or the folder that this config.json is in, as far as they can be listed."""
    if hub := hub_file(config):
        from edgeproof.formats.downloads.hub import file_names

        return file_names(hub)
    return sorted(os.listdir(Path(config).parent))


def _no_model(source: str, config: str, names: list[str], lacking: str) -> Refusal:
    readable = [name for name in names if suffixes().get(Path(name).suffix.lower()) not in (None, "torch")]
    if readable:
        # The shortest name is usually that of the float model.
        first = beside(config, min(readable, key=lambda name: (not name.endswith(".onnx"), len(name))))
        problem = f"{source} has no {lacking}, but it has {listing(readable, 3)}."
        return Refusal(problem, f"Name the file, such as {first.removesuffix('@main')}.")
    if pickles := [name for name in names if name.endswith(PICKLES)]:
        problem = f"{source} has no {lacking}. Its {listing(pickles, 2)} was not opened, as loading that can run code."
        return Refusal(problem, IF_TRUSTED)
    return Refusal(f"{source} has no {lacking}.", "Give a model of transformers or timm that was saved as safetensors.")
