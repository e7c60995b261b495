"""Names come from files that anyone may have made. In no output do they become a formula, markup or a command."""

import ast
import contextlib
import csv
import io
import json
import os
import pty
import re
import shutil
import subprocess
import sys
import unicodedata
from pathlib import Path
from xml.etree import ElementTree

import builders
import gguf
import numpy as np
import onnx
import pytest
import scenes
import xmodels
from helpers import COMMAND
from markdown_it import MarkdownIt
from msgspec.structs import replace
from ncnn_models import ncnn_model
from originals import STORED

import edgeproof
from edgeproof import example
from edgeproof.cli.main import dispatch
from edgeproof.formats.read import read_model
from edgeproof.microbench.surveys import read_profile
from edgeproof.microbench.tflite_writer import Graph, options
from edgeproof.render.exports import as_text
from edgeproof.render.markdown import escaped
from edgeproof.schema import store
from edgeproof.schema.plan import Route
from edgeproof.schema.result import Micro
from edgeproof.tuning.script import script_text

# As a file's name, it can hold no slash.
NAME = (
    "=cmd();+1;@x \"'><script>alert(1)<img src=x onerror=alert(1)> [bold]b | `c` ![](x) **d** &lt; {0} %s $(e) "
    "\x1b[2J\x1b]0;t\x07\x9b1m\u202e\r\n# f"
)
TEXT = NAME + ' </script></title></svg>]]> [/bold] [link=x]g[/link] """ https://example.invalid \uffff'
# These are words of ours, which a file cannot choose.
FIXED = {"event", "schema", "created", "status", "kind", "pattern", "evidence", "task", "unit", "format", "resize"}
FIXED |= {"during", "metric", "goal", "purpose"}


def assert_plain(text):
    assert not {char for char in text if unicodedata.category(char) in ("Cc", "Cf", "Zl", "Zp")} - {"\n"}
    assert "\\r\n# f" not in text


def assert_no_formula(text):
    assert_plain(text)
    for delimiter in ",;":
        cells = [cell for row in csv.reader(io.StringIO(text), delimiter=delimiter) for cell in row]
        assert not [cell for cell in cells if re.match(r"\s*([=+@]|-(?![\d.e-]+$))", cell)]


def markdown_tokens(text):
    blocks = MarkdownIt("commonmark").enable(["table", "strikethrough"]).parse(text)
    return [token for block in blocks for token in (block, *(block.children or ()))]


def assert_only_our_markdown(text):
    assert_plain(text)
    tokens = markdown_tokens(text)
    assert not {token.type for token in tokens} & {"html_inline", "html_block", "image", "link_open", "fence"}
    assert not [token for token in tokens if token.content in ("c", "d") or re.search(r"(?<!\w)@x", token.content)]
    assert any("<script>alert(1)" in token.content and "b | `c` ![](x) **d** &lt;" in token.content for token in tokens)


def assert_only_our_page(browser, html):
    """Without the page's own ban on scripts, so that it is the escaping that is tested."""
    page, events = browser.new_page(), []
    page.on("dialog", lambda dialog: (events.append(dialog.message), dialog.dismiss()))
    page.route("**/*", lambda route: (events.append(route.request.url), route.abort()))
    page.set_content(re.sub(r"<meta http-equiv[^>]*>", "", html))
    assert not events and page.locator("script, img, [onerror]").count() == 0
    assert "<script>alert(1)" in page.locator("body").text_content()
    assert_plain(html)


def printed(capsys, *words):
    code = dispatch(list(map(str, words)))
    out, err = capsys.readouterr()
    assert_plain(out + err)
    return code, out + err


def renamed(value, key=""):
    """With TEXT in every free text of a record."""
    if isinstance(value, dict):
        named = key in ("outputs", "hashes", "left_over", "kernels", "watts")
        return {TEXT + k if named else k: renamed(each, k) for k, each in value.items()}
    if isinstance(value, list):
        return [renamed(each, "" if isinstance(each, dict) else key) for each in value]
    if isinstance(value, str) and key not in FIXED:
        return (NAME if key in ("path", "runtime", "device") else TEXT) + value
    return value


@pytest.fixture
def record():
    return renamed_run(STORED / "run")


def renamed_run(run):
    Path(NAME).mkdir()
    header = json.loads((run / "record.json").read_text())
    Path(NAME, "record.json").write_text(json.dumps(renamed(header) | {"plan": header["plan"]}))
    lines = (json.dumps(renamed(json.loads(line))) for line in (run / "events.jsonl").read_text().splitlines())
    Path(NAME, "events.jsonl").write_text("\n".join(lines) + "\n")
    return NAME


