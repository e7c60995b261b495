"""`tune` under signals, crashes and a lost board, and `tune --resume` after them."""

import json
import shlex
import shutil
import signal
import sys
from contextlib import suppress
from pathlib import Path

import numpy as np
import psutil
import pytest
from builders import scaled
from drilling import wait_for
from helpers import checked, notes, refusal, saved
from msgspec.structs import replace
from ssh_server import ssh_server
from touchy import with_a_touchy_layer

import edgeproof
from edgeproof.analysis import speed
from edgeproof.analysis.completion import unfinished
from edgeproof.cli.main import dispatch
from edgeproof.schema import store

FALSE_COMFORT = "Nothing beats the default"
SMALL = {"on": "ort:cpu", "threads": 1, "precision": "fp16", "goal": "size", "budget": 600, "out": "run"}


@pytest.fixture(autouse=True)
def short_confirmations(monkeypatch):
    """The goal is size, which needs no interval."""
    monkeypatch.setattr(speed, "MIN_SETS", 2)


def trials(run):
    with suppress(FileNotFoundError):
        return json.loads(Path(run, store.SEARCH, "state.json").read_text())["trials"]
    return []


def finished(run):
    """Each trial that has ended without a crash, with all that it measured."""
    found = {}
    for trial in trials(run):
        with suppress(edgeproof.Refusal):
            folder = Path(run, store.SEARCH, str(trial["number"]))
            if not unfinished(store.read_record(folder)):
                found[trial["number"]] = (trial["purpose"], trial["candidates"], (folder / store.EVENTS).read_bytes())
    return found


def conversions():
    return {file: file.stat().st_mtime_ns for file in Path("cache/variants").glob("[!.]*/*.onnx")}


def assert_unfinished(result):
    text = " ".join(edgeproof.export(result).split())
    assert not result.complete and "edgeproof tune --resume" in text and FALSE_COMFORT not in text


def small(**given):
    samples = np.random.default_rng(0).normal(size=(16, 8)).astype(np.float32)
    return edgeproof.tune(scaled("m.onnx", 2), **{"inputs": saved("x.npy", samples), **SMALL, **given})


def ctrl_c_at(words):
    def progress(doing, share):
        if doing.startswith(words):
            raise KeyboardInterrupt

    return progress


def stopped(at="Making m_fp16", **given):
    with pytest.raises(edgeproof.Interrupted) as caught:
        small(progress=ctrl_c_at(at), **given)
    assert_unfinished(caught.value.result)
    return caught.value.result


def test_one_search_outlives_a_signal_at_each_of_its_stages(rig):
    def under_way(purpose, after):
        running = trials(rig.out)[-1:]
        return any(each["purpose"] == purpose and each["number"] > after and not each["seconds"] for each in running)

    given = "--on ort:cpu --threads 1 --goal size --precision int8-7bit --inputs x.npy --budget 600 --out"
    words, kept, made = [with_a_touchy_layer(), *given.split(), rig.out], {}, {}
    moments = [
        (signal.SIGKILL, lambda: under_way("timing", 0)),
        (signal.SIGHUP, lambda: under_way("checking", 0)),
        (signal.SIGTERM, lambda: any("keep" in file.name for file in conversions())),
        (signal.SIGKILL, lambda: under_way("confirming", 0)),
    ]
    for number, moment in moments:
        # The test itself may run under nohup.
        command = rig.start("tune", *words, preexec_fn=lambda: signal.signal(signal.SIGHUP, signal.SIG_DFL))
        wait_for(lambda: command.poll() is not None or moment(), "the search is there")  # noqa: B023
        assert "still goes on" in refusal(edgeproof.tune, resume=rig.out)
        command.send_signal(number)
        assert rig.finish(command)[0] == (130 if number == signal.SIGTERM else -number)
        rig.assert_no_process()
        assert_unfinished(result := edgeproof.report(rig.out))
        assert result.tuning.file is None or (rig.out / result.tuning.file).is_file()
        assert finished(rig.out).items() >= kept.items() and conversions().items() >= made.items()
        words, kept, made = ["--resume", rig.out], finished(rig.out), conversions()

    steps = [json.dumps(each[:2]) for each in kept.values()]
    assert len(set(steps)) == len(steps) >= 4
    Path("elsewhere").mkdir()
    shutil.move(rig.out, "elsewhere/moved")
    code, stdout, _ = rig.finish(rig.start("tune", "--resume", "moved", "--json", cwd="elsewhere"))
    result = edgeproof.report("elsewhere/moved")
    assert code == 0 and json.loads(stdout)["complete"] and conversions() == made
    assert "keep" in result.tuning.file and result.tuning.confirmed and result.tuning.search.held_out
    assert f"{len(kept)} finished trials" in notes(result.groups[0])["resumed"]
    assert {each.name for each in Path(result.folder).iterdir()} == {
        *(store.HEADER, store.EVENTS, store.OUTPUTS, store.REPORT, store.RESULT),
        *(result.tuning.file, "plan.toml", "run_model.py", "sample.npz"),
    }
    assert checked("elsewhere/moved/plan.toml").rows[-1].checks == replace(result.rows[result.best].checks, timed=None)
    rig.assert_tidy()


