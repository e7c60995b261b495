"""Follows a page as its reader would, only faster, and sees that all that it asks for happens."""

import io
import json
import os
import re
import runpy
import shlex
import signal
import subprocess
import tomllib
import urllib.request
from contextlib import redirect_stderr, redirect_stdout
from pathlib import Path

import doc_files
from doc_pages import CALL, ROOT
from doc_shell import run_line
from helpers import COMMAND

import edgeproof
from edgeproof.cli.main import dispatch
from edgeproof.cli.parser import parse
from edgeproof.microbench.api import select
from edgeproof.planning.routes import parse_route, runtimes

ONLY_PARSED = {"accel synth": "yosys takes minutes at 256 MACs; test_engine.py synthesizes the smallest design"}
# Other programs that pages name. Only the first kind is started; an `edgeproof` among the words of either always runs.
HARMLESS = ("cat", "cc", "cp", "echo", "jq", "ls", "mkdir", "mv", "printf", "python", "sed", "sh", "test")
IDLE = (
    ".",
    "adb",
    "apt",
    "dask",
    "dtc",
    "git",
    "make",
    "npm",
    "pip",
    "pipx",
    "scp",
    "ssh",
    "ssh-copy-id",
    "sudo",
    "uv",
    "vai_c_xir",
    "vivado",
)
LEFT_UNDONE = {"load-failed", "load-not-applied", "profile-failed", "not-resumed", "search-failed", "skipped"}
HELP = "If it lacks a file, add that to FILES in tests/docs/doc_files.py; if a device, add a scene to doc_scenes.py."


class Reader:
    def __init__(self, request):
        self.fixture, self.files = request.getfixturevalue, dict(doc_files.FILES)
        # Whether rows are timed at all, if only with a few calls.
        self.timed = False
        # Whether each block starts in an empty folder.
        self.blocks_apart = False
        # For a place that the page names, the one here that stands for it.
        self.places = {}
        # By command, flags to add to the page's.
        self.added = {}
        # All that `micro` gets to choose from.
        self.networks = ["relu_act", "strided_conv2d"]
        self.on_link = None
        # Files that the page has shown, and that nothing has used yet.
        self.unused = {}

    def follow(self, blocks):
        for number, block in enumerate(blocks):
            if self.blocks_apart:
                os.makedirs(folder := self.fixture("tmp_path") / f"block{number}/work")
                os.chdir(folder)
            if name := block.name or _usual_name(block):
                self.save(name, block)
            elif block.language == "python":
                self.python(block)
            for line in block.commands:
                self.shell(line, block.place)
        for name, block in list(self.unused.items()):
            assert "[[model]]" in block.text, f"{block.place}: no later command uses {name}."
            self.shell(f"edgeproof run {name}", block.place)

    def save(self, name, block):
        if name in self.unused:
            self.shell(f"edgeproof run {name}", self.unused[name].place)
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(self.prepare(block.text, block.place))
        self.unused[name] = block

    def prepare(self, text, place):
        """Makes the files that a text names, and gives the text with this machine's places."""
        for there, here in self.places.items():
            text = text.replace(there, here)
        for address in re.findall(r"\w+://[^\s/\"']+", text):
            assert "://127.0.0.1:" in address, f"{place}: give {address} a stand-in on loopback, in `places`."
        for name in re.findall(r"[\w./-]+", re.sub(r"--out\s+\S+|>\s*\S+", "", text)):
            for stem in (name, f"{name}.py"):
                self.unused.pop(stem, None)
            doc_files.provide(name.rstrip("/"), self)
        return text

    def shell(self, line, place):
        program = next(word for word in shlex.split(line, comments=True) if not re.match(r"\w+=", word))
        if script := re.match(r"python ((?:benchmarks|scripts)/\S+)", line):
            assert (ROOT / script[1]).is_file(), f"{place}: there is no {script[1]}."
            return
        if program in IDLE and not re.search(r"\$\(edgeproof ", line):
            assert not re.search(r"\bedgeproof (run|dpu) ", line), f"{place}: `{program}` would hide this command."
            return
        assert program in ("edgeproof", *HARMLESS, *IDLE), (
            f"{place}: add `{program}` to HARMLESS or IDLE in {__file__}."
        )
        self.place, self.line, self.calls, self.said = place, line, 0, ""
        code, printed = run_line(self.prepare(line, place), self.edgeproof, IDLE)
        story = f"{place}: {line}\n{printed}{self.said}"
        assert code == ("# exits with 1" in line), f"{story}\nIt exits with {code}. {HELP}"
        assert self.calls == len(CALL.findall(line.partition(" #")[0])), f"{story}\nNot every command was reached."

    def python(self, block):
        text, before = self.prepare(block.text, block.place), _results()
        assert not text.startswith("def "), f"{block.place}: name its file in bold above it, and use it in a command."
        Path("example.py").write_text(text)
        with self.fixture("monkeypatch").context() as patch:
            patch.setattr(edgeproof, "run", _briefly(edgeproof.run))
            runpy.run_path("example.py", run_name="__main__")
        self.check_runs(before, block.place)

    def edgeproof(self, words):
        self.calls, flags = self.calls + 1, parse(words)
        command, before = getattr(flags, "command", ""), _results()
        if command in ONLY_PARSED:
            return 0, b""
        if command == "serve":
            return _serve(words), b""
        with (
            redirect_stdout(io.TextIOWrapper(io.BytesIO(), "utf-8", write_through=True)) as printed,
            redirect_stderr(_Watched(self.on_link)) as errors,
        ):
            code = dispatch([*words, *self.haste(command, flags), *self.added.get(command, ())])
        self.said += errors.getvalue()
        story = f"{self.place}: edgeproof {shlex.join(words)}\n{printed.buffer.getvalue().decode()}{self.said}"
        assert code in (0, 1), f"{story}\n{HELP}"
        if command in ("run", "tune", "micro", "demo") and not any(
            map(vars(flags).get, ("list", "export", "measured"))
        ):
            (result,) = self.check_runs(before, story)
            _check_asked_for(flags, result["rows"], story)
        return code, printed.buffer.getvalue()

    def haste(self, command, flags):
        """Flags that cut the work short. They come after the page's own."""
        if command == "run" and flags.runs is None and not flags.resume:
            return ["--runs", "2", "--warmup", "0"] if self.timed else ["--runs", "0"]
        if command == "micro" and flags.measured is None:
            others = ",".join(each.name for each in select(depth=1) if each.name not in self.networks)
            return ["--depth", "1", "--skip", others, *["--rounds", "2"] * bool(flags.rounds)]
        if command == "dpu load":
            assert "dpu load" in self.added, f"{self.place}: this page needs the scene `kria`."
        return ["--budget", "1"] if command in ("tune", "demo") else []

    def check_runs(self, before, story):
        results = [json.loads(path.read_text()) for path, _ in _results() - before]
        for result in results:
            assert result["complete"] and result["rows"], story
            for row in result["rows"]:
                variants = result["groups"][row["group"]]["variants"]
                reads = (
                    row["route"]
                    and variants[row["variant"]]["format"] in runtimes()[row["route"].split(":")[0]].formats
                )
                assert row["status"] == "ok" or reads is False, f"{story}\n{row['model']}: {row['notes']}\n{HELP}"
            holders = (*result["rows"], *result["groups"])
            assert not [note for each in holders for note in each["notes"] if note["code"] in LEFT_UNDONE], story
        return results