def test_every_text_of_a_record_in_every_format(record, capsys):
    result = edgeproof.report(record)
    assert "[bold]b" in printed(capsys, "report", record)[1]
    for kind in ("csv", "calls", "single", "avg"):
        assert_no_formula(text := edgeproof.export(result, kind))
        assert "'=cmd()" in text
    assert_only_our_markdown(edgeproof.export(result, "markdown"))
    for kind in ("json", "trace"):
        assert "=cmd()" in str(json.loads(printed(capsys, "report", record, "--format", kind)[1]))


@pytest.mark.parametrize("run", scenes.RUNS)
def test_the_records_of_the_other_workloads_and_commands(run, browser, capsys):
    result = edgeproof.report(record := renamed_run(STORED / run))
    assert "[bold]b" in printed(capsys, "report", record, "--verbose")[1]
    assert printed(capsys, "report", record)[0] == 0
    for kind in ("csv", "calls", "single", "avg"):
        assert_no_formula(edgeproof.export(result, kind))
    assert_only_our_markdown(edgeproof.export(result, "markdown"))
    assert_only_our_page(browser, edgeproof.export(result, "html"))


def test_a_comparison_in_every_format(record, capsys):
    for runs in ((STORED / "run", record), (record, STORED / "run")):
        assert printed(capsys, "compare", *runs)[0] == 1
        assert_only_our_markdown(printed(capsys, "compare", *runs, "--format", "markdown")[1])
        root = ElementTree.fromstring(printed(capsys, "compare", *runs, "--format", "junit")[1])
        assert {each.tag for each in root.iter()} <= {
            "testsuites",
            "testsuite",
            "testcase",
            "failure",
            "skipped",
            "system-out",
        }
        assert any("<script>" in case.get("name") for case in root.iter("testcase"))


def test_the_pages_in_a_browser(record, browser, corpus, capsys):
    assert_only_our_page(browser, edgeproof.export(edgeproof.report(record), "html"))
    device = " ".join(TEXT.split()).replace(";", "")
    headings, *rows = csv.reader((corpus / "data/edgetpu_micro_measured.csv").read_text().splitlines())
    with Path(f"{NAME}.csv").open("w", newline="") as file:
        csv.writer(file).writerows([[each.replace("tpu_single", device) for each in headings], *rows])
    assert printed(capsys, "micro", "--measured", f"{NAME}.csv", "--out", "fit")[0] == 0
    assert_only_our_page(browser, Path("fit/report.html").read_text())


def test_the_device_profile_of_a_survey_in_markdown(record):
    profile = read_profile(STORED / "device.json")
    profile = replace(profile, source=TEXT, devices=[replace(each, route=TEXT) for each in profile.devices])
    text = edgeproof.export(
        replace(edgeproof.report(STORED / "run"), micro=Micro(True, None), device_profile=profile), "markdown"
    )
    assert_only_our_markdown(text)
    assert "| transfer, MB/s | 23 | 23 |" in text


@pytest.mark.parametrize("start", ["# a", "- a", "+ a", "1. a", "> a", "    <b>", "www.example.invalid", "~~a~~"])
def test_a_name_at_the_start_of_a_line_of_markdown(start):
    tokens = markdown_tokens(f"- {escaped(start)}: text")
    assert [token.content for token in tokens if token.type == "text"] == [f"{start.strip()}: text"]
    assert sum(token.type.endswith("_open") for token in tokens) == 3


def test_numbers_stay_numbers_in_csv():
    assert as_text(["a"], [[-1.5, "-1", " +1", "\t=1", "a-b"]]) == "a\n-1.5,'-1,' +1,\\t=1,a-b\n"


def onnx_with_names(file, operator="Relu"):
    model = onnx.load(builders.onnx_model("plain.onnx", "(float[n,3] x) => (float[n,3] y) { y = Relu(x) }"))
    (node,), (x,), (y,) = model.graph.node, model.graph.input, model.graph.output
    node.op_type, node.name, x.type.tensor_type.shape.dim[0].dim_param = operator, TEXT, TEXT
    node.input[0], node.output[0] = x.name, y.name = f"{TEXT}x", f"{TEXT}y"
    Path(file).write_bytes(model.SerializeToString())
    return file


