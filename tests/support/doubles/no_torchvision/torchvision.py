"""Stands in for torchvision, which timm imports but does not need for a model. The real one wants a CUDA build."""

import sys
from types import ModuleType


class Anything(type):
    def __getattr__(cls, name):
        return anything(name)


def anything(name):
    if name.startswith("_"):
        raise AttributeError(name)
    return Anything(name, (), {})


for name in ("datasets", "ops", "ops.misc", "transforms", "transforms.functional"):
    module = sys.modules[f"torchvision.{name}"] = ModuleType(f"torchvision.{name}")
    module.__getattr__ = anything
    parent, _, own = module.__name__.rpartition(".")
    setattr(sys.modules[parent], own, module)
__path__ = []
