"""This machine as a host: the agent is a child process."""

import sys

from edgeproof.hosts.base import Host, start_apart
from edgeproof.plan import LOCAL
from edgeproof.worker.process import BOOT


class LocalHost(Host):
    name = LOCAL

    def _start(self) -> None:
        self._agent = start_apart([sys.executable, BOOT, "agent"])
