"""What `doctor` found."""

from msgspec import Struct

from edgeproof.result.machine import Machine
from edgeproof.result.run import Note, Status


class RouteHealth(Struct, frozen=True):
    route: str
    status: Status
    runtime: str | None
    message: str


class Health(Struct, frozen=True, kw_only=True):
    """What `doctor` found."""

    schema: str = "edgeproof.doctor/1"
    version: str
    host: str
    machine: Machine
    routes: list[RouteHealth]
    notes: list[Note]
