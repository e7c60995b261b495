"""The app without a browser: its routes, what it refuses, and how it words a message."""

import json
import shutil
from pathlib import Path

import builders
import language_models
import numpy as np
import pytest
from helpers import saved
from PIL import Image

from edgeproof import example
from edgeproof.app.fields import FIELDS, in_page_terms
from edgeproof.app.fixes import fixes_in
from edgeproof.app.form import choices
from edgeproof.schema.plan import SETTINGS

FORM = {"command": "run", "variants": [0], "samples": [], "routes": ["ort:cpu"]}


def test_what_a_page_cannot_do(app):
    served = app(builders.double(), "--max-upload-mb", 1)
    ask, host = served.ask, served.url.split("/")[2]
    Path("secret.txt").write_text("secret")
    assert ask("GET", "state")[0] == ask("GET", "state", Origin=f"http://{host}")[0] == 200
    assert ask("GET", "state", token="wrong")[0] == ask("GET", "", token="")[0] == 403
    assert ask("GET", "state", Host="other.example")[0] == ask("POST", "stop", Origin="http://other.example")[0] == 403
    for path in ("../../secret.txt", "%2e%2e/app.py", "runs/../result.json", "runs/%2e%2e/secret.txt", "previews/0/0"):
        assert ask("GET", path)[0] == 404
    form = {"variants": [0], "routes": ["ort:cpu"]}
    assert served.json("POST", "command", form) == {"command": "edgeproof run double.onnx --on ort:cpu"}
    others = [
        "ort:cpu,python=/bin/sh",
        "litert:delegate,library=x.so",
        "web:wasm,browser=/bin/sh",
        "web:wasm,runtime=.",
    ]
    for change in [
        *({"routes": [route]} for route in others),
        *({name: value} for name in ("labels", "label_names", "tokenizer") for value in ("secret.txt", 0)),
        {"preprocess": "x.py:f"},
        {"variants": ["p.toml"]},
        {"variants": [7]},
        {"command": "report"},
        {"budget": {}},
    ]:
        status, reply = ask("POST", "runs", form | change)
        assert status == 400 and b"Expected" not in reply
    assert ask("POST", "addresses", "secret.txt")[0] == ask("POST", "remove", [0])[0] == 400
    assert ask("PUT", "uploads/0123abcd/big.onnx", Content_Length="1000001")[0] == 413
    assert ask("PUT", "uploads/0123abcd/big.onnx", iter([b"x" * 500_000, b"x" * 500_001]))[0] == 413
    for name in ("..%5Cx.onnx", "a/../../x.onnx", "%2e%2e%2fx.onnx", "/x.onnx"):
        assert ask("PUT", f"uploads/0123abcd/{name}", b"x")[0] == 400
    ask("PUT", "uploads/0123abcd/plan.toml", b"[[model]]")
    ask("PUT", "uploads/0123abcd/c.json", {"variants": [{"id": "a", "file": "../../../double.onnx"}]})
    assert len(served.json("POST", "uploads/0123abcd")["problems"]) == 2
    assert len(served.json("GET", "state")["variants"]) == 1
    assert sorted(path.name for path in Path("edgeproof-runs").rglob("*.*")) == ["c.json", "plan.toml"]


def test_code_is_offered_only_where_the_command_line_names_it(app):
    Path("folder").mkdir()
    for file in ("net.py", "folder/net.py", "folder/net.pt2"):
        Path(file).write_text("raise SystemExit")
    served = app("net.py:build", "folder")
    for number, file in enumerate(("net.py:build", "net.pt2")):
        Path("c.json").write_text(json.dumps({"variants": [{"id": "a", "file": file}]}))
        files = {"net.py": "net.py", "net.pt2": "net.py", "c.json": "c.json"}
        assert len(served.upload(f"0000000{number}", **files)["problems"]) == 3
    assert [each["name"] for each in served.json("GET", "state")["variants"]] == ["net.py:build"]
    assert not [
        name for name, field in FIELDS.items() if getattr(SETTINGS.get(field.setting), "path", "") == "function"
    ]


def test_a_download_is_only_the_unchanged_file_that_passed(app):
    served = app(builders.double(), builders.scaled("wrong.onnx", 3, "1,2"))
    view = served.run(variants=[0, 1])
    place, record = f"runs/{view['name']}", Path("edgeproof-runs", view["name"], "record.json")
    assert served.ask("GET", f"{place}/winners/1/model") == (200, Path("double.onnx").read_bytes())
    assert served.ask("GET", f"{place}/winners/2/model")[0] == served.ask("GET", f"{place}/record.json")[0] == 404
    # A run from elsewhere may name any file, and any plan.
    other = app()
    assert other.ask("GET", f"{place}/winners/1/model")[0] == 404
    assert other.ask("POST", f"{place}/resume")[0] == 400
    assert json.loads(record.with_name("app.json").read_text())["schema"] == "edgeproof.app-run/1"
    builders.scaled("double.onnx", 5)
    assert "has changed since it was checked" in served.json("GET", f"{place}/winners/1/model")["problem"]


