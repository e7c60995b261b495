"""Standard output holds the answer; progress and refusals go to standard error."""

import os
import sys
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import TypeVar

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn, TimeElapsedColumn
from rich.text import Text

from edgeproof.errors import Refusal
from edgeproof.progress import LOG_SECONDS_SETTING
from edgeproof.render.cells import printable
from edgeproof.store import to_json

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
    """Documents are UTF-8, whatever the terminal's encoding."""
    sys.stdout.buffer.write(text.encode("utf-8", "backslashreplace"))
    sys.stdout.buffer.flush()


def show_refusal(refusal: Refusal) -> None:
    lines = Text.assemble(("error: ", "bold red"), printable(refusal.problem))
    if refusal.fix:
        lines.append("\n" + printable(refusal.fix))
    Console(stderr=True, soft_wrap=True).print(lines)


@contextmanager
def progress() -> Iterator[Callable[[str, float], None]]:
    """A bar on a terminal, and a line now and then in a log."""
    console = Console(stderr=True)
    if not console.is_terminal:
        quiet = float(os.environ.get(LOG_SECONDS_SETTING) or QUIET_SECONDS)
        last = time.monotonic() - quiet / 2

        def log(doing: str, share: float) -> None:
            nonlocal last
            if time.monotonic() - last >= quiet:
                last = time.monotonic()
                print(f"{printable(doing)}: {share:.0%}", file=sys.stderr, flush=True)

        yield log
        return
    # Drawn only when there is news: a timer's redrawing would compete with what is being timed.
    parts = (TextColumn("{task.description}", markup=False), BarColumn(), TimeElapsedColumn())
    with Progress(*parts, console=console, transient=True, auto_refresh=False, redirect_stdout=False) as bar:
        task = bar.add_task("Reading the files", total=1.001)
        bar.refresh()
        yield lambda doing, share: bar.update(task, description=printable(doing), completed=share, refresh=True)
