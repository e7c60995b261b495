"""The public functions that run, inspect, report and compare."""

import os
import re
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, Literal

import msgspec

from edgeproof import example
from edgeproof.analysis.analyze import analyze
from edgeproof.analysis.anonymous import anonymized
from edgeproof.analysis.compare_runs import DEFAULT_DRIFT, Run, compare_runs, rounds_of
from edgeproof.analysis.completion import is_complete, unfinished
from edgeproof.errors import Refusal, suggest
from edgeproof.execute.dispatch import Dispatch
from edgeproof.execute.doctor import examine
from edgeproof.execute.group import print_link
from edgeproof.execute.parts import absorb, read_whole
from edgeproof.formats.compiled import already_compiled, target_of, targets
from edgeproof.formats.description import Model
from edgeproof.formats.read import read_model, require_signature
from edgeproof.inputs.power.log import with_log_added
from edgeproof.inputs.slots import make_slots
from edgeproof.microbench.estimate import with_estimates
from edgeproof.microbench.surveys import read_profile
from edgeproof.planning.build import build_plan
from edgeproof.planning.hosts import one_place
from edgeproof.planning.settings import read_arguments, read_settings, require_readable
from edgeproof.progress import Progress, no_progress
from edgeproof.render import exports, markdown, terminal
from edgeproof.render.comparison import comparison_junit, comparison_lines, comparison_markdown
from edgeproof.results import conclude, html_of, record_in, result_of
from edgeproof.schema import store
from edgeproof.schema.comparison import Comparison
from edgeproof.schema.integrity import require_consistent_result
from edgeproof.schema.plan import FUNCTION_SETTINGS, SETTINGS
from edgeproof.schema.record import Record, Tuned
from edgeproof.schema.result import Health, Result
from edgeproof.schema.values import PathLike, Paths, as_paths
from edgeproof.textfile import read_text
from edgeproof.variants.sources import fetch_source

# Inspecting a model file.


def inspect(
    model: PathLike,
    *,
    shapes: Mapping[str, Sequence[int] | str] | None = None,
    signature: str | None = None,
    target: str | None = None,
    device: PathLike | None = None,
) -> Model:
    """Describe a model file without loading a runtime.

    `shapes` fixes dynamic dimensions, so that MACs can be counted. `target` is the command's `--for`: the device whose
    placement to predict. `device` is a profile from `micro`, or its run's folder, from which to estimate the latency.
    """
    profile = None if device is None else read_profile(Path(device))
    found = read_model(fetch_source(os.fspath(model), no_progress).path, signature)
    require_signature([found], signature)
    settled = {}
    if shapes:
        ports = [slot.baseline for slot in make_slots([found], read_settings({"shapes": shapes})["shapes"])]
        settled = {port.tensor.name: port.sizes for port in ports if not port.open}
        found = read_model(found.path, signature, settled)
    if profile:
        found = with_estimates(found, profile, settled)
    return _with_target(os.fspath(model), found, target, settled)


def _with_target(source: str, model: Model, key: str | None, shapes: Mapping[str, tuple[int, ...]]) -> Model:
    """Add what the compiler did, for a compiled file, and the predicted placement on the target named `key`."""
    predicting = {each.key: each for each in targets().values() if each.key}
    if key is not None and key not in predicting:
        raise Refusal(f"There is no target {key!r}.", suggest(key, predicting))
    own, asked = target_of(model), predicting.get(key or "")
    if model.compiled_for and asked and asked is not own:
        raise already_compiled(source, model.compiled_for)
    if own:
        model = own.describe(source, model, no_progress)
    return asked.predict(model, shapes) if asked else model


# Reopening an earlier run, and exporting results.

ExportFormat = Literal["text", "json", "html", "markdown", "csv", "calls", "single", "avg", "trace", "junit"]

OF_RESULTS: dict[str, Callable[[Result], str]] = {
    "text": terminal.result_text,
    "json": lambda result: store.to_json(result).decode(),
    "html": lambda result: html_of(result, _raw(result)),
    "markdown": markdown.result_markdown,
    "csv": exports.summary,
    "calls": lambda result: exports.calls(_raw(result)),
    "single": lambda result: exports.table("single", _raw(result)),
    "avg": lambda result: exports.table("avg", _raw(result)),
    "trace": exports.trace,
}
OF_COMPARISONS: dict[str, Callable[[Comparison], str]] = {
    "text": lambda found: "".join(line.plain + "\n" for line in comparison_lines(found)),
    "json": lambda found: store.to_json(found).decode(),
    "markdown": comparison_markdown,
    "junit": comparison_junit,
}


def report(run: PathLike, *, anonymous: bool = False, power_log: PathLike | None = None) -> Result:
    """Return an earlier run's result, recomputed from its folder. `power_log` is added to that run permanently."""
    if power_log is not None:
        folder = Path(store.read_record(Path(run)).folder)
        with store.holding(folder):
            store.rewrite(with_log_added(absorb(folder), Path(power_log)))
            result = conclude(folder, interrupted=False)
        if not anonymous:
            return result
    return result_of(record_in(run, anonymous))


