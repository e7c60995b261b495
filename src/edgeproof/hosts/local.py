"""This machine as a host: the agent is a child process."""

import subprocess
import sys

from edgeproof.hosts.base import Host
from edgeproof.plan import LOCAL
from edgeproof.worker.process import BOOT


class LocalHost(Host):
    name = LOCAL

    def _start(self) -> None:
        # In a session of its own, Ctrl-C reaches only us, and we end the agent in good order.
        self._agent = subprocess.Popen(
            [sys.executable, BOOT, "agent"], stdin=subprocess.PIPE, stdout=subprocess.PIPE, start_new_session=True
        )
