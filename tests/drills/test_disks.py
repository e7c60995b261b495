"""Disks that fill up at seeded points, and disks that are read-only."""

import json
import os
from pathlib import Path

import builders
import numpy as np
import pytest
from drilling import PHASES, SEEDS, VERDICTS, WIDE, write_plan
from helpers import checked, verdicts

import edgeproof
from edgeproof import example
from edgeproof.schema import store

FULL, FROZEN = "No space left on device", "Read-only file system"


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("phase", PHASES if WIDE else ["timing"])
def test_the_runs_disk_fills_up(rig, rng, disk_at, phase, seed):
    disk = disk_at(rig.out.parent)
    command = rig.start_plan()
    rig.await_moment(command, phase, rng)
    events = rig.events()
    disk.leave(rng.choice([0, rng.randrange(4096)]))
    code, _, stderr = rig.finish(command)
    disk.fix()
    assert (code == 2 and FULL in stderr) or (code == 0 and (rig.out / store.RESULT).exists())
    rig.assert_tidy()
    if b'"checked"' in events or (rig.out.exists() and any(rig.out.iterdir())):
        assert code == 0 or f"--resume {rig.out}" in stderr
        rig.assert_survived(finished := rig.finished_rows(events))
        rig.assert_resumes(finished)
    else:
        assert checked("by2.tflite", on="litert:cpu", out=rig.out).complete


@pytest.mark.parametrize("seed", SEEDS)
def test_the_temporary_disk_fills_up(rig, rng, disk_at, seed):
    disk = disk_at(rig.temp)
    command = rig.start_plan()
    rig.await_moment(command, rng.choice(PHASES[:3]), rng)
    events = rig.events()
    disk.leave(0)
    code, _, stderr = rig.finish(command)
    disk.fix()
    result = rig.assert_survived(rig.finished_rows(events))
    assert code in (0, 1) and result.complete, stderr
    assert all(row.status == "ok" or "TMPDIR" in row.notes[0].message for row in result.rows)
    rig.assert_tidy()


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("name", ["demo", *["doctor"] * WIDE])
def test_the_temporary_disk_cannot_hold_the_pictures(rig, rng, disk_at, name, seed):
    disk = disk_at(rig.temp)
    disk.leave(rng.randrange(1, 8000))
    code, _, stderr = rig.finish(rig.start(name))
    assert code == 2 and FULL in stderr and "TMPDIR" in stderr
    rig.assert_tidy()


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("making", [False, *[True] * WIDE])
def test_the_caches_disk_fills_up(rig, rng, disk_at, site, making, seed):
    weights = np.random.default_rng(0).normal(size=(100, 100)).astype(np.float32)
    builders.onnx_model("site/m.onnx", "(float[1,100] x) => (float[1,100] y) { y = MatMul(x, w) }", w=weights)
    disk, asked = (
        disk_at(Path(os.environ["EDGEPROOF_CACHE"])),
        {"on": "ort:cpu", **({"precision": "fp16"} if making else {})},
    )
    # The model's download takes 40 kB, and its variant 20 kB more.
    disk.leave(rng.randrange(36_000) + 24_000 * making)
    flags = [word for key, value in asked.items() for word in (f"--{key}", value)]
    code, stdout, stderr = rig.finish(rig.start("run", f"{site}/m.onnx", *flags, "--runs", 0, "--json"))
    if code == 2:
        assert "is full" in stderr and "EDGEPROOF_CACHE" in stderr
    else:
        original, variant = json.loads(stdout)["rows"]
        assert (original["verdict"], variant["status"]) == ("pass", "unavailable") and FULL in str(variant["notes"])
    rig.assert_tidy()
    disk.fix()
    assert verdicts(checked(f"{site}/m.onnx", **asked)) == ["pass"] * (1 + making)


@pytest.mark.parametrize("seed", SEEDS)
def test_a_conversion_whose_disk_fills_up_leaves_no_part_of_a_model(rig, rng, disk_at, seed):
    weights = np.random.default_rng(0).normal(size=(2, 500, 500)).astype(np.float32)
    text = "(float[1,500] x) => (float[1,500] y) { h = MatMul(x, v) y = MatMul(h, w) }"
    builders.onnx_model("m.onnx", text, v=weights[0], w=weights[1])
    disk = disk_at(rig.out.parent)
    disk.leave(rng.randrange(500_000, 1_500_000))  # The record fits, and the 2 MB of weights do not.
    code, _, stderr = rig.finish(rig.start("convert", "m.onnx", "--to", "openvino", "--out", rig.out))
    disk.fix()
    assert code == 2 and FULL in stderr and not edgeproof.report(rig.out).complete
    assert not list(rig.out.rglob("*.xml"))
    rig.assert_tidy()


@pytest.mark.parametrize("name", ["run", "convert", *["tune", "micro"] * WIDE])
@pytest.mark.parametrize("place", ["--out", "working folder"])
def test_a_read_only_place_for_the_run_is_refused_before_any_work(rig, disk_at, place, name):
    (disk := disk_at(rig.out.parent)).freeze()
    words = [name, *[example.ONNX] * (name != "micro"), *["--out", rig.out] * (place == "--out")]
    words += ["--to", "openvino"] * (name == "convert")
    quiet = {"EDGEPROOF_PROGRESS_SECONDS": "0.001"}
    command = rig.start(*words, cwd=rig.home if place == "--out" else disk.folder, environment=quiet)
    code, _, stderr = rig.finish(command)
    assert code == 2 and stderr.startswith("error: ") and FROZEN in stderr and "--out" in stderr
    rig.assert_tidy()


def test_a_run_needs_no_other_place_than_its_folder(rig, disk_at, site, monkeypatch):
    """HOME, the working folder and the cache, which already has the model, are read-only."""
    disk = disk_at(rig.home / "frozen")
    plan = write_plan()
    plan.write_text(plan.read_text().replace("by5.tflite", f"{site}/by5.tflite"))
    Path("by5.tflite").rename("site/by5.tflite")
    monkeypatch.setenv("EDGEPROOF_CACHE", str(disk.folder / "cache"))
    edgeproof.inspect(f"{site}/by5.tflite")
    disk.freeze()
    home = dict.fromkeys(("HOME", "XDG_CACHE_HOME", "XDG_CONFIG_HOME"), str(disk.folder))
    command = rig.start("run", plan, "--on", "litert:cpu", "--out", rig.out, cwd=disk.folder, environment=home)
    code, _, stderr = rig.finish(command)
    assert (code, verdicts(rig.assert_survived({}))) == (0, VERDICTS), stderr
    builders.double("site/other.onnx")
    code, _, stderr = rig.finish(rig.start("inspect", f"{site}/other.onnx"))
    assert code == 2 and FROZEN in stderr and "EDGEPROOF_CACHE" in stderr
    rig.assert_tidy()
