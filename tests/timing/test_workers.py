"""What goes wrong in one candidate's process costs that row only, and no process is left behind."""

import json
import os
import signal
import subprocess
import sys
import time
from functools import partial
from pathlib import Path

import builders
import psutil
import pytest
from helpers import COMMAND, notes, outputs, quick, saved, verdicts

import edgeproof
from edgeproof import example


@pytest.mark.parametrize(
    ("fault", "status", "words"),
    [
        ("segfault", "crashed", "SIGSEGV) while running the model. Last words: about to fall over"),
        ("hangs", "timeout", "No answer in 2 s"),
        ("killed", "crashed", "lack of memory"),
        ("memory", "failed", "out of memory"),
    ],
)
@pytest.mark.parametrize("after", [0, 15], ids=["checking", "timing"])
def test_a_failure_costs_its_own_row_only(faulty, fault, status, words, after):
    result = quick(builders.double(), on=[f"faulty:cpu,fault={fault},after={after}", "faulty:cpu"], runs=30, timeout=2)
    broken, sound = result.rows
    assert verdicts(result) == [status, "pass"]
    assert words in notes(broken)[status]
    assert broken.latency_ms.p50 is None
    assert (sound.calls, sound.speedup.value, result.best) == (30, 1, 1)


def test_printing_to_standard_output_does_no_harm(faulty):
    wrapper = Path("chatty-python")
    wrapper.write_text(f'#!/bin/sh\necho "Welcome to the board"\n"{COMMAND[0]}" "$@"\n')
    wrapper.chmod(0o755)
    result = quick(builders.double(), on=f"faulty:cpu,fault=chatty,python={wrapper.absolute()}")
    assert verdicts(result) == ["pass"]


def test_a_crash_in_the_placement_does_not_cost_the_row(faulty):
    result = quick(builders.double(), on="faulty:cpu,fault=no-placement")
    assert verdicts(result) == ["pass"]
    assert result.rows[0].placement.evidence == "unknown"


def test_an_idle_worker_does_nothing_while_another_is_timed(faulty):
    log = Path("log").absolute()
    quick(builders.double(), on=[f"faulty:cpu,fault=spins,log={log}", f"faulty:cpu,ms=10,log={log}"], runs=10)
    lines = [line.split() for line in log.read_text().splitlines()]
    spinners = {pid for word, pid, _ in lines if word == "spin"}
    timed = next(pid for _, pid, _ in reversed(lines) if pid not in spinners)
    marks = [float(moment) for _, pid, moment in lines if pid == timed]
    spins = [float(moment) for word, _, moment in lines if word == "spin"]
    assert len(marks) >= 20
    assert spins
    # A signal takes a moment to arrive, so the start of each call is left out.
    calls = zip(marks[::2], marks[1::2], strict=True)
    assert not [spin for start, end in calls for spin in spins if start + 0.005 < spin < end]


def test_a_worker_that_is_timed_is_never_a_fork(monkeypatch):
    Path("sitecustomize.py").write_text("import sys\nprint(sys.argv[-1], file=open('started', 'a'), flush=True)\n")
    monkeypatch.setenv("PYTHONPATH", str(Path.cwd()))
    quick(builders.double(), on=["ort:cpu"] * 2)
    assert Path("started").read_text().split() == ["agent", "serve", "serve"]


def test_an_interpreter_that_cannot_work_gives_an_unavailable_row():
    result = quick(builders.double(), on=["ort:cpu,python=/no/such/python", "ort:cpu,python=false", "litert:cpu"])
    assert verdicts(result) == ["unavailable", "unavailable", "unsupported"]
    assert "/no/such/python" in notes(result.rows[0])["unavailable"]


def test_python_37_with_tflite_runtime(old_python):
    routes = [f"{route},python={old_python}" for route in ("litert:cpu", "litert:reference", "openvino:cpu")]
    result = quick(example.TFLITE, on=routes)
    assert verdicts(result) == ["pass", "pass", "unavailable"]
    assert result.rows[0].runtime == "tflite-runtime 2.11.0"
    assert result.rows[0].placement.ops_on_device > 0
    assert "pip install openvino" in notes(result.rows[2])["unavailable"]


def test_the_agent_runs_on_python_37(old_python, monkeypatch):
    monkeypatch.setattr("sys.executable", str(old_python))
    result = quick(example.TFLITE, example.TFLITE_INT8, on="litert:cpu")
    assert result.machine.python.startswith("3.7")
    assert [row.calls for row in result.rows] == [2, 2]


