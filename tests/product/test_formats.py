"""What each release stored still opens, whole. scripts/store_fixtures.py wrote the files, and they never change."""

import json
import re
import shutil
import typing
from pathlib import Path

import msgspec
import numpy as np
import pytest
from helpers import checked, feed, outputs, refusal, verdicts

import edgeproof
from edgeproof import example
from edgeproof.analysis import speed
from edgeproof.api import OF_RESULTS
from edgeproof.app.job import read_started
from edgeproof.planning.hosts import read_hosts
from edgeproof.schema import store
from edgeproof.schema.record import Event
from edgeproof.tuning import journal
from edgeproof.tuning.journal import Journal

RELEASES = sorted(Path(__file__).parents[1].glob("stored/*"))
# Wording is no part of a format.
PROSE = {"folder", "advice", "notes", "summary", "task_note"}
NOT_YET_RELEASED = set()


@pytest.fixture(params=RELEASES, ids=lambda folder: folder.name, autouse=True)
def stored(request, in_scratch_folder):
    shutil.copytree(request.param, ".", dirs_exist_ok=True)


def lost(old, new, path="", but=()):
    """The places where `new` lacks something of `old`."""
    if isinstance(old, dict) and isinstance(new, dict):
        return [p for k in old if k not in but for p in lost(old[k], new.get(k, ...), f"{path}.{k}", but)]
    if isinstance(old, list) and isinstance(new, list) and len(old) == len(new):
        return [p for k, pair in enumerate(zip(old, new, strict=True)) for p in lost(*pair, f"{path}[{k}]", but)]
    return [] if new == (pytest.approx(old, rel=1e-4) if isinstance(old, float) else old) else [path]


def as_json(value):
    return json.loads(msgspec.json.encode(value))


def events(run):
    return [json.loads(line) for line in Path(run, "events.jsonl").read_text().splitlines()]


def finished_runs(release):
    return sorted(f"runs/{run.name}" for run in release.glob("runs/*") if run.name not in ("cut", "searching"))


def releases_with(name):
    """For a test of a format that the first release did not have."""
    return pytest.mark.parametrize("stored", [each for each in RELEASES if (each / name).exists()], indirect=True)


@pytest.mark.parametrize("stored", RELEASES[-1:], indirect=True)
def test_the_runs_hold_every_kind_of_event():
    kinds = {kind.__name__.lower() for kind in typing.get_args(Event)}
    assert {event["event"] for run in finished_runs(Path()) for event in events(run)} == kinds - NOT_YET_RELEASED


@pytest.mark.parametrize(
    ("stored", "run"), [(each, run) for each in RELEASES for run in finished_runs(each)], indirect=["stored"]
)
def test_a_run_opens_with_all_that_it_held_and_gives_the_same_result(run):
    record, result = store.read_record(Path(run)), edgeproof.report(run)
    assert not lost(json.loads(Path(run, "record.json").read_text()), as_json(record.header))
    assert not lost(events(run), as_json(record.events))
    stored = json.loads(Path(run, "result.json").read_text())
    if (stored["version"], run) == ("0.1.0", "runs/checked"):
        # A corrected result: that release called a row tied with one 3.26 times as fast, for lack of an interval.
        stored["groups"][0]["tied"].remove(0)
    assert not lost(stored, as_json(result), but=PROSE)
    assert result.rows[0].route in edgeproof.export(result, "csv")
    for format in OF_RESULTS.keys() - {"trace"}:
        assert edgeproof.export(result, format)


def test_a_result_alone_can_be_compared():
    shutil.copy("runs/checked/result.json", "baseline.json")
    found = edgeproof.compare("baseline.json", "runs/checked")
    assert found.passed and len(found.rows) == 6


def test_a_run_that_was_cut_short_opens_and_is_finished():
    assert list(Path("runs/cut").rglob("part.json")) and not edgeproof.report("runs/cut").complete
    result = edgeproof.run(resume="runs/cut")
    assert result.complete and verdicts(result) == ["pass"]


@releases_with("runs/searching")
def test_a_search_that_was_cut_short_is_finished_with_the_trials_that_it_had(monkeypatch):
    assert not edgeproof.report("runs/searching").complete
    state, home = Journal.read(Path("runs/searching")).state, Path("runs/searching", store.SEARCH)
    assert not lost(json.loads((home / "state.json").read_text()), as_json(state)) and len(state.trials) > 1
    monkeypatch.setattr(journal, "_processor", lambda machine: "the one that it began on")
    monkeypatch.setattr(speed, "MIN_SETS", 2)  # Its goal is size, which needs no interval.
    result = edgeproof.tune(resume="runs/searching")
    assert result.complete and {each.variant for each in result.tuning.search.tried} == {"original", "fp16"}


@releases_with("runs/converted")
def test_a_converted_file_is_described_as_it_was():
    edgeproof.convert("twice.onnx", to="openvino", inputs="x.npy", out="again")
    old, new = (json.loads(Path(home, "openvino/interface.json").read_text()) for home in ("runs/converted", "again"))
    assert not lost(old, new, but={"steps", "preprocessing"})