def _usual_name(block):
    if block.language != "toml":
        return None
    content = tomllib.loads(block.text)
    assert "model" in content or "host" in content, f"{block.place}: name its file in bold above it."
    return "plan.toml" if "model" in content else "lab.toml"


def _results():
    found = (path for path in Path().glob("**/result.json") if path.with_name("record.json").exists())
    return {(path, path.stat().st_mtime_ns) for path in found if "parts" not in path.parts}


def _check_asked_for(flags, rows, story):
    if flags.command not in ("run", "micro"):
        return
    ran = [row for row in rows if row["status"] == "ok"]
    for text in flags.on or ():
        wanted = {part for part in str(parse_route(text)[0]).split(",") if not part.startswith("threads=")}
        assert any(wanted <= set(row["route"].split(",")) for row in ran), f"{story}\nNothing ran on {text}."
    for model in filter(os.path.isfile, getattr(flags, "models", ())):
        assert model.endswith(".toml") or any(row["model"] == model for row in ran), f"{story}\n{model} did not run."


def _briefly(run):
    return lambda *models, **arguments: run(*models, **{"runs": 2, "warmup": 0} | arguments)


def _serve(words):
    with subprocess.Popen([*COMMAND, *words], stdout=subprocess.PIPE, text=True) as app:
        try:
            link = re.search(r"http://127\.0\.0\.1:\S+", app.stdout.readline())
            assert link, f"edgeproof {shlex.join(words)} gave no link. {HELP}"
            opener = urllib.request.build_opener(urllib.request.ProxyHandler({}), urllib.request.HTTPCookieProcessor())
            with opener.open(link[0], timeout=120) as page:
                assert b"edgeproof" in page.read()
        finally:
            app.send_signal(signal.SIGTERM)
    return 0 if app.returncode == 130 else app.returncode


class _Watched(io.StringIO):
    """Standard error, on which a command may print a link to open."""

    def __init__(self, on_link):
        super().__init__()
        self.on_link = on_link

    def write(self, text):
        if self.on_link and (link := re.search(r"http://(127\.0\.0\.1|localhost):\S+", text)):
            self.on_link(link[0])
        return super().write(text)
