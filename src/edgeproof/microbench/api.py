"""The functions behind `edgeproof micro`."""

import os
from collections.abc import Sequence
from pathlib import Path

from msgspec import Struct
from msgspec.structs import replace

from edgeproof import routes, store
from edgeproof.analysis.analyze import analyze
from edgeproof.api.concluding import conclude
from edgeproof.api.settings import PathLike
from edgeproof.errors import Refusal
from edgeproof.execute.browsers import print_link
from edgeproof.execute.choosing import Survey
from edgeproof.execute.run import execute
from edgeproof.hosts.opening import open_host, refusing_if_lost
from edgeproof.microbench import edgetpu, selection
from edgeproof.microbench.files import FORMATS, PRECISIONS, Form, write_network
from edgeproof.microbench.folding import folded_notes
from edgeproof.microbench.planning import group_of, timing_of, with_edge_tpu_settled
from edgeproof.plan import Plan, Timing
from edgeproof.planning.hosts import one_place
from edgeproof.planning.settings import read_settings
from edgeproof.progress import Progress, no_progress
from edgeproof.record import Noted
from edgeproof.render import rounds as round_files
from edgeproof.result.device_profile import PROFILE_FILE, DeviceProfile
from edgeproof.result.run import Result
from edgeproof.roofline.measured import measured_profile
from edgeproof.roofline.networks import NETWORKS, Network

Words = str | Sequence[str] | None


class Exported(Struct, frozen=True, kw_only=True):
    """`script` compiles the int8 TFLite files for the Edge TPU, if there are any."""

    schema: str = "edgeproof.micro-export/1"
    folder: str
    files: list[str]
    script: str | None


def micro(
    *,
    on: Words = None,
    threads: int | str | Sequence[int] | None = None,
    host: str | None = None,
    host_python: str | None = None,
    only: Words = None,
    skip: Words = None,
    depth: int | str | Sequence[int] | None = None,
    precision: Words = None,
    format: Words = None,
    thorough: bool = False,
    rounds: int | None = None,
    runs: int | None = None,
    compiled: PathLike | None = None,
    timeout: float | None = None,
    out: PathLike | None = None,
    anonymous: bool = False,
    progress: Progress | None = None,
) -> Result:
    """Check and time generated one-layer networks and stacks of them. The result has a group for each network.

    The arguments are the flags of `edgeproof micro`. Raises `Refusal` and `Interrupted` as `run` does.
    """
    networks, progress = selection.select(only, skip, depth), progress or no_progress
    formats = selection.chosen_words("--format", format, FORMATS)
    precisions = selection.chosen_words("--precision", precision, PRECISIONS)
    given = read_settings({"on": on, "threads": threads, "runs": runs, "timeout": timeout})
    timing = timing_of(given.get("runs"), rounds, Timing(timeout=given.get("timeout", 120.0), survey=not thorough))
    store.require_unused(None if out is None else Path(out))
    counts, taken_back = given.get("threads", (1,)), None if compiled is None else Path(compiled).absolute()
    named = [route for text in given.get("on", ()) for route in routes.parse_route(text, counts)]
    chosen, place = named, one_place(read_settings({"host": host, "host_python": host_python}), "micro")
    if not named:
        with open_host(place, [], progress) as opened, refusing_if_lost(opened):
            chosen = selection.default_routes(counts, formats, Survey(opened))
    pairs = [(form, route) for route in chosen for form in selection.forms_for(route, formats, precisions)]
    pairs, notes = with_edge_tpu_settled(pairs, bool(named), taken_back)
    groups = []
    for network in networks:
        progress(f"Writing {network.name}", 0)
        groups.append(replace(group_of(network, pairs, timing, taken_back), host=place))
    with store.writing(Path(store.RUNS)):
        folder = Path(out) if out is not None else store.new_folder(Path(store.RUNS), "micro")
    folder, interrupted = execute(Plan(tuple(groups), micro=True), folder, {}, _overall(networks, progress), print_link)
    record = store.read_record(folder)
    result = analyze(record)
    noted = [*folded_notes(result), *(Noted(group, None, note) for group in range(len(groups)) for note in notes)]
    store.rewrite(replace(record, events=[*record.events, *noted]))
    if timing.rounds:
        round_files.write_files(record, anonymous)
    return conclude(folder, interrupted, anonymous)


def micro_export(
    folder: PathLike,
    *,
    only: Words = None,
    skip: Words = None,
    depth: int | str | Sequence[int] | None = None,
    precision: Words = None,
    format: Words = None,
) -> Exported:
    """Write the networks into a new or empty folder, and measure nothing."""
    networks, home = selection.select(only, skip, depth), Path(folder).absolute()
    forms = [
        Form(each, width)
        for each in selection.chosen_words("--format", format, FORMATS) or FORMATS
        for width in selection.chosen_words("--precision", precision, PRECISIONS) or PRECISIONS
    ]
    with store.writing(home):
        if home.exists() and (not home.is_dir() or any(home.iterdir())):
            raise Refusal(f"{os.fspath(folder)} already holds something.", "Give --export a new or empty folder.")
        files = [write_network(network, form, home).name for network in networks for form in forms]
        script = edgetpu.SCRIPT_NAME if Form("tflite", "int8") in forms else None
        if script:
            (home / script).write_bytes(edgetpu.SCRIPT.encode())
            (home / script).chmod(0o755)
    return Exported(folder=str(home), files=files, script=script)


def micro_fit(measured: PathLike, *, out: PathLike | None = None) -> DeviceProfile:
    """Fit a device profile to a CSV of the networks' times, and save it with a report."""
    from edgeproof.render.html.report import profile_html

    profile = measured_profile(Path(measured))
    files = {PROFILE_FILE: store.to_json(profile), store.REPORT: profile_html(profile).encode()}
    return replace(profile, folder=str(store.write_folder(None if out is None else Path(out), "device", files)))


def _overall(networks: list[Network], progress: Progress) -> Progress:
    """Each pass tells its share of one network, and the user wants that of the suite."""
    places = {network.name: place for place, network in enumerate(networks)}

    def report(doing: str, share: float) -> None:
        name = next((word for word in doing.replace(",", " ").split() if word in NETWORKS), "")
        progress(doing, 0 if doing.startswith("Reading") else places.get(name, 0) / len(networks))

    return report
