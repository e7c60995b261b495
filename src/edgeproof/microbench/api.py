"""The functions behind `edgeproof micro`."""

import os
from collections.abc import Sequence
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from edgeproof.analysis.analyze import analyze
from edgeproof.errors import Refusal, listing, suggest
from edgeproof.execute.checking.references import SURVEYED_MACS
from edgeproof.execute.group import print_link
from edgeproof.execute.route_selection import HostInventory
from edgeproof.execute.run import execute
from edgeproof.hosts.opening import open_host, refusing_if_lost
from edgeproof.microbench import edgetpu
from edgeproof.microbench.networks import DEPTHS, NETWORKS, Network
from edgeproof.microbench.surveys import measured_profile
from edgeproof.microbench.writers import FORMATS, PRECISIONS, Form, folded_notes, needs_profile, write_network
from edgeproof.notes import Note
from edgeproof.planning import routes
from edgeproof.planning.hosts import one_place
from edgeproof.planning.settings import read_settings
from edgeproof.progress import Progress, no_progress
from edgeproof.render import exports
from edgeproof.results import conclude
from edgeproof.schema import store, values
from edgeproof.schema.performance import PROFILE_FILE, DeviceProfile
from edgeproof.schema.plan import MOST_CALLS, Checking, GroupPlan, Inputs, Plan, Route, Timing
from edgeproof.schema.record import Noted
from edgeproof.schema.result import Result
from edgeproof.schema.values import PathLike, Portion
from edgeproof.worker.system import cache_folder

# The plan of a `micro` run: a group for each network, and how it is timed.

DEFAULT_RUNS, MOST_ROUNDS = 64, 1000
# Of the eight generated samples. It takes three to fail a narrow miss, which fewer can only leave unchecked.
SURVEYED, SURVEYED_IF_LARGE = Portion(1, 3, 8), Portion(1, 1, 8)
# The weights are random, so what int8 loses on them says nothing.
CHECKING = Checking(task="tensor", across_variants=False)


def timing_of(runs: int | None, rounds: object, timing: Timing) -> Timing:
    if rounds is None and not runs:
        return replace(timing, runs=runs)
    try:
        count = values.whole(1, MOST_ROUNDS)(1 if rounds is None else rounds)
    except values.Unreadable as error:
        raise Refusal(f"--rounds cannot be {str(rounds)[:80]!r}.", str(error)) from None
    runs = DEFAULT_RUNS if runs is None else runs
    if runs < 2 or runs * count > MOST_CALLS:
        fix = f"A round has a first inference and a tail: give at least 2, and at most {MOST_CALLS:,} over all rounds."
        raise Refusal(f"--runs cannot be {runs}.", fix)
    return replace(timing, rounds=count, runs=runs, warmup=0)


def with_edge_tpu_settled(
    pairs: list[tuple[Form, Route]], named: bool, compiled: Path | None
) -> tuple[list[tuple[Form, Route]], list[Note]]:
    """Return the pairs that can run, and notes.

    An Edge TPU that was detected but not named is left out with a note if nothing can compile for it.
    """
    others = [pair for pair in pairs if not edgetpu.TARGET.serves(pair[1])]
    if not pairs:
        raise Refusal("The Edge TPU runs only int8.", "Leave out --precision.")
    if others == pairs and compiled is not None:
        raise Refusal("--compiled is for int8 on the Edge TPU, which is not to run.", "Add --on litert:edgetpu.")
    if others == pairs or edgetpu.has_source(compiled):
        return pairs, []
    problem = f"The Edge TPU runs only compiled networks, and {edgetpu.COMPILER} is not installed."
    if named:
        raise Refusal(problem, edgetpu.NO_COMPILER)
    return others, [Note("route-missing", f"{problem} {edgetpu.NO_COMPILER}")]


def group_of(network: Network, pairs: list[tuple[Form, Route]], timing: Timing, compiled: Path | None) -> GroupPlan:
    forms = [Form(each, width) for each in FORMATS for width in PRECISIONS if (each, width) in dict(pairs)]
    files = [write_network(network, form, Path(cache_folder(), "micro")) for form in forms]
    found = edgetpu.Compiled()
    if any(edgetpu.TARGET.serves(route) for _, route in pairs):
        found = edgetpu.compiled_for(files[forms.index(Form("tflite", "int8"))], compiled)
    rows = sorted(
        (
            (len(files) if found.path and edgetpu.TARGET.serves(route) else forms.index(form), route)
            for form, route in pairs
        ),
        key=lambda row: row[0],
    )
    samples = SURVEYED_IF_LARGE if network.macs > SURVEYED_MACS else SURVEYED
    return GroupPlan(
        tuple(map(str, filter(None, [*files, found.path]))),
        name=network.name,
        inputs=Inputs(portion=samples if timing.survey else None),
        checking=CHECKING,
        timing=replace(timing, profile=needs_profile(network)),
        candidates=tuple(rows),
        ruled_out={
            k: found.reason for k, (_, route) in enumerate(rows) if found.reason and edgetpu.TARGET.serves(route)
        },
    )


# Which networks run, on which routes, and from which files.


def chosen_words(flag: str, given: Any, choices: Sequence[str]) -> tuple[str, ...]:
    """Return the choices given for a flag, in the order of `choices`; empty if none was given."""
    words = [word.lower() for word in _words(flag, given)]
    for word in words:
        if word not in choices:
            raise Refusal(f"{flag} cannot be {word[:80]!r}.", suggest(word, choices))
    return tuple(choice for choice in choices if choice in words)


