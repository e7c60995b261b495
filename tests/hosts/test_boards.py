import json
import os
import shlex
import shutil
import signal
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import language_models
import psutil
import pytest
from builders import scaled
from helpers import COMMAND, checked, cli, notes, outputs, quick, refusal, verdicts
from ssh_server import ssh_server

import edgeproof
from edgeproof import example
from edgeproof.hosts import board as boards
from edgeproof.hosts.board import Board
from edgeproof.progress import no_progress
from edgeproof.schema.plan import Place
from edgeproof.worker import protocol


def script(path, text):
    path.parent.mkdir(exist_ok=True)
    path.write_text(f"#!/bin/sh\n{text}\n")
    path.chmod(0o755)
    return str(path)


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with ssh_server(tmp_path_factory.mktemp("sshd")) as found:
        yield found


@pytest.fixture
def board(server, old_python, monkeypatch, tmp_path):
    """Its python3 is 3.7, with tflite-runtime and nothing of ours. Each test has its own disk and lock there."""

    def set_up(**settings):
        settings = {"EDGEPROOF_CACHE": tmp_path / "its disk", "EDGEPROOF_LOCK": tmp_path / "lock", **settings}
        words = ["env", *(f"{key}={value}" for key, value in settings.items()), str(old_python)]
        script(server.folder / "bin/python3", f'exec {shlex.join(words)} "$@"')

    monkeypatch.setenv("EDGEPROOF_SSH", server.command)
    set_up()
    server.set_up, server.disk = set_up, tmp_path / "its disk"
    return server


def processes_of(board):
    return [
        p for p in psutil.process_iter(["cmdline"]) if any(str(board.disk) in word for word in p.info["cmdline"] or ())
    ]


def until(condition, seconds=30):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def opened(board):
    return Board(Place(board.host), [], no_progress)


def test_a_board_times_its_own_runtime_against_references_from_here(board, delegate):
    model = shutil.copy(example.TFLITE_INT8, "it's $(a) `model`.tflite")
    result = quick(model, host=board.host, on=["litert:cpu", "accel:exact", "ort:cpu"], streams=2, duration=0.05)
    (group,) = result.groups
    assert verdicts(result) == ["pass", "pass", "unsupported"] and result.rows[0].latency_ms.p50 > 0
    assert "tflite-runtime 2.11" in result.rows[0].runtime and group.machine.python.startswith("3.7")
    assert group.host == board.host and board.host in edgeproof.export(result) and list(board.disk.rglob("*.so"))
    assert board.host not in edgeproof.export(edgeproof.report(result.folder, anonymous=True), "html")
    until(lambda: not processes_of(board))


def test_the_default_routes_are_the_board_s_and_a_missing_runtime_is_a_row(board):
    result = checked(example.TFLITE, example.ONNX, host=board.host)
    assert (
        verdicts(result) == ["pass", "unavailable", "unavailable"]
        and "pip install" in notes(result.rows[1])["unavailable"]
    )
    health = edgeproof.doctor(host=board.host, on=["litert:cpu", "ort:cpu"])
    assert [route.status for route in health.routes] == ["ok", "unavailable"] and health.host == board.host


def test_files_are_sent_once_and_again_when_they_decay(board):
    job = {"spec": {"path": str(example.TFLITE), "format": "tflite"}}

    def sent():
        with opened(board) as host:
            host._shipper.job_there(job)
            return host.sent_bytes

    first, size = sent(), example.TFLITE.stat().st_size
    assert first > size + 100_000 and sent() == 0
    next(board.disk.rglob("*.tflite")).write_bytes(b"")
    assert sent() == size
    next(board.disk.rglob("serve.py")).write_bytes(b"")
    assert sent() == first - size


def test_one_holder_at_a_time_and_the_lock_dies_with_it(board):
    first, waited = opened(board), []
    holders = processes_of(board)

    def progress(doing, share):
        if doing.startswith("Waiting"):
            waited.append(doing)
            while holders:
                with suppress(psutil.NoSuchProcess):
                    holders.pop().kill()

    with first, Board(Place(board.host), [], progress):
        assert waited and board.host in waited[0]


