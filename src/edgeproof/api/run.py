"""The Python API. Each command is a thin layer over one of these functions."""

import os
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, Literal

from msgspec.structs import replace

from edgeproof import example, store
from edgeproof.analysis.analyze import analyze
from edgeproof.analysis.anonymous import anonymized
from edgeproof.errors import Refusal, suggest
from edgeproof.execute.browsers import print_link
from edgeproof.execute.doctor import examine
from edgeproof.execute.lab.fanout import Fanout
from edgeproof.execute.lab.parts import read_whole
from edgeproof.inputs.power_log import with_log_added
from edgeproof.inputs.slots import make_slots
from edgeproof.models.description import CompilerLog, Model
from edgeproof.models.read import read_model, require_signature
from edgeproof.planning.build import build_plan
from edgeproof.planning.hosts import one_place
from edgeproof.planning.settings import READERS, read_arguments, read_settings
from edgeproof.progress import Progress, no_progress
from edgeproof.record import Record
from edgeproof.render import csv, markdown, rounds, terminal, trace
from edgeproof.result.device_profile import PROFILE_FILE, DeviceProfile
from edgeproof.result.health import Health
from edgeproof.result.run import Result
from edgeproof.roofline.estimate import with_estimates
from edgeproof.roofline.measured import measured_profile
from edgeproof.roofline.profile_file import read_profile
from edgeproof.roofline.surveys import profile_of
from edgeproof.sources.download import fetch_model
from edgeproof.targets.edgetpu.log import read_log
from edgeproof.targets.inspection import with_target

PathLike = str | os.PathLike[str]
Paths = PathLike | Sequence[PathLike]
ExportFormat = Literal["text", "json", "html", "markdown", "csv", "calls", "single", "avg", "trace"]

DEMO_PICTURES = 64


