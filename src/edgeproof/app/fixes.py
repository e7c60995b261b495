"""The changes to the form that a message proposes, so that one button can run again with them."""

import re
from collections.abc import Iterator
from typing import Any

from msgspec import Struct

from edgeproof.app.fields import BY_FLAG, FLAG, Field, in_page_terms
from edgeproof.app.form import choices
from edgeproof.app.request import typed
from edgeproof.errors import Refusal
from edgeproof.planning.settings import read_settings

# A flag, with the next word if that may be its value. A sentence's own punctuation is no part of it.
ONE_FLAG = re.compile(rf"({FLAG})(?: (?!--)([^\s;`]*[^\s.,;:)`]))?")
# What comes before a flag that is only an example, or that is to be left out.
NO_PROPOSAL = re.compile(r"(?i)(such as|example:?|as in|leave out|without|\bor|`[^`]*|edgeproof \w+) $")
# The switches whose mention alone proposes them.
PROPOSED_SWITCHES = ("calibrate_generated", "fix_shapes", "locate")
# The fields whose values add up.
ADDING = ("limits", "shape", "state")


class Fix(Struct, frozen=True):
    label: str
    # The whole form, with the change.
    form: dict[str, Any]


def fixes_in(message: str, form: dict[str, Any]) -> list[Fix]:
    found = []
    for words, changed in _proposals(message, form):
        if changed != form:
            found.append(Fix(f"Run again {words}", changed))
    return found


def _proposals(message: str, form: dict[str, Any]) -> Iterator[tuple[str, dict[str, Any]]]:
    for match in ONE_FLAG.finditer(message):
        flag, value, before = match[1], match[2] or "", message[: match.start()]
        field = BY_FLAG.get(flag)
        if NO_PROPOSAL.search(before) or before.count("`") % 2:
            continue
        if flag == "--on" and value in {choice.route for choice in choices()}:
            # The route at fault stays, so that the result shows what the cure costs.
            yield f"with {value}", form | {"routes": list(dict.fromkeys([*form["routes"], value]))}
        elif field is None or form["command"] not in field.commands:
            continue
        elif field.name in PROPOSED_SWITCHES:
            yield f"and {field.label.lower()}", form | {field.name: True}
        elif field.name == "normalize" and value in field.options:
            bgr = message[match.end() :].startswith(" --bgr")
            kept = {name: each for name, each in form.items() if name not in ("mean", "std", "bgr")}
            words = _words(f"{flag} {value}") + (", in BGR order" if bgr else "")
            yield words, kept | {"normalize": value} | ({"bgr": True} if bgr else {})
        elif _is_value(field, value):
            yield _words(f"{flag} {value}"), form | {field.name: _merged(field, form.get(field.name, ""), value)}


def _words(flags: str) -> str:
    return f"with {in_page_terms(flags)}"


def _is_value(field: Field, word: str) -> bool:
    """Return whether the word after a flag is a real value, and not the sentence going on or a placeholder."""
    if field.control in ("choice", "several"):
        return word in field.options
    if field.control != "text" or not re.search(r"\d", word) or re.search(r"\b(OUTPUT|NAME)=", word):
        return False
    try:
        read_settings({field.setting: typed(field.setting, word)})
    except Refusal:
        return False
    return True


def _merged(field: Field, earlier: str, value: str) -> str:
    if field.name not in ADDING:
        return value
    others = [word for word in earlier.split() if word.partition("=")[0] != value.partition("=")[0]]
    return " ".join([*others, value])