def test_an_agent_that_hears_nothing_leaves(board, monkeypatch):
    board.set_up(EDGEPROOF_SILENCE_SECONDS=1)
    monkeypatch.setattr(boards, "PING_SECONDS", 0.2)
    with opened(board) as host:
        time.sleep(1.6)
        assert host.ask("describe")
        host._process.send_signal(signal.SIGSTOP)
        until(lambda: not processes_of(board))
        host._process.kill()


def test_a_dropped_link_keeps_the_rows_so_far_and_resume_finishes(board):
    for name in "abc":
        shutil.copy(example.TFLITE, f"{name}.tflite")

    def cut(doing, share):
        if doing.startswith("Timing b"):
            (ssh,) = [each for each in psutil.Process().children() if each.name() == "ssh"]
            ssh.kill()

    result = quick("a.tflite", "b.tflite", "c.tflite", each=True, host=board.host, progress=cut, out="run")
    assert [row.status for row in result.rows] == ["ok", "interrupted", "interrupted"] and not result.complete
    assert board.host in notes(result.groups[1])["link-lost"] and "--resume run" in edgeproof.export(result)
    until(lambda: not processes_of(board))
    Path("elsewhere").mkdir()
    printed = cli("run", "--resume", "../run", "--json", cwd="elsewhere")
    finished = edgeproof.report("run")
    assert printed.returncode == 0 and finished.complete and verdicts(finished) == ["pass"] * 3
    assert finished.rows[0] == result.rows[0] and "link-lost" not in notes(finished.groups[1])


def test_several_hosts_give_one_result_and_an_absent_one_can_be_made_up_for(board, monkeypatch):
    ssh = script(
        Path("ssh").absolute(),
        f'case "$*" in *late*) test -e up || exit 255;; esac\nexec {board.command} -F config "$@"',
    )
    user, port = board.host.partition("@")[0], board.host.rpartition(":")[2]
    Path("config").write_text(
        f"Include {board.folder}/ssh_config\nHost late\nHostName 127.0.0.1\nPort {port}\nUser {user}\n"
    )
    monkeypatch.setenv("EDGEPROOF_SSH", ssh)
    given = {"host": [board.host, "late", "local"], "on": "litert:cpu", "out": "run"}
    result = checked(example.TFLITE, example.TFLITE_INT8, **given)
    assert [group.host for group in result.groups] == given["host"] and result.best is None and not result.complete
    assert [row.group for row in result.rows] == [0, 0, 1, 2, 2] and "Cannot reach late" in result.rows[2].notes[
        0
    ].message
    before = outputs(result, 4)
    Path("up").touch()
    result = edgeproof.run(resume="run")
    assert [row.group for row in result.rows] == [0, 0, 1, 1, 2, 2] and result.complete
    assert (
        [group.machine.python[:3] for group in result.groups][:2] == ["3.7", "3.7"] != [result.groups[2].machine.python]
    )
    assert all((outputs(result, 5)[name] == value).all() for name, value in before.items())
    assert result.rows[3].checks.precision.samples == 8 and not Path("run/parts").exists()


def test_a_killed_run_on_several_hosts_opens_and_resumes(board):
    words = ["run", example.TFLITE, "--host", board.host, "--host", "local", "--on", "litert:cpu", "--out", "run"]
    with subprocess.Popen([*COMMAND, *map(str, words), "--runs", "2"], stderr=subprocess.DEVNULL) as command:
        until(Path("run/parts/1/run/record.json").exists)
        command.kill()
    result = edgeproof.report("run")
    assert verdicts(result) == ["pass", "interrupted"] and outputs(result)
    assert verdicts(edgeproof.run(resume="run")) == ["pass", "pass"]


def test_a_local_run_resumes_after_ctrl_c():
    def interrupt(doing, share):
        if doing.startswith("Timing"):
            assert "still goes on" in refusal(edgeproof.run, resume="run")
            raise KeyboardInterrupt

    with pytest.raises(edgeproof.Interrupted):
        quick(scaled("m.onnx", 2), on="ort:cpu", progress=interrupt, out="run", save_inputs="in.npz")
    assert "as it was planned" in refusal(edgeproof.run, resume="run", on="ort:cpu")
    os.rename("m.onnx", "gone.onnx")
    assert "m.onnx" in notes(edgeproof.run(resume="run").groups[0])["not-resumed"]
    os.rename("gone.onnx", "m.onnx")
    result = edgeproof.run(resume="run")
    assert result.complete and result.best == 0 and edgeproof.run(resume="run").rows == result.rows


