import json
import runpy
import shutil
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
from helpers import checked, cli, notes, refusal, saved, verdicts
from language_models import CLASSES, CONTEXT, HEAD, HEADS, gguf_file, onnx_file, stateful_ir
from msgspec.structs import replace
from scipy.special import log_softmax

import edgeproof
from edgeproof.analysis.analyze import analyze
from edgeproof.inputs import passages
from edgeproof.schema import store
from edgeproof.schema.record import Block, Forced
from edgeproof.worker.generation import coarse_kl, log_probabilities

IDS = np.random.default_rng(1).integers(3, CLASSES, 160)
SHORT = {"prompt_tokens": 24, "new_tokens": 16, "check_tokens": 160}
ON_ORT = {"on": "ort:cpu", **SHORT}


@pytest.fixture
def ids():
    return saved("ids.npy", IDS)


def distributions(path, tokens):
    """One pass without a cache, by ONNX Runtime alone."""
    given = {"input_ids": tokens[None], "attention_mask": np.ones((1, len(tokens)), int)}
    given["position_ids"] = np.arange(len(tokens))[None]
    given |= {f"past_key_values.0.{part}": np.zeros((1, HEADS, 0, HEAD), "f") for part in ("key", "value")}
    return log_softmax(onnxruntime.InferenceSession(str(path)).run(["logits"], given)[0][0].astype(float), 1)


def test_one_model_in_every_form_passes_on_every_runtime_with_its_speeds(llama):
    files = [gguf_file(), gguf_file("half.gguf", half=True), onnx_file(), onnx_file("fused.onnx", True), stateful_ir()]
    routes = ["ggml:cpu", "ort:cpu", "openvino:cpu,precision=f32"]
    result = edgeproof.run(*files, on=routes, runs=16, **SHORT)
    ran = [row for row in result.rows if row.status == "ok"]
    assert [(row.variant, row.route[:3]) for row in ran] == [
        *[(0, "ggm"), (1, "ggm"), (2, "ort"), (2, "ope"), (3, "ort"), (3, "ope"), (4, "ope")]
    ]
    for row in ran:
        assert row.verdict == "pass" and row.language.kl < 1e-4 and row.checks.timed.samples == 16
        speed = row.generation
        assert (speed.prompt_tokens, speed.new_tokens) == (24, 16) and speed.decode_tps == pytest.approx(row.fps)
        assert speed.prefill_tps == pytest.approx(24_000 / speed.ttft_ms)
    assert [row.placement.cache for row in ran[:3]] == ["f16", "f16", "f32"]
    assert "own-text" in notes(result.groups[0]) and result.groups[0].continuation.prompt.count("ferry")
    assert ("slow-build" in notes(ran[0])) == ("avx2" in result.machine.cpu_features)
    for kind in ("html", "markdown"):
        assert "Greedy continuations" in edgeproof.export(result, kind)
    assert "ferry" not in edgeproof.export(edgeproof.report(result.folder, anonymous=True), "json")


def test_the_kl_is_that_of_the_files_themselves(ids):
    result = checked(onnx_file(), inputs=ids, precision="int4", limits={"kl": 10}, **ON_ORT)
    p, q = (np.concatenate([distributions(row.model, each) for each in IDS.reshape(4, 40)]) for row in result.rows)
    kl, found = (np.exp(p) * (p - q)).sum(1), result.rows[1].language
    assert found.kl == pytest.approx(kl.mean(), rel=0.02) and found.kl > 0.01
    assert found.kl_p99 == pytest.approx(np.percentile(kl, 99), rel=0.1)
    assert found.same_token == pytest.approx(np.mean(p.argmax(1) == q.argmax(1)), abs=0.02)
    assert verdicts(result) == ["pass", "pass"]
    strict = checked(onnx_file(), inputs=ids, precision="int4", limits={"kl": 0.9 * found.kl}, **ON_ORT)
    assert verdicts(strict) == ["pass", "fail"] and strict.rows[1].checks.precision.missed == ["kl"]


def test_a_fault_of_the_cache_fails_the_runtime_and_one_of_positions_the_file(ids):
    files = onnx_file(), onnx_file("stale.onnx", kept=0.98), onnx_file("slip.onnx", slip_from=30)
    result = checked(*files, inputs=ids, **ON_ORT)
    _, stale, slip = (row.checks for row in result.rows)
    assert verdicts(result) == ["pass", "fail", "fail"]
    assert stale.runtime.figures["kl_prefill"] < 1e-8 < 1e-4 < stale.runtime.figures["kl_decode"]
    assert (stale.precision.verdict, slip.runtime.verdict, slip.precision.rule) == (
        "pass",
        "pass",
        "float-files-differ",
    )


