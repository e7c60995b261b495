"""What the passes over one group share: their context, the copies of models that they run, and concurrent runs."""

import shutil
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

from msgspec.structs import replace

from edgeproof.execute.group import PreparedGroup
from edgeproof.formats.base import ExactCopy, RandomOperators, format_of
from edgeproof.formats.description import Model
from edgeproof.hosts.base import Host
from edgeproof.notes import Note
from edgeproof.planning.routes import device_of
from edgeproof.progress import Progress
from edgeproof.schema.performance import Placement
from edgeproof.schema.plan import Route
from edgeproof.schema.record import Candidate, Failed, Noted
from edgeproof.schema.result import Status
from edgeproof.schema.store import RunWriter
from edgeproof.worker import scratch
from edgeproof.worker.messages import Tensors

# Runs on one machine see each other, since one that is at work disturbs the other's timing.

PREFIX = f"{scratch.PREFIX}run-"
DISTURBED = Note(
    "machine-busy",
    "Another run of edgeproof was at work on this machine meanwhile. Times may be too high; run one at a time.",
)


@dataclass(frozen=True)
class ConcurrentRuns:
    """Detect other runs on this machine. `own` is the scratch folder that stands for this run."""

    own: str | None = None

    def present(self) -> bool:
        return self.own is not None and any(other != self.own for other in scratch.sweep(prefix=PREFIX))


@contextmanager
def joining() -> Iterator[ConcurrentRuns]:
    """Make this run visible to others on this machine, and yield what detects them."""
    with ExitStack() as stack:
        runs = ConcurrentRuns()
        with suppress(OSError):  # A temporary folder that is full costs the rows that need it, and not the run.
            runs = ConcurrentRuns(stack.enter_context(scratch.folder(prefix=PREFIX)))
            stack.callback(scratch.sweep)  # For what an agent that was killed has left.
        yield runs


# The files that a group's checks run in place of those with random operators: copies whose noise is fixed.


class FixedNoise:
    def __init__(self) -> None:
        self._stack = ExitStack()
        self._folder: Path | None = None
        self._operators: dict[str, RandomOperators | None] = {}
        self._copies: dict[str, Model] = {}

    def operators(self, model: Model) -> RandomOperators | None:
        """Return the model's random operators. They have streams only if its copy was made."""
        if model.path not in self._operators:
            self._forget_removed()
            found = None
            try:
                found = format_of(model).random_operators(model)
                if found.streams:
                    copy = self._new_folder() / Path(model.path).name
                    format_of(model).fix_noise(model, copy)
                    self._copies[model.path] = replace(model, path=str(copy))
            except Exception:  # Whatever a parser raises, the file itself can still be checked.
                found = found and RandomOperators(found.types)
            self._operators[model.path] = found if found and found.types else None
        return self._operators[model.path]

    def copy_of(self, model: Model) -> Model | None:
        """Return the copy that the checks run, or None if they run the model itself."""
        return self._copies.get(model.path) if self.operators(model) else None

    def close(self) -> None:
        self._stack.close()

    def _new_folder(self) -> Path:
        self._folder = self._folder or Path(self._stack.enter_context(scratch.folder()))
        return Path(tempfile.mkdtemp(dir=self._folder))

    def _forget_removed(self) -> None:
        """Remove the copies of short-lived models, such as those with their layers exposed."""
        for source in [source for source in self._operators if not Path(source).exists()]:
            del self._operators[source]
            if copy := self._copies.pop(source, None):
                shutil.rmtree(Path(copy.path).parent, ignore_errors=True)


# The files that a group's references run: each model itself, or an exact copy of it in a scratch folder.


class NoExactCopy(Exception):
    """A model needs an exact copy, and that could not be made; the text says why."""


class ReferenceFiles:
    def __init__(self) -> None:
        self._stack = ExitStack()
        self._folder: Path | None = None
        self._copies: dict[str, ExactCopy | None] = {}
        self._count = 0

    def copy_for(self, model: Model, route: Route) -> ExactCopy | None:
        """Return the copy that a reference on this route runs, or None if it runs the model itself."""
        if route.runtime == "openvino":  # Its properties make it exact.
            return None
        if model.path not in self._copies:
            self._forget_removed()
            try:
                self._copies[model.path] = format_of(model).exact_copy(model, self._new_path(Path(model.path).suffix))
            except Exception as error:  # A damaged file must cost only these kernels, whatever its parser raises.
                raise NoExactCopy(f"Its copy with exact arithmetic could not be made: {error}.") from None
        return self._copies[model.path]

    def close(self) -> None:
        self._stack.close()

    def _new_path(self, suffix: str) -> Path:
        self._folder = self._folder or Path(self._stack.enter_context(scratch.folder()))
        self._count += 1
        return self._folder / f"exact-{self._count}{suffix}"

    def _forget_removed(self) -> None:
        """Remove the copies of short-lived models, such as those with their layers exposed."""
        for source in [source for source in self._copies if not Path(source).exists()]:
            if copy := self._copies.pop(source):
                copy.path.unlink(missing_ok=True)


@dataclass
class Context:
    group: PreparedGroup
    host: Host
    # This machine, where the references are computed. It may be `host` itself.
    home: Host
    writer: RunWriter
    progress: Progress
    concurrent_runs: ConcurrentRuns = field(default_factory=ConcurrentRuns)
    disturbed: bool = False
    failed: set[int] = field(default_factory=set)
    peak_bytes: dict[int, int | None] = field(default_factory=dict)
    placements: dict[int, Placement] = field(default_factory=dict)
    reference_files: ReferenceFiles = field(default_factory=ReferenceFiles)
    fixed_noise: FixedNoise = field(default_factory=FixedNoise)
    # By a stream's job, the outputs of its latest step.
    latest_steps: dict[str, Tensors] = field(default_factory=dict)
    # What is closed when the group ends.
    closing: ExitStack = field(default_factory=ExitStack)

    @property
    def alive(self) -> dict[int, Candidate]:
        """The candidates that have not failed to run, by row."""
        return {row: candidate for row, candidate in self.group.candidates.items() if row not in self.failed}

    @property
    def timed(self) -> dict[int, Candidate]:
        """The candidates to time: those that are alive and not simulated."""
        return {row: each for row, each in self.alive.items() if not device_of(each.route).simulated}

    @cached_property
    def cores(self) -> list[int]:
        """The host's cores to pin to, best first."""
        return self.host.agent.rank_cores()["cores"]

    def fail(self, row: int, status: Status, message: str) -> None:
        self.failed.add(row)
        self.writer.add(Failed(row, status, message))

    def note(self, row: int | None, note: Note) -> None:
        self.writer.add(Noted(self.group.number, row, note))

    def note_concurrent_runs(self) -> None:
        """Note, once, that another run is active on this machine. Call it before and after what is timed."""
        if not self.disturbed and not self.host.remote and self.concurrent_runs.present():
            self.disturbed = True
            self.note(None, DISTURBED)

    def note_variant(self, variant: int, note: Note) -> None:
        for row, candidate in self.group.candidates.items():
            if candidate.variant == variant:
                self.note(row, note)
