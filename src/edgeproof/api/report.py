"""Opens an earlier run, and exports results."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, Literal

from edgeproof import store
from edgeproof.analysis.regression.comparison import Comparison
from edgeproof.api.concluding import conclude, html_of, record_in, result_of
from edgeproof.api.settings import PathLike
from edgeproof.errors import Refusal, suggest
from edgeproof.execute.lab.parts import absorb
from edgeproof.inputs.power_log import with_log_added
from edgeproof.record import Record
from edgeproof.render import csv, markdown, rounds, terminal, trace
from edgeproof.render.comparison import comparison_lines, comparison_markdown
from edgeproof.render.junit import comparison_junit
from edgeproof.result.run import Result

ExportFormat = Literal["text", "json", "html", "markdown", "csv", "calls", "single", "avg", "trace", "junit"]

OF_RESULTS: dict[str, Callable[[Result], str]] = {
    "text": terminal.result_text,
    "json": lambda result: store.to_json(result).decode(),
    "html": lambda result: html_of(result, _raw(result)),
    "markdown": markdown.result_markdown,
    "csv": csv.summary,
    "calls": lambda result: csv.calls(_raw(result)),
    "single": lambda result: rounds.table("single", _raw(result)),
    "avg": lambda result: rounds.table("avg", _raw(result)),
    "trace": trace.trace,
}
OF_COMPARISONS: dict[str, Callable[[Comparison], str]] = {
    "text": lambda found: "".join(line.plain + "\n" for line in comparison_lines(found)),
    "json": lambda found: store.to_json(found).decode(),
    "markdown": comparison_markdown,
    "junit": comparison_junit,
}


def report(run: PathLike, *, anonymous: bool = False, power_log: PathLike | None = None) -> Result:
    """The result of an earlier run, worked out again from its folder. `power_log` is added to that run for good."""
    if power_log is not None:
        folder = Path(store.read_record(Path(run)).folder)
        with store.holding(folder):
            store.rewrite(with_log_added(absorb(folder), Path(power_log)))
            result = conclude(folder, interrupted=False)
        if not anonymous:
            return result
    return result_of(record_in(run, anonymous))


def export(result: Result | Comparison, format: ExportFormat = "text") -> str:
    """A result as text, JSON, HTML, Markdown, CSV with a line a row, CSV with a line a call ("calls"), or a trace.

    "single" and "avg" are CSV in seconds: each call, and each round's first call with the mean of the others.
    A comparison can be text, JSON, Markdown or JUnit XML.
    """
    writers: Mapping[str, Callable[[Any], str]] = OF_COMPARISONS if isinstance(result, Comparison) else OF_RESULTS
    if format not in writers:
        raise Refusal(f"There is no format {format!r}.", suggest(format, writers))
    return writers[format](result)


def _raw(result: Result) -> Record:
    return record_in(result.folder, result.anonymous)
