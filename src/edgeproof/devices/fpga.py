"""The FPGA boards that we know, and board files for the others."""

import os
import tomllib
from typing import Annotated

import msgspec
from msgspec import Meta, Struct

from edgeproof.errors import Refusal, require_version, suggest
from edgeproof.textfile import read_text

VERSION = 1
Count = Annotated[int, Meta(ge=0, le=10**8)]
Positive = Annotated[float, Meta(gt=0, le=10**4)]


class Board(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """An FPGA board's resources.

    `bram` counts blocks of 36 kbit. `memory_gb_s` is the peak rate of the DDR memory that the DPU uses.
    """

    name: str = ""
    lut: Count
    bram: Count
    uram: Count = 0
    dsp: Count
    # The LUTs that can serve as memory.
    lutram: Count | None = None
    memory_gb_s: Positive = 19.2
    # The highest clock that a published build has closed timing at.
    mhz: Positive = 300


BOARDS = {
    board.name: board
    for board in (
        Board(name="kv260", lut=117120, lutram=57600, bram=144, uram=64, dsp=1248),
        Board(name="kr260", lut=117120, lutram=57600, bram=144, uram=64, dsp=1248),
        Board(name="ultra96v2", lut=70560, lutram=28800, bram=216, dsp=360, memory_gb_s=4.26),
        Board(name="zcu104", lut=230400, lutram=101760, bram=312, uram=96, dsp=1728, memory_gb_s=17.06),
        Board(name="zcu102", lut=274080, lutram=144000, bram=912, dsp=2520, memory_gb_s=17.06),
    )
}
EXAMPLE = "A board file has lut, bram, uram and dsp, one per line, as in: lut = 117120"


def read_board(given: str | os.PathLike[str]) -> Board:
    text = os.fspath(given)
    if (name := text.strip().lower().replace("-", "").replace("_", "")) in BOARDS:
        return BOARDS[name]
    if not os.path.isfile(text) and not text.lower().endswith(".toml"):
        raise Refusal(f"There is no board {text!r}.", f"{suggest(name, BOARDS)} Or give a board file.")
    try:
        fields = {key.lower(): value for key, value in tomllib.loads(read_text(text, 1)).items()}
        require_version(text, fields.pop("version", VERSION), VERSION)
        return msgspec.convert({"name": os.path.splitext(os.path.basename(text))[0]} | fields, Board, strict=False)
    except (tomllib.TOMLDecodeError, msgspec.ValidationError, RecursionError) as error:
        raise Refusal(f"{text} is not a board file: {error}.", EXAMPLE) from None
