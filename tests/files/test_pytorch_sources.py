"""PyTorch sources: each kind runs on torch:cpu, and its export is either right or refused."""

import hashlib
import json
import os
import shutil
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
import torch_sources
from helpers import checked, cli, outputs, quick, refusal, saved, verdicts
from torch_sources import NET, script

import edgeproof
from edgeproof.cli.commands import _is_model
from edgeproof.formats.read import read_model
from edgeproof.progress import no_progress
from edgeproof.variants.converter import NotMade
from edgeproof.variants.sources import export_onnx, fetch_source

ABSENT = ("X-Error-Code", "EntryNotFound")


@pytest.fixture(scope="session")
def sources(torch_python, tmp_path_factory):
    torch_sources.save_all(torch_python, folder := tmp_path_factory.mktemp("sources"))
    return folder


def exported(source):
    return export_onnx(read_model(fetch_source(source, no_progress).path), no_progress)


def answer(path, x):
    session = onnxruntime.InferenceSession(path)
    return session.run(None, {session.get_inputs()[0].name: x})[0]


def folder_with(config, *files):
    Path("model").mkdir()
    Path("model/config.json").write_text(json.dumps(config))
    for name in files:
        Path("model", name).write_bytes(b"\2\0\0\0\0\0\0\0{}")
    return "model"


def test_a_function_in_a_plan_keeps_the_contract_of_a_runtime(pytorch):
    script("project/net.py", 'return {"z": x * 2, "a": x * 3}')
    data = np.arange(24, dtype=np.float32).reshape(2, 3, 4)
    saved("project/x.npy", data)
    Path("project/plan.toml").write_text('inputs = "x.npy"\n[[model]]\nvariants = ["net.py:build"]\n')
    result = quick("project/plan.toml", shapes={"x": (3, 4)})
    (row,) = result.rows
    assert (row.route, row.verdict, row.placement.evidence) == ("torch:cpu,threads=1", "pass", "observed")
    np.testing.assert_array_equal(outputs(result)["z"], data * 2)
    np.testing.assert_array_equal(outputs(result)["a"], data * 3)
    assert 0 < row.placement.ops_on_device <= row.placement.ops
    assert min(row.load_ms, row.first_ms, row.latency_ms.p50, row.memory_mb) > 0
    shutil.rmtree("cache")
    again = cli("report", result.folder, "--verbose")
    assert again.returncode == 0 and "loading it runs code" in " ".join(again.stdout.split())


def test_a_head_that_was_not_saved_is_left_out_only_of_a_masked_language_model(pytorch, sources):
    def claiming(folder, name):
        config = shutil.copytree(sources / folder, Path(folder + name)) / "config.json"
        config.write_text(json.dumps(json.loads(config.read_text()) | {"architectures": [name]}))
        return [(each.name, each.shape[-1]) for each in edgeproof.inspect(config.parent).outputs]

    assert claiming("encoder", "BertForMaskedLM") == [("last_hidden_state", 16)]
    assert claiming("masked", "BertForMaskedLM") == [("logits", 32)]
    with pytest.raises(edgeproof.Refusal, match="lacks weights"):
        claiming("encoder", "BertForSequenceClassification")


def test_a_pt2_file_is_converted_with_its_dynamic_batch(pytorch, sources):
    result = edgeproof.convert(sources / "net.pt2", to="onnx", out="files")
    assert set(verdicts(result)) == {"pass"}
    (file,) = Path("files").rglob("*.onnx")
    assert answer(file, np.ones((5, 3, 16, 16), np.float32)).shape == (5, 5)


