"""Saves a search's state in its journal, and restores it."""

import math
import shutil
from contextlib import suppress
from pathlib import Path

from edgeproof.errors import Refusal, plural
from edgeproof.formats.read import identify, side_files
from edgeproof.inputs.files import content_of
from edgeproof.notes import Note
from edgeproof.schema.values import Recipe
from edgeproof.tuning.candidates import File
from edgeproof.tuning.journal import MadeFile, State
from edgeproof.tuning.search import size_of
from edgeproof.tuning.session import Session
from edgeproof.variants.converter import NotMade
from edgeproof.variants.workshop import Workshop


def state_of(session: Session, handed_over: list[str]) -> State:
    search, trials = session.search, session.trials
    made = [(recipe, file) for recipe, file in search.files.items() if file]
    return State(
        spent=session.spent,
        shares=search.shares if session.fitted else None,
        fixed_seconds=trials.fixed_seconds,
        sample_seconds=trials.sample_seconds,
        trials=trials.log,
        made=[MadeFile(recipe, file.path, file.words, _hashes(file.path)) for recipe, file in made],
        refused=list(search.refused.items()),
        rankings=[(recipe, layers) for recipe, layers in search.rankings.items() if layers],
        fixing=[each.key for each in trials.candidates if each.check.mending],
        explored=session.explored,
        untried=list(search.untried),
        budget=session.budget if session.budget < math.inf else None,
        handed_over=handed_over,
    )


def restore(session: Session, state: State, home: Path) -> None:
    """Restore the finished work of a search. What crashed, or was cut short, counts as not yet tried."""
    search, trials, maker = session.search, session.trials, session.maker
    for made in state.made:
        if _is_there(made) or _is_made_alike(made, maker):
            search.files[made.recipe] = File(made.path, size_of(made.path), made.recipe, made.words)
    for recipe, reason in state.refused:
        search.refuse(recipe, reason)
    search.rankings |= state.rankings
    files: dict[Recipe | None, File] = {
        file.recipe: file for file in (trials.default.file, *search.files.values()) if file
    }

    whole = True
    for trial in state.trials:
        usable = all(recipe in files for recipe, _ in trial.candidates)
        taken = usable and trials.take_over(trial, [(files[recipe], route) for recipe, route in trial.candidates])
        whole &= taken or trial.purpose == "confirming"
    kept = {str(trial.number) for trial in trials.log}
    for folder in home.iterdir():
        if folder.is_dir() and folder.name not in kept:
            shutil.rmtree(folder, ignore_errors=True)
    for candidate in trials.candidates:
        candidate.check.mending |= candidate.key in state.fixing

    if state.fixed_seconds:
        trials.fixed_seconds, trials.sample_seconds = state.fixed_seconds, state.sample_seconds
    if state.shares and state.budget:
        search.shares, session.budget, session.fitted = state.shares, state.budget, True
    session.explored = state.explored and whole
    search.untried = dict.fromkeys(state.untried if session.explored else ())
    session.begin_at(state.spent)
    count = len(trials.log)
    message = (
        f"The search was resumed, with {count} finished {plural('trial', count)} kept. "
        "Its time leaves out the work that was lost."
    )
    search.notes.append(Note("resumed", message))


def _hashes(path: str) -> list[str]:
    file = Path(path)
    return [
        content_of(str(each)) for each in (file, *(file.parent / name for name in side_files(file, identify(file))))
    ]


def _is_there(made: MadeFile) -> bool:
    with suppress(Refusal):
        return content_of(made.path) in made.hashes and _hashes(made.path) == made.hashes
    return False


def _is_made_alike(made: MadeFile, maker: Workshop) -> bool:
    """Make a file again, in case the cache was emptied. Return whether it is identical, so that its trials hold."""
    with suppress(NotMade):
        return maker.make(made.recipe).path == made.path and _is_there(made)
    return False
