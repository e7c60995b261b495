"""What the terminal shows by default, and how it names things."""

import re
import shutil
from pathlib import Path

import builders
import numpy as np
import pytest
from helpers import checked, saved
from msgspec.structs import replace
from originals import STORED
from replay import replayed, replaying

import edgeproof
from edgeproof import example
from edgeproof.analysis.advice import advise, on_answers
from edgeproof.analysis.naming import brief_routes, variant_labels
from edgeproof.cli.main import dispatch
from edgeproof.notes import Note
from edgeproof.render.sections import findings
from edgeproof.render.terminal import result_text
from edgeproof.schema.performance import Speedup


def printed(capsys, *words):
    dispatch([*map(str, words)])
    return capsys.readouterr().out


def flat(text):
    return " ".join(text.split())


def sure_scores(samples=40):
    return 8 * np.eye(10, dtype=np.float32)[np.arange(samples) % 10]


def test_four_rows_with_a_failure_fit_30_lines_and_give_its_cause(faulty, capsys):
    routes = "ort:cpu", "ort:cpu,optimize=none", "openvino:cpu,precision=f32", "faulty:cpu,fault=zeros"
    on = [word for route in routes for word in ("--on", route)]
    short = printed(capsys, "run", builders.double(), *on, "--runs", 2, "--warmup", 0, "--out", "run")
    assert len(short.splitlines()) <= 30
    assert re.search(r"\n  4 +FAIL +On this route it differs from the same file", short)
    whole = printed(capsys, "report", "run", "--verbose")
    for evidence in ("Task:", "Runtime:", "Files and their inputs"):
        assert evidence in whole and evidence not in short
    assert printed(capsys, "report", "run") == short


def test_a_failing_file_gets_a_fix_and_its_changed_answers_by_name(capsys):
    right = sure_scores()
    wrong = np.where(np.arange(40)[:, None] < 12, np.roll(right, 1, axis=1), right)
    with open("names.txt", "w") as file:
        print(*["ant", "bee", "cat", "dog", "eel", "fox", "gnu", "hen", "ibis", "jay"], sep="\n", file=file)
    result = replayed(right, wrong, output="logits", label_names="names.txt")
    assert "`edgeproof tune` on the float model" in flat(printed(capsys, "report", result.folder))
    assert re.search(r"ant.*bee", printed(capsys, "report", result.folder, "-v"))


def test_only_a_task_that_was_given_is_called_so():
    scores = sure_scores()
    labels = saved("labels.npy", scores.argmax(axis=1))
    assert "as given" in replayed(scores, output="logits", task="classification").groups[0].task_note
    assert "as given" not in replayed(scores, output="logits", labels=labels).groups[0].task_note
    assert "task classification (guessed)" in flat(edgeproof.export(replayed(scores, output="logits")))


def test_the_summary_of_many_models_comes_first_and_stands_for_their_tables(capsys):
    files = [replaying(f"model_{k}.onnx", sure_scores(2)) for k in range(5)]
    result = checked(*files, each=True, on="ort:cpu")
    short, whole = (printed(capsys, "report", result.folder, *flags) for flags in ((), ("--verbose",)))
    assert short.startswith("Summary\n") and whole.startswith("Summary\n")
    assert all(f"model_{k}" in short for k in range(5)) and len(short.splitlines()) <= 20
    assert whole.count("# ") >= 5 > short.count("# ")


@pytest.mark.parametrize(
    ("names", "precisions", "labels"),
    [
        (["mobilenet_v2_float_224.tflite", "tf2_mobilenet_v2_ptq.tflite"], ["fp32", "int8"], ["fp32", "int8"]),
        (
            ["a_long_name_of_a_model.onnx", "another_long_name_of_it.tflite", "yet_another_long_name.onnx"],
            ["fp32", "fp32", "int8+fp32"],
            ["fp32 onnx", "fp32 tflite", "int8"],
        ),
    ],
)
def test_files_whose_names_are_long_go_by_their_precision(names, precisions, labels):
    assert variant_labels(names, precisions) == labels