def _words(flag: str, given: Any) -> tuple[str, ...]:
    words = () if given is None else values.words(given)
    if given is not None and not words:
        raise Refusal(f"{flag} is empty.", "Give it a value, or leave it out.")
    return words


def select(only: Any = None, skip: Any = None, depth: Any = None) -> list[Network]:
    depths = chosen_words("--depth", depth, list(map(str, DEPTHS)))
    wanted, unwanted = _matching("--only", only) or set(NETWORKS), _matching("--skip", skip)
    found = [n for n in NETWORKS.values() if n.name in wanted - unwanted and (not depths or str(n.depth) in depths)]
    if not found:
        raise Refusal("The filters leave no network.", "Loosen them; `edgeproof micro --list` shows all networks.")
    return found


def _matching(flag: str, given: Any) -> set[str]:
    """Return the names of the networks that a filter matches.

    A word is a name, a kind or a suite, and may hold wildcards. A layer's name includes its stacks.
    """
    words_of = {n.name: (n.name, n.family, n.kind, n.suite) for n in NETWORKS.values()}
    names: set[str] = set()
    for word in _words(flag, given):
        found = {name for name, own in words_of.items() if any(fnmatchcase(each, word.lower()) for each in own)}
        if not found:
            guess = suggest(word, dict.fromkeys(each for own in words_of.values() for each in own), limit=0)
            hint = guess if guess.startswith("Did") else ""
            fix = f"{hint} `edgeproof micro --list` shows the names, kinds and suites."
            raise Refusal(f"{flag} {word[:80]!r} matches no network.", fix.strip())
        names |= found
    return names


def default_routes(threads: Sequence[int], formats: Sequence[str], inventory: HostInventory) -> list[Route]:
    """Return the tuned CPU routes that are installed, and then the real accelerators."""
    usable = {
        name: runtime
        for name, runtime in routes.runtimes().items()
        if set(runtime.formats) & set(formats or FORMATS) and inventory.installed(name)
    }
    tuned = [f"{name}:{key}" for name, runtime in usable.items() for key, d in runtime.devices.items() if d.tuned]
    if not tuned:
        raise Refusal("The host has no runtime for these networks.", "`edgeproof doctor` says how to get one.")
    present = [
        f"{name}:{key}" for name in usable for key, missing in inventory.accelerators(name).items() if not missing
    ]
    return [route for text in tuned for route in routes.parse_route(text, threads)] + [
        route for text in present for route in routes.parse_route(text, threads[:1])
    ]


def forms_for(route: Route, formats: Sequence[str], precisions: Sequence[str]) -> list[Form]:
    """Return the formats and precisions to run on a route.

    Unless formats were asked for, a runtime that reads both gets ONNX. The Edge TPU takes only int8.
    """
    readable = [each for each in formats or FORMATS if each in routes.runtimes()[route.runtime].formats]
    if not readable:
        problem = f"{route.runtime} reads none of these networks' formats: {listing(formats or FORMATS)}."
        raise Refusal(problem, "Leave that route out, or --format." if formats else "Leave that route out.")
    able = [each for each in precisions or PRECISIONS if each == "int8" or not edgetpu.TARGET.serves(route)]
    return [Form(each, precision) for each in (readable if formats else readable[-1:]) for precision in able]


Words = str | Sequence[str] | None


class Exported(Struct, frozen=True, kw_only=True):
    """What `micro_export` wrote. `script` compiles the int8 TFLite files for the Edge TPU, if there are any."""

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
    networks, progress = select(only, skip, depth), progress or no_progress
    formats = chosen_words("--format", format, FORMATS)
    precisions = chosen_words("--precision", precision, PRECISIONS)
    given = read_settings({"on": on, "threads": threads, "runs": runs, "timeout": timeout})
    timing = timing_of(given.get("runs"), rounds, Timing(timeout=given.get("timeout", 120.0), survey=not thorough))
    store.require_unused(None if out is None else Path(out))
    counts, taken_back = given.get("threads", (1,)), None if compiled is None else Path(compiled).absolute()
    named = [route for text in given.get("on", ()) for route in routes.parse_route(text, counts)]
    chosen, place = named, one_place(read_settings({"host": host, "host_python": host_python}), "micro")
    if not named:
        with open_host(place, [], progress) as opened, refusing_if_lost(opened):
            chosen = default_routes(counts, formats, HostInventory(opened))
    pairs = [(form, route) for route in chosen for form in forms_for(route, formats, precisions)]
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
        exports.write_files(record, anonymous)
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
    networks, home = select(only, skip, depth), Path(folder).absolute()
    forms = [
        Form(each, width)
        for each in chosen_words("--format", format, FORMATS) or FORMATS
        for width in chosen_words("--precision", precision, PRECISIONS) or PRECISIONS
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
    from edgeproof.microbench.view import profile_html

    profile = measured_profile(Path(measured))
    files = {PROFILE_FILE: store.to_json(profile), store.REPORT: profile_html(profile).encode()}
    return replace(profile, folder=str(store.write_folder(None if out is None else Path(out), "device", files)))


def _overall(networks: list[Network], progress: Progress) -> Progress:
    """Return a callback that reports progress through the whole suite, instead of through one network."""
    places = {network.name: place for place, network in enumerate(networks)}

    def report(doing: str, share: float) -> None:
        name = next((word for word in doing.replace(",", " ").split() if word in NETWORKS), "")
        progress(doing, 0 if doing.startswith("Reading") else places.get(name, 0) / len(networks))

    return report
