"""Parses a bitstream, and gives it the form that Linux's FPGA manager loads."""

import re
from array import array
from typing import NamedTuple

BIT_MAGIC = bytes.fromhex("00090ff00ff00ff00ff0000001")
# In the byte order of a .bit file: the pattern that tells the bus width, the word that starts the configuration, and
# the command that ends it.
WIDTH, SYNC, DESYNC = map(bytes.fromhex, ("000000bb11220044", "aa995566", "300080010000000d"))
# A boot image has its headers ahead of the bitstream, and every bitstream has idle words after its end.
MARGIN = 2**16


class Bitstream(NamedTuple):
    """`binary` is what `bootgen -process_bitstream bin` writes. Only a .bit file names its `part`."""

    binary: bytes
    part: str | None = None
    partial: bool = False


def _swapped(data: bytes) -> bytes:
    words = array("I", data)
    words.byteswap()
    return words.tobytes()


def is_bitstream(data: bytes) -> bool:
    return data.startswith(BIT_MAGIC) or any(sign in data[:MARGIN] for sign in (WIDTH, _swapped(WIDTH)))


def parse_bitstream(data: bytes) -> Bitstream:
    """A .bit file, or a .bin from Vivado or bootgen. Raises ValueError, with the cause, for a damaged one."""
    fields, body = _split(data) if data.startswith(BIT_MAGIC) else ({}, data)
    if len(body) % 4:
        raise ValueError("it ends inside a word")
    binary = _swapped(body) if WIDTH in body[:MARGIN] else body
    if _swapped(SYNC) not in binary[:MARGIN]:
        raise ValueError("it lacks the word that starts a configuration")
    if not fields and _swapped(DESYNC) not in binary[-MARGIN:]:
        raise ValueError("it lacks the command that ends a configuration")
    part = re.match("[0-9a-z]+", fields.get("b", ""))
    return Bitstream(binary, part[0] if part else None, "PARTIAL=TRUE" in fields.get("a", ""))


def _split(data: bytes) -> tuple[dict[str, str], bytes]:
    """The design's name, the part, the date and the time each have a letter and a length. `e` is the body."""
    fields, place = {}, len(BIT_MAGIC)
    for letter in "abcde":
        start = place + (5 if letter == "e" else 3)
        if data[place : place + 1] != letter.encode() or start > len(data):
            raise ValueError("its header is damaged")
        place = start + int.from_bytes(data[place + 1 : start])
        if letter != "e":
            fields[letter] = data[start:place].decode("ascii", "replace")
    if place > len(data):
        raise ValueError(f"it has {len(data):,} of its {place:,} bytes")
    return fields, data[start:place]
