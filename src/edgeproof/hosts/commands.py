"""Runs a program to its end, here or on a board, with bounds on its time and its output."""

import contextlib
import subprocess
import threading
from collections.abc import Sequence
from io import BufferedReader
from typing import IO, NamedTuple, Protocol, cast

MOST_OUTPUT = 2**20
# As a shell and timeout(1) report them.
NOT_FOUND, TIMED_OUT = 127, 124


class Finished(NamedTuple):
    code: int
    output: str
    errors: str = ""

    @property
    def last_line(self) -> str:
        return (self.output + "\n" + self.errors).strip().rpartition("\n")[2].strip()[:300]


class Shell(Protocol):
    name: str

    def run(self, words: Sequence[str], stdin: bytes = b"", seconds: float = 60) -> Finished:
        """The words reach the program as they are. Raises a Refusal only if the machine cannot be reached."""


class LocalShell:
    name = "this machine"

    def run(self, words: Sequence[str], stdin: bytes = b"", seconds: float = 60) -> Finished:
        return run_bounded(words, stdin, seconds)


def run_bounded(words: Sequence[str], stdin: bytes, seconds: float) -> Finished:
    """A program that outlasts `seconds`, or prints more than MOST_OUTPUT, is killed."""
    pipe = subprocess.PIPE
    try:
        process = subprocess.Popen(words, stdin=pipe, stdout=pipe, stderr=pipe)
    except OSError as error:
        return Finished(NOT_FOUND, "", f"{words[0]}: {error.strerror}")
    output, errors = bytearray(), bytearray()

    def gather(stream: BufferedReader, gathered: bytearray) -> None:
        with stream:
            while len(gathered) <= MOST_OUTPUT and (piece := stream.read1()):
                gathered += piece
            if len(gathered) > MOST_OUTPUT:
                process.kill()

    def feed(stream: IO[bytes]) -> None:
        with contextlib.suppress(OSError), stream:
            stream.write(stdin)

    threads = [
        threading.Thread(target=feed, args=(process.stdin,), daemon=True),
        threading.Thread(target=gather, args=(cast(BufferedReader, process.stdout), output), daemon=True),
        threading.Thread(target=gather, args=(cast(BufferedReader, process.stderr), errors), daemon=True),
    ]
    for thread in threads:
        thread.start()
    cause = ""
    try:
        code = process.wait(seconds)
    except subprocess.TimeoutExpired:
        code, cause = TIMED_OUT, f"\nno answer within {seconds:g} s"
    finally:
        process.kill()
        process.wait()
    for thread in threads:
        thread.join(1)  # What the program left running may hold its pipes open.
    if max(len(output), len(errors)) > MOST_OUTPUT:
        code, cause = code or 1, f"\nmore than {MOST_OUTPUT >> 20} MiB of output"
    return Finished(code, _text(output), _text(errors) + cause)


def _text(data: bytearray) -> str:
    return data[:MOST_OUTPUT].decode("utf-8", "replace")