def test_a_path_in_a_route_is_cut_to_its_name_unless_that_hides_a_difference():
    one, other = (f"litert:delegate,library=/opt/{vendor}/lib/libnpu.so,threads=1" for vendor in "ab")
    assert brief_routes([one, "ort:cpu"]) == ["litert:delegate,library=libnpu.so,threads=1", "ort:cpu"]
    assert brief_routes([one, other]) == [one, other]


def test_the_winning_file_s_long_name_stays_on_one_line():
    result = edgeproof.report(Path(__file__).parents[1] / "drills/stored/tuned")
    name = "multi-qa-MiniLM-L6-cos-v1_int8-7bit-smoothed-and-longer.onnx"
    text = result_text(replace(result, tuning=replace(result.tuning, file=name)))
    assert f"\n  {name}  the file to use\n" in text


def advice_without_intervals(ratio, verdict="pass"):
    """Row 1 has this verdict, and is `ratio` times as fast as row 0, which passes."""
    row = edgeproof.report(STORED / "run").rows[0]

    def compare(against, of):
        return Speedup(value=ratio ** (of - against), verdict="inconclusive")

    rows = {k: replace(row, speedup=compare(0, k), verdict=each) for k, each in enumerate(("pass", verdict))}
    return advise(rows, {0: "A", 1: "B"}, compare)


def test_a_large_gap_is_no_tie_even_without_an_interval():
    slower = advice_without_intervals(0.35)
    assert (slower.best, slower.tied) == (0, []) and "roughly 2.86 times" in slower.text


@pytest.mark.parametrize("ratio", [0.7, 0.9, 1.26, 1.45])
def test_a_gap_that_one_set_s_noise_could_make_names_no_winner(ratio):
    advice = advice_without_intervals(ratio)
    assert advice.tied and "too little was timed to rule out a tie" in advice.text


@pytest.mark.parametrize(("ratio", "words"), [(2.06, "is faster"), (1.1, "may be faster"), (1.01, "is about as fast")])
def test_a_failing_row_s_lead_is_told_as_it_was_measured(ratio, words):
    assert f"B {words}, but" in advice_without_intervals(ratio, "fail").text


def test_help_leads_with_the_everyday_commands_and_folds_the_designers(capsys):
    page = printed(capsys, "--help")
    assert page.index("  run ") < page.index("For hardware designers") < page.index("  dpu ...")
    assert "fingerprint" not in page and "dpu fingerprint" in printed(capsys, "dpu", "--help")


def test_inspect_names_a_model_as_it_was_typed(capsys):
    shutil.copy(example.ONNX, "mine.onnx")
    assert printed(capsys, "inspect", "./mine.onnx").startswith("./mine.onnx\n")


def test_a_conversion_that_ended_before_its_files_were_written_is_not_complete(capsys):
    edgeproof.convert(builders.double(), to="openvino", out="files")
    events = Path("files/events.jsonl")
    events.write_text("".join(line for line in events.read_text().splitlines(True) if "handedover" not in line))
    result, text = edgeproof.report("files"), printed(capsys, "report", "files")
    assert (result.complete, result.cut_short, result.converted) == (False, True, {"openvino": []})
    assert "repeat `edgeproof convert`" in text and "--resume" not in text


def test_a_time_that_depends_on_the_input_is_told_of_the_best_row_alone():
    result = edgeproof.report(STORED / "run")
    rows = [replace(row, notes=[Note("time-depends-on-input", f"Row {k}.")]) for k, row in enumerate(result.rows)]
    group = replace(result.groups[0], best=1)
    found = findings(replace(result, rows=rows, groups=[group]), group)
    assert [(each.rows, each.text) for each in found if each.code == "time-depends-on-input"] == [((2,), "Row 1.")]


def test_a_lossy_file_without_a_cost_says_what_it_changes():
    random = np.random.default_rng(0)
    vectors = random.normal(size=(40, 64))
    rows = replayed(vectors, vectors + 0.05 * random.normal(size=vectors.shape), task="embedding").rows
    assert on_answers("It", rows[0]) == []
    assert on_answers("It", rows[1])[0].startswith("It differs from the baseline within the limits: cosine 0.99")
