"""The models and files that the page may use. It refers to them by id, and never names a path."""

import io
import os
import re
import threading
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import TypeVar

from msgspec.structs import replace

from edgeproof.analysis.naming import group_name
from edgeproof.app import offers
from edgeproof.app.offers import Document, Offer, Sample, Unusable, Variant
from edgeproof.app.uploads import INPUTS, LABELS, MODEL, Uploads, role_and_name
from edgeproof.errors import Refusal, in_one_line
from edgeproof.formats.base import suffixes
from edgeproof.formats.downloads.cache import is_remote
from edgeproof.formats.torch import SCRIPT, kind_of
from edgeproof.inputs import gather, images, video
from edgeproof.inputs.files import files_in
from edgeproof.schema.values import Position

T = TypeVar("T", bound=Offer)

PREVIEW_SIDE = 900


class Library:
    def __init__(self, uploads: Uploads) -> None:
        self.uploads = uploads
        self._offers: dict[int, Offer] = {}
        # By id, what the command line calls it: a path, an address, or an id in a catalog.
        self.words: list[str] = []
        self._ids: dict[tuple[type, str, int | None], int] = {}
        # By id, the batch that it was uploaded in.
        self._batches: dict[int, Path] = {}
        self._lock = threading.RLock()

    def all(self, kind: type[T]) -> dict[int, T]:
        return {key: each for key, each in list(self._offers.items()) if isinstance(each, kind)}

    def offer(self, source: str) -> None:
        """Add what the command line names. Only there can a source be code."""
        if is_remote(source):
            self.add_address(source, from_page=False)
            return
        if not os.path.exists(script["file"] if (script := SCRIPT.fullmatch(source)) else source):
            raise Refusal(f"{source} does not exist.", "Check the path.")
        if kind_of(source):
            self._put(source, Variant(name=Path(source).absolute().name, format="torch", precision="", bytes=None))
        if os.path.isdir(source):
            self._add_folder(source)
        elif not kind_of(source):
            self._add_named(source)

    def add_address(self, address: str, from_page: bool = True) -> None:
        if offers.suffix_of(address) == ".json":
            self._add_catalog(address, from_page)
        else:
            self._put(address, replace(offers.remote_variant(address), removable=from_page))

    def _add_named(self, file: str) -> None:
        path = Path(file)
        if offers.suffix_of(file) in suffixes():
            self._put(file, offers.local_variant(file, _model_name(path)))
        elif offers.suffix_of(file) == ".json" and offers.is_catalog(file):
            self._add_catalog(file, from_page=False)
        elif path not in _weights_among(_namesakes(path)):
            found = list(offers.data_offers(file, path.name, "", ""))
            if not found and "data" not in path.suffix:
                raise Refusal(f"{file} is no model, catalog or input.", gather.READABLE)
            for each in found:
                self._put(file, each)

    def _add_folder(self, folder: str) -> None:
        own, title = self.uploads.folder.parent.resolve(), Path(os.path.abspath(folder)).name
        files = [Path(file) for file in files_in(Path(folder)) if not re.search("[\ud800-\udfff]", file)]
        if not Path(folder).resolve().is_relative_to(own):
            files = [file for file in files if not file.resolve().is_relative_to(own)]
        for file in _without_weights(files):
            name, suffix = file.relative_to(folder).as_posix(), file.suffix.lower()
            # Data sets come with XML files too.
            if suffix in offers.CODE_SUFFIXES or (suffix == ".xml" and not file.with_suffix(".bin").exists()):
                continue
            try:
                if suffix in suffixes():
                    self._put(str(file), offers.local_variant(str(file), name))
                else:
                    self._add_data(file, f"{title}/{name}", "", None)
            except Refusal as refusal:
                self._put(str(file), Unusable(name=name, problem=in_one_line(refusal), role=MODEL))

    def _add_data(self, file: Path, name: str, role: str, batch: Path | None) -> bool:
        """Add a file that is no model, and return whether it is of any use."""
        *folders, _ = name.split("/")
        if role == LABELS and not folders:
            self._put(str(file), Document(name=name), batch)
            return True
        # Labels with a file for each sample are offered as their folder.
        for depth, folder in enumerate(reversed(file.parents[: len(folders)])):
            if role == LABELS or (depth and _holds_labels(folder, file)):
                self._put(str(folder), Document(name="/".join(folders[: depth + 1]) + "/"), batch)
                return True
        found = list(offers.data_offers(str(file), name, role, folders[0] if folders else ""))
        for each in found:
            self._put(str(file), each, batch)
        return bool(found)

    def _add_catalog(self, source: str, from_page: bool, batch: Path | None = None) -> None:
        found = offers.catalog_variants(source, from_page)
        number = self._number(Offer, source, None)
        for each in found:
            self._put(each.name, replace(each, catalog=number, removable=from_page), batch)

    def _number(self, kind: type, word: str, catalog: int | None) -> int:
        """Return the id, which stays the same when a file is looked at again."""
        # In the command, a path must not look like a flag, like NAME=PATH or like the word for labels by folder.
        if catalog is None and not is_remote(word) and re.search("^-|=|^folders$", word):
            word = os.path.abspath(word)
        with self._lock:
            key = self._ids.setdefault((kind, word, catalog), len(self.words))
            if key == len(self.words):
                self.words.append(word)
        return key

    def _put(self, word: str, offer: Offer, batch: Path | None = None) -> None:
        key = self._number(type(offer), word, offer.catalog if isinstance(offer, Variant) else None)
        self._offers[key] = replace(offer, id=key, removable=offer.removable or batch is not None)
        if batch:
            self._batches[key] = batch

    # Uploads.

    def restore_uploads(self) -> None:
        for batch in self.uploads.batches():
            with suppress(Refusal, OSError):  # One that cannot be read must not keep the app from starting.
                self._scan(batch)

    def register(self, batch: Path) -> tuple[list[str], list[str]]:
        """Add a batch that has just arrived. Return its problems, and remarks on what was done with its files."""
        if not batch.is_dir():
            raise FileNotFoundError(batch)
        with self._lock:
            self._name_after_role(batch)
            remarks = [*self._join_weights(batch), *self._join_configs(batch)]
            self._scan(batch)
            mine = (each for key, each in self.all(Unusable).items() if self._batches.get(key) == batch)
            return [each.problem for each in mine], remarks

    def _name_after_role(self, batch: Path) -> None:
        """Move the files into a folder "model" where a run would take its name from the batch, as for model.onnx."""
        loose = [file for file in batch.iterdir() if file.is_file() and not file.name.startswith(".")]
        if any(file.suffix.lower() in suffixes() and batch.name in group_name([str(file)]) for file in loose):
            for file in loose:
                self.uploads.move(file, batch / MODEL / file.name)

    def _join_weights(self, new: Path) -> Iterator[str]:
        """Put together a model and its weights that came in different batches, whichever came first."""
        others = [batch for batch in reversed(self.uploads.batches()) if batch != new]
        waiting = {self._batches.get(key) for key in self.all(Unusable)}
        for home in (*(batch for batch in others if batch in waiting), new):
            lacking = [
                (model, each) for model in _files(home) for each in offers.weights_of(model) if not each.exists()
            ]
            for model, wanted in lacking:
                for source in others if home == new else [new]:
                    if not wanted.exists() and (spare := _spare_named(wanted.name, source)):
                        self.uploads.move(spare, wanted)
                        self._scan(source if home == new else home)
                        yield f"{wanted.name} was taken as the weights of {model.name}."

    def _join_configs(self, new: Path) -> Iterator[str]:
        """Put configs that came without a model beside the latest uploaded model, where a run looks for them."""
        files = _files(new)
        models = [key for key, each in self.all(Variant).items() if key in self._batches and each.catalog is None]
        if not models or _has_models(files):
            return
        model = Path(self.words[max(models)])
        for file in files:
            if role_and_name(file, new) == (MODEL, file.name) and file.name in offers.CONFIGS:
                if model.with_name(file.name).exists():
                    yield f"{model.name} already has a {file.name}, which it keeps."
                else:
                    self.uploads.move(file, model.with_name(file.name))
                    yield f"{file.name} was put beside {model.name}."
        self._scan(self._batches[max(models)])

    def _scan(self, batch: Path) -> None:
        for key in [key for key, each in self._batches.items() if each == batch]:
            del self._batches[key], self._offers[key]
        for file in _without_weights(_files(batch)):
            role, name = role_and_name(file, batch)
            try:
                self._add_upload(file, name, role, batch)
            except Refusal as refusal:
                self._put(str(file), Unusable(name=name, problem=in_one_line(refusal), role=role or MODEL), batch)

    def _add_upload(self, file: Path, name: str, role: str, batch: Path) -> None:
        suffix, picked = file.suffix.lower(), "/" not in name
        if role == LABELS:
            self._add_data(file, name, role, batch)
        elif suffix in offers.CODE_SUFFIXES:
            if picked:
                raise Refusal(f"{name} can run code, so the page cannot add it.", offers.NAME_THE_CODE)
        elif suffix in suffixes() and (picked or role != INPUTS):
            self._put(str(file), offers.local_variant(str(file), name), batch)
        elif suffix == ".json" and role != INPUTS and offers.is_catalog(str(file)):
            self._add_catalog(str(file), True, batch)
        elif role == MODEL and picked and (suffix == ".bin" or "data" in suffix):
            raise Refusal(f"{name} seems to hold a model's weights.", "Add the model's .xml, .param or .onnx too.")
        elif not self._add_data(file, name, role, batch) and picked:
            if role != INPUTS:
                offers.local_variant(str(file), name)  # Its refusal says what the file is instead.
            raise Refusal(f"{name} is no model, catalog or input.", gather.READABLE)

    def remove(self, keys: list[int]) -> None:
        """Take offers off the page, and delete their uploaded copies."""
        with self._lock:
            chosen = [self._offers[key] for key in keys if key in self._offers]
            if not all(each.removable for each in chosen):
                raise Refusal("Only what was added through the page can be removed.", "Untick it instead.")
            places: dict[Path, list[Path]] = defaultdict(list)
            for each in chosen:
                catalog = each.catalog if isinstance(each, Variant) else None
                if batch := self._batches.get(each.id):
                    places[batch].append(Path(self.words[each.id if catalog is None else catalog]))
                    continue
                for other in self.all(Variant).values():
                    if other.id == each.id or (catalog is not None and other.catalog == catalog):
                        del self._offers[other.id]
            for batch, files in places.items():
                self._delete(batch, files)
                self._scan(batch)
                if batch not in self._batches.values():  # What is left is of no use, such as a README.
                    self.uploads.delete(batch)

    def _delete(self, batch: Path, files: list[Path]) -> None:
        weights, had_models = _weights_among(files), _has_models(_files(batch))
        for file in files:
            self.uploads.delete(file)
        left = _files(batch)
        unneeded = weights - _weights_among(left)
        if had_models and not _has_models(left):
            # What only came along with the models goes with them. Samples and labels stay.
            kept = {self.words[key] for key in self.all(Sample)}
            unneeded |= {file for file in left if str(file) not in kept and role_and_name(file, batch)[0] == MODEL}
        for file in unneeded:
            self.uploads.delete(file)

    def preview(self, sample: Sample, percent: float) -> bytes:
        """Return a small JPEG of an image, or of a video's frame at `percent`, decoded as a run would decode it."""
        path = self.words[sample.id]
        with self._lock:
            if sample.kind == "video":
                image = video.VideoFile(path, (Position(percent, "percent"),)).read(0)
            else:
                image = images.ImageFile(path).read(0)
        image.thumbnail((PREVIEW_SIDE, PREVIEW_SIDE))
        data = io.BytesIO()
        image.save(data, "JPEG", quality=85)
        return data.getvalue()


