"""TOML as people write it, for plans and hosts files."""

import re
import tomllib

from edgeproof.errors import Refusal
from edgeproof.textfile import read_text

MOST_MIB = 1
FORM = "Write key = value, with text in quotes."
QUOTED = r"#[^\n]*|'[^'\n]*'|\"[^\"\n]*\""
# Python parses a key of many parts in quadratic time, and cannot print a number of thousands of digits.
BEYOND_REASON = re.compile(r"(?:\.[\w \t-]++){32}|(?<!\w)\w{400}")


def parse_toml(path: str) -> dict[str, object]:
    text = re.sub(QUOTED, _with_literal_backslashes, read_text(path, MOST_MIB))
    if BEYOND_REASON.search(re.sub(QUOTED, "q", text)):
        raise Refusal(f"{path} has a key or a number that is far too long.", FORM)
    try:
        return tomllib.loads(text)
    except (ValueError, RecursionError) as error:
        place = re.search(r"line (\d+)", str(error))
        line = text.split("\n")[int(place[1]) - 1].strip()[:80] if place else ""
        fix = "Use straight quotes." if re.search("[\u201c\u201d\u2018\u2019]", line) else FORM
        raise Refusal(f"{path} is not valid TOML: {error}{': ' * bool(line)}{line}", fix) from None


def _with_literal_backslashes(quoted: re.Match[str]) -> str:
    """TOML would refuse the backslashes of a path pasted from Windows, or read them as control characters."""
    text = quoted[0]
    pasted = text[0] == '"' and re.search(r'\\(?!"|u[0-9a-fA-F]{4})', text.replace("\\\\", ""))
    return text.replace("\\", "\\\\") if pasted else text