class Interrupted(KeyboardInterrupt):
    """Ctrl-C ended a run. `result` has what was measured until then."""

    def __init__(self, result: Result) -> None:
        super().__init__()
        self.result = result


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
    catalog: Paths = (),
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
    tokenizer: PathLike | None = None,
    preprocess: str | Callable[[Any], Any] | None = None,
    samples: str | None = None,
    save_inputs: PathLike | None = None,
    precision: str | Sequence[str] | None = None,
    calibration: Paths | None = None,
    calibrate_generated: bool | None = None,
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

    The arguments are the flags of `edgeproof run`, and override a plan's. `progress` is called with what is being
    done and the share of it that is done. `on_link` gets the address for `browser=link`, which is else printed.
    Raises `Refusal` for a request that cannot be carried out, and
    `Interrupted` on Ctrl-C.
    """
    settings, functions = read_arguments({key: value for key, value in locals().items() if key in READERS})
    progress = progress or no_progress
    words = [path for model in models for path in _texts(model)]
    fanout = Fanout(functions, progress, on_link or print_link, scheduler)
    if resume is None:
        plan = build_plan(words, settings, each, _texts(catalog), progress)
        return conclude(*fanout.run(plan, None if out is None else Path(out)), anonymous)
    if words or out or catalog or settings.keys() - {"preprocess", "metric"}:
        raise Refusal("--resume finishes a run as it was planned.", "Leave out the models, --out and the settings.")
    return conclude(*fanout.resume(Path(resume)), anonymous)


def conclude(folder: Path, interrupted: bool, anonymous: bool = False) -> Result:
    """Writes the result and the report of a finished record."""
    record = _record(folder, anonymous)
    if anonymous:
        store.replace_with_anonymous(record)
    result = _analyzed(record)
    exports = {store.REPORT: _html(result, record)}
    if result.device_profile:
        exports[PROFILE_FILE] = store.to_json(result.device_profile).decode()
    store.write_result(
        result, exports | ({store.TRACE: trace.trace(result)} if any(r.profile for r in result.rows) else {})
    )
    if interrupted:
        raise Interrupted(result)
    return result


def demo(
    *,
    budget: float | None = None,
    out: PathLike | None = None,
    anonymous: bool = False,
    progress: Progress | None = None,
) -> Result:
    """Run the bundled shape classifier, as fp32 and int8 TFLite and as ONNX, on freshly drawn pictures."""
    with example.picture_folder(DEMO_PICTURES) as (folder, _):
        files = (example.TFLITE, example.TFLITE_INT8, example.ONNX)
        return run(*files, inputs=folder, budget=budget, out=out, anonymous=anonymous, progress=progress)


def report(run: PathLike, *, anonymous: bool = False, power_log: PathLike | None = None) -> Result:
    """The result of an earlier run, worked out again from its folder. `power_log` is added to that run for good."""
    if power_log is not None:
        store.rewrite(record := with_log_added(store.read_record(Path(run)), Path(power_log)))
        conclude(Path(record.folder), interrupted=False)
    record = _record(run, anonymous)
    try:
        return _analyzed(record)
    except (LookupError, ValueError, ArithmeticError) as error:
        raise Refusal(f"The record in {run} is damaged: its parts do not fit together.", "Run again.") from error


def export(result: Result, format: ExportFormat = "text") -> str:
    """A result as text, JSON, HTML, Markdown, CSV with a line a row, CSV with a line a call ("calls"), or a trace.

    "single" and "avg" are CSV in seconds: each call, and each round's first call with the mean of the others.
    """
    writers: dict[str, Callable[[Result], str]] = {
        "text": terminal.result_text,
        "json": lambda result: store.to_json(result).decode(),
        "markdown": markdown.result_markdown,
        "csv": csv.summary,
        "calls": lambda result: csv.calls(_record(result.folder, result.anonymous)),
        "single": lambda result: rounds.table("single", _record(result.folder, result.anonymous)),
        "avg": lambda result: rounds.table("avg", _record(result.folder, result.anonymous)),
        "html": lambda result: _html(result, _record(result.folder, result.anonymous)),
        "trace": trace.trace,
    }
    if format not in writers:
        raise Refusal(f"There is no format {format!r}.", suggest(format, writers))
    return writers[format](result)


def inspect(
    model: PathLike,
    *,
    shapes: Mapping[str, Sequence[int]] | None = None,
    signature: str | None = None,
    target: str | None = None,
    device: PathLike | None = None,
) -> Model:
    """What a model file holds. No runtime is loaded. `shapes` settles open sizes, so that MACs can be counted.

    `target` is the command's `--for`: the device whose placement to predict. `device` is a profile from `micro`, or its
    run's folder, from which to estimate the time.
    """
    profile = None if device is None else read_profile(Path(device))
    found = read_model(fetch_model(os.fspath(model), no_progress).path, signature)
    require_signature([found], signature)
    settled = {}
    if shapes:
        ports = [slot.baseline for slot in make_slots([found], read_settings({"shapes": shapes})["shapes"])]
        settled = {port.tensor.name: port.sizes for port in ports if not port.open}
        found = read_model(found.path, signature, settled)
    if profile:
        found = with_estimates(found, profile, settled)
    return with_target(os.fspath(model), found, target, no_progress, settled)


def fit_device(measured: PathLike, *, out: PathLike | None = None) -> DeviceProfile:
    """Fit a device profile to a CSV of the `micro` networks' times, and save it with a report."""
    from edgeproof.render.html.report import profile_html

    profile = measured_profile(Path(measured))
    files = {PROFILE_FILE: store.to_json(profile), store.REPORT: profile_html(profile).encode()}
    return replace(profile, folder=str(store.write_folder(None if out is None else Path(out), "device", files)))


def read_compiler_log(path: PathLike) -> CompilerLog:
    """The Edge TPU compiler's log, or what it printed."""
    return read_log(Path(path))


def doctor(
    *,
    on: str | Sequence[str] = (),
    host: str | None = None,
    host_python: str | None = None,
    progress: Progress | None = None,
) -> Health:
    """Compute on every route, or on those named, and say how to get the ones that are missing."""
    place = one_place(read_settings({"host": host, "host_python": host_python}), "doctor")
    return examine(_texts(on), place, progress or no_progress)


def _analyzed(record: Record) -> Result:
    result = analyze(record)
    return replace(result, device_profile=profile_of(result)) if result.micro else result


def _record(run: PathLike, anonymous: bool) -> Record:
    record = read_whole(Path(run))
    return anonymized(record) if anonymous else record


def _html(result: Result, record: Record) -> str:
    from edgeproof.render.html.report import report_html

    return report_html(result, record)


def _texts(values: Paths) -> tuple[str, ...]:
    return (os.fspath(values),) if isinstance(values, str | os.PathLike) else tuple(os.fspath(each) for each in values)
