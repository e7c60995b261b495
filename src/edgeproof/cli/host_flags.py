"""The flags that name hosts, for every command that measures."""

from collections.abc import Callable

Add = Callable[..., object]


def host_flags(add: Add, several: bool) -> None:
    text = "measure on this board, through ssh" + "; may be repeated, and `local` is this machine" * several
    add("--host", action="append", metavar="[USER@]NAME[:PORT]", help=text)
    if several:
        add("--hosts", metavar="FILE", help="measure on this file's boards, or on those that --tag or --host picks")
        add("--tag", action="append", metavar="TAG", help="the file's boards with this tag; may be repeated")
    add("--host-python", metavar="PATH", help="the board's interpreter (default: its python3)")
