"""Standard streams whose reader may leave at any time, as `head` does, without ending the work or changing its code."""

import errno
import io
import os
import sys
from typing import Any

from edgeproof.errors import Refusal

STDOUT, STDERR = 1, 2
# Windows calls a closed pipe an invalid argument.
READER_LEFT = (errno.EPIPE, errno.ECONNRESET, errno.EINVAL)


class _Outlet(io.FileIO):
    gone = False

    def write(self, data: Any) -> int:
        if not self.gone:
            try:
                return super().write(data)
            except OSError as error:
                self.gone = True
                if self.fileno() == STDOUT and error.errno not in READER_LEFT:
                    raise Refusal(f"Cannot write the output: {error.strerror}.", "Send it elsewhere.") from None
        return len(data)


def guard() -> None:
    # A number that is closed would go to the next file that is opened, and what is printed would go into that file.
    while (spare := os.open(os.devnull, os.O_RDWR)) <= STDERR:
        os.set_inheritable(spare, True)
    os.close(spare)
    for number, name in ((STDOUT, "stdout"), (STDERR, "stderr")):
        stream = getattr(sys, name)
        if stream is None or (stream is getattr(sys, f"__{name}__") and not stream.isatty()):
            outlet = io.BufferedWriter(_Outlet(number, "w", closefd=False))
            stream = io.TextIOWrapper(outlet, stream and stream.encoding, line_buffering=True)
            setattr(sys, name, stream)
        if isinstance(stream, io.TextIOWrapper):  # A name that the terminal cannot show is no reason to fail.
            stream.reconfigure(errors="backslashreplace")
