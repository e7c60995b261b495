"""--preprocess and --metric, in this interpreter and in the user's own."""

import gc
import os
import subprocess
import sys
import sysconfig
import time
import venv
from pathlib import Path

import builders
import numpy as np
import pytest
from helpers import checked, outputs, refusal, saved, verdicts

from edgeproof.formats.read import read_model
from edgeproof.inputs.feed import Feed
from edgeproof.plugins import load_function
from edgeproof.schema.plan import Inputs

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="It looks at processes in /proc.")


@pytest.fixture(scope="module")
def theirs(tmp_path_factory):
    """An environment with NumPy, and with a package that ours lacks."""
    folder = tmp_path_factory.mktemp("theirs")
    venv.create(folder, symlinks=True)
    packages = Path(sysconfig.get_path("purelib", vars={"base": str(folder)}))
    (packages / "numpy.pth").write_text(str(Path(np.__file__).parent.parent))
    (packages / "only_theirs.py").write_text("GAIN = 3\n")
    return str(folder)


@pytest.fixture(autouse=True)
def no_environment(monkeypatch):
    monkeypatch.delenv("VIRTUAL_ENV", raising=False)
    monkeypatch.delenv("CONDA_PREFIX", raising=False)
    monkeypatch.setenv("PATH", os.path.dirname(sys.executable))


def script(*lines):
    Path("mine.py").write_text("\n".join(lines) + "\n")
    return "mine.py:f"


def test_both_functions_run_in_the_named_environment(theirs, capsys):
    name = script(
        "import os, only_theirs",
        "def f(path):",
        "    print('reading', path.name); os.write(1, b'\\xff noise')",
        "    return {'x': [[float(path.read_text()) * only_theirs.GAIN, 1]], 'unused': 0}",
        "def distance(reference, output):",
        "    return abs(reference['y'] - output['y']).max() + only_theirs.GAIN",
    )
    Path("a.dat").write_text("2")
    settings = {"inputs": "a.dat", "preprocess": name, "metric": "mine.py:distance", "function_python": theirs}
    results = [checked(builders.double(), **settings, limits={"metric_max": most}, on="ort:cpu") for most in (3, 2)]
    assert [verdicts(result) for result in results] == [["pass"], ["fail"]]
    assert outputs(results[0])["y"].tolist() == [[[12, 2]]]
    printed = capsys.readouterr()
    assert "reading a.dat" in printed.err and "reading" not in printed.out


@pytest.mark.parametrize("place", ["VIRTUAL_ENV", "CONDA_PREFIX", "PATH", ".venv"])
@pytest.mark.parametrize("start", ["import only_theirs\ndef f(x):", "def f(x):\n    import only_theirs"])
def test_a_missing_package_is_looked_for_in_the_users_environment(theirs, monkeypatch, place, start):
    name = script(start, "    return x * only_theirs.GAIN")
    assert "--function-python" in refusal(lambda: load_function(name, {})("a", np.ones(1)))
    if place == ".venv":
        Path(place).symlink_to(theirs)
    else:
        monkeypatch.setenv(place, f"{theirs}/bin" if place == "PATH" else theirs)
    function = load_function(name, {})
    assert function("a", np.uint8([1, 2])).tolist() == [3, 6]
    assert f"{os.path.abspath(place) if place == '.venv' else theirs}/bin/python" in function.notes[0].message


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("return 1 / 0", "ZeroDivisionError: division by zero (mine.py, line 3)"),
        ("sys.exit('no luck')", "SystemExit: no luck (mine.py, line 3)"),
        ("os.abort()", "SIGABRT (mine.py, line 3)"),
        ("os._exit(7)", "exited with code 7"),
        ("return object()", "returned object"),
        ("import nowhere", "No module named 'nowhere' (mine.py, line 3)"),
    ],
)
def test_whatever_goes_wrong_there_is_a_refusal(theirs, line, words):
    function = load_function(script("import os, sys", "def f():", f"    {line}"), {}, theirs)
    assert words in refusal(function, "a.png")


def test_a_wrong_interpreter_or_name_is_refused(theirs):
    name = script("def f(): pass")
    assert "no Python interpreter" in refusal(load_function, name, {}, "nowhere")
    assert "does not start" in refusal(load_function, name, {}, "mine.py")
    assert "Choose from: f" in refusal(load_function, "mine.py:g", {}, theirs)
    venv.create("bare", symlinks=True)
    assert "no NumPy" in refusal(load_function, name, {}, "bare")


@pytest.mark.parametrize("elsewhere", [False, True])
def test_tensors_and_things_like_dicts_become_arrays(theirs, elsewhere):
    name = script(
        "import collections, numpy",
        "class Tensor:",
        "    dtype = 'float32'",
        "    def detach(self): return self",
        "    def cpu(self): return numpy.float32([1, 2])",
        "def f(): return collections.UserDict(a=[Tensor()], b=['word'])",
    )
    made = load_function(name, {}, theirs if elsewhere else None)("a")
    assert (made["a"].tolist(), made["a"].dtype, made["b"].dtype.kind) == ([[1, 2]], np.float32, "U")


def reaches(pid, *states):
    """Return whether a process comes to be in one of these states. "" stands for one that is gone."""
    for _ in range(500):
        try:
            state = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0]
        except OSError:
            state = ""
        if state in states:
            return True
        time.sleep(0.01)
    return False


def test_the_process_is_shared_is_paused_between_calls_and_ends(theirs):
    name = script("import os", "def f(): return os.getpid()")
    function = load_function(name, {}, theirs)
    pid = function("a")
    assert load_function(name, {}, theirs)("b") == pid != os.getpid()
    assert reaches(pid, "T")
    assert function.source == Path("mine.py").read_text()
    del function
    gc.collect()
    assert reaches(pid, "")
    code = f"import os, edgeproof.plugins as p; f = p.load_function({name!r}, {{}}, {theirs!r})"
    code += "; print(f('a'), flush=True); os._exit(0)"
    assert reaches(int(subprocess.check_output([sys.executable, "-c", code])), "", "Z")


def test_a_function_may_return_another_shape_for_each_sample():
    model, paths = builders.identity("m.onnx", "1,n"), tuple(saved(f"{k}.npy", np.ones(k)) for k in (2, 5, 3))
    fed = Feed([read_model(model)], Inputs(paths), 0, load_function("f", {"f": np.load}))
    assert fed.slots[0].baseline.varying == {1: (2, 5)}
    assert [fed.sample(k)[0][0].shape for k in range(3)] == [(1, 2), (1, 5), (1, 3)]


def test_a_function_that_asks_for_text_gets_the_rows_of_a_table():
    Path("s.csv").write_text("premise,hypothesis,label\nlong one,short,0\na,b c,0\n")
    settings = {"inputs": "s.csv", "labels": "s.csv", "on": "ort:cpu"}
    result = checked(builders.double(), **settings, preprocess=lambda text, other: [len(text), len(other)])
    assert (outputs(result)["y"].tolist(), result.rows[0].accuracy.top1) == ([[[16, 10]], [[2, 6]]], 0.5)


def test_a_function_runs_on_python_37(old_python):
    name = script("import sys", "def f(x): return [sys.version_info[1], x.sum()]")
    assert load_function(name, {}, str(old_python))("a", np.ones(2)).tolist() == [7, 2]