@pytest.mark.parametrize("step", ["Searching, timing fp16", "Measuring"])
def test_a_search_whose_agent_is_killed_says_so_and_is_finished(rig, step):
    def kill_the_agent(doing, share):
        records = Path("run", store.SEARCH).glob(f"{len(trials('run'))}/{store.HEADER}")
        if doing.startswith(step) and not killed and any(records):
            killed.extend(each for each in psutil.Process().children() if each.cmdline()[-1:] == ["agent"])
            killed[0].kill()

    killed, steps = [], set()
    first = small(progress=kill_the_agent)
    assert_unfinished(first)
    assert "workers died" in notes(first.groups[0])["search-crashed"] and "crashed" in first.groups[0].advice
    assert first.tuning.confirmed == (step != "Measuring")
    result = edgeproof.tune(resume="run", progress=lambda doing, share: steps.add(doing))
    assert result.complete and "workers died" in notes(result.groups[0])["retried"]
    assert "crashed" not in {each.outcome for each in result.tuning.search.tried}
    assert any(each.startswith(step) for each in steps) and not any(each.startswith("Making") for each in steps)
    assert step != "Measuring" or not any(each.startswith("Searching") for each in steps)


def test_a_candidate_that_crashes_gives_exit_code_1_until_it_has_run(rig, capsys):
    wrapper = Path("fragile-python").absolute()
    wrapper.write_text(f'#!/bin/sh\ntest -e "{rig.home}/broken" && kill -SEGV $$\nexec "{sys.executable}" "$@"\n')
    wrapper.chmod(0o755)
    Path("broken").touch()
    given = f"--on ort:cpu --on ort:cpu,python={wrapper} --threads 1 --precision repaired --goal size --out run"
    for words in ([scaled("m.onnx", 2), *given.split(), "--budget", "600"], ["--resume", "run"]):
        code, printed = dispatch(["tune", *words]), capsys.readouterr().out
        assert code == 1 and FALSE_COMFORT not in printed and "SIGSEGV" in printed
        assert "To try them again: edgeproof tune --resume run\n" in printed
    assert [trial["purpose"] for trial in trials("run")].count("confirming") == 1
    Path("broken").unlink()
    assert dispatch(["tune", "--resume", "run"]) == 0 and edgeproof.report("run").complete


def test_a_search_in_which_every_candidate_crashes_has_no_winner(capsys):
    Path("broken-python").write_text("#!/bin/sh\nkill -SEGV $$\n")
    Path("broken-python").chmod(0o755)
    route = f"ort:cpu,python={Path('broken-python').absolute()}"
    code = dispatch(["tune", scaled("m.onnx", 2), "--on", route, "--precision", "repaired", "--out", "run"])
    assert code == 1 and "no winner" in " ".join(capsys.readouterr().out.split())
    assert_unfinished(result := edgeproof.report("run"))
    assert result.best is None and {each.outcome for each in result.tuning.search.tried} == {"crashed"}


def test_a_converter_that_is_killed_leaves_the_search_unfinished(rig):
    def kill_it(doing, share):
        if doing.startswith("Making m_fp16"):
            for each in psutil.Process().children():
                each.kill()

    first = small(progress=kill_it)
    assert_unfinished(first)
    assert "converter crashed" in notes(first.groups[0])["search-crashed"]
    result = edgeproof.tune(resume="run")
    assert result.complete and "fp16" in {each.variant for each in result.tuning.search.tried}


