"""The commands, as a user meets them."""

import csv
import hashlib
import io
import json
import re
import subprocess
import sys
from pathlib import Path
from unittest import mock

import builders
import pytest
from helpers import COMMAND, cli, quick, refusal, saved
from PIL import Image

import edgeproof
from edgeproof import example
from edgeproof.cli.main import dispatch
from edgeproof.planning import routes

FAST = ("--runs", "2", "--warmup", "0")


def test_help_loads_nothing_heavy():
    code = "import sys; from edgeproof.cli.main import dispatch; dispatch(['--help']); print(*sys.modules)"
    printed = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout
    assert "doctor" in printed
    assert not {"numpy", "rich", "msgspec"} & set(printed.split())


def test_demo():
    done = cli("demo", "--budget", "0.1", "--json")
    result = json.loads(done.stdout)
    assert (done.returncode, result["schema"]) == (0, "edgeproof.result/1")
    assert [row["route"].split(",")[0] for row in result["rows"]] == [
        *["litert:cpu", "openvino:cpu"] * 2,
        *["ort:cpu", "openvino:cpu"],
    ]
    assert {row["verdict"] for row in result["rows"] if not row["route"].startswith("openvino")} == {"pass"}
    assert result["rows"][result["best"]]["verdict"] == "pass"
    assert sum(file.stat().st_size for file in (example.TFLITE, example.TFLITE_INT8, example.ONNX)) < 10**6
    assert cli("report", result["folder"], "--json").stdout == done.stdout


def test_doctor_computes_on_every_route_and_explains_a_missing_one(old_python, lavapipe, delegate):
    health = json.loads(cli("doctor", "--json").stdout)
    assert [route["route"] for route in health["routes"]] == routes.plain_route_names()
    for route in health["routes"]:
        on_vulkan = route["route"] in ("litert:gpu", "ort:gpu", "ncnn:gpu")
        absent = routes.device_of(routes.parse_route(route["route"])[0]).accelerator and not on_vulkan
        absent = absent and route["route"] != "accel:exact"
        assert (route["status"], "software" in route["message"]) == ("unavailable" if absent else "ok", on_vulkan)
    missing = cli("doctor", "--on", f"ort:cpu,python={old_python}")
    assert missing.returncode == 1
    assert "pip install onnxruntime" in " ".join(missing.stdout.split())


def test_doctor_fails_a_route_that_gives_wrong_answers(faulty):
    assert edgeproof.doctor(on="faulty:cpu").routes[0].status == "failed"


def test_inspect(capsys):
    assert dispatch(["inspect", str(example.TFLITE_INT8)]) == 0
    assert "image int8 [1, 48, 48, 3] scale 0.0039216, zero point -128" in " ".join(capsys.readouterr().out.split())


@pytest.mark.parametrize(
    ("faults", "plain", "strict"), [(["none"], 0, 0), (["none", "zeros"], 0, 1), (["zeros", "segfault"], 1, 1)]
)
def test_exit_codes(faulty, faults, plain, strict):
    words = ["run", builders.double(), *FAST, *(f"--on=faulty:cpu,fault={fault}" for fault in faults)]
    assert (dispatch(words), dispatch([*words, "--strict"])) == (plain, strict)


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("--on litret:cpu", "Did you mean litert:cpu?"),
        ("--on onnxruntime", "Did you mean ort:cpu?"),
        ("--on ort:cpu,thread=2", "Did you mean threads?"),
        ("--on ort:cpu,threads=0", "not a thread count"),
        ("--on ort:cpu,threads", "needs one value"),
        ("--on ort:cpu,optimize=most", "cannot be 'most'"),
        ("--threads two", "not a thread count"),
        ("--input x", "Did you mean --inputs?"),
        ("--budget 0", "above 0"),
        ("--budget nan", "takes numbers"),
        ("--runs many", "--runs"),
        ("--shape x=1x?", "1x3x224x224"),
        ("--mean a", "takes numbers"),
        ("--std 0", "above 0"),
        ("--task detect", "Did you mean detection?"),
        ("--limit top_1=0.9", "Did you mean top1?"),
        ("--limit top1=98", "0.95 or as 95%"),
        ("--limit psnr=40 --task embedding", "has no limit psnr"),
        ("--metric m.py:f", "go together"),
        ("--roi 0.1,0.1,0.5,0.5", "not fractions"),
        ("--roi 50,0,60,10", "inside it"),
        ("--frames 1.5", "20%,50%,80%"),
        ("--normalize imagnet", "Did you mean imagenet?"),
    ],
)
def test_a_refusal_is_two_lines_and_leaves_nothing_behind(capsys, words, message):
    assert dispatch(["run", builders.double(), "--json", *words.split()]) == 2
    printed = capsys.readouterr()
    assert (printed.out, len(printed.err.splitlines())) == ("", 2)
    assert message in printed.err
    assert not Path("edgeproof-runs").exists()


