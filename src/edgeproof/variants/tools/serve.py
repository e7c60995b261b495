"""A tool's process: `python -I serve.py TOOL` answers one line of JSON with one line of JSON."""

import importlib
import importlib.util
import json
import os
import sys
import threading
import time


def _leave_with_parent(parent: int) -> None:
    while os.getppid() == parent:
        time.sleep(0.2)
    os._exit(0)


def main() -> None:
    os.environ.update(ORT_DISABLE_TELEMETRY="1", OPENVINO_TELEMETRY_OPTOUT="1")
    threading.Thread(target=_leave_with_parent, args=(os.getppid(),), daemon=True).start()
    # The libraries print, so the replies get a descriptor of their own.
    replies = os.fdopen(os.dup(1), "w", encoding="utf-8")
    os.dup2(2, 1)
    # Loaded by its place, since this interpreter may not have edgeproof, and must not see edgeproof's packages.
    spec = importlib.util.spec_from_file_location("tools", os.path.join(os.path.dirname(__file__), "__init__.py"))
    assert spec is not None
    sys.modules["tools"] = importlib.util.module_from_spec(spec)
    for line in sys.stdin:
        request = json.loads(line)
        try:
            tool = importlib.import_module(f"tools.{sys.argv[1]}")
            reply = {"value": getattr(tool, request["function"])(**request["arguments"])}
        except Exception as error:
            words = " ".join(str(error).split())[:400]
            reply = {"error": words if type(error) is ValueError else f"{type(error).__name__}: {words}"}
        print(json.dumps(reply), file=replies, flush=True)
    os._exit(0)


if __name__ == "__main__":
    main()
