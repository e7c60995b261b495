"""The `edgeproof micro` command."""

from argparse import Namespace
from collections.abc import Iterator
from typing import Any

from rich.text import Text

from edgeproof.cli import output
from edgeproof.cli.commands import measure
from edgeproof.errors import Refusal, plural
from edgeproof.microbench import api
from edgeproof.microbench.api import select
from edgeproof.microbench.networks import Network
from edgeproof.microbench.profile_view import profile_lines
from edgeproof.render import cells
from edgeproof.render.cells import columns, paragraph

FILTERS = ("only", "skip", "depth", "precision", "format")
MEASURING = (
    "on",
    "host",
    "host_python",
    "threads",
    "thorough",
    "rounds",
    "runs",
    "compiled",
    "timeout",
    "out",
    "anonymous",
)


def micro(flags: Namespace) -> int:
    filters, settings = ({key: getattr(flags, key) for key in keys} for keys in (FILTERS, MEASURING))
    if flags.measured is not None:
        given = filters | settings | {"list": flags.list, "export": flags.export, "strict": flags.strict, "out": None}
        _refuse_beside("measured", given)
        output.show(api.micro_fit(flags.measured, out=flags.out), profile_lines, flags.json)
        return 0
    if not flags.list and flags.export is None:
        return measure(lambda progress: api.micro(**filters, **settings, progress=progress), flags)
    if flags.list:
        _refuse_beside("list", settings | {"export": flags.export is not None})
        networks = list(map(_facts, select(flags.only, flags.skip, flags.depth)))
        document = {"schema": "edgeproof.micro-networks/1", "networks": networks}
        output.show(document, lambda _: _list_lines(networks), flags.json)
    else:
        _refuse_beside("export", settings)
        output.show(api.micro_export(flags.export, **filters), _export_lines, flags.json)
    return 0


def _refuse_beside(flag: str, others: dict[str, Any]) -> None:
    if given := [key.replace("_", "-") for key, value in others.items() if value]:
        raise Refusal(f"--{flag} does not go with --{given[0]}.", "Leave one of them out.")


def _facts(network: Network) -> dict[str, Any]:
    names = ("name", "family", "suite", "kind", "depth", "input_shape", "output_shape", "macs", "weight_elements")
    return {name: getattr(network, name) for name in names}


def _list_lines(networks: list[dict[str, Any]]) -> Iterator[Text]:
    lines = [
        [
            *(each[key] for key in ("name", "suite", "kind")),
            *("x".join(map(str, each[key])) for key in ("input_shape", "output_shape")),
            *(cells.amount(each[key]) for key in ("macs", "weight_elements")),
        ]
        for each in networks
    ]
    headings = ["network", "suite", "kind", "input", "output", "MACs", "weights"]
    return columns([headings, *lines], right=(5, 6), headings=1)


def _export_lines(exported: api.Exported) -> Iterator[Text]:
    count = len(exported.files)
    yield Text(f"Wrote {count} {plural('file', count)} to {cells.printable(exported.folder)}")
    if exported.script:
        yield from paragraph(
            f"For the Edge TPU, run its {exported.script} where edgetpu_compiler is installed, and then give the "
            "folder to `edgeproof micro --on litert:edgetpu --compiled`."
        )
