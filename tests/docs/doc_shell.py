"""Runs a page's line in bash, where `edgeproof` hands its words back to this process, which spares it the imports."""

import os
import shlex
import subprocess
import tempfile
from contextlib import chdir
from pathlib import Path
from unittest import mock

PRELUDE = r"""
set -e -o pipefail
edgeproof() {
    printf '%s\0' "$@" > "$DOCS_MAIL/words"; env -0 > "$DOCS_MAIL/environment"
    echo "$PWD" >&"$DOCS_ASK"; read -r code <&"$DOCS_ANSWER"
    cat "$DOCS_MAIL/printed"; return "$code"
}
"""


def run_line(line, edgeproof, idle=()):
    """`edgeproof` takes words, and gives an exit code and the output. The programs in `idle` do nothing."""
    (asked, ask), (answered, answer) = os.pipe(), os.pipe()
    script = PRELUDE + "".join(f"{shlex.quote(name)}() {{ :; }}\n" for name in idle) + line
    with (
        tempfile.TemporaryDirectory() as mail,
        open(Path(mail, "log"), "w+") as log,
        open(asked) as questions,
        open(answer, "w") as answers,
    ):
        environment = os.environ | {"DOCS_MAIL": mail, "DOCS_ASK": str(ask), "DOCS_ANSWER": str(answered)}
        streams = {"stdin": subprocess.DEVNULL, "stdout": log, "stderr": log, "pass_fds": (ask, answered)}
        with subprocess.Popen(["bash", "-c", script], env=environment, **streams) as shell:
            os.close(ask)
            os.close(answered)
            try:
                for folder in questions:
                    words, settings = (
                        Path(mail, name).read_text().split("\0")[:-1] for name in ("words", "environment")
                    )
                    with chdir(folder[:-1]), mock.patch.dict(os.environ, (each.split("=", 1) for each in settings)):
                        code, printed = edgeproof(words)
                    Path(mail, "printed").write_bytes(printed)
                    print(code, file=answers, flush=True)
            except BaseException:
                shell.kill()
                raise
        log.seek(0)
        return shell.returncode, log.read()
