"""What each release stored still opens, whole. scripts/store_fixtures.py wrote the files, and they never change."""

import json
import shutil
import typing
from pathlib import Path

import msgspec
import numpy as np
import pytest
from helpers import checked, outputs, refusal, verdicts

import edgeproof
from edgeproof import example
from edgeproof.api import OF_RESULTS
from edgeproof.planning.hosts import read_hosts
from edgeproof.schema import store
from edgeproof.schema.record import Event

RELEASES = sorted(Path(__file__).parents[1].glob("stored/*"))
# Wording is no part of a format.
PROSE = {"folder", "advice", "notes", "summary", "task_note"}
NOT_YET_RELEASED = {"scored", "changed", "randomized", "sampled", "stepped", "verified", "handedover"}
NOT_YET_RELEASED |= {"prompted", "forced", "tokenized", "continued", "deepened"}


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


FINISHED = [f"runs/{name}" for name in ("checked", "loads", "simulated", "anonymous", "tuned", "micro")]


def test_the_runs_hold_every_kind_of_event(request):
    if request.node.callspec.params["stored"] == RELEASES[-1]:
        kinds = {kind.__name__.lower() for kind in typing.get_args(Event)}
        assert {event["event"] for run in FINISHED for event in events(run)} == kinds - NOT_YET_RELEASED


@pytest.mark.parametrize("run", FINISHED)
def test_a_run_opens_with_all_that_it_held_and_gives_the_same_result(run):
    record, result = store.read_record(Path(run)), edgeproof.report(run)
    assert not lost(json.loads(Path(run, "record.json").read_text()), as_json(record.header))
    assert not lost(events(run), as_json(record.events))
    assert not lost(json.loads(Path(run, "result.json").read_text()), as_json(result), but=PROSE)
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
    Path(file).write_text(Path(file).read_text().replace('/1"', '/99"', 1).replace("version = 1", "version = 99"))
    assert "Upgrade edgeproof" in refusal(opening)
