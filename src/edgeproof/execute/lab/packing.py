"""Find all the files that a plan names, so that they can be sent to a machine that shares no disk with this one."""

import hashlib
import os
import re
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import cache, partial
from modulefinder import ModuleFinder
from pathlib import Path

import msgspec
from msgspec.structs import replace

from edgeproof.errors import Refusal
from edgeproof.execute.lab.task import ROOT, Job
from edgeproof.execute.route_selection import named_routes
from edgeproof.formats.compiled import targets
from edgeproof.formats.downloads.cache import is_remote
from edgeproof.formats.downloads.download import Fetched, fetch_model
from edgeproof.formats.read import identify, side_files
from edgeproof.formats.torch import SCRIPT, kind_of
from edgeproof.inputs.files import files_in
from edgeproof.inputs.labels.reading import BOX_SUFFIXES, MASK_SUFFIXES
from edgeproof.inputs.shipped import SIDE_FILES, Shipped
from edgeproof.inputs.text import SUFFIXES as TEXT_SUFFIXES
from edgeproof.inputs.tokenizing import tokenizer_files
from edgeproof.progress import Progress
from edgeproof.schema.plan import SETTINGS, GroupPlan, Plan, settings_of, with_settings
from edgeproof.schema.setting import PathKind

# Files that travel together: where each is to lie, and where it is now.
Contents = tuple[tuple[str, str], ...]
DOWNLOADS = "/.downloads"
WEB_FILES = ("runtime", "tarball")


class Finder:
    """Cached file look-ups, so that each name is looked up once however many jobs have it."""

    def __init__(self, progress: Progress) -> None:
        self.progress = progress
        self.model, self.files, self.script = cache(self._model), cache(_files), cache(_script)
        self.real_path = cache(os.path.realpath)

    def _model(self, source: str, sha256: str | None) -> tuple[Fetched, list[str]] | None:
        """Fetch a model, and return it with the names of its weight files, or None if it cannot be fetched.

        What is wrong with a file is for the job to report, as any run would.
        """
        try:
            fetched = fetch_model(source, self.progress, sha256 if is_remote(source) else None)
        except Refusal:
            return None
        with suppress(Refusal):
            return fetched, side_files(fetched.path, identify(fetched.path))
        return fetched, []


