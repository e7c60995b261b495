"""Repairs and converts ONNX files."""

from .conversion import convert
from .ranking import sensitivity
from .repairs import repair

__all__ = ["convert", "repair", "sensitivity"]
