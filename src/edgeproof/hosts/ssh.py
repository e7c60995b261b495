"""Runs programs here or on a board, with bounds on their time and output.

A board is reached through the system's OpenSSH, so that the user's configuration, keys and known hosts apply.
"""

import contextlib
import os
import re
import secrets
import shlex
import shutil
import subprocess
import threading
from collections.abc import Sequence
from io import BufferedReader
from typing import IO, NamedTuple, Protocol, cast

from edgeproof.errors import Refusal
from edgeproof.worker import missing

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
        """Run a program with exactly these arguments. Raise a Refusal only if the machine cannot be reached."""


class LocalShell:
    name = "this machine"

    def run(self, words: Sequence[str], stdin: bytes = b"", seconds: float = 60) -> Finished:
        return run_bounded(words, stdin, seconds)


def run_bounded(words: Sequence[str], stdin: bytes, seconds: float) -> Finished:
    """Run a program to its end. Kill it if it outlasts `seconds`, or prints more than MOST_OUTPUT."""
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


SSH_SETTING = "EDGEPROOF_SSH"
ADDRESS = re.compile(
    r"(?:(?P<user>\w[\w.-]*)@)?(?:(?P<name>\w[\w.-]*)|\[(?P<ipv6>[0-9a-fA-F:.]+(?:%\w+)?)\])(?::(?P<port>[0-9]{1,5}))?",
    re.ASCII,
)
# ssh takes the first value of an option, so those of EDGEPROOF_SSH win. There is no prompt: one task is many logins.
OPTIONS = ("BatchMode=yes", "ConnectTimeout=15", "ServerAliveInterval=15", "RemoteCommand=none")
# The marks tell the program's output from a login's banners, and its exit code from that of ssh.
FRAME = 'mark=$1; shift; echo "$mark"; echo "$mark" >&2; "$@"; echo "$mark $?"'
FIXES = {
    "Host key verification failed": "Log in once with `{login}`, and check the key that it shows.",
    "Permission denied": "Check the user's name, and give the board your key with ssh-copy-id.",
}


def read_address(address: str) -> re.Match[str]:
    parts = ADDRESS.fullmatch(address.strip())
    if not parts or not 0 < int(parts["port"] or 22) < 2**16:
        raise Refusal(f"{address!r} is not a host.", "Write [USER@]NAME[:PORT], such as ubuntu@kria or root@[::1].")
    return parts


class SshShell:
    def __init__(self, address: str) -> None:
        parts = read_address(address)
        self.name = parts[0]
        self._port = ["-p", parts["port"]] if parts["port"] else []
        self._target = "@".join(filter(None, (parts["user"], parts["name"] or parts["ipv6"])))
        self._ssh = _ssh_command()

    def command(self, words: Sequence[str]) -> list[str]:
        """Return the local command line that runs `words` on the host."""
        options = [word for option in OPTIONS for word in ("-o", option)]
        return [*self._ssh, "-T", *options, *self._port, "--", self._target, shlex.join(words)]

    def run(self, words: Sequence[str], stdin: bytes = b"", seconds: float = 60) -> Finished:
        mark = secrets.token_hex(8)
        ssh = run_bounded(self.command(["sh", "-c", FRAME, "sh", mark, *words]), stdin, seconds)
        _, begun, rest = ssh.output.partition(f"{mark}\n")
        output, _, after = rest.partition(f"{mark} ")
        errors = ssh.errors.split(f"{mark}\n")[-1]
        if code := re.match("[0-9]{1,3}", after):
            return Finished(int(code[0]), output, errors)
        if begun and ssh.code != 255:  # We ended it, for its time or its output.
            return Finished(ssh.code or 1, output, errors)
        raise self.unreachable(errors, bool(begun))

    def unreachable(self, errors: str, lost: bool = False) -> Refusal:
        """Return the refusal for a host that cannot be reached. `errors` is what ssh printed."""
        fix = next((fix for sign, fix in FIXES.items() if sign in errors), "See whether `{login}` works.")
        cause = Finished(1, "", errors).last_line.rstrip(".") or "it ran no command"
        return Refusal(
            f"{'Lost the connection to' if lost else 'Cannot reach'} {self.name}: {cause}.",
            fix.format(login=shlex.join(["ssh", *self._port, self._target])),
        )


def _ssh_command() -> list[str]:
    try:
        words = shlex.split(os.environ.get(SSH_SETTING, ""), posix=os.name != "nt") or ["ssh"]
    except ValueError:
        raise Refusal(f"{SSH_SETTING} has an open quote.", "Set it to a command, such as: ssh -i KEY") from None
    if not shutil.which(words[0]):
        fix = missing.programs("ssh") if words[0] == "ssh" else f"Fix {SSH_SETTING}, which names it."
        raise Refusal(f"There is no program {words[0]}, and a board is reached through it.", fix)
    return words