def test_each_way_of_failing_to_get_there_is_named(board, monkeypatch, tmp_path):
    def problem(**given):
        return refusal(checked, example.TFLITE, **{"host": board.host, **given})

    assert "/nowhere/python is not there" in problem(host_python="/nowhere/python")
    bare = script(tmp_path / "bare", f'exec {board.folder}/bin/python3 -S "$@"')
    assert f"{bare} has no NumPy" in problem(host_python=bare)
    assert "is not a host" in problem(host="-oProxyCommand=x") and "is not a host" in problem(host="a;b")
    Path("file").touch()
    board.set_up(EDGEPROOF_CACHE=tmp_path / "file/cache")
    assert "Cannot store files" in problem()
    with monkeypatch.context() as patched:
        patched.setenv("EDGEPROOF_SSH", f"{board.command} -o PubkeyAuthentication=no")
        assert "ssh-copy-id" in problem()
        patched.setenv("EDGEPROOF_SSH", f"{board.command} -o UserKnownHostsFile=none")
        assert "check the key" in problem()


def test_a_full_disk_is_named_before_anything_is_sent(board):
    with opened(board) as host:
        assert "its disk is full" in host.ask("stock", key="k", files={"huge": ["0", 2**60]})["problem"]


@pytest.mark.parametrize(
    "reply",
    [
        {"key": "0/reference 0 litert:reference,threads=1", "outputs": []},
        {"key": "0/0", "outputs": 7},
        {"key": ["../.."]},
    ],
)
def test_nonsense_from_a_board_ends_the_run_in_good_order(board, monkeypatch, reply):
    real = Board.request
    monkeypatch.setattr(
        Board, "request", lambda self, name, **more: iter([reply]) if name == "check" else real(self, name, **more)
    )
    result = checked(example.TFLITE, host=board.host)
    assert verdicts(result) == ["interrupted"] and "makes no sense" in notes(result.groups[0])["link-lost"]


def test_a_frame_beyond_the_limit_is_refused_unread():
    Path("frame").write_bytes(protocol.MARKER + protocol.LENGTHS.pack(2, Board.most_bytes + 1) + b"{}")
    with Path("frame").open("rb") as stream, pytest.raises(protocol.Closed, match="too large"):
        protocol.receive(stream, Board.most_bytes)


def test_micro_and_tune_on_a_board(board):
    printed = cli(
        "micro", "--only", "small_dense", "--depth", "1", "--precision", "fp32", "--host", board.host, "--json"
    )
    document = json.loads(printed.stdout)
    assert [(row["verdict"], row["runtime"][:14]) for row in document["rows"]] == [("pass", "tflite-runtime")]
    result = edgeproof.tune(example.TFLITE_INT8, host=board.host, threads=1)
    assert result.groups[0].host == board.host and result.best == 0 and "Nothing beats" in result.groups[0].advice


def test_ncnn_on_a_board(board):
    result = quick(example.NCNN, host=board.host, on=[f"ncnn:cpu,python={sys.executable}", "ncnn:cpu"])
    assert verdicts(result) == ["pass", "unavailable"]
    assert result.rows[1].notes[0].message.endswith("pip install ncnn")
    assert list(board.disk.rglob("shapes_fp32.ncnn.bin"))


def test_language_models_on_a_board(board, llama, llama_library):
    routes = [f"ggml:cpu,library={llama_library}", f"ort:cpu,python={sys.executable}", "ggml:cpu,library=nowhere"]
    lengths = {"prompt_tokens": 8, "new_tokens": 4, "check_tokens": 24}
    result = quick(language_models.gguf_file(), language_models.onnx_file(), host=board.host, on=routes, **lengths)
    assert verdicts(result) == ["pass", "unsupported", "unavailable", "unsupported", "pass", "unsupported"]
    assert result.rows[0].generation.decode_tps and result.rows[4].generation.ttft_ms
    assert list(board.disk.rglob("tiny.gguf"))
