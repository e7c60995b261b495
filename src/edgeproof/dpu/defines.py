"""The macros that a Verilog header leaves defined, with their places in its text."""

import re
from typing import NamedTuple

COMMENT = re.compile(r"//[^\r\n]*|/\*.*?(?:\*/|\Z)", re.DOTALL)
DIRECTIVE = re.compile(
    r"`(?:define[ \t]+(?P<name>\w+)[ \t]*(?P<value>[^\s`]*)"
    r"|(?P<verb>ifdef|ifndef|elsif|undef)[ \t]+(?P<subject>\w+)|(?P<bare>else|endif|include|define)\b)"
)


class Define(NamedTuple):
    value: str
    start: int
    name_at: tuple[int, int]
    value_at: tuple[int, int]


def without_comments(text: str) -> str:
    """Of the same length, so that places stay valid."""
    return COMMENT.sub(lambda comment: " " * len(comment[0]), text)


def defines(text: str) -> dict[str, Define]:
    """Raises ValueError, with the cause, where the outcome cannot be known."""
    if any(each.startswith("/*") and not each[2:].endswith("*/") for each in COMMENT.findall(text)):
        raise ValueError("it ends inside a comment")
    found: dict[str, Define] = {}
    active = True
    # For each open `ifdef: whether the text around it counts, and whether one of its branches was taken.
    blocks: list[tuple[bool, bool]] = []
    for directive in DIRECTIVE.finditer(without_comments(text)):
        verb, subject = directive["verb"] or directive["bare"], directive["subject"]
        if verb in ("ifdef", "ifndef"):
            blocks.append((active, (subject in found) == (verb == "ifdef")))
            active = all(blocks[-1])
        elif verb in ("elsif", "else", "endif"):
            if not blocks:
                raise ValueError(f"it has an `{verb} without an `ifdef")
            around, taken = blocks.pop()
            active = around and (verb == "endif" or (not taken and (verb == "else" or subject in found)))
            if verb != "endif":
                blocks.append((around, taken or active))
        elif not active:
            continue
        elif verb == "undef":
            found.pop(subject, None)
        elif verb:
            raise ValueError("it takes macros from an `include" if verb == "include" else "a `define has no name")
        else:
            places = directive.start(), directive.span("name"), directive.span("value")
            found[directive["name"]] = Define(directive["value"], *places)
    if blocks:
        raise ValueError("it ends inside an `ifdef")
    return found