def tflite_with_names(file):
    graph = Graph()
    x, y, z = (graph.tensor(TEXT + key, (1, 4), np.int8, scale=0.5) for key in "xyz")
    weights = graph.constant(TEXT, np.ones((4, 4), np.int8), scale=0.5)
    graph.op("FULLY_CONNECTED", [x, weights, -1], [y], options("FullyConnected"))
    graph.op("CUSTOM", [y], [z], custom=TEXT)
    graph.inputs, graph.outputs = [x], [z]
    return builders.tflite_model(file, graph)


def test_inspect_and_the_dpu_commands(capsys):
    writer = xmodels.Writer()
    (made,) = writer.convolutions(writer.input((1, 8, 8, 3), fix=6), xmodels.kernels(0, (4, 3, 3, 3)), fix=5)
    writer.on("CPU").op(TEXT, made)
    writer.part.name = TEXT
    files = [onnx_with_names(f"{NAME}.onnx", TEXT), tflite_with_names(f"{NAME}.tflite"), writer.save(f"{NAME}.xmodel")]
    for file in files:
        for more in ([], ["--json"], ["--signature", TEXT], *(["--for", each] for each in ("edgetpu", "accel", "dpu"))):
            assert "[bold]b" in printed(capsys, "inspect", file, *more)[1]
    assert printed(capsys, "dpu", "fingerprint", files[2])[0] == 0
    shutil.copy(example.TFLITE_INT8, files[1])
    chart = Path("plan.svg")
    assert printed(capsys, "dpu", "plan", files[1], "--board", "kv260", "--plot", chart)[0] == 0
    assert "<script>alert(1)" in "".join(ElementTree.parse(chart).getroot().itertext())
    assert_plain(chart.read_text())


def test_inspect_of_ort_ncnn_and_gguf_files(capsys):
    word, writer = "".join(TEXT.split()), gguf.GGUFWriter(f"{NAME}.gguf", TEXT)
    writer.add_tokenizer_model(TEXT)
    writer.add_tensor(NAME[:60], np.ones((2, 2), "f"))
    for write in (
        writer.write_header_to_file,
        writer.write_kv_data_to_file,
        writer.write_tensors_to_file,
        writer.close,
    ):
        write()
    files = [
        f"{NAME}.gguf",
        shutil.copy(scenes.as_ort(onnx_with_names("m.onnx"), "m.ort"), f"{NAME}.ort"),
        ncnn_model(f"{NAME}.param", f"Input x 0 1 {word} 0=4", f"ReLU {word} 1 1 {word} y{word}"),
        ncnn_model(f"{NAME}2.param", "Input x 0 1 x 0=4", f"{word} a 1 1 x y"),
    ]
    for file in files:
        for more in ([], ["--json"], ["--for", "dpu"]):
            assert "[bold]b" in printed(capsys, "inspect", file, *more)[1]


def test_texts_and_the_names_in_side_files(browser, capsys):
    """They are shown where the second file changes an answer."""
    files = [scenes.sentiment(), scenes.text_model("b.onnx", "logits = Gather(table, first)", "1,2", 2, first=[5])]
    scenes.tokenizer(), scenes.written("config.json", {"id2label": {0: f"{TEXT}a", 1: f"{TEXT}b"}})
    texts = scenes.json_lines("s.jsonl", *({"text": f"{TEXT} {word}", "label": 0} for word in scenes.PIECES[4:]))
    words = ["run", *files, "--inputs", texts, "--labels", texts, *scenes.CHECK, "--out", "run", "--verbose"]
    code, text = printed(capsys, *words)
    result = edgeproof.report("run")
    assert code != 2 and result.rows[1].changed and "=cmd()" in text
    assert_only_our_page(browser, edgeproof.export(result, "html"))
    assert_plain(edgeproof.export(result, "markdown"))
    assert_no_formula(edgeproof.export(result, "csv"))


def test_a_conversion_and_its_script(capsys):
    code, text = printed(capsys, "convert", onnx_with_names(f"{NAME}.onnx"), "--to", "onnx,openvino", "--out", "out")
    assert code != 2 and "[bold]b" in text
    for interface in (found := list(Path("out").glob("*/interface.json"))):
        assert json.loads(interface.read_bytes())["inputs"][0]["source_name"] == f"{TEXT}x"
        assert_plain(script := interface.with_name("run_model.py").read_text())
        assert not {node.id for node in ast.walk(ast.parse(script)) if isinstance(node, ast.Name)} & {"cmd", "alert"}
    assert found


