"""What a file is to the page: a model, a sample, a document such as labels, or something that cannot be used."""

import os
import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Literal

from msgspec import Struct

from edgeproof.app import uploads
from edgeproof.errors import Refusal, listing
from edgeproof.formats.base import suffixes
from edgeproof.formats.downloads import download
from edgeproof.formats.downloads.cache import is_remote
from edgeproof.formats.read import read_model, require_inside, side_files
from edgeproof.formats.torch import kind_of
from edgeproof.inputs import gather, images, text, video
from edgeproof.inputs.shipped import SIDE_FILES
from edgeproof.progress import no_progress

DOCUMENT_SUFFIXES = {*text.SUFFIXES, ".npy", ".yaml", ".yml", ".pbtxt", ".names"}
CONFIGS = {*SIDE_FILES, "vocab.txt"}
CATALOG_HEAD_BYTES = 1 << 20
NAME_THE_CODE = "If you trust it, start the app with it: `edgeproof serve MODEL.pt2` or `edgeproof serve FILE.py:NAME`."
CODE_SUFFIXES = (".py", ".pt2", ".torch")


class Offer(Struct, frozen=True, kw_only=True):
    id: int = 0
    name: str
    # Whether it came through the page, which can then remove it.
    removable: bool = False


class Variant(Offer, frozen=True, kw_only=True):
    format: str
    precision: str
    bytes: int | None
    # From a catalog: its id, and the model that this is a variant of.
    catalog: int | None = None
    family: str = ""


class Sample(Offer, frozen=True, kw_only=True):
    kind: Literal["picture", "video", "other"]
    bytes: int
    # Which reader takes it: image, array, raw, sound or text.
    holds: str
    # The folder that it came in, if any.
    folder: str = ""


class Document(Offer, frozen=True, kw_only=True):
    """A file or folder that a setting may name: labels, the classes' names or a tokenizer."""


class Unusable(Offer, frozen=True, kw_only=True):
    problem: str
    role: str


def suffix_of(source: str) -> str:
    return Path(re.sub(r"[?#@][^/]*$", "", source) if is_remote(source) else source).suffix.lower()


def weights_of(file: Path) -> list[Path]:
    """Return the files of weights that a model names inside its own folder, whether they are there or not."""
    model_format = suffixes().get(file.suffix.lower(), "torch")
    with suppress(Refusal, OSError):
        names = [] if model_format == "torch" else side_files(file, model_format)
        for name in names:
            require_inside(file, name)
        return [file.parent / name for name in names]
    return []


def is_catalog(file: str) -> bool:
    with suppress(OSError), open(file, "rb") as opened:
        return b'"variants"' in opened.read(CATALOG_HEAD_BYTES).replace(b"\0", b"")
    return False


def remote_variant(address: str) -> Variant:
    model_format = "torch" if kind_of(address) else suffixes().get(suffix_of(address))
    if suffix_of(address) in CODE_SUFFIXES and not kind_of(address):
        raise Refusal(f"{address} is code, which is never taken from an address.", NAME_THE_CODE)
    if model_format is None:
        raise Refusal(
            f"{address} is neither a model nor a catalog.",
            "Give the address of a model's file or of a catalog's .json, or hf:OWNER/REPO for a PyTorch model.",
        )
    return Variant(name=address, format=model_format, precision="", bytes=None)


def local_variant(file: str, name: str) -> Variant:
    if missing := [each.name for each in weights_of(Path(file)) if not each.exists()]:
        raise Refusal(f"{name} keeps its weights in {listing(missing)}.", "Add that too.")
    model = read_model(file)
    return Variant(name=name, format=model.format, precision=model.precision, bytes=model.bytes)


def data_offers(file: str, name: str, role: str, folder: str) -> Iterator[Offer]:
    """Yield what a file that is no model can serve as. A table can be both samples and labels."""
    suffix = suffix_of(file)
    if suffix in gather.SUFFIXES and role != uploads.LABELS and Path(file).name not in CONFIGS:
        kind: Literal["picture", "video", "other"] = "other"
        if suffix in video.SUFFIXES:
            kind = "video"
        elif suffix in images.SUFFIXES:
            kind = "picture"
        yield Sample(name=name, kind=kind, bytes=os.path.getsize(file), holds=gather.SUFFIXES[suffix], folder=folder)
    if suffix in DOCUMENT_SUFFIXES:
        yield Document(name=name)


def catalog_variants(source: str, from_page: bool) -> list[Variant]:
    """Return a catalog's variants, named by their ids. One from the page may name no code, and no file elsewhere."""
    found = []
    for name, entry in download.merged([source], no_progress).items():
        file = entry["file"]
        if name.startswith("-") or (from_page and not is_remote(file) and not _is_plain_model_beside(file, source)):
            raise Refusal(
                f"The catalog's entry {name} has an id that starts with -, or names code or a file outside the upload.",
                "If you trust it, start the app with it: `edgeproof serve CATALOG.json`.",
            )
        size = entry.get("sizeBytes")
        found.append(
            Variant(
                name=name,
                format=suffixes().get(suffix_of(file), "onnx"),
                precision=str(entry.get("precision", entry.get("policy", ""))),
                bytes=size if type(size) is int else None,
                family=str(entry.get("model", name)),
            )
        )
    return found


def _is_plain_model_beside(file: str, catalog: str) -> bool:
    is_model = suffixes().get(suffix_of(file), "torch") != "torch" and not os.path.isdir(file)
    return is_model and not is_remote(catalog) and Path(file).resolve().is_relative_to(Path(catalog).resolve().parent)
