"""Printing: the answer goes to standard output, and progress and refusals go to standard error."""

import os
import sys
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import TypeVar

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn, TimeElapsedColumn
from rich.text import Text

from edgeproof.errors import Refusal
from edgeproof.progress import LOG_SECONDS_SETTING, Announcement
from edgeproof.progress import Progress as Tell
from edgeproof.render.cells import printable
from edgeproof.schema.store import to_json

T = TypeVar("T")

QUIET_SECONDS = 5


def show(value: T, lines: Callable[[T], Iterable[Text]], json: bool) -> None:
    if json:
        show_document(to_json(value).decode())
    else:
        console = Console(soft_wrap=True)
        with console.capture() as captured:
            console.print(Text("\n").join(lines(value)))
        print(captured.get(), end="", flush=True)


def show_document(text: str) -> None:
    """Write a document to standard output as UTF-8, whatever the terminal's encoding."""
    sys.stdout.buffer.write(text.encode("utf-8", "backslashreplace"))
    sys.stdout.buffer.flush()


def show_refusal(refusal: Refusal) -> None:
    lines = Text.assemble(("error: ", "bold red"), printable(refusal.problem))
    for line in filter(None, (refusal.fix, *refusal.code)):
        lines.append("\n" + printable(line))
    Console(stderr=True, soft_wrap=True).print(lines)


@contextmanager
def progress() -> Iterator[Tell]:
    """Yield a progress callback, which draws a bar on a terminal, and otherwise prints a line now and then."""
    console = Console(stderr=True)
    with _bar(console) if console.is_terminal else _log() as tell, _repeating(tell) as repeated:
        yield repeated


@contextmanager
def _log() -> Iterator[Tell]:
    quiet = float(os.environ.get(LOG_SECONDS_SETTING) or QUIET_SECONDS)
    last = time.monotonic() - quiet / 2

    def tell(doing: str, share: float) -> None:
        nonlocal last
        if time.monotonic() - last >= quiet:
            last = time.monotonic()
            print(f"{printable(doing)}: {share:.0%}", file=sys.stderr, flush=True)

    yield tell


@contextmanager
def _bar(console: Console) -> Iterator[Tell]:
    # Not Rich's own timer, whose frequent redrawing would compete with what is being timed.
    parts = (TextColumn("{task.description}", markup=False), BarColumn(), TimeElapsedColumn())
    with Progress(*parts, console=console, transient=True, auto_refresh=False, redirect_stdout=False) as bar:
        task = bar.add_task("Reading the files", total=1.001)
        bar.refresh()
        yield lambda doing, share: bar.update(task, description=printable(doing), completed=share, refresh=True)


@contextmanager
def _repeating(tell: Tell) -> Iterator[Tell]:
    """Wrap a progress callback to repeat the latest update now and then, so that a long step does not look hung."""
    speaking, done = threading.Lock(), threading.Event()
    latest: list[tuple[str, float]] = []

    def news(doing: str, share: float) -> None:
        with speaking:
            if isinstance(doing, Announcement):
                print(doing, file=sys.stderr, flush=True)
            else:
                latest[:] = [(doing, share)]
                tell(doing, share)

    def repeat() -> None:
        while not done.wait(QUIET_SECONDS):
            with speaking:
                for doing, share in latest:
                    tell(doing, share)

    (thread := threading.Thread(target=repeat, daemon=True)).start()
    try:
        yield news
    finally:
        done.set()
        thread.join()
