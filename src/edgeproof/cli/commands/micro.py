"""`edgeproof micro`."""

from argparse import Namespace
from collections.abc import Iterator
from typing import Any

from rich.text import Text

from edgeproof.api.run import fit_device
from edgeproof.cli import output
from edgeproof.cli.commands.measuring import measure
from edgeproof.errors import Refusal
from edgeproof.microbench import api
from edgeproof.microbench.selection import select
from edgeproof.render import cells
from edgeproof.render.layout import columns, paragraph
from edgeproof.render.profiles import profile_lines
from edgeproof.roofline.networks import Network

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
        if idle := [key for key, value in given.items() if value]:
            raise Refusal(f"--measured does not go with --{idle[0]}.", "Leave one of them out.")
        output.show(fit_device(flags.measured, out=flags.out), profile_lines, flags.json)
        return 0
    if not flags.list and flags.export is None:
        return measure(lambda progress: api.micro(**filters, **settings, progress=progress), flags.json, flags.strict)
    idle = [key for key, value in settings.items() if value] + ["export"] * (flags.list and flags.export is not None)
    if idle:
        raise Refusal(f"--{'list' if flags.list else 'export'} does not go with --{idle[0]}.", "Leave one of them out.")
    if flags.list:
        networks = list(map(_facts, select(flags.only, flags.skip, flags.depth)))
        document = {"schema": "edgeproof.micro-networks/1", "networks": networks}
        output.show(document, lambda _: _list_lines(networks), flags.json)
    else:
        output.show(api.micro_export(flags.export, **filters), _export_lines, flags.json)
    return 0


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
    yield Text(f"Wrote {count} file{'s' * (count != 1)} to {cells.printable(exported.folder)}")
    if exported.script:
        yield from paragraph(
            f"For the Edge TPU, run its {exported.script} where edgetpu_compiler is installed, and then give the "
            "folder to `edgeproof micro --on litert:edgetpu --compiled`."
        )