def export(result: Result | Comparison, format: ExportFormat = "text") -> str:
    """Return a result or a comparison as text in the given format.

    A result can be text, JSON, HTML, Markdown, a trace, or CSV with one line per row ("csv") or per inference
    ("calls"). "single" and "avg" are CSV in seconds: each inference, and each round's first inference with the mean of
    the others. A comparison can be text, JSON, Markdown or JUnit XML.
    """
    writers: Mapping[str, Callable[[Any], str]] = OF_COMPARISONS if isinstance(result, Comparison) else OF_RESULTS
    if format not in writers:
        raise Refusal(f"There is no format {format!r}.", suggest(format, writers))
    return writers[format](result)


def _raw(result: Result) -> Record:
    return record_in(result.folder, result.anonymous)


# Measuring models, and testing routes.

DEMO_IMAGES = 64
# Six short sets give an interval. More would only narrow it.
DEMO_RUNS = 1200


def run(
    *models: Paths,
    on: str | Sequence[str] | None = None,
    threads: int | str | Sequence[int] | None = None,
    host: str | Sequence[str] | None = None,
    hosts: PathLike | None = None,
    tag: str | Sequence[str] | None = None,
    host_python: str | None = None,
    scheduler: str | None = None,
    resume: PathLike | None = None,
    each: bool = False,
    catalog: Paths | None = None,
    inputs: Paths | None = None,
    shapes: Mapping[str, Sequence[int] | str] | None = None,
    signature: str | None = None,
    normalize: str | None = None,
    mean: float | Sequence[float] | None = None,
    std: float | Sequence[float] | None = None,
    bgr: bool | None = None,
    resize: str | None = None,
    roi: Sequence[float] | None = None,
    frames: int | str | Sequence[int | str] | None = None,
    sample_rate: int | None = None,
    window: int | str | None = None,
    hop: int | str | None = None,
    context: int | str | None = None,
    state: str | Sequence[str] | None = None,
    tokenizer: PathLike | None = None,
    prompt_tokens: int | None = None,
    new_tokens: int | None = None,
    check_tokens: int | None = None,
    preprocess: str | Callable[[Any], Any] | None = None,
    function_python: PathLike | None = None,
    portion: str | None = None,
    save_inputs: PathLike | None = None,
    precision: str | Sequence[str] | None = None,
    calibration: Paths | None = None,
    calibrate_generated: bool | None = None,
    to: str | Sequence[str] | None = None,
    task: str | None = None,
    limits: Mapping[str, float] | None = None,
    outputs: str | Sequence[str] | None = None,
    joints: Mapping[str, Sequence[int] | str] | None = None,
    columns: str | Sequence[str] | None = None,
    depth_scale: float | None = None,
    metric: str | Callable[[Any, Any], Any] | None = None,
    labels: PathLike | None = None,
    label_names: PathLike | None = None,
    expected: Paths | None = None,
    locate: bool | None = None,
    require_offload: bool | None = None,
    profile: bool | None = None,
    streams: int | Sequence[int] | None = None,
    batch: int | Sequence[int] | None = None,
    rate: float | Sequence[float] | None = None,
    sustain: float | None = None,
    energy: bool | None = None,
    power_log: PathLike | None = None,
    duration: float | None = None,
    budget: float | None = None,
    runs: int | None = None,
    warmup: int | None = None,
    timeout: float | None = None,
    seed: int | None = None,
    out: PathLike | None = None,
    anonymous: bool = False,
    progress: Progress | None = None,
    on_link: Callable[[str], None] | None = None,
) -> Result:
    """Check and time variants of one model, the first being the baseline; or all the models of a plan file.

    The arguments are the flags of `edgeproof run`, and override a plan's. `progress` is called with the current step
    and the fraction of it that is done. `on_link` gets the address for `browser=link`, which is otherwise printed.
    Raises `Refusal` for a request that cannot be carried out, and `Interrupted` on Ctrl-C.
    """
    settings, functions = read_arguments({key: value for key, value in locals().items() if key in SETTINGS})
    progress = progress or no_progress
    words = [path for model in models for path in as_paths(model)]
    dispatch = Dispatch(functions, progress, on_link or print_link, scheduler)
    if resume is None:
        plan = build_plan(words, settings, each, as_paths(catalog), progress)
        return conclude(*dispatch.run(plan, None if out is None else Path(out)), anonymous)
    if words or out or catalog or settings.keys() - {*FUNCTION_SETTINGS, "timeout"}:
        raise Refusal(
            "--resume finishes a run as it was planned.", "Leave out the models, --out and all settings but --timeout."
        )
    record = store.read_record(Path(resume))
    if any(isinstance(event, Tuned) for event in record.events) and (unfinished(record) or not is_complete(record)):
        raise Refusal(f"{resume} is a search of `tune`.", f"Finish it with: edgeproof tune --resume {resume}")
    require_readable(record.header.plan, resume)
    return conclude(*dispatch.resume(Path(resume), settings.get("timeout")), anonymous)


