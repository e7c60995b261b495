"""Converts TFLite files with ai-edge-quantizer. It runs in the environment that `variants.environments` makes."""

from .conversion import convert, sensitivity
from .repairs import repair

__all__ = ["convert", "repair", "sensitivity"]