def test_a_lost_board_loses_no_trial(rig, tmp_path_factory, monkeypatch):
    def cut(doing, share):
        if doing.startswith("Searching, timing fp16") and Path("run", store.SEARCH, str(len(trials("run")))).exists():
            Path("down").touch()
            for each in psutil.Process().children():
                if each.name() == "ssh":
                    each.kill()

    with ssh_server(tmp_path_factory.mktemp("sshd")) as board:
        there = ["env", f"EDGEPROOF_CACHE={rig.home}/its disk", f"EDGEPROOF_LOCK={rig.home}/lock", sys.executable]
        scripts = {"python": f"exec {shlex.join(there)}", "ssh": f"test -e down && exit 255\nexec {board.command}"}
        for name, text in scripts.items():
            Path(name).write_text(f'#!/bin/sh\n{text} "$@"\n')
            Path(name).chmod(0o755)
        monkeypatch.setenv("EDGEPROOF_SSH", str(rig.home / "ssh"))
        first = small(host=board.host, host_python=str(rig.home / "python"), progress=cut)
        assert_unfinished(first)
        assert first.cut_short and board.host in notes(first.groups[0])["search-failed"]
        kept = finished("run")
        assert "Cannot reach" in refusal(edgeproof.tune, resume="run") and finished("run") == kept != {}
        Path("down").unlink()
        result = edgeproof.tune(resume="run")
    assert result.complete and result.groups[0].host == board.host and result.rows[result.best].verdict == "pass"
    assert f"{len(kept)} finished trial" in notes(result.groups[0])["resumed"]


def test_what_has_changed_is_named_and_nothing_is_lost():
    Path("more").mkdir()
    saved("more/a.npy", np.ones((1, 8), np.float32))
    Path("score.py").write_text("def gap(a, b):\n    return 0.0\n")
    stopped(inputs=["x.npy", "more"], metric="score.py:gap", limits={"metric_max": 1})
    kept = finished("run")
    changes = {
        "m.onnx": (lambda: scaled("m.onnx", 3), "has changed"),
        "x.npy": (lambda: saved("x.npy", np.load("x.npy")[::-1].copy()), "has changed"),
        "more/b.npy": (lambda: shutil.copy("more/a.npy", "more/b.npy"), "is new"),
        "score.py": (lambda: Path("score.py").write_text("def gap(a, b):\n    return 0.25\n"), "gap has changed"),
    }
    for name, (change, words) in changes.items():
        before = Path(name).exists() and Path(name).read_bytes()
        change()
        problem = refusal(edgeproof.tune, resume="run")
        assert name in problem and words in problem
        Path(name).write_bytes(before) if before else Path(name).unlink()
    request = Path("run", store.SEARCH, "request.json")
    text = request.read_text()
    for old, new, words in (('"cpu": "', '"cpu": "other ', "began on other"), ("search/1", "search/9", "Upgrade")):
        request.write_text(text.replace(old, new))
        assert words in refusal(edgeproof.tune, resume="run")
    request.write_text(text[:100])
    assert "damaged" in refusal(edgeproof.tune, resume="run")
    request.write_text(text)
    assert "tune --resume run" in refusal(edgeproof.run, resume="run")
    assert "tune --resume run" in refusal(edgeproof.tune, "m.onnx", out="run")
    assert "as it was planned" in refusal(edgeproof.tune, resume="run", on="ort:cpu")
    assert finished("run") == kept != {}


def test_an_emptied_cache_and_a_damaged_trial_are_made_up_for():
    def load(path):
        return np.load(path)[:1]

    for k in range(16):
        saved(f"in{k}.npy", np.random.default_rng(k).normal(size=(1, 8)).astype(np.float32))
    stopped("Measuring", inputs=[f"in{k}.npy" for k in range(16)], preprocess=load)
    count = len(finished("run"))
    shutil.rmtree("cache")
    Path("run", store.SEARCH, "1", store.HEADER).write_text("{")
    assert "give it again" in refusal(edgeproof.tune, resume="run")
    result = edgeproof.tune(resume="run", preprocess=load, budget=700)
    assert result.complete and f"{count - 1} finished trial" in notes(result.groups[0])["resumed"]
    assert result.tuning.search.budget == 700 and edgeproof.tune(resume="run").rows == result.rows


def test_a_refusal_before_the_first_trial_leaves_no_folder_and_a_run_is_no_search():
    assert "No operator" in refusal(small, precision="fp16:neck") and not Path("run").exists()
    checked("m.onnx", on="ort:cpu", out="run")
    assert "run --resume run" in refusal(edgeproof.tune, resume="run")
    assert "needs a model" in refusal(edgeproof.tune)