@pytest.mark.parametrize(
    "words",
    [
        [TEXT],
        ["run", f"{NAME}.onnx"],
        ["run", "m.onnx", f"--{TEXT}"],
        *(["run", "m.onnx", flag, TEXT] for flag in ("--on", "--task", "--limit", "--hosts", "--runs")),
        *([command, NAME] for command in ("report", "tune", "inspect")),
        *(["run", example.ONNX, flag, TEXT] for flag in ("--to", "--state", "--window", "--prompt-tokens")),
        *(["inspect", source] for source in (f"{NAME}.py:build", f"{NAME}.pt2")),
        ["convert", NAME, "--to", "onnx"],
        ["convert", example.ONNX, "--to", TEXT],
        ["compare", NAME, NAME],
        ["micro", "--only", TEXT],
        ["dpu", "check", NAME, NAME],
        ["dpu", "config", "--board", TEXT],
        ["accel", "replay", NAME],
    ],
)
def test_refusals(words, capsys):
    assert printed(capsys, *words)[0] == 2


def test_a_run_on_a_terminal_with_its_progress_and_a_runtimes_message():
    files = [onnx_with_names(f"{NAME}.onnx"), onnx_with_names("@unknown.onnx", TEXT)]
    np.save(f"{NAME}.npy", np.eye(3, dtype=np.float32)[:, None])
    Path("names.txt").write_text("\n".join(f"{k}{NAME.splitlines()[0]}" for k in "abc"))
    model = {"name": TEXT, "variants": files, "inputs": f"./{NAME}.npy", "label_names": "names.txt"}
    lines = [f"{key} = {json.dumps(value)}" for key, value in model.items()]
    # In a plan, these escapes would be read as parts of a Windows path.
    lines = [line.replace(r"\r\n", r"\u000d\u000a").replace(r"\"", r"\u0022") for line in lines]
    Path("plan.toml").write_text("\n".join(["[[model]]", *lines]))
    ours, theirs = pty.openpty()
    words = [*COMMAND, "run", "plan.toml", "--on", "ort:cpu", "--runs", "0", "--task", "classification"]
    with subprocess.Popen(words, stdout=theirs, stderr=theirs, env=os.environ | {"TERM": "xterm", "COLUMNS": "400"}):
        os.close(theirs)
        shown = b""
        with os.fdopen(ours, "rb", 0) as terminal, contextlib.suppress(OSError):
            while more := terminal.read(2**16):
                shown += more
    # Our own: colours, and what redraws the bar.
    text = re.sub(r"\x1b\[([\d;]*m|\?25[hl]|2K|1A)|\r", "", shown.decode())
    assert_plain(text)
    assert "Checking =cmd()" in text and "[link=x]g[/link]" in text and " pass" in text and "unsupported" in text
    (folder,) = Path(store.RUNS).iterdir()
    assert re.fullmatch(r"[\w.-]+", folder.name)


def test_a_file_name_that_is_not_utf_8(capsys):
    file = builders.double(os.fsdecode(b"caf\xe9.onnx"))
    for words in (["inspect", file, "--json"], ["run", file, "--on", "ort:cpu", "--runs", "0"]):
        code, text = printed(capsys, *words)
        assert code == 2 and "Rename" in text


def test_the_script_that_tune_writes():
    file = onnx_with_names(f"{NAME}.onnx")
    for runtime, model in (("ort", file), ("openvino", file), ("litert", tflite_with_names("m.tflite"))):
        texts = [
            script_text(replace(read_model(model), signature=signature), file, Route(runtime, "cpu"), [(1, 3)], [TEXT])
            for signature in (None, TEXT)
        ]
        for text in texts:
            assert_plain(text)
            assert not {node.id for node in ast.walk(ast.parse(text)) if isinstance(node, ast.Name)} & {"cmd", "alert"}
    Path("run_model.py").write_text(script_text(read_model(file), file, Route("ort", "cpu"), [(1, 3)], [TEXT]))
    store.write_arrays(Path("sample.npz"), {f"{TEXT}x": np.ones((1, 3), np.float32)})
    shown = subprocess.run([sys.executable, "run_model.py"], capture_output=True, check=True).stdout.decode()
    assert "(1, 3)" in shown
    assert_plain(shown)


def test_the_accel_commands(delegate, capsys):
    shutil.copy(example.TFLITE_INT8, f"{NAME}.tflite")
    assert printed(capsys, "accel", "dump", f"{NAME}.tflite", "--out", NAME, "--layers", "0")[0] == 0
    code, text = printed(capsys, "accel", "replay", NAME)
    assert code == 0 and "pass" in text
