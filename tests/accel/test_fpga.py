"""accel:fpga: the board's own driver, against a simulated board in another process."""

import fcntl
import subprocess
import sys
from pathlib import Path

import pytest
import quantized
from helpers import checked, cli, quick

from edgeproof.devices.accel.runtime import build

DOUBLES = Path(__file__).parents[1] / "support/doubles"
ROUTE = "accel:fpga,root=board"


@pytest.fixture
def board(verilator, monkeypatch):
    started = []

    def start(*fault):
        subprocess.run(["cc", "-shared", "-fPIC", "-o", "kernel.so", DOUBLES / "board_kernel.c", "-ldl"], check=True)
        words = [sys.executable, DOUBLES / "board.py", build.simulator("256"), *fault]
        started.append(subprocess.Popen(words, stdout=subprocess.PIPE, text=True))
        assert started[0].stdout.readline() == "ready\n"
        monkeypatch.setenv("LD_PRELOAD", str(Path("kernel.so").absolute()))

    yield start
    for process in started:
        process.kill()
        process.communicate()


def test_a_real_model_is_exact_timed_and_profiled(board, corpus):
    board()
    model = corpus / "tflite/kws_int8.tflite"
    real, simulated = quick(model, on=[ROUTE, "accel:rtl"], profile=True).rows
    assert real.verdict == "pass" and "identical" in real.checks.runtime.summary
    assert real.calls and real.profile and real.placement.proven and real.simulated_ms is None
    assert real.cycles == simulated.cycles


def test_weights_go_up_once_and_tensors_between_layers_stay_there(board):
    board()
    script = f"""
from ai_edge_litert.interpreter import Interpreter, load_delegate
options = {{"backend": {cli("accel", "library", "--fpga").stdout.strip()!r}, "root": "board"}}
delegate = load_delegate({cli("accel", "library").stdout.strip()!r}, options)
interpreter = Interpreter({quantized.small_model()!r}, experimental_delegates=[delegate])
interpreter.allocate_tensors()
for _ in range(5):
    interpreter.invoke()
"""
    subprocess.run([sys.executable, "-c", script], check=True)
    # Four layers' weights, and once their chain. Each inference flushes its input, and reads the log and its output.
    inference = ["sync_for_device", "sync_for_cpu", "sync_for_cpu"]
    assert Path("board/log").read_text().split()[::2] == ["sync_for_device"] * 5 + inference * 5


@pytest.mark.parametrize("fault", ["no-sync_for_device", "no-later-flush", "no-sync_for_cpu"])
def test_it_fails_without_a_flush_or_an_invalidate(board, fault):
    board(fault)
    (row,) = checked(quantized.small_model(), on=ROUTE).rows
    # Descriptors that never arrive are zeros, on which the engine does not end.
    assert row.status == "failed" if fault == "no-sync_for_device" else row.verdict == "fail"


@pytest.mark.parametrize(
    ("fault", "status", "words"),
    [
        ("other-id", "unavailable", "not the engine's 0x45504531"),
        ("slow", "failed", "did not finish in time, and was stopped"),
        ("dead", "failed", "cannot be stopped"),
        ("no-interrupt", "failed", "its interrupt never came"),
        ("no-irq-in-overlay", "failed", "cannot be enabled: Input/output error"),
    ],
)
def test_a_faulty_board_gives_a_reason_and_no_hang(board, fault, status, words):
    board(fault)
    (row,) = checked(quantized.small_model(), on=ROUTE).rows
    assert row.status == status and words in row.notes[0].message


def test_an_interrupt_that_is_left_over_does_not_end_the_wait(board):
    board("left-over")
    Path("board/sys/class/uio/uio4/name").write_text("edgeproof-engine@a0000000\n")
    (row,) = checked(quantized.small_model(), on=ROUTE).rows
    assert row.verdict == "pass" and "identical" in row.checks.runtime.summary


def test_a_board_in_use_and_missing_parts(board):
    board()
    with open("board/dev/uio4") as other:
        fcntl.flock(other, fcntl.LOCK_EX)
        (busy,) = checked(quantized.small_model(), on=ROUTE).rows
    rows = [busy, *checked(quantized.small_model(), on=[f"{ROUTE},uio=absent", f"{ROUTE},buffer=absent"]).rows]
    for row, words in zip(rows, ("in use by another", "No UIO device is named absent", "no u-dma-buf"), strict=True):
        assert row.status == "unavailable" and words in row.notes[0].message
