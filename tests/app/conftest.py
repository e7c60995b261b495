import subprocess

import pytest
from app_driving import Served
from helpers import COMMAND


@pytest.fixture
def app():
    """Starts `edgeproof serve` with these words."""
    started = []

    def start(*words):
        process = subprocess.Popen([*COMMAND, "serve", *map(str, words)], stdout=subprocess.PIPE, text=True)
        started.append(Served(process, process.stdout.readline().split()[1]))
        return started[-1]

    yield start
    for served in started:
        served.end()
