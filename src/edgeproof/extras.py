"""The optional packages that the command itself imports. A runtime's module names its own."""

from importlib import import_module
from typing import Any

from edgeproof.errors import Refusal
from edgeproof.worker import missing

PACKAGES = {
    "app": ("starlette", "uvicorn"),
    "lab": ("cloudpickle", "distributed"),
    "text": ("tokenizers",),
    "video": ("av",),
}


def require_extra(module: str, extra: str, purpose: str) -> Any:
    try:
        return import_module(module)
    except ImportError as error:
        raise Refusal(
            f"{purpose} needs edgeproof's extra `{extra}` ({error}).", missing.packages(*PACKAGES[extra])
        ) from None
