"""The pages of the manual, read as a Markdown renderer reads them."""

import re
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from markdown_it import MarkdownIt

ROOT = Path(__file__).resolve().parents[2]
DOCS = ROOT / "docs"
PAGES = {"README": ROOT / "README.md"} | {
    path.relative_to(DOCS).with_suffix("").as_posix(): path for path in sorted(DOCS.rglob("*.md"))
}
SHELLS = ("sh", "bash", "shell", "console")
CALL = re.compile(r"(?<![\w./-])edgeproof (?=[a-z]|--)")


@dataclass(frozen=True)
class Block:
    """`name` is that of the file which it shows, from a line in bold above it."""

    place: str
    language: str
    name: str | None
    text: str

    @property
    def commands(self):
        """Where there are prompts, the other lines are output."""
        if self.name or self.language not in ("", *SHELLS):
            return []
        lines = [line.strip() for line in self.text.replace("\\\n", "").splitlines()]
        if prompted := [line[2:] for line in lines if line.startswith("$ ")]:
            return prompted
        lines = [line for line in lines if line and not line.startswith("#")]
        return lines if self.language or any(map(CALL.search, lines)) else []


@cache
def tokens(path):
    return MarkdownIt("commonmark").enable("table").parse(path.read_text(encoding="utf-8"))


def blocks(path):
    found, above = [], ""
    for token in tokens(path):
        if token.type in ("fence", "code_block"):
            named = re.fullmatch(r"\*\*`?([\w./-]+\.\w+)`?\*\*", above)
            found.append(Block(f"{path.name}:{token.map[0] + 1}", token.info, named and named[1], token.content))
        above = token.content if token.content else above
    return found


def examples(path):
    return [block for block in blocks(path) if block.name or block.commands or block.language in ("python", "toml")]


def _inline(path):
    return [child for token in tokens(path) if token.type == "inline" for child in token.children]


def code_spans(path):
    return [child.content for child in _inline(path) if child.type == "code_inline"]


def links(path):
    return [
        child.attrs.get("href") or child.attrs["src"] for child in _inline(path) if child.type in ("link_open", "image")
    ]


def anchors(path):
    """As GitHub makes them from the headings."""
    found = []
    for opening, heading in zip(tokens(path), tokens(path)[1:], strict=False):
        if opening.type == "heading_open":
            slug = re.sub(r"[^\w\- ]", "", "".join(child.content for child in heading.children).lower()).replace(
                " ", "-"
            )
            repeats = sum(bool(re.fullmatch(rf"{slug}(-[0-9]+)?", each)) for each in found) if slug in found else 0
            found.append(f"{slug}-{repeats}" if repeats else slug)
    return found
