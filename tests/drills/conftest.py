import random
import shutil
import subprocess
import tempfile
import threading
from contextlib import ExitStack
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest

pytest.register_assert_rewrite("drilling")

import disks  # noqa: E402
from drilling import Rig  # noqa: E402


@pytest.fixture
def rng(request):
    """Seeded by the test's name, which has its seed."""
    return random.Random(request.node.name)


@pytest.fixture
def rig(tmp_path, monkeypatch):
    # Not in tmp_path, which is too long a path for Chromium's socket.
    with tempfile.TemporaryDirectory() as home:
        (temp := Path(home, "t")).mkdir()
        monkeypatch.setenv("TMPDIR", str(temp))
        monkeypatch.setattr(tempfile, "tempdir", str(temp))
        yield (made := Rig(tmp_path, temp))
        made.end_all()


@pytest.fixture(scope="session")
def disk_double(tmp_path_factory):
    if not shutil.which("cc"):
        pytest.skip("needs a C compiler")
    library, source = tmp_path_factory.mktemp("disk") / "disk.so", Path(disks.__file__).parent / "doubles/disk.c"
    subprocess.run(["cc", "-shared", "-fPIC", "-o", library, source, "-ldl"], check=True)
    return library


@pytest.fixture
def disk_at(rig, disk_double):
    """Makes a folder a disk of its own for the rig's commands."""
    with ExitStack() as stack:

        def make(folder):
            disk = stack.enter_context(disks.disk_at(folder, disk_double))
            rig.environment |= disk.environment
            return disk

        yield make


@pytest.fixture
def site(tmp_path, monkeypatch):
    """The address of the folder `site`, on loopback."""

    class Quiet(SimpleHTTPRequestHandler):
        def log_message(self, *_):
            pass

    (tmp_path / "site").mkdir()
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with ThreadingHTTPServer(("127.0.0.1", 0), partial(Quiet, directory=tmp_path / "site")) as server:
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()