def test_a_program_uploads_and_runs_by_the_released_routes(app):
    Path("edgeproof-runs/uploads/0000aaaa").mkdir(parents=True)
    shutil.copy(example.TFLITE, "edgeproof-runs/uploads/0000aaaa")
    served = app()
    files = {"model.onnx": builders.double(), "x.npy": saved("x.npy", np.ones((1, 2), np.float32))}
    assert served.upload("297d7d17", **files)["problems"] == []
    state = served.json("GET", "state")
    assert [each["name"] for each in state["variants"]] == [example.TFLITE.name, "model.onnx"]
    chosen = {"variants": [state["variants"][1]["id"]], "samples": [state["samples"][0]["id"]]}
    view = served.run(**chosen, threads=1, budget=0.5, roi=None, shape="", profile=False, each=False, keep_inputs=True)
    ((row,),) = (group["rows"] for group in view["groups"])
    assert (view["complete"], view["inputs"], view["problem"], view["groups"][0]["name"]) == (True, True, "", "model")
    assert (row["verdict"], row["route"], row["best"], row["speed"]) == ("pass", "ort:cpu", True, 1)
    assert float(row["p50"]) > 0 and row["evidence"]


def test_a_folder_stands_for_its_files_only_if_all_are_ticked(app):
    for folder in ("set/images", "set/labels"):
        Path(folder).mkdir(parents=True)
    for number in range(5):
        Image.new("RGB", (8, 8)).save(f"set/images/{number}.png")
        Path(f"set/labels/{number}.txt").write_text("0 0.5 0.5 0.1 0.1")
    served = app(example.ONNX, "set")
    state = served.json("GET", "state")
    images = [each["id"] for each in state["samples"] if each["kind"] == "picture"]
    (labels,) = state["documents"]
    whole, part = (
        served.json("POST", "command", FORM | {"samples": samples, "labels": labels["id"]})["command"]
        for samples in (images, images[1:])
    )
    assert whole.endswith("--inputs set/images --labels=set/labels")
    assert part.count(".png") == 4


@pytest.mark.parametrize(
    ("message", "shown"),
    [
        ("Give it with --inputs, or set --normalize.", "Give it with “Inputs”, or set “Pixel values”."),
        ("Better with --normalize signed --bgr: yes.", "Better with “Pixel values” -1 to 1 “BGR order”: yes."),
        ("Use --metric.", "Use --metric. (Only the command line has --metric.)"),
        ("Try `edgeproof tune x --to onnx`.", None),
        ("To go on: edgeproof tune --resume runs/a", None),
        ("a--mean.png and --mean.png are empty.", None),
    ],
)
def test_flags_become_the_labels_of_fields(message, shown):
    assert in_page_terms(message) == (shown or message)


@pytest.mark.parametrize(
    ("message", "changes"),
    [
        ("It goes away with --on ort:cpu,safe_int8=1. Or else.", [{"routes": ["ort:cpu", "ort:cpu,safe_int8=1"]}]),
        ("It does better with --normalize imagenet --bgr: see.", [{"normalize": "imagenet", "bgr": True}]),
        ("--limit kl=0.12 accepts it.", [{"limits": "top1=0.9 kl=0.12"}]),
        ("To see only its speed, add --calibrate-generated.", [{"calibrate_generated": True}]),
        ("Use --on ort:cpu,python=/bin/sh.", []),
        ("Give a length, such as --window 512 or --window 32ms.", []),
        ("Raise --limit accuracy_drop, add --state OUTPUT=h0, or name the --task.", []),
        ("With --fix-shapes it is faster.", []),
    ],
)
def test_only_a_definite_change_that_the_page_offers_becomes_a_button(message, changes):
    form = FORM | {"limits": "top1=0.9"}
    assert [fix.form for fix in fixes_in(message, form)] == [form | each for each in changes]


def test_language_models_and_pytorch_sources_have_a_ticked_route_too():
    ticked = {each for choice in choices() if choice.ticked for each in choice.formats}
    assert ticked >= {"onnx", "tflite", "gguf", "torch"}


def test_a_language_model_runs_although_it_has_no_inputs_to_keep(app):
    served = app(language_models.onnx_file(), language_models.onnx_file("stale.onnx", kept=0.98))
    view = served.run(variants=[0, 1], prompt_tokens=24, new_tokens=16, runs=16, keep_inputs=True)
    assert (view["state"], view["problem"], view["inputs"]) == ("done", "", False)
    (group,) = view["groups"]
    row, stale = group["rows"]
    assert group["generates"] and row["pace"] == row["decode"] != "-"
    # No button leads to a setting that such a model refuses.
    assert stale["verdict"] == "FAIL" and stale["remarks"]
    assert not [fix for remark in stale["remarks"] for fix in remark["fixes"] if "locate" in fix["form"]]