def _files(batch: Path) -> list[Path]:
    return [Path(file) for file in files_in(batch)] if batch.is_dir() else []


def _holds_labels(folder: Path, file: Path) -> bool:
    """Return whether this is a data set's YOLO files or masks. Without `images` beside it, `masks` may be a class."""
    return folder.name.lower() in ("labels", "masks") and (file.suffix == ".txt" or (folder.parent / "images").is_dir())


def _spare_named(name: str, batch: Path) -> Path | None:
    """Return a batch's file of this name, unless it is a model or belongs to one."""
    files = _files(batch)
    named = [file for file in files if file.name == name and not _has_models([file])]
    return next((file for file in named if file not in _weights_among(files)), None)


def _namesakes(file: Path) -> list[Path]:
    """Return the files that this one may hold the weights of."""
    return [file.with_suffix(suffix) for suffix in ("", ".xml", ".param") if file.with_suffix(suffix).is_file()]


def _has_models(files: list[Path]) -> bool:
    return any(file.suffix.lower() in suffixes() for file in files)


def _weights_among(files: list[Path]) -> set[Path]:
    return {weights for file in files for weights in offers.weights_of(file)}


def _without_weights(files: list[Path]) -> list[Path]:
    weights = _weights_among(files)
    return [file for file in files if file not in weights]


def _model_name(file: Path) -> str:
    """Return a file's name, with its folder where it is only the "model" that exporters call every file."""
    return f"{file.parent.name}/{file.name}" if file.stem == "model" and file.parent.name else file.name
