"""The entry point: turns every way of ending into the documented exit code."""

import io
import os
import signal
import sys
from collections.abc import Sequence

from edgeproof.cli.parser import function_of, parse
from edgeproof.errors import Refusal


def main() -> None:
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):  # A name that the terminal cannot show is no reason to fail.
            stream.reconfigure(errors="backslashreplace")
    # NumPy's idle threads would spin beside the candidates.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    for name in {"SIGTERM", "SIGBREAK"} & set(dir(signal)):
        signal.signal(getattr(signal, name), signal.default_int_handler)
    sys.exit(dispatch(sys.argv[1:]))


def dispatch(arguments: Sequence[str]) -> int:
    try:
        parsed = parse(arguments)
        if isinstance(parsed, str):
            print(parsed)
            return 0
        return int(function_of(parsed.command, "commands")(parsed))
    except Refusal as refusal:
        from edgeproof.cli.output import show_refusal

        show_refusal(refusal)
        return 2
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 0
