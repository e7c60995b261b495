"""kill -9 of each kind of process, at seeded moments."""

import json
import os
import shutil
import signal
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import builders
import language_models
import psutil
import pytest
import scenes
from drilling import PHASES, SEEDS, WIDE, costly, measured, wait_for
from helpers import checked, notes, refusal, verdicts

import edgeproof
from edgeproof import example
from edgeproof.schema import store


def kind_of(process, command):
    if process.pid == command.pid:
        return "parent"
    words = " ".join(process.cmdline())
    if "--user-data-dir" in words and "--type=" not in words:
        return "browser"
    if "--type=renderer" in words:
        return "page"
    if words.endswith(("boot.py agent", "boot.py serve")):
        # A forked worker keeps the agent's command line, but leads a group of its own.
        return "agent" if process.ppid() == command.pid else "worker" if os.getpgid(process.pid) == process.pid else ""
    return ""


def kill_one(command, kind, rng):
    """The next such process that there is. False if the command ended first."""

    def strike():
        with suppress(psutil.Error, ProcessLookupError):
            family = [command, *command.children(recursive=True)]
            if victims := [process for process in family if kind_of(process, command) == kind]:
                rng.choice(victims).kill()
                return "hit"
        return None

    return wait_for(lambda: "missed" if command.poll() is not None else strike(), f"there is a {kind}") == "hit"


def drill(rig, rng, victim, phase, on="litert:cpu"):
    for _ in range(5):  # On a busy machine, the run can end before this process gets its turn.
        shutil.rmtree(rig.out, ignore_errors=True)
        command = rig.start_plan("--json", on=on)
        rig.await_moment(command, phase, rng)
        events, hit = rig.events(), kill_one(command, victim, rng)
        code, stdout, stderr = rig.finish(command)
        if hit and (victim != "parent" or code == -signal.SIGKILL):
            break
    else:
        pytest.fail(f"no {victim} was killed")
    rig.assert_no_process()
    if not (rig.out / store.HEADER).exists():
        assert phase == "start" and (victim == "parent" or (code == 2 and "workers died" in stderr))
        assert checked("by2.tflite", on="litert:cpu", out=rig.out).complete
    elif victim == "parent":
        rig.assert_survived(finished := rig.finished_rows(events))
        assert len(finished) == 3 or phase != "result"
        rig.assert_resumes(finished)
    else:
        result = rig.assert_survived(rig.finished_rows(events))
        lost = [row for row in result.rows if row.status != "ok"]
        assert result.complete == all(row.status != "crashed" for row in lost) and not result.cut_short
        assert code in (0, 1) and len(json.loads(stdout)["rows"]) == 3
        assert len(lost) <= (2 if victim == "agent" else 1) and len({row.group for row in lost}) <= 1
        # A browser that dies as it starts cannot be told from one that does not work here.
        statuses = ("crashed", *["failed", "unavailable"] * (victim in ("browser", "page")))
        assert all(row.status in statuses and row.notes[0].message for row in lost), lost
    rig.assert_tidy()


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize(
    ("victim", "phase"),
    [
        *(("parent", phase) for phase in PHASES if WIDE or phase != "check"),
        *(("agent", phase) for phase in ("start", "timing", *["check"] * WIDE)),
        *(("worker", phase) for phase in ("check", "timing")),
    ],
)
def test_a_kill(rig, rng, victim, phase, seed):
    drill(rig, rng, victim, phase)


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("victim", ["browser", *["page", "worker", "agent", "parent"] * WIDE])
def test_a_kill_with_a_browser(rig, rng, web, victim, seed):
    drill(rig, rng, victim, rng.choice(["check", "timing"]), on="web:wasm")


def language_model():
    return [language_models.onnx_file(), "--inputs", scenes.token_ids(), *scenes.TOKENS, "--on", "ort:cpu"]


def stream():
    return [scenes.with_state(), "--inputs", scenes.tone("a.wav"), "--state", "g=h", "--on", "ort:cpu"]


