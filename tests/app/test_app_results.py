"""What the page says of a run: each row's cause and fix, what weakens a pass, and how the run ended."""

import json
import re
from pathlib import Path

import builders
import numpy as np
import psutil
import pytest
from app_driving import LONG, downloaded, finish, set_fields, verdicts
from helpers import cli, saved
from PIL import Image
from playwright.sync_api import expect

from edgeproof import example

# Hides VNNI from edgeproof, as ONEDNN_MAX_CPU_ISA does from OpenVINO.
WITHOUT_VNNI = """
import builtins, io, re
real = builtins.open
def opened(file, mode="r", *rest, **more):
    if (file, mode) != ("/proc/cpuinfo", "rb"):
        return real(file, mode, *rest, **more)
    with real(file, mode) as info:
        return io.BytesIO(re.sub(rb" \\w*(vnni|amx)\\w*", b"", info.read()))
builtins.open = opened
"""


@pytest.fixture
def without_vnni(monkeypatch, tmp_path):
    (tmp_path / "site").mkdir()
    (tmp_path / "site/sitecustomize.py").write_text(WITHOUT_VNNI)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path / "site"))
    # Not AVX2: OpenVINO still chooses bf16 where the CPU has it, and its AVX2 kernels then give garbage.
    monkeypatch.setenv("ONEDNN_MAX_CPU_ISA", "AVX512_CORE")


def saturating_convolution():
    text = """(float[1,32,4,4] x) => (float[1,16,4,4] y) {
        q = QuantizeLinear(x, one, zero)
        d = DequantizeLinear(q, one, zero)
        k = DequantizeLinear(w, one)
        y = Conv(d, k)
    }"""
    weights = np.full((16, 32, 1, 1), 127, np.int8)
    return builders.onnx_model("int8.onnx", text, w=weights, one=np.float32(1), zero=np.uint8(0))


def test_a_failing_row_shows_its_cause_and_a_button_that_cures_it(without_vnni, app, browser):
    data = saved("x.npy", np.random.default_rng(0).integers(200, 256, (4, 32, 4, 4)).astype(np.float32))
    page = app(saturating_convolution(), data).open(browser, width=390)
    page.get_by_label("ort:cpu").uncheck()
    set_fields(page, runs=2)
    finish(page)
    row = page.locator(".result.fail")
    expect(row.get_by_text("The cause is int8 saturation")).to_be_visible()
    assert "--on" not in row.inner_text()
    assert page.locator("#winners a").count() == 0
    finish(page, row.get_by_role("button", name="Run again with openvino:cpu,safe_int8=1"))
    assert verdicts(page) == ["fail", "pass"]
    expect(page.get_by_label("openvino:cpu,safe_int8=1")).to_be_checked()
    # On a phone, nothing is cut off or broken inside a word.
    assert page.evaluate("document.documentElement.scrollWidth") <= 390
    for cell in page.locator(".candidate code, td.verdict, .number").all():
        box = cell.bounding_box()
        assert box is None or (box["height"] < 45 and box["x"] + box["width"] <= 390)
    assert page.locator("td.candidate").first.bounding_box()["width"] > 200


def test_a_pass_on_guessed_pixels_and_no_objects_says_so_beside_the_verdict(app, browser, corpus):
    Image.new("RGB", (64, 48), "gray").save("blank.png")
    page = app(corpus / "onnx/ultraface_slim320.onnx", "blank.png").open(browser)
    page.get_by_label("openvino:cpu").uncheck()
    set_fields(page, runs=2)
    expect(page.locator("[name=normalize] :checked")).to_have_text("stated, or else guessed")
    finish(page)
    row = page.locator(".result")
    expect(row).to_have_class(re.compile("pass doubtful"))
    expect(row.locator(".doubts")).to_contain_text("A weak pass: no objects in the samples, guessed pixel values")
    expect(page.locator(".files")).to_contain_text("0..1 (a guess)")
    expect(page.locator("#run-name")).to_contain_text("task detection (guessed)")
    # A note to act on is in sight, and the rest is there on request.
    expect(row.get_by_text("weights are also listed as inputs")).to_be_visible()
    expect(row.get_by_text("runtime: 0 of 0 objects")).to_be_hidden()
    row.get_by_text("Checks and notes").click()
    expect(row.get_by_text("runtime: 0 of 0 objects")).to_be_visible()
    page.locator("#more summary").click()
    page.locator("#groups").get_by_role("link", name="“Pixel values”").click()
    expect(page.locator("[name=normalize]")).to_be_focused()