@releases_with("saved-shapes")
@pytest.mark.parametrize("saved", ["saved-shapes", "saved-shapes.npz"])
def test_saved_inputs_of_several_shapes_are_read(saved):
    samples = feed("open.onnx", paths=saved)
    for k, side in enumerate((8, 12)):
        np.testing.assert_array_equal(samples.sample(k)[0][0], np.full((1, 1, side, side), side))


@releases_with("vectors/npz-unweighted")
def test_vectors_of_layers_without_weights_replay_and_are_written_as_they_were(delegate):
    replayed = edgeproof.accel_replay("vectors/npz-unweighted")
    assert (replayed.layers, replayed.mismatches, replayed.failed) == (2, 0, 0)
    edgeproof.accel_dump(example.TFLITE_INT8, kinds="MEAN,SOFTMAX", format="hex", out="again")
    for file in Path("vectors/hex-unweighted").iterdir():
        old, new = file.read_text(), Path("again", file.name).read_text()
        assert not lost(json.loads(old), json.loads(new)) if file.suffix == ".json" else old == new


@releases_with("runs/app")
def test_the_app_knows_how_it_started_a_run():
    started = read_started(Path("runs/app"))
    assert started.ending == "finished"
    assert str(started.request) == "edgeproof run twice.onnx --on ort:cpu --inputs x.npy --runs=0 --locate"


def test_a_typed_version_may_stand_in_quotes():
    for file in map(Path, ("plan.toml", "hosts.toml", "board.toml")):
        file.write_text(file.read_text().replace("version = 1", 'version = "1"'))
    assert verdicts(edgeproof.run("plan.toml")) == ["pass", "fail"] and len(read_hosts("hosts.toml")) == 1
    assert edgeproof.dpu_plan(example.ONNX, board="board.toml").board.lut == 117120


def test_plans_run():
    assert verdicts(edgeproof.run("plan.toml")) == ["pass", "fail"]
    assert set(verdicts(checked("runs/tuned/plan.toml"))) == {"pass"}


def test_saved_inputs_and_outputs_are_read():
    expected = 2 * np.load("x.npy")
    for result in (edgeproof.report("runs/loads"), checked("twice.onnx", on="ort:cpu", inputs="saved")):
        np.testing.assert_array_equal(*outputs(result).values(), expected)


def test_a_hosts_file_is_read():
    ((place, tags),) = read_hosts("hosts.toml")
    assert (str(place), place.address, place.python) == ("pi4", "pi@board.invalid:2222", "~/venv/bin/python")
    assert (place.routes, tags) == (("litert:cpu",), ("arm", "coral"))


def test_a_device_profile_gives_an_estimate():
    (profile,) = Path("runs/micro").glob("device*.json")
    (estimate,) = edgeproof.inspect(example.TFLITE, device=profile).estimates
    assert estimate.route == "litert:cpu,threads=1"


def test_a_board_file_and_a_calibration_give_a_plan():
    plan = edgeproof.dpu_plan(example.ONNX, board="board.toml", calibration="calibration.json", arch="B4096", mhz=275)
    (fitted,) = json.loads(Path("calibration.json").read_text())["measurements"]
    assert plan.board.lut == 117120 and plan.configs[0].latency_ms == pytest.approx(fitted["after"], rel=0.1)


@pytest.mark.parametrize(("kind", "rounding"), [("npz", "reference"), ("tdump", "truncate16")])
def test_vectors_replay(kind, rounding, delegate):
    replayed = edgeproof.accel_replay(f"vectors/{kind}", on=f"accel:exact,rounding={rounding}")
    assert (replayed.layers, replayed.mismatches, replayed.failed) == (1, 0, 0)


def test_hex_vectors_are_written_as_they_were(delegate):
    edgeproof.accel_dump(example.TFLITE_INT8, layers="0", format="hex", out="again")
    for file in Path("vectors/hex").glob("*.hex"):
        assert Path("again", file.name).read_bytes() == file.read_bytes()
    assert not lost(*(json.loads(Path(home, "layer-000.json").read_text()) for home in ("vectors/hex", "again")))


@pytest.mark.parametrize(
    ("file", "opening"),
    [
        ("runs/loads/record.json", lambda: edgeproof.report("runs/loads")),
        ("runs/cut/parts/0/part.json", lambda: edgeproof.report("runs/cut")),
        ("runs/loads/result.json", lambda: edgeproof.compare(*[shutil.copy("runs/loads/result.json", "r.json")] * 2)),
        ("runs/micro/device.json", lambda: edgeproof.inspect(example.TFLITE, device="runs/micro")),
        ("plan.toml", lambda: edgeproof.run("plan.toml")),
        ("hosts.toml", lambda: read_hosts("hosts.toml")),
        ("board.toml", lambda: edgeproof.dpu_plan(example.ONNX, board="board.toml")),
        ("calibration.json", lambda: edgeproof.dpu_plan(example.ONNX, board="kv260", calibration="calibration.json")),
    ],
)
def test_a_later_format_is_refused_and_not_misread(file, opening):
    Path(file).write_text(Path(file).read_text().replace("version = 1", "version = 99"))
    Path(file).write_text(re.sub(r'("edgeproof\.[a-z-]+)/\d"', r'\1/99"', Path(file).read_text(), count=1))
    assert "Upgrade edgeproof" in refusal(opening)
