"""The errors that a user is meant to read."""

import re
from collections.abc import Iterable, Sequence
from difflib import get_close_matches


class Refusal(Exception):
    """A request or an input that cannot be used: what is wrong, and what to do about it. `code` has lines to paste."""

    def __init__(self, problem: str, fix: str = "", code: Sequence[str] = ()) -> None:
        super().__init__("\n".join([problem, fix, *code]).strip())
        self.problem = problem
        self.fix = fix
        self.code = tuple(code)


def in_one_line(refusal: Refusal) -> str:
    """Return the problem and the fix on one line, for a row or a note when the run continues."""
    return " ".join([refusal.problem, refusal.fix, " / ".join(map(str.strip, refusal.code))]).strip()


def suggest(word: str, choices: Iterable[str], limit: int = 24, cutoff: float = 0.55) -> str:
    """Return a hint for a mistyped word: the closest choice, if there is one, and then the valid choices."""
    valid = list(choices)
    spelled = {choice.lower(): choice for choice in valid}
    begun = [choice for choice in spelled if len(word) > 2 and choice.startswith(word.lower())]
    nearest = get_close_matches(word.lower(), begun or spelled, n=1, cutoff=0 if begun else cutoff)
    guess = f"Did you mean {spelled[nearest[0]]}? " if nearest else ""
    return guess.strip() if guess and len(valid) > limit else f"{guess}Choose from: {listing(valid, limit)}."


def listing(words: Iterable[str], limit: int = 5) -> str:
    """Join the first `limit` words with commas, and say how many more there are."""
    listed = list(words)
    more = f" and {len(listed) - limit} more" if len(listed) > limit else ""
    return ", ".join(listed[:limit]) + more


def plural(noun: str, count: int) -> str:
    """Return the noun in the form that follows this count."""
    return noun if count == 1 else noun + ("es" if noun.endswith("s") else "s")


def sample_title(name: str) -> str:
    """Return a sample's file name without its folders, or the start of its text in quotes."""
    if re.search(r"\.\w{1,5}(@[\d.]+s|\[\d+\])?$|^(generated|sample) \d+$", name):
        return re.split(r"[/\\]", name)[-1]
    return repr(name if len(name) <= 40 else f"{name[:40]}...")


def require_version(path: str, written: object, version: int) -> None:
    """Refuse a file of another version. People type these files, so the number may stand in quotes."""
    if str(written) != str(version):
        raise Refusal(f"{path} is not of version {version}, which is what this edgeproof reads.", "Upgrade edgeproof.")
