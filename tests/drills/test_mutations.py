"""Damaged files end in a result or in a refusal with a fix: never in a traceback, a hang or a full memory."""

import json
import resource
import shutil
import subprocess
import sys
from pathlib import Path

import builders
import flatbuffers
import gguf
import mutants
import pytest
import scenes
from ai_edge_litert import schema_py_generated as schema
from drilling import SEEDS, costly
from helpers import refusal
from msgspec.structs import replace
from originals import STORED

import edgeproof
from edgeproof.planning.settings import group_plan, read_settings, require_readable
from edgeproof.schema import store
from edgeproof.schema.plan import Inputs

COUNTS = {"tflite": 150, "edgetpu": 60, "onnx": 170, "ir": 80, "xmodel": 80, "workers": 5}
COUNTS |= {"plan": 150, "record": 160, "resume": 45, "result": 100}


def test_a_thousand_mutants():
    found = mutants.outcomes("mutants", [f"{kind}:{seed}" for kind, count in COUNTS.items() for seed in range(count)])
    assert len(found) == 1000
    assert not "\n".join(f"{name}: {outcome}" for name, outcome in found.items() if isinstance(outcome, str))
    for kind, count in COUNTS.items():  # Mutants that all stop at the parser would test little.
        accepted = sum(codes[0] != 2 for name, codes in found.items() if name.startswith(kind))
        assert count < 10 or 0.25 * count < accepted < count, kind


SCENE_COUNTS = {
    "ort": 40,
    "ncnn": 60,
    "gguf": 12,
    "pytorch": 30,
    "runs": 60,
    "conversions": 2,
    "search": 8,
    "layers": 4,
}
SCENE_COUNTS |= {"image_configs": 20, "audio_configs": 8, "decoder_configs": 8, "tokenizers": 20}
SCENE_COUNTS |= {"audio": 12, "texts": 12, "boxes": 12, "masks": 20, "tables": 16}


def test_mutants_of_side_files_inputs_labels_and_the_newer_formats(llama):
    found = mutants.outcomes(
        "mutants", [f"{kind}:{seed}" for kind, n in SCENE_COUNTS.items() for seed in range(1, n + 1)]
    )
    assert not "\n".join(f"{name}: {outcome}" for name, outcome in found.items() if isinstance(outcome, str))
    for kind in (kind for kind, count in SCENE_COUNTS.items() if count > 5):
        assert any(2 not in codes for name, codes in found.items() if name.startswith(f"{kind}:")), kind


@costly
@pytest.mark.parametrize("kind", mutants.SCENES)
def test_more_mutants_also_with_real_workers_and_converters(kind, llama, converters):
    found = mutants.outcomes("mutants", [f"{kind}:{100 + seed}" for seed in range(5 * len(SEEDS))])
    assert not "\n".join(f"{name}: {outcome}" for name, outcome in found.items() if isinstance(outcome, str))


@pytest.mark.parametrize("value", ["x", 1.5, -3])
@pytest.mark.parametrize(
    "key", ["llama.block_count", "llama.context_length", "tokenizer.ggml.tokens", "general.alignment"]
)
def test_a_count_in_a_gguf_file_that_is_none_is_named(key, value):
    """Chance seldom changes a value's type and leaves the rest readable."""
    writer = gguf.GGUFWriter("m.gguf", "llama")
    writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
    for write in (writer.write_header_to_file, writer.write_kv_data_to_file, writer.close):
        write()
    assert f"its {key} is {value!r}" in refusal(edgeproof.inspect, "m.gguf")


def test_a_record_that_ends_at_any_line_opens_as_cut_short():
    lines = Path(shutil.copytree(STORED / "run", "run"), "events.jsonl").read_text().splitlines(keepends=True)
    for end, line in enumerate(lines):
        Path("run/events.jsonl").write_text("".join(lines[:end]) + line[:20])
        assert not edgeproof.report("run").complete


@pytest.mark.parametrize("copies", [0, 2])
def test_a_lost_or_doubled_line_of_the_times_or_the_checks_is_noticed(copies):
    lines = Path(shutil.copytree(STORED / "run", "run"), "events.jsonl").read_text().splitlines(keepends=True)
    tried = 0
    for k, event in enumerate(map(json.loads, lines)):
        if event["event"] in ("opened", "checked", "loaded", "block", "setended") or event.get("kind") == "runtime":
            Path("run/events.jsonl").write_text("".join([*lines[:k], *[lines[k]] * copies, *lines[k + 1 :]]))
            assert "is damaged" in refusal(edgeproof.report, "run"), event
            tried += 1
    assert tried > 40


@pytest.mark.parametrize("copies", [0, 2])
@pytest.mark.parametrize("run", scenes.RUNS[:4])
def test_a_lost_or_doubled_line_of_another_workload_changes_no_verdict_to_a_pass(run, copies):
    lines = Path(shutil.copytree(STORED / run, "run"), "events.jsonl").read_text().splitlines(keepends=True)
    before, refused = edgeproof.report("run").rows, 0
    for k, line in enumerate(lines):
        Path("run/events.jsonl").write_text("".join([*lines[:k], *[line] * copies, *lines[k + 1 :]]))
        try:
            after = edgeproof.report("run").rows
        except edgeproof.Refusal:
            refused += 1
        else:
            assert all(a.verdict == "pass" or b.verdict != "pass" for a, b in zip(before, after, strict=True)), line
    assert refused > 3


