"""Flag values, as people type them."""

import re
from collections.abc import Sequence

from edgeproof.errors import Refusal


def words(texts: Sequence[str]) -> list[str]:
    """Lists may use commas, semicolons, spaces or repeated flags, and may come in brackets."""
    return [word for text in texts for word in re.split(r"[\s,;]+", text.strip("[]() ")) if word]


def numbers(flag: str, texts: Sequence[str]) -> list[float]:
    try:
        return [float(word) for word in words(texts)]
    except ValueError:
        raise Refusal(f"{flag} takes numbers, not {' '.join(texts)!r}.", f"For example: {flag} 127.5") from None


def shapes(texts: Sequence[str]) -> dict[str, tuple[int, ...]]:
    found = {}
    for text in texts:
        name, _, sizes = text.rpartition("=")
        parts = re.split(r"\s*[xX\u00d7*, ]\s*", sizes.strip("[]() "))
        if not all(re.fullmatch(r"0*[1-9][0-9]{0,11}", part) for part in parts):
            raise Refusal(
                f"--shape cannot be {text!r}.",
                f"Give sizes above 0 with an x between them, such as --shape {name or 'NAME'}=1x3x224x224.",
            )
        found[name.strip()] = tuple(map(int, parts))
    return found
