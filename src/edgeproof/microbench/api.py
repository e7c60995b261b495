"""The functions behind `edgeproof micro`."""

import os
from collections.abc import Sequence
from pathlib import Path

from msgspec import Struct
from msgspec.structs import replace

from edgeproof import routes, store
from edgeproof.analysis.analyze import analyze
from edgeproof.api.run import PathLike, conclude
from edgeproof.errors import Refusal
from edgeproof.execute.browsers import print_link
from edgeproof.execute.checks.references import SURVEYED_MACS
from edgeproof.execute.choosing import Survey, is_edge_tpu
from edgeproof.execute.run import execute
from edgeproof.hosts.opening import open_host, refusing_if_lost
from edgeproof.microbench import edgetpu, selection
from edgeproof.microbench.files import FORMATS, PRECISIONS, Form, write_network
from edgeproof.microbench.folding import folded_notes, needs_profile
from edgeproof.plan import Checking, GroupPlan, Inputs, Plan, Portion, Route, Timing
from edgeproof.planning import values
from edgeproof.planning.hosts import one_place
from edgeproof.planning.settings import MOST_CALLS, read_settings
from edgeproof.progress import Progress, no_progress
from edgeproof.record import Noted
from edgeproof.render import rounds as study
from edgeproof.result.run import Note, Result
from edgeproof.roofline.networks import NETWORKS, Network
from edgeproof.worker.system import cache_folder

Words = str | Sequence[str] | None

DEFAULT_RUNS, MOST_ROUNDS = 64, 1000
# Of the eight generated samples. It takes three to fail a narrow miss, which fewer can only leave unchecked.
SURVEYED, SURVEYED_IF_LARGE = Portion(1, 3, 8), Portion(1, 1, 8)
# The weights are random, so what int8 loses on them says nothing.
CHECKING = Checking(task="tensor", across_variants=False)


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
    timing = _timing(given.get("runs"), rounds, Timing(timeout=given.get("timeout", 120.0), survey=not thorough))
    if out is not None:
        store.require_unused(Path(out))
    counts, taken_back = given.get("threads", (1,)), None if compiled is None else Path(compiled).absolute()
    named = [route for text in given.get("on", ()) for route in routes.parse_route(text, counts)]
    chosen, place = named, one_place(read_settings({"host": host, "host_python": host_python}), "micro")
    if not named:
        with open_host(place, [], progress) as opened, refusing_if_lost(opened):
            chosen = selection.default_routes(counts, formats, Survey(opened))
    pairs = [(form, route) for route in chosen for form in selection.forms_for(route, formats, precisions)]
    pairs, notes = _with_edge_tpu_settled(pairs, bool(named), taken_back)
    groups = []
    for network in networks:
        progress(f"Writing {network.name}", 0)
        groups.append(replace(_group(network, pairs, timing, taken_back), host=place))
    with store.writing(Path(store.RUNS)):
        folder = Path(out) if out is not None else store.new_folder(Path(store.RUNS), "micro")
    folder, interrupted = execute(Plan(tuple(groups), micro=True), folder, {}, _overall(networks, progress), print_link)
    record = store.read_record(folder)
    result = analyze(record)
    noted = [*folded_notes(result), *(Noted(group, None, note) for group in range(len(groups)) for note in notes)]
    store.rewrite(replace(record, events=[*record.events, *noted]))
    if timing.rounds:
        study.write_files(record, anonymous)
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


def _timing(runs: int | None, rounds: object, timing: Timing) -> Timing:
    if rounds is None and not runs:
        return replace(timing, runs=runs)
    try:
        count = values.whole(1, MOST_ROUNDS)(1 if rounds is None else rounds)
    except values.Unreadable as error:
        raise Refusal(f"--rounds cannot be {str(rounds)[:80]!r}.", str(error)) from None
    runs = DEFAULT_RUNS if runs is None else runs
    if runs < 2 or runs * count > MOST_CALLS:
        fix = f"A round has a first call and a tail: give at least 2, and at most {MOST_CALLS:,} over all rounds."
        raise Refusal(f"--runs cannot be {runs}.", fix)
    return replace(timing, rounds=count, runs=runs, warmup=0)


def _with_edge_tpu_settled(
    pairs: list[tuple[Form, Route]], named: bool, compiled: Path | None
) -> tuple[list[tuple[Form, Route]], list[Note]]:
    """A device that was only found, and that nothing can compile for, is left out with a note."""
    others = [pair for pair in pairs if not is_edge_tpu(pair[1])]
    if not pairs:
        raise Refusal("The Edge TPU runs only int8.", "Leave out --precision.")
    if others == pairs and compiled is not None:
        raise Refusal("--compiled is for int8 on the Edge TPU, which is not to run.", "Add --on litert:edgetpu.")
    if others == pairs or edgetpu.has_source(compiled):
        return pairs, []
    problem = f"The Edge TPU runs only compiled networks, and {edgetpu.COMPILER} is not installed."
    if named:
        raise Refusal(problem, edgetpu.ELSEWHERE)
    return others, [Note("route-missing", f"{problem} {edgetpu.ELSEWHERE}")]


def _group(network: Network, pairs: list[tuple[Form, Route]], timing: Timing, compiled: Path | None) -> GroupPlan:
    forms = [Form(each, width) for each in FORMATS for width in PRECISIONS if (each, width) in dict(pairs)]
    files = [write_network(network, form, Path(cache_folder(), "micro")) for form in forms]
    found = edgetpu.Compiled()
    if any(is_edge_tpu(route) for _, route in pairs):
        found = edgetpu.compiled_for(files[forms.index(Form("tflite", "int8"))], compiled)
    rows = sorted(
        ((len(files) if found.path and is_edge_tpu(route) else forms.index(form), route) for form, route in pairs),
        key=lambda row: row[0],
    )
    samples = SURVEYED_IF_LARGE if network.macs > SURVEYED_MACS else SURVEYED
    return GroupPlan(
        tuple(map(str, filter(None, [*files, found.path]))),
        name=network.name,
        inputs=Inputs(samples=samples if timing.survey else None),
        checking=CHECKING,
        timing=replace(timing, profile=needs_profile(network)),
        candidates=tuple(rows),
        ruled_out={k: found.reason for k, (_, route) in enumerate(rows) if found.reason and is_edge_tpu(route)},
    )


def _overall(networks: list[Network], progress: Progress) -> Progress:
    """Each pass tells its share of one network, and the user wants that of the suite."""
    places = {network.name: place for place, network in enumerate(networks)}

    def report(doing: str, share: float) -> None:
        name = next((word for word in doing.replace(",", " ").split() if word in NETWORKS), "")
        progress(doing, 0 if doing.startswith("Reading") else places.get(name, 0) / len(networks))

    return report