def demo(
    *,
    budget: float | None = None,
    out: PathLike | None = None,
    anonymous: bool = False,
    progress: Progress | None = None,
) -> Result:
    """Run the bundled shape classifier, as fp32 and int8 TFLite and as ONNX, on freshly drawn images."""
    with example.image_folder(DEMO_IMAGES) as (folder, _):
        files = (example.TFLITE, example.TFLITE_INT8, example.ONNX)
        runs = None if budget else DEMO_RUNS
        return run(
            *files,
            inputs=folder,
            budget=budget,
            runs=runs,
            label_names=example.CLASS_NAMES,
            out=out,
            anonymous=anonymous,
            progress=progress,
        )


def doctor(
    *,
    on: str | Sequence[str] | None = None,
    host: str | None = None,
    host_python: str | None = None,
    report: PathLike | None = None,
    progress: Progress | None = None,
) -> Health:
    """Test every route, or those named, on a small model, and say how to install the missing ones.

    `report` names a file to write for a bug report: the host's devices, sensors and logs, with nothing personal.
    """
    place = one_place(read_settings({"host": host, "host_python": host_python}), "doctor")
    return examine(as_paths(on), place, progress or no_progress, None if report is None else Path(report))


# Comparing two runs.

RESULT_SCHEMA, MOST_RESULT_MIB = "edgeproof.result/1", 256
DEFAULT_LIMIT = 0.05
UPGRADE = "Upgrade edgeproof."


def compare(
    old: PathLike,
    new: PathLike,
    *,
    max_slowdown: str | float | None = None,
    drift: str | float | None = None,
) -> Comparison:
    """Return what changed from one run to another.

    `passed` is false if a row no longer passes, or slowed down beyond the limit. Each run is a folder or a result's
    JSON file. `max_slowdown` and `drift` take values such as "5%" or 0.05.
    """
    limit, allowance = (
        _fraction("--max-slowdown", max_slowdown, DEFAULT_LIMIT),
        _fraction("--drift", drift, DEFAULT_DRIFT),
    )
    sources = [(path, _read(path)) for path in (Path(old), Path(new))]
    anonymous = any(found.header.anonymous if isinstance(found, Record) else found.anonymous for _, found in sources)
    before, after = (_run(path, found, anonymous) for path, found in sources)
    return compare_runs(before, after, limit, allowance)


def _fraction(flag: str, value: str | float | None, default: float) -> float:
    """Parse "5%" or 0.05 as a fraction. A bare 5 could be 5 % or 500 %, and so is refused."""
    if value is None:
        return default
    if found := re.fullmatch(r"\s*([0-9]{1,6}(?:\.[0-9]*)?|\.[0-9]+)\s*%\s*|0", str(value)):
        return float(found[1] or 0) / 100
    if isinstance(value, float) and 0 <= value < 1:
        return value
    raise Refusal(f"{flag} cannot be {str(value)[:80]!r}.", "Give a percentage with its sign, such as 5% or 2.5%.")


def _read(path: Path) -> Record | Result:
    if os.path.isfile(path / store.RESULT) and not os.path.exists(path / store.HEADER):
        path /= store.RESULT
    in_run = path.name in (store.HEADER, store.EVENTS, store.RESULT, store.REPORT)
    if not os.path.isfile(path) or (in_run and path.with_name(store.HEADER).exists()):
        return read_whole(path)
    text, fix = read_text(path, MOST_RESULT_MIB), "Give a run's folder, or what `edgeproof run --json` printed."
    try:
        schema = msgspec.json.decode(text, type=dict[str, msgspec.Raw]).get("schema", b'"none"')
        if (name := msgspec.json.decode(schema, type=str)) != RESULT_SCHEMA:
            later = name.startswith("edgeproof.result/")
            raise Refusal(f"{path} has the schema {name[:80]}, not {RESULT_SCHEMA}.", UPGRADE if later else fix)
        return require_consistent_result(msgspec.json.decode(text, type=Result), str(path))
    except (msgspec.DecodeError, RecursionError) as error:
        raise Refusal(f"{path} is not a result: {error}.", fix) from None


def _run(path: Path, found: Record | Result, anonymous: bool) -> Run:
    """Prepare one side of a comparison. If either run is anonymous, both must be, or their rows would not match."""
    name = path.absolute().name if anonymous else str(path)
    if isinstance(found, Record):
        return Run(name, analyze(anonymized(found) if anonymous else found), rounds_of(found))
    if anonymous and not found.anonymous:
        raise Refusal(f"The other run is anonymous, and {path} is not.", "Give its whole folder.")
    return Run(name, found, {})
