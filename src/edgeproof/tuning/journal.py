"""What a search keeps in its folder until it is complete: what was asked, how far it got, and each trial's record."""

import hashlib
import os
import shutil
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeVar

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from edgeproof.errors import Refusal, listing, plural
from edgeproof.execute.making import FeedOf
from edgeproof.formats.description import Model
from edgeproof.inputs.feed import Feed
from edgeproof.inputs.files import content_of, file_of, files_in
from edgeproof.inputs.text import Sentences
from edgeproof.inputs.tokenizing import tokenizer_files
from edgeproof.plugins import Function, load_function
from edgeproof.schema import store
from edgeproof.schema.plan import GroupPlan, Purpose, Route
from edgeproof.schema.result import Machine
from edgeproof.schema.values import Recipe
from edgeproof.tuning.samples import Shares

SCHEMA = "edgeproof.search/1"
REQUEST, STATE = "request.json", "state.json"

# A candidate. The user's own file has no recipe.
Key = tuple[Recipe | None, Route]
T = TypeVar("T")


class Request(Struct, frozen=True, kw_only=True):
    schema: str = SCHEMA
    # The folder that the plan's relative paths are relative to.
    directory: str
    plan: GroupPlan
    goal: str
    # None to choose one from the model's cost.
    budget: float | None
    fix_shapes: bool = False
    # The settings as they were given, for the plan file that is written at the end.
    settings: dict[str, Any]
    machine: Machine
    # A hash of each thing that the trials depend on, by its name.
    sources: dict[str, str]


class Trial(Struct):
    """A short run of the search, logged before it starts.

    Its record, in the folder `number`, tells whether it ended.
    """

    number: int
    purpose: Purpose
    candidates: list[Key]
    seconds: float = 0


class MadeFile(Struct, frozen=True):
    recipe: Recipe
    path: str
    words: str
    hashes: list[str]


class State(Struct, frozen=True, kw_only=True):
    schema: str = SCHEMA
    # The seconds of the budget that are used up.
    spent: float = 0
    # The budget and the split of the samples, once they are fitted to each other.
    budget: float | None = None
    shares: Shares | None = None
    fixed_seconds: float = 0
    sample_seconds: float = 0
    trials: list[Trial] = []
    made: list[MadeFile] = []
    # What a converter refused, and why.
    refused: list[tuple[Recipe, str]] = []
    rankings: list[tuple[Recipe, list[str]]] = []
    fixing: list[Key] = []
    # Whether only the confirmation is left, and what the budget left no time for.
    explored: bool = False
    untried: list[str] = []
    # The files in the run's folder that belong to the winner so far.
    handed_over: list[str] = []


class Journal:
    def __init__(self, folder: Path, request: Request, state: State) -> None:
        """Hold the request and the state of the search in the run's `folder`."""
        self.folder, self.request, self.state = folder, request, state
        self.home = folder / store.SEARCH

    @classmethod
    def read(cls, folder: Path) -> "Journal":
        home = folder / store.SEARCH
        return cls(folder, _read(home / REQUEST, Request), _read(home / STATE, State))

    @staticmethod
    def is_in(folder: Path) -> bool:
        return (folder / store.SEARCH / REQUEST).is_file()

    def write_all(self) -> None:
        with store.writing(self.folder):
            self.home.mkdir(exist_ok=True)
            self.write(self.state)
            store.write_whole(self.home / REQUEST, store.to_json(self.request))

    def write(self, state: State) -> None:
        with store.writing(self.folder):
            store.write_whole(self.home / STATE, store.to_json(state))
        self.state = state

    def discard(self) -> None:
        """Remove the whole run after a refusal, so that the corrected command can use the same folder."""
        shutil.rmtree(self.home, ignore_errors=True)
        with suppress(OSError):
            for name in (store.EVENTS, store.HEADER):
                (self.folder / name).unlink(missing_ok=True)
            self.folder.rmdir()