def test_a_folder_of_timm_is_described(pytorch, sources, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", torch_sources.WITHOUT_TORCHVISION, prepend=os.pathsep)
    model = edgeproof.inspect(sources / "resnet")
    assert [list(each.shape) for each in (*model.inputs, *model.outputs)] == [[None, 3, 160, 160], [None, 7]]


@pytest.fixture
def hub(sources, monkeypatch):
    """Serves the folder bert as every repository."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            file = sources / "bert" / self.path.rpartition("/")[2]
            content = file.read_bytes() if file.is_file() else b""
            self.send_response(200 if content else 404)
            self.send_header(*(("ETag", hashlib.sha256(content).hexdigest()) if content else ABSENT))
            self.send_header("X-Repo-Commit", "c" * 40)
            self.send_header("Content-Length", str(len(content)))
            self.end_headers()
            self.wfile.write(content if self.command == "GET" else b"")

        do_HEAD = do_GET

        def log_message(self, *_):
            pass

    for name in [name for name in os.environ if name.startswith(("HF_", "HUGGING"))]:
        monkeypatch.delenv(name)
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        monkeypatch.setenv("HF_ENDPOINT", f"http://127.0.0.1:{server.server_port}")
        monkeypatch.setenv("HF_HOME", os.path.abspath("theirs"))
        monkeypatch.setenv("no_proxy", "*")
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        yield
        server.shutdown()


def test_a_repository_of_transformers_is_the_baseline_of_its_export(pytorch, hub):
    Path("texts.txt").write_text("a fine film\ndull\na dull dull dull film\n")
    on = ["--on", "torch:cpu", "--on", "ort:cpu"]
    done = cli("run", "--inputs", "texts.txt", "hf:owner/bert", "--to", "onnx", *on, "--runs", 0, "--json")
    assert done.returncode == 0, done.stderr
    rows = json.loads(done.stdout)["rows"]
    assert [(row["route"], row["verdict"]) for row in rows] == [
        ("torch:cpu,threads=1", "pass"),
        ("ort:cpu,threads=1", "pass"),
    ]


@pytest.mark.parametrize("name", ["weights.pth", "weights.safetensors", "scripted.pt"])
def test_the_lines_for_a_bare_checkpoint_work_when_pasted(pytorch, sources, name):
    lines = cli("inspect", sources / name).stderr.splitlines()[-3:]
    Path("net.py").write_text("\n".join([NET, *lines]))
    assert edgeproof.inspect("net.py:build").parameters == 137


@pytest.mark.parametrize("condition", ["x.mean() > 100", "max(x[0].tolist()) > 100"])
def test_a_branch_that_no_sample_takes_is_not_traced_away(pytorch, condition):
    with pytest.raises(NotMade, match=r"reads a tensor's value in Python \(net.py, line 5\)"):
        exported(script("net.py", f"return -x if {condition} else x * 2", axes="{}"))


@pytest.mark.parametrize(
    ("forward", "returned"),
    [
        ("return -x if x.mean() > 100 else x * 2", "torch.jit.script(Net())"),
        ("return torch.cond(x.mean() > 100, lambda x: -x, lambda x: x * 2, (x,))", "Net()"),
    ],
)
def test_a_branch_that_is_written_as_advised_is_kept(pytorch, forward, returned):
    made = exported(script("net.py", forward, returned, axes="{}"))
    assert [answer(made.path, np.full((1, 4), x, np.float32))[0, 0] for x in (1, 200)] == [2, -200]


def test_a_branch_on_a_size_far_from_the_example_is_found(pytorch):
    source = script("net.py", "return x * 2 if x.shape[1] <= 500 else -x", axes='{"x": {1: "length"}}')
    with pytest.raises(NotMade, match="wrong for inputs of 1x501"):
        exported(source)


def test_an_export_that_holds_the_traced_size_is_refused(pytorch):
    with pytest.raises(NotMade, match=r"wrong for inputs of 1x4, 3x4.*return \{\} as"):
        exported(script("net.py", "return x / len(x)"))


def test_an_error_in_the_function_is_a_refusal(pytorch):
    assert "fails on its example inputs" in refusal(edgeproof.inspect, script("net.py", "return x @ x"))


def test_without_pytorch_the_command_that_adds_it_is_named(monkeypatch):
    monkeypatch.setenv("EDGEPROOF_TORCH_PYTHON", sys.executable)
    said = refusal(checked, script("net.py", "return x"))
    assert "needs torch" in said and "install torch" in said


@pytest.mark.parametrize(
    ("config", "weights", "said"),
    [
        ({"architectures": ["Own"], "auto_map": {"AutoModel": "own.Own"}}, "model.safetensors", "no remote code"),
        ({"architectures": ["BertModel"]}, "pytorch_model.bin", "pytorch_model.bin was not opened"),
        ({}, "model.safetensors", "does not say which model"),
    ],
)
def test_a_folder_that_would_run_code_or_names_no_model_is_refused(config, weights, said):
    assert said in refusal(checked, folder_with(config, weights))


def test_a_source_after_inputs_is_a_model():
    Path("photos").mkdir()
    words = ["photos", "x.npy", folder_with({}, "model.safetensors"), "net.py:build", "net.pt2", "hf:owner/repo"]
    assert list(filter(_is_model, words)) == words[2:]
