"""Runs a benchmark script in this process, with smaller constants and far less timing."""

import contextlib
import importlib.util
import io
import os
import subprocess
import sys
from pathlib import Path
from unittest import mock

import in_process
import onnxruntime.transformers  # noqa: F401 - It adds a folder to sys.path, which a test would take away again.
import pytest

from edgeproof.analysis import speed
from edgeproof.cli.main import dispatch
from edgeproof.execute import timing
from edgeproof.planning import routes

BENCHMARKS = Path(__file__).parents[2] / "benchmarks"


@pytest.fixture
def script(monkeypatch, capsys):
    """Call it with a script's path for its module. `module.run(*words)` then returns what its `main` prints."""

    def load(name, **constants):
        file = BENCHMARKS / name
        monkeypatch.syspath_prepend(file.parent)
        # Under a name of its own, so that its constants are fresh. Only verdicts/ has relative imports.
        package = "verdicts." if file.parent.name == "verdicts" else ""
        spec = importlib.util.spec_from_file_location(f"{package}benchmark_{file.stem}", file)
        spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
        for key, value in constants.items():
            monkeypatch.setattr(module, key, value)

        def run(*words):
            monkeypatch.setattr(sys, "argv", [str(file), *map(str, words)])
            assert not module.main()
            printed = capsys.readouterr().out
            print(printed, file=sys.stderr)  # For the report of a failure.
            return printed

        module.run = run
        return module

    monkeypatch.setattr(timing, "SET_SECONDS", 0.01)
    monkeypatch.setattr(timing, "MOST_SETS", speed.MIN_SETS)
    # Some scripts install a runtime, or move the cache.
    routes.runtimes.cache_clear()
    with mock.patch.dict(os.environ):
        yield load
    routes.runtimes.cache_clear()
    for name in ("planted", "planted_runtime", "slowed_runtime"):
        sys.modules.pop(name, None)


@pytest.fixture
def commands(monkeypatch):
    """Carries out in this process each `edgeproof` command that a script runs. Flags in this list are added to it."""
    real_run, added = subprocess.run, []

    def run(line, **options):
        words = list(map(str, line))
        start = 3 if words[1:3] == ["-m", "edgeproof"] else int(Path(words[0]).name == "edgeproof")
        if not start:
            return real_run(line, **options)
        for folder in filter(None, os.environ.get("PYTHONPATH", "").split(os.pathsep)):  # As a new process would.
            monkeypatch.syspath_prepend(folder)
            routes.runtimes.cache_clear()
        with contextlib.redirect_stdout(io.TextIOWrapper(io.BytesIO(), "utf-8", write_through=True)) as out:
            code = dispatch([*words[start:], *added])
        assert code != 2
        return subprocess.CompletedProcess(line, code, out.buffer.getvalue())

    monkeypatch.setattr(subprocess, "run", run)
    return added


@pytest.fixture
def no_processes(commands, monkeypatch):
    """The agent and the workers run in this process too."""
    in_process.install(monkeypatch)