def _read(file: Path, kind: type[T]) -> T:
    try:
        store.require_schema(text := file.read_bytes(), [SCHEMA], file)
        return msgspec.json.decode(text, type=kind)
    except (OSError, msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise Refusal(f"{file} is damaged: {error}.", "Restore it, or tune again.") from None


# Hashes of all that a search's trials depend on, so that no trial is reused after a change.

SAMPLES, TENSORS = "the list of samples", "the way in which samples are prepared"
SHIPPED = "the tokenizer or a configuration beside the model"


def hash_sources(
    plan: GroupPlan, model: Model, feed: Feed, feed_of: FeedOf, functions: Mapping[str, Function]
) -> dict[str, str]:
    """Return a hash of each thing that the trials depend on, by a name that the user knows."""
    feeds = [feed, feed_of(replace(plan.inputs, paths=plan.making.calibration))] if plan.making.calibration else [feed]
    columns = [slot.column for each in feeds for slot in each.slots]
    names = [column.name(k) for column in columns for k in range(column.count)]
    checking = plan.checking
    named = filter(None, (checking.labels, checking.label_names, plan.inputs.tokenizer, *checking.expected))
    files = [*map(file_of, names), *(file for path in named for file in files_in(Path(path)))]
    found = {plan.variants[0]: " ".join(model.hashes.values())}
    found |= {file: content_of(file) for file in dict.fromkeys(files) if os.path.isfile(file)}
    found |= _functions(plan, functions)
    found[SHIPPED] = _hash(*(content_of(str(file)) for file in _shipped(plan, feed)))
    # The first sample stands for what no file shows, such as a module that a function imports. It may be random.
    first, again = _first_sample(feed), _first_sample(feed)
    return found | {SAMPLES: _hash(*names), TENSORS: first if first == again else "random"}


def _shipped(plan: GroupPlan, feed: Feed) -> Iterator[Path]:
    """Yield the side files that the samples were prepared by."""
    for slot in feed.slots[:1]:
        yield from sorted(slot.baseline.shipped.used)
    sources = (source for slot in feed.slots for source in slot.column.sources[:1])
    if any(isinstance(source, Sentences) and source.tokenizer for source in sources):
        yield from tokenizer_files(plan.inputs.tokenizer, feed.slots[0].baseline.shipped)


def _first_sample(feed: Feed) -> str:
    return _hash(*(value.tolist() if value.dtype == object else value.tobytes() for value in feed.sample(0)[0]))


def _functions(plan: GroupPlan, given: Mapping[str, Function]) -> Iterator[tuple[str, str]]:
    """Yield the name of each user function, and a hash of its module's source.

    For a function given from Python, only its own source is hashed, since its script changes in order to resume.
    """
    for name in (plan.inputs.preprocess, plan.checking.metric):
        if (loaded := load_function(name, given, plan.inputs.function_python)) and loaded.source:
            yield loaded.name, _hash(loaded.source)


def _hash(*values: object) -> str:
    digest = hashlib.sha256()
    for value in values:
        digest.update(value if isinstance(value, bytes) else ascii(value).encode())
    return digest.hexdigest()


def require_unchanged(request: Request, sources: Mapping[str, str], machine: Machine) -> None:
    before = request.sources
    changes = [f"{name} is gone" for name in before if name not in sources]
    changes += [f"{name} is new" for name in sources if name not in (*before, SHIPPED)]
    changed = [name for name in sources if before.get(name, sources[name]) != sources[name]]
    changes += [f"{name} has changed" for name in changed if name not in (SAMPLES, TENSORS)]
    # These two follow from most other changes, so they are named only where nothing else is.
    if changes := changes or [f"{name} has changed" for name in changed]:
        raise Refusal(
            f"The trials so far no longer hold: {listing(changes)}.", "Put back what was there, or tune again."
        )
    if _processor(machine) != _processor(request.machine):
        raise Refusal(
            f"The search began on {_processor(request.machine)}, and this is {_processor(machine)}.",
            "Finish it where it began, or tune again.",
        )


def _processor(machine: Machine) -> str:
    return f"{machine.cpu} ({machine.architecture}, {machine.cores} {plural('core', machine.cores)})"