class Packing:
    """One job and its files.

    Relative paths stay, since it runs in a copy of the working folder; absolute ones get ROOT.
    """

    def __init__(self, plan: Plan, finder: Finder) -> None:
        self.parcels: list[Contents] = []
        self.revisions: dict[str, str | None] = {}
        self._finder = finder
        self._folders: list[str] = []
        self._sources: dict[str, str] = {}
        self._samples: list[str] = []
        plan = replace(plan, groups=tuple(map(self._group, plan.groups)))
        self.job = Job(plan, os.getcwd(), self._folders, self._links(), self._sources)

    def _group(self, group: GroupPlan) -> GroupPlan:
        variants = {source: self._variant(source, group) for source in group.variants}
        baseline = variants[group.variants[0]]
        # The samples come first, since they decide which other files are needed.
        packers: dict[PathKind, Callable[[str], str]] = {
            "samples": self._input,
            "tokenizer": self._tokenizer,
            "function": self._function,
            "labels": self._labels,
            "file": self._path,
            "live": _there,  # It is added to the run afterwards.
        }
        given, packed = settings_of(group), dict[str, object]()
        for kind, pack in packers.items():
            for name, value in given.items():
                if value and SETTINGS[name].path == kind:
                    packed[name] = pack(value) if isinstance(value, str) else tuple(map(pack, value))
        # An environment does not travel, so its path must be the worker's too, whatever folder the job runs in.
        if (python := group.inputs.function_python) and os.path.exists(python):
            packed["function_python"] = os.path.abspath(python)
        if not group.inputs.tokenizer:
            self._tokenizer_beside(group, baseline)
        for source, there in variants.items():
            self._side_files(source, group.hashes.get(source), there)
        return replace(
            with_settings(group, packed),
            variants=tuple(variants[source] for source in group.variants),
            hashes={variants.get(source, source): sha256 for source, sha256 in group.hashes.items()},
            routes=tuple(map(partial(self._route, group), group.routes)),
        )

    def _add(self, files: Iterable[tuple[str, str]]) -> None:
        contents = tuple((os.path.abspath(place), file) for place, file in files if os.path.isfile(file))
        if contents and contents not in self.parcels:
            self.parcels.append(contents)

    def _path(self, path: str, with_contents: bool = True) -> str:
        if os.path.isdir(path):
            self._folders.append(os.path.abspath(path))
        if with_contents or not os.path.isdir(path):
            self.parcels += [files] if (files := self._finder.files(path)) and files not in self.parcels else []
        return _there(path)

    def _labels(self, path: str) -> str:
        """Pack the labels. Of a folder, only masks and boxes are sent: a class's folder counts by its name alone."""
        if path == "folders":
            return path
        if os.path.isdir(path):
            samples, kinds = set(map(os.path.abspath, self._samples)), (*MASK_SUFFIXES, *BOX_SUFFIXES)
            files = (each for each in self._finder.files(path) if each[0] not in samples)
            self._add(each for each in files if each[0].lower().endswith(kinds))
        return self._path(path, with_contents=False)

    def _side_files(self, source: str, sha256: str | None, there: str) -> None:
        """Add the files beside a variant that name its classes, or say how its inputs are prepared."""
        if found := self._finder.model(source, sha256):
            folder = Path(there.removeprefix(ROOT)).parent
            shipped = Shipped(found[0].source, self._finder.progress)
            files = {name: shipped.file(name) for name in SIDE_FILES}
            self._add((str(folder / name), str(file)) for name, file in files.items() if file)

    def _input(self, path: str) -> str:
        name, equals, rest = path.partition("=")
        named = equals and not os.path.exists(path) and os.path.exists(rest := os.path.expanduser(rest))
        self._samples += [file for _, file in self._finder.files(rest if named else path)]
        return f"{name}={self._path(rest)}" if named else self._path(path)

    def _links(self) -> dict[bytes, bytes]:
        """Map each sample that is another sample under a second name to that one.

        A calibration sample must not be used in the checks, and a link is how one file comes to be in both folders.
        """
        first: dict[str, str] = {}
        same = {
            os.path.abspath(f): first.setdefault(self._finder.real_path(f), os.path.abspath(f)) for f in self._samples
        }
        return {os.fsencode(link): os.fsencode(file) for link, file in same.items() if link != file}

    def _pytorch(self, source: str) -> str:
        """Pack a function's script, or a folder's model. The worker fetches a repository itself."""
        if kind_of(source) == "repository":
            return source
        folder = Path(source)
        if script := SCRIPT.fullmatch(source):
            self._function(source)
            folder = Path(script["file"]).parent
        names = [*SIDE_FILES, "vocab.txt", "added_tokens.json"]
        names += [] if script else [file.name for file in sorted(folder.glob("*.safetensors*"))]
        self._add((str(folder / name), str(folder / name)) for name in names)
        return _there(source)

    def _variant(self, source: str, group: GroupPlan) -> str:
        if kind_of(source) in ("repository", "folder", "script"):
            return self._pytorch(source)
        folder = f"{DOWNLOADS}/{hashlib.sha256(os.fsencode(source)).hexdigest()[:16]}"
        there = self._model(source, group.hashes.get(source), folder)
        twins = {name for target in targets().values() if (name := target.plain_name(source))}
        named = named_routes(group)
        for target in () if twins else targets().values():
            if target.route and (not named or any(map(target.serves, named))):
                twins.update(filter(None, [target.compiled_name(source)]))
        for twin in twins:
            self._model(twin, None, folder)
        return there

    def _model(self, source: str, sha256: str | None, downloads: str) -> str:
        if (found := self._finder.model(source, sha256)) is None:
            return source if is_remote(source) else _there(source)
        (fetched, weights), place = found, source
        if is_remote(source):
            place = f"{downloads}/{fetched.path.name}"
            self._sources[place], self.revisions[source] = source, fetched.revision
        beside = [(str(Path(place).parent / name), str(fetched.path.parent / name)) for name in weights]
        self._add([(place, str(fetched.path)), *beside])
        return _there(place)

    def _tokenizer(self, named: str) -> str:
        try:
            file, *settings = tokenizer_files(named, Shipped(named, self._finder.progress))
        except Refusal:
            if is_remote(named):
                raise
            return self._path(named, with_contents=False)
        self._add((str(file.with_name(each.name)), str(each)) for each in settings)
        return self._path(str(file))

    def _tokenizer_beside(self, group: GroupPlan, baseline: str) -> None:
        found = self._finder.model(group.variants[0], group.hashes.get(group.variants[0]))
        if found and any(Path(file).suffix.lower() in TEXT_SUFFIXES for file in self._samples):
            with suppress(Refusal):
                files = tokenizer_files(None, Shipped(found[0].source, self._finder.progress))
                self._add((str(Path(baseline.removeprefix(ROOT)).with_name(file.name)), str(file)) for file in files)

    def _function(self, name: str) -> str:
        """Pack the script of a user's function. A function from a module must be installed on the worker."""
        file = name.rpartition(":")[0].removesuffix(".py") + ".py"
        if not os.path.isfile(file):
            return name
        self._add(self._finder.script(file))
        return _there(name)

    def _route(self, group: GroupPlan, text: str) -> str:
        """Pack a route's function and web runtime files. Its other paths are the board's."""
        route = named_routes(replace(group, routes=(text,)))[0]
        for key, value in route.options.items():
            if key == "function" or (route.runtime == "web" and key in WEB_FILES and os.path.exists(value)):
                there = self._function(value) if key == "function" else self._path(value)
                if found := re.search(rf",\s*{key}\s*=\s*({re.escape(value)}|[^,]*)", text):
                    text = f"{text[: found.start(1)]}{there}{text[found.end(1) :]}"
        return text


def read_parcel(contents: Contents) -> bytes:
    try:
        return msgspec.msgpack.encode({os.fsencode(place): Path(file).read_bytes() for place, file in contents})
    except OSError as error:
        raise Refusal(f"Cannot read {error.filename}: {error.strerror}.", "Check its permissions.") from None


def _there(path: str) -> str:
    return ROOT + path if os.path.isabs(path) else path


def _files(path: str) -> Contents:
    return tuple((os.path.abspath(file), file) for file in files_in(Path(path)) if os.path.isfile(file))


def _script(file: str) -> Contents:
    """Return a script and the files beside it that it imports."""
    finder = ModuleFinder([str(Path(file).absolute().parent)])
    with suppress(SyntaxError, ImportError, OSError, ValueError):
        finder.run_script(file)
    found = [file, *filter(None, (getattr(module, "__file__", None) for module in finder.modules.values()))]
    return tuple({os.path.abspath(each): each for each in found}.items())
