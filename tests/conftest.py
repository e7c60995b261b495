import gc
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import in_process
import pytest
from hypothesis import settings

import edgeproof
from edgeproof.devices.accel.runtime.build import SOURCES
from edgeproof.worker.runtimes.web.browser import NO_PRELOADING

os.environ.update(ORT_DISABLE_TELEMETRY="1", OPENVINO_TELEMETRY_OPTOUT="1", OPENBLAS_NUM_THREADS="1")
settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=60, database=None)
settings.load_profile("seeded")
# With the default, a seventh of this process's time goes to searching the imported libraries for garbage.
gc.set_threshold(20_000)

ROOT = Path(__file__).resolve().parents[1]
# The fixtures that need real processes, a system tool or the corpus.
NOT_QUICK = {
    *("faulty", "double", "libraries", "accel_cache", "chromium", "lavapipe", "corpus"),
    *("old_python", "other_runtimes", "quantizer_python", "torch_python", "llama_library"),
}
# These test what is made of a model's outputs, and not the processes that compute them.
ON_FAKE_HOST = {
    *("test_accuracy_cost", "test_answers", "test_label_metrics", "test_labels"),
    *("test_likelier_preprocessing", "test_locate", "test_media", "test_mixed_shapes", "test_precision"),
    *("test_references", "test_report", "test_shapes", "test_stated_tasks", "test_streams", "test_tasks"),
    *("test_terminal", "test_text"),
}


def pytest_addoption(parser):
    parser.addoption("--quick", action="store_true", help="use the fake host, and leave out tests that need more")


def pytest_collection_modifyitems(config, items):
    if config.getoption("--quick"):
        items[:] = [item for item in items if NOT_QUICK.isdisjoint(item.fixturenames)]


@pytest.fixture(autouse=True)
def fake_host(request, monkeypatch):
    suits = request.path.stem in ON_FAKE_HOST and NOT_QUICK.isdisjoint(request.fixturenames)
    if suits or request.config.getoption("--quick"):
        in_process.install(monkeypatch)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    report = yield
    if report.skipped and os.environ.get("CI") == "true":
        report.outcome, report.longrepr = "failed", f"CI allows no skips: {report.longrepr}"
    return report


@pytest.fixture(autouse=True, scope="session")
def own_temporary_folder(tmp_path_factory):
    """Runs see one another through it, and those of a parallel test process are to stay out of the notes."""
    tmp_path_factory.getbasetemp()
    with tempfile.TemporaryDirectory() as folder, pytest.MonkeyPatch.context() as patch:
        patch.setenv("TMPDIR", folder)
        patch.setattr(tempfile, "tempdir", folder)
        yield


@pytest.fixture(autouse=True)
def in_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("EDGEPROOF_CACHE", str(tmp_path / "cache"))


@pytest.fixture(scope="session")
def corpus():
    folder = Path(os.environ.get("EDGEPROOF_SHARED", ROOT.parent / "shared")) / "corpus"
    if not folder.is_dir():
        pytest.skip("needs the model corpus in ../shared, or where EDGEPROOF_SHARED says")
    return folder


@pytest.fixture(scope="session")
def dpu_data(corpus):
    return corpus.parent / "dpu"


@pytest.fixture(scope="session")
def old_python():
    python = ROOT / ".venv-old/bin/python"
    if not python.exists():
        pytest.skip("needs Python 3.7 with tflite-runtime: run scripts/install_old_python.sh")
    return python


def converter_python(name):
    found = sorted(ROOT.glob(f".venv-converters/{name}/[!.]*/bin/python"))
    python = os.environ.get(f"EDGEPROOF_{name.upper()}_PYTHON") or (found and str(found[-1]))
    if not python:
        pytest.skip(f"needs the environment of {name}: run scripts/install_converters.sh")
    return python


@pytest.fixture(scope="session")
def quantizer_python():
    return converter_python("quantizer")


@pytest.fixture
def converters(quantizer, monkeypatch):
    """Lets edgeproof convert to TFLite and ncnn, with one environment of each converter for all tests."""
    for name in ("onnx2tf", "pnnx"):
        monkeypatch.setenv(f"EDGEPROOF_{name.upper()}_PYTHON", converter_python(name))


@pytest.fixture
def quantizer(quantizer_python, monkeypatch):
    """Lets edgeproof convert TFLite files, with one environment for all tests."""
    monkeypatch.setenv("EDGEPROOF_QUANTIZER_PYTHON", quantizer_python)
    return quantizer_python


@pytest.fixture(scope="session")
def torch_python():
    python = ROOT / ".venv-torch/bin/python"
    if not python.exists():
        pytest.skip("needs PyTorch: run scripts/install_torch.sh")
    return str(python)


@pytest.fixture
def pytorch(torch_python, monkeypatch):
    """Lets edgeproof load PyTorch sources, in an environment that stands for the user's own."""
    monkeypatch.setenv("EDGEPROOF_TORCH_PYTHON", torch_python)


@pytest.fixture(scope="session")
def llama_library():
    if not (ROOT / ".llama/lib/libllama.so").exists():
        pytest.skip("needs llama.cpp: run scripts/install_llama.sh")
    return str(ROOT / ".llama")