@pytest.mark.parametrize("kind", ["ort", "ncnn", "gguf"])
def test_a_model_that_is_cut_short_is_refused(kind, rng):
    files, _ = getattr(scenes, kind)()
    for file in map(Path, set(files)):
        whole = file.read_bytes()
        # The last bytes may be padding, or a default's value.
        for size in rng.sample(range(len(whole) - 12), 30):
            file.write_bytes(whole[:size])
            assert file.stem in refusal(edgeproof.inspect, files[0]), size
        file.write_bytes(whole)


@pytest.mark.parametrize(
    ("sound", "damaged", "words"),
    [
        ('"times_ns":[', '"times_ns":[-5,', ">= 0 - at `$.times_ns[0]`"),
        ('"event":"opened","row":0', '"event":"opened","row":-1', ">= 0 - at `$.row`"),
        ('"event":"loaded","row":0', '"event":"loaded","row":9', "no row 9"),
        ('"noise":[', '"noise":[0,', "differences are missing"),
        ('"task":"classification"', '"task":"other"', "no task 'other'"),
        ('"top1":', '"other":', "observations of the task classification"),
    ],
)
def test_an_impossible_value_is_named(sound, damaged, words):
    events = Path(shutil.copytree(STORED / "run", "run"), "events.jsonl")
    events.write_text(events.read_text().replace(sound, damaged))
    assert words in refusal(edgeproof.report, "run")


def test_a_result_whose_figures_disagree_is_not_compared():
    result = json.loads(store.to_json(edgeproof.report(STORED / "run")))
    result["rows"][0]["fps"] *= 2
    Path("new.json").write_text(json.dumps(result))
    assert "fps and p50 disagree" in refusal(edgeproof.compare, STORED / "run", "new.json")


def one_list_for_all_operators(name):
    model, builder = (
        schema.ModelT.InitFromPackedBuf(Path(builders.split_by_cumsum()).read_bytes()),
        flatbuffers.Builder(),
    )
    operator = model.subgraphs[0].operators[0]
    operator.inputs = [0] * 20_000
    place = operator.Pack(builder)
    operator.Pack, model.subgraphs[0].operators = lambda _: place, [operator] * 20_000
    builder.Finish(model.Pack(builder), b"TFL3")
    Path(name).write_bytes(builder.Output())
    return name


def test_small_files_that_would_take_for_ever():
    """Chance does not make these."""
    texts = {
        "comments.xml": "<!-- a -->\n" * 60 + "<annotation/>",
        "key.toml": "a" + ".a" * 100_000 + " = 1",
        "number.toml": "seed = 0x" + "9" * 5000 + '\n[[model]]\nvariants = "m.onnx"',
        "spaces.log": "Count\nADD 1 a" + " " * 10**6 + "\n" * 10**6 + "b",
    }
    for name, text in texts.items():
        Path(name).write_text(text)
    joins = " ".join(f"a{k + 1} = Concat<axis = 0>(a{k}, a{k})" for k in range(40))
    builders.onnx_model("joins.onnx", f"(float[1] x) => (int64[n] a40) {{ a0 = Shape(x) {joins} }}")
    files = [*texts, "joins.onnx", one_list_for_all_operators("shared.tflite")]
    program = """if True:
        import sys
        from edgeproof.cli.main import dispatch
        print([dispatch(["run" if file.endswith("toml") else "inspect", file]) for file in sys.argv[1:]])"""

    def capped():
        resource.setrlimit(resource.RLIMIT_DATA, (mutants.MOST_BYTES,) * 2)
        resource.setrlimit(resource.RLIMIT_CPU, (mutants.MOST_CPU_SECONDS,) * 2)

    words = [sys.executable, "-c", program, *files]
    ended = subprocess.run(words, capture_output=True, text=True, check=True, preexec_fn=capped)
    assert ended.stdout.splitlines()[-1] == "[2, 2, 2, 0, 0, 2]"


def test_a_stored_plan_is_read_as_strictly_as_its_flags():
    plan = store.read_record(STORED / "run").header.plan
    given = {"shapes": ["x=1x3"], "roi": "1,2,30,40", "portion": "2-3/4", "frames": "20%", "joints": ["hips=1-2"]}
    given |= {"mean": "1,2,3", "std": 2, "columns": "y,x", "task": "keypoints", "limits": ["score=0.3"], "rate": 2.5}
    require_readable(replace(plan, groups=(*plan.groups, group_plan(["m"], read_settings(given)))), "run")
    damaged = replace(plan, groups=(replace(plan.groups[0], inputs=Inputs(resize="x")),))
    assert "resize cannot be 'x'" in refusal(require_readable, damaged, "run")