def test_a_double_click_starts_a_run_which_is_stopped_and_opened_again(app, browser):
    entries = [
        {"id": f"<b>{name}</b>", "model": "shapes", "file": str(file), "policy": name, "sizeBytes": 1500}
        for name, file in (("fp32", example.TFLITE), ("int8", example.TFLITE_INT8))
    ]
    Path("models.json").write_text(json.dumps({"variants": entries}))
    page = app("models.json").open(browser)
    page.get_by_label("<b>int8</b>").check()
    expect(page.locator("#variants")).to_contain_text("int8 · 1.5 kB")
    page.get_by_label("litert:reference").check()
    page.get_by_label("openvino:cpu").uncheck()
    set_fields(page, runs=5000)
    expect(page.locator("#command")).to_contain_text("--runs=5000")
    command = page.locator("#command").inner_text()
    page.dblclick("#start", delay=150)
    expect(page.locator("#groups .number").first).to_have_text(re.compile(r"\d"), **LONG)
    page.click("#stop")
    expect(page.locator("#doing")).to_have_text("Stopped; what was measured is kept", **LONG)
    page = app("models.json").open(browser)
    expect(page.locator("#runs button")).to_contain_text("stopped")
    page.locator("#runs button").click()
    expect(page.locator("#doing")).to_have_text("Stopped; what was measured is kept")
    expect(page.locator("#run-command")).to_have_text(command)
    result = json.loads(downloaded(page, "JSON"))
    assert not result["complete"] and len(result["rows"]) == 4 and result["rows"][0]["latency_ms"]["p50"] > 0
    page.get_by_role("button", name="Put its settings in the form").click()
    expect(page.locator("#command")).to_have_text(command)


def test_a_killed_run_is_not_called_stopped_and_can_be_finished(app, browser):
    served = app(builders.double())
    page = served.open(browser)
    page.get_by_label("openvino:cpu").uncheck()
    set_fields(page, budget=2)
    page.click("#start")
    expect(page.locator(".result")).to_be_visible(**LONG)
    (run,) = psutil.Process(served.process.pid).children()
    run.kill()
    expect(page.locator("#doing")).to_have_text("Killed; what was measured is kept")
    expect(page.locator("#run-problem")).to_contain_text("killed by SIGKILL")
    assert list(app().json("GET", "state")["run_states"].values()) == ["killed"]
    page.get_by_role("button", name="Finish it").click()
    expect(page.locator("#doing")).to_have_text("Done", **LONG)
    assert verdicts(page) == ["pass"]


def test_a_reload_asks_first_and_then_says_which_row_it_lost(web, app, browser):
    page, asked = app(example.ONNX).open(browser), []
    page.on("dialog", lambda dialog: (asked.append(dialog.type), dialog.accept()))
    page.get_by_role("group", name="This browser").get_by_label("web:wasm").check()
    for route in ("ort:cpu", "openvino:cpu"):
        page.get_by_label(route).uncheck()
    set_fields(page, runs=200_000)
    page.click("#start")
    expect(page.frame_locator("#browser iframe").locator("#state")).to_contain_text("timing", **LONG)
    page.reload()
    assert asked == ["beforeunload"]
    expect(page.locator(".result")).to_contain_text("This page was reloaded or closed while it ran this row", **LONG)
    expect(page.locator(".result").get_by_role("button", name="Run again")).to_be_visible(**LONG)
    expect(page.locator("#command")).to_contain_text("--on web:wasm,browser=link --runs=200000")


def test_a_run_from_the_command_line_shows_its_command(app, browser):
    words = f"run {builders.open_convolution()} --on ort:cpu --shape=x=1x1x8x8 --limit=snr_db=50 --runs=0"
    assert cli(*words.split()).returncode == 0
    page = app().open(browser)
    page.locator("#runs button").click()
    expect(page.locator("#run-command")).to_have_text(f"edgeproof {words}")
    expect(page.locator("#doing")).to_have_text("Done")
    expect(page.locator("#origin")).to_contain_text("The page no longer has open.onnx.")
    assert page.get_by_role("button", name="again").count() == 0


def test_errors_are_in_the_terms_of_the_page(app, browser):
    served = app(builders.open_convolution())
    page = served.open(browser)
    for name, value, label in (
        ("threads", 0, "Threads"),
        ("budget", "soon", "Time budget"),
        ("shape", "x=0", "Shapes"),
    ):
        set_fields(page, **{name: value})
        expect(page.locator("#form-problem").get_by_role("link", name=label)).to_be_visible()
        expect(page.locator("#start")).to_be_disabled()
        set_fields(page, **{name: ""})
    page.click("#start")
    expect(page.locator("#run-problem").get_by_role("link", name="“Shapes”", exact=True)).to_be_visible(**LONG)
    expect(page.locator("#doing")).to_have_text("Failed")
    assert "--" not in page.locator("#run-problem").inner_text()
    assert not list(Path("edgeproof-runs").iterdir())
    served.end()
    set_fields(page, runs=1)
    expect(page.locator("#form-problem")).to_contain_text("Is `edgeproof serve` still running?")
    app("--port", served.url.split("/")[2].partition(":")[2])
    set_fields(page, runs=2)
    expect(page.locator("#form-problem")).to_contain_text("Open the one that `edgeproof serve` printed last.")
