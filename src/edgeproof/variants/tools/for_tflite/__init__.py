"""Converts TFLite files with ai-edge-quantizer. It runs in the environment that `variants.environment` makes."""

from .converting import convert
from .ranking import sensitivity
from .repairing import repair

__all__ = ["convert", "repair", "sensitivity"]