def test_gguf_files_are_quantized_and_a_bad_conversion_or_tokenizer_fails(llama):
    files = gguf_file(), gguf_file("rope.gguf", base=5000), gguf_file("start.gguf", adds_start=False)
    result = checked(*files, precision="q8_0,q4_k_m,q4_0", **SHORT)
    assert verdicts(result)[:4] == ["pass", "fail", "fail", "pass"]
    assert result.rows[1].checks.precision.rule == "float-files-differ"
    assert "starts a text with" in result.rows[2].checks.tokenizer.reason
    assert [v.precision.partition("+")[0] for v in result.groups[0].variants[3:]] == ["q8_0", "q4_k", "q4_0"]
    kls = [row.language.kl for row in result.rows[3:]]
    assert kls == sorted(kls) and all(row.checks.runtime.verdict == "pass" for row in result.rows)
    assert result.rows[1].continuation.first_difference is not None


def test_vulkan_proves_its_layers_and_is_never_silently_the_cpu(llama, lavapipe, ids, monkeypatch):
    given = {"inputs": ids, "prompt_tokens": 8, "new_tokens": 4, "check_tokens": 12}
    routes = ["ggml:cpu", "ggml:gpu", "ggml:gpu,layers=1"]
    cpu, whole, part = checked(gguf_file(), on=routes, require_offload=True, **given).rows
    assert cpu.placement.device == "CPU" and whole.verdict == "pass" and whole.placement.software
    assert (whole.placement.api, whole.placement.ops_on_device, whole.placement.ops) == ("Vulkan", 2, 2)
    assert part.placement.left_over == {"layer": 1} and part.checks.offload.verdict == "fail"
    monkeypatch.setenv("VK_ICD_FILENAMES", "none.json")
    (row,) = checked(gguf_file(), on="ggml:gpu", **given).rows
    assert row.status == "unavailable" and "would have run on the CPU" in notes(row)["unavailable"]


def test_an_onnx_decoder_runs_on_the_gpu(lavapipe, ids):
    (row,) = checked(onnx_file(), on="ort:gpu", inputs=ids, prompt_tokens=8, new_tokens=4, check_tokens=12).rows
    assert row.verdict == "pass" and row.placement.ops_on_device


def test_timing_has_intervals_and_depths_and_its_steps_are_checked(ids):
    result = edgeproof.run(onnx_file(), inputs=ids, **ON_ORT)
    speed = result.rows[0].generation
    assert speed.decode_tps_interval[0] < speed.decode_tps < speed.decode_tps_interval[1]
    assert speed.ttft_ms_interval[0] < speed.ttft_ms < speed.ttft_ms_interval[1]
    assert [each.tokens for each in speed.by_depth] == [3, 24, CONTEXT - 8]
    record = store.read_record(Path(result.folder))
    blocks = [each for each in record.events if isinstance(each, Block) and each.set == 0]
    assert [depth for each in blocks for depth in each.depths] == list(range(24, 40))
    spoilt = [replace(each, kl=[0.5] * len(each.kl)) if each is blocks[0] else each for each in record.events]
    assert analyze(replace(record, events=spoilt)).rows[0].checks.timed.verdict == "fail"
    nan = [replace(each, fault="NaN") if isinstance(each, Forced) else each for each in record.events]
    assert analyze(replace(record, events=nan)).rows[0].verdict == "fail"


def test_a_runtime_that_rounds_more_than_most_passes_only_if_the_model_minds_rounding_and_keeps_the_limit(ids):
    record = store.read_record(Path(checked(onnx_file(), inputs=ids, precision="int8-weights", **ON_ORT).folder))

    def verdict(**kls):
        events = [
            replace(e, kl=[kls[e.kind]] * len(e.kl)) if isinstance(e, Forced) and e.subject and e.kind in kls else e
            for e in record.events
        ]
        return analyze(replace(record, events=events)).rows[1].checks.runtime.verdict

    assert verdict(runtime=0.005, overall=0.2) == verdict(runtime=0.02, precision=0.01, overall=0.03) == "pass"
    assert verdict(runtime=0.02, precision=0.001, overall=0.03) == "unchecked"
    assert verdict(runtime=0.02, precision=0.09, overall=0.11) == "unchecked"
    assert verdict(runtime=0.06, precision=0.02, overall=0.08) == "fail"


def test_a_timed_step_that_differs_shows_in_its_likeliest_classes():
    logits = np.random.default_rng(0).normal(size=1000).astype("f") * 3
    classes = np.argsort(-logits)[:32]
    expected = log_probabilities(logits)[classes]
    assert coarse_kl(classes, expected, logits + 7) < 1e-6
    assert all(coarse_kl(classes, expected, wrong) > 0.05 for wrong in (logits[::-1], logits / 2, logits * np.nan))


def test_shapes_still_time_one_step_and_other_runtimes_say_that_they_carry_no_cache(ids, faulty):
    shapes = dict.fromkeys(("input_ids", "attention_mask", "position_ids"), (1, 1))
    shapes |= {f"past_key_values.0.{part}": (1, HEADS, 3, HEAD) for part in ("key", "value")} | {
        "attention_mask": (1, 4)
    }
    (row,) = edgeproof.run(onnx_file(), on="ort:cpu", shapes=shapes, runs=2).rows
    assert row.latency_ms.p50 and row.generation is None
    (row,) = checked(onnx_file(), on="faulty:cpu", inputs=ids, **SHORT).rows
    assert "cannot carry a cache" in notes(row)["unsupported"]


