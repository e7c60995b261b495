"""Starts the agent or a worker in any interpreter: `python boot.py agent|serve`.

edgeproof is mounted by its path, under another name and without its `__init__`, so that nothing else of this
installation leaks into that interpreter. The worker then reaches the devices' runtimes by relative imports.
"""

import gc
import importlib
import os
import sys
import types

PACKAGE = "edgeproof_worker"
ENVIRONMENT = {
    "ORT_DISABLE_TELEMETRY": "1",
    "OPENVINO_TELEMETRY_OPTOUT": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    # NumPy's own thread pool would spin beside the runtime under test.
    "OPENBLAS_NUM_THREADS": "1",
    # A software GPU runs when it is named, and is labelled; the loader's log tells which device was opened.
    "ORT_WEBGPU_EP_ALLOW_SOFTWARE_ADAPTER": "1",
    "VK_LOADER_DEBUG": "driver",
}


def main() -> None:
    if sys.version_info[:2] < (3, 7):  # noqa: UP036
        sys.exit("edgeproof's worker needs Python 3.7 or newer")
    os.environ.update(ENVIRONMENT)
    gc.disable()  # Imports make many objects and next to no garbage.
    folder = os.path.dirname(os.path.abspath(__file__))
    sys.path[:] = [entry for entry in sys.path if os.path.realpath(entry) != os.path.realpath(folder)]
    try:
        importlib.import_module("numpy")
    except ImportError as error:
        if error.name not in (None, "numpy"):
            sys.exit("NumPy does not load: " + str(error))
        sys.exit("it has no NumPy; install numpy there")
    root = sys.modules[PACKAGE] = types.ModuleType(PACKAGE)
    root.__path__ = [os.path.dirname(folder)]
    module = importlib.import_module(PACKAGE + ".worker." + sys.argv[1])
    gc.freeze()
    gc.enable()
    module.main()


if __name__ == "__main__":
    main()