def test_telemetry_is_off_whatever_the_environment_says(monkeypatch):
    site = Path("site").absolute()
    site.mkdir()
    (site / "sitecustomize.py").write_text(
        "import os, sys\n"
        "def watch(event, arguments):\n"
        "    if event == 'import' and arguments[0] in ('onnxruntime', 'openvino', 'openvino_telemetry'):\n"
        "        switches = os.environ['ORT_DISABLE_TELEMETRY'] + os.environ['OPENVINO_TELEMETRY_OPTOUT']\n"
        f"        print(arguments[0], switches, file=open({str(site / 'seen')!r}, 'a'), flush=True)\n"
        "        if switches != '11':\n"
        "            os._exit(1)\n"
        "sys.addaudithook(watch)\n"
    )
    monkeypatch.setenv("PYTHONPATH", str(site))
    monkeypatch.setenv("ORT_DISABLE_TELEMETRY", "0")
    monkeypatch.setenv("OPENVINO_TELEMETRY_OPTOUT", "0")
    quick(builders.double())
    assert set((site / "seen").read_text().splitlines()) == {"onnxruntime 11", "openvino 11"}


def test_outputs_hold_the_first_16_samples_and_all_are_checked(faulty):
    data = saved("x.npy", [[float(k), 1.0] for k in range(300)])
    result = quick(builders.double(), on="faulty:cpu", inputs=data)
    assert outputs(result)["y"].tolist() == [[[2 * k, 2]] for k in range(16)]
    assert result.rows[0].checks.runtime.samples == 300


def wait_for(condition, what):
    deadline = time.monotonic() + 60
    while not (value := condition()):
        assert time.monotonic() < deadline, f"never saw {what}"
        time.sleep(0.02)
    return value


def running(processes):
    def alive(process):
        try:
            return process.status() != psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return False

    return [process for process in processes if alive(process)]


@pytest.fixture
def long_run(faulty):
    """A command in the middle of timing, and its agent, forker and two workers."""
    words = ["run", builders.double(), *["--on", "faulty:cpu,ms=1"] * 2, "--runs", "600000", "--out", "run", "--json"]
    # A shell's background job ignores Ctrl-C, and hands that down.
    heed = partial(signal.signal, signal.SIGINT, signal.SIG_DFL)
    with subprocess.Popen(
        [*COMMAND, *words], stdout=subprocess.PIPE, start_new_session=True, preexec_fn=heed
    ) as command:
        events = Path("run/events.jsonl")
        try:
            wait_for(lambda: events.exists() and b'"block"' in events.read_bytes(), "a timed call")
            family = psutil.Process(command.pid).children(recursive=True)
            assert len(family) == 4
            wait_for(lambda: any(each.status() == psutil.STATUS_STOPPED for each in family), "a paused worker")
            yield command, family
        finally:
            command.kill()


def test_kill_9_leaves_no_process_and_a_readable_record(long_run):
    command, family = long_run
    command.kill()
    wait_for(lambda: not running(family), "all workers end")
    result = edgeproof.report("run")
    assert not result.complete
    assert [(row.verdict, row.calls > 0) for row in result.rows] == [("pass", True)] * 2


def test_workers_die_with_their_agent(long_run):
    command, family = long_run
    family[0].kill()
    wait_for(lambda: not running(family), "all workers end")
    assert [row["status"] for row in json.loads(command.communicate()[0])["rows"]] == ["crashed"] * 2


def test_checks_go_on_without_the_forker():
    def kill_it(doing, share):
        for agent in psutil.Process().children():
            if doing.startswith("Checking") and agent.cmdline()[-1:] == ["agent"] and not killed:
                killed.extend(agent.children())
                killed[0].kill()

    killed = []
    assert verdicts(quick(builders.double(), on="ort:cpu", progress=kill_it)) == ["pass"] and len(killed) == 1


def test_ctrl_c_keeps_what_was_measured(long_run):
    command, family = long_run
    os.killpg(command.pid, signal.SIGINT)
    result = json.loads(command.communicate()[0])
    assert command.returncode == 130
    assert not running(family)
    assert [(row["status"], row["verdict"]) for row in result["rows"]] == [("interrupted", "pass")] * 2
    assert result["rows"][0]["latency_ms"]["p50"] >= 1
    assert result["best"] is None


STARTING = """
import os
from edgeproof.worker.process import WorkerProcess
os.register_at_fork(after_in_child=lambda: open("ran-in-the-child", "w").close())
worker = WorkerProcess({"timeout": 60, "module": ".runtimes.ort", "spec": {"device": "cpu"}})
assert os.getpgid(worker.process.pid) == worker.process.pid
"""


def test_a_worker_gets_its_own_group_with_no_python_between_fork_and_exec():
    """There, freeing another thread's video decoder would wait for threads that the child does not have."""
    subprocess.run([sys.executable, "-c", STARTING], check=True)
    assert not Path("ran-in-the-child").exists()