def test_random_tokens_prove_no_lossy_file():
    result = checked(onnx_file(), precision="int8-weights", **ON_ORT)
    assert verdicts(result) == ["pass", "unchecked"] and result.groups[0].data == "160 random tokens"


def test_tune_hands_back_a_script_that_continues_a_prompt():
    given = ON_ORT | {"inputs": saved("more.npy", np.concatenate([IDS, IDS[::-1]])), "check_tokens": 320}
    result = edgeproof.tune(onnx_file(), goal="size", threads=1, budget=40, out="tuned", **given)
    assert result.tuning.improved and result.rows[result.best].language.kl <= 0.1
    found = runpy.run_path("tuned/run_model.py")["load"]()({"tokens": IDS[None, :9]}, 3)["tokens"]
    after = distributions(Path("tuned", result.tuning.file), np.concatenate([IDS[:9], found]))
    assert found.tolist() == after[8:11].argmax(1).tolist()


def test_inspect_reads_the_true_types_of_a_gguf_file_and_refuses_a_cut_one():
    found = json.loads(cli("inspect", gguf_file("claims-q4_0.gguf", half=True), "--json").stdout)
    assert found["precision"] == "fp16-weights" and found["gguf"]["context_length"] == CONTEXT
    assert [(each["type"], each["count"]) for each in found["gguf"]["tensor_types"]] == [("f16", 9), ("f32", 3)]
    whole = Path("claims-q4_0.gguf").read_bytes()
    for size in (6, 300, 4000, len(whole) - 40):
        Path("cut.gguf").write_bytes(whole[:size])
        assert "truncated or damaged GGUF" in refusal(edgeproof.inspect, "cut.gguf")


def test_what_does_not_fit_a_language_model_is_refused(ids, monkeypatch):
    model = onnx_file()
    assert "context of 96" in refusal(checked, model, prompt_tokens=90, new_tokens=10)
    assert "--streams" not in refusal(checked, model, labels=ids) and "load pattern" in refusal(checked, model, rate=5)
    assert "knows 259" in refusal(checked, model, inputs=saved("far.npy", IDS + 500))
    assert "precision of GGUF" in refusal(checked, model, precision="q8_0")
    assert "cannot become tflite" in refusal(checked, model, to="tflite")
    assert "predicts no next token" in refusal(checked, gguf_file(causal=False))
    monkeypatch.setenv("EDGEPROOF_LLAMA_LIBRARY", "nowhere")
    assert "no libllama.so at nowhere" in refusal(checked, gguf_file())


def test_the_library_is_found_in_llama_cpp_python_and_a_wrong_header_is_refused(llama_library, ids, monkeypatch):
    monkeypatch.delenv("EDGEPROOF_LLAMA_LIBRARY", raising=False)
    for folder in ("site/llama_cpp", "site/include"):
        Path(folder).mkdir(parents=True)
    Path("site/llama_cpp/__init__.py").write_text("raise ImportError")
    Path("site/llama_cpp/lib").symlink_to(Path(llama_library, "lib"))
    header = Path(shutil.copy(Path(llama_library, "include/llama.h"), "site/include"))
    monkeypatch.setenv("PYTHONPATH", str(Path("site").absolute()))
    assert verdicts(checked(gguf_file(), inputs=ids, **SHORT)) == ["pass"]
    header.write_text(header.read_text().replace("uint32_t n_ctx;", "uint64_t added; uint32_t n_ctx;"))
    assert "another version" in notes(checked(gguf_file(), inputs=ids, **SHORT).rows[0])["unavailable"]


def test_passages_are_spread_over_the_text_and_each_starts_with_the_special_tokens():
    assert passages.cut([7], range(100, 130), 4, 8).tokens.tolist() == [[7, 100, 101, 102], [7, 115, 116, 117]]
    assert passages.cut([], [1, 2], 5, 640).tokens.tolist() == [[1, 2, 1, 2, 1]]


@pytest.mark.parametrize(
    ("file", "settings", "words"),
    [
        ("genai_config.json", {"model": {"decoder": {"head_size": "%"}}}, "gives head_size as '%'"),
        ("config.json", {"head_dim": 2**40}, "gives head_dim as"),
        ("config.json", {"head_dim": 64, "n_positions": True}, "gives n_positions as"),
        ("config.json", {"hidden_size": 256, "num_attention_heads": 0}, "how large a head"),
        ("genai_config.json", {"model": {"decoder": []}}, "how large a head"),
    ],
)
def test_a_side_file_with_an_impossible_size_is_refused(ids, file, settings, words):
    model = onnx_file(fused=True)
    Path("config.json").unlink()
    Path(file).write_text(json.dumps(settings))
    assert words in refusal(checked, model, inputs=ids, **ON_ORT)