def conversion():
    return [builders.three_products(), "--to", "openvino", "--on", "openvino:cpu,precision=f32"]


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize(
    ("workload", "victim"),
    [(language_model, "parent"), (stream, "agent")]
    + [(language_model, "agent"), (language_model, "worker"), (stream, "parent"), (conversion, "parent")] * WIDE,
)
def test_a_kill_in_another_workload_is_made_up_for(rig, rng, workload, victim, seed):
    command = rig.start("run", *workload(), "--runs", 8, "--warmup", 0, "--out", rig.out)
    rig.await_moment(command, rng.choice(["check", "timing"]), rng, models=1)
    kill_one(command, victim, rng)
    rig.finish(command)
    rig.assert_no_process()
    assert {row.verdict for row in edgeproof.report(rig.out).rows} <= {"pass", "unchecked"}
    result = edgeproof.run(resume=rig.out)
    assert result.complete and set(verdicts(result)) == {"pass"} and result.rows[-1].calls >= 8
    rig.assert_tidy()


def test_a_conversion_that_was_killed_is_not_taken_for_finished(rig):
    words = builders.three_products(), "--to", "openvino"
    command = rig.start("convert", *words, "--out", rig.out)
    wait_for(lambda: (rig.out / store.HEADER).exists(), "the checks begin")
    command.kill()
    rig.finish(command)
    rig.assert_no_process()
    if not edgeproof.report(rig.out).complete:  # On a busy machine, it can end before this process gets its turn.
        assert "edgeproof convert" in refusal(edgeproof.run, resume=rig.out)
    assert verdicts(edgeproof.convert(words[0], to="openvino", out="again"))[-1] == "pass"
    rig.assert_tidy()


OTHERS = {
    "precision": ["run", example.ONNX, "--on", "ort:cpu", "--precision", "fp16", "--runs", 10],
    "demo": ["demo"],
    "tune": ["tune", example.ONNX, "--on", "ort:cpu", "--budget", 30],
    "convert": ["convert", example.ONNX, "--to", "openvino"],
    "tune --to": ["tune", example.ONNX, "--to", "openvino", "--budget", 30],
    "micro": ["micro", "--on", "litert:cpu"],
    "doctor": ["doctor"],
}


@costly
@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("victim", ["parent", "agent"])
@pytest.mark.parametrize("name", OTHERS)
def test_the_next_run_clears_up_after_any_command(rig, rng, name, victim, seed):
    command = rig.start(*OTHERS[name])
    wait_for(lambda: command.poll() is not None or any(rig.temp.iterdir()), "it has a temporary folder")
    time.sleep(rng.uniform(0, 4))
    kill_one(command, victim, rng)
    if victim == "agent" and name.startswith(("tune", "micro")):  # They would go on for long.
        with suppress(psutil.Error):
            time.sleep(3)
            command.terminate()
    rig.finish(command)
    rig.assert_no_process()
    for header in rig.home.glob(f"{store.RUNS}/*/{store.HEADER}"):
        assert edgeproof.report(header.parent).rows
    checked(example.TFLITE, on="litert:builtin")
    assert not rig.temporary_files()


def test_resuming_clears_up_after_a_kill_that_left_nothing_to_measure(rig):
    checked(example.TFLITE, on="litert:cpu", out=rig.out)
    (rig.temp / "edgeproof-run-killed").mkdir()
    (rig.temp / "edgeproof-run-killed.held").touch()
    assert edgeproof.run(resume=rig.out).complete
    rig.assert_tidy()


LEAVING = """
import os, threading
from edgeproof.worker import process
worker = process.WorkerProcess({"python": "./silent", "timeout": 60, "module": "", "spec": {"device": ""}})
(waiting := threading.Thread(target=worker.ready)).start()
process.kill_all_for_good()
waiting.join(0.5)
os._exit(not waiting.is_alive())
"""


def test_an_agent_that_leaves_says_nothing_of_the_workers_that_it_kills(rig):
    Path("silent").write_text("#!/bin/sh\nexec sleep 60\n")
    Path("silent").chmod(0o755)
    done = subprocess.run([sys.executable, "-c", LEAVING], capture_output=True, text=True, check=False)
    assert (done.returncode, done.stderr) == (0, "")
    rig.assert_tidy()


def test_an_agent_killed_under_load_leaves_the_rows_their_times(rig):
    def kill_it(doing, share):
        if "under load" in doing and not killed:
            killed.extend(child for child in psutil.Process().children() if child in rig.processes())
            killed[0].kill()

    killed = []
    model = builders.tflite_model("m.tflite", builders.multiplier({"y": 2}))
    result = edgeproof.run(model, on="litert:cpu", runs=2, rate=100, duration=0.1, progress=kill_it)
    assert measured(result)[0][::3] == ("pass", 2) and "workers died" in notes(result.rows[0])["load-failed"]
    rig.assert_tidy()
