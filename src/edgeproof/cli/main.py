"""The entry point: turns every way of ending into the documented exit code."""

import io
import os
import signal
import sys
from collections.abc import Sequence

from cyclopts import CycloptsError

from edgeproof.cli.commands import app
from edgeproof.errors import Refusal


def main() -> None:
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):  # A name that the terminal cannot show is no reason to fail.
            stream.reconfigure(errors="backslashreplace")
    # NumPy's idle threads would spin beside the candidates.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    sys.exit(dispatch(sys.argv[1:]))


def dispatch(arguments: Sequence[str]) -> int:
    try:
        try:
            command, bound, _ = app.parse_args(arguments, exit_on_error=False, print_error=False)
        except CycloptsError as error:
            helped = " ".join(["edgeproof", *(word for word in arguments[:1] if word in app), "--help"])
            raise Refusal(" ".join(str(error).split()), f"See `{helped}`.") from None
        return int(command(*bound.args, **bound.kwargs) or 0)
    except Refusal as refusal:
        from edgeproof.cli.output import show_refusal

        show_refusal(refusal)
        return 2
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 0