def test_flags_in_any_order_and_a_sweep_of_threads(capsys):
    Image.new("RGB", (4, 4)).save("a.png")
    first, second = builders.channel_means()
    words = ["run", "--normalize", "-1..1", "--threads", "1,2", "--inputs", "a.png", "a.png", first, second]
    assert dispatch([*words, "--on", "openvino:cpu", "--on", "ORT:CPU, threads=1", *FAST, "--json"]) == 0
    result = json.loads(capsys.readouterr().out)
    each = ["openvino:cpu,threads=1", "openvino:cpu,threads=2", "ort:cpu,threads=1"]
    assert [(row["model"], row["route"]) for row in result["rows"]] == [(m, r) for m in (first, second) for r in each]
    assert "-1..1 (as given)" in result["groups"][0]["variants"][0]["inputs"][0]


@pytest.mark.parametrize(
    "line",
    [
        "--inputs x.npy a.onnx --strict b.onnx c.onnx",
        "--threads 1 a.onnx --inputs x.npy b.onnx --strict c.onnx",
        "a.onnx --inputs x.npy b.onnx --strict c.onnx",
        "--inputs a.onnx x.npy --strict b.onnx --threads 1 c.onnx",
        "--inputs x.npy a.onnx --strict b.onnx a.onnx",
    ],
)
def test_files_keep_the_order_in_which_they_were_typed(line):
    with mock.patch("edgeproof.run", side_effect=edgeproof.Refusal("Stop.", "Here.")) as run:
        dispatch(["run", *line.split()])
    assert list(run.call_args.args) == [word for word in line.split() if word.endswith(".onnx")]
    assert run.call_args.kwargs["inputs"] == ["x.npy"]


def test_no_runs_means_only_the_checks(faulty, capsys):
    words = ["run", builders.double(), "--runs", "0", "--on", "faulty:cpu", "--on", "faulty:cpu,fault=zeros", "--json"]
    assert dispatch([*words, "--strict"]) == 1
    result = json.loads(capsys.readouterr().out)
    assert [(row["verdict"], row["calls"], row["load_ms"]) for row in result["rows"]] == [
        ("pass", 0, None),
        ("fail", 0, None),
    ]
    (group,) = result["groups"]
    assert result["best"] is None and re.search("Nothing was timed.* 1 of 2", group["advice"])
    assert [note["code"] for note in group["notes"]] == ["generated-data"]


def test_a_run_never_overwrites():
    model = builders.double()
    first, second = (quick(model, on="ort:cpu") for _ in range(2))
    assert first.folder != second.folder
    assert "never overwrites" in refusal(quick, model, out=first.folder)
    assert edgeproof.report(first.folder) == first


def test_a_sample_refused_in_mid_run_leaves_the_folder_free():
    data = saved("ids.npy", [[1, 2, 3], [1, 2, 99]])
    assert "ids.npy[1] holds 99" in refusal(quick, builders.tokens(), inputs=data, out="run")
    assert not Path("run").exists()


def test_the_record_has_hashes_and_survives_a_torn_write():
    model = builders.double()
    result = quick(model, on="ort:cpu", out="run")
    header = json.loads(Path("run/record.json").read_text())
    assert header["groups"][0]["variants"][0]["hashes"] == {model: hashlib.sha256(Path(model).read_bytes()).hexdigest()}
    with Path("run/events.jsonl").open("a") as events:
        events.write('{"event":"block","row":0,"se')
    assert edgeproof.report("run") == result
    Path("run/record.json").write_text(json.dumps(header | {"schema": "edgeproof.record/99"}))
    assert "Upgrade" in refusal(edgeproof.report, "run")
    assert "run" in refusal(edgeproof.report, ".")


def test_exports_agree_and_names_stay_text(faulty):
    model = builders.double("=cmd()|<script>[red]\x1b[2J and a name that is far too long for any column.onnx")
    result = quick(model, on=["faulty:cpu", f"faulty:cpu,fault=segfault,python={sys.executable}"], runs=7)
    text, markdown = (edgeproof.export(result, form) for form in ("text", "markdown"))
    summary, calls = (list(csv.DictReader(io.StringIO(edgeproof.export(result, form)))) for form in ("csv", "calls"))
    # A command stays on one line, so that it can be copied.
    assert [line for line in text.splitlines() if len(line) > 100 and "--resume" not in line] == []
    assert "[red]" in text
    assert "\x1b" not in text + markdown
    assert "<script>" not in markdown
    assert {line.replace("\\|", "").count("|") for line in markdown.splitlines() if line.startswith("|")} == {13}
    assert [(line["model"][:7], line["status"]) for line in summary] == [("'=cmd()", "ok"), ("'=cmd()", "crashed")]
    times = sorted(float(line["latency_ms"]) for line in calls)
    assert (len(times), times[3]) == (7, float(summary[0]["p50_ms"]))


@pytest.mark.parametrize("flags", [[], ["--json"]])
def test_a_closed_pipe_leaves_the_exit_code_alone(flags):
    words = ["run", builders.double(), "--on", "litert:cpu", "--runs", "0", *flags]
    with subprocess.Popen([*COMMAND, *words], stdout=subprocess.PIPE, stderr=subprocess.PIPE) as command:
        command.stdout.close()
        assert (b"Traceback" not in command.stderr.read(), command.wait()) == (True, 1)