@pytest.fixture
def llama(llama_library, monkeypatch):
    """Lets edgeproof run GGUF files, with a build of llama.cpp that has Vulkan and no AVX."""
    monkeypatch.setenv("EDGEPROOF_LLAMA_LIBRARY", llama_library)


@pytest.fixture
def faulty(tmp_path, monkeypatch):
    """Installs the runtime `faulty`, by entry point, as an outside package would."""
    from edgeproof.planning import routes

    site = tmp_path / "site"
    shutil.copytree(ROOT / "tests/support/plugin", site)
    info = site / "faulty-1.dist-info"
    info.mkdir()
    (info / "METADATA").write_text("Metadata-Version: 2.1\nName: faulty\nVersion: 1\n")
    (info / "entry_points.txt").write_text("[edgeproof.runtimes]\nfaulty = faulty_runtime\n")
    monkeypatch.syspath_prepend(site)
    monkeypatch.setenv("PYTHONPATH", str(site))
    routes.runtimes.cache_clear()
    yield
    routes.runtimes.cache_clear()
    sys.modules.pop("faulty_runtime", None)


@pytest.fixture
def lavapipe(monkeypatch):
    drivers = list(ROOT.glob(".lavapipe/share/vulkan/icd.d/*.json"))
    if not drivers:
        pytest.skip("needs Vulkan in software: run scripts/install_vulkan.sh")
    monkeypatch.setenv("VK_ICD_FILENAMES", str(drivers[0]))


@pytest.fixture(scope="session")
def libraries(tmp_path_factory):
    """A folder with the C doubles, under the names of the libraries that they stand for."""
    if not shutil.which("cc"):
        pytest.skip("needs a C compiler")
    folder = tmp_path_factory.mktemp("libraries")
    names = {"delegate.c": ("libdouble.so", "libedgetpu.so.1"), "nvidia.c": ("libcuda.so.1", "libnvidia-ml.so.1")}
    for source, targets in names.items():
        for target in targets:
            subprocess.run(
                [
                    "cc",
                    "-shared",
                    "-fPIC",
                    f"-I{SOURCES}",
                    "-o",
                    folder / target,
                    ROOT / "tests/support/doubles" / source,
                ],
                check=True,
            )
    return folder


@pytest.fixture
def double(monkeypatch, libraries):
    """Puts the doubles within the workers' reach. Call it with one that `doubles/site` knows."""
    monkeypatch.setenv("LD_LIBRARY_PATH", str(libraries))

    def claim(name):
        monkeypatch.setenv("PYTHONPATH", str(ROOT / "tests/support/doubles/site"))
        monkeypatch.setenv("DOUBLE", name)

    return claim


@pytest.fixture
def sysfs(monkeypatch, tmp_path):
    """An empty /sys. Call it with a folder and its files."""
    monkeypatch.setenv("EDGEPROOF_SYSFS", str(tmp_path / "sys"))

    def write(folder, **files):
        (tmp_path / "sys" / folder).mkdir(parents=True, exist_ok=True)
        for name, value in files.items():
            (tmp_path / "sys" / folder / name).write_text(f"{value}\n")

    return write


@pytest.fixture(scope="session")
def chromium():
    program = shutil.which("chromium")
    if not program or not shutil.which("npm"):
        pytest.skip("needs chromium and npm")
    return program


@pytest.fixture(scope="session")
def web_cache(tmp_path_factory, chromium):
    return tmp_path_factory.mktemp("web-cache")


@pytest.fixture
def web(web_cache, in_scratch_folder, monkeypatch):
    """The browser routes, with one download of their runtimes for all tests."""
    monkeypatch.setenv("EDGEPROOF_CACHE", str(web_cache))


@pytest.fixture(scope="session")
def accel_cache(tmp_path_factory):
    if not shutil.which("cc"):
        pytest.skip("needs a C compiler")
    base = tmp_path_factory.getbasetemp()
    return (base.parent if "PYTEST_XDIST_WORKER" in os.environ else base) / "accel-cache"


@pytest.fixture
def delegate(accel_cache, in_scratch_folder, monkeypatch):
    """Our delegate's path, with one build for all tests."""
    monkeypatch.setenv("EDGEPROOF_CACHE", str(accel_cache))
    return edgeproof.accel_library()


@pytest.fixture
def verilator(delegate):
    if not shutil.which("verilator") or not shutil.which("g++"):
        pytest.skip("needs verilator and g++")


@pytest.fixture(scope="session")
def other_runtimes():
    """Commands: a Python with tflite-runtime 2.14, and an emulated aarch64 one with LiteRT and ONNX Runtime."""
    root = ROOT / ".aarch64"
    if not (root / "python3").exists():
        pytest.skip("needs other runtimes: run scripts/install_other_runtimes.sh")
    qemu = ["qemu-aarch64", "-cpu", "cortex-a53", "-L", root, "-E", f"PYTHONPATH={root / 'packages'}"]
    return {"2.14": [ROOT / ".venv-tflite/bin/python"], "qemu": qemu, "aarch64": [root / "python3"]}


@pytest.fixture(scope="module")
def running_browser(chromium):
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        flags = ["--enable-unsafe-webgpu", "--disable-background-networking", "--disable-component-update"]
        yield playwright.chromium.launch(executable_path=chromium, args=[*flags, "--disable-gpu", NO_PRELOADING])


@pytest.fixture
def browser(running_browser):
    yield running_browser
    for context in running_browser.contexts:
        context.close()
