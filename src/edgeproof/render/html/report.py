"""Gather what the HTML report shows, and render its template."""

import base64
import io
import re
from collections import defaultdict
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path, PurePath

import jinja2
from markupsafe import Markup, escape
from PIL import Image

from edgeproof.checks import placement
from edgeproof.checks.event_index import EventIndex
from edgeproof.render import cells, sections, tables
from edgeproof.render.html import charts
from edgeproof.render.html.charts import LogAxis, short
from edgeproof.render.views import view_of
from edgeproof.schema import store
from edgeproof.schema.record import Block, Labelled, Mark, Record, Shown
from edgeproof.schema.result import Result, Row

MOST_CARDS = 24
MOST_IMAGE_BYTES = 1_200_000
# COCO's limbs, for a model with its 17 keypoints or more.
LIMBS = ((5, 6), (5, 7), (7, 9), (6, 8), (8, 10), (5, 11), (6, 12), (11, 12), (11, 13), (13, 15), (12, 14), (14, 16))


@dataclass
class Card:
    """One sample, for the rows that changed its answer in the same way."""

    picture: str
    name: str
    before: list[Mark]
    after: list[Mark]
    text: str
    rows: list[int] = field(default_factory=list)


@cache
def template(name: str, *other_folders: Path) -> jinja2.Template:
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader([Path(__file__).parent, *other_folders]),
        autoescape=True,
        trim_blocks=True,
        lstrip_blocks=True,
        undefined=jinja2.StrictUndefined,
        # Control characters, such as those that turn the direction of writing, are shown and not obeyed.
        finalize=lambda value: cells.printable(value) if type(value) is str and not value.isprintable() else value,
    )
    environment.globals.update(
        cells=cells,
        sections=sections,
        tables=tables,
        charts=charts,
        offload=placement,
        short=short,
        limbs=_limbs,
    )
    environment.filters["with_code"] = _with_code
    return environment.get_template(name)


def _with_code(text: str) -> Markup:
    """Escape a message, and set what it has in backticks as code."""
    return Markup(re.sub(r"`([^`]+)`", r"<code>\1</code>", str(escape(cells.printable(text)))))


def report_html(result: Result, record: Record) -> str:
    event_index, view = EventIndex(record), view_of(result)
    blocks = defaultdict(list)
    for block in event_index.all(Block):
        blocks[block.row + 1].append(block)
    images: dict[str, tuple[str, int, int]] = {}
    groups = []
    for number, group in enumerate([] if view else result.groups):
        rows = cells.rows_of(result, group)
        timed = {k: row for k, row in rows.items() if row.calls}
        speeds = [value for row in timed.values() for value in (row.speedup.value, row.speedup.low, row.speedup.high)]
        names = event_index.last(Labelled, group=number)
        groups.append(
            {
                "group": group,
                "rows": rows,
                "timed": timed,
                "names": {int(line[0]): line[1:3] for line in cells.table(result, group)},
                "speed": LogAxis.around([1, *speeds]),
                "spreads": charts.spreads({k: blocks[k] for k in timed}) if timed else None,
                "cards": _cards(event_index, Path(record.folder), number, rows, images),
                "classes": names.names if names else [],
            }
        )
    return template("report.html", *([view.TEMPLATES] if view else [])).render(
        view=view, result=result, groups=groups, pictures=images
    )


def _cards(
    event_index: EventIndex, folder: Path, group: int, rows: dict[int, Row], images: dict[str, tuple[str, int, int]]
) -> list[Card]:
    cards: dict[object, Card] = {}
    for shown in (each for each in event_index.all(Shown) if each.row + 1 in rows):
        changes = (each for each in rows[shown.row + 1].changed if each.sample == shown.sample)
        text = next((f"{c.baseline} → {c.answer}" + (f" (label: {c.label})" if c.label else "") for c in changes), "")
        key, name = (shown.sample, text, tuple(shown.after)), f"picture-{group}-{shown.sample}"
        if key not in cards and len(cards) < MOST_CARDS and _embed(folder, group, shown.sample, name, images):
            cards[key] = Card(name, PurePath(shown.name).name, shown.before, shown.after, text)
        if key in cards:
            cards[key].rows.append(shown.row + 1)
    return list(cards.values())


def _embed(folder: Path, group: int, sample: int, name: str, images: dict[str, tuple[str, int, int]]) -> bool:
    """Add a sample's image to `images` if there is room, and return whether it is there.

    Each image is in the file once, however many cards show it.
    """
    if name not in images and sum(len(text) for text, _, _ in images.values()) < MOST_IMAGE_BYTES:
        try:
            data = store.image_file(folder, group, sample).read_bytes()
            images[name] = base64.b64encode(data).decode(), *Image.open(io.BytesIO(data), formats=["JPEG"]).size
        except OSError:
            return False
    return name in images


def _limbs(marks: list[Mark]) -> list[tuple[Mark, Mark]]:
    keypoints = {mark.number: mark for mark in marks if mark.kind == "body"}
    return [(keypoints[a], keypoints[b]) for a, b in LIMBS if a in keypoints and b in keypoints]
